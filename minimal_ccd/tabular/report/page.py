"""Writes the self-contained page, and its tables and figures as files in a folder beside it."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from minimal_ccd.load.errors import printable
from minimal_ccd.porting import drawing
from minimal_ccd.tabular.evaluation.estimates import Estimate
from minimal_ccd.tabular.evaluation.result import Result
from minimal_ccd.tabular.files import write_atomically
from minimal_ccd.tabular.methods import describe
from minimal_ccd.tabular.report import interpretations, verdicts
from minimal_ccd.tabular.report.cells import ReportTable, show, to_csv, to_latex
from minimal_ccd.tabular.report.figures import FIGURES
from minimal_ccd.tabular.report.folder import replace_files
from minimal_ccd.tabular.report.tables import TABLES, across_models, main_table, make_table
from minimal_ccd.tabular.report.view import View

_PROVENANCE = ("task", "model", "settings", "rows", "left_out", "fitted", "hashes", "versions")


def write_report(results: Sequence[Result], page: Path) -> None:
    """The page's folder must have passed `check_folder`."""
    views = [View(result) for result in results]
    overview = across_models(views)
    files: dict[str, str | bytes] = dict(_table_files("models", overview))
    sections = []
    for number, view in enumerate(views, 1):
        prefix = f"{number}-" if len(views) > 1 else ""
        tables = {name: make_table(name, view) for name in TABLES}
        for name, table in tables.items():
            files |= _table_files(prefix + name, table)
        images = {}
        for name, plot in FIGURES.items() if view.has_groups else ():
            with drawing.style():
                if not (figure := plot.draw(view)):
                    continue
                drawn = {kind: drawing.to_bytes(figure, kind) for kind in ("svg", "pdf")}
            files |= {f"{prefix}{name}.{kind}": content for kind, content in drawn.items()}
            images[name] = plot, base64.b64encode(drawn["svg"]).decode()
        record = {**view.record, "fitted": view.record.get("strengths", view.record["fitted"])}
        sections.append(
            {
                "view": view,
                "favored": verdicts.who_is_favored(view),
                "changes": verdicts.changes(view),
                "recommendation": verdicts.recommendation(view),
                "interpretations": interpretations.verdict(view),
                "tables": tables,
                "images": images,
                "provenance": list(_flatten({key: record[key] for key in _PROVENANCE})),
            }
        )

    write_atomically(page, _render("page", sections=sections, overview=overview, describe=describe))
    replace_files(page, files, {*TABLES, *FIGURES})


def notebook_html(result: Result) -> str:
    view = View(result)
    return _render("notebook", view=view, verdicts=verdicts.verdicts(view), table=main_table(view))


def _render(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["show"] = show
    environment.tests["estimate"] = lambda cell: isinstance(cell, Estimate)
    return environment.get_template(f"{name}.html.jinja").render(values)


def _table_files(name: str, table: ReportTable) -> dict[str, str]:
    return {f"{name}.csv": to_csv(table), f"{name}.tex": to_latex(table)} if table.rows else {}


def _flatten(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}: ")
        elif value not in (None, [], ()):
            text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            yield f"{prefix}{key}".replace("_", " "), text
