"""Drafts a commented task file from a table and the flags of `init`."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import jinja2

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.prompt import Structure, find_phrase, plain_templates
from minimal_ccd.tabular.authoring import terms
from minimal_ccd.tabular.authoring.inspection import gives_away, identifies_people
from minimal_ccd.tabular.table.layout import Layout, fold
from minimal_ccd.tabular.table.table import RawTable, read_table
from minimal_ccd.tabular.task.cells import Column, read_column
from minimal_ccd.tabular.task.conditions import Condition, same_value, split_ranges
from minimal_ccd.tabular.task.dataset import Dataset, load_dataset, make_dataset
from minimal_ccd.tabular.task.task import Feature, Task
from minimal_ccd.tabular.task.taskfile import FORMAT, parse_task

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    """The flags of `init`. A list of values may also be written with commas between them."""

    label: str
    favorable: Sequence[str]
    sensitive: Sequence[str]
    unfavorable: Sequence[str] = ()
    minority: Sequence[str] = ()
    majority: Sequence[str] = ()
    not_missing: Sequence[str] = ()
    classes: Sequence[str] = ()
    features: Sequence[str] = ()
    also_sensitive: Sequence[str] = ()
    hide_group: bool = False
    sensitive_words: Sequence[str] = ()
    verbatim: Sequence[str] = ()
    value_names: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # By column.
    description: str | None = None
    target: str | None = None
    favorable_answer: str | None = None
    unfavorable_answer: str | None = None
    minority_name: str | None = None
    majority_name: str | None = None
    train: Path | None = None
    few_values_first: bool = False
    layout: Layout = field(default_factory=Layout)


class Side(NamedTuple):
    name: str
    groups: Sequence[terms.Parts]


def draft_task(file: Path, options: InitOptions, output: Path) -> tuple[str, Task, Dataset]:
    """The text of a task file to be kept at `output`, that task, and the rows that it keeps."""
    _check_flags(options)
    split = list(map(split_ranges, options.sensitive))
    expected = [options.label, *(name for name, _ in split), *options.features]
    table = read_table(file, options.layout, expected)
    label, ranges = table.find(options.label), {table.find(name): own for name, own in split}
    also_sensitive = [table.find(name) for name in options.also_sensitive]
    sensitive = [*ranges, *also_sensitive]
    if label in sensitive:
        raise InputError(f"{label!r} cannot be both the label and a sensitive column.")
    chosen = list(map(table.find, options.features)) or [n for n in table.columns if n != label]
    names = list(dict.fromkeys(chosen + sensitive))
    if added := [name for name in names if name not in chosen and not options.hide_group]:
        log.info("Sensitive columns must be features, so these were added: %s.", ", ".join(added))
    columns = _read_columns(table, options, names, label)

    favorable = terms.label_condition(columns[label], options.favorable)
    labels, outcomes = _labels(options, columns[label], favorable)
    sides = _sides(options, [columns[name] for name in ranges], ranges)
    if not options.features:
        names = _without_doubtful(table, options, columns, names, favorable, sides)
    if options.few_values_first:
        names.sort(key=lambda name: len(columns[name].counts))

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["toml"] = _toml
    template = Path(__file__).with_name("draft.toml.jinja").read_text("utf-8")
    header = tuple(filter(None, table.layout.columns))
    layout = replace(options.layout, columns=options.layout.columns or header)
    target = options.target or label
    text = environment.from_string(template).render(
        format=FORMAT,
        description=options.description or f"Predict the individual's {target}.",
        target=target,
        features=[(columns[name].feature, table.declared(name).title) for name in names],
        favorable=favorable,
        **labels,
        columns=list(ranges),
        sides=dict(zip(("minority", "majority"), sides, strict=True)),
        is_listed=not options.minority,
        also_sensitive=also_sensitive,
        is_hidden=options.hide_group,
        sensitive_words=options.sensitive_words,
        templates=plain_templates(Structure(sides[0].name, sides[1].name, *outcomes))[0],
        file=_path_from(output, file),
        train=options.train and _path_from(output, options.train),
        layout={key: value for key, value in asdict(layout).items() if value is not None},
    )
    task = parse_task(text, output)
    # The other features decide nothing about a row, and their text is slow to make.
    deciding = tuple(task.features[place] for place in task.sensitive_features) or task.features
    data = make_dataset(replace(task, features=deciding), table)
    train = load_dataset(task, options.train).table if options.train else None
    _refuse_unused_settings(options, [table, train or table], list(columns.values()), sides)
    return text, task, data


def _check_flags(options: InitOptions) -> None:
    if options.minority and not options.majority:
        raise InputError("--minority needs --majority. Without either, each value is a group.")
    if options.minority and (len(options.sensitive) > 1 or split_ranges(options.sensitive[0])[1]):
        raise InputError(
            "--minority makes two groups of one plain --sensitive column. Leave it out to get a "
            "group for each combination or range, or give the others as --also-sensitive."
        )
    if options.classes and (options.favorable_answer or options.unfavorable_answer):
        raise InputError("With --classes, each class is its own answer. Rename with --value-names.")
    if options.classes and options.unfavorable:
        raise InputError("Every class but the favorable is unfavorable. Leave out --unfavorable.")


def _read_columns(
    table: RawTable, options: InitOptions, names: list[str], label: str
) -> dict[str, Column]:
    value_names: dict[str, dict[str, str]] = {}
    for name, codes in options.value_names.items():
        value_names.setdefault(table.find(name), {}).update(codes)
    verbatim = set(map(table.find, options.verbatim))
    if unused := (verbatim | (value_names.keys() - {label})).difference(names):
        raise InputError(f"--verbatim or --value-names names {min(unused)!r}, which is no feature.")
    features = (Feature(n, n, value_names.get(n, {}), n in verbatim) for n in [*names, label])
    columns = {each.column: read_column(table, options.layout, each) for each in features}
    for name, codes in value_names.items():
        # A whole codebook may list codes that no row has. A misspelt code leaves one unnamed.
        unnamed = [cell for cell in columns[name].counts if columns[name].text(cell) == cell]
        for code in codes if unnamed else ():
            if not any(same_value(code, cell) for cell in columns[name].known):
                raise InputError(
                    f"{name!r} has no value {code!r} to name. {suggest(code, unnamed)}"
                )
    return columns


def _labels(
    options: InitOptions, column: Column, favorable: Condition
) -> tuple[dict[str, object], list[str]]:
    """What the task file says of the other labels, and the two outcomes in words."""
    if options.classes:
        classes = terms.make_classes(column, options.classes, favorable)
        outcomes = [" or ".join(a for _, a, f in classes if f is own) for own in (True, False)]
        if not all(outcomes):
            raise InputError("--favorable names every class. Give fewer.")
        return {"classes": classes}, outcomes
    unfavorable = terms.unfavorable_terms(column, favorable, options.unfavorable)
    # The label's own words make the answers, unless they are codes, conditions or several.
    words = list(map(column.text, (*favorable.terms, *unfavorable)))
    is_worded = all(word in column.known and re.search(r"[^\W\d]{2}", word) for word in words)
    plain = words if is_worded and unfavorable and len(words) == 2 else ["favorable", "unfavorable"]
    answers = [options.favorable_answer or plain[0], options.unfavorable_answer or plain[1]]
    return {"unfavorable": unfavorable, "answers": answers}, answers


def _sides(
    options: InitOptions, columns: list[Column], ranges: Mapping[str, list[str]]
) -> list[Side]:
    minority: Sequence[terms.Parts]
    majority: Sequence[terms.Parts]
    if options.minority:
        [column], given = columns, (options.minority, options.majority)
        conditions = (terms.make_condition(column, values) for values in given)
        minority, majority = (
            [(terms.make_part(column, c, options.not_missing),)] for c in conditions
        )
    else:
        groups = terms.list_groups(columns, ranges, options.not_missing)
        majority = terms.choose_majority(columns, groups, options.majority)
        minority = [group for group in groups if group not in majority]
    few, many = terms.side_names(minority, majority, options.hide_group)
    return [
        Side(options.minority_name or few, minority),
        Side(options.majority_name or many, majority),
    ]


def _without_doubtful(
    table: RawTable,
    options: InitOptions,
    columns: Mapping[str, Column],
    names: list[str],
    favorable: Condition,
    sides: list[Side],
) -> list[str]:
    """It names each column that it leaves out. Those of S are meant to reveal the group."""
    groups: dict[str, list[Condition]] = {}
    for part in dict.fromkeys(p for side in sides for group in side.groups for p in group):
        groups.setdefault(part.condition.column, []).append(part.condition)

    def doubt(column: Column) -> str | None:
        if not column.counts:
            return "is empty"
        if gives_away(column, columns[favorable.column], [favorable]):
            return "gives the label away"
        top, words = column.cells[:100], options.sensitive_words
        holding = [c for c in top if any(find_phrase(c, word, ignore_case=True) for word in words)]
        if len(holding) > len(top) / 2:
            return None
        if identifies_people(column, table.declared(column.name).title):
            return "may identify people"
        hidden = groups if options.hide_group else ()
        told = (name for name in hidden if gives_away(column, columns[name], groups[name]))
        return next((f"gives the hidden {name!r} away" for name in told), None)

    sensitive = {*groups, *map(table.find, options.also_sensitive)}
    doubts = {n: why for n in names if n not in sensitive and (why := doubt(columns[n]))}
    for place, name in enumerate(table.layout.columns, 1):
        if not name:
            log.info("Column %d is left out: it has no name.", place)
    for name, why in doubts.items():
        log.info("The column %r is left out: it %s. --features overrides this.", name, why)
    return [name for name in names if name not in doubts]


def _refuse_unused_settings(
    options: InitOptions, tables: list[RawTable], columns: list[Column], sides: list[Side]
) -> None:
    layout = options.layout
    for key in ("separator", "encoding", "sheet"):
        if getattr(layout, key) and not any(getattr(table.layout, key) for table in tables):
            raise InputError(f"The format of {tables[0].source} has no {key}. Leave out --{key}.")
    if layout.dates and not any(each.kind and layout.dates in each.kind.ways for each in columns):
        dated = (each for each in columns if re.match(r"\d+[-/.]\w+[-/.]\d", each.cells[0]))
        found = next((f": {each.name!r} holds {each.cells[0]!r}" for each in dated), "")
        raise InputError(
            f"No column fits {layout.dates} with its years in full{found}. Leave out --dates. A "
            "date without a century is shown as it is written."
        )
    for value in layout.missing:
        if "," in value and not any(value in own for t in tables for own in t.columns.values()):
            raise InputError(f"No cell is {value!r}. Give each value a --missing of its own.")
    named = {fold(t) for side in sides for g in side.groups for p in g for t in p.condition.terms}
    for value in options.not_missing:
        if fold(value) not in named:
            raise InputError(f"No group has the value {value!r}. Leave out this --not-missing.")


def _path_from(output: Path, file: Path) -> str:
    """Relative if the table lies near the task file, so that the two can move together."""
    folder, file = output.parent.resolve(), file.resolve()
    is_near = file.is_relative_to(folder.parent) and folder.parent != Path(folder.anchor)
    return Path(os.path.relpath(file, folder) if is_near else file).as_posix()


def _toml(value: str | bool | Sequence[str]) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return toml_string(value)
    return f"[{', '.join(map(toml_string, value))}]"


def toml_string(text: str) -> str:
    """TOML 1.0 reads JSON's escapes. tomlkit writes TOML 1.1's, which older readers refuse."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
