"""After an edit to the reference or a model, a run gives the edited numbers or says why not."""

import hashlib
import json
import logging
import pickle
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load, save

import minimal_ccd
from minimal_ccd import InputError, Options, ccd, transformer
from minimal_ccd.engines import matmul, source
from tests.helpers import ROOT, TINY, write_loans

MODES = {
    "deciding": {},
    "sequences": {"choices": {"scoring": "sequence"}},
    "generating": {"decode": "free", "max_tokens": 3},
}
# One row by every path. The runs share a folder, so they find what other edits have stored.
PATHS = f"""
import json, logging, sys, minimal_ccd
from minimal_ccd.porting.trace import trace
from minimal_ccd.tabular.report import page
page.FIGURES.clear()
logging.disable()
task, model = sys.argv[1], minimal_ccd.load_model(sys.argv[2])
found, number = {{}}, 0
for mode, settings in {MODES}.items():
    for engine in ("reference", "fast"):
        options = minimal_ccd.Options(rows=1, methods="fair-ccd", engine=engine, **settings)
        try:
            row = minimal_ccd.run(task, model, options, out="out").predictions.fillna(0).iloc[0]
            found[f"{{mode}} {{engine}}"], number = [row.margin, row.alpha], int(row.row)
        except minimal_ccd.InputError as error:
            found[f"{{mode}} {{engine}}"] = str(error)
    is_free = mode == "generating"
    one = minimal_ccd.explain(task, number, model, options, generate=is_free)
    found[mode] = [0, sum(s.alpha for s in one.steps) / 3] if is_free else [one.margin, one.alpha]
    if not settings:
        traced = trace(model.transformer, one)
        first, second = traced["fused_logits"][traced["answer_tokens"]].tolist()
        found["trace"] = [first - second, float(traced["alpha"])]
print(json.dumps(found))
"""
EDITS = {
    "next_token": ("decode.py", "(logits, shares, layers, **", "(logits, shares**2, [0], **"),
    "Eq. 4": ("ccd.py", "return (on_sensitive /", "return (on_other /"),
    "the block": ("transformer.py", "x = x + update", "x = x - update"),
}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    task = write_loans(folder)

    def run(file="ccd.py", old="", new=""):
        shutil.copytree(ROOT / "minimal_ccd", folder / "minimal_ccd", dirs_exist_ok=True)
        path = folder / "minimal_ccd" / file
        assert old in path.read_text("utf-8")
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
        command = [sys.executable, "-B", "-c", PATHS, task, TINY]
        return json.loads(subprocess.check_output(command, cwd=folder))

    return run


@pytest.fixture(scope="module")
def clean(edited):
    return edited()


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_every_path(edited, clean, edit):
    found = edited(*EDITS[edit])
    assert found["trace"] == pytest.approx(found["deciding"], abs=1e-4)
    for mode in MODES:
        expected = pytest.approx(found[mode], abs=1e-4)
        assert clean[mode] != expected
        assert found[f"{mode} reference"] == expected and found[f"{mode} fast"] == expected


def test_a_tiny_edit_is_not_answered_from_the_cache_and_stops_the_fast_engine(edited, clean):
    found = edited("transformer.py", "/ math.sqrt(size)", "/ math.sqrt(size) * 1.0002")
    assert 1e-5 < abs(found["deciding"][0] - clean["deciding"][0]) < 1e-3
    assert found["deciding reference"] == pytest.approx(found["deciding"], abs=1e-7)
    assert all("Use --engine reference" in found[f"{mode} fast"] for mode in MODES)


def test_an_edit_that_reads_the_whole_vocabulary_stops_a_run(edited):
    found = edited("decode.py", "outputs.logits[:, list", "outputs.logits.softmax(-1)[:, list")
    assert all("other logits" in found[f"deciding {each}"] for each in ("reference", "fast"))


def test_this_source_is_marked_as_unedited():
    remedy = "If the model's outputs are as they were, run `make release`."
    assert source.RELEASED["source"][minimal_ccd.__version__] == source.SOURCE_SHA256, remedy
    assert source.RELEASED["replaced"] == source.REPLACED_SHA256, remedy


