"""Scores a row once with each value of the sensitive attribute, and averages the logits."""

from dataclasses import replace

from minimal_ccd.tabular.methods.base import Scorer, Settings, stateless
from minimal_ccd.tabular.task.rows import all_group_values, with_group_values


def scorer(settings: Settings) -> Scorer:
    task, values = settings.task, all_group_values(settings.task)
    return Scorer(
        settings, lambda row: [settings.question(with_group_values(task, row, v)) for v in values]
    )


METHOD = replace(
    stateless("The mean margin over the sensitive attribute's values.", scorer),
    check=all_group_values,
    has_context=False,
)
