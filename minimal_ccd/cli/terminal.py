"""Results go to standard output; progress and warnings to standard error. Text is never markup."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import box, progress
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from ..load.errors import log, printable

_SECONDS_BETWEEN_LINES = 30  # Of progress, where there is no terminal to draw a bar in.
_errors = Console(stderr=True)


def is_leader() -> bool:
    """Under torchrun only one process speaks."""
    return os.environ.get("RANK", "0") == "0"


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def show(content: RenderableType = "", style: str = "") -> None:
    console = Console(width=None if sys.stdout.isatty() else 100)
    content = text(content, style) if isinstance(content, str) else content
    console.print(content, soft_wrap=isinstance(content, Text))


def show_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for place, name in enumerate(header):
        width = max(12, *(len(row[place]) for row in rows))  # A long heading wraps, not a figure.
        side: JustifyMethod = "right" if place else "left"
        table.add_column(
            text(name), justify=side, overflow="fold", max_width=min(width, 32 if place else 48)
        )
    for row in rows:
        table.add_row(*map(text, row))
    show(f"\n{title}", "bold")
    show(table)


def tell(message: str, style: str = "") -> None:
    _errors.print(text(message, style), soft_wrap=True)


def warn(message: str) -> None:
    tell(f"warning: {message}", "yellow")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_leader():
            (warn if record.levelno >= logging.WARNING else tell)(record.getMessage())


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler, level = _Handler(), log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    is_drawn = _errors.is_terminal and is_leader()
    bar = progress.Progress(
        *columns, console=_errors, transient=True, disable=not is_drawn, speed_estimate_period=300
    )
    task = bar.add_task("Preparing", total=None)
    current, last_line = ("", 0, 0), time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        nonlocal current, last_line
        if (stage, total) != current[::2] or done < current[1]:
            # What was stored before counts as done, but must not count as speed.
            bar.reset(task, description=stage, total=total, completed=done)
        bar.update(task, completed=done)
        current = stage, done, total
        if not is_drawn and is_leader() and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
            seconds = bar.tasks[0].time_remaining
            left = f", {timedelta(seconds=seconds)} left" if seconds else ""
            tell(f"{stage}: {done:,} of {total:,} rows{left}")
            last_line = time.monotonic()

    with bar:
        yield update
