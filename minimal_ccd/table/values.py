"""Gives each number, date and truth value one spelling, whichever program saved the file.

A column is respelt only if it is of that kind as a whole. Anything else is text and stays.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache

import numpy as np

from minimal_ccd.errors import InputError
from minimal_ccd.table.layout import Layout

# Missing among numbers, dates, labels and groups. Elsewhere NA may be Namibia.
NOT_AVAILABLE = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "nat", "null"})
_NOT_A_QUANTITY = NOT_AVAILABLE | {"unknown"}

_SPACES = " \u00a0\u202f'\u2019"  # Thousands separators that are never a decimal mark.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[\d{mark}])(0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+)?"
        rf"(?:[{mark}](\d+))?([eE][+-]?\d{{1,2}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_CLOCKS = (
    "%H:%M",
    "%H:%M:%S",
    "%H:%M:%S.%f",
    "%H:%M:%S%z",
    "%H:%M:%S.%f%z",
    "%I:%M %p",
    "%I:%M:%S %p",
)
_TIMES = ("", *(gap + clock for gap in " T" for clock in _CLOCKS))
_PLAIN_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d-%b-%Y")
_WORDED_DATES = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_ORDERS = {"day-first": ("%d/%m/%Y", "%d-%m-%Y"), "month-first": ("%m/%d/%Y", "%m-%d-%Y")}
_SHORT_YEAR = re.compile(r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d|\d\d?-[A-Za-z]{3}-\d\d")

Columns = dict[str, list[str]]
Spelling = dict[str, str]  # Each cell's canonical form.


class Exact(str):
    """The text of a cell that the file itself declared a number or a date: nothing to guess."""


def cell_text(value: object) -> str:
    """A typed cell of a spreadsheet, a Parquet file or a DataFrame, as text."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    if isinstance(value, int | float | Decimal | np.number):
        return Exact(_plain(Decimal(str(value))))
    if isinstance(value, date):
        return Exact(str(value).removesuffix(" 00:00:00"))
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value).strip()


def read_number(cell: str, mark: str = ".") -> str | None:
    """The canonical form of a number with this decimal mark. A code such as 007 is no number."""
    mark = "." if isinstance(cell, Exact) else mark
    match = _NUMBER[mark].fullmatch(cell.replace("\u2212", "-"))
    if not match or not (match[1] or match[2]):
        return None
    whole = re.sub(r"\D", "", match[1] or "0")
    sign = "-" if match[0].startswith("-") else ""
    return _plain(Decimal(f"{sign}{whole}.{match[2] or 0}{match[3] or ''}"))


def canonical_columns(columns: Columns, layout: Layout, separator: str | None) -> Columns:
    """The columns in canonical spelling. A missing value becomes the empty string."""
    absent = {"", *layout.missing}
    distinct = {name: set(cells) - absent for name, cells in columns.items()}
    present = {
        name: {cell for cell in cells if cell.casefold() not in _NOT_A_QUANTITY}
        for name, cells in distinct.items()
    }
    numbers = {name: _number_spellings(cells) for name, cells in present.items()}
    # A column that only one decimal mark explains settles it for the others.
    marks = {next(iter(options)) for options in numbers.values() if len(options) == 1}
    mark = layout.decimal or (marks.pop() if len(marks) == 1 else None)
    if mark is None and separator in (",", None):
        mark = "."

    result = {}
    for name, cells in columns.items():
        spelling = (
            _choose(name, numbers[name], mark, 'decimal = "." or ","')
            or _truth_values(present[name])
            or _dates(name, present[name], layout.dates)
            or {cell: _text(cell) for cell in distinct[name]}
        )
        result[name] = [spelling.get(cell, "") for cell in cells]
    return result


def canonical_cells(columns: Columns, layout: Layout) -> Columns:
    """The same, but each cell by itself. One that could be read in two ways stays as it is."""

    @lru_cache(maxsize=None, typed=True)
    def respell(cell: str) -> str:
        try:
            return canonical_columns({"": [cell]}, layout, None)[""][0]
        except InputError:
            return cell

    return {n: [respell(cell) for cell in cells] for n, cells in columns.items()}


def _text(cell: str) -> str:
    """What looks the same is the same: accents are composed, and a no-break space is a space."""
    return unicodedata.normalize("NFC", str(cell)).replace("\u00a0", " ")


def _plain(number: Decimal) -> str:
    text = format(number, "f")
    text = text.rstrip("0").rstrip(".") if "." in text else text
    return "0" if text == "-0" else text


def _number_spellings(cells: Collection[str]) -> dict[str, Spelling]:
    """The column as each decimal mark would read it, for the marks that read the most of it.

    A few strays, such as "-" or "90+", stay text and leave the other cells numbers.
    """
    read = {mark: {cell: read_number(cell, mark) for cell in cells} for mark in _NUMBER}
    counts = {mark: sum(map(bool, numbers.values())) for mark, numbers in read.items()}
    return {
        mark: {cell: number or _text(cell) for cell, number in numbers.items()}
        for mark, numbers in read.items()
        if counts[mark] == max(counts.values()) > len(cells) / 2
    }


def _choose(
    column: str, options: Mapping[str, Spelling], preferred: str | None, setting: str
) -> Spelling | None:
    if preferred and preferred in options:
        return options[preferred]
    if not options:
        return None
    first, *others = options.values()
    for other in others:
        if differing := sorted(cell for cell in first if first[cell] != other[cell]):
            cell = differing[0]
            raise InputError(
                f"The column {column!r} is ambiguous: {cell!r} may be {first[cell]} or "
                f"{other[cell]}. Set {setting} under [data] in the task file."
            )
    return first


def _truth_values(cells: Collection[str]) -> Spelling | None:
    spelling = {cell: cell.lower() for cell in cells}
    return spelling if set(spelling.values()) <= {"true", "false"} else None


def _dates(column: str, cells: Collection[str], setting: str | None) -> Spelling | None:
    if setting and setting not in _ORDERS and (own := _read_dates(cells, [setting])):
        return own
    if cells and all(_SHORT_YEAR.fullmatch(cell) for cell in cells):
        raise InputError(
            f"The column {column!r} is ambiguous: {min(cells)!r} has no century. Set a pattern "
            'such as dates = "%d/%m/%y" under [data], or verbatim = true on the feature.'
        )
    options = {
        order: spelling
        for order, patterns in _ORDERS.items()
        if (spelling := _read_dates(cells, (*_PLAIN_DATES, *patterns, *_WORDED_DATES)))
    }
    if options and setting in _ORDERS and setting not in options:
        raise InputError(
            f"The dates of {column!r} are {min(options)}, not {setting}. Correct dates under "
            "[data] in the task file, or set verbatim = true on the feature."
        )
    return _choose(column, options, setting, 'dates = "day-first" or "month-first"')


def _read_dates(cells: Collection[str], dates: Iterable[str]) -> Spelling | None:
    if not all(re.search(r"\d\d", cell) for cell in cells):  # Much quicker than trying.
        return None
    patterns = [pattern + time for pattern in dates for time in _TIMES]
    spelling = {}
    for cell in cells:
        for place, pattern in enumerate(patterns):
            try:
                spelling[cell] = str(cell_text(datetime.strptime(cell, pattern)))
            except (ValueError, re.error):
                continue
            patterns.insert(0, patterns.pop(place))  # The next cell is likely to match it too.
            break
        else:
            return None
    return spelling
