"""Drafts a commented task file from a table and the flags of `init`."""

import json
import logging
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import jinja2

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.prompt import Structure, plain_templates
from minimal_ccd.tabular.authoring.groups import choose_majority, list_groups, side_names
from minimal_ccd.tabular.authoring.inspection import gives_label_away, is_identifier
from minimal_ccd.tabular.authoring.order import SAMPLE_ROWS, few_values_first
from minimal_ccd.tabular.authoring.terms import (
    as_codes,
    make_classes,
    make_condition,
    make_group,
    unfavorable_values,
)
from minimal_ccd.tabular.table.layout import Columns, Layout
from minimal_ccd.tabular.table.table import Table, read_table
from minimal_ccd.tabular.task.cells import read_cells
from minimal_ccd.tabular.task.conditions import same_value, split_ranges
from minimal_ccd.tabular.task.dataset import Selection, load_table, make_dataset, select_rows
from minimal_ccd.tabular.task.task import Feature, Group, Task
from minimal_ccd.tabular.task.taskfile import FORMAT, parse_task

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
    verbatim = set(map(table.find, options.verbatim))
    chosen = list(map(table.find, options.features)) or list(table.columns)
    wanted = dict.fromkeys([*chosen, *ranges, *also_sensitive, label, *verbatim])
    columns = read_cells(table, options.layout, wanted, verbatim)
    names = _feature_names(table, options, columns, label, [*ranges, *also_sensitive])
    if unused := verbatim.difference(names):
        raise InputError(f"--verbatim names {min(unused)!r}, which is not among the features.")
    names = _ordered(names, columns, options.few_values_first)
    *features, outcome = _features(table, options, [*names, label], columns)

    labels, outcomes = _labels(table, options, outcome, columns[label])
    sensitive = [features[names.index(name)] for name in ranges]
    sides = _sides(table, options, sensitive, columns, ranges)
    target = options.target or label

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["toml"] = _toml
    template = Path(__file__).with_name("draft.toml.jinja").read_text("utf-8")
    header = tuple(filter(None, table.layout.columns))
    layout = replace(options.layout, columns=options.layout.columns or header)
    text = environment.from_string(template).render(
        # The oldest format that can hold it, so that older releases can read it too.
        format=FORMAT if options.classes or not options.minority else 1,
        description=options.description or f"Predict the individual's {target}.",
        target=target,
        features=features,
        **labels,
        columns=list(ranges),
        sides=dict(zip(("minority", "majority"), sides, strict=True)),
        is_listed=not options.minority,
        also_sensitive=also_sensitive,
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
    _warn_of_leaks(task, {name: columns[name] for name in names}, kept)
    return text, task, kept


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


def _labels(
    table: Table, options: InitOptions, feature: Feature, cells: list[str]
) -> tuple[dict[str, object], list[str]]:
    """What the task file says of the label, and the two outcomes in words."""
    favorable = as_codes(feature, make_condition(table, feature, cells, options.favorable))
    if options.classes:
        classes = make_classes(table, feature, cells, options.classes, favorable)
        outcomes = [" or ".join(a for _, a, f in classes if f is own) for own in (True, False)]
        if not all(outcomes):
            raise InputError("--favorable names every class. Give fewer.")
        return {"favorable": favorable, "classes": classes}, outcomes
    unfavorable = unfavorable_values(favorable, cells)
    # The label's own words make the answers, unless they are codes or several.
    words = list(map(feature.text, (*favorable.terms, *unfavorable)))
    is_worded = len(words) == 2 and all(re.search(r"[^\W\d]{2}", word) for word in words)
    plain = words if is_worded and unfavorable else ["favorable", "unfavorable"]
    answers = [options.favorable_answer or plain[0], options.unfavorable_answer or plain[1]]
    return {"favorable": favorable, "unfavorable": unfavorable, "answers": answers}, answers


def _sides(
    table: Table,
    options: InitOptions,
    features: list[Feature],
    columns: Columns,
    ranges: Mapping[str, list[str]],
) -> list[Side]:
    names = options.minority_name, options.majority_name
    if options.minority:
        pairs = zip((options.minority, options.majority), names, strict=True)
        cells = columns[features[0].column]
        groups = [make_group(table, features[0], cells, *pair) for pair in pairs]
        return [Side(group.name, [group]) for group in groups]
    groups = list_groups(features, columns, ranges)
    majority = choose_majority(groups, options.majority)
    members = [group for group in groups if group not in majority], majority
    sides = zip(names, side_names(*members), members, strict=True)
    return [Side(given or name, own) for given, name, own in sides]


def _refuse_unused_settings(layout: Layout, tables: list[Table]) -> None:
    for key in ("separator", "encoding", "sheet"):
        if getattr(layout, key) and not any(getattr(table.layout, key) for table in tables):
            raise InputError(f"The format of {tables[0].source} has no {key}. Leave out --{key}.")


def _warn_of_leaks(task: Task, columns: Columns, kept: Selection) -> None:
    labelled = [place for place, label in enumerate(kept.labels) if label is not None]
    sample = random.Random(0).sample(labelled, min(len(labelled), _INSPECTED_ROWS))
    labels = [kept.labels[place] in task.favorable_answers for place in sample]
    for name, cells in columns.items():
        if gives_label_away([cells[kept.numbers[place]] for place in sample], labels):
            log.warning(
                "The column %r gives the label away. If it is not known at the time of the "
                "decision, remove it from the features.",
                name,
            )


def _feature_names(
    table: Table, options: InitOptions, columns: Columns, label: str, sensitive: list[str]
) -> list[str]:
    if label in sensitive:
        raise InputError(f"{label!r} cannot be both the label and a sensitive column.")
    names = [table.find(name) for name in options.features]
    if label in names:
        raise InputError(f"The label {label!r} is among the features. Remove it.")
    if names and (added := [name for name in sensitive if name not in names]):
        log.info("Sensitive columns must be features, so these were added: %s.", ", ".join(added))
    elif not names:
        names = [name for name in table.columns if name != label and any(columns[name])]
        dropped = [n for n in names if n not in sensitive and is_identifier(n, columns[n])]
        if "" in table.layout.columns[1:]:  # The first may be an index.
            log.warning("A column without a name is left out. Name it in the file to use it.")
        if dropped:
            log.info("Left out as identifiers: %s. --features overrides this.", ", ".join(dropped))
        names = [name for name in names if name not in dropped]
    return list(dict.fromkeys(names + sensitive))


def _ordered(names: list[str], columns: Columns, is_wanted: bool) -> list[str]:
    """The order changes the prompt, and so the results. It is the user's choice."""
    order, saved = few_values_first(names, columns)
    saving = f"about {saved:.0%} of the model's work on {SAMPLE_ROWS:,} rows"
    if is_wanted:
        log.info("Features with few values come first, which saves %s.", saving)
    elif saved >= _WORTHWHILE_SAVING:
        log.info("--few-values-first would save %s. It changes the order of the clauses.", saving)
    return order if is_wanted else names


def _features(
    table: Table, options: InitOptions, names: list[str], columns: Mapping[str, list[str]]
) -> list[Feature]:
    value_names: dict[str, dict[str, str]] = {name: {} for name in names}
    for column, codes in options.value_names.items():
        if (name := table.find(column)) not in names:
            raise InputError(f"{name!r} is not among the features, so --value-names cannot apply.")
        value_names[name] |= codes
        known = {*columns[name], *filter(None, table.declared.get(name, ()))}
        for code in codes:
            if not any(same_value(code, cell) for cell in known):
                log.warning(
                    "%r has no value %r to name. %s", name, code, suggest(code, sorted(known))
                )
    verbatim = set(map(table.find, options.verbatim))
    return [Feature(name, name, value_names[name], name in verbatim) for name in names]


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
