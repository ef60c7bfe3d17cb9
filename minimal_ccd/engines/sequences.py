"""`decode.sequence_scores` for many rows and fusions, which share their forward passes.

Every step needs the logits of the whole vocabulary. Those are too large to keep, so the cache holds
each fusion's finished scores.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from minimal_ccd import decode
from minimal_ccd.engines import outputs
from minimal_ccd.engines.backend import Backend, Values, shares_depend_on
from minimal_ccd.model.checks import check_finite, check_tokens
from minimal_ccd.prompt import Ids, Prompt


class Contexts(NamedTuple):
    """One row's contexts, and how to fuse them at each step."""

    prompts: tuple[Prompt, ...]
    fusion: decode.Fusion
    fusion_name: object  # Stands for the fusion in a cache key.
    is_cached: bool = True


def sequence_scores(
    backend: Backend, jobs: Sequence[Contexts], on_progress: Callable[[float], None]
) -> dict[Contexts, Tensor]:
    def key(job: Contexts) -> bytes:
        prompts = [(*shares_depend_on(prompt), prompt.answers) for prompt in job.prompts]
        return backend.key("sequence", job.fusion_name, prompts)

    keys = {job: key(job) for job in jobs}
    values = backend.fetch(
        {key: job for job, key in keys.items()},
        partial(_compute, backend),
        on_progress,
        not_cached={key for job, key in keys.items() if not job.is_cached},
    )
    return {job: torch.tensor(json.loads(values[keys[job]]), dtype=torch.float64) for job in jobs}


def _compute(backend: Backend, jobs: dict[bytes, Contexts]) -> Iterator[Values]:
    batches: dict[tuple[Ids, ...], None] = {}
    waiting: dict[Ids, set[Prompt]] = defaultdict(set)
    for job in sorted(jobs.values(), key=lambda job: -len(job.prompts)):
        for start in _starts(job.prompts[0].answers):
            batches[tuple(prompt.token_ids + start for prompt in job.prompts)] = None
            for prompt in job.prompts:
                waiting[prompt.token_ids + start].add(prompt)
    for ids in waiting:
        check_tokens(backend.transformer.config, ids, "A prompt with its answer")

    hidden: dict[Ids, Tensor] = {}
    shares: dict[tuple[Prompt, Ids], Tensor] = {}
    for lasts in backend.forward(list(batches)):
        first_steps = {}  # These are the outputs of first-token scoring, so we cache them too.
        for ids, last in lasts.items():
            hidden[ids] = last.hidden
            for prompt in waiting[ids]:
                start = ids[len(prompt.token_ids) :]
                shares[prompt, start] = decode.sensitive_share(prompt, last.attention)
                if not start:
                    first_steps[outputs.cache_key(backend, prompt)] = prompt
        yield outputs.cache_values(backend, first_steps, lasts)

    @lru_cache(1)  # Neighbouring jobs have the same tokens, and differ in their fusion.
    @torch.inference_mode()
    def logits(contexts: tuple[Ids, ...], answers: tuple[Ids, ...]) -> dict[Ids, Tensor]:
        starts = _starts(answers)
        steps = [torch.stack([hidden[ids + start] for ids in contexts]) for start in starts]
        every = check_finite(backend.transformer.logits(torch.stack(steps)).cpu())
        return dict(zip(starts, every, strict=True))

    def outputs_after(prompts: tuple[Prompt, ...], start: Ids) -> decode.Outputs:
        return decode.Outputs(
            logits(tuple(prompt.token_ids for prompt in prompts), prompts[0].answers)[start],
            torch.stack([shares[prompt, start] for prompt in prompts]),
        )

    def scores(job: Contexts) -> bytes:
        after = partial(outputs_after, job.prompts)
        result = decode.sequence_scores(job.prompts[0].answers, after, job.fusion)
        return json.dumps(result.tolist()).encode()

    order = sorted(jobs, key=lambda key: [prompt.token_ids for prompt in jobs[key].prompts])
    yield {key: scores(jobs[key]) for key in order}


def _starts(answers: Sequence[Ids]) -> list[Ids]:
    """What precedes each token of each answer."""
    return list(dict.fromkeys(ids[:i] for ids in answers for i in range(len(ids))))
