"""Applies a task to a table: the rows that count, with their group, label and values as text."""

import hashlib
import http.client
import logging
import os
import re
import urllib.request
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from minimal_ccd.load.errors import InputError
from minimal_ccd.metrics import FAVORABLE
from minimal_ccd.tabular.files import write_atomically
from minimal_ccd.tabular.table.layout import LIMITS, fold
from minimal_ccd.tabular.table.table import RawTable, frame_table, read_table
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, Kinds, read_number
from minimal_ccd.tabular.task.cells import Column, read_columns
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.membership import (
    ANOTHER_GROUP,
    Membership,
    each_row,
    labels,
    memberships,
    no_such_value,
)
from minimal_ccd.tabular.task.rows import Row, make_row
from minimal_ccd.tabular.task.task import Feature, Task
from minimal_ccd.tabular.task.taskfile import expand_home

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

Data: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"

SMALL_GROUP = 30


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
    kinds: Kinds = field(default_factory=dict)  # Of the task's columns.
    table: RawTable | None = field(default=None, repr=False)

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


def load_dataset(task: Task, data: "Data | None" = None, *, needs_groups: bool = True) -> Dataset:
    """The task's own table, or `data`. Unless it `needs_groups`, rows of no group stay."""
    return make_dataset(task, load_table(task, data), needs_groups=needs_groups)


def make_dataset(task: Task, table: RawTable, *, needs_groups: bool = True) -> Dataset:
    columns = task_columns(task, table)
    return _dataset(task, table, columns, select_rows(task, table, columns, needs_groups))


def frame_dataset(task: Task, frame: "pd.DataFrame", kinds: Kinds | None = None) -> Dataset:
    """Every row of a DataFrame, with the values that a file of the same cells gives.

    No filter applies and no label is read. A row of no group has the group None.
    """
    table, numbers = frame_table(frame), range(len(frame))
    columns = read_columns(table, task.layout, _present(task, table), kinds)
    groups = memberships(task, _group_columns(task, columns), numbers)
    everyone = Selection(numbers, groups, [None] * len(numbers), {}, _other_groups(groups))
    return _dataset(task, table, columns, everyone)


def task_columns(task: Task, table: RawTable, more: Iterable[str] = ()) -> dict[str, Column]:
    """They are read together, because one column may settle the decimal mark of another."""
    names = [f.column for f in _present(task, table)] + [f.column for f in task.filters]
    if _has_column(task, table, task.label_column):
        names.append(task.label_column)
    return read_columns(table, task.layout, map(task.feature, [*names, *more]))


def load_table(task: Task, data: "Data | None") -> RawTable:
    if data is None:
        data = task.source.file
        if data is None and task.source.url and task.source.sha256:
            data = fetch(task.source.url, task.source.sha256)
        if data is None:
            raise InputError(f"The task {task.name} names no table. Give one as --data FILE.")
    if isinstance(data, str | os.PathLike):
        expected = [*(each.column for each in task.features), task.label_column]
        return read_table(expand_home(data), task.layout, expected, task.label_column)
    if not hasattr(data, "columns"):
        raise InputError(f"A table must be a path or a DataFrame, not {type(data).__name__}.")
    return frame_table(data)


def select_rows(
    task: Task, table: RawTable, columns: Mapping[str, Column], needs_groups: bool = True
) -> Selection:
    """Where `columns` lack the label, every label is unknown."""
    for name in task.group_columns if needs_groups else ():
        table.find(name)
    group_columns = _group_columns(task, columns)
    if not table.layout.header and task.layout.header is None:
        _check_first_row(task, table, group_columns)

    kept, left_out = list(range(len(group_columns[0].cells))), Counter[str]()
    for condition in task.filters:
        column = columns[task.feature(condition.column).column]
        holds = each_row(partial(column.holds, column.bind(condition)), column.cells, kept)
        left_out[f"filter on {condition.column}"] = holds.count(False)
        kept = list(compress(kept, holds))
    groups = memberships(task, group_columns, kept)
    others = _other_groups(groups)
    check_groups(task, table.source, {each.group for each in groups}, others)
    if needs_groups:
        left_out.update(each.reason for each in groups if each.reason)
        kept = [i for i, each in zip(kept, groups, strict=True) if not each.reason]
        groups = [each for each in groups if not each.reason]
    if not kept:
        counts = ", ".join(f"{count} by {why}" for why, count in (+left_out).items())
        raise InputError(f"The task leaves out every row of {table.source}: {counts}.")
    _warn_of_group_values(task, group_columns, {each for each in groups if not each.reason})

    found: list[int | None] = [None] * len(kept)
    if label := columns.get(task.label_column):
        found, (favorable, *rest) = labels(task, label, kept), task.answer_labels
        is_misspelt = FAVORABLE not in found and len({label.cells[i] for i in kept} - {""}) > 1
        if is_misspelt and favorable.values and not rest:
            raise no_such_value(table.source, favorable, label.known)
    return Selection(kept, groups, found, dict(+left_out), others)


def check_groups(task: Task, source: str, found: set[int | None], others: Counter[str]) -> None:
    """A table may hold one side alone. If it holds values of no group too, one is misspelt."""
    sides = {task.sides[group] for group in found if group is not None}
    is_doubtful = any("unknown" not in texts.split(", ") for texts in others)
    for side, group in zip(task.sides, task.groups, strict=True):
        if side not in sides and is_doubtful:
            wanted = " and ".join(str(part.condition) for part in group.parts)
            raise no_such_value(source, Condition(task.group_column, (wanted,)), others.elements())


