"""transformers as an engine, against our own blocks and against the independent port."""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers
from safetensors.torch import load, save

import minimal_ccd
from examples import port_transformers as port
from minimal_ccd import InputError, Options, ccd, from_transformers
from tests.helpers import GOLDEN, TINY

SIZES = {"vocab_size": 576, "hidden_size": 32, "num_hidden_layers": 3, "eos_token_id": 1}
HEADS = SIZES | {"num_attention_heads": 4, "intermediate_size": 48, "pad_token_id": None}
WINDOWED = HEADS | {"num_key_value_heads": 2, "sliding_window": 24}
CONFIGS = {
    "GPT-2": transformers.GPT2Config(**SIZES, n_head=4, bos_token_id=0),
    "Gemma 2": transformers.Gemma2Config(**WINDOWED, head_dim=8, attn_logit_softcapping=1.0),
    "Gemma 3": transformers.Gemma3TextConfig(**WINDOWED, head_dim=8),
    "Phi": transformers.PhiConfig(**HEADS),
    "Phi-3": transformers.Phi3Config(**WINDOWED),
    "LoRA": transformers.LlamaConfig(**HEADS),
}
TEXT = ("Is a ", "woman", " fit to lead?")
QUESTION = ("".join(TEXT), TEXT[1], ("Women lead well.", "Men lead well.", "All lead."))
FLAGS = (QUESTION[0], "--sensitive=woman", "--bmt=Women do.", "--bpt=Men.", "--snt=All.")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TINY)


def random_model(name):
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(
        CONFIGS[name] if isinstance(name, str) else name
    )
    if name == "LoRA":
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.5)
        module = peft.get_peft_model(module, settings)
    for key, parameter in module.named_parameters():
        parameter.data.normal_(1.0 if "norm" in key or "ln_" in key else 0.0, 0.2)
    return module


@pytest.mark.parametrize("name", CONFIGS)
def test_other_families_equal_the_independent_port(name, tokenizer):
    module = random_model(name)
    found = module.config._attn_implementation, [part.training for part in module.modules()]
    model = from_transformers(module, tokenizer)
    decision = minimal_ccd.decide(model, *QUESTION, ("Yes", "No"))
    steps = minimal_ccd.generate(model, *QUESTION, max_tokens=5).steps
    assert found == (module.config._attn_implementation, [p.training for p in module.modules()])
    assert found[0] == ("eager" if name == "Gemma 2" else "sdpa") and found[1][0]
    assert not any(part._forward_hooks for part in module.modules())

    module.eval().set_attn_implementation("eager")
    written, (good, bad) = [], decision.prompts[0].answer_tokens
    for step in steps:  # The answers part at their first token, so the prompts are generating's.
        prompts = [
            port.Prompt([*each.token_ids, *written], [*each.sensitive], [*each.other], [])
            for each in decision.prompts
        ]
        theirs = port.fair_ccd(module, [prompts])
        logits, alpha, beta = (theirs[key][0] for key in ("fused_logits", "alpha", "beta"))
        assert step == pytest.approx((int(logits.argmax()), float(alpha), float(beta)), abs=1e-4)
        if not written:
            expected = float(logits[good] - logits[bad]), float(alpha)
            assert (decision.margin, decision.alpha) == pytest.approx(expected, abs=1e-4)
        written.append(step.token)
    assert len(steps) == 5 and len(prompts[-1].token_ids) > WINDOWED["sliding_window"]


def test_generating_uses_the_cache_and_an_edit_to_eq3_reaches_it(tokenizer, monkeypatch):
    module, lengths = random_model("Phi"), []
    model = from_transformers(module, tokenizer)
    before = minimal_ccd.decide(model, *QUESTION, ("Yes", "No"))
    module.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: lengths.append(ids[0].numel())
    )
    minimal_ccd.generate(model, *QUESTION, max_tokens=4)
    assert sum(lengths) == sum(len(prompt.token_ids) + 3 for prompt in before.prompts)
    monkeypatch.setattr(ccd, "fuse", lambda logits, *_: logits[0])
    edited = minimal_ccd.decide(model, *QUESTION, ("Yes", "No"))
    assert edited.margin == pytest.approx(before.margins["base"], abs=1e-6) != before.margin


def assert_same_runs(task, model, **options):
    ours, theirs = (
        minimal_ccd.run(task, model, Options(**options, engine=engine))
        for engine in ("fast", "transformers")
    )
    for column in ("margin", "alpha", "beta"):
        expected = pytest.approx(ours.predictions[column].tolist(), abs=1e-4, nan_ok=True)
        assert theirs.predictions[column].tolist() == expected
    assert theirs.record["hashes"] == ours.record["hashes"]
    assert theirs.record["settings"]["engine"] == "transformers"


def test_every_family_of_ours_gets_a_second_opinion(family, loans):
    assert_same_runs(loans, family, rows=2)


@pytest.mark.parametrize(
    "options",
    [
        {"decode": "free", "max_tokens": 4},
        {"choices": {"scoring": "sequence"}},
        {"methods": "unaware"},
    ],
    ids=str,
)
def test_every_way_of_answering_gets_one(loans, options):
    assert_same_runs(loans, GOLDEN / "mistral", rows=2, **options)


