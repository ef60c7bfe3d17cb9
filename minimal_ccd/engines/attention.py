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

from minimal_ccd.transformer import attention

BLOCK = 64  # Queries that share one list of keys.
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
        self._paths, self._blocks = _as_table(paths, device), None
        self._biases: dict[int, Tensor] = {}  # By the mask's id. Like windows share one mask.
        if not is_step:
            count, cached = len(visible), visible.shape[1] - len(visible)
            firsts, keys = range(0, count, BLOCK), torch.arange(visible.shape[1])
            seen = [
                keys[visible[first] | ((cached + first <= keys) & (keys < cached + first + BLOCK))]
                for first in firsts
            ]
            queries = torch.arange(len(firsts) * BLOCK).clamp(max=count - 1).view(-1, BLOCK)
            self._blocks = queries.to(device), _as_table(seen, device)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A row's probabilities are over its own path."""
        # Each row is a batch of its own. Heads that share their keys go in as more queries.
        queries = q[0].index_select(1, rows).transpose(0, 1).unflatten(1, (k.shape[1], -1))
        visible = _visible(mask, rows[:, None], self._paths)
        keys = _gather(k, self._paths)
        values = keys[..., :0] if self._blocks else _gather(v, self._paths)
        mixed, probabilities = (
            each.flatten(1, 2).transpose(0, 1)[None]
            for each in attention(queries, keys, values, visible, partial(torch.softmax, dim=-1))
        )
        return self._fused(q, k, v, mask, *self._blocks) if self._blocks else mixed, probabilities

    def _fused(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, queries: Tensor, keys: Tensor
    ) -> Tensor:
        """Every token's mixed values, by one call of PyTorch's fused kernel on all blocks."""
        (_, heads, count, size), groups = q.shape, k.shape[1]
        if id(mask) not in self._biases:
            bias = torch.where(_visible(mask, queries, keys), 0.0, -torch.inf).to(q.dtype)
            self._biases[id(mask)] = bias.repeat(1, heads // groups, 1)[:, None]
        by_token = q[0].transpose(0, 1).index_select(0, queries.flatten())
        folded = by_token.view(*queries.shape, heads, size).transpose(1, 2)
        with sdpa_kernel(_KERNELS):
            mixed = scaled_dot_product_attention(
                folded.reshape(len(queries), groups, -1, size),
                _gather(k, keys),
                _gather(v, keys),
                self._biases[id(mask)],
            )
        # Laid out by token, as o_proj wants it.
        by_token = (
            torch.unflatten(mixed, 2, (-1, BLOCK)).permute(0, 3, 1, 2, 4).reshape(-1, heads, size)
        )
        return by_token[:count].transpose(0, 1).unsqueeze(0)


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
