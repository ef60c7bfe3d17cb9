"""Gives each column of numbers, dates or truth values one spelling, whichever program saved it."""

import re
import unicodedata
from datetime import date, datetime
from decimal import Decimal
from itertools import filterfalse

import numpy as np

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.table.layout import Columns, Layout, remedy

# Missing among numbers, dates, labels and groups. Elsewhere NA may be Namibia.
NOT_AVAILABLE = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "nat", "null"})
_NOT_A_QUANTITY = NOT_AVAILABLE | {"unknown"}

_THOUSANDS = {".": "[, \u00a0\u202f'\u2019]", ",": "[. \u00a0\u202f'\u2019]"}  # By decimal mark.
_FORM = r"(?a)[+-]?(?=[{0}]?\d)(0|[1-9]\d*|[1-9]\d?\d?({1}\d\d\d)+)?([{0}]\d+)?([eE][+-]?\d\d?)?"
_NUMBER = {
    mark: re.compile(_FORM.format(mark, thousands)) for mark, thousands in _THOUSANDS.items()
}
# Most numbers are canonical already. One with three decimals may be thousands, and is not here.
_CANONICAL = re.compile(r"(?a)0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.(?!\d{3}$)\d*[1-9]")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S%z", "%H:%M:%S.%f%z", "%I:%M %p")
_TIMES = ("", *(gap + clock for gap in " T" for clock in (*_CLOCKS, "%I:%M:%S %p")))
_PLAIN_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d-%b-%Y")
_WORDED_DATES = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_ORDERS = {"day-first": ("%d/%m/%Y", "%d-%m-%Y"), "month-first": ("%m/%d/%Y", "%m-%d-%Y")}
_SHORT_YEAR = re.compile(r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d|\d\d?-[A-Za-z]{3}-\d\d")

Spelling = dict[str, str]  # The canonical form of each cell that does not have it already.


class TypedNumber(str):
    """The text of a cell that the file itself declared a number: its point is a decimal point."""


def cell_text(value: object) -> str:
    """A typed cell of a file or a DataFrame, as text."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | float | Decimal | np.number):
        text = format(Decimal(str(value)), "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
        return TypedNumber({"-0": "0", "NaN": ""}.get(text, text))
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00")
    text = "" if value is None else str(value).strip()
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else text


def read_number(cell: str, mark: str = ".") -> str | None:
    """The canonical form of a number with this decimal mark. A code such as 007 is no number."""
    mark = "." if isinstance(cell, TypedNumber) else mark
    is_bracketed = cell.startswith("(") and cell.endswith(")")  # As accountants write a minus.
    text = f"-{cell[1:-1]}" if is_bracketed else cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(text):
        return None
    return str(cell_text(Decimal(re.sub(_THOUSANDS[mark], "", text).replace(mark, "."))))


def spellings(columns: Columns, layout: Layout, separator: str | None) -> dict[str, Spelling]:
    """`columns` hold the distinct cells, without those that the layout calls missing."""
    others = {name: list(filterfalse(_CANONICAL.fullmatch, c)) for name, c in columns.items()}
    gaps = {n: {c: "" for c in others[n] if c.casefold() in _NOT_A_QUANTITY} for n in columns}
    present = {name: list(filterfalse(gaps[name].__contains__, c)) for name, c in columns.items()}
    numbers = {n: _numbers(present[n], set(others[n]) - set(gaps[n])) for n in columns}
    # A column that only one decimal mark explains settles it for the others.
    marks = {next(iter(options)) for options in numbers.values() if len(options) == 1}
    usual = "." if separator in (",", None) else None
    mark = layout.decimal or (marks.pop() if len(marks) == 1 else usual)

    result = {}
    for name, cells in present.items():
        if numbers[name]:
            result[name] = _choose(name, numbers[name], mark, "decimal") | gaps[name]
        elif cells and all(cell.lower() in ("true", "false") for cell in cells):
            result[name] = {cell: cell.lower() for cell in cells} | gaps[name]
        elif dates := _dates(name, cells, layout.dates):
            result[name] = dates | gaps[name]
        else:
            result[name] = {cell: _text(cell) for cell in cells if not cell.isascii()}
    return result


def _text(cell: str) -> str:
    """What looks the same is the same: accents are composed, and a no-break space is a space."""
    return unicodedata.normalize("NFC", cell).replace("\u00a0", " ")


def _numbers(cells: list[str], others: set[str]) -> dict[str, Spelling]:
    """For each decimal mark that reads most cells. `others` are not canonical, as 2,5 or 90+."""
    read = {mark: {cell: read_number(cell, mark) for cell in others} for mark in _NUMBER}
    unread = {mark: list(numbers.values()).count(None) for mark, numbers in read.items()}
    unread[","] += len([c for c in cells if "." in c and type(c) is str and c not in others])
    return {
        mark: {cell: number or _text(cell) for cell, number in numbers.items()}
        for mark, numbers in read.items()
        if unread[mark] == min(unread.values()) < len(cells) / 2
    }


def _choose(name: str, options: dict[str, Spelling], preferred: str | None, key: str) -> Spelling:
    if preferred and preferred in options:
        return options[preferred]
    first, *others = list(options.values()) or [{}]
    if cell := min((c for other in others for c in first if first[c] != other[c]), default=""):
        either = f"{first[cell]} or {others[0][cell]}"
        raise InputError(f"In the column {name!r}, {cell!r} may be {either}. {remedy(key)}")
    return first


def _dates(name: str, cells: list[str], setting: str | None) -> Spelling:
    if setting and setting not in _ORDERS and (own := _read_dates(cells, setting)):
        return own
    if cells and all(map(_SHORT_YEAR.fullmatch, cells)):
        advice = f"{remedy('dates')} Use a pattern such as %d/%m/%y, or make the feature verbatim."
        raise InputError(f"In the column {name!r}, {min(cells)!r} has no century. {advice}")
    options = {
        order: spelling
        for order, patterns in _ORDERS.items()
        if (spelling := _read_dates(cells, *_PLAIN_DATES, *patterns, *_WORDED_DATES))
    }
    if options and setting in _ORDERS and setting not in options:
        raise InputError(f"Dates in {name!r} are {min(options)}, not {setting}. {remedy('dates')}")
    return _choose(name, options, setting, "dates")


def _read_dates(cells: list[str], *dates: str) -> Spelling:
    if not all(re.search(r"\d\d", cell) for cell in cells):  # Much quicker than trying.
        return {}
    patterns, spelling = [pattern + time for pattern in dates for time in _TIMES], {}
    for cell in cells:
        for place, pattern in enumerate(patterns):
            try:
                spelling[cell] = cell_text(datetime.strptime(cell, pattern))
            except (ValueError, re.error):
                continue
            patterns.insert(0, patterns.pop(place))  # The next cell is likely to match it too.
            break
        else:
            return {}
    return spelling
