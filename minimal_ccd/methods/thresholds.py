"""Where margins are cut. A row gets the favorable answer if its margin is above its threshold.

A *rule* is a value of `--threshold`: zero, base-rate, or a share such as rate=0.3.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minimal_ccd.decode import answers
from minimal_ccd.errors import InputError
from minimal_ccd.metrics import UNKNOWN, Array, Indices
from minimal_ccd.prompt import FAVORABLE
from minimal_ccd.task.dataset import Row

RARE_ANSWER = 0.05  # If one answer has this share or less, nearly every row gets the other.


class Thresholds(NamedTuple):
    overall: float
    by_group: tuple[float, ...] = ()  # Where a method has them. A row of no group gets `overall`.

    def of(self, group: int | None) -> float:
        return self.by_group[group] if self.by_group and group is not None else self.overall

    def of_rows(self, rows: Sequence[Row]) -> Array:
        return np.array([self.of(row.group) for row in rows])


def threshold(rule: str, margins: Array, rows: Sequence[Row]) -> float:
    return 0.0 if rule == "zero" else threshold_at_rate(margins, aimed_rate(rule, rows))


def group_thresholds(rule: str, margins: Array, rows: Sequence[Row]) -> tuple[float, ...]:
    """The thresholds at which each group gets the favorable rate that the rule gives overall."""
    rate = (
        float(np.mean(answers(margins) == FAVORABLE)) if rule == "zero" else aimed_rate(rule, rows)
    )
    groups = np.array([row.group for row in rows])
    return tuple(threshold_at_rate(margins[groups == each], rate) for each in np.unique(groups))


def threshold_at_rate(margins: Array, rate: float) -> float:
    """The threshold whose share of favorable answers is nearest to `rate`. Ties stay together."""
    values, counts = np.unique(margins, return_counts=True)
    between = np.concatenate([values[:1] - 1, (values[:-1] + values[1:]) / 2, values[-1:] + 1])
    shares = 1 - np.concatenate([[0], counts.cumsum()]) / len(margins)
    return float(between[np.abs(shares - rate).argmin()])


def aimed_rate(rule: str, rows: Sequence[Row]) -> float:
    """The share of favorable answers that a rule aims at. `zero` has no aim, so it gives a half."""
    if rule == "zero":
        return 0.5
    return base_rate(rows) if rule == "base-rate" else fixed_rate(rule)


def base_rate(rows: Sequence[Row]) -> float:
    is_favorable = [row.label == FAVORABLE for row in rows if row.label is not None]
    if len(set(is_favorable)) < 2:
        raise InputError(
            "--threshold base-rate needs calibration rows with both labels. Give a labelled "
            "table as --train, more --calibration-rows, or a share as in --threshold rate=0.3."
        )
    return sum(is_favorable) / len(is_favorable)


def fixed_rate(rule: str) -> float:
    match = re.fullmatch(r"rate=(0?\.\d+)", rule)
    if not match or not float(match[1]):
        raise InputError(
            f"Unknown threshold {rule!r}. Use zero, base-rate, or a share between 0 and 1 such "
            "as rate=0.3."
        )
    return float(match[1])


def check_rule(rule: str) -> None:
    if rule not in ("zero", "base-rate"):
        fixed_rate(rule)


def gives_one_answer(given: Indices, aim: float = 0.5) -> bool:
    """Where the threshold aims at a rare answer, only a share far below that aim counts."""
    is_favorable = given[given != UNKNOWN] == FAVORABLE
    rarer = min(is_favorable.sum(), (~is_favorable).sum())
    most = min(RARE_ANSWER, aim / 4, (1 - aim) / 4) * len(is_favorable)
    return bool(len(is_favorable) and rarer <= most)
