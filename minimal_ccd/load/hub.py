"""Finds a model's folder: a path, `weights/NAME`, or a name on the Hugging Face Hub.

The Hub's cache keeps the list of each commit's files. A cached model is complete when it holds
every listed file that we read, at its listed size. A complete model needs no network.
"""

import logging
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub as hub  # Its parts are imported when first used.
from huggingface_hub import constants

from .checkpoint import INDEX, SINGLE, check_layout, damaged, read_json, shard_names
from .config import parse_config
from .errors import InputError, is_our_fault

log = logging.getLogger(__name__)

Listing = Mapping[str, int | None]  # A repository's files, with their sizes where known.

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_OPTIONAL = (
    _SETTINGS,
    _TEMPLATE,
    "chat_template.json",
    "special_tokens_map.json",
    "generation_config.json",
    INDEX,
)
_FORBIDDEN_IN_REVISION = re.compile(r"^/|\.\.|[\x00-\x20\\~^:?*\[]")  # By Git's rules.


def locate(name: str) -> tuple[Path, str | None]:
    """The folder, and its commit if it is from the Hub."""
    # os.path, because pathlib raises on an unknown ~user and on a name that is too long.
    for place in (os.path.expanduser(name), Path("weights", name)):  # noqa: PTH111
        if name and os.path.isdir(place):  # noqa: PTH112
            check_layout(place, [path.name for path in Path(place).iterdir()])
            return Path(place), None
    repo, _, revision = name.partition("@")
    if os.path.isfile(name):  # noqa: PTH113
        raise InputError(f"{name} is a file. Give the folder that holds config.json.")
    if not _is_repository_name(repo) or _FORBIDDEN_IN_REVISION.search(revision):
        raise InputError(
            f"There is no model folder {name!r}, here or in weights/, and that is not a valid "
            "Hugging Face name. Give the folder that holds config.json, or owner/name[@revision], "
            "such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    pinned = tomllib.loads(Path(__file__).with_name("revisions.toml").read_text("utf-8"))
    folder = _snapshot(repo, revision or pinned.get(repo, "main"))
    return folder, folder.name  # The cache names each snapshot after its commit.


def _is_repository_name(repo: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo)
    except ValueError:
        return False
    return repo.isascii() and "/" in repo and not repo.startswith("weights/")


def _snapshot(repo: str, revision: str) -> Path:
    """The cache's folder for this revision, after downloading whatever it lacks."""
    unconfirmed, state = None, "is not cached"
    config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
    if isinstance(config, str):
        folder = Path(config).parent
        listing = _cached_listing(repo, folder)
        if name := next(_missing(folder, listing or _presumed_listing(repo, folder)), None):
            state = f"is cached without {name}"
        elif listing:
            return folder
        else:  # It looks complete. The Hub confirms that once, and the branch stays at its commit.
            unconfirmed, revision, state = folder, folder.name, "is only partly cached"
    try:
        return _download(repo, revision)
    except Exception as error:  # The HTTP client's errors share no base with the Hub's own.
        if isinstance(error, InputError) or is_our_fault(error):
            raise
        if unconfirmed and not _cached_listing(repo, unconfirmed):
            log.warning("Using the cached %s. The Hub could not confirm that it is complete.", repo)
            return unconfirmed
        raise InputError(
            f"The model {repo} {state} and could not be downloaded. {_cause(error, revision)}"
        ) from error


def _cached_listing(repo: str, folder: Path) -> Listing | None:
    """None if the cache was filled file by file, as transformers does, or by an older library."""
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {f.path: f.size for f in hub.get_cached_repo_tree(repo, revision=folder.name)}
    except CachedRepoTreeNotFoundError:
        return None


def _presumed_listing(repo: str, folder: Path) -> Listing:
    """The folder's files, its settings and a chat template, unless known not to exist."""
    names = {path.name for path in folder.iterdir()} | {_SETTINGS}
    settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    if not settings.get("chat_template") and "chat_template.json" not in names:
        names.add(_TEMPLATE)
    return {
        name: None
        for name in names
        if hub.try_to_load_from_cache(repo, name, revision=folder.name) is not hub._CACHED_NO_EXIST
    }


def _needed(folder: Path, listing: Listing) -> Iterator[str]:
    """The files that we read. Weights come last, so an unsupported model is refused before them."""
    yield "config.json"
    config = parse_config(read_json(folder / "config.json"))
    is_sentencepiece = "tokenizer.model" in listing and "tokenizer.json" not in listing
    yield "tokenizer.model" if is_sentencepiece else "tokenizer.json"
    yield from (name for name in _OPTIONAL if name in listing)
    yield from [SINGLE] if SINGLE in listing else shard_names(folder, config)


def _missing(folder: Path, listing: Listing) -> Iterator[str]:
    """The needed files that the folder lacks. Download each before asking for the next."""
    for name in _needed(folder, listing):
        path, size = folder / name, listing.get(name)
        if not path.exists():
            yield name
        elif size not in (None, found := path.stat().st_size):
            raise damaged(path, f"has {found:,} bytes, but the Hub's copy has {size:,}")


def _download(repo: str, revision: str) -> Path:
    # This request fails at once without a network, where the later ones would keep retrying.
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    info = hub.HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=timeout)
    listing = {file.rfilename: file.size for file in info.siblings or ()}
    check_layout(f"The repository {repo}", listing)
    # This stores the listing, and the commit that a branch stands at.
    folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns="config.json"))
    for name in _missing(folder, listing):
        if name not in listing:
            raise InputError(f"The repository {repo} has no {name}. Choose a complete model.")
        hub.hf_hub_download(repo, name, revision=folder.name)
    return folder


def _cause(error: BaseException, revision: str) -> str:
    """Why a download failed, and what to do about it."""
    from huggingface_hub import errors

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
    if status in (401, 403):
        return (
            f"Access was refused (HTTP {status}: {reason}). Check that your token is valid and may "
            "read this repository (`hf auth whoami`), and that no proxy or mirror blocks it."
        )
    if status:
        return f"The Hub answered with HTTP {status} ({reason}). Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "Offline mode is on. Unset HF_HUB_OFFLINE, or give --model a local folder."
    return f"{reason}. Check the network and the free disk space, or give --model a local folder."
