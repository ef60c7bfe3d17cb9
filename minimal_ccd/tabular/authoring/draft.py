"""Drafts a commented task file from a table and the flags of `init`."""

import json
import logging
import os
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import jinja2

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.prompt import Structure, plain_templates
from minimal_ccd.tabular.authoring.groups import choose_majority, list_groups, side_names
from minimal_ccd.tabular.authoring.inspection import (
    SAMPLE_ROWS,
    few_values_first,
    gives_label_away,
    identifiers,
)
from minimal_ccd.tabular.authoring.terms import (
    as_codes,
    make_classes,
    make_condition,
    make_group,
    unfavorable_values,
)
from minimal_ccd.tabular.table.layout import Columns, Layout, fold
from minimal_ccd.tabular.table.table import RawTable, read_table
from minimal_ccd.tabular.task.cells import Column, read_columns
from minimal_ccd.tabular.task.conditions import same_value, split_ranges
from minimal_ccd.tabular.task.dataset import (
    Selection,
    load_table,
    make_dataset,
    select_rows,
    without_sensitive_tokens,
)
from minimal_ccd.tabular.task.task import Feature, Group, Task
from minimal_ccd.tabular.task.taskfile import parse_task

log = logging.getLogger(__name__)

_INSPECTED_ROWS = 2000
_WORTHWHILE_SAVING = 0.05


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    """The flags of `init`. A list of values may also be written with commas between them."""

    label: str
    favorable: Sequence[str]
    sensitive: Sequence[str]
    minority: Sequence[str] = ()
    majority: Sequence[str] = ()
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
    groups: list[Group]


