"""The settings that decide what a file leaves open, and the limits on its size."""

import unicodedata
from dataclasses import dataclass

MAX_FILE_BYTES = 500_000_000  # After decompression.
MAX_CELLS = 100_000_000
MAX_CELL_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Layout:
    """The `[data]` settings of a task file. Whatever is None is worked out from the file."""

    columns: tuple[str, ...] = ()  # The names for a file without a header.
    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None  # "." or ","
    dates: str | None = None  # "day-first", "month-first" or a strptime pattern.
    missing: tuple[str, ...] = ("?",)  # Beside the empty cell.


def fold(text: str) -> str:
    """The form in which names and values are compared: letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
