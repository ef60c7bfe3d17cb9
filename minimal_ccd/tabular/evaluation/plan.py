"""Everything about a run that can be settled, and refused, before a model is loaded."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...load.errors import InputError, check_known, log
from .. import experiments
from ..methods import DEFAULT_METHODS, find_method, own
from ..methods.own import GivenMethod, name_of
from ..options import Options, as_names, flag
from ..task.dataset import Data, Dataset, groupings, load_dataset
from ..task.rows import Grouping, Row, all_group_values, has_twins, shortfall
from ..task.task import Task
from .fit import Fit, Methods, check_fitting_rows, load_fit, rows_wanted
from .split import MORE_ROWS, Split, shuffled, split_rows, without_seen_rows

_DEFAULT_FLIP_ROWS = 100
_POOL_ROWS_PER_STRATUM_ROW = 25  # Enough if the rarest stratum holds one row in twenty-five.


@dataclass(frozen=True)
class Plan:
    task: Task
    options: Options
    methods: Methods
    data: Dataset
    split: Split
    train: Dataset | None
    parts: tuple[str, ...]  # Of the study; none in a plain run.
    flipped: Sequence[Row]  # The scored rows whose twins are scored too.
    saved: Fit | None
    asked: Options  # Before any default was filled in.
    groupings: Sequence[Grouping]  # Of the scored rows. The task's own comes first.


def make_plan(
    task: Task,
    asked: Options,
    data: "Data | None",
    train: "Data | None",
    study: Sequence[str] | None = None,
    fit: str | os.PathLike[str] | None = None,
) -> Plan:
    """`study` holds the parts of a study, and `fit` is the place of a saved one."""
    parts = () if study is None else _parts(study, asked)
    saved = None if fit is None else load_fit(Path(fit).expanduser())
    options = (adopt_fit(asked, saved, train) if saved else asked).with_defaults(len(task.groups))
    methods = find_methods(task, options, _wanted_methods(task, options, parts, saved))
    calibration, pool = (0, 0) if saved else rows_wanted(options, methods)
    pool = max(
        pool, _POOL_ROWS_PER_STRATUM_ROW * experiments.rows_per_stratum(parts, options.all_sizes)
    )

    # A saved fit is there to decide, and a decision does not wait for a group that no prompt shows.
    dataset = load_dataset(task, data, needs_groups=not (saved and task.hidden))
    if saved:
        saved, dataset = saved.only(*methods), without_seen_rows(dataset, saved.fitted_on)
        if not dataset.rows:
            raise InputError(
                "Every row of this table equals one that the saved fit saw. Give it new rows. If "
                "these are other people, fit and score tables whose id column tells them apart."
            )
    training = _training(task, train, dataset, is_needed=bool(calibration or pool))
    split = split_rows(task, dataset, training, options, calibration, pool)
    check_groups_are_known(task, methods, split.scored)
    if not saved:
        check_fitting_rows(task, options, methods, split.fitting)
        _check_parts(task, options, parts, split.fitting.pool)
    if training and (count := len(training.rows) - len(split.rest)):
        log.info("Training rows that are left out because they equal scored rows: %d.", count)
    if (count := len(split.scored)) < (options.rows or 0):
        log.warning("%d rows were asked for, and there are only %d.", options.rows, count)
    flipped = shuffled(split.scored, options.seed)[: _flip_rows(task, options, methods)]
    by = groupings(task, dataset, split.scored, options.by)
    return Plan(task, options, methods, dataset, split, training, parts, flipped, saved, asked, by)


def find_methods(task: Task, options: Options, wanted: Sequence[GivenMethod]) -> Methods:
    methods = {name_of(each): find_method(each) for each in wanted}
    if len(methods) < len(wanted):
        raise InputError("Two of the methods have the same name. Give each function its own.")
    for name, method in methods.items():
        method.check(task)
        if options.decode == "free" and method.calibrates:
            raise InputError(f"{name} cuts a margin, and --decode free has none. Leave one out.")
    return methods


def check_groups_are_known(task: Task, methods: Methods, rows: Sequence[Row]) -> None:
    readers = [name for name, method in methods.items() if method.reads_group]
    if task.hidden and readers and (unknown := [row for row in rows if row.group is None]):
        raise InputError(
            f"{readers[0]} decides by each row's group, and {task.group_column!r} gives none for "
            f"{len(unknown):,} of the {len(rows):,} rows. The first is row {unknown[0].number}. "
            "Fill it in, or choose a method that needs no group, such as fair-ccd-scaled."
        )


def _parts(study: Sequence[str], options: Options) -> tuple[str, ...]:
    if not (parts := as_names(study)):
        raise InputError(f"A study needs at least one part of: {', '.join(experiments.PARTS)}.")
    for part in parts:
        check_known("part", part, experiments.PARTS)
    if options.decode == "free":
        raise InputError("The study compares margins, and --decode free has none. Leave it out.")
    return parts


def _wanted_methods(
    task: Task, options: Options, parts: Sequence[str], saved: Fit | None
) -> Sequence[GivenMethod]:
    if parts:
        return list(dict.fromkeys([*experiments.study_methods(task, parts), *options.methods]))
    if options.methods or not saved:
        return options.methods or DEFAULT_METHODS
    for name in filter(own.is_own, saved.states):
        raise InputError(
            f"The saved fit holds your own method {name}, and a file may not choose what code "
            "runs. Name the methods to apply with --methods."
        )
    return list(saved.states)


def _training(task: Task, train: "Data | None", data: Dataset, is_needed: bool) -> Dataset | None:
    """None if it is the scored table itself, whose other rows then serve."""
    source = task.source.train if train is None else train
    try:
        training = None if source is None else load_dataset(task, source)
    except InputError as error:
        if is_needed or train is not None:
            raise
        log.warning("The report has no logistic regression. %s", error)
        return None
    return None if training is None or training.rows == data.rows else training


def _check_parts(task: Task, options: Options, parts: Collection[str], pool: Sequence[Row]) -> None:
    """Refuses a part that cannot be done, and tells of one that will fall short."""
    least = experiments.rows_per_stratum(parts, options.all_sizes)
    if found := shortfall(task, pool, least):
        raise InputError(
            f"The study of templates needs {least} training rows of each group with each label, "
            f"and there are {found}. {MORE_ROWS}, lower study.sets with --size, or leave "
            "templates out of --parts."
        )
    have, asked = len(experiments.wordings(task)) - 1, options.size("study.variants")
    if "stability" in parts and have < asked:
        log.info("Stability tries %d rewordings, not %d. List more in the task file.", have, asked)
    if "stability" in parts and "baselines" not in parts and not options.methods:
        log.info("Without the baselines, stability only rewords templates and reorders nothing.")


def _flip_rows(task: Task, options: Options, methods: Methods) -> int:
    """Twins cost as much as their rows, so by default they come with the methods that calibrate."""
    if options.flip_rows is None:
        calibrates = any(method.calibrates for method in methods.values())
        return _DEFAULT_FLIP_ROWS if calibrates and has_twins(task) else 0
    if options.flip_rows:
        all_group_values(task)
    return options.flip_rows


def adopt_fit(options: Options, saved: Fit, train: "Data | None" = None) -> Options:
    """The options with a saved fit's own settings. Refuses one that says otherwise."""
    for name in ("train", "calibration_rows", "selection_threshold", "layers"):
        if (train if name == "train" else getattr(options, name)) is not None:
            raise InputError(
                f"{flag(name)} only affects fitting, and a saved fit is already made. Leave it "
                "out, or fit again without --fit."
            )
    if options.decode == "free" and saved.threshold != "zero":
        raise InputError("The saved fit cuts a margin, and --decode free has none.")
    settings = ("threshold", "target", "sizes", "choices")
    adopted = replace(options, **{name: getattr(saved, name) for name in settings})
    for name, asked, fitted in (
        ("--threshold", options.threshold, saved.threshold),
        ("--target", options.target, saved.target),
        *((f"--size {name}", value, adopted.size(name)) for name, value in options.sizes.items()),
        *((f"--choice {k}", value, saved.choices.get(k)) for k, value in options.choices.items()),
    ):
        if asked and asked != fitted:
            raise InputError(
                f"The saved fit was made with {name} {fitted}, not {asked}. Leave that option out, "
                "or fit again without --fit."
            )
    return adopted
