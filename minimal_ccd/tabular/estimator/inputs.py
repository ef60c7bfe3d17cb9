"""How the estimator reads y and sample_weight: the classes, and the rows to fit on."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.multiclass import type_of_target

from minimal_ccd.load.errors import InputError
from minimal_ccd.metrics import Array
from minimal_ccd.tabular.evaluation.split import FittingRows, fitting_rows, shuffled
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.table.values import cell_text, read_number
from minimal_ccd.tabular.task.conditions import same_value
from minimal_ccd.tabular.task.dataset import load_dataset
from minimal_ccd.tabular.task.rows import Row
from minimal_ccd.tabular.task.task import Task

log = logging.getLogger(__name__)


def find_classes(task: Task, y: NDArray[Any] | None, given: object) -> NDArray[Any]:
    """The class that stands for each of the task's answers. `given` is `favorable`."""
    if y is None:
        if given is not None and given != task.answers[task.favorable_answers[0]]:
            log.warning("favorable has no effect, because without y the classes are the answers.")
        return np.array(task.answers)
    if pd.isna(y).any():
        raise InputError("y has missing labels. Leave those rows out.")
    try:
        classes = np.unique(y)
    except TypeError as error:
        raise InputError("y mixes text with numbers. Give it one type.") from error
    if len(classes) != len(task.answers):
        noun = "class" if len(classes) == 1 else "classes"
        expected = f"The task has {len(task.answers)} classes"
        raise InputError(
            f"{expected if task.classes else 'Only binary classification is supported'}. y is "
            f"{type_of_target(y)} and holds {len(classes)} {noun}."
        )
    if task.classes:
        return _listed(task, classes, given)
    return classes[np.argsort(classes != _favorable(task, classes, given))]


def _listed(task: Task, classes: NDArray[Any], given: object) -> NDArray[Any]:
    """The classes are the task's labels, its answers, or scikit-learn's encoding of the labels."""
    if given is not None:
        raise InputError("The task lists its classes and which are favorable. Leave favorable out.")
    own, named = classes.tolist(), [each.terms[0] for each in task.answer_labels]
    readings = [list(map(cell_text, own))]
    if classes.dtype.kind in "iu" and own == list(range(len(own))):
        readings.append(_in_order(named))
    for texts in readings:
        places = [
            [i for i, text in enumerate(texts) if labels.holds(text) or same_value(text, answer)]
            for labels, answer in zip(task.answer_labels, task.answers, strict=True)
        ]
        if sorted(places) == [[i] for i in range(len(own))]:
            if texts is not readings[0]:
                log.warning("y holds %s, which are taken to stand for the labels %s.", own, texts)
            return classes[np.concatenate(places)]
    raise InputError(f"y holds {own}, and the task's classes are {named}. Give it those.")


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
    labels = {value for each in task.answer_labels for value in each.values}
    if not task.unfavorable and task.source.file:
        with suppress(InputError):  # The estimator can do without the table.
            dataset = load_dataset(task)
            cells = dataset.other_columns.get(fold(task.label_column), ())
            labels = {cells[row.number] for row in dataset.rows if row.label is not None} or labels
    return _in_order(labels)


def _in_order(labels: Collection[str]) -> list[str]:
    """As scikit-learn sorts them, where they were numbers in y."""
    if all(map(read_number, labels)):
        return sorted(labels, key=lambda label: float(read_number(label) or 0))
    return sorted(labels)


def weighted_rows(
    rows: Sequence[Row], weights: Array, seed: int, calibration: int, pool: int
) -> FittingRows:
    """`weights` go by row number. `calibration` and `pool` are as in `fitting_rows`."""
    # Rows are shuffled by their place among those with weight, as if the others were not in X.
    place, kept = np.cumsum(weights > 0) - 1, [row for row in rows if weights[row.number]]
    by_place = {int(place[row.number]): row for row in kept}
    renumbered = [row._replace(number=number) for number, row in by_place.items()]
    order = [by_place[row.number] for row in shuffled(renumbered, seed)]
    plain = fitting_rows(order, False, calibration, pool)
    if not (calibration or pool) and np.ptp(weights):
        log.warning(
            "sample_weight has no effect, because nothing is fitted. Give a threshold such as "
            "base-rate, or a method that learns from rows."
        )
    if len({weights[row.number] for row in kept}) < 2:
        return plain
    # No row may both calibrate and be shown, so the pool's rows are not drawn.
    drawn = _draw(plain.calibration if pool else order, weights, calibration) if calibration else []
    return FittingRows(drawn, _heavy_first(plain.pool, weights))


def _draw(rows: Sequence[Row], weights: Array, most: int) -> list[Row]:
    """Systematic sampling: each row comes in proportion to its weight, give or take one copy."""
    own = weights[[row.number for row in rows]]
    count = most if (own % 1).any() else min(most, own.sum())  # Whole weights are repeats.
    ends = np.rint(np.cumsum(own / own.sum()) * count).astype(int)
    return [rows[place] for place in np.repeat(range(len(rows)), np.diff(ends, prepend=0))]


def _heavy_first(rows: Sequence[Row], weights: Array) -> list[Row]:
    """A weighted order without repeats. A shuffled row's place stands for its uniform draw."""
    waits = -np.log1p(-np.arange(1, len(rows) + 1) / (len(rows) + 1))
    return [rows[place] for place in np.argsort(waits / weights[[row.number for row in rows]])]
