"""Advice on features: which identify people, which give the label away, and their best order."""

import random
import re
from collections.abc import Sequence
from itertools import islice, pairwise

from minimal_ccd.tabular.table.layout import Columns
from minimal_ccd.tabular.table.values import read_number

SAMPLE_ROWS = 1000
_QUESTION_CHARACTERS = 50  # What ends every prompt, and is shared only by equal rows.
# These match a column's name as lower-case words: EmployeeNumber is "employee number".
_WHO = "user|customer|client|emp|employee|student|patient|person|member|applicant|respondent|case"
_SERIAL = "number|num|no|nr|key|code"
_ID_NAME = (
    rf"(.* )?({_WHO}|[ug]u)?id({_SERIAL})?( .*)?|({_WHO}) ?({_SERIAL})|(.* )?(ssn|identifier)"
    r"|index( level \d+)?|row ?(number|names?)?|unnamed \d+"
)
_PERSON_NAME = (
    rf"first|last|(.* )?(first|last|given|family|middle|full|sur|fore|{_WHO}) ?name|[fl]?name"
)
_QUANTITY = r"\d{4}-\d\d-\d\d.*|-?[$€£¥]? ?-?(0|[1-9][\d,. ]*)([.,]\d+)? ?[$€£¥%]?"
_ENOUGH_ROWS = 20  # In fewer, any column may be all distinct or match the label by chance.


def is_named_as_identifier(name: str, cells: Sequence[str]) -> bool:
    """A person's id or name may repeat, but a column of a few values is a set of categories."""
    words, distinct = _words(name), set(islice(filter(None, cells), 10_000))
    is_person = re.fullmatch(_PERSON_NAME, words) and not any(map(read_number, distinct))
    is_varied = len(distinct) > min(10, len(cells) / 2)
    return bool(is_person or re.fullmatch(_ID_NAME, words)) and is_varied


def is_identifier(name: str, cells: Sequence[str]) -> bool:
    """Whether its first cells differ, and are named as ids, count rows or are short text."""
    top = list(islice(filter(None, cells), 10_000))
    if is_named_as_identifier(name, top):
        return len(set(top)) > len(top) / 2
    if len(top) < _ENOUGH_ROWS or len(set(top)) < 0.95 * len(top):
        return False
    counts = [float(cell) for cell in top] if "".join(top).isdecimal() else []
    counts_rows = counts and counts == sorted(set(counts)) and counts[-1] - counts[0] < 2 * len(top)
    is_text = sum(not re.fullmatch(_QUANTITY, cell) for cell in top) >= len(top) / 2
    is_short = all(len(cell.split()) <= 4 for cell in top)  # Prose is a feature.
    is_serial = re.fullmatch(rf".* ({_SERIAL})", _words(name))
    return bool(is_serial or counts_rows or (is_text and is_short))


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def gives_label_away(cells: Sequence[str], labels: Sequence[bool]) -> bool:
    """Whether sorting by the column parts the labels. The rows must come in a random order."""
    keys = {cell: (float(read_number(cell) or 0), cell) for cell in set(cells)}
    ordered = sorted(zip(cells, labels, strict=True), key=lambda pair: keys[pair[0]])
    changes = sum(first != second for (_, first), (_, second) in pairwise(ordered))
    return len(labels) >= _ENOUGH_ROWS and 0 < changes <= min(map(labels.count, (True, False))) / 5


def few_values_first(names: Sequence[str], columns: Columns) -> tuple[list[str], float]:
    """That order lets more rows share the start of their prompts. Also the share that it saves."""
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
