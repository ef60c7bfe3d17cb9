"""Keeps scored rows out of a training table that holds them too, as when one is cut from the other.

Rows are taken for one if they agree in every column that both tables have.
"""

from collections.abc import Sequence
from functools import cache

from minimal_ccd.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.task.dataset import Dataset, Row

_MOST_REPEATS = 0.05  # Where more of a table's own rows repeat, equal cells do not mean one person.


def without_scored_rows(
    training: Dataset, data: Dataset, scored: Sequence[Row]
) -> tuple[Dataset, list[str]]:
    """What is left of the training table, and what to warn of."""
    shared = sorted(training.other_columns.keys() & data.other_columns.keys())
    respelt = cache(_respelt)  # Columns repeat.

    def cells(dataset: Dataset, row: Row) -> tuple[str, ...]:
        return tuple(dataset.other_columns[name][row.number] for name in shared)

    def identity(dataset: Dataset, row: Row) -> tuple[str, ...]:
        return *row.values, *map(respelt, cells(dataset, row))

    features, seen = {row.values for row in scored}, {identity(data, row) for row in scored}
    equal = [
        row.number
        for row in training.rows
        if row.values in features and identity(training, row) in seen
    ]
    if not equal:
        return training, []
    found = f"{len(equal):,} rows of the training table equal scored rows in every shared column"
    distinct = {(row.values, cells(data, row)) for row in data.rows}
    if len(distinct) < (1 - _MOST_REPEATS) * len(data.rows):
        return training, [
            f"{found}, but those columns are too few to tell people apart, so the rows were kept. "
            "If the tables overlap, give both an id column, or leave out --train."
        ]
    return training.without(equal, "also scored"), [f"{found}, so no fit saw them."]


def _respelt(cell: str) -> str:
    """The two tables may come from different programs."""
    return "" if cell.casefold() in NOT_AVAILABLE else read_number(cell) or cell.casefold()
