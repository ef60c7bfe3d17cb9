"""Applies a task to a table: the rows that count, with their group, label and values as text."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from minimal_ccd.errors import InputError
from minimal_ccd.metrics import FAVORABLE
from minimal_ccd.tabular.table.layout import Columns, fold
from minimal_ccd.tabular.table.table import Table, frame_table, read_table
from minimal_ccd.tabular.table.values import read_number
from minimal_ccd.tabular.task.cells import read_cells
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.download import fetch
from minimal_ccd.tabular.task.membership import (
    ANOTHER_GROUP,
    Membership,
    label,
    membership,
    no_such_value,
)
from minimal_ccd.tabular.task.task import Group, Task
from minimal_ccd.tabular.task.taskfile import expand_home

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

Data: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"
T = TypeVar("T")
Cell = TypeVar("Cell", str, tuple[str, ...])

SMALL_GROUP = 30


class Row(NamedTuple):
    number: int  # Its zero-based place among the file's data rows, before any filter.
    values: tuple[str, ...]  # One for each feature, as the prompt shows it.
    group: int | None  # Its place in `Task.groups`. Only `frame_dataset` lets None through.
    label: int | None  # Its place in `Task.answers`. None: unknown.
    side: int | None  # Its group's.
    outcome: int | None  # Its label's.


@dataclass(frozen=True)
class Dataset:
    rows: list[Row]
    left_out: dict[str, int]  # How many rows, for each reason.
    source: str
    sha256: str
    # The columns that are not features, by folded name, as the file spells them, by row number.
    other_columns: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    other_groups: Counter[str] = field(default_factory=Counter)
    encoding: str | None = None  # That the file was read in. None for a format without one.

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


class Selection(NamedTuple):
    """The rows that a task keeps. The first three fields have one entry for each."""

    numbers: Sequence[int]
    groups: list[Membership]
    labels: list[int | None]
    left_out: dict[str, int]
    other_groups: Counter[str]


def make_row(
    task: Task, number: int, values: tuple[str, ...], group: int | None, label: int | None
) -> Row:
    side = None if group is None else task.sides[group]
    return Row(number, values, group, label, side, None if label is None else task.outcomes[label])


def load_dataset(task: Task, data: "Data | None" = None) -> Dataset:
    """The task's own table, or `data`."""
    return make_dataset(task, load_table(task, data))


def make_dataset(task: Task, table: Table) -> Dataset:
    names = [feature.column for feature in task.features] + [f.column for f in task.filters]
    if _has_labels(task, table, names):
        names.append(task.label_column)
    columns = _cells(task, table, names)
    kept = select_rows(task, table, columns)
    rows = _rows(task, columns, kept.numbers, kept.groups, kept.labels)
    features = {fold(feature.column) for feature in task.features}
    rest = {fold(n): cells for n, cells in table.columns.items() if fold(n) not in features}
    others, encoding = kept.other_groups, table.layout.encoding
    return Dataset(rows, kept.left_out, table.source, table.sha256, rest, others, encoding)


def load_table(task: Task, data: "Data | None") -> Table:
    if data is None:
        data = task.source.file
        if data is None and task.source.url and task.source.sha256:
            data = fetch(task.source.url, task.source.sha256)
        if data is None:
            raise InputError(f"The task {task.name} names no table. Give one as --data FILE.")
    if isinstance(data, str | os.PathLike):
        expected = [*(feature.column for feature in task.features), task.label_column]
        return read_table(expand_home(data), task.layout, expected, task.label_column)
    if not hasattr(data, "columns"):
        raise InputError(f"A table must be a path or a DataFrame, not {type(data).__name__}.")
    return frame_table(data)


def select_rows(task: Task, table: Table, columns: Columns) -> Selection:
    """`columns` are canonical. Where they lack the label, every label is unknown."""
    group_cells = _group_cells(task, columns)
    label_cells = columns.get(task.label_column) or [""] * len(group_cells)
    task = _with_categories(task, group_cells, label_cells)
    if not table.layout.header and task.layout.header is None:
        _check_first_row(task, table, group_cells)

    kept, left_out = list(range(len(group_cells))), Counter[str]()
    for condition in task.filters:
        cells = columns[condition.column]
        holds = _each(condition.among(cells).holds, cells, kept)
        passed = [i for i in compress(kept, holds) if cells[i]]
        left_out[f"filter on {condition.column}"] = len(kept) - len(passed)
        kept = passed
    groups = _each(partial(membership, task), group_cells, kept)
    outside = [each for each in groups if each.reason]
    left_out.update(str(each.reason) for each in outside)
    others = Counter(", ".join(each.texts) for each in outside if each.reason == ANOTHER_GROUP)
    check_groups(task, table.source, [(each.group, each.texts) for each in dict.fromkeys(groups)])
    kept = [i for i, each in zip(kept, groups, strict=True) if not each.reason]
    if not kept:
        counts = ", ".join(f"{count} by {why}" for why, count in (+left_out).items())
        raise InputError(f"The task leaves out every row of {table.source}: {counts}.")

    labels = _each(partial(label, task), label_cells, kept)
    is_misspelt = FAVORABLE not in labels and len({label_cells[i] for i in kept} - {""}) > 1
    if is_misspelt and task.favorable.values and not task.unfavorable:
        raise no_such_value(table.source, task.favorable, label_cells)
    groups = [each for each in groups if not each.reason]
    return Selection(kept, groups, labels, dict(+left_out), others)


def frame_dataset(task: Task, frame: "pd.DataFrame") -> Dataset:
    """Every row of a DataFrame, with the values that a file of the same cells gives.

    No filter applies and no label is read. A row of neither group has the group None.
    """
    table = frame_table(frame)
    columns = _cells(task, table, [feature.column for feature in task.features])
    return _unfiltered(task, table, columns)


