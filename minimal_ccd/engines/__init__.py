"""Many prompts in, model outputs out: the two engines, the cache, and several processes.

Nothing here changes a number. The equations and the decode are in ccd.py and decode.py.
"""
