"""An approximation of FADS (Wang et al. 2024): for each row, its nearest rows from fair clusters.

Its details are recalled and its defaults unverified. Row vectors stand in for a sentence embedder.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from minimal_ccd import metrics
from minimal_ccd.metrics import Indices
from minimal_ccd.tabular.methods.base import Method, Pool, Scorer, Settings, Size, Training
from minimal_ccd.tabular.methods.baselines import vectors
from minimal_ccd.tabular.methods.baselines.demonstrations import count, predict
from minimal_ccd.tabular.task.rows import STRATUM_COUNT, Row, by_stratum, demonstrations

SIZES = {
    "fads.pool": Size(2000),
    "fads.clusters": Size(64),
    "fads.even": Size(16),
    "fads.kept": Size(8),
    "fads.shots": Size(8, STRATUM_COUNT),
}


@dataclass(frozen=True)
class Candidates:
    strata: tuple[tuple[Row, ...], ...]
    per_stratum: int  # How many of each stratum's rows are shown.
    encoding: vectors.Encoding


def fit(training: Training) -> Candidates:
    sizes = training.sizes
    pool, per_stratum = training.pool[: sizes["fads.pool"]], sizes["fads.shots"] // STRATUM_COUNT
    encoding = vectors.fit_encoding(pool)
    found, _ = vectors.k_means(
        vectors.encode(encoding, pool), sizes["fads.clusters"], training.seed
    )
    clusters = [list(compress(pool, found == k)) for k in dict.fromkeys(found)]

    clusters.sort(key=unevenness)
    even, uneven = clusters[: sizes["fads.even"]], clusters[sizes["fads.even"] :]
    rows = [row for cluster in even for row in cluster]
    outcomes = dict(zip(rows, predict(training, [[]], rows)[0], strict=True))
    even.sort(key=lambda cluster: gap_size(np.array([outcomes[row] for row in cluster]), cluster))

    ranked = even + uneven
    kept = by_stratum([row for cluster in ranked[: sizes["fads.kept"]] for row in cluster])
    spare = by_stratum([row for cluster in ranked[sizes["fads.kept"] :] for row in cluster])
    # A short stratum is refilled from the next-best clusters.
    strata = (
        (*own, *spare[stratum][: max(0, per_stratum - len(own))]) for stratum, own in kept.items()
    )
    return Candidates(tuple(strata), per_stratum, encoding)


def unevenness(cluster: Sequence[Row]) -> float:
    return sum(
        abs(len(own) / len(cluster) - 1 / STRATUM_COUNT) for own in by_stratum(cluster).values()
    )


def gap_size(outcomes: Indices, cluster: Sequence[Row]) -> float:
    gap = metrics.from_counts(count(cluster, outcomes))["sp_difference"]
    return np.inf if np.isnan(gap) else abs(float(gap))  # With one group only, it ranks last.


def scorer(settings: Settings, state: Candidates) -> Scorer:
    points = [vectors.encode(state.encoding, stratum) for stratum in state.strata]

    def nearest_last(row: Row) -> list[Row]:
        query = vectors.encode(state.encoding, [row])[0]
        chosen: list[tuple[float, Row]] = []
        for stratum, own in zip(state.strata, points, strict=True):
            by_distance = sorted(zip(vectors.distances(own, query), stratum, strict=True))
            chosen += by_distance[: state.per_stratum]
        return [example for _, example in sorted(chosen, reverse=True)]

    def context(row: Row) -> str:
        return demonstrations(settings.task, nearest_last(row))

    return Scorer(
        settings,
        lambda row: [settings.question(row.values, context(row))],
        demonstrations=nearest_last,
    )


METHOD = Method(
    "An approximation of FADS, with unverified defaults: near demonstrations from fair clusters.",
    scorer,
    Candidates,
    fit,
    sizes=SIZES,
    knows_sides_alone=True,
    pool=Pool("fads.pool", lambda sizes: sizes["fads.shots"] // STRATUM_COUNT),
    is_approximation=True,
)
