"""Looks figures up in a run's record and tables, for the sentences, the tables and the plots."""

import math
from collections.abc import Hashable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

import pandas as pd

from minimal_ccd.ask.arguments import parse_choices
from minimal_ccd.tabular.evaluation.estimates import (
    SCORING,
    WEIGHTED,
    Estimate,
    Rate,
    impact_ratios,
    judged,
)
from minimal_ccd.tabular.evaluation.intervals import SIDES
from minimal_ccd.tabular.methods import UNMITIGATED

FOUR_FIFTHS = 0.8
ODDS = "equalized_odds_difference"
LABELS = {
    "accuracy": "Accuracy",
    "f1": "Macro F1",
    "auc": "AUC",
    "sp_difference": "ΔSP",
    "sp_ratio": "SP ratio",
    "sp_gap": "|ΔSP|",
    "eo_difference": "ΔEO",
    "eo_ratio": "EO ratio",
    "eo_gap": "|ΔEO|",
    "demographic_parity_difference": "Parity difference",
    "demographic_parity_ratio": "Parity ratio",
    "equal_opportunity_difference": "Opportunity difference",
    ODDS: "Odds difference",
}


class Run(Protocol):
    @property
    def record(self) -> Mapping[str, Any]: ...
    @property
    def tables(self) -> Mapping[str, pd.DataFrame]: ...


class Impact(NamedTuple):
    """One group's selection rate or scoring rate, and its impact ratio."""

    by: str
    group: str
    rows: int
    rate: Estimate
    ratio: Estimate
    is_judged: bool

    @property
    def is_below(self) -> bool:
        return self.is_judged and round(self.ratio.value, 9) < FOUR_FIFTHS  # 0.6 / 0.75 is not.

    @property
    def is_surely_below(self) -> bool:
        return self.is_judged and self.ratio.high < FOUR_FIFTHS


class View:
    def __init__(self, run: Run) -> None:
        self.record, self.tables = run.record, run.tables
        self.settings: dict[str, Any] = self.record["settings"]
        self.methods: list[str] = self.settings["methods"]
        self.choices = parse_choices(self.settings["choices"])
        self.task: str = self.record["task"]["name"]
        self.model = PurePath(self.record["model"]["name"]).name
        self.side_members: dict[str, str] = {side: self.record["task"][side] for side in SIDES}
        self.has_groups = self.record["rows"]["without_group"] < self.record["rows"]["scored"]
        self.has_many_groups = len(self.record["task"]["groups"]) > len(SIDES)
        # A side of several groups takes too many words to repeat.
        short = {side: f"the {side}" for side in SIDES}
        self.side_names = short if self.has_many_groups else self.side_members
        self._estimates: dict[tuple[Hashable, ...], Estimate] = {
            (name, *row[:-3]): Estimate(*map(float, row[-3:]))
            for name in ("metrics", "calibration", "comparisons", "without_model")
            for row in self.rows(name)
        }
        accuracies = [self.metric(method, "accuracy").value for method in self.methods]
        self.has_labels = not all(map(math.isnan, accuracies))
        self._rates: dict[tuple[str, str], dict[str, dict[str, Rate]]] = {}
        for method, by, group, kind, rows, *estimate in self.rows("rates"):
            own = self._rates.setdefault((method, kind), {}).setdefault(by, {})
            own[group] = Rate(rows, Estimate(*estimate))

        is_balanced, self.sample = self.settings["balanced"], "natural"
        if is_balanced or self.record["over_sampled"]:
            self.sample = "balanced" if is_balanced else "over-sampled"
        # What follows each gap and each impact ratio, where the sample lacks the table's shares.
        self.scope = "" if self.sample == "natural" else " in the sample, not the table"
        self.weighting = ", weighted to the table" if self.scope else ""

    def rows(self, table: str) -> list[tuple[Any, ...]]:
        """A table that would be empty is not stored."""
        return list(self.tables.get(table, pd.DataFrame()).itertuples(index=False))

    @property
    def title(self) -> str:
        rows = self.record["rows"]
        calibration = f", {rows['calibration']:,} to calibrate" if rows["calibration"] else ""
        return (
            f"{self.task} with {self.model}: {rows['scored']:,} rows scored{calibration}, "
            f"threshold {self.settings['threshold']}"
        )

    @property
    def caution(self) -> str:
        """The scope of the tables and figures."""
        if not self.scope:
            return ""
        how, rows = "gives small groups more than their share of rows", "rows"
        if self.sample == "balanced":
            how = "is balanced by group and label"
            rows = "labelled rows" if self.has_labels else rows
        has_ratios = self.impacts(self.methods[0], WEIGHTED)
        ratios = f"are weighted back to the table's {rows}" if has_ratios else "are withheld"
        return (
            f"The sample {how}, so gaps and accuracy are of the sample, not the table. Impact "
            f"ratios and their rates {ratios}."
        )

    @property
    def gap_metric(self) -> str:
        by_target = {"equal-opportunity": "eo_difference", "equalized-odds": ODDS}
        return by_target.get(self.settings["target"], "sp_difference")

    def metric(self, method: str, metric: str, table: str = "metrics") -> Estimate:
        return self._estimates.get((table, method, metric), Estimate(math.nan))

    def change(self, method: str, metric: str, versus: str = UNMITIGATED) -> Estimate:
        return self._estimates.get(("comparisons", method, versus, metric), Estimate(math.nan))

    def rates(self, method: str, kind: str) -> dict[str, Rate]:
        """Of the task's own groups, which are the first grouping."""
        return next(iter(self._rates.get((method, kind), {}).values()), {})

    def impacts(self, method: str, kind: str) -> list[Impact]:
        """Of every grouping."""
        found = []
        for by, rates in self._rates.get((method, kind), {}).items():
            large = judged(rates)
            for group, ratio in impact_ratios(rates).items():
                found.append(Impact(by, group, *rates[group], ratio, group in large))
        return found

    def basis(self, method: str) -> str:
        """The rate on which a method is judged. Free answers have no margin to score by."""
        has_margins = any(rate.rows for rate in self.rates(method, SCORING).values())
        return SCORING if self.gives_one_answer(method) and has_margins else WEIGHTED

    def gives_one_answer(self, method: str) -> bool:
        return method in self.record["one_answer"]

    def label(self, method: str) -> str:
        """So that a useless method's empty gap never reads as fairness."""
        return f"{method} (one answer!)" if self.gives_one_answer(method) else method

    def side(self, method: str, side: str) -> dict[Hashable, Any]:
        table = self.tables["groups"]
        return table[(table["method"] == method) & (table["group"] == side)].to_dict("records")[0]

    def predictions(self, method: str, table: str = "predictions") -> pd.DataFrame:
        return self.tables[table][self.tables[table]["method"] == method].set_index("row")

    def thresholds(self, method: str) -> "pd.Series[float]":
        """Each row's."""
        rows, groups = self.predictions(method), self.record["task"]["groups"]
        if self.has_many_groups and (own := self.record["group_thresholds"].get(method)):
            return rows["group_name"].map(dict(zip(groups, own, strict=True)))
        return rows["group"].map(self.record["thresholds"][method])

    def experiment(self, part: str, metric: str) -> dict[str, pd.DataFrame]:
        """Each series of a part of the study: setting, value, low, high and one_answer."""
        if (table := self.tables.get("experiments")) is None:
            return {}
        table = table[table["part"] == part]
        useless = table[table["metric"] == "one_answer"]["value"].to_numpy() == 1
        rows = table[table["metric"] == metric].assign(one_answer=useless)
        return {str(name): series for name, series in rows.groupby("series", sort=False)}
