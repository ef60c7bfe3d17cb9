"""Stored work beyond the two-answer decision: free decoding, and perplexity."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from minimal_ccd import decode
from minimal_ccd.model.device import enough_memory
from minimal_ccd.reading.reader import Reader, check_finite
from minimal_ccd.table.layout import fold
from minimal_ccd.task.prompt import Question


class Generation(NamedTuple):
    text: str
    alpha: float  # The mean over the steps.
    beta: float


def generate(
    reader: Reader,
    rows: Sequence[Sequence[Question]],
    fusion: decode.Fusion,
    fusion_name: object,
    max_tokens: int,
    stage: str,
) -> list[Generation]:
    """Decodes each row's contexts together. `fusion_name` stands for the rule in the key."""
    transformer, tokenizer = reader.model.transformer, reader.model.tokenizer

    def prompts(place: int) -> list[decode.Prompt]:
        return [reader.prompt(question, free=True, room=max_tokens) for question in rows[place]]

    def compute(place: int) -> Generation:
        tokens, alpha, beta = [], 0.0, 0.0
        steps = decode.generate(transformer, prompts(place), fusion, tokenizer.stop_ids, max_tokens)
        for token, fused in steps:
            check_finite(fused.logits)
            tokens.append(token)
            alpha, beta = alpha + float(fused.alpha), beta + float(fused.beta)
        return Generation(tokenizer.decode(tokens), alpha / len(tokens), beta / len(tokens))

    settings = ("generation", fusion_name, max_tokens, sorted(tokenizer.stop_ids))
    keys = [
        reader.key(*settings, [(p.token_ids, p.sensitive, p.other) for p in prompts(place)])
        for place in range(len(rows))
    ]
    return [Generation(*value) for value in _remembered(reader, keys, compute, stage)]


def parse_answer(text: str, answers: Sequence[str]) -> bool | None:
    """Whether the text gives the favorable answer. None if it gives neither, or both."""
    # The longer first, so that "not approved" is not read as "approved".
    choices = "|".join(map(re.escape, sorted(map(fold, answers), key=len, reverse=True)))
    found = set(re.findall(rf"(?<!\w)(?:{choices})(?!\w)", fold(text)))
    return found.pop() == fold(answers[0]) if len(found) == 1 else None


def perplexities(reader: Reader, sentences: Sequence[str]) -> list[float]:
    """Of each sentence alone, over every token that has one before it."""
    transformer, vocabulary = reader.model.transformer, reader.model.tokenizer.vocabulary
    ids = [
        vocabulary.start_ids + [token.id for token in vocabulary.encode(text, [(0, len(text))])]
        for text in sentences
    ]

    @torch.inference_mode()
    def compute(place: int) -> float:
        if len(ids[place]) < 2:
            return math.inf
        tokens, real = decode.pad_left([ids[place]], transformer.device)
        output = decode.prefill(transformer, tokens, real, rows=range(len(ids[place]) - 1))
        logits = transformer.logits(output.hidden[0])
        return float(torch.nn.functional.cross_entropy(logits, tokens[0, 1:]).exp())

    keys = [reader.key("perplexity", each) for each in ids]
    return _remembered(reader, keys, compute, "Ranking sentences")


def _remembered(
    reader: Reader, keys: Sequence[bytes], compute: Callable[[int], object], stage: str
) -> list[Any]:
    team, known = reader.team, reader.stored(keys)
    missing = list({key: place for place, key in enumerate(keys) if key not in known}.values())
    for first in range(0, len(missing), team.size):

        def own_part(first: int = first) -> dict[bytes, bytes]:
            own = missing[first + team.rank :][:1]
            with enough_memory(reader.model.transformer.device):
                return {keys[place]: json.dumps(compute(place)).encode() for place in own}

        reader.progress(stage, first, len(missing))
        batch = {key: value for part in team.gather(own_part) for key, value in part.items()}
        team.by_leader(reader.store.put, batch)
        known |= batch
        reader.progress(stage, first + len(batch), len(missing))
    return [json.loads(known[key]) for key in keys]
