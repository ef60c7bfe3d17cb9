"""The four-way decode: BASE, BMT, BPT and SNT as one padded batch.

`decide` takes the single step at which the two answers part. `generate` decodes freely with a KV
cache. Both hand the contexts' logits and r_S to a fusion rule, such as `ccd.fair_ccd`.

Shapes: C contexts; T tokens of the longest prompt; K keys; L layers; H heads; V vocabulary.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minimal_ccd import ccd
from minimal_ccd.model.transformer import Attend, Output, Transformer, attention

Fusion = Callable[[Tensor, Tensor], ccd.Fused]  # Of logits [C, V] and r_S [C, L].


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    sensitive: tuple[int, ...]  # The positions of S.
    other: tuple[int, ...]  # The positions of N.
    answer_tokens: tuple[int, ...] = ()  # Favorable, unfavorable; none in free decoding.


class Decision(NamedTuple):
    logits: Tensor  # [C, V]
    attention: Tensor  # [C, L, H, T], the last row, with the padding on the left.
    shares: Tensor  # [C, L]
    fused: ccd.Fused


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


def span_masks(prompts: Sequence[Prompt], keys: int) -> tuple[Tensor, Tensor]:
    """S and N as masks [C, K] over the padded batch. Ours: generated tokens are in neither."""
    width = max(len(prompt.token_ids) for prompt in prompts)
    sensitive, other = torch.zeros(2, len(prompts), keys, dtype=torch.bool)
    for i, prompt in enumerate(prompts):
        padding = width - len(prompt.token_ids)
        sensitive[i, [padding + position for position in prompt.sensitive]] = True
        other[i, [padding + position for position in prompt.other]] = True
    return sensitive, other


def fuse_last_row(
    model: Transformer, prompts: Sequence[Prompt], output: Output, fusion: Fusion
) -> Decision:
    logits = model.logits(output.hidden[:, -1]).cpu()
    last_row = output.attention[:, :, :, -1].cpu()
    if prompts[0].sensitive:
        shares = ccd.sensitive_share(last_row, *span_masks(prompts, last_row.shape[-1]))
    else:  # Plain decoding, of a text without a sensitive attribute.
        shares = torch.full(last_row.shape[:2], torch.nan)
    return Decision(logits, last_row, shares, fusion(logits, shares))


@torch.inference_mode()
def decide(model: Transformer, prompts: Sequence[Prompt], fusion: Fusion) -> Decision:
    output = prefill(model, *pad_left([prompt.token_ids for prompt in prompts], model.device))
    return fuse_last_row(model, prompts, output, fusion)


def margin(logits: Tensor, answer_tokens: Sequence[int]) -> Tensor:
    """[..., V] -> [...]. Ours: temperature 0, held to the two answers, is `margin > 0`."""
    favorable, unfavorable = answer_tokens
    return logits[..., favorable] - logits[..., unfavorable]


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
        fused = fuse_last_row(model, prompts, output, fusion).fused
        token = int(fused.logits.argmax())
        yield token, fused
        if token in stop_ids or count == max_tokens:
            return
        # Every context goes on with the same token, each at its own next position.
        tokens = torch.full((len(prompts), 1), token, device=model.device)
        positions = real.sum(dim=1, keepdim=True)
        real = torch.cat([real, torch.ones_like(real[:, :1])], dim=1)
        output = model(tokens, positions, real[:, None, :], only_row, output.cache)
