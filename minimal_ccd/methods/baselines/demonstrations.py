"""What the methods that show labelled rows to the model have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from minimal_ccd import metrics
from minimal_ccd.decode import answers
from minimal_ccd.methods.base import Scorer, Settings, Training, in_context
from minimal_ccd.methods.thresholds import threshold
from minimal_ccd.metrics import Array, Indices
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.questions import demonstrations
from minimal_ccd.task.strata import groups_and_labels


@dataclass(frozen=True)
class Demonstrations:
    """The state of a method that shows the same rows before every question."""

    examples: tuple[Row, ...]


def scorer(settings: Settings, state: Demonstrations) -> Scorer:
    plain = in_context(settings, demonstrations(settings.task, state.examples))
    return replace(plain, demonstrations=lambda _: state.examples)


def predict(
    training: Training, candidates: Sequence[Sequence[Row]], rows: Sequence[Row]
) -> list[Indices]:
    """The answers for `rows` after each list of examples. An empty list is zero-shot."""
    scorers = [scorer(training.settings, Demonstrations(tuple(each))) for each in candidates]
    return [
        answers(margins, threshold(training.selection_threshold, margins, rows))
        for margins in training.margins(scorers, rows)
    ]


def count(rows: Sequence[Row], given: Indices) -> Array:
    return metrics.count(*groups_and_labels(rows), given)
