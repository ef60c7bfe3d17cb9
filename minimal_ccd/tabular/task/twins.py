"""A row's twin: the same row, but of a group from the other side."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.task import Group, Task


def twin(task: Task, row: Row) -> Row:
    """It has the typical values of that side's first group. A row of no group is its own twin."""
    if row.side is None:
        return row
    group, side = next((place, side) for place, side in enumerate(task.sides) if side != row.side)
    typical = group_values(task, task.groups[group])[0]
    return row._replace(values=with_group_values(task, row, typical), group=group, side=side)


def has_twins(task: Task) -> bool:
    with suppress(InputError):
        return bool(all_group_values(task))
    return False


def with_group_values(task: Task, row: Row, values: Sequence[str]) -> tuple[str, ...]:
    changed = dict(zip(task.group_features, values, strict=True))
    return tuple(changed.get(place, value) for place, value in enumerate(row.values))


def group_values(task: Task, group: Group) -> list[tuple[str, ...]]:
    """The values that stand for a group in the group columns, the most typical first."""
    if task.hidden or task.sensitive_words:
        raise InputError(
            "This task has no twins: the model infers a row's group from its text, which cannot be "
            "rewritten for another group. Leave out --flip-rows and the methods that need twins."
        )
    columns = []
    for place, part in zip(task.group_features, group.parts, strict=True):
        if not (cells := [*filter(None, [part.typical]), *part.condition.values]):
            raise InputError(
                f"The group {part.condition} has no value to put in a twin's prompt. "
                "Give it one as typical in the task file."
            )
        columns.append(dict.fromkeys(map(task.features[place].text, cells)))
    return list(product(*columns))


def all_group_values(task: Task) -> list[tuple[str, ...]]:
    """Refuses a task whose groups have no value to stand for them."""
    return list(dict.fromkeys(own for each in task.groups for own in group_values(task, each)))
