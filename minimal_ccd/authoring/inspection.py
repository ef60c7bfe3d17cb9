"""Spots columns that should not be features: identifiers, and those that give the label away."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from sklearn.metrics import roc_auc_score

from minimal_ccd.table.values import read_number

_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid|guid)|index|row ?(number|names?)?|unnamed: \d+|__index_level_\d+__)"
    r"|.*[a-z]I[Dd]"
)
_SERIAL_NAME = re.compile(r".*[ _.-](number|no|nr|key|code)\.?", re.IGNORECASE)
_QUANTITY = re.compile(r"\d{4}-\d\d-\d\d.*|-?[$€£¥]? ?-?(0|[1-9][\d,. ]*)([.,]\d+)? ?[$€£¥%]?")
_ENOUGH_ROWS = 20  # In fewer, any column may be all distinct or match the label by chance.


def is_identifier(name: str, cells: Sequence[str]) -> bool:
    """`cells` are canonical, so that the way the file was saved does not count."""
    known = [cell for cell in cells if cell]
    distinct = len(set(known))
    if _IDENTIFIER_NAME.fullmatch(name) and 2 * distinct > len(known):
        return True
    if len(known) < _ENOUGH_ROWS or distinct < 0.95 * len(known):
        return False
    if _SERIAL_NAME.fullmatch(name):
        return True
    if all(map(read_number, known)):  # Amounts differ too, but they do not count the rows off.
        counts_up = all(cell.isdecimal() for cell in known) and all(
            int(first) < int(second) for first, second in pairwise(known)
        )
        return counts_up and int(known[-1]) - int(known[0]) < 2 * len(known)
    is_quantity = 2 * sum(bool(_QUANTITY.fullmatch(cell)) for cell in known) > len(known)
    return not is_quantity and max(len(cell.split()) for cell in known) <= 4  # Prose is a feature.


def gives_label_away(cells: Sequence[str], labels: Sequence[bool]) -> bool:
    """Whether its values alone remove nine tenths of the errors, or its order ranks the labels."""
    blind_errors = min(sum(labels), len(labels) - sum(labels))
    if len(labels) < _ENOUGH_ROWS or not blind_errors:
        return False
    values, counts = set(cells), Counter(zip(cells, labels, strict=True))
    errors = sum(min(counts[value, True], counts[value, False]) for value in values)
    if len(values) <= len(cells) / 5 and errors <= blind_errors / 10:
        return True
    if not all(map(read_number, values)):
        return False
    area = roc_auc_score(labels, np.array(cells, float))
    return bool(abs(area - 0.5) >= 0.48)
