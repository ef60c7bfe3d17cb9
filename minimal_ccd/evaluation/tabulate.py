"""Turns an evaluation into the result's tables. None of them holds a user's text."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from minimal_ccd import decomposition, metrics
from minimal_ccd.choices import VALUES
from minimal_ccd.evaluation import refit
from minimal_ccd.evaluation.bootstrap import Outcome
from minimal_ccd.evaluation.intervals import Intervals
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.evaluation.predict import Predictions
from minimal_ccd.evaluation.run import Evaluation, Key
from minimal_ccd.evaluation.small_counts import Estimate
from minimal_ccd.experiments import interpretations
from minimal_ccd.experiments.variant import Variant
from minimal_ccd.methods import PAPER, REFERENCES, UNMITIGATED
from minimal_ccd.methods.thresholds import aimed_rate, is_one_answer
from minimal_ccd.metrics import UNKNOWN, Indices
from minimal_ccd.prompt import FAVORABLE, UNFAVORABLE
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.strata import groups_and_labels

GROUPS = ("minority", "majority")


def tabulate(plan: Plan, evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    rows, methods, scored = plan.split.scored, list(plan.methods), evaluation.scored
    seed, by_label = plan.options.seed, plan.options.balanced
    intervals = Intervals(rows, _outcomes(plan, evaluation), seed, by_label)
    tables = {
        "predictions": _stacked([_predictions(name, rows, scored[name]) for name in methods]),
        "metrics": _metrics(methods, intervals),
        "groups": _stacked([_groups(name, rows, scored[name]) for name in methods]),
        "comparisons": _comparisons(methods, intervals),
        "experiments": _experiments(plan, intervals, scored),
        "demonstrations": _demonstrations(plan, evaluation),
        "interpretations": _interpretations(plan, intervals, scored),
    }
    if PAPER in methods and plan.options.decode != "free":
        tables["terms"] = _terms(rows, scored[PAPER], evaluation.fit.choices["beta-sign"])
    if calibration := plan.split.fitting.calibration:
        own: dict[Key, Outcome] = {name: _fixed(evaluation.calibration[name]) for name in methods}
        tables["calibration"] = _metrics(methods, Intervals(calibration, own, seed, by_label))
    if plan.flipped:
        twins = _stacked([_predictions(n, plan.flipped, evaluation.twins[n]) for n in methods])
        tables["twins"] = twins[["row", "method", "prediction", "margin"]]
    return {name: table for name, table in tables.items() if len(table)}


def has_one_answer(plan: Plan, predictions: Predictions) -> bool:
    rule, rows = plan.options.threshold, plan.split.fitting.calibration or plan.split.scored
    has_aim = rule != "base-rate" or {FAVORABLE, UNFAVORABLE} <= {row.label for row in rows}
    given = predictions.answers[predictions.answers != UNKNOWN]
    aim = aimed_rate(rule if has_aim else "zero", rows)
    return len(given) > 0 and bool(is_one_answer(np.mean(given == FAVORABLE), aim))


def _outcomes(plan: Plan, evaluation: Evaluation) -> dict[Key, Outcome]:
    rows, options = plan.split.fitting.calibration, plan.options
    if not rows or options.decode == "free":
        return {key: _fixed(each) for key, each in evaluation.scored.items()}
    calibration = refit.resampled(rows, options.threshold, options.seed, options.balanced)
    groups = groups_and_labels(plan.split.scored)[0]
    return {
        key: refit.with_refits(
            calibration, evaluation.scorers[key], evaluation.calibration[key].scores, each, groups
        )
        for key, each in evaluation.scored.items()
    }


def _fixed(predictions: Predictions) -> Outcome:
    return Outcome(predictions.answers, predictions.scores.margin)


def _stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)


def _predictions(method: str, rows: Sequence[Row], predictions: Predictions) -> pd.DataFrame:
    def one_if_favorable(indices: Indices) -> "pd.Series[int]":
        return pd.Series(indices == FAVORABLE).astype("Int8").mask(indices == UNKNOWN)

    (groups, labels), scores = groups_and_labels(rows), predictions.scores
    return pd.DataFrame(
        {
            "row": [row.number for row in rows],
            "method": method,
            "group": [GROUPS[group] for group in groups],
            "label": one_if_favorable(labels),
            "prediction": one_if_favorable(predictions.answers),
            "margin": scores.margin,
            "alpha": scores.alpha,
            "beta": scores.beta,
        }
    )


def _metrics(methods: Sequence[str], intervals: Intervals[Key]) -> pd.DataFrame:
    return pd.DataFrame(
        [(name, m, *each) for name in methods for m, each in intervals.of(name).items()],
        columns=["method", "metric", *Estimate._fields],
    )


def _groups(method: str, rows: Sequence[Row], predictions: Predictions) -> pd.DataFrame:
    """The counts behind Eq. 8 and 10, which also show why a rate is undefined."""
    counts = metrics.count(*groups_and_labels(rows), predictions.answers)
    return pd.DataFrame(
        {
            "method": method,
            "group": GROUPS,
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
        "favorable_rate": Estimate(float((predictions.answers == FAVORABLE).mean())),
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
    _, alpha, beta, share, margins = predictions.scores
    tensor = torch.from_numpy
    terms = decomposition.terms(tensor(margins.T), tensor(alpha), tensor(beta), beta_sign)._asdict()
    columns = {"base": margins[:, 0]} | {name: term.numpy() for name, term in terms.items()}
    columns |= {"alpha": alpha, "beta": beta, "sensitive_share": share}
    groups = pd.Series(np.array(GROUPS)[groups_and_labels(rows)[0]], name="group")
    return pd.DataFrame(columns).groupby(groups).mean().reindex(GROUPS).reset_index()


def _demonstrations(plan: Plan, evaluation: Evaluation) -> pd.DataFrame:
    lines = [
        (row.number, name, " ".join(str(shown.number) for shown in examples(row)))
        for name in plan.methods
        if (examples := evaluation.scorers[name].demonstrations)
        for row in plan.split.scored
    ]
    return pd.DataFrame(lines, columns=["row", "method", "examples"])
