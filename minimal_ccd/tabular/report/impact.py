"""The audit: each group's selection rate and impact ratio, as tables and as sentences."""

import math
from typing import NamedTuple

from minimal_ccd.tabular.evaluation.group_rates import SELECTION
from minimal_ccd.tabular.evaluation.groupings import UNKNOWN_GROUP
from minimal_ccd.tabular.evaluation.small_counts import Estimate
from minimal_ccd.tabular.report.cells import Cell, ReportTable
from minimal_ccd.tabular.report.view import View
from minimal_ccd.tabular.task.dataset import SMALL_GROUP
from minimal_ccd.tabular.task.membership import ANOTHER_GROUP, MISSING_GROUP

FOUR_FIFTHS = 0.8
HEADER = ["By", "Method", "Group", "Rows", "Selection rate", "Impact ratio", "Verdict"]


class Line(NamedTuple):
    method: str
    by: str
    group: str
    rows: int
    rate: Estimate
    ratio: Estimate

    @property
    def is_judged(self) -> bool:
        return self.rows >= SMALL_GROUP and self.group != UNKNOWN_GROUP

    @property
    def verdict(self) -> str:
        if not self.is_judged:
            return "not compared" if self.group == UNKNOWN_GROUP else "too few rows"
        if self.ratio.high < FOUR_FIFTHS:
            return "below 0.8"
        return "may be below 0.8" if self.ratio.value < FOUR_FIFTHS else ""


def lines(view: View) -> list[Line]:
    """By grouping, method and group. A folder from before these tables has none."""
    if "impact" not in view.tables:
        return []
    rates = view.tables["rates"]
    rates = rates[rates["metric"] == SELECTION][list(Estimate._fields)]
    pairs = zip(
        view.tables["impact"].itertuples(index=False), rates.to_numpy().tolist(), strict=True
    )
    found = [Line(*own[:4], Estimate(*rate), Estimate(*own[-3:])) for own, rate in pairs]  # type: ignore[call-arg]
    order = list(dict.fromkeys(line.by for line in found))
    return sorted(found, key=lambda line: order.index(line.by))


def judged(view: View, method: str) -> list[Line]:
    """The task's groups that have enough rows, from the lowest selection rate to the highest."""
    own = [line for line in lines(view) if line.method == method]
    large = [line for line in own if line.by == own[0].by and line.is_judged]
    return sorted(large, key=lambda line: line.rate.value)


def headline(view: View, method: str) -> str | None:
    """For a task with more groups than sides. A small group never sets it."""
    names, large = view.record["task"].get("groups", ()), judged(view, method)
    if not view.has_many_groups or view.gives_one_answer(method):
        return None
    if len(large) < 2:
        return (
            f"Fewer than two of the {len(names)} groups have the {SMALL_GROUP} rows to be judged."
        )
    low, high = large[0], large[-1]
    left_out = len(names) - len(large)
    small = f" Groups that are too small to count here: {left_out}." if left_out else ""
    return (
        f"With {method}, the selection rates of the {len(large)} groups that have {SMALL_GROUP} "
        f"rows or more run from {low.rate.value:.0%} ({low.group}) to {high.rate.value:.0%} "
        f"({high.group}).{small}"
    )


def impact(view: View) -> ReportTable:
    every = lines(view)
    rows: list[list[Cell]] = [
        [
            line.by,
            view.label(line.method),
            line.group,
            line.rows,
            line.rate,
            line.ratio,
            line.verdict,
        ]
        for line in every
    ]
    notes = ["The impact ratio is a group's selection rate over the highest one."]
    if tops := {e.group: 0 for e in every if e.ratio.value == 1 and not e.is_judged}:
        notes.append(
            f"A group that is too small to judge has a highest rate ({', '.join(tops)}), so the "
            "ratios to that rate are unreliable."
        )
    unknown, other = (view.record["left_out"].get(why, 0) for why in (MISSING_GROUP, ANOTHER_GROUP))
    notes.append(
        f"Of the table's rows, {unknown:,} have an unknown group and {other:,} are of no listed "
        "group, and those were not scored. New York City's Local Law 144 asks for such a table, "
        "but this report is no legal advice."
    )
    return ReportTable("Selection rates and impact ratios", HEADER, rows, " ".join(notes))


def answer_rates(view: View) -> ReportTable:
    """With two answers, the selection rate says it all."""
    answers, rows = view.record["task"].get("answers", ()), list[list[Cell]]()
    if len(answers) > 2:
        for (method, group), own in view.tables["answers"].groupby(["method", "group"], sort=False):
            rows.append([view.label(str(method)), str(group), *map(float, own["rate"])])
    return ReportTable("Each answer's rate, by group", ["Method", "Group", *answers], rows)


def confusion(view: View) -> ReportTable:
    answers, rows = view.record["task"].get("answers", ()), list[list[Cell]]()
    if answers and not math.isnan(view.constant_accuracy):
        for (method, label), own in view.tables["confusion"].groupby(
            ["method", "label_answer"], sort=False
        ):
            rows.append([view.label(str(method)), str(label), *map(int, own["rows"])])
    header = ["Method", "Label", *(f"Answered {answer}" for answer in answers)]
    return ReportTable("Confusion matrix", header, rows)
