"""Reads a DataFrame's cells as the command reads a file's, but each row by itself.

The command spells a cell by its whole column: `NA` is missing among numbers and may be Namibia
among words, and 01/02/2020 follows the dates around it. A prediction must not depend on the rows
beside it. So `fit` finds for each column a few made-up cells that have the same effect as the
column, its *company*, and every later cell is read in that company alone.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, lru_cache, partial
from operator import eq

import pandas as pd

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.table.layout import Columns, Layout
from minimal_ccd.tabular.table.table import frame_table
from minimal_ccd.tabular.table.values import spellings
from minimal_ccd.tabular.task.dataset import Dataset, frame_dataset
from minimal_ccd.tabular.task.task import Task

log = logging.getLogger(__name__)

_COMPANIES = (
    ("a", "b"),
    ("1", "2"),
    ("1.5", "2.5"),
    ("1,5", "2,5"),
    ("true", "false"),
    ("2000-01-13",),
    ("13/01/2000",),
    ("01/13/2000",),
    (),  # For a column with no values.
)
# Cells whose reading tells the companies apart, the most telling first.
_PROBES = ("nAn", "1.230", "1,5", "TRUE", "01/02/2000")


@dataclass(frozen=True)
class Spelling:
    """What `fit` learnt of the columns. It holds no cell of the user's."""

    decimal: str | None = None  # For a number that either mark explains.
    companies: dict[str, tuple[str, ...]] = field(default_factory=dict)


def learn_spelling(task: Task, frame: pd.DataFrame) -> Spelling:
    columns = {name: list(dict.fromkeys(cells)) for name, cells in _columns(task, frame).items()}
    is_comma = _respell(columns | {"": ["1.230"]}, task.layout)[""] == ["1230"]
    layout = replace(task.layout, decimal="," if is_comma else ".")
    return Spelling(layout.decimal, {n: _company(cells, layout) for n, cells in columns.items()})


def read_together(task: Task, frame: pd.DataFrame) -> Dataset:
    """Every row, with the values that the command finds in a file of these cells."""
    return _dataset(task, frame, _respell(_columns(task, frame), task.layout))


def read_apart(task: Task, frame: pd.DataFrame, spelling: Spelling) -> Dataset:
    """Every row, each with values that do not depend on the others."""
    layout, respelt = replace(task.layout, decimal=spelling.decimal or task.layout.decimal), {}
    for name, cells in _columns(task, frame).items():
        company = spelling.companies.get(name, ())
        read = lru_cache(maxsize=None, typed=True)(partial(_beside, name, company, layout))
        respelt[name] = [read(cell) for cell in cells]
        if not company and respelt[name] != _reading(cells, layout):
            log.warning(
                "The fit has seen no value of %r, so each cell is read by itself, and the command "
                "would read some of them otherwise. Give such rows to fit, or to load_fit as X.",
                name,
            )
    return _dataset(task, frame, respelt)


def _company(cells: Sequence[str], layout: Layout) -> tuple[str, ...]:
    wanted, effects = _effect(cells, layout), _known_effects(layout)
    return max(effects, key=lambda company: list(map(eq, effects[company], wanted)))


@cache
def _known_effects(layout: Layout) -> dict[tuple[str, ...], list[list[str]]]:
    by_pattern = [(datetime(2000, 1, 13).strftime(layout.dates),)] if layout.dates else []
    return {company: _effect(company, layout) for company in (*_COMPANIES, *by_pattern)}


def _effect(cells: Sequence[str], layout: Layout) -> list[list[str]]:
    return [_reading([*cells, probe], layout)[-1:] for probe in _PROBES]


def _beside(name: str, company: Sequence[str], layout: Layout, cell: str) -> str:
    if company:
        return _respell({name: [*company, cell]}, layout)[name][-1]
    return next(iter(_reading([cell], layout)), cell)


def _reading(cells: list[str], layout: Layout) -> list[str]:
    """Empty if the cells are ambiguous."""
    try:
        return _respell({"": cells}, layout)[""]
    except InputError:
        return []


def _respell(columns: Columns, layout: Layout) -> Columns:
    gaps = dict.fromkeys(("", *layout.missing), "")
    distinct = {n: [c for c in dict.fromkeys(own) if c not in gaps] for n, own in columns.items()}
    changes = {name: own | gaps for name, own in spellings(distinct, layout, None).items()}
    return {name: [changes[name].get(c, c) for c in own] for name, own in columns.items()}


def _columns(task: Task, frame: pd.DataFrame, verbatim: bool = False) -> Columns:
    table = frame_table(frame)
    names = [feature.column for feature in task.features if feature.verbatim == verbatim]
    return {name: table.columns[table.find(name)] for name in names}


def _dataset(task: Task, frame: pd.DataFrame, respelt: Columns) -> Dataset:
    """The cells have their spelling, and it must not be changed a second time."""
    verbatim = {
        name: ["" if cell in task.layout.missing else cell for cell in cells]
        for name, cells in _columns(task, frame, verbatim=True).items()
    }
    features = tuple(replace(feature, verbatim=True) for feature in task.features)
    literal = replace(task, features=features, layout=Layout(missing=()))
    dataset = frame_dataset(literal, pd.DataFrame(verbatim | respelt, dtype=object))
    return replace(dataset, sha256=frame_table(frame).sha256)
