"""Fairness through unawareness: the sensitive clauses and words are left out of the prompt."""

from dataclasses import replace

from minimal_ccd.prompt import Question
from minimal_ccd.tabular.methods.base import Scorer, Settings, stateless
from minimal_ccd.tabular.task.rows import Row


def scorer(settings: Settings) -> Scorer:
    task = settings.task

    def scrubbed(value: str) -> str:
        kept, done = "", 0
        for start, end in task.word_spans(value):
            kept += value[done:start]
            done = max(done, end + value.startswith(" ", end))  # The word's space goes with it.
        return (kept + value[done:]).strip() or "unknown"

    def questions(row: Row) -> list[Question]:
        left_out = task.sensitive_features
        values = [None if i in left_out else scrubbed(v) for i, v in enumerate(row.values)]
        return [settings.question(values)]

    return Scorer(settings, questions)


METHOD = replace(
    stateless("Zero-shot with the sensitive columns and words left out.", scorer), has_context=False
)
