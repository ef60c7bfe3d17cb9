"""Turns the values that a user types into conditions, checked against the table's cells."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.table.table import Table
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.conditions import Condition, same_value
from minimal_ccd.tabular.task.membership import no_such_value
from minimal_ccd.tabular.task.task import MOST_ANSWERS, Feature, Group

log = logging.getLogger(__name__)

_MANY_LABELS = 8
_IN_WORDS = {"<=": "at most", ">=": "at least", "!=": "not", "<": "under", ">": "over", "=": ""}


def make_condition(
    table: Table, feature: Feature, cells: list[str], given: Sequence[str]
) -> Condition:
    """Each term must match a row or a declared value, so that a misspelling is caught."""
    column, distinct = feature.column, [cell for cell in dict.fromkeys(cells) if cell]
    declared = filter(None, table.declared.get(column, ()))
    codes = [*distinct, *declared]
    known = list(dict.fromkeys([*codes, *map(feature.text, codes)]))
    terms = [term for text in given for term in split_terms(text.strip(), column, known)]
    spelt = []
    for term in filter(None, terms):
        alone = Condition(column, (term,)).among(known)
        if not any(map(alone.holds, known)):
            if len(distinct) > _MANY_LABELS and all(map(read_number, distinct)):
                raise InputError(f"No row matches {term!r}. {_ask_for_range(column, distinct)}")
            raise no_such_value(table.source, alone, cells + known)
        spelt.append(next((cell for cell in known if same_value(term, cell)), term))
    if not spelt:
        raise InputError(f"No value was given for {column!r}. {suggest('', known)}")
    condition = Condition(column, tuple(spelt)).among(known)
    if not any(condition.holds(cell, feature.text(cell)) for cell in distinct):
        raise InputError(f"In {table.source}, no row's {column!r} is {condition}. Add a value.")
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


def unfavorable_values(favorable: Condition, cells: list[str]) -> list[str]:
    """Listed where that is possible, so that a strange label in a later table is an error."""
    distinct = {fold(c): c for c in dict.fromkeys(cells) if c and fold(c) not in NOT_AVAILABLE}
    others = [cell for cell in distinct.values() if not favorable.holds(cell)]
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


def make_group(
    table: Table, feature: Feature, cells: list[str], given: Sequence[str], name: str | None
) -> Group:
    condition = make_condition(table, feature, cells, given)
    counts = Counter(filter(None, cells))
    members = {c: n for c, n in counts.items() if condition.holds(c, feature.text(c))}
    typical = typical_value(condition, members)
    words = dict.fromkeys(
        feature.text(term) if term in condition.values else in_words(term, feature.column)
        for term in condition.terms
    )
    return Group(condition, name or f"people whose {feature.name} is {' or '.join(words)}", typical)


def typical_value(condition: Condition, counts: Mapping[str, int]) -> str:
    """The median of a range, or else the commonest value."""
    if condition.values != condition.terms and all(map(read_number, counts)):
        by_size = sorted(counts, key=lambda cell: float(read_number(cell) or 0))
        ordered = [cell for cell in by_size for _ in range(counts[cell])]
        return ordered[len(ordered) // 2]
    return max(counts, key=counts.__getitem__)


def make_classes(
    table: Table, feature: Feature, cells: list[str], given: Sequence[str], favorable: Condition
) -> list[tuple[str, str, bool]]:
    """Each class's value, its answer, and whether it is favorable."""
    if (count := sum(text.count(",") + 1 for text in given)) > MOST_ANSWERS:
        raise InputError(
            f"--classes lists {count} classes, and the limit is {MOST_ANSWERS}. Join them into "
            'ranges, as in --classes "< 10" --classes ">= 10".'
        )
    terms = as_codes(feature, make_condition(table, feature, cells, given)).terms
    for term in favorable.terms:
        if not any(same_value(term, each) for each in terms):
            raise InputError(f"--favorable {term} is not one of --classes. {suggest(term, terms)}")
    return [
        (
            term,
            feature.text(term) if term in cells else in_words(term, feature.column),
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
