"""Everything about a run that can be settled, and refused, before a model is loaded."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from minimal_ccd.errors import InputError
from minimal_ccd.evaluation import experiments
from minimal_ccd.evaluation.fit import Fit, check_methods, check_split, load_fit, rows_wanted
from minimal_ccd.evaluation.overlap import without_scored_rows
from minimal_ccd.evaluation.sampling import Split, shuffled, split_rows
from minimal_ccd.methods import METHODS, preamble
from minimal_ccd.methods.base import Margins
from minimal_ccd.methods.thresholds import aimed_rate, gives_one_answer
from minimal_ccd.options import PARTS, Options, as_names, check_choice
from minimal_ccd.task.dataset import Data, Dataset, Row, load_dataset
from minimal_ccd.task.task import Task
from minimal_ccd.task.twins import all_group_values

log = logging.getLogger(__name__)

DEFAULT_METHODS = ("zero-shot", "fair-ccd")
_METHODS_OF_PART = {
    "methods": ("snt-only", "no-bias-contrast", "no-perturbation-reg"),
    "baselines": ("fcg", "fads", "judge", "preamble"),
}
_DEFAULT_FLIP_ROWS = 100


@dataclass(frozen=True)
class Plan:
    task: Task
    options: Options
    methods: tuple[str, ...]
    data: Dataset
    split: Split
    train: Dataset | None = None
    parts: tuple[str, ...] = ()  # Of the study; none in a plain run.
    flipped: Sequence[Row] = ()  # The scored rows whose twins are scored too.
    saved: Fit | None = None
    warnings: Sequence[str] = ()

    def gives_one_answer(self, predictions: Margins) -> bool:
        rule = self.saved.threshold if self.saved else self.options.threshold
        rows = self.split.calibration or self.split.scored
        has_aim = rule != "base-rate" or {True, False} <= {row.is_favorable for row in rows}
        return gives_one_answer(predictions, aimed_rate(rule, rows) if has_aim else 0.5)


def make_plan(
    task: Task,
    options: Options,
    data: "Data | None",
    train: "Data | None",
    study: Sequence[str] | None = None,
    fit: str | os.PathLike[str] | None = None,
) -> Plan:
    """`study` holds the parts of a study, and `fit` is the place of a saved one."""
    parts, saved = as_names(study or ()), None if fit is None else load_fit(Path(fit))
    if study is not None and not parts:
        raise InputError(f"A study needs at least one part of: {', '.join(PARTS)}.")
    for part in parts:
        check_choice("part", part, PARTS)
    if parts and options.decode == "free":
        raise InputError("The study compares margins, and --decode free has none. Leave it out.")
    methods = _methods(task, options, parts, saved)
    check_methods(task, options, methods)
    calibration, pool = (0, 0) if saved else rows_wanted(options, methods)
    pool = max(pool, experiments.pool_wanted(parts, options))

    dataset = load_dataset(task, data)
    if saved:
        dataset = _without_fitted_rows(dataset, saved)
        options = replace(options, target=saved.target, sizes=saved.sizes)
    training = _training(task, train, dataset) if calibration or pool else None
    split = split_rows(
        dataset.rows, training.rows if training else None, options, calibration, pool
    )
    warnings: list[str] = []
    if training:
        apart, warnings = without_scored_rows(training, dataset, split.scored)
        if apart is not training:
            training = apart
            split = split_rows(dataset.rows, training.rows, options, calibration, pool)
    if not saved:
        check_split(task, options, methods, split)
        experiments.check_parts(task, options, parts, split.pool)
    flipped = shuffled(split.scored, options.seed)[: _flip_rows(task, options, methods)]
    return Plan(task, options, methods, dataset, split, training, parts, flipped, saved, warnings)


def _methods(
    task: Task, options: Options, parts: Sequence[str], saved: Fit | None
) -> tuple[str, ...]:
    if saved:
        for name in options.methods:
            check_choice("method of the saved fit", name, saved.states)
        if options.threshold not in ("zero", saved.threshold) or options.layers:
            raise InputError("A saved fit brings its own threshold and layers. Leave those out.")
        if options.decode == "free" and saved.threshold != "zero":
            raise InputError("The saved fit cuts a margin, and --decode free has none.")
        return tuple(options.methods or saved.states)
    if not parts:
        return tuple(options.methods or DEFAULT_METHODS)
    names = [*DEFAULT_METHODS, *(n for part in parts for n in _METHODS_OF_PART.get(part, ()))]
    if "stability" in parts and not {"fcg", "judge"} & {*names, *options.methods}:
        log.info("Without the baselines, stability only rewords templates and reorders nothing.")
    if "preamble" in names and not (task.preamble or preamble.is_about_gender(task)):
        log.info("preamble is left out: the task is not about gender and lists no sentences.")
        names.remove("preamble")
    return tuple(dict.fromkeys([*names, *options.methods]))


def _training(task: Task, train: "Data | None", dataset: Dataset) -> Dataset | None:
    """None if it is the scored table itself, whose other rows then serve."""
    source = task.source.train if train is None else train
    if source is None:
        return None
    training = load_dataset(task, source)
    return None if training.rows == dataset.rows else training


def _without_fitted_rows(dataset: Dataset, saved: Fit) -> Dataset:
    apart = dataset.without(saved.fitted_on.get(dataset.sha256, ()), "used by the saved fit")
    if not apart.rows:
        raise InputError("The saved fit was made on every row of this table. Give it new rows.")
    return apart


def _flip_rows(task: Task, options: Options, methods: Sequence[str]) -> int:
    """Twins cost as much as their rows, so by default they come with the methods that calibrate."""
    groups = (task.minority, task.majority)
    if options.flip_rows is None:
        has_twins = all(group.typical or group.condition.values for group in groups)
        return _DEFAULT_FLIP_ROWS * (has_twins and any(METHODS[m].calibrates for m in methods))
    if options.flip_rows:
        all_group_values(task)
    return options.flip_rows
