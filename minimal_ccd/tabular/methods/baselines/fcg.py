"""FCG (Hu, Liu and Du 2024): demonstrations from the minority, by clustering and evolution."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from minimal_ccd import metrics
from minimal_ccd.metrics import FAVORABLE, MINORITY, UNFAVORABLE, Array, Indices
from minimal_ccd.tabular.methods.base import Method, Pool, Size, Training
from minimal_ccd.tabular.methods.baselines import demonstrations, vectors
from minimal_ccd.tabular.methods.baselines.demonstrations import Demonstrations, predict
from minimal_ccd.tabular.task.rows import STRATUM_COUNT, Row, by_stratum

FLOOR = 0.05  # p: the first score of every candidate, and the least that a gain counts for.
SIZES = {
    "fcg.pool": Size(2000),
    "fcg.clusters": Size(8),
    "fcg.neighbours": Size(5),
    "fcg.rows": Size(60, STRATUM_COUNT),
    "fcg.rounds": Size(10),
    "fcg.shots": Size(8, 2),
}


def fit(training: Training) -> Demonstrations:
    sizes, seed = training.sizes, training.seed
    pool, shots = training.pool[: sizes["fcg.pool"]], sizes["fcg.shots"]
    strata, per_stratum = by_stratum(pool), sizes["fcg.rows"] // STRATUM_COUNT
    development = [row for stratum in strata.values() for row in stratum[:per_stratum]]
    before = quality(predict(training, [[]], development)[0], development)
    encoding, random = vectors.fit_encoding(pool), np.random.default_rng(seed)

    halves = []
    for label in (FAVORABLE, UNFAVORABLE):
        rows = strata[MINORITY, label][per_stratum:]  # As in the authors' best strategy.
        points = vectors.encode(encoding, rows)
        near = near_centres(points, sizes["fcg.clusters"], sizes["fcg.neighbours"], seed)
        candidates = [rows[place] for place in near]
        gains: list[list[float]] = [[] for _ in candidates]
        scores = np.full(len(candidates), FLOOR)
        for _ in range(sizes["fcg.rounds"]):
            count = min(shots, len(candidates))
            drawn = random.choice(len(candidates), count, replace=False, p=scores / scores.sum())
            shown = [candidates[place] for place in drawn]
            after = quality(predict(training, [shown], development)[0], development)
            for place in drawn:
                gains[place].append(float(np.maximum(after - before, FLOOR).mean()))
                scores[place] = np.mean(gains[place])
        best = np.argsort(-scores, kind="stable")[: shots // 2]
        halves.append([candidates[place] for place in best])
    return Demonstrations(tuple(chain.from_iterable(zip(*halves, strict=False))))


def near_centres(points: Array, clusters: int, neighbours: int, seed: int) -> list[int]:
    _, centres = vectors.k_means(points, clusters, seed)
    orders = (np.argsort(vectors.distances(points, centre), kind="stable") for centre in centres)
    return sorted({int(place) for order in orders for place in order[:neighbours]})


def quality(outcomes: Indices, rows: Sequence[Row]) -> Array:
    """F1, and R: the smaller of the between-group ratios of true and of false positive rates."""
    counts = demonstrations.count(rows, outcomes)
    ratios = []
    for label in (FAVORABLE, UNFAVORABLE):
        rates = metrics.favorable_rates(counts[:, label])
        ratios.append(rates.min() / rates.max() if rates.max() else 0.0)
    return np.array([metrics.macro_f1(counts), min(ratios)])


METHOD = Method(
    "FCG: minority demonstrations chosen by clustering and evolution.",
    demonstrations.scorer,
    Demonstrations,
    fit,
    sizes=SIZES,
    knows_sides_alone=True,
    pool=Pool(
        "fcg.pool", lambda sizes: sizes["fcg.rows"] // STRATUM_COUNT + sizes["fcg.shots"] // 2
    ),
)
