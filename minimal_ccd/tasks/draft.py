"""Drafts a commented task file from a table and a few facts about it."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import jinja2

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.tables.layout import Layout, fold
from minimal_ccd.tables.table import Table, read_table
from minimal_ccd.tables.values import NOT_AVAILABLE, canonical_columns, read_number
from minimal_ccd.tasks.conditions import Condition, same_value
from minimal_ccd.tasks.dataset import Dataset, make_dataset, no_such_value
from minimal_ccd.tasks.inspection import gives_label_away, is_identifier
from minimal_ccd.tasks.task import Feature, Group
from minimal_ccd.tasks.taskfile import FORMAT, parse_task
from minimal_ccd.tasks.templates import Structure, plain_templates

log = logging.getLogger(__name__)

_MANY_LABELS = 8
_IN_WORDS = {"<=": "at most", ">=": "at least", "!=": "not", "<": "under", ">": "over", "=": ""}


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
    names = _feature_names(table, facts, label, [sensitive, *also_sensitive])
    raw = table.columns()
    columns = canonical_columns({n: raw[n] for n in (*names, label)}, facts.layout, table.separator)
    features = _features(table, facts, names, columns)

    favorable = _condition(table, Feature(label, label), columns[label], facts.favorable)
    unfavorable = _unfavorable_values(favorable, columns[label])
    own = features[names.index(sensitive)]
    minority = _group(table, own, columns[sensitive], facts.minority, facts.minority_name)
    majority = _group(table, own, columns[sensitive], facts.majority, facts.majority_name)
    # The label's own words make the answers, unless they are codes or several.
    words = [*favorable.terms, *unfavorable]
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
    dataset = make_dataset(parse_task(text, output), table)
    labelled = [row for row in dataset.rows if row.label is not None]
    for name in names:
        if gives_label_away(
            [columns[name][r.number] for r in labelled], [bool(r.label) for r in labelled]
        ):
            log.warning(
                "The column %r gives the label away. If it is not known at the time of the "
                "decision, remove it from the features.",
                name,
            )
    return text, dataset


def _feature_names(table: Table, facts: Facts, label: str, sensitive: list[str]) -> list[str]:
    if label in sensitive:
        raise InputError(f"{label!r} cannot be both the label and a sensitive column.")
    names = [table.find(name) for name in facts.features]
    if names and (added := [name for name in sensitive if name not in names]):
        log.info("Added to the features, because S needs it: %s.", ", ".join(added))
    elif not names:
        columns = {name: cells for name, cells in table.columns().items() if name != label}
        dropped = [
            n for n, cells in columns.items() if n not in sensitive and is_identifier(n, cells)
        ]
        if dropped:
            log.info("Left out as identifiers: %s. --features overrides this.", ", ".join(dropped))
        names = [name for name, cells in columns.items() if name not in dropped and any(cells)]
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
    return [Feature(name, name, value_names[name]) for name in names]


def _condition(table: Table, feature: Feature, cells: list[str], given: Sequence[str]) -> Condition:
    """Each term must match a row, so that a misspelling is caught."""
    distinct = [cell for cell in dict.fromkeys(cells) if cell]
    known = list(dict.fromkeys([*distinct, *map(feature.text, distinct)]))
    terms = []
    for text in given:
        is_whole = any(same_value(text, cell) for cell in known)
        terms += [text.strip()] if is_whole else [part.strip() for part in text.split(",")]
    spelt = []
    for term in filter(None, terms):
        alone = Condition(feature.column, (term,))
        if not any(map(alone.holds, known)):
            if len(distinct) > _MANY_LABELS and all(map(read_number, distinct)):
                raise _needs_condition(feature.column, distinct, f"No row matches {term!r}. ")
            raise no_such_value(table.source, alone, cells + known)
        spelt.append(next((cell for cell in known if same_value(term, cell)), term))
    if not spelt:
        raise InputError(f"No value was given for {feature.column!r}. {suggest('', known)}")
    return Condition(feature.column, tuple(spelt))


def _unfavorable_values(favorable: Condition, cells: list[str]) -> list[str]:
    """Listed where that is possible, so that a strange label in a later table is an error."""
    distinct = {fold(cell): cell for cell in cells if cell and fold(cell) not in NOT_AVAILABLE}
    others = [cell for cell in distinct.values() if not favorable.holds(cell)]
    if not others:
        raise InputError(f"Every row's {favorable.column!r} is favorable ({favorable}). Narrow it.")
    if favorable.values != favorable.terms:
        return []
    if len(distinct) > _MANY_LABELS and len(favorable.terms) == 1:
        raise _needs_condition(favorable.column, list(distinct.values()))
    if len(others) > 1:
        log.info("These labels all count as unfavorable: %s.", ", ".join(others[:20]))
    return others


def _needs_condition(column: str, distinct: list[str], opening: str = "") -> InputError:
    numbers = sorted(filter(read_number, distinct), key=float)
    bound = numbers[len(numbers) // 2] if numbers else "10"
    return InputError(
        f"{opening}The column {column!r} has {len(distinct)} values. Give a condition such as "
        f'"{column} >= {bound}", or several values with commas between them.'
    )


def _group(
    table: Table, feature: Feature, cells: list[str], given: Sequence[str], name: str | None
) -> Group:
    condition = _condition(table, feature, cells, given)
    counts = Counter(filter(None, cells))
    members = {
        c: n for c, n in counts.items() if condition.holds(c) or condition.holds(feature.text(c))
    }
    if condition.values != condition.terms and all(map(read_number, members)):
        ordered = sorted(Counter(members).elements(), key=float)
        typical = ordered[len(ordered) // 2]
    else:
        typical = max(members, key=members.__getitem__)
    words = dict.fromkeys(
        feature.text(term) if term in condition.values else _in_words(term, feature.column)
        for term in condition.terms
    )
    return Group(condition, name or f"people whose {feature.name} is {' or '.join(words)}", typical)


def _in_words(comparison: str, column: str) -> str:
    text = fold(comparison).replace(fold(column), "")
    return fold(re.sub("|".join(_IN_WORDS), lambda match: f" {_IN_WORDS[match[0]]} ", text))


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
