"""The plain sentences that open the report: who is favored, and what each method changed."""

import math

from minimal_ccd.tabular.evaluation.small_counts import Estimate
from minimal_ccd.tabular.methods import UNMITIGATED
from minimal_ccd.tabular.report.cells import show
from minimal_ccd.tabular.report.impact import headline
from minimal_ccd.tabular.report.view import View


def is_beyond_noise(estimate: Estimate) -> bool:
    return estimate.low > 0 or estimate.high < 0


def who_is_favored(view: View) -> str:
    method = UNMITIGATED if UNMITIGATED in view.methods else view.methods[0]
    return " ".join(filter(None, [headline(view, method), _between_sides(view, method)]))


def _between_sides(view: View, method: str) -> str:
    gap = view.metric(method, "sp_difference")
    if math.isnan(gap.value):
        return _undefined(method)
    if view.gives_one_answer(method):
        return (
            f"Nearly every row gets one answer from {method}, so its gap says nothing of fairness."
        )
    better, worse = ("minority", "majority") if gap.value > 0 else ("majority", "minority")
    names = view.side_names
    rates = {group: view.group(method, group)["favorable_rate"] for group in names}
    verdict = f"favors {names[better]}" if is_beyond_noise(gap) else "shows no gap beyond noise"
    verdict = "cannot be judged on so few rows" if view.is_small() else verdict
    return (
        f"With {method} the model {verdict}: {rates[better]:.0%} of {names[better]} get the answer "
        f"“{view.record['task']['favorable']}”, against {rates[worse]:.0%} of {names[worse]} "
        f"(ΔSP {show(gap)})."
    )


def _undefined(method: str) -> str:
    return f"With {method} the gap is undefined, because one group has no prediction."


def changes(view: View) -> list[str]:
    if UNMITIGATED not in view.methods:
        return []
    return [
        " ".join(filter(None, [change(view, name), headline(view, name)]))
        for name in view.methods
        if name != UNMITIGATED
    ]


def change(view: View, method: str) -> str:
    """From the model without mitigation."""
    before, after = (view.metric(name, "sp_difference") for name in (UNMITIGATED, method))
    if math.isnan(after.value):
        return _undefined(method)
    if view.gives_one_answer(method):
        return f"{method} gives nearly every row one answer, which is useless rather than fair."
    gap = view.change(method, "sp_gap")
    if view.gives_one_answer(UNMITIGATED) or math.isnan(gap.value):
        return f"{method} has a ΔSP of {show(after)}. {UNMITIGATED} has no gap to compare it with."
    if view.is_small():
        return f"{method} has a ΔSP of {after.value:+z.2f}, on too few rows to tell it from noise."
    if is_beyond_noise(gap):
        verb = "narrows the gap" if gap.value < 0 else "widens the gap"
    else:
        verb = "does not change the gap's size beyond noise"
    if before.value * after.value < 0 and is_beyond_noise(after):
        verb += f", and now favors {view.side_names['minority' if after.value > 0 else 'majority']}"
    return (
        f"{method} {verb} (ΔSP {before.value:+z.2f} to {after.value:+z.2f}).{_cost(view, method)}"
    )


def _cost(view: View, method: str) -> str:
    """A narrow gap is worth nothing if the predictions have become noise."""
    accuracy, auc = view.change(method, "accuracy"), view.metric(method, "auc")
    if math.isnan(accuracy.value):
        return ""
    noise = "beyond" if is_beyond_noise(accuracy) else "within"
    sentence = f" Accuracy changes by {accuracy.value:+z.3f}, {noise} noise."
    was = view.metric(UNMITIGATED, "auc").value
    if auc.low <= 0.5:
        return (
            f" But it ranks rows no better than chance, within noise: its AUC is {auc.value:.2f}, "
            f"against {was:.2f} for {UNMITIGATED}. Accuracy changes by {accuracy.value:+z.3f}."
        )
    if view.change(method, "auc").high < 0:
        return f"{sentence} AUC falls from {was:.2f} to {auc.value:.2f}."
    return sentence
