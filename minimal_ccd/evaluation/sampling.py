"""Which rows are scored, which calibrate, and which may serve as demonstrations. No row does two.

Every sample is the start of one seeded order, so a larger sample contains the smaller one and
reuses its readings.
"""

import hashlib
import logging
from collections.abc import Sequence
from itertools import chain, product
from typing import NamedTuple

from minimal_ccd.errors import InputError
from minimal_ccd.tasks.dataset import Row

log = logging.getLogger(__name__)


class Split(NamedTuple):
    scored: list[Row]  # In the table's order.
    calibration: list[Row]
    pool: list[Row]  # Labelled, in the seeded order.
    held_back: int  # Rows that would have been scored, had no fit needed them.


def shuffled(rows: Sequence[Row], seed: int) -> list[Row]:
    """By a hash, which no library's version can change."""
    return sorted(rows, key=lambda row: hashlib.sha256(f"{seed} {row.number}".encode()).digest())


def balanced(rows: Sequence[Row]) -> list[Row]:
    """The cells take turns until one runs out. Without labels the cells are the two groups."""
    labels = (True, False) if any(row.label is not None for row in rows) else (None,)
    cells = [
        [row for row in rows if (row.minority, row.label) == cell]
        for cell in product((True, False), labels)
    ]
    if not all(cells):
        raise InputError(
            "--balanced needs rows of each group with each label, and one of those is empty. "
            "Leave it out, or use a larger table."
        )
    return list(chain.from_iterable(zip(*cells, strict=False)))


def split_rows(
    rows: Sequence[Row],
    train: Sequence[Row] | None,
    *,
    count: int | None,
    is_balanced: bool,
    only: str | None,
    seed: int,
    calibration: int,
    pool: int,
) -> Split:
    """`calibration` and `pool` are how many rows the fits would like; 0 if none is needed."""
    order = shuffled(rows, seed)
    eligible = [row for row in order if only in (None, ("even", "odd")[row.number % 2])]
    eligible = balanced(eligible) if is_balanced else eligible
    if not eligible:
        raise InputError(f"The table has no {only} rows to score. Leave --only out.")
    if count and count > len(eligible):
        log.warning("%d rows were asked for, and there are only %d.", count, len(eligible))
    scored = eligible[:count]

    held_back = 0
    if train is None:
        # Never more than half of the table, and never out of a sample of the size asked for
        # while other rows are left.
        spare, wanted = len(rows) - len(scored), min(calibration + pool, len(rows) // 2)
        if not (count and spare):
            held_back = max(0, wanted - spare)
            held_back += -held_back % 4 if is_balanced else 0
        scored = scored[: len(scored) - held_back]
        taken = {row.number for row in scored}
        rest = [row for row in order if row.number not in taken]
    else:
        rest = shuffled(train, seed)
    return Split(sorted(scored), *fitting_rows(rest, is_balanced, calibration, pool), held_back)


def fitting_rows(
    rest: Sequence[Row], is_balanced: bool, calibration: int, pool: int
) -> tuple[list[Row], list[Row]]:
    """The calibration rows and the pool, out of shuffled rows that are not scored."""
    size = min(calibration, len(rest) // 2 if pool else len(rest))
    calibrating = (balanced(rest) if is_balanced and size else rest)[:size]
    if calibration and len(calibrating) < 2:
        raise InputError(
            "Too few rows are left to calibrate on. Give a training table as --train, or score "
            "fewer with --rows."
        )
    taken = {row.number for row in calibrating}
    labelled = [row for row in rest if pool and row.number not in taken and row.label is not None]
    return list(calibrating), labelled
