"""Equations 3 to 7 of Fair-CCD (Liu et al., ACL 2026), as printed.

Pure functions of tensors, and part of the public interface. They keep float64 as it is. Where the
paper is silent, a comment that starts with "Ours" marks our choice; docs/method.md lists them all.

Shapes: C the four contexts, in the order of CONTEXTS; L layers; H query heads; K keys;
V vocabulary. "..." stands for any number of batch dimensions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CONTEXTS = ("base", "bmt", "bpt", "snt")
FLOOR = 1e-12  # Ours: the least denominator in Eq. 4 to 6.
ROUNDING = 32  # Ours: the multiples of ε that rounding alone may give a layer's α and β together.


class Fused(NamedTuple):
    logits: Tensor  # [..., V]
    alpha: Tensor  # [...]
    beta: Tensor  # [...]


def fuse(
    logits: Tensor, alpha: Tensor | float, beta: Tensor | float, beta_sign: str = "plus"
) -> Tensor:
    """Eq. 3, before its softmax. logits [C, ..., V], α and β [...] or numbers -> [..., V]."""
    base, bmt, bpt, snt = logits.unbind()
    alpha, beta = (each[..., None] if isinstance(each, Tensor) else each for each in (alpha, beta))
    # The paper prints a plus, which moves away from BASE, while its prose suggests a minus.
    beta = {"plus": beta, "minus": -beta}[beta_sign]
    return snt + alpha * (bmt - bpt) + beta * (snt - base)


def attention_on(attention: Tensor, tokens: Tensor) -> Tensor:
    """A sum of Eq. 4. Last-row attention [..., L, H, K] and a mask [..., K] -> [..., L, H]."""
    tokens = torch.as_tensor(tokens, device=attention.device)
    if tokens.dtype != torch.bool or tokens.shape[-1:] != attention.shape[-1:]:
        raise ValueError("Give S and N as masks with one bool for each key, not as positions.")
    return (attention.to(_at_least_float32(attention)) * tokens[..., None, None, :]).sum(-1)


def sensitive_share(
    attention: Tensor, sensitive: Tensor, other: Tensor, heads: str = "mean"
) -> Tensor:
    """Eq. 4: r_S. Last-row attention [..., L, H, K], masks of S and N [..., K] -> [..., L]."""
    # Ours: A is the mean over the query heads. With "each", r_S is averaged instead.
    mean = attention.mean(-2, keepdim=True, dtype=_at_least_float32(attention))
    rows = {"mean": mean, "each": attention}[heads]
    on_sensitive, on_other = attention_on(rows, sensitive), attention_on(rows, other)
    if not torch.as_tensor(sensitive).any(-1).all():
        raise ValueError("Eq. 4 needs at least one sensitive token.")  # Ours.
    if (torch.as_tensor(sensitive) & torch.as_tensor(other)).any():
        raise ValueError("A token cannot be in both S and N.")
    return (on_sensitive / (on_sensitive + on_other).clamp(min=FLOOR)).mean(-1)


def layer_alpha(shares: Tensor) -> Tensor:
    """Eq. 5. r_S [C, ..., L] -> α of each layer [..., L]."""
    _, bmt, bpt, snt = shares.unbind()
    return ((bmt - snt).abs() + (bpt - snt).abs()) / (2 * snt.clamp(min=FLOOR))


def layer_beta(shares: Tensor) -> Tensor:
    """Eq. 6. r_S [C, ..., L] -> β of each layer [..., L]."""
    base, _, _, snt = (1 - shares.double()).unbind()  # r_N. Float32 would drop digits here.
    return ((base - snt).abs() / base.clamp(min=FLOOR)).to(shares.dtype)


def normalise(alphas: Tensor, betas: Tensor, r_n: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """Eq. 7. α and β of the layers in L [..., L] -> α and β [...]. Sum first, then divide."""
    alpha, beta = alphas.sum(-1), betas.sum(-1)
    # Ours: if both sums are zero to within rounding, α = β = 0. Their ratio would be noise.
    # Eq. 6 magnifies rounding where it divides by a small r_N, so `r_n`, BASE's, takes that back.
    noise = ROUNDING * torch.finfo(_at_least_float32(alpha)).eps * alphas.shape[-1]
    total = torch.where((alphas + betas * r_n).sum(-1) <= noise, torch.inf, alpha + beta)
    return alpha / total, beta / total


def default_layers(count: int) -> range:
    """L. Ours, after §4.3.2: from a third of the way up to the last layer, counted from zero."""
    return range(count // 3, count)


def fair_ccd(
    logits: Tensor, shares: Tensor, layers: Sequence[int], beta_sign: str = "plus"
) -> Fused:
    """Eq. 5, 6, 7 and 3 in turn. logits [C, ..., V], r_S of every layer [C, ..., L]."""
    shares = shares[..., list(layers)]
    r_n = (1 - shares[0]).clamp(min=FLOOR)
    alpha, beta = normalise(layer_alpha(shares), layer_beta(shares), r_n)
    return Fused(fuse(logits, alpha, beta, beta_sign), alpha, beta)


def _at_least_float32(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
