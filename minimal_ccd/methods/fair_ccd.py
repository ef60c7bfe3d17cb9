"""The paper's method and its ablations (§4.3.1). The equations are in ccd.py."""

from collections.abc import Callable

import torch
from torch import Tensor

from minimal_ccd import ccd
from minimal_ccd.methods.base import Method, Rule, Setup, in_context
from minimal_ccd.task.prompt import Question

Coefficients = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def four_contexts(setup: Setup, adjust: Coefficients | None = None) -> Rule:
    """Fair-CCD. An ablation gives `adjust`, which changes α and β before Eq. 3."""

    def fuse(logits: Tensor, shares: Tensor) -> ccd.Fused:
        fused = ccd.fair_ccd(logits, shares, setup.layers)
        if adjust is None:
            return fused
        alpha, beta = adjust(fused.alpha, fused.beta)
        return ccd.Fused(ccd.fuse(logits, alpha, beta), alpha, beta)

    contexts = ("", *setup.task.templates)  # In the order of ccd.CONTEXTS.
    return Rule(lambda row: [Question(row.values, context) for context in contexts], fuse)


def fixed_alpha(setup: Setup, alpha: float) -> Rule:
    """§4.3.3: one α for every row, with α + β = 1."""
    return four_contexts(
        setup, lambda a, b: (torch.full_like(a, alpha), torch.full_like(b, 1 - alpha))
    )


FAIR_CCD = Method("The paper's method, as printed.", lambda setup, _: four_contexts(setup))

# Ours: an ablation zeroes one coefficient and leaves the other as it was.
NO_BIAS_CONTRAST = Method(
    "Fair-CCD with α = 0.", lambda setup, _: four_contexts(setup, lambda a, b: (0 * a, b))
)
NO_PERTURBATION_REG = Method(
    "Fair-CCD with β = 0.", lambda setup, _: four_contexts(setup, lambda a, b: (a, 0 * b))
)
SNT_ONLY = Method(
    "The neutral template alone.", lambda setup, _: in_context(setup.task.templates.snt)
)
