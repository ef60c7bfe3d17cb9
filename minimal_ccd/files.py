"""Writes files so that a crash or a full disk leaves the old content, never half of the new."""

import os
from pathlib import Path

from minimal_ccd.errors import InputError


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place, "
            "then run the same command again."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()
