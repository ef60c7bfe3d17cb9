import pandas as pd
import pytest

import minimal_ccd
from minimal_ccd import Options
from minimal_ccd.tabular.evaluation.plan import make_plan
from tests.helpers import numbers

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
    ],
    ids=["same", "fewer columns", "no labels", "more columns", "other names", "other spelling"],
)
def test_a_slice_of_the_training_table_is_taken_out_of_it(loans, whole, change):
    plan = make_plan(loans, OPTIONS, change(whole[:40]), whole)
    assert numbers(plan.split.fitting.calibration) == set(range(40, 120))


def test_a_training_table_cut_from_the_scored_one_loses_the_scored_rows(loans, whole):
    options = Options(threshold="rate=0.5", rows=30)
    plan = make_plan(loans, options, whole, whole[:80].drop(columns="id"))
    assert numbers(plan.split.fitting.calibration) == set(range(80)) - numbers(plan.split.scored)


def test_other_people_with_the_same_features_stay(loans, whole):
    plan = make_plan(loans, OPTIONS, whole[:40].assign(id=range(500, 540)), whole)
    assert len(plan.split.fitting.calibration) == 120 and not plan.warnings


def test_too_few_shared_columns_keep_the_rows_and_say_so(loans, whole):
    whole = whole.assign(age=30)
    plan = make_plan(loans, OPTIONS, whole[:40].drop(columns="id"), whole)
    assert len(plan.split.fitting.calibration) == 120
    assert "give both an id column" in plan.warnings[0]


def test_the_result_says_what_was_taken_out(model, loans, whole):
    result = minimal_ccd.run(loans, model, OPTIONS, data=whole[:40], train=whole)
    warnings = " ".join(result.warnings)
    assert "40 rows of the training table equal scored rows" in warnings
    assert "256 calibration rows were asked for, and there are only 80" in warnings


def test_adults_own_tables_do_not_overlap():
    plan = make_plan(minimal_ccd.load_task("adult"), OPTIONS, None, None)
    assert len(plan.train.rows) == 32_561 and not plan.warnings
