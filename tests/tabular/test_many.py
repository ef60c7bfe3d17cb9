"""Any number of groups and answers, from `init` to the report."""

import json
import pickle
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, f1_score
from sklearn.model_selection import cross_val_predict

import minimal_ccd
from minimal_ccd import FairCCDClassifier, InputError, Options
from minimal_ccd.tabular.evaluation.plan import make_plan
from minimal_ccd.tabular.methods import fitted
from minimal_ccd.tabular.methods.base import Settings
from minimal_ccd.tabular.report import impact, summary
from minimal_ccd.tabular.report.view import View
from minimal_ccd.tabular.task.dataset import load_dataset, make_row
from minimal_ccd.tabular.task.twins import twin
from tests import oracle
from tests.helpers import SMALL_SIZES, TINY

CROSSED = ("--sensitive", "race", "--sensitive", "sex")
HIRED = ("--label", "hired", "--favorable", "yes", "--features", "age,race,sex")
GRADED = ("--label", "grade", "--classes", "low,medium,high", "--favorable", "high")


def people(count=400):
    draw = random.Random(0)
    return pd.DataFrame(
        {
            "age": draw.randint(18, 70),
            "race": draw.choices(["White", "Black", "=Asian"], [10, 4, 1])[0],
            "sex": draw.choices(["Male", "Female"], [3, 2])[0],
            "region": draw.choice(["north", "North", "south", "NA"]),
            "hired": draw.choice(["yes", "no"]),
            "grade": draw.choice(["low", "medium", "high"]),
        }
        for _ in range(count)
    )


@pytest.fixture
def init(cli):
    def write(*flags, frame=None):
        (people() if frame is None else frame).to_csv("people.csv", index=False)
        finished = cli("init", "people.csv", *flags, "--force")
        assert finished.status == 0, finished.err
        return minimal_ccd.load_task("task.toml")

    return write


def test_each_combination_is_a_group_and_the_largest_is_the_majority(init, model):
    task = init(*HIRED, *CROSSED)
    assert [group.name for group in task.groups][-2:] == ["=Asian, Female", "White, Male"]
    assert task.sides == (0, 0, 0, 0, 0, 1) and "format = 2" in Path("task.toml").read_text()
    assert task.majority.name == "people whose race is White and whose sex is Male"
    row = next(row for row in load_dataset(task).rows if row.values[1:] == ("Black", "Female"))
    assert twin(task, row).values == (row.values[0], "White", "Male")
    assert twin(task, twin(task, row)).values[1:] == ("White", "Female")
    base = minimal_ccd.explain(task, row.number, model).prompts[0]
    assert "".join(base.token_texts[i] for i in base.sensitive) == "race is Black sex is Female"


@pytest.mark.parametrize(
    ("flags", "minority", "majority"),
    [
        (["--sensitive", "race"], ["Black", "=Asian"], ["White"]),
        (["--sensitive", "race", "--majority", "white,=asian"], ["Black"], ["White", "=Asian"]),
        (["--sensitive", "age:25,40"], ["at least 25 and under 40", "under 25"], ["at least 40"]),
    ],
)
def test_one_columns_values_or_ranges_are_groups(init, flags, minority, majority):
    task = init(*HIRED, *flags)
    assert [group.name for group in task.groups] == minority + majority
    assert task.sides.count(1) == len(majority) and len(load_dataset(task).rows) == 400
    assert all(twin(task, row).side != row.side for row in load_dataset(task).rows)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sensitive", "age"], "ranges, as in age:"),
        (["--sensitive", "name"], "400 values"),
        (["--sensitive", "race:3"], "is no number"),
        ([*CROSSED, "--minority", "Black", "--majority", "White"], "Leave it out"),
        ([*CROSSED, "--majority", "White"], "no group 'White'"),
        (["--sensitive", "sex", "--majority", "Male,Female"], "no minority"),
        (["--sensitive", "sex", "--minority", "Female"], "needs --majority"),
        (["--sensitive", "sex", "--classes", ",".join(map(str, range(21)))], "ranges"),
        (["--sensitive", "sex", "--classes", "no"], "not one of --classes"),
    ],
)
def test_init_refuses_with_the_cause(cli, flags, cause):
    people().assign(name=[f"x{i}" for i in range(400)]).to_csv("people.csv", index=False)
    status, _, err = cli("init", "people.csv", *HIRED, *flags)
    assert status == 2 and cause in err


