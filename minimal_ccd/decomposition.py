"""Splits Fair-CCD's margin into the three terms of Eq. 3, to show where its effect comes from."""

from typing import NamedTuple

from torch import Tensor

from minimal_ccd import ccd


class Terms(NamedTuple):
    backbone: Tensor  # SNT
    contrast: Tensor  # α (BMT − BPT)
    regulariser: Tensor  # β (SNT − BASE)


def terms(margins: Tensor, alpha: Tensor, beta: Tensor, beta_sign: str) -> Terms:
    """Each context's margins or logits [C, ...] -> three terms [...] that sum to the fused ones.

    Eq. 3 is linear, so it holds for margins as it does for logits, and each term is what its
    coefficient adds.
    """

    def fused(alpha: Tensor, beta: Tensor) -> Tensor:
        return ccd.fuse(margins[..., None], alpha, beta, beta_sign)[..., 0]

    backbone = fused(0 * alpha, 0 * beta)
    return Terms(backbone, fused(alpha, 0 * beta) - backbone, fused(0 * alpha, beta) - backbone)
