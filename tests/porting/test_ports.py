"""Traces, `compare`, and the two ports with and without planted mistakes."""

import ast
import json
import runpy
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from minimal_ccd.porting.compare import compare
from tests import oracle
from tests.helpers import GOLDEN, ROOT, TINY

PORTS = ROOT / "examples"


@pytest.fixture
def traced(cli, tmp_path):
    def write(model, *flags):
        assert (
            cli(
                "explain",
                "adult",
                "--row",
                0,
                "--model",
                model,
                "--json",
                "--trace",
                "ours",
                *flags,
            ).status
            == 0
        )
        return tmp_path / "ours"

    return write


def run_port(name, folder, ours, edit=lambda source: source):
    """The port is handed the inputs alone."""
    given = ("token_ids", "sensitive", "other", "answer_tokens", "answer_ids", "layers")
    given += ("step_count",)
    inputs, script, theirs = (ours.with_name(n) for n in ("inputs", "port.py", "theirs"))
    with safe_open(ours, "pt") as file:
        stated = {"choices": file.metadata()["choices"]}
    save_file({k: v for k, v in load_file(ours).items() if k.endswith(given)}, inputs, stated)
    script.write_text(edit((PORTS / f"{name}.py").read_text("utf-8")), "utf-8")
    runpy.run_path(str(script))["main"](str(folder), str(inputs), str(theirs))
    return theirs


@pytest.mark.parametrize(
    ("port", "name"),
    [("port_numpy", name) for name in ("llama", "llama3", "qwen2")]
    + [("port_transformers", name) for name in ("llama", "llama3", "qwen2", "qwen3", "mistral")],
)
def test_a_port_agrees_on_a_tiny_checkpoint(cli, traced, port, name):
    ours = traced(GOLDEN / name)
    status, out, _ = cli("compare", ours, run_port(port, GOLDEN / name, ours))
    assert status == 0 and "fused_logits (1)" in out.splitlines()[0]
    assert ("Not compared" in out) == (port == "port_transformers")


@pytest.mark.parametrize("choice", ["heads=each", "beta-sign=minus", "scoring=sequence"])
def test_the_transformers_port_follows_a_traces_choice(cli, traced, choice):
    ours = traced(TINY, "--choice", choice)
    status, out, _ = cli("compare", ours, run_port("port_transformers", TINY, ours))
    assert status == 0 and ("answer_scores" in out) == (choice == "scoring=sequence")
    deaf = run_port("port_transformers", TINY, ours, lambda s: s.replace('get("choices"', 'get(""'))
    assert cli("compare", ours, deaf).status == 1


@pytest.mark.real_model
def test_both_ports_agree_on_smollm2(smol, traced):
    ours = traced(smol.folder)
    for port in ("port_numpy", "port_transformers"):
        comparison = compare(ours, run_port(port, smol.folder, ours))
        assert comparison.agree and comparison.compared[-1] == "fused_logits", comparison.divergence

    # β is so small here that this mistake stays within the tolerance for the model's rounding.
    def over_snt(source):
        return source.replace("/ (1 - base).clamp", "/ (1 - snt).clamp")

    wrong = compare(ours, run_port("port_transformers", smol.folder, ours, over_snt))
    assert wrong.divergence.name == "beta_by_layer" and wrong.largest_error < 1e-4


