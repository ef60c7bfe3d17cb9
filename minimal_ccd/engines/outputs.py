"""The answers' logits and r_S for many prompts.

Those are all that a method needs, so other layers, thresholds and fusions cost no forward pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from minimal_ccd.ask.model import Model
from minimal_ccd.decode import NextToken, Outputs, check_finite
from minimal_ccd.engines import fast
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.work import Job, Jobs, Part, Values, Work, outputs_of, shares_depend_on
from minimal_ccd.prompt import Ids, Prompt
from minimal_ccd.transformer import Transformer

_SHARE_WEIGHT = 8  # Rounding moves a logit about this much more than it moves r_S in proportion.


@dataclass(frozen=True)
class AnswerOutputs(Work):
    """One value for each prompt, whichever jobs it is in."""

    keys: dict[Prompt, bytes]
    prompts: dict[bytes, Prompt]

    @classmethod
    def of(cls, backend: Backend, jobs: Iterable[Job]) -> Self:
        work = cls({}, {}, {})
        # The longest first, so that BASE runs in the four-way batch and not in one of its own.
        for job in sorted(jobs, key=lambda job: -len(job.prompts)):
            for prompt in (prompt for prompt in job.prompts if prompt not in work.keys):
                key = work.keys[prompt] = backend.key(
                    *shares_depend_on(prompt), prompt.answer_tokens
                )
                work.prompts[key] = prompt
                work.jobs.setdefault(key, job)
        return work

    def compute_plainly(self, model: Model, jobs: Jobs) -> Iterator[Part]:
        waiting, batches = self.by_tokens(jobs), defaultdict[int, list[Ids]](list)
        for ids, (key, *_) in waiting.items():
            batches[id(jobs[key])].append(ids)
        for count, batch in enumerate(batches.values(), 1):
            values = Values()
            for ids, logits, row in zip(batch, *model.start(batch)(()), strict=True):
                for key in waiting[ids]:
                    prompt = self.prompts[key]
                    values[key] = _pack(prompt, logits, row, prompt.answer_tokens)
            yield values, count / len(batches)

    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]:
        waiting, count = self.by_tokens(jobs), 0
        for lasts in fast.forward(model, waiting):
            count += len(lasts)
            yield self.values(model, waiting, lasts), count / len(waiting)

    def values(
        self, model: Transformer, waiting: Mapping[Ids, list[bytes]], lasts: fast.LastTokens
    ) -> Values:
        """Of the prompts that end in one chunk. They go through the head together."""
        if not (keys := [key for ids in lasts for key in waiting.get(ids, ())]):
            return {}
        prompts = [self.prompts[key] for key in keys]
        tokens = sorted({token for prompt in prompts for token in prompt.answer_tokens})
        hidden = torch.stack([lasts[prompt.token_ids].hidden for prompt in prompts])
        values = Values()
        for key, prompt, logits in zip(
            keys, prompts, check_finite(model.logits(hidden, tokens).cpu()), strict=True
        ):
            places = list(map(tokens.index, prompt.answer_tokens))
            values[key] = _pack(prompt, logits, lasts[prompt.token_ids].attention, places)
        return values

    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        """r_S is small, so its error counts in proportion to the largest layer's."""
        ours, theirs, count = _unpack(value), _unpack(plain), len(job.prompts[0].answers)
        if ours.shape != theirs.shape or (np.isnan(ours) != np.isnan(theirs)).any():
            return np.inf
        errors = np.nan_to_num(np.abs(ours - theirs))
        scale = np.nan_to_num(np.abs(theirs[count:])).max(initial=1e-30)
        return float(max(errors[:count].max(), _SHARE_WEIGHT * errors[count:].max() / scale))

    def outputs(self, values: Values, jobs: Sequence[Job]) -> Outputs:
        """N jobs' logits [C, N, A] and r_S [C, N, L]."""
        rows = [[_unpack(values[self.keys[prompt]]) for prompt in job.prompts] for job in jobs]
        table, count = torch.from_numpy(np.array(rows)), len(jobs[0].prompts[0].answers)
        return Outputs(*table.transpose(0, 1).tensor_split([count], dim=-1))

    def by_tokens(self, keys: Iterable[bytes]) -> dict[Ids, list[bytes]]:
        """Prompts may differ in S alone, and then they share a pass."""
        waiting = defaultdict[Ids, list[bytes]](list)
        for key in keys:
            waiting[self.prompts[key].token_ids].append(key)
        return waiting


def _pack(prompt: Prompt, logits: Tensor, row: Tensor, places: Sequence[int]) -> bytes:
    """`places` are those of the answer tokens among the logits."""
    [logits], [shares] = outputs_of([prompt], NextToken(logits[None], [row]))
    return torch.cat([logits[list(places)], shares]).numpy().astype("<f4").tobytes()


def _unpack(value: bytes) -> np.typing.NDArray[np.float32]:
    return np.frombuffer(value, "<f4")
