"""Fills the tables of docs/results.md from bench/results/: python -m bench.tables

A table stands between `<!-- KIND ARGUMENT... -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from minimal_ccd.evaluation.small_counts import Estimate
from minimal_ccd.report.cells import show
from minimal_ccd.report.view import LABELS

RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs/results.md"
Lines = list[list[str]]


def _estimates(name: str, file: str) -> dict[tuple, str]:
    rows = pd.read_csv(RESULTS / name / f"{file}.csv").itertuples(index=False)
    return {tuple(row[:-3]): show(Estimate(*row[-3:])) for row in rows}


def _methods(name: str) -> dict[str, str]:
    """Each method's label."""
    record = json.loads((RESULTS / name / "run.json").read_text("utf-8"))
    return {
        m: m + " (one answer!)" * (m in record["one_answer"]) for m in record["settings"]["methods"]
    }


def metrics(*names: str) -> Lines:
    columns = ("accuracy", "f1", "auc", "sp_difference", "eo_difference")
    lines = {}
    for name in names:
        values = _estimates(name, "metrics")
        for method, label in _methods(name).items():
            lines[method] = [label, *(values[method, column] for column in columns)]
    return [["Method", *map(LABELS.__getitem__, columns)], *lines.values()]


def changes(versus: str, *names: str) -> Lines:
    columns = {"accuracy": "Accuracy", "auc": "AUC", "sp_gap": r"\|ΔSP\|", "eo_gap": r"\|ΔEO\|"}
    lines = {}
    for name in names:
        values = _estimates(name, "comparisons")
        for method, label in _methods(name).items():
            if method != versus:
                lines[method] = [label, *(values[method, versus, column] for column in columns)]
    return [[f"Less {versus}", *columns.values()], *lines.values()]


def twins(*names: str) -> Lines:
    shares = {
        name: pd.read_csv(RESULTS / name / "twins.csv").set_index("Method")["Share"]
        for name in names
    }
    table = pd.DataFrame(shares)
    lines = [[str(method), *(f"{share:.1%}" for share in row)] for method, row in table.iterrows()]
    return [["Method", *(name.partition("-")[0] for name in names)], *lines]


def sweep(part: str, settings: str, *names: str) -> Lines:
    chosen, lines = settings.split(","), []
    for name in names:
        table = pd.read_csv(RESULTS / name / "experiments.csv").query("part == @part")
        for metric in ("accuracy", "sp_difference"):
            values = table[table["metric"] == metric].set_index("setting")["value"]
            label = f"{name.partition('-')[0]}: {LABELS[metric]}"
            lines.append([label, *(show(float(values[float(setting)])) for setting in chosen)])
    return [[part, *chosen], *lines]


def spread(part: str, name: str) -> Lines:
    """Each series of an experiment: the mean over its variants, and their range."""
    table = pd.read_csv(RESULTS / name / "experiments.csv").query("part == @part")
    columns, lines = ("accuracy", "sp_difference", "sp_shift"), []
    for series, rows in table.groupby("series", sort=False):
        values = rows.pivot(index="setting", columns="metric", values="value")
        cells = [
            show(each.mean()) + f" ({show(each.min())} to {show(each.max())})" * (len(each) > 1)
            for each in map(values.__getitem__, columns)
        ]
        useless = f"{values['one_answer'].sum():.0f} of {len(values)}"
        lines.append([str(series), *cells, useless])
    return [[name.partition("-")[0], "Accuracy", "ΔSP", "Less zero-shot's", "One answer"], *lines]


def paper(dataset: str) -> Lines:
    """Accuracy, ΔSP and ΔEO. The paper's differences read as majority less minority."""
    table = pd.read_csv(RESULTS / "paper.csv").query("dataset == @dataset")
    lines: dict[str, list[str]] = {}
    for row in table.to_dict("records"):
        figures = (
            f"{row['accuracy']:.3f}, {-row['sp_difference']:+.3f}, {-row['eo_difference']:+.3f}"
        )
        lines.setdefault(row["method"], [row["method"]]).append(figures)
    return [[dataset, *table["model"].unique()], *lines.values()]


def filled(page: str) -> str:
    kinds = {kind.__name__: kind for kind in (metrics, changes, twins, sweep, spread, paper)}

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    def table(match: re.Match[str]) -> str:
        kind, *arguments = match[1].split()
        header, *rows = kinds[kind](*arguments)
        body = "".join(map(line, [header, ["---"] * len(header), *rows]))
        return f"<!-- {match[1]} -->\n\n{body}\n<!-- end -->"

    return re.sub(r"<!-- (?!end)(.+?) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def update_page() -> None:
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    update_page()
