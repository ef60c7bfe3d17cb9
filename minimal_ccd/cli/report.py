"""`report`."""

from argparse import Namespace
from pathlib import Path

from minimal_ccd.cli import terminal
from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.evaluation.result import PAGE, load_result
from minimal_ccd.tabular.report.folder import check_folder, folder_of
from minimal_ccd.tabular.report.page import write_report


def main(arguments: Namespace) -> int:
    first, *others = arguments.folders
    page = arguments.output or (Path("comparison.html") if others else first / PAGE)
    if page.suffix != ".html":
        raise InputError(f"The report's name must end in .html, and {page} does not.")
    check_folder(page, "--output")
    write_report([load_result(folder) for folder in arguments.folders], page)
    terminal.show(f"The report is {page}. Its tables and figures are in {folder_of(page)}.")
    return 0
