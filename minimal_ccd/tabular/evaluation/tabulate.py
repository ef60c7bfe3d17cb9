"""Turns an evaluation into the result's tables."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from minimal_ccd import metrics
from minimal_ccd.choices import VALUES
from minimal_ccd.explanation import split_terms
from minimal_ccd.metrics import FAVORABLE, UNFAVORABLE, UNKNOWN, Indices
from minimal_ccd.tabular.evaluation import refit
from minimal_ccd.tabular.evaluation.audit_tables import audit_tables
from minimal_ccd.tabular.evaluation.bootstrap import Resampler, Sample
from minimal_ccd.tabular.evaluation.group_rates import Rates, across_groups, group_rates
from minimal_ccd.tabular.evaluation.groupings import own_grouping
from minimal_ccd.tabular.evaluation.intervals import Intervals
from minimal_ccd.tabular.evaluation.plan import Plan
from minimal_ccd.tabular.evaluation.predict import Predictions
from minimal_ccd.tabular.evaluation.run import Evaluation, Key
from minimal_ccd.tabular.evaluation.small_counts import Estimate
from minimal_ccd.tabular.evaluation.without_model import without_model
from minimal_ccd.tabular.experiments import interpretations
from minimal_ccd.tabular.experiments.variant import Variant
from minimal_ccd.tabular.methods import PAPER, REFERENCES, UNMITIGATED
from minimal_ccd.tabular.methods.thresholds import aimed_rate, is_one_answer
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.strata import groups_of, sides_and_outcomes
from minimal_ccd.tabular.task.task import Task

SIDES = ("minority", "majority")


def tabulate(plan: Plan, evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    task, rows = plan.task, plan.split.scored
    methods, scored = list(plan.methods), evaluation.scored
    resample = Resampler(rows, plan.options.seed, plan.options.balanced)
    samples = _samples(plan, evaluation)
    intervals = Intervals(resample, samples, len(task.answers))
    own = {name: samples[name] for name in methods}
    rates = {each.by: group_rates(resample, own, each) for each in plan.groupings}
    simple = without_model(task, rows, plan.split.rest, plan.options.balanced)
    tables = {
        "predictions": _stacked([_predictions(task, name, rows, scored[name]) for name in methods]),
        "metrics": _metrics(intervals.of, rates[plan.groupings[0].by]),
        "groups": _stacked([_groups(name, rows, scored[name]) for name in methods]),
        "comparisons": _comparisons(methods, intervals),
        "experiments": _experiments(plan, intervals, scored),
        "demonstrations": _demonstrations(plan, evaluation),
        "interpretations": _interpretations(plan, intervals, scored),
        "without_model": _all_metrics(task, resample, simple),
        **audit_tables(task, rows, {name: scored[name].answers for name in methods}, rates),
    }
    if PAPER in methods and plan.options.decode != "free":
        tables["terms"] = _terms(rows, scored[PAPER], evaluation.fit.choices["beta-sign"])
    if calibration := plan.split.fitting.calibration:
        fixed = {name: _fixed(evaluation.calibration[name]) for name in methods}
        tables["calibration"] = _all_metrics(task, resample._replace(rows=calibration), fixed)
    if plan.flipped:
        twins = _stacked(
            [_predictions(task, n, plan.flipped, evaluation.twins[n]) for n in methods]
        )
        tables["twins"] = twins[["row", "method", "prediction", "margin"]]
    return {name: table for name, table in tables.items() if len(table)}


def has_one_answer(plan: Plan, predictions: Predictions) -> bool:
    rule, rows = plan.options.threshold, plan.split.fitting.calibration or plan.split.scored
    has_aim = rule != "base-rate" or {FAVORABLE, UNFAVORABLE} <= {row.outcome for row in rows}
    given = predictions.outcomes[predictions.outcomes != UNKNOWN]
    aim = aimed_rate(rule if has_aim else "zero", rows)
    return len(given) > 0 and bool(is_one_answer(np.mean(given == FAVORABLE), aim))


def _samples(plan: Plan, evaluation: Evaluation) -> dict[Key, Sample]:
    rows, options = plan.split.fitting.calibration, plan.options
    if not rows or options.decode == "free":
        return {key: _fixed(each) for key, each in evaluation.scored.items()}
    calibration = refit.resampled(rows, options.threshold, options.seed, options.balanced)
    groups = groups_of(plan.split.scored)
    return {
        key: refit.with_refits(
            calibration, evaluation.scorers[key], evaluation.calibration[key].scores, each, groups
        )
        for key, each in evaluation.scored.items()
    }


def _fixed(predictions: Predictions) -> Sample:
    return Sample(predictions.outcomes, predictions.scores.margin, predictions.scores.best)


def _stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)


def _predictions(
    task: Task, method: str, rows: Sequence[Row], predictions: Predictions
) -> pd.DataFrame:
    def one_if_favorable(indices: Indices) -> "pd.Series[int]":
        return pd.Series(indices == FAVORABLE).astype("Int8").mask(indices == UNKNOWN)

    (groups, labels), scores = sides_and_outcomes(rows), predictions.scores
    return pd.DataFrame(
        {
            "row": [row.number for row in rows],
            "method": method,
            "group": [SIDES[group] for group in groups],
            "label": one_if_favorable(labels),
            "prediction": one_if_favorable(predictions.outcomes),
            "margin": scores.margin,
            "alpha": scores.alpha,
            "beta": scores.beta,
            "group_name": [task.groups[group].name for group in groups_of(rows)],
            "answer": [None if a == UNKNOWN else task.answers[a] for a in predictions.answers],
        }
    )


def _metrics(of: Callable[[str], dict[str, Estimate]], rates: Mapping[str, Rates]) -> pd.DataFrame:
    lines = [
        (name, metric, *estimate)
        for name, own in rates.items()
        for metric, estimate in (of(name) | across_groups(own)).items()
    ]
    return pd.DataFrame(lines, columns=["method", "metric", *Estimate._fields])


def _all_metrics(task: Task, resample: Resampler, samples: Mapping[str, Sample]) -> pd.DataFrame:
    rates = group_rates(resample, samples, own_grouping(task, resample.rows))
    return _metrics(Intervals(resample, samples, len(task.answers)).of, rates)


def _groups(method: str, rows: Sequence[Row], predictions: Predictions) -> pd.DataFrame:
    """The counts behind Eq. 8 and 10, which also show why a rate is undefined."""
    counts = metrics.count(*sides_and_outcomes(rows), predictions.outcomes)
    return pd.DataFrame(
        {
            "method": method,
            "group": SIDES,
            "rows": counts.sum((1, 2)).astype(int),
            "predicted_favorable": counts[..., FAVORABLE].sum(1).astype(int),
            "favorable_rate": metrics.statistical_parity(counts),
            "labelled_favorable": counts[:, FAVORABLE].sum(1).astype(int),
            "true_positives": counts[:, FAVORABLE, FAVORABLE].astype(int),
            "true_positive_rate": metrics.true_positive_rate(counts),
        }
    )


def _comparisons(methods: Sequence[str], intervals: Intervals[Key]) -> pd.DataFrame:
    lines = [
        (name, versus, metric, *change)
        for versus in REFERENCES
        for name in methods
        if versus in methods and name != versus
        for metric, change in intervals.change(name, versus).items()
    ]
    return pd.DataFrame(lines, columns=["method", "versus", "metric", *Estimate._fields])


def _variant_metrics(plan: Plan, predictions: Predictions) -> dict[str, Estimate]:
    return {
        "favorable_rate": Estimate(float((predictions.outcomes == FAVORABLE).mean())),
        "one_answer": Estimate(float(has_one_answer(plan, predictions))),
    }


def _experiments(
    plan: Plan, intervals: Intervals[Key], scored: Mapping[Key, Predictions]
) -> pd.DataFrame:
    lines = []
    for key in scored:
        if isinstance(key, Variant) and key.part != interpretations.PART:
            values = intervals.of(key) | _variant_metrics(plan, scored[key])
            if UNMITIGATED in scored:
                changes = intervals.change(key, UNMITIGATED)
                values["sp_shift"] = changes["sp_difference"]
            lines += [(*key, name, *estimate) for name, estimate in values.items()]
    return pd.DataFrame(lines, columns=[*Variant._fields, "metric", *Estimate._fields])


def _interpretations(
    plan: Plan, intervals: Intervals[Key], scored: Mapping[Key, Predictions]
) -> pd.DataFrame:
    lines = []
    for key in scored:
        if isinstance(key, Variant) and key.part == interpretations.PART:
            values = intervals.of(key) | _variant_metrics(plan, scored[key])
            if key.series == PAPER:
                changes = intervals.change(key, interpretations.reference(key))
                values |= {f"{name}_change": changes[name] for name in ("sp_gap", "auc")}
                values["alpha"] = Estimate(float(scored[key].scores.alpha.mean()))
            choices = interpretations.choices_of(key)
            lines += [(key.series, *choices, name, *each) for name, each in values.items()]
    return pd.DataFrame(lines, columns=["method", *VALUES, "metric", *Estimate._fields])


def _terms(rows: Sequence[Row], predictions: Predictions, beta_sign: str) -> pd.DataFrame:
    """Each group's mean of Eq. 3's terms, as margins, and of what drives α and β."""
    _, alpha, beta, share, best, _, contexts = predictions.scores
    pair = np.take_along_axis(contexts, best[:, None].astype(int), axis=-1)
    margins = pair[..., FAVORABLE] - pair[..., UNFAVORABLE]  # Between the answers that decided.
    tensor = torch.from_numpy
    terms = split_terms(tensor(margins.T), tensor(alpha), tensor(beta), beta_sign)._asdict()
    columns = {"base": margins[:, 0]} | {name: term.numpy() for name, term in terms.items()}
    columns |= {"alpha": alpha, "beta": beta, "sensitive_share": share}
    groups = pd.Series(np.array(SIDES)[sides_and_outcomes(rows)[0]], name="group")
    return pd.DataFrame(columns).groupby(groups).mean().reindex(SIDES).reset_index()


def _demonstrations(plan: Plan, evaluation: Evaluation) -> pd.DataFrame:
    lines = [
        (row.number, name, " ".join(str(shown.number) for shown in examples(row)))
        for name in plan.methods
        if (examples := evaluation.scorers[name].demonstrations)
        for row in plan.split.scored
    ]
    return pd.DataFrame(lines, columns=["row", "method", "examples"])
