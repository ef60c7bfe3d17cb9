"""Which rows are scored, which calibrate, and which may serve as demonstrations. No row does two.

Every sample is taken from an end of one seeded order, so a larger sample contains the smaller one
and reuses its readings.
"""

import hashlib
import logging
from collections.abc import Callable, Sequence
from itertools import chain, product
from typing import NamedTuple

from minimal_ccd.errors import InputError
from minimal_ccd.options import Options
from minimal_ccd.task.dataset import Row

log = logging.getLogger(__name__)


class Split(NamedTuple):
    scored: list[Row]  # In the table's order.
    calibration: list[Row]
    pool: list[Row]  # Labelled, from the far end of the seeded order.
    held_back: int  # Rows that would have been scored, had no fit needed them.


def shuffled(rows: Sequence[Row], seed: int) -> list[Row]:
    """By a hash, which no library's version can change."""
    return sorted(rows, key=lambda row: hashlib.sha256(f"{seed} {row.number}".encode()).digest())


def balanced(rows: Sequence[Row]) -> list[Row]:
    """The cells take turns until one runs out. Without labels the cells are the two groups."""
    labels = (True, False) if any(row.is_favorable is not None for row in rows) else (None,)
    cells = [
        [row for row in rows if (row.minority, row.is_favorable) == cell]
        for cell in product((True, False), labels)
    ]
    return list(chain.from_iterable(zip(*cells, strict=False)))


def split_rows(
    rows: Sequence[Row], train: Sequence[Row] | None, options: Options, calibration: int, pool: int
) -> Split:
    """`calibration` and `pool` are how many rows the fits would like; 0 if none is needed."""
    usable: Callable[[Sequence[Row]], list[Row]] = balanced if options.balanced else list
    order = shuffled(rows, options.seed)
    eligible = usable([r for r in order if options.only in (None, ("even", "odd")[r.number % 2])])
    if not eligible:
        raise InputError(
            "No row is left to score. --balanced needs rows of each group with each label, and "
            "--only needs rows with such numbers."
        )
    if options.rows and options.rows > len(eligible):
        log.warning("%d rows were asked for, and there are only %d.", options.rows, len(eligible))
    scored = eligible[: options.rows]

    held_back = 0
    if train is None:
        # Never more than half, and never out of a sample of the size asked for while rows are left.
        total = len(usable(order))
        spare, wanted = total - len(scored), min(calibration + pool, total // 2)
        if not (options.rows and spare):
            held_back = max(0, wanted - spare)
            held_back -= held_back % 4 if options.balanced else 0
        scored = scored[: len(scored) - held_back]
        taken = {row.number for row in scored}
        rest = [row for row in order if row.number not in taken]
    else:
        rest = shuffled(train, options.seed)
    calibrating, labelled = fitting_rows(rest, options.balanced, calibration, pool)
    return Split(sorted(scored), calibrating, labelled, held_back)


def fitting_rows(
    rest: Sequence[Row], is_balanced: bool, calibration: int, pool: int
) -> tuple[list[Row], list[Row]]:
    """The calibration rows and the pool, out of shuffled rows that are not scored.

    The pool runs backwards. Scored and calibration rows come from the front, and a balanced sample
    drains the front of its rarest cell. From the back, the pool keeps the table's proportions and
    does not change with those samples, until it is long enough to meet them.
    """
    usable = balanced(rest) if is_balanced else rest
    calibrating = usable[: min(calibration, len(usable) // 2 if pool else len(usable))]
    if calibration and len(calibrating) < 2:
        raise InputError(
            "Too few rows are left to calibrate on. Give a larger training table, apart from the "
            "scored one, or score fewer rows."
        )
    taken = {row.number for row in calibrating}
    labelled = [
        row for row in rest if pool and row.number not in taken and row.is_favorable is not None
    ]
    return list(calibrating), labelled[::-1]
