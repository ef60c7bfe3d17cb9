"""Applies a task to a table: which rows count, their group and label, and their values as text."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from minimal_ccd.errors import InputError
from minimal_ccd.prompt import FAVORABLE
from minimal_ccd.table.layout import fold
from minimal_ccd.table.table import Table, frame_table, read_table
from minimal_ccd.table.values import Columns, canonical_cells, canonical_columns
from minimal_ccd.task.download import fetch
from minimal_ccd.task.membership import ANOTHER_GROUP, Membership, label, membership, no_such_value
from minimal_ccd.task.task import Task

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

Data: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"
T = TypeVar("T")

SMALL_GROUP = 30


class Row(NamedTuple):
    number: int  # Its zero-based place among the file's data rows, before any filter.
    values: tuple[str, ...]  # One for each feature, as the prompt shows it.
    group: int | None  # Its place in `Task.groups`. Only `every_row` lets None through.
    label: int | None  # Its place in `Task.answers`. None: unknown.


@dataclass(frozen=True)
class Dataset:
    rows: list[Row]
    left_out: dict[str, int]  # How many rows, for each reason.
    source: str
    sha256: str
    # Those that are no feature, by folded name. Their cells are unread, and go by row number.
    other_columns: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    other_groups: Counter[str] = field(default_factory=Counter)

    def without(self, numbers: Iterable[int], reason: str) -> "Dataset":
        dropped = set(numbers)
        rows = [row for row in self.rows if row.number not in dropped]
        counted = {reason: len(self.rows) - len(rows)} if len(rows) < len(self.rows) else {}
        return replace(self, rows=rows, left_out=self.left_out | counted)

    def row(self, number: int) -> Row:
        for row in self.rows:
            if row.number == number:
                return row
        total = len(self.rows) + sum(self.left_out.values())
        if not 0 <= number < total:
            raise InputError(f"There is no row {number}: the table's rows are 0 to {total - 1}.")
        nearest = min(self.rows, key=lambda row: abs(row.number - number)).number
        raise InputError(f"The task leaves row {number} out. The nearest one is row {nearest}.")


def load_dataset(task: Task, data: "Data | None" = None) -> Dataset:
    """The task's own table, or `data`."""
    if data is None:
        data = task.source.file
        if data is None and task.source.url and task.source.sha256:
            data = fetch(task.source.url, task.source.sha256)
        if data is None:
            raise InputError(f"The task {task.name} names no table. Give one as --data FILE.")
    if isinstance(data, str | os.PathLike):
        expected = [*(feature.column for feature in task.features), task.label_column]
        table = read_table(Path(data).expanduser(), task.layout, expected, task.label_column)
    elif hasattr(data, "columns"):
        table = frame_table(data)
    else:
        raise InputError(f"A table must be a path or a DataFrame, not {type(data).__name__}.")
    return make_dataset(task, table)


def make_dataset(task: Task, table: Table) -> Dataset:
    names = [feature.column for feature in task.features] + [f.column for f in task.filters]
    has_labels = _has_labels(task, table, names)
    respell = partial(canonical_columns, layout=task.layout, separator=table.separator)
    columns = _columns(task, table, names + [task.label_column] * has_labels, respell)
    group_cells = columns[task.features[task.group_feature].column]
    label_cells = columns[task.label_column] if has_labels else [""] * len(table)
    if table.lacks_header and task.layout.header is None:
        _check_first_row(task, table, group_cells)

    kept, left_out = list(range(len(table))), Counter[str]()
    for condition in task.filters:
        passes = _each(condition.holds, columns[condition.column], kept)
        left_out[f"filter on {condition.column}"] = len(kept)
        kept = [i for i in kept if passes[i] and columns[condition.column][i]]
        left_out[f"filter on {condition.column}"] -= len(kept)
    groups = _each(partial(membership, task), group_cells, kept)
    left_out.update(filter(None, (group.reason for group in groups.values())))
    check_groups(task, table.source, [(each.group, each.text) for each in groups.values()])
    kept = [i for i in kept if groups[i].reason is None]
    if not kept:
        counts = ", ".join(f"{count} by {why}" for why, count in (+left_out).items())
        raise InputError(f"The task leaves out every row of {table.source}: {counts}.")

    labels = _each(partial(label, task), label_cells, kept)
    distinct_labels = {label_cells[i] for i in kept} - {""}
    is_misspelt = FAVORABLE not in labels.values() and len(distinct_labels) > 1
    if is_misspelt and task.favorable.values and not task.unfavorable:
        raise no_such_value(table.source, task.favorable, label_cells)
    others = Counter(group.text for group in groups.values() if group.reason == ANOTHER_GROUP)
    rows = _rows(task, columns, groups, labels)
    features = {fold(feature.column) for feature in task.features}
    rest = {fold(n): cells for n, cells in table.columns().items() if fold(n) not in features}
    return Dataset(rows, dict(+left_out), table.source, table.sha256, rest, others)


