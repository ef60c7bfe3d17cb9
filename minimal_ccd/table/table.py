"""Finds the header among a file's rows, and looks columns up by name."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.table.formats import Grid, check_size, read_grid
from minimal_ccd.table.layout import MAX_CELL_CHARACTERS, Layout, fold
from minimal_ccd.table.values import cell_text, read_number

if TYPE_CHECKING:
    import pandas as pd

_TITLE_ROWS = 100  # How far down the header may stand.


@dataclass(frozen=True)
class Table:
    """Cells as the file spells them. A row's number is its place in each column."""

    source: str
    sha256: str
    names: list[str]  # May repeat, and may be empty.
    cells: list[list[str]]  # By column.
    separator: str | None = None
    lacks_header: bool = False  # Its names are the layout's.

    def __len__(self) -> int:
        return len(self.cells[0]) if self.cells else 0

    def columns(self) -> dict[str, list[str]]:
        """Each named column. Repeats that agree are one; those that differ are `name (1)`, ..."""
        by_name: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            by_name.setdefault(fold(name), []).append(place)
        by_name.pop("", None)
        result = {}
        for places in by_name.values():
            name, cells = self.names[places[0]], [self.cells[place] for place in places]
            if all(column == cells[0] for column in cells[1:]):
                result[name] = cells[0]
            else:
                result |= {f"{name} ({i})": column for i, column in enumerate(cells, 1)}
        return result

    def find(self, name: str) -> str:
        """The table's own spelling of a column's name."""
        known = {fold(own): own for own in self.columns()}
        if fold(name) in known:
            return known[fold(name)]
        if repeats := [own for key, own in known.items() if key.startswith(fold(name) + " (")]:
            raise InputError(
                f"{self.source} is ambiguous: it has several columns like {name!r}, and they "
                f"differ. Name one of them: {', '.join(map(repr, repeats))}."
            )
        raise InputError(f"{self.source} has no column {name!r}. {suggest(name, known.values())}")

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, [*self.names, *self.columns()])


def read_table(path: Path, layout: Layout, expected: Collection[str], optional: str = "") -> Table:
    """Reads a file in any supported form.

    `expected` are the names that its header should hold. A file without a header may lack the
    `optional` one of the layout's columns.
    """
    try:
        check_size(path.stat().st_size)
        with path.open("rb") as file:
            content = file.read()
        grid = read_grid(content, layout, expected)
        header, rows = _split_header(grid, layout, expected)
        names = header or _names_by_position(rows, layout, optional)
        cells = _transpose(rows, len(names))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    digest = hashlib.sha256(content).hexdigest()
    return Table(str(path), digest, names, cells, grid.separator, lacks_header=not header)


def frame_table(frame: "pd.DataFrame") -> Table:
    names = [str(name).strip() for name in frame.columns]
    cells = []
    for place in range(len(names)):
        column = frame.iloc[:, place]
        values = column.to_numpy() if column.dtype == "float32" else column.tolist()
        gaps = column.isna().tolist()
        cells.append(["" if gap else cell_text(v) for v, gap in zip(values, gaps, strict=True)])
    digest = hashlib.sha256(json.dumps([names, cells]).encode()).hexdigest()
    return Table("The DataFrame", digest, names, cells)


def _split_header(
    grid: Grid, layout: Layout, expected: Collection[str]
) -> tuple[list[str], list[list[str]]]:
    """The names, none if the file has no header, and the data rows."""
    rows = grid.rows
    if not rows:
        raise InputError("It is empty.")
    if grid.named:
        return [name.strip() for name in rows[0]], rows[1:]
    width = Counter(map(_filled_width, rows[-1000:])).most_common(1)[0][0]
    # A title is one cell, or falls short of the table's width.
    first = next((i for i, r in enumerate(rows) if len(r) >= width and sum(map(bool, r)) > 1), 0)

    wanted = set(map(fold, expected))
    found = [len(wanted & set(map(fold, row))) for row in rows[:_TITLE_ROWS]]
    is_named = 2 * max(found) >= len(wanted) if layout.columns else max(found) > 0
    if layout.header is False or (layout.header is None and layout.columns and not is_named):
        return [], rows[first:]
    if not any(found) and any(read_number(cell) for cell in rows[first]) and not layout.header:
        raise InputError(
            f"No header names {min(expected)!r}. If the file has none, list its names as columns "
            "under [data] in the task file, or give them to init as --columns."
        )
    first = found.index(max(found)) if any(found) else first
    names, body = rows[first][: _filled_width(rows[first])], rows[first + 1 :]
    if body and width == len(names) + 1 == len(rows[first]) + 1 and _are_row_names(body):
        names = ["", *names]  # R names no index column.
    return names, body


def _names_by_position(rows: list[list[str]], layout: Layout, optional: str) -> list[str]:
    names, width = list(layout.columns), max(map(_filled_width, rows))
    if width == len(names) + 1 and _are_row_names(rows) and rows[0][0].isdecimal():
        return ["", *names]
    if len(rows[0]) == len(names) - 1:
        names = [name for name in names if fold(name) != fold(optional)]
    if len(rows[0]) < len(names) or _filled_width(rows[0]) > len(names):
        raise InputError(
            f"It has no header with the task's names, and {len(rows[0])} columns where the task "
            f"lists {len(names)}. Correct the header, or columns under [data] in the task file."
        )
    numeric = [
        bool(read_number(top))
        for top, *rest in zip(*rows[:20], strict=False)
        if top not in ("", *layout.missing) and rest and all(map(read_number, rest))
    ]
    if numeric and not any(numeric) and layout.header is None:
        raise InputError(
            f"Its first row, {rows[0][:4]}, looks like a header but lacks the task's names. "
            "Rename the columns, or set header = false under [data] if that row is data."
        )
    return names


def _filled_width(row: Sequence[str]) -> int:
    return max((place + 1 for place, cell in enumerate(row) if cell), default=0)


def _are_row_names(rows: Sequence[Sequence[str]]) -> bool:
    return len({row[0] for row in rows}) == len(rows) and len(set(map(len, rows))) == 1


def _transpose(rows: list[list[str]], width: int) -> list[list[str]]:
    if not rows:
        raise InputError("It has a header but no rows.")
    for number, row in enumerate(rows):
        if max(map(len, row)) > MAX_CELL_CHARACTERS:
            raise InputError(
                f"Row {number} has a cell past the limit of {MAX_CELL_CHARACTERS:,} characters. "
                "Shorten it."
            )
        if len(row) < width or any(row[width:]):
            raise InputError(
                f"Row {number}, which starts {row[0][:30]!r}, has {len(row)} cells where the "
                f"header has {width}. Mend or remove it. In a text file, a cell that holds the "
                "separator needs quotes, and separator under [data] overrules our guess."
            )
    return [[row[place] for row in rows] for place in range(width)]
