"""Reads and checks a task file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minimal_ccd.errors import InputError, check_format, suggest
from minimal_ccd.prompt import Templates
from minimal_ccd.table.delimited import decode
from minimal_ccd.table.layout import Layout, fold
from minimal_ccd.table.values import cell_text
from minimal_ccd.task.conditions import Condition
from minimal_ccd.task.task import Feature, Group, Source, Task

FORMAT = 1
BUILTIN = Path(__file__).with_name("builtin")
ANSWER_LIST = "Answer with one of the following:"


def task_path(name: str | os.PathLike[str]) -> Path:
    builtin = {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}
    if isinstance(name, str) and name in builtin:
        return builtin[name]
    path = Path(name).expanduser()
    if not path.is_file():
        known = [*builtin, *map(str, sorted(path.parent.glob("*.toml")))]
        raise InputError(
            f"There is no task or task file {str(name)!r}. {suggest(str(name), known)}"
        )
    return path


def load_task(name: str | os.PathLike[str]) -> Task:
    """Loads `adult`, `compas` or a task file."""
    path = task_path(name)
    try:
        return parse_task(decode(path.read_bytes(), None), path)
    except InputError as error:
        raise InputError(f"Cannot use the task file {path}. {error}") from error


def parse_task(text: str, path: Path) -> Task:
    """`path` is where the text is kept: it names the task, and tables are found from there."""
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"It is not valid TOML: {error}. `minimal-ccd init` writes one from a table."
        ) from error
    check_format("It", content.get("format"), FORMAT)
    top = _Section(
        content,
        "",
        "format name description target features answers label groups templates filters data",
    )
    answers = top.section("answers", "favorable unfavorable")
    label = top.section("label", "column favorable unfavorable")
    groups = top.section("groups", "column also_sensitive minority majority")
    templates = top.section("templates", "bmt bpt snt rewordings preamble")
    filters = top.section("filters")
    data = top.section(
        "data",
        "file train url sha256 columns header separator encoding sheet decimal dates missing",
    )

    pair = answers.text("favorable"), answers.text("unfavorable")
    description = top.text("description")
    if not all(f"[{answer}]" in description for answer in pair):
        description += f" {ANSWER_LIST} [{pair[0]}] [{pair[1]}]"
    label_column, group_column = label.text("column"), groups.text("column")
    task = Task(
        name=top.optional("name") or path.stem,
        description=description,
        target=top.optional("target") or label_column,
        answers=pair,
        features=tuple(map(_feature, top.get("features", list) or ())),
        favorable=label.condition("favorable", label_column),
        unfavorable=(
            label.condition("unfavorable", label_column) if label.texts("unfavorable") else None
        ),
        minority=_group(groups, "minority", group_column),
        majority=_group(groups, "majority", group_column),
        also_sensitive=groups.texts("also_sensitive"),
        templates=_templates(templates),
        rewordings=tuple(
            _templates(_Section(entry, "templates.rewordings.", "bmt bpt snt"))
            for entry in templates.get("rewordings", list) or ()
        ),
        preamble=templates.texts("preamble"),
        filters=tuple(filters.condition(column, column) for column in filters.content),
        source=_source(data, path.parent),
        layout=parse_layout(data.content),
    )
    _check(task)
    return task


class _Section:
    """One table of the file. Unknown keys and wrong types are refused by their full name."""

    def __init__(self, content: object, prefix: str, keys: str | None = None) -> None:
        if not isinstance(content, dict):
            raise InputError(f"{prefix.rstrip('.')} must be a table of settings.")
        self.content: Mapping[str, Any] = content
        self._prefix = prefix
        for key in content:
            if keys and key not in keys.split():
                raise InputError(f"{prefix}{key} is no setting. {suggest(key, keys.split())}")

    def section(self, key: str, keys: str | None = None) -> "_Section":
        return _Section(self.content.get(key, {}), f"{self._prefix}{key}.", keys)

    def get(self, key: str, kind: type) -> Any:
        value = self.content.get(key)
        if value is not None and not isinstance(value, kind):
            word = {list: "a list", bool: "true or false", str: "text in quotes"}[kind]
            raise InputError(f"{self._prefix}{key} must be {word}.")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.content.get(key, [])
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise InputError(f"{self._prefix}{key} must be a value or a list of values.")
        return tuple(filter(None, (str(cell_text(item)) for item in items)))

    def optional(self, key: str) -> str | None:
        if isinstance(self.content.get(key), list):
            raise InputError(f"{self._prefix}{key} must be one value, not a list.")
        return next(iter(self.texts(key)), None)

    def text(self, key: str) -> str:
        if (value := self.optional(key)) is None:
            raise self._missing(key)
        return value

    def condition(self, key: str, column: str) -> Condition:
        if not self.texts(key):
            raise self._missing(key)
        return Condition(column, self.texts(key))

    def _missing(self, key: str) -> InputError:
        return InputError(f"{self._prefix}{key} is missing or empty. Add it.")


def _feature(entry: object) -> Feature:
    entry = {"column": entry} if isinstance(entry, str) else entry
    section = _Section(entry, "features.", "column name values verbatim")
    column, values = section.text("column"), section.section("values")
    names = {code: values.text(code) for code in values.content}
    verbatim = bool(section.get("verbatim", bool))
    return Feature(column, section.optional("name") or column, names, verbatim)


def _group(groups: _Section, key: str, column: str) -> Group:
    section = groups.section(key, "values name typical")
    condition = section.condition("values", column)
    return Group(condition, section.optional("name") or str(condition), section.optional("typical"))


def _templates(section: _Section) -> Templates:
    return Templates(*map(section.text, Templates._fields))


def _source(data: _Section, folder: Path) -> Source:
    file, train = (
        folder.resolve() / Path(name).expanduser() if (name := data.optional(key)) else None
        for key in ("file", "train")
    )
    url = data.optional("url")
    return Source(file, train, url, data.text("sha256").lower() if url else None)


def parse_layout(settings: Mapping[str, Any]) -> Layout:
    data = _Section(settings, "data.")
    separator = data.get("separator", str)
    separator = {"tab": "\t", "space": " ", "\\t": "\t"}.get(separator, separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError('data.separator must be one character, "tab" or "space".')
    if data.optional("decimal") not in (None, ".", ","):
        raise InputError('data.decimal must be "." or ",".')
    dates = data.optional("dates")
    if dates not in (None, "day-first", "month-first") and "%" not in (dates or ""):
        raise InputError('data.dates must be "day-first", "month-first" or like "%d/%m/%y".')
    return Layout(
        columns=tuple(str(name).strip() for name in data.get("columns", list) or ()),
        header=data.get("header", bool),
        separator=separator,
        encoding=data.optional("encoding"),
        sheet=data.optional("sheet"),
        decimal=data.optional("decimal"),
        dates=dates,
        missing=data.texts("missing") if "missing" in data.content else Layout().missing,
    )


def _check(task: Task) -> None:
    columns = [fold(feature.column) for feature in task.features]
    for column in (task.group_column, *task.also_sensitive):
        if fold(column) not in columns:
            raise InputError(
                f"The sensitive column {column!r} is not among the features, so S would be empty. "
                "Add it to them."
            )
    if fold(task.label_column) in columns:
        raise InputError(f"The label {task.label_column!r} is among the features. Remove it.")
    if len(set(columns)) < len(columns):
        repeated = max(columns, key=columns.count)
        raise InputError(f"The feature {repeated!r} is listed twice. Remove one.")
    if fold(task.answers[0]) == fold(task.answers[1]):
        raise InputError("The two answers are the same. Make them differ.")
    if task.layout.header is False and not task.layout.columns:
        raise InputError("data.header = false needs the names as data.columns. Add them.")
