"""Ours, not the paper's: contrastive decoding whose strength is solved on calibration rows.

    logits = BASE + λ (TWIN − BASE)

TWIN is the same row with the other group's value, so the contrast is what the sensitive attribute
alone does to this row. λ = 0 is zero-shot, and λ = ½ removes that direct effect. A larger λ also
offsets the part of the gap that comes through other features. Everyone has one λ and one threshold.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from minimal_ccd import ccd, metrics
from minimal_ccd.methods.base import (
    Margins,
    Method,
    Rule,
    Setup,
    State,
    Workbench,
    without_coefficients,
)
from minimal_ccd.methods.thresholds import aimed_rate, gives_one_answer, threshold
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question
from minimal_ccd.task.task import Task
from minimal_ccd.task.twins import all_group_values, twin

MAX_STRENGTH = 8
STEPS_PER_UNIT = 100


def questions(task: Task, row: Row) -> list[Question]:
    return [Question(row.values), Question(twin(task, row).values)]


def rule(setup: Setup, state: State) -> Rule:
    def fuse(logits: Tensor, shares: Tensor) -> ccd.Fused:
        base, other = logits
        return without_coefficients(base + state["strength"] * (other - base))

    return Rule(lambda row: questions(setup.task, row), fuse)


def fit(bench: Workbench) -> State:
    rows, options = bench.calibration, bench.options
    asked = [question for row in rows for question in questions(bench.task, row)]
    base, other = bench.margins(asked, "Fitting fair-ccd-fitted").reshape(-1, 2).T
    return fit_strength(base, other - base, rows, options.threshold, options.target)


def fit_strength(
    base: Margins, contrast: Margins, rows: Sequence[Row], threshold_rule: str, target: str
) -> State:
    # Equal opportunity is parity among the rows whose label is favorable.
    counted = np.array([target == "statistical-parity" or bool(row.is_favorable) for row in rows])
    minority = np.array([row.minority for row in rows], bool)
    groups, aim = (counted & minority, counted & ~minority), aimed_rate(threshold_rule, rows)

    def predictions(strength: float) -> Margins:
        margins = base + strength * contrast
        return (margins > threshold(threshold_rule, margins, rows)).astype(float)

    def gap(favorable: Margins) -> float:
        return float(favorable[groups[0]].mean() - favorable[groups[1]].mean())

    def useful_gap(strength: float) -> float:
        favorable = predictions(strength)
        return math.nan if gives_one_answer(favorable, aim) else gap(favorable)

    strength = solve(useful_gap)
    favorable, margins = predictions(strength), base + strength * contrast
    state = {
        "strength": strength,
        "target": target,
        "reached": abs(useful_gap(strength)) <= metrics.SMALL_GAP,
        "gap": gap(favorable),
        "gap_noise": 1.96 * float(np.sqrt(sum(favorable[g].var() / g.sum() for g in groups))),
        "kept_order": min(_correlation(base[g], margins[g]) for g in (minority, ~minority)),
    }
    return state | {"warnings": list(_warnings(state, len(rows), threshold_rule))}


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
            if tried[before] * tried[here] <= 0 and abs(tried[nearer]) <= metrics.SMALL_GAP:
                return nearer
    sizes = {strength: abs(size) for strength, size in tried.items() if not math.isnan(size)}
    return min(sizes, key=sizes.__getitem__, default=0.0)


def curve(state: State) -> list[float]:
    """Strengths for the report's curve: from none to twice the fitted one."""
    return [round((state["strength"] or 0.5) * step / 6, 6) for step in range(13)]


def _correlation(first: Margins, second: Margins) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if first.var() and second.var() else 1.0


def _warnings(state: State, count: int, threshold_rule: str) -> Iterator[str]:
    if not state["reached"]:
        remedy = "--threshold base-rate" if threshold_rule == "zero" else "more --calibration-rows"
        yield (
            f"fair-ccd-fitted did not reach {state['target']}: no strength up to ±{MAX_STRENGTH} "
            f"brings the calibration rows' gap within {metrics.SMALL_GAP} with both answers in "
            f"use. It leaves {state['gap']:+.2f}. Try {remedy}, or group-thresholds."
        )
    elif state["gap_noise"] > metrics.SMALL_GAP:
        yield (
            f"fair-ccd-fitted: {count:,} calibration rows fix the gap only to about "
            f"±{state['gap_noise']:.2f}. Four times the --calibration-rows halve that."
        )
    if state["kept_order"] < 0.5:
        yield (
            "fair-ccd-fitted needed so strong a contrast that it reshuffles rows within a group "
            f"(correlation with zero-shot {state['kept_order']:.2f}). Prefer group-thresholds."
        )


FAIR_CCD_FITTED = Method(
    "Ours: a contrast with the row's twin, as strong as the calibration rows ask for.",
    rule,
    fit,
    check=all_group_values,
    calibrates=True,
)
