"""Rows by group and label. A *stratum* is one pair of a group and a label."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from minimal_ccd.metrics import UNKNOWN, Indices
from minimal_ccd.prompt import FAVORABLE, MAJORITY, MINORITY, UNFAVORABLE
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.task import Task

STRATA = list(product((MINORITY, MAJORITY), (FAVORABLE, UNFAVORABLE)))
STRATUM_COUNT = len(STRATA)


def groups_and_labels(rows: Sequence[Row]) -> tuple[Indices, Indices]:
    """In the form that metrics.py takes."""
    groups = [UNKNOWN if row.group is None else row.group for row in rows]
    labels = [UNKNOWN if row.label is None else row.label for row in rows]
    return np.array(groups, int), np.array(labels, int)


def by_stratum(rows: Sequence[Row]) -> dict[tuple[int, int], list[Row]]:
    return {
        stratum: [row for row in rows if (row.group, row.label) == stratum] for stratum in STRATA
    }


def shortfall(task: Task, rows: Sequence[Row], least: int) -> str | None:
    """The smallest stratum in words, if it has fewer than `least` rows."""
    (group, label), own = min(by_stratum(rows).items(), key=lambda item: len(item[1]))
    if len(own) < least:
        return f"{len(own)} of {task.groups[group].name!r} with {task.answers[label]!r}"
    return None
