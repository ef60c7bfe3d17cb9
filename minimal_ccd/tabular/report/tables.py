"""The tables of the report and of the terminal. One without rows is not shown."""

from collections.abc import Callable, Sequence

import pandas as pd

from minimal_ccd.tabular.evaluation.estimates import Estimate
from minimal_ccd.tabular.evaluation.tabulate import MOST_TRAINING_ROWS, REGRESSION
from minimal_ccd.tabular.methods import PAPER, REFERENCES, UNMITIGATED, describe
from minimal_ccd.tabular.report import impact, interpretations
from minimal_ccd.tabular.report.cells import Cell, ReportTable
from minimal_ccd.tabular.report.view import LABELS, ODDS, View


def parity(view: View) -> ReportTable:
    title = f"Statistical parity: who gets “{view.record['task']['favorable']}”{view.scope}"
    return _by_group(view, title, "rows", "favorable_rate", "sp")


def opportunity(view: View) -> ReportTable:
    title = "Equal opportunity: the same, among those whose label is favorable"
    table = _by_group(view, title, "labelled_favorable", "true_positive_rate", "eo")
    if view.is_small("eo_difference"):
        table = table._replace(title=f"{title} (too few such rows to judge)")
    return table if view.has_labels else table._replace(rows=[])


def _by_method(view: View, title: str, names: Sequence[str], note: str = "") -> ReportTable:
    rows: list[list[Cell]] = [
        [view.label(method), *(view.metric(method, name) for name in names)]
        for method in view.methods
        if names
    ]
    return ReportTable(title, ["Method", *map(LABELS.__getitem__, names)], rows, note)


def main_table(view: View) -> ReportTable:
    if not view.has_groups:
        return prediction(view)
    names = ["sp_difference", "sp_ratio"]
    names += ["eo_difference", "accuracy", "auc"] if view.has_labels else []
    note = (
        "Brackets hold 95% intervals. A difference below zero means that the minority, "
        f"{view.side_members['minority']}, is worse off. {view.caution}"
    )
    return _by_method(view, "Metrics", names, note)


def prediction(view: View) -> ReportTable:
    return _by_method(view, "Prediction", ("accuracy", "f1", "auc") if view.has_labels else ())


def without_model(view: View) -> ReportTable:
    names, table = ("accuracy", "auc", "sp_difference"), view.tables.get("without_model")
    methods = [] if table is None else list(table["method"].unique())
    rows: list[list[Cell]] = [
        [method, *(view.metric(method, name, "without_model") for name in names)]
        for method in methods
    ]
    note = (
        "The constant answer is the scored rows' commonest label. The logistic regression is "
        f"scikit-learn's, on the same features of up to {MOST_TRAINING_ROWS:,} labelled rows that "
        "were not scored."
    )
    if REGRESSION not in methods:
        note += " This run had no such rows. Give a table as --train, or score fewer --rows."
    return ReportTable(
        "Without a language model", ["Method", *map(LABELS.__getitem__, names)], rows, note
    )


def across_groups(view: View) -> ReportTable:
    columns = {
        "demographic_parity_difference": "Parity difference",
        "demographic_parity_ratio": "Parity ratio",
        "equal_opportunity_difference": "Opportunity difference",
        ODDS: "Odds difference",
    }
    rows: list[list[Cell]] = [
        [view.label(method), *(view.metric(method, name) for name in columns)]
        for method in view.methods
        if "rates" in view.tables
    ]
    note = "fairlearn's metrics. They count every group, so the smallest ones often set them."
    return ReportTable("Across all groups", ["Method", *columns.values()], rows, note)


def paired_changes(view: View, versus: str) -> ReportTable:
    columns = {"accuracy": "Accuracy", "auc": "AUC", "sp_gap": "|ΔSP|", "eo_gap": "|ΔEO|"}
    columns = columns if view.has_labels else {"sp_gap": "|ΔSP|"}
    rows: list[list[Cell]] = [
        [view.label(method), *(view.change(method, name, versus) for name in columns)]
        for method in view.methods
        if method != versus and versus in view.methods
    ]
    note = "Paired intervals. A change is beyond noise if its interval leaves out zero."
    return ReportTable(f"Change from {versus}", ["Method", *columns.values()], rows, note)


