"""Turns a table's cells into values: the same way for a feature, a group, a filter and `--by`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.table.layout import Layout
from minimal_ccd.tabular.table.table import RawTable
from minimal_ccd.tabular.table.values import (
    ERROR_VALUE,
    Kind,
    Kinds,
    infer_kind,
    read_number,
    respell,
)
from minimal_ccd.tabular.table.workbook import UNCALCULATED
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.task import Feature

MAX_CELL_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Column:
    """A cell may go by its code, by the file's label for that, and by the task's name for it."""

    source: str
    feature: Feature
    kind: Kind | None  # None: it is verbatim.
    cells: list[str]  # In canonical spelling. A missing value is the empty string.
    labels: Mapping[str, str]  # Of every code that the file declares, used or not.

    @property
    def name(self) -> str:
        return self.feature.column

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(filter(None, self.cells))

    @cached_property
    def known(self) -> list[str]:
        """Every spelling of every value."""
        codes = filter(None, [*self.counts, *self.labels])
        return list(dict.fromkeys(each for code in codes for each in self.spellings(code)))

    def term(self, cell: str) -> str:
        """As a task file should spell it: by its label, unless the task names its code."""
        return self.labels.get(cell, cell) if self.feature.text(cell) == cell else cell

    def text(self, cell: str) -> str:
        """As the prompt shows it."""
        return self.feature.text(self.term(cell) if self.labels else cell)

    def spellings(self, cell: str) -> tuple[str, str, str]:
        return cell, self.labels.get(cell, cell), self.text(cell)

    def bind(self, condition: Condition) -> Condition:
        """Tells it which values the column holds. A code is left out in favor of its label."""
        if condition.values == condition.terms:
            return condition
        return condition.among(each for each in self.known if self.labels.get(each, each) == each)

    def holds(self, condition: Condition, cell: str) -> bool:
        return bool(cell) and condition.holds(*self.spellings(cell))


def read_columns(
    table: RawTable, layout: Layout, features: Iterable[Feature], kinds: Kinds | None = None
) -> dict[str, Column]:
    """By their names. Where `kinds` gives a column's, no cell depends on the cells beside it."""
    return {f.column: read_column(table, layout, f, (kinds or {}).get(f.column)) for f in features}


def read_column(
    table: RawTable, layout: Layout, feature: Feature, kind: Kind | None = None
) -> Column:
    name, shown = feature.column, table.shown(feature.column)
    distinct = dict.fromkeys(shown)
    missing = dict.fromkeys(("", *layout.missing, *filter(ERROR_VALUE.fullmatch, distinct)), "")
    present = list(filterfalse(missing.__contains__, distinct))
    _check(f"{name!r} in {table.source}", shown, present)
    separator = table.layout.separator
    kind = None if feature.verbatim else kind or infer_kind(name, present, layout, separator)
    changes = (respell(name, present, kind) if kind else {}) | missing

    declared, labels = table.declared(name).labels, {}
    texts = {c: missing.get(c, changes.get(label, label)) for c, label in declared.items()}
    taken = set(texts.values())
    for code, text in texts.items():
        # A number must mean one thing, so where the labels are numbers too, they count alone.
        changes[code] = code if text and not read_number(text) and code not in taken else text
        labels[changes[code]] = text
    cells = table.columns[table.find(name)]
    if not changes.keys().isdisjoint(cells):
        cells = list(map(changes.get, cells, cells))
    return Column(table.source, feature, kind, cells, labels)


def _check(column: str, cells: list[str], distinct: list[str]) -> None:
    if UNCALCULATED in distinct:
        raise InputError(
            f"Row {cells.index(UNCALCULATED)} of {column} has a formula with no stored result. "
            "Open the workbook in a spreadsheet program and save it, which calculates it."
        )
    if len(longest := max(distinct, key=len, default="")) > MAX_CELL_CHARACTERS:
        raise InputError(
            f"Row {cells.index(longest)} has a cell past the limit of {MAX_CELL_CHARACTERS:,} "
            f"characters, under {column}. Shorten it."
        )
