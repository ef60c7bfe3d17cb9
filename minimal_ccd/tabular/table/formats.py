"""A file's bytes in, its rows of cells out. The content decides the format, never the name."""

import csv
import gzip
import hashlib
import io
import json
import pickle
import re
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...load.errors import InputError, refusing
from .layout import LIMITS, Codebook, Declared, Layout, Rows, check_size, fold, remedy
from .values import cell_text
from .workbook import read_workbook

NOT_UNICODE = (
    "Give --encoding, or set it under [data] in the task file. Likely values are cp1252 (Western), "
    "cp1250 (Central European), cp1251 (Cyrillic), gb18030, cp932 (Japanese) and mac-roman."
)
# ReadStat is C code that some damaged files crash, so it runs in a process of its own. It
# converts dates only in the display formats that it lists, so it is told of the file's others.
_READSTAT = """import io, pickle, re, sys, pyreadstat
content, encoding, limit = pickle.load(sys.stdin.buffer)
read = pyreadstat.read_sav if content.startswith(b"$") else pyreadstat.read_dta
_, about = read(io.BytesIO(content), encoding=encoding, output_format="dict", metadataonly=True)
if (about.number_rows or 0) * about.number_columns > limit:
    sys.exit(f"It declares more than the limit of {limit:,} cells")
formats = list(filter(None, about.original_variable_types.values()))
dates = [each for each in formats if re.match("%-?t?d|[AEJS]?DATE[0-9]|(MO|Q|WK)YR", each)]
times = [each for each in formats if re.match("%-?t[cC]|DATETIME|YMDHMS", each)]
extra = {"extra_date_formats": dates, "extra_datetime_formats": times}
found = read(io.BytesIO(content), encoding=encoding, output_format="dict", **extra)
pickle.dump(found, sys.stdout.buffer)
"""
# Stata counts these from 1960. Each has its number in a year, and its spelling.
_PERIODS = {"w": (52, "W{:02}"), "m": (12, "{:02}"), "q": (4, "Q{}"), "h": (2, "H{}")}


def read_file(path: Path, layout: Layout, wanted: set[str]) -> tuple[Rows, Layout, Codebook, str]:
    """The rows, the settings that they were read with, what the file declares, and its SHA-256."""
    with refusing("It cannot be opened", "Check its name and its permissions.", OSError):
        check_size(path.stat().st_size)
        content = path.read_bytes()
    unread = refusing("It is damaged, or no table", "Save it again, as CSV or xlsx.", Exception)
    with unread, warnings.catch_warnings(action="ignore", category=UserWarning):  # Of cell styles.
        return *_by_format(content, layout, wanted), hashlib.sha256(content).hexdigest()


def _by_format(content: bytes, layout: Layout, wanted: set[str]) -> tuple[Rows, Layout, Codebook]:
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(LIMITS["bytes"] + 1)
        check_size(len(content))
    if re.match(rb"(?s)\xd0\xcf\x11\xe0|PK\x03\x04.*?xl/workbook", content):
        return *read_workbook(content, layout, wanted), {}
    if content.startswith(b"PAR1"):
        return _parquet(content), Layout(header=True), {}
    if re.match(rb"\$FL[23]|<stata_dta>|[h-s][\x01\x02]\x01", content):
        return _spss_or_stata(content, layout.encoding)
    text, encoding = decode(content, layout.encoding)
    if re.match(r"(?i)(?:\s|%[^\n]*\n)*+@relation\s", text):
        return _arff(text, Layout(header=True, encoding=encoding))
    if re.match(r'[\s\[]*\{\s*"', text):
        return _json_lines(text), Layout(header=True, encoding=encoding), {}
    rows, separator = split(text, layout, wanted)
    return rows, Layout(separator=separator, encoding=encoding), {}


def _as_rows(names: Iterable[str], records: Iterable[Iterable[object]]) -> Rows:
    return [tuple(map(cell_text, names)), *filter(any, (tuple(map(cell_text, r)) for r in records))]