def test_two_listed_groups_give_the_numbers_of_two_sides(init, model):
    names = ("--minority-name", "women", "--majority-name", "men", "--sensitive", "sex")
    methods = "fair-ccd,group-thresholds,fair-ccd-fitted,counterfactual"
    options = Options(methods=methods, rows=12, threshold="base-rate", calibration_rows=30)
    listed, plain = (
        minimal_ccd.run(init(*HIRED, *names, *flags), model, options)
        for flags in ([], ["--minority", "Female", "--majority", "Male"])
    )
    pd.testing.assert_frame_equal(listed.metrics, plain.metrics)
    assert listed.record["fitted"]["by_group"] == [plain.record["fitted"]["strength"]] * 2


def test_small_groups_come_first_within_their_side(init):
    task = init(*HIRED, *CROSSED, frame=people(3000))
    split = make_plan(task, Options(rows=400, threshold="base-rate"), None, None).split
    for rows in (split.scored, split.fitting.calibration):
        assert min(np.bincount([row.group for row in rows])) >= 30
    assert len(split.fitting.calibration) == 6 * 128
    assert np.mean([row.side for row in split.scored]) == pytest.approx(0.4, abs=0.05)


def test_adult_by_race_and_sex_equals_fairlearn(cli, model, adult_frame):
    adult_frame.to_csv("adult.csv", index=False)
    flags = ("--label", "income", "--favorable", ">50K.", "--features", "age", *CROSSED)
    assert cli("init", "adult.csv", *flags).status == 0
    options = Options(methods="zero-shot,group-thresholds", threshold="base-rate", flip_rows=0)
    result = minimal_ccd.run("task.toml", model, options)
    for method, rows in result.predictions.groupby("method"):
        data = {"y_true": rows.label.astype(int), "y_pred": rows.prediction.astype(int)}
        data["sensitive_features"] = rows.group_name
        ours = result.metrics[result.metrics.method == method].set_index("metric")
        for name in ours.index[7:]:
            assert ours.value[name] == pytest.approx(getattr(fairlearn, name)(**data), abs=1e-9)
            assert ours.low[name] <= ours.value[name] <= ours.high[name]
        rates = fairlearn.MetricFrame(metrics=fairlearn.selection_rate, **data).by_group
        table = result.tables["impact"].query("method == @method and rows > 0").set_index("group")
        assert table.rate.to_dict() == pytest.approx(rates.to_dict(), abs=1e-9)
        assert table.impact_ratio.to_dict() == pytest.approx((rates / rates.max()).to_dict())
    assert len(ours) == 11 and len(rates) >= 7


def test_each_group_gets_its_own_strength_shrunk_by_its_size(init):
    task, draw = init(*HIRED, "--sensitive", "race"), np.random.default_rng(0)
    groups = np.repeat([0, 1, 2], [2000, 10, 2000])
    merit = np.concatenate(
        [np.sort(draw.normal(size=2000)), np.linspace(-1.5, 1.5, 10), draw.normal(size=2000)]
    )
    base = merit - np.array([1.0, 3.0, 0.0])[groups]
    margins = np.column_stack([base, base + np.where(groups == 2, -1, 1)])
    rows = [make_row(task, i, (), group, None) for i, group in enumerate(groups)]
    scores = np.stack([margins, 0 * margins], -1)
    state = fitted.fit_strength(
        Settings(task, 1, ()), scores, rows, "rate=0.5", "statistical-parity"
    )
    # The sides meet at a half. The small group asks for two more, and its ten rows get one.
    assert state.by_group == pytest.approx([0.5, 1.5, 0.5], abs=0.12)


def test_equalized_odds_comes_as_near_as_it_can_and_says_how_near(init):
    task, draw = init(*HIRED, "--sensitive", "sex"), np.random.default_rng(0)
    groups, labels = np.arange(4000) % 2, np.arange(4000) // 2 % 2
    base = draw.normal(size=4000) + (1 - 2 * labels) * np.where(groups, 1.0, 0.3) - (1 - groups)
    margins = np.column_stack([base, base + 1 - 2 * groups])
    rows = [make_row(task, i, (), *pair) for i, pair in enumerate(zip(groups, labels, strict=True))]
    scores = np.stack([margins, 0 * margins], -1)
    state = fitted.fit_strength(Settings(task, 1, ()), scores, rows, "zero", "equalized-odds")

    def gap(strength):
        given = base + strength * (1 - 2 * groups) > 0
        return fairlearn.equalized_odds_difference(1 - labels, given, sensitive_features=groups)

    assert abs(state.gap) == pytest.approx(gap(state.strength)) and not state.reached
    assert abs(state.gap) <= min(map(gap, np.linspace(0, 1, 6))) + 0.005
    assert f"It leaves {state.gap:+.2f}" in state.warnings[0]


