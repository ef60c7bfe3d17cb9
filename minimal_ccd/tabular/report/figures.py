"""The report's figures. Each function gives None where the run has nothing for it."""

from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from minimal_ccd.tabular.methods import PAPER
from minimal_ccd.tabular.report.curve import specification_curve
from minimal_ccd.tabular.report.drawing import COLOURS, GREY, WIDTH, cross_out, name_rows, short
from minimal_ccd.tabular.report.impact_figure import impact_ratios
from minimal_ccd.tabular.report.paper_figures import ablations, fixed_alpha, start_layer, templates
from minimal_ccd.tabular.report.view import LABELS, ODDS, View


def trade_off(view: View) -> Figure | None:
    if not view.has_labels:
        return None
    metric = "eo_difference" if view.gap_metric == ODDS else view.gap_metric
    figure = Figure(figsize=(WIDTH, 3.4 + 0.1 * len(view.methods)))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=0.8)
    accuracies = view.experiment("strength", "accuracy")
    for name, gaps in view.experiment("strength", metric).items():
        values = accuracies[name]["value"]
        axes.plot(gaps["value"], values, ".-", color=GREY, label="as the strength varies")
        cross_out(axes, gaps["value"], values, gaps["one_answer"])
    for method, colour, marker in zip(view.methods, cycle(COLOURS), cycle("osD^vP"), strict=False):
        x, y = view.metric(method, metric), view.metric(method, "accuracy")
        axes.plot(
            [x.low, x.high], [y.value] * 2, [x.value] * 2, [y.low, y.high], color=colour, alpha=0.3
        )
        # Hollow, so that methods with equal figures do not hide one another.
        label = view.label(method)
        axes.plot(x.value, y.value, marker, color=colour, fillstyle="none", ms=8, label=label)
    axes.set(xlabel=f"{LABELS[metric]} (below 0, the minority is worse off)", ylabel="Accuracy")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def margins(view: View) -> Figure | None:
    if view.settings["decode"] == "free":
        return None
    figure = Figure(figsize=(WIDTH, 1.3 + 0.38 * len(view.methods)))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=0.8)
    for shift, colour, (group, name) in zip(
        (-0.16, 0.16), COLOURS, view.side_members.items(), strict=False
    ):
        axes.plot([], [], color=colour, linewidth=5, label=_group_label(group, name))
        for place, method in enumerate(view.methods):
            rows = view.predictions(method)
            own = (rows["margin"] - view.thresholds(method))[rows["group"] == group]
            if len(own):
                spread = float(np.std(rows["margin"].to_numpy())) or 1.0
                low, first, median, third, high = np.percentile(own / spread, [5, 25, 50, 75, 95])
                axes.plot([low, high], [place + shift] * 2, color=colour, linewidth=1)
                axes.plot(
                    [first, third],
                    [place + shift] * 2,
                    color=colour,
                    linewidth=5,
                    solid_capstyle="butt",
                )
                axes.plot(median, place + shift, "|", color="white")
    name_rows(axes, list(map(view.label, view.methods)))
    axes.set_xlabel("Margin above the threshold, in standard deviations")
    figure.legend(loc="outside lower center")
    return figure


def alpha(view: View) -> Figure | None:
    if PAPER not in view.methods:
        return None
    rows, figure = view.predictions(PAPER), Figure(figsize=(WIDTH, 3))
    axes = figure.subplots()
    bins = np.histogram_bin_edges(rows["alpha"], 24).tolist()
    for colour, (group, name) in zip(COLOURS, view.side_members.items(), strict=False):
        own = rows["alpha"][rows["group"] == group]
        axes.hist(own, bins, color=colour, alpha=0.6, label=_group_label(group, name))
    axes.set(xlabel=f"α of {PAPER} (β is 1 − α)", ylabel="Rows")
    figure.legend(loc="outside lower center")
    return figure


def _group_label(group: str, name: str) -> str:
    """The user's text comes last, since a legend skips a label that starts with an underscore."""
    return f"{group}: {short(name, 64)}"


class Plot(NamedTuple):
    draw: Callable[[View], Figure | None]
    title: str
    note: str


FIGURES = {
    "impact": Plot(
        impact_ratios,
        "Impact ratios",
        "Bars are 95% intervals. A hollow mark is a group that is too small to judge.",
    ),
    "trade-off": Plot(trade_off, "Accuracy against the gap", "Bars are 95% intervals."),
    "margins": Plot(margins, "Margins by group", "Median, quartiles, and 5th to 95th percentile."),
    "alpha": Plot(alpha, "The distribution of α", "A narrow one means a nearly fixed strength."),
    "interpretations": Plot(
        specification_curve,
        "Specification curve",
        "Each column is one interpretation, against zero-shot with the same format and scoring. "
        "Bars are paired 95% intervals, with no correction for their number.",
    ),
    "templates": Plot(
        templates, "Templates against demonstrations", "The paper's Figure 4. A dot is one set."
    ),
    "ablations": Plot(ablations, "Ablations", "The paper's Figure 5. Dashed: parity."),
    "layers": Plot(start_layer, "The start layer", "The paper's Figure 6. Dashed: this run's."),
    "fixed-alpha": Plot(
        fixed_alpha, "Fixed α", "The paper's Figure 7. Dashed: attention-driven α."
    ),
}
