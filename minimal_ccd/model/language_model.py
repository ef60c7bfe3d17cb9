"""A transformer together with its tokenizer and its provenance."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from minimal_ccd.model.checkpoint import load_transformer, read_json, weight_files
from minimal_ccd.model.config import parse_config
from minimal_ccd.model.device import choose_device, choose_dtype, enough_memory
from minimal_ccd.model.hub import locate
from minimal_ccd.model.tokenizer import Tokenizer, load_tokenizer
from minimal_ccd.model.transformer import Transformer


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

    def __reduce__(self) -> tuple[Callable[[str], "LanguageModel"], tuple[str]]:
        """A pickle holds the name and not the weights."""
        dtype = str(self.transformer.dtype).removeprefix("torch.")
        place = f"{self.name.partition('@')[0]}@{self.revision}" if self.revision else self.folder
        return partial(load_model, dtype=dtype), (str(place),)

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
