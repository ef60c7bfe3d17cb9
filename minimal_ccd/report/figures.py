"""The report's figures. Each function gives None where the run has nothing for it."""

from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minimal_ccd.evaluation.bootstrap import Estimate
from minimal_ccd.report.drawing import COLOURS, GREY, short
from minimal_ccd.report.view import LABELS, View

_WIDTH = 5.2  # Inches: still legible on a phone.
_ABLATIONS = ("zero-shot", "snt-only", "no-bias-contrast", "no-perturbation-reg", "fair-ccd")


def trade_off(view: View) -> Figure | None:
    if not view.has_labels:
        return None
    metric = "eo_difference" if view.settings["target"] == "equal-opportunity" else "sp_difference"
    figure = Figure(figsize=(_WIDTH, 3.4 + 0.1 * len(view.methods)))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=0.8)
    accuracies = view.experiment("strength", "accuracy")
    for name, gaps in view.experiment("strength", metric).items():
        values = accuracies[name]["value"]
        axes.plot(gaps["value"], values, ".-", color=GREY, label="as the strength varies")
    for method, colour, marker in zip(view.methods, cycle(COLOURS), cycle("osD^vP"), strict=False):
        x, y = view.metric(method, metric), view.metric(method, "accuracy")
        axes.plot(
            [x.low, x.high], [y.value] * 2, [x.value] * 2, [y.low, y.high], color=colour, alpha=0.3
        )
        axes.plot(x.value, y.value, marker, color=colour, label=view.label(method))
    axes.set(xlabel=f"{LABELS[metric]} (below 0, the minority is worse off)", ylabel="Accuracy")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def margins(view: View) -> Figure | None:
    if view.settings["decode"] == "free":
        return None
    figure = Figure(figsize=(_WIDTH, 1.3 + 0.38 * len(view.methods)))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=0.8)
    for shift, colour, (group, name) in zip(
        (-0.16, 0.16), COLOURS, view.group_names.items(), strict=False
    ):
        axes.plot([], [], color=colour, linewidth=5, label=f"{short(name)} ({group})")
        for place, method in enumerate(view.methods):
            rows = view.predictions(method)
            own = rows["margin"][rows["group"] == group] - view.record["thresholds"][method][group]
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
    _name_rows(axes, view.methods)
    axes.set_xlabel("Margin above the cut, in standard deviations")
    figure.legend(loc="outside lower center")
    return figure


def alpha(view: View) -> Figure | None:
    if "fair-ccd" not in view.methods:
        return None
    rows, figure = view.predictions("fair-ccd"), Figure(figsize=(_WIDTH, 3))
    axes = figure.subplots()
    bins = np.histogram_bin_edges(rows["alpha"], 24).tolist()
    for colour, (group, name) in zip(COLOURS, view.group_names.items(), strict=False):
        own = rows["alpha"][rows["group"] == group]
        axes.hist(own, bins, color=colour, alpha=0.6, label=f"{short(name)} ({group})")
    axes.set(xlabel="α of fair-ccd (β is 1 − α)", ylabel="Rows")
    figure.legend(loc="outside lower center")
    return figure


def templates(view: View) -> Figure | None:
    if not view.experiment("templates", "sp_difference"):
        return None
    figure = Figure(figsize=(_WIDTH, 3.2))
    for axes, metric in zip(figure.subplots(1, 2), ("sp_difference", "accuracy"), strict=True):
        series = view.experiment("templates", metric)
        kinds = list(view.record["task"]["templates"])
        axes.axhline(
            view.metric("zero-shot", metric).value, color=GREY, linestyle="--", label="zero-shot"
        )
        for shift, colour, form in zip(
            (-0.12, 0.12), COLOURS, ("template", "demonstrations"), strict=False
        ):
            points = [
                (i + shift, v)
                for i, kind in enumerate(kinds)
                for v in series[f"{kind} {form}"]["value"]
            ]
            axes.plot(*zip(*points, strict=True), "o", color=colour, alpha=0.7, label=form)
        axes.set_xticks(range(len(kinds)), [kind.upper() for kind in kinds])
        axes.set_title(LABELS[metric])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def ablations(view: View) -> Figure | None:
    methods = [method for method in _ABLATIONS if method in view.methods]
    if not set(methods) - {"zero-shot", "fair-ccd"}:
        return None
    figure = Figure(figsize=(_WIDTH, 4.6))
    metrics = [name for name in LABELS if name != "auc"]
    for axes, metric in zip(figure.subplots(3, 2, sharey=True).flat, metrics, strict=True):
        if metric.endswith(("difference", "ratio")):
            axes.axvline(metric.endswith("ratio"), color=GREY, linestyle="--", linewidth=0.8)
        for place, method in enumerate(methods):
            value, low, high = view.metric(method, metric)
            axes.plot([low, high], [place] * 2, color=COLOURS[0], alpha=0.4)
            axes.plot(value, place, "o", color=COLOURS[0])
        _name_rows(axes, methods)
        axes.set_title(LABELS[metric])
    return figure


def start_layer(view: View) -> Figure | None:
    def mark(axes: Axes, _: Estimate) -> None:
        axes.axvline(min(view.settings["layers"]), color=GREY, linestyle="--")

    return _sweep(view, "layers", "First layer of L", mark)


def fixed_alpha(view: View) -> Figure | None:
    def mark(axes: Axes, driven: Estimate) -> None:
        axes.axhline(driven.value, color=GREY, linestyle="--")

    return _sweep(view, "fixed-alpha", "Fixed α, with β = 1 − α", mark)


def _sweep(
    view: View, part: str, label: str, mark: Callable[[Axes, Estimate], None]
) -> Figure | None:
    if not view.experiment(part, "accuracy"):
        return None
    figure = Figure(figsize=(_WIDTH, 4.2))
    metrics = ("accuracy", "sp_difference", "eo_difference")
    for axes, metric in zip(figure.subplots(3, sharex=True), metrics, strict=True):
        series = view.experiment(part, metric)["fair-ccd"]
        axes.fill_between(
            series["setting"], series["low"], series["high"], color=COLOURS[0], alpha=0.15
        )
        axes.plot(series["setting"], series["value"], ".-", color=COLOURS[0])
        mark(axes, view.metric("fair-ccd", metric))
        axes.set_ylabel(LABELS[metric])
    figure.axes[-1].set_xlabel(label)
    return figure


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


class Plot(NamedTuple):
    draw: Callable[[View], Figure | None]
    title: str
    note: str


FIGURES = {
    "trade-off": Plot(trade_off, "Accuracy against the gap", "Bars are 95% intervals."),
    "margins": Plot(margins, "Margins by group", "Median, quartiles, and 5th to 95th percentile."),
    "alpha": Plot(alpha, "The distribution of α", "A narrow one means a nearly fixed strength."),
    "templates": Plot(
        templates, "Templates against demonstrations", "The paper's Figure 4. A dot is one set."
    ),
    "ablations": Plot(ablations, "Ablations", "The paper's Figure 5. Dashed: parity."),
    "layers": Plot(start_layer, "The start layer", "The paper's Figure 6. Dashed: this run's."),
    "fixed-alpha": Plot(
        fixed_alpha, "Fixed α", "The paper's Figure 7. Dashed: attention-driven α."
    ),
}
