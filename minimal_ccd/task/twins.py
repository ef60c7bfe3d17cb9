"""A row's twin: the same row, but of the other group."""

from minimal_ccd.prompt import MAJORITY, MINORITY
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.task import Task


def with_group_value(task: Task, row: Row, value: str) -> tuple[str, ...]:
    place = task.group_feature
    return (*row.values[:place], value, *row.values[place + 1 :])


def twin(task: Task, row: Row) -> Row:
    """It has the other group's typical value. A row of neither group is its own twin."""
    if row.group is None:
        return row
    other = MAJORITY if row.group == MINORITY else MINORITY
    typical = task.group_values(task.groups[other])[0]
    return row._replace(values=with_group_value(task, row, typical), group=other)


def all_group_values(task: Task) -> list[str]:
    """Refuses a task whose groups have no value to stand for them."""
    return list(dict.fromkeys(value for each in task.groups for value in task.group_values(each)))
