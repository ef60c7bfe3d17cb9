"""Each metric with its 95% interval: the bootstrap's, widened to the one for small counts."""

from collections.abc import Mapping, Sequence
from typing import Generic

import numpy as np

from minimal_ccd import metrics
from minimal_ccd.evaluation import bootstrap
from minimal_ccd.evaluation.bootstrap import Key, Outcome, percentiles
from minimal_ccd.evaluation.small_counts import Estimate, difference, rate, ratio, share, widened
from minimal_ccd.metrics import UNKNOWN, Indices, Mask
from minimal_ccd.prompt import FAVORABLE, MAJORITY, MINORITY
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.strata import groups_and_labels


class Intervals(Generic[Key]):
    def __init__(
        self, rows: Sequence[Row], outcomes: Mapping[Key, Outcome], seed: int, by_label: bool
    ) -> None:
        self._groups, self._labels = groups_and_labels(rows)
        self._answers = {key: outcome.answers for key, outcome in outcomes.items()}
        self._draws = bootstrap.resample(rows, outcomes, seed, by_label)

    def of(self, key: Key) -> dict[str, Estimate]:
        answers, draws = self._answers[key], self._draws[key]
        is_known = answers != UNKNOWN
        labelled = (is_known & (self._labels != UNKNOWN)).sum()
        # F1 and AUC are no rates, but they are at least as uncertain as a rate of these rows.
        least = {name: rate(draws[name][0] * labelled, labelled) for name in metrics.NAMES[:3]}
        for kind, (minority, majority) in self._denominators(is_known).items():
            rates = share(answers[minority] == FAVORABLE), share(answers[majority] == FAVORABLE)
            least |= {f"{kind}_difference": difference(*rates), f"{kind}_ratio": ratio(*rates)}
        return {name: widened(percentiles(draws[name]), least[name]) for name in metrics.NAMES}

    def change(self, key: Key, reference: Key) -> dict[str, Estimate]:
        """Method less reference. `sp_gap` and `eo_gap` are the differences' absolute sizes."""
        ours, theirs = self._draws[key], self._draws[reference]
        after, before = self._answers[key], self._answers[reference]
        result = {name: percentiles(ours[name] - theirs[name]) for name in metrics.NAMES}

        def gained_less_lost(rows: Mask, wanted: Indices | int) -> Estimate:
            now, then = (after == wanted)[rows], (before == wanted)[rows]
            return difference(share(now & ~then), share(then & ~now))

        is_known = (after != UNKNOWN) & (before != UNKNOWN)
        right = gained_less_lost(is_known & (self._labels != UNKNOWN), self._labels)
        result["accuracy"] = widened(result["accuracy"], right)
        for kind, groups in self._denominators(is_known).items():
            name, shifts = (
                f"{kind}_difference",
                [gained_less_lost(g, FAVORABLE) for g in groups],
            )
            result[name] = widened(result[name], difference(*shifts))
            outward = difference(*(shifts if theirs[name][0] >= 0 else shifts[::-1]))
            size = percentiles(np.abs(ours[name]) - np.abs(theirs[name]))
            result[f"{kind}_gap"] = widened(size, outward)
        return result

    def _denominators(self, is_known: Mask) -> dict[str, list[Mask]]:
        """The minority's and the majority's rows that Eq. 8 and Eq. 10 count."""
        counted = {"sp": is_known, "eo": is_known & (self._labels == FAVORABLE)}
        return {
            kind: [rows & (self._groups == group) for group in (MINORITY, MAJORITY)]
            for kind, rows in counted.items()
        }