def _parquet(content: bytes) -> Rows:
    from pyarrow import BufferReader, parquet, types

    file = parquet.ParquetFile(BufferReader(content))
    check_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
    check_size(file.metadata.num_rows * file.metadata.num_columns, "cells")
    # As NumPy's scalars, a float32 0.1 still reads 0.1.
    columns = [c.to_numpy() if types.is_floating(c.type) else c.to_pylist() for c in file.read()]
    return _as_rows(file.schema_arrow.names, zip(*columns, strict=True))


def _spss_or_stata(content: bytes, encoding: str | None) -> tuple[Rows, Layout, Codebook]:
    if re.match(rb"[h-s]|.{28}117", content):  # Before version 14, Stata states no encoding.
        encoding = encoding or "utf-8"
    request = pickle.dumps((content, encoding, LIMITS["cells"]))
    done = subprocess.run([sys.executable, "-Pc", _READSTAT], input=request, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().split("\n")[-1] or "a crash"
        if re.search("encoding|character set|Unicode", cause):
            raise InputError(f"Its text cannot be read ({cause}). {NOT_UNICODE}")
        raise ImportError(cause) if cause.startswith("ModuleNotFound") else ValueError(cause)
    columns, about = pickle.loads(done.stdout)
    codebook = {}
    for name, values in columns.items():
        pairs = (map(cell_text, pair) for pair in about.variable_value_labels.get(name, {}).items())
        labels = {code: label for code, label in pairs if label}  # A blank one leaves the number.
        codebook[name] = Declared(cell_text(about.column_names_to_labels[name]), labels)
        if period := re.match("%-?t([wmqh])", about.original_variable_types[name] or ""):
            columns[name] = [_period(value, *_PERIODS[period[1]]) for value in values]
        elif about.readstat_variable_types[name] == "float":
            # A whole number is exact as it is, and float32's spelling would round a large one.
            columns[name] = [np.float32(v) if isinstance(v, float) and v % 1 else v for v in values]
    found = Layout(header=True, encoding=(encoding or about.file_encoding or "utf-8").lower())
    return _as_rows(columns, zip(*columns.values(), strict=True)), found, codebook


def _period(count: float | None, in_a_year: int, spelling: str) -> str:
    if count is None or np.isnan(count):
        return ""
    years, place = divmod(int(count // 1), in_a_year)
    return f"{1960 + years}-{spelling.format(place + 1)}"


def _arff(text: str, found: Layout) -> tuple[Rows, Layout, Codebook]:
    import arff

    dates = r"""(?im)^([ \t]*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*"""  # Unknown to arff.
    decoder = arff.ArffDecoder()
    content = decoder.decode(re.sub(dates, r"\1string", text), return_type=arff.DENSE_GEN)
    kinds, codebook = dict(content["attributes"]), {}
    for place, (name, kind) in enumerate(kinds.items()):
        if isinstance(kind, list):  # Lets undeclared values in. A sparse row gives 0 for the first.
            decoder._conversors[place] = lambda value, first=kind[0]: first if value == 0 else value
            codebook[name] = Declared(labels={each: each for each in map(cell_text, kind)})
        elif kind == "INTEGER":  # To Weka it means any number, but arff would cut 2.7 to 2.
            decoder._conversors[place] = float
    return _as_rows(kinds, content["data"]), found, codebook


def _json_lines(text: str) -> Rows:
    from pydantic import TypeAdapter

    parse, records = TypeAdapter(dict[str, Any]).validate_json, []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records.append(parse(line.strip() or "{}"))
        except ValueError as error:
            raise InputError(f"Line {number} is not one JSON object, as in JSON Lines.") from error
    names = list(dict.fromkeys(name for record in records for name in record))
    check_size(len(records) * len(names), "cells")
    return _as_rows(names, (map(record.get, names) for record in records))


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
