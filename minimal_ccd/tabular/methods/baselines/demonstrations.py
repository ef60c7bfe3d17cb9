"""What the methods that show labelled rows to the model have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from minimal_ccd import metrics
from minimal_ccd.decode import outcomes
from minimal_ccd.metrics import Array, Indices
from minimal_ccd.tabular.methods.base import Scorer, Settings, Training, in_context
from minimal_ccd.tabular.methods.thresholds import threshold
from minimal_ccd.tabular.task.rows import Row, demonstrations, sides_and_outcomes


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
    """The outcomes for `rows` after each list of examples. An empty list is zero-shot."""
    scorers = [scorer(training.settings, Demonstrations(tuple(each))) for each in candidates]
    return [
        outcomes(margins, threshold(training.selection_threshold, margins, rows))
        for margins in training.settings.margins(training.scores(scorers, rows)[:, :, 0])
    ]


def count(rows: Sequence[Row], given: Indices) -> Array:
    return metrics.count(*sides_and_outcomes(rows), given)
