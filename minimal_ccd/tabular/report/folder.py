"""The folder beside a report's page. Only one that a report made is ever written in."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.evaluation.result import RECORD
from minimal_ccd.tabular.files import write_together

_MARK = "models.tex"  # Every report has this table.


def folder_of(page: Path) -> Path:
    return page.with_suffix("")


def check_folder(page: Path, flag: str) -> None:
    """`flag` is the one by which the user chose the place."""
    folder = folder_of(page)
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    if not (is_free or (folder / _MARK).exists()) or (folder / RECORD).exists():
        raise InputError(
            f"The report's tables and figures would go in {folder}, which holds other things. "
            f"Move it, or choose another {flag}."
        )


def replace_files(page: Path, files: Mapping[str, str | bytes], names: Collection[str]) -> None:
    """Also removes what an earlier report left of the tables and figures with these `names`."""
    folder = folder_of(page)
    write_together({folder / name: files[name] for name in (_MARK, *files)})
    for path in folder.iterdir():
        match = re.fullmatch(r"(?:\d+-)?(.+)\.(?:csv|tex|svg|pdf)", path.name)
        if match and match[1] in names and path.name not in files:
            path.unlink()
