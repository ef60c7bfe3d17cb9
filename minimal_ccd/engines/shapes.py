"""Pads a pass of the fast engine to one of a few shapes.

On MPS, PyTorch compiles a graph for every shape that it meets and never frees one (its issues
152550 and 181213). Left alone, each chunk of a prefix tree has a new shape.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from minimal_ccd.transformer import KVCache

PADDED_DEVICES = ("mps",)


def padding(size: int, device: torch.device) -> int:
    """What takes a size to the next power of two, on a device that needs that."""
    return (1 << (size - 1).bit_length()) - size if size and device.type in PADDED_DEVICES else 0


def padded_mask(visible: Tensor, before: int, after: int) -> Tensor:
    """With `before` more cached keys, which are unseen, and `after` tokens that see themselves."""
    mask = pad(visible, (before, after, 0, after))
    mask[len(visible) :, before + visible.shape[1] :] = torch.eye(after, dtype=torch.bool)
    return mask


def resized(cache: KVCache, before: int, after: int = 0) -> KVCache:
    """With more keys at each end, or with fewer where a number is negative."""
    if not before and not after:
        return cache
    ends = (0, 0, before, after)
    layers = [(pad(k, ends), pad(v, ends)) for k, v in cache.layers]
    return KVCache(pad(cache.positions, (before, after)), layers)
