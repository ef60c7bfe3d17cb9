from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import minimal_ccd
from minimal_ccd import Options
from minimal_ccd.tabular.evaluation.plan import make_plan
from minimal_ccd.tabular.task.dataset import load_dataset
from tests.helpers import numbers

CASES = Path(__file__).with_name("cases")
OPTIONS = Options(threshold="rate=0.5", methods=["zero-shot"])


@pytest.fixture
def whole(loans):
    return pd.read_csv(loans.source.file).assign(age=range(120), id=range(120), debt=2.5, note=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part,
        lambda part: part.drop(columns="id"),
        lambda part: part.drop(columns="outcome"),
        lambda part: part.assign(batch=7),
        lambda part: part.rename(columns=str.upper).iloc[:, ::-1],
        lambda part: part.assign(debt="2.50", note="NA"),
        lambda part: part.assign(id=range(500, 540), debt=range(40)),
        lambda part: part.assign(outcome=part.outcome + "."),
    ],
)
def test_a_slice_of_the_training_table_is_taken_out_of_it(loans, whole, change):
    plan = make_plan(loans, OPTIONS, change(whole[:40]), whole)
    assert numbers(plan.split.fitting.calibration) == set(range(40, 120))


def test_a_training_table_cut_from_the_scored_one_loses_the_scored_rows(loans, whole):
    options = Options(threshold="rate=0.5", rows=30)
    plan = make_plan(loans, options, whole, whole[:80].drop(columns="id"))
    assert numbers(plan.split.fitting.calibration) == set(range(80)) - numbers(plan.split.scored)


def test_a_row_counter_hides_no_scored_row(cli, model):
    flags = ("--label=hired", "--favorable=yes", "--sensitive=team")
    assert (
        cli("init", CASES / "half-of-them.csv", *flags, "--train", CASES / "everyone.csv").status
        == 0
    )
    task = minimal_ccd.load_task("task.toml")
    split = make_plan(task, Options(threshold="base-rate"), None, None).split
    assert len(split.scored) == len(split.fitting.calibration) == 100
    assert not {r.values for r in split.scored} & {r.values for r in split.fitting.calibration}

    options = Options(methods="zero-shot", threshold="base-rate", rows=1, calibration_rows=50)
    minimal_ccd.run(task, model, options, out="run")
    seen = {r.values for r in make_plan(task, options, None, None).split.fitting.calibration}
    renumbered = pd.read_csv(CASES / "everyone.csv")[::-1].assign(line=range(200))
    scored = make_plan(task, Options(), renumbered, None, fit="run").split.scored
    assert len(scored) == 150 and not seen & {row.values for row in scored}


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part.drop(columns="id"),
        lambda part: part.assign(id=range(1, 41)),
        lambda part: part.assign(debt=7),
    ],
    ids=["no id", "a new counter", "another constant"],
)
def test_where_rows_repeat_one_goes_for_each_scored_row(loans, whole, change):
    whole = whole.assign(age=30)
    split = make_plan(loans, OPTIONS, change(whole[80:]), whole).split
    left = Counter((row.values, row.label) for row in split.fitting.calibration)
    assert left == Counter((row.values, row.label) for row in load_dataset(loans, whole[:80]).rows)


@pytest.mark.parametrize("spell", [lambda n: n + 2, lambda n: f"{n:04}", lambda n: f"Row{n}"])
def test_a_counter_in_any_spelling_hides_no_scored_row(loans, whole, spell):
    whole = whole.assign(age=30, id=list(map(spell, range(120))))
    scored = whole[80:][::-1].assign(id=list(map(spell, range(40))))
    assert len(make_plan(loans, OPTIONS, scored, whole).split.fitting.calibration) == 80


def test_an_id_that_both_tables_share_decides_alone(loans, whole):
    whole = whole.assign(age=30, line=range(120))
    scored = whole[:40].assign(line=range(120, 160), debt=[1, 2] * 20)
    calibration = make_plan(loans, OPTIONS, scored, whole).split.fitting.calibration
    assert numbers(calibration) == set(range(40, 120))


def test_a_persons_second_record_does_not_fit(loans, whole):
    options = Options(threshold="rate=0.5", rows=60)
    split = make_plan(loans, options, pd.concat([whole, whole]), None).split
    assert not {n % 120 for n in numbers(split.scored)} & {n % 120 for n in numbers(split.rest)}
    alike = make_plan(loans, options, whole.assign(age=30).drop(columns="id"), None).split
    assert len(alike.rest) == 60


@pytest.mark.parametrize(
    ("features", "change"),
    [({}, {"id": range(500, 620)}), ({}, {"debt": 3}), ({"age": 30}, {"debt": 3})],
)
def test_a_saved_fit_knows_its_rows_when_another_column_changes(
    loans, whole, model, tmp_path, features, change
):
    whole, options = whole.assign(**features), replace(OPTIONS, rows=70)
    minimal_ccd.run(loans, model, options, data=whole, out=tmp_path / "run")
    plan = make_plan(loans, Options(), whole.assign(**change), None, fit=tmp_path / "run")
    assert plan.data.left_out == {"used by the saved fit": 50}


def test_an_id_tells_people_with_the_same_features_apart(loans, whole):
    whole = whole.assign(age=30)
    plan = make_plan(loans, OPTIONS, whole[:40].assign(id=range(120, 160)), whole)
    assert len(plan.split.fitting.calibration) == 120
