"""The fast engine's modules, on the reference's own weights. They are about speed and memory alone.

Each product is that of `transformer.Linear` in float32, with the weights in their stored dtype.
"""

import platform
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ..transformer import MLP, Head, Linear, Transformer

# A weight is widened this many elements at a time. The copy then stays in the processor's cache.
SLAB_ELEMENTS = 4 * 2**20
PACKED_BYTES = 2**31  # Layers that take no more than this in float32 are widened only once.

# PyTorch sends float32 to MKL, which is slower than oneDNN on AMD processors with AVX-512.
# This is the operator through which torch.compile reaches oneDNN.
_HAS_ONEDNN = (
    platform.machine() in ("x86_64", "AMD64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


class SlabLinear(Linear):
    """Widens its weight anew for each product, and so keeps no copy of it."""

    def forward(self, x: Tensor) -> Tensor:
        slabs = self.weight.split(max(1, SLAB_ELEMENTS // self.in_features))
        parts = [float32_product(x, slab.float()) for slab in slabs]
        return _plus(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1), self.bias)


class PackedLinear(Linear):
    """Keeps its weight in float32, in the order in which oneDNN reads it."""

    def forward(self, x: Tensor) -> Tensor:
        return _plus(float32_product(x, self.packed), self.bias)

    @cached_property
    def packed(self) -> Tensor:
        weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(self.weight.float())
        return weight


class SplitLinear(Linear):
    """For tensor cores. The weight is exact in bfloat16, and two parts hold 16 bits of x's 24."""

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        high = flat.bfloat16()
        low = (flat - high).bfloat16()
        y = bfloat16_product(high, self.weight).add_(bfloat16_product(low, self.weight))
        return _plus(y, self.bias).view(*x.shape[:-1], self.out_features)


class InPlaceMLP(MLP):
    """Its tensors are the largest. In the last layer only `rows` count: no layer reads the rest."""

    rows: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        own = x if self.rows is None else x.index_select(1, self.rows)
        gate = functional.silu(self.gate_proj(own), inplace=True)
        y: Tensor = self.down_proj(gate.mul_(self.up_proj(own)))
        return y if self.rows is None else torch.zeros_like(x).index_copy_(1, self.rows, y)


class LateHead(Head):
    """Hands its input on, so that `logits` can project it later, and for some tokens alone."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def logits(self, hidden: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
        if tokens is None:
            return super().forward(hidden)
        return functional.linear(hidden, self.weight[list(tokens)].to(hidden.dtype))


def fastest_linear(model: Transformer) -> type[Linear]:
    weights = [each.weight for each in model.layers.modules() if isinstance(each, Linear)]
    if model.dtype != torch.float32:
        return Linear
    if can_split(model.device) and all(each.dtype == torch.bfloat16 for each in weights):
        return SplitLinear
    if model.device.type != "cpu":
        return Linear
    is_small = 4 * sum(each.numel() for each in weights) <= PACKED_BYTES
    return PackedLinear if _HAS_ONEDNN and is_small else SlabLinear


def fast_copy(model: Transformer) -> Transformer:
    """A second model on the same weights, with this file's modules in place of the plain ones."""
    kinds = {Linear: fastest_linear(model), MLP: InPlaceMLP, Head: LateHead}
    with torch.device("meta"):
        fast = Transformer(model.config, model.dtype)
    for module in fast.modules():
        module.__class__ = kinds.get(type(module), type(module))
    fast.requires_grad_(False).load_state_dict(model.state_dict(), assign=True)
    return fast


def can_split(device: torch.device) -> bool:
    """Tensor cores have bfloat16 from capability 8. ROCm and an older torch lack `out_dtype`."""
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and not torch.version.hip and "dtype" in torch.ops.aten.mm.overloads()


def bfloat16_product(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ on CUDA, with sums and a result in float32."""
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def float32_product(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ on the CPU, by the fastest library at hand."""
    if not _HAS_ONEDNN:
        return functional.linear(x, weight)
    if not x.numel():  # oneDNN refuses the last MLP of a chunk in which no prompt ends.
        return x.new_empty(*x.shape[:-1], len(weight))
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return y


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)
