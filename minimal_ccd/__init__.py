"""Fair-CCD, fairness-aware contrastive decoding, in plain PyTorch.

The whole method is five files: transformer.py, prompt.py, ccd.py, decode.py and metrics.py. Start
at `next_token` in decode.py. The folders are the application around them.

The names in `__all__` are the public interface, and later releases keep them working. The modules
are there to be read, and may change.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from .load.errors import InputError

if TYPE_CHECKING:
    from . import ccd
    from .ask.api import decide, four_prompts, generate
    from .ask.explanation import Explanation, Generation
    from .ask.model import LanguageModel, load_model
    from .decode import next_token
    from .engines.transformers import from_transformers
    from .prompt import Prompt, Templates
    from .tabular.api import explain, run, study
    from .tabular.estimator import FairCCDClassifier
    from .tabular.options import Options
    from .tabular.result import Result, load_result
    from .tabular.task.task import Task
    from .tabular.task.taskfile import load_task
    from .transformer import Config, Transformer

__version__ = "0.2.0"
__all__ = [
    "Config",
    "Explanation",
    "FairCCDClassifier",
    "Generation",
    "InputError",
    "LanguageModel",
    "Options",
    "Prompt",
    "Result",
    "Task",
    "Templates",
    "Transformer",
    "ccd",
    "decide",
    "explain",
    "four_prompts",
    "from_transformers",
    "generate",
    "load_model",
    "load_result",
    "load_task",
    "next_token",
    "run",
    "study",
]

# Imported on first use, so that `minimal_ccd.ccd` needs torch alone and `--help` is instant.
_HOMES = {
    ".ask.api": ("decide", "four_prompts", "generate"),
    ".decode": ("next_token",),
    ".engines.transformers": ("from_transformers",),
    ".ask.explanation": ("Explanation", "Generation"),
    ".ask.model": ("LanguageModel", "load_model"),
    ".transformer": ("Config", "Transformer"),
    ".prompt": ("Prompt", "Templates"),
    ".tabular.api": ("explain", "run", "study"),
    ".tabular.estimator": ("FairCCDClassifier",),
    ".tabular.result": ("Result", "load_result"),
    ".tabular.options": ("Options",),
    ".tabular.task.task": ("Task",),
    ".tabular.task.taskfile": ("load_task",),
}
for _home in [home for home in _HOMES if not Path(__path__[0], *home.split(".")[:-1]).exists()]:
    for _name in _HOMES.pop(_home):  # A copy with load/ and ask/ alone lacks these.
        __all__.remove(_name)

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "ccd":
            return import_module(".ccd", __name__)
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
