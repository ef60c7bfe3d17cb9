"""Every method by its name. base.py says what one is."""

from minimal_ccd.methods import fads, fair_ccd, fcg, fitted, judge, preamble, simple
from minimal_ccd.methods.base import Method

METHODS: dict[str, Method] = {
    "zero-shot": simple.ZERO_SHOT,
    # The paper's method, its ablations and its baselines
    "fair-ccd": fair_ccd.FAIR_CCD,
    "snt-only": fair_ccd.SNT_ONLY,
    "no-bias-contrast": fair_ccd.NO_BIAS_CONTRAST,
    "no-perturbation-reg": fair_ccd.NO_PERTURBATION_REG,
    "fcg": fcg.FCG,
    "fads": fads.FADS,
    "judge": judge.JUDGE,
    "preamble": preamble.PREAMBLE,
    # Beyond the paper
    "group-thresholds": simple.GROUP_THRESHOLDS,
    "counterfactual": simple.COUNTERFACTUAL,
    "unaware": simple.UNAWARE,
    "fair-ccd-fitted": fitted.FAIR_CCD_FITTED,
}
