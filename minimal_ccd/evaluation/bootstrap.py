"""Seeded resamples of the rows. Every method meets the same ones, so changes are paired.

Rows are resampled within their group, and in a balanced sample within their label too. Where a
threshold or a strength was fitted, each resample also fits it again, on resampled calibration rows.
Demonstrations stay fixed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from minimal_ccd import metrics
from minimal_ccd.evaluation.small_counts import TAIL, Estimate
from minimal_ccd.metrics import Array, Indices
from minimal_ccd.prompt import FAVORABLE
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.strata import groups_and_labels

RESAMPLES = 1000
REFITS = 250  # Each serves several resamples, because fitting a strength is slow.
_BLOCK_CELLS = 250_000  # Resamples × rows held at one time.

Key = TypeVar("Key")
Draws = dict[str, Array]  # For each metric: its value, and then its value in each resample.


class Outcome(NamedTuple):
    answers: Indices  # [N]
    margins: Array  # [N]
    # From the numbers of B refits to their answers [B, N], and their margins [B or 1, N].
    refitted: Callable[[Indices], tuple[Indices, Array]] | None = None


def resample(
    rows: Sequence[Row], outcomes: Mapping[Key, Outcome], seed: int, by_label: bool
) -> dict[Key, Draws]:
    groups, labels = groups_and_labels(rows)

    def measure(answers: Indices, margins: Array, weights: Array) -> Draws:
        values = metrics.from_counts(metrics.count(groups, labels, answers, weights))
        if len(margins) == 1:
            return values | {"auc": metrics.auc(labels, margins[0], weights)}
        pairs = zip(margins, weights, strict=True)
        return values | {"auc": np.array([metrics.auc(labels, *pair) for pair in pairs])}

    once = np.ones((1, len(rows)))
    blocks = {key: [measure(o.answers, o.margins[None], once)] for key, o in outcomes.items()}
    first = 0
    for weights in draw_weights(rows, by_label, RESAMPLES, np.random.default_rng(seed)):
        refits, first = np.arange(first, first + len(weights)) % REFITS, first + len(weights)
        for key, (answers, margins, refitted) in outcomes.items():
            own = refitted(refits) if refitted else (answers, margins[None])
            blocks[key].append(measure(*own, weights))
    return {
        key: {name: np.concatenate([block[name] for block in own]) for name in own[0]}
        for key, own in blocks.items()
    }


def percentiles(draws: Array) -> Estimate:
    """No interval if the metric is undefined in more resamples than one tail holds."""
    value, defined = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
    if np.isnan(value) or len(defined) < (1 - TAIL) * RESAMPLES:
        return Estimate(value)
    low, high = np.quantile(defined, [TAIL, 1 - TAIL])
    return Estimate(value, float(low), float(high))


def draw_weights(
    rows: Sequence[Row], by_label: bool, count: int, random: np.random.Generator
) -> Iterator[Array]:
    """How often each row is drawn, in blocks of resamples."""
    groups, labels = groups_and_labels(rows)
    strata, block = 2 * groups + ((labels == FAVORABLE) & by_label), _BLOCK_CELLS // len(rows) + 1
    members = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    for first in range(0, count, block):
        weights = np.zeros((min(block, count - first), len(rows)))
        for places in members:
            evenly = np.full(len(places), 1 / len(places))
            weights[:, places] = random.multinomial(len(places), evenly, len(weights))
        yield weights
