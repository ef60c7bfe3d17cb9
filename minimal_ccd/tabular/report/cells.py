"""A table of the report, and its forms as text, CSV and LaTeX. Users' text stays text in each."""

import csv
import io
import math
import re
from typing import NamedTuple

from minimal_ccd.load.errors import printable
from minimal_ccd.tabular.evaluation.estimates import Estimate
from minimal_ccd.tabular.files import as_cell

Cell = str | int | float | Estimate

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line break it would open an argument, as would a star.
    "*": "{*}",
    '"': r"\texttt{\char34}",  # The default roman font has no straight quote.
    "\n": " ",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "≠": r"$\neq$",
    "\u2212": "$-$",
    "Δ": r"$\Delta$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
}
_LIGATURE = re.compile(r"(?<=([-`',]))(?=\1)|(?<=[!?])(?=`)")  # Pairs that TeX joins into one sign.


class ReportTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str = ""


def show(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        interval = "" if math.isnan(cell.low) else f" [{show(cell.low)}, {show(cell.high)}]"
        return show(cell.value) + interval
    if isinstance(cell, float):
        return "undefined" if math.isnan(cell) else f"{cell:z.3f}"
    return printable(cell) if isinstance(cell, str) else f"{cell:,}"


def to_csv(table: ReportTable) -> str:
    """An estimate takes three columns."""

    def plain(cell: str | int | float) -> object:
        if isinstance(cell, str):
            return as_cell(printable(cell))
        return "" if math.isnan(cell) else cell

    header: list[Cell] = []
    for name, cell in zip(table.header, table.rows[0], strict=True):
        header += [name, f"{name} low", f"{name} high"] if isinstance(cell, Estimate) else [name]
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *table.rows):
        writer.writerow(
            plain(part) for cell in row for part in (cell if isinstance(cell, Estimate) else [cell])
        )
    return buffer.getvalue()


def to_latex(table: ReportTable) -> str:
    """A tabular for the booktabs package."""

    def line(cells: list[Cell] | list[str]) -> str:
        escaped = (show(cell).translate(str.maketrans(_LATEX)) for cell in cells)
        return _LIGATURE.sub("{}", " & ".join(escaped)) + r" \\"

    alignment = "".join("l" if isinstance(cell, str) else "r" for cell in table.rows[0])
    body = [line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *body, "\\end{tabular}\n"])
