"""Reads a task file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from minimal_ccd.load.errors import InputError, check_format, suggest
from minimal_ccd.metrics import FAVORABLE, MAJORITY, MINORITY, UNFAVORABLE
from minimal_ccd.prompt import Templates
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.schema import GroupSection, GroupsSection, SideSection, TaskFile
from minimal_ccd.tabular.task.task import MOST_ANSWERS, MOST_GROUPS, Feature, Group, Source, Task

FORMAT = 3  # 2 added listed groups and classes, and 3 hidden groups and sensitive words.
MAX_BYTES = 1_000_000
BUILTIN = Path(__file__).with_name("builtin")
ANSWER_LIST = "Answer with one of the following:"
_MISSING = "is missing or empty. Add it."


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

    labels, description = _labels(file), file.description
    if not all(f"[{answer}]" in description for answer in labels["answers"]):
        description += f" {ANSWER_LIST} {' '.join(f'[{answer}]' for answer in labels['answers'])}"
    own, *rewordings = (
        Templates(each.bmt, each.bpt, each.snt)
        for each in (file.templates, *file.templates.rewordings)
    )
    table, train = (
        path.parent.resolve() / expand_home(name) if name else None
        for name in (data.file, data.train)
    )
    features = [Feature(f.column, f.name or f.column, f.values, f.verbatim) for f in file.features]
    # A hidden column may stand among the features all the same, to name its codes.
    listed = {fold(feature.column): feature for feature in features}
    hidden = {fold(c): listed.get(fold(c), Feature(c, c)) for c in groups.column if groups.hidden}
    task = Task(
        name=file.name or path.stem,
        description=description,
        target=file.target or label.column,
        features=tuple(each for each in features if fold(each.column) not in hidden),
        hidden=tuple(hidden.values()),
        sensitive_words=groups.sensitive_words,
        also_sensitive=groups.also_sensitive,
        templates=own,
        rewordings=tuple(rewordings),
        preamble=file.templates.preamble,
        filters=tuple(Condition(column, terms) for column, terms in file.filters.items()),
        source=Source(table, train, data.url or None, data.sha256.lower() or None),
        layout=data.layout(),
        **labels,
        **_groups(groups),
    )
    _check(task)
    return task


def _labels(file: TaskFile) -> dict[str, Any]:
    """The fields of a task that concern its answers."""
    label, column = file.label, file.label.column
    if not label.classes:
        if not (file.answers and label.favorable):
            raise InputError(f"{'label.favorable' if file.answers else 'answers'} {_MISSING}")
        return {
            "answers": (file.answers.favorable, file.answers.unfavorable),
            "favorable": Condition(column, label.favorable),
            "unfavorable": Condition(column, label.unfavorable) if label.unfavorable else None,
        }
    if file.answers or label.favorable or label.unfavorable:
        raise InputError("label.classes replaces answers, favorable and unfavorable. Remove those.")
    good, bad = ([c for c in label.classes if c.favorable is kind] for kind in (True, False))
    if not (good and bad):
        raise InputError("label.classes needs a class with favorable = true, and one without.")
    return {
        "answers": tuple(each.answer for each in label.classes),
        "favorable": Condition(column, tuple(value for each in good for value in each.values)),
        "unfavorable": Condition(column, tuple(value for each in bad for value in each.values)),
        "classes": tuple(Condition(column, each.values) for each in label.classes),
        "outcomes": tuple(FAVORABLE if c.favorable else UNFAVORABLE for c in label.classes),
    }


def _groups(section: GroupsSection) -> dict[str, Any]:
    """The fields of a task that concern its groups."""
    minority, of_minority = _side("minority", section.minority, section.column)
    majority, of_majority = _side("majority", section.majority, section.column)
    is_listed = section.minority.groups or section.majority.groups
    return {
        "minority": minority,
        "majority": majority,
        "listed_groups": (*of_minority, *of_majority) if is_listed else (),
        "sides": (*(MINORITY for _ in of_minority), *(MAJORITY for _ in of_majority)),
    }


def _side(key: str, side: SideSection, columns: tuple[str, ...]) -> tuple[Group, list[Group]]:
    """The side as a whole, and its groups."""
    if side.groups and (side.values or side.typical):
        raise InputError(f"groups.{key} has both groups and values of its own. Keep one of them.")
    if not side.groups and (len(columns) > 1 or not side.values):
        raise InputError(f"groups.{key}.{'groups' if len(columns) > 1 else 'values'} {_MISSING}")
    groups = [_group(each, columns) for each in side.groups]
    terms = side.values or tuple(dict.fromkeys(t for each in groups for t in each.condition.terms))
    condition = Condition(columns[0], terms)
    name = side.name or " or ".join(each.name for each in groups) or str(condition)
    whole = Group(condition, name, side.typical or None)
    return whole, groups or [whole]


def _group(section: GroupSection, columns: tuple[str, ...]) -> Group:
    if section.values.keys() != set(columns) or not section.typical.keys() <= set(columns):
        raise InputError(
            f"The group {section.name!r} needs values for the columns {[*columns]} alone."
        )
    first, *rest = (
        Group(Condition(name, section.values[name]), section.name, section.typical.get(name))
        for name in columns
    )
    return replace(first, crossed=tuple(rest))


def _check(task: Task) -> None:
    columns = [fold(feature.column) for feature in task.features]
    hidden = [fold(feature.column) for feature in task.hidden]
    if hidden and not (columns and (task.sensitive_words or task.also_sensitive)):
        raise InputError(
            "With the group hidden, S needs a feature that reveals it. Give words such as she and "
            "he as groups.sensitive_words (init --sensitive-words), or a column of names as "
            "groups.also_sensitive (init --also-sensitive)."
        )
    for column in (*([] if hidden else task.group_columns), *task.also_sensitive):
        if fold(column) in hidden:
            raise InputError(f"{column!r} is hidden, so it cannot be also sensitive. Choose one.")
        if fold(column) not in columns:
            raise InputError(
                f"The sensitive column {column!r} is not among the features, so S would be empty. "
                "Add it to them."
            )
    if fold(task.label_column) in columns + hidden:
        raise InputError(f"The label {task.label_column!r} is among the features. Remove it.")
    if len(set(columns)) < len(columns):
        repeated = max(columns, key=columns.count)
        raise InputError(f"The feature {repeated!r} is listed twice. Remove one.")
    if len(set(map(fold, task.answers))) < len(task.answers):
        raise InputError("Two answers are the same. Make them differ.")
    if task.listed_groups and len({fold(each.name) for each in task.groups}) < len(task.groups):
        raise InputError("Two groups have the same name. Make them differ.")
    if len(task.groups) > MOST_GROUPS or len(task.answers) > MOST_ANSWERS:
        raise InputError(
            f"A task may have {MOST_GROUPS} groups and {MOST_ANSWERS} classes, and this has "
            f'{len(task.groups)} and {len(task.answers)}. Join values into ranges such as "< 25".'
        )
    if task.layout.header is False and not task.layout.columns:
        raise InputError("data.header = false needs the names as data.columns. Add them.")
