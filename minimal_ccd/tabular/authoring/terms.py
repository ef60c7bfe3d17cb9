"""Turns the values that a user types into labels and groups, checked against the table's cells."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.cells import (
    Column,
    check_group_count,
    check_named,
    no_such_value,
    split_column,
)
from minimal_ccd.tabular.task.conditions import Condition, compared, same_value
from minimal_ccd.tabular.task.task import MOST_ANSWERS

_IN_WORDS = {"<=": "at most", ">=": "at least", "!=": "not", "<": "under", ">": "over", "=": ""}


class Part(NamedTuple):
    """A group's values in one sensitive column."""

    condition: Condition
    name: str
    typical: str | None = None


Parts = tuple[Part, ...]  # A group.


def make_condition(column: Column, given: Sequence[str]) -> Condition:
    """Each term must match a row or a declared value, so that a misspelling is caught."""
    name, known = column.name, column.known
    terms = [term for text in given for term in _split_terms(text.strip(), name, known)]
    spelt = []
    for term in filter(None, terms):
        alone = column.bind(Condition(name, (term,)))
        if not any(map(alone.holds, known)):
            raise no_such_value(column.source, alone, column.cells + known)
        cell = next((cell for cell in known if same_value(term, cell)), term)
        is_shared = list(column.labels.values()).count(column.term(cell)) > 1
        spelt.append(cell if is_shared else column.term(cell))
    if not spelt:
        raise InputError(f"No value was given for {name!r}. {suggest('', known)}")
    condition = column.bind(Condition(name, tuple(spelt)))
    if not any(column.holds(condition, cell) for cell in column.counts):
        raise InputError(f"In {column.source}, no row's {name!r} is {condition}. Add a value.")
    return condition


def _split_terms(text: str, column: str, known: Sequence[str]) -> list[str]:
    """Commas separate values, except inside a cell of the table or a bound such as 50,000."""
    folded, parts = set(map(fold, known)), [part.strip() for part in text.split(",")]
    if fold(text) in folded:
        return [text]
    if folded.issuperset(map(fold, parts)):
        return parts
    if not Condition(column, (text,)).values:
        return [text]
    if re.search(r"[<>=] ?-?\d+,\d+($|[ ,])", text):
        raise InputError(f"Write the bound in {text!r} with a decimal point, as in 2.5.")
    return parts


def label_condition(column: Column, given: Sequence[str]) -> Condition:
    """A task file gives its labels as codes, and not by their names."""
    condition = make_condition(column, given)
    codes = {fold(name): code for code, name in column.feature.values.items()}
    return replace(condition, terms=tuple(codes.get(fold(t), t) for t in condition.terms))


def unfavorable_terms(column: Column, favorable: Condition, given: Sequence[str]) -> Sequence[str]:
    """Those given, or else the one other value, so that a third in a later table is an error."""
    cells = [cell for cell in column.counts if fold(cell) not in NOT_AVAILABLE]
    others = [cell for cell in cells if not column.holds(favorable, cell)]
    if not others:
        raise InputError(f"Every row's {column.name!r} is favorable ({favorable}). Give fewer.")
    if given:
        unfavorable = label_condition(column, given)
        for cell in cells:
            if column.holds(favorable, cell) and column.holds(unfavorable, cell):
                raise InputError(f"The label {cell!r} is both favorable and unfavorable.")
        return unfavorable.terms
    is_one = len({compared(column.text(cell)) for cell in others}) == 1
    terms = {compared(term): term for term in map(column.term, others)}
    return list(terms.values()) if is_one and favorable.values == favorable.terms else []


def make_classes(
    column: Column, given: Sequence[str], favorable: Condition
) -> list[tuple[str, str, bool]]:
    """Each class's value, its answer, and whether it is favorable."""
    if (count := sum(text.count(",") + 1 for text in given)) > MOST_ANSWERS:
        raise InputError(
            f"--classes lists {count} classes, and the limit is {MOST_ANSWERS}. Join them into "
            'ranges, as in --classes "< 10" --classes ">= 10".'
        )
    classes = label_condition(column, given)
    for term in favorable.terms:
        if not classes.spelling(term):
            advice = suggest(term, classes.terms)
            raise InputError(f"--favorable {term} is not one of --classes. {advice}")
    return [(t, _in_words(column, classes, t), bool(favorable.spelling(t))) for t in classes.terms]


