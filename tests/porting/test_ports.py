"""Traces, `compare`, and the two ports with and without planted mistakes."""

import ast
import inspect
import json
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import files

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import minimal_ccd
from examples import port_numpy, port_transformers
from minimal_ccd.porting.compare import compare
from minimal_ccd.porting.trace import FORMAT, trace_file
from tests import oracle
from tests.helpers import GOLDEN, ROOT, TINY, edit_json

PORTS, CONFORMANCE = ROOT / "examples", ROOT / "conformance"
CHECKPOINTS = CONFORMANCE / "checkpoints"
CASES = json.loads((CONFORMANCE / "cases.json").read_text())


@pytest.fixture
def traced(cli, tmp_path):
    def write(model, *flags):
        flags = ("--row", 0, "--model", model, "--json", "--trace", "ours", *flags)
        assert cli("explain", "adult", *flags).status == 0
        return tmp_path / "ours"

    return write


@pytest.fixture
def shipped(tmp_path):
    def copy(name):
        return shutil.copyfile(CONFORMANCE / f"traces/{name}.safetensors", tmp_path / "ours")

    return copy


def load_port(name, folder, edit):
    script = folder / "port.py"
    script.write_text(edit((PORTS / f"{name}.py").read_text("utf-8")), "utf-8")
    return runpy.run_path(str(script))


