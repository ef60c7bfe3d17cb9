"""A transformer together with its tokenizer and its provenance."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from .errors import InputError
from .model.checkpoint import load_transformer, weight_files
from .model.config import parse_config
from .model.device import choose_device, choose_dtype, enough_memory
from .model.files import read_json
from .model.hub import locate
from .model.tokenizer import Tokenizer, load_tokenizer
from .model.transformer import Transformer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LanguageModel:
    """What `load_model` returns."""

    name: str
    revision: str | None
    folder: Path
    transformer: Transformer = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)

    def __deepcopy__(self, memo: object) -> "LanguageModel":
        return self  # It never changes, and scikit-learn's `clone` would copy gigabytes.

    def __reduce__(self) -> tuple[Callable[..., "LanguageModel"], tuple[str, ...]]:
        """A pickle holds no weights, only their commit on the Hub or their absolute folder."""
        dtype = str(self.transformer.dtype).removeprefix("torch.")
        place = f"{self.name.partition('@')[0]}@{self.revision}" if self.revision else self.folder
        return _unpickle, (self.name, str(place), str(self.transformer.device), dtype)

    @property
    def layer_count(self) -> int:
        """The number of layers that run."""
        return len(self.transformer.layers)

    @cached_property
    def weights_sha256(self) -> str:
        """The SHA-256 of the weight files' bytes, joined in the order of their names."""
        digest = hashlib.sha256()
        for path in weight_files(self.folder, self.transformer.config):
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        return digest.hexdigest()


def load_model(
    name: str | os.PathLike[str], *, device: str = "auto", dtype: str = "float32"
) -> LanguageModel:
    """Loads a folder, `weights/NAME`, or `owner/name[@revision]` from the Hugging Face Hub.

    `device` is auto, cpu, mps, cuda or cuda:N. `dtype` is that of the arithmetic.
    """
    target, arithmetic = choose_device(device), choose_dtype(dtype)
    folder, revision = locate(os.fspath(name))
    config = parse_config(read_json(folder / "config.json"))
    with enough_memory(target):
        transformer = load_transformer(folder, config, target, arithmetic)
    return LanguageModel(
        os.fspath(name), revision, folder.resolve(), transformer, load_tokenizer(folder)
    )


def _unpickle(name: str, place: str, device: str, dtype: str) -> LanguageModel:
    """Stored pickles name this function."""
    try:
        choose_device(device)
    except InputError:
        missing, device = device, str(choose_device("auto"))
        log.warning("The model was pickled on %s, which is absent here. Using %s.", missing, device)
    return replace(load_model(place, device=device, dtype=dtype), name=name)
