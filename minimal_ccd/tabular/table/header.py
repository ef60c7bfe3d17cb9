"""Finds the table among a file's rows: its header, and its data without legends or totals."""

import logging
import re
from collections import Counter
from itertools import groupby, zip_longest
from operator import ne

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.table.kinds import GAPS
from minimal_ccd.tabular.table.layout import Layout, Rows, fold, remedy
from minimal_ccd.tabular.table.values import read_number

log = logging.getLogger(__name__)

_TOTAL = r"((grand |sub)?tota+l[es]?|sum(me)?|average|mean|count|gesamt|итого|[合总][计計]|합계)\W*"


def split_header(rows: Rows, layout: Layout, wanted: set[str]) -> tuple[tuple[str, ...], Rows]:
    """The names, none if the file has no header, and the data rows."""
    if not rows:
        raise InputError("It is empty.")
    [(width, _)] = Counter(map(_filled_width, rows[-1000:])).most_common(1)
    # A title is one cell, or falls short of the table's width.
    first = next((i for i, r in enumerate(rows) if len(r) >= width and sum(map(bool, r)) > 1), 0)
    found = [len(wanted & set(map(fold, row))) for row in rows[:100]]
    is_unnamed = layout.header is None and layout.columns and 2 * max(found) < len(wanted)
    if layout.header is False or is_unnamed:
        return (), _without_footer(rows[first:])
    if not any(found) and any(map(read_number, rows[first])) and not layout.header:
        raise InputError(f"It has no header with the name {min(wanted)!r}. {remedy('columns')}")
    if best := [i for i, count in enumerate(found) if count == max(found) > 0]:
        is_merged = best == [best[0], best[0] + 1] and max(found) > 1  # A header of two rows.
        first, rows = 0, _without_legends(rows[best[1] if is_merged else best[0] :], wanted)
    header, *body = _without_footer(rows[first:])
    if repeats := body.count(header):  # As in files that were joined end to end.
        log.warning("Rows that repeat the header are left out: %d.", repeats)
        body = [row for row in body if row != header]
    while body and _is_header(body[0], body[1:1000], layout):
        log.warning("The row %.80r is left out, as a second header.", ", ".join(body.pop(0)))
    if header[-1] and body and width == len(body[0]) == len(header) + 1 and _has_row_names(body):
        return ("", *header), body  # R names no index column.
    is_padded = set(map(len, body)) == {len(header)}
    return header if is_padded else header[: _filled_width(header)], body


def names_by_position(rows: Rows, names: tuple[str, ...], optional: str) -> tuple[str, ...]:
    top, width = rows[0], max(map(_filled_width, rows[:1000]))
    if width == len(names) + 1 and top[0].isdecimal() and _has_row_names(rows):
        return "", *names
    if len(top) == len(names) - 1:
        names = tuple(name for name in names if fold(name) != fold(optional))
    if not _filled_width(top) <= len(names) <= len(top):
        counts = f"{len(top)} columns where the task lists {len(names)}"
        raise InputError(f"It lacks the task's names, and has {counts}. {remedy('columns')}")
    return names


def _is_header(row: tuple[str, ...], rest: Rows, layout: Layout) -> bool:
    """Its words or units occur nowhere below, though their columns hold numbers or repeat."""

    def is_value(cell: str) -> bool:
        return bool(cell) and cell not in layout.missing and cell.casefold() not in GAPS

    signs = 0
    for top, cells in zip(row, zip_longest(*rest, fillvalue=""), strict=False):
        if is_value(top) and (below := list(filter(is_value, cells))):
            if top in below or (re.search(r"\d", top) and not any(map(str.isalpha, top))):
                return False
            signs += all(map(read_number, below)) or len(set(below)) < len(below) / 4
    return len(row) > 1 and signs >= min(2, sum(map(bool, row)))


def _without_legends(rows: Rows, wanted: set[str]) -> Rows:
    """A legend stands beyond an empty column, has no wanted name, and fills other rows."""
    if all(rows[0][1:]) or len(set(map(len, rows))) > 1:
        return rows
    blocks = [list(run) for is_filled, run in groupby(zip(*rows, strict=True), any) if is_filled]
    filled = [list(map(any, zip(*block, strict=True))) for block in blocks]
    named = [any(fold(column[0]) in wanted for column in block) for block in blocks]
    own, kept = filled[named.index(True)], []
    for block, other, is_named in zip(blocks, filled, named, strict=True):
        if is_named or sum(map(ne, own, other)) <= sum(own) / 10:
            kept += block
        else:
            log.info("The legend that starts %.40r is left out.", next(filter(None, block[0])))
    return list(filter(any, zip(*kept, strict=True)))


def _without_footer(rows: Rows) -> Rows:
    """A total or a note ends the table, and has no word that an earlier row has too."""
    for row in reversed(rows[1:][-20:]):
        text, *others = dict.fromkeys(filter(None, row))
        is_footer = re.fullmatch(_TOTAL, fold(text)) or (" " in text and not others)
        words = {cell for cell in row if cell[:1].isalpha()}
        if not is_footer or not all(map(words.isdisjoint, rows[:-1])):
            break
        log.warning("The row %.40r under the table is left out, as a total or a note.", text)
        rows = rows[:-1]
    return rows


def _filled_width(row: tuple[str, ...]) -> int:
    return max((place + 1 for place, cell in enumerate(row) if cell), default=0)


def _has_row_names(rows: Rows) -> bool:
    return len({row[0] for row in rows}) == len(rows) and len(set(map(len, rows))) == 1
