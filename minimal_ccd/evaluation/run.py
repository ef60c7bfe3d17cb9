"""Carries a plan out: fit, score, cut. Every method and variant takes this one path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from minimal_ccd.evaluation import experiments
from minimal_ccd.evaluation.experiments import Variant
from minimal_ccd.evaluation.fit import (
    Cuts,
    Fit,
    calibrate,
    fit_states,
    made_for,
    make_rules,
    make_setup,
)
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.evaluation.scoring import Scores, check_lengths, score, score_freely
from minimal_ccd.methods.base import Margins, Rule, Setup
from minimal_ccd.reading.reader import Reader
from minimal_ccd.tasks.dataset import Row
from minimal_ccd.tasks.prompt import Question
from minimal_ccd.tasks.twins import twin

Key = str | Variant  # A method's name, or one of the experiments' variants.


@dataclass(frozen=True)
class Outcome:
    """Predictions are 1, 0, or NaN for a free answer that could not be parsed."""

    predictions: Margins
    scores: Scores

    def part(self, first: int, count: int) -> "Outcome":
        return Outcome(self.predictions[first : first + count], self.scores.part(first, count))


@dataclass(frozen=True)
class Evaluation:
    fit: Fit
    rules: Mapping[Key, Rule]
    scored: dict[Key, Outcome] = field(default_factory=dict)
    calibration: dict[Key, Outcome] = field(default_factory=dict)
    twins: dict[Key, Outcome] = field(default_factory=dict)  # Of the plan's flipped rows.


def evaluate(reader: Reader, plan: Plan) -> Evaluation:
    options, split, saved = plan.options, plan.split, plan.saved
    calibration = split.calibration
    if saved:
        saved.check(reader)
        setup = Setup(plan.task, saved.layers)
        states = {name: saved.states[name] for name in plan.methods}
        rules: dict[Key, Rule] = dict(make_rules(setup, states).items())
    else:
        setup = make_setup(reader, options)
        _refuse_long_rows(reader, [*split.scored, *calibration])
        states = fit_states(reader, options, plan.methods, split)
        rules = dict(make_rules(setup, states).items())
        rules.update(
            experiments.variants(
                plan.parts, setup, reader.model.layer_count, options, split, states
            )
        )

    # One list for each rule, so that all three kinds of row share their prefixes.
    twins = [twin(plan.task, row) for row in plan.flipped]
    rows = {key: calibration + split.scored + twins * isinstance(key, str) for key in rules}
    outcomes: dict[Key, Outcome] = {}
    cuts: dict[Key, Cuts] = {}
    if options.decode == "free":
        for key, rule in rules.items():
            name, stage = (key, setup.layers), f"Decoding {key}"
            outcomes[key] = Outcome(
                *score_freely(reader, rule, name, rows[key], options.max_tokens, stage)
            )
            cuts[key] = Cuts(0.0, 0.0, 0.0)
    else:
        for key, scores in score(reader, {key: (rules[key], rows[key]) for key in rules}).items():
            margins = scores.margin[: len(calibration)]
            cuts[key] = (
                saved.cuts[str(key)]
                if saved
                else calibrate(key, options.threshold, margins, calibration)
            )
            outcomes[key] = Outcome(
                (scores.margin > cuts[key].of(rows[key])).astype(np.float64), scores
            )

    threshold = saved.threshold if saved else options.threshold
    fit = Fit(
        made_for(reader), threshold, setup.layers, states, {name: cuts[name] for name in states}
    )
    evaluation = Evaluation(fit, rules)
    for key, outcome in outcomes.items():
        evaluation.calibration[key] = outcome.part(0, len(calibration))
        evaluation.scored[key] = outcome.part(len(calibration), len(split.scored))
        evaluation.twins[key] = outcome.part(len(calibration) + len(split.scored), len(twins))
    return evaluation


def _refuse_long_rows(reader: Reader, rows: Sequence[Row]) -> None:
    """Before the fits, which may take an hour. Contexts are checked once they are known."""
    check_lengths(reader, rows, [[Question(row.values)] for row in rows])
