"""`compare`."""

import math
import re
from argparse import Namespace
from collections import Counter

from minimal_ccd.audit.compare import compare
from minimal_ccd.ccd import CONTEXTS
from minimal_ccd.cli import terminal
from minimal_ccd.errors import InputError


def main(arguments: Namespace) -> int:
    if not 0 <= arguments.tolerance < math.inf:
        raise InputError("--tolerance must be a number of zero or more, such as 1e-4.")
    first, second = arguments.traces
    comparison = compare(first, second, arguments.tolerance)
    terminal.show(f"Compared: {_listed(comparison.compared)}")
    if comparison.skipped:
        terminal.show(
            f"Not compared (in one trace only, or unknown): {_listed(comparison.skipped)}"
        )
    if divergence := comparison.divergence:
        terminal.show(f"First divergence: {divergence.name}", "bold red")
        terminal.show(f"There {divergence.error}. The tolerance is {arguments.tolerance:g}.")
        terminal.show(f"Usual causes: {divergence.causes}")
    elif comparison.agree:
        terminal.show(
            f"The traces agree. The largest error is {comparison.largest_error:.2g}.", "green"
        )
    else:
        terminal.show(
            "The traces share no computed tensor. docs/porting.md lists the names.", "red"
        )
    return 0 if comparison.agree else 1


def _listed(names: list[str]) -> str:
    """Each stage once, with how many contexts and layers it stands for."""
    prefix = rf"^({'|'.join(CONTEXTS)})\.(layers\.\d+\.)?"
    counts = Counter(re.sub(prefix, "", name) for name in names)
    return ", ".join(f"{name} ({count})" for name, count in counts.items()) or "nothing"
