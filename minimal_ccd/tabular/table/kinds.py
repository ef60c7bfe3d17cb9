"""Gives numbers, dates and truth values one spelling, whichever program saved them.

`infer_kinds` looks at whole columns: `NA` is missing among numbers, and 01/02/2020 follows the
dates around it. Given the kind, `respell` reads each cell by itself.
"""

import logging
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.table.layout import Layout, remedy
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, cell_text, read_number

log = logging.getLogger(__name__)

GAPS = NOT_AVAILABLE | {"unknown"}  # Missing in any column but one of text.
_MARKS, _TRUTH = (".", ","), "true or false"
# Most numbers are canonical already. One with three decimals may be thousands, and is not here.
_CANONICAL = re.compile(r"(?a)0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.(?!\d{3}$)\d*[1-9]")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S%z", "%H:%M:%S.%f%z", "%I:%M %p")
_TIMES = ("", *(gap + clock for gap in " T" for clock in (*_CLOCKS, "%I:%M:%S %p")))
_PLAIN_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d-%b-%Y")
_WORDED_DATES = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_ORDERS = {"day-first": ("%d/%m/%Y", "%d-%m-%Y"), "month-first": ("%m/%d/%Y", "%m-%d-%Y")}
_SHORT_YEAR = re.compile(r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d|\d\d?-[A-Za-z]{3}-\d\d")


class Kind(NamedTuple):
    """The ways in which a column's cells may be read. A column of text has none."""

    ways: tuple[str, ...] = ()  # Decimal marks, orders or a pattern of dates, or "true or false".
    preferred: str | None = None  # Without it, a cell that two ways read differently is refused.

    @property
    def is_open(self) -> bool:
        """Whether the column had no values, so that every way is still possible."""
        return _TRUTH in self.ways and len(self.ways) > 1


Kinds = Mapping[str, Kind]


def infer_kinds(
    columns: Mapping[str, Sequence[str]], layout: Layout, separator: str | None = None
) -> Kinds:
    """`columns` hold the distinct cells, without those that the layout calls missing."""
    present = {n: [c for c in cells if c.casefold() not in GAPS] for n, cells in columns.items()}
    marks = {name: _best_marks(cells) for name, cells in present.items()}
    # A column that only one decimal mark explains settles it for the others.
    settled = {own[0] for own in marks.values() if len(own) == 1}
    usual = "." if separator in (",", None) else None
    mark = layout.decimal or (settled.pop() if len(settled) == 1 else usual)

    def kind(name: str, cells: list[str]) -> Kind:
        if not cells:
            return Kind((*_MARKS, _TRUTH, *([layout.dates] if layout.dates else _ORDERS)), mark)
        if marks[name]:
            return Kind(marks[name], mark)
        if all(map(_reader(_TRUTH), cells)):
            return Kind((_TRUTH,))
        return Kind(_date_ways(name, cells, layout.dates))

    return {name: kind(name, cells) for name, cells in present.items()}


def respell(name: str, cells: Sequence[str], kind: Kind) -> dict[str, str]:
    """The canonical form of each cell that may lack it. A missing value's is the empty string."""
    if not kind.ways:
        return {cell: _text(cell) for cell in filterfalse(str.isascii, cells)}
    readers = {way: _reader(way) for way in kind.ways}

    def read(cell: str) -> str:
        found = {way: text for way, reader in readers.items() if (text := reader(cell))}
        first, *others = dict.fromkeys(found.values()) or [_text(cell)]
        if others and not kind.preferred:
            advice = remedy("decimal" if kind.ways == _MARKS else "dates")
            raise InputError(
                f"In the column {name!r}, {cell!r} may be {first} or {others[0]}. {advice}"
            )
        return found.get(str(kind.preferred), _text(cell)) if others else first

    odd = filterfalse(_CANONICAL.fullmatch, cells) if kind.ways[0] in _MARKS else cells
    return {cell: "" if cell.casefold() in GAPS else read(cell) for cell in odd}


def _text(cell: str) -> str:
    """What looks the same is the same: accents are composed, and a no-break space is a space."""
    return unicodedata.normalize("NFC", cell).replace("\u00a0", " ")


def _best_marks(cells: list[str]) -> tuple[str, ...]:
    """The decimal marks that read the most cells, if that is over half of them."""
    odd = set(filterfalse(_CANONICAL.fullmatch, cells))  # Such as 2,5 or 90+.
    unread = {mark: [read_number(cell, mark) for cell in odd].count(None) for mark in _MARKS}
    unread[","] += len([c for c in cells if "." in c and type(c) is str and c not in odd])
    return tuple(mark for mark in _MARKS if unread[mark] == min(unread.values()) < len(cells) / 2)


def _date_ways(name: str, cells: list[str], setting: str | None) -> tuple[str, ...]:
    if setting and all(map(read := _reader(setting), cells)):
        if "%y" in setting and (latest := max(str(read(c)) for c in cells)) > str(date.today()):
            log.warning(
                "The column %r has dates in the future, such as %s: a year up to 68 is taken to "
                "be of this century. If that is wrong, write the years in full, or make the "
                "feature verbatim.",
                *(name, latest),
            )
        return (setting,)
    if all(map(_SHORT_YEAR.fullmatch, cells)):
        advice = f"{remedy('dates')} Use a pattern such as %d/%m/%y, or make the feature verbatim."
        raise InputError(f"In the column {name!r}, {min(cells)!r} has no century. {advice}")
    if not all(re.search(r"\d{4}", cell) for cell in cells):  # Each of our patterns has a year.
        return ()
    orders = tuple(order for order in _ORDERS if all(map(_reader(order), cells)))
    if orders and setting in _ORDERS:
        raise InputError(f"Dates in {name!r} are {orders[0]}, not {setting}. {remedy('dates')}")
    return orders


def _reader(way: str) -> Callable[[str], str | None]:
    """It gives a cell's canonical form, or None if the cell cannot be read this way."""
    if way in _MARKS:
        return partial(read_number, mark=way)
    if way == _TRUTH:
        return lambda cell: cell.lower() if cell.lower() in ("true", "false") else None
    dates = (*_PLAIN_DATES, *_ORDERS[way], *_WORDED_DATES) if way in _ORDERS else (way,)
    patterns = [pattern + time for pattern in dates for time in _TIMES]

    def read_date(cell: str) -> str | None:
        for place, pattern in enumerate(patterns if re.search(r"\d\d", cell) else ()):
            try:
                moment = datetime.strptime(cell, pattern)
            except (ValueError, re.error):
                continue
            patterns.insert(0, patterns.pop(place))  # The next cell is likely to match it too.
            return cell_text(moment)
        return None

    return read_date
