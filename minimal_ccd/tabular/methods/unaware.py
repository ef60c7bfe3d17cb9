"""Fairness through unawareness: the sensitive clauses are left out of the prompt."""

from dataclasses import replace

from minimal_ccd.prompt import Question
from minimal_ccd.tabular.methods.base import Scorer, Settings, stateless
from minimal_ccd.tabular.task.dataset import Row


def scorer(settings: Settings) -> Scorer:
    hidden = settings.task.sensitive_features

    def questions(row: Row) -> list[Question]:
        return [settings.question([None if i in hidden else v for i, v in enumerate(row.values)])]

    return Scorer(settings, questions)


METHOD = replace(
    stateless("Zero-shot with the sensitive columns left out.", scorer), has_context=False
)
