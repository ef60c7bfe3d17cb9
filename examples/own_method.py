"""Your own method: a function with the signature of `ccd.fair_ccd`.

minimal-ccd run adult --rows 32 --methods zero-shot,fair-ccd,examples.own_method:on_base
"""

from collections.abc import Sequence

from torch import Tensor

from minimal_ccd import ccd


def on_base(logits: Tensor, shares: Tensor, layers: Sequence[int]) -> ccd.Fused:
    """Adds the paper's bias contrast to BASE, and leaves the neutral template out.

    logits [4, ..., V] and r_S [4, ..., L] are in the order of `ccd.CONTEXTS`.
    """
    base, bmt, bpt, _ = logits
    alpha = ccd.fair_ccd(logits, shares, layers).alpha
    return ccd.Fused(base + alpha[..., None] * (bmt - bpt), alpha, 0 * alpha)
