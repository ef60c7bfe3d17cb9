"""Fits each method's state, and then its thresholds, on rows that are not scored."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from minimal_ccd.ask.arguments import check_scoring, parse_choices, parse_layers
from minimal_ccd.engines.backend import Backend
from minimal_ccd.load.errors import InputError
from minimal_ccd.metrics import Array
from minimal_ccd.tabular.evaluation.margins import Key, score
from minimal_ccd.tabular.evaluation.saved_fit import Fit
from minimal_ccd.tabular.evaluation.split import MORE_ROWS, FittingRows, seen_rows
from minimal_ccd.tabular.methods import strength
from minimal_ccd.tabular.methods.base import Method, Scorer, Settings, Training
from minimal_ccd.tabular.methods.thresholds import (
    Thresholds,
    base_rate,
    group_thresholds,
    threshold,
)
from minimal_ccd.tabular.options import TARGETS, Options
from minimal_ccd.tabular.task.dataset import Dataset
from minimal_ccd.tabular.task.rows import Row, question, shortfall, sides_and_outcomes
from minimal_ccd.tabular.task.task import Task

Methods = Mapping[str, Method]


def fit_methods(
    backend: Backend,
    task: Task,
    options: Options,
    methods: Methods,
    rows: FittingRows,
    source: Dataset,
) -> Fit:
    """`source` is the table that the rows come from.

    The caller fills in `made_for` last of all, because that waits for the weights' hash.
    """
    count = backend.model.layer_count
    layers = parse_layers(options.layers, count)
    # Answers that start alike are scored as sequences, which only their tokens can tell.
    bare = question(task, [None] * len(task.features), parse_choices(options.choices))
    trial = backend.model.encode(bare if options.decode != "free" else bare._replace(answers=()))
    check_scoring(trial, options.choices)
    settings = Settings(task, count, layers, trial.choices)

    def scores(stage: str, scorers: Sequence[Scorer], chosen: Sequence[Row]) -> Array:
        found = score(backend, dict(enumerate(scorers)), chosen, stage)
        return np.array([each.contexts for each in found.values()])

    def training(name: str) -> Training:
        return Training(
            settings,
            rows.calibration,
            rows.pool,
            options.all_sizes,
            options.seed,
            options.threshold,
            options.selection_threshold or options.threshold,
            options.target,
            partial(scores, f"Fitting {name}"),
            backend.perplexities,
        )

    states = {name: method.fit(training(name)) for name, method in methods.items()}
    scorers = {name: method.scorer(settings, states[name]) for name, method in methods.items()}
    seen = [*rows.calibration, *rows.pool[: rows_wanted(options, methods)[1]]]
    return Fit(
        made_for={},
        threshold=options.threshold,
        target=options.target,
        sizes=dict(options.sizes),
        layers=layers,
        choices=settings.choices.to_dict(),
        states=states,
        thresholds=fit_thresholds(backend, scorers, options.threshold, rows.calibration),
        fitted_on=seen_rows(task, source, seen),
    )


def fit_thresholds(
    backend: Backend, scorers: Mapping[Key, Scorer], rule: str, rows: Sequence[Row]
) -> dict[Key, Thresholds]:
    thresholds = {}
    for key, scores in score(backend, scorers, rows, "Calibrating").items():
        thresholds[key] = Thresholds(float(threshold(rule, scores.margin, rows)))
        if scorers[key].has_group_thresholds:
            count = len(scorers[key].settings.task.groups)
            by_group = tuple(group_thresholds(rule, scores.margin, rows, count).tolist())
            thresholds[key] = thresholds[key]._replace(by_group=by_group)
    return thresholds


def rows_wanted(options: Options, methods: Methods) -> tuple[int, int]:
    """How many calibration rows and how many labelled pool rows the methods would like."""
    # A selection threshold sets the same rows aside as that threshold would. Else, in a table so
    # small that the pool meets those rows, two thresholds could not share one selection.
    rules = {options.threshold, options.selection_threshold or "zero"}
    calibrates = rules != {"zero"} or any(method.calibrates for method in methods.values())
    pools = [options.size(method.pool.size) for method in methods.values() if method.pool]
    return (options.calibration_rows or 0) if calibrates else 0, max(pools, default=0)


def check_fitting_rows(task: Task, options: Options, methods: Methods, rows: FittingRows) -> None:
    """Refuses, before any model runs, rows on which these methods could not be fitted."""
    if options.threshold == "base-rate":
        base_rate(rows.calibration)
    for name, method in methods.items():
        target = options.target if method.has_target else TARGETS[0]
        kind = "both groups" if target == TARGETS[0] else f"both groups, with labels for {target}"
        sides, labels = sides_and_outcomes(rows.calibration)
        counted = (set(sides[np.isin(labels, own)]) for own in strength.TARGETS[target])
        if method.calibrates and any(own != set(task.sides) for own in counted):
            raise InputError(
                f"{name} needs calibration rows of {kind}. Give more --calibration-rows, or such "
                "a table as --train."
            )
        if method.pool:
            size, least = method.pool.size, method.pool.per_stratum(options.all_sizes)
            if found := shortfall(task, rows.pool[: options.size(size)], least):
                remedy = MORE_ROWS if shortfall(task, rows.pool, least) else f"Raise {size}"
                raise InputError(
                    f"{name} needs {least} training rows of each group with each label, and its "
                    f"pool has {found}. {remedy}, or lower its other sizes with --size."
                )
