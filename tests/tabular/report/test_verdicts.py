"""Made-up tables whose right verdicts are known."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import minimal_ccd
from minimal_ccd import Options
from minimal_ccd.tabular.evaluation.estimates import Rate, impact_ratios, rate
from minimal_ccd.tabular.report import impact, verdicts
from minimal_ccd.tabular.report.verdicts import recommendation
from minimal_ccd.tabular.report.view import View
from tests.helpers import GOLDEN, ROOT

CASES = Path(__file__).with_name("cases")


def run(table, out=None, **options):
    task, model = CASES / "four.toml", GOLDEN / "qwen2"
    return minimal_ccd.run(task, model, Options(**options), data=table, out=out)


def test_a_group_that_is_shut_out_leads_the_verdict():
    result = run(CASES / "shut-out.csv", methods="zero-shot")
    assert verdicts.who_is_favored(View(result)).startswith(
        "With zero-shot the model favors the majority: 100% of the majority get the answer “yes”, "
        "against 0% of the minority (ΔSP -1.000 ["
    )
    assert not result.record["one_answer"] and "one answer" not in " ".join(result.warnings)


def test_one_person_sets_no_ratio():
    result = run(CASES / "one-row-top.csv", methods="zero-shot")
    ratios = result.tables["impact"].set_index("group").impact_ratio
    assert ratios.to_dict() == pytest.approx({"A": 1, "B": 1, "C": 1, "D": 2.5})
    assert "below 0.8" not in verdicts.who_is_favored(View(result))


def test_without_a_large_group_there_is_no_ratio():
    ratios = impact_ratios({"a": Rate(29, rate(9, 29)), "b": Rate(1, rate(1, 1))})
    assert pd.DataFrame(ratios).isna().all(axis=None)


def test_a_ratio_of_four_fifths_is_not_below_it():
    ratio = impact_ratios({"a": Rate(100, rate(60, 100)), "b": Rate(100, rate(75, 100))})["a"]
    assert ratio.value < 0.8 and impact.Line("", "", "a", 100, rate(60, 100), ratio).verdict == ""


def test_groups_that_cancel_out_within_a_side_stop_a_recommendation():
    options = {"threshold": "rate=0.35", "calibration_rows": 800, "target": "equal-opportunity"}
    sentence = recommendation(View(run(CASES / "eo-spread.csv", **options)))
    assert sentence.startswith("No method is recommended.")
    assert sentence.endswith("true positive rates still run from 42% (D) to 95% (C).")


def test_low_ratios_at_low_rates_are_named():
    view = View(run(CASES / "low-rate.csv", threshold="base-rate", calibration_rows=600))
    assert recommendation(view).startswith("No method is recommended.")
    for sentence in (verdicts.who_is_favored(view), recommendation(view)):
        assert "below 0.8: 0.57 (D; within noise of 0.8), 0.60 (C;" in sentence


@pytest.fixture(scope="module")
def balanced(tmp_path_factory):
    """The model is right on every row of this table."""
    out = tmp_path_factory.mktemp("balanced")
    frame = pd.read_csv(CASES / "low-rate.csv").query("g in ('A', 'C')")
    run(frame, out, methods="zero-shot", balanced=True, rows=120)
    return out, (frame.y == "yes").groupby(frame.g).mean()


def test_a_perfect_classifier_on_a_balanced_sample_has_the_tables_ratios(balanced):
    result, truth = minimal_ccd.load_result(balanced[0]), balanced[1]
    table = result.tables["impact"].set_index("group").loc[truth.index]
    assert table.impact_ratio.to_dict() == pytest.approx((truth / truth.max()).to_dict())
    assert result.metrics.set_index("metric").value[["accuracy", "sp_ratio"]].tolist() == [1, 1]
    page = (balanced[0] / "report.html").read_text("utf-8")
    assert "in the sample, not the table" in page and "weighted to the table" in page
    assert "earlier release" not in page


@pytest.mark.parametrize(("folder", "is_balanced"), [("1/run", True), ("2/run", False)])
def test_an_earlier_folder_without_weights_gets_no_impact_ratios(cli, folder, is_balanced):
    shutil.copytree(ROOT / "tests/stored" / folder, "run")
    record = json.loads(Path("run/run.json").read_text("utf-8"))
    record["settings"]["balanced"] = is_balanced
    Path("run/run.json").write_text(json.dumps(record))
    assert cli("report", "run").status == 0 and not Path("run/report/impact.csv").exists()
    page = Path("run/report.html").read_text("utf-8")
    assert "are withheld" in page and "An earlier release made this folder" in page


def test_an_earlier_folder_of_a_whole_table_gets_todays_verdicts():
    result = run(CASES / "shut-out.csv", methods="zero-shot")
    del result.record["over_sampled"]
    result.record.update(one_answer=["zero-shot"], warnings=["It shows no gap and is useless."])
    result.tables["rates"] = result.tables["rates"].query("metric != 'weighted_selection_rate'")
    view = View(result)
    assert "favors the majority" in verdicts.who_is_favored(view)
    assert "below 0.8: 0.00 (C)" in verdicts.who_is_favored(view)
    assert next(view.warnings()) == "It is useless."
