import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import minimal_ccd
from minimal_ccd import Options
from minimal_ccd.tabular.evaluation.estimates import WEIGHTED, Estimate, Rate, rate
from minimal_ccd.tabular.report import figures, tables, verdicts
from minimal_ccd.tabular.report.page import to_csv, to_latex
from minimal_ccd.tabular.report.tables import ReportTable
from minimal_ccd.tabular.report.verdicts import candidate, recommendation
from minimal_ccd.tabular.report.view import View
from tests.helpers import SMALL_SIZES, TINY, edit_json, loan_rows, write_loans

pytestmark = pytest.mark.figures
HOSTILE = '=1+1<script>document.title="taken"</script>$\\x^{'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("report")
    rows = [[age, f"secret-{job}", sex, outcome] for age, job, sex, outcome in loan_rows(160)]
    task = minimal_ccd.load_task(write_loans(place, rows))
    groups = (replace(task.groups[0], name=HOSTILE), task.groups[1])
    task = replace(task, name=HOSTILE, groups=groups, side_names=(HOSTILE, "men"))
    options = Options(
        methods="group-thresholds,fair-ccd-fitted",
        rows=16,
        threshold="base-rate",
        calibration_rows=16,
        sizes=SMALL_SIZES,
    )
    minimal_ccd.study(task, TINY, options, out=place / "out")
    return place / "out"


def test_report_rebuilds_the_same_page_without_a_model(cli, folder):
    shutil.copytree(folder, "copy", ignore=shutil.ignore_patterns("report*", "*.sqlite"))
    assert cli("report", "copy").status == 0
    page = (folder / "report.html").read_text()
    assert Path("copy/report.html").read_text() == page
    assert "<script" not in page and "secret-" not in page and "approximation of FADS" in page


def test_several_folders_give_one_table_and_rows_come_when_asked(cli, folder, loans_file):
    cli("run", loans_file, "--model", TINY, "--rows", 4, "--show-rows", 4, "--out", "other")
    assert cli("report", "other", "other").status == 0
    table = pd.read_csv("comparison/models.csv")
    assert table["Method"].str.split().str[0].tolist() == ["zero-shot", "fair-ccd"] * 2
    assert "Some of the scored rows" in Path("comparison.html").read_text()


def test_the_table_across_models_tells_runs_apart(folder):
    views = [View(minimal_ccd.load_result(folder)) for _ in range(2)]
    assert {row[1] for row in tables.across_models(views).rows} == {"llama"}
    views[1].record["model"]["name"], views[1].sample = "tuned/llama", "balanced"
    rows = tables.across_models(views).rows
    assert {(row[1], row[4]) for row in rows} == {
        (views[0].record["model"]["name"], "natural"),
        ("tuned/llama", "balanced"),
    }
    assert {row[5].split()[0] for row in rows if "approximation" in row[5]} == {"fads", "judge"}


def test_a_report_clears_its_own_stale_files_and_no_others(cli, folder, monkeypatch):
    monkeypatch.setattr("minimal_ccd.tabular.report.page.FIGURES", {})
    cli("report", folder, folder, folder)
    Path("comparison/3-notes.csv").write_text("mine")
    assert Path("comparison/3-parity.csv").exists()
    assert cli("report", folder, folder).status == 0
    assert [path.name for path in Path("comparison").glob("3-*")] == ["3-notes.csv"]


def test_an_unfinished_or_edited_folder_is_refused(cli, folder):
    assert "finished run" in cli("report", ".").err
    shutil.copytree(folder, "copy")
    Path("copy/metrics.csv").write_text("method\n")
    assert "metrics.csv differs from run.json's" in cli("report", "copy").err


