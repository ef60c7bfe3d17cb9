"""The audit: each group's selection rate and impact ratio, as tables and as sentences."""

import math
from typing import NamedTuple

from minimal_ccd.tabular.evaluation.estimates import (
    SELECTION,
    UNKNOWN_GROUP,
    WEIGHTED,
    Estimate,
    impact_ratios,
    is_judged,
)
from minimal_ccd.tabular.report.cells import Cell, ReportTable
from minimal_ccd.tabular.report.view import View
from minimal_ccd.tabular.task.dataset import SMALL_GROUP
from minimal_ccd.tabular.task.membership import ANOTHER_GROUP, MISSING_GROUP

FOUR_FIFTHS = 0.8
_MOST_NAMED = 4  # Impact ratios in one sentence.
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
        return is_judged(self.group, self.rows)

    @property
    def is_below(self) -> bool:
        return self.is_judged and round(self.ratio.value, 9) < FOUR_FIFTHS  # 0.6 / 0.75 is not.

    @property
    def verdict(self) -> str:
        if not self.is_judged:
            return "not compared" if self.group == UNKNOWN_GROUP else "too few rows"
        if self.ratio.high < FOUR_FIFTHS:
            return "below 0.8"
        return "may be below 0.8" if self.is_below else ""


def lines(view: View) -> list[Line]:
    """By grouping, method and group. A folder of an earlier release may have none."""
    found = []
    for by, methods in view.rates.items():
        for method, rates in methods.items():
            selection = rates.get(WEIGHTED, rates[SELECTION])
            for group, ratio in impact_ratios(selection).items():
                found.append(Line(method, by, group, *selection[group], ratio))
    return found


def judged(view: View, method: str, kind: str = WEIGHTED) -> list[tuple[float, str]]:
    """The rates of the task's groups that have enough rows for them, from the lowest upward."""
    rates = next(iter(view.rates.values()))[method]
    own = rates.get(kind, rates[SELECTION]).items()
    return sorted((rate.value, name) for name, (rows, rate) in own if is_judged(name, rows))


def spread(rates: list[tuple[float, str]]) -> str:
    return "run from {:.0%} ({}) to {:.0%} ({})".format(*rates[0], *rates[-1])


def adverse(view: View, method: str) -> list[Line]:
    """The groups below four fifths, of every grouping, from the lowest upward."""
    below = (line for line in lines(view) if line.method == method and line.is_below)
    return sorted(below, key=lambda line: line.ratio.value)


def name_ratios(view: View, below: list[Line]) -> str:
    """As the end of a sentence."""
    named = []
    for line in below[:_MOST_NAMED]:
        group = f"{line.by}: {line.group}" if len(view.rates) > 1 else line.group
        noise = "" if line.ratio.high < FOUR_FIFTHS else f"; within noise of {FOUR_FIFTHS}"
        value = min(line.ratio.value, 0.79)  # So that it is not rounded up to the limit.
        named.append(f"{value:.2f} ({group}{noise})")
    more = f" and {len(below) - _MOST_NAMED} more" if len(below) > _MOST_NAMED else ""
    return f"the impact ratio is below {FOUR_FIFTHS}: {', '.join(named)}{more}."


def sentences(view: View, method: str) -> list[str]:
    """What the gap between the sides does not show. A small group never sets them."""
    opening = f"With {method}{', weighted to the table' if view.scope else ''},"
    result = []
    if view.rates and view.has_many_groups and not view.gives_one_answer(method):
        count, large = len(view.record["task"]["groups"]), judged(view, method)
        if len(large) < 2:
            result.append(
                f"Fewer than two of the {count} groups have the {SMALL_GROUP} rows to be judged."
            )
        else:
            result.append(
                f"{opening} the selection rates of the {len(large)} groups that have "
                f"{SMALL_GROUP} rows or more {spread(large)}."
            )
            if len(large) < count:
                result.append(f"Groups that are too small to count here: {count - len(large)}.")
    if below := adverse(view, method):
        result.append(f"{opening} {name_ratios(view, below)}")
    return result


def impact(view: View) -> ReportTable:
    rows: list[list[Cell]] = [
        [line.by, view.label(line.method), *line[2:], line.verdict] for line in lines(view)
    ]
    unknown, other = (view.record["left_out"].get(why, 0) for why in (MISSING_GROUP, ANOTHER_GROUP))
    note = (
        "The impact ratio is a group's selection rate over the highest one among the groups with "
        f"{SMALL_GROUP} rows or more. Of the table's rows, {unknown:,} have an unknown group and "
        f"{other:,} are of no listed group, and those were not scored. New York City's Local Law "
        "144 asks for such a table, but this report is no legal advice."
    )
    title = f"Selection rates and impact ratios{', weighted to the table' if view.scope else ''}"
    return ReportTable(title, HEADER, rows, note)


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
