"""From an Adult row to the fused margin and to free decoding, against transformers."""

import json

import pytest
import torch
from torch.testing import assert_close

import minimal_ccd
from minimal_ccd import Options, decode
from minimal_ccd.decode import mean_logits
from minimal_ccd.porting.trace import trace
from tests import oracle


def check_contexts(explanation, expected):
    for name, context in explanation["contexts"].items():
        for key in ("token_ids", "sensitive", "other"):
            assert context[key] == expected[name][key], (name, key)
        assert list(explanation["answer_tokens"].values()) == expected[name]["answers"]


def check_steps(ours, theirs):
    assert ours == [pytest.approx(step, abs=1e-4) for step in theirs]


def test_golden_row(family):
    golden = json.loads((family.folder / "golden.json").read_text())
    ours = minimal_ccd.explain("adult", 0, family, Options(max_tokens=5), generate=True).to_dict()
    check_contexts(ours, golden["contexts"])
    for name in ("alpha", "beta", "margin"):
        assert ours[name] == pytest.approx(golden[name], abs=1e-4)
    check_steps(ours["steps"], golden["steps"])


def test_generation_ends_at_a_stop_token(model):
    def written(stop_ids):
        prompts = [minimal_ccd.Prompt((5, 6, 7))]
        steps = decode.write_tokens(model.engine(), prompts, stop_ids, 6, method=mean_logits)
        return [token for token, _ in steps]

    free = written(())
    stopped = written({free[1]})
    assert len(free) == 6 and stopped == free[: free.index(free[1]) + 1]


def test_a_padded_prompt_has_the_keys_that_it_has_alone(model):
    """Logits cannot show this, because RoPE's scores depend on distances alone."""
    engine = decode.PaddedBatch(model.transformer)
    engine([minimal_ccd.Prompt((5, 6)), minimal_ccd.Prompt((5, 6, 7, 8))], ())
    [alone], _ = model.transformer([5, 6]).cache.layers[0]
    assert_close(engine.cache.layers[0][0][0, :, -2:], alone)


def test_sampling_keeps_no_token_once_top_p_is_reached():
    random = torch.Generator().manual_seed(0)
    assert {decode.sample(torch.zeros(4), 1, 0.5, random) for _ in range(40)} == {0, 1}


def test_the_least_temperature_does_not_overflow():
    assert decode.sample(torch.tensor([1.0, 3.0, 2.0]), 5e-324, 1, None) == 1


@pytest.mark.real_model
def test_smollm2_against_transformers(smol):
    explanation = minimal_ccd.explain("adult", 0, smol, Options(max_tokens=3), generate=True)
    ours, (reference, tokenizer) = explanation.to_dict(), oracle.load(smol.folder)
    prompts = {name: oracle.prompt(tokenizer, text) for name, text in oracle.CONTEXTS.items()}
    theirs = oracle.step(reference, prompts)

    check_contexts(ours, prompts)
    logits = torch.stack(list(theirs["logits"].values()))
    traced = trace(smol.transformer, explanation)
    assert_close(torch.stack([traced[f"{c}.logits"] for c in prompts]), logits, atol=1e-4, rtol=0)
    assert_close(
        explanation.outputs.logits, logits[:, prompts["base"]["answers"]], atol=1e-4, rtol=0
    )
    assert_close(explanation.attention, list(theirs["attention"].values()), atol=1e-5, rtol=0)
    assert (ours["alpha"], ours["beta"]) == pytest.approx(
        (theirs["alpha"], theirs["beta"]), abs=1e-5
    )
    check_steps(ours["steps"], oracle.generate(reference, tokenizer, 3))

    assert (ours["alpha"], ours["beta"]) == pytest.approx((0.98667, 0.01333), abs=1e-5)
    assert ours["margin"] == pytest.approx(0.7798, abs=1e-4)
    assert list(explanation.margins.values()) == pytest.approx(
        [0.3931, 0.5733, 0.4189, 0.6244], abs=1e-4
    )
