"""Splits delimited text into cells, working out its encoding and its separator."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from minimal_ccd.errors import InputError
from minimal_ccd.table.layout import MAX_CELL_CHARACTERS, MAX_FILE_BYTES, Layout, fold

SEPARATORS = (",", ";", "\t", "|", " ")
_SAMPLE_ROWS = 200
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(content: bytes, encoding: str | None) -> str:
    start = content[:4096]
    if encoding:
        candidates = [encoding]
    elif marked := [name for mark, name in _MARKS if start.startswith(mark)]:
        candidates = marked[:1]
    elif start.count(0) > len(start) / 4:  # The high bytes of Latin text in UTF-16.
        candidates = ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    else:
        candidates = ["utf-8"] if _is_mostly_utf8(content) else ["utf-8", "cp1252"]
    for name in candidates:
        try:
            text = content.decode(name).removeprefix("\ufeff")
        except UnicodeError:
            continue
        except LookupError as error:
            raise InputError(
                f"There is no encoding {name!r}. Use one such as iso8859-2."
            ) from error
        if "\0" not in text:
            return text
    raise InputError(
        f"It is not text in {' or '.join(candidates)}. Set encoding under [data] in the task "
        "file, or save it as CSV, xlsx, Parquet or ARFF."
    )


def split(text: str, layout: Layout, expected: Collection[str]) -> tuple[list[list[str]], str]:
    """The rows that are not empty, and the separator. `expected` are names to look for."""
    declared = re.match(r'"?sep=(.)"?[^\w\r\n]*(\r\n?|\n)', text, re.IGNORECASE)
    if declared:
        text = "\n" + text[declared.end() :]  # The empty line keeps the line numbers true.
    limit = csv.field_size_limit(MAX_FILE_BYTES)  # The caller can name the row of a long cell.
    try:
        separator = layout.separator or (declared and declared[1]) or _sniff(text, layout, expected)
        try:
            rows = list(_rows(text, separator))
        except InputError:
            # Spaces after a closing quote are harmless, but the strict reader refuses them.
            tidy = re.sub(rf'" +(?={re.escape(separator)}|\r|$)', '"', text, flags=re.MULTILINE)
            rows = list(_rows(tidy, separator))
        if separator == " ":  # A run of spaces aligns columns, or else it holds empty cells.
            rows = max(rows, list(_rows(text, " ", strict=False, pads=False)), key=_evenness)
        return rows, separator
    finally:
        csv.field_size_limit(limit)


def _is_mostly_utf8(content: bytes) -> bool:
    """A stray byte must not turn all the other accents into nonsense."""
    beyond_ascii = re.findall("[^\0-\x7f]", content.decode("utf-8", "replace"))
    return 2 * beyond_ascii.count("\ufffd") < len(beyond_ascii)


def _rows(text: str, separator: str, strict: bool = True, pads: bool = True) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=pads, strict=strict
    )
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"A quote from line {line} on is not closed properly ({error}). Put the whole cell "
            "in quotes, and double each quote inside it."
        ) from error


def _evenness(rows: list[list[str]]) -> int:
    """How many rows have the commonest width."""
    return max(Counter(map(len, rows)).values(), default=0)


def _sniff(text: str, layout: Layout, expected: Collection[str]) -> str:
    """csv.Sniffer is misled by title rows and decimal commas. We know which names to expect."""
    wanted = {fold(name) for name in expected}
    scores = {}
    for separator in SEPARATORS:
        rows = list(islice(_rows(text[:MAX_CELL_CHARACTERS], separator, False), _SAMPLE_ROWS))
        if not rows:
            continue
        width, count = Counter(map(len, rows)).most_common(1)[0]
        found = max(len(wanted & set(map(fold, row))) for row in rows)
        fits = 0 <= width - len(layout.columns) <= 2  # An index, or a trailing separator.
        scores[separator] = (
            found * (found > 1),
            fits and width > 1,
            count / len(rows) * (width > 1),
        )
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]][1] and best[1] != " ":
        raise InputError(
            f"It is ambiguous: {best[0]!r} and {best[1]!r} both split its rows evenly. "
            "Set separator under [data] in the task file."
        )
    return best[0] if best else ","
