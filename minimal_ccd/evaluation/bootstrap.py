"""Seeded 95% percentile intervals. Every method meets the same resamples, so changes are paired.

Rows are resampled within their group, and in a balanced sample within their label too. Fits and
thresholds are held fixed, so an interval speaks of this fit on new rows, not of fitting again.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from minimal_ccd import metrics
from minimal_ccd.metrics import Array, Indices
from minimal_ccd.prompt import FAVORABLE
from minimal_ccd.task.cells import groups_and_labels
from minimal_ccd.task.dataset import Row

RESAMPLES = 1000
_BLOCK_CELLS = 250_000  # Resamples × rows held at one time.

Key = TypeVar("Key")
Draws = dict[str, Array]  # For each metric: its value, and then its value in each resample.


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan


def resample(
    rows: Sequence[Row],
    outcomes: Mapping[Key, tuple[Indices, Array]],
    seed: int,
    by_label: bool = False,
) -> dict[Key, Draws]:
    """`outcomes` holds each method's predictions and margins."""
    groups, labels = groups_and_labels(rows)
    blocks: dict[Key, list[Draws]] = {key: [] for key in outcomes}
    for weights in _weights(2 * groups + ((labels == FAVORABLE) & by_label), seed):
        for key, (predictions, margins) in outcomes.items():
            values = metrics.from_counts(metrics.count(groups, labels, predictions, weights))
            blocks[key].append(values | {"auc": metrics.auc(labels, margins, weights)})
    return {
        key: {name: np.concatenate([block[name] for block in own]) for name in metrics.NAMES}
        for key, own in blocks.items()
    }


def estimate(draws: Array) -> Estimate:
    """No interval if the metric is undefined in more resamples than one tail holds."""
    value, defined = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
    if np.isnan(value) or len(defined) < 0.975 * RESAMPLES:
        return Estimate(value)
    low, high = np.quantile(defined, [0.025, 0.975])
    return Estimate(value, float(low), float(high))


def changes(method: Draws, reference: Draws) -> dict[str, Estimate]:
    """Method less reference. `sp_gap` and `eo_gap` are the differences' absolute sizes."""
    result = {name: estimate(method[name] - reference[name]) for name in metrics.NAMES}
    for kind in ("sp", "eo"):
        name = f"{kind}_difference"
        result[f"{kind}_gap"] = estimate(np.abs(method[name]) - np.abs(reference[name]))
    return result


def _weights(strata: NDArray[np.int_], seed: int) -> Iterator[Array]:
    """How often each row is drawn: once for the sample itself, and then in blocks of resamples."""
    yield np.ones((1, len(strata)))
    random, block = np.random.default_rng(seed), max(1, _BLOCK_CELLS // len(strata))
    groups = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    for first in range(0, RESAMPLES, block):
        weights = np.zeros((min(block, RESAMPLES - first), len(strata)))
        for row in weights:
            drawn = np.concatenate([random.choice(places, len(places)) for places in groups])
            row += np.bincount(drawn, minlength=len(row))
        yield weights
