"""One cell by itself: a typed value as text, and a number in its canonical spelling."""

import re
from datetime import date
from decimal import Decimal

import numpy as np

# Missing among numbers, dates, truth values and labels. Among words, NA may be Namibia.
NOT_AVAILABLE = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "nat", "null"})

_THOUSANDS = {".": "[, \u00a0\u202f'\u2019]", ",": "[. \u00a0\u202f'\u2019]"}  # By decimal mark.
_FORM = r"(?a)[+-]?(?=[{0}]?\d)(0|[1-9]\d*|[1-9]\d?\d?({1}\d\d\d)+)?([{0}]\d+)?([eE][+-]?\d\d?)?"
_NUMBER = {
    mark: re.compile(_FORM.format(mark, thousands)) for mark, thousands in _THOUSANDS.items()
}


class TypedNumber(str):
    """The text of a cell that the file itself declared a number: its point is a decimal point."""


def cell_text(value: object) -> str:
    """A typed cell of a file or a DataFrame, as text."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | float | Decimal | np.number):
        text = format(Decimal(_as_meant(value) if isinstance(value, float) else str(value)), "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
        return TypedNumber({"-0": "0", "NaN": ""}.get(text, text))
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00")
    text = "" if value is None else str(value).strip()
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else text


def _as_meant(value: float) -> str:
    """Without the digits that binary arithmetic adds. A number that needs them all keeps them."""
    text = str(value)
    if len(text) < 12 or not abs(value) < 1e12:
        return text
    # Each spelling, and how many characters it must save for that to be no accident.
    spellings = [(f"{value:.12g}", 8), (f"{value:.15g}", 5)]  # 5.1 - 5 is 0.09999999999999964.
    if float(single := np.float32(value)) == value:  # It was widened: 22.100000381469727.
        spellings.insert(0, (str(single), 4))
    return next((short for short, saved in spellings if len(short) + saved <= len(text)), text)


def read_number(cell: str, mark: str = ".") -> str | None:
    """The canonical form of a number with this decimal mark. A code such as 007 is no number."""
    mark = "." if isinstance(cell, TypedNumber) else mark
    is_bracketed = cell.startswith("(") and cell.endswith(")")  # As accountants write a minus.
    text = f"-{cell[1:-1]}" if is_bracketed else cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(text):
        return None
    return str(cell_text(Decimal(re.sub(_THOUSANDS[mark], "", text).replace(mark, "."))))
