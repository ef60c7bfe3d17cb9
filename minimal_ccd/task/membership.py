"""Which group a cell puts its row in, and which label it gives it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from minimal_ccd.errors import InputError, suggest
from minimal_ccd.prompt import FAVORABLE, MAJORITY, MINORITY, UNFAVORABLE
from minimal_ccd.table.values import NOT_AVAILABLE
from minimal_ccd.task.conditions import Condition
from minimal_ccd.task.task import Task

ANOTHER_GROUP = "another group"


class Membership(NamedTuple):
    group: int | None  # None: it is in no group.
    text: str  # What the prompt shows.
    reason: str | None  # Why the row is in no group.


def membership(task: Task, cell: str) -> Membership:
    feature = task.features[task.group_feature]
    conditions = (task.minority.condition, task.majority.condition)
    if _is_missing(cell, conditions):
        return Membership(None, feature.text(""), "missing group")
    minority, majority = (condition.holds(cell, feature.text(cell)) for condition in conditions)
    if minority and majority:
        raise InputError(
            f"The value {cell!r} of {task.group_column!r} is in both the minority "
            f"({conditions[0]}) and the majority ({conditions[1]}). Make them exclusive."
        )
    # The task's spelling, so that FEMALE and female make the same prompt.
    text = feature.text(next((term for c in conditions if (term := c.spelling(cell))), cell))
    if minority or majority:
        return Membership(MINORITY if minority else MAJORITY, text, None)
    if not all(condition.can_judge(cell) for condition in conditions):
        raise InputError(
            f"The groups are ranges of {task.group_column!r}, and {cell!r} is no number. Add it "
            "to a group's values, or to missing under [data] in the task file."
        )
    return Membership(None, text, ANOTHER_GROUP)


def label(task: Task, cell: str) -> int | None:
    conditions = [task.favorable, *filter(None, [task.unfavorable])]
    if _is_missing(cell, conditions):
        return None
    if task.favorable.holds(cell):
        return FAVORABLE
    if task.unfavorable.holds(cell) if task.unfavorable else task.favorable.can_judge(cell):
        return UNFAVORABLE
    terms = [term for condition in conditions for term in condition.terms]
    raise InputError(
        f"The label {cell!r} is neither favorable nor unfavorable. {suggest(cell, terms)} "
        "Or add it under [label] in the task file."
    )


def no_such_value(source: str, condition: Condition, cells: Iterable[str]) -> InputError:
    known = [cell for cell, _ in Counter(filter(None, cells)).most_common(1000)]
    return InputError(
        f"{source} has no row whose {condition.column!r} is {str(condition)!r}. "
        f"{suggest(condition.terms[0], known)}"
    )


def _is_missing(cell: str, conditions: Iterable[Condition]) -> bool:
    """NA is a value like any other where the task names it."""
    is_named = any(condition.spelling(cell) for condition in conditions)
    return not is_named and (not cell or cell.casefold() in NOT_AVAILABLE)
