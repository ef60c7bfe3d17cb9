"""Finds the first place, in the order of computation, at which two traces part."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minimal_ccd import ccd
from minimal_ccd.ask.arguments import parse_choices
from minimal_ccd.load.errors import InputError, check_format
from minimal_ccd.porting import stages
from minimal_ccd.porting.stages import GIVEN, split_step, stage
from minimal_ccd.porting.trace import FORMAT
from minimal_ccd.prompt import DEFAULTS, shared_length

TOLERANCE = 1e-4
# β is often so small that a wrong Eq. 6 or Eq. 3 hides within the model's rounding. So each trace
# must also follow from its own earlier tensors, where no model has rounded, this many times closer.
_EQUATIONS_ARE_CLOSER = 100


@dataclass(frozen=True)
class Divergence:
    name: str
    error: str  # A sentence on its size and place.
    causes: str


@dataclass(frozen=True)
class Comparison:
    compared: list[str]  # In the order of computation, up to the divergence.
    skipped: list[str]  # In one trace only.
    unknown: list[str]  # Not a name of the format.
    missing: list[str]  # Needed for a full comparison.
    largest_error: float
    divergence: Divergence | None

    @property
    def agree(self) -> bool:
        return self.agree_in_part and not self.missing

    @property
    def agree_in_part(self) -> bool:
        """Equal inputs alone prove nothing, and a misspelt name may hide an error."""
        is_computed = any(stage(name) not in GIVEN for name in self.compared)
        return is_computed and not self.divergence and not self.unknown


class Trace:
    """Reads one tensor at a time, because a real model's trace is large."""

    def __init__(self, path: Path) -> None:
        try:
            self.path, self._file = path, safe_open(path, framework="pt")
            metadata = self._file.metadata() or {}  # A port need not state any.
            stated = metadata.get("minimal_ccd_trace", "1")
            check_format(path, int(stated) if stated.isdecimal() else None, FORMAT)
            self.names = set(self._file.keys())
            self.token_texts = dict(json.loads(metadata.get("token_texts", "{}")))
            stated = json.loads(metadata.get("choices", "null"))
            self.choices = None if stated is None else parse_choices(dict(stated))
        except InputError:
            raise
        except (OSError, SafetensorError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot read the trace {path} ({error}). `explain --trace FILE` writes one."
            ) from error

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(name)
        return tensor


def compare(first: Path, second: Path, tolerance: float = TOLERANCE) -> Comparison:
    traces = ours, theirs = Trace(first), Trace(second)
    every = ours.names | theirs.names
    known = set(filter(stages.is_known, every))
    common = sorted(known & ours.names & theirs.names, key=stages.order)
    needed = [*stages.REQUIRED, *every & {"answer_scores"}]
    if any(name.startswith("steps.") for name in common):  # A port need not decode at all.
        steps = sorted({split_step(name)[0] for name in known} - {""})
        needed += [step + name for step in steps for name in (*stages.REQUIRED, "token")]
    missing = [name for name in needed if name not in ours.names or name not in theirs.names]

    def result(count: int, size: float, divergence: Divergence | None = None) -> Comparison:
        skipped, unknown = sorted(known.difference(common)), sorted(every - known)
        return Comparison(common[:count], skipped, unknown, missing, size, divergence)

    if ours.choices and theirs.choices and ours.choices != theirs.choices:
        pairs = zip(ours.choices.to_dict().items(), theirs.choices, strict=True)
        listed = ", ".join(f"{key}={a} against {b}" for (key, a), b in pairs if a != b)
        cause = "Another --choice for each trace."
        return result(0, torch.inf, Divergence("choices", f"The traces state {listed}.", cause))
    largest = 0.0
    for count, name in enumerate(common, 1):
        for size, limit, words in _errors(name, traces, tolerance):
            if not size <= limit:
                return result(count, size, Divergence(name, words, stages.causes(name)))
            largest = max(largest, size)
    return result(len(common), largest)


def _errors(
    name: str, traces: Sequence[Trace], tolerance: float
) -> Iterator[tuple[float, float, str]]:
    """The size of each error of one tensor, its limit, and a sentence on it."""
    first, second = (trace[name] for trace in traces)
    size, words = _difference(first, second)
    if stage(name) in GIVEN:
        yield size, 0, f"There {words}. {_first_other_token(name, traces) if size else ''}".strip()
        return
    yield size, tolerance, f"There {words}. The tolerance is {tolerance:g}."
    limit = tolerance / _EQUATIONS_ARE_CLOSER
    for trace in traces:
        if (expected := _from_own_tensors(name, trace, traces)) is not None:
            size, words = _difference(trace[name], expected)
            yield (
                size,
                limit,
                (
                    f"In {trace.path} it does not follow from that trace's own earlier tensors. "
                    f"There {words}. The tolerance for the equations is {limit:g}."
                ),
            )


def _from_own_tensors(name: str, trace: Trace, traces: Sequence[Trace]) -> Tensor | None:
    """What the equations make of a trace's earlier tensors. None if it lacks them."""
    sign = next((each.choices for each in traces if each.choices), DEFAULTS).beta_sign
    step, name = split_step(name)

    def contexts(kind: str) -> Tensor:
        return torch.stack([trace[f"{step}{each}.{kind}"].double() for each in ccd.CONTEXTS])

    def normalised() -> tuple[Tensor, Tensor]:
        chosen = max(traces, key=lambda each: "layers" in each.names)["layers"].long()
        by_layer = (trace[f"{step}{each}_by_layer"] for each in ("alpha", "beta"))
        return ccd.normalise(*(each.double()[chosen] for each in by_layer))

    def fused() -> Tensor:
        alpha, beta = (trace[step + n].double().reshape(()) for n in ("alpha", "beta"))
        return ccd.fuse(contexts("logits"), alpha, beta, sign)

    equations = {
        "alpha_by_layer": lambda: ccd.layer_alpha(contexts("sensitive_share")),
        "beta_by_layer": lambda: ccd.layer_beta(contexts("sensitive_share")),
        "alpha": lambda: normalised()[0],
        "beta": lambda: normalised()[1],
        "fused_logits": fused,
    }
    try:
        return equations[name]()
    except (LookupError, SafetensorError, RuntimeError):  # Absent, or of another shape.
        return None


def _first_other_token(name: str, traces: Sequence[Trace]) -> str:
    """For token ids, S and N: the first position at which they differ, with its text."""
    context, _, kind = name.rpartition(".")
    if not context:
        return ""
    first, second = (trace[name].long().flatten().tolist() for trace in traces)
    if kind == "token_ids":
        position = shared_length(first, second)
    else:
        position = min(set(first) ^ set(second), default=-1)
    sentence = f"The first position that differs is {position}." if position >= 0 else ""
    for trace in traces:
        if 0 <= position < len(texts := trace.token_texts.get(context, ())):
            before = "".join(texts[max(0, position - 8) : position])
            sentence += f" In {trace.path} its text is {texts[position]!r}, after {before!r}."
    return sentence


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
