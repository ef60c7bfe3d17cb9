"""What a method is: the questions that it asks about a row, and how it fuses their answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimal_ccd import ccd
from minimal_ccd.decode import Fusion
from minimal_ccd.methods.thresholds import threshold
from minimal_ccd.options import Options
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question
from minimal_ccd.task.task import Task

State = dict[str, Any]  # What a fit found, as JSON.
Margins = NDArray[np.float64]


class Setup(NamedTuple):
    task: Task
    layers: tuple[int, ...]  # L


@dataclass(frozen=True)
class Workbench:
    """All that a fit may see. The scored rows are not in it."""

    task: Task
    options: Options
    calibration: Sequence[Row]
    pool: Sequence[Row]  # Labelled, in a seeded order.
    margins: Callable[[Sequence[Question], str], Margins]  # The second argument names the stage.
    perplexities: Callable[[Sequence[str]], list[float]]

    def decide(self, margins: Margins, rows: Sequence[Row]) -> NDArray[np.bool_]:
        """The predictions by which a baseline judges its demonstrations."""
        rule = self.options.selection_threshold or self.options.threshold
        return margins > threshold(rule, margins, rows)


def without_coefficients(logits: Tensor) -> ccd.Fused:
    nothing = torch.full(logits.shape[:-1], torch.nan)
    return ccd.Fused(logits, nothing, nothing)


def mean_logits(logits: Tensor, shares: Tensor) -> ccd.Fused:
    """With one context, this is plain decoding."""
    return without_coefficients(logits.mean(dim=0))


@dataclass(frozen=True)
class Rule:
    questions: Callable[[Row], Sequence[Question]]  # Equally many for every row.
    fuse: Fusion = mean_logits
    examples: Callable[[Row], Sequence[Row]] | None = None  # The demonstrations, to be saved.


def in_context(context: str) -> Rule:
    return Rule(lambda row: [Question(row.values, context)])


@dataclass(frozen=True)
class Method:
    summary: str
    rule: Callable[[Setup, State], Rule]
    fit: Callable[[Workbench], State] = lambda _: {}
    check: Callable[[Task], object] = lambda _: None  # Refuses a task that it cannot serve.
    pool_size: str | None = None  # The size that says how many labelled rows it would like.
    per_cell: Callable[[Options], int] = lambda _: 0  # How many of them it needs in each cell.
    fit_calls: Callable[[Options], int] = lambda _: 0  # At most, beyond the calibration rows.
    calibrates: bool = False  # Needs calibration rows even at --threshold zero.
    cuts_by_group: bool = False
    is_approximation: bool = False  # Of its authors' method.
