"""Equations 8 to 11, with accuracy, macro F1 and AUC.

a₀ is the minority and Y = 1 the favorable outcome, so a negative difference means that the
minority is worse off. Ours: Eq. 9 and 11 get no ε. A zero denominator gives NaN, "undefined".

`counts` is [..., group, label, prediction]. Group 0 is the minority, and label 2 is "unknown".
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from minimal_ccd.task.dataset import Row

Array = NDArray[np.float64]
NAMES = ("accuracy", "f1", "auc", "sp_difference", "sp_ratio", "eo_difference", "eo_ratio")
SMALL_GAP = 0.05  # The largest difference that counts as closed.


def count(minority: ArrayLike, labels: Array, predictions: Array, weights: Array) -> Array:
    """Rows [N] and weights [..., N] -> counts. A label may be NaN; a NaN prediction is left out."""
    groups = np.stack([minority, np.logical_not(minority)])
    outcomes = np.stack([labels == 0, labels == 1, np.isnan(labels)])
    answers = np.stack([predictions == 0, predictions == 1])
    member = groups[:, None, None] & outcomes[:, None] & answers  # [2, 3, 2, N]
    counts: Array = np.tensordot(weights, member.astype(float), axes=(-1, -1))
    return counts


def count_rows(rows: Sequence["Row"], predictions: ArrayLike) -> Array:
    minority, labels = [row.minority for row in rows], [row.is_favorable for row in rows]
    return count(
        np.array(minority, bool), np.array(labels, float), np.array(predictions), np.ones(len(rows))
    )


def divide(numerator: Array, denominator: Array) -> Array:
    return numerator / np.where(denominator == 0, np.nan, denominator)


def favorable_rates(counts: Array) -> Array:
    """P(Ŷ = 1): [..., prediction] -> [...]."""
    return divide(counts[..., 1], counts.sum(-1))


def statistical_parity(counts: Array) -> Array:
    """Eq. 8: each group's share of favorable predictions, [..., group]."""
    return favorable_rates(counts.sum(-2))


def true_positive_rate(counts: Array) -> Array:
    """Eq. 10: the same share among the rows whose label is favorable, [..., group]."""
    return favorable_rates(counts[..., 1, :])


def difference_and_ratio(rates: Array) -> tuple[Array, Array]:
    """Eq. 9 and 11: the minority's rate less, and over, the majority's."""
    return rates[..., 0] - rates[..., 1], divide(rates[..., 0], rates[..., 1])


def accuracy(counts: Array) -> Array:
    confusion = counts.sum(-3)[..., :2, :]
    return divide(confusion[..., 0, 0] + confusion[..., 1, 1], confusion.sum((-2, -1)))


def macro_f1(counts: Array) -> Array:
    """The mean F1 of the classes that occur among the labels or the predictions."""
    confusion = counts.sum(-3)[..., :2, :]
    hits = np.diagonal(confusion, axis1=-2, axis2=-1)
    each = divide(2 * hits, confusion.sum(-1) + confusion.sum(-2))
    return divide(np.nansum(each, axis=-1), np.isfinite(each).sum(-1))


def auc(labels: Array, margins: Array, weights: Array) -> Array:
    """The chance that a favorable row's margin is above an unfavorable one's. A tie is half."""
    order = np.argsort(margins)
    starts = np.unique(margins[order], return_index=True)[1]
    positives, negatives = (
        np.add.reduceat(
            (weights * ((labels == label) & ~np.isnan(margins)))[..., order], starts, -1
        )
        for label in (1, 0)
    )
    wins = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
    return divide(wins, positives.sum(-1) * negatives.sum(-1))


def from_counts(counts: Array) -> dict[str, Array]:
    """Every metric but AUC."""
    values = {"accuracy": accuracy(counts), "f1": macro_f1(counts)}
    for name, rates in (("sp", statistical_parity(counts)), ("eo", true_positive_rate(counts))):
        values[f"{name}_difference"], values[f"{name}_ratio"] = difference_and_ratio(rates)
    return values
