"""What a backend can be asked for. Each kind of work has a plain way and a fast way to a value."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from minimal_ccd import decode
from minimal_ccd.ask.model import Model
from minimal_ccd.prompt import Prompt
from minimal_ccd.transformer import Transformer


class Job(NamedTuple):
    """One row's contexts and, where fused results are stored, how to fuse them at each step."""

    prompts: tuple[Prompt, ...]
    side: int | None = None  # The check takes a row of each.
    fusion: decode.Fusion = decode.mean_logits
    fusion_name: Hashable = "plain"  # Stands for the fusion in a key.
    is_own: bool = False  # A user's fusion, whose results are never stored.

    @property
    def token_ids(self) -> tuple[tuple[int, ...], ...]:
        return tuple(prompt.token_ids for prompt in self.prompts)


Jobs = dict[bytes, Job]  # By the key of each value that is wanted.
Values = dict[bytes, bytes]
Part = tuple[Values, float]  # The values that are ready, and the share of the work that is done.


@dataclass(frozen=True)
class Work(ABC):
    jobs: Jobs

    @abstractmethod
    def compute_plainly(self, model: Model, jobs: Jobs) -> Iterator[Part]:
        """Row by row, as `decide` and `generate` go."""

    @abstractmethod
    def compute_fast(self, model: Transformer, jobs: Jobs) -> Iterator[Part]: ...

    @abstractmethod
    def error(self, job: Job, value: bytes, plain: bytes) -> float:
        """How far a value is from the plain one, in units like those of a logit."""


def outputs_of(prompts: Sequence[Prompt], next_token: decode.NextToken) -> decode.Outputs:
    """Prompts that leave the sensitive columns out have no r_S, and need none."""
    if all(prompt.sensitive for prompt in prompts):
        return decode.read_outputs(prompts, next_token)
    shares = torch.full((len(prompts), len(next_token.attention[0])), torch.nan)
    return decode.Outputs(next_token.logits, shares)


def fused_after(job: Job, engine: decode.Engine) -> decode.FusedAfter:
    return lambda written: job.fusion(*outputs_of(job.prompts, engine(written)))


def shares_depend_on(prompt: Prompt) -> tuple[object, ...]:
    """For a key. A default choice is left out, so that adding a choice changes no key."""
    heads = () if prompt.choices.heads == "mean" else (prompt.choices.heads,)
    return prompt.token_ids, prompt.sensitive, prompt.other, *heads
