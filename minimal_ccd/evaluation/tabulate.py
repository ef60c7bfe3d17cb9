"""Turns an evaluation into the result's tables. None of them holds a user's text."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from minimal_ccd import metrics
from minimal_ccd.evaluation import bootstrap
from minimal_ccd.evaluation.bootstrap import Draws, Estimate
from minimal_ccd.evaluation.experiments import Variant
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.evaluation.run import Evaluation, Key, Outcome
from minimal_ccd.task.dataset import Row

GROUPS = ("minority", "majority")
REFERENCES = ("zero-shot", "group-thresholds")  # What each method is compared with.
_Maker = Callable[[str, Sequence[Row], Outcome], pd.DataFrame]


def tabulate(plan: Plan, evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    rows, methods, scored = plan.split.scored, plan.methods, evaluation.scored
    draws = _resample(plan, rows, scored)

    def stacked(make: _Maker, rows: Sequence[Row], outcomes: Mapping[Key, Outcome]) -> pd.DataFrame:
        return pd.concat([make(name, rows, outcomes[name]) for name in methods], ignore_index=True)

    tables = {
        "predictions": stacked(_predictions, rows, scored),
        "metrics": _metrics(methods, draws),
        "groups": stacked(_groups, rows, scored),
        "comparisons": _comparisons(methods, draws),
        "experiments": _experiments(plan, draws, scored),
        "demonstrations": _demonstrations(plan, evaluation),
    }
    if calibration := plan.split.calibration:
        outcomes: dict[Key, Outcome] = {name: evaluation.calibration[name] for name in methods}
        tables["calibration"] = _metrics(methods, _resample(plan, calibration, outcomes))
    if plan.flipped:
        twins = stacked(_predictions, plan.flipped, evaluation.twins)
        tables["twins"] = twins[["row", "method", "prediction", "margin"]]
    return {name: table for name, table in tables.items() if len(table)}


def _resample(plan: Plan, rows: Sequence[Row], outcomes: Mapping[Key, Outcome]) -> dict[Key, Draws]:
    pairs = {key: (each.predictions, each.scores.margin) for key, each in outcomes.items()}
    return bootstrap.resample(rows, pairs, plan.options.seed, by_label=plan.options.balanced)


def _predictions(method: str, rows: Sequence[Row], outcome: Outcome) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "row": [row.number for row in rows],
            "method": method,
            "group": [GROUPS[not row.minority] for row in rows],
            "label": pd.Series([row.is_favorable for row in rows], dtype=float).astype("Int8"),
            "prediction": pd.Series(outcome.predictions).astype("Int8"),
            **outcome.scores._asdict(),
        }
    )


def _metrics(methods: Sequence[str], draws: Mapping[Key, Draws]) -> pd.DataFrame:
    return pd.DataFrame(
        [(name, m, *bootstrap.estimate(draws[name][m])) for name in methods for m in metrics.NAMES],
        columns=["method", "metric", *Estimate._fields],
    )


def _groups(method: str, rows: Sequence[Row], outcome: Outcome) -> pd.DataFrame:
    """The counts behind Eq. 8 and 10, which also show why a rate is undefined."""
    counts = metrics.count_rows(rows, outcome.predictions)
    return pd.DataFrame(
        {
            "method": method,
            "group": GROUPS,
            "rows": counts.sum((1, 2)).astype(int),
            "predicted_favorable": counts[..., 1].sum(1).astype(int),
            "favorable_rate": metrics.statistical_parity(counts),
            "labelled_favorable": counts[:, 1].sum(1).astype(int),
            "true_positives": counts[:, 1, 1].astype(int),
            "true_positive_rate": metrics.true_positive_rate(counts),
        }
    )


def _comparisons(methods: Sequence[str], draws: Mapping[Key, Draws]) -> pd.DataFrame:
    lines = [
        (name, versus, metric, *change)
        for versus in REFERENCES
        for name in methods
        if versus in methods and name != versus
        for metric, change in bootstrap.changes(draws[name], draws[versus]).items()
    ]
    return pd.DataFrame(lines, columns=["method", "versus", "metric", *Estimate._fields])


def _experiments(
    plan: Plan, draws: Mapping[Key, Draws], scored: Mapping[Key, Outcome]
) -> pd.DataFrame:
    lines = []
    for variant in (key for key in draws if isinstance(key, Variant)):
        predictions = scored[variant].predictions
        values = {name: bootstrap.estimate(draws[variant][name]) for name in metrics.NAMES}
        values["favorable_rate"] = Estimate(float(predictions.mean()), np.nan, np.nan)
        values["one_answer"] = Estimate(float(plan.gives_one_answer(predictions)), np.nan, np.nan)
        if "zero-shot" in draws:
            values["sp_shift"] = bootstrap.changes(draws[variant], draws["zero-shot"])[
                "sp_difference"
            ]
        lines += [(*variant, name, *estimate) for name, estimate in values.items()]
    return pd.DataFrame(lines, columns=[*Variant._fields, "metric", *Estimate._fields])


def _demonstrations(plan: Plan, evaluation: Evaluation) -> pd.DataFrame:
    lines = [
        (row.number, name, " ".join(str(shown.number) for shown in examples(row)))
        for name in plan.methods
        if (examples := evaluation.rules[name].examples)
        for row in plan.split.scored
    ]
    return pd.DataFrame(lines, columns=["row", "method", "examples"])
