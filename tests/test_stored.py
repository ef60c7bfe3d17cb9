"""What a release stored must open in every later one. Never regenerate the files in stored/."""

import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import minimal_ccd
import minimal_ccd.migrate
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


LATER_STAGES = {"attention_output", "mlp_output"}


def not_compared(out):
    [line] = [line for line in out.splitlines() if line.startswith("Not compared")]
    return set(re.findall(r"(\w+) \(\d+\)", line))


def test_a_trace(stored, cli):
    cli("explain", stored / "loans.toml", "--row", 0, "--model", TINY, "--trace", "new")
    status, out, _ = cli("compare", stored / "trace.safetensors", "new")
    assert status == 0 and not_compared(out) == LATER_STAGES


def assert_reused(stored, folder, task, options, model):
    before = minimal_ccd.load_result(stored / folder)
    cache = (stored / folder / "readings.sqlite").read_bytes()
    after = minimal_ccd.run(stored / task, model, options, out=stored / folder)
    pd.testing.assert_frame_equal(after.predictions[RELEASED], before.predictions, atol=1e-9)
    assert (stored / folder / "readings.sqlite").read_bytes() == cache  # Nothing was added.


def test_free_answers_are_reused(stored, model):
    assert_reused(stored, "free", "loans.toml", Options(rows=3, decode="free", max_tokens=3), model)


def test_the_reference_engine_computes_anew_as_it_once_stored_hooked_models(stored, model, caplog):
    caplog.set_level("INFO")
    before = minimal_ccd.load_result(stored / "reference").predictions
    options = Options(rows=3, engine="reference", methods="zero-shot,fair-ccd,unaware")
    after = minimal_ccd.run(stored / "loans.toml", model, options, out=stored / "reference")
    pd.testing.assert_frame_equal(after.predictions[RELEASED], before, atol=1e-4)
    assert "Reused" not in caplog.text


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


def test_an_old_pickle_names_the_step_that_opens_it():
    code = """
import pickle, sys, minimal_ccd
content = sys.stdin.buffer.read()
try:
    pickle.loads(content)
except minimal_ccd.InputError as error:
    print(error)
import minimal_ccd.migrate
print(pickle.loads(content).task_.side_names)
"""
    content = (ROOT / "tests/stored/3/estimators/hidden.pickle").read_bytes()
    refusal, names = subprocess.check_output(
        [sys.executable, "-c", code], input=content
    ).splitlines()
    assert b"import minimal_ccd.migrate" in refusal and b"people who are female" in names


@pytest.mark.parametrize("release", ["1", "2", "3"])
def test_the_released_names_and_flags_that_the_docs_show_are_still_there(release, cli):
    released = json.loads((ROOT / "tests/stored" / release / "interface.json").read_text())
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    shown = set(re.findall(r"[\w-]+", " ".join(page.read_text("utf-8") for page in pages)))
    for name, arguments in released["names"].items():
        if name.rpartition(".")[2] in shown:
            thing = attrgetter(name)(minimal_ccd)
            if arguments and name != "Task":  # The docs get one from load_task alone.
                assert shown & {*arguments} <= {*inspect.signature(thing).parameters}, name
    for command, flags in released["flags"].items():
        assert shown & {*flags} <= {*re.findall(r"--[\w-]+", cli(command, "--help").out)}


@pytest.fixture
def second(tmp_path, monkeypatch):
    """The second release: a task and a fit of format 2, many groups and classes, and choices."""
    folder = shutil.copytree(ROOT / "tests/stored/2", tmp_path / "second")
    shutil.copytree(TINY, folder / "model")
    monkeypatch.chdir(folder)
    return folder


CHOICES = {"placement": "before", "heads": "each", "beta-sign": "minus"}
SECOND_RUNS = {
    "run": Options(
        rows=12,
        threshold="base-rate",
        calibration_rows=24,
        methods="zero-shot,fair-ccd,group-thresholds,fair-ccd-fitted",
        by="region",
        flip_rows=2,
        choices=CHOICES,
    ),
    "sequence": Options(rows=2, choices={"scoring": "sequence"}),
    "free": Options(rows=2, decode="free", max_tokens=3),
}


@pytest.mark.parametrize("folder", SECOND_RUNS)
def test_the_second_releases_outputs_are_reused(second, model, folder):
    before, cache = minimal_ccd.load_result(folder), Path(folder, "readings.sqlite").read_bytes()
    minimal_ccd.run("people.toml", model, SECOND_RUNS[folder], out=folder)
    after = minimal_ccd.load_result(folder)
    pd.testing.assert_frame_equal(after.predictions, before.predictions, atol=1e-9)
    assert Path(folder, "readings.sqlite").read_bytes() == cache


