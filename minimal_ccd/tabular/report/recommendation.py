"""Which method to use, if any. The calibration rows choose one, and the scored rows test it."""

import math

from minimal_ccd.metrics import SMALL_GAP
from minimal_ccd.tabular.evaluation.group_rates import FALSE_POSITIVE, TRUE_POSITIVE, WEIGHTED
from minimal_ccd.tabular.evaluation.intervals import GAPS
from minimal_ccd.tabular.methods import describe
from minimal_ccd.tabular.report import impact, interpretations, summary
from minimal_ccd.tabular.report.cells import show
from minimal_ccd.tabular.report.view import LABELS, ODDS, View
from minimal_ccd.tabular.task.dataset import SMALL_GROUP

LEAST_CALIBRATION_ROWS = 2 * SMALL_GROUP
# The rates that each target would have alike in all groups.
_TARGETED = {
    "sp_difference": [WEIGHTED],
    "eo_difference": [TRUE_POSITIVE],
    ODDS: [TRUE_POSITIVE, FALSE_POSITIVE],
}


def verdicts(view: View) -> list[str]:
    """All that a run concludes, as paragraphs."""
    closing = filter(None, [recommendation(view), interpretations.verdict(view)])
    return [summary.who_is_favored(view), *summary.changes(view), *closing]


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
            f"{LABELS[metric]} within {SMALL_GAP}{view.scope}. The nearest was {method}, at "
            f"{gap:+.2f}."
        )
        if left_out := ", ".join(unusable(view)):
            sentence += f" These gave one answer there, or had an AUC of 0.5 or less: {left_out}."
        return sentence
    if objection := _objection(view, method):
        return (
            f"No method is recommended. {method} did best on the {count:,} calibration rows, but "
            f"{objection}"
        )
    scored = show(view.metric(method, metric))
    sentences = [
        f"Recommended, on {count:,} calibration rows: {method}.",
        f"On the scored rows its {LABELS[metric]} is {scored}{view.scope}.",
    ]
    if view.has_labels:
        sentences.append(f"Its accuracy is {show(view.metric(method, 'accuracy'))}.")
    for other in ("sp_difference", "eo_difference"):
        if other != metric and summary.is_beyond_noise(own := view.metric(method, other)):
            sentences.append(f"Its {LABELS[other]} is {show(own)}{view.scope}.")
    sentences += summary.grown_gaps(view, method, *GAPS)
    if below := impact.adverse(view, method):
        sentences.append(f"Even so, {impact.name_ratios(view, below)}")
    tested = min(len(impact.judged(view, method, kind)) for kind in _TARGETED[metric])
    if untested := len(view.record["task"]["groups"]) - tested:
        sentences.append(f"Groups with too few rows to test it: {untested}.")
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
        return (
            "the scored rows are too few to test it. The minority and the majority each need "
            f"{SMALL_GROUP} {rows}."
        )
    if gap.low > SMALL_GAP or gap.high < -SMALL_GAP:
        return f"on the scored rows its {name} is {show(gap)}{view.scope}."
    if not view.rates:
        return "this folder lacks the groups' rates in the table, by which to test it."
    for kind in _TARGETED[view.gap_metric]:
        large = impact.judged(view, method, kind)
        if large and large[-1][0] - large[0][0] > summary.WIDEST_GAP:
            words = kind.replace("_", " ").removeprefix("" if view.scope else "weighted ")
            return f"on the scored rows its {words}s still {impact.spread(large)}."
    # At low rates, a small difference is a large ratio.
    below = [line for line in impact.adverse(view, method) if line.by == next(iter(view.rates))]
    if below and view.gap_metric == "sp_difference":
        return impact.name_ratios(view, below)
    if accuracy.low <= view.constant_accuracy:
        return (
            f"its accuracy on the scored rows, {show(accuracy)}, does not clearly beat giving "
            f"every row the commonest label ({view.constant_accuracy:.3f})."
        )
    if view.has_labels and (poor := summary.poor_ranking(auc)):
        return poor
    if not summary.is_surely_small(gap):
        # An interval narrows with the square root of the number of rows.
        times = math.ceil(((gap.high - gap.low) / 2 / SMALL_GAP) ** 2)
        scored, calibration = (times * view.record["rows"][k] for k in ("scored", "calibration"))
        return (
            f"there are too few rows to confirm it: its {name} is {show(gap)}{view.scope}. "
            f"Measuring that to ±{SMALL_GAP} would take about {scored:,} scored and "
            f"{calibration:,} calibration rows."
        )
    return None
