"""`transformer.attention` for some nodes of a prefix tree, with a batch of one.

A node sees only its ancestors, so most of the mask is empty. Each query therefore meets only the
few keys that it sees, and the cost stays linear in the number of nodes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from minimal_ccd.engines.shapes import padding
from minimal_ccd.transformer import attention_probabilities

# All but cuDNN's, which PyTorch prefers on an H100 and which makes a plan for every new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Block(NamedTuple):
    queries: slice
    keys: Tensor  # [seen]
    bias: Tensor  # [queries × heads per key-value head, seen]: 0 where visible, else -inf.


class TreeAttention:
    """Serves the layers of one forward pass. A row's probabilities are over its own path."""

    def __init__(self, paths: Tensor, block_size: int | None) -> None:
        """`paths` [R, P] holds each row's keys, and then -1. Without a block size, every token
        must be a row.
        """
        self._paths, self._is_key = paths.clamp(min=0), paths >= 0
        self._block_size = block_size
        # Layers with the same window get the same mask object, which lives for the whole pass.
        self._blocks: dict[int, list[_Block]] = {}

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Each row is a batch of its own. Heads that share their keys go in as more queries.
        queries = q[0].index_select(1, rows).transpose(0, 1).unflatten(1, (k.shape[1], -1))
        visible = mask[0].index_select(0, rows).gather(1, self._paths) & self._is_key
        probabilities = attention_probabilities(queries, self._on_paths(k), visible[:, None])
        if self._block_size:
            with sdpa_kernel(_KERNELS):
                mixed = self._fused(q, k, v, mask, self._block_size)
        else:
            mixed = _by_head(probabilities.to(v.dtype) @ self._on_paths(v))
        return mixed, _by_head(probabilities)

    def _on_paths(self, x: Tensor) -> Tensor:
        """[1, G, K, d] -> [R, G, P, d]."""
        chosen = x[0].index_select(1, self._paths.flatten())
        return chosen.view(x.shape[1], *self._paths.shape, x.shape[3]).transpose(0, 1)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, block_size: int) -> Tensor:
        """Every token's mixed values, by PyTorch's fused kernel on blocks of neighbours."""
        _, heads, tokens, size = q.shape
        groups = k.shape[1]
        if id(mask) not in self._blocks:
            self._blocks[id(mask)] = _split(mask[0], block_size, heads // groups, q.dtype)
        mixed = q.new_empty(1, tokens, heads, size).transpose(1, 2)  # As o_proj wants it laid out.
        for queries, keys, bias in self._blocks[id(mask)]:
            folded = q[:, :, queries].reshape(1, groups, -1, size)
            seen_k, seen_v = k[0].index_select(1, keys)[None], v[0].index_select(1, keys)[None]
            block = scaled_dot_product_attention(folded, seen_k, seen_v, bias)
            mixed[:, :, queries] = block.reshape(1, heads, -1, size)
        return mixed


def _split(mask: Tensor, block_size: int, repeats: int, dtype: torch.dtype) -> list[_Block]:
    blocks = []
    for first in range(0, len(mask), block_size):
        queries = slice(first, first + block_size)
        keys = mask[queries].any(dim=0).nonzero()[:, 0]
        bias = torch.where(mask[queries, keys], 0.0, -torch.inf).to(dtype)
        more = (0, padding(len(keys), mask.device))
        keys, bias = pad(keys, more), pad(bias, more, value=-torch.inf)
        blocks.append(_Block(queries, keys, bias.repeat(repeats, 1)))
    return blocks


def _by_head(x: Tensor) -> Tensor:
    """[R, G, H / G, n] -> [1, H, R, n]."""
    return x.flatten(1, 2).transpose(0, 1)[None]
