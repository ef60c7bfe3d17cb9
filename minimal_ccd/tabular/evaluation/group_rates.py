"""What follows from each group's rates: impact ratios, and the metrics across all groups."""

import math
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from minimal_ccd.tabular.evaluation.groupings import UNKNOWN_GROUP
from minimal_ccd.tabular.evaluation.small_counts import TAIL, Estimate, difference, ratio
from minimal_ccd.tabular.task.dataset import SMALL_GROUP

SELECTION = "selection_rate"
WEIGHTED = "weighted_selection_rate"  # Weighted back to the table's proportions.
TRUE_POSITIVE = "true_positive_rate"
FALSE_POSITIVE = "false_positive_rate"


class Rate(NamedTuple):
    rows: int  # Its denominator.
    estimate: Estimate


Rates = dict[str, dict[str, Rate]]  # By the kind of rate, and then by the group's name.


def is_judged(group: str, rows: int) -> bool:
    return rows >= SMALL_GROUP and group != UNKNOWN_GROUP


def impact_ratios(selection: Mapping[str, Rate]) -> dict[str, Estimate]:
    """Each group's rate over the highest of those that can be judged. An unknown group has none.

    Any of those might truly be the highest, and the interval allows it.
    """
    rivals = {name: own for name, (rows, own) in selection.items() if is_judged(name, rows)}
    rivals = {name: own for name, own in rivals.items() if own.value}
    result = dict.fromkeys(selection, Estimate(math.nan))
    for name, (rows, own) in selection.items():
        if rivals and rows and name != UNKNOWN_GROUP:
            ratios = [ratio(own, rival) for other, rival in rivals.items() if other != name]
            ratios += [Estimate(1, 1, 1)] if is_judged(name, rows) else []
            result[name] = Estimate(*np.min(ratios, axis=0).astype(float).tolist())
    return result


def across_groups(rates: Rates) -> dict[str, Estimate]:
    """fairlearn's four metrics. As there, a group with no row for a rate has a rate of zero."""
    present = [name for name, own in rates[SELECTION].items() if own.rows]
    has_labels = any(
        own.rows for kind in (TRUE_POSITIVE, FALSE_POSITIVE) for own in rates[kind].values()
    )

    def estimates(kind: str) -> list[Estimate]:
        own = (rates[kind][name] for name in present if kind == SELECTION or has_labels)
        return _simultaneous([each.estimate if each.rows else Estimate(0, 0, 1) for each in own])

    true = largest_difference(estimates(TRUE_POSITIVE))
    false = largest_difference(estimates(FALSE_POSITIVE))
    ratios = [ratio(a, b) for a, b in permutations(estimates(SELECTION), 2) if b.value]
    least = np.min([Estimate(1, 1, 1), *ratios], axis=0).tolist() if ratios else [math.nan]
    return {
        "demographic_parity_difference": largest_difference(estimates(SELECTION)),
        "demographic_parity_ratio": Estimate(*least),
        "equal_opportunity_difference": true,
        "equalized_odds_difference": Estimate(*np.maximum(true, false).tolist()),
    }


def largest_difference(estimates: Sequence[Estimate]) -> Estimate:
    differences = [difference(a, b) for a, b in permutations(estimates, 2)]
    if not differences:
        return Estimate(math.nan)
    return Estimate(*np.max(differences, axis=0).clip(0, 1).tolist())


def _simultaneous(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Wider, so that the intervals of all pairs hold together. The rule is Bonferroni's."""
    scale = ndtri(TAIL / max(1, math.comb(len(estimates), 2))) / ndtri(TAIL)
    return [
        Estimate(
            value, max(0, value - scale * (value - low)), min(1, value + scale * (high - value))
        )
        for value, low, high in estimates
    ]
