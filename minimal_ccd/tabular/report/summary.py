"""The plain sentences that open the report: who is favored, and what each method changed.

Where an interval holds zero, they claim that an effect is small only if its whole interval is.
"""

import math

from minimal_ccd.errors import printable
from minimal_ccd.metrics import SMALL_GAP
from minimal_ccd.tabular.evaluation.result import Result
from minimal_ccd.tabular.evaluation.small_counts import Estimate
from minimal_ccd.tabular.methods import UNMITIGATED
from minimal_ccd.tabular.report import impact
from minimal_ccd.tabular.report.cells import show
from minimal_ccd.tabular.report.view import View

WIDEST_GAP = 2 * SMALL_GAP
_RATES = {"sp": "selection rates", "eo": "true positive rates", "fp": "false positive rates"}


def is_beyond_noise(estimate: Estimate) -> bool:
    return estimate.low > 0 or estimate.high < 0


def is_surely_small(estimate: Estimate) -> bool:
    return estimate.low >= -WIDEST_GAP and estimate.high <= WIDEST_GAP


def outline(result: Result) -> str:
    """Its `repr`."""
    view = View(result)
    lines = (
        f"Result of {view.title}",
        who_is_favored(view),
        f"Methods: {', '.join(view.methods)}. Warnings: {len(result.warnings)}.",
        f"Tables: {', '.join(result.tables)}.",
    )
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def who_is_favored(view: View) -> str:
    """The gap between the sides leads only if there is one, since groups may cancel out."""
    method = UNMITIGATED if UNMITIGATED in view.methods else view.methods[0]
    sides, groups = [_between_sides(view, method)], impact.sentences(view, method)
    leads = is_beyond_noise(view.metric(method, "sp_difference"))
    return " ".join(sides + groups if leads else groups + sides)


def _has_no_gap(view: View, method: str) -> bool:
    """One answer for nearly everyone excuses no gap that the other rows still show."""
    gap = view.metric(method, "sp_difference")
    return math.isnan(gap.value) or (view.gives_one_answer(method) and not is_beyond_noise(gap))


def _between_sides(view: View, method: str) -> str:
    gap = view.metric(method, "sp_difference")
    if math.isnan(gap.value):
        return _undefined(method)
    if _has_no_gap(view, method):
        return (
            f"Nearly every row gets one answer from {method}, so its gap says nothing of fairness."
        )
    better, worse = ("minority", "majority") if gap.value > 0 else ("majority", "minority")
    names = view.side_names
    rates = {side: view.group(method, side)["favorable_rate"] for side in names}
    if view.is_small():
        verdict = "cannot be judged on so few rows"
    elif is_beyond_noise(gap):
        verdict = f"favors {names[better]}"
    elif is_surely_small(gap):
        verdict = "shows no gap beyond noise"
    else:
        verdict = "is scored on too few rows to tell whether it has a gap"
    return (
        f"With {method} the model {verdict}: {rates[better]:.0%} of {names[better]} get the answer "
        f"“{view.record['task']['favorable']}”, against {rates[worse]:.0%} of {names[worse]} "
        f"(ΔSP {show(gap)}{view.scope})."
    )


def _undefined(method: str) -> str:
    return f"With {method} the gap is undefined, because one group has no prediction."


def changes(view: View) -> list[str]:
    """One paragraph for each method that `who_is_favored` leaves out."""
    has_reference = UNMITIGATED in view.methods
    first, tell = (UNMITIGATED, change) if has_reference else (view.methods[0], _between_sides)
    return [
        " ".join([tell(view, name), *impact.sentences(view, name)])
        for name in view.methods
        if name != first
    ]


def change(view: View, method: str) -> str:
    """From the model without mitigation."""
    before, after = (view.metric(name, "sp_difference") for name in (UNMITIGATED, method))
    if math.isnan(after.value):
        return _undefined(method)
    own, gap = f"ΔSP of {show(after)}{view.scope}", view.change(method, "sp_gap")
    if view.gives_one_answer(method):
        return (
            f"{method} gives nearly every row one answer, which is useless rather than fair. "
            f"It has a {own}."
        )
    if view.is_small():
        return f"{method} has a {own}, on too few rows to judge."
    if _has_no_gap(view, UNMITIGATED):
        opening = f"{method} has a {own}. {UNMITIGATED} has no gap to compare it with."
    else:
        if is_beyond_noise(gap):
            verb = "narrows the gap" if gap.value < 0 else "widens the gap"
        elif is_surely_small(gap):
            verb = f"changes the gap's size by {WIDEST_GAP} at most"
        else:
            verb = "is scored on too few rows to tell whether it narrows or widens the gap"
        if before.value * after.value < 0 and is_beyond_noise(after):
            side = "minority" if after.value > 0 else "majority"
            verb += f", and now favors {view.side_names[side]}"
        opening = f"{method} {verb} (ΔSP {before.value:+z.2f} to {after.value:+z.2f}{view.scope})."
    return " ".join([opening, *grown_gaps(view, method, "eo", "fp"), *_cost(view, method)])


def grown_gaps(view: View, method: str, *gaps: str) -> list[str]:
    """Closing one gap often opens another."""
    return [
        f"It widens the gap in {_RATES[gap]} by {show(growth)}{view.scope}."
        for gap in gaps
        if (growth := view.change(method, f"{gap}_gap")).low > 0
    ]


def poor_ranking(auc: Estimate) -> str | None:
    """As the end of a sentence. None if the AUC is above a half, beyond noise."""
    if auc.low > 0.5:
        return None
    if auc.high < 0.5:
        return f"it ranks rows worse than chance (AUC {show(auc)})."
    if auc.high <= 0.5 + WIDEST_GAP:
        return f"it ranks rows no better than chance, within noise (AUC {show(auc)})."
    return f"the rows are too few to tell whether it ranks better than chance (AUC {show(auc)})."


def _cost(view: View, method: str) -> list[str]:
    """A narrow gap is worth nothing if the predictions have become noise."""
    accuracy, auc = view.change(method, "accuracy"), view.metric(method, "auc")
    if math.isnan(accuracy.value):
        return []
    noise = "beyond" if is_beyond_noise(accuracy) else "within"
    sentences = [f"Accuracy changes by {accuracy.value:+z.3f}, {noise} noise."]
    was = view.metric(UNMITIGATED, "auc").value
    if not math.isnan(auc.value) and (poor := poor_ranking(auc)):
        sentences.append(f"But {poor} The AUC of {UNMITIGATED} is {was:.2f}.")
    elif view.change(method, "auc").high < 0:
        sentences.append(f"AUC falls from {was:.2f} to {auc.value:.2f}.")
    return sentences
