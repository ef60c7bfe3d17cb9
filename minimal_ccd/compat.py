"""Translates what earlier releases stored. No other file knows the old names."""

import json
import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

_MOVED = {
    "evaluation.fit": "compat",
    "tables": "table",
    "tables.layout": "table.layout",
    "tasks": "task",
    "tasks.conditions": "task.conditions",
    "tasks.task": "task.task",
    "tasks.templates": "prompt",
}


def register_old_modules() -> None:
    """A pickle names the module of each object inside it."""
    for old, new in _MOVED.items():
        alias = sys.modules[f"minimal_ccd.{old}"] = _Alias(f"minimal_ccd.{old}")
        alias.target = f"minimal_ccd.{new}"


class _Alias(ModuleType):
    target: str

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") and name != "__path__":
            raise AttributeError(name)
        return getattr(import_module(self.target), name)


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
