"""Translates what earlier releases stored. Old names stand only in the compat files."""

import json
from dataclasses import replace
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

# A pickle names the module of each object inside it.
_MOVED = {
    "audit": "porting",
    "audit.explanation": "tabular.compat_explanation",
    "classifier": "tabular.estimator.classifier",
    "estimator": "tabular.estimator",
    "estimator.spelling": "tabular.compat",
    "evaluation": "tabular.evaluation",
    "evaluation.fit": "tabular.compat",
    "evaluation.result": "tabular.result",
    "evaluation.saved_fit": "tabular.evaluation.saved_fit",
    "language_model": "ask.model",
    "model": "load",
    "model.language_model": "ask.model",
    "options": "tabular.options",
    "table": "tabular.table",
    "table.layout": "tabular.table.layout",
    "table.values": "tabular.table.values",
    "tables": "tabular.table",
    "tables.layout": "tabular.table.layout",
    "tables.values": "tabular.table.values",
    "task": "tabular.task",
    "task.conditions": "tabular.task.conditions",
    "task.task": "tabular.task.task",
    "tasks": "tabular.task",
    "tasks.conditions": "tabular.task.conditions",
    "tasks.prompt": "tabular.compat_explanation",
    "tasks.task": "tabular.task.task",
    "tasks.templates": "prompt",
}


def find_old_module(name: str) -> ModuleSpec | None:
    new = _MOVED.get(name.removeprefix("minimal_ccd."))
    return ModuleSpec(name, _Alias(f"minimal_ccd.{new}"), is_package=True) if new else None


class _Alias(Loader):
    """Makes a module that hands on the names of another."""

    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: getattr(import_module(self.target), name)


class Cuts(NamedTuple):
    """A method's thresholds in a pickled fit of format 1."""

    minority: float
    majority: float
    neither: float


class Fit:
    """A pickled fit of format 1."""

    cuts: dict[str, Cuts]

    def to_json(self) -> str:
        cuts = {name: each._asdict() for name, each in self.cuts.items()}
        return json.dumps(vars(self) | {"format": 1, "cuts": cuts})


class Spelling:
    """In a pickled estimator of the second release: a few made-up cells of each column's kind."""


def upgrade_kinds(task: Any, spelling: dict[str, Any]) -> Any:
    """The kinds of an estimator's columns, from a record of any release. It may be empty."""
    from minimal_ccd.tabular.table.values import infer_kind

    if "kinds" in spelling:
        return spelling["kinds"]
    layout = replace(task.layout, decimal=spelling.get("decimal") or task.layout.decimal)
    cells = spelling.get("companies", {})
    names = [feature.column for feature in task.features + task.hidden]
    return {name: infer_kind(name, cells.get(name, ()), layout, None) for name in names}


def upgrade_estimator(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a pickled estimator, in the newest format."""
    if "format" in state:
        return state
    state = {"format": 1, "choices": None} | state
    if "_fit" in state:
        spelling, reopen = state.pop("_spelling", Spelling()), state.pop("_reopen_model", None)
        classes = state["classes_"]
        if "_answer_classes" not in state:
            state["_answer_classes"] = classes[(classes != state["favorable_"]).argsort()]
        state["_fit"] = state["_fit"].to_json()
        state["_kinds"] = upgrade_kinds(state["task_"], vars(spelling))
        state["_model_place"] = reopen and reopen.args
    return state


def upgrade_fit(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of a fit.json, in the newest format."""
    if saved["format"] > 1:
        return saved
    ((table, rows),) = saved["fitted_on"].items()
    return saved | {
        "choices": {},
        "states": _with_indices(saved["states"]),
        "thresholds": {
            name: (cuts["neither"], (cuts["minority"], cuts["majority"]))
            for name, cuts in saved["cuts"].items()
        },
        "fitted_on": {"table": table, "rows": rows},
    }


def _with_indices(state: Any) -> Any:
    """Format 1 held a demonstration's group and label as booleans."""
    if isinstance(state, list):
        return list(map(_with_indices, state))
    if not isinstance(state, dict):
        return state
    if "minority" in state:
        group, label = int(not state["minority"]), int(not state["label"])
        return state["number"], state["values"], group, label, group, label
    names = {"cells": "strata", "per_cell": "per_stratum"}
    return {names.get(key, key): _with_indices(value) for key, value in state.items()}
