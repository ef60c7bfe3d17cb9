"""An approximation of JUDGE (Halim et al. 2025): demonstrations chosen greedily before a jury.

Its details are recalled and its defaults unverified. Row vectors stand in for a sentence embedder.
"""

from collections.abc import Sequence

import numpy as np

from minimal_ccd import metrics
from minimal_ccd.metrics import Indices
from minimal_ccd.tabular.methods.base import Method, Pool, Size, Training
from minimal_ccd.tabular.methods.baselines import demonstrations, vectors
from minimal_ccd.tabular.methods.baselines.demonstrations import Demonstrations, predict
from minimal_ccd.tabular.task.rows import STRATUM_COUNT, Row, by_stratum

ACCURACY_WEIGHT = 0.7
SIZES = {
    "judge.pool": Size(2000),
    "judge.jury": Size(40, STRATUM_COUNT),
    "judge.candidates": Size(32, STRATUM_COUNT),
    "judge.shots": Size(4),
}


def fit(training: Training) -> Demonstrations:
    sizes = training.sizes
    pool = training.pool[: sizes["judge.pool"]]
    encoding = vectors.fit_encoding(pool)
    jury: list[Row] = []
    candidates: list[Row] = []
    for stratum in by_stratum(pool).values():
        picked = most_diverse(stratum, encoding, sizes["judge.jury"] // STRATUM_COUNT)
        jury += picked
        others = [row for row in stratum if row not in picked]
        candidates += most_diverse(others, encoding, sizes["judge.candidates"] // STRATUM_COUNT)

    chosen: list[Row] = []
    for _ in range(min(sizes["judge.shots"], len(candidates))):
        trials = predict(training, [[*chosen, row] for row in candidates], jury)
        best = int(np.argmax([merit(outcomes, jury) for outcomes in trials]))
        chosen.append(candidates.pop(best))
    return Demonstrations(tuple(chosen))


def most_diverse(rows: Sequence[Row], encoding: vectors.Encoding, count: int) -> list[Row]:
    """The first row, then each time the one that is farthest from its nearest among the picked."""
    points, nearest = vectors.encode(encoding, rows), np.full(len(rows), np.inf)
    picked = []
    for _ in range(min(count, len(rows))):
        place = int(nearest.argmax())
        picked.append(rows[place])
        nearest = np.minimum(nearest, vectors.distances(points, points[place]))
        nearest[place] = -1
    return picked


def merit(outcomes: Indices, jury: Sequence[Row]) -> float:
    values = metrics.from_counts(demonstrations.count(jury, outcomes))
    gap = abs(values["sp_difference"])
    return float(ACCURACY_WEIGHT * values["accuracy"] - (1 - ACCURACY_WEIGHT) * gap)


METHOD = Method(
    "An approximation of JUDGE, with unverified defaults: demonstrations chosen before a jury.",
    demonstrations.scorer,
    Demonstrations,
    fit,
    sizes=SIZES,
    knows_sides_alone=True,
    pool=Pool("judge.pool", lambda sizes: sizes["judge.jury"] // STRATUM_COUNT + 1),
    is_approximation=True,
)
