"""Model outputs by content, in SQLite. Each batch is committed, so a kill loses one at most.

A stored key is followed by its value's *origin*, which stands for the source that made the value.
So an edited reference stores its values beside the others, and finds only its own.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..load.errors import check_format, refusing

FORMAT = 1
FILE = "readings.sqlite"
_WAIT_SECONDS = 3600  # For another program that is reading the file.


class Cache:
    """Without a path it lives in memory."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        with self._explained():
            self._db = sqlite3.connect(
                path or ":memory:", timeout=_WAIT_SECONDS, check_same_thread=False
            )
            if version := self._db.execute("PRAGMA user_version").fetchone()[0]:
                check_format(path, version, FORMAT)
            else:
                self._db.executescript(
                    "BEGIN; CREATE TABLE readings (key BLOB PRIMARY KEY, value BLOB NOT NULL) "
                    f"WITHOUT ROWID; PRAGMA user_version = {FORMAT}; COMMIT;"
                )
            self.is_empty = not self._db.execute("SELECT 1 FROM readings LIMIT 1").fetchone()

    def get(self, keys: Sequence[bytes], origins: Sequence[bytes]) -> list[bytes | None]:
        """Each key's value, from the first of the origins that stored one."""
        values, query = [], "SELECT value FROM readings WHERE key = ?"
        with self._explained(), self._db:
            self._db.execute("BEGIN")  # One lock for all the queries.
            for key in keys:
                rows = (row for each in origins for row in self._db.execute(query, (key + each,)))
                values.append(next(rows, [None])[0])
        return values

    def put(self, values: Mapping[bytes, bytes], origin: bytes) -> None:
        rows = ((key + origin, value) for key, value in values.items())
        with self._explained(), self._db:
            self._db.executemany("INSERT OR IGNORE INTO readings VALUES (?, ?)", rows)
        self.is_empty = self.is_empty and not values

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        again = "Move it away, and the same command computes its content again."
        go_on = (
            "What it holds is kept. Free some disk space, mend the permissions or close the other "
            "program that has it open, and the same command goes on where it stopped."
        )
        damage = refusing(f"{self.path} is damaged", again, sqlite3.DatabaseError)
        with damage, refusing(f"Cannot use {self.path}", go_on, sqlite3.OperationalError):
            yield
