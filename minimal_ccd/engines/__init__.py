"""Many prompts in, model outputs out: other engines, the cache, and several processes.

The method is the reference's: an engine supplies logits and attention, and decode.py does the rest.
"""
