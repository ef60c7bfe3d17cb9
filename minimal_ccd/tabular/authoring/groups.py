"""Makes a group of each value of the sensitive column, or of each combination of several."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.tabular.authoring.terms import in_words, split_terms, typical_value, whose
from minimal_ccd.tabular.table.layout import fold
from minimal_ccd.tabular.task.cells import Column
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.membership import check_group_count, split_column
from minimal_ccd.tabular.task.task import Group


def list_groups(columns: Sequence[Column], ranges: Mapping[str, list[str]]) -> list[Group]:
    """The groups that have rows, the largest first. `ranges` holds a column's terms, if any."""
    parts = [_parts(column, ranges[column.name]) for column in columns]
    sizes = Counter[tuple[Group, ...]]()
    for row, count in Counter(zip(*(c.cells for c in columns), strict=True)).items():
        if all(cell in own for cell, own in zip(row, parts, strict=True)):
            sizes[tuple(own[cell] for cell, own in zip(row, parts, strict=True))] += count
    groups = [
        replace(own[0], name=", ".join(part.name for part in own), crossed=own[1:])
        for own, _ in sizes.most_common()
    ]
    name = " × ".join(column.name for column in columns)
    check_group_count(name, {group.name for group in groups if group.crossed})
    if len(groups) < 2:
        raise InputError(f"{name!r} makes {len(groups)} group, and an audit needs two or more.")
    return groups


def choose_majority(
    columns: Sequence[Column], groups: Sequence[Group], given: Sequence[str]
) -> list[Group]:
    """By the groups' names, values or codes. By default it is the largest group."""

    def key(text: str) -> str:
        return re.sub(r"\s*,\s*", ",", fold(text))

    def spellings(column: Column, part: Group) -> list[str]:
        terms = part.condition.terms
        return [*terms, *(code for code, label in column.labels.items() if label in terms)]

    known = {
        key(",".join(texts)): group
        for group in groups
        for texts in product(*map(spellings, columns, group.parts))
    }
    known |= {key(group.name): group for group in groups}
    names = [
        name
        for text in given
        for name in (
            [text] if key(text) in known or groups[0].crossed else split_terms(text, "", [*known])
        )
    ]
    for name in names:
        if key(name) not in known:
            raise InputError(
                f"There is no group {name!r}. {suggest(name, (g.name for g in groups))}"
            )
    majority = [group for group in groups if group in [known[key(name)] for name in names]]
    if len(majority) == len(groups):
        raise InputError("--majority names every group, which leaves no minority. Give fewer.")
    return majority or [groups[0]]


def side_names(
    columns: Sequence[Column], minority: Sequence[Group], majority: Sequence[Group], is_hidden: bool
) -> tuple[str, str]:
    """The two sides in words, for the templates."""

    def who(groups: Sequence[Group]) -> str:
        def words(part: Group, group: Group) -> str:
            others = "".join(f", {each.name}" for each in group.crossed)
            return part.name.removesuffix(others) if part is group else part.name

        return " or ".join(
            " and ".join(
                f"{whose(c, is_hidden)} {words(p, g)}"
                for c, p in zip(columns, g.parts, strict=True)
            )
            for g in groups
        )

    others = (
        f"people {who(minority)}"
        if len(minority) == 1
        else f"people other than those {who(majority)}"
    )
    return others, f"people {who(majority)}"


def _parts(column: Column, ranges: list[str]) -> dict[str, Group]:
    """Each cell's group in one column. A missing cell has none."""
    parts: dict[str, Group] = {}
    for name, cells in split_column(column, column.cells, ranges).items():
        if ranges:
            condition = Condition(column.name, (name,))
            typical = typical_value(column, condition, cells)
            group = Group(condition, in_words(name, column.name), typical)
        else:
            terms = {fold(term): term for term in map(column.term, reversed(cells))}
            group = Group(Condition(column.name, tuple(terms.values())[::-1]), name)
        parts |= dict.fromkeys(cells, group)
    return parts
