"""What a backend can be asked for. Each kind of work has two ways to its jobs' values.

`compute_plainly` goes row by row, as `decide` and `generate` do, and `compute_fast` by the fast
engine. `error` is how far a value lies from the plain one, in units like those of a logit. A
value's key is all the input that it depends on, as JSON. docs/formats.md describes the values.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ask.model import Model
from ..prompt import DEFAULTS, Ids, Prompt, shared_length
from ..transformer import Transformer
from . import fast, generation
from .jobs import Job, Written, replaying

Jobs = dict[str, Job]  # By the key of each value that is wanted.
Values = dict[str, bytes]
Part = tuple[Values, float]  # The values that are ready, and the share of the work that is done.

_SHARE_WEIGHT = 8  # Rounding moves a logit about this much more than it moves r_S in proportion.
_VOCABULARIES_AT_ONCE = 128


class AnswerOutputs:
    """Each prompt's r_S and answers' logits, from which any method and L need no forward pass."""

    def __init__(self, model: Model, jobs: Iterable[Job]) -> None:
        self.model, self.jobs, self.keys = model, Jobs(), dict[Prompt, str]()
        self._dtype = "<f8" if model.dtype == torch.float64 else "<f4"
        # The longest first, so that BASE runs in the four-way batch and not in one of its own.
        for job in sorted(jobs, key=lambda job: -len(job.prompts)):
            for prompt in (prompt for prompt in job.prompts if prompt not in self.keys):
                self.keys[prompt] = json.dumps([*_inputs(prompt), prompt.answer_tokens])
                self.jobs.setdefault(self.keys[prompt], job)

    def compute_plainly(self, jobs: Jobs) -> Iterator[Part]:
        distinct = {id(job): job for job in jobs.values()}.values()
        for count, job in enumerate(distinct, 1):
            outputs = self.model.engine()(job.prompts, ())
            found = map(self._value, job.answer_logits(outputs), outputs.shares)
            values = dict(zip(map(self.keys.__getitem__, job.prompts), found, strict=True))
            yield {key: values[key] for key in values if key in jobs}, count / len(distinct)

    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        waiting, count = defaultdict[Ids, list[Prompt]](list), 0
        for prompt in (prompt for prompt, key in self.keys.items() if key in jobs):
            waiting[prompt.token_ids].append(prompt)  # Those that differ in S alone share a pass.
        for lasts in fast.forward(model, waiting):
            count += len(lasts)
            prompts = [prompt for ids in lasts for prompt in waiting[ids]]
            yield self.values(model, prompts, lasts), count / len(waiting)

    def values(self, model: Transformer, prompts: list[Prompt], lasts: fast.LastTokens) -> Values:
        """Of prompts that end in one chunk. They go through the head together."""
        if not prompts:
            return {}
        own = [lasts[prompt.token_ids] for prompt in prompts]
        tokens = tuple({token for prompt in prompts for token in prompt.answer_tokens})
        logits = fast.logits(model, [last.hidden for last in own], tokens)
        return {
            self.keys[each]: self._value(row[list(map(tokens.index, each.answer_tokens))], share)
            for each, row, share in zip(prompts, logits, fast.shares(prompts, own), strict=True)
        }

    def read(self, values: Values, job: Job) -> tuple[Tensor, Tensor]:
        """The answers' logits [C, A], and r_S [C, L]."""
        rows = [np.frombuffer(values[self.keys[each]], self._dtype) for each in job.prompts]
        table, count = torch.from_numpy(np.array(rows)), len(job.prompts[0].answers)
        return table[:, :count], table[:, count:]

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        """r_S is small, so its error counts in proportion to the largest layer's."""
        ours, theirs = (np.frombuffer(each, self._dtype) for each in (value, plain))
        if ours.shape != theirs.shape or (np.isnan(ours) != np.isnan(theirs)).any():
            return np.inf
        errors, count = np.nan_to_num(np.abs(ours - theirs)), len(job.prompts[0].answers)
        scale = np.nan_to_num(np.abs(theirs[count:])).max(initial=1e-30)
        return float(max(errors[:count].max(), _SHARE_WEIGHT * errors[count:].max() / scale))

    def _value(self, logits: Tensor, shares: Tensor) -> bytes:
        return torch.cat([logits, shares]).numpy().astype(self._dtype).tobytes()