def draft_task(file: Path, options: InitOptions, output: Path) -> tuple[str, Task, Selection]:
    """The text of a task file to be kept at `output`, that task, and the rows that it keeps."""
    _check_flags(options)
    split = list(map(split_ranges, options.sensitive))
    expected = [options.label, *(name for name, _ in split), *options.features]
    table = read_table(file, options.layout, expected)
    label, ranges = table.find(options.label), {table.find(name): own for name, own in split}
    also_sensitive = [table.find(name) for name in options.also_sensitive]
    chosen = list(map(table.find, options.features)) or list(table.columns)
    wanted = list(dict.fromkeys([*chosen, *ranges, *also_sensitive, label]))
    columns = read_columns(table, options.layout, _features(table, options, wanted))
    names = _feature_names(table, options, columns, label, [*ranges, *also_sensitive])
    _check_named_columns(table, options, columns, names, label)
    names = _ordered({name: columns[name].cells for name in names}, options.few_values_first)

    labels, outcomes = _labels(options, columns[label])
    sides = _sides(options, [columns[name] for name in ranges], ranges)
    target = options.target or columns[label].feature.name

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["toml"] = _toml
    template = Path(__file__).with_name("draft.toml.jinja").read_text("utf-8")
    header = tuple(filter(None, table.layout.columns))
    layout = replace(options.layout, columns=options.layout.columns or header)
    text = environment.from_string(template).render(
        format=_oldest_format(options),
        description=options.description or f"Predict the individual's {target}.",
        target=target,
        features=[columns[name].feature for name in names],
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
    kept, tables = select_rows(task, table, columns), [table]
    if options.train:
        tables.append(load_table(task, options.train))
        make_dataset(task, tables[-1])  # So that a fault in it shows now.
    _refuse_unused_settings(options.layout, tables)
    _warn_of_leaks(task, columns, kept)
    if fault := without_sensitive_tokens(task, table.source, columns, kept.numbers):
        log.warning("A run will refuse this table. %s", fault)
    return text, task, kept


def _oldest_format(options: InitOptions) -> int:
    """That can hold the task, so that older releases can read it too."""
    if options.hide_group or options.sensitive_words:
        return 3
    return 2 if options.classes or not options.minority else 1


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


def _labels(options: InitOptions, column: Column) -> tuple[dict[str, object], list[str]]:
    """What the task file says of the label, and the two outcomes in words."""
    favorable = as_codes(column.feature, make_condition(column, options.favorable))
    if options.classes:
        classes = make_classes(column, options.classes, favorable)
        outcomes = [" or ".join(a for _, a, f in classes if f is own) for own in (True, False)]
        if not all(outcomes):
            raise InputError("--favorable names every class. Give fewer.")
        return {"favorable": favorable, "classes": classes}, outcomes
    unfavorable = unfavorable_values(column, favorable)
    # The label's own words make the answers, unless they are codes or several.
    words = list(map(column.text, (*favorable.terms, *unfavorable)))
    is_worded = len(words) == 2 and all(re.search(r"[^\W\d]{2}", word) for word in words)
    plain = words if is_worded and unfavorable else ["favorable", "unfavorable"]
    answers = [options.favorable_answer or plain[0], options.unfavorable_answer or plain[1]]
    return {"favorable": favorable, "unfavorable": unfavorable, "answers": answers}, answers


def _sides(
    options: InitOptions, columns: list[Column], ranges: Mapping[str, list[str]]
) -> list[Side]:
    names = options.minority_name, options.majority_name
    if options.minority:
        pairs = zip((options.minority, options.majority), names, strict=True)
        groups = [make_group(columns[0], *pair, options.hide_group) for pair in pairs]
        return [Side(group.name, [group]) for group in groups]
    groups = list_groups(columns, ranges)
    majority = choose_majority(columns, groups, options.majority)
    members = [group for group in groups if group not in majority], majority
    sides = zip(names, side_names(columns, *members, options.hide_group), members, strict=True)
    return [Side(given or name, own) for given, name, own in sides]


def _refuse_unused_settings(layout: Layout, tables: list[RawTable]) -> None:
    for key in ("separator", "encoding", "sheet"):
        if getattr(layout, key) and not any(getattr(table.layout, key) for table in tables):
            raise InputError(f"The format of {tables[0].source} has no {key}. Leave out --{key}.")


def _warn_of_leaks(task: Task, columns: Mapping[str, Column], kept: Selection) -> None:
    labelled = [place for place, label in enumerate(kept.labels) if label is not None]
    sample = random.Random(0).sample(labelled, min(len(labelled), _INSPECTED_ROWS))
    labels = [kept.labels[place] in task.favorable_answers for place in sample]
    for name in (feature.column for feature in task.features):
        if gives_label_away([columns[name].cells[kept.numbers[place]] for place in sample], labels):
            log.warning(
                "The column %r gives the label away. If it is not known at the time of the "
                "decision, remove it from the features.",
                name,
            )


def _feature_names(
    table: RawTable,
    options: InitOptions,
    columns: Mapping[str, Column],
    label: str,
    sensitive: list[str],
) -> list[str]:
    if label in sensitive:
        raise InputError(f"{label!r} cannot be both the label and a sensitive column.")
    names = [table.find(name) for name in options.features]
    if label in names:
        raise InputError(f"The label {label!r} is among the features. Remove it.")
    if not names:
        gaps = {"", *options.layout.missing}
        names = [n for n in table.columns if n != label and not gaps.issuperset(table.columns[n])]
        dropped = identifiers([columns[name] for name in names if name not in sensitive])
        names = [name for name in names if name not in dropped]
        if "" in table.layout.columns[1:]:  # The first may be an index.
            log.warning("A column without a name is left out. Name it in the file to use it.")
    elif not options.hide_group and (added := [name for name in sensitive if name not in names]):
        log.info("Sensitive columns must be features, so these were added: %s.", ", ".join(added))
    return list(dict.fromkeys(names + sensitive))


def _ordered(columns: Columns, is_wanted: bool) -> list[str]:
    """The order changes the prompt, and so the results. It is the user's choice."""
    order, saved = few_values_first(columns)
    saving = f"about {saved:.0%} of the model's work on {SAMPLE_ROWS:,} rows"
    if is_wanted:
        log.info("Features with few values come first, which saves %s.", saving)
    elif saved >= _WORTHWHILE_SAVING:
        log.info("--few-values-first would save %s. It changes the order of the clauses.", saving)
    return order if is_wanted else list(columns)


def _features(table: RawTable, options: InitOptions, names: list[str]) -> list[Feature]:
    """Each is called by the file's variable label, unless another has the same."""
    value_names: dict[str, dict[str, str]] = {}
    for column, codes in options.value_names.items():
        value_names.setdefault(table.find(column), {}).update(codes)
    verbatim = set(map(table.find, options.verbatim))
    titles = [table.declared(name).title or name for name in names]
    uses = Counter(map(fold, titles))
    return [
        Feature(n, title if uses[fold(title)] == 1 else n, value_names.get(n, {}), n in verbatim)
        for n, title in zip(names, titles, strict=True)
    ]


def _check_named_columns(
    table: RawTable,
    options: InitOptions,
    columns: Mapping[str, Column],
    names: list[str],
    label: str,
) -> None:
    if unused := set(map(table.find, options.verbatim)).difference(names):
        raise InputError(f"--verbatim names {min(unused)!r}, which is not among the features.")
    for name in map(table.find, options.value_names):
        if name not in (*names, label):
            raise InputError(f"{name!r} is not among the features, so --value-names cannot apply.")
        known = columns[name].known
        for code in columns[name].feature.values:
            if not any(same_value(code, cell) for cell in known):
                log.warning("%r has no value %r to name. %s", name, code, suggest(code, known))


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
