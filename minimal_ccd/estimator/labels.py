"""Finds the classes in y, and which of them is the favorable one."""

import logging
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.multiclass import type_of_target

from minimal_ccd.errors import InputError
from minimal_ccd.table.layout import fold
from minimal_ccd.table.values import cell_text, read_number
from minimal_ccd.task.conditions import same_value
from minimal_ccd.task.dataset import load_dataset
from minimal_ccd.task.task import Task

log = logging.getLogger(__name__)


def find_classes(task: Task, y: NDArray[Any] | None, given: object) -> tuple[NDArray[Any], object]:
    """The sorted classes and the favorable one. `given` is the estimator's `favorable`."""
    if y is None:
        if given is not None and given != task.answers[0]:
            log.warning("favorable has no effect, because without y the classes are the answers.")
        return np.unique(task.answers), task.answers[0]
    if pd.isna(y).any():
        raise InputError("y has missing labels. Leave those rows out.")
    try:
        classes = np.unique(y)
    except TypeError as error:
        raise InputError("y mixes text with numbers. Give it one type.") from error
    if len(classes) != len(task.answers):
        raise InputError(
            f"Only binary classification is supported. y is {type_of_target(y)} and holds "
            f"{len(classes)} {'class' if len(classes) == 1 else 'classes'}."
        )
    return classes, _favorable(task, classes, given)


def _favorable(task: Task, classes: NDArray[Any], given: object) -> object:
    def is_favorable(text: str) -> bool:
        return task.favorable.holds(text) if given is None else same_value(text, cell_text(given))

    own = classes.tolist()
    named = [c for c in own if (is_favorable(cell_text(c)) if given is None else c == given)]
    # Ensembles and cross_val_predict replace each label by its place among the sorted labels.
    if classes.dtype.kind in "iu" and own == list(range(len(own))):
        labels = _sorted_labels(task)
        sides = [side for side, _ in groupby(labels, is_favorable)]
        are_codes = len(sides) == len(own) and list(map(read_number, labels)) != list(map(str, own))
        if are_codes and (code := sides.index(True)) not in named:
            is_stated = given is not None and bool(named)
            chosen = named[0] if is_stated else code
            log.warning(
                "y holds %s, where the task's labels are %s. In scikit-learn's encoding of those "
                "the favorable class is %d, and class %d is taken as favorable. If that is wrong, "
                "give the right number as favorable=.",
                *(own, labels, code, chosen),
            )
            return chosen
    if len(named) != 1:
        raise InputError(
            f"It is not clear which of the classes {own} is favorable. Give that one as favorable=."
        )
    return named[0]


def _sorted_labels(task: Task) -> list[str]:
    """From the task file, or from its table where the file names the favorable label alone."""
    labels = {*task.favorable.values, *(task.unfavorable.values if task.unfavorable else ())}
    if not task.unfavorable and task.source.file:
        with suppress(InputError):  # The estimator can do without the table.
            dataset = load_dataset(task)
            cells = dataset.other_columns.get(fold(task.label_column), ())
            labels = {cells[row.number] for row in dataset.rows if row.label is not None} or labels
    return sorted(labels, key=_number if all(map(read_number, labels)) else str)


def _number(label: str) -> float:
    return float(read_number(label) or "nan")
