"""From rows to answers: by a margin and its threshold, or by free decoding."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minimal_ccd.decode import outcomes
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.text import FreeAnswer, free_answers
from minimal_ccd.engines.work import Job
from minimal_ccd.metrics import UNKNOWN, Array, Indices
from minimal_ccd.prompt import find_phrase
from minimal_ccd.tabular.evaluation.margins import Scores, with_fusion
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.task.dataset import Row


class Predictions(NamedTuple):
    outcomes: Indices  # UNKNOWN for a free answer that could not be parsed.
    answers: Indices
    scores: Scores


def cut(scores: Scores, thresholds: Array) -> Predictions:
    """The threshold picks the outcome, and the answer is that outcome's best."""
    given = outcomes(scores.margin, thresholds)
    return Predictions(given, answers_of(given, scores.best), scores)


def answers_of(given: Indices, best: Array) -> Indices:
    """Outcomes [..., N] and each row's best answers [N, 2] -> answers [..., N]."""
    return np.where(given == UNKNOWN, UNKNOWN, best[np.arange(len(best)), given]).astype(int)


def write_freely(
    backend: Backend, name: str, scorer: Scorer, rows: Sequence[Row], max_tokens: int
) -> list[FreeAnswer]:
    def on_progress(share: float) -> None:
        backend.progress(f"Decoding {name}", round(share * len(rows)), len(rows))

    jobs = []
    for row in rows:
        questions = (question._replace(answers=()) for question in scorer.questions(row))
        prompts = (
            backend.model.encode(each, f"Row {row.number}", max_tokens) for each in questions
        )
        jobs.append(with_fusion(Job(tuple(prompts), row.side), name, scorer))
    return free_answers(backend, jobs, max_tokens, on_progress)


def predict_freely(
    backend: Backend, name: str, scorer: Scorer, rows: Sequence[Row], max_tokens: int
) -> Predictions:
    """There is no margin, and α and β are the means over the steps."""
    written = write_freely(backend, name, scorer, rows, max_tokens)
    texts, alpha, beta, *_ = zip(*written, strict=True)
    task, nothing = scorer.settings.task, np.full(len(rows), np.nan)
    parsed = np.array([parse_answer(text, task.answers) for text in texts])
    best = np.column_stack([parsed, parsed])
    scores = Scores(nothing, np.array(alpha), np.array(beta), nothing, best, nothing, nothing)
    return Predictions(np.array([*task.outcomes, UNKNOWN])[parsed], parsed, scores)


def parse_answer(text: str, choices: Sequence[str]) -> int:
    """The answer that the text opens with, or gives in brackets as it was asked to.

    UNKNOWN if there is none, or several. Elsewhere an answer's words may be denied or mean
    something else, and no rule could tell that in every language.
    """
    text, folded = fold(text), list(map(fold, choices))
    found = {each for each in folded if re.search(rf"\[ ?{re.escape(each)} ?\]", text)}
    opening = next((place for place, character in enumerate(text) if character.isalnum()), 0)
    # The first and then the longest, so that "approved in part" is not read as "approved".
    spans = sorted((start, -end) for each in folded for start, end in find_phrase(text, each))
    if spans and spans[0][0] <= opening:
        start, end = spans[0][0], -spans[0][1]
        clause = re.split("[,.;:!?。]", text[end:])[0]  # As in "yes or no".
        found |= {text[start:end], *(each for each in folded if find_phrase(clause, each))}
    return folded.index(found.pop()) if len(found) == 1 else UNKNOWN
