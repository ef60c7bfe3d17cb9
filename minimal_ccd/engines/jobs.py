"""A job is one row's contexts with their method. It goes through decode.py like any text."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import decode
from ..load.errors import InputError
from ..prompt import Ids, Prompt

Known = Mapping[tuple[Prompt, Ids], tuple[Tensor, Tensor]]  # Logits and r_S, after some tokens.


class Written(NamedTuple):
    """What is kept of a step, whose logits are too large to keep."""

    token: int
    logit: float
    alpha: float
    beta: float


class Job(NamedTuple):
    prompts: tuple[Prompt, ...]
    layers: Sequence[int] | None = None
    method: decode.Method | None = decode.mean_logits  # None is the paper's.
    name: Hashable = "plain"  # Stands for the method and L in a key.
    is_own: bool = False  # A user's method, whose results are never stored.
    side: int | None = None  # The check takes a row of each.

    @property
    def token_ids(self) -> tuple[Ids, ...]:
        return tuple(prompt.token_ids for prompt in self.prompts)

    def score(self, engine: decode.Engine) -> decode.NextToken:
        return decode.score_answers(engine, self.prompts, self.layers, self.method)

    def fuse(self, scores: Tensor, shares: Tensor) -> decode.NextToken:
        """`score` from known scores [C, A] and r_S [C, L]. The answers are the vocabulary."""
        answers = tuple((place,) for place in range(len(scores[0])))
        choices = self.prompts[0].choices._replace(scoring="first-token")
        prompts = tuple(replace(each, answers=answers, choices=choices) for each in self.prompts)
        known: Known = {(each, ()): (scores[i], shares[i]) for i, each in enumerate(prompts)}
        return self._replace(prompts=prompts).score(replaying(known))

    def answer_logits(self, outputs: decode.Outputs) -> Tensor:
        """[C, A]. They are all that a run keeps of the vocabulary, so `score` must need no more."""
        scores = outputs.logits[:, list(self.prompts[0].answer_tokens)]
        plain = self._replace(method=decode.mean_logits)
        if self.prompts[0].choices.scoring == "first-token" and not torch.equal(
            plain.score(lambda *_: outputs).logits, plain.fuse(scores, outputs.shares).logits
        ):
            raise InputError("Your edit reads other logits than the answers'. Use `explain`.")
        return scores

    def write(
        self, engine: decode.Engine, stop_ids: Collection[int], max_tokens: int
    ) -> Iterator[Written]:
        for token, (logits, alpha, beta, _, _) in decode.write_tokens(
            engine, self.prompts, stop_ids, max_tokens, self.layers, self.method
        ):
            yield Written(token, float(logits[token]), float(alpha), float(beta))


def replaying(known: Known) -> decode.Engine:
    """An engine for outputs that were stored, or computed for many rows at once."""

    def engine(prompts: Sequence[Prompt], written: Ids) -> decode.Outputs:
        if any((prompt, written) not in known for prompt in prompts):
            raise InputError(
                "A run cannot follow a prompt made in decode.py. Make it in prompt.py."
            )
        logits, shares = zip(*(known[prompt, written] for prompt in prompts), strict=True)
        return decode.Outputs(torch.stack(logits), torch.stack(shares))

    return engine
