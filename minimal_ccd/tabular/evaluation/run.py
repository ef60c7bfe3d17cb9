"""Carries a plan out: fit, then predict. Every method and every variant takes this one path."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from minimal_ccd.ask.arguments import parse_choices
from minimal_ccd.engines.backend import Backend
from minimal_ccd.prompt import VALUES
from minimal_ccd.tabular import experiments
from minimal_ccd.tabular.evaluation.fit import Fit, fit_methods, fit_thresholds, made_for
from minimal_ccd.tabular.evaluation.margins import (
    Predictions,
    check_lengths,
    cut,
    predict_freely,
    score,
)
from minimal_ccd.tabular.evaluation.plan import Plan
from minimal_ccd.tabular.experiments import Study, Variant
from minimal_ccd.tabular.methods import simple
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
    fit = fit if plan.saved else replace(fit, made_for=made_for(task, backend))
    return Evaluation(fit, scorers, *stages)


def _fit(backend: Backend, plan: Plan) -> Fit:
    if plan.saved:
        plan.saved.check(plan.task, backend, plan.methods)
        return plan.saved
    # Before the fits, which may take an hour. Contexts are checked once they are known.
    choices = parse_choices(plan.options.choices)
    plain = simple.zero_shot(Settings(plan.task, backend.model.layer_count, (), choices))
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
        # Answers that start alike fix the scoring too.
        fixed_choices={
            *plan.options.choices,
            *(k for k, v in fit.choices.items() if v != VALUES[k][0]),
        },
        has_system_message=backend.model.tokenizer.has_system_message,
    )
    return dict(experiments.variants(plan.parts, study))
