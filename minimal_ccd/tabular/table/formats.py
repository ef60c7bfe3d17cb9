"""A file's bytes in, its rows of cells out. The content decides the format, never the name."""

import gzip
import io
import pickle
import re
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.table.delimited import split
from minimal_ccd.tabular.table.encoding import decode
from minimal_ccd.tabular.table.layout import LIMITS, Columns, Layout, Rows, check_size
from minimal_ccd.tabular.table.values import cell_text
from minimal_ccd.tabular.table.workbook import read_workbook

# ReadStat is C code that some damaged files crash, so it runs in a process of its own.
_READSTAT = """import io, pickle, sys, pyreadstat
content, encoding, limit = pickle.load(sys.stdin.buffer)
read = pyreadstat.read_sav if content.startswith(b"$") else pyreadstat.read_dta
_, about = read(io.BytesIO(content), encoding=encoding, output_format="dict", metadataonly=True)
if (about.number_rows or 0) * about.number_columns > limit:
    sys.exit(f"It declares more than the limit of {limit:,} cells")
pickle.dump(read(io.BytesIO(content), encoding=encoding, output_format="dict"), sys.stdout.buffer)
"""


def read_rows(content: bytes, layout: Layout, wanted: set[str]) -> tuple[Rows, Layout, Columns]:
    """The rows, the settings that they were read with, and the values that the file declares."""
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


def _rows(names: Iterable[str], records: Iterable[Iterable[object]]) -> Rows:
    return [tuple(map(cell_text, names)), *filter(any, (tuple(map(cell_text, r)) for r in records))]


def _parquet(content: bytes) -> Rows:
    from pyarrow import BufferReader, parquet, types

    file = parquet.ParquetFile(BufferReader(content))
    check_size(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
    check_size(file.metadata.num_rows * file.metadata.num_columns, "cells")
    # As NumPy's scalars, a float32 0.1 still reads 0.1.
    columns = [c.to_numpy() if types.is_floating(c.type) else c.to_pylist() for c in file.read()]
    return _rows(file.schema_arrow.names, zip(*columns, strict=True))


def _spss_or_stata(content: bytes, encoding: str | None) -> tuple[Rows, Layout, Columns]:
    request = pickle.dumps((content, encoding, LIMITS["cells"]))
    done = subprocess.run([sys.executable, "-Pc", _READSTAT], input=request, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().split("\n")[-1] or "a crash"
        is_our_call = re.match("(Type|Attribute|Import|ModuleNotFound)Error", cause)
        raise TypeError(cause) if is_our_call else ValueError(cause)
    columns, about = pickle.loads(done.stdout)
    labels = {name: about.variable_value_labels.get(name, {}) for name in columns}
    cells = [[labels[name].get(code, code) for code in columns[name]] for name in columns]
    usual = "cp1252" if re.match(rb"[h-s]|.{28}117", content) else "utf-8"  # Stata 14 changed it.
    found = Layout(header=True, encoding=(encoding or about.file_encoding or usual).lower())
    declared = {name: list(codes.values()) for name, codes in labels.items()}
    return _rows(columns, zip(*cells, strict=True)), found, declared


def _arff(text: str, found: Layout) -> tuple[Rows, Layout, Columns]:
    import arff

    dates = r"""(?im)^([ \t]*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*"""  # Unknown to arff.
    decoder = arff.ArffDecoder()
    content = decoder.decode(re.sub(dates, r"\1string", text), return_type=arff.DENSE_GEN)
    kinds = dict(content["attributes"])
    declared = {name: kind for name, kind in kinds.items() if isinstance(kind, list)}
    for place, kind in enumerate(kinds.values()):
        if isinstance(kind, list):  # Lets undeclared values in. A sparse row gives 0 for the first.
            decoder._conversors[place] = lambda value, first=kind[0]: first if value == 0 else value
    return _rows(kinds, content["data"]), found, declared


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
    return _rows(names, (map(record.get, names) for record in records))