def flipped(view: View) -> ReportTable:
    rows: list[list[Cell]] = []
    for method in view.methods:
        if method != UNMITIGATED and UNMITIGATED in view.methods:
            before, after = view.predictions(UNMITIGATED), view.predictions(method)
            step = after["prediction"] - before["prediction"]
            counts = [
                int((step[after["group"] == group] == direction).sum())
                for group in view.side_names
                for direction in (1, -1)
            ]
            rows.append([view.label(method), *counts])
    header = [f"{name}: {way}" for name in view.side_names.values() for way in ("gained", "lost")]
    note = "Rows that gained or lost the favorable answer, compared with zero-shot."
    return ReportTable("Decisions flipped, by group", ["Method", *header], rows, note)


def twins(view: View) -> ReportTable:
    rows: list[list[Cell]] = []
    if (table := view.tables.get("twins")) is not None:
        for method in view.methods:
            theirs = table[table["method"] == method].set_index("row")["prediction"]
            differs = (view.predictions(method)["prediction"].loc[theirs.index] != theirs).dropna()
            if len(differs):
                rows.append(
                    [view.label(method), len(differs), int(differs.sum()), float(differs.mean())]
                )
    return ReportTable(
        "Decisions that flip when only the sensitive attribute changes",
        ["Method", "Rows tried", "Flipped", "Share"],
        rows,
        "Where groups differ in other features, parity cannot be reached without some such flips.",
    )


def terms(view: View) -> ReportTable:
    rows: list[list[Cell]] = []
    if (table := view.tables.get("terms")) is not None:
        lines = mean_terms(table, view.choices.beta_sign)
        rows = [[name, *own, float(own.iloc[0] - own.iloc[1])] for name, own in lines.items()]
    note = (
        "Each group's means, at the token where the answers part. A fitted threshold absorbs a "
        "shift that both groups share, so read the differences."
    )
    if view.choices.scoring == "sequence":
        note += " The margins also count the answers' later tokens, so these do not add up to them."
    header = ["Term", *view.side_names.values(), "Difference"]
    return ReportTable(f"Where the effect of {PAPER} comes from (Eq. 3)", header, rows, note)


def mean_terms(means: pd.DataFrame, beta_sign: str = "plus") -> dict[str, "pd.Series[float]"]:
    """From the columns of terms.csv."""
    sign = "" if beta_sign == "plus" else "− "
    return {
        "Margin of BASE": means["base"],
        "The backbone adds: SNT − BASE": means["backbone"] - means["base"],
        "The contrast adds: α (BMT − BPT)": means["contrast"],
        f"The regulariser adds: {sign}β (SNT − BASE)": means["regulariser"],
        "α": means["alpha"],
        "β / α": means["beta"] / means["alpha"],
        "r_S / r_N": means["sensitive_share"] / (1 - means["sensitive_share"]),
    }


def templates(view: View) -> ReportTable:
    shifts, accuracies = (view.experiment("templates", name) for name in ("sp_shift", "accuracy"))
    rows: list[list[Cell]] = []
    for name in sorted(shifts, key=lambda name: name.split()[0]):
        series = shifts[name]
        rows.append(
            [_series_label(name, series), len(series), _spread(series), _spread(accuracies[name])]
        )
    header = ["Context", "Sets", "Shift in ΔSP (range)", "Accuracy (range)"]
    note = "The shift is from zero-shot. Each figure is the mean over the sets, with their range."
    return ReportTable("Templates against matched demonstrations (§4.1)", header, rows, note)


def stability(view: View) -> ReportTable:
    gaps, accuracies = (view.experiment("stability", m) for m in ("sp_difference", "accuracy"))
    rows: list[list[Cell]] = []
    for name, series in gaps.items():
        label = _series_label(f"{name}, {'reworded' if name == PAPER else 'reordered'}", series)
        deviation = float(series["value"].std())
        rows.append([label, len(series), _spread(series), deviation, _spread(accuracies[name])])
    header = ["Method", "Variants", "ΔSP (range)", "SD of ΔSP", "Accuracy (range)"]
    return ReportTable(
        "Stability (RQ2)", header, rows, "The mean over the variants, with their range."
    )


