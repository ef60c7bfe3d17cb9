"""Reads the sheet of an Excel workbook that holds the table."""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from ...load.errors import InputError, suggest
from .layout import Layout, Rows, check_size, fold, remedy
from .values import cell_text

UNCALCULATED = "\0formula"  # The cell of a formula with no stored result.
Cells = dict[int, dict[int, str]]  # By row, then column. A far note costs no more than a near one.
Merged = list[tuple[int, int, int, int]]  # Rows from and to, columns from and to, as in `range`.


def read_workbook(content: bytes, layout: Layout, wanted: set[str]) -> tuple[Rows, Layout]:
    sheets = dict(_xlsx(content) if content.startswith(b"PK") else _xls(content))
    if layout.sheet and layout.sheet not in sheets:
        raise InputError(f"It has no sheet {layout.sheet!r}. {suggest(layout.sheet, sheets)}")
    tops = {name: list(filter(None, cells.values()))[:100] for name, (cells, _) in sheets.items()}
    fitting = [n for n in tops if any(wanted <= set(map(fold, r.values())) for r in tops[n])]
    filled = [name for name in tops if tops[name]] or list(sheets)[:1]
    name, *others = [layout.sheet] if layout.sheet else fitting or filled
    if others:
        raise InputError(f"The table may be on sheet {name!r} or {others[0]!r}. {remedy('sheet')}")

    cells, merged = sheets[name]
    used = {column for row in cells.values() for column in row}
    columns = sorted(used | {column + 1 for column in used})[:-1]  # A gap shrinks to one column.
    check_size(len(cells) * len(columns), "cells on a sheet")
    for top, bottom, left, right in merged:  # Excel keeps the value in the first cell alone.
        first = cells.get(top, {})
        if left in first and (len(first) > 1 or bottom > top + 1):  # Else it is a heading.
            for row in filter(cells.__contains__, range(top, bottom)):
                cells[row] |= {column: first[left] for column in used if left <= column < right}
    rows = (tuple(row.get(column, "") for column in columns) for row in cells.values())
    return list(filter(any, rows)), Layout(sheet=name)


def _xlsx(content: bytes) -> Iterator[tuple[str, tuple[Cells, Merged]]]:
    """openpyxl's own sheets either pad every row or lack merged cells, so this uses its parser."""
    from openpyxl import load_workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.utils.escape import unescape
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):  # type: ignore[misc]
        def parse_cell(self, element: Any) -> tuple[int, str]:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            if cell.value is None and cell.data_type != "str":  # "str": the result is empty text.
                return cell.column, "" if element.find(FORMULA_TAG) is None else UNCALCULATED
            if isinstance(cell.value, str) and "_x" in cell.value:  # Such as _x000D_, in UTF-16.
                units = unescape(cell.value).replace("\r\n", "\n").encode("utf-16", "surrogatepass")
                return cell.column, cell_text(units.decode("utf-16", "replace"))
            return cell.column, _shown(cell.value, cell.number_format)

    check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
    book = load_workbook(io.BytesIO(content), read_only=True)
    dates = book.epoch, book._date_formats, book._timedelta_formats
    for sheet in book.worksheets:
        parser = Parser(sheet._get_source(), sheet._shared_strings, True, *dates)
        cells = {row: {c: text for c, text in pairs if text} for row, pairs in parser.parse()}
        ranges = parser.merged_cells.mergeCell if parser.merged_cells else ()
        merged = [(r.min_row, r.max_row + 1, r.min_col, r.max_col + 1) for r in ranges]
        yield sheet.title, (cells, merged)


def _xls(content: bytes) -> Iterator[tuple[str, tuple[Cells, Merged]]]:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )
    typed = {
        xlrd.XL_CELL_DATE: lambda serial: xlrd.xldate_as_datetime(serial, book.datemode),
        xlrd.XL_CELL_BOOLEAN: bool,
        xlrd.XL_CELL_ERROR: xlrd.error_text_from_code.get,
    }

    def text(cell: Any) -> str:
        value = typed[cell.ctype](cell.value) if cell.ctype in typed else cell.value
        return _shown(value, book.format_map[book.xf_list[cell.xf_index].format_key].format_str)

    for sheet in book.sheets():
        rows = ({i: text(c) for i, c in enumerate(row) if c.value != ""} for row in sheet)
        yield sheet.name, (dict(enumerate(rows)), sheet.merged_cells)


def _shown(value: object, number_format: str) -> str:
    """A spreadsheet keeps the code 007 as the number 7 with the format 000."""
    text, zeros = cell_text(value), re.fullmatch("00+", number_format)
    return text.zfill(len(zeros[0])) if zeros and text != value and text.isdecimal() else text
