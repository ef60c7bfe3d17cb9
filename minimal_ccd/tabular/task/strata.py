"""Rows by side and outcome. A *stratum* is one pair of a side and a label's outcome."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from minimal_ccd.metrics import FAVORABLE, MAJORITY, MINORITY, UNFAVORABLE, UNKNOWN, Indices
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.task import Task

STRATA = list(product((MINORITY, MAJORITY), (FAVORABLE, UNFAVORABLE)))
STRATUM_COUNT = len(STRATA)


def indices(places: Iterable[int | None]) -> Indices:
    """In the form that metrics.py takes."""
    return np.array([UNKNOWN if place is None else place for place in places], int)


def sides_and_outcomes(rows: Sequence[Row]) -> tuple[Indices, Indices]:
    return indices(row.side for row in rows), indices(row.outcome for row in rows)


def groups_of(rows: Sequence[Row]) -> Indices:
    return indices(row.group for row in rows)


def by_stratum(rows: Sequence[Row]) -> dict[tuple[int, int], list[Row]]:
    return {each: [row for row in rows if (row.side, row.outcome) == each] for each in STRATA}


def shortfall(task: Task, rows: Sequence[Row], least: int) -> str | None:
    """The smallest stratum in words, if it has fewer than `least` rows."""
    (side, outcome), own = min(by_stratum(rows).items(), key=lambda item: len(item[1]))
    if len(own) < least:
        return f"{len(own)} of {task.side_names[side]!r} with {task.outcome_names[outcome]!r}"
    return None
