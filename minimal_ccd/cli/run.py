"""`run` and `study`."""

import re
from argparse import Namespace
from dataclasses import fields
from pathlib import Path, PurePath

from minimal_ccd.api import execute
from minimal_ccd.cli import terminal
from minimal_ccd.cli.allocator import keep_freed_memory
from minimal_ccd.errors import InputError
from minimal_ccd.evaluation.plan import make_plan
from minimal_ccd.evaluation.result import PAGE, Result
from minimal_ccd.model.language_model import load_model
from minimal_ccd.options import Options, as_names
from minimal_ccd.report import summary, tables
from minimal_ccd.report.cells import show
from minimal_ccd.report.view import View
from minimal_ccd.task.taskfile import load_task


def main(arguments: Namespace) -> int:
    task, options = load_task(arguments.task), read_options(arguments)
    plan = make_plan(task, options, arguments.data, arguments.train, arguments.parts, arguments.fit)
    keep_freed_memory()
    model = load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    name = re.sub(r"[^\w.]+", "-", f"{task.name}-{PurePath(model.name).name}")
    out = arguments.out or Path("runs", name)
    with terminal.progress_bar() as progress:
        result = execute(plan, model, out, progress)
    if terminal.is_leader():
        show_result(result)
        terminal.show(f"\nThe report is {out / PAGE}.")
    return 0


def read_options(arguments: Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    given["sizes"] = dict(map(_size, as_names(",".join(getattr(arguments, "size", ())))))
    return Options(**{name: value for name, value in given.items() if value is not None})


def _size(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.strip().isdecimal():
        raise InputError(f"Cannot read the size {text!r}. Give it as in --size fcg.rounds=5.")
    return name.strip(), int(number)


def show_result(result: Result) -> None:
    view, rows = View(result), result.record["rows"]
    calibration = f", {rows['calibration']:,} to calibrate" * bool(rows["calibration"])
    terminal.show(
        f"{view.task} with {view.model}: {rows['scored']:,} rows scored{calibration}, "
        f"threshold {view.settings['threshold']}",
        "bold",
    )
    if left_out := result.record["left_out"]:
        terminal.show(
            "Left out: " + ", ".join(f"{n:,} ({why})" for why, n in left_out.items()) + "."
        )
    terminal.show(
        "Brackets are 95% intervals unless marked. Below zero, the minority is worse off."
    )
    for make in (
        tables.parity,
        tables.opportunity,
        tables.prediction,
        tables.templates,
        tables.stability,
    ):
        if (table := make(view)).rows:
            terminal.show_table(
                table.title, table.header, [list(map(show, row)) for row in table.rows]
            )
    terminal.show()
    for sentence in (
        summary.who_is_favored(view),
        *summary.changes(view),
        summary.recommendation(view),
    ):
        if sentence:
            terminal.show(sentence)
