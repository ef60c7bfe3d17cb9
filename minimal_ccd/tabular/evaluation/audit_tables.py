"""The tables that break results down by group and by answer."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from minimal_ccd import metrics
from minimal_ccd.metrics import Indices
from minimal_ccd.tabular.evaluation.group_rates import SELECTION, Rates, impact_ratios
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.strata import groups_of, indices
from minimal_ccd.tabular.task.task import Task

_COLUMNS = {
    "impact": ["method", "by", "group", "rows", "rate", "impact_ratio", "low", "high"],
    "rates": ["method", "by", "group", "metric", "rows", "value", "low", "high"],
    "answers": ["method", "group", "answer", "rows", "rate"],
    "confusion": ["method", "label_answer", "answer", "rows"],
}


def audit_tables(
    task: Task,
    rows: Sequence[Row],
    answers: Mapping[str, Indices],
    rates: Mapping[str, Mapping[str, Rates]],
) -> dict[str, pd.DataFrame]:
    """`answers` goes by method, and `rates` by grouping and then by method."""
    lines: dict[str, list[tuple[object, ...]]] = {name: [] for name in _COLUMNS}
    groups, labels = groups_of(rows), indices(row.label for row in rows)
    for method, given in answers.items():
        for by, own in ((by, each[method]) for by, each in rates.items()):
            for group, ratio in impact_ratios(own[SELECTION]).items():
                count, rate = own[SELECTION][group]
                lines["impact"].append((method, by, group, count, rate.value, *ratio))
                for kind, each in own.items():
                    lines["rates"].append(
                        (method, by, group, kind, each[group].rows, *each[group].estimate)
                    )
        counts = metrics.count(
            groups, labels, given, group_count=len(task.groups), answer_count=len(task.answers)
        )
        totals = counts.sum(1)
        for (place, answer), share in np.ndenumerate(
            metrics.divide(totals, totals.sum(1)[:, None])
        ):
            names = task.groups[place].name, task.answers[answer]
            lines["answers"].append((method, *names, int(totals[place, answer]), share))
        for (label, answer), total in np.ndenumerate(metrics.confusion(counts)):
            lines["confusion"].append(
                (method, task.answers[label], task.answers[answer], int(total))
            )
    return {name: pd.DataFrame(lines[name], columns=columns) for name, columns in _COLUMNS.items()}
