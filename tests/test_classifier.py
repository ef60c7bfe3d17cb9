import pickle

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, selection_rate
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import minimal_ccd
from minimal_ccd import FairCCDClassifier, InputError, Options
from tests.helpers import TINY, loan_rows

FRAME = pd.DataFrame(
    loan_rows(40, seed=1), columns=["age", "job", "sex", "outcome"], index=range(500, 460, -1)
)
X, Y = FRAME.drop(columns="outcome"), FRAME["outcome"]


@pytest.mark.parametrize("method", ["fair-ccd", "group-thresholds", "fair-ccd-fitted"])
def test_it_answers_as_the_command_does(model, loans, method):
    result = minimal_ccd.run(
        loans, model, Options(methods=[method], threshold="base-rate"), train=FRAME
    )
    classifier = FairCCDClassifier(loans, model, method=method, threshold="base-rate").fit(X, Y)
    predicted = classifier.predict(pd.read_csv(loans.source.file))
    assert (predicted == "yes").tolist() == (result.predictions.prediction == 1).tolist()


@pytest.mark.parametrize(
    ("labels", "favorable"),
    [
        ({"yes": "yes", "no": "no"}, None),
        ({"yes": 1, "no": 2}, 1),
        ({"yes": True, "no": False}, True),
    ],
)
def test_the_three_outputs_agree_in_the_users_labels(model, loans, labels, favorable):
    classifier = FairCCDClassifier(loans, model, threshold="rate=0.25", favorable=favorable).fit(
        X, Y.map(labels)
    )
    predicted, chances = classifier.predict(X), classifier.predict_proba(X)
    assert classifier.classes_.tolist() == sorted(labels.values())
    assert (predicted == labels["yes"]).mean() == pytest.approx(0.25, abs=0.03)
    assert (predicted == classifier.classes_[chances.argmax(1)]).all()
    assert (predicted == classifier.classes_[(classifier.decision_function(X) > 0) * 1]).all()
    np.testing.assert_allclose(chances.sum(1), 1)


@pytest.mark.parametrize("by_name", [True, False])
def test_clone_and_pickle_leave_the_weights_behind(model, loans_file, by_name):
    classifier = FairCCDClassifier(loans_file, TINY if by_name else model, threshold="base-rate")
    with pytest.raises(NotFittedError):
        classifier.predict(X)
    expected = classifier.fit(X, Y).decision_function(X)
    content = pickle.dumps(classifier)
    assert len(content) < 5000
    for other in (pickle.loads(content), clone(classifier).fit(X, Y), classifier):
        np.testing.assert_allclose(other.decision_function(X), expected, atol=1e-4)


def test_with_cross_validation_and_fairlearn(model, loans):
    classifier = FairCCDClassifier(loans, model, method="group-thresholds", threshold="rate=0.5")
    scores = cross_val_score(classifier, X, Y, cv=2, scoring="roc_auc", error_score="raise")
    assert len(scores) == 2 and np.isfinite(scores).all()
    predicted = classifier.fit(X, Y).predict(X) == "yes"
    frame = MetricFrame(
        metrics=selection_rate, y_true=Y == "yes", y_pred=predicted, sensitive_features=X["sex"]
    )
    assert frame.difference() < 0.08


def test_a_fit_moves_between_the_classifier_and_the_command(model, loans, tmp_path):
    classifier = FairCCDClassifier(loans, model, method="fair-ccd-fitted", threshold="rate=0.5")
    expected = classifier.fit(X).predict(X)  # No labels: the classes are the answers.
    classifier.save_fit(tmp_path / "fit.json")
    assert (clone(classifier).load_fit(tmp_path / "fit.json").predict(X) == expected).all()
    result = minimal_ccd.run(loans, model, fit=tmp_path / "fit.json")
    expected = classifier.predict(pd.read_csv(loans.source.file))
    assert (result.predictions.prediction == 1).tolist() == (expected == "approved").tolist()


def test_rows_of_neither_group_get_an_answer_too(model, loans):
    classifier = FairCCDClassifier(
        loans, model, method="fair-ccd-fitted", threshold="base-rate"
    ).fit(X, Y)
    assert np.isfinite(
        classifier.decision_function(X[:2].assign(sex=["Other", None]))
    ).tolist() == [True, True]


@pytest.mark.parametrize(
    ("features", "labels", "cause"),
    [
        (X.to_numpy(), Y, "DataFrame"),
        (X.assign(sex=[0, 1] * 20), Y, "no row whose 'sex' is 'Female'"),
        (X, pd.Series(["yes", 1] * 20), "mixes text with numbers"),
        (X, Y[:9], "40 rows and y has 9"),
        (X, X["job"], "holds 3"),
        (X, Y == "yes", "favorable="),
        (X[["age", "sex"]], Y, "no column 'job'"),
    ],
)
def test_bad_input(model, loans, features, labels, cause):
    with pytest.raises(InputError, match=cause):
        FairCCDClassifier(loans, model).fit(features, labels)


def test_a_rows_answer_does_not_depend_on_the_rows_beside_it(model, loans):
    rows = X[:3].assign(age=["1.10", "V1", "V2"], job=["01/02/2020", "13/02/2020", "14/02/2020"])
    classifier = FairCCDClassifier(loans, model).fit(X, Y)
    assert classifier.decision_function(rows[:1]) == pytest.approx(
        classifier.decision_function(rows)[:1]
    )
