"""What a method is: what it learns from training rows, and how it then scores a row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch

from minimal_ccd.decode import Fusion, margin, mean_logits
from minimal_ccd.metrics import Array, Indices
from minimal_ccd.prompt import DEFAULTS, Choices, Question
from minimal_ccd.tabular.task.rows import Row, Values, question
from minimal_ccd.tabular.task.task import Task

State = TypeVar("State")  # What a method's fit found. It is saved in fit.json.
Sizes = Mapping[str, int]
# Fits a method again, for the intervals. It takes the calibration rows' scores in each context
# [n, C, A], those rows, the threshold rule and B resamples' weights [B, n]. The function that it
# returns takes any rows' scores [N, C, A], their groups and the numbers of b resamples, and gives
# the fused margins [b, N].
Refit = Callable[[Array, Sequence[Row], str, Array], Callable[[Array, Indices, Indices], Array]]


class Settings(NamedTuple):
    task: Task
    layer_count: int
    layers: tuple[int, ...]  # L
    choices: Choices = DEFAULTS

    def margins(self, scores: Array) -> Array:
        return margin(torch.from_numpy(scores), self.task.favorable_answers).numpy()

    def question(self, values: Values, context: str = "") -> Question:
        return question(self.task, values, self.choices)._replace(context=context)


@dataclass(frozen=True)
class Scorer:
    """The questions that a method asks about a row, and the fusion of the model's outputs."""

    settings: Settings
    questions: Callable[[Row], Sequence[Question]]  # Equally many for every row.
    fusion: Fusion = mean_logits
    fusion_of_rows: Callable[[Sequence[Row]], Fusion] | None = None  # If it depends on the group.
    # With scoring=sequence: fuse the logits at every step, and not each context's finished scores.
    is_stepwise: bool = False
    is_own: bool = False  # A user's fusion. Its model outputs are stored, and its results never.
    has_group_thresholds: bool = False
    refit: Refit | None = None
    demonstrations: Callable[[Row], Sequence[Row]] | None = None  # For demonstrations.csv.


def in_context(settings: Settings, context: str) -> Scorer:
    """One question: the row after a context."""
    return Scorer(settings, lambda row: [settings.question(row.values, context)])


@dataclass(frozen=True)
class Training:
    """All that a fit may see. The scored rows are not in it."""

    settings: Settings
    calibration: Sequence[Row]
    pool: Sequence[Row]  # Labelled rows for demonstrations, in a seeded order.
    sizes: Sizes
    seed: int
    threshold: str
    selection_threshold: str
    target: str
    scores: Callable[[Sequence[Scorer], Sequence[Row]], Array]  # [scorers, rows, C, A]
    perplexities: Callable[[Sequence[str]], list[float]]


class Size(NamedTuple):
    """A number that `--size` can change."""

    default: int
    multiple_of: int = 1  # For a size that is shared out evenly among strata.


class Pool(NamedTuple):
    """The labelled rows that a method needs."""

    size: str  # The name of the size that says how many it would like.
    per_stratum: Callable[[Sizes], int]  # How many it must have of each group with each label.


@dataclass(frozen=True)
class Stateless:
    """The state of a method that learns nothing."""


@dataclass(frozen=True)
class Method(Generic[State]):
    summary: str
    scorer: Callable[[Settings, State], Scorer]
    state: type[State]
    fit: Callable[[Training], State]
    check: Callable[[Task], object] = lambda _: None  # Refuses a task that it cannot serve.
    warnings: Callable[[State], Iterable[str]] = lambda _: ()
    # Other states to score, by their strength, for a curve in the report.
    sweep: Callable[[State], Mapping[float, State]] = lambda _: {}
    sizes: Mapping[str, Size] = field(default_factory=dict)
    pool: Pool | None = None
    calibrates: bool = False  # It needs calibration rows even at --threshold zero.
    has_target: bool = False  # It aims at --target.
    has_context: bool = True  # It puts a template or demonstrations before the row.
    reads_attention: bool = False
    reads_group: bool = False  # It treats a row according to its group, beyond showing the row.
    knows_sides_alone: bool = False  # It is defined for two groups, so it uses the two sides.
    is_ablation: bool = False
    is_approximation: bool = False  # Of its authors' method.


def stateless(summary: str, scorer: Callable[[Settings], Scorer]) -> Method[Stateless]:
    return Method(summary, lambda settings, _: scorer(settings), Stateless, lambda _: Stateless())
