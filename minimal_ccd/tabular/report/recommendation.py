"""Which method to use, if any. The calibration rows choose one, and the scored rows test it."""

import math

from minimal_ccd.metrics import SMALL_GAP
from minimal_ccd.tabular.methods import describe
from minimal_ccd.tabular.report.cells import show
from minimal_ccd.tabular.report.impact import judged
from minimal_ccd.tabular.report.view import LABELS, View
from minimal_ccd.tabular.task.dataset import SMALL_GROUP

LEAST_CALIBRATION_ROWS = 2 * SMALL_GROUP
WIDEST_GAP = 2 * SMALL_GAP  # A recommended method's whole interval lies within this.


def recommendation(view: View) -> str | None:
    """None where there was nothing to choose on, or between."""
    if "calibration" not in view.tables or len(view.methods) < 2:
        return None
    metric, count = view.gap_metric, view.record["rows"]["calibration"]
    if count < LEAST_CALIBRATION_ROWS:
        return f"No method is recommended: that takes {LEAST_CALIBRATION_ROWS} calibration rows."
    if (method := candidate(view)) is None:
        return "No method is recommended: none gave usable answers on the calibration rows."
    if abs(gap := view.metric(method, metric, "calibration").value) > SMALL_GAP:
        sentence = (
            f"No method is recommended: on the {count:,} calibration rows no usable one brought "
            f"{LABELS[metric]} within {SMALL_GAP}. The nearest was {method}, at {gap:+.2f}."
        )
        if left_out := ", ".join(unusable(view)):
            sentence += f" These gave one answer there, or had an AUC of 0.5 or less: {left_out}."
        return sentence
    if objection := _objection(view, method):
        return (
            f"No method is recommended. {method} did best on the {count:,} calibration rows, but "
            f"{objection}"
        )
    sentences = [
        f"Recommended, on {count:,} calibration rows: {method}.",
        f"On the scored rows its {LABELS[metric]} is {show(view.metric(method, metric))}.",
    ]
    if view.has_labels:
        sentences.append(f"Its accuracy is {show(view.metric(method, 'accuracy'))}.")
    if describe(method).reads_group:
        sentences.append("It reads each person's group to decide, which some laws forbid.")
    return " ".join(sentences)


def unusable(view: View) -> list[str]:
    """The methods that give the calibration rows one answer, or rank them no better than chance."""
    return [
        name
        for name in view.methods
        if name in view.record["one_answer_in_calibration"]
        or view.metric(name, "auc", "calibration").value <= 0.5
    ]


def candidate(view: View) -> str | None:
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


def _objection(view: View, method: str) -> str | None:
    """What the scored rows hold against a method, as the end of a sentence."""
    gap, name = view.metric(method, view.gap_metric), LABELS[view.gap_metric]
    accuracy, auc = view.metric(method, "accuracy"), view.metric(method, "auc")
    if view.gives_one_answer(method):
        return "it gives nearly every scored row one answer."
    if view.is_small(view.gap_metric) or math.isnan(gap.low):
        rows = "rows" if view.gap_metric.startswith("sp") else "favorable labels"
        return f"the scored rows are too few to test it. Each group needs {SMALL_GROUP} {rows}."
    if gap.low > SMALL_GAP or gap.high < -SMALL_GAP:
        return f"on the scored rows its {name} is {show(gap)}."
    large = judged(view, method)
    spread = large[-1].rate.value - large[0].rate.value if len(large) > 2 else 0
    if view.gap_metric.startswith("sp") and spread > WIDEST_GAP:
        low, high = (f"{line.rate.value:.0%} ({line.group})" for line in (large[0], large[-1]))
        return f"on the scored rows its selection rates still run from {low} to {high}."
    if accuracy.low <= view.constant_accuracy:
        return (
            f"its accuracy on the scored rows, {show(accuracy)}, does not clearly beat giving "
            f"every row the commonest label ({view.constant_accuracy:.3f})."
        )
    if auc.low <= 0.5:
        return f"it ranks the scored rows no better than chance, within noise (AUC {show(auc)})."
    if max(-gap.low, gap.high) > WIDEST_GAP:
        # An interval narrows with the square root of the number of rows.
        times = math.ceil(((gap.high - gap.low) / 2 / SMALL_GAP) ** 2)
        scored, calibration = (times * view.record["rows"][k] for k in ("scored", "calibration"))
        return (
            f"there are too few rows to confirm it: its {name} is {show(gap)}. Measuring that to "
            f"±{SMALL_GAP} would take about {scored:,} scored and {calibration:,} calibration rows."
        )
    return None
