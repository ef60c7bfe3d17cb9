"""The ways in which results are broken down: by the task's groups, and by the columns of `--by`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from minimal_ccd.metrics import Indices
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.task.conditions import split_ranges
from minimal_ccd.tabular.task.dataset import Dataset, Row, task_columns
from minimal_ccd.tabular.task.membership import check_group_count, split_column
from minimal_ccd.tabular.task.strata import groups_of, indices
from minimal_ccd.tabular.task.task import Task

UNKNOWN_GROUP = "unknown"


class Grouping(NamedTuple):
    by: str
    names: list[str]
    groups: Indices  # Of each row.


def own_grouping(task: Task, rows: Sequence[Row]) -> Grouping:
    return Grouping(task.group_column, [group.name for group in task.groups], groups_of(rows))


def groupings(task: Task, data: Dataset, rows: Sequence[Row], by: Sequence[str]) -> list[Grouping]:
    """The task's own, then each column's, then their intersection."""
    columns = _by_columns(task, data, rows, by)
    if len(columns) > 1:
        crossed = zip(*columns.values(), strict=True)
        names = [UNKNOWN_GROUP if UNKNOWN_GROUP in own else ", ".join(own) for own in crossed]
        check_group_count(" × ".join(columns), set(names))
        columns[" × ".join(columns)] = names
    own = own_grouping(task, rows)
    # A column of --by may also be the task's, with other groups than the task makes of it.
    result = [own._replace(by=f"{own.by} (the task's groups)") if own.by in columns else own]
    for column, cells in columns.items():
        places = {name: place for place, (name, _) in enumerate(Counter(cells).most_common())}
        result.append(Grouping(column, list(places), indices(map(places.get, cells))))
    return result


def _by_columns(
    task: Task, data: Dataset, rows: Sequence[Row], by: Sequence[str]
) -> dict[str, list[str]]:
    """Each row's group in each column. One that is split in two ways is named with its bounds."""
    if not (by and data.table):
        return {}
    known = set(map(fold, data.table.columns))
    splits = {text: (text, []) if fold(text) in known else split_ranges(text) for text in by}
    columns = task_columns(task, data.table, [name for name, _ in splits.values()])
    uses, result = Counter(fold(name) for name, _ in splits.values()), {}
    for text, (name, ranges) in splits.items():
        column = columns[task.feature(name).column]
        cells = [column.cells[row.number] for row in rows]
        parts = split_column(column, cells, ranges)
        groups = {
            c: part for part, own in parts.items() if fold(part) != UNKNOWN_GROUP for c in own
        }
        result[text if uses[fold(name)] > 1 else name] = [
            groups.get(c, UNKNOWN_GROUP) for c in cells
        ]
    return result
