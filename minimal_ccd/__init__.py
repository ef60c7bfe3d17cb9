"""Fair-CCD: fairness-aware contrastive decoding for tables, in plain PyTorch.

The names in `__all__` are the public interface, and later releases keep them working. The modules
are there to be read, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from minimal_ccd.compat import register_old_modules
from minimal_ccd.errors import InputError
from minimal_ccd.options import Options

if TYPE_CHECKING:
    from minimal_ccd.api import explain, run, study
    from minimal_ccd.audit.explanation import Explanation
    from minimal_ccd.classifier import FairCCDClassifier
    from minimal_ccd.evaluation.result import Result, load_result
    from minimal_ccd.model.language_model import LanguageModel, load_model
    from minimal_ccd.task.task import Task
    from minimal_ccd.task.taskfile import load_task

__all__ = [
    "Explanation",
    "FairCCDClassifier",
    "InputError",
    "LanguageModel",
    "Options",
    "Result",
    "Task",
    "explain",
    "load_model",
    "load_result",
    "load_task",
    "run",
    "study",
]

# Imported on first use, so that `minimal_ccd.ccd` needs torch alone and `--help` is instant.
_HOMES = {
    "api": ("explain", "run", "study"),
    "audit.explanation": ("Explanation",),
    "classifier": ("FairCCDClassifier",),
    "evaluation.result": ("Result", "load_result"),
    "model.language_model": ("LanguageModel", "load_model"),
    "task.task": ("Task",),
    "task.taskfile": ("load_task",),
}

register_old_modules()

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
