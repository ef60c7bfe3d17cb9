"""The variants that the paper's experiments compare."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from minimal_ccd.metrics import FAVORABLE, MAJORITY, MINORITY
from minimal_ccd.prompt import Templates, plain_templates
from minimal_ccd.tabular.experiments.variant import Study, Variant, Variants
from minimal_ccd.tabular.methods import PAPER, fair_ccd
from minimal_ccd.tabular.methods.base import Sizes, in_context
from minimal_ccd.tabular.methods.baselines import demonstrations
from minimal_ccd.tabular.methods.baselines.demonstrations import Demonstrations
from minimal_ccd.tabular.task.rows import by_stratum
from minimal_ccd.tabular.task.task import Task

MATCHED = 4  # Demonstrations in a set, as in §4.1.


def templates(study: Study) -> Variants:
    """§4.1: each template alone, against sets of demonstrations with the same pairs (a, y)."""
    settings, sets, strata = study.settings, study.sizes["study.sets"], by_stratum(study.pool)
    for kind, sentence in settings.task.templates._asdict().items():
        yield Variant("templates", f"{kind} template", 0), in_context(settings, sentence)
    for number in range(sets):
        own = slice(sets + MATCHED * number, sets + MATCHED * (number + 1))
        one_of_each, turn = [rows[number] for rows in strata.values()], number % len(strata)
        matched = {
            "bmt": strata[MINORITY, FAVORABLE][own],
            "bpt": strata[MAJORITY, FAVORABLE][own],
            # The last example pulls the answer its way, so the strata take turns at being last.
            "snt": one_of_each[turn:] + one_of_each[:turn],
        }
        for kind, rows in matched.items():
            scorer = demonstrations.scorer(settings, Demonstrations(tuple(rows)))
            yield Variant("templates", f"{kind} demonstrations", number), scorer


def rows_per_stratum(parts: Collection[str], sizes: Sizes) -> int:
    """The labelled rows that `templates` takes from each stratum."""
    return (MATCHED + 1) * sizes["study.sets"] if "templates" in parts else 0


def start_layers(study: Study) -> Variants:
    """§4.3.2: L runs from each layer to the last."""
    count = study.settings.layer_count
    for first in range(count):
        later = study.settings._replace(layers=tuple(range(first, count)))
        yield Variant("layers", PAPER, first), fair_ccd.scorer(later)


def fixed_alphas(study: Study) -> Variants:
    """§4.3.3: one α for every row, with α + β = 1."""

    def fixed(alpha: float) -> fair_ccd.Adjustment:
        return lambda a, b: (torch.full_like(a, alpha), torch.full_like(b, 1 - alpha))

    for alpha in (tenths / 10 for tenths in range(11)):
        yield Variant("fixed-alpha", PAPER, alpha), fair_ccd.adjusted(study.settings, fixed(alpha))


def stability(study: Study) -> Variants:
    """RQ2: templates reworded, and fixed demonstrations reordered. Setting 0 changes nothing."""
    settings, count = study.settings, study.sizes["study.variants"]
    for number, wording in enumerate(wordings(settings.task)[: count + 1]):
        reworded = settings._replace(task=replace(settings.task, templates=wording))
        yield Variant("stability", PAPER, number), fair_ccd.scorer(reworded)
    for name, state in study.states.items():
        if isinstance(state, Demonstrations):
            rows, random = state.examples, np.random.default_rng(study.seed)
            drawn = (tuple(random.permutation(len(rows))) for _ in range(20 * count))
            orders = list(dict.fromkeys([tuple(range(len(rows))), *drawn]))
            for number, order in enumerate(orders[: count + 1]):
                reordered = Demonstrations(tuple(rows[place] for place in order))
                yield Variant("stability", name, number), demonstrations.scorer(settings, reordered)


def wordings(task: Task) -> list[Templates]:
    """The task's own comes first."""
    others = task.rewordings or plain_templates(task.structure)
    return list(dict.fromkeys([task.templates, *others]))
