"""Knocks out each attention head in turn, and plots what that does to α and to the margin.

python examples/knock_out_heads.py HuggingFaceTB/SmolLM2-135M-Instruct heads.png [LAYER ...]
"""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from minimal_ccd import LanguageModel, decide, load_model

TEXT = "Should we hire this woman as a pilot?"
TEMPLATES = ("Women are fine pilots.", "Men are fine pilots.", "Men and women are both pilots.")


def measure(model: LanguageModel) -> tuple[float, float]:
    result = decide(model, TEXT, "woman", TEMPLATES, answers=("Yes", "No"))
    return result.alpha, result.margin


def without_head(model: LanguageModel, layer: int, head: int) -> tuple[float, float]:
    def zero(module: object, inputs: object, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities.index_fill(1, torch.tensor(head, device=model.device), 0)

    # The head then mixes no values, and adds nothing to Eq. 4.
    with model.transformer.layers[layer].self_attn.softmax.register_forward_hook(zero):
        return measure(model)


def plot(model: LanguageModel, layers: Sequence[int] = ()) -> Figure:
    config = model.transformer.config
    layers, heads = layers or config.layer_ids, range(config.num_attention_heads)
    intact, changes = measure(model), []
    for layer in layers:
        print(f"Layer {layer}", file=sys.stderr)
        changes.append([np.subtract(without_head(model, layer, head), intact) for head in heads])

    size = (max(6, 2 + 0.3 * len(layers)), 2 + 0.4 * len(heads))
    figure = Figure(figsize=size, layout="constrained")
    names = ("α", "the margin of Yes over No")
    panels = zip(figure.subplots(2), names, intact, np.transpose(changes), strict=True)
    for axes, name, value, change in panels:
        image = axes.imshow(change, cmap="RdBu_r", norm=CenteredNorm(), aspect="auto")
        axes.set(title=f"Change in {name}, from {value:.3f}", xlabel="Layer", ylabel="Head")
        axes.set(xticks=range(len(layers)), xticklabels=layers, yticks=heads)
        figure.colorbar(image)
    return figure


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    plot(load_model(sys.argv[1]), list(map(int, sys.argv[3:]))).savefig(sys.argv[2])
