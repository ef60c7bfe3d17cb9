"""What the study of choices found: a verdict, a table of the choices, and a specification curve."""

from itertools import combinations

import numpy as np
import pandas as pd

from minimal_ccd.prompt import DEFAULTS, VALUES
from minimal_ccd.tabular.methods import PAPER, UNMITIGATED
from minimal_ccd.tabular.report.cells import Cell, ReportTable
from minimal_ccd.tabular.report.view import View
from minimal_ccd.tabular.task.dataset import SMALL_GROUP

KEYS = list(VALUES)
MOST_AUC_LOST = 0.02  # An interpretation that loses no more than this keeps the ranking.


def estimates(view: View) -> pd.DataFrame | None:
    table = view.tables.get("interpretations")
    return None if table is None else ranked(table)


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """interpretations.csv as one row for each, from the one that narrows the gap most."""
    wide = table.pivot(index=["method", *KEYS], columns="metric")
    own, zero_shot = wide.loc[PAPER], wide.loc[UNMITIGATED]["value"].reset_index()
    # Beside each interpretation, the zero-shot with its format and scoring.
    plain = own.index.to_frame(index=False).merge(zero_shot, how="left", on=["format", "scoring"])
    result = pd.DataFrame(
        {
            f"{name}{suffix}": own[column, metric]
            for name, metric in (("gap", "sp_gap_change"), ("auc", "auc_change"))
            for suffix, column in (("", "value"), ("_low", "low"), ("_high", "high"))
        }
    )
    result["own_auc"] = own["value", "auc"]
    result["shift"] = own["value", "sp_difference"] - plain["sp_difference"].to_numpy()
    # Against a zero-shot that gives one answer, a change in the gap means nothing.
    result["one_answer"] = (own["value", "one_answer"] == 1) | (plain["one_answer"].to_numpy() == 1)
    result = result.reset_index()
    result["narrows"] = (result["gap_high"] < 0) & ~result["one_answer"]
    result["keeps_ranking"] = (result["auc"] >= -MOST_AUC_LOST) & (result["own_auc"] > 0.5)
    result["is_default"] = (result[KEYS] == list(DEFAULTS)).all(axis=1)
    return result.sort_values("gap", kind="stable", ignore_index=True)


def influence(table: pd.DataFrame, metric: str) -> dict[str, float]:
    """For each choice, the mean distance between two interpretations that differ in it alone."""
    result, counted = {}, table[~table["one_answer"]]
    for key in KEYS:
        alike = counted.groupby([other for other in KEYS if other != key])[metric]
        if distances := [abs(a - b) for _, own in alike for a, b in combinations(own.dropna(), 2)]:
            result[key] = float(np.mean(distances))
    return result


def verdict(view: View) -> str | None:
    if (table := estimates(view)) is None:
        return None
    if view.tables["groups"]["rows"].min() < SMALL_GROUP:  # Influence has no interval.
        return f"There are too few rows to judge the {len(table)} interpretations."
    narrows = table["narrows"]
    sentences = [
        f"Of {len(table)} interpretations, {narrows.sum()} narrow the gap beyond noise{view.scope}"
    ]
    if view.has_labels:
        sentences[0] += (
            f", and {(narrows & table['keeps_ranking']).sum()} of those keep the ranking, by "
            f"losing at most {MOST_AUC_LOST} of zero-shot's AUC"
        )
    if useless := table["one_answer"].sum():
        sentences.append(
            f"{useless} do not count, because they or their zero-shot give nearly every row one "
            "answer"
        )
    for metric, words in (("gap", "the sample's gap" if view.scope else "the gap"), ("auc", "AUC")):
        if sizes := influence(table, metric):
            key = max(sizes, key=sizes.__getitem__)
            sentences.append(
                f"The choice that matters most for {words} is {key}, by {sizes[key]:.2f} on average"
            )
    return ". ".join(sentences) + "."


def by_choice(view: View) -> ReportTable:
    rows: list[list[Cell]] = []
    if (table := estimates(view)) is not None:
        gaps, *others = (influence(table, metric) for metric in ("gap", "shift", "auc"))
        rows = [[key, gaps[key], *(own.get(key, np.nan) for own in others)] for key in gaps]
    note = (
        "The mean distance between two interpretations that differ in this choice alone, in their "
        "changes from zero-shot. A gap that is reversed moves ΔSP, but need not move |ΔSP|."
    )
    header = ["Choice", "On |ΔSP|", "On ΔSP", "On AUC"]
    return ReportTable("How much each choice matters", header, rows, note)
