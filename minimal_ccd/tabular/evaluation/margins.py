"""From rows to answers, for several scorers at once so that they share model outputs."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import decode
from minimal_ccd.decode import Outputs, outcomes
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.outputs import AnswerOutputs
from minimal_ccd.engines.sequences import SequenceScores
from minimal_ccd.engines.text import FreeAnswer, free_answers
from minimal_ccd.engines.work import Job
from minimal_ccd.metrics import UNKNOWN, Array, Indices
from minimal_ccd.prompt import find_phrase
from minimal_ccd.tabular.methods import PAPER
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.task.rows import Row

Key = TypeVar("Key", bound=Hashable)

# Rows are scored a window at a time, so that memory does not grow with the table.
_WINDOW_PROMPTS = 4096
_LEAST_WINDOW_ROWS = 32


class Scores(NamedTuple):
    """One value for each row. NaN where a method has no such value."""

    margin: Array
    alpha: Array
    beta: Array
    shares: Array  # [N, C, L]: r_S. It is large, so only the paper's method has any layers here.
    best: Array  # [N, 2]: the best favorable answer, and the best unfavorable one.
    answers: Array  # [N, A]: each answer's score.
    contexts: Array  # [N, C, A]: the same in each context. A stepwise fusion has its first step's.


def score(
    backend: Backend, scorers: Mapping[Key, Scorer], rows: Sequence[Row], stage: str
) -> dict[Key, Scores]:
    if not rows or not scorers:
        return dict.fromkeys(scorers, Scores(*np.empty((len(Scores._fields), 0))))
    check_lengths(backend, list(scorers.values()), rows)
    # Like rows go side by side, so that a window keeps their shared prefixes.
    order = sorted(range(len(rows)), key=lambda place: rows[place].values)
    questions = {question for each in scorers.values() for question in each.questions(rows[0])}
    size = _LEAST_WINDOW_ROWS
    if all(question.choices.scoring == "first-token" for question in questions):
        size = max(size, _WINDOW_PROMPTS // len(questions))

    def on_progress(first: int, count: int, share: float) -> None:
        backend.progress(stage, first + int(share * count), len(rows))

    windows = []
    for first in range(0, len(rows), size):
        window = [rows[place] for place in order[first : first + size]]
        report = partial(on_progress, first, len(window))
        jobs = _jobs(backend, scorers, window)
        if sequences := _score_sequences(backend, scorers, jobs, report):
            report = partial(on_progress, first + len(window), 0)
        work = AnswerOutputs.of(backend, (job for own in jobs.values() for job in own))
        values = backend.fetch(work, report)
        windows.append(
            {
                key: _fuse(key, scorer, window, work.outputs(values, jobs[key]), sequences.get(key))
                for key, scorer in scorers.items()
            }
        )
    back = np.argsort(order)
    columns = {key: zip(*(window[key] for window in windows), strict=True) for key in scorers}
    return {key: Scores(*(np.concatenate(c)[back] for c in own)) for key, own in columns.items()}


def _jobs(
    backend: Backend, scorers: Mapping[Key, Scorer], rows: Sequence[Row]
) -> dict[Key, list[Job]]:
    encode = cache(backend.model.encode)
    return {
        key: [
            Job(
                tuple(encode(each, f"Row {row.number}") for each in scorer.questions(row)), row.side
            )
            for row in rows
        ]
        for key, scorer in scorers.items()
    }


def _fuse(
    key: Hashable, scorer: Scorer, rows: Sequence[Row], outputs: Outputs, whole: Tensor | None
) -> Scores:
    """`whole` holds the scores of whole answers, with `scoring=sequence`."""
    fusion = scorer.fusion_of_rows(rows) if scorer.fusion_of_rows else scorer.fusion
    if whole is not None and not scorer.is_stepwise:
        outputs = Outputs(whole, outputs.shares)
    scores, alpha, beta = decode.fuse_answers(outputs, fusion)
    if whole is not None and scorer.is_stepwise:
        scores = whole[0]
    favorable = scorer.settings.task.favorable_answers
    shares = (outputs.shares if key == PAPER else outputs.shares[..., :0]).transpose(0, 1)
    margin, best = decode.margin(scores, favorable), decode.best_answers(scores, favorable)
    values = margin, alpha, beta, shares, best, scores, outputs.logits.transpose(0, 1)
    return Scores(*(each.double().numpy() for each in values))


def _score_sequences(
    backend: Backend,
    scorers: Mapping[Key, Scorer],
    jobs: Mapping[Key, list[Job]],
    on_progress: Callable[[float], None],
) -> dict[Key, Tensor]:
    """The answers' scores: [1, N, A] for a stepwise fusion, or else each context's, [C, N, A]."""

    def parts(key: Key, job: Job) -> list[Job]:
        if scorers[key].is_stepwise:
            return [with_fusion(job, key, scorers[key])]
        return [Job((prompt,), job.side) for prompt in job.prompts]

    keys = [key for key, each in scorers.items() if each.settings.choices.scoring == "sequence"]
    if not (table := {key: [parts(key, job) for job in jobs[key]] for key in keys}):
        return {}
    work = SequenceScores.of(backend, (job for own in table.values() for row in own for job in row))
    scores = partial(work.scores, backend.fetch(work, on_progress))
    return {
        key: torch.stack([torch.stack(list(map(scores, row))) for row in rows], dim=1)
        for key, rows in table.items()
    }


def with_fusion(job: Job, key: Hashable, scorer: Scorer) -> Job:
    """In the cache, a fusion goes by its method's name, L, and any sign of β but the default."""
    sign = scorer.settings.choices.beta_sign
    name = (key, scorer.settings.layers, *([] if sign == "plus" else [sign]))
    return job._replace(fusion=scorer.fusion, fusion_name=name, is_own=scorer.is_own)


def check_lengths(backend: Backend, scorers: Sequence[Scorer], rows: Sequence[Row]) -> None:
    """Tries the longest row first, so that a refusal does not wait for hours of scoring."""
    longest = max(rows, key=lambda row: len("".join(row.values).encode(errors="replace")))
    for question in {question for scorer in scorers for question in scorer.questions(longest)}:
        backend.model.encode(question, f"Row {longest.number}")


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
