"""Finds a model's folder: a path, `weights/NAME`, or a name on the Hugging Face Hub.

The Hub's cache keeps the list of each commit's files. A cached model is complete when it holds
every listed file that we read, at its listed size. A complete model needs no network.
"""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from . import checkpoint
from .chat import find_template
from .checkpoint import ADAPTER, ADAPTER_WEIGHTS, INDEX, SINGLE, check_layout, damaged, read_json
from .config import parse_config
from .errors import InputError

Listing = Mapping[str, int | None]  # A repository's files, with their sizes where known.

_OPTIONAL = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "generation_config.json"),
)
_OLDER_VOCABULARY = re.compile(r"[^/]+\.model|vocab\.(json|txt)|merges\.txt")
_NAME = re.compile(r"([^@]+)(?:@((?!/|.*\.\.)[^\x00-\x20\\~^:?*\[]+))?")  # Git's rules follow @.


def locate(name: str, for_transformers: bool = False) -> tuple[Path, str | None]:
    """The folder, and its commit if it is from the Hub. transformers takes more kinds of model."""
    # os.path, because pathlib raises on an unknown ~user and on a name that is too long.
    for place in (os.path.expanduser(name), Path("weights", name)):  # noqa: PTH111
        if name and os.path.isdir(place):  # noqa: PTH112
            check_layout(place, [path.name for path in Path(place).iterdir()], for_transformers)
            return Path(place), None
    if os.path.isfile(name):  # noqa: PTH113
        raise InputError(f"{name} is a file. Give the folder that holds config.json.")
    parts = name.isascii() and not name.startswith("weights/") and _NAME.fullmatch(name)
    pinned = tomllib.loads(Path(__file__).with_name("revisions.toml").read_text("utf-8"))
    if parts and ("/" in parts[1] or for_transformers):  # Its oldest models have no owner.
        with suppress(errors.HFValidationError):
            folder = _snapshot(parts[1], parts[2] or pinned.get(parts[1], "main"), for_transformers)
            return folder, folder.name  # The cache names each snapshot after its commit.
    raise InputError(
        f"There is no model folder {name!r}, here or in weights/, and that is not a valid "
        "Hugging Face name. Give the folder that holds config.json, or owner/name[@revision], "
        "such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def _snapshot(repo: str, revision: str, for_transformers: bool) -> Path:
    """The cache's folder for this revision, after downloading whatever it lacks."""

    def download(names: list[str], offline: bool = False) -> Path:
        options: dict[str, Any] = {"allow_patterns": names, "local_files_only": offline}
        return Path(hub.snapshot_download(repo, revision=revision, **options))

    state = "is not cached"
    with suppress(errors.LocalEntryNotFoundError):
        folder = download([], offline=True)
        if not (names := next(filter(None, _missing(repo, folder, for_transformers)), None)):
            return folder
        state, revision = f"is cached without {names[0]}", folder.name  # A branch does not move.
    try:
        # This request fails at once without a network, where the later ones would keep retrying.
        hub.HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        folder = download(["config.json", ADAPTER])  # This also stores the list of files.
        revision = folder.name
        for names in filter(None, _missing(repo, folder, for_transformers)):
            download(names)
            if absent := [name for name in names if not (folder / name).exists()]:
                raise OSError(f"{absent[0]} did not arrive")
        return folder
    except Exception as error:  # The HTTP client's errors share no base with the Hub's own.
        if isinstance(error, InputError | ImportError):
            raise
        fault = f"The model {repo} {state} and could not be downloaded"
        raise InputError(f"{fault}. {_cause(error, revision)}") from error


def _missing(repo: str, folder: Path, for_transformers: bool) -> Iterator[list[str]]:
    """The files that we read and the folder lacks. Download each lot before asking for the next."""

    def lacking(names: list[str]) -> list[str]:
        for name in names:
            path, size = folder / name, listing.get(name)
            if is_listed and name not in listing:
                raise InputError(f"The repository {repo} has no {name}. Choose a complete model.")
            if path.exists() and size not in (None, found := path.stat().st_size):
                raise damaged(path, f"has {found:,} bytes, but the Hub's copy has {size:,}")
        return [name for name in names if not (folder / name).exists()]

    listing: Listing
    try:
        tree = hub.get_cached_repo_tree(repo, revision=folder.name)
        listing, is_listed = {file.path: file.size for file in tree}, True
        check_layout(f"The repository {repo}", listing, for_transformers)
    except errors.CachedRepoTreeNotFoundError:
        # transformers fills the cache file by file, and notes those that it found to be absent.
        asked = _OPTIONAL if find_template(folder) else (*_OPTIONAL, "chat_template.json")
        noted = {n: hub.try_to_load_from_cache(repo, n, revision=folder.name) for n in asked}
        names = [name for name in noted if noted[name] is not hub._CACHED_NO_EXIST]
        listing, is_listed = dict.fromkeys([*names, *(p.name for p in folder.iterdir())]), False
    has_base = SINGLE in listing or INDEX in listing or ADAPTER not in listing
    names = [n for n in (*_OPTIONAL, "chat_template.json", INDEX, ADAPTER) if n in listing]
    if "tokenizer.json" not in listing:
        names += list(filter(_OLDER_VOCABULARY.fullmatch, listing)) or ["tokenizer.json"] * has_base
    yield lacking(["config.json"] * has_base + names)
    # Weights come last, so that an unsupported model is refused before them.
    config = None if for_transformers else parse_config(read_json(folder / "config.json"))
    weights = [SINGLE] if SINGLE in listing else checkpoint.shard_names(folder, config) * has_base
    yield lacking(weights + [ADAPTER_WEIGHTS] * (ADAPTER in listing))


def _cause(error: BaseException, revision: str) -> str:
    """Why a download failed, and what to do about it."""
    if isinstance(error, errors.LocalEntryNotFoundError):  # It wraps the failed request.
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    reason = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
    reason = reason.rstrip(".")
    if isinstance(error, errors.GatedRepoError):
        return "It is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"It has no revision {revision!r}. Check what follows the @."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            "It was not found on the Hugging Face Hub or as a folder. Check the name, and for a "
            "private model run `hf auth login`."
        )
    if status:
        remedy = "Check `hf auth whoami` and any proxy" if status < 429 else "Try again later"
        return f"The Hub answered with HTTP {status} ({reason}). {remedy}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "Offline mode is on. Unset HF_HUB_OFFLINE, or give --model a local folder."
    return f"{reason}. Check the network and the free disk space, or give --model a local folder."
