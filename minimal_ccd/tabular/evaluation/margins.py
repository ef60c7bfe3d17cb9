"""From rows to α, β and margins, for several scorers at once so that they share model outputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import decode
from minimal_ccd.decode import Outputs
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.outputs import answer_outputs
from minimal_ccd.engines.sequences import Contexts, sequence_scores
from minimal_ccd.metrics import Array
from minimal_ccd.prompt import Prompt, Question
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.task.dataset import Row

Key = TypeVar("Key", bound=Hashable)
Prompts = list[tuple[Prompt, ...]]  # Each row's contexts.

# Rows are scored a window at a time, so that memory does not grow with the table.
_WINDOW_PROMPTS = 4096
_LEAST_WINDOW_ROWS = 32


class Scores(NamedTuple):
    """One value for each row. NaN where a method has no such value."""

    margin: Array
    alpha: Array
    beta: Array
    sensitive_share: Array  # The mean r_S over the contexts and L.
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
        windows.append(_score(backend, scorers, window, partial(on_progress, first, len(window))))
    back = np.argsort(order)
    columns = {key: zip(*(window[key] for window in windows), strict=True) for key in scorers}
    return {key: Scores(*(np.concatenate(c)[back] for c in own)) for key, own in columns.items()}


def _score(
    backend: Backend,
    scorers: Mapping[Key, Scorer],
    rows: Sequence[Row],
    on_progress: Callable[[float], None],
) -> dict[Key, Scores]:
    encode = cache(partial(encode_row, backend))
    prompts = {
        key: [tuple(encode(question, row.number) for question in s.questions(row)) for row in rows]
        for key, s in scorers.items()
    }
    whole = {key: s for key, s in scorers.items() if s.settings.choices.scoring == "sequence"}
    sequences = _score_sequences(backend, whole, prompts, on_progress) if whole else {}
    batches = [batch for own in prompts.values() for batch in own]
    outputs_of = answer_outputs(backend, batches, (lambda _: None) if whole else on_progress)

    results = {}
    for key, scorer in scorers.items():
        outputs, favorable = outputs_of(prompts[key]), scorer.settings.task.favorable_answers
        fusion = scorer.fusion_of_rows(rows) if scorer.fusion_of_rows else scorer.fusion
        scores, alpha, beta = decode.decide(outputs, fusion)
        if key in sequences and scorer.is_stepwise:
            scores = sequences[key][0]
        elif key in sequences:
            outputs = Outputs(sequences[key], outputs.shares)
            scores = decode.decide(outputs, fusion).scores
        share = outputs.shares[..., list(scorer.settings.layers)].mean(dim=(0, -1))
        margin, best = decode.margin(scores, favorable), decode.best_answers(scores, favorable)
        values = margin, alpha, beta, share, best, scores, outputs.logits.transpose(0, 1)
        results[key] = Scores(*(each.double().numpy() for each in values))
    return results


def _score_sequences(
    backend: Backend,
    scorers: Mapping[Key, Scorer],
    prompts: Mapping[Key, Prompts],
    on_progress: Callable[[float], None],
) -> dict[Key, Tensor]:
    """The answers' scores: [1, N, A] for a stepwise fusion, or else each context's, [C, N, A]."""

    def jobs(key: Key, contexts: tuple[Prompt, ...]) -> list[Contexts]:
        if scorers[key].is_stepwise:
            return [fused_contexts(key, scorers[key], contexts)]
        return [Contexts((prompt,), decode.mean_logits, "plain") for prompt in contexts]

    table = {key: [jobs(key, contexts) for contexts in prompts[key]] for key in scorers}
    every = [job for rows in table.values() for row in rows for job in row]
    found = sequence_scores(backend, every, on_progress)
    return {
        key: torch.stack([torch.stack([found[job] for job in row]) for row in rows], dim=1)
        for key, rows in table.items()
    }


def fused_contexts(key: Hashable, scorer: Scorer, prompts: tuple[Prompt, ...]) -> Contexts:
    """In the cache, a fusion goes by its method's name, L, and any sign of β but the default."""
    sign = scorer.settings.choices.beta_sign
    name = (key, scorer.settings.layers, *([] if sign == "plus" else [sign]))
    return Contexts(prompts, scorer.fusion, name, scorer.is_cached)


def encode_row(backend: Backend, question: Question, number: int, room: int = 0) -> Prompt:
    return backend.encode(question, f"Row {number}", room)


def check_lengths(backend: Backend, scorers: Sequence[Scorer], rows: Sequence[Row]) -> None:
    """Tries the longest row first, so that a refusal does not wait for hours of scoring."""
    longest = max(rows, key=lambda row: len("".join(row.values).encode(errors="replace")))
    for question in {question for scorer in scorers for question in scorer.questions(longest)}:
        encode_row(backend, question, longest.number)
