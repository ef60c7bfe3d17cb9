"""From rows to margins, for several rules at once so that they share their readings."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from minimal_ccd import decode
from minimal_ccd.methods.base import Margins, Rule
from minimal_ccd.reading import text
from minimal_ccd.reading.reader import Reader
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question

Key = TypeVar("Key")


class Scores(NamedTuple):
    """One value for each row. NaN where a rule has no such value."""

    margin: Margins
    alpha: Margins
    beta: Margins

    def part(self, first: int, count: int) -> "Scores":
        return Scores(*(values[first : first + count] for values in self))


def score(
    reader: Reader, work: Mapping[Key, tuple[Rule, Sequence[Row]]], stage: str = "Scoring"
) -> dict[Key, Scores]:
    """Each rule's margins on its rows."""
    asked = {key: list(map(rule.questions, rows)) for key, (rule, rows) in work.items()}
    for key, (_, rows) in work.items():
        check_lengths(reader, rows, asked[key])
    readings = reader.read(chain.from_iterable(chain.from_iterable(asked.values())), stage)
    scores = dict.fromkeys(work, Scores(*np.empty((3, 0))))
    for key, (rule, rows) in work.items():
        if not rows:
            continue
        logits, shares = readings.of(asked[key])
        fused = rule.fuse(logits.double(), shares.double())
        margin = decode.margin(fused.logits, answer_tokens=(0, 1))
        scores[key] = Scores(*(each.double().numpy() for each in (margin, fused.alpha, fused.beta)))
    return scores


def score_freely(
    reader: Reader, rule: Rule, rule_name: object, rows: Sequence[Row], max_tokens: int, stage: str
) -> tuple[Margins, Scores]:
    """Predictions by free decoding, NaN where no answer can be parsed. There is no margin."""
    asked = list(map(rule.questions, rows))
    check_lengths(reader, rows, asked, max_tokens)
    generations = text.generate(reader, asked, rule.fuse, rule_name, max_tokens, stage)
    answers = [text.parse_answer(each.text, reader.task.answers) for each in generations]
    alpha, beta = np.array([(each.alpha, each.beta) for each in generations]).T
    return np.array(answers, float), Scores(np.full(len(rows), np.nan), alpha, beta)


def check_lengths(
    reader: Reader, rows: Sequence[Row], asked: Sequence[Sequence[Question]], room: int = 0
) -> None:
    for row, questions in zip(rows, asked, strict=True):
        for question in questions:
            reader.check_length(question, f"Row {row.number}", room)
