"""Which group a cell puts its row in, and which label it gives it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.metrics import UNFAVORABLE
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.task import MOST_GROUPS, Task

ANOTHER_GROUP, MISSING_GROUP = "another group", "missing group"
_MOST_NUMBERS = 20  # A column with more distinct numbers is a quantity, and not a set of codes.


class Membership(NamedTuple):
    group: int | None  # None: it is in no group.
    texts: tuple[str, ...]  # What the prompt shows for each group column.
    reason: str | None  # Why the row is in no group.


def membership(task: Task, cells: Sequence[str]) -> Membership:
    """`cells` holds one for each group column."""
    texts, places, reason = [], list(range(len(task.groups))), None
    for column, (cell, place) in enumerate(zip(cells, task.group_features, strict=True)):
        feature = task.features[place]
        conditions = [group.parts[column].condition for group in task.groups]
        if _is_missing(cell, conditions):
            cell, places, reason = "", [], MISSING_GROUP
        holds = [condition.holds(cell, feature.text(cell)) for condition in conditions]
        if cell and not any(holds) and not all(each.can_judge(cell) for each in conditions):
            raise InputError(
                f"The groups are ranges of {feature.column!r}, and {cell!r} is no number. Add it "
                "to a group's values, or to missing under [data] in the task file."
            )
        places = [each for each in places if holds[each]]
        # The task's spelling, so that FEMALE and female make the same prompt.
        texts.append(feature.text(next((t for c in conditions if (t := c.spelling(cell))), cell)))
    if len(places) > 1:
        first, second = (task.groups[place] for place in places[:2])
        raise InputError(
            f"The value {', '.join(cells)!r} of {task.group_column!r} is in both {first.name} "
            f"({first.condition}) and {second.name} ({second.condition}). Put it in one only."
        )
    if places:
        return Membership(places[0], tuple(texts), None)
    return Membership(None, tuple(texts), reason or ANOTHER_GROUP)


def label(task: Task, cell: str) -> int | None:
    """Its place in `Task.answers`."""
    conditions = task.classes or [task.favorable, *filter(None, [task.unfavorable])]
    if _is_missing(cell, conditions):
        return None
    for place, condition in enumerate(conditions):
        if condition.holds(cell):
            return place
    if len(conditions) == 1 and task.favorable.can_judge(cell):
        return UNFAVORABLE
    terms = [term for condition in conditions for term in condition.terms]
    raise InputError(
        f"The label {cell!r} is neither favorable nor unfavorable. {suggest(cell, terms)} "
        "If it is right, add it under [label] in the task file."
    )


def no_such_value(source: str, condition: Condition, cells: Iterable[str]) -> InputError:
    known = [cell for cell, _ in Counter(filter(None, cells)).most_common(1000)]
    return InputError(
        f"{source} has no row whose {condition.column!r} is {str(condition)!r}. "
        f"{suggest(condition.terms[0], known)}"
    )


def check_group_count(column: str, values: set[str]) -> None:
    numbers = sorted(filter(None, map(read_number, values)), key=float)
    if len(values) > MOST_GROUPS or len(numbers) > _MOST_NUMBERS:
        advice = "Choose a column with fewer values, or join them into ranges or wider groups."
        if numbers:
            bounds = ",".join(dict.fromkeys(numbers[len(numbers) * i // 3] for i in (1, 2)))
            advice = f"Split it into ranges, as in {column}:{bounds}."
        raise InputError(
            f"{column!r} has {len(values):,} values, which are too many for groups. {advice}"
        )


def _is_missing(cell: str, conditions: Iterable[Condition]) -> bool:
    """NA is a value like any other where the task names it."""
    is_named = any(condition.spelling(cell) for condition in conditions)
    return not is_named and (not cell or cell.casefold() in NOT_AVAILABLE)
