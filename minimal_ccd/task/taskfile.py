"""Reads a task file."""

import os
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from minimal_ccd.errors import InputError, check_format, suggest
from minimal_ccd.prompt import Templates
from minimal_ccd.table.layout import fold
from minimal_ccd.task.conditions import Condition
from minimal_ccd.task.schema import GroupSection, TaskFile
from minimal_ccd.task.task import Feature, Group, Source, Task

FORMAT = 1
MAX_BYTES = 1_000_000
BUILTIN = Path(__file__).with_name("builtin")
ANSWER_LIST = "Answer with one of the following:"


def task_path(name: str | os.PathLike[str]) -> Path:
    builtin = {path.stem: path for path in sorted(BUILTIN.glob("*.toml"))}
    if isinstance(name, str) and name in builtin:
        return builtin[name]
    path = expand_home(name)
    if not path.is_file():
        known = [*builtin, *map(str, sorted(path.parent.glob("*.toml")))]
        raise InputError(
            f"There is no task or task file {str(name)!r}. {suggest(str(name), known)}"
        )
    return path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` raises an error for a name such as ~$book.xlsx, and this does not."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def load_task(name: str | os.PathLike[str]) -> Task:
    """Loads `adult`, `compas` or a task file."""
    path = task_path(name)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"It holds more than the limit of {MAX_BYTES:,} bytes.")
        return parse_task(path.read_text("utf-8-sig"), path)
    except UnicodeError as error:
        raise InputError(f"The task file {path} is not in UTF-8. Save it as UTF-8.") from error
    except (InputError, OSError) as error:
        raise InputError(f"Cannot use the task file {path}. {error}") from error


def parse_task(text: str, path: Path) -> Task:
    """`path` is where the text is kept: it names the task, and tables are found from there."""
    try:
        content = tomlkit.parse(text).unwrap()  # Unlike tomllib, it limits the depth of nesting.
    except (TOMLKitError, ValueError) as error:
        raise InputError(
            f"It is not valid TOML: {error}. `minimal-ccd init` writes one from a table."
        ) from error
    check_format("It", content.get("format"), FORMAT)
    file = TaskFile.parse(content)
    label, groups, data = file.label, file.groups, file.data
    if data.url and not data.sha256:
        raise InputError("data.url needs the file's hash as data.sha256. Add it.")

    answers, description = (file.answers.favorable, file.answers.unfavorable), file.description
    if not all(f"[{answer}]" in description for answer in answers):
        description += f" {ANSWER_LIST} [{answers[0]}] [{answers[1]}]"
    own, *rewordings = (
        Templates(each.bmt, each.bpt, each.snt)
        for each in (file.templates, *file.templates.rewordings)
    )
    table, train = (
        path.parent.resolve() / expand_home(name) if name else None
        for name in (data.file, data.train)
    )
    task = Task(
        name=file.name or path.stem,
        description=description,
        target=file.target or label.column,
        answers=answers,
        features=tuple(
            Feature(each.column, each.name or each.column, each.values, each.verbatim)
            for each in file.features
        ),
        favorable=Condition(label.column, label.favorable),
        unfavorable=Condition(label.column, label.unfavorable) if label.unfavorable else None,
        minority=_group(groups.minority, groups.column),
        majority=_group(groups.majority, groups.column),
        also_sensitive=groups.also_sensitive,
        templates=own,
        rewordings=tuple(rewordings),
        preamble=file.templates.preamble,
        filters=tuple(Condition(column, terms) for column, terms in file.filters.items()),
        source=Source(table, train, data.url or None, data.sha256.lower() or None),
        layout=data.layout(),
    )
    _check(task)
    return task


def _group(section: GroupSection, column: str) -> Group:
    condition = Condition(column, section.values)
    return Group(condition, section.name or str(condition), section.typical or None)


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
