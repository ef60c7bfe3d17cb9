"""The study's list: which methods each part runs, and which variants of them it adds."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.experiments import interpretations, paper
from minimal_ccd.tabular.experiments.variant import Study, Variant, Variants
from minimal_ccd.tabular.methods import DEFAULT_METHODS, METHODS
from minimal_ccd.tabular.methods.base import Size
from minimal_ccd.tabular.task.task import Task

log = logging.getLogger(__name__)


class Part(NamedTuple):
    methods: tuple[str, ...] = ()
    variants: Callable[[Study], Variants] = lambda _: iter(())


PARTS = {
    "methods": Part(("snt-only", "no-bias-contrast", "no-perturbation-reg")),
    "baselines": Part(("fcg", "fads", "judge", "preamble")),
    "templates": Part(variants=paper.templates),
    "layers": Part(variants=paper.start_layers),
    "fixed-alpha": Part(variants=paper.fixed_alphas),
    "stability": Part(variants=paper.stability),
    "choices": Part(variants=interpretations.variants),
}
DEFAULT_PARTS = tuple(name for name in PARTS if name != "choices")  # The paper's own.
SIZES = {"study.sets": Size(5), "study.variants": Size(4)}


def study_methods(task: Task, parts: Sequence[str]) -> Iterator[str]:
    """A method that cannot serve the task is left out, with a note."""
    yield from DEFAULT_METHODS
    for name in (name for part in parts for name in PARTS[part].methods):
        try:
            METHODS[name].check(task)
        except InputError as error:
            log.info("%s is left out of the study. %s", name, error)
        else:
            yield name


def variants(parts: Collection[str], study: Study) -> Variants:
    for name, part in PARTS.items():
        if name in parts:
            yield from part.variants(study)
    for name, method in study.methods.items():
        for strength, state in method.sweep(study.states[name]).items():
            scorer = replace(method.scorer(study.settings, state), refit=None)  # It is given here.
            yield Variant("strength", name, strength), scorer
