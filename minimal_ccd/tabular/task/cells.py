"""The columns that a task uses, checked and in canonical spelling."""

from collections.abc import Collection, Iterable

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.table.layout import Columns, Layout
from minimal_ccd.tabular.table.table import Table
from minimal_ccd.tabular.table.values import spellings
from minimal_ccd.tabular.table.workbook import UNCALCULATED

MAX_CELL_CHARACTERS = 1_000_000


def read_cells(
    table: Table, layout: Layout, names: Iterable[str], verbatim: Collection[str]
) -> Columns:
    """A missing value becomes the empty string. That is the only change to a verbatim column."""
    columns = {name: table.columns.get(name) or table.columns[table.find(name)] for name in names}
    missing = {"", *layout.missing}
    distinct = {name: list(dict.fromkeys(cells)) for name, cells in columns.items()}
    changes = {name: dict.fromkeys(missing.intersection(distinct[name]), "") for name in columns}
    for name, cells in columns.items():
        _check(f"{name!r} in {table.source}", cells, distinct[name])
        for cell in changes[name]:
            distinct[name].remove(cell)
    to_spell = {name: cells for name, cells in distinct.items() if name not in verbatim}
    for name, spelling in spellings(to_spell, layout, table.layout.separator).items():
        changes[name] |= spelling
    return {
        name: list(map(changes[name].get, cells, cells)) if changes[name] else cells
        for name, cells in columns.items()
    }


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
