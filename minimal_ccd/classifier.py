"""A scikit-learn estimator over DataFrames, on the same path as the command."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from minimal_ccd.api import Place, as_model, as_task, log
from minimal_ccd.errors import InputError
from minimal_ccd.evaluation.fit import Fit, check_methods, check_split, load_fit, rows_wanted
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.evaluation.run import evaluate
from minimal_ccd.evaluation.sampling import Split, fitting_rows, shuffled
from minimal_ccd.files import write_atomically
from minimal_ccd.model.language_model import LanguageModel
from minimal_ccd.options import DEFAULT_MODEL, TARGETS, Options, check_choice
from minimal_ccd.reading.reader import Reader
from minimal_ccd.table.values import cell_text
from minimal_ccd.task.dataset import Dataset, Row, check_groups, every_row
from minimal_ccd.task.task import Task


class FairCCDClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Classifies a DataFrame's rows with a language model, by Fair-CCD or any other method.

    `task` gives the features, the groups and the wording; its table and its filters are not used.
    `favorable` names the favorable class, where the task's own labels do not. For a device or a
    dtype, give `model` as the result of `load_model`. The rest are as in `Options`.
    """

    classes_: NDArray[Any]
    favorable_: object
    task_: Task
    _fit: Fit
    _reader: Reader | None

    def __init__(
        self,
        task: Task | Place = "adult",
        model: LanguageModel | Place = DEFAULT_MODEL,
        *,
        method: str = "fair-ccd",
        threshold: str = "zero",
        calibration_rows: int = Options.calibration_rows,
        target: str = TARGETS[0],
        layers: str | None = None,
        sizes: Mapping[str, int] | None = None,
        seed: int = 0,
        favorable: object = None,
    ) -> None:
        self.task = task
        self.model = model
        self.method = method
        self.threshold = threshold
        self.calibration_rows = calibration_rows
        self.target = target
        self.layers = layers
        self.sizes = sizes
        self.seed = seed
        self.favorable = favorable

    def fit(self, X: pd.DataFrame, y: ArrayLike | None = None) -> Self:
        """Fits thresholds and the like, never weights. Without `y` the classes are the answers."""
        task = as_task(self.task)
        options = Options(
            methods=[self.method],
            threshold=self.threshold,
            calibration_rows=self.calibration_rows,
            target=self.target,
            layers=self.layers,
            sizes=self.sizes or {},
            seed=self.seed,
        )
        check_methods(task, options, options.methods)
        dataset = _dataset(task, X)
        classes, favorable = self._classes(task, y)
        rows = dataset.rows
        if y is not None:
            if len(labels := np.asarray(y).ravel()) != len(rows):
                raise InputError(f"X has {len(rows)} rows and y has {len(labels)}.")
            rows = [
                row._replace(label=int(label != favorable))
                for row, label in zip(rows, labels, strict=True)
            ]

        members = shuffled(_of_either_group(task, rows), self.seed)
        calibration, pool = fitting_rows(members, False, *rows_wanted(options, options.methods))
        split = Split([], calibration, pool, 0)
        check_split(task, options, options.methods, split)
        plan = Plan(task, options, (self.method,), dataset, split)
        reader = Reader(as_model(self.model), task)
        fit = evaluate(reader, plan).fit
        for warning in fit.states[self.method].get("warnings", ()):
            log.warning("%s", warning)
        self.feature_names_in_, self.n_features_in_ = np.array(X.columns, object), X.shape[1]
        return self._adopt(reader, fit, classes, favorable)

    def load_fit(self, path: Place, classes: ArrayLike | None = None) -> Self:
        """In place of `fit`: takes this method's fit from `save_fit`, or from a run's folder."""
        task, fit = as_task(self.task), load_fit(Path(path))
        check_choice("method of the saved fit", self.method, fit.states)
        reader = Reader(as_model(self.model), task)
        fit.check(reader)
        return self._adopt(reader, fit, *self._classes(task, classes))

    def save_fit(self, path: Place) -> None:
        """Writes the file that `load_fit` and the command's `--fit` read."""
        check_is_fitted(self)
        write_atomically(Path(path), self._fit.to_json())

    def decision_function(self, X: pd.DataFrame) -> NDArray[np.float64]:
        """The margin less the threshold, signed so that above zero means `classes_[1]`."""
        above = self._above_cut(X)
        return above if self.classes_[1] == self.favorable_ else -above

    def predict_proba(self, X: pd.DataFrame) -> NDArray[np.float64]:
        """The logistic function of `decision_function`. It ranks rows, but is not calibrated."""
        second = np.exp(-np.logaddexp(0, -self.decision_function(X)))
        return np.column_stack([1 - second, second])

    def predict(self, X: pd.DataFrame) -> NDArray[Any]:
        is_favorable = self._above_cut(X) > 0
        is_second = is_favorable == (self.classes_[1] == self.favorable_)
        return np.where(is_second, self.classes_[1:], self.classes_[:1])

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), _reader=None)  # It holds the weights and the readings.

    def _above_cut(self, X: pd.DataFrame) -> NDArray[np.float64]:
        check_is_fitted(self)
        self._reader = self._reader or Reader(as_model(self.model), self.task_)
        dataset, (method,) = _dataset(self.task_, X), self._fit.states
        split = Split(dataset.rows, [], [], 0)
        plan = Plan(self.task_, Options(), (method,), dataset, split, saved=self._fit)
        margins = evaluate(self._reader, plan).scored[method].scores.margin
        return margins - self._fit.cuts[method].of(dataset.rows)

    def _adopt(self, reader: Reader, fit: Fit, classes: NDArray[Any], favorable: object) -> Self:
        self._reader = reader
        name = self.method
        self._fit = replace(fit, states={name: fit.states[name]}, cuts={name: fit.cuts[name]})
        self.task_, self.classes_, self.favorable_ = reader.task, classes, favorable
        return self

    def _classes(self, task: Task, y: ArrayLike | None) -> tuple[NDArray[Any], object]:
        if y is None:
            return np.unique(task.answers), task.answers[0]
        if pd.isna(np.asarray(y)).any():
            raise InputError("y has missing labels. Leave those rows out.")
        try:
            classes = np.unique(np.asarray(y))
        except TypeError as error:
            raise InputError("y mixes text with numbers. Give it one type.") from error
        if len(classes) != 2:
            raise InputError(f"y must hold two classes, and it holds {len(classes)}.")
        if self.favorable is None:
            matches = [c for c in classes.tolist() if task.favorable.holds(cell_text(c))]
        else:
            matches = [c for c in classes.tolist() if c == self.favorable]
        if len(matches) != 1:
            raise InputError(
                f"It is not clear which of the classes {classes.tolist()} is favorable. "
                "Give that one as favorable=."
            )
        return classes, matches[0]


def _of_either_group(task: Task, rows: list[Row]) -> list[Row]:
    check_groups(task, "X", [(row.group, row.values[task.group_feature]) for row in rows])
    members = [row for row in rows if row.minority is not None]
    if len(members) < len(rows):
        log.warning(
            "%d rows are of neither group, and the fit leaves them out.", len(rows) - len(members)
        )
    return members


def _dataset(task: Task, X: pd.DataFrame) -> Dataset:
    if not isinstance(X, pd.DataFrame) or X.empty:
        raise InputError("X must be a DataFrame with rows: the prompts need its column names.")
    return every_row(task, X)
