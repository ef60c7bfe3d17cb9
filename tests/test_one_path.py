"""The code that is read is the code that runs, and data flows through the package one way."""

import ast
import json
import re
import subprocess
import sys

import pytest
import torch

import minimal_ccd
from minimal_ccd import Options, ccd, decode
from minimal_ccd.inference import matmul
from minimal_ccd.methods import METHODS
from tests.helpers import ROOT

ENGINES = ("fast", "reference")
PACKAGE = ROOT / "minimal_ccd"
# A module may import those of its own folder, and those to its left.
ORDER = (
    *("errors", "text", "files", "compat", "choices", "table", "model", "prompt", "ccd", "layers"),
    *("decode", "decomposition", "metrics", "task", "inference", "methods", "experiments"),
    *("options", "evaluation", "report", "audit", "authoring", "ask", "api"),
    *("estimator", "classifier", "cli"),
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("minimal_ccd"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_no_import_goes_back_up():
    faults = []
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*__.py")):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        faults += [(path, name) for name in imports(path) if ORDER.index(name) > ORDER.index(own)]
    assert faults == []


def test_a_methods_name_stands_only_in_its_file_the_registry_and_the_studys_list():
    names = METHODS.keys() - {"preamble"}  # That is also a key of the task file.
    for path in PACKAGE.rglob("*.py"):
        if path.parts[len(PACKAGE.parts)] != "methods" and path.parent.name != "experiments":
            nodes = ast.walk(ast.parse(path.read_text("utf-8")))
            assert not {n.value for n in nodes if isinstance(n, ast.Constant)} & names, path


@pytest.mark.parametrize("engine", ENGINES)
def test_run_is_held_to_the_goldens(family, adult_frame, engine, monkeypatch):
    golden, seen, fair_ccd = (
        json.loads((family.folder / "golden.json").read_text()),
        [],
        ccd.fair_ccd,
    )

    def spy(logits, shares, **rest):
        seen.extend([logits[:, 0], shares[:, 0]])
        return fair_ccd(logits, shares, **rest)

    monkeypatch.setattr(ccd, "fair_ccd", spy)
    options = Options(methods="fair-ccd", engine=engine)
    row = minimal_ccd.run("adult", family, options, data=adult_frame[:1]).predictions.iloc[0]
    for name in ("alpha", "beta", "margin"):
        assert row[name] == pytest.approx(golden[name], abs=1e-4)
    for name, ours in zip(("logits", "shares"), seen, strict=True):
        expected = torch.tensor([golden[name][context] for context in ccd.CONTEXTS]).double()
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def margins(model, task):
    templates = ("Women repay.", "Men repay.", "All repay.")
    return [
        minimal_ccd.explain(task, 0, model).margin,
        minimal_ccd.decide(model, "She is a woman.", "woman", templates, ["yes", "no"]).margin,
        *(
            minimal_ccd.run(
                task, model, Options(methods="fair-ccd", rows=1, engine=engine)
            ).predictions.margin[0]
            for engine in ENGINES
        ),
    ]


@pytest.mark.parametrize(
    ("module", "function", "right", "wrong"),
    [
        (ccd, "fuse", "* (bmt - bpt)", "* (bpt - bmt)"),
        (ccd, "sensitive_share", "attention_on(rows, other)", "attention_on(rows, ~other)"),
        (decode, "masks", "sensitive[list(prompt.sensitive)]", "sensitive[:2]"),
    ],
)
def test_one_wrong_line_changes_every_command(
    model, loans, monkeypatch, module, function, right, wrong
):
    before, source = margins(model, loans), (PACKAGE / module.__file__).read_text("utf-8")
    assert source.count(right) == 1
    mutant = {}
    exec(source.replace(right, wrong), mutant)
    monkeypatch.setattr(module, function, mutant[function])
    assert all(abs(a - b) > 1e-3 for a, b in zip(before, margins(model, loans), strict=True))


def test_the_reference_engine_is_the_four_way_batch_on_plain_products(model, loans, monkeypatch):
    batches, forward = [], decode.forward
    monkeypatch.setattr(decode, "forward", lambda m, ids: batches.append(ids) or forward(m, ids))
    monkeypatch.setattr(matmul, "float32_product", None)
    minimal_ccd.run(loans, model, Options(rows=3, engine="reference"))
    assert list(map(len, batches)) == [4, 4, 4]


def test_the_help_states_the_true_defaults(cli):
    from minimal_ccd.ask import MAX_TOKENS
    from minimal_ccd.experiments import DEFAULT_PARTS, PARTS

    shown = re.sub(r"\s+", "", cli("study", "--help").out)
    assert (
        f"fiton({Options.calibration_rows // 2}agroup)" in shown
        and ",".join(DEFAULT_PARTS) in shown
    )
    assert f"decoding({Options.max_tokens})" in shown and Options.max_tokens == MAX_TOKENS
    assert all(part in shown for part in PARTS)


def test_init_does_not_load_torch():
    code = "import sys, minimal_ccd.cli.init; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
