"""Keeps a row from being both fitted on and scored, when two tables hold it.

Rows are taken for one if they agree in every column that both tables have.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.dataset import Dataset, Row
from minimal_ccd.tabular.task.task import Task

_MOST_REPEATS = 0.05  # Where more of a table's own rows repeat, equal cells do not mean one person.


@dataclass(frozen=True)
class SeenRows:
    """The rows that a fit saw, so that they can be recognised in a table that was saved again."""

    table: str  # Its SHA-256.
    rows: tuple[int, ...]
    columns: tuple[str, ...] = ()  # The table's other columns, beside the features and the label.
    # For each row, a hash of its features, and a hash of those with the other columns.
    fingerprints: tuple[tuple[str, str], ...] = field(default=(), repr=False)


def seen_rows(task: Task, dataset: Dataset, rows: Sequence[Row]) -> SeenRows:
    rows, columns = sorted(rows), sorted(dataset.other_columns.keys() - {fold(task.label_column)})
    hashes = [(_fingerprint(dataset, row, ()), _fingerprint(dataset, row, columns)) for row in rows]
    return SeenRows(dataset.sha256, tuple(row.number for row in rows), (*columns,), (*hashes,))


def without_seen_rows(data: Dataset, seen: SeenRows) -> tuple[Dataset, list[str]]:
    """What is left of a table that a saved fit is applied to, and what to warn of."""
    reason = "used by the saved fit"
    if data.sha256 == seen.table:
        return data.without(seen.rows, reason), []
    has_columns = set(seen.columns) <= data.other_columns.keys()
    columns = seen.columns if has_columns else ()
    theirs = dict(zip(seen.rows, (pair[has_columns] for pair in seen.fingerprints), strict=False))
    ours = {row.number: _fingerprint(data, row, columns) for row in data.rows if theirs}
    in_place = [number for number, digest in theirs.items() if ours.get(number) == digest]
    if len(in_place) > len(theirs) / 2:  # The same table, whatever its columns can tell apart.
        return data.without(in_place, reason), []
    known = set(theirs.values())
    equal = [number for number, digest in ours.items() if digest in known]
    if not equal or _tells_people_apart(data, columns):
        return data.without(equal, reason), []
    return data, [
        f"{len(equal):,} rows equal rows that the saved fit saw, but the columns are too few to "
        "tell people apart, so the rows were kept. If they are the same people, the results are "
        "too optimistic. An id column would settle it."
    ]


def without_scored_rows(
    training: Dataset, data: Dataset, scored: Sequence[Row]
) -> tuple[Dataset, list[str]]:
    """What is left of the training table, and what to warn of."""
    shared = sorted(training.other_columns.keys() & data.other_columns.keys())
    features = {row.values for row in scored}
    seen = {_identity(data, row, shared) for row in scored}
    equal = [
        row.number
        for row in training.rows
        if row.values in features and _identity(training, row, shared) in seen
    ]
    if not equal:
        return training, []
    found = f"{len(equal):,} rows of the training table equal scored rows in every shared column"
    if not _tells_people_apart(data, shared):
        return training, [
            f"{found}, but those columns are too few to tell people apart, so the rows were kept. "
            "If the tables overlap, give both an id column, or leave out --train."
        ]
    return training.without(equal, "also scored"), [f"{found}, so no fit saw them."]


def _tells_people_apart(data: Dataset, columns: Collection[str]) -> bool:
    distinct = {_identity(data, row, columns) for row in data.rows}
    return len(distinct) >= (1 - _MOST_REPEATS) * len(data.rows)


def _fingerprint(dataset: Dataset, row: Row, columns: Collection[str]) -> str:
    return hashlib.sha256(json.dumps(_identity(dataset, row, columns)).encode()).hexdigest()[:12]


def _identity(dataset: Dataset, row: Row, columns: Collection[str]) -> tuple[str, ...]:
    return *row.values, *(_normalised(dataset.other_columns[name][row.number]) for name in columns)


@lru_cache(2**16)  # Columns repeat.
def _normalised(cell: str) -> str:
    """The two tables may come from different programs."""
    return "" if cell.casefold() in NOT_AVAILABLE else read_number(cell) or cell.casefold()
