"""Translates what earlier releases stored. No other file knows the old names."""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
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