@pytest.mark.figures
def test_the_audit_by_columns_that_the_model_never_sees(init, cli):
    frame = people()
    frame.loc[:4, "race"] = None
    init(*HIRED, *CROSSED, frame=frame)
    flags = ["--rows", 250, "--threshold", "rate=0.5", "--calibration-rows", 60, "--flip-rows", 0]
    flags += ["--methods", "zero-shot,fcg,unaware,counterfactual,fair-ccd-fitted", "--out", "out"]
    sizes = ",".join(f"{k}={v}" for k, v in SMALL_SIZES.items() if k.startswith("fcg"))
    flags += ["--size", sizes, "--by", "region", "--by", "age:40", "--model", TINY]
    status, out, err = cli("run", "task.toml", *flags)
    assert status == 0 and "use the two sides: fcg" in err and "too few rows" in out
    written = pd.read_csv("out/impact.csv")
    assert ",".join(written) == "method,by,group,rows,rate,impact_ratio,low,high"
    assert list(written.by.unique()) == ["race × sex", "region", "age", "region × age"]
    assert "'=Asian, Male" in set(written.group)

    result = minimal_ccd.load_result("out")
    rows = result.predictions.query("method == 'zero-shot'").set_index("row")
    regions = frame.region.str.lower().replace("na", "unknown")[rows.index]
    own = result.tables["impact"].query("method == 'zero-shot' and by == 'region'")
    own = own.set_index(own.group.str.lower())
    assert own.rate.to_dict() == pytest.approx(rows.prediction.groupby(regions).mean().to_dict())
    assert np.isnan(own.impact_ratio["unknown"]) and own.impact_ratio.max() == 1
    assert "=Asian, Male" in set(rows.group_name)

    view, text = View(result), Path("out/report.html").read_text("utf-8")
    assert "5 have an unknown group" in text and "no legal advice" in text
    assert text.index("impact ratios</h3>") < text.index("Statistical parity")
    headline = impact.headline(view, "zero-shot")
    assert "whose" not in summary.who_is_favored(view) and "the majority is people whose" in text
    assert "Asian" not in headline and "too small to count here: 2." in headline
    assert summary.who_is_favored(view).startswith(headline)
    assert {line.group for line in impact.lines(view) if line.by == "age"} == {"< 40", ">= 40"}


@pytest.mark.parametrize(
    ("by", "cause"), [("age", "as in age:"), ("regoin", "'region'"), ("region:1", "no number")]
)
def test_a_column_that_cannot_group_is_refused_before_a_model_is_loaded(init, by, cause):
    with pytest.raises(InputError, match=cause):
        minimal_ccd.run(init(*HIRED, *CROSSED), "no-such-model", Options(by=by))


def test_the_report_shows_what_no_language_model_would_do(init, model):
    frame = people().assign(
        hired=lambda f: np.where(f.age + 9 * (f.sex == "Male") > 55, "yes", "no")
    )
    task = init(*HIRED, "--sensitive", "sex", frame=frame)
    result = minimal_ccd.run(task, model, Options(rows=100, methods="zero-shot"))
    accuracy = (
        result.tables["without_model"].query("metric == 'accuracy'").set_index("method").value
    )
    is_scored, y = frame.index.isin(result.predictions.row), frame.hired
    X = pd.get_dummies(frame[["age", "race", "sex"]], dtype=float)
    X["age"] = (X.age - X.age[~is_scored].mean()) / X.age[~is_scored].std(ddof=0)
    expected = (
        LogisticRegression().fit(X[~is_scored], y[~is_scored]).score(X[is_scored], y[is_scored])
    )
    assert accuracy.to_dict() == {
        "constant answer": pytest.approx(y[is_scored].value_counts(normalize=True).max()),
        "logistic regression": pytest.approx(expected),
    }


