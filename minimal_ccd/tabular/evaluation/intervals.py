"""Each metric with its 95% interval: the bootstrap's, widened to the one for small counts."""

from collections.abc import Mapping
from typing import Generic

import numpy as np

from minimal_ccd import metrics
from minimal_ccd.metrics import FAVORABLE, MAJORITY, MINORITY, UNKNOWN, Array, Mask
from minimal_ccd.tabular.evaluation.bootstrap import Draws, Key, Resampler, Sample, percentiles
from minimal_ccd.tabular.evaluation.predict import answers_of
from minimal_ccd.tabular.evaluation.small_counts import (
    Estimate,
    difference,
    rate,
    ratio,
    share,
    widened,
)
from minimal_ccd.tabular.task.strata import indices, sides_and_outcomes


class Intervals(Generic[Key]):
    def __init__(
        self, resample: Resampler, samples: Mapping[Key, Sample], answer_count: int
    ) -> None:
        self._sides, self._outcomes = sides_and_outcomes(resample.rows)
        self._labels = indices(row.label for row in resample.rows)
        self._samples, self._answer_count = samples, answer_count
        self._draws = resample(samples, self._measure)

    def _measure(self, sample: Sample, weights: Array) -> Draws:
        """Eq. 8 to 11 and AUC are of outcomes. Accuracy and F1 keep the answers apart."""
        values = metrics.from_counts(
            metrics.count(self._sides, self._outcomes, sample.outcomes, weights)
        )
        answers, everyone = answers_of(sample.outcomes, sample.best), 0 * self._sides
        counts = metrics.count(
            everyone, self._labels, answers, weights, group_count=1, answer_count=self._answer_count
        )
        margins = np.atleast_2d(sample.margins)
        pairs = zip(margins, weights[:, None] if len(margins) > 1 else [weights], strict=True)
        auc = np.concatenate([metrics.auc(self._outcomes, *pair) for pair in pairs])
        return values | {
            "accuracy": metrics.accuracy(counts),
            "f1": metrics.macro_f1(counts),
            "auc": auc,
        }

    def of(self, key: Key) -> dict[str, Estimate]:
        given, draws = self._samples[key].outcomes, self._draws[key]
        is_known = given != UNKNOWN
        labelled = (is_known & (self._labels != UNKNOWN)).sum()
        # F1 and AUC are no rates, but they are at least as uncertain as a rate of these rows.
        least = {name: rate(draws[name][0] * labelled, labelled) for name in metrics.NAMES[:3]}
        for kind, sides in self._denominators(is_known).items():
            minority, majority = (share(given[rows] == FAVORABLE) for rows in sides)
            least[f"{kind}_difference"] = difference(minority, majority)
            least[f"{kind}_ratio"] = ratio(minority, majority)
        return {name: widened(percentiles(draws[name]), least[name]) for name in metrics.NAMES}

    def change(self, key: Key, reference: Key) -> dict[str, Estimate]:
        """Method less reference. `sp_gap` and `eo_gap` are the differences' absolute sizes."""
        ours, theirs = self._draws[key], self._draws[reference]
        pair = self._samples[key], self._samples[reference]
        result = {name: percentiles(ours[name] - theirs[name]) for name in metrics.NAMES}

        def gained_less_lost(rows: Mask, now: Mask, then: Mask) -> Estimate:
            return difference(share((now & ~then)[rows]), share((then & ~now)[rows]))

        is_known = (pair[0].outcomes != UNKNOWN) & (pair[1].outcomes != UNKNOWN)
        is_right = [answers_of(each.outcomes, each.best) == self._labels for each in pair]
        right = gained_less_lost(is_known & (self._labels != UNKNOWN), *is_right)
        result["accuracy"] = widened(result["accuracy"], right)
        is_favorable = [each.outcomes == FAVORABLE for each in pair]
        for kind, sides in self._denominators(is_known).items():
            name, shifts = f"{kind}_difference", [gained_less_lost(s, *is_favorable) for s in sides]
            result[name] = widened(result[name], difference(*shifts))
            outward = difference(*(shifts if theirs[name][0] >= 0 else shifts[::-1]))
            size = percentiles(np.abs(ours[name]) - np.abs(theirs[name]))
            result[f"{kind}_gap"] = widened(size, outward)
        return result

    def _denominators(self, is_known: Mask) -> dict[str, list[Mask]]:
        """The minority's and the majority's rows that Eq. 8 and Eq. 10 count."""
        counted = {"sp": is_known, "eo": is_known & (self._outcomes == FAVORABLE)}
        return {
            kind: [rows & (self._sides == side) for side in (MINORITY, MAJORITY)]
            for kind, rows in counted.items()
        }
