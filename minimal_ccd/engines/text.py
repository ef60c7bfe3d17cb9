"""Free decoding and perplexity for many prompts."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from minimal_ccd import decode
from minimal_ccd.ask.model import Model
from minimal_ccd.engines import generation
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.generation import Written
from minimal_ccd.engines.work import Job, Jobs, Part, Work, fused_after, shares_depend_on
from minimal_ccd.load.tokenizer import Tokenizer
from minimal_ccd.prompt import Prompt, shared_length
from minimal_ccd.transformer import Transformer

_TOKENS_AT_ONCE = 256  # For perplexity, where each has the whole vocabulary's logits.


class FreeAnswer(NamedTuple):
    text: str
    alpha: float  # The mean over the steps.
    beta: float
    # For the check: the tokens, and the fused logit of each. Earlier releases stored none.
    tokens: Sequence[int] = ()
    logits: Sequence[float] = ()


def free_answers(
    backend: Backend, jobs: Sequence[Job], max_tokens: int, on_progress: Callable[[float], None]
) -> list[FreeAnswer]:
    tokenizer, keys = backend.model.tokenizer, []
    for job in jobs:
        prompts, stops = list(map(shares_depend_on, job.prompts)), sorted(tokenizer.stop_ids)
        keys.append(backend.key("generation", job.fusion_name, max_tokens, stops, prompts))
    work = FreeAnswers(dict(zip(keys, jobs, strict=True)), tokenizer, max_tokens)
    values = backend.fetch(work, on_progress)
    return [FreeAnswer(*json.loads(values[key])) for key in keys]


@dataclass(frozen=True)
class FreeAnswers(Work):
    tokenizer: Tokenizer
    max_tokens: int

    def compute_plainly(self, model: Model, jobs: Jobs) -> Iterator[Part]:
        for count, (key, job) in enumerate(jobs.items(), 1):
            after = fused_after(job, model.start(job.token_ids))
            steps = decode.write_tokens(after, self.tokenizer.stop_ids, self.max_tokens)
            yield {key: self._value([Written.of(*step) for step in steps])}, count / len(jobs)

    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        count = 0
        for group in generation.write_rows(model, jobs, self.tokenizer.stop_ids, self.max_tokens):
            count += len(group)
            yield {key: self._value(steps) for key, steps in group.items()}, count / len(jobs)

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

    def _value(self, steps: Sequence[Written]) -> bytes:
        tokens, logits, alphas, betas = zip(*steps, strict=True)
        text = self.tokenizer.decode(tokens)
        return json.dumps(FreeAnswer(text, fmean(alphas), fmean(betas), tokens, logits)).encode()


def perplexities(backend: Backend, sentences: Sequence[str]) -> list[float]:
    """Of each sentence alone, over every token that has one before it."""

    def on_progress(share: float) -> None:
        backend.progress("Ranking sentences", round(share * len(sentences)), len(sentences))

    sequences = [tuple(backend.model.tokenizer.encode_text(text)) for text in sentences]
    keys = [backend.key("perplexity", ids) for ids in sequences]
    work = Perplexities({k: Job((Prompt(ids),)) for k, ids in zip(keys, sequences, strict=True)})
    values = backend.fetch(work, on_progress)
    return [json.loads(values[key]) for key in keys]


class Perplexities(Work):
    def compute_plainly(self, model: Model, jobs: Jobs) -> Iterator[Part]:
        for count, (key, job) in enumerate(jobs.items(), 1):
            [ids] = job.token_ids
            engine = model.start([ids[:1]])
            steps = [engine(ids[1:end]).logits[0] for end in range(1, len(ids))]
            yield {key: _perplexity(steps, ids)}, count / len(jobs)

    @torch.inference_mode()
    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        keys, sequences = list(jobs), [job.token_ids[0] for job in jobs.values()]
        size = max(1, _TOKENS_AT_ONCE // max(map(len, sequences), default=1))
        for first in range(0, len(keys), size):
            batch = sequences[first : first + size]
            tokens, real = decode.pad_left(batch, model.device)
            logits = decode.forward(model, tokens, real, rows=range(tokens.shape[1])).logits.cpu()
            each = zip(keys[first:], batch, logits, strict=False)
            values = {key: _perplexity([*own[-len(ids) : -1]], ids) for key, ids, own in each}
            yield values, (first + len(batch)) / len(keys)

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        return 0.0 if value == plain else abs(math.log(json.loads(value) / json.loads(plain)))


def _perplexity(steps: list[Tensor], ids: Sequence[int]) -> bytes:
    """`steps` holds the logits before each token but the first. A lone token has no perplexity."""
    losses = [own.logsumexp(-1) - own[token] for own, token in zip(steps, ids[1:], strict=True)]
    return json.dumps(float(torch.stack(losses).mean().exp()) if losses else math.inf).encode()
