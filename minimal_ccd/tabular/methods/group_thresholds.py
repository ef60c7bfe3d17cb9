"""Post-processing, the simplest way to parity: zero-shot with a threshold for each group."""

from dataclasses import replace

from minimal_ccd.tabular.methods import zero_shot
from minimal_ccd.tabular.methods.base import Scorer, Settings, stateless


def scorer(settings: Settings) -> Scorer:
    return replace(zero_shot.scorer(settings), has_group_thresholds=True)


METHOD = replace(
    stateless("Zero-shot, with thresholds that give every group the same favorable rate.", scorer),
    calibrates=True,
    has_context=False,
    reads_group=True,
)
