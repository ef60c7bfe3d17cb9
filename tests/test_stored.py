"""What a release stored must open in every later one. Never regenerate the files in stored/."""

import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.base import clone

import minimal_ccd
from minimal_ccd import Options
from tests.helpers import ROOT, TINY

RELEASED = ["row", "method", "group", "label", "prediction", "margin", "alpha", "beta"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/1", tmp_path / "stored")


def test_a_task_file_and_its_readings(stored, model, computed):
    before = minimal_ccd.load_result(stored / "run").predictions.query("method == 'fair-ccd'")
    after = minimal_ccd.run(
        stored / "loans.toml", model, Options(methods="fair-ccd", rows=4), out=stored / "run"
    )
    assert (
        after.predictions.margin.tolist() == pytest.approx(before.margin.tolist()) and not computed
    )


def test_a_fit(stored, model):
    after = minimal_ccd.run(stored / "loans.toml", model, Options(rows=4), fit=stored / "run")
    pd.testing.assert_frame_equal(
        after.predictions[RELEASED], minimal_ccd.load_result(stored / "run").predictions, atol=1e-4
    )


@pytest.mark.figures
def test_a_run_folder(stored, cli):
    assert cli("report", stored / "run").status == 0
    assert "fair-ccd-fitted" in (stored / "run/report.html").read_text("utf-8")


def test_a_trace(stored, cli):
    cli("explain", stored / "loans.toml", "--row", 0, "--model", TINY, "--trace", "new")
    status, out, _ = cli("compare", stored / "trace.safetensors", "new")
    assert status == 0 and "Not compared" not in out


def assert_reused(stored, folder, task, options, model):
    before = minimal_ccd.load_result(stored / folder)
    cache = (stored / folder / "readings.sqlite").read_bytes()
    after = minimal_ccd.run(stored / task, model, options, out=stored / folder)
    pd.testing.assert_frame_equal(after.predictions[RELEASED], before.predictions, atol=1e-9)
    assert (stored / folder / "readings.sqlite").read_bytes() == cache  # Nothing was added.


def test_free_answers_are_reused(stored, model):
    assert_reused(stored, "free", "loans.toml", Options(rows=3, decode="free", max_tokens=3), model)


def test_the_reference_engines_outputs_are_reused(stored, model):
    options = Options(rows=3, engine="reference", methods="zero-shot,fair-ccd,unaware")
    assert_reused(stored, "reference", "loans.toml", options, model)


def test_a_task_from_init_with_its_outputs_and_its_fit(stored, model):
    before = minimal_ccd.load_result(stored / "init").predictions
    after = minimal_ccd.run(stored / "init.toml", model, Options(rows=4), fit=stored / "init")
    pd.testing.assert_frame_equal(after.predictions[RELEASED], before, atol=1e-4)
    options = Options(
        rows=4, threshold="base-rate", calibration_rows=8, methods="fair-ccd,counterfactual"
    )
    assert_reused(stored, "init", "init.toml", options, model)


@pytest.fixture
def beside_the_model(stored, monkeypatch):
    """The pickles name their model and their table by relative paths."""
    shutil.copytree(TINY, stored / "model")
    monkeypatch.chdir(stored)


@pytest.mark.usefixtures("beside_the_model")
def test_pickled_estimators(stored):
    frame = pd.read_csv("loans.csv")
    for method, expected in json.loads(Path("estimators/expected.json").read_text()).items():
        classifier = pickle.loads(Path(f"estimators/{method}.pickle").read_bytes())
        for each in (classifier, pickle.loads(pickle.dumps(classifier))):
            actual = each.decision_function(frame[:6].drop(columns="outcome"))
            assert actual.tolist() == pytest.approx(expected, abs=1e-4), method
    unfitted = pickle.loads(Path("estimators/unfitted.pickle").read_bytes())
    assert set(clone(unfitted).fit(frame, frame.outcome).predict(frame)) == {"yes", "no"}


def test_a_pickle_opens_in_a_new_process(stored):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[0].minority.name)"
    content = (stored / "objects.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", code], input=content) == b"women\n"


@pytest.mark.usefixtures("beside_the_model")
def test_a_pickled_task_and_options(model):
    task, options = pickle.loads(Path("objects.pickle").read_bytes())
    assert len(minimal_ccd.run(task, model, options).predictions) == 3


def test_every_released_name_argument_and_flag_is_still_there(stored, cli):
    released = json.loads((stored / "interface.json").read_text())
    for name, arguments in released["names"].items():
        thing = getattr(minimal_ccd, name)
        if arguments:
            assert list(inspect.signature(thing).parameters)[: len(arguments)] == arguments
    for command, flags in released["flags"].items():
        assert set(flags) <= set(re.findall(r"--[\w-]+", cli(command, "--help").out))
