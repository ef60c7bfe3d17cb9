"""Finds the first place, in the order of computation, at which two traces part."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minimal_ccd.audit.trace import FORMAT
from minimal_ccd.ccd import CONTEXTS
from minimal_ccd.errors import InputError, check_format

TOLERANCE = 1e-4

# Each stage in the order of computation, with what usually goes wrong there.
_INPUTS = {
    "token_ids": "The chat template or its date, a second BOS, or where the answers part.",
    "sensitive": "Offsets in bytes instead of characters, or a span found by searching the text.",
    "other": "Chat markers, the context sentence or the answer counted into N.",
    "answer_tokens": "An answer tokenized out of its context, or the two in the wrong order.",
    "layers": "L counted from one, or with layers that do not run.",
    "embeddings": "Another checkpoint, bfloat16 read as float16, or scaled embeddings.",
}
_LAYER = {
    "input_norm": "RMSNorm: a wrong epsilon, or one outside the root; a mean subtracted; 16 bits.",
    "q": "RoPE on interleaved pairs instead of the two halves, a wrong theta or scaling, shifted "
    "positions; a dropped bias of q_proj (Qwen2); a missing q_norm (Qwen3).",
    "k": "A dropped bias of k_proj (Qwen2), a missing k_norm (Qwen3), or RoPE left off k.",
    "v": "A dropped bias of v_proj (Qwen2), or RoPE applied to v.",
    "attention": "KV heads repeated in the wrong order (0 0 1 1 is right), a missing 1/sqrt(d), "
    "a wrong sliding window, or attention on padding.",
    "output": "The causal mask, V's heads repeated in the wrong order, heads merged wrongly, gate "
    "and up swapped, the second norm, a dropped bias or residual.",
}
_FINAL = {
    "final_norm": "The last norm skipped, or another token than the last.",
    "logits": "The head tied to the embeddings though it has its own weights, or the reverse.",
    "sensitive_share": "Eq. 4: the ratio taken before the mean over heads, or too wide an N.",
    "alpha_by_layer": "Eq. 5: a missing absolute value or half, or another denominator than SNT.",
    "beta_by_layer": "Eq. 6: r_S in place of r_N, or another denominator than BASE.",
    "alpha": "Eq. 7: each layer normalised before the sum, or the wrong layers in L.",
    "beta": "Eq. 7: each layer normalised before the sum, or the wrong layers in L.",
    "fused_logits": "Eq. 3: the sign of the β term (it is plus), or BMT and BPT swapped.",
}
_CAUSES = _INPUTS | _LAYER | _FINAL
_GIVEN = ("token_ids", "sensitive", "other", "answer_tokens", "layers")  # Ports copy these.
_NAME = re.compile(rf"(?:({'|'.join(CONTEXTS)})\.)?(?:layers\.(\d+)\.)?({'|'.join(_CAUSES)})")


@dataclass(frozen=True)
class Divergence:
    name: str
    error: str  # Its size and place, in words.
    causes: str


@dataclass(frozen=True)
class Comparison:
    compared: list[str]  # In the order of computation, up to the divergence.
    skipped: list[str]  # In one trace only, or not a name of the format.
    largest_error: float
    divergence: Divergence | None

    @property
    def agree(self) -> bool:
        """Equal inputs alone prove nothing."""
        return not self.divergence and any(stage(name) not in _GIVEN for name in self.compared)


def stage(name: str) -> str:
    return name.rpartition(".")[2]


def compare(first: Path, second: Path, tolerance: float = TOLERANCE) -> Comparison:
    with _open(first) as ours, _open(second) as theirs:
        names, other_names = set(ours.keys()), set(theirs.keys())
        common = sorted(filter(_NAME.fullmatch, names & other_names), key=_order)
        skipped = sorted((names | other_names) - set(common))
        largest = 0.0
        for count, name in enumerate(common, 1):
            size, words = _difference(ours.get_tensor(name), theirs.get_tensor(name))
            if not size <= (0 if stage(name) in _GIVEN else tolerance):
                divergence = Divergence(name, words, _CAUSES[stage(name)])
                return Comparison(common[:count], skipped, size, divergence)
            largest = max(largest, size)
    return Comparison(common, skipped, largest, None)


def _open(path: Path) -> Any:
    try:
        file = safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the trace {path} ({error}). `explain --trace FILE` writes one."
        ) from error
    stated = (file.metadata() or {}).get("minimal_ccd_trace", "1")  # A port need not state it.
    check_format(path, int(stated) if stated.isdecimal() else None, FORMAT)
    return file


def _order(name: str) -> tuple[int, int, int, int]:
    match = _NAME.fullmatch(name)
    assert match
    context, layer, kind = match.groups()
    part = 0 if kind in _INPUTS else 1 if kind in _LAYER else 2
    return part, int(layer or 0), list(_CAUSES).index(kind), CONTEXTS.index(context or "base")


def _difference(first: Tensor, second: Tensor) -> tuple[float, str]:
    """The largest error, relative to its own vector's largest entry where that is above 1.

    Rounding grows with a vector's size, and a few tokens carry activations in the thousands. One
    scale for a whole tensor would let them hide an error in all the others.
    """
    first, second = torch.atleast_1d(first.double(), second.double())
    if first.shape != second.shape:
        return torch.inf, f"the shapes are {list(first.shape)} and {list(second.shape)}"
    if not first.numel():
        return torch.inf, "both are empty"
    scale = torch.minimum(first.abs().amax(-1), second.abs().amax(-1)).nan_to_num(1).clamp(min=1)
    errors = ((first - second).abs() / scale[..., None]).nan_to_num(torch.inf, torch.inf)
    place = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    size = float(errors[place])
    return (
        size,
        f"the error is {size:.2g} at {list(place)}: {first[place]:.6g} against {second[place]:.6g}",
    )
