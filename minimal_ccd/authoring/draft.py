"""Drafts a commented task file from a table and a few facts about it."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import jinja2

from minimal_ccd.authoring.inspection import gives_label_away, is_identifier
from minimal_ccd.authoring.terms import make_condition, make_group, unfavorable_values
from minimal_ccd.errors import InputError, suggest
from minimal_ccd.prompt import FAVORABLE, Structure, plain_templates
from minimal_ccd.table.layout import Layout, fold
from minimal_ccd.table.table import Table, read_table
from minimal_ccd.table.values import Columns, canonical_columns
from minimal_ccd.task.conditions import same_value
from minimal_ccd.task.dataset import Dataset, load_dataset, make_dataset
from minimal_ccd.task.task import Feature
from minimal_ccd.task.taskfile import FORMAT, parse_task

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The flags of `init`. A list of values may also be written with commas between them."""

    label: str
    favorable: Sequence[str]
    sensitive: str
    minority: Sequence[str]
    majority: Sequence[str]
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
    layout: Layout = field(default_factory=Layout)


def draft_task(file: Path, facts: Facts, output: Path) -> tuple[str, Dataset]:
    """The text of a task file to be kept at `output`, and the table as that task reads it."""
    table = read_table(file, facts.layout, [facts.label, facts.sensitive, *facts.features])
    label, sensitive = table.find(facts.label), table.find(facts.sensitive)
    also_sensitive = [table.find(name) for name in facts.also_sensitive]
    raw = table.columns()
    verbatim = {name: raw[name] for name in map(table.find, facts.verbatim)}
    wanted = (
        [*map(table.find, facts.features), sensitive, *also_sensitive, label]
        if facts.features
        else raw
    )
    respelt = {name: raw[name] for name in wanted if name not in verbatim}
    columns = verbatim | canonical_columns(respelt, facts.layout, table.separator)
    names = _feature_names(table, facts, columns, label, [sensitive, *also_sensitive])
    *features, outcome = _features(table, facts, [*names, label], columns)

    favorable = make_condition(table.source, outcome, columns[label], facts.favorable)
    codes = {
        fold(name): code for code, name in outcome.values.items()
    }  # A task's labels are codes.
    favorable = replace(favorable, terms=tuple(codes.get(fold(t), t) for t in favorable.terms))
    unfavorable = unfavorable_values(favorable, columns[label])
    own = features[names.index(sensitive)]
    minority = make_group(
        table.source, own, columns[sensitive], facts.minority, facts.minority_name
    )
    majority = make_group(
        table.source, own, columns[sensitive], facts.majority, facts.majority_name
    )
    # The label's own words make the answers, unless they are codes or several.
    words = list(map(outcome.text, (*favorable.terms, *unfavorable)))
    is_worded = len(words) == 2 and all(re.search(r"[^\W\d]{2}", word) for word in words)
    plain = words if is_worded and unfavorable else ["favorable", "unfavorable"]
    answers = facts.favorable_answer or plain[0], facts.unfavorable_answer or plain[1]
    target = facts.target or label

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["toml"] = _toml
    template = Path(__file__).with_name("draft.toml.jinja").read_text("utf-8")
    layout = replace(facts.layout, columns=facts.layout.columns or tuple(filter(None, table.names)))
    text = environment.from_string(template).render(
        format=FORMAT,
        description=facts.description or f"Predict the individual's {target}.",
        target=target,
        features=features,
        answers=answers,
        favorable=favorable,
        unfavorable=unfavorable,
        groups={"minority": minority, "majority": majority},
        also_sensitive=also_sensitive,
        templates=plain_templates(Structure(minority.name, majority.name, *answers))[0],
        file=_seen_from(output, file),
        train=facts.train and _seen_from(output, facts.train),
        layout={key: value for key, value in asdict(layout).items() if value is not None},
    )
    task = parse_task(text, output)
    dataset = make_dataset(task, table)
    if facts.train:
        load_dataset(task, facts.train)  # So that a fault in it shows now.
    _warn_of_leaks({name: columns[name] for name in names}, dataset)
    return text, dataset


def _warn_of_leaks(columns: Columns, dataset: Dataset) -> None:
    labelled = [row for row in dataset.rows if row.label is not None]
    labels = [row.label == FAVORABLE for row in labelled]
    for name, cells in columns.items():
        if gives_label_away([cells[row.number] for row in labelled], labels):
            log.warning(
                "The column %r gives the label away. If it is not known at the time of the "
                "decision, remove it from the features.",
                name,
            )


def _feature_names(
    table: Table, facts: Facts, columns: Columns, label: str, sensitive: list[str]
) -> list[str]:
    if label in sensitive:
        raise InputError(f"{label!r} cannot be both the label and a sensitive column.")
    names = [table.find(name) for name in facts.features]
    if label in names:
        raise InputError(f"The label {label!r} is among the features. Remove it.")
    if names and (added := [name for name in sensitive if name not in names]):
        log.info("Added to the features, because S needs it: %s.", ", ".join(added))
    elif not names:
        names = [name for name in table.columns() if name != label and any(columns[name])]
        dropped = [n for n in names if n not in sensitive and is_identifier(n, columns[n])]
        if any(
            any(cells)
            for name, cells in zip(table.names[1:], table.cells[1:], strict=True)
            if not name
        ):
            log.warning("A column without a name is left out. Name it in the file to use it.")
        if dropped:
            log.info("Left out as identifiers: %s. --features overrides this.", ", ".join(dropped))
        names = [name for name in names if name not in dropped]
    return list(dict.fromkeys(names + sensitive))


def _features(
    table: Table, facts: Facts, names: list[str], columns: Mapping[str, list[str]]
) -> list[Feature]:
    value_names: dict[str, dict[str, str]] = {name: {} for name in names}
    for column, codes in facts.value_names.items():
        if (name := table.find(column)) not in names:
            raise InputError(f"{name!r} is not among the features, so its values need no names.")
        value_names[name] |= codes
        known = set(columns[name])
        for code in codes:
            if not any(same_value(code, cell) for cell in known):
                log.warning(
                    "%r has no value %r to name. %s", name, code, suggest(code, sorted(known))
                )
    verbatim = set(map(table.find, facts.verbatim))
    return [Feature(name, name, value_names[name], name in verbatim) for name in names]


def _seen_from(output: Path, file: Path) -> str:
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
    """TOML 1.0 reads JSON's escapes. tomlkit writes TOML 1.1's, which tomllib refuses."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