def test_no_csv_holds_a_formula(folder):
    cells = [
        cell
        for path in folder.rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert f"'{HOSTILE}" in cells and not [
        cell for cell in cells if cell.startswith(("=", "@", "+"))
    ]


def test_a_table_as_csv_and_as_latex():
    table = ReportTable("", ["@name", "ΔSP"], [["-5% & {_}", Estimate(-0.25, -0.5, float("nan"))]])
    assert to_csv(table) == '"\'@name","ΔSP","ΔSP low","ΔSP high"\n"\'-5% & {_}",-0.25,-0.5,""\n'
    assert r"-5\% \& \{\_\} & -0.250 {[}-0.500, undefined] \\" in to_latex(table)
    signs = ReportTable("", ["a---b ''c'' ?`", '"d" ≥ 1'], [["", ""]])
    assert r"a-{}-{}-b '{}'c'{}' ?{}` & \texttt{\char34}d\texttt{\char34} $\geq$ 1" in to_latex(
        signs
    )


@pytest.fixture
def view(folder):
    """With figures that each test sets itself."""
    view = View(minimal_ccd.load_result(folder))
    view.methods, view.side_names = (
        ["zero-shot", "fair-ccd", "fcg"],
        {"minority": "women", "majority": "men"},
    )
    view.estimates["metrics"] = {name: view.estimates["metrics"][name] for name in view.methods}
    view.record = view.record | {"one_answer": [], "one_answer_in_calibration": []}
    view.record["rows"]["calibration"] = 100
    return view


def put(view, source, method, metric, value):
    view.estimates[source].setdefault(method, {})[metric] = Estimate(*value)


@pytest.mark.parametrize(
    ("after", "change", "words"),
    [
        ((-0.1, -0.2, 0.0), (-0.2, -0.3, -0.1), "fair-ccd narrows the gap (ΔSP -0.30 to -0.10)."),
        ((0.5, 0.4, 0.6), (0.2, 0.1, 0.3), "fair-ccd widens the gap, and now favors women"),
        ((-0.25, -0.4, -0.1), (-0.05, -0.2, 0.1), "too few rows to tell whether it narrows"),
        ((-0.29, -0.4, -0.2), (-0.01, -0.05, 0.03), "changes the gap's size by 0.1 at most"),
    ],
)
def test_the_sentences_follow_the_intervals(view, after, change, words):
    put(view, "metrics", "zero-shot", "sp_difference", value=(-0.3, -0.4, -0.2))
    put(view, "metrics", "fair-ccd", "sp_difference", value=after)
    put(view, "zero-shot", "fair-ccd", "sp_gap", value=change)
    assert "the model favors men" in verdicts.who_is_favored(view)
    assert words in verdicts.change(view, "fair-ccd")
    view.record["one_answer"] = ["zero-shot", "fair-ccd"]
    assert "the model favors men" in verdicts.who_is_favored(view)
    assert "useless" in verdicts.change(view, "fair-ccd")
    put(view, "metrics", "zero-shot", "sp_difference", value=(0, -0.1, 0.1))
    assert "says nothing of fairness" in verdicts.who_is_favored(view)


def test_a_header_gives_the_range_of_rows_where_methods_answer_unequally_many(view):
    groups = view.tables["groups"]
    groups["rows"] = 50
    groups.loc[(groups.method == "fair-ccd") & (groups.group == "majority"), "rows"] = 14
    _, minority, majority, *_ = tables.parity(view).header
    assert minority.endswith("(n=50)") and majority == "men (n=14 to 50)"


def test_the_method_whose_gap_is_undefined_is_the_one_named(view):
    known, unknown = (-0.3, -0.4, -0.2), (float("nan"),)
    put(view, "zero-shot", "fair-ccd", "sp_gap", value=unknown)
    for before, after, words in (
        (known, unknown, "With fair-ccd the gap is undefined"),
        (unknown, known, "zero-shot has no gap to compare it with"),
    ):
        put(view, "metrics", "zero-shot", "sp_difference", value=before)
        put(view, "metrics", "fair-ccd", "sp_difference", value=after)
        assert words in verdicts.change(view, "fair-ccd")
    put(view, "metrics", "fair-ccd", "sp_difference", value=unknown)
    view.record["one_answer"] = ["zero-shot", "fair-ccd"]  # Of the rows that have an answer.
    assert "undefined" in verdicts.change(view, "fair-ccd")
    assert "undefined" in verdicts.who_is_favored(view)


def test_the_recommendation_is_chosen_on_calibration_rows_alone(view):
    for method, gap, accuracy in (
        ("zero-shot", -0.3, 0.9),
        ("fair-ccd", 0.04, 0.7),
        ("fcg", 0.0, 0.6),
    ):
        put(view, "calibration", method, "sp_difference", value=(gap, -1, 1))
        put(view, "calibration", method, "accuracy", value=(accuracy, 0, 1))
        put(view, "calibration", method, "auc", value=(0.7, 0, 1))
    put(view, "metrics", "fair-ccd", "sp_difference", value=(0.3, 0.2, 0.4))
    put(view, "metrics", "fair-ccd", "accuracy", value=(0.9, 0.85, 0.95))
    put(view, "metrics", "fair-ccd", "auc", value=(0.9, 0.85, 0.95))
    assert recommendation(view) == (
        "No method is recommended. fair-ccd did best on the 100 calibration rows, but on the "
        "scored rows its ΔSP is 0.300 [0.200, 0.400]."
    )
    put(view, "metrics", "fair-ccd", "sp_difference", value=(0.0, -0.04, 0.04))
    assert recommendation(view).startswith("Recommended, on 100 calibration rows: fair-ccd.")
    view.record["one_answer_in_calibration"] = ["fair-ccd"]
    assert candidate(view) == "fcg"
    put(view, "calibration", "fcg", "auc", value=(0.45, 0, 1))
    assert recommendation(view).startswith("No method is recommended")
    assert re.search(r"nearest was zero-shot.*: fair-ccd, fcg\.$", recommendation(view))


def test_an_impact_ratio_without_an_upper_end_keeps_its_bar(view):
    view.methods, large = ["zero-shot"], Rate(99, Estimate(0.02, 0, 0.1))
    view._rates["zero-shot", WEIGHTED] = {"sex": {"a": large, "b": Rate(1, rate(0, 1))}}
    assert view.impacts("zero-shot", WEIGHTED)[1].ratio.high == float("inf")
    axes = figures.impact_ratios(view).figure.axes[0]
    low, high = axes.lines[-2].get_xdata()
    assert low == 0 and axes.get_xlim()[1] < high < float("inf")


def test_the_report_in_a_browser_wide_and_narrow(cli, folder, page):
    plain_task = minimal_ccd.load_result(folder).record["task"] | {"name": "loans"}
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: faults.append(message.text))
    page.goto((folder / "report.html").as_uri())
    assert page.inner_text("h1") == f"{HOSTILE} with llama"
    drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
    assert drawn == [True] * 4
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    shutil.copytree(folder, "copy")
    edit_json(Path("copy/run.json"), task=plain_task)
    cli("report", "copy", "copy")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(Path("comparison.html").resolve().as_uri())
    assert page.eval_on_selector(".overview .scroll", "e => e.scrollWidth <= e.clientWidth")
    assert not faults and all(url.startswith(("file:", "data:")) for url in requests)


