"""The registry: every method by its name. base.py says what a method is."""

from typing import Any

from minimal_ccd.ask.arguments import Method as Function
from minimal_ccd.load.errors import check_known
from minimal_ccd.tabular.methods import (
    counterfactual,
    fair_ccd,
    fitted,
    group_thresholds,
    own,
    scaled,
    unaware,
    zero_shot,
)
from minimal_ccd.tabular.methods.base import Method
from minimal_ccd.tabular.methods.baselines import fads, fcg, judge, preamble

METHODS: dict[str, Method[Any]] = {
    "zero-shot": zero_shot.METHOD,
    # The paper's method, its ablations and its baselines
    "fair-ccd": fair_ccd.METHOD,
    "snt-only": fair_ccd.SNT_ONLY,
    "no-bias-contrast": fair_ccd.NO_BIAS_CONTRAST,
    "no-perturbation-reg": fair_ccd.NO_PERTURBATION_REG,
    "fcg": fcg.METHOD,
    "fads": fads.METHOD,
    "judge": judge.METHOD,
    "preamble": preamble.METHOD,
    # Beyond the paper
    "group-thresholds": group_thresholds.METHOD,
    "counterfactual": counterfactual.METHOD,
    "unaware": unaware.METHOD,
    "fair-ccd-fitted": fitted.METHOD,
    "fair-ccd-scaled": scaled.METHOD,
}
UNMITIGATED, PAPER = DEFAULT_METHODS = ("zero-shot", "fair-ccd")
REFERENCES = (UNMITIGATED, "group-thresholds")  # What every other method is compared with.

GivenMethod = str | Function  # A name of ours, `module:function`, or the function itself.


def name_of(given: GivenMethod) -> str:
    return given if isinstance(given, str) else own.name_of(given)


def find_method(given: GivenMethod) -> Method[Any]:
    """Imports a user's function if need be."""
    if not isinstance(given, str):
        return own.method(given)
    if own.is_own(given):
        return own.method(own.load(given))
    check_known("method", given, METHODS)
    return METHODS[given]


def describe(name: str) -> Method[Any]:
    """For a name that was read from a file. It never imports a user's code."""
    return own.NOT_IMPORTED if own.is_own(name) else find_method(name)
