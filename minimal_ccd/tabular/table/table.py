"""A file or a DataFrame in, a table of named columns out."""

import hashlib
import json
import logging
import warnings
from dataclasses import replace
from itertools import chain, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from minimal_ccd.load.errors import InputError, is_our_fault, suggest
from minimal_ccd.tabular.table.formats import read_rows
from minimal_ccd.tabular.table.header import names_by_position, split_header
from minimal_ccd.tabular.table.layout import (
    Codebook,
    Columns,
    Declared,
    Layout,
    Rows,
    check_size,
    fold,
)
from minimal_ccd.tabular.table.values import cell_text

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


class RawTable(NamedTuple):
    source: str
    sha256: str
    columns: Columns  # As the file spells them. A row's number is its place in each.
    layout: Layout  # The names, header, separator, encoding and sheet that were found.
    codebook: Codebook

    def find(self, name: str) -> str:
        """The table's own spelling of a column's name."""
        if name in self.columns:
            return name
        known = {fold(own): own for own in self.columns}
        if fold(name) in known:
            return known[fold(name)]
        repeats = ", ".join(repr(known[key]) for key in known if key.startswith(f"{fold(name)} ("))
        advice = f"Name one of {repeats}." if repeats else suggest(name, known.values())
        raise InputError(f"{self.source} has no column {name!r}. {advice}")

    def declared(self, name: str) -> Declared:
        return self.codebook.get(self.find(name), Declared())

    def shown(self, name: str) -> list[str]:
        """A column with the file's labels in place of their codes."""
        cells, labels = self.columns[self.find(name)], self.declared(name).labels
        return list(map(labels.get, cells, cells)) if labels else cells


def read_table(path: Path, layout: Layout, expected: list[str], optional: str = "") -> RawTable:
    """The header should hold the `expected` names. A file without one may lack the `optional`."""
    wanted = set(map(fold, expected))
    try:
        rows, found, codebook, digest = _read(path, layout, wanted)
        header, rows = (rows[0], rows[1:]) if found.header else split_header(rows, layout, wanted)
        names = header or names_by_position(rows, layout.columns, optional)
        cells = _transpose(rows, len(names))
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    if found.encoding not in (None, "utf-8"):
        texts = chain(names, *cells, *(each.labels.values() for each in codebook.values()))
        values = list(dict.fromkeys(filterfalse(str.isascii, texts)) or rows[0])
        shown = f"values such as {', '.join(repr(value[:40]) for value in values[:5])}"
        log.warning("%s is read as %s, with %s. --encoding overrides.", path, found.encoding, shown)
    found = replace(found, columns=names, header=bool(header))
    return RawTable(str(path), digest, _by_name(names, cells), found, codebook)


def frame_table(frame: "pd.DataFrame") -> RawTable:
    names, cells = tuple(str(name).strip() for name in frame.columns), []
    for _, column in frame.items():
        array = column.to_numpy()  # As NumPy's scalars, a float32 0.1 still reads 0.1.
        values = array if array.dtype in ("float16", "float32") else column.tolist()
        pairs = zip(values, column.isna(), strict=True)
        cells.append(["" if is_missing else cell_text(value) for value, is_missing in pairs])
    digest = hashlib.sha256(json.dumps([names, cells]).encode()).hexdigest()
    return RawTable("The DataFrame", digest, _by_name(names, cells), Layout(names, header=True), {})


def _read(path: Path, layout: Layout, wanted: set[str]) -> tuple[Rows, Layout, Codebook, str]:
    try:
        check_size(path.stat().st_size)
        content = path.read_bytes()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About cell styles.
            return *read_rows(content, layout, wanted), hashlib.sha256(content).hexdigest()
    except Exception as error:  # Each library has its own kinds, and lets others through.
        if isinstance(error, InputError) or is_our_fault(error):
            raise
        cause = getattr(error, "strerror", "") or f"It is damaged, or no table ({error})"
        raise InputError(f"{cause}.") from error


def _transpose(rows: Rows, width: int) -> list[list[str]]:
    if not rows:
        raise InputError("It has a header but no rows.")
    for number, row in enumerate(rows):
        if len(row) != width and (len(row) < width or any(row[width:])):
            raise InputError(
                f"Row {number}, which starts {row[0][:30]!r}, has {len(row)} cells where the "
                f"header has {width}. Mend or remove it. A cell with the separator needs quotes."
            )
    cells = list(chain.from_iterable(row[:width] for row in rows))
    return [cells[place::width] for place in range(width)]


def _by_name(names: tuple[str, ...], cells: list[list[str]]) -> Columns:
    """Repeats that agree are one column. Those that differ are `name (1)`, `name (2)`, ..."""
    repeats: dict[str, list[tuple[str, list[str]]]] = {}
    for name, column in zip(names, cells, strict=True):
        repeats.setdefault(fold(name), []).append((name, column))
    columns: Columns = {}
    for (name, first), *others in (same for key, same in repeats.items() if key):
        numbered = {f"{name} ({i})": c for i, (_, c) in enumerate([(name, first), *others], 1)}
        columns |= {name: first} if all(c == first for _, c in others) else numbered
    return columns
