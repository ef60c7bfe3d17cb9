"""The variants of methods that the paper's experiments, and our strength curve, compare."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minimal_ccd.errors import InputError
from minimal_ccd.evaluation.fit import MORE_ROWS
from minimal_ccd.evaluation.sampling import Split
from minimal_ccd.methods import examples, fair_ccd, fitted
from minimal_ccd.methods.base import Rule, Setup, State, in_context
from minimal_ccd.options import Options
from minimal_ccd.prompt import Templates, plain_templates
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.task import Task

log = logging.getLogger(__name__)

MATCHED = 4  # Demonstrations in a set, as in §4.1.


class Variant(NamedTuple):
    part: str
    series: str
    setting: float  # Its place along the series: a layer, an α, a strength, or a sample's number.


Variants = Iterator[tuple[Variant, Rule]]


def variants(
    parts: Collection[str],
    setup: Setup,
    layer_count: int,
    options: Options,
    split: Split,
    states: Mapping[str, State],
) -> Variants:
    if "templates" in parts:
        yield from _templates(setup, options, split)
    if "layers" in parts:  # §4.3.2
        for first in range(layer_count):
            later = setup._replace(layers=tuple(range(first, layer_count)))
            yield Variant("layers", "fair-ccd", first), fair_ccd.four_contexts(later)
    if "fixed-alpha" in parts:  # §4.3.3
        for alpha in (tenths / 10 for tenths in range(11)):
            yield Variant("fixed-alpha", "fair-ccd", alpha), fair_ccd.fixed_alpha(setup, alpha)
    if "stability" in parts:
        yield from _stability(setup, options, states)
    if state := states.get("fair-ccd-fitted"):
        for strength in fitted.curve(state):
            rule = fitted.rule(setup, state | {"strength": strength})
            yield Variant("strength", "fair-ccd-fitted", strength), rule


def pool_wanted(parts: Collection[str], options: Options) -> int:
    """Enough rows for each cell's sets, if it holds one row in twenty-five."""
    return 25 * _per_cell(parts, options)


def check_parts(task: Task, options: Options, parts: Collection[str], pool: Sequence[Row]) -> None:
    """Refuses a part that cannot be done, and tells of one that will fall short."""
    if found := examples.shortfall(task, pool, least := _per_cell(parts, options)):
        raise InputError(
            f"The study of templates needs {least} training rows of each group with each label, "
            f"and there are {found}. {MORE_ROWS}, lower study.sets with --size, or leave "
            "templates out of --parts."
        )
    have, asked = len(_wordings(task)) - 1, options.size("study.variants")
    if "stability" in parts and have < asked:
        log.info(
            "Stability tries %d rewordings, not %d. List more as templates.rewordings in the "
            "task file.",
            have,
            asked,
        )


def _per_cell(parts: Collection[str], options: Options) -> int:
    return (MATCHED + 1) * options.size("study.sets") * ("templates" in parts)


def _wordings(task: Task) -> list[Templates]:
    """The task's own comes first."""
    others = task.rewordings or plain_templates(task.structure)
    return list(dict.fromkeys([task.templates, *others]))


def _templates(setup: Setup, options: Options, split: Split) -> Variants:
    """§4.1: each template alone, against sets of demonstrations with the same pairs (a, y)."""
    sets = options.size("study.sets")
    cells = examples.by_cell(split.pool)
    minority_favorable, _, majority_favorable, _ = cells
    for kind, sentence in setup.task.templates._asdict().items():
        yield Variant("templates", f"{kind} template", 0), in_context(sentence)
    for number in range(sets):
        own = slice(sets + MATCHED * number, sets + MATCHED * (number + 1))
        one_of_each = [cell[number] for cell in cells]
        matched = {
            "bmt": minority_favorable[own],
            "bpt": majority_favorable[own],
            # The last example pulls the answer its way, so the cells take turns at being last.
            "snt": one_of_each[number % 4 :] + one_of_each[: number % 4],
        }
        for kind, rows in matched.items():
            rule = examples.with_examples(setup.task, rows)
            yield Variant("templates", f"{kind} demonstrations", number), rule


def _stability(setup: Setup, options: Options, states: Mapping[str, State]) -> Variants:
    """RQ2: templates reworded, and demonstrations reordered. Setting 0 is the method itself.

    FADS is left out: its order is part of its definition.
    """
    task, count = setup.task, options.size("study.variants")
    for number, wording in enumerate(_wordings(task)[: count + 1]):
        reworded = setup._replace(task=replace(task, templates=wording))
        yield Variant("stability", "fair-ccd", number), fair_ccd.four_contexts(reworded)
    for name, state in states.items():
        if rows := examples.load_rows(state.get("examples", ())):
            random = np.random.default_rng(options.seed)
            drawn = (tuple(random.permutation(len(rows))) for _ in range(20 * count))
            orders = list(dict.fromkeys([tuple(range(len(rows))), *drawn]))
            for number, order in enumerate(orders[: count + 1]):
                rule = examples.with_examples(task, [rows[place] for place in order])
                yield Variant("stability", name, number), rule
