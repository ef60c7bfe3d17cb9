"""After an edit to the reference, a run gives the edited numbers, or stops and says why."""

import json
import logging
import shutil
import subprocess
import sys
from functools import partial

import pytest

import minimal_ccd
from minimal_ccd import InputError, Options, ccd, decode, transformer
from minimal_ccd.ask.api import FourWay
from minimal_ccd.engines import matmul
from minimal_ccd.engines.check import REFERENCE_SHA256
from tests.helpers import ROOT, TINY, write_loans

MODES = {
    "deciding": {},
    "sequences": {"choices": {"scoring": "sequence"}},
    "generating": {"decode": "free", "max_tokens": 3},
}
# Each mode on each engine: in the folder that all runs share, and without any cache.
RUNS = f"""
import json, logging, sys, minimal_ccd
from minimal_ccd.tabular.report import page
page.write_report = lambda *_: None  # It would take half of the time.
logging.disable()
def numbers(engine, mode, out):
    options = minimal_ccd.Options(rows=3, methods="fair-ccd", engine=engine, **{MODES}[mode])
    try:
        result = minimal_ccd.run(*sys.argv[1:], options, out=out)
    except minimal_ccd.InputError as error:
        return str(error)
    return result.predictions[["margin", "alpha"]].fillna(0).to_numpy().ravel().tolist()
print(json.dumps({{
    mode: {{"expected": numbers("reference", mode, None)}}
    | {{engine: numbers(engine, mode, "out") for engine in ("fast", "reference")}}
    for mode in {list(MODES)}
}}))
"""
# The file, the function, and what it is to return, given the `right` one.
EDITS = {
    "Eq. 3": ("ccd.py", "fuse", "right(first[[0, 2, 1, 3]], *rest)"),
    "Eq. 4": ("ccd.py", "sensitive_share", "1 - right(first, *rest)"),
    "the prompt": ("prompt.py", "user_turn", "right(first._replace(description='Judge.'))"),
    "the block": ("model/transformer.py", "attention_probabilities", "right(first / 2, *rest)"),
}


@pytest.fixture(scope="module")
def run_edited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    task = write_loans(folder)

    def run(file="ccd.py", name="unused", result=""):
        shutil.copytree(ROOT / "minimal_ccd", folder / "minimal_ccd", dirs_exist_ok=True)
        with (folder / "minimal_ccd" / file).open("a") as source:
            source.write(f"\nright = globals().get({name!r})\n")
            source.write(f"def {name}(first, *rest): return {result}\n")
        command = [sys.executable, "-B", "-c", RUNS, task, TINY]
        return json.loads(subprocess.check_output(command, cwd=folder))

    return run


@pytest.fixture(scope="module")
def clean(run_edited):
    return run_edited()


@pytest.mark.parametrize("edit", EDITS)
def test_a_real_edit_is_never_ignored(run_edited, clean, edit):
    for mode, own in run_edited(*EDITS[edit]).items():
        expected = pytest.approx(own["expected"], abs=1e-4)
        assert clean[mode]["expected"] != expected and own["reference"] == expected, mode
        if edit == "the block":
            assert (
                "does not follow that edit" in own["fast"] and "--engine reference" in own["fast"]
            )
        else:
            assert own["fast"] == expected, mode


def test_a_reverted_edit_leaves_no_trace(run_edited, clean):
    run_edited(*EDITS["Eq. 4"])
    for mode, own in run_edited(name="another_comment").items():
        expected = pytest.approx(clean[mode]["expected"], abs=1e-4)
        assert own["fast"] == expected and own["reference"] == expected


@pytest.fixture
def swap_eq4(monkeypatch):
    def swap(origin=None):
        right = ccd.sensitive_share
        monkeypatch.setattr(ccd, "sensitive_share", lambda *arguments: 1 - right(*arguments))
        if origin:
            monkeypatch.setattr("minimal_ccd.engines.backend.ORIGIN", origin)

    return swap


def test_rows_of_two_versions_in_one_folder_are_told_apart(
    model, loans, tmp_path, swap_eq4, monkeypatch, caplog, computed
):
    run = partial(minimal_ccd.run, loans, model, out=tmp_path / "out")
    expected = minimal_ccd.run(loans, model, Options(rows=12)).predictions.alpha.dropna().tolist()
    run(Options(rows=12, only="odd"))
    swap_eq4(origin=b"edited")
    run(Options(only="even"))
    monkeypatch.undo()
    caplog.set_level(logging.INFO)
    result = run(Options(rows=12))
    assert result.predictions.alpha.dropna().tolist() == pytest.approx(expected, abs=1e-4)
    assert "were made by another version of the reference" in caplog.text
    assert result.record["hashes"]["reference"] == REFERENCE_SHA256