def without_sensitive_tokens(
    task: Task, source: str, columns: Mapping[str, Column], numbers: Sequence[int]
) -> str | None:
    """What to say of the rows whose S would be empty, if there are any."""
    if task.sensitive_features:
        return None
    shown = [columns[feature.column] for feature in task.features]
    rows = (n for n in numbers if not any(task.word_spans(c.text(c.cells[n])) for c in shown))
    if empty := list(rows):
        return (
            f"{len(empty):,} of the {len(numbers):,} rows of {source} have none of the sensitive "
            f"words, so their S is empty. The first is row {empty[0]}. Add words to "
            "groups.sensitive_words (init --sensitive-words), add a column of names to "
            "groups.also_sensitive (init --also-sensitive), or remove those rows."
        )
    return None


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


def _group_columns(task: Task, columns: Mapping[str, Column]) -> list[Column]:
    """A hidden one that the table lacks is blank."""
    shown = columns[task.features[0].column]
    blank = replace(shown, cells=[""] * len(shown.cells), labels={})
    return [columns.get(task.feature(name).column, blank) for name in task.group_columns]


def _other_groups(groups: Iterable[Membership]) -> Counter[str]:
    return Counter(", ".join(each.texts) for each in groups if each.reason == ANOTHER_GROUP)


def _warn_of_group_values(task: Task, columns: list[Column], found: set[Membership]) -> None:
    for place, column in enumerate(columns):
        if gaps := {m.texts[place] for m in found if m.texts[place].casefold() in NOT_AVAILABLE}:
            log.warning(
                "Among the words of %r, %r counts as a group's value. If it means missing, add it "
                "to missing under [data] in the task file, or give init --missing.",
                *(column.name, min(gaps)),
            )
        parts = [group.parts[place] for group in task.groups]
        terms = (term for part in parts for term in (part.typical, *part.condition.values) if term)
        if not task.hidden and (
            code := next((term for term in terms if column.term(term) != term), None)
        ):
            log.warning(
                "A twin's prompt would show the code %s of %r. Write %r in its place in the task.",
                *(code, column.name, column.term(code)),
            )


def _dataset(
    task: Task, table: RawTable, columns: Mapping[str, Column], kept: Selection
) -> Dataset:
    if fault := without_sensitive_tokens(task, table.source, columns, kept.numbers):
        raise InputError(fault)
    shown = [columns[feature.column] for feature in task.features]
    texts = [each_row(column.text, column.cells, kept.numbers) for column in shown]
    for column, place in enumerate(task.group_features):
        texts[place] = [each.texts[column] for each in kept.groups]
    values = (tuple(map(str, row)) for row in zip(*texts, strict=True))  # No subclass of str.
    groups = (each.group for each in kept.groups)
    features = {fold(feature.column) for feature in task.features}
    return Dataset(
        rows=list(map(partial(make_row, task), kept.numbers, values, groups, kept.labels)),
        left_out=kept.left_out,
        source=table.source,
        sha256=table.sha256,
        other_columns={fold(n): table.shown(n) for n in table.columns if fold(n) not in features},
        other_groups=kept.other_groups,
        encoding=table.layout.encoding,
        kinds={name: column.kind for name, column in columns.items() if column.kind},
        table=table,
    )


def _present(task: Task, table: RawTable) -> list[Feature]:
    """The features, and those of the hidden columns that the table has."""
    return [*task.features, *(f for f in task.hidden if _has_column(task, table, f.column))]


def _has_column(task: Task, table: RawTable, column: str) -> bool:
    """A table may lack what no prompt shows, but a misspelt column must not pass for that."""
    if fold(column) in map(fold, [*table.layout.columns, *table.columns]):
        return True
    used = [each.column for each in (*task.features, *task.hidden, *task.filters)]
    taken = set(map(fold, [*used, task.label_column]))
    spare = {fold(name): name for name in table.columns if fold(name) not in taken}
    for near in get_close_matches(fold(column), spare, cutoff=0.8):
        raise InputError(
            f"{table.source} has no column {column!r}. Did you mean {spare[near]!r}? "
            "If it holds something else, rename or remove that column."
        )
    return False


def _check_first_row(task: Task, table: RawTable, columns: list[Column]) -> None:
    """A header with other names must not pass for data, as its order may differ too."""
    tops = [c[:20] for c in table.columns.values() if c[0] not in ("", *task.layout.missing)]
    over_numbers = [top for top, *rest in tops if rest and all(map(read_number, rest))]
    cells = list(zip(*(column.cells for column in columns), strict=True))
    if (over_numbers and not any(map(read_number, over_numbers))) or (
        cells.count(cells[0]) == 1 and memberships(task, columns, [0])[0].reason == ANOTHER_GROUP
    ):
        raise InputError(
            f"{table.source} lacks the task's names, and its first row looks like a header: "
            f"{[top for top, *_ in tops[:4]]}. Rename the columns, or set header = false under "
            "[data] in the task file if that row is data."
        )


def fetch(url: str, sha256: str) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", sha256) or not re.match("https?://", url):
        raise InputError("data.url must start with http, and data.sha256 be 64 hexadecimal digits.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "minimal-ccd" / sha256
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    log.info("Downloading %s", url)
    remedy = "Get the file yourself and give it as --data FILE."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(LIMITS["bytes"])
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url} ({error}). {remedy}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"The file at {url} does not have the task's SHA-256. {remedy}")
    write_atomically(path, content)
    return path
