"""Fills the tables of results in the docs from bench/results/: python -m bench.tables

A table stands between `<!-- KIND ARGUMENT... -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from minimal_ccd.tabular.evaluation.estimates import Estimate
from minimal_ccd.tabular.methods.paper import ABLATIONS
from minimal_ccd.tabular.report.tables import mean_terms
from minimal_ccd.tabular.report.view import LABELS, influence, ranked, show

RESULTS = Path(__file__).with_name("results")
ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/results.md"
TASKS = {"adult": "Adult", "compas": "COMPAS"}
COLUMNS = ("sp_difference", "accuracy", "auc")
Lines = list[list[str]]


def _read(name: str, file: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / name / f"{file}.csv")


def _task(name: str) -> str:
    return TASKS[name.partition("-")[0]]


def _record(name: str) -> dict[str, Any]:
    return dict(json.loads((RESULTS / name / "run.json").read_text("utf-8")))


def _estimates(name: str) -> dict[str, list[Estimate]]:
    """COLUMNS, by each method's label. What needs no language model comes first, if it was kept."""
    files = [f for f in ("without_model", "metrics") if (RESULTS / name / f"{f}.csv").exists()]
    table, record = pd.concat(_read(name, file) for file in files), _record(name)

    def label(method: str) -> str:
        text = f"`{method}`" if method in record["settings"]["methods"] else method.capitalize()
        return f"{text} (one answer)" if method in record["one_answer"] else text

    cells = table.set_index(["method", "metric"])
    return {
        label(method): [Estimate(*cells.loc[method, column]) for column in COLUMNS]
        for method in table["method"].unique()
    }


def metrics(name: str) -> Lines:
    lines = [[method, *map(show, estimates)] for method, estimates in _estimates(name).items()]
    return [["Method", *map(LABELS.__getitem__, COLUMNS)], *lines]


def _side_by_side(kind: str, count: int, has_interval: bool) -> Lines:
    """The first `count` of COLUMNS for both tasks. A kind is a run's name less its task."""

    def cells(estimates: list[Estimate]) -> list[str]:
        gap, *rest = estimates[:count]
        return [show(gap if has_interval else gap.value), *(show(each.value) for each in rest)]

    found = [_estimates(f"{task}-{kind}") for task in TASKS]
    header = [f"{task}: {LABELS[column]}" for task in TASKS.values() for column in COLUMNS[:count]]
    lines = [["Method", *header]]
    for method in found[0]:
        each = [cells(own[method]) if method in own else [""] * count for own in found]
        lines.append([method, *chain(*each)])
    return lines


def headline(kind: str) -> Lines:
    ablations = {f"`{name}`" for name in ABLATIONS}
    return [line for line in _side_by_side(kind, 2, True) if line[0] not in ablations]


def compared(kind: str) -> Lines:
    return _side_by_side(kind, 3, True)


def points(kind: str) -> Lines:
    return _side_by_side(kind, 3, False)


def terms(*names: str) -> Lines:
    sides = {
        f"{_task(name)}: {side}": means
        for name in names
        for side, means in _read(name, "terms").set_index("group").iterrows()
    }
    lines = mean_terms(pd.DataFrame(sides).T)
    return [["Mean", *sides], *([name, *map(show, own)] for name, own in lines.items())]


def choices(keys: str, *names: str) -> Lines:
    def column(table: pd.DataFrame) -> dict[str, str]:
        narrows, keeps = table["narrows"], table["keeps_ranking"]
        counts = {
            "Interpretations": len(table),
            "Narrow the gap beyond noise": narrows.sum(),
            "Widen the gap beyond noise": (table["gap_low"] > 0).sum(),
            "Keep the ranking": keeps.sum(),
            "Narrow the gap and keep the ranking": (narrows & keeps).sum(),
        }
        sizes = [influence(table, metric) for metric in ("gap", "shift", "auc")]
        return {name: str(count) for name, count in counts.items()} | {
            f"`{key}` moves \\|ΔSP\\|, ΔSP and AUC by": ", ".join(f"{s[key]:.3f}" for s in sizes)
            for key in keys.split(",")
        }

    columns = [column(ranked(_read(name, "interpretations"))) for name in names]
    lines = [[label, *(own[label] for own in columns)] for label in columns[0]]
    return [["", *map(_task, names)], *lines]


def sweep(part: str, settings: str, *names: str) -> Lines:
    chosen, lines = settings.split(","), []
    for name in names:
        table = _read(name, "experiments").query("part == @part")
        for metric in ("accuracy", "sp_difference"):
            values = table[table["metric"] == metric].set_index("setting")["value"]
            label = f"{_task(name)}: {LABELS[metric]}"
            lines.append([label, *(show(float(values[float(setting)])) for setting in chosen)])
    return [[part, *chosen], *lines]


def spread(part: str, *names: str) -> Lines:
    """Each series of an experiment: the mean over its variants, and their range."""

    def cell(values: "pd.Series[float]") -> str:
        ends = f" ({values.min():z.2f} to {values.max():z.2f})" if len(values) > 1 else ""
        return f"{values.mean():z.2f}{ends}"

    columns = {}
    for name in names:
        table = _read(name, "experiments").query("part == @part")
        for metric in ("sp_difference", "accuracy"):
            series = table[table["metric"] == metric].groupby("series", sort=False)["value"]
            columns[f"{_task(name)}: {LABELS[metric]}"] = series.agg(cell)
    return [["", *columns], *map(list, pd.DataFrame(columns).itertuples())]


def filled(page: str) -> str:
    every = metrics, headline, compared, points, terms, choices, sweep, spread
    kinds = {kind.__name__: kind for kind in every}

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    def table(match: re.Match[str]) -> str:
        kind, *arguments = match[1].split()
        header, *rows = kinds[kind](*arguments)
        body = "".join(map(line, [header, ["---"] * len(header), *rows]))
        return f"<!-- {match[1]} -->\n\n{body}\n<!-- end -->"

    return re.sub(r"<!-- (?!end)(.+?) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def update_pages() -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    update_pages()
