"""The examples that build on the reference."""

import runpy
import sys

import numpy as np
import pytest
import torch

import minimal_ccd
from examples import knock_out_heads, logits_processor
from examples.logits_processor import TEMPLATES, TEXT, FairCCD
from tests import oracle
from tests.helpers import GOLDEN, TINY


def run(example, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
    runpy.run_path(example.__file__, run_name="__main__")


def test_the_plot_shows_each_heads_effect_and_leaves_the_model_intact():
    model = minimal_ccd.load_model(GOLDEN / "mllama", device="cpu")  # It skips layers.
    layers, intact = model.transformer.config.layer_ids, knock_out_heads.measure(model)
    panels = knock_out_heads.plot(model).axes[:2]
    alpha, margin = (axes.images[0].get_array() for axes in panels)
    assert [label.get_text() for label in panels[0].get_xticklabels()] == list(map(str, layers))
    assert alpha.shape == margin.shape == (4, len(layers)) and np.all(alpha) and np.all(margin)
    assert knock_out_heads.measure(model) == intact

    # Layer 0 is not in L, so there a head acts through its values alone.
    projection, size = (
        model.transformer.layers[0].self_attn.o_proj,
        model.transformer.config.head_dim,
    )
    projection.weight.data = projection.weight.index_fill(1, torch.arange(2 * size, 3 * size), 0)
    expected = np.subtract(knock_out_heads.measure(model), intact)
    assert [alpha[2, 0], margin[2, 0]] == pytest.approx(expected, abs=1e-5)


def test_the_knock_out_as_a_script(monkeypatch, tmp_path):
    run(knock_out_heads, monkeypatch, TINY, tmp_path / "heads.png", 1)
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_processor_writes_the_tokens_that_generate_writes(name):
    ours = minimal_ccd.load_model(GOLDEN / name, device="cpu")
    question = (f"{TEXT} " * 4, "woman", TEMPLATES)  # Longer than Mistral's window.
    expected = [step.token for step in minimal_ccd.generate(ours, *question, max_tokens=6).steps]
    assert expected != [step.token for step in ours.generate(question[0], 6).steps]

    model, prompts = oracle.load(ours.folder)[0], minimal_ccd.four_prompts(ours, *question)
    base, processors = torch.tensor([prompts[0].token_ids]), [FairCCD(model, prompts)]
    for _ in range(2):  # A processor can be used again.
        ids = model.generate(base, logits_processor=processors, max_new_tokens=6, do_sample=False)
        assert ids[0, base.shape[1] :].tolist() == expected


def test_the_processor_as_a_script(model, monkeypatch, capsys):
    run(logits_processor, monkeypatch, TINY)
    expected = minimal_ccd.generate(model, TEXT, "woman", TEMPLATES).text
    assert capsys.readouterr().out == f"{expected}\n"
