"""Applies a task to a table: which rows count, their group and label, and their values as text."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.tables.layout import Layout, fold
from minimal_ccd.tables.table import Table, frame_table, read_table
from minimal_ccd.tables.values import NOT_AVAILABLE, canonical_columns, read_number
from minimal_ccd.tasks.conditions import Condition
from minimal_ccd.tasks.download import fetch
from minimal_ccd.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

Data: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"
T = TypeVar("T")

SMALL_GROUP = 30


class Row(NamedTuple):
    number: int  # Its zero-based place among the file's data rows, before any filter.
    values: tuple[str, ...]  # One for each feature, as the prompt shows it.
    minority: bool | None  # None: of neither group, which only `every_row` lets through.
    label: bool | None  # True: favorable. None: unknown.


@dataclass(frozen=True)
class Dataset:
    rows: list[Row]
    left_out: dict[str, int]  # How many rows, for each reason.
    sha256: str

    def row(self, number: int) -> Row:
        for row in self.rows:
            if row.number == number:
                return row
        total = len(self.rows) + sum(self.left_out.values())
        if not 0 <= number < total:
            raise InputError(f"There is no row {number}: the table's rows are 0 to {total - 1}.")
        nearest = min(self.rows, key=lambda row: abs(row.number - number)).number
        raise InputError(f"The task leaves row {number} out. The nearest one is row {nearest}.")


def open_table(data: Data, layout: Layout, expected: Collection[str]) -> Table:
    if isinstance(data, str | os.PathLike):
        return read_table(Path(data).expanduser(), layout, expected)
    if not hasattr(data, "columns"):
        raise InputError(f"A table must be a path or a DataFrame, not {type(data).__name__}.")
    return frame_table(data)


def load_dataset(task: Task, data: "Data | None" = None, *, every_row: bool = False) -> Dataset:
    """The task's own table, or `data`. With `every_row`, no row is left out and no label read."""
    if data is None:
        data = task.source.file
        if data is None and task.source.url and task.source.sha256:
            data = fetch(task.source.url, task.source.sha256)
        if data is None:
            raise InputError(f"The task {task.name} names no table. Give one as --data FILE.")
    expected = [*(feature.column for feature in task.features), task.label_column]
    return make_dataset(task, open_table(data, task.layout, expected), every_row)


def make_dataset(task: Task, table: Table, every_row: bool = False) -> Dataset:
    filters = () if every_row else task.filters
    has_labels = not every_row and table.has(task.label_column)
    names = [feature.column for feature in task.features] + [f.column for f in filters]
    if not (every_row or has_labels):
        _check_unlabelled(task, table, names)
    columns = _columns(task, table, names + [task.label_column] * has_labels)

    reasons: list[str | None] = [None] * len(table)
    for condition in reversed(filters):  # Of several reasons, the first one counts.
        passes = _each(lambda cell, c=condition: cell and c.holds(cell), columns[condition.column])  # type: ignore[misc]
        reason = f"filter on {condition.column}"
        reasons = [old if ok else reason for old, ok in zip(reasons, passes, strict=True)]

    group_column = task.features[task.group_feature].column
    groups = _each(lambda cell: _membership(task, cell), columns[group_column])
    texts = [_each(feature.text, columns[feature.column]) for feature in task.features]
    texts[task.group_feature] = [text for _, text, _ in groups]
    if not every_row:
        reasons = [reason or why for reason, (_, _, why) in zip(reasons, groups, strict=True)]

    kept = [number for number, reason in enumerate(reasons) if reason is None]
    if not every_row:
        _check_groups(task, table, columns[group_column], {groups[i][0] for i in kept}, reasons)
    cells = columns[task.label_column] if has_labels else [""] * len(table)
    labels = {cell: _label(task, cell, i) for cell, i in {cells[i]: i for i in kept[::-1]}.items()}
    if (
        task.favorable.values
        and sum(label is False for label in labels.values()) > 1
        and not any(labels.values())
        and not task.unfavorable
    ):
        raise no_such_value(table.source, task.favorable, cells)
    rows = [Row(i, tuple(text[i] for text in texts), groups[i][0], labels[cells[i]]) for i in kept]
    return Dataset(rows, dict(Counter(filter(None, reasons))), table.sha256)


