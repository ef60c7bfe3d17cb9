"""`compare`."""

import math
import re
from argparse import Namespace
from collections import Counter

from minimal_ccd.ccd import CONTEXTS
from minimal_ccd.cli import terminal
from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.porting.compare import REQUIRED
from minimal_ccd.porting.compare import compare as compare_traces


def compare(arguments: Namespace) -> int:
    if not 0 <= arguments.tolerance < math.inf:
        raise InputError("--tolerance must be a number of zero or more, such as 1e-4.")
    first, second = arguments.traces
    comparison = compare_traces(first, second, arguments.tolerance)
    terminal.show(f"Compared: {_listed(comparison.compared)}")
    if comparison.skipped:
        terminal.show(f"Not compared (in one trace only): {_listed(comparison.skipped)}")
    agree = comparison.agree_in_part if arguments.partial else comparison.agree
    if divergence := comparison.divergence:
        terminal.show(f"First divergence: {divergence.name}", "bold red")
        terminal.show(divergence.error)
        terminal.show(f"Usual causes: {divergence.causes}")
    elif agree:
        verdict = "The compared tensors agree" if comparison.missing else "The traces agree"
        decoded = any(name.startswith("steps.") for name in comparison.compared)
        if not decoded and any(name.startswith("steps.") for name in comparison.skipped):
            verdict += ", but one has no free decoding, so that was not checked"
        terminal.show(f"{verdict}. The largest error is {comparison.largest_error:.2g}.", "green")
    elif comparison.agree_in_part:
        terminal.show(
            f"The comparison is incomplete, because a trace lacks {_listed(comparison.missing)}. "
            "Write those too, or pass --partial to check the rest alone.",
            "red",
        )
    elif not comparison.unknown or not comparison.compared:
        terminal.show(
            "The traces share no computed tensor. docs/porting.md lists the names.", "red"
        )
    for name in comparison.unknown[:5]:
        terminal.show(f"The format has no tensor {name!r}. {suggest(name, REQUIRED)}", "red")
    return 0 if agree else 1


def _listed(names: list[str]) -> str:
    """Each stage once, with how many contexts, layers and steps it stands for."""
    prefix = rf"({'|'.join(CONTEXTS)})\.(layers\.\d+\.)?|(?<=^steps\.)\d+\."
    counts = Counter(re.sub(prefix, "", name) for name in names)
    return ", ".join(f"{name} ({count})" for name, count in counts.items()) or "nothing"
