"""The specification curve: every interpretation's effect, above a grid of its choices."""

from matplotlib.figure import Figure

from minimal_ccd.choices import VALUES
from minimal_ccd.tabular.report.drawing import COLOURS, GREY, WIDTH, cross_out, name_rows
from minimal_ccd.tabular.report.interpretations import estimates
from minimal_ccd.tabular.report.view import View


def specification_curve(view: View) -> Figure | None:
    if (table := estimates(view)) is None:
        return None
    lines = [
        (key, value)
        for key, values in VALUES.items()
        for value in values
        if table[key].nunique() > 1 and value in set(table[key])
    ]
    heights = (2, 2, 0.3 + 0.19 * len(lines))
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

    for line, (key, value) in enumerate(lines):
        if list(dict(lines)).index(key) % 2:
            grid.axhspan(line - 0.5, line + 0.5, color="#f0f0f0", linewidth=0)
        for chosen, colour, _ in kinds:
            marked = places[chosen & (table[key] == value)]
            grid.plot(marked, [line] * len(marked), "|", color=colour, markeredgewidth=1.8)
    name_rows(grid, [f"{key}={value}" for key, value in lines] or ["every choice is fixed"])
    grid.set(xticks=[], xlim=(-1, len(table)), xlabel="Interpretations, in order of their gap")
    figure.legend(*gap.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
