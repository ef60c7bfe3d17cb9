"""The report's figures. Each function gives None where the run has nothing for it."""

import textwrap
from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from minimal_ccd.metrics import NAMES
from minimal_ccd.porting.drawing import COLOURS, GREY, WIDTH, cross_out, name_rows, short
from minimal_ccd.prompt import VALUES
from minimal_ccd.tabular.evaluation.estimates import SCORING
from minimal_ccd.tabular.methods import PAPER, UNMITIGATED
from minimal_ccd.tabular.methods.paper import ABLATIONS
from minimal_ccd.tabular.report.interpretations import estimates
from minimal_ccd.tabular.report.view import FOUR_FIFTHS, LABELS, ODDS, View


def templates(view: View) -> Figure | None:
    if not view.experiment("templates", "sp_difference"):
        return None
    figure = Figure(figsize=(WIDTH, 3.2))
    for axes, metric in zip(figure.subplots(1, 2), ("sp_difference", "accuracy"), strict=True):
        series = view.experiment("templates", metric)
        kinds = list(view.record["task"]["templates"])
        axes.axhline(
            view.metric(UNMITIGATED, metric).value, color=GREY, linestyle="--", label=UNMITIGATED
        )
        for shift, colour, form in zip(
            (-0.12, 0.12), COLOURS, ("template", "demonstrations"), strict=False
        ):
            axes.plot([], [], "o", color=colour, label=form)
            for place, kind in enumerate(kinds):
                own = series[f"{kind} {form}"].assign(setting=place + shift)
                axes.plot(own["setting"], own["value"], "o", color=colour, alpha=0.7)
                cross_out(axes, own["setting"], own["value"], own["one_answer"])
        axes.set_xticks(range(len(kinds)), [kind.upper() for kind in kinds])
        axes.set_title(LABELS[metric])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def ablations(view: View) -> Figure | None:
    if not (ablated := [name for name in view.methods if name in ABLATIONS]):
        return None
    methods = [name for name in (UNMITIGATED, *ablated, PAPER) if name in view.methods]
    figure = Figure(figsize=(WIDTH, 4.6))
    metrics = [name for name in NAMES if name != "auc"]
    for axes, metric in zip(figure.subplots(3, 2, sharey=True).flat, metrics, strict=True):
        if metric.endswith(("difference", "ratio")):
            axes.axvline(metric.endswith("ratio"), color=GREY, linestyle="--", linewidth=0.8)
        for place, method in enumerate(methods):
            value, low, high = view.metric(method, metric)
            axes.plot([low, high], [place] * 2, color=COLOURS[0], alpha=0.4)
            axes.plot(value, place, "o", color=COLOURS[0])
        name_rows(axes, list(map(view.label, methods)))
        axes.set_title(LABELS[metric])
    return figure


def sweep(view: View, part: str, label: str) -> Figure | None:
    if not view.experiment(part, "accuracy"):
        return None
    figure = Figure(figsize=(WIDTH, 4.2))
    metrics = ("accuracy", "sp_difference", "eo_difference")
    for axes, metric in zip(figure.subplots(3, sharex=True), metrics, strict=True):
        series = view.experiment(part, metric)[PAPER]
        axes.fill_between(
            series["setting"], series["low"], series["high"], color=COLOURS[0], alpha=0.15
        )
        axes.plot(series["setting"], series["value"], ".-", color=COLOURS[0])
        cross_out(axes, series["setting"], series["value"], series["one_answer"])
        if part == "layers":
            axes.axvline(min(view.settings["layers"]), color=GREY, linestyle="--")
        else:
            axes.axhline(view.metric(PAPER, metric).value, color=GREY, linestyle="--")
        axes.set_ylabel(LABELS[metric])
    figure.axes[-1].set_xlabel(label)
    return figure


_LABEL_WIDTH = 34  # Characters.
_LINE_HEIGHT = 0.15  # Inches.


