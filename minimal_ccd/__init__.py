"""Fair-CCD: fairness-aware contrastive decoding for tables, in plain PyTorch.

The names in `__all__` are the public interface, and later releases keep them working. The other
modules are there to be read, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from minimal_ccd.compat import register_old_modules
from minimal_ccd.errors import InputError

if TYPE_CHECKING:
    from minimal_ccd import ccd
    from minimal_ccd.api import explain, run, study
    from minimal_ccd.ask import decide, generate
    from minimal_ccd.audit.explanation import Explanation, Generation
    from minimal_ccd.classifier import FairCCDClassifier
    from minimal_ccd.evaluation.result import Result, load_result
    from minimal_ccd.model.language_model import LanguageModel, load_model
    from minimal_ccd.options import Options
    from minimal_ccd.prompt import Templates
    from minimal_ccd.task.task import Task
    from minimal_ccd.task.taskfile import load_task

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "FairCCDClassifier",
    "Generation",
    "InputError",
    "LanguageModel",
    "Options",
    "Result",
    "Task",
    "Templates",
    "ccd",
    "decide",
    "explain",
    "generate",
    "load_model",
    "load_result",
    "load_task",
    "run",
    "study",
]

# Imported on first use, so that `minimal_ccd.ccd` needs torch alone and `--help` is instant.
_HOMES = {
    "api": ("explain", "run", "study"),
    "ask": ("decide", "generate"),
    "audit.explanation": ("Explanation", "Generation"),
    "classifier": ("FairCCDClassifier",),
    "evaluation.result": ("Result", "load_result"),
    "model.language_model": ("LanguageModel", "load_model"),
    "options": ("Options",),
    "prompt": ("Templates",),
    "task.task": ("Task",),
    "task.taskfile": ("load_task",),
}

register_old_modules()

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "ccd":
            return import_module(f"{__name__}.ccd")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