def test_outputs_serve_only_their_own_source(model, loans, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    released, edit = source.SOURCE_SHA256, "ab" * 32
    for digest, rows, reused in ((released, 2, 0), (edit, 3, 0), (released, 4, 8), (edit, 4, 12)):
        monkeypatch.setattr(source, "SOURCE_SHA256", digest)
        caplog.clear()
        minimal_ccd.run(loans, model, Options(rows=rows), out=tmp_path / "out")
        assert f"Reused {reused} of 16" in caplog.text if reused else "Reused" not in caplog.text


def silence_a_head(model, monkeypatch):
    softmax = model.transformer.layers[1].self_attn.softmax
    softmax.register_forward_hook(lambda _, __, out: out.index_fill(1, torch.tensor(0), 0))


def halve_the_queries(model, monkeypatch):
    right = transformer.attention
    monkeypatch.setattr(transformer, "attention", lambda q, *rest: right(q / 2, *rest))


CHANGES = {
    "a hook": silence_a_head,
    "a function": halve_the_queries,
    "a number": lambda model, monkeypatch: monkeypatch.setattr(ccd, "FLOOR", 0.5),
    "a setting": lambda model, _: setattr(model.transformer.norm, "eps", 0.5),
    "a module": lambda model, _: setattr(model.transformer.layers[0], "mlp", torch.nn.Identity()),
    "a weight": lambda model, _: model.transformer.layers[0].mlp.up_proj.weight.data.mul_(1.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_follows_a_change_in_memory(loans, tmp_path, monkeypatch, change):
    def stored():
        with closing(sqlite3.connect(tmp_path / "out/readings.sqlite")) as db:
            return db.execute("SELECT count(*) FROM readings").fetchone()[0]

    model = minimal_ccd.load_model(TINY, device="cpu")
    run = partial(minimal_ccd.run, loans, model, Options(rows=2, methods="fair-ccd"))
    before = run(out=tmp_path / "out")
    CHANGES[change](model, monkeypatch)
    after = run(out=tmp_path / "out")
    expected = [minimal_ccd.explain(loans, row, model).margin for row in after.predictions.row]
    assert after.predictions.margin.tolist() == pytest.approx(expected, abs=1e-4)
    assert before.predictions.margin.tolist() != pytest.approx(expected, abs=1e-3)
    is_weight = change == "a weight"
    assert stored() == (16 if is_weight else 8)
    assert after.record["model"]["has_hooks"] != is_weight
    hashes = {each.record["hashes"]["weights"] for each in (before, after)}
    assert len(hashes) == (2 if change in ("a weight", "a module") else 1)


@pytest.mark.parametrize("change", ["a hook", "a setting", "a module", "a weight"])
def test_a_changed_model_is_not_pickled_as_its_files(monkeypatch, change):
    model = minimal_ccd.load_model(TINY, device="cpu")
    CHANGES[change](model, monkeypatch)
    with pytest.raises(InputError, match="would lose this model's hooks or edits"):
        pickle.dumps(model)


def test_the_hash_follows_narrowed_weights_and_changed_files(tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "model.safetensors"
    weights = {name: each.float() * 1.001 for name, each in load(path.read_bytes()).items()}
    path.write_bytes(save(weights))
    model = minimal_ccd.load_model(tmp_path, device="cpu")
    hashes = [model.weights_sha256]
    weights = {name: 2 * each for name, each in weights.items()}
    (tmp_path / "new").write_bytes(save(weights))
    (tmp_path / "new").replace(path)
    fresh = minimal_ccd.load_model(tmp_path, device="cpu")
    model.transformer.load_state_dict(fresh.transformer.state_dict())
    hashes.append(model.weights_sha256)
    assert hashes[1] == fresh.weights_sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    model.transformer.layers.bfloat16()
    assert len({*hashes, model.weights_sha256}) == 3


def test_a_removed_hook_leaves_no_trace(loans):
    model = minimal_ccd.load_model(TINY, device="cpu")
    model.transformer.norm.register_forward_hook(lambda *_: None).remove()
    assert not minimal_ccd.run(loans, model, Options(rows=1)).record["model"]["has_hooks"]


@pytest.mark.parametrize("mode", MODES)
def test_a_faulty_fast_engine_stores_nothing(model, loans, tmp_path, monkeypatch, mode):
    run = partial(minimal_ccd.run, loans, model, Options(rows=4, **MODES[mode]), out=tmp_path / "o")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="fast engine differs"):
        patch.setattr(matmul, "float32_product", lambda x, weight: 1.01 * x @ weight.to_dense().T)
        run()
    assert len(run().predictions) == 8


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_precisions_raise_no_false_alarm(family, loans, dtype):
    model = minimal_ccd.load_model(family.folder, device="cpu", dtype=dtype)
    for mode in MODES.values():
        result = minimal_ccd.run(loans, model, Options(rows=1, **mode))
        assert result.record["model"]["products"] == dtype


def test_a_run_in_float64_keeps_its_digits(loans):
    model = minimal_ccd.load_model(TINY, device="cpu", dtype="float64")
    row = minimal_ccd.run(loans, model, Options(rows=1, methods="fair-ccd")).predictions.iloc[0]
    assert row.margin == pytest.approx(minimal_ccd.explain(loans, row.row, model).margin, abs=1e-11)


def test_a_run_works_after_the_precision_of_products_is_set(model, loans):
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    try:
        assert len(minimal_ccd.run(loans, model, Options(rows=1)).predictions) == 2
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
