"""Ours, not the paper's: the paper's bias contrast, with a fitted strength in place of α.

    logits = BASE + γ (BMT − BPT)

One γ and one threshold serve everyone, so deciding needs no group column. The method still treats
groups differently: the templates act on whatever group the model infers from the text.
"""

from minimal_ccd.prompt import Question, four_contexts
from minimal_ccd.tabular.methods.base import Settings
from minimal_ccd.tabular.methods.contrast import Contrast, Values
from minimal_ccd.tabular.task.rows import Row


def questions(settings: Settings, row: Row) -> list[Question]:
    base, bmt, bpt, _ = four_contexts(settings.question(row.values), settings.task.templates)
    return [base, bmt, bpt]


def fuse(logits: Values, strength: Values) -> Values:
    base, bmt, bpt = logits
    fused: Values = base + strength * (bmt - bpt)
    return fused


CONTRAST = Contrast("fair-ccd-scaled", questions, fuse, is_by_group=False)
METHOD = CONTRAST.method(
    "Ours: the paper's bias contrast on BASE, with one strength that is fitted on the calibration "
    "rows. It treats groups differently, through what the model infers."
)
