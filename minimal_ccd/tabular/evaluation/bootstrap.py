"""Seeded resamples of the rows, and what a method would answer in each.

Rows are resampled within their group, and in a balanced sample within their label too. Where a
threshold or a strength was fitted, each resample also fits it again, on resampled calibration rows.
That needs no model, only those rows' margins. Demonstrations stay fixed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minimal_ccd.decode import outcomes
from minimal_ccd.metrics import FAVORABLE, Array, Indices
from minimal_ccd.tabular.evaluation.margins import Scores
from minimal_ccd.tabular.evaluation.small_counts import TAIL, Estimate
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.methods.thresholds import group_thresholds, threshold
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.strata import groups_of, sides_and_outcomes

RESAMPLES = 1000
REFITS = 250  # Each serves several resamples, because fitting a strength is slow.
_BLOCK_CELLS = 250_000  # Resamples × rows held at one time.

# From the numbers of b refits to their outcomes [b, N], and their margins [b or 1, N].
Refitted = Callable[[Indices], tuple[Indices, Array]]


class Sample(NamedTuple):
    """One method's predictions for the rows."""

    outcomes: Indices  # [N]
    margins: Array  # [N]
    best: Array  # [N, 2]: each row's best answer of each outcome.
    refitted: Refitted | None = None


class Calibration:
    """The calibration rows, and their resamples."""

    def __init__(self, rows: Sequence[Row], rule: str, seed: int, by_label: bool) -> None:
        self.rows, self.rule = rows, rule
        # The 1 keeps these apart from the scored rows' resamples.
        self.weights = np.vstack(list(draw_weights(rows, by_label, REFITS, [seed, 1])))

    def refit(self, scorer: Scorer, own: Scores, scored: Scores, groups: Indices) -> Refitted:
        """`own` holds the calibration rows' scores, and `groups` the scored rows' groups."""
        rows, rule, weights = self.rows, self.rule, self.weights
        fusion = scorer.refit(own.contexts, rows, rule, weights) if scorer.refit else None

        def margins_of(scores: Scores, groups: Indices, numbers: Indices) -> Array:
            return fusion(scores.contexts, groups, numbers) if fusion else scores.margin[None]

        margins = margins_of(own, groups_of(rows), np.arange(REFITS))
        if scorer.has_group_thresholds:
            count = len(scorer.settings.task.groups)
            thresholds, columns = group_thresholds(rule, margins, rows, count, weights), groups
        else:
            thresholds, columns = threshold(rule, margins, rows, weights)[:, None], 0 * groups

        def refitted(numbers: Indices) -> tuple[Indices, Array]:
            margins = margins_of(scored, groups, numbers)
            return outcomes(margins, thresholds[numbers][:, columns]), margins

        return refitted


def draw_weights(
    rows: Sequence[Row], by_label: bool, count: int, seed: int | Sequence[int]
) -> Iterator[Array]:
    """How often each row is drawn, in blocks of resamples."""
    random, groups = np.random.default_rng(seed), groups_of(rows)
    strata = 2 * groups + ((sides_and_outcomes(rows)[1] == FAVORABLE) & by_label)
    members = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    block = _BLOCK_CELLS // len(rows) + 1
    for first in range(0, count, block):
        weights = np.zeros((min(block, count - first), len(rows)))
        for places in members:
            evenly = np.full(len(places), 1 / len(places))
            weights[:, places] = random.multinomial(len(places), evenly, len(weights))
        yield weights


def percentiles(draws: Array) -> Estimate:
    """From a value, and then its value in each resample.

    No interval if it is undefined in more resamples than one tail holds.
    """
    value, defined = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
    if np.isnan(value) or len(defined) < (1 - TAIL) * RESAMPLES:
        return Estimate(value)
    low, high = np.quantile(defined, [TAIL, 1 - TAIL])
    return Estimate(value, float(low), float(high))
