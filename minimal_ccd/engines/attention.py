"""`Attention.attend` for some nodes of a prefix tree, with a batch of one.

A node sees only its ancestors, so most of the mask is empty. The nodes come depth first, so a block
of neighbours sees only itself and its first node's ancestors. The cost is thus linear in the nodes.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from ..transformer import attention

BLOCK = 64  # Queries that share one list of keys.
# Elsewhere all blocks go into one call. That pads their keys, which costs a CPU more than calls do.
BLOCK_BY_BLOCK = ("cpu",)
# On MPS, PyTorch compiles a graph for every shape that it meets and never frees one (its issues
# 152550 and 181213). Left alone, each chunk of a prefix tree has a new shape.
PADDED_DEVICES = ("mps",)
# All but cuDNN's, which PyTorch prefers on an H100 and which makes a plan for every new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def padding(size: int, device: torch.device) -> int:
    """What takes a size to the next power of two, on a device that needs few shapes."""
    return (1 << (size - 1).bit_length()) - size if size and device.type in PADDED_DEVICES else 0


class TreeAttention:
    """Serves the layers of one pass. The host plans it, so no layer waits for the device."""

    def __init__(
        self, visible: Tensor, paths: Sequence[Tensor], device: torch.device, is_step: bool
    ) -> None:
        """`visible` is [T, K], and `paths` holds each row's keys. In a step each token is a row."""
        self._paths, self._calls = _as_table(paths, device), list[tuple[Tensor, Tensor]]()
        self._biases: dict[int, list[Tensor]] = {}  # By the mask's id. Like windows share a mask.
        if not is_step:
            count, keys = len(visible), torch.arange(visible.shape[1])
            blocks = (keys - (len(keys) - count)) // BLOCK  # Negative for the cached keys.
            seen = [keys[first | (blocks == i)] for i, first in enumerate(visible[::BLOCK])]
            queries = torch.arange(len(seen) * BLOCK).clamp(max=count - 1).view(-1, BLOCK)
            size = 1 if device.type in BLOCK_BY_BLOCK else len(seen)
            for own in (slice(i, i + size) for i in range(0, len(seen), size)):
                self._calls.append((queries[own].to(device), _as_table(seen[own], device)))

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A row's probabilities are over its own path."""
        # Each row is a batch of its own. Heads that share their keys go in as more queries.
        queries = q[0].index_select(1, rows).transpose(0, 1).unflatten(1, (k.shape[1], -1))
        visible = _visible(mask, rows[:, None], self._paths)
        keys = _gather(k, self._paths)
        values = keys[..., :0] if self._calls else _gather(v, self._paths)
        mixed, probabilities = (
            each.flatten(1, 2).transpose(0, 1)[None]
            for each in attention(queries, keys, values, visible, partial(torch.softmax, dim=-1))
        )
        return self._fused(q, k, v, mask) if self._calls else mixed, probabilities

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """Every token's mixed values, by PyTorch's fused kernel. Each block is a batch."""
        (_, heads, count, size), groups, mixed = q.shape, k.shape[1], []
        if id(mask) not in self._biases:
            biases = (torch.where(_visible(mask, *call), 0.0, -torch.inf) for call in self._calls)
            self._biases[id(mask)] = [b.to(q.dtype).repeat(1, heads // groups, 1) for b in biases]
        with sdpa_kernel(_KERNELS):
            for (queries, keys), bias in zip(self._calls, self._biases[id(mask)], strict=True):
                folded = _gather(q, queries).reshape(len(queries), groups, -1, size)
                own = scaled_dot_product_attention(
                    folded, _gather(k, keys), _gather(v, keys), bias[:, None]
                )
                mixed.append(torch.unflatten(own, 2, (-1, BLOCK)).permute(0, 3, 1, 2, 4))
        # Laid out by token, as o_proj wants it.
        return torch.cat(mixed).reshape(1, -1, heads, size)[:, :count].transpose(1, 2)


def _as_table(lists: Sequence[Tensor], device: torch.device) -> Tensor:
    """Lists of keys as [N, P], each followed by -1."""
    table = pad_sequence([*lists], True, -1) if lists else torch.empty(0, 1, dtype=torch.long)
    wider, longer = (padding(size, device) for size in table.shape[::-1])
    return pad(table, (0, wider, 0, longer), value=-1).to(device)


def _gather(x: Tensor, keys: Tensor) -> Tensor:
    """[1, G, K, d] and keys [N, P] -> [N, G, P, d]."""
    chosen = x[0].index_select(1, keys.clamp(min=0).flatten())
    return chosen.view(x.shape[1], *keys.shape, x.shape[3]).transpose(0, 1)


def _visible(mask: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """The mask [1, T, K] at queries [N, Q] and keys [N, P] -> [N, Q, P]."""
    return mask[0][queries[:, :, None], keys.clamp(min=0)[:, None]] & (keys >= 0)[:, None]