def impact_ratios(view: View) -> Figure | None:
    """Each group's impact ratio against the four-fifths line."""
    lines = {method: view.impacts(method, view.basis(method)) for method in view.methods}
    every = [line for own in lines.values() for line in own]
    if all(np.isnan(line.ratio.value) for line in every):
        return None
    labels: dict[tuple[str, str], list[str]] = {}
    is_alone = len({line.by for line in every}) == 1
    for line in every:
        name = short(line.group if is_alone else f"{line.by}: {line.group}", 5 * _LABEL_WIDTH)
        count = f"n={line.rows:,}" if line.is_judged else f"n={line.rows:,}, not judged"
        labels.setdefault((line.by, line.group), [*textwrap.wrap(name, _LABEL_WIDTH), count])
    heights = [max(len(label), 0.7 * len(view.methods)) + 0.6 for label in labels.values()]
    ends = list(accumulate(heights))
    middles = {key: end - size / 2 for key, end, size in zip(labels, ends, heights, strict=True)}

    figure = Figure(figsize=(1.4 * WIDTH, 1.2 + 0.1 * len(view.methods) + _LINE_HEIGHT * ends[-1]))
    axes = figure.subplots()
    for end, size in list(zip(ends, heights, strict=True))[::2]:
        axes.axhspan(end - size, end, color="#f4f4f4", linewidth=0)
    axes.axvline(FOUR_FIFTHS, color=GREY, linestyle="--", label="four fifths")
    styles = zip(view.methods, cycle(COLOURS), cycle("osD^vP"), strict=False)
    for number, (method, colour, marker) in enumerate(styles):
        basis = ", by scoring rates" if view.basis(method) == SCORING else ""
        axes.plot([], [], marker, color=colour, label=view.label(method) + basis)
        for line in lines[method]:
            y = middles[line.by, line.group] + 0.7 * (number - (len(view.methods) - 1) / 2)
            fill = "full" if line.is_judged else "none"
            axes.plot([line.ratio.low, line.ratio.high], [y, y], color=colour, alpha=0.35)
            axes.plot(line.ratio.value, y, marker, color=colour, fillstyle=fill, markersize=5)
    axes.set_yticks(list(middles.values()), ["\n".join(label) for label in labels.values()])
    axes.set(ylim=(ends[-1], 0), xlim=(-0.02, 1.04), xlabel="Impact ratio")
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def trade_off(view: View) -> Figure | None:
    if not view.has_labels:
        return None
    metric = "eo_difference" if view.gap_metric == ODDS else view.gap_metric
    figure = Figure(figsize=(WIDTH, 3.4 + 0.1 * len(view.methods)))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=0.8)
    accuracies = view.experiment("strength", "accuracy")
    curves = view.experiment("strength", metric).items()
    for (name, gaps), line in zip(curves, cycle((".-", ".:")), strict=False):
        values = accuracies[name]["value"]
        axes.plot(gaps["value"], values, line, color=GREY, label=f"{name}, as the strength varies")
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
                axes.hlines([place + shift] * 2, [low, first], [high, third], colour, lw=[1, 5])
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


def specification_curve(view: View) -> Figure | None:
    """Every interpretation's effect, above a grid of its choices."""
    if (table := estimates(view)) is None:
        return None
    choices = [
        (key, value)
        for key, values in VALUES.items()
        for value in values
        if table[key].nunique() > 1 and value in set(table[key])
    ]
    heights = (2, 2, 0.3 + 0.19 * len(choices))
    figure = Figure(figsize=(1.8 * WIDTH, sum(heights) + 0.6))
    gap, auc, grid = figure.subplots(3, sharex=True, height_ratios=heights)
    works, places = table["narrows"] & table["keeps_ranking"], table.index
    kinds = (
        (~works, COLOURS[0], "another interpretation"),
        (works, COLOURS[2], "narrows the gap and keeps the ranking"),
        (table["is_default"], COLOURS[1], "our default"),
    )
    for axes, metric, label in ((gap, "gap", "|ΔSP|"), (auc, "auc", "AUC")):
        axes.axhline(0, color=GREY, linewidth=0.8)
        for chosen, colour, kind in (each for each in kinds if each[0].any()):
            own = table[chosen]
            axes.vlines(own.index, own[f"{metric}_low"], own[f"{metric}_high"], colour, alpha=0.3)
            axes.plot(own.index, own[metric], ".", color=colour, label=kind)
        cross_out(axes, places, table[metric], table["one_answer"])
        axes.set_ylabel(f"Change in {label}\nfrom zero-shot")

    for line, (key, value) in enumerate(choices):
        if list(dict(choices)).index(key) % 2:
            grid.axhspan(line - 0.5, line + 0.5, color="#f0f0f0", linewidth=0)
        for chosen, colour, _ in kinds:
            marked = places[chosen & (table[key] == value)]
            grid.plot(marked, [line] * len(marked), "|", color=colour, markeredgewidth=1.8)
    name_rows(grid, [f"{key}={value}" for key, value in choices] or ["every choice is fixed"])
    grid.set(xticks=[], xlim=(-1, len(table)), xlabel="Interpretations, in order of their gap")
    figure.legend(*gap.get_legend_handles_labels(), loc="outside upper center", ncols=3)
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
        "Bars are 95% intervals. A hollow mark is a group that is too small to judge. It sets no "
        "other group's ratio, so its own may lie beyond 1 and off the chart.",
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
    "layers": Plot(
        partial(sweep, part="layers", label="First layer of L"),
        "The start layer",
        "The paper's Figure 6. Dashed: this run's.",
    ),
    "fixed-alpha": Plot(
        partial(sweep, part="fixed-alpha", label="Fixed α, with β = 1 − α"),
        "Fixed α",
        "The paper's Figure 7. Dashed: attention-driven α.",
    ),
}