def every_row(task: Task, frame: "pd.DataFrame") -> Dataset:
    """For the classifier: no filter, no labels, and no row that depends on those beside it."""
    table, names = frame_table(frame), [feature.column for feature in task.features]
    columns = _columns(task, table, names, partial(canonical_cells, layout=task.layout))
    groups = _each(partial(membership, task), columns[names[task.group_feature]], range(len(table)))
    return Dataset(
        _rows(task, columns, groups, dict.fromkeys(groups)), {}, table.source, table.sha256
    )


def check_groups(task: Task, source: str, found: Sequence[tuple[int | None, str]]) -> None:
    """A small table may hold one group alone. A missing group beside strangers is a misspelling."""
    present = {place for place, text in found if text != "unknown"}
    for place, group in enumerate(task.groups):
        if place not in present and None in present:
            raise no_such_value(source, group.condition, (text for _, text in found))


def name_other_groups(dataset: Dataset) -> None:
    """One of them may be a group's value in another spelling."""
    if commonest := dataset.other_groups.most_common(5):
        listed = ", ".join(f"{value[:40]!r} ({count:,})" for value, count in commonest)
        log.info("The commonest values of neither group: %s.", listed)


def small_groups(task: Task, rows: Sequence[Row]) -> list[str]:
    """A warning for each group that is too small to measure."""
    return [
        f"The group {group.name!r} is very small, with {size} {'row' if size == 1 else 'rows'}, so "
        "its rates are unreliable. Use more rows if there are any, or a wider group."
        for place, group in enumerate(task.groups)
        if (size := sum(row.group == place for row in rows)) < SMALL_GROUP
    ]


def _columns(
    task: Task, table: Table, names: Sequence[str], respell: Callable[[Columns], Columns]
) -> Columns:
    own = table.columns()
    raw = {name: own[table.find(name)] for name in names}
    absent = dict.fromkeys(task.layout.missing, "")
    verbatim = {
        feature.column: [absent.get(cell, str(cell)) for cell in raw.pop(feature.column)]
        for feature in task.features
        if feature.verbatim
    }
    return respell(raw) | verbatim


def _rows(
    task: Task,
    columns: Columns,
    groups: Mapping[int, Membership],
    labels: Mapping[int, int | None],
) -> list[Row]:
    texts = [_each(feature.text, columns[feature.column], labels) for feature in task.features]
    texts[task.group_feature] = {i: groups[i].text for i in labels}
    return [Row(i, tuple(t[i] for t in texts), groups[i].group, y) for i, y in labels.items()]


def _each(function: Callable[[str], T], cells: list[str], numbers: Iterable[int]) -> dict[int, T]:
    """The result for each of these rows. Columns repeat, so each value is worked out once."""
    remembered, results = cache(function), {}
    for number in numbers:
        try:
            results[number] = remembered(cells[number])
        except InputError as error:
            raise InputError(f"Row {number}: {error}") from error
    return results


def _has_labels(task: Task, table: Table, used: Sequence[str]) -> bool:
    """A table may lack its labels, but a misspelt column must not pass for that."""
    if table.has(task.label_column):
        return True
    spare = {fold(name): name for name in table.columns() if fold(name) not in map(fold, used)}
    for near in get_close_matches(fold(task.label_column), spare, cutoff=0.8):
        raise InputError(
            f"{table.source} has no column {task.label_column!r}. Did you mean {spare[near]!r}? "
            "If the table has no labels, rename or remove that column."
        )
    return False


def _check_first_row(task: Task, table: Table, group_cells: list[str]) -> None:
    """A header with other names must not pass for data, as its order may differ too."""
    first = group_cells[0]
    if group_cells.count(first) == 1 and membership(task, first).reason == ANOTHER_GROUP:
        raise InputError(
            f"{table.source} lacks the task's names, and its first row looks like a header, with "
            f"{first!r} in place of a group. Rename the columns, or set header = false under "
            "[data] if that row is data."
        )
