"""Many prompts in, model outputs out: other engines, the cache, and several processes.

The equations and the decoding loop are the reference's. Whatever is stored or computed fast is
checked against the reference's plain path before it is used.
"""
