"""Opens the files of a model's folder, and says how to replace a bad one."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from ..errors import InputError

_CACHED_FILE = re.compile(r"(.*)/models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


def damaged(path: Path, fault: str) -> InputError:
    """The error for a bad file. In the Hub's cache, only a forced download replaces one."""
    if cached := _CACHED_FILE.fullmatch(path.absolute().as_posix()):
        cache, repo, commit, name = cached.groups()
        command = ["hf", "download", repo.replace("--", "/"), name, "--force-download"]
        command += ["--revision", commit, "--cache-dir", cache]
        return InputError(f"{path} {fault}. To download it again, run `{shlex.join(command)}`.")
    return InputError(f"{path} {fault}. Copy or download it again from the model's source.")


def check_file(path: Path) -> Path:
    """Refuses a file that is missing, or that Git LFS has not fetched."""
    if not path.is_file():
        raise damaged(path, "is missing")
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    text = check_file(path).read_bytes()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise damaged(path, "does not hold a JSON object")
    return content
