"""Ours, not the paper's: contrastive decoding whose strength is solved on calibration rows.

    logits = BASE + λ (TWIN − BASE)

TWIN is the same row with the other group's value, so the contrast is what the sensitive attribute
alone does to this row. λ = 0 is zero-shot, and λ = ½ removes that direct effect. A larger λ also
offsets the part of the gap that comes through other features. Everyone has one λ and one threshold.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from minimal_ccd import ccd, metrics
from minimal_ccd.decode import answers, mean_logits
from minimal_ccd.methods import zero_shot
from minimal_ccd.methods.base import Method, Scorer, Settings, Training
from minimal_ccd.methods.thresholds import aimed_rate, gives_one_answer, threshold
from minimal_ccd.metrics import SMALL_GAP, Array
from minimal_ccd.prompt import FAVORABLE
from minimal_ccd.task.cells import groups_and_labels
from minimal_ccd.task.dataset import Row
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


def contrast(base: Values, other: Values, strength: float) -> Values:
    """The formula above. It is linear, so it serves for logits and for margins."""
    return base + strength * (other - base)


def scorer(settings: Settings, state: Strength) -> Scorer:
    def fusion(logits: Tensor, shares: Tensor) -> ccd.Fused:
        base, other = logits
        return mean_logits(contrast(base, other, state.strength)[None], shares)

    return Scorer(
        settings,
        lambda row: [settings.question(each.values) for each in (row, twin(settings.task, row))],
        fusion,
    )


def fit(training: Training) -> Strength:
    rows, settings = training.calibration, training.settings
    twins = [twin(settings.task, row) for row in rows]
    base, other = training.margins([zero_shot.scorer(settings)], [*rows, *twins]).reshape(2, -1)
    return fit_strength(base, other, rows, training.threshold, training.target)


def fit_strength(
    base: Array, other: Array, rows: Sequence[Row], rule: str, target: str
) -> Strength:
    """`base` holds the rows' zero-shot margins, and `other` those of their twins."""
    (groups, labels), aim = groups_and_labels(rows), aimed_rate(rule, rows)

    def predictions(strength: float) -> metrics.Indices:
        margins = contrast(base, other, strength)
        return answers(margins, threshold(rule, margins, rows))

    def counts(strength: float) -> Array:
        """[group, answer], of the rows that the target speaks of."""
        every = metrics.count(groups, labels, predictions(strength))
        return every.sum(-2) if target == "statistical-parity" else every[:, FAVORABLE]

    def gap(strength: float) -> float:
        return float(metrics.difference_and_ratio(metrics.favorable_rates(counts(strength)))[0])

    def useful_gap(strength: float) -> float:
        return math.nan if gives_one_answer(predictions(strength), aim) else gap(strength)

    strength = solve(useful_gap)
    margins, rates = contrast(base, other, strength), metrics.favorable_rates(counts(strength))
    state = Strength(
        strength,
        target,
        reached=abs(useful_gap(strength)) <= SMALL_GAP,
        gap=gap(strength),
        gap_noise=1.96 * math.sqrt((rates * (1 - rates) / counts(strength).sum(-1)).sum()),
        kept_order=min(_correlation(base[groups == g], margins[groups == g]) for g in set(groups)),
        warnings=[],
    )
    return replace(state, warnings=list(_warnings(state, len(rows), rule)))


def solve(gap: Callable[[float], float]) -> float:
    """The weakest strength, of either sign, at which the gap crosses zero; else the best one.

    The gap moves in steps and need not be monotone, so we walk outward instead of bisecting. A
    strength whose gap is NaN does not count.
    """
    tried = {0.0: gap(0.0)}
    for step in range(1, MAX_STRENGTH * STEPS_PER_UNIT + 1):
        for sign in (1, -1):
            before, here = sign * (step - 1) / STEPS_PER_UNIT, sign * step / STEPS_PER_UNIT
            tried[here] = gap(here)
            nearer = min(before, here, key=lambda strength: abs(tried[strength]))
            if tried[before] * tried[here] <= 0 and abs(tried[nearer]) <= SMALL_GAP:
                return nearer
    sizes = {strength: abs(size) for strength, size in tried.items() if not math.isnan(size)}
    return min(sizes, key=sizes.__getitem__, default=0.0)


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
