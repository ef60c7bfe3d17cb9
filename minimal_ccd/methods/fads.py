"""An approximation of FADS (Wang et al. 2024): for each row, its nearest rows from fair clusters.

Its details are recalled and its defaults unverified. Row vectors stand in for a sentence embedder.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from minimal_ccd import metrics
from minimal_ccd.methods import examples
from minimal_ccd.methods.base import Method, Rule, Setup, State, Workbench
from minimal_ccd.options import Options
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question, demonstrations


def fit(bench: Workbench) -> State:
    size = bench.options.size
    pool, per_cell = bench.pool[: size("fads.pool")], size("fads.shots") // 4
    encoding = examples.fit_encoding(pool)
    vectors = examples.encode(encoding, pool)
    labels, _ = examples.k_means(vectors, size("fads.clusters"), bench.options.seed)
    clusters = [list(compress(pool, labels == k)) for k in dict.fromkeys(labels)]

    clusters.sort(key=unevenness)
    even, uneven = clusters[: size("fads.even")], clusters[size("fads.even") :]
    rows = [row for cluster in even for row in cluster]
    predicted = dict(zip(rows, examples.predict(bench, [[]], rows, "Fitting fads")[0], strict=True))
    even.sort(key=lambda cluster: parity_gap(np.array([predicted[r] for r in cluster]), cluster))

    ranked = even + uneven
    kept = examples.by_cell(row for cluster in ranked[: size("fads.kept")] for row in cluster)
    spare = examples.by_cell(row for cluster in ranked[size("fads.kept") :] for row in cluster)
    # A short cell is refilled from the next-best clusters.
    cells = [
        own + more[: max(0, per_cell - len(own))] for own, more in zip(kept, spare, strict=True)
    ]
    return {
        "cells": list(map(examples.save_rows, cells)),
        "per_cell": per_cell,
        "encoding": encoding,
    }


def unevenness(cluster: Sequence[Row]) -> float:
    return sum(abs(len(cell) / len(cluster) - 1 / 4) for cell in examples.by_cell(cluster))


def parity_gap(predictions: NDArray[np.bool_], cluster: Sequence[Row]) -> float:
    gap = metrics.from_counts(metrics.count_rows(cluster, predictions))["sp_difference"]
    return np.inf if np.isnan(gap) else abs(float(gap))  # With one group only, it ranks last.


def rule(setup: Setup, state: State) -> Rule:
    cells = [examples.load_rows(cell) for cell in state["cells"]]
    vectors = [examples.encode(state["encoding"], cell) for cell in cells]

    def nearest_last(row: Row) -> list[Row]:
        query = examples.encode(state["encoding"], [row])[0]
        chosen: list[tuple[float, Row]] = []
        for cell, points in zip(cells, vectors, strict=True):
            chosen += sorted(zip(examples.distances(points, query), cell, strict=True))[
                : state["per_cell"]
            ]
        return [example for _, example in sorted(chosen, reverse=True)]

    return Rule(
        lambda row: [Question(row.values, demonstrations(setup.task, nearest_last(row)))],
        examples=nearest_last,
    )


def _calls(options: Options) -> int:
    """If the even clusters are of average size."""
    share = min(1, options.size("fads.even") / options.size("fads.clusters"))
    return round(options.size("fads.pool") * share)


FADS = Method(
    "An approximation of FADS, with unverified defaults: near demonstrations from fair clusters.",
    rule,
    fit,
    pool_size="fads.pool",
    per_cell=lambda options: options.size("fads.shots") // 4,
    fit_calls=_calls,
    is_approximation=True,
)
