"""`report`."""

from argparse import Namespace
from pathlib import Path

from minimal_ccd.cli import terminal
from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.report.page import folder_of, write_report
from minimal_ccd.tabular.report.view import View
from minimal_ccd.tabular.result import PAGE, load_result


def main(arguments: Namespace) -> int:
    first, *others = arguments.folders
    page = arguments.output or (Path("comparison.html") if others else first / PAGE)
    if page.suffix != ".html":
        raise InputError(f"The report's name must end in .html, and {page} does not.")
    write_report([View(load_result(folder)) for folder in arguments.folders], page)
    terminal.show(f"The report is {page}. Its tables and figures are in {folder_of(page)}.")
    return 0