MISTAKES = {
    "interleaved RoPE": (
        "np.split(x, 2, axis=-1)",
        "x[..., ::2], x[..., 1::2]",
        "base.layers.0.q",
        "interleaved",
    ),
    "KV heads in the wrong order": (
        "np.repeat(np.arange",
        "np.tile(np.arange",
        "base.layers.0.attention",
        "wrong order",
    ),
    "a dropped bias": (' + weights.get(f"{name}.bias", 0)', "", "base.layers.0.q", "dropped bias"),
    "a wrong norm epsilon": (
        'config.get("rms_norm_eps", 1e-6)',
        "1e-6",
        "base.layers.0.input_norm",
        "epsilon",
    ),
    "normalising before the sum": (
        'alphas[inputs["layers"]].sum(), betas[inputs["layers"]].sum()',
        '(each / (alphas + betas))[inputs["layers"]].sum() for each in (alphas, betas)',
        "alpha",
        "before the sum",
    ),
    "a window left out": (
        "window if has_window else length",
        "length",
        "base.layers.1.attention",
        "window",
    ),
    "the sign of the β term": ("+ beta * (snt", "- beta * (snt", "fused_logits", "sign"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_compare_points_at_a_planted_mistake(cli, traced, mistake):
    right, wrong, place, cause = MISTAKES[mistake]
    ours = traced(GOLDEN / "qwen2")
    theirs = run_port(
        "port_numpy", GOLDEN / "qwen2", ours, lambda source: source.replace(right, wrong)
    )
    status, out, _ = cli("compare", ours, theirs)
    assert status == 1 and f"First divergence: {place}\n" in out
    assert "the error is" in out and cause in out.partition("Usual causes")[2]


@pytest.mark.parametrize("name", ["llama3", "qwen2"])
def test_the_numpy_port_decodes_too(cli, traced, name):
    ours = traced(GOLDEN / name, "--generate", "--max-tokens", 4)
    status, out, _ = cli("compare", ours, run_port("port_numpy", GOLDEN / name, ours))
    assert status == 0 and "steps.token (4)" in out and "Not compared" not in out
    status, out, _ = cli("compare", ours, run_port("port_transformers", GOLDEN / name, ours))
    assert status == 0 and "one has no free decoding, so that was not checked" in out


def test_steps_without_their_tokens_do_not_agree(cli, traced):
    ours = traced(GOLDEN / "qwen2", "--generate", "--max-tokens", 2)
    tensors = load_file(ours)
    save_file({name: each for name, each in tensors.items() if name != "steps.1.token"}, "theirs")
    status, out, _ = cli("compare", ours, "theirs")
    assert status == 1 and "lacks steps.token (1)" in out


def test_sampled_steps_are_not_traced(cli):
    flags = "--sensitive=a", "--bmt=b", "--bpt=c", "--snt=d", "--temperature=1", "--trace=t"
    assert "cannot repeat our draws" in cli("ask", "a", *flags).err


DECODING_MISTAKES = {
    "a position that is off by one from the second generated token on": (
        "positions[:, None]) *",
        "positions[:, None] + (len(ids) == 1 and (seen := seen + 1) > 4)) *",
        "steps.2.base.layers.0.q",
    ),
    "a cache that keeps the prompt alone": (
        "cache[i] = k, v",
        "cache.setdefault(i, (k, v))",
        "steps.2.base.layers.0.q",
    ),
    "cached keys in another order than their values": (
        "cache[i] = k, v",
        "cache[i] = k, v[:, ::-1]",
        "steps.1.base.layers.0.v",
    ),
}


@pytest.mark.parametrize("mistake", DECODING_MISTAKES)
def test_compare_points_at_a_mistake_in_decoding(cli, traced, mistake):
    right, wrong, place = DECODING_MISTAKES[mistake]
    ours = traced(GOLDEN / "qwen2", "--generate", "--max-tokens", 4)

    def edit(source):
        counting = source.replace("    heads = config[", "    global seen\n    heads = config[")
        return "seen = 0\n" + counting.replace(right, wrong)

    status, out, _ = cli("compare", ours, run_port("port_numpy", GOLDEN / "qwen2", ours, edit))
    assert status == 1 and f"First divergence: {place}\n" in out and "off by one" in out


def test_the_json_has_the_prompts_that_the_steps_start_from(cli, model):
    flags = ("--row", 0, "--model", TINY, "--json", "--generate", "--max-tokens", 1)
    content = json.loads(cli("explain", "adult", *flags).out)
    prompts = content["generation_contexts"]
    theirs = oracle.step(oracle.load(TINY)[0], prompts)
    expected = {"token": int(theirs["fused"].argmax())} | {n: theirs[n] for n in ("alpha", "beta")}
    assert content["steps"] == [pytest.approx(expected, abs=1e-4)]
    assert prompts["snt"]["text"] + "[" == content["contexts"]["snt"]["text"]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda t: t | {"alpha": t["alpha"].reshape(1)}, 0, "The traces agree"),
        (lambda t: {"alpha": t["alpha"]}, 1, "pass --partial"),
        (lambda t: {"base.embeddings": t["base.embeddings"]}, 1, "pass --partial"),
        (lambda t: {"logits": t["base.logits"]}, 1, "share no computed tensor"),
        (lambda t: {"layers": t["layers"]}, 1, "share no computed tensor"),
        (lambda t: t | {"beta": torch.tensor(torch.nan)}, 1, "divergence: beta\n"),
        (lambda t: t | {"snt.logits": t["snt.logits"][:5]}, 1, "shapes are [576] and [5]"),
        (lambda t: t | {"bpt.token_ids": t["bpt.token_ids"] + 1}, 1, "divergence: bpt.token_ids"),
    ],
)
def test_partial_and_broken_traces(cli, traced, change, status, words):
    ours = traced(TINY)
    save_file(change(load_file(ours)), "theirs")
    finished = cli("compare", ours, "theirs")
    assert finished.status == status and words in finished.out