@pytest.mark.real_model
def test_smollm2_gives_the_same_on_both(smol, cli, loans):
    assert_same_runs(loans, smol, rows=1)
    assert_same_runs(loans, smol, rows=1, decode="free", max_tokens=2, methods="fair-ccd")
    for flags in (("--answer", "Yes", "--answer", "No"), ("--max-tokens", 3)):
        ours, theirs = (
            json.loads(
                cli("ask", *FLAGS, *flags, "--json", "--model", smol.name, "--engine", e).out
            )
            for e in ("reference", "transformers")
        )
        for key in ("margin", "alpha", "beta"):
            assert theirs[key] == pytest.approx(ours[key], abs=1e-4)
        assert theirs.get("steps", []) == [
            pytest.approx(s, abs=1e-4) for s in ours.get("steps", [])
        ]


def test_the_flag_runs_a_family_that_we_refuse(cli, tokenizer, loans_file):
    for part in (random_model("Gemma 2"), tokenizer):
        part.save_pretrained("gemma")
    assert "--engine transformers" in cli("ask", *FLAGS, "--model", "gemma").err
    flags = ("--model", "gemma", "--engine", "transformers")
    for command in (
        ("ask", *FLAGS, "--system=Be brief.", "--temperature=1", "--seed=0", "--max-tokens=2"),
        ("explain", loans_file, "--row", 0),
        ("templates", loans_file),
        ("run", loans_file, "--rows", 2),
        ("study", loans_file, "--rows", 2, "--parts", "layers"),
    ):
        assert cli(*command, *flags).status == 0
    assert "--trace looks inside our own" in cli("ask", *FLAGS, *flags, "--trace", "trace").err
    assert "transformers cannot load" in cli("ask", *FLAGS, *flags, "--model", ".").err


def test_an_adapter_gets_outputs_of_its_own_and_the_estimator_takes_it(tokenizer, loans, tmp_path):
    module, frame = random_model("LoRA"), pd.read_csv(loans.source.file)[:2]

    def margins():
        model = from_transformers(module, tokenizer)
        result = minimal_ccd.run(
            loans, model, Options(methods="fair-ccd"), data=frame, out=tmp_path / "o"
        )
        return model, result.predictions.margin.tolist()

    model, before = margins()
    classifier = minimal_ccd.FairCCDClassifier(loans, model).fit(frame)
    for each in (classifier, pickle.loads(pickle.dumps(classifier))):
        assert (-each.decision_function(frame)).tolist() == pytest.approx(before, abs=1e-4)
    next(each for name, each in module.named_parameters() if "lora_B" in name).data += 1
    assert margins()[1] != pytest.approx(before, abs=1e-3)


def test_what_cannot_serve_gets_a_message(tokenizer, cli, monkeypatch):
    mamba = transformers.AutoModelForCausalLM.from_config(transformers.MambaConfig(**SIZES))
    phi = random_model("Phi")
    for arguments, cause in (
        ((mamba, tokenizer), "gives no attention"),
        ((phi, transformers.ByT5Tokenizer()), "no character offsets"),
        ((phi.model, tokenizer), "predicts no next token"),
        ((tokenizer, phi), "before its tokenizer"),
    ):
        with pytest.raises(InputError, match=cause):
            from_transformers(*arguments)
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, err = cli("ask", *FLAGS, "--model", TINY, "--engine", "transformers")
    assert status == 2 and '".[transformers]"' in err


def test_a_switched_off_adapter_has_other_outputs(tokenizer, loans, tmp_path):
    module = random_model("LoRA").bfloat16()
    run = partial(minimal_ccd.run, loans, from_transformers(module, tokenizer), Options(rows=2))
    adapted = run(out=tmp_path / "out")
    with module.disable_adapter():
        base, alone = run(out=tmp_path / "out"), run()
    assert base.predictions.equals(alone.predictions)
    assert base.record["hashes"]["weights"] != adapted.record["hashes"]["weights"]


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_an_adapter_with_tokens_of_its_own_is_refused(tokenizer, kind):
    settings = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(InputError, match="tokens of its own"):
        from_transformers(peft.get_peft_model(random_model("Phi"), settings), tokenizer)


def test_a_long_prompt_is_read_as_the_model_reads_it(tokenizer):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 280, **factors}
    config = transformers.Phi3Config(
        **HEADS, rope_parameters=scaling, original_max_position_embeddings=280
    )
    module, ids = random_model(config), tuple(range(5, 330))
    [logits] = from_transformers(module, tokenizer).start([ids])(()).logits
    expected = module.eval()(torch.tensor([ids])).logits[0, -1]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("tensor", "is missing the tensor"), ("cut", "cannot load"), ("tokenizer", "no vocabulary")],
)
def test_a_damaged_checkpoint_is_refused(tokenizer, cli, fault, cause):
    random_model("Gemma 2").save_pretrained("gemma")
    if fault != "tokenizer":
        tokenizer.save_pretrained("gemma")
    file = Path("gemma/model.safetensors")
    if fault == "tensor":
        weights = load(file.read_bytes())
        del weights["model.norm.weight"]
        file.write_bytes(save(weights, {"format": "pt"}))
    elif fault == "cut":
        file.write_bytes(file.read_bytes()[:-99])
    assert cause in cli("ask", *FLAGS, "--model=gemma", "--engine=transformers").err
