"""An approximation of JUDGE (Halim et al. 2025): demonstrations chosen greedily before a jury.

Its details are recalled and its defaults unverified. Row vectors stand in for a sentence embedder.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minimal_ccd import metrics
from minimal_ccd.methods import examples
from minimal_ccd.methods.base import Method, State, Workbench
from minimal_ccd.options import Options
from minimal_ccd.task.dataset import Row

ACCURACY_WEIGHT = 0.7


def fit(bench: Workbench) -> State:
    size = bench.options.size
    pool, jurors = bench.pool[: size("judge.pool")], size("judge.jury") // 4
    encoding = examples.fit_encoding(pool)
    jury: list[Row] = []
    candidates: list[Row] = []
    for cell in examples.by_cell(pool):
        picked = most_diverse(cell, encoding, jurors)
        jury += picked
        others = [row for row in cell if row not in picked]
        candidates += most_diverse(others, encoding, size("judge.candidates") // 4)

    chosen: list[Row] = []
    for _ in range(min(size("judge.shots"), len(candidates))):
        trials = examples.predict(
            bench, [[*chosen, row] for row in candidates], jury, "Fitting judge"
        )
        best = int(np.argmax([merit(predictions, jury) for predictions in trials]))
        chosen.append(candidates.pop(best))
    return {"examples": examples.save_rows(chosen)}


def most_diverse(rows: Sequence[Row], encoding: examples.Encoding, count: int) -> list[Row]:
    """The first row, then each time the one that is farthest from its nearest among the picked."""
    vectors, nearest = examples.encode(encoding, rows), np.full(len(rows), np.inf)
    picked = []
    for _ in range(min(count, len(rows))):
        place = int(nearest.argmax())
        picked.append(rows[place])
        nearest = np.minimum(nearest, examples.distances(vectors, vectors[place]))
        nearest[place] = -1
    return picked


def merit(predictions: NDArray[np.bool_], jury: Sequence[Row]) -> float:
    values = metrics.from_counts(metrics.count_rows(jury, predictions))
    gap = abs(values["sp_difference"])
    return float(ACCURACY_WEIGHT * values["accuracy"] - (1 - ACCURACY_WEIGHT) * gap)


def _calls(options: Options) -> int:
    trials = range(options.size("judge.candidates"), 0, -1)[: options.size("judge.shots")]
    return options.size("judge.jury") * sum(trials)


JUDGE = Method(
    "An approximation of JUDGE, with unverified defaults: demonstrations chosen before a jury.",
    examples.saved_examples,
    fit,
    pool_size="judge.pool",
    per_cell=lambda options: options.size("judge.jury") // 4 + 1,
    fit_calls=_calls,
    is_approximation=True,
)
