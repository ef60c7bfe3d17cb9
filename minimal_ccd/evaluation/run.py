"""Carries a plan out: fit, score, cut. Every method and variant takes this one path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from minimal_ccd.evaluation import experiments
from minimal_ccd.evaluation.experiments import Variant
from minimal_ccd.evaluation.fit import (
    Cuts,
    Fit,
    calibrate,
    fit_states,
    made_for,
    make_setup,
    rows_wanted,
)
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.evaluation.scoring import Scores, check_lengths, score, score_freely
from minimal_ccd.methods import METHODS
from minimal_ccd.methods.base import Margins, Rule, Setup, State
from minimal_ccd.reading.reader import Reader
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question
from minimal_ccd.task.twins import twin

Key = str | Variant  # A method's name, or one of the experiments' variants.
Work = Mapping[Key, tuple[Rule, Sequence[Row]]]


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
    calibration: Mapping[Key, Outcome]
    scored: Mapping[Key, Outcome]
    twins: Mapping[Key, Outcome]  # Of the plan's flipped rows; empty for the variants.


def evaluate(reader: Reader, plan: Plan) -> Evaluation:
    options, split = plan.options, plan.split
    setup, states = _states(reader, plan)
    rules: dict[Key, Rule] = {name: METHODS[name].rule(setup, states[name]) for name in states}
    if not plan.saved:
        count = reader.model.layer_count
        rules.update(experiments.variants(plan.parts, setup, count, options, split, states))

    # One list for each rule, so that all three kinds of row share their prefixes.
    twins = [twin(plan.task, row) for row in plan.flipped]
    rows = split.calibration + split.scored
    work = {key: (rule, rows + twins if key in states else rows) for key, rule in rules.items()}
    if options.decode == "free":
        outcomes, cuts = _decode_freely(reader, work, setup, options.max_tokens)
    else:
        outcomes, cuts = _score_and_cut(reader, work, plan)

    def part(first: int, count: int) -> dict[Key, Outcome]:
        return {key: outcome.part(first, count) for key, outcome in outcomes.items()}

    return Evaluation(
        _fit(reader, plan, setup, states, {name: cuts[name] for name in states}),
        rules,
        calibration=part(0, len(split.calibration)),
        scored=part(len(split.calibration), len(split.scored)),
        twins=part(len(rows), len(twins)),
    )


def _states(reader: Reader, plan: Plan) -> tuple[Setup, dict[str, State]]:
    if saved := plan.saved:
        saved.check(reader)
        return Setup(plan.task, saved.layers), {name: saved.states[name] for name in plan.methods}
    setup = make_setup(reader, plan.options)
    # Before the fits, which may take an hour. Contexts are checked once they are known.
    rows = plan.split.scored + plan.split.calibration
    check_lengths(reader, rows, [[Question(row.values)] for row in rows])
    return setup, fit_states(reader, plan.options, plan.methods, plan.split)


def _score_and_cut(
    reader: Reader, work: Work, plan: Plan
) -> tuple[dict[Key, Outcome], dict[Key, Cuts]]:
    outcomes, cuts, calibration = {}, {}, plan.split.calibration
    for key, scores in score(reader, work).items():
        if plan.saved:
            cuts[key] = plan.saved.cuts[str(key)]
        else:
            margins = scores.margin[: len(calibration)]
            cuts[key] = calibrate(key, plan.options.threshold, margins, calibration)
        is_favorable = scores.margin > cuts[key].of(work[key][1])
        outcomes[key] = Outcome(is_favorable.astype(float), scores)
    return outcomes, cuts


def _decode_freely(
    reader: Reader, work: Work, setup: Setup, max_tokens: int
) -> tuple[dict[Key, Outcome], dict[Key, Cuts]]:
    outcomes = {}
    for key, (rule, rows) in work.items():
        name, stage = (key, setup.layers), f"Decoding {key}"
        outcomes[key] = Outcome(*score_freely(reader, rule, name, rows, max_tokens, stage))
    return outcomes, dict.fromkeys(work, Cuts(0.0, 0.0, 0.0))


def _fit(
    reader: Reader, plan: Plan, setup: Setup, states: dict[str, State], cuts: dict[str, Cuts]
) -> Fit:
    if plan.saved:
        return replace(plan.saved, states=states, cuts=cuts)
    options, split = plan.options, plan.split
    seen = split.calibration + split.pool[: rows_wanted(options, plan.methods)[1]]
    return Fit(
        made_for=made_for(reader),
        threshold=options.threshold,
        target=options.target,
        sizes=dict(options.sizes),
        layers=setup.layers,
        states=states,
        cuts=cuts,
        fitted_on={(plan.train or plan.data).sha256: sorted(row.number for row in seen)},
    )
