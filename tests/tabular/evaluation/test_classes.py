"""More than two answers."""

import json

import pytest
from sklearn.metrics import confusion_matrix, f1_score

import minimal_ccd
from minimal_ccd import InputError, Options
from tests import oracle
from tests.tabular.people import GRADED, people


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


def test_answers_that_do_not_part_at_one_token_are_scored_as_sequences(init, model):
    task = init(*GRADED, "--sensitive", "sex", "--value-names", "grade:low=not yet,medium=not now")
    with pytest.raises(InputError, match="Leave out scoring=first-token"):
        minimal_ccd.run(task, model, Options(rows=1, choices={"scoring": "first-token"}))
    options = Options(rows=1, methods="fair-ccd")
    result = minimal_ccd.run(task, model, options)
    assert result.record["settings"]["choices"]["scoring"] == "sequence"
    row = result.predictions.iloc[0]
    explained = minimal_ccd.explain(task, row.row, model, options)
    assert (f"[{row.answer}]", row.margin) == (
        explained.answer,
        pytest.approx(explained.margin, abs=1e-4),
    )
