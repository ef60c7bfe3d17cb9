"""`decode.sequence_scores` for many rows and fusions, which share their forward passes.

Every step needs the logits of the whole vocabulary. Those are too large to keep, so the cache holds
each fusion's finished scores.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import ccd, decode
from minimal_ccd.ask.model import Model
from minimal_ccd.engines import fast
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.outputs import AnswerOutputs
from minimal_ccd.engines.work import (
    Job,
    Jobs,
    Part,
    Values,
    Work,
    fused_after,
    outputs_of,
    shares_depend_on,
)
from minimal_ccd.prompt import Ids, Prompt
from minimal_ccd.transformer import Transformer


@dataclass(frozen=True)
class SequenceScores(Work):
    keys: dict[Job, bytes]
    first_steps: AnswerOutputs  # The fast engine meets these on its way, so it stores them too.

    @classmethod
    def of(cls, backend: Backend, jobs: Iterable[Job]) -> Self:
        keys = {}
        # Neighbours then have the same tokens, and differ in their fusion.
        for job in sorted(jobs, key=lambda job: job.token_ids):
            prompts = [(*shares_depend_on(prompt), prompt.answers) for prompt in job.prompts]
            keys[job] = backend.key("sequence", job.fusion_name, prompts)
        return cls({key: job for job, key in keys.items()}, keys, AnswerOutputs.of(backend, keys))

    def compute_plainly(self, model: Model, jobs: Jobs) -> Iterator[Part]:
        start = lru_cache(1)(lambda sequences: cache(model.start(sequences)))
        for count, (key, job) in enumerate(jobs.items(), 1):
            yield {key: _scores(job, fused_after(job, start(job.token_ids)))}, count / len(jobs)

    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        prompts = {prompt for job in jobs.values() for prompt in job.prompts}
        first_steps = self.first_steps.by_tokens({self.first_steps.keys[each] for each in prompts})
        waiting = defaultdict[Ids, list[Prompt]](list)
        for prompt in prompts:
            for written in _starts(prompt.answers):
                waiting[prompt.token_ids + written].append(prompt)

        hidden, shares = dict[Ids, Tensor](), dict[tuple[Prompt, Ids], Tensor]()
        for lasts in fast.forward(model, waiting):
            for ids, last in lasts.items():
                hidden[ids] = last.hidden
                no_logits = decode.NextToken(torch.empty(1, 0), [last.attention])
                for prompt in waiting[ids]:
                    [shares[prompt, ids]] = outputs_of([prompt], no_logits).shares
            yield self.first_steps.values(model, first_steps, lasts), len(hidden) / len(waiting)

        @lru_cache(1)
        def logits(sequences: tuple[Ids, ...], answers: tuple[Ids, ...]) -> dict[Ids, Tensor]:
            starts = _starts(answers)
            steps = [torch.stack([hidden[ids + each] for ids in sequences]) for each in starts]
            every = decode.check_finite(model.logits(torch.stack(steps)).cpu())
            return dict(zip(starts, every, strict=True))

        def after(job: Job, written: Ids) -> ccd.Fused:
            own = [shares[prompt, prompt.token_ids + written] for prompt in job.prompts]
            by_start = logits(job.token_ids, job.prompts[0].answers)
            return job.fusion(by_start[written], torch.stack(own))

        if jobs:
            yield {key: _scores(job, partial(after, job)) for key, job in jobs.items()}, 1.0

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        """The errors of an answer's tokens add up as independent ones do."""
        steps = max(map(len, job.prompts[0].answers))
        return float(np.abs(np.subtract(json.loads(value), json.loads(plain))).max() / steps**0.5)

    def scores(self, values: Values, job: Job) -> Tensor:
        return torch.tensor(json.loads(values[self.keys[job]]), dtype=torch.float64)


def _scores(job: Job, after: decode.FusedAfter) -> bytes:
    return json.dumps(decode.sequence_scores(job.prompts[0].answers, after).tolist()).encode()


def _starts(answers: Sequence[Ids]) -> list[Ids]:
    """What precedes each token of each answer."""
    return list(dict.fromkeys(ids[:i] for ids in answers for i in range(len(ids))))