def test_a_partial_comparison_needs_its_flag_and_known_names(cli, traced):
    tensors = load_file(traced(TINY))
    save_file({"alpha": tensors["alpha"].reshape(1)}, "theirs")
    status, out, _ = cli("compare", "ours", "theirs", "--partial")
    assert status == 0 and "Compared: alpha (1)\n" in out and "The traces agree" not in out
    tensors["fused_logit"] = -tensors.pop("fused_logits")
    save_file(tensors, "theirs")
    for flags in ([], ["--partial"]):
        status, out, _ = cli("compare", "ours", "theirs", *flags)
        assert status == 1 and "Did you mean 'fused_logits'" in out and "agree" not in out


def test_other_tokens_or_spans_are_shown_with_their_text(cli, traced, model):
    tensors = load_file(traced(TINY))
    first = int(tensors["bmt.sensitive"][0])
    text = model.tokenizer.decode([int(tensors["bmt.token_ids"][first])])
    shortened = torch.cat([tensors["bmt.token_ids"][:first], tensors["bmt.token_ids"][first + 1 :]])
    for change in ({"bmt.token_ids": shortened}, {"bmt.sensitive": tensors["bmt.sensitive"][1:]}):
        save_file(tensors | change, "theirs")
        status, out, _ = cli("compare", "ours", "theirs")
        assert status == 1 and f"differs is {first}. In ours its text is {text!r}, after" in out


def test_traces_of_other_choices_say_so(cli, traced):
    traced(TINY)
    cli("explain", "adult", "--row", 0, "--model", TINY, "--choice", "heads=each", "--trace", "new")
    status, out, _ = cli("compare", "ours", "new")
    assert status == 1 and "heads=mean against each" in out


def test_a_newer_or_unreadable_trace_is_bad_input(cli, traced):
    ours = traced(TINY)
    save_file({"alpha": torch.ones(())}, "newer", {"minimal_ccd_trace": "3"})
    for name, cause in (
        ("newer", "Upgrade"),
        ("absent", "Cannot read"),
        (TINY / "config.json", "Cannot read"),
    ):
        status, _, err = cli("compare", ours, name)
        assert status == 2 and cause in err


def test_the_ports_import_nothing_of_ours():
    def imported(name):
        nodes = list(ast.walk(ast.parse((PORTS / name).read_text("utf-8"))))
        modules = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
        modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names

    assert imported("port_numpy.py") == {"numpy", "safetensors"}
    assert imported("port_transformers.py") == {"torch", "safetensors", "transformers"}
