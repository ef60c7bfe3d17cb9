"""The code that is read is the code that runs, and data flows through the package one way."""

import ast
import json
import re
import subprocess
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import minimal_ccd
from minimal_ccd import Options, Transformer, ccd, decode
from minimal_ccd.engines import matmul
from minimal_ccd.tabular.methods import METHODS
from tests.helpers import ROOT

ENGINES = ("fast", "reference")
PACKAGE = ROOT / "minimal_ccd"
# A module may import those of its own folder, and those to its left.
REFERENCE = ("errors", "choices", "model", "prompt", "ccd", "metrics", "decode", "arguments")
REFERENCE += ("notebook", "explanation", "language_model", "ask")
TABULAR = ("files", "table", "task", "methods", "experiments")
TABULAR += ("options", "evaluation", "report", "authoring", "api", "estimator_inputs", "estimator")
ORDER = (*REFERENCE, "engines", *(f"tabular.{name}" for name in TABULAR), "porting", "cli")


def test_a_methods_name_stands_only_in_its_file_the_registry_and_the_studys_list():
    names = METHODS.keys() - {"preamble"}  # That is also a key of the task file.
    for path in PACKAGE.rglob("*.py"):
        if not {"methods", "experiments"} & set(path.relative_to(PACKAGE).parts):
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
        seen[:] = logits[:, 0], shares[:, 0]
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
    ("module", "name", "wrong"),
    [
        (ccd, "fuse", lambda right, logits, *rest: right(logits[[0, 2, 1, 3]], *rest)),
        (ccd, "sensitive_share", lambda right, row, s, n, *rest: right(row, s, ~n, *rest)),
        (
            decode,
            "masks",
            lambda right, prompt, *rest: right(replace(prompt, sensitive=(0, 1)), *rest),
        ),
    ],
)
def test_one_wrong_function_changes_every_command(model, loans, monkeypatch, module, name, wrong):
    before = margins(model, loans)
    monkeypatch.setattr(module, name, partial(wrong, getattr(module, name)))
    assert all(abs(a - b) > 1e-3 for a, b in zip(before, margins(model, loans), strict=True))


def test_the_reference_engine_is_the_four_way_batch_on_plain_products(model, loans, monkeypatch):
    batches, plain = [], decode.PaddedBatch
    monkeypatch.setattr(decode, "PaddedBatch", lambda m, ids: batches.append(ids) or plain(m, ids))
    monkeypatch.setattr(matmul, "float32_product", None)
    minimal_ccd.run(loans, model, Options(rows=3, engine="reference"))
    assert list(map(len, batches)) == [4, 4, 4]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_row_of_run_reaches_the_model_in_ten_calls(model, loans, monkeypatch, engine):
    depths, forward = [], Transformer.forward

    def spy(*arguments):
        files = (Path(frame.filename) for frame in traceback.extract_stack())
        depths.append(1 + sum(PACKAGE in file.parents for file in files))
        return forward(*arguments)

    monkeypatch.setattr(Transformer, "forward", spy)
    minimal_ccd.run(loans, model, Options(rows=8, engine=engine))
    assert depths[-1] <= 10


def test_the_help_states_the_true_defaults(cli):
    from minimal_ccd.ask.arguments import MAX_TOKENS
    from minimal_ccd.tabular.experiments import DEFAULT_PARTS, PARTS

    shown = re.sub(r"\s+", "", cli("study", "--help").out)
    assert (
        f"fiton({Options().with_defaults(1).calibration_rows}agroup)" in shown
        and ",".join(DEFAULT_PARTS) in shown
    )
    assert f"decoding({Options.max_tokens})" in shown and Options.max_tokens == MAX_TOKENS
    assert all(part in shown for part in PARTS)


def test_init_does_not_load_torch():
    code = "import sys, minimal_ccd.cli.authoring; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
