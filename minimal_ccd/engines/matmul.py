"""The fast engine's x Wᵀ + b, for weights that stay memory-mapped in their stored dtype.

The result is that of `transformer.Linear` in float32. This file is about speed and memory alone.
"""

import platform
import threading
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from minimal_ccd.transformer import Linear, Transformer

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
_scratch = threading.local()


class SlabLinear(Linear):
    """Widens its weight anew for each product, and so keeps no copy of it."""

    def forward(self, x: Tensor) -> Tensor:
        slabs = self.weight.split(max(1, SLAB_ELEMENTS // self.in_features))
        parts = [float32_product(x, _widen(slab)) for slab in slabs]
        return _plus(parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1), self.bias)


class PackedLinear(Linear):
    """Keeps its weight in float32, in the order in which oneDNN reads it."""

    def forward(self, x: Tensor) -> Tensor:
        return _plus(float32_product(x, self.packed), self.bias)

    @cached_property
    def packed(self) -> Tensor:
        weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(self.weight.float())
        return weight


def with_fast_products(model: Transformer) -> Transformer:
    """A second model on the same weights, with the fastest kind of `Linear` in its blocks."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return model
    size = 4 * sum(weight.numel() for weight in model.layers.parameters())
    kind = PackedLinear if _HAS_ONEDNN and size <= PACKED_BYTES else SlabLinear
    with torch.device("meta"):
        fast = Transformer(model.config, model.dtype)
        for name, plain in list(fast.layers.named_modules()):
            if isinstance(plain, Linear):
                sizes = plain.in_features, plain.out_features
                fast.layers.set_submodule(name, kind(*sizes, bias=plain.bias is not None))
    fast.requires_grad_(False).load_state_dict(model.state_dict(), assign=True)
    return fast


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


def _widen(slab: Tensor) -> Tensor:
    """The slab in float32, valid until the next call. A fresh buffer would cost page faults."""
    if slab.dtype == torch.float32:
        return slab
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):  # So that it can be written outside that mode too.
            _scratch.buffer = torch.empty(SLAB_ELEMENTS, dtype=torch.float32)
    buffer: Tensor = _scratch.buffer
    return buffer[: slab.numel()].view(slab.shape).copy_(slab)