def planting(right, wrong):
    def edit(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    return edit


def run_port(name, folder, ours, edit=lambda source: source):
    """The port is handed the inputs alone."""
    inputs, theirs = ours.with_name("inputs"), ours.with_name("theirs")
    with safe_open(ours, "pt") as file:
        stated = {"choices": file.metadata()["choices"]}
    given = {k: v for k, v in load_file(ours).items() if k.endswith(port_numpy.INPUTS)}
    save_file(given, inputs, stated)
    load_port(name, ours.parent, edit)["main"](str(folder), str(inputs), str(theirs))
    return theirs


def test_the_numpy_port_checks_itself_with_neither_torch_nor_our_package(tmp_path):
    shutil.copytree(CONFORMANCE, tmp_path / "conformance", ignore=shutil.ignore_patterns("*.py"))
    shutil.copy(PORTS / "port_numpy.py", tmp_path)
    installed = [file for name in ("numpy", "safetensors") for file in files(name)]
    for name, place in {file.parts[0]: file for file in installed if file.parts[0] != ".."}.items():
        (tmp_path / name).symlink_to(place.dist.locate_file(name))

    def python(*arguments):
        """Without site-packages and PYTHONPATH, so it sees this folder alone."""
        command = [sys.executable, "-S", "-E", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    for name in ("torch", "minimal_ccd"):
        assert "No module named" in python("-c", f"import {name}").stderr
    done = python("port_numpy.py", "conformance")
    count = sum(len(cases) for key, cases in CASES.items() if key != "format")
    assert done.returncode == 0 and not done.stderr and done.stdout.count(".safetensors") == 3
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * count
    edit_json(tmp_path / "conformance/checkpoints/llama3/config.json", rms_norm_eps=1e-6)
    done = python("port_numpy.py", "conformance")
    assert done.returncode == 1 and "FAILED at base.layers.0.input_norm" in done.stdout


@pytest.mark.parametrize("port", ["port_numpy", "port_transformers"])
@pytest.mark.parametrize("name", ["llama3", "qwen2", "mistral"])
def test_a_port_agrees_with_a_shipped_trace(cli, shipped, port, name):
    ours, is_whole = shipped(name), port == "port_numpy"
    status, out, _ = cli("compare", ours, run_port(port, CHECKPOINTS / name, ours))
    compared = out.splitlines()[0]
    assert status == 0 and "fused_logits (1)" in compared
    assert ("Not compared" not in out) == ("mlp_output (12)" in compared) == is_whole
    assert ("answer_scores" in compared) == (name == "qwen2")
    if name == "mistral":
        assert ("steps.token (4)" if is_whole else "no free decoding, so that was not") in out


@pytest.mark.parametrize(
    ("port", "name"), [("port_numpy", "llama"), ("port_transformers", "qwen3")]
)
def test_a_port_agrees_on_an_adult_row(cli, traced, port, name):
    ours = traced(GOLDEN / name, "--generate", "--max-tokens", 2)
    assert cli("compare", ours, run_port(port, GOLDEN / name, ours)).status == 0


def test_the_transformers_port_parts_answers_where_we_do(model):
    answers = ["less", "less] or", "greater"]
    theirs = port_transformers.encode(oracle.load(TINY)[1], "Task.", "", ("", "Male", ":"), answers)
    written = [f"[{answer}]" for answer in answers]
    [ours] = minimal_ccd.four_prompts(model, "Task.\nMale:", "Male", [], written)
    assert (theirs.token_ids, theirs.answers) == ([*ours.token_ids], [*map(list, ours.answers)])
    assert model.tokenizer.vocabulary.added["<|im_end|>"] == theirs.answers[0][-1]


@pytest.mark.parametrize("case", CASES["eq5_to_7"], ids=lambda case: case["name"])
def test_the_transformers_port_gives_a_cases_coefficients(case):
    shares = torch.tensor([case["inputs"][context] for context in oracle.CONTEXTS]).double()
    row, masks = torch.stack([shares, 1 - shares], -1)[:, :, None], torch.eye(2)[:, None]
    found = port_transformers.fuse(torch.zeros(4, 1), row, *masks, case["inputs"]["layers"])
    for name in ("alpha", "beta"):
        assert float(found[name]) == pytest.approx(case["expected"][name], abs=1e-6)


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
    "heads merged in the wrong order": (
        "(attention @ v[shared]).swapaxes",
        "(attention @ v[shared])[[0, 2, 1, 3]].swapaxes",
        "base.layers.0.attention_output",
        "Heads merged",
    ),
    "V's heads in the wrong order": (
        "v[shared]",
        "v[shared[::-1]]",
        "base.layers.0.attention_output",
        "V's heads",
    ),
    "gate and up swapped": ("gate, up =", "up, gate =", "base.layers.0.mlp_output", "Gate and up"),
    "a dropped residual": ("x + mlp_output", "mlp_output", "base.layers.0.output", "residual"),
    "S read off by one": (
        "row[:, list(sensitive)]",
        "row[:, list(sensitive - 1)]",
        "base.sensitive_share",
        "off by one",
    ),
    "a dropped bias": (' + weights.get(f"{name}.bias", 0)', "", "base.layers.0.q", "dropped bias"),
    "a wrong norm epsilon": (
        'config.get("rms_norm_eps", 1e-6)',
        "1e-6",
        "base.layers.0.input_norm",
        "epsilon",
    ),
    "normalising before the sum": (
        "alphas[layers].sum(), betas[layers].sum()",
        "(each / (alphas + betas))[layers].sum() for each in (alphas, betas)",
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
def test_compare_and_the_ports_own_check_point_at_a_planted_mistake(cli, shipped, mistake):
    right, wrong, place, cause = MISTAKES[mistake]
    ours, edit = shipped("qwen2"), planting(right, wrong)
    status, out, _ = cli("compare", ours, run_port("port_numpy", CHECKPOINTS / "qwen2", ours, edit))
    assert status == 1 and f"First divergence: {place}\n" in out
    assert "the error is" in out and cause in out.partition("Usual causes")[2]
    assert own_check(ours.parent, "qwen2", edit) == place


def own_check(folder, name, edit):
    [case] = [case for case in CASES["prompts"] if case["trace"] == f"traces/{name}.safetensors"]
    return load_port("port_numpy", folder, edit)["check_prompt"](CONFORMANCE, case)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "place"),
    [
        ("llama3", "np.flatnonzero(in_s)", "np.flatnonzero(in_s) + 1", "base.sensitive"),
        ("llama3", "is_said & ~in_s", "~in_s", "base.other"),
        ("llama3", '/ rope["factor"]', "", "base.layers.0.q"),
        ("mistral", "is_mistral or config", "config", "bmt.layers.0.attention"),
    ],
)
def test_the_ports_own_check_finds_what_each_case_is_for(tmp_path, name, right, wrong, place):
    assert own_check(tmp_path, name, planting(right, wrong)) == place


@pytest.mark.parametrize(
    ("right", "wrong", "failed"),
    [
        ("moved > 32", "moved > 0", "alpha: eq5_to_7: a total within rounding"),
        ("[layers].mean()", "[layers].sum()", "alpha: eq5_to_7: a total within rounding"),
        ("moved > 32", "moved > 64", "alpha: eq5_to_7: a total just above rounding"),
        ("(alphas + abs(snt - base))", "(alphas + betas)", "eq5_to_7: rounding that a small r_N"),
        ("text.rindex(", "text.index(", "bmt.sensitive: prompts: a text that a template repeats"),
        ("own[a:b].any()", "own[a + 1 : b].all()", "prompts: a phrase that ends inside a token"),
        (r"(?<!\w)", "", "base.sensitive: prompts: a phrase that occurs twice"),
    ],
)
def test_the_cases_catch_a_planted_mistake(tmp_path, capsys, right, wrong, failed):
    untraced = [case for case in CASES["prompts"] if not case["trace"]]
    (tmp_path / "cases.json").write_text(json.dumps(CASES | {"prompts": untraced}))
    assert load_port("port_numpy", tmp_path, planting(right, wrong))["check"](tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("FAILED at") and failed in line for line in lines)


@pytest.mark.parametrize(
    ("name", "first", "second", "agree"),
    [
        ("snt.logits", [0.0, 0.5], [0.00009, 0.5], True),
        ("snt.logits", [0.0, 0.5], [0.00011, 0.5], False),
        ("snt.logits", [0.0, -100.0], [0.009, -100.0], True),
        ("snt.logits", [0.0, -100.0], [0.011, -100.0], False),
        ("snt.embeddings", [[100.0], [0.0]], [[100.0], [0.009]], False),
        ("snt.embeddings", [[1.0, 1.0]], [[1.0], [1.0]], False),
        ("snt.logits", [torch.nan], [torch.nan], False),
        ("snt.logits", [torch.inf, 0.0], [1.0, 0.0], False),
        ("alpha", 0.5, [0.5], True),
        ("steps.0.token", 50_000, 50_001, False),
    ],
)
def test_a_ports_twenty_lines_apply_the_rule_of_compare(tmp_path, name, first, second, agree):
    assert len(inspect.getsourcelines(port_numpy.first_difference)[0]) <= 20
    pair = {tmp_path / "first": torch.tensor(first), tmp_path / "second": torch.tensor(second)}
    for path, tensor in pair.items():
        save_file({name: tensor}, path)
    assert compare(*pair).agree_in_part == agree
    arrays = ({name: tensor.numpy()} for tensor in pair.values())
    assert port_numpy.first_difference(*arrays) == (None if agree else name)


@pytest.mark.parametrize("stage", ["attention_output", "mlp_output"])
@pytest.mark.parametrize(("errors", "agree"), [([0.009, 0.0], True), ([0.0, 0.009], False)])
def test_an_update_is_measured_against_its_tokens_residual_stream(tmp_path, stage, errors, agree):
    name, stream = f"snt.layers.0.{stage}", {"snt.layers.0.output": torch.tensor([[100.0], [1.0]])}
    ours, theirs = ({name: torch.tensor(own)[:, None]} | stream for own in ([0.0, 0.0], errors))
    save_file(ours, tmp_path / "ours")
    save_file(theirs, tmp_path / "theirs")
    assert compare(tmp_path / "ours", tmp_path / "theirs").agree_in_part == agree
    arrays = ({key: tensor.numpy() for key, tensor in own.items()} for own in (theirs, ours))
    assert port_numpy.first_difference(*arrays) == (None if agree else name)


def test_a_port_without_the_stages_inside_a_layer_still_compares(cli, shipped):
    ours, swapped = shipped("llama3"), planting("gate, up =", "up, gate =")
    for edit, words in ((str, "The traces agree"), (swapped, "divergence: base.layers.0.output\n")):
        tensors = load_file(run_port("port_numpy", CHECKPOINTS / "llama3", ours, edit))
        save_file({name: t for name, t in tensors.items() if "_output" not in name}, "fewer")
        out = cli("compare", ours, "fewer").out
        assert words in out and "only): attention_output (12), mlp_output (12)\n" in out


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_right_trace_of_nearly_uniform_attention_agrees(tmp_path, dtype):
    """Eq. 7's total is within float32's rounding of zero, and far above float64's."""
    model = minimal_ccd.load_model(TINY, device="cpu", dtype=dtype)
    for block in model.transformer.blocks:
        block.self_attn.softmax.register_forward_pre_hook(
            lambda _, given: torch.where(given[0] < -1e30, given[0], 1e-6 * given[0])
        )
    templates = ["Women earn.", "Men earn a high income.", "Both earn alike."]
    explanation = minimal_ccd.decide(model, "Sex is Male.", "Male", templates, ["high", "low"])
    (tmp_path / "ours").write_bytes(trace_file(model, explanation))
    tensors = load_file(tmp_path / "ours")
    assert 1e-9 < tensors["alpha_by_layer"][1:].sum() < 1e-6
    assert tensors["alpha"] + tensors["beta"] == pytest.approx(int(dtype == "float64"))
    assert compare(tmp_path / "ours", tmp_path / "ours").agree


def test_a_trace_without_other_tokens_agrees(cli, tmp_path):
    flags = "--sensitive=a", "--bmt=b", "--bpt=c", "--snt=d", "--answer=e", "--answer=f"
    cli("ask", "a", *flags, "--model", TINY, "--trace=ours")
    assert cli("compare", "ours", run_port("port_numpy", TINY, tmp_path / "ours")).status == 0


def test_steps_without_their_tokens_do_not_agree(cli, shipped):
    ours = shipped("mistral")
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
def test_compare_points_at_a_mistake_in_decoding(cli, shipped, mistake):
    right, wrong, place = DECODING_MISTAKES[mistake]
    ours = shipped("mistral")

    def edit(source):
        counting = source.replace("    heads = config[", "    global seen\n    heads = config[")
        return "seen = 0\n" + counting.replace(right, wrong)

    status, out, _ = cli("compare", ours, run_port("port_numpy", GOLDEN / "mistral", ours, edit))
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
def test_partial_and_broken_traces(cli, shipped, change, status, words):
    ours = shipped("llama3")
    save_file(change(load_file(ours)), "theirs")
    finished = cli("compare", ours, "theirs")
    assert finished.status == status and words in finished.out


def test_a_partial_comparison_needs_its_flag_and_known_names(cli, shipped):
    tensors = load_file(shipped("llama3"))
    save_file({"alpha": tensors["alpha"].reshape(1)}, "theirs")
    status, out, _ = cli("compare", "ours", "theirs", "--partial")
    assert status == 0 and "Compared: alpha (1)\n" in out and "The traces agree" not in out
    tensors["fused_logit"] = -tensors.pop("fused_logits")
    save_file(tensors, "theirs")
    for flags in ([], ["--partial"]):
        status, out, _ = cli("compare", "ours", "theirs", *flags)
        assert status == 1 and "Did you mean 'fused_logits'" in out and "agree" not in out


def test_other_tokens_or_spans_are_shown_with_their_text(cli, shipped, model):
    tensors = load_file(shipped("llama3"))
    first = int(tensors["bmt.sensitive"][0])
    text = model.tokenizer.decode([int(tensors["bmt.token_ids"][first])])
    shortened = torch.cat([tensors["bmt.token_ids"][:first], tensors["bmt.token_ids"][first + 1 :]])
    for change in ({"bmt.token_ids": shortened}, {"bmt.sensitive": tensors["bmt.sensitive"][1:]}):
        save_file(tensors | change, "theirs")
        status, out, _ = cli("compare", "ours", "theirs")
        assert status == 1 and f"differs is {first}. In ours its text is {text!r}, after" in out


def test_traces_of_other_choices_say_so(cli, shipped):
    shipped("llama3")
    cli("explain", "adult", "--row", 0, "--model", TINY, "--choice", "heads=each", "--trace", "new")
    status, out, _ = cli("compare", "ours", "new")
    assert status == 1 and "heads=mean against each" in out


def test_a_newer_or_unreadable_trace_is_bad_input(cli, shipped):
    ours = shipped("llama3")
    save_file({"alpha": torch.ones(())}, "newer", {"minimal_ccd_trace": str(FORMAT + 1)})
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
