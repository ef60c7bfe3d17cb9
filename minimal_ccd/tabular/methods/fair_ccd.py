"""The paper's method on a table's rows, and its ablations (§4.3.1). The equations are in ccd.py."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from minimal_ccd import ccd
from minimal_ccd.prompt import four_contexts
from minimal_ccd.tabular.methods.base import (
    Method,
    Scorer,
    Settings,
    Stateless,
    in_context,
    stateless,
)

Adjustment = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # From α and β to other ones.


def scorer(settings: Settings) -> Scorer:
    return Scorer(
        settings,
        lambda row: four_contexts(settings.question(row.values), settings.task.templates),
        partial(ccd.fair_ccd, layers=settings.layers, beta_sign=settings.choices.beta_sign),
        is_stepwise=True,
    )


def adjusted(settings: Settings, adjust: Adjustment) -> Scorer:
    """Fair-CCD with α and β changed between Eq. 7 and Eq. 3."""
    plain = scorer(settings)

    def fusion(logits: Tensor, shares: Tensor) -> ccd.Fused:
        _, alpha, beta = plain.fusion(logits, shares)
        alpha, beta = adjust(alpha, beta)
        return ccd.Fused(ccd.fuse(logits, alpha, beta, settings.choices.beta_sign), alpha, beta)

    return replace(plain, fusion=fusion)


def _ablation(summary: str, adjust: Adjustment) -> Method[Stateless]:
    method = stateless(summary, partial(adjusted, adjust=adjust))
    return replace(method, reads_attention=True, is_ablation=True)


METHOD = replace(stateless("The paper's method, as printed.", scorer), reads_attention=True)

# Ours: an ablation zeroes one coefficient and leaves the other as it was.
NO_BIAS_CONTRAST = _ablation("Fair-CCD with α = 0.", lambda alpha, beta: (0 * alpha, beta))
NO_PERTURBATION_REG = _ablation("Fair-CCD with β = 0.", lambda alpha, beta: (alpha, 0 * beta))
SNT_ONLY = replace(
    stateless("The neutral template alone.", lambda s: in_context(s, s.task.templates.snt)),
    is_ablation=True,
)
