"""What a release stored must open in every later one. Never regenerate the files in stored/."""

import shutil

import pandas as pd
import pytest

import minimal_ccd
from minimal_ccd import Options
from tests.helpers import ROOT, TINY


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
        after.predictions, minimal_ccd.load_result(stored / "run").predictions, atol=1e-4
    )


def test_a_run_folder(stored, cli):
    assert cli("report", stored / "run").status == 0
    assert "fair-ccd-fitted" in (stored / "run/report.html").read_text("utf-8")


def test_a_trace(stored, cli):
    cli("explain", stored / "loans.toml", "--row", 0, "--model", TINY, "--trace", "new")
    status, out, _ = cli("compare", stored / "trace.safetensors", "new")
    assert status == 0 and "Not compared" not in out
