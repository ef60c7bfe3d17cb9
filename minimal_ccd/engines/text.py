"""Free decoding and perplexity for many prompts, each computed once and then cached."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from minimal_ccd import decode
from minimal_ccd.engines import generation
from minimal_ccd.engines.backend import Backend, Values, shares_depend_on
from minimal_ccd.engines.sequences import Contexts

_TOKENS_AT_ONCE = 256  # For perplexity, where each has the whole vocabulary's logits.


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

    def steps_of(job: Contexts) -> generation.Steps:
        steps = decode.generate(backend.transformer, job.prompts, job.fusion, stops, max_tokens)
        return [(token, float(fused.alpha), float(fused.beta)) for token, fused in steps]

    def value(steps: generation.Steps) -> bytes:
        tokens, alphas, betas = zip(*steps, strict=True)
        means = sum(alphas) / len(steps), sum(betas) / len(steps)
        return json.dumps(FreeAnswer(tokenizer.decode(tokens), *means)).encode()

    def compute(missing: dict[bytes, Contexts]) -> Iterator[Values]:
        groups: Iterator[dict[Contexts, generation.Steps]]
        if backend.engine == "fast":
            groups = generation.generate(
                backend.transformer, [*missing.values()], stops, max_tokens
            )
        else:
            groups = ({job: steps_of(job)} for job in missing.values())
        for group in groups:
            yield {key(job): value(steps) for job, steps in group.items()}

    def key(job: Contexts) -> bytes:
        prompts = list(map(shares_depend_on, job.prompts))
        return backend.key("generation", job.fusion_name, max_tokens, stops, prompts)

    keys = list(map(key, jobs))
    not_cached = {key for key, job in zip(keys, jobs, strict=True) if not job.is_cached}
    values = backend.fetch(dict(zip(keys, jobs, strict=True)), compute, on_progress, not_cached)
    return [FreeAnswer(*json.loads(values[key])) for key in keys]


def perplexities(backend: Backend, sentences: Sequence[str]) -> list[float]:
    """Of each sentence alone, over every token that has one before it."""
    transformer, vocabulary = backend.transformer, backend.model.tokenizer.vocabulary
    sequences = [
        vocabulary.start_ids + [token.id for token in vocabulary.encode(text, [(0, len(text))])]
        for text in sentences
    ]

    @torch.inference_mode()
    def of_batch(batch: list[list[int]]) -> list[float]:
        tokens, real = decode.pad_left(batch, transformer.device)
        hidden = decode.prefill(transformer, tokens, real, range(tokens.shape[1])).hidden
        logits, counted = transformer.logits(hidden[:, :-1]), real[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
        means = losses.where(counted, 0).sum(1) / counted.sum(1)
        return means.exp().nan_to_num(math.inf, math.inf).tolist()  # A lone token has none.

    def compute(missing: dict[bytes, list[int]]) -> Iterator[Values]:
        keys, size = list(missing), max(1, _TOKENS_AT_ONCE // max(map(len, sequences)))
        for batch in (keys[first : first + size] for first in range(0, len(keys), size)):
            results = of_batch([missing[key] for key in batch])
            yield {key: json.dumps(each).encode() for key, each in zip(batch, results, strict=True)}

    def on_progress(share: float) -> None:
        backend.progress("Ranking sentences", round(share * len(sentences)), len(sentences))

    keys = [backend.key("perplexity", ids) for ids in sequences]
    values = backend.fetch(dict(zip(keys, sequences, strict=True)), compute, on_progress)
    return [json.loads(values[key]) for key in keys]
