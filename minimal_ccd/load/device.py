"""Chooses the device and the dtype of the arithmetic, and names what goes wrong with them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .errors import InputError, suggest

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


def choose_dtype(name: str) -> torch.dtype:
    """`auto` is float32: 16-bit rounding can move a margin as much as two rows' margins differ."""
    name = name.removeprefix("torch.")
    if name != "auto" and name not in DTYPES:
        raise InputError(f"Unknown dtype {name!r}. {suggest(name, DTYPES)}")
    dtype: torch.dtype = DTYPES.get(name, torch.float32)
    return dtype


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. Under torchrun each process takes its own GPU."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    kind, colon, index = name.partition(":")
    if kind not in counts or (colon and not index.isdecimal()):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, mps, cuda or cuda:N.")
    if int(index or 0) >= counts[kind]:
        raise InputError(f"PyTorch finds no device {name} on this machine. Use --device cpu.")
    if kind == "cuda" and not index:
        return torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % counts[kind])
    return torch.device(name)


def free_memory(device: torch.device) -> int:
    """An accelerator's, in bytes. What PyTorch has cached for reuse counts as free."""
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA raises its own exception type. cuBLAS, MPS and the CPU raise a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def enough_memory(device: torch.device) -> Iterator[None]:
    """Turns running out of memory into a message that says what to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"The device {device} ran out of memory. Close other programs, choose a smaller model, "
            "or use --device cpu, which reads the weights from disk as it needs them."
        ) from error


def check_finite(logits: torch.Tensor) -> torch.Tensor:
    if not logits.sum().isfinite():
        raise InputError(
            "The model's output is not finite. Use --dtype float32. If that is already in use, "
            "the weights are damaged."
        )
    return logits
