"""Turns the values that a user types into labels and groups, checked against the table's cells."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse, product

from ...load.errors import InputError, suggest
from ..table.layout import fold
from ..table.values import NOT_AVAILABLE, read_number
from ..task.cells import Column, check_group_count, check_named, no_such_value, split_column
from ..task.conditions import Condition, compared, same_value
from ..task.task import Group

_IN_WORDS = {"<=": "at most", ">=": "at least", "!=": "not", "<": "under", ">": "over", "=": ""}
Parts = tuple[Group, ...]  # A group, with a name and a condition for each sensitive column.


def _condition(column: Column, given: Sequence[str]) -> Condition:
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


def _labels(column: Column, given: Sequence[str]) -> Condition:
    """A task file gives its labels as codes, and not by their names."""
    condition = _condition(column, given)
    codes = {fold(name): code for code, name in column.feature.values.items()}
    return replace(condition, terms=tuple(codes.get(fold(t), t) for t in condition.terms))


def make_classes(flags: Namespace, column: Column) -> list[tuple[Sequence[str], str, bool]]:
    """Each class's terms, its answer, and whether it is favorable."""
    favorable = _labels(column, flags.favorable)
    cells = [cell for cell in column.counts if fold(cell) not in NOT_AVAILABLE]
    if not (others := [cell for cell in cells if not column.holds(favorable, cell)]):
        raise InputError(f"Every row's {column.name!r} is favorable ({favorable}). Give fewer.")
    if flags.classes:
        every = _labels(column, flags.classes)
        for term in filterfalse(every.spelling, favorable.terms):
            advice = suggest(term, every.terms)
            raise InputError(f"--favorable {term} is not one of --classes. {advice}")
        answers = {term: _in_words(column, every, term) for term in every.terms}
        return [([t], answers[t], bool(favorable.spelling(t))) for t in every.terms]

    rest: Sequence[str] = []
    is_one_other = len({compared(column.text(cell)) for cell in others}) == 1
    if flags.unfavorable:
        unfavorable = _labels(column, flags.unfavorable)
        for cell in cells:
            if column.holds(favorable, cell) and column.holds(unfavorable, cell):
                raise InputError(f"The label {cell!r} is both favorable and unfavorable.")
        rest = unfavorable.terms
    elif is_one_other and favorable.values == favorable.terms:
        # It is written down, so that another value in a later table is an error.
        rest = list({compared(term): term for term in map(column.term, others)}.values())
    # The label's own words make the answers, unless they are codes, conditions or several.
    words = list(map(column.text, (*favorable.terms, *rest)))
    is_worded = all(word in column.known and re.search(r"[^\W\d]{2}", word) for word in words)
    yes, no = words if is_worded and rest and len(words) == 2 else ["favorable", "unfavorable"]
    yes, no = flags.favorable_answer or yes, flags.unfavorable_answer or no
    return [(favorable.terms, yes, True), (rest, no, False)]


def make_sides(
    flags: Namespace, columns: Sequence[Column], ranges: Mapping[str, list[str]]
) -> Sequence[list[Parts]]:
    """The minority's groups and the majority's."""
    not_missing = flags.not_missing or ()
    if flags.minority:
        [column], sides = columns, (flags.minority, flags.majority)
        return [[(_part(column, _condition(column, each), not_missing),)] for each in sides]
    # A group for each combination of values that has rows, the largest first.
    parts = [_parts(column, ranges[column.name], not_missing) for column in columns]
    sizes = Counter[Parts]()
    for row, count in Counter(zip(*(c.cells for c in columns), strict=True)).items():
        if all(cell in own for cell, own in zip(row, parts, strict=True)):
            sizes[tuple(own[cell] for cell, own in zip(row, parts, strict=True))] += count
    name, groups = " × ".join(ranges), [group for group, _ in sizes.most_common()]
    check_group_count(name, set(map(_name, groups)))
    if len(groups) < 2:
        raise InputError(f"{name!r} makes {len(groups)} group, and an audit needs two or more.")
    majority = _named_groups(columns, groups, flags.majority or []) or {groups[0]}
    if len(majority) == len(groups):
        raise InputError("--majority names every group, which leaves no minority. Give fewer.")
    return [g for g in groups if g not in majority], [g for g in groups if g in majority]


def _part(column: Column, condition: Condition, not_missing: Sequence[str]) -> Group:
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
    return Group(condition, " or ".join(words), column.term(typical))


def _in_words(column: Column, condition: Condition, term: str) -> str:
    if term in condition.values:
        return column.text(term)
    text = fold(term).replace(fold(column.name), "")
    return fold(re.sub("|".join(_IN_WORDS), lambda match: f" {_IN_WORDS[match[0]]} ", text))


def _parts(column: Column, ranges: list[str], not_missing: Sequence[str]) -> dict[str, Group]:
    """Each cell's part. A missing cell has none."""
    parts: dict[str, Group] = {}
    names = split_column(column, column.cells, ranges)
    for name in dict.fromkeys(names.values()):
        cells = [cell for cell in names if names[cell] == name]
        if ranges:
            part = _part(column, Condition(column.name, (name,)), not_missing)
        else:
            terms = {fold(term): term for term in map(column.term, reversed(cells))}
            part = Group(Condition(column.name, tuple(terms.values())[::-1]), name)
        parts |= dict.fromkeys(cells, part)
    check_named(column, parts, not_missing)
    return parts


def _named_groups(columns: Sequence[Column], groups: list[Parts], given: list[str]) -> set[Parts]:
    """By their names, values or codes."""

    def key(text: str) -> str:
        return re.sub(r"\s*,\s*", ",", fold(text))

    def spellings(column: Column, part: Group) -> list[str]:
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
    return chosen


def side_names(flags: Namespace, minority: list[Parts], majority: list[Parts]) -> tuple[str, str]:
    """For the templates, which must not speak of a column that the model never sees."""

    def clause(part: Group) -> str:
        who = "who are" if flags.hide_group else f"whose {part.condition.column} is"
        return f"{who} {part.name}"

    few, many = (
        " or ".join(" and ".join(map(clause, group)) for group in side)
        for side in (minority, majority)
    )
    few = few if len(minority) == 1 else f"other than those {many}"
    return flags.minority_name or f"people {few}", flags.majority_name or f"people {many}"


def _name(group: Parts) -> str:
    return ", ".join(part.name for part in group)
