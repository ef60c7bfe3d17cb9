"""A run's result, in memory and as a folder. docs/formats.md describes the files."""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from minimal_ccd.load.errors import InputError, check_format
from minimal_ccd.tabular.files import as_cell, write_atomically, write_together

FORMAT = 1
RECORD = "run.json"
PAGE = "report.html"
TABLES = (
    "predictions",
    "metrics",
    "groups",
    "comparisons",
    "calibration",
    "experiments",
    "twins",
    "demonstrations",
    "interpretations",
    "terms",
    "impact",
    "rates",
    "answers",
    "confusion",
    "without_model",
)
_FILES = (*(f"{name}.csv" for name in TABLES), "fit.json", "outputs.safetensors", RECORD)
_WHOLE_NUMBERS = dict.fromkeys(("label", "prediction"), "Int8")
_TEXTS = ("method", "by", "group", "group_name", "answer", "label_answer", "examples")


@dataclass(frozen=True)
class Result:
    """What `run`, `study` and `load_result` return."""

    record: Mapping[str, Any]  # run.json
    tables: Mapping[str, pd.DataFrame]  # By the name of its CSV file.

    @property
    def predictions(self) -> pd.DataFrame:
        """row, method, group, label, prediction, margin, alpha, beta, group_name, answer."""
        return self.tables["predictions"]

    @property
    def metrics(self) -> pd.DataFrame:
        """method, metric, value, low, high."""
        return self.tables["metrics"]

    @property
    def warnings(self) -> list[str]:
        return list(self.record["warnings"])

    def __repr__(self) -> str:
        from minimal_ccd.tabular.report.verdicts import outline

        return outline(self)

    def _repr_html_(self) -> str:
        from minimal_ccd.tabular.report.page import notebook_html

        return notebook_html(self)


def check_inputs_are_safe(folder: Path, inputs: Iterable[str]) -> None:
    for path in map(Path, inputs):
        if path.name in _FILES and path.parent.resolve() == folder.resolve():
            raise InputError(f"The results would replace the table {path}. Choose another --out.")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so a killed run leaves none behind."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another run is active in {folder}. Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


def save_result(result: Result, more: Mapping[str, bytes], folder: Path) -> Path | None:
    """With `more` files, and run.json last. Returns where earlier results went, if they differ."""
    files = {
        f"{name}.csv": _to_csv(table).encode(errors="backslashreplace")
        for name, table in result.tables.items()
    } | dict(more)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    record = {"format": FORMAT, **result.record, "files": hashes}
    files[RECORD] = (json.dumps(record, indent=1, ensure_ascii=False) + "\n").encode()

    present = [name for name in _FILES if (folder / name).exists()]
    differs = any((folder / name).read_bytes() != files.get(name) for name in present)
    earlier = _archive(folder, present) if differs else None
    write_together({folder / name: content for name, content in files.items()})
    for name in present:
        if name not in files:
            (folder / name).unlink()
    return earlier


def _to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    texts = {name: table[name].map(as_cell, "ignore") for name in _TEXTS if name in table}
    return table.assign(**texts).to_csv(index=False, lineterminator="\n")


def _from_csv(content: bytes) -> pd.DataFrame:
    types = _WHOLE_NUMBERS | dict.fromkeys(_TEXTS, "str")
    table = pd.read_csv(io.BytesIO(content), dtype=types, keep_default_na=False, na_values=[""])
    return table.assign(**{n: table[n].str.removeprefix("'") for n in _TEXTS if n in table})


def _archive(folder: Path, names: list[str]) -> Path:
    """Copies, so that a crash in between leaves the earlier results whole in one place or both."""
    archive = folder / "earlier"
    numbers = [int(path.name) for path in archive.glob("*") if path.name.isdecimal()]
    partial, target = archive / ".partial", archive / f"{max(numbers, default=0) + 1:03}"
    shutil.rmtree(partial, ignore_errors=True)
    for name in (*names, PAGE):
        if (folder / name).exists():
            write_atomically(partial / name, (folder / name).read_bytes())
    return partial.rename(target)


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Opens the folder of a finished run. No model is needed."""
    path, remedy = Path(folder) / RECORD, "Run the command that made it again."
    try:
        record = json.loads(path.read_bytes())
        check_format(path, record.pop("format"), FORMAT)
        hashes = record.pop("files")
        tables = {}
        for name in (name for name in TABLES if f"{name}.csv" in hashes):
            path = Path(folder) / f"{name}.csv"
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() != hashes[path.name]:
                raise InputError(f"{path} is not the file that {RECORD} describes. {remedy}")
            tables[name] = _from_csv(content)
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give the --out folder of a finished run."
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). {remedy}") from error
    return Result(record, tables)
