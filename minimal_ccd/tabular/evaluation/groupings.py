"""The ways in which results are broken down: by the task's groups, and by the columns of `--by`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.metrics import Indices
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.conditions import Condition, split_ranges
from minimal_ccd.tabular.task.dataset import Dataset, Row
from minimal_ccd.tabular.task.membership import check_group_count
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
    columns = dict(_column(task, data, rows, text) for text in by)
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


def _column(task: Task, data: Dataset, rows: Sequence[Row], text: str) -> tuple[str, list[str]]:
    """The column's name, and each row's group in it."""
    features = {fold(feature.column): place for place, feature in enumerate(task.features)}
    known = [*features, *data.other_columns]
    column, terms = (text, []) if fold(text) in known else split_ranges(text)
    if (key := fold(column)) not in known:
        raise InputError(f"{data.source} has no column {column!r}. {suggest(column, known)}")
    if key in features:
        cells = [row.values[features[key]] for row in rows]
    else:
        cells = [data.other_columns[key][row.number] for row in rows]

    missing, names = {"", UNKNOWN_GROUP, *NOT_AVAILABLE, *map(fold, task.layout.missing)}, {}
    spellings: dict[str, str] = {}
    for cell, _ in Counter(cells).most_common():  # So that a value takes its commonest spelling.
        if fold(cell) in missing:
            names[cell] = UNKNOWN_GROUP
        elif not terms:
            names[cell] = spellings.setdefault(read_number(cell) or fold(cell), str(cell))
        elif found := [term for term in terms if Condition(column, (term,)).holds(cell)]:
            names[cell] = found[0]
        else:
            raise InputError(f"--by {text} makes ranges, and the value {cell!r} is no number.")
    check_group_count(column, set(names.values()))
    return column, [names[cell] for cell in cells]
