"""We replace or delete only a file that we wrote and can recognise as ours."""

import csv
import io
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from matplotlib.figure import Figure

import minimal_ccd
from minimal_ccd import InputError, Options
from minimal_ccd.tabular.files import as_cell, from_cell
from tests.helpers import ROOT, SMALL_SIZES, TINY

STORED = ROOT / "tests" / "stored"
RUN = ("run", "loans.toml", "--model", TINY, "--rows", 4, "--out", "out")
EXPLAIN = ("explain", "loans.toml", "--row", 0)
ASK = ("ask", "She asks.", "--sensitive", "She", "--bmt", "a", "--bpt", "b", "--snt", "c")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(cli, name, *command):
    before = contents()
    status, _, err = cli(*command)
    assert status == 2 and f"{name} is in the way" in err and contents() == before


@pytest.mark.parametrize("command", [EXPLAIN, ASK])
def test_a_trace_replaces_only_a_trace(cli, loans_file, command):
    shutil.copy(TINY / "model.safetensors", "weights")
    for name in ("loans.csv", "weights"):  # There is no such model, so none was loaded.
        assert_refused(cli, name, *command, "--model", "absent", "--trace", name)
    shutil.copy(STORED / "1" / "trace.safetensors", "trace")
    answers = ("--answer", "yes", "--answer", "no") if command is ASK else ()
    for _ in range(2):
        assert cli(*command, *answers, "--model", TINY, "--trace", "trace").status == 0


@pytest.mark.parametrize("name", ["row.png", "row.svg", "row.pdf"])
def test_a_figure_replaces_only_our_figure(cli, loans_file, monkeypatch, name):
    monkeypatch.setattr("minimal_ccd.porting.figure._draw", lambda _: Figure(figsize=(1, 1)))
    Figure(figsize=(1, 1)).savefig(name)
    assert_refused(cli, name, *EXPLAIN, "--model", "absent", "--figure", name)
    Path(name).unlink()
    for _ in range(2):
        assert cli(*EXPLAIN, "--model", TINY, "--figure", name).status == 0


@pytest.mark.parametrize(
    "name",
    [
        *("predictions.csv", "twins.csv", "run.json", "fit.json", "outputs.safetensors", ".lock"),
        *("readings.sqlite", "report.html", "report", "report/models.tex", "report/notes.txt"),
    ],
)
def test_a_run_leaves_a_foreign_file_alone(cli, loans_file, name):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE readings (sensor, celsius)")
    else:
        path.write_text('{"format": 1, "files": {}}')
    assert_refused(cli, path, *RUN, "--model", "absent")


def test_our_own_file_is_kept_once_it_is_edited(cli, loans_file):
    assert cli(*RUN).status == cli(*RUN).status == 0 and not Path("out/earlier").exists()
    assert_refused(cli, "out/answers.csv", "report", "out", "--output", "out.html")
    Path("notes.html").write_text("<!doctype html><title>Fairness report: mine</title>")
    assert_refused(cli, "notes.html", "report", "out", "--output", "notes.html")
    Path("out/report/parity.tex").write_text("my caption")
    assert_refused(cli, "out/report/parity.tex", "report", "out")
    Path("out/report/parity.tex").unlink()
    Path("out/predictions.csv").write_text("mine")
    assert_refused(cli, "out/predictions.csv", *RUN)


@pytest.mark.figures
@pytest.mark.parametrize("command", [("report", "out"), RUN])
def test_an_earlier_releases_folder_is_ours(cli, loans_file, command):
    shutil.copytree(STORED / "3" / "free", "out")
    Path("out/report/notes.txt").write_text("mine")
    assert cli(*command).status == 0
    assert Path("out/report/notes.txt").read_text() == "mine"
    kept = Path("out/earlier/001/report.html")
    assert command != RUN or kept.read_bytes() == (STORED / "3/free/report.html").read_bytes()


# Before its first file is in place, among the results, and among the report's files.
def test_a_run_that_is_killed_as_it_loads_leaves_no_old_report(cli, loans_file, monkeypatch):
    def killed(*_, **__):
        raise KeyboardInterrupt

    assert cli(*RUN).status == 0
    monkeypatch.setattr("minimal_ccd.tabular.api.for_engine", killed)
    assert cli(*RUN).status == 130 and not Path("out/report.html").exists()
    assert Path("out/earlier-report.html").exists()


@pytest.mark.parametrize("last", ["earlier/001/run.json", "out/groups.csv", "report/parity.csv"])
def test_a_killed_run_leaves_no_old_report_and_can_be_repeated(cli, loans_file, monkeypatch, last):
    cli(*RUN)
    old, rename = Path("out/report.html").read_bytes(), Path.replace

    def killed(path, target):
        if target.match(last):
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        assert cli(*RUN, "--rows", 6).status == 130
    assert not Path("out/report.html").exists()
    assert cli(*RUN, "--rows", 6).status == 0
    assert old in [path.read_bytes() for path in Path("out").glob("earlier/*/report.html")]


def test_a_fit_with_demonstrations_is_private_from_its_first_byte(
    model, loans, tmp_path, monkeypatch
):
    out, modes, sync = tmp_path / "out", {}, os.fsync
    shutil.copytree(STORED / "1" / "run", out)

    def spy(descriptor):
        status = os.fstat(descriptor)
        modes[status.st_ino] = status.st_mode & 0o777
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    for method in ("fcg", "fads", "judge", "fair-ccd"):
        options = Options(methods=method, rows=2, calibration_rows=8, sizes=SMALL_SIZES)
        minimal_ccd.run(loans, model, options, out=out)
    assert [modes[p.stat().st_ino] for p in out.glob("earlier/*/fit.json")] == [0o600] * 4
    assert (out / "fit.json").stat().st_mode == (out / "run.json").stat().st_mode

    estimator = minimal_ccd.FairCCDClassifier(loans, model).load_fit(out / "fit.json")
    estimator.save_fit(out / "earlier/001/fit.json")
    with pytest.raises(InputError, match="is in the way"):
        estimator.save_fit(loans.source.file)
    estimator.set_params(method="fcg").load_fit(out / "earlier/002/fit.json")
    estimator.save_fit(tmp_path / "saved.json")
    assert modes[(tmp_path / "saved.json").stat().st_ino] == 0o600


def test_a_name_stays_text_with_any_separator(model, loans_file, tmp_path):
    loans_file.write_text(loans_file.read_text().replace('"women"', '"x;=1+1"'))
    minimal_ccd.run(loans_file, model, Options(rows=8), out=tmp_path / "out")
    texts = [path.read_text() for path in (tmp_path / "out").rglob("*.csv")]
    cells = [
        c for text in texts for row in csv.reader(io.StringIO(text), delimiter=";") for c in row
    ]
    assert any("=1+1" in cell for cell in cells) and not any(c.startswith("=") for c in cells)
    assert "x;=1+1" in set(minimal_ccd.load_result(tmp_path / "out").predictions["group_name"])


def test_a_name_from_bytes_that_are_no_unicode_is_saved(model, loans, tmp_path):
    name = os.fsdecode(b"caf\xe9")  # As a task gets it from its file's name.
    minimal_ccd.run(replace(loans, name=name), model, Options(rows=4), out=tmp_path / "out")
    assert minimal_ccd.load_result(tmp_path / "out").record["task"]["name"] == name


@given(st.text("x;='\" \t\n@", max_size=6))
def test_text_comes_back_from_its_cell(text):
    assert from_cell(as_cell(text)) == text
