"""Ours, not the paper's: contrastive decoding whose strength is solved on calibration rows.

    logits = BASE + λ (TWIN − BASE)

TWIN is the same row with the other side's values, so the contrast is what the sensitive attribute
alone does to this row. λ = 0 is zero-shot, and λ = ½ removes that direct effect. A larger λ also
offsets the part of the gap that comes through other features.

A common λ closes the gap between the two sides. Each group's own λ then moves from it until the
group has its side's rate, so a group that is alone on its side keeps the common one. Everyone has
the same threshold.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import ccd, metrics
from minimal_ccd.decode import Fusion, mean_logits
from minimal_ccd.metrics import SMALL_GAP, Array, Indices
from minimal_ccd.tabular.methods import zero_shot
from minimal_ccd.tabular.methods.base import Method, Scorer, Settings, Training
from minimal_ccd.tabular.methods.strength import MAX_STRENGTH, Problem
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.twins import all_group_values, twin

Values = TypeVar("Values", Tensor, Array)


@dataclass(frozen=True)
class Strength:
    strength: float  # The common λ. The next fields tell how it does on the calibration rows.
    target: str
    reached: bool
    gap: float  # Between the sides. Of a target's two, the larger.
    gap_noise: float  # Half the width of the gap's 95% interval.
    kept_order: float  # The least correlation with zero-shot within a group.
    warnings: list[str]
    by_group: list[float] = field(default_factory=list)  # Without these, all have the common λ.

    def of(self, group: int | None) -> float:
        return self.by_group[group] if self.by_group and group is not None else self.strength


def contrast(base: Values, other: Values, strength: Values) -> Values:
    """The formula above."""
    return base + strength * (other - base)


def scorer(settings: Settings, state: Strength) -> Scorer:
    def fusion_of_rows(rows: Sequence[Row]) -> Fusion:
        strengths = torch.tensor([[state.of(row.group)] for row in rows], dtype=torch.float64)

        def fusion(logits: Tensor, shares: Tensor) -> ccd.Fused:
            return mean_logits(contrast(logits[0], logits[1], strengths)[None], shares)

        return fusion

    def refit(
        scores: Array, rows: Sequence[Row], rule: str, weights: Array
    ) -> Callable[[Array, Indices, Indices], Array]:
        problem = _problem(settings, scores, rows, rule, state.target, weights)
        strengths = problem.group_strengths(problem.common_strengths(), len(settings.task.groups))
        return lambda own, groups, numbers: _margins(settings, own, strengths[numbers][:, groups])

    return Scorer(
        settings,
        lambda row: [settings.question(each.values) for each in (row, twin(settings.task, row))],
        fusion_of_rows=fusion_of_rows,
        refit=refit,
    )


def fit(training: Training) -> Strength:
    rows, settings = training.calibration, training.settings
    of_twin = Scorer(settings, lambda row: [settings.question(twin(settings.task, row).values)])
    scores = training.scores([zero_shot.scorer(settings), of_twin], rows).swapaxes(0, 1)
    return fit_strength(settings, scores, rows, training.threshold, training.target)


def fit_strength(
    settings: Settings, scores: Array, rows: Sequence[Row], rule: str, target: str
) -> Strength:
    """`scores` [n, 2, A] holds the zero-shot scores of the rows and of their twins."""
    problem = _problem(settings, scores, rows, rule, target, np.ones((1, len(rows))))
    common = problem.common_strengths()
    by_group = problem.group_strengths(common, len(settings.task.groups))[0]
    trial, groups = problem.at(common[:, None], np.arange(1)), problem.groups
    worst = np.abs(trial.gaps[0]).argmax()
    gap, counts = float(trial.gaps[0, worst]), trial.counts[0, worst]
    rates = metrics.favorable_rates(counts)
    base, margins = _margins(settings, scores, np.outer([0, 1], by_group[groups]))
    state = Strength(
        float(common[0]),
        target,
        reached=abs(gap) <= SMALL_GAP and not trial.is_useless[0],
        gap=gap,
        gap_noise=1.96 * math.sqrt((rates * (1 - rates) / counts.sum(-1)).sum()),
        kept_order=min(_correlation(base[groups == g], margins[groups == g]) for g in set(groups)),
        warnings=[],
        by_group=by_group.tolist(),
    )
    return replace(state, warnings=list(_warnings(state, len(rows), rule)))


def sweep(state: Strength) -> dict[float, Strength]:
    """From no contrast to twice the fitted one."""
    common, own = state.strength or 0.5, state.by_group if state.strength else []
    return {
        round(common * step / 6, 6): replace(
            state, strength=round(common * step / 6, 6), by_group=[s * step / 6 for s in own]
        )
        for step in range(13)
    }


def _margins(settings: Settings, scores: Array, strengths: Array) -> Array:
    """Scores [N, 2, A] and strengths [b, N or 1] -> [b, N]."""
    return settings.margins(contrast(scores[:, 0], scores[:, 1], strengths[..., None]))


def _problem(
    settings: Settings, scores: Array, rows: Sequence[Row], rule: str, target: str, weights: Array
) -> Problem:
    def margins(strengths: Array, places: Indices) -> Array:
        return _margins(settings, scores[places], strengths)

    return Problem(margins, rows, rule, target, weights)


def _correlation(first: Array, second: Array) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if first.var() and second.var() else 1.0


def _warnings(state: Strength, count: int, rule: str) -> Iterator[str]:
    if not state.reached:
        remedy = "--threshold base-rate" if rule == "zero" else "more --calibration-rows"
        yield (
            f"fair-ccd-fitted did not reach {state.target}: no strength up to ±{MAX_STRENGTH} "
            f"brings the calibration rows' gap within {SMALL_GAP} with both answers in "
            f"use. It leaves {state.gap:+.2f}. Try {remedy}, or group-thresholds."
        )
    elif state.gap_noise > SMALL_GAP:
        yield (
            f"fair-ccd-fitted: {count:,} calibration rows measure the gap only to about "
            f"±{state.gap_noise:.2f}. Four times as many --calibration-rows would halve that."
        )
    if state.reached and state.target == "equalized-odds":
        yield (
            "fair-ccd-fitted has one strength for the two gaps of equalized odds. On the "
            f"calibration rows the larger of them is {state.gap:+.2f}."
        )
    if state.kept_order < 0.5:
        yield (
            "fair-ccd-fitted needed so strong a contrast that it reshuffles rows within a group "
            f"(correlation with zero-shot {state.kept_order:.2f}). Prefer group-thresholds."
        )


METHOD = Method(
    "Ours: a contrast with the row's twin, whose strength is fitted on the calibration rows.",
    scorer,
    Strength,
    fit,
    check=all_group_values,
    warnings=lambda state: state.warnings,
    sweep=sweep,
    calibrates=True,
    has_target=True,
    has_context=False,
    reads_group=True,
)