class SequenceScores:
    """Whole answers' scores. Their steps' logits are too large to keep, so the scores are kept."""

    def __init__(self, model: Model, jobs: Iterable[Job]) -> None:
        # Neighbours then have the same tokens, and differ in their method.
        ordered = sorted(jobs, key=lambda job: job.token_ids)
        self.model, self.jobs = model, {self.key(job): job for job in ordered}
        # The fast engine meets the first steps on its way, so it stores them too.
        self.first_steps = AnswerOutputs(model, self.jobs.values())

    def key(self, job: Job) -> str:
        return json.dumps(["sequence", job.name, [(*_inputs(p), p.answers) for p in job.prompts]])

    def compute_plainly(self, jobs: Jobs) -> Iterator[Part]:
        start = lru_cache(1)(lambda _: cache(self.model.engine()))
        for count, (key, job) in enumerate(jobs.items(), 1):
            scores = job.score(start(job.token_ids)).logits
            yield {key: self._value(job, scores)}, count / len(jobs)

    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        waiting = defaultdict[Ids, list[tuple[Prompt, Ids]]](list)
        for prompt, written in {step for job in jobs.values() for step in _steps(job)}:
            waiting[prompt.token_ids + written].append((prompt, written))
        hidden, shares = dict[Ids, Tensor](), dict[tuple[Prompt, Ids], Tensor]()
        for lasts in fast.forward(model, waiting):
            hidden |= {ids: last.hidden for ids, last in lasts.items()}
            steps = [step for ids in lasts for step in waiting[ids]]
            own = [lasts[prompt.token_ids + written] for prompt, written in steps]
            shares |= zip(steps, fast.shares([prompt for prompt, _ in steps], own), strict=True)
            first = [prompt for prompt, written in steps if not written]
            yield self.first_steps.values(model, first, lasts), len(hidden) / len(waiting)

        for batch in _batches(jobs):
            steps = [step for job in batch.values() for step in _steps(job)]
            ends = list({prompt.token_ids + written for prompt, written in steps})
            logits = dict(zip(ends, fast.logits(model, [hidden[e] for e in ends]), strict=True))
            engine = replaying({(p, w): (logits[p.token_ids + w], shares[p, w]) for p, w in steps})
            yield {key: self._value(job, job.score(engine).logits) for key, job in batch.items()}, 1

    def read(self, values: Values, job: Job) -> Tensor:
        return torch.tensor(json.loads(values[self.key(job)]), dtype=torch.float64)

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        """The errors of an answer's tokens add up as independent ones do."""
        steps = max(map(len, job.prompts[0].answers))
        return float(np.abs(np.subtract(json.loads(value), json.loads(plain))).max() / steps**0.5)

    def _value(self, job: Job, scores: Tensor) -> bytes:
        return json.dumps(scores.tolist()).encode()


class Perplexities(SequenceScores):
    """A sentence is its first token's one answer."""

    @staticmethod
    def job(ids: Ids) -> Job:
        choices = DEFAULTS._replace(scoring="sequence")
        return Job((Prompt(ids[:1], answers=(ids[1:],), choices=choices),))

    def key(self, job: Job) -> str:
        return json.dumps(["perplexity", job.prompts[0].token_ids + job.prompts[0].answers[0]])

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        return abs(math.log(json.loads(value) / json.loads(plain)))

    def _value(self, job: Job, scores: Tensor) -> bytes:
        return json.dumps(float((-scores[0] / len(job.prompts[0].answers[0])).exp())).encode()


class FreeAnswer(NamedTuple):
    text: str
    alpha: float  # The mean over the steps.
    beta: float
    tokens: Sequence[int] = ()  # For the check, with the fused logit of each.
    logits: Sequence[float] = ()


class FreeAnswers:
    def __init__(self, model: Model, jobs: Iterable[Job], max_tokens: int) -> None:
        self.model, self.stop_ids, self.max_tokens = model, model.tokenizer.stop_ids, max_tokens
        self.jobs = {self.key(job): job for job in jobs}

    def key(self, job: Job) -> str:
        prompts = list(map(_inputs, job.prompts))
        return json.dumps(["generation", job.name, self.max_tokens, sorted(self.stop_ids), prompts])

    def compute_plainly(self, jobs: Jobs) -> Iterator[Part]:
        for count, (key, job) in enumerate(jobs.items(), 1):
            steps = job.write(self.model.engine(), self.stop_ids, self.max_tokens)
            yield {key: self._value(steps)}, count / len(jobs)

    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        count = 0
        for group in generation.write_rows(model, jobs, self.stop_ids, self.max_tokens):
            count += len(group)
            yield {key: self._value(steps) for key, steps in group.items()}, count / len(jobs)

    def read(self, values: Values, job: Job) -> FreeAnswer:
        return FreeAnswer(*json.loads(values[self.key(job)]))

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        """Rounding may break a tie another way. The two tokens then have like logits."""
        ours, theirs = (FreeAnswer(*json.loads(each)) for each in (value, plain))
        shared = shared_length(ours.tokens, theirs.tokens)
        pairs = list(zip(ours.logits, theirs.logits, strict=False))[: shared + 1]
        if len(pairs) == shared:  # The tokens never part.
            if ours.text != theirs.text:
                return math.inf
            pairs += [(ours.alpha, theirs.alpha), (ours.beta, theirs.beta)]
        return max((abs(a - b) for a, b in pairs if not math.isnan(b)), default=0.0)

    def _value(self, steps: Iterable[Written]) -> bytes:
        tokens, logits, alphas, betas = zip(*steps, strict=True)
        text = self.model.tokenizer.decode(tokens)
        return json.dumps(FreeAnswer(text, fmean(alphas), fmean(betas), tokens, logits)).encode()


Work = AnswerOutputs | SequenceScores | FreeAnswers


def _inputs(prompt: Prompt) -> tuple[object, ...]:
    """What r_S depends on. A default choice is left out, so that adding a choice changes no key."""
    heads = () if prompt.choices.heads == "mean" else (prompt.choices.heads,)
    return prompt.token_ids, prompt.sensitive, prompt.other, *heads


def _steps(job: Job) -> list[tuple[Prompt, Ids]]:
    """Each prompt, with what precedes each token of each answer."""
    return [(p, ids[:i]) for p in job.prompts for ids in p.answers for i in range(len(ids))]


def _batches(jobs: Mapping[str, Job]) -> Iterator[Jobs]:
    """As many as share one pass over the head, which is large."""
    batch, ends = Jobs(), set[Ids]()
    for count, (key, job) in enumerate(jobs.items(), 1):
        batch[key] = job
        ends.update(prompt.token_ids + written for prompt, written in _steps(job))
        if len(ends) >= _VOCABULARIES_AT_ONCE or count == len(jobs):
            yield batch
            batch, ends = Jobs(), set[Ids]()
