"""Finds the table in a file or a DataFrame: named columns, without titles, legends or totals."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from operator import ne
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...load.errors import InputError, log, suggest
from .formats import read_file
from .layout import Codebook, Declared, Layout, Rows, fold, remedy
from .values import cell_text, is_gap, read_number

if TYPE_CHECKING:
    import pandas as pd


class RawTable(NamedTuple):
    source: str
    sha256: str
    columns: dict[str, list[str]]  # As the file spells them. A row's number is its place in each.
    layout: Layout  # The names, header, separator, encoding and sheet that were found.
    codebook: Codebook

    @property
    def height(self) -> int:
        return max(map(len, self.columns.values()), default=0)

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
        rows, found, codebook, digest = read_file(path, layout, wanted)
        header, rows = (rows[0], rows[1:]) if found.header else _split_header(rows, layout, wanted)
        names = header or _names_by_position(rows, layout.columns, optional)
        cells = _transpose(rows, len(names))
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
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


def _by_name(names: tuple[str, ...], cells: list[list[str]]) -> dict[str, list[str]]:
    """Repeats that agree are one column. Those that differ are `name (1)`, `name (2)`, ..."""
    repeats: dict[str, list[tuple[str, list[str]]]] = {}
    for name, column in zip(names, cells, strict=True):
        repeats.setdefault(fold(name), []).append((name, column))
    columns: dict[str, list[str]] = {}
    for (name, first), *others in (same for key, same in repeats.items() if key):
        numbered = {f"{name} ({i})": c for i, (_, c) in enumerate([(name, first), *others], 1)}
        columns |= {name: first} if all(c == first for _, c in others) else numbered
    return columns


_TOTAL = r"((grand |sub)?tota+l[es]?|sum(me)?|average|mean|count|gesamt|итого|[合总][计計]|합계)\W*"


def _split_header(rows: Rows, layout: Layout, wanted: set[str]) -> tuple[tuple[str, ...], Rows]:
    """The names, none if the file has no header, and the data rows."""
    if not rows:
        raise InputError("It is empty.")
    [(width, _)] = Counter(map(_filled_width, rows[-1000:])).most_common(1)
    # A title is one cell, or falls short of the table's width.
    first = next((i for i, r in enumerate(rows) if len(r) >= width and sum(map(bool, r)) > 1), 0)
    found = [len(wanted & set(map(fold, row))) for row in rows[:100]]
    is_unnamed = layout.header is None and layout.columns and 2 * max(found) < len(wanted)
    if is_unnamed and _is_header(rows[first], rows[first + 1 : 1000], layout):
        raise InputError(  # Its columns may be in another order, too.
            f"It lacks the task's names, and its first row looks like a header: {rows[first][:4]}. "
            "Rename the columns, or set header = false under [data] if that row is data."
        )
    if layout.header is False or is_unnamed:
        return (), _without_footer(rows[first:])
    if not any(found) and any(map(read_number, rows[first])) and not layout.header:
        raise InputError(f"It has no header with the name {min(wanted)!r}. {remedy('columns')}")
    if best := [i for i, count in enumerate(found) if count == max(found) > 0]:
        is_merged = best == [best[0], best[0] + 1] and max(found) > 1  # A header of two rows.
        first, rows = 0, _without_legends(rows[best[1] if is_merged else best[0] :], wanted)
    header, *body = _without_footer(rows[first:])
    if repeats := body.count(header):  # As in files that were joined end to end.
        log.info("Rows that repeat the header are left out: %d.", repeats)
        body = [row for row in body if row != header]
    while body and _is_header(body[0], body[1:1000], layout):
        log.warning("The row %.80r is left out, as a second header.", ", ".join(body.pop(0)))
    if header[-1] and body and width == len(body[0]) == len(header) + 1 and _has_row_names(body):
        return ("", *header), body  # R names no index column.
    is_padded = set(map(len, body)) == {len(header)}
    return header if is_padded else header[: _filled_width(header)], body


def _names_by_position(rows: Rows, names: tuple[str, ...], optional: str) -> tuple[str, ...]:
    top, width = rows[0], max(map(_filled_width, rows[:1000]))
    if width == len(names) + 1 and top[0].isdecimal() and _has_row_names(rows):
        return "", *names
    if len(top) == len(names) - 1:
        names = tuple(name for name in names if fold(name) != fold(optional))
    if not _filled_width(top) <= len(names) <= len(top):
        counts = f"{len(top)} columns where the task lists {len(names)}"
        raise InputError(f"It lacks the task's names, and has {counts}. {remedy('columns')}")
    return names


def _is_header(row: tuple[str, ...], rest: Rows, layout: Layout) -> bool:
    """Its words or units occur nowhere below, though their columns hold numbers or repeat."""

    def is_value(cell: str) -> bool:
        return cell not in layout.missing and not is_gap(cell)

    signs = 0
    for top, cells in zip(row, zip_longest(*rest, fillvalue=""), strict=False):
        if is_value(top) and (below := list(filter(is_value, cells))):
            if top in below or (re.search(r"\d", top) and not any(map(str.isalpha, top))):
                return False
            signs += all(map(read_number, below)) or len(set(below)) < len(below) / 4
    return len(row) > 1 and signs >= min(2, sum(map(bool, row)))


def _without_legends(rows: Rows, wanted: set[str]) -> Rows:
    """A legend stands beyond an empty column, has no wanted name, and fills other rows."""
    if all(rows[0][1:]) or len(set(map(len, rows))) > 1:
        return rows
    blocks = [list(run) for is_filled, run in groupby(zip(*rows, strict=True), any) if is_filled]
    filled = [list(map(any, zip(*block, strict=True))) for block in blocks]
    named = [any(fold(column[0]) in wanted for column in block) for block in blocks]
    own, kept = filled[named.index(True)], []
    for block, other, is_named in zip(blocks, filled, named, strict=True):
        if is_named or sum(map(ne, own, other)) <= sum(own) / 10:
            kept += block
        else:
            log.info("The legend that starts %.40r is left out.", next(filter(None, block[0])))
    return list(filter(any, zip(*kept, strict=True)))


def _without_footer(rows: Rows) -> Rows:
    """A total or a note ends the table, and has no word that an earlier row has too."""
    for row in reversed(rows[1:][-20:]):
        text, *others = dict.fromkeys(filter(None, row))
        is_footer = re.fullmatch(_TOTAL, fold(text)) or (" " in text and not others)
        words = {cell for cell in row if cell[:1].isalpha()}
        if not is_footer or not all(map(words.isdisjoint, rows[:-1])):
            break
        log.warning("The row %.40r under the table is left out, as a total or a note.", text)
        rows = rows[:-1]
    return rows


def _filled_width(row: tuple[str, ...]) -> int:
    return max((place + 1 for place, cell in enumerate(row) if cell), default=0)


def _has_row_names(rows: Rows) -> bool:
    return len({row[0] for row in rows}) == len(rows) and len(set(map(len, rows))) == 1
