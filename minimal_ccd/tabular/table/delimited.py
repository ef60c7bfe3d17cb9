"""Turns bytes into text, and delimited text into rows of cells."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import islice

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.table.layout import LIMITS, Layout, Rows, fold, remedy

NOT_UNICODE = (
    f"{remedy('encoding')} Likely values are cp1252 (Western), cp1250 (Central European), cp1251 "
    "(Cyrillic), gb18030 (Chinese), cp932 (Japanese) and, from an old Mac, mac-roman."
)


def decode(content: bytes, encoding: str | None) -> tuple[str, str]:
    """The text, and its encoding: the one stated, or the form of Unicode that its start shows."""
    name = (encoding or json.detect_encoding(content)).removesuffix("-sig")
    if content.startswith(b"%PDF") or (b"\0" in content and not re.match("(?i)utf.?[13]", name)):
        raise InputError("It is a binary file, or text with null bytes. Save it as CSV or xlsx.")
    try:
        return content.decode(name).removeprefix("\ufeff"), name
    except LookupError as error:
        raise InputError(f"There is no encoding {name!r}. {NOT_UNICODE}") from error
    except UnicodeDecodeError as error:
        line, rest = content.count(b"\n", 0, error.start) + 1, content[error.start :][:12]
        raise InputError(f"Line {line} is not text in {name}: {rest!r}. {NOT_UNICODE}") from error


def split(text: str, layout: Layout, wanted: set[str]) -> tuple[Rows, str]:
    """The rows, and the separator. `wanted` are the folded names that the header should hold."""
    csv.field_size_limit(LIMITS["bytes"])  # A long cell is refused later, by its row.
    if stated := re.match(r'(?i)"?sep=(.)"?[^\w\r\n]*(\r\n?|\n)', text):
        text = "\n" + text[stated.end() :]  # The empty line keeps the line numbers true.
    separator = layout.separator or (stated and stated[1]) or _sniff(text[: 10**6], layout, wanted)
    try:
        rows = list(_rows(text, separator))
    except InputError:  # Spaces after a closing quote are harmless, but csv refuses them.
        tidy = re.sub(rf'(?m)" +(?={re.escape(separator)}|\r|$)', '"', text)
        rows = list(_rows(tidy, separator))
    if separator == " ":  # A run of spaces aligns columns, or else it holds empty cells.
        spaced = list(_rows(text, " ", strict=False, pads=False))
        rows = max(rows, spaced, key=lambda each: max(Counter(map(len, each)).values(), default=0))
    return rows, separator


def _rows(text: str, sep: str, strict: bool = True, pads: bool = True) -> Iterator[tuple[str, ...]]:
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # StringIO is 4× this.
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=pads, strict=strict)
    strip, done = cache(str.strip), 0  # The cache makes equal cells share one string.
    try:
        for row in reader:
            if any(cells := tuple(map(strip, row))):
                yield cells
            if (done := reader.line_num) % 10_000 == 0:
                strip.cache_clear()  # Ids would make it large, and a large one is slow.
    except csv.Error as error:
        advice = "Put the whole cell in quotes, and double each quote inside it."
        raise InputError(f"A quote from line {done + 1} on is not closed. {advice}") from error


def _sniff(start: str, layout: Layout, wanted: set[str]) -> str:
    """csv.Sniffer is misled by title rows and decimal commas. We know which names to expect."""
    scores = {}
    for separator in ",;\t| ":
        rows = list(islice(_rows(start, separator, strict=False), 200)) or [()]
        [(width, count)] = Counter(map(len, rows)).most_common(1)
        found = max(len(wanted & set(map(fold, row))) for row in rows)
        fits = 0 <= width - len(layout.columns) <= 2  # An index, or a trailing separator.
        evenness = (fits, count / len(rows)) if width > 1 else (False, 0)
        scores[separator] = (found if found > 1 else 0, *evenness)
    best, second, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    if scores[best] == scores[second] and scores[best][1] and second != " ":
        raise InputError(f"{best!r} and {second!r} both split its rows. {remedy('separator')}")
    return best
