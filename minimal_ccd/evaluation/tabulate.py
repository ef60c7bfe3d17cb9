"""Turns an evaluation into the result's tables. None of them holds a user's text."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from minimal_ccd import metrics
from minimal_ccd.evaluation import bootstrap
from minimal_ccd.evaluation.bootstrap import Draws, Estimate
from minimal_ccd.evaluation.experiments import Variant
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.evaluation.run import Evaluation, Key, Outcome
from minimal_ccd.tasks.dataset import Row

GROUPS = ("minority", "majority")
REFERENCES = ("zero-shot", "group-thresholds")  # What each method is compared with.


def tabulate(plan: Plan, evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    rows, methods, scored = plan.split.scored, plan.methods, evaluation.scored
    draws = _resample(plan, rows, scored)
    tables = {
        "predictions": pd.concat(
            [_predictions(name, rows, scored[name]) for name in methods], ignore_index=True
        ),
        "metrics": _metrics(methods, draws),
        "groups": pd.concat(
            [_groups(name, rows, scored[name]) for name in methods], ignore_index=True
        ),
        "comparisons": pd.DataFrame(
            [
                (name, versus, metric, *change)
                for versus in REFERENCES
                for name in methods
                if versus in methods and name != versus
                for metric, change in bootstrap.changes(draws[name], draws[versus]).items()
            ],
            columns=["method", "versus", "metric", *Estimate._fields],
        ),
        "experiments": pd.DataFrame(
            [
                (*key, metric, *estimate)
                for key in draws
                if isinstance(key, Variant)
                for metric, estimate in _variant(
                    draws[key], draws.get("zero-shot"), scored[key]
                ).items()
            ],
            columns=[*Variant._fields, "metric", *Estimate._fields],
        ),
        "demonstrations": pd.DataFrame(
            [
                (row.number, name, " ".join(str(shown.number) for shown in examples(row)))
                for name in methods
                if (examples := evaluation.rules[name].examples)
                for row in rows
            ],
            columns=["row", "method", "examples"],
        ),
    }
    if calibration := plan.split.calibration:
        outcomes = {name: evaluation.calibration[name] for name in methods}
        tables["calibration"] = _metrics(methods, _resample(plan, calibration, outcomes))
    if plan.flipped:
        twins = [_predictions(name, plan.flipped, evaluation.twins[name]) for name in methods]
        tables["twins"] = pd.concat(twins, ignore_index=True)[
            ["row", "method", "prediction", "margin"]
        ]
    return {name: table for name, table in tables.items() if len(table)}


def _resample(
    plan: Plan, rows: Sequence[Row], outcomes: Mapping[Key, Outcome] | Mapping[str, Outcome]
) -> dict[Key, Draws]:
    pairs: dict[Key, tuple[metrics.Array, metrics.Array]] = {
        key: (outcome.predictions, outcome.scores.margin) for key, outcome in outcomes.items()
    }
    return bootstrap.resample(rows, pairs, plan.options.seed)


def _predictions(method: str, rows: Sequence[Row], outcome: Outcome) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "row": [row.number for row in rows],
            "method": method,
            "group": [GROUPS[not row.minority] for row in rows],
            "label": pd.Series([row.label for row in rows], dtype=float).astype("Int8"),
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


def _variant(draws: Draws, zero_shot: Draws | None, outcome: Outcome) -> dict[str, Estimate]:
    values = {metric: bootstrap.estimate(draws[metric]) for metric in metrics.NAMES}
    values["favorable_rate"] = Estimate(float(outcome.predictions.mean()), np.nan, np.nan)
    if zero_shot:
        values["sp_shift"] = bootstrap.changes(draws, zero_shot)["sp_difference"]
    return values
