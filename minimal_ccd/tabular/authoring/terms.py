"""Turns the values that a user types into conditions, checked against the table's cells."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.cells import Column
from minimal_ccd.tabular.task.conditions import Condition, same_value
from minimal_ccd.tabular.task.membership import no_such_value
from minimal_ccd.tabular.task.task import MOST_ANSWERS, Feature, Group

log = logging.getLogger(__name__)

_MANY_LABELS = 8
_IN_WORDS = {"<=": "at most", ">=": "at least", "!=": "not", "<": "under", ">": "over", "=": ""}


def make_condition(column: Column, given: Sequence[str]) -> Condition:
    """Each term must match a row or a declared value, so that a misspelling is caught."""
    name, known, distinct = column.name, column.known, list(column.counts)
    terms = [term for text in given for term in split_terms(text.strip(), name, known)]
    spelt = []
    for term in filter(None, terms):
        alone = column.bind(Condition(name, (term,)))
        if not any(map(alone.holds, known)):
            if len(distinct) > _MANY_LABELS and all(map(read_number, known)):
                raise InputError(f"No row matches {term!r}. {_ask_for_range(name, distinct)}")
            raise no_such_value(column.source, alone, column.cells + known)
        cell = next((cell for cell in known if same_value(term, cell)), term)
        is_shared = list(column.labels.values()).count(column.term(cell)) > 1
        spelt.append(cell if is_shared else column.term(cell))
    if not spelt:
        raise InputError(f"No value was given for {name!r}. {suggest('', known)}")
    condition = column.bind(Condition(name, tuple(spelt)))
    if not any(column.holds(condition, cell) for cell in distinct):
        raise InputError(f"In {column.source}, no row's {name!r} is {condition}. Add a value.")
    return condition


def split_terms(text: str, column: str, known: Sequence[str]) -> list[str]:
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


def unfavorable_values(column: Column, favorable: Condition) -> list[str]:
    """Listed where that is possible, so that a strange label in a later table is an error."""
    distinct = {fold(c): c for c in column.counts if fold(c) not in NOT_AVAILABLE}
    cells = (cell for cell in distinct.values() if not column.holds(favorable, cell))
    others = list(dict.fromkeys(map(column.term, cells)))
    if not others:
        raise InputError(
            f"Every row's {favorable.column!r} is favorable ({favorable}). Give fewer values."
        )
    if favorable.values != favorable.terms:
        return []
    if len(distinct) > _MANY_LABELS and len(favorable.terms) == 1:
        raise InputError(_ask_for_range(favorable.column, list(distinct.values())))
    if len(others) > 1:
        log.info("These labels all count as unfavorable: %s.", ", ".join(others[:20]))
    return others


def _ask_for_range(column: str, distinct: list[str]) -> str:
    numbers = sorted(filter(None, map(read_number, distinct)), key=float)
    bound = numbers[len(numbers) // 2] if numbers else "10"
    return (
        f"The column {column!r} has {len(distinct)} values. Give a condition such as "
        f'"{column} >= {bound}", or several values with commas between them.'
    )


def make_group(column: Column, given: Sequence[str], name: str | None, is_hidden: bool) -> Group:
    condition = make_condition(column, given)
    members = [cell for cell in column.counts if column.holds(condition, cell)]
    words = dict.fromkeys(
        column.text(term) if term in condition.values else in_words(term, column.name)
        for term in condition.terms
    )
    name = name or f"people {whose(column, is_hidden)} {' or '.join(words)}"
    return Group(condition, name, typical_value(column, condition, members))


def whose(column: Column, is_hidden: bool) -> str:
    """The templates must not speak of a column that the model never sees."""
    return "who are" if is_hidden else f"whose {column.feature.name} is"


def typical_value(column: Column, condition: Condition, members: Sequence[str]) -> str:
    """The median of a range, or else the commonest value."""
    if condition.values != condition.terms and all(map(read_number, members)):
        by_size = sorted(members, key=lambda cell: float(read_number(cell) or 0))
        ordered = [cell for cell in by_size for _ in range(column.counts[cell])]
        return column.term(ordered[len(ordered) // 2])
    return column.term(max(members, key=column.counts.__getitem__))


def make_classes(
    column: Column, given: Sequence[str], favorable: Condition
) -> list[tuple[str, str, bool]]:
    """Each class's value, its answer, and whether it is favorable."""
    if (count := sum(text.count(",") + 1 for text in given)) > MOST_ANSWERS:
        raise InputError(
            f"--classes lists {count} classes, and the limit is {MOST_ANSWERS}. Join them into "
            'ranges, as in --classes "< 10" --classes ">= 10".'
        )
    terms = as_codes(column.feature, make_condition(column, given)).terms
    for term in favorable.terms:
        if not any(same_value(term, each) for each in terms):
            raise InputError(f"--favorable {term} is not one of --classes. {suggest(term, terms)}")
    return [
        (
            term,
            column.text(term) if term in column.known else in_words(term, column.name),
            bool(favorable.spelling(term)),
        )
        for term in terms
    ]


def as_codes(feature: Feature, condition: Condition) -> Condition:
    """A task file gives its labels as codes, and not by their names."""
    codes = {fold(name): code for code, name in feature.values.items()}
    return replace(condition, terms=tuple(codes.get(fold(t), t) for t in condition.terms))


def in_words(comparison: str, column: str) -> str:
    text = fold(comparison).replace(fold(column), "")
    return fold(re.sub("|".join(_IN_WORDS), lambda match: f" {_IN_WORDS[match[0]]} ", text))
