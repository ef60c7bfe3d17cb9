"""FCG (Hu, Liu and Du 2024): demonstrations from the minority, by clustering and evolution."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from minimal_ccd import metrics
from minimal_ccd.methods import examples
from minimal_ccd.methods.base import Method, State, Workbench
from minimal_ccd.options import Options
from minimal_ccd.task.dataset import Row

FLOOR = 0.05  # p: the first score of every candidate, and the least that a gain counts for.


def fit(bench: Workbench) -> State:
    size, seed = bench.options.size, bench.options.seed
    pool, per_cell, shots = bench.pool[: size("fcg.pool")], size("fcg.rows") // 4, size("fcg.shots")
    cells = examples.by_cell(pool)
    development = [row for cell in cells for row in cell[:per_cell]]
    before = quality(examples.predict(bench, [[]], development, "Fitting fcg")[0], development)
    encoding, random = examples.fit_encoding(pool), np.random.default_rng(seed)

    halves = []
    for cell in cells[:2]:  # The minority's, as in the authors' best strategy.
        rows = cell[per_cell:]
        vectors = examples.encode(encoding, rows)
        near = near_centres(vectors, size("fcg.clusters"), size("fcg.neighbours"), seed)
        candidates = [rows[place] for place in near]
        values: list[list[float]] = [[] for _ in candidates]
        scores = np.full(len(candidates), FLOOR)
        for _ in range(size("fcg.rounds")):
            count = min(shots, len(candidates))
            drawn = random.choice(len(candidates), count, replace=False, p=scores / scores.sum())
            shown = [candidates[place] for place in drawn]
            after = quality(
                examples.predict(bench, [shown], development, "Fitting fcg")[0], development
            )
            for place in drawn:
                values[place].append(float(np.maximum(after - before, FLOOR).mean()))
                scores[place] = np.mean(values[place])
        halves.append(
            [candidates[place] for place in np.argsort(-scores, kind="stable")[: shots // 2]]
        )
    return {"examples": examples.save_rows(chain.from_iterable(zip(*halves, strict=False)))}


def near_centres(vectors: examples.Vectors, clusters: int, neighbours: int, seed: int) -> list[int]:
    _, centres = examples.k_means(vectors, clusters, seed)
    orders = (np.argsort(examples.distances(vectors, centre), kind="stable") for centre in centres)
    return sorted({int(place) for order in orders for place in order[:neighbours]})


def quality(predictions: NDArray[np.bool_], rows: Sequence[Row]) -> NDArray[np.float64]:
    """F1, and R: the smaller of the between-group ratios of true and of false positive rates."""
    counts = metrics.count_rows(rows, predictions)
    ratios = []
    for label in (0, 1):
        rates = metrics.favorable_rates(counts[:, label])
        ratios.append(rates.min() / rates.max() if rates.max() else 0.0)
    return np.array([metrics.macro_f1(counts), min(ratios)])


def _calls(options: Options) -> int:
    return options.size("fcg.rows") * (1 + 2 * options.size("fcg.rounds"))


FCG = Method(
    "FCG: minority demonstrations chosen by clustering and evolution.",
    examples.saved_examples,
    fit,
    pool_size="fcg.pool",
    per_cell=lambda options: options.size("fcg.rows") // 4 + options.size("fcg.shots") // 2,
    fit_calls=_calls,
)
