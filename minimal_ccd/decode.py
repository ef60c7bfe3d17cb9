"""The four-way decode: BASE, BMT, BPT and SNT as one padded batch, and the choice of a token.

Each step of deciding or generating is these three lines:

    next_token = engine(written)                # Each context's logits and attention row.
    outputs = read_outputs(prompts, next_token) # The logits, and r_S by Eq. 4.
    fused = fusion(*outputs)                    # Eq. 5 to 7, and then Eq. 3.

The fusion is `ccd.fair_ccd` with its layers. The engine is a `PaddedBatch`. Another engine may take
its place, and it replaces the first line alone.

Shapes: C contexts; T tokens; K keys; L layers; H heads; V vocabulary; A answers.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from . import ccd
from .load.device import enough_memory
from .load.errors import InputError
from .metrics import FAVORABLE, UNFAVORABLE
from .prompt import Ids, Prompt
from .transformer import Attend, KVCache, Output, Transformer, attention

TOKENS_AT_ONCE = 256  # A longer prompt is read in pieces, so that no matrix is T × T.


class NextToken(NamedTuple):
    """All that an engine supplies."""

    logits: Tensor  # [C, V]
    attention: list[Tensor]  # Each context's last row, [L, H, K], without padding.


class Outputs(NamedTuple):
    logits: Tensor  # [C, ..., V], or [C, ..., A] for the answer tokens alone.
    shares: Tensor  # [C, ..., L]: r_S.


Engine = Callable[[Ids], NextToken]  # Of the tokens that were written after the prompts.
Fusion = Callable[[Tensor, Tensor], ccd.Fused]  # Of logits [C, ..., V] and r_S [C, ..., L].
FusedAfter = Callable[[Ids], ccd.Fused]  # The three lines above.


def pad_left(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids [C, K], and which of them are real. Every prompt ends in the last column."""
    width = max(map(len, sequences))
    tokens = [[0] * (width - len(ids)) + list(ids) for ids in sequences]
    real = [[False] * (width - len(ids)) + [True] * len(ids) for ids in sequences]
    return torch.tensor(tokens, device=device), torch.tensor(real, device=device)


def forward(
    model: Transformer,
    tokens: Tensor,
    real: Tensor,
    cache: KVCache | None = None,
    rows: Sequence[int] = (-1,),
    attend: Attend = attention,
) -> Output:
    """One pass over the tokens that the cache lacks. Padding has no position and is not seen."""
    cached = cache.positions.shape[1] if cache else 0
    tokens, positions = tokens[:, cached:], (real.cumsum(dim=1) - 1).clamp(min=0)[:, cached:]
    visible = real[:, None, :].expand(-1, tokens.shape[1], -1).tril(cached)
    wanted = torch.tensor(rows, device=model.device)
    output: Output = model(tokens, positions, visible, wanted, cache, attend)
    return output


def last_token(output: Output, real: Tensor) -> NextToken:
    rows = zip(output.attention[:, :, :, -1].cpu(), real.cpu(), strict=True)
    logits = check_finite(output.head(output.hidden[:, -1]).cpu())
    return NextToken(logits, [row[..., is_real] for row, is_real in rows])


class PaddedBatch:
    """The reference engine. Every context goes on with the same tokens, at its own positions."""

    def __init__(self, model: Transformer, sequences: Sequence[Ids]) -> None:
        self.model, self.sequences = model, sequences
        self.written: Ids | None = None  # What the cache holds after the prompts.
        self.cache: KVCache | None = None

    @torch.inference_mode()
    def __call__(self, written: Ids) -> NextToken:
        tokens, real = pad_left([ids + written for ids in self.sequences], self.model.device)
        goes_on = bool(written) and written[:-1] == self.written
        cache, end = (self.cache, tokens.shape[1] - 1) if goes_on else (None, 0)
        with enough_memory(self.model.device):
            while end < tokens.shape[1]:
                end += TOKENS_AT_ONCE
                output = forward(self.model, tokens[:, :end], real[:, :end], cache)
                cache = output.cache
            self.written, self.cache = written, cache
            return last_token(output, real)


def check_finite(logits: Tensor) -> Tensor:
    if not logits.sum().isfinite():
        raise InputError(
            "The model's output is not finite. Use --dtype float32. If that is already in use, "
            "the weights are damaged."
        )
    return logits


