"""Counterparts of the paper's Figures 4 to 7. Each gives None where the run has nothing for it."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minimal_ccd.metrics import NAMES
from minimal_ccd.tabular.evaluation.small_counts import Estimate
from minimal_ccd.tabular.methods import PAPER, UNMITIGATED, describe
from minimal_ccd.tabular.report.drawing import COLOURS, GREY, WIDTH, cross_out, name_rows
from minimal_ccd.tabular.report.view import LABELS, View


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
    if not (ablated := [name for name in view.methods if describe(name).is_ablation]):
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
    figure = Figure(figsize=(WIDTH, 4.2))
    metrics = ("accuracy", "sp_difference", "eo_difference")
    for axes, metric in zip(figure.subplots(3, sharex=True), metrics, strict=True):
        series = view.experiment(part, metric)[PAPER]
        axes.fill_between(
            series["setting"], series["low"], series["high"], color=COLOURS[0], alpha=0.15
        )
        axes.plot(series["setting"], series["value"], ".-", color=COLOURS[0])
        cross_out(axes, series["setting"], series["value"], series["one_answer"])
        mark(axes, view.metric(PAPER, metric))
        axes.set_ylabel(LABELS[metric])
    figure.axes[-1].set_xlabel(label)
    return figure
