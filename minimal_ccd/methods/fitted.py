"""Ours, not the paper's: contrastive decoding whose strength is solved on calibration rows.

    logits = BASE + λ (TWIN − BASE)

TWIN is the same row with the other group's value, so the contrast is what the sensitive attribute
alone does to this row. λ = 0 is zero-shot, and λ = ½ removes that direct effect. A larger λ also
offsets the part of the gap that comes through other features. Everyone has one λ and one threshold.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

import numpy as np
from torch import Tensor

from minimal_ccd import ccd, metrics
from minimal_ccd.decode import answers, mean_logits
from minimal_ccd.methods import zero_shot
from minimal_ccd.methods.base import Method, Scorer, Settings, Training
from minimal_ccd.methods.thresholds import aimed_rate, is_one_answer, threshold_at_rate
from minimal_ccd.metrics import SMALL_GAP, Array, Indices, Mask
from minimal_ccd.prompt import FAVORABLE
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.strata import groups_and_labels
from minimal_ccd.task.twins import all_group_values, twin

MAX_STRENGTH = 8
STEPS_PER_UNIT = 100

Values = TypeVar("Values", Tensor, Array)


@dataclass(frozen=True)
class Strength:
    strength: float  # λ. The other fields tell how the fit went on the calibration rows.
    target: str
    reached: bool
    gap: float
    gap_noise: float  # Half the width of the gap's 95% interval.
    kept_order: float  # The least correlation with zero-shot within a group.
    warnings: list[str]


def contrast(base: Values, other: Values, strength: Values | float) -> Values:
    """The formula above. It is linear, so it serves for logits and for margins."""
    return base + strength * (other - base)


def scorer(settings: Settings, state: Strength) -> Scorer:
    def fusion(logits: Tensor, shares: Tensor) -> ccd.Fused:
        base, other = logits
        return mean_logits(contrast(base, other, state.strength)[None], shares)

    def refit(
        margins: Array, rows: Sequence[Row], rule: str, weights: Array
    ) -> Callable[[Array, Indices, Indices], Array]:
        strengths = solve(
            Gaps(margins[:, 0], margins[:, 1], rows, rule, state.target, weights), len(weights)
        )
        return lambda own, _, numbers: contrast(own[:, 0], own[:, 1], strengths[numbers, None])

    return Scorer(
        settings,
        lambda row: [settings.question(each.values) for each in (row, twin(settings.task, row))],
        fusion,
        refit=refit,
    )


def fit(training: Training) -> Strength:
    rows, settings = training.calibration, training.settings
    twins = [twin(settings.task, row) for row in rows]
    base, other = training.margins([zero_shot.scorer(settings)], [*rows, *twins]).reshape(2, -1)
    return fit_strength(base, other, rows, training.threshold, training.target)


class Gaps:
    """The calibration rows' gap at any strength, in each of B resamples of those rows."""

    def __init__(
        self, base: Array, other: Array, rows: Sequence[Row], rule: str, target: str, weights: Array
    ) -> None:
        """`base` holds the rows' zero-shot margins, and `other` those of their twins."""
        self._base, self._other, self._rule, self._target = base, other, rule, target
        self._groups, self._labels = groups_and_labels(rows)
        self._weights = weights
        self._aims = np.broadcast_to(aimed_rate(rule, rows, weights), len(weights))

    def counts(self, strength: float, numbers: Indices) -> tuple[Array, Mask]:
        """[b, group, answer] of the rows that the target counts, and if one answer prevails."""
        margins = contrast(self._base, self._other, strength)
        weights, aims = self._weights[numbers], self._aims[numbers]
        cuts = 0 * aims if self._rule == "zero" else threshold_at_rate(margins, aims, weights)
        every = metrics.count(self._groups, self._labels, answers(margins, cuts[:, None]), weights)
        counted = every.sum(-2) if self._target == "statistical-parity" else every[:, :, FAVORABLE]
        return counted, is_one_answer(metrics.favorable_rates(every.sum((1, 2))), aims)

    def __call__(self, strength: float, numbers: Indices) -> Array:
        """NaN where nearly every row gets one answer, because that closes any gap."""
        counts, is_useless = self.counts(strength, numbers)
        return np.where(is_useless, np.nan, _gap(counts))


def _gap(counts: Array) -> Array:
    return metrics.difference_and_ratio(metrics.favorable_rates(counts))[0]


def fit_strength(
    base: Array, other: Array, rows: Sequence[Row], rule: str, target: str
) -> Strength:
    gaps, only = Gaps(base, other, rows, rule, target, np.ones((1, len(rows)))), np.arange(1)
    strength = float(solve(gaps, 1)[0])
    counts, groups = gaps.counts(strength, only)[0][0], groups_and_labels(rows)[0]
    margins, rates = contrast(base, other, strength), metrics.favorable_rates(counts)
    state = Strength(
        strength,
        target,
        reached=bool(abs(gaps(strength, only)[0]) <= SMALL_GAP),
        gap=float(_gap(counts)),
        gap_noise=1.96 * math.sqrt((rates * (1 - rates) / counts.sum(-1)).sum()),
        kept_order=min(_correlation(base[groups == g], margins[groups == g]) for g in set(groups)),
        warnings=[],
    )
    return replace(state, warnings=list(_warnings(state, len(rows), rule)))


def solve(gaps: Callable[[float, Indices], Array], count: int) -> Array:
    """For each of `count` resamples: the weakest strength, of either sign, at which the gap crosses
    zero. Where it never does, the strength with the least gap.

    The gap moves in steps and need not be monotone, so we walk outward instead of bisecting. A
    strength whose gap is NaN does not count.
    """
    is_open, at_zero = np.ones(count, bool), gaps(0.0, np.arange(count))
    best, least = np.zeros(count), np.nan_to_num(np.abs(at_zero), nan=np.inf)
    previous = {1: at_zero, -1: at_zero}
    for step, sign in product(range(1, MAX_STRENGTH * STEPS_PER_UNIT + 1), (1, -1)):
        if not is_open.any():
            break
        before, here = previous[sign], np.full(count, np.nan)
        here[is_open] = gaps(sign * step / STEPS_PER_UNIT, np.flatnonzero(is_open))
        crosses = (before * here <= 0) & (np.minimum(np.abs(before), np.abs(here)) <= SMALL_GAP)
        nearer = np.where(crosses & (np.abs(before) <= np.abs(here)), step - 1, step)
        best = np.where(crosses | (np.abs(here) < least), sign * nearer / STEPS_PER_UNIT, best)
        least, previous[sign], is_open = np.fmin(least, np.abs(here)), here, is_open & ~crosses
    return best


def sweep(state: Strength) -> dict[float, Strength]:
    """From no contrast to twice the fitted one."""
    strengths = [round((state.strength or 0.5) * step / 6, 6) for step in range(13)]
    return {strength: replace(state, strength=strength) for strength in strengths}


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
    reads_group=True,
)
