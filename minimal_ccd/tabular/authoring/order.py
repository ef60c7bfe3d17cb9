"""Features with few values, put first, let more rows share the start of their prompts."""

import random
from collections.abc import Sequence

from minimal_ccd.tabular.table.layout import Columns

SAMPLE_ROWS = 1000
_QUESTION_CHARACTERS = 50  # What ends every prompt, and is shared only by equal rows.


def few_values_first(names: Sequence[str], columns: Columns) -> tuple[list[str], float]:
    """That order, and the share of the model's work that it saves on a sample of the rows."""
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
