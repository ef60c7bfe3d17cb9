"""Looks figures up in a result, for the sentences, the tables and the plots."""

import math
from collections.abc import Hashable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, Protocol

import pandas as pd

from minimal_ccd.ask.arguments import parse_choices
from minimal_ccd.tabular.evaluation.estimates import Estimate, Rate, Rates
from minimal_ccd.tabular.evaluation.intervals import SIDES
from minimal_ccd.tabular.evaluation.tabulate import CONSTANT
from minimal_ccd.tabular.methods import UNMITIGATED
from minimal_ccd.tabular.task.dataset import SMALL_GROUP

UNDEFINED = Estimate(math.nan)
ODDS = "equalized_odds_difference"
LABELS = {
    "accuracy": "Accuracy",
    "f1": "F1",
    "auc": "AUC",
    "sp_difference": "ΔSP",
    "sp_ratio": "SP ratio",
    "eo_difference": "ΔEO",
    "eo_ratio": "EO ratio",
    ODDS: "equalized-odds difference",
}


class Run(Protocol):
    @property
    def record(self) -> Mapping[str, Any]: ...
    @property
    def tables(self) -> Mapping[str, pd.DataFrame]: ...


class View:
    def __init__(self, result: Run) -> None:
        self.record, self.tables = result.record, result.tables
        self.settings: dict[str, Any] = self.record["settings"]
        self.methods: list[str] = self.settings["methods"]
        self.choices = parse_choices(self.settings.get("choices", {}))
        self.task: str = self.record["task"]["name"]
        self.model = PurePath(self.record["model"]["name"]).name
        self.side_members: dict[str, str] = {side: self.record["task"][side] for side in SIDES}
        self.has_many_groups = len(self.record["task"].get("groups", ())) > len(SIDES)
        # A side of several groups takes too many words to repeat.
        short = {side: f"the {side}" for side in SIDES}
        self.side_names = short if self.has_many_groups else self.side_members
        self._estimates: dict[tuple[Hashable, ...], Estimate] = {
            (name, *row[:-3]): Estimate(*map(float, row[-3:]))
            for name in ("metrics", "calibration", "comparisons", "without_model")
            if name in self.tables
            for row in self.tables[name].itertuples(index=False)
        }
        self.has_labels = not all(
            math.isnan(self.metric(m, "accuracy").value) for m in self.methods
        )
        self.without_group: int = self.record["rows"].get("without_group", 0)
        self.has_groups = self.without_group < self.record["rows"]["scored"]
        # Earlier releases neither said when they over-sampled, nor weighted any rate.
        self._is_earlier = "over_sampled" not in self.record
        is_partial = {"not sampled", "held back for fitting"} & self.record["left_out"].keys()
        self._is_over_sampled = self.record.get("over_sampled", self.has_many_groups and is_partial)
        self.rates: dict[str, dict[str, Rates]] = {}  # By grouping, the task's first, and method.
        if "rates" in self.tables and not (self._is_earlier and self.scope):
            for method, by, group, kind, rows, *estimate in self.tables["rates"].to_numpy():
                own = self.rates.setdefault(by, {}).setdefault(method, {}).setdefault(kind, {})
                own[group] = Rate(rows, Estimate(*estimate))

    @property
    def title(self) -> str:
        rows = self.record["rows"]
        calibration = f", {rows['calibration']:,} to calibrate" if rows["calibration"] else ""
        return (
            f"{self.task} with {self.model}: {rows['scored']:,} rows scored{calibration}, "
            f"threshold {self.settings['threshold']}"
        )

    @property
    def sample(self) -> str:
        if self.settings["balanced"]:
            return "balanced"
        return "over-sampled" if self._is_over_sampled else "natural"

    @property
    def scope(self) -> str:
        """What follows every gap that is measured on rows without the table's proportions."""
        return "" if self.sample == "natural" else " in the sample, not the table"

    @property
    def caution(self) -> str:
        """The same for the tables and figures."""
        how = {
            "balanced": "is balanced by group and label",
            "over-sampled": "gives small groups more than their share of rows",
        }.get(self.sample)
        if not how:
            return ""
        rows = "labelled rows" if self.sample == "balanced" and self.has_labels else "rows"
        ratios = f"are weighted back to the table's {rows}" if self.rates else "are withheld"
        return (
            f"The sample {how}, so gaps and accuracy are of the sample, not the table. Impact "
            f"ratios and their selection rates {ratios}."
        )

    def warnings(self) -> Iterator[str]:
        for warning in self.record["warnings"]:
            # Earlier releases said so whatever the gap.
            yield warning.replace("shows no gap and is useless", "is useless")
        if self._is_earlier:
            yield (
                "An earlier release made this folder. It lacks weighted rates, and where a label "
                "is rare its intervals of AUC and F1 are too narrow. Run its command again."
            )

    def is_small(self, metric: str = "sp_difference") -> bool:
        """Whether one of the metric's rates has too few rows in its denominator for a verdict."""
        denominator = "rows" if metric.startswith("sp") else "labelled_favorable"
        return bool(self.tables["groups"][denominator].min() < SMALL_GROUP)

    @property
    def constant_accuracy(self) -> float:
        """Of giving every row the commonest label. NaN without labels."""
        if "without_model" in self.tables:
            return self.metric(CONSTANT, "accuracy", "without_model").value
        share = float(self.predictions(self.methods[0])["label"].astype(float).mean())
        return max(share, 1 - share)

    @property
    def gap_metric(self) -> str:
        by_target = {"equal-opportunity": "eo_difference", "equalized-odds": ODDS}
        return by_target.get(self.settings["target"], "sp_difference")

    def thresholds(self, method: str) -> "pd.Series[float]":
        """Each row's."""
        rows = self.predictions(method)
        if own := self.record.get("group_thresholds", {}).get(method):
            return rows["group_name"].map(
                dict(zip(self.record["task"]["groups"], own, strict=True))
            )
        return rows["group"].map(self.record["thresholds"][method])

    def metric(self, method: str, metric: str, table: str = "metrics") -> Estimate:
        return self._estimates.get((table, method, metric), UNDEFINED)

    def change(self, method: str, metric: str, versus: str = UNMITIGATED) -> Estimate:
        return self._estimates.get(("comparisons", method, versus, metric), UNDEFINED)

    def gives_one_answer(self, method: str) -> bool:
        return method in self.record["one_answer"]

    def label(self, method: str) -> str:
        """So that a useless method's empty gap never reads as fairness."""
        return f"{method} (one answer!)" if self.gives_one_answer(method) else method

    def group(self, method: str, group: str) -> dict[Hashable, Any]:
        table = self.tables["groups"]
        return table[(table["method"] == method) & (table["group"] == group)].to_dict("records")[0]

    def predictions(self, method: str) -> pd.DataFrame:
        table = self.tables["predictions"]
        return table[table["method"] == method].set_index("row")

    def experiment(self, part: str, metric: str) -> dict[str, pd.DataFrame]:
        """Each series of a part of the study: setting, value, low, high and one_answer."""
        if (table := self.tables.get("experiments")) is None:
            return {}
        table = table[table["part"] == part]
        useless = table[table["metric"] == "one_answer"]["value"].to_numpy() == 1
        rows = table[table["metric"] == metric].assign(one_answer=useless)
        return {str(name): series for name, series in rows.groupby("series", sort=False)}
