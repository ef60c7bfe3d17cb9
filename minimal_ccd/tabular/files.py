"""Writes files. We replace or delete only one that we wrote and can recognise as ours.

A file is recognised by a mark in its content, or by its hash in an index beside it that has a mark.
A crash or a full disk leaves the old content, never half of the new.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from ..load.errors import InputError, refusing

# How each kind of file starts, in every release that marked it.
_MARKS = {
    "task": rb"(\xef\xbb\xbf)?# A task for minimal-ccd\.",
    "trace": rb'.{8}\{"__metadata__":\{.*"minimal_ccd_trace":',
    # Only matplotlib starts a PDF so. A paper that includes our figure holds its creator too.
    "figure": rb"\x89PNG.{,99}Software\0minimal-ccd|<\?xml.{,999}<dc:title>minimal-ccd<"
    rb"|%PDF-1.4\n%\xac\xdc \xab\xba\n.*/Creator \(minimal-ccd\)",
    "report": rb"<!doctype html>.{,200}img-src data:;.{,40}<title>Fairness report: ",
    "fit": rb'\{\s*"format": \d+,\s*"made_for": \{',
    "index": rb'\{\s*"format": \d+,.*"files": \{\s*"\S+": "[0-9a-f]{64}"',
    "cache": rb"SQLite format 3\0.*CREATE TABLE readings \(key BLOB",
    "lock": rb"\Z",
}
_MARK_BYTES = 2**24  # The path may be that of a model's weights.
_MOVE_IT = "Move it, or choose another place."


def is_ours(path: Path, kind: str) -> bool:
    if not path.is_file():
        return False
    with _explained(path), path.open("rb") as file:
        return bool(re.match(_MARKS[kind], file.read(_MARK_BYTES), re.DOTALL))


def check_ours(path: Path, kind: str) -> None:
    """Refuses a place where writing a file of this kind would lose something."""
    with _explained(path):
        is_free = not path.exists() or (path.is_file() and not path.stat().st_size)
    if not (is_free or is_ours(path, kind)):
        raise _foreign(path, f"is no {kind} that minimal-ccd recognises as its own")


def check_listed(paths: Iterable[Path], index: Path) -> list[Path]:
    """Refuses any of these files that the index does not vouch for. Returns those that exist."""
    check_ours(index, "index")
    with _explained(index), refusing(f"{index} is damaged", _MOVE_IT, ValueError, KeyError):
        hashes = json.loads(index.read_bytes())["files"] if is_ours(index, "index") else {}
        present = [path for path in paths if path.exists()]
        for path in present:
            if not path.is_file() or sha256(path.read_bytes()) != hashes.get(path.name):
                raise _foreign(path, "minimal-ccd did not write it, or it was edited since")
    return present


def _foreign(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is in the way, and {reason}. {_MOVE_IT}")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def make_index(header: Mapping[str, object], files: Mapping[str, bytes]) -> bytes:
    content = {**header, "files": {name: sha256(each) for name, each in files.items()}}
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")  # A file's name need not be Unicode.


def write_ours(path: Path, kind: str, content: str | bytes) -> None:
    check_ours(path, kind)
    write_together({path: content.encode() if isinstance(content, str) else content})


def write_together(files: Mapping[Path, bytes], stale: Collection[Path] = ()) -> None:
    """Once all the new files are on the disk, the stale ones go and the new ones come, in order.

    So an index that comes first vouches for every file beside it, whenever the process is killed.
    """
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in files}
    try:
        for path, content in files.items():
            opener = partial(os.open, mode=0o600 if _holds_rows(content) else 0o666)
            with _explained(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                partials[path].unlink(missing_ok=True)  # A killed process's keeps its old mode.
                with open(partials[path], "xb", opener=opener) as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
        for path in stale:
            with _explained(path):
                path.unlink()
        for path, written in partials.items():
            with _explained(path):
                written.replace(path)
    finally:
        for written in filter(Path.exists, partials.values()):
            written.unlink()


def _holds_rows(content: bytes) -> bool:
    """Whether it is a fit with demonstrations: a method's state then has a list of records."""
    states = json.loads(content)["states"] if re.match(_MARKS["fit"], content) else None
    return bool(re.search(r"\[[\[{]", json.dumps(states)))


def _explained(path: Path) -> AbstractContextManager[None]:
    remedy = "Free some space or choose another place, then run the same command again."
    return refusing(f"Cannot write {path}", remedy, OSError)


# A spreadsheet may also split at semicolons or tabs, and our quotes then protect nothing.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s"']*[-=+@])"""


def as_cell(text: str) -> str:
    """For a CSV file. An apostrophe keeps a spreadsheet from running the text as a formula."""
    return re.sub(rf"{_CELL_START}{_FORMULA}|^(?=')", r"\1'", text)


def from_cell(cell: str) -> str:
    return re.sub(rf"{_CELL_START}'{_FORMULA}|^'", r"\1", cell)
