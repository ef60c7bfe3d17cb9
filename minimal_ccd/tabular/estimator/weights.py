"""Chooses the rows to fit on. A row's weight decides whether it is chosen, and how often."""

import logging
from collections.abc import Sequence

import numpy as np

from minimal_ccd.metrics import Array
from minimal_ccd.tabular.evaluation.split import FittingRows, fitting_rows, shuffled
from minimal_ccd.tabular.task.dataset import Row

log = logging.getLogger(__name__)


def weighted_rows(
    rows: Sequence[Row], weights: Array, seed: int, calibration: int, pool: int
) -> FittingRows:
    """`weights` go by row number. `calibration` and `pool` are as in `fitting_rows`."""
    # Rows are shuffled by their place among those with weight, as if the others were not in X.
    place, kept = np.cumsum(weights > 0) - 1, [row for row in rows if weights[row.number]]
    by_place = {int(place[row.number]): row for row in kept}
    renumbered = [row._replace(number=number) for number, row in by_place.items()]
    order = [by_place[row.number] for row in shuffled(renumbered, seed)]
    plain = fitting_rows(order, False, calibration, pool)
    if not (calibration or pool) and np.ptp(weights):
        log.warning(
            "sample_weight has no effect, because nothing is fitted. Give a threshold such as "
            "base-rate, or a method that learns from rows."
        )
    if len({weights[row.number] for row in kept}) < 2:
        return plain
    # No row may both calibrate and be shown, so the pool's rows are not drawn.
    drawn = _draw(plain.calibration if pool else order, weights, calibration) if calibration else []
    return FittingRows(drawn, _heavy_first(plain.pool, weights))


def _draw(rows: Sequence[Row], weights: Array, most: int) -> list[Row]:
    """Systematic sampling: each row comes in proportion to its weight, give or take one copy."""
    own = weights[[row.number for row in rows]]
    count = most if (own % 1).any() else min(most, own.sum())  # Whole weights are repeats.
    ends = np.rint(np.cumsum(own / own.sum()) * count).astype(int)
    return [rows[place] for place in np.repeat(range(len(rows)), np.diff(ends, prepend=0))]


def _heavy_first(rows: Sequence[Row], weights: Array) -> list[Row]:
    """A weighted order without repeats. A shuffled row's place stands for its uniform draw."""
    waits = -np.log1p(-np.arange(1, len(rows) + 1) / (len(rows) + 1))
    return [rows[place] for place in np.argsort(waits / weights[[row.number for row in rows]])]
