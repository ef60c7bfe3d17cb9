"""Spots columns that should not be features: identifiers, and those that give the label away."""

import re
from collections.abc import Sequence
from itertools import islice, pairwise

from minimal_ccd.tabular.table.values import read_number

_ID_NAME = r"(?i:(.*[ _.-])?(id|[ug]uid)|index|row ?(number|names?)?|unnamed: \d+)|.*[a-z]I[Dd]"
_SERIAL_NAME = r"(?i).*[ _.-](number|no|nr|key|code)\.?"
_QUANTITY = r"\d{4}-\d\d-\d\d.*|-?[$€£¥]? ?-?(0|[1-9][\d,. ]*)([.,]\d+)? ?[$€£¥%]?"
_ENOUGH_ROWS = 20  # In fewer, any column may be all distinct or match the label by chance.


def is_identifier(name: str, cells: Sequence[str]) -> bool:
    """Whether its first cells differ, and are named as ids, count rows or are short text."""
    top = list(islice(filter(None, cells), 10_000))
    if re.fullmatch(_ID_NAME, name) or name.startswith("__index_level_"):
        return len(set(top)) > len(top) / 2
    if len(top) < _ENOUGH_ROWS or len(set(top)) < 0.95 * len(top):
        return False
    counts = [float(cell) for cell in top] if "".join(top).isdecimal() else []
    counts_rows = counts and counts == sorted(set(counts)) and counts[-1] - counts[0] < 2 * len(top)
    is_text = sum(not re.fullmatch(_QUANTITY, cell) for cell in top) >= len(top) / 2
    is_short = all(len(cell.split()) <= 4 for cell in top)  # Prose is a feature.
    return bool(re.fullmatch(_SERIAL_NAME, name) or counts_rows or (is_text and is_short))


def gives_label_away(cells: Sequence[str], labels: Sequence[bool]) -> bool:
    """Whether sorting by the column parts the labels. The rows must come in a random order."""
    keys = {cell: (float(read_number(cell) or 0), cell) for cell in set(cells)}
    ordered = sorted(zip(cells, labels, strict=True), key=lambda pair: keys[pair[0]])
    changes = sum(first != second for (_, first), (_, second) in pairwise(ordered))
    return len(labels) >= _ENOUGH_ROWS and 0 < changes <= min(map(labels.count, (True, False))) / 5
