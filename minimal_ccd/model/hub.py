"""Finds a model's folder: a path, `weights/NAME`, or a name on the Hugging Face Hub."""

import re
import tomllib
from pathlib import Path

from minimal_ccd.errors import InputError
from minimal_ccd.model.checkpoint import INDEX, read_json, shard_names
from minimal_ccd.model.config import parse_config

_TOKENIZERS = ("tokenizer.json", "tokenizer.model")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
]


def locate(name: str) -> tuple[Path, str | None]:
    """The folder, and its commit if it is from the Hub. A cached model needs no network."""
    repo, _, revision = name.partition("@")
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo) and not repo.startswith("weights/")
    for folder in (Path(name).expanduser(), Path("weights", name)):
        if name and folder.is_dir():
            return folder, None
    if not is_hub_name:
        raise InputError(
            f"There is no model folder {name!r}, here or in weights/. Give the folder that holds "
            "config.json, or a Hugging Face name such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    pinned = tomllib.loads(Path(__file__).with_name("revisions.toml").read_text("utf-8"))
    revision = revision or pinned.get(repo, "main")
    folder = _cached(repo, revision) or _download(repo, revision)
    return folder, folder.name  # The cache names each snapshot after its commit.


def _shards(folder: Path) -> list[str]:
    return shard_names(folder, parse_config(read_json(folder / "config.json")))


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZERS)


def _cached(repo: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [*_shards(folder), "tokenizer_config.json"]
    return folder if _has_tokenizer(folder) and all((folder / n).exists() for n in needed) else None


def _download(repo: str, revision: str) -> Path:
    # The small files come first, so that an unsupported model is refused before its weights move.
    folder = _fetch(repo, revision, _SMALL_FILES)
    rest = _shards(folder) + ([] if _has_tokenizer(folder) else ["tokenizer.model"])
    return _fetch(repo, folder.name, rest)


def _fetch(repo: str, revision: str, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=files))
    except Exception as error:  # The HTTP client's errors share no base with the Hub's own.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.GatedRepoError):
            problem = "is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        elif isinstance(cause, errors.RevisionNotFoundError):
            problem = f"has no revision {revision!r}. Check what follows the @"
        elif isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code < 429:
            problem = (
                f"was not found on the Hugging Face Hub (HTTP {cause.response.status_code}) or as "
                "a folder. Check the name; for a private or gated model, run `hf auth login`"
            )
        else:
            reason = str(cause or error).strip().partition("\n")[0].rstrip(".")
            problem = (
                f"is not cached and could not be downloaded ({reason}). Check the network and "
                "the free disk space, or give --model a local folder"
            )
        raise InputError(f"The model {repo} {problem}.") from error
