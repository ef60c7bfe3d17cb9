"""Carries a plan out: fit, then predict. Every method and every variant takes this one path."""

from collections.abc import Mapping
from dataclasses import dataclass

from minimal_ccd.ask.arguments import parse_choices
from minimal_ccd.engines.backend import Backend
from minimal_ccd.tabular import experiments
from minimal_ccd.tabular.evaluation.fitting import fit_methods, fit_thresholds
from minimal_ccd.tabular.evaluation.margins import (
    Predictions,
    check_lengths,
    cut,
    predict_freely,
    score,
)
from minimal_ccd.tabular.evaluation.plan import Plan
from minimal_ccd.tabular.evaluation.same_path import check_same_path
from minimal_ccd.tabular.evaluation.saved_fit import Fit
from minimal_ccd.tabular.experiments.variant import Study, Variant
from minimal_ccd.tabular.methods import PAPER, zero_shot
from minimal_ccd.tabular.methods.base import Scorer, Settings
from minimal_ccd.tabular.task.rows import twin

Key = str | Variant  # A method's name, or one of the experiments' variants.


@dataclass(frozen=True)
class Evaluation:
    fit: Fit
    scorers: Mapping[Key, Scorer]
    calibration: Mapping[Key, Predictions]
    scored: Mapping[Key, Predictions]
    twins: Mapping[Key, Predictions]  # Of the plan's flipped rows, for the methods alone.


def evaluate(backend: Backend, plan: Plan) -> Evaluation:
    task, options, calibration = plan.task, plan.options, plan.split.fitting.calibration
    fit = _fit(backend, plan)
    settings = fit.settings(task, backend.model)
    methods = fit.scorers(settings, plan.methods)
    if PAPER in methods:
        check_same_path(backend.model, methods[PAPER], plan.split.scored[0], options)
    variants = {} if plan.saved else _variants(backend, plan, settings, fit)
    scorers: dict[Key, Scorer] = {**methods, **variants}  # type: ignore[dict-item]
    thresholds = fit.thresholds | fit_thresholds(backend, variants, fit.threshold, calibration)

    stages: list[dict[Key, Predictions]] = []
    for stage, keys, rows in (
        ("Calibrating", scorers, calibration),
        ("Scoring", scorers, plan.split.scored),
        ("Scoring twins", methods, [twin(task, row) for row in plan.flipped]),
    ):
        chosen, most = {key: scorers[key] for key in keys if rows}, options.max_tokens
        if options.decode == "free":
            stages.append(
                {k: predict_freely(backend, str(k), chosen[k], rows, most) for k in chosen}
            )
        else:
            scores = score(backend, chosen, rows, stage)
            stages.append({key: cut(scores[key], thresholds[key].of_rows(rows)) for key in chosen})
    return Evaluation(fit, scorers, *stages)


def _fit(backend: Backend, plan: Plan) -> Fit:
    if plan.saved:
        plan.saved.check(plan.task, backend.model, plan.methods)
        return plan.saved
    # Before the fits, which may take an hour. Contexts are checked once they are known.
    choices = parse_choices(plan.options.choices)
    plain = zero_shot.scorer(Settings(plan.task, backend.model.layer_count, (), choices))
    check_lengths(backend, [plain], plan.split.scored)
    source = plan.train or plan.data
    return fit_methods(backend, plan.task, plan.options, plan.methods, plan.split.fitting, source)


def _variants(backend: Backend, plan: Plan, settings: Settings, fit: Fit) -> dict[Variant, Scorer]:
    study = Study(
        settings,
        plan.methods,
        fit.states,
        plan.split.fitting.pool,
        plan.options.all_sizes,
        plan.options.seed,
        fixed_choices=plan.options.choices.keys(),
        has_system_message=backend.model.tokenizer.has_system_message,
    )
    return dict(experiments.variants(plan.parts, study))