def test_few_rows_give_no_verdict(folder):
    view = View(minimal_ccd.load_result(folder))
    sentences = " ".join([verdicts.who_is_favored(view), *verdicts.changes(view)])
    assert recommendation(view).startswith("No method is recommended")
    assert "too few rows to tell" in sentences and not re.search("favors|narrows the", sentences)


@pytest.mark.parametrize(
    ("auc", "accuracy", "noise", "words"),
    [
        (0.45, 0.99, 0.04, "too few to tell whether it ranks better than chance"),
        (float("nan"), 0.99, 0.04, "too few to tell whether it ranks better than chance"),
        (0.6, 0.4, 0.04, "commonest label"),
        (0.6, 0.99, 0.2, "about 256 scored and 1,600 calibration rows"),
        (0.6, 0.99, 0.04, None),
    ],
)
def test_nothing_weak_or_unproven_is_recommended(view, auc, accuracy, noise, words):
    view.methods = ["zero-shot", "group-thresholds"]
    view._rates["group-thresholds", WEIGHTED] = {"sex": dict.fromkeys("ab", Rate(8, rate(4, 8)))}
    view.record["one_answer_in_calibration"] = ["zero-shot"]
    put(view, "calibration", "group-thresholds", "sp_difference", value=(0, -1, 1))
    put(view, "calibration", "group-thresholds", "auc", value=(0.7, 0, 1))
    put(view, "metrics", "group-thresholds", "sp_difference", value=(0, -noise, noise))
    put(view, "metrics", "group-thresholds", "auc", value=(0.7, auc, 0.8))
    put(view, "metrics", "group-thresholds", "accuracy", value=(1, accuracy, 1))
    sentence = recommendation(view)
    assert sentence.startswith("No method is recommended." if words else "Recommended")
    assert (words or "reads each person's group") in sentence


@pytest.mark.parametrize(
    ("auc", "words"),
    [((0.48, 0.4, 0.56), "no better than chance"), ((0.6, 0.55, 0.65), "falls from 0.70 to 0.60")],
)
def test_a_narrower_gap_is_not_praised_without_its_cost(view, auc, words):
    put(view, "metrics", "zero-shot", "auc", value=(0.7, 0.65, 0.75))
    put(view, "metrics", "fair-ccd", "auc", value=auc)
    put(view, "zero-shot", "fair-ccd", "auc", value=(-0.1, -0.15, -0.05))
    assert words in verdicts.change(view, "fair-ccd")
