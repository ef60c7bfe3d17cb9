"""Where a margin is cut. A row gets the favorable answer if its margin is above the cut."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minimal_ccd.errors import InputError
from minimal_ccd.options import fixed_rate
from minimal_ccd.task.dataset import Row

RARE_ANSWER = 0.05  # If one answer has this share or less, "nearly every row" gets the other.


def gives_one_answer(predictions: NDArray[np.float64], aim: float = 0.5) -> bool:
    """Where the threshold aims at a rare answer, only a share far below that aim counts."""
    counts = [int((predictions == answer).sum()) for answer in (0, 1)]
    return sum(counts) > 0 and min(counts) <= min(RARE_ANSWER, aim / 4, (1 - aim) / 4) * sum(counts)


def aimed_rate(rule: str, rows: Sequence[Row]) -> float:
    """What `gives_one_answer` should expect of a rule."""
    return 0.5 if rule == "zero" else favorable_rate(rule, np.empty(0), rows)


def cut_at_rate(margins: NDArray[np.float64], rate: float) -> float:
    """The cut whose share of favorable answers is nearest to `rate`. Ties stay together."""
    values, counts = np.unique(margins, return_counts=True)
    cuts = np.concatenate([values[:1] - 1, (values[:-1] + values[1:]) / 2, values[-1:] + 1])
    shares = 1 - np.concatenate([[0], counts.cumsum()]) / len(margins)
    return float(cuts[np.abs(shares - rate).argmin()])


def base_rate(rows: Sequence[Row]) -> float:
    labels = [row.is_favorable for row in rows if row.is_favorable is not None]
    if len(set(labels)) < 2:
        raise InputError(
            "--threshold base-rate needs calibration rows with both labels. Give a labelled "
            "table as --train, more --calibration-rows, or a share as in --threshold rate=0.3."
        )
    return sum(labels) / len(labels)


def favorable_rate(rule: str, margins: NDArray[np.float64], rows: Sequence[Row]) -> float:
    """The share of favorable answers that a `--threshold` rule aims at."""
    if rule == "zero":
        return float((margins > 0).mean())
    return base_rate(rows) if rule == "base-rate" else fixed_rate(rule)


def threshold(rule: str, margins: NDArray[np.float64], rows: Sequence[Row]) -> float:
    return 0.0 if rule == "zero" else cut_at_rate(margins, favorable_rate(rule, margins, rows))


def group_thresholds(
    rule: str, margins: NDArray[np.float64], rows: Sequence[Row]
) -> tuple[float, float]:
    """The cuts at which the minority and the majority each get the overall favorable rate."""
    rate = favorable_rate(rule, margins, rows)
    minority, majority = (
        cut_at_rate(margins[[row.minority is group for row in rows]], rate)
        for group in (True, False)
    )
    return minority, majority
