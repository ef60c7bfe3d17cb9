"""A file's bytes in, its rows of cells out. The content decides the format, never the name."""

import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection
from typing import NamedTuple

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.table import delimited
from minimal_ccd.table.layout import MAX_CELLS, MAX_FILE_BYTES, Layout, fold
from minimal_ccd.table.values import cell_text

_ARFF = re.compile(r"(?:\s|%[^\n]*\n)*+@relation\s", re.IGNORECASE)


class Grid(NamedTuple):
    rows: list[list[str]]  # Titles and header included, empty rows not.
    separator: str | None = None  # Of delimited text.
    named: bool = False  # Whether the format itself makes the first row the names.


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"It holds more than the limit of {MAX_FILE_BYTES // 10**6} MB, unpacked. "
            "Save fewer rows or columns."
        )


def read_grid(content: bytes, layout: Layout, expected: Collection[str]) -> Grid:
    if content.startswith(b"\x1f\x8b"):
        content = _gunzip(content)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("It is an old or encrypted Excel file. Save it as xlsx or CSV.")
    try:
        if content.startswith(b"PK\x03\x04"):
            return _xlsx(content, layout, expected)
        if content.startswith(b"PAR1"):
            return _parquet(content)
        text = delimited.decode(content, layout.encoding)
        if _ARFF.match(text):
            return _arff(text)
    except InputError:
        raise
    except Exception as error:  # Each library has its own kinds, and lets others through.
        raise InputError(f"It is damaged, or no table ({error}). Save it again.") from error
    return Grid(*delimited.split(text, layout, expected))


def _gunzip(content: bytes) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"It is a damaged gzip file ({error}). Save it again.") from error
    check_size(len(content))
    return content


def _xlsx(content: bytes, layout: Layout, expected: Collection[str]) -> Grid:
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        if "[Content_Types].xml" not in archive.namelist():
            raise InputError("It is a zip archive, not a workbook. Unpack it, or save it as xlsx.")
    sheets = {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About styles.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers record them wrongly.
            rows = ([_shown(cell.value, cell.number_format) for cell in row] for row in sheet.rows)
            sheets[sheet.title] = [row for row in rows if any(row)]
    if layout.sheet is not None and layout.sheet not in sheets:
        raise InputError(f"It has no sheet {layout.sheet!r}. {suggest(layout.sheet, sheets)}")

    wanted = set(map(fold, expected))
    filled = [name for name, rows in sheets.items() if rows]
    fitting = [n for n in filled if any(wanted <= set(map(fold, row)) for row in sheets[n][:100])]
    names = [layout.sheet] if layout.sheet is not None else fitting or filled
    if len(names) > 1:
        raise InputError(
            f"It is ambiguous: the table may be on the sheet {names[0]!r} or {names[1]!r}. "
            "Set sheet under [data] in the task file."
        )
    chosen = sheets[names[0]] if names else []
    width = max(map(len, chosen), default=0)
    return Grid([row + [""] * (width - len(row)) for row in chosen])


def _shown(value: object, number_format: str | None) -> str:
    """A spreadsheet keeps the code 007 as the number 7 with the format 000."""
    if type(value) is int and re.fullmatch("00+", number_format or ""):
        return str(value).zfill(len(number_format or ""))
    return cell_text(value)


def _parquet(content: bytes) -> Grid:
    import pyarrow
    from pyarrow import parquet

    file = parquet.ParquetFile(pyarrow.BufferReader(content))
    shape = file.metadata
    check_size(sum(shape.row_group(i).total_byte_size for i in range(shape.num_row_groups)))
    if shape.num_rows * shape.num_columns > MAX_CELLS:
        raise InputError(f"It holds more than the limit of {MAX_CELLS:,} cells. Save fewer rows.")
    table = file.read()
    columns = [
        # As NumPy's scalars, a float32 0.1 still reads 0.1.
        column.to_numpy() if pyarrow.types.is_floating(column.type) else column.to_pylist()
        for column in table.columns
    ]
    rows = [[cell_text(value) for value in row] for row in zip(*columns, strict=True)]
    return Grid([table.column_names, *filter(any, rows)], named=True)


def _arff(text: str) -> Grid:
    import arff

    dates = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*"""
    content = arff.loads(re.sub(dates, r"\1string", text))  # The library knows no dates.
    rows = [[cell_text(value) for value in row] for row in content["data"]]
    return Grid([[name for name, _ in content["attributes"]], *filter(any, rows)], named=True)
