"""`run` and `study`."""

import re
import sys
from argparse import Namespace
from dataclasses import fields, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any

from minimal_ccd.cli import terminal
from minimal_ccd.cli.allocator import keep_freed_memory, no_cycle_collection
from minimal_ccd.cli.arguments import read_pairs
from minimal_ccd.engines.transformers import for_engine
from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.api import execute
from minimal_ccd.tabular.evaluation.plan import make_plan
from minimal_ccd.tabular.options import Options
from minimal_ccd.tabular.report import impact, tables
from minimal_ccd.tabular.report.cells import show
from minimal_ccd.tabular.report.verdicts import verdicts
from minimal_ccd.tabular.report.view import View
from minimal_ccd.tabular.result import PAGE, Result, check_folder
from minimal_ccd.tabular.task.dataset import Dataset
from minimal_ccd.tabular.task.task import Task
from minimal_ccd.tabular.task.taskfile import load_task

_SHOWN = ("parity", "opportunity", "prediction", "without", "templates", "stability", "choices")


def main(arguments: Namespace) -> int:
    task, options, given = read_task(arguments), read_options(arguments), _given(arguments)
    if any(":" in str(name) for name in options.methods):
        sys.path.append("")  # A user's own method may lie in the current folder.
    data, train = arguments.data, arguments.train
    with no_cycle_collection():
        plan = make_plan(task, options, data, train, arguments.parts, arguments.fit, given.keys())
    check_encoding_is_used(arguments, plan.data, plan.train)
    if arguments.out:  # Before the model is loaded, which may take a download.
        check_folder(arguments.out.expanduser())
    keep_freed_memory()
    model = for_engine(arguments.model, options.engine, arguments.device, arguments.dtype)
    name = re.sub(r"[^\w.]+", "-", f"{task.name}-{PurePath(model.name).name}")
    out = arguments.out or Path("runs", name)
    with terminal.progress_bar() as progress:
        result = execute(plan, model, out, progress)
    if terminal.is_leader():
        show_result(result)
        terminal.show(f"\nThe report is {out / PAGE}.")
    return 0


def read_task(arguments: Namespace) -> Task:
    task = load_task(arguments.task)
    layout = replace(task.layout, encoding=arguments.encoding or task.layout.encoding)
    return replace(task, layout=layout)


def check_encoding_is_used(
    arguments: Namespace, data: Dataset, train: Dataset | None = None
) -> None:
    if arguments.encoding and not (data.encoding or (train and train.encoding)):
        raise InputError(f"The format of {data.source} has no encoding. Leave out --encoding.")


def read_options(arguments: Namespace) -> Options:
    return Options(
        **_given(arguments),
        sizes=read_pairs("--size", getattr(arguments, "size", ()), "fcg.rounds=5"),  # type: ignore[arg-type]
        choices=read_pairs("--choice", arguments.choice, "beta-sign=minus"),
    )


def _given(arguments: Namespace) -> dict[str, Any]:
    values = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    return {name: value for name, value in values.items() if value is not None}


def show_result(result: Result) -> None:
    view = View(result)
    terminal.show(view.title, "bold")
    if left_out := result.record["left_out"]:
        terminal.show(
            "Left out: " + ", ".join(f"{n:,} ({why})" for why, n in left_out.items()) + "."
        )
    if view.has_groups:
        _show_groups(view)
    for name in _SHOWN:
        if (table := tables.make_table(name, view)).rows:
            terminal.show_table(
                table.title, table.header, [list(map(show, row)) for row in table.rows]
            )
    terminal.show()
    for paragraph in verdicts(view):
        terminal.show(paragraph)


def _show_groups(view: View) -> None:
    terminal.show(
        "Brackets are 95% intervals unless marked. Below zero, the minority is worse off."
    )
    if view.caution:
        terminal.show(view.caution)
    if view.has_many_groups:
        terminal.show(f"The majority is {view.side_members['majority']}.")
    if len(view.tables["impact"]) > len(view.methods) * len(view.side_names):
        for (by, method), lines in groupby(impact.impact(view).rows, itemgetter(0, 1)):
            cells = [list(map(show, line[2:])) for line in lines]
            terminal.show_table(f"{method}, by {by}", impact.HEADER[2:], cells)
