"""What the demonstration baselines share: cells, row vectors, and prompts with fixed examples.

A *cell* is one of the four (group, label) pairs. Vectors are one-hot categories and z-scored
numbers, and the nearer two are, the more similar their rows.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minimal_ccd.methods.base import Rule, Setup, State, Workbench
from minimal_ccd.table.values import read_number
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question, demonstrations
from minimal_ccd.task.task import Task

Vectors = NDArray[np.float64]
Encoding = list[dict[str, Any]]  # For each feature: its mean and scale, or its categories.

CELLS = list(product((True, False), repeat=2))  # (minority, label)
_MOST_CATEGORIES = 200  # Rarer ones share the zero vector, so free text stays cheap.


def by_cell(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows of each cell, in the order of CELLS."""
    rows = list(rows)
    return [[row for row in rows if (row.minority, row.is_favorable) == cell] for cell in CELLS]


def shortfall(task: Task, rows: Sequence[Row], least: int) -> str | None:
    """In words, the smallest cell, if it has fewer than `least` rows."""
    count, (minority, label) = min(zip(map(len, by_cell(rows)), CELLS, strict=True))
    group, answer = (task.minority if minority else task.majority), task.answers[not label]
    return f"{count} of {group.name!r} with {answer!r}" if count < least else None


def fit_encoding(rows: Sequence[Row]) -> Encoding:
    encoding: Encoding = []
    for column in zip(*(row.values for row in rows), strict=True):
        known = [value for value in column if value != "unknown"]
        if known and all(map(read_number, set(known))):
            numbers = np.array(list(map(_number, known)))
            encoding.append({"mean": float(numbers.mean()), "scale": float(numbers.std()) or 1.0})
        else:
            common = Counter(column).most_common(_MOST_CATEGORIES)
            encoding.append({"categories": sorted(value for value, _ in common)})
    return encoding


def encode(encoding: Encoding, rows: Sequence[Row]) -> Vectors:
    parts = []
    for place, feature in enumerate(encoding):
        column = [row.values[place] for row in rows]
        if "categories" in feature:
            parts.append(np.array([[v == c for c in feature["categories"]] for v in column], float))
        else:
            numbers = np.array(list(map(_number, column)))
            parts.append(np.nan_to_num((numbers[:, None] - feature["mean"]) / feature["scale"]))
    return np.hstack(parts)


def distances(vectors: Vectors, point: Vectors) -> Vectors:
    result: Vectors = np.linalg.norm(vectors - point, axis=1)
    return result


def k_means(vectors: Vectors, count: int, seed: int) -> tuple[NDArray[np.int_], Vectors]:
    """Each row's cluster, and the centres."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    # One thread sums in one order, which a seeded result needs. Equal rows make fewer clusters.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        model = KMeans(min(count, len(vectors)), n_init=4, random_state=seed % 2**32).fit(vectors)
    return model.labels_, model.cluster_centers_


def predict(
    bench: Workbench, example_lists: Sequence[Sequence[Row]], rows: Sequence[Row], stage: str
) -> list[NDArray[np.bool_]]:
    """The predictions for `rows` after each list of examples. An empty list is zero-shot."""
    contexts = [demonstrations(bench.task, examples) for examples in example_lists]
    margins = bench.margins([Question(row.values, c) for c in contexts for row in rows], stage)
    return [bench.decide(each, rows) for each in margins.reshape(len(contexts), len(rows))]


def with_examples(task: Task, examples: Sequence[Row]) -> Rule:
    context = demonstrations(task, examples)
    return Rule(lambda row: [Question(row.values, context)], examples=lambda _: examples)


def saved_examples(setup: Setup, state: State) -> Rule:
    return with_examples(setup.task, load_rows(state["examples"]))


def save_rows(rows: Iterable[Row]) -> list[dict[str, Any]]:
    return [
        {"number": r.number, "values": r.values, "minority": r.minority, "label": r.is_favorable}
        for r in rows
    ]


def load_rows(saved: Iterable[dict[str, Any]]) -> list[Row]:
    return [
        Row(e["number"], tuple(e["values"]), int(not e["minority"]), int(not e["label"]))
        for e in saved
    ]


def _number(value: str) -> float:
    return float(read_number(value) or "nan")
