"""`transformer.attention` for a chunk of the prefix tree, by PyTorch's fused kernel.

A node sees only its ancestors, so most of a chunk's mask is empty. Each block of neighbouring
queries therefore gathers the few keys that it sees, and the cost stays linear in the chunk's size.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from minimal_ccd.inference.shapes import padding
from minimal_ccd.model.transformer import attention_probabilities


class _Block(NamedTuple):
    queries: slice
    keys: Tensor  # [seen]
    bias: Tensor  # [queries × heads per key-value head, seen]: 0 where visible, else -inf.


class FusedAttention:
    """Serves the layers of one forward pass, with a batch of one."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        # Layers with the same window get the same mask object, which lives for the whole pass.
        self._blocks: dict[int, list[_Block]] = {}

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, heads, tokens, size = q.shape
        groups = k.shape[1]
        if id(mask) not in self._blocks:
            self._blocks[id(mask)] = self._split(mask[0], heads // groups, q.dtype)
        mixed = q.new_empty(1, tokens, heads, size).transpose(1, 2)  # As o_proj wants it laid out.
        for queries, keys, bias in self._blocks[id(mask)]:
            # The heads that share a key-value head go in as more queries of that one head.
            folded = q[:, :, queries].reshape(1, groups, -1, size)
            seen_k, seen_v = k[0].index_select(1, keys)[None], v[0].index_select(1, keys)[None]
            block = scaled_dot_product_attention(folded, seen_k, seen_v, bias)
            mixed[:, :, queries] = block.reshape(1, heads, -1, size)
        return mixed, attention_probabilities(q[:, :, rows], k, mask[:, rows])

    def _split(self, mask: Tensor, repeats: int, dtype: torch.dtype) -> list[_Block]:
        blocks = []
        for first in range(0, len(mask), self._block_size):
            queries = slice(first, first + self._block_size)
            keys = mask[queries].any(dim=0).nonzero()[:, 0]
            bias = torch.where(mask[queries, keys], 0.0, -torch.inf).to(dtype)
            more = (0, padding(len(keys), mask.device))
            keys, bias = pad(keys, more), pad(bias, more, value=-torch.inf)
            blocks.append(_Block(queries, keys, bias.repeat(repeats, 1)))
        return blocks
