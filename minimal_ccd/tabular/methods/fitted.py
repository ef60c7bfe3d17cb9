"""Ours, not the paper's: a contrast with the row's twin, whose strength is fitted.

    logits = BASE + λ (TWIN − BASE)

TWIN is the same row with the other side's values, so the contrast is what the sensitive attribute
alone does to this row. λ = 0 is zero-shot, and with two groups λ = ½ removes that direct effect.
A larger λ also offsets the part of the gap that comes through other features.

A common λ closes the gap between the two sides. Each group's own λ then moves from it until the
group has its side's rate, so a group that is alone on its side keeps the common one. Everyone has
the same threshold.
"""

from dataclasses import replace

from minimal_ccd.prompt import Question
from minimal_ccd.tabular.methods.base import Settings
from minimal_ccd.tabular.methods.contrast import Contrast, Values
from minimal_ccd.tabular.task.rows import Row, all_group_values, twin


def questions(settings: Settings, row: Row) -> list[Question]:
    return [settings.question(each.values) for each in (row, twin(settings.task, row))]


def fuse(logits: Values, strength: Values) -> Values:
    base, other = logits
    fused: Values = base + strength * (other - base)
    return fused


CONTRAST = Contrast("fair-ccd-fitted", questions, fuse, is_by_group=True)
METHOD = replace(
    CONTRAST.method(
        "Ours: a contrast with the row's twin, whose strength is fitted on the calibration rows."
    ),
    check=all_group_values,
    has_context=False,
)
