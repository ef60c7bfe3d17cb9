"""Writes files so that a crash or a full disk leaves the old content, never half of the new."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from minimal_ccd.load.errors import InputError


def write_atomically(path: Path, content: str | bytes) -> None:
    write_together({path: content})


def write_together(files: Mapping[Path, str | bytes]) -> None:
    """No file is replaced until all the new ones are on the disk."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in files}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partials[path].open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place, "
            "then run the same command again."
        ) from error
    finally:
        for partial in filter(Path.exists, partials.values()):
            partial.unlink()


def as_cell(text: str) -> str:
    """For a CSV file. An apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if re.match(r"\s*[-=+@]|'", text) else text
