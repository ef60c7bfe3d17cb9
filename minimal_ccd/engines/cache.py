"""Model outputs by content, in SQLite. Each batch is committed, so a kill loses one at most."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from minimal_ccd.errors import InputError, check_format

FORMAT = 1
FILE = "readings.sqlite"
_WAIT_SECONDS = 3600  # For another program that is reading the file.
_KEYS_PER_QUERY = 500  # Old builds of SQLite take 999 parameters.


class Cache:
    """Without a path it lives in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        with self._explained():
            self._db = sqlite3.connect(path or ":memory:", _WAIT_SECONDS, check_same_thread=False)
            if version := self._db.execute("PRAGMA user_version").fetchone()[0]:
                check_format(path, version, FORMAT)
            else:
                self._db.executescript(
                    "BEGIN; CREATE TABLE readings (key BLOB PRIMARY KEY, value BLOB NOT NULL) "
                    f"WITHOUT ROWID; PRAGMA user_version = {FORMAT}; COMMIT;"
                )

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        with self._explained():
            for first in range(0, len(keys), _KEYS_PER_QUERY):
                some = keys[first : first + _KEYS_PER_QUERY]
                marks = ",".join("?" * len(some))
                found.update(
                    self._db.execute(f"SELECT * FROM readings WHERE key IN ({marks})", some)
                )
        return found

    def put(self, values: Mapping[bytes, bytes]) -> None:
        with self._explained(), self._db:
            self._db.executemany("INSERT OR IGNORE INTO readings VALUES (?, ?)", values.items())

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            remedy = "Free some disk space or mend the permissions"
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                remedy = "Close the other program that has it open"
            raise InputError(
                f"Cannot use {self._path}: {error}. What it holds is kept. {remedy}, and the same "
                "command goes on where it stopped."
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._path} is damaged ({error}). Move it away, and the same command computes "
                "its content again."
            ) from error
