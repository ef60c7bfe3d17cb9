"""The fast engine's x Wᵀ + b, for weights that stay memory-mapped in their stored dtype.

The result is that of `transformer.Linear`. This file is about speed and memory on a CPU.
"""

import platform
import threading

import torch
from torch import Tensor
from torch.nn import functional

from minimal_ccd.model.transformer import Linear, Transformer

# A weight is widened this many elements at a time. The copy then stays in the processor's cache.
SLAB_ELEMENTS = 4 * 2**20

# PyTorch sends float32 to MKL, which has half the speed of oneDNN on AMD processors with AVX-512.
# This is the operator through which torch.compile reaches oneDNN.
_HAS_ONEDNN = (
    platform.machine() in ("x86_64", "AMD64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_scratch = threading.local()


class FastLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def with_fast_products(model: Transformer) -> Transformer:
    """A second model on the same weights, with a `FastLinear` for each `Linear` of its blocks."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return model
    with torch.device("meta"):
        fast = Transformer(model.config, model.dtype)
        for name, plain in list(fast.layers.named_modules()):
            if isinstance(plain, Linear):
                sizes = plain.in_features, plain.out_features
                fast.layers.set_submodule(name, FastLinear(*sizes, bias=plain.bias is not None))
    fast.requires_grad_(False).load_state_dict(model.state_dict(), assign=True)
    return fast


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [..., inputs], weight [outputs, inputs], bias [outputs] -> [..., outputs]."""
    slabs = weight.split(max(1, SLAB_ELEMENTS // weight.shape[1]))
    parts = [float32_product(x, _widen(slab)) for slab in slabs]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return y if bias is None else y.add_(bias)


def float32_product(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ on the CPU, by the fastest library at hand."""
    if not (_HAS_ONEDNN and x.numel()):
        return functional.linear(x, weight)
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return y


def _widen(slab: Tensor) -> Tensor:
    """The slab in float32, valid until the next call. A fresh buffer would cost page faults."""
    if slab.dtype == torch.float32:
        return slab
    if not hasattr(_scratch, "buffer"):
        with torch.inference_mode(False):  # So that it can be written outside that mode too.
            _scratch.buffer = torch.empty(SLAB_ELEMENTS, dtype=torch.float32)
    buffer: Tensor = _scratch.buffer
    return buffer[: slab.numel()].view(slab.shape).copy_(slab)
