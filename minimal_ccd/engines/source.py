"""Which code computes the model's outputs, so that no edit to it goes unnoticed.

released.toml lists the hashes of the unedited code. `make release` brings it up to date.
"""

import hashlib
import inspect
import tomllib
from collections.abc import Iterable
from functools import cache
from importlib.util import module_from_spec
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from torch import nn

from .. import ccd, decode, transformer
from ..load.checkpoint import is_as_built
from ..transformer import Transformer

_PACKAGE = Path(__file__).parents[1]
# Prompts are not here, because their tokens are in a key. Methods are, for their free answers.
_COMPUTING = (
    *("transformer.py", "ccd.py", "decode.py", "ask/model.py", "load/*.py", "engines/*.py"),
    "tabular/methods/*.py",
)
_REPLACED = {  # By the fast engine.
    transformer: (
        *("attention", "repeat_heads", "Attention.__init__", "Attention.attend", "MLP.forward"),
        *("Linear", "Head", "Transformer.forward"),
    ),
    decode: ("PaddedBatch", "pad_left"),
}


def _sha256(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()


@cache
def _on_disk(module: ModuleType) -> ModuleType:
    assert module.__spec__ and module.__spec__.loader
    fresh = module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(fresh)
    return fresh


# On import, so that they are of the source that runs.
SOURCE_SHA256 = _sha256(
    path.read_text("utf-8") for pattern in _COMPUTING for path in sorted(_PACKAGE.glob(pattern))
)
REPLACED_SHA256 = _sha256(
    inspect.getsource(attrgetter(name)(_on_disk(module)))
    for module, names in _REPLACED.items()
    for name in names
)
RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text("utf-8"))


def origins(engine: str = "") -> list[bytes]:
    """Whose stored outputs may be used, this source's first. Releases give the same numbers."""
    releases = RELEASED["source"].values() if engine == "fast" else []  # Others stored hooked ones.
    others = [*releases, ""] if SOURCE_SHA256 in releases else []  # The first two stored no origin.
    return [bytes.fromhex(each)[:8] for each in dict.fromkeys([SOURCE_SHA256, *others])]


def is_changed_in_memory(model: object) -> bool:
    """Whether the reference or the model is not what its files say: by a hook, for example."""
    if any(
        _definitions(each) != _definitions(_on_disk(each)) for each in (transformer, ccd, decode)
    ):
        return True
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    return isinstance(model, Transformer) and not is_as_built(model)


def _definitions(module: ModuleType) -> dict[str, object]:
    """The code of its functions and methods, and its numbers."""
    found = dict(vars(module))
    for name, kind in vars(module).items():
        if isinstance(kind, type) and kind.__module__ == module.__name__:
            found |= {f"{name}.{method}": each for method, each in vars(kind).items()}
    code = {name: getattr(each, "__code__", each) for name, each in found.items()}
    return {n: c for n, c in code.items() if inspect.iscode(c) or isinstance(c, int | float)}
