"""Fits thresholds and strengths again on resampled calibration rows, for the intervals.

It needs no model: the calibration rows' margins are all that those fits depend on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minimal_ccd.decode import outcomes
from minimal_ccd.metrics import Array, Indices
from minimal_ccd.tabular.evaluation.bootstrap import REFITS, Sample, draw_weights
from minimal_ccd.tabular.evaluation.margins import Scores
from minimal_ccd.tabular.evaluation.predict import Predictions
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.methods.thresholds import group_thresholds, threshold
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.strata import groups_of


class Calibration(NamedTuple):
    rows: Sequence[Row]
    rule: str
    weights: Array  # [REFITS, rows]


def resampled(rows: Sequence[Row], rule: str, seed: int, by_label: bool) -> Calibration:
    random = np.random.default_rng([seed, 1])  # Apart from the scored rows' resamples.
    return Calibration(rows, rule, np.vstack(list(draw_weights(rows, by_label, REFITS, random))))


def with_refits(
    calibration: Calibration,
    scorer: Scorer,
    calibrated: Scores,
    predictions: Predictions,
    groups: Indices,
) -> Sample:
    """`calibrated` holds the calibration rows' scores, and `groups` the scored rows' groups."""
    (rows, rule, weights), refit = calibration, scorer.refit
    fusion = refit(calibrated.contexts, rows, rule, weights) if refit else None

    def margins_of(scores: Scores, groups: Indices, numbers: Indices) -> Array:
        return fusion(scores.contexts, groups, numbers) if fusion else scores.margin[None]

    margins = margins_of(calibrated, groups_of(rows), np.arange(REFITS))
    if scorer.has_group_thresholds:
        count = len(scorer.settings.task.groups)
        thresholds, columns = group_thresholds(rule, margins, rows, count, weights), groups
    else:
        thresholds, columns = threshold(rule, margins, rows, weights)[:, None], 0 * groups

    def refitted(numbers: Indices) -> tuple[Indices, Array]:
        own = margins_of(predictions.scores, groups, numbers)
        return outcomes(own, thresholds[numbers][:, columns]), own

    return Sample(
        predictions.outcomes, predictions.scores.margin, predictions.scores.best, refitted
    )