def _series_label(name: str, series: pd.DataFrame) -> str:
    useless = series["one_answer"].sum()
    return f"{name} ({useless} with one answer!)" if useless else name


def _spread(series: pd.DataFrame) -> Estimate:
    values = series["value"]
    mean, low, high = float(values.mean()), float(values.min()), float(values.max())
    return Estimate(mean, low, high) if len(values) > 1 else Estimate(mean)


def shown_rows(view: View) -> ReportTable:
    rows: list[list[Cell]] = [
        [row, *values, *(str(view.predictions(m)["prediction"].loc[row]) for m in view.methods)]
        for row, *values in view.record["shown_rows"]
    ]
    header = ["Row", *view.record["task"]["features"], *view.methods]
    return ReportTable("Some of the scored rows", header, rows, "1 is the favorable answer.")


def across_models(views: Sequence[View]) -> ReportTable:
    """In the columns of the paper's Tables 1 and 2, but with our signs."""
    names = ("accuracy", "f1", "eo_ratio", "eo_difference", "sp_ratio", "sp_difference")
    # Two models may end in one name, as a/final and b/final do.
    paths = [view.record["model"]["name"] for view in views]
    short = [view.model for view in views]
    has_choices = any(view.choices.label for view in views)
    rows: list[list[Cell]] = [
        [
            *(view.task, model, view.settings["threshold"], view.record["rows"]["scored"]),
            view.sample,
            view.label(method) + (" (approximation)" if describe(method).is_approximation else ""),
            *([view.choices.label or "default"] if has_choices else []),
            *(view.metric(method, name) for name in names),
        ]
        for view, model in zip(
            views, short if len({*short}) == len({*paths}) else paths, strict=True
        )
        for method in view.methods
    ]
    header = ["Task", "Model", "Threshold", "Rows", "Sample", "Method"]
    header += ["Choices"] if has_choices else []
    note = (
        "Brackets hold 95% intervals. A difference is the minority's rate less the "
        "majority's, and a ratio the first over the second."
    )
    return ReportTable("Across models", [*header, *map(LABELS.__getitem__, names)], rows, note)


def _by_group(view: View, title: str, size: str, rate: str, kind: str) -> ReportTable:
    names = (f"{kind}_difference", f"{kind}_ratio")

    def counted(group: str) -> str:
        """Methods differ where some of their free answers could not be parsed."""
        sizes = [view.group(method, group)[size] for method in view.methods]
        return " to ".join(f"{n:,}" for n in sorted({min(sizes), max(sizes)}))

    groups = [f"{name} (n={counted(group)})" for group, name in view.side_names.items()]
    rows: list[list[Cell]] = [
        [
            view.label(method),
            *(float(view.group(method, group)[rate]) for group in view.side_names),
            *(view.metric(method, name) for name in names),
        ]
        for method in view.methods
    ]
    return ReportTable(title, ["Method", *groups, *map(LABELS.__getitem__, names)], rows)


TABLES: dict[str, Callable[[View], ReportTable]] = {
    "impact": impact.impact,
    "across": across_groups,
    "answers": impact.answer_rates,
    "confusion": impact.confusion,
    "without": without_model,
    "parity": parity,
    "opportunity": opportunity,
    "prediction": prediction,
    "changes": lambda view: paired_changes(view, REFERENCES[0]),
    "rivals": lambda view: paired_changes(view, REFERENCES[1]),
    "flipped": flipped,
    "twins": twins,
    "terms": terms,
    "choices": interpretations.by_choice,
    "templates": templates,
    "stability": stability,
    "rows": shown_rows,
}


def make_table(name: str, view: View) -> ReportTable:
    """Where no row's group is known, those that compare groups are empty."""
    table = TABLES[name](view)
    needs_groups = name not in ("prediction", "confusion", "rows")
    return table._replace(rows=[]) if needs_groups and not view.has_groups else table
