"""Draws each group's impact ratio against the four-fifths line."""

import textwrap
from itertools import accumulate, cycle

from matplotlib.figure import Figure

from minimal_ccd.tabular.report.drawing import COLOURS, GREY, WIDTH, short
from minimal_ccd.tabular.report.impact import FOUR_FIFTHS, lines
from minimal_ccd.tabular.report.view import View

_LABEL_WIDTH = 34  # Characters.
_LINE_HEIGHT = 0.15  # Inches.


def impact_ratios(view: View) -> Figure | None:
    if not (every := lines(view)):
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
        axes.plot([], [], marker, color=colour, label=view.label(method))
        for line in (line for line in every if line.method == method):
            y = middles[line.by, line.group] + 0.7 * (number - (len(view.methods) - 1) / 2)
            fill = "full" if line.is_judged else "none"
            axes.plot([line.ratio.low, line.ratio.high], [y, y], color=colour, alpha=0.35)
            axes.plot(line.ratio.value, y, marker, color=colour, fillstyle=fill, markersize=5)
    axes.set_yticks(list(middles.values()), ["\n".join(label) for label in labels.values()])
    axes.set(ylim=(ends[-1], 0), xlim=(-0.02, 1.04), xlabel="Impact ratio")
    figure.legend(loc="outside upper center", ncols=3)
    return figure
