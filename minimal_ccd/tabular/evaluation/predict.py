"""From rows to answers: by a margin and its threshold, or by free decoding."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minimal_ccd.decode import outcomes
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.text import free_answers
from minimal_ccd.metrics import UNKNOWN, Array, Indices
from minimal_ccd.tabular.evaluation.margins import Key, Scores, encode_row, fused_contexts, score
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.methods.thresholds import Thresholds
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.task.dataset import Row


class Predictions(NamedTuple):
    outcomes: Indices  # UNKNOWN for a free answer that could not be parsed.
    answers: Indices
    scores: Scores


def predict(
    backend: Backend,
    scorers: Mapping[Key, Scorer],
    thresholds: Mapping[Key, Thresholds],
    rows: Sequence[Row],
    stage: str,
) -> dict[Key, Predictions]:
    scores = score(backend, scorers, rows, stage)
    return {key: cut(own, thresholds[key].of_rows(rows)) for key, own in scores.items()}


def cut(scores: Scores, thresholds: Array) -> Predictions:
    """The threshold picks the outcome, and the answer is that outcome's best."""
    given = outcomes(scores.margin, thresholds)
    return Predictions(given, answers_of(given, scores.best), scores)


def answers_of(given: Indices, best: Array) -> Indices:
    """Outcomes [..., N] and each row's best answers [N, 2] -> answers [..., N]."""
    return np.where(given == UNKNOWN, UNKNOWN, best[np.arange(len(best)), given]).astype(int)


def predict_freely(
    backend: Backend, name: str, scorer: Scorer, rows: Sequence[Row], max_tokens: int
) -> Predictions:
    """There is no margin, and α and β are the means over the steps."""

    def on_progress(share: float) -> None:
        backend.progress(f"Decoding {name}", round(share * len(rows)), len(rows))

    jobs = []
    for row in rows:
        questions = (question._replace(answers=()) for question in scorer.questions(row))
        prompts = tuple(encode_row(backend, each, row.number, max_tokens) for each in questions)
        jobs.append(fused_contexts(name, scorer, prompts))
    texts, alpha, beta = zip(*free_answers(backend, jobs, max_tokens, on_progress), strict=True)
    task, nothing = scorer.settings.task, np.full(len(rows), np.nan)
    parsed = np.array([parse_answer(text, task.answers) for text in texts])
    best = np.column_stack([parsed, parsed])
    scores = Scores(nothing, np.array(alpha), np.array(beta), nothing, best, nothing, nothing)
    return Predictions(np.array([*task.outcomes, UNKNOWN])[parsed], parsed, scores)


def parse_answer(text: str, choices: Sequence[str]) -> int:
    """The answer that the text gives. UNKNOWN if it gives none, or several."""
    folded = list(map(fold, choices))
    # The longer first, so that "not approved" is not read as "approved".
    pattern = "|".join(map(re.escape, sorted(folded, key=len, reverse=True)))
    found = set(re.findall(rf"(?<!\w)(?:{pattern})(?!\w)", fold(text)))
    return folded.index(found.pop()) if len(found) == 1 else UNKNOWN
