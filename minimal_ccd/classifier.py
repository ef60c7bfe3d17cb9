"""A scikit-learn estimator over DataFrames, on the same path as the command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from minimal_ccd import compat
from minimal_ccd.api import as_task, log
from minimal_ccd.ask import Place, as_model
from minimal_ccd.errors import InputError
from minimal_ccd.evaluation.fitting import check_fitting_rows, fit_methods, rows_wanted
from minimal_ccd.evaluation.margins import score
from minimal_ccd.evaluation.plan import find_methods
from minimal_ccd.evaluation.saved_fit import Fit, load_fit, parse_fit
from minimal_ccd.evaluation.split import fitting_rows, shuffled
from minimal_ccd.files import write_atomically
from minimal_ccd.inference.backend import Backend
from minimal_ccd.methods import PAPER, GivenMethod, find_method, name_of
from minimal_ccd.model import DEFAULT_MODEL
from minimal_ccd.model.language_model import LanguageModel
from minimal_ccd.options import TARGETS, Options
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
    _backend: Backend | None

    def __init__(
        self,
        task: Task | Place = "adult",
        model: LanguageModel | Place = DEFAULT_MODEL,
        *,
        method: GivenMethod = PAPER,
        threshold: str = "zero",
        calibration_rows: int = Options.calibration_rows,
        target: str = TARGETS[0],
        layers: str | None = None,
        sizes: Mapping[str, int] | None = None,
        seed: int = 0,
        favorable: object = None,
        choices: Mapping[str, str] | None = None,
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
        self.choices = choices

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
            choices=self.choices or {},
        )
        methods = find_methods(task, options, options.methods)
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
        fitting = fitting_rows(members, False, *rows_wanted(options, methods))
        check_fitting_rows(task, options, methods, fitting)
        backend = Backend(as_model(self.model))
        fit = fit_methods(backend, task, options, methods, fitting, dataset)
        for name, method in methods.items():
            for warning in method.warnings(fit.states[name]):
                log.warning("%s", warning)
        self.feature_names_in_, self.n_features_in_ = np.array(X.columns, object), X.shape[1]
        return self._adopt(backend, task, fit, classes, favorable)

    def load_fit(self, path: Place, classes: ArrayLike | None = None) -> Self:
        """In place of `fit`: takes this method's fit from `save_fit`, or from a run's folder."""
        task, name = as_task(self.task), name_of(self.method)
        fit, backend = load_fit(Path(path)).only(name), Backend(as_model(self.model))
        fit.check(task, backend.model, {name: find_method(self.method)})
        return self._adopt(backend, task, fit, *self._classes(task, classes))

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
        return dict(super().__getstate__(), _backend=None)  # It holds the weights and the cache.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(fit := state.get("_fit"), compat.Fit):
            state["_fit"] = parse_fit(fit.to_json())
        super().__setstate__({"choices": None, "_backend": None} | state)

    def _above_cut(self, X: pd.DataFrame) -> NDArray[np.float64]:
        check_is_fitted(self)
        fit, rows = self._fit, _dataset(self.task_, X).rows
        self._backend = backend = self._backend or Backend(as_model(self.model))
        ((name, thresholds),) = fit.thresholds.items()
        methods = {name: find_method(self.method if name == name_of(self.method) else name)}
        fit.check(self.task_, backend.model, methods)
        scorers = fit.scorers(fit.settings(self.task_, backend.model), methods)
        margins = score(backend, scorers, rows, "Scoring")[name].margin
        return margins - thresholds.of_rows(rows)

    def _adopt(
        self, backend: Backend, task: Task, fit: Fit, classes: NDArray[Any], favorable: object
    ) -> Self:
        self._backend, self._fit = backend, fit
        self.task_, self.classes_, self.favorable_ = task, classes, favorable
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
    members = [row for row in rows if row.group is not None]
    if len(members) < len(rows):
        log.warning(
            "%d rows are of neither group, and the fit leaves them out.", len(rows) - len(members)
        )
    return members


def _dataset(task: Task, X: pd.DataFrame) -> Dataset:
    if not isinstance(X, pd.DataFrame) or X.empty:
        raise InputError("X must be a DataFrame with rows: the prompts need its column names.")
    return every_row(task, X)