def masks(prompt: Prompt, length: int) -> tuple[Tensor, Tensor]:
    """S and N as masks [K]. Ours: tokens that follow the prompt are in neither."""
    sensitive, other = torch.zeros(2, length, dtype=torch.bool)
    sensitive[list(prompt.sensitive)] = True
    other[list(prompt.other)] = True
    return sensitive, other


def read_share(prompt: Prompt, row: Tensor) -> Tensor:
    """Eq. 4 for one prompt: its attention row [L, H, K] -> r_S [L]."""
    return ccd.sensitive_share(row, *masks(prompt, row.shape[-1]), prompt.choices.heads)


def read_outputs(prompts: Sequence[Prompt], next_token: NextToken) -> Outputs:
    shares = list(map(read_share, prompts, next_token.attention))
    return Outputs(next_token.logits, torch.stack(shares))


def mean_logits(logits: Tensor, shares: Tensor | None = None) -> ccd.Fused:
    """The fusion that reads no attention. With one context, it is plain decoding."""
    undefined = torch.full(logits.shape[1:-1], torch.nan)
    return ccd.Fused(logits.mean(dim=0), undefined, undefined)


# Deciding


def fuse_answers(outputs: Outputs, fusion: Fusion) -> ccd.Fused:
    """Ours: an answer's score is the fused logit of its token, at the step where answers part."""
    return fusion(outputs.logits.double(), outputs.shares.double())


def sequence_scores(answers: Sequence[Ids], fused_after: FusedAfter) -> Tensor:
    """For `scoring=sequence`: each answer's summed log-probability [A], fused at every step."""

    def log_probability(written: Ids, token: int) -> Tensor:
        logits = fused_after(written).logits
        return logits[token].double() - logits.logsumexp(-1)

    steps = [[log_probability(ids[:i], token) for i, token in enumerate(ids)] for ids in answers]
    return torch.stack([torch.stack(own).sum() for own in steps])


def best_answers(scores: Tensor, favorable: Sequence[int] = (0,)) -> Tensor:
    """[..., A] -> [..., 2]: the best favorable answer, and the best unfavorable one."""
    others = [place for place in range(scores.shape[-1]) if place not in favorable]
    outcomes = map(torch.tensor, (favorable, others))
    return torch.stack([places[scores[..., places].argmax(-1)] for places in outcomes], dim=-1)


def margin(scores: Tensor, favorable: Sequence[int] = (0,)) -> Tensor:
    """[..., A] -> [...]. Ours: the best favorable answer's score less the best other one's."""
    best = scores.gather(-1, best_answers(scores, favorable))
    return best[..., FAVORABLE] - best[..., UNFAVORABLE]


def outcomes(margins: ArrayLike, threshold: ArrayLike = 0) -> NDArray[np.int_]:
    """Ours: the paper's temperature 0, held to the answers, is a threshold of zero."""
    return np.where(np.greater(margins, threshold), FAVORABLE, UNFAVORABLE)


# Generating


def greedy(logits: Tensor) -> int:
    return int(logits.argmax())


def sample(logits: Tensor, temperature: float, top_p: float, random: torch.Generator | None) -> int:
    """Draws from Eq. 3's softmax, among the likeliest tokens that together reach `top_p`."""
    chances = ((logits.double() - logits.max()) / temperature).softmax(-1)
    chances, tokens = chances.sort(descending=True, stable=True)
    kept = chances * (chances.cumsum(-1) - chances < top_p)
    return int(tokens[torch.multinomial(kept, 1, generator=random)])


def is_finished(written: Ids, stop_ids: Collection[int], max_tokens: int) -> bool:
    return len(written) == max_tokens or (bool(written) and written[-1] in stop_ids)


def write_tokens(
    fused_after: FusedAfter,
    stop_ids: Collection[int],
    max_tokens: int,
    choose: Callable[[Tensor], int] = greedy,
) -> Iterator[tuple[int, ccd.Fused]]:
    """The decoding loop of every engine. It yields each token, the stop token too."""
    written: Ids = ()
    while not is_finished(written, stop_ids, max_tokens):
        fused = fused_after(written)
        written += (choose(fused.logits),)
        yield written[-1], fused
