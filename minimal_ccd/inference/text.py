"""Free decoding and perplexity for many prompts, each computed once and then cached."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from minimal_ccd import decode
from minimal_ccd.inference.backend import Backend, Job, Values, shares_depend_on
from minimal_ccd.inference.sequences import Contexts


class FreeAnswer(NamedTuple):
    text: str
    alpha: float  # The mean over the steps.
    beta: float


def free_answers(
    backend: Backend,
    jobs: Sequence[Contexts],
    max_tokens: int,
    on_progress: Callable[[float], None],
) -> list[FreeAnswer]:
    tokenizer = backend.model.tokenizer
    stops = sorted(tokenizer.stop_ids)

    def compute(job: Contexts) -> FreeAnswer:
        steps = decode.generate(backend.transformer, job.prompts, job.fusion, stops, max_tokens)
        tokens, alphas, betas = zip(*((t, f.alpha, f.beta) for t, f in steps), strict=True)
        alpha, beta = (sum(map(float, values)) / len(tokens) for values in (alphas, betas))
        return FreeAnswer(tokenizer.decode(tokens), alpha, beta)

    def key(job: Contexts) -> bytes:
        prompts = list(map(shares_depend_on, job.prompts))
        return backend.key("generation", job.fusion_name, max_tokens, stops, prompts)

    keys = list(map(key, jobs))
    not_cached = {key for key, job in zip(keys, jobs, strict=True) if not job.is_cached}
    values = _one_by_one(backend, keys, jobs, compute, on_progress, not_cached)
    return [FreeAnswer(*value) for value in values]


def perplexities(backend: Backend, sentences: Sequence[str]) -> list[float]:
    """Of each sentence alone, over every token that has one before it."""
    transformer, vocabulary = backend.transformer, backend.model.tokenizer.vocabulary
    sequences = [
        vocabulary.start_ids + [token.id for token in vocabulary.encode(text, [(0, len(text))])]
        for text in sentences
    ]

    @torch.inference_mode()
    def compute(ids: list[int]) -> float:
        if len(ids) < 2:
            return math.inf
        tokens, real = decode.pad_left([ids], transformer.device)
        output = decode.prefill(transformer, tokens, real, rows=range(len(ids) - 1))
        logits = transformer.logits(output.hidden[0])
        return float(torch.nn.functional.cross_entropy(logits, tokens[0, 1:]).exp())

    def on_progress(share: float) -> None:
        backend.progress("Ranking sentences", round(share * len(sentences)), len(sentences))

    keys = [backend.key("perplexity", ids) for ids in sequences]
    return _one_by_one(backend, keys, sequences, compute, on_progress)


def _one_by_one(
    backend: Backend,
    keys: Sequence[bytes],
    jobs: Sequence[Job],
    compute: Callable[[Job], object],
    on_progress: Callable[[float], None],
    not_cached: Collection[bytes] = (),
) -> list[Any]:
    def each(missing: dict[bytes, Job]) -> Iterator[Values]:
        for key, job in missing.items():
            yield {key: json.dumps(compute(job)).encode()}

    values = backend.fetch(dict(zip(keys, jobs, strict=True)), each, on_progress, not_cached)
    return [json.loads(values[key]) for key in keys]