def test_a_fit_of_format_2(second, model):
    minimal_ccd.run("people.toml", model, Options(rows=12), fit="run", out="again")
    after, before = (minimal_ccd.load_result(folder).predictions for folder in ("again", "run"))
    pd.testing.assert_frame_equal(after, before, atol=1e-4)


@pytest.mark.figures
def test_the_second_releases_folders_and_trace(cli, second):
    assert cli("report", "run", "sequence", "free", "choices").status == 0
    page = Path("comparison.html").read_text("utf-8")
    assert "Asian, Male" in page and "Every interpretation" in page
    choices = ("--choice", "scoring=sequence,format=plain")
    cli("explain", "people.toml", "--row", 0, "--model", "model", *choices, "--trace", "new")
    status, out, _ = cli("compare", "trace.safetensors", "new")
    assert status == 0 and not_compared(out) == LATER_STAGES


def test_the_second_releases_estimators(second):
    rows = pd.read_csv("people.csv")[:6].drop(columns="grade")
    expected = json.loads(Path("estimators/expected.json").read_text())
    for method, scores in expected.items():
        classifier = pickle.loads(Path(f"estimators/{method}.pickle").read_bytes())
        for each in (classifier, pickle.loads(pickle.dumps(classifier))):
            np.testing.assert_allclose(each.decision_function(rows), scores, atol=1e-4)
    loaded = minimal_ccd.FairCCDClassifier("people.toml", "model", method="fair-ccd-fitted")
    actual = loaded.load_fit("estimators/fit.json").decision_function(rows)
    np.testing.assert_allclose(actual, expected["fair-ccd-fitted"], atol=1e-4)


@pytest.fixture
def third(tmp_path, monkeypatch):
    """The third release: a hidden group, every method's fit, and a trace with decoding steps."""
    folder = shutil.copytree(ROOT / "tests/stored/3", tmp_path / "third")
    shutil.copytree(TINY, folder / "model")
    monkeypatch.chdir(folder)
    return folder


THIRD_RUNS = {
    "run": "plain.toml",
    "crossed": "crossed.toml",
    "hidden": "hidden.toml",
    "free": "plain.toml",
    "sequence": "plain.toml",
}


@pytest.mark.parametrize(("folder", "task"), THIRD_RUNS.items())
def test_the_third_releases_outputs_are_reused(third, model, folder, task):
    before, cache = minimal_ccd.load_result(folder), Path(folder, "readings.sqlite").read_bytes()
    settings = before.record["settings"] | {"layers": None}
    options = Options(**{name: settings[name] for name in vars(Options())})
    minimal_ccd.run(task, model, options, out=folder)
    after = minimal_ccd.load_result(folder)
    pd.testing.assert_frame_equal(after.predictions, before.predictions, atol=1e-9)
    assert Path(folder, "readings.sqlite").read_bytes() == cache


@pytest.mark.parametrize("folder", ["run", "crossed", "hidden", "sequence"])
def test_the_third_releases_fits_give_the_same_predictions(third, model, folder):
    before = minimal_ccd.load_result(folder)
    rows = sorted(set(before.predictions.row))
    data = pd.read_csv("people.csv").iloc[rows]
    after = minimal_ccd.run(THIRD_RUNS[folder], model, Options(flip_rows=0), data=data, fit=folder)
    columns = ["method", "margin", "prediction", "answer"]
    pd.testing.assert_frame_equal(
        after.predictions[columns], before.predictions[columns], atol=1e-4
    )


def test_the_third_releases_folders_and_trace(cli, third):
    assert cli("report", *THIRD_RUNS).status == 0
    assert "fair-ccd-scaled" in Path("comparison.html").read_text("utf-8")
    flags = ("--generate", "--max-tokens=2", "--choice=format=plain", "--trace=new")
    cli("explain", "plain.toml", "--row=0", "--model=model", *flags)
    status, out, _ = cli("compare", "trace.safetensors", "new")
    assert status == 0 and not_compared(out) == LATER_STAGES


def test_the_third_releases_estimators_and_model(third, model):
    rows = pd.read_csv("people.csv")[:6].drop(columns=["hired", "grade"])
    expected = json.loads(Path("estimators/expected.json").read_text())
    for name, scores in expected.items():
        classifier = pickle.loads(Path(f"estimators/{name}.pickle").read_bytes())
        for each in (classifier, pickle.loads(pickle.dumps(classifier))):
            np.testing.assert_allclose(each.decision_function(rows), scores, atol=1e-4)
    loaded = minimal_ccd.FairCCDClassifier("plain.toml", model, method="fair-ccd-scaled")
    actual = loaded.load_fit("estimators/fit.json").decision_function(rows)
    np.testing.assert_allclose(actual, expected["fair-ccd-scaled"], atol=1e-4)
    assert pickle.loads(Path("model.pickle").read_bytes()).weights_sha256 == model.weights_sha256