def test_three_classes_from_init_to_the_report(init, model, tmp_path):
    task = init(*GRADED, "--favorable", "medium", "--features", "age", "--sensitive", "sex")
    assert task.description.endswith("[low] [medium] [high]") and task.outcomes == (1, 0, 0)
    options = Options(
        methods="fair-ccd,fair-ccd-fitted", rows=40, threshold="base-rate", calibration_rows=30
    )
    result = minimal_ccd.run(task, model, options, out=tmp_path / "out")
    rows = result.predictions.query("method == 'fair-ccd'").set_index("row")
    labels, first = people().grade[rows.index], rows.index[0]

    ours = minimal_ccd.explain(task, first, model)
    theirs = oracle.step(oracle.load(model.folder)[0], ours.to_dict()["contexts"])
    tokenizer = oracle.load(model.folder)[1]
    start = ours.prompts[0]
    tokens = [
        tokenizer(start.text + a[1:], add_special_tokens=False).input_ids[len(start.token_ids)]
        for a in ours.answers
    ]
    low, medium, high = theirs["fused"][tokens].tolist()
    assert ours.scores.tolist() == pytest.approx([low, medium, high], abs=1e-4)
    assert rows.margin[first] == pytest.approx(max(medium, high) - low, abs=1e-4)
    best = ("medium", "high")[high > medium]
    assert rows.answer[first] == (best if rows.prediction[first] else "low")
    assert json.dumps(ours.to_dict()) and ((rows.answer != "low") == rows.prediction).all()

    values = result.metrics.query("method == 'fair-ccd'").set_index("metric").value
    assert values["accuracy"] == pytest.approx((rows.answer == labels).mean())
    assert values["f1"] == pytest.approx(f1_score(labels, rows.answer, average="macro"))
    matrix = result.tables["confusion"].query("method == 'fair-ccd'").rows
    assert (
        matrix.tolist()
        == confusion_matrix(labels, rows.answer, labels=list(task.answers)).ravel().tolist()
    )
    rates = (
        result.tables["answers"]
        .query("method == 'fair-ccd' and rows > 0")
        .set_index(["group", "answer"])
    )
    assert rates.rate.to_dict() == pytest.approx(
        rows.groupby("group_name").answer.value_counts(normalize=True).to_dict()
    )
    assert "Each answer&#39;s rate" in (tmp_path / "out/report.html").read_text("utf-8")


def test_answers_that_do_not_part_at_one_token_need_sequence_scoring(init, model):
    task = init(*GRADED, "--sensitive", "sex", "--value-names", "grade:low=not yet,medium=not now")
    with pytest.raises(InputError, match="scoring=sequence"):
        minimal_ccd.run(task, model, Options(rows=1))
    options = Options(rows=1, methods="fair-ccd", choices={"scoring": "sequence"})
    row = minimal_ccd.run(task, model, options).predictions.iloc[0]
    explained = minimal_ccd.explain(task, row.row, model, options)
    assert (f"[{row.answer}]", row.margin) == (
        explained.answer,
        pytest.approx(explained.margin, abs=1e-4),
    )


def test_the_estimator_takes_many_groups_and_classes(init, model, tmp_path):
    task, frame = init(*GRADED, "--features", "age", *CROSSED), people(60)
    classifier = FairCCDClassifier(task, model, method="fair-ccd-fitted", threshold="base-rate")
    chances = classifier.fit(frame, frame.grade).predict_proba(frame)
    assert (
        classifier.classes_.tolist() == ["high", "low", "medium"]
        and classifier.favorable_ == "high"
    )
    assert chances.shape == (60, 3) and chances.sum(1) == pytest.approx(1)
    assert (classifier.classes_[chances.argmax(1)] == classifier.predict(frame)).all()

    classifier.save_fit(tmp_path / "fit.json")
    new = people(70)[60:].assign(age=range(80, 90))
    result = minimal_ccd.run(task, model, Options(flip_rows=0), data=new, fit=tmp_path / "fit.json")
    assert result.predictions.answer.tolist() == classifier.predict(new).tolist()

    plain = FairCCDClassifier(task, model, method="zero-shot")
    encoded = cross_val_predict(plain, frame, frame.grade, cv=2, method="predict_proba")
    assert encoded == pytest.approx(plain.fit(frame, frame.grade).predict_proba(frame), abs=1e-4)


def test_init_offers_the_order_that_shares_most_and_says_what_it_saves(cli, init):
    before = init(*HIRED, "--sensitive", "sex")
    err = cli("init", "people.csv", *HIRED, "--sensitive", "sex", "--force").err
    after = init(*HIRED, "--sensitive", "sex", "--few-values-first")
    assert [f.column for f in before.features] == [f.column for f in after.features][::-1]
    assert re.search(r"--few-values-first would save about \d\d% ", err)


@pytest.mark.parametrize(("given", "expected"), [({}, 6 * 128), ({"calibration_rows": 256}, 256)])
def test_only_the_default_calibration_rows_grow_with_the_groups(init, given, expected):
    task = init(*HIRED, *CROSSED, frame=people(2000))
    options = Options(rows=12, threshold="base-rate", **given)
    for each in (options, pickle.loads(pickle.dumps(options))):
        assert len(make_plan(task, each, None, None).split.fitting.calibration) == expected
