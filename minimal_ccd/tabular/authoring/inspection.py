"""Advice on features: which identify people, which give the label away, and their best order."""

import logging
import random
import re
from collections.abc import Sequence
from itertools import islice, pairwise

from minimal_ccd.tabular.table.layout import Columns
from minimal_ccd.tabular.table.values import read_number
from minimal_ccd.tabular.task.cells import Column

log = logging.getLogger(__name__)

SAMPLE_ROWS = 1000
_QUESTION_CHARACTERS = 50  # What ends every prompt, and is shared only by equal rows.
# These match a column's name as lower-case words: EmployeeNumber is "employee number".
_WHO = (
    "user|customer|client|emp|employee|student|patient|person|member|applicant|respondent|case"
    "|candidate|subject|participant|account|serial"
)
_SERIAL = "number|num|no|nr|nbr|key|code"
_ID_NAME = (
    rf"(.* )?({_WHO}|[ug]u|u|p|hh)?id({_SERIAL}|\d+)?( .*)?|({_WHO}) ?({_SERIAL})"
    r"|(.* )?(ssn|identifier)|index( level \d+)?|row ?(number|names?)?|unnamed \d+"
)
_NAME_PART = "first|last|given|family|middle|full|sur|fore"
_PERSON_NAME = rf"first|last|(.* )?({_NAME_PART}|{_WHO}) ?name|name ?({_NAME_PART})|[fl]?name"
_QUANTITY = r"\d{4}-\d\d-\d\d.*|-?[$€£¥]? ?-?(0|[1-9][\d,. ]*)([.,]\d+)? ?[$€£¥%]?"
_MOST_CATEGORIES = 10  # A column such as type_id, with no more values, is a set of categories.
_ENOUGH_ROWS = 20  # In fewer, any column may be all distinct or match the label by chance.


def identifiers(columns: Sequence[Column]) -> list[str]:
    """Those to leave out. One that is named as an id but repeats much is only warned of."""
    sure, doubtful = [], []
    for column in columns:
        top = list(islice(filter(None, column.cells), 10_000))
        names, count = {_words(column.name), _words(column.feature.name)}, len(set(top))
        is_text = not any(re.fullmatch(_QUANTITY, cell) for cell in top[:100])
        is_person = is_text and any(re.fullmatch(_PERSON_NAME, name) for name in names)
        is_named = is_person or any(re.fullmatch(_ID_NAME, name) for name in names)
        if count > len(top) / 2 if is_named else _looks_like_ids(names, top):
            sure.append(column.name)
        elif is_person or (is_named and count > _MOST_CATEGORIES):
            doubtful.append(column.name)
    if sure:
        log.info("Left out as identifiers: %s. --features overrides this.", ", ".join(sure))
    if listed := ", ".join(doubtful):
        log.warning("These may identify people: %s. If so, leave them out of --features.", listed)
    return sure


def _looks_like_ids(names: set[str], top: list[str]) -> bool:
    """Whether the cells differ, and are named as serial numbers, count rows or are short text."""
    if len(top) < _ENOUGH_ROWS or len(set(top)) < 0.95 * len(top):
        return False
    counts = [float(cell) for cell in top] if "".join(top).isdecimal() else []
    counts_rows = counts and counts == sorted(set(counts)) and counts[-1] - counts[0] < 2 * len(top)
    is_text = sum(not re.fullmatch(_QUANTITY, cell) for cell in top) >= len(top) / 2
    is_short = all(len(cell.split()) <= 4 for cell in top)  # Prose is a feature.
    is_serial = any(re.fullmatch(rf".* ({_SERIAL})", name) for name in names)
    return bool(is_serial or counts_rows or (is_text and is_short))


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def gives_label_away(cells: Sequence[str], labels: Sequence[bool]) -> bool:
    """Whether sorting by the column parts the labels. The rows must come in a random order."""
    keys = {cell: (float(read_number(cell) or 0), cell) for cell in set(cells)}
    ordered = sorted(zip(cells, labels, strict=True), key=lambda pair: keys[pair[0]])
    changes = sum(first != second for (_, first), (_, second) in pairwise(ordered))
    return len(labels) >= _ENOUGH_ROWS and 0 < changes <= min(map(labels.count, (True, False))) / 5


def few_values_first(columns: Columns) -> tuple[list[str], float]:
    """That order lets more rows share the start of their prompts. Also the share that it saves."""
    names = list(columns)
    count = len(columns[names[0]])
    places = random.Random(0).sample(range(count), min(count, SAMPLE_ROWS))
    sample = {name: [columns[name][place] for place in places] for name in names}
    order = sorted(names, key=lambda name: len(set(sample[name])))
    return order, 1 - _work(order, sample) / _work(names, sample)


def _work(names: Sequence[str], sample: Columns) -> int:
    """The characters in the prefix tree of the rows' clauses, which stand in for its tokens."""
    total, nodes = 0, [0] * len(sample[names[0]])
    for name in names:
        children: dict[tuple[int, str], int] = {}
        total += len(set(nodes)) * len(f"{name} is ")
        pairs = zip(nodes, sample[name], strict=True)
        nodes = [children.setdefault(pair, len(children)) for pair in pairs]
        total += sum(len(f"{cell}, ") for _, cell in children)
    return total + len(set(nodes)) * _QUESTION_CHARACTERS
