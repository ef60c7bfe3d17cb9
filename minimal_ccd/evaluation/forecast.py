"""How many model calls a study will make and how long they will take, told before it starts."""

import logging
import time
from itertools import cycle, islice

from minimal_ccd.engine import Query
from minimal_ccd.evaluation import experiments
from minimal_ccd.evaluation.fit import make_setup
from minimal_ccd.evaluation.plan import Plan
from minimal_ccd.methods import METHODS, examples
from minimal_ccd.methods.base import Rule, State
from minimal_ccd.model.device import enough_memory
from minimal_ccd.reading.reader import ENGINES, Reader
from minimal_ccd.task.prompt import Question, demonstrations
from minimal_ccd.task.twins import twin

log = logging.getLogger(__name__)

_PROBE_ROWS = 12


def announce(reader: Reader, plan: Plan) -> None:
    known, adaptive, tokens = forecast(reader, plan)
    if not known and not adaptive:
        log.info("Every model call of the study is already stored.")
        return
    minutes = tokens * _seconds_per_token(reader, plan) / reader.team.size / 60
    log.info(
        "The study needs %s model calls that are not yet stored%s. That takes about %s%s. "
        "It can be stopped, and the same command goes on from there.",
        f"{known:,}",
        f", and up to about {adaptive:,} for the methods that fit" if adaptive else "",
        f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, round(minutes))} min",
        ", or less if their calls are stored too" if adaptive else "",
    )


def forecast(reader: Reader, plan: Plan) -> tuple[int, int, float]:
    """The calls known to be missing, those that depend on fits, and the tokens of both."""
    options, split, setup = plan.options, plan.split, make_setup(reader, plan.options)
    rows = split.calibration + split.scored
    with_twins = rows + [twin(plan.task, row) for row in plan.flipped]
    fitting = [name for name in plan.methods if METHODS[name].fit_calls(options)]
    # Any examples serve to count the orders in which the study will show them.
    stand_ins: dict[str, State] = {
        name: {"examples": examples.save_rows(split.pool[: options.size(f"{name}.shots")])}
        for name in fitting
        if METHODS[name].rule is examples.saved_examples
    }
    variants = dict(
        experiments.variants(plan.parts, setup, reader.model.layer_count, options, split, stand_ins)
    )
    reordered = [v for v in variants if v.series in stand_ins]
    work: list[tuple[Rule, bool]] = [(r, False) for v, r in variants.items() if v not in reordered]
    work += [(METHODS[name].rule(setup, {}), True) for name in plan.methods if name not in fitting]
    known, tokens = reader.pending(
        question
        for rule, has_twins in work
        for row in (with_twins if has_twins else rows)
        for question in rule.questions(row)
    )

    adaptive = sum(METHODS[name].fit_calls(options) + len(with_twins) for name in fitting)
    adaptive += len(rows) * sum(variant.setting > 0 for variant in reordered)
    unseen = reader.pending(Question(row.values, "?") for row in rows)
    per_call = unseen[1] / unseen[0]
    if "fads" in fitting:  # Its demonstrations differ from row to row, so few are shared.
        shown = demonstrations(plan.task, islice(cycle(rows), options.size("fads.shots")))
        tokens += len(with_twins) * len(reader.model.tokenizer.vocabulary.encode(shown))
    return known, adaptive, tokens + adaptive * per_call


def _seconds_per_token(reader: Reader, plan: Plan) -> float:
    """Timed on prompts that share nothing, so that every token is computed."""
    prompt = reader.prompt(Question(plan.split.scored[0].values))
    ids = prompt.token_ids[-48:]
    queries = [Query((first, *ids), prompt.answer_tokens) for first in range(_PROBE_ROWS)]
    transformer, engine = reader.model.transformer, ENGINES[reader.engine]
    with enough_memory(transformer.device):
        list(engine(transformer, queries[:1]))  # Brings the weights into memory.
        start = time.perf_counter()
        list(engine(transformer, queries))
    return (time.perf_counter() - start) / (_PROBE_ROWS * (len(ids) + 1))