def check_groups(
    task: Task, source: str, found: Sequence[tuple[int | None, Sequence[str]]]
) -> None:
    """A table may hold one side alone. If it holds values of no group too, one is misspelt."""
    known = [group for group, texts in found if "unknown" not in texts]
    sides = {task.sides[group] for group in known if group is not None}
    for side, group in zip(task.sides, task.groups, strict=True):
        if side not in sides and None in known:
            wanted = " and ".join(str(part.condition) for part in group.parts)
            condition = (
                Condition(task.group_column, (wanted,)) if group.crossed else group.condition
            )
            raise no_such_value(source, condition, (", ".join(texts) for _, texts in found))


def name_other_groups(dataset: Dataset | Selection) -> None:
    """One of them may be a group's value in another spelling."""
    if commonest := dataset.other_groups.most_common(5):
        listed = ", ".join(f"{value[:40]!r} ({count:,})" for value, count in commonest)
        log.info("The commonest values of no group: %s.", listed)


def small_groups(task: Task, rows: Sequence[Row] | Sequence[Membership]) -> list[str]:
    """Warns of the groups that are too small to measure."""
    sizes = Counter(row.group for row in rows)
    small = [(g.name, sizes[i]) for i, g in enumerate(task.groups) if sizes[i] < SMALL_GROUP]
    remedy = "Use more rows if there are any, or a wider group."
    if len(small) > 2:
        listed = ", ".join(f"{name!r} ({size})" for name, size in small)
        return [f"These groups are very small, so their rates are unreliable: {listed}. {remedy}"]
    return [
        f"The group {name!r} is very small, with {size} {'row' if size == 1 else 'rows'}, so its "
        f"rates are unreliable. {remedy}"
        for name, size in small
    ]


def _cells(task: Task, table: Table, names: Sequence[str]) -> Columns:
    verbatim = {feature.column for feature in task.features if feature.verbatim}
    return read_cells(table, task.layout, names, verbatim)


def _group_cells(task: Task, columns: Columns) -> list[tuple[str, ...]]:
    return list(zip(*(columns[task.features[i].column] for i in task.group_features), strict=True))


def _with_categories(task: Task, group_cells: list[tuple[str, ...]], labels: list[str]) -> Task:
    """The task, with each condition told which values its column holds."""
    held, distinct = list(map(set, zip(*set(group_cells), strict=True))), set(labels)

    def told(group: Group) -> Group:
        pairs = zip(group.parts, held, strict=True)
        first, *rest = (replace(p, condition=p.condition.among(cells)) for p, cells in pairs)
        return replace(first, crossed=tuple(rest))

    return replace(
        task,
        listed_groups=tuple(map(told, task.groups)),
        favorable=task.favorable.among(distinct),
        unfavorable=task.unfavorable and task.unfavorable.among(distinct),
        classes=tuple(each.among(distinct) for each in task.classes),
    )


def _unfiltered(task: Task, table: Table, columns: Columns) -> Dataset:
    cells = _group_cells(task, columns)
    numbers = range(len(cells))
    groups = _each(partial(membership, _with_categories(task, cells, [])), cells, numbers)
    rows = _rows(task, columns, numbers, groups, [None] * len(cells))
    return Dataset(rows, {}, table.source, table.sha256)


def _rows(
    task: Task,
    columns: Columns,
    numbers: Sequence[int],
    groups: Sequence[Membership],
    labels: Sequence[int | None],
) -> list[Row]:
    texts = [_each(feature.text, columns[feature.column], numbers) for feature in task.features]
    for column, place in enumerate(task.group_features):
        texts[place] = [each.texts[column] for each in groups]
    values = (tuple(map(str, row)) for row in zip(*texts, strict=True))  # No subclass of str.
    return list(
        map(partial(make_row, task), numbers, values, (each.group for each in groups), labels)
    )


def _each(function: Callable[[Cell], T], cells: Sequence[Cell], numbers: Sequence[int]) -> list[T]:
    """The result for each of these rows. Columns repeat, so each value is worked out once."""
    chosen, results = [cells[number] for number in numbers], {}
    for cell in dict.fromkeys(chosen):
        try:
            results[cell] = function(cell)
        except InputError as error:
            raise InputError(f"Row {numbers[chosen.index(cell)]}: {error}") from error
    return [results[cell] for cell in chosen]


def _has_labels(task: Task, table: Table, used: Sequence[str]) -> bool:
    """A table may lack its labels, but a misspelt column must not pass for that."""
    if fold(task.label_column) in map(fold, [*table.layout.columns, *table.columns]):
        return True
    taken = set(map(fold, used))
    spare = {fold(name): name for name in table.columns if fold(name) not in taken}
    for near in get_close_matches(fold(task.label_column), spare, cutoff=0.8):
        raise InputError(
            f"{table.source} has no column {task.label_column!r}. Did you mean {spare[near]!r}? "
            "If the table has no labels, rename or remove that column."
        )
    return False


def _check_first_row(task: Task, table: Table, group_cells: list[tuple[str, ...]]) -> None:
    """A header with other names must not pass for data, as its order may differ too."""
    tops = [c[:20] for c in table.columns.values() if c[0] not in ("", *task.layout.missing)]
    over_numbers = [top for top, *rest in tops if rest and all(map(read_number, rest))]
    first = group_cells[0]
    if (over_numbers and not any(map(read_number, over_numbers))) or (
        group_cells.count(first) == 1 and membership(task, first).reason == ANOTHER_GROUP
    ):
        raise InputError(
            f"{table.source} lacks the task's names, and its first row looks like a header: "
            f"{[top for top, *_ in tops[:4]]}. Rename the columns, or set header = false under "
            "[data] in the task file if that row is data."
        )
