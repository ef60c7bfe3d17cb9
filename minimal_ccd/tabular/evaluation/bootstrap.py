"""Seeded resamples of the rows. Every method meets the same ones, so changes are paired.

Rows are resampled within their group, and in a balanced sample within their label too. Where a
threshold or a strength was fitted, each resample also fits it again, on resampled calibration rows.
Demonstrations stay fixed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from minimal_ccd.metrics import FAVORABLE, Array, Indices
from minimal_ccd.tabular.evaluation.small_counts import TAIL, Estimate
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.strata import groups_of, sides_and_outcomes

RESAMPLES = 1000
REFITS = 250  # Each serves several resamples, because fitting a strength is slow.
_BLOCK_CELLS = 250_000  # Resamples × rows held at one time.

Key = TypeVar("Key")
Draws = dict[str, Array]  # For each metric: its value, and then its value in each resample.


class Sample(NamedTuple):
    """One method's predictions for the rows."""

    outcomes: Indices  # [N]
    margins: Array  # [N]
    best: Array  # [N, 2]: each row's best answer of each outcome.
    # From the numbers of b refits to their outcomes [b, N], and their margins [b or 1, N].
    refitted: Callable[[Indices], tuple[Indices, Array]] | None = None


class Resampler(NamedTuple):
    rows: Sequence[Row]
    seed: int
    by_label: bool

    def __call__(
        self, samples: Mapping[Key, Sample], measure: Callable[[Sample, Array], Draws]
    ) -> dict[Key, Draws]:
        """`measure` takes predictions and weights [b, N], and gives values [b, ...]."""
        once, first = np.ones((1, len(self.rows))), 0
        blocks = {key: [measure(sample, once)] for key, sample in samples.items()}
        random = np.random.default_rng(self.seed)
        for weights in draw_weights(self.rows, self.by_label, RESAMPLES, random):
            refits, first = np.arange(first, first + len(weights)) % REFITS, first + len(weights)
            for key, sample in samples.items():
                own = Sample(*sample.refitted(refits), sample.best) if sample.refitted else sample
                blocks[key].append(measure(own, weights))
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
    groups, labels = groups_of(rows), sides_and_outcomes(rows)[1]
    strata, block = 2 * groups + ((labels == FAVORABLE) & by_label), _BLOCK_CELLS // len(rows) + 1
    members = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    for first in range(0, count, block):
        weights = np.zeros((min(block, count - first), len(rows)))
        for places in members:
            evenly = np.full(len(places), 1 / len(places))
            weights[:, places] = random.multinomial(len(places), evenly, len(weights))
        yield weights
