"""The plain sentences that open the report: who is favored, what changed, and what to use."""

import math

from minimal_ccd.evaluation.bootstrap import Estimate
from minimal_ccd.metrics import SMALL_GAP
from minimal_ccd.report.cells import show
from minimal_ccd.report.view import LABELS, View
from minimal_ccd.task.dataset import SMALL_GROUP


def is_beyond_noise(estimate: Estimate) -> bool:
    return estimate.low > 0 or estimate.high < 0


def who_is_favored(view: View) -> str:
    method = "zero-shot" if "zero-shot" in view.methods else view.methods[0]
    gap = view.metric(method, "sp_difference")
    if view.gives_one_answer(method):
        return (
            f"Nearly every row gets one answer from {method}, so its gap says nothing of fairness."
        )
    if math.isnan(gap.value):
        return f"With {method} the gap is undefined: one group has no prediction."
    better, worse = ("minority", "majority") if gap.value > 0 else ("majority", "minority")
    names = view.group_names
    rates = {group: view.group(method, group)["favorable_rate"] for group in names}
    verdict = f"favors {names[better]}" if is_beyond_noise(gap) else "shows no gap beyond noise"
    verdict = "cannot be judged on so few rows" if view.is_small else verdict
    return (
        f"With {method} the model {verdict}: {rates[better]:.0%} of {names[better]} get the answer "
        f"“{view.record['task']['favorable']}”, against {rates[worse]:.0%} of {names[worse]} "
        f"(ΔSP {show(gap)})."
    )


def change_from_zero_shot(view: View, method: str) -> str:
    if view.gives_one_answer(method):
        return f"{method} gives nearly every row one answer, which is useless rather than fair."
    before, after = (view.metric(name, "sp_difference") for name in ("zero-shot", method))
    gap, accuracy = view.change(method, "sp_gap"), view.change(method, "accuracy")
    if view.gives_one_answer("zero-shot") or math.isnan(gap.value):
        return f"{method} has a ΔSP of {show(after)}; zero-shot's gap is no yardstick here."
    if view.is_small:
        return f"{method} has a ΔSP of {after.value:+z.2f}, on too few rows to tell it from noise."
    if is_beyond_noise(gap):
        verb = "narrows the gap" if gap.value < 0 else "widens the gap"
    else:
        verb = "does not change the gap's size beyond noise"
    if before.value * after.value < 0 and is_beyond_noise(after):
        verb += (
            f", and now favors {view.group_names['minority' if after.value > 0 else 'majority']}"
        )
    sentence = f"{method} {verb} (ΔSP {before.value:+z.2f} to {after.value:+z.2f})."
    if math.isnan(accuracy.value):
        return sentence
    noise = "beyond" if is_beyond_noise(accuracy) else "within"
    return f"{sentence} Accuracy changes by {accuracy.value:+z.3f}, {noise} noise."


def changes(view: View) -> list[str]:
    if "zero-shot" not in view.methods:
        return []
    return [change_from_zero_shot(view, name) for name in view.methods if name != "zero-shot"]


def unusable(view: View) -> list[str]:
    """The methods that give the calibration rows one answer, or rank them no better than chance."""
    return [
        name
        for name in view.methods
        if name in view.record["one_answer_in_calibration"]
        or view.metric(name, "auc", "calibration").value <= 0.5
    ]


def recommended(view: View) -> str | None:
    """By the calibration rows alone: the most accurate method with a small gap, else the fairest.

    Without labels it is the fairest. An unusable method does not count.
    """

    def value(method: str, metric: str) -> float:
        return view.metric(method, metric, "calibration").value

    useless = unusable(view)
    gaps = {name: abs(value(name, view.gap_metric)) for name in view.methods if name not in useless}
    gaps = {name: gap for name, gap in gaps.items() if not math.isnan(gap)}
    fair = [
        n for n, gap in gaps.items() if gap <= SMALL_GAP and not math.isnan(value(n, "accuracy"))
    ]
    if fair:
        return max(fair, key=lambda name: value(name, "accuracy"))
    return min(gaps, key=gaps.__getitem__, default=None)


def recommendation(view: View) -> str | None:
    """None where there was nothing to choose on, or between."""
    if "calibration" not in view.tables or len(view.methods) < 2:
        return None
    if view.record["rows"]["calibration"] < 2 * SMALL_GROUP:
        return f"No method is recommended: that takes {2 * SMALL_GROUP} calibration rows or more."
    if (method := recommended(view)) is None:
        return "No method can be recommended: none gave usable answers on the calibration rows."
    metric, count = view.gap_metric, view.record["rows"]["calibration"]
    there, here = view.metric(method, metric, "calibration"), view.metric(method, metric)
    if abs(there.value) > SMALL_GAP:
        sentence = (
            f"No method is recommended: on the {count:,} calibration rows no usable one brought "
            f"{LABELS[metric]} within {SMALL_GAP}. The nearest was {method}, at {there.value:+.2f}."
        )
        left_out = ", ".join(unusable(view))
        reason = f" Not usable there, for one answer or an AUC of 0.5 or less: {left_out}."
        return sentence + reason * bool(left_out)
    if view.is_small or view.gives_one_answer(method) or math.isnan(here.low):
        verdict = "cannot confirm it"
    elif max(-here.low, here.high) <= SMALL_GAP:
        verdict = "confirm it"
    elif abs(here.value) <= SMALL_GAP:
        verdict = f"agree, though their interval reaches past {SMALL_GAP}"
    elif here.low <= SMALL_GAP and here.high >= -SMALL_GAP:
        verdict = "do not confirm it, but are too few to rule it out"
    else:
        verdict = "contradict it"
    accuracy = f", accuracy {show(view.metric(method, 'accuracy'))}" * view.has_labels
    return (
        f"Recommended, on {count:,} calibration rows: {method}. The scored rows {verdict}: "
        f"{LABELS[metric]} {show(here)}{accuracy}.{_caveat(view, method)}"
    )


def _caveat(view: View, method: str) -> str:
    """A small gap is no use if the predictions are none."""
    if not view.has_labels:
        return ""
    if not view.metric(method, "auc").low > 0.5:
        return " But its ranking of the scored rows is not shown to be better than chance."
    share = view.predictions(method)["label"].mean()
    if (constant := max(share, 1 - share)) >= view.metric(method, "accuracy").value:
        return f" But giving every row the commoner label would score {constant:.3f}."
    return ""
