"""What a user could do without a language model: one constant answer, or a logistic regression."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from minimal_ccd import decode
from minimal_ccd.metrics import Array
from minimal_ccd.tabular.evaluation.bootstrap import Sample
from minimal_ccd.tabular.methods.baselines import vectors
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.task import Task

CONSTANT, REGRESSION = "constant answer", "logistic regression"
MOST_TRAINING_ROWS = 5000


def without_model(
    task: Task, scored: Sequence[Row], rest: Sequence[Row], is_balanced: bool
) -> dict[str, Sample]:
    """`rest` holds rows that are not scored. Each of the two is left out if it lacks labels."""
    scores = {}
    if labels := Counter(row.label for row in scored if row.label is not None):
        commonest = np.arange(len(task.answers)) == labels.most_common(1)[0][0]
        scores[CONSTANT] = np.tile(commonest.astype(float), (len(scored), 1))
    training = [row for row in rest if row.label is not None][:MOST_TRAINING_ROWS]
    if len({row.outcome for row in training}) > 1:
        scores[REGRESSION] = _regression(task, training, scored, is_balanced)

    def sample(own: torch.Tensor) -> Sample:
        margins = decode.margin(own, task.favorable_answers).numpy()
        best = decode.best_answers(own, task.favorable_answers).numpy()
        return Sample(decode.outcomes(margins), margins, best)

    return {name: sample(torch.from_numpy(own)) for name, own in scores.items()}


def _regression(
    task: Task, training: Sequence[Row], scored: Sequence[Row], is_balanced: bool
) -> Array:
    """Each answer's log-probability. For a balanced sample, the two outcomes weigh alike."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.utils.class_weight import compute_sample_weight

    encoding = vectors.fit_encoding(training)

    def features(rows: Sequence[Row]) -> list[dict[str, object]]:
        columns = zip(encoding, zip(*(row.values for row in rows), strict=True), strict=True)
        own = [e.encode(c)[:, 0] if isinstance(e, vectors.Numeric) else c for e, c in columns]
        return [{str(i): value for i, value in enumerate(row)} for row in zip(*own, strict=True)]

    vectorizer, outcomes = DictVectorizer(), [row.outcome for row in training]
    weights = compute_sample_weight("balanced" if is_balanced else None, outcomes)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        matrix, labels = vectorizer.fit_transform(features(training)), [r.label for r in training]
        model = LogisticRegression(max_iter=1000).fit(matrix, labels, weights)
    chances = np.zeros((len(scored), len(task.answers)))
    chances[:, model.classes_] = model.predict_proba(vectorizer.transform(features(scored)))
    logs: Array = np.log(chances.clip(1e-300))
    return logs