def make_part(column: Column, condition: Condition, not_missing: Sequence[str]) -> Part:
    """Its typical value is the median of a range, or else the commonest."""
    members = [cell for cell in column.counts if column.holds(condition, cell)]
    typical = max(members, key=column.counts.__getitem__)
    if condition.values != condition.terms and all(map(read_number, members)):
        by_size = sorted(members, key=lambda cell: float(read_number(cell) or 0))
        ordered = [cell for cell in by_size for _ in range(column.counts[cell])]
        typical = ordered[len(ordered) // 2]
    words = dict.fromkeys(_in_words(column, condition, term) for term in condition.terms)
    named = [term for term in map(column.term, members) if fold(term) in map(fold, not_missing)]
    condition = replace(condition, terms=tuple(dict.fromkeys([*condition.terms, *named])))
    return Part(condition, " or ".join(words), column.term(typical))


def _in_words(column: Column, condition: Condition, term: str) -> str:
    if term in condition.values:
        return column.text(term)
    text = fold(term).replace(fold(column.name), "")
    return fold(re.sub("|".join(_IN_WORDS), lambda match: f" {_IN_WORDS[match[0]]} ", text))


def list_groups(
    columns: Sequence[Column], ranges: Mapping[str, list[str]], not_missing: Sequence[str]
) -> list[Parts]:
    """One for each combination of values that has rows, the largest first."""
    parts = [_parts(column, ranges[column.name], not_missing) for column in columns]
    sizes = Counter[Parts]()
    for row, count in Counter(zip(*(c.cells for c in columns), strict=True)).items():
        if all(cell in own for cell, own in zip(row, parts, strict=True)):
            sizes[tuple(own[cell] for cell, own in zip(row, parts, strict=True))] += count
    name = " × ".join(column.name for column in columns)
    check_group_count(name, set(map(_name, sizes)))
    if len(sizes) < 2:
        raise InputError(f"{name!r} makes {len(sizes)} group, and an audit needs two or more.")
    return [group for group, _ in sizes.most_common()]


def _parts(column: Column, ranges: list[str], not_missing: Sequence[str]) -> dict[str, Part]:
    """Each cell's part. A missing cell has none."""
    parts: dict[str, Part] = {}
    for name, cells in split_column(column, column.cells, ranges).items():
        if ranges:
            part = make_part(column, Condition(column.name, (name,)), not_missing)
        else:
            terms = {fold(term): term for term in map(column.term, reversed(cells))}
            part = Part(Condition(column.name, tuple(terms.values())[::-1]), name)
        parts |= dict.fromkeys(cells, part)
    check_named(column, parts, not_missing)
    return parts


def choose_majority(
    columns: Sequence[Column], groups: Sequence[Parts], given: Sequence[str]
) -> list[Parts]:
    """By the groups' names, values or codes. By default it is the largest group."""

    def key(text: str) -> str:
        return re.sub(r"\s*,\s*", ",", fold(text))

    def spellings(column: Column, part: Part) -> list[str]:
        terms = part.condition.terms
        return [part.name, *terms, *(code for code, text in column.labels.items() if text in terms)]

    known = {key(",".join(t)): g for g in groups for t in product(*map(spellings, columns, g))}
    chosen = set()
    for text in given:
        is_one = key(text) in known or len(columns) > 1
        for name in [text] if is_one else _split_terms(text, "", list(known)):
            if key(name) not in known:
                raise InputError(f"There is no group {name!r}. {suggest(name, map(_name, groups))}")
            chosen.add(known[key(name)])
    if len(chosen) == len(groups):
        raise InputError("--majority names every group, which leaves no minority. Give fewer.")
    return [group for group in groups if group in chosen] or [groups[0]]


def side_names(
    minority: Sequence[Parts], majority: Sequence[Parts], is_hidden: bool
) -> tuple[str, str]:
    """For the templates, which must not speak of a column that the model never sees."""

    def clause(part: Part) -> str:
        return f"{'who are' if is_hidden else f'whose {part.condition.column} is'} {part.name}"

    few, many = (
        " or ".join(" and ".join(map(clause, group)) for group in side)
        for side in (minority, majority)
    )
    return f"people {few if len(minority) == 1 else f'other than those {many}'}", f"people {many}"


def _name(group: Parts) -> str:
    return ", ".join(part.name for part in group)
