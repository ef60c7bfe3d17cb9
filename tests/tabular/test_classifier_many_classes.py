"""The estimator with any number of groups and classes."""

import pytest
from sklearn.model_selection import cross_val_predict

import minimal_ccd
from minimal_ccd import FairCCDClassifier, InputError, Options
from tests.tabular.people import CROSSED, GRADED, people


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
    expected = plain.fit(frame, frame.grade).predict_proba(frame)
    with pytest.raises(InputError, match="favorable="):
        cross_val_predict(plain, frame, frame.grade, cv=2, method="predict_proba")
    plain.set_params(favorable=[1, 2, 0])  # The places of low, medium and high in sorted order.
    encoded = cross_val_predict(plain, frame, frame.grade, cv=2, method="predict_proba")
    assert encoded == pytest.approx(expected, abs=1e-4)
