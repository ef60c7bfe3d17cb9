"""Draws one row's attention over the tokens of S and N, and r_S by layer."""

import torch
from matplotlib.figure import Figure

from minimal_ccd.ask.explanation import Explanation
from minimal_ccd.porting import drawing


def figure_file(explanation: Explanation, kind: str) -> bytes:
    """`kind` is png, svg or pdf."""
    with drawing.style():
        return drawing.to_bytes(_draw(explanation), kind)


def _draw(explanation: Explanation) -> Figure:
    names = [name.upper() for name in explanation.contexts]
    base = explanation.contexts["base"]
    places = sorted(base.sensitive + base.other)
    figure = Figure(figsize=(min(max(8, 0.135 * len(places)), 60), 5.2))
    top, bottom = figure.subplots(2, height_ratios=(1, 2))

    rows = []
    for prompt, attention in zip(explanation.prompts, explanation.attention, strict=True):
        own = attention[list(explanation.layers)].mean(dim=(0, 1))
        # With other=all, N also holds the context. We draw as many tokens as BASE has.
        rows.append(own[sorted(prompt.sensitive + prompt.other)][-len(places) :])
    weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    image = top.imshow(
        (weights / weights.sum(1, keepdim=True)).numpy(), cmap="Blues", norm="log", aspect="auto"
    )
    texts = base.token_texts
    labels = [drawing.short(texts[place].strip(" "), 12) for place in places]
    top.set_xticks(range(len(places)), labels, rotation=90, fontsize=7)
    top.set_yticks(range(len(names)), names)
    for place, label in zip(places, top.get_xticklabels(), strict=True):
        if place in base.sensitive:
            label.set(color=drawing.COLOURS[1], fontweight="bold")
    top.set_title("The last token's attention on S (orange) and N: the mean over heads and L")
    figure.colorbar(image, ax=top, pad=0.01, format="%g")

    for layer in explanation.layers:
        bottom.axvspan(layer - 0.5, layer + 0.5, color="#f0f0f0", linewidth=0)
    for name, shares, colour in zip(
        names, explanation.outputs.shares, drawing.COLOURS, strict=False
    ):
        bottom.plot(shares.numpy(), ".-", color=colour, label=name)
    bottom.set(xlabel="Layer (L is shaded)", ylabel="r_S", yscale="log")
    bottom.yaxis.set_major_formatter("{x:g}")  # The default needs mathtext, which is off.
    bottom.minorticks_off()
    bottom.set_title(
        f"Eq. 4 by layer, which gives α = {explanation.alpha:.4f} and β = {explanation.beta:.4f}"
    )
    bottom.legend(ncols=4)
    return figure