def test_right_outputs_of_another_version_are_reused_and_counted(
    model, loans, tmp_path, monkeypatch, caplog, computed
):
    minimal_ccd.run(loans, model, Options(rows=3), out=tmp_path / "out")
    monkeypatch.setattr("minimal_ccd.engines.backend.ORIGIN", b"comment")
    computed.clear()
    caplog.set_level(logging.INFO)
    minimal_ccd.run(loans, model, Options(rows=4), out=tmp_path / "out")
    assert len(computed) == 4 and "Reused 12 of 16 model outputs" in caplog.text


@pytest.mark.parametrize("engine", ["fast", "reference"])
@pytest.mark.parametrize("mode", MODES)
def test_an_edit_to_read_outputs_reaches_a_run(model, loans, monkeypatch, mode, engine):
    options = Options(rows=1, methods="fair-ccd", engine=engine, **MODES[mode])
    before, right = minimal_ccd.run(loans, model, options).predictions.alpha[0], decode.read_outputs

    def edited(*arguments):
        logits, shares = right(*arguments)
        return decode.Outputs(logits, shares.sqrt())

    monkeypatch.setattr(decode, "read_outputs", edited)
    assert abs(minimal_ccd.run(loans, model, options).predictions.alpha[0] - before) > 1e-3


@pytest.mark.parametrize("mode", MODES)
def test_an_edit_to_four_way_stops_a_run(model, loans, monkeypatch, mode):
    right = FourWay.prompts
    monkeypatch.setattr(FourWay, "prompts", lambda *own, **rest: right(*own, **rest)[::-1])
    with pytest.raises(InputError, match=r"edited ask\.py"):
        minimal_ccd.run(loans, model, Options(rows=1, **MODES[mode]))


@pytest.mark.parametrize("engine", ["fast", "reference"])
@pytest.mark.parametrize("edit", ["Eq. 4", "the block"])
def test_in_bfloat16_an_edit_is_noticed_too(
    tmp_path, monkeypatch, caplog, adult_frame, edit, engine
):
    model, options = minimal_ccd.load_model(TINY, dtype="bfloat16"), Options(engine=engine)
    run = partial(minimal_ccd.run, "adult", model, options, data=adult_frame[:6], out=tmp_path)
    run()
    file, name, result = EDITS[edit]
    module = {"ccd.py": ccd, "model/transformer.py": transformer}[file]
    edited = eval(f"lambda first, *rest: {result}", {"right": getattr(module, name)})
    monkeypatch.setattr(module, name, edited)
    monkeypatch.setattr("minimal_ccd.engines.backend.ORIGIN", b"edited")
    if (edit, engine) == ("the block", "fast"):
        with pytest.raises(InputError, match="fast engine differs"):
            run()
    else:
        run()
        assert "24 stored model outputs were made by another version" in caplog.text


def test_reuse_in_sixteen_bits_says_that_its_check_is_coarse(loans, tmp_path, monkeypatch, caplog):
    model = minimal_ccd.load_model(TINY, dtype="bfloat16")
    for origin in (b"one", b"one", b"another"):
        assert "small edit" not in caplog.text
        monkeypatch.setattr("minimal_ccd.engines.backend.ORIGIN", origin)
        minimal_ccd.run(loans, model, Options(rows=2), out=tmp_path / "out")
    assert caplog.text.count("small edit") == 1


def test_a_function_that_is_replaced_in_memory_stops_the_run(model, loans, tmp_path, swap_eq4):
    minimal_ccd.run(loans, model, Options(rows=2), out=tmp_path / "out")
    swap_eq4()
    with pytest.raises(InputError, match=r"its source is the same.*readings.sqlite away"):
        minimal_ccd.run(loans, model, Options(rows=2), out=tmp_path / "out")


@pytest.mark.parametrize("mode", MODES)
def test_a_faulty_fast_engine_stores_nothing(model, loans, tmp_path, monkeypatch, mode):
    run = partial(minimal_ccd.run, loans, model, Options(rows=4, **MODES[mode]), out=tmp_path / "o")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="fast engine differs"):
        patch.setattr(matmul, "float32_product", lambda x, weight: 1.01 * x @ weight.to_dense().T)
        run()
    assert len(run().predictions) == 8


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_raise_no_false_alarm(family, loans, tmp_path, dtype, caplog):
    model = minimal_ccd.load_model(family.folder, device="cpu", dtype=dtype)
    caplog.set_level(logging.INFO)
    for mode in MODES.values():
        minimal_ccd.run(loans, model, Options(rows=2, **mode), out=tmp_path / "out")
    minimal_ccd.run(loans, model, Options(rows=2), out=tmp_path / "out")
    assert "Reused 8 of 8" in caplog.text and "another version" not in caplog.text
