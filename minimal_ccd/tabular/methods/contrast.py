"""What our two methods share: a contrast whose strength is fitted on the calibration rows.

Each method gives its questions and its formula. strength.py does the search.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import ccd, metrics
from minimal_ccd.decode import Fusion, mean_logits
from minimal_ccd.metrics import SMALL_GAP, Array, Indices
from minimal_ccd.prompt import Question
from minimal_ccd.tabular.methods.base import Method, Scorer, Settings, Training
from minimal_ccd.tabular.methods.strength import MAX_STRENGTH, Problem
from minimal_ccd.tabular.task.rows import Row

Values = TypeVar("Values", Tensor, Array)
LEAST_KEPT_ORDER, LEAST_ROWS = 0.5, 10


class Formula(Protocol):
    def __call__(self, logits: Values, strength: Values) -> Values:
        """logits [C, ..., A] and a strength that broadcasts to [..., A] -> [..., A]."""


@dataclass(frozen=True)
class Strength:
    strength: float  # The common one. The next fields tell how it does on the calibration rows.
    target: str
    reached: bool
    gap: float  # Between the sides. Of a target's two, the larger.
    gap_noise: float  # Half the width of the gap's 95% interval.
    kept_order: float  # The least correlation with zero-shot within a group.
    warnings: list[str]
    by_group: list[float] = field(default_factory=list)  # Without these, all have the common one.

    def of(self, group: int | None) -> float:
        return self.by_group[group] if self.by_group and group is not None else self.strength


@dataclass(frozen=True)
class Contrast:
    """Below, `scores` [N, C, A] holds the answers' scores for each of the rows' questions."""

    name: str
    questions: Callable[[Settings, Row], Sequence[Question]]
    fuse: Formula  # At a strength of zero it is zero-shot.
    is_by_group: bool  # Each group gets a strength of its own.

    def method(self, summary: str) -> Method[Strength]:
        return Method(
            summary,
            self.scorer,
            Strength,
            self.fit,
            warnings=lambda state: state.warnings,
            sweep=_sweep,
            calibrates=True,
            has_target=True,
            reads_group=self.is_by_group,
        )

    def scorer(self, settings: Settings, state: Strength) -> Scorer:
        def fusion_of_rows(rows: Sequence[Row]) -> Fusion:
            strengths = torch.tensor([[state.of(row.group)] for row in rows], dtype=torch.float64)

            def fusion(logits: Tensor, shares: Tensor) -> ccd.Fused:
                return mean_logits(self.fuse(logits, strengths)[None])

            return fusion

        def refit(
            scores: Array, rows: Sequence[Row], rule: str, weights: Array
        ) -> Callable[[Array, Indices, Indices], Array]:
            problem = self.problem(settings, scores, rows, rule, state.target, weights)
            found = self._by_group(settings, problem, problem.common_strengths())
            return lambda own, groups, which: self.margins(settings, own, found[which][:, groups])

        questions = partial(self.questions, settings)
        return Scorer(settings, questions, fusion_of_rows=fusion_of_rows, refit=refit)

    def fit(self, training: Training) -> Strength:
        rows, settings = training.calibration, training.settings
        [scores] = training.scores([Scorer(settings, partial(self.questions, settings))], rows)
        return self.fit_strength(settings, scores, rows, training.threshold, training.target)

    def fit_strength(
        self, settings: Settings, scores: Array, rows: Sequence[Row], rule: str, target: str
    ) -> Strength:
        problem = self.problem(settings, scores, rows, rule, target, np.ones((1, len(rows))))
        common = problem.common_strengths()
        by_group = self._by_group(settings, problem, common)[0]
        trial, groups = problem.at(common[:, None], np.arange(1)), problem.groups
        worst = np.abs(trial.gaps[0]).argmax()
        gap, counts = float(trial.gaps[0, worst]), trial.counts[0, worst]
        rates = metrics.favorable_rates(counts)
        base, fused = self.margins(settings, scores, np.outer([0, 1], by_group[groups]))
        sizes = np.bincount(
            groups
        )  # A few rows' correlation says nothing, unless no group has more.
        members = [groups == g for g in np.flatnonzero(sizes >= min(LEAST_ROWS, sizes.max()))]
        state = Strength(
            float(common[0]),
            target,
            reached=abs(gap) <= SMALL_GAP and not trial.is_useless[0],
            gap=gap,
            gap_noise=1.96 * math.sqrt((rates * (1 - rates) / counts.sum(-1)).sum()),
            kept_order=min(_correlation(base[own], fused[own]) for own in members),
            warnings=[],
            by_group=by_group.tolist() if self.is_by_group else [],
        )
        return replace(state, warnings=list(_warnings(self.name, state, len(rows), rule)))

    def margins(self, settings: Settings, scores: Array, strengths: Array) -> Array:
        """Strengths [b, N or 1] -> margins [b, N]."""
        return settings.margins(self.fuse(scores.swapaxes(0, 1), strengths[..., None]))

    def problem(
        self,
        settings: Settings,
        scores: Array,
        rows: Sequence[Row],
        rule: str,
        target: str,
        weights: Array,
    ) -> Problem:
        def margins(strengths: Array, places: Indices) -> Array:
            return self.margins(settings, scores[places], strengths)

        return Problem(margins, rows, rule, target, weights)

    def _by_group(self, settings: Settings, problem: Problem, common: Array) -> Array:
        """[B] -> [B, groups]."""
        count = len(settings.task.groups)
        if self.is_by_group:
            return problem.group_strengths(common, count)
        return np.tile(common, (count, 1)).T


def _sweep(state: Strength) -> dict[float, Strength]:
    """From no contrast to twice the fitted one."""
    common, own = state.strength or 0.5, state.by_group if state.strength else []
    return {
        round(common * step / 6, 6): replace(
            state, strength=round(common * step / 6, 6), by_group=[s * step / 6 for s in own]
        )
        for step in range(13)
    }


def _correlation(first: Array, second: Array) -> float:
    """Where the first has no order, none is lost."""
    return float(
        np.corrcoef(first, second)[0, 1] if first.var() and second.var() else not first.var()
    )


def _warnings(name: str, state: Strength, count: int, rule: str) -> Iterator[str]:
    if not state.reached:
        remedy = "--threshold base-rate" if rule == "zero" else "more --calibration-rows"
        yield (
            f"{name} did not reach {state.target}: no strength up to ±{MAX_STRENGTH} "
            f"brings the calibration rows' gap within {SMALL_GAP} with both answers in "
            f"use. It leaves {state.gap:+.2f}. Try {remedy}, or group-thresholds."
        )
    elif state.gap_noise > SMALL_GAP:
        yield (
            f"{name}: {count:,} calibration rows measure the gap only to about "
            f"±{state.gap_noise:.2f}. Four times as many --calibration-rows would halve that."
        )
    if state.reached and state.target == "equalized-odds":
        yield (
            f"{name} has one strength for the two gaps of equalized odds. On the "
            f"calibration rows the larger of them is {state.gap:+.2f}."
        )
    if state.kept_order < LEAST_KEPT_ORDER:
        yield (
            f"{name} needed so strong a contrast that it loses the ranking: it reshuffles rows "
            f"within a group (correlation with zero-shot {state.kept_order:.2f}). Prefer "
            "group-thresholds."
        )
