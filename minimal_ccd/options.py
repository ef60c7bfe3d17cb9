"""The options of a run. The model's config and the task are separate things."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from minimal_ccd.errors import InputError, suggest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TARGETS = ("statistical-parity", "equal-opportunity")
PARTS = ("methods", "baselines", "templates", "layers", "fixed-alpha", "stability")
SIZES = {
    "fcg.pool": 2000,
    "fcg.clusters": 8,
    "fcg.neighbours": 5,
    "fcg.rows": 60,
    "fcg.rounds": 10,
    "fcg.shots": 8,
    "fads.pool": 2000,
    "fads.clusters": 64,
    "fads.even": 16,
    "fads.kept": 8,
    "fads.shots": 8,
    "judge.pool": 2000,
    "judge.jury": 40,
    "judge.candidates": 32,
    "judge.shots": 4,
    "preamble.sentences": 3,
    "study.sets": 5,
    "study.variants": 4,
}
# Sizes that are shared out evenly among cells.
_MULTIPLES = {
    "fcg.shots": 2,
    "fcg.rows": 4,
    "fads.shots": 4,
    "judge.jury": 4,
    "judge.candidates": 4,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command's flag of the same name; docs/commands.md describes them."""

    methods: Sequence[str] = ()  # Empty: zero-shot and fair-ccd, or those of a saved fit.
    rows: int | None = None
    balanced: bool = False
    only: str | None = None
    seed: int = 0
    threshold: str = "zero"
    selection_threshold: str | None = None
    calibration_rows: int = 256
    target: str = TARGETS[0]
    layers: str | None = None
    decode: str = "answers"
    max_tokens: int = 32
    engine: str = "fast"
    sizes: Mapping[str, int] = field(default_factory=dict)
    flip_rows: int | None = None
    show_rows: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "methods", as_names(self.methods))
        check_choice("decode mode", self.decode, ("answers", "free"))
        check_choice("engine", self.engine, ("fast", "reference"))
        check_choice("target", self.target, TARGETS)
        check_choice("choice of --only", self.only or "odd", ("odd", "even"))
        least = {"rows": 1, "calibration_rows": 2, "max_tokens": 1}
        for name in ("seed", "flip_rows", "show_rows", *least):
            if (value := getattr(self, name)) is not None:
                check_count(f"--{name.replace('_', '-')}", value, least.get(name, 0))
        for name, value in self.sizes.items():
            check_choice("size", name, SIZES)
            check_count(name, value, 1)
            if value % _MULTIPLES.get(name, 1):
                raise InputError(f"{name} must be a multiple of {_MULTIPLES[name]}, not {value}.")
        for rule in (self.threshold, self.selection_threshold or "zero"):
            if rule not in ("zero", "base-rate"):
                fixed_rate(rule)
        if self.decode == "free" and self.threshold != "zero":
            raise InputError("--decode free has no margin to cut. Use it with --threshold zero.")

    def size(self, name: str) -> int:
        return self.sizes.get(name, SIZES[name])


def as_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """A list, or the same with commas between, without repeats."""
    parts = names.split(",") if isinstance(names, str) else names
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {what} {value!r}. {suggest(str(value), choices, most=20)}")


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def fixed_rate(rule: str) -> float:
    match = re.fullmatch(r"rate=(0?\.\d+)", str(rule))
    if not match or not float(match[1]):
        raise InputError(
            f"Unknown threshold {rule!r}. Use zero, base-rate, or a share between 0 and 1 such "
            "as rate=0.3."
        )
    return float(match[1])


def parse_layers(text: str, count: int) -> tuple[int, ...]:
    """`10-`, `10-20` or `3,5,8-9`, counted from zero with both ends included."""
    layers: set[int] = set()
    for part in str(text).split(","):
        match = re.fullmatch(r"(\d+)(?:(-)(\d*))?", part.strip())
        first = int(match[1]) if match else 0
        last = int(match[3] or count - 1) if match and match[2] else first
        if not match or not first <= last < count:
            raise InputError(
                f"Cannot use the layers {text!r}: this model's are 0 to {count - 1}. "
                f"Give them as in {count // 3}- or 0-{count - 1}."
            )
        layers.update(range(first, last + 1))
    return tuple(sorted(layers))
