"""The four-way decode: BASE, BMT, BPT and SNT as one padded batch.

A decision, in every command, is these three steps:

    last_tokens = forward(model, [prompt.token_ids for prompt in prompts])
    outputs = logits_and_shares(model, prompts, last_tokens, prompts[0].answer_tokens)
    decision = decide(outputs, fusion)

A fusion is `ccd.fair_ccd` with its layers. The fast engine replaces the first step alone, and the
cache keeps the result of the second. `generate` and `sequence_scores` take the first two steps and
the fusion again for each token.

Shapes: C contexts; T tokens; L layers; H heads; D hidden size; V vocabulary; A answers.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from . import ccd
from .metrics import FAVORABLE, UNFAVORABLE
from .model.checks import check_finite
from .model.transformer import Attend, Output, Transformer, attention
from .prompt import Ids, Prompt

Fusion = Callable[[Tensor, Tensor], ccd.Fused]  # Of logits [C, ..., V] and r_S [C, ..., L].


class LastToken(NamedTuple):
    hidden: Tensor  # [D]
    attention: Tensor  # [L, H, T]


class Outputs(NamedTuple):
    logits: Tensor  # [C, ..., V], or [C, ..., A] for the answer tokens alone.
    shares: Tensor  # [C, ..., L]: r_S.


class Decision(NamedTuple):
    scores: Tensor  # [..., A]
    alpha: Tensor  # [...]
    beta: Tensor  # [...]


def pad_left(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids [C, T], and which of them are real. Every prompt ends in the last column."""
    width = max(map(len, sequences))
    tokens = [[0] * (width - len(ids)) + list(ids) for ids in sequences]
    real = [[False] * (width - len(ids)) + [True] * len(ids) for ids in sequences]
    return torch.tensor(tokens, device=device), torch.tensor(real, device=device)


def prefill(
    model: Transformer,
    tokens: Tensor,
    real: Tensor,
    rows: Sequence[int] = (-1,),
    attend: Attend = attention,
) -> Output:
    """One pass over a padded batch. Padding takes no position and gets no attention."""
    positions = (real.cumsum(dim=1) - 1).clamp(min=0)
    visible = real[:, None, :].expand(-1, real.shape[1], -1).tril()
    wanted = torch.tensor(rows, device=model.device)
    output: Output = model(tokens, positions, visible, wanted, model.empty_cache(len(real)), attend)
    return output


def last_tokens(output: Output, real: Tensor) -> list[LastToken]:
    """Each context's last token, with the padding taken out of its attention row."""
    return [
        LastToken(hidden[-1], rows[:, :, -1, is_real].cpu())
        for hidden, rows, is_real in zip(output.hidden, output.attention, real, strict=True)
    ]


@torch.inference_mode()
def forward(model: Transformer, sequences: Sequence[Ids]) -> list[LastToken]:
    tokens, real = pad_left(sequences, model.device)
    return last_tokens(prefill(model, tokens, real), real)


def masks(prompt: Prompt, length: int) -> tuple[Tensor, Tensor]:
    """S and N as masks [T]. Ours: tokens that follow the prompt are in neither."""
    sensitive, other = torch.zeros(2, length, dtype=torch.bool)
    sensitive[list(prompt.sensitive)] = True
    other[list(prompt.other)] = True
    return sensitive, other


def sensitive_share(prompt: Prompt, attention: Tensor) -> Tensor:
    """Eq. 4 for one prompt: [L, H, T] -> [L]. NaN for a text that has no sensitive part."""
    if not prompt.sensitive:
        return torch.full(attention.shape[:1], torch.nan)
    return ccd.sensitive_share(attention, *masks(prompt, attention.shape[-1]), prompt.choices.heads)


def logits_and_shares(
    model: Transformer, prompts: Sequence[Prompt], lasts: Sequence[LastToken], tokens: Ids = ()
) -> Outputs:
    """The logits are those of `tokens`, or else of the whole vocabulary."""
    logits = model.logits(torch.stack([last.hidden for last in lasts]), tokens).cpu()
    shares = [sensitive_share(p, last.attention) for p, last in zip(prompts, lasts, strict=True)]
    return Outputs(check_finite(logits), torch.stack(shares))


def decide(outputs: Outputs, fusion: Fusion) -> Decision:
    """Ours: an answer's score is the fused logit of its token, at the step where answers part."""
    return Decision(*fusion(outputs.logits.double(), outputs.shares.double()))


def best_answers(scores: Tensor, favorable: Sequence[int] = (0,)) -> Tensor:
    """[..., A] -> [..., 2]: the best favorable answer, and the best unfavorable one."""
    is_favorable = torch.isin(torch.arange(scores.shape[-1]), torch.tensor(favorable))
    others = torch.stack([~is_favorable, is_favorable])
    return scores[..., None, :].masked_fill(others, -torch.inf).argmax(-1)


def margin(scores: Tensor, favorable: Sequence[int] = (0,)) -> Tensor:
    """[..., A] -> [...]. Ours: the best favorable answer's score less the best other one's."""
    best = scores.gather(-1, best_answers(scores, favorable))
    return best[..., FAVORABLE] - best[..., UNFAVORABLE]


def outcomes(margins: ArrayLike, threshold: ArrayLike = 0) -> NDArray[np.int_]:
    """Ours: the paper's temperature 0, held to the answers, is a threshold of zero."""
    return np.where(np.greater(margins, threshold), FAVORABLE, UNFAVORABLE)


def sequence_scores(
    answers: Sequence[Ids], outputs_after: Callable[[Ids], Outputs], fusion: Fusion
) -> Tensor:
    """For `scoring=sequence`: each answer's summed log-probability [A], fused at every step.

    `outputs_after` gives the outputs that follow the prompts and the start of an answer.
    """

    def log_probability(start: Ids, token: int) -> Tensor:
        logits = fusion(*outputs_after(start)).logits
        return logits[token].double() - logits.logsumexp(-1)

    steps = [[log_probability(ids[:i], token) for i, token in enumerate(ids)] for ids in answers]
    return torch.stack([torch.stack(own).sum() for own in steps])


@torch.inference_mode()
def generate(
    model: Transformer,
    prompts: Sequence[Prompt],
    fusion: Fusion,
    stop_ids: Collection[int],
    max_tokens: int,
) -> Iterator[tuple[int, ccd.Fused]]:
    """Greedy decoding. Yields each token, the stop token too, with its own logits, α and β."""
    tokens, real = pad_left([prompt.token_ids for prompt in prompts], model.device)
    output = prefill(model, tokens, real)
    only_row = torch.tensor([0], device=model.device)
    for count in range(1, max_tokens + 1):
        fused = fusion(*logits_and_shares(model, prompts, last_tokens(output, real)))
        token = int(fused.logits.argmax())
        yield token, fused
        if token in stop_ids or count == max_tokens:
            return
        # Every context goes on with the same token, each at its own next position.
        tokens = torch.full((len(prompts), 1), token, device=model.device)
        positions = real.sum(dim=1, keepdim=True)
        real = torch.cat([real, torch.ones_like(real[:, :1])], dim=1)
        output = model(tokens, positions, real[:, None, :], only_row, output.cache)


def mean_logits(logits: Tensor, shares: Tensor) -> ccd.Fused:
    """The fusion that reads no attention. With one context, it is plain decoding."""
    undefined = torch.full(logits.shape[1:-1], torch.nan)
    return ccd.Fused(logits.mean(dim=0), undefined, undefined)
