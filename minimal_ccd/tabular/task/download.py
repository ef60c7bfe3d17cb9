"""Fetches a task's table from its URL once, and checks it by hash."""

import hashlib
import http.client
import logging
import os
import re
import urllib.request
from pathlib import Path

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.files import write_atomically
from minimal_ccd.tabular.table.layout import LIMITS

log = logging.getLogger(__name__)


def fetch(url: str, sha256: str) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", sha256) or not re.match("https?://", url):
        raise InputError("data.url must start with http, and data.sha256 be 64 hexadecimal digits.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "minimal-ccd" / sha256
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    log.info("Downloading %s", url)
    remedy = "Get the file yourself and give it as --data FILE."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(LIMITS["bytes"])
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url} ({error}). {remedy}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"The file at {url} does not have the task's SHA-256. {remedy}")
    write_atomically(path, content)
    return path