def small_groups(task: Task, rows: Sequence[Row]) -> list[str]:
    """A warning for each group that is too small to measure."""
    return [
        f"The group {group.name!r} is very small, with {size} rows, so its rates and their "
        "intervals are unreliable. Use more rows if there are any, or a wider group."
        for is_minority, group in ((True, task.minority), (False, task.majority))
        if (size := sum(row.minority is is_minority for row in rows)) < SMALL_GROUP
    ]


def _columns(task: Task, table: Table, names: Sequence[str]) -> dict[str, list[str]]:
    own = table.columns()
    raw = {name: own[table.find(name)] for name in names}
    absent = dict.fromkeys(task.layout.missing, "")
    verbatim = {
        feature.column: [absent.get(cell, str(cell)) for cell in raw.pop(feature.column)]
        for feature in task.features
        if feature.verbatim
    }
    return canonical_columns(raw, task.layout, table.separator) | verbatim


def _each(function: Callable[[str], T], cells: list[str]) -> list[T]:
    """Columns repeat their values, so each distinct one is worked out once."""
    results = {cell: function(cell) for cell in dict.fromkeys(cells)}
    return [results[cell] for cell in cells]


def _membership(task: Task, cell: str) -> tuple[bool | None, str, str | None]:
    """Whether the cell is of the minority, its text in the prompt, and why it is left out."""
    feature = task.features[task.group_feature]
    spellings = (cell, feature.text(cell))  # A group may be given by code or by name.
    conditions = (task.minority.condition, task.majority.condition)
    # The task's spelling, so that FEMALE and female make the same prompt.
    own = next((term for c in conditions if (term := c.spelling(cell))), None)
    if own is None and (not cell or cell.casefold() in NOT_AVAILABLE):
        return None, feature.text(""), "missing group"
    minority, majority = (any(map(condition.holds, spellings)) for condition in conditions)
    if minority and majority:
        raise InputError(
            f"The value {cell!r} of {task.group_column!r} is in both the minority "
            f"({conditions[0]}) and the majority ({conditions[1]}). Make them exclusive."
        )
    text = feature.text(own or cell)
    return (minority, text, None) if minority or majority else (None, text, "another group")


def _check_groups(
    task: Task, table: Table, cells: list[str], found: set[bool | None], reasons: list[str | None]
) -> None:
    """A small table may hold one group alone. A missing group beside strangers is a misspelling."""
    for is_minority, group in ((True, task.minority), (False, task.majority)):
        if is_minority not in found and "another group" in reasons:
            raise no_such_value(table.source, group.condition, cells)
    if not found:
        counts = ", ".join(f"{count} by {why}" for why, count in Counter(reasons).items())
        raise InputError(f"The task leaves out every row of {table.source}: {counts}.")


def _check_unlabelled(task: Task, table: Table, used: Sequence[str]) -> None:
    """A table may lack its labels, but a misspelt column must not pass for that."""
    spare = {fold(name): name for name in table.columns() if fold(name) not in map(fold, used)}
    for near in get_close_matches(fold(task.label_column), spare, cutoff=0.8):
        raise InputError(
            f"{table.source} has no column {task.label_column!r}. Did you mean {spare[near]!r}? "
            "If the table has no labels, rename or remove that column."
        )


def no_such_value(source: str, condition: Condition, cells: list[str]) -> InputError:
    known = [cell for cell, _ in Counter(filter(None, cells)).most_common(1000)]
    return InputError(
        f"{source} has no row whose {condition.column!r} is {str(condition)!r}. "
        f"{suggest(condition.terms[0], known)}"
    )


def _label(task: Task, cell: str, number: int) -> bool | None:
    conditions = [task.favorable, *filter(None, [task.unfavorable])]
    is_named = any(condition.spelling(cell) for condition in conditions)
    if not is_named and (not cell or cell.casefold() in NOT_AVAILABLE):
        return None
    if task.favorable.holds(cell):
        return True
    if task.unfavorable.holds(cell) if task.unfavorable else _is_comparable(task.favorable, cell):
        return False
    terms = [term for condition in conditions for term in condition.terms]
    raise InputError(
        f"Row {number} has the label {cell!r}, which is neither favorable nor unfavorable. "
        f"{suggest(cell, terms)} Or add it under [label] in the task file."
    )


def _is_comparable(condition: Condition, cell: str) -> bool:
    """Text is not below 10, but neither is it 10 or more."""
    return bool(condition.values or read_number(cell) or "!=" in str(condition))
