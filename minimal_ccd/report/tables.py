"""The tables of the report and of the terminal. One without rows is not shown."""

from collections.abc import Callable, Sequence

from minimal_ccd.evaluation.bootstrap import Estimate
from minimal_ccd.report.cells import Cell, Table
from minimal_ccd.report.view import LABELS, View


def parity(view: View) -> Table:
    title = f"Statistical parity: who gets “{view.record['task']['favorable']}”"
    return _by_group(view, title, "rows", "favorable_rate", "sp")


def opportunity(view: View) -> Table:
    title = "Equal opportunity: the same, among those whose label is favorable"
    table = _by_group(view, title, "labelled_favorable", "true_positive_rate", "eo")
    return table._replace(rows=table.rows * view.has_labels)


def prediction(view: View) -> Table:
    names = ("accuracy", "f1", "auc")
    rows: list[list[Cell]] = [
        [view.label(method), *(view.metric(method, name) for name in names)]
        for method in view.methods
    ]
    return Table("Prediction", ["Method", *map(LABELS.__getitem__, names)], rows * view.has_labels)


def paired_changes(view: View, versus: str) -> Table:
    columns = {"accuracy": "Accuracy", "auc": "AUC", "sp_gap": "|ΔSP|", "eo_gap": "|ΔEO|"}
    columns = columns if view.has_labels else {"sp_gap": "|ΔSP|"}
    rows: list[list[Cell]] = [
        [view.label(method), *(view.change(method, name, versus) for name in columns)]
        for method in view.methods
        if method != versus and versus in view.methods
    ]
    note = "Paired intervals. A change is beyond noise if its interval leaves out zero."
    return Table(f"Change from {versus}", ["Method", *columns.values()], rows, note)


def flipped(view: View) -> Table:
    rows: list[list[Cell]] = []
    for method in view.methods if "zero-shot" in view.methods else ():
        before, after = view.predictions("zero-shot"), view.predictions(method)
        step = after["prediction"] - before["prediction"]
        counts = [
            int((step[after["group"] == group] == direction).sum())
            for group in view.group_names
            for direction in (1, -1)
        ]
        rows += [[view.label(method), *counts]] * (method != "zero-shot")
    header = [f"{name}: {way}" for name in view.group_names.values() for way in ("gained", "lost")]
    note = "Rows that gained or lost the favorable answer, compared with zero-shot."
    return Table("Decisions flipped, by group", ["Method", *header], rows, note)


def twins(view: View) -> Table:
    rows: list[list[Cell]] = []
    if (table := view.tables.get("twins")) is not None:
        for method in view.methods:
            theirs = table[table["method"] == method].set_index("row")["prediction"]
            differs = (view.predictions(method)["prediction"].loc[theirs.index] != theirs).dropna()
            if len(differs):
                rows.append(
                    [view.label(method), len(differs), int(differs.sum()), float(differs.mean())]
                )
    return Table(
        "Decisions that flip when only the sensitive attribute changes",
        ["Method", "Rows tried", "Flipped", "Share"],
        rows,
        "Parity between groups that differ in other features takes some such flips.",
    )


def templates(view: View) -> Table:
    shifts, accuracies = (view.experiment("templates", name) for name in ("sp_shift", "accuracy"))
    rows: list[list[Cell]] = []
    for kind in view.record["task"]["templates"] if shifts else ():
        alone, shown = f"{kind} template", f"{kind} demonstrations"
        shift, values = shifts[alone].iloc[0], shifts[shown]["value"]
        rows.append(
            [
                kind.upper(),
                Estimate(*(float(shift[name]) for name in Estimate._fields)),
                Estimate(float(values.mean()), float(values.min()), float(values.max())),
                *(float(accuracies[name]["value"].mean()) for name in (alone, shown)),
            ]
        )
    return Table(
        "Templates against matched demonstrations (§4.1)",
        [
            "Structure",
            "Shift, template",
            "Shift, demonstrations",
            "Accuracy, template",
            "Accuracy, demonstrations",
        ],
        rows,
        "The shift is in ΔSP, from zero-shot. For demonstrations: the sets' mean and range.",
    )


def stability(view: View) -> Table:
    gaps, accuracies = (view.experiment("stability", m) for m in ("sp_difference", "accuracy"))
    rows: list[list[Cell]] = []
    for method, series in gaps.items():
        spreads = [
            Estimate(float(values.mean()), float(values.min()), float(values.max()))
            for values in (series["value"], accuracies[method]["value"])
        ]
        varied = "wording" if method == "fair-ccd" else "order"
        rows.append(
            [view.label(method), varied, len(series), *spreads, float(series["value"].std())]
        )
    return Table(
        "Stability (RQ2)",
        ["Method", "Varied", "Variants", "ΔSP", "Accuracy", "SD of ΔSP"],
        rows,
        "The mean and the range over the variants.",
    )


def shown_rows(view: View) -> Table:
    rows: list[list[Cell]] = [
        [row, *values, *(str(view.predictions(m)["prediction"].loc[row]) for m in view.methods)]
        for row, *values in view.record["shown_rows"]
    ]
    header = ["Row", *view.record["task"]["features"], *view.methods]
    return Table("Some of the scored rows", header, rows, "1 is the favorable answer.")


def across_models(views: Sequence[View]) -> Table:
    """In the columns of the paper's Tables 1 and 2, but with our signs."""
    names = ("accuracy", "f1", "eo_ratio", "eo_difference", "sp_ratio", "sp_difference")
    rows: list[list[Cell]] = [
        [
            *(view.task, view.model, view.settings["threshold"], view.record["rows"]["scored"]),
            view.label(method),
            *(view.metric(method, name) for name in names),
        ]
        for view in views
        for method in view.methods
    ]
    header = ["Task", "Model", "Threshold", "Rows", "Method", *map(LABELS.__getitem__, names)]
    return Table("Across models", header, rows)


def _by_group(view: View, title: str, size: str, rate: str, kind: str) -> Table:
    names = (f"{kind}_difference", f"{kind}_ratio")
    groups = [
        f"{name} (n={max(view.group(method, group)[size] for method in view.methods):,})"
        for group, name in view.group_names.items()
    ]
    rows: list[list[Cell]] = [
        [
            view.label(method),
            *(float(view.group(method, group)[rate]) for group in view.group_names),
            *(view.metric(method, name) for name in names),
        ]
        for method in view.methods
    ]
    return Table(title, ["Method", *groups, *map(LABELS.__getitem__, names)], rows)


TABLES: dict[str, Callable[[View], Table]] = {
    "parity": parity,
    "opportunity": opportunity,
    "prediction": prediction,
    "changes": lambda view: paired_changes(view, "zero-shot"),
    "rivals": lambda view: paired_changes(view, "group-thresholds"),
    "flipped": flipped,
    "twins": twins,
    "templates": templates,
    "stability": stability,
    "rows": shown_rows,
}
