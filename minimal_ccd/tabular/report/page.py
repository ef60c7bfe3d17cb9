"""Writes the self-contained page, and its tables and figures as files in a folder beside it."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from minimal_ccd.load.errors import printable
from minimal_ccd.porting import drawing
from minimal_ccd.tabular import files
from minimal_ccd.tabular.evaluation.estimates import Estimate
from minimal_ccd.tabular.methods import describe
from minimal_ccd.tabular.report import interpretations, verdicts
from minimal_ccd.tabular.report.cells import ReportTable, show, to_csv, to_latex
from minimal_ccd.tabular.report.figures import FIGURES
from minimal_ccd.tabular.report.tables import TABLES, across_models, for_notebook, make_tables
from minimal_ccd.tabular.report.view import View

FORMAT = 1
_INDEX = "files.json"
_PROVENANCE = ("task", "model", "settings", "rows", "left_out", "strengths", "hashes", "versions")


def folder_of(page: Path) -> Path:
    return page.with_suffix("")


def check_report(page: Path) -> list[Path]:
    """Refuses a place where a report would lose something. Returns the files in its folder."""
    files.check_ours(page, "report")
    folder, names = folder_of(page), "|".join(("models", *TABLES, *FIGURES))
    index, present = folder / _INDEX, sorted(folder.glob("[!.]*"))
    named = [p for p in present if re.fullmatch(rf"(\d+-)?({names})\.(csv|tex|svg|pdf)", p.name)]
    if index.exists():
        return files.check_listed(named, index)
    if files.is_ours(page, "report") and folder / "models.tex" in named:
        return named  # Version 0.1.0 wrote no index, so its page vouches for the folder.
    return files.check_listed([folder] if folder.is_file() else present, index)


def set_aside(page: Path, new_name: Path) -> None:
    """The page holds all that its folder does, so that is emptied. Its index keeps it ours."""
    if stale := {path: path.read_bytes() for path in check_report(page)}:
        index = files.make_index({"format": FORMAT}, {p.name: each for p, each in stale.items()})
        files.write_together({folder_of(page) / _INDEX: index}, stale)
    if page.exists():
        page.replace(new_name)


def write_report(views: Sequence[View], page: Path) -> None:
    check_report(page)
    overview = across_models(views)
    parts = _table_files("models", overview)
    sections = []
    for number, view in enumerate(views, 1):
        prefix = f"{number}-" if len(views) > 1 else ""
        tables = make_tables(view)
        for name, table in tables.items():
            parts |= _table_files(prefix + name, table)
        images = {}
        for name, plot in FIGURES.items() if view.has_groups else ():
            with drawing.style():
                if not (figure := plot.draw(view)):
                    continue
                drawn = {kind: drawing.to_bytes(figure, kind) for kind in ("svg", "pdf")}
            parts |= {f"{prefix}{name}.{kind}": content for kind, content in drawn.items()}
            images[name] = plot, base64.b64encode(drawn["svg"]).decode()
        provenance = list(_flatten({key: view.record[key] for key in _PROVENANCE}))
        sections.append({"view": view, "tables": tables, "images": images, "facts": provenance})

    html = _render("page", sections=sections, overview=overview)
    parts = {_INDEX: files.make_index({"format": FORMAT}, parts)} | parts
    new = {folder_of(page) / name: content for name, content in parts.items()}
    files.write_together(new | {page: html.encode()}, stale=check_report(page))


def notebook_html(view: View) -> str:
    return _render("notebook", view=view, tables=for_notebook(view))


def _render(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(say=verdicts, judge=interpretations.verdict, describe=describe)
    environment.filters["show"] = show
    environment.tests["estimate"] = lambda cell: isinstance(cell, Estimate)
    return environment.get_template(f"{name}.html.jinja").render(values)


def _table_files(name: str, table: ReportTable) -> dict[str, bytes]:
    return {f"{name}.csv": to_csv(table).encode(), f"{name}.tex": to_latex(table).encode()}


def _flatten(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}: ")
        elif value not in (None, [], ()):
            text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            yield f"{prefix}{key}".replace("_", " "), text
