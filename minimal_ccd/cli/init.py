"""`init`: writes a task file for a table, and says what it found there."""

import csv
import io
import logging
import re
import shlex
from argparse import Namespace
from collections import Counter
from dataclasses import fields
from typing import Any

from minimal_ccd.cli import terminal
from minimal_ccd.cli.allocator import no_cycle_collection
from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.authoring.draft import InitOptions, draft_task
from minimal_ccd.tabular.files import write_atomically
from minimal_ccd.tabular.table.layout import Layout
from minimal_ccd.tabular.task.dataset import SMALL_GROUP, name_other_groups, small_groups
from minimal_ccd.tabular.task.schema import DataSection

log = logging.getLogger(__name__)

_FIRST_ROWS_PER_GROUP = 100
_LAYOUT_FLAGS = ("separator", "encoding", "sheet", "decimal", "dates")


@no_cycle_collection()
def main(arguments: Namespace) -> int:
    output = arguments.output
    if output.exists() and (not arguments.force or output.resolve() == arguments.file.resolve()):
        raise InputError(
            f"{output} exists. Choose another --output, or replace a task with --force."
        )
    text, task, kept = draft_task(arguments.file, _options(arguments), output)
    write_atomically(output, text)

    plural = "s" * (len(task.features) > 1)
    terminal.show(f"Wrote {output}, with {len(task.features)} feature{plural}.")
    places = [each.group for each in kept.groups]
    pairs = list(zip(places, kept.labels, strict=True))
    sizes = Counter(places)
    favorable = Counter(place for place, label in pairs if label in task.favorable_answers)
    unlabelled = Counter(place for place, label in pairs if label is None)
    for place, (group, side) in enumerate(zip(task.groups, task.sides, strict=True)):
        about = group.condition if arguments.minority else ("minority", "majority")[side]
        counts = f"{sizes[place]:,} rows, {favorable[place]:,} of them favorable"
        counts += f", {unlabelled[place]:,} with no label" if unlabelled[place] else ""
        terminal.show(f"{group.name} ({about}): {counts}")
    for reason, count in kept.left_out.items():
        terminal.show(f"Left out: {count:,} ({reason})")
    if unlabelled:
        terminal.show(f"{unlabelled.total():,} rows have no label. They count toward parity alone.")
    name_other_groups(kept)
    if not (arguments.description or arguments.target):
        log.warning("The description is only a guess. Edit it, or give --description.")
    for warning in small_groups(task, kept.groups):
        log.warning("%s", warning)
    rows = _FIRST_ROWS_PER_GROUP * len(task.groups)
    sides = Counter(task.sides[place] for place in places if place is not None)
    is_lopsided = any(
        rows * sides[side] / len(places) < SMALL_GROUP * task.sides.count(side)
        for side in task.sides
    )
    flags = f"--rows {rows}{' --balanced' if is_lopsided else ''} --threshold base-rate"
    terminal.show(
        "Check its description, answers and templates: they are all that the model is told. Then:\n"
        f"  minimal-ccd run {shlex.quote(str(output))} {flags}"
    )
    return 0


def _options(arguments: Namespace) -> InitOptions:
    settings = {key: value for key in _LAYOUT_FLAGS if (value := getattr(arguments, key))}
    settings["columns"] = _names(arguments.columns)
    settings["missing"] = [*Layout().missing, *arguments.missing]
    given: dict[str, Any] = {f.name: getattr(arguments, f.name, None) for f in fields(InitOptions)}
    given |= {
        "features": _names(arguments.features),
        "also_sensitive": _names(arguments.also_sensitive),
        "sensitive_words": _names(arguments.sensitive_words),
        "verbatim": _names(arguments.verbatim),
        "value_names": _value_names(arguments.value_names, arguments.sensitive[0]),
        "layout": DataSection.parse(settings).layout(),
    }
    return InitOptions(**{name: value for name, value in given.items() if value is not None})


def _names(flag: str) -> list[str]:
    """A line of CSV, so that a name with a comma can stand in quotes."""
    rows = csv.reader(io.StringIO(flag, newline=""), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _value_names(flags: list[str], sensitive: str) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = {}
    for flag in flags:
        match = re.fullmatch(r"(?:([^=:]+):)?([^=]+=.+)", flag, re.DOTALL)
        if not match:
            raise InputError(
                f"Cannot read the names {flag!r}. Give them as in sex:A92=female,A93=male."
            )
        for pair in re.split(r",(?=[^,=]+=)", match[2]):  # A name may hold a comma.
            code, _, name = pair.partition("=")
            names.setdefault(match[1] or sensitive, {})[code.strip()] = name.strip()
    return names
