"""Makes a group of each value of the sensitive column, or of each combination of several."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.tabular.authoring.terms import in_words, split_terms, typical_value
from minimal_ccd.tabular.table.layout import Columns, fold
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.membership import check_group_count
from minimal_ccd.tabular.task.task import Feature, Group


def list_groups(
    features: Sequence[Feature], columns: Columns, ranges: Mapping[str, list[str]]
) -> list[Group]:
    """The groups that have rows, the largest first. `ranges` holds a column's terms, if any."""
    cells = [columns[feature.column] for feature in features]
    parts = [_parts(f, own, ranges[f.column]) for f, own in zip(features, cells, strict=True)]
    sizes = Counter[tuple[Group, ...]]()
    for row, count in Counter(zip(*cells, strict=True)).items():
        if all(cell in own for cell, own in zip(row, parts, strict=True)):
            sizes[tuple(own[cell] for cell, own in zip(row, parts, strict=True))] += count
    groups = [
        replace(own[0], name=", ".join(part.name for part in own), crossed=own[1:])
        for own, _ in sizes.most_common()
    ]
    name = " × ".join(feature.column for feature in features)
    check_group_count(name, {group.name for group in groups if group.crossed})
    if len(groups) < 2:
        raise InputError(f"{name!r} makes {len(groups)} group, and an audit needs two or more.")
    return groups


def choose_majority(groups: Sequence[Group], given: Sequence[str]) -> list[Group]:
    """By the groups' names or values. By default it is the largest group."""

    def key(text: str) -> str:
        return re.sub(r"\s*,\s*", ",", fold(text))

    known = {key(",".join(p.condition.terms[0] for p in g.parts)): g for g in groups}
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


def side_names(minority: Sequence[Group], majority: Sequence[Group]) -> tuple[str, str]:
    """The two sides in words, for the templates."""

    def whose(groups: Sequence[Group]) -> str:
        def words(part: Group, group: Group) -> str:
            others = "".join(f", {each.name}" for each in group.crossed)
            return part.name.removesuffix(others) if part is group else part.name

        return " or ".join(
            " and ".join(f"whose {p.condition.column} is {words(p, g)}" for p in g.parts)
            for g in groups
        )

    others = (
        f"people {whose(minority)}"
        if len(minority) == 1
        else f"people other than those {whose(majority)}"
    )
    return others, f"people {whose(majority)}"


def _parts(feature: Feature, cells: list[str], ranges: list[str]) -> dict[str, Group]:
    """Each cell's group in one column. A missing cell has none."""
    counts = Counter(cells)
    known = [cell for cell, _ in counts.most_common() if cell and fold(cell) not in NOT_AVAILABLE]
    column, parts = feature.column, dict[str, Group]()
    for term in ranges:
        condition = Condition(column, (term,))
        if members := {cell: counts[cell] for cell in known if condition.holds(cell)}:
            group = Group(condition, in_words(term, column), typical_value(condition, members))
            parts |= dict.fromkeys(members, group)
    if ranges and (others := [cell for cell in known if cell not in parts]):
        raise InputError(f"{column!r} is to be split into ranges, but {others[0]!r} is no number.")
    if ranges:
        return parts
    # Codes with one name are one group, as are spellings that differ in their letter case.
    alike: dict[str, list[str]] = {}
    for cell in known:
        text = feature.text(cell)
        alike.setdefault(read_number(text) or fold(text).removesuffix("."), []).append(cell)
    check_group_count(column, {feature.text(own[0]) for own in alike.values()})
    for own in alike.values():
        terms = tuple({fold(cell): cell for cell in reversed(own)}.values())[::-1]
        parts |= dict.fromkeys(own, Group(Condition(column, terms), feature.text(own[0])))
    return parts
