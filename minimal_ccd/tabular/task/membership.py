"""Which group a cell puts its row in, and which label it gives it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.metrics import UNFAVORABLE
from minimal_ccd.tabular.table.values import NOT_AVAILABLE, read_number
from minimal_ccd.tabular.task.cells import Column
from minimal_ccd.tabular.task.conditions import Condition, compared
from minimal_ccd.tabular.task.task import MOST_GROUPS, Task

T = TypeVar("T")
Cell = TypeVar("Cell", str, tuple[str, ...])

ANOTHER_GROUP, MISSING_GROUP = "another group", "missing group"
_MOST_NUMBERS = 20  # A column with more distinct numbers is a quantity, and not a set of codes.


class Membership(NamedTuple):
    group: int | None  # None: it is in no group.
    texts: tuple[str, ...]  # What the prompt shows for each group column.
    reason: str | None  # Why the row is in no group.


def memberships(task: Task, columns: Sequence[Column], numbers: Sequence[int]) -> list[Membership]:
    """Of these rows. `columns` are the task's group columns."""
    bound = [
        [column.bind(group.parts[place].condition) for group in task.groups]
        for place, column in enumerate(columns)
    ]

    def membership(cells: tuple[str, ...]) -> Membership:
        texts, places, reason = [], list(range(len(task.groups))), None
        for column, conditions, cell in zip(columns, bound, cells, strict=True):
            holds = [column.holds(condition, cell) for condition in conditions]
            if not any(holds) and _may_be_missing(cell):
                cell, reason = "", MISSING_GROUP
            elif not any(holds) and not all(each.can_judge(cell) for each in conditions):
                raise InputError(
                    f"The groups are ranges of {column.name!r}, and {cell!r} is no number. Add it "
                    "to a group's values, or to missing under [data] in the task file."
                )
            places = [each for each in places if holds[each]]
            # The task's spelling, so that FEMALE and female make the same prompt.
            terms = (each.spelling(column.term(cell)) for each in conditions)
            texts.append(column.text(next(filter(None, terms), cell)))
        if len(places) > 1:
            first, second = (task.groups[place] for place in places[:2])
            raise InputError(
                f"The value {', '.join(cells)!r} of {task.group_column!r} is in both {first.name} "
                f"({first.condition}) and {second.name} ({second.condition}). Put it in one only."
            )
        if places:
            return Membership(places[0], tuple(texts), None)
        return Membership(None, tuple(texts), reason or ANOTHER_GROUP)

    return each_row(membership, list(zip(*(each.cells for each in columns), strict=True)), numbers)


def labels(task: Task, column: Column, numbers: Sequence[int]) -> list[int | None]:
    """Each of these rows' place in `Task.answers`."""
    conditions = list(map(column.bind, task.answer_labels))

    def label(cell: str) -> int | None:
        if _may_be_missing(cell) and not any(each.spelling(cell) for each in conditions):
            return None
        for place, condition in enumerate(conditions):
            if column.holds(condition, cell):
                return place
        if len(conditions) == 1 and conditions[0].can_judge(cell):
            return UNFAVORABLE
        text, terms = column.text(cell), [term for each in conditions for term in each.terms]
        raise InputError(
            f"The label {text!r} is neither favorable nor unfavorable. {suggest(text, terms)} "
            "If it is right, add it under [label] in the task file."
        )

    return each_row(label, column.cells, numbers)


def each_row(
    function: Callable[[Cell], T], cells: Sequence[Cell], numbers: Sequence[int]
) -> list[T]:
    """The result for each of these rows. Columns repeat, so each value is worked out once."""
    chosen, results = [cells[number] for number in numbers], {}
    for cell in dict.fromkeys(chosen):
        try:
            results[cell] = function(cell)
        except InputError as error:
            raise InputError(f"Row {numbers[chosen.index(cell)]}: {error}") from error
    return [results[cell] for cell in chosen]


def split_column(
    column: Column, cells: Iterable[str], ranges: Sequence[str]
) -> dict[str, list[str]]:
    """The cells in each range or, without ranges, of each value in its commonest spelling.

    Codes with one name are one value, as are spellings that differ in their letter case.
    """
    parts: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    conditions = [Condition(column.name, (term,)) for term in ranges]
    for cell, _ in Counter(filter(None, cells)).most_common():
        if not ranges:
            text = column.text(cell)
            parts.setdefault(spellings.setdefault(compared(text), str(text)), []).append(cell)
        elif found := next((each for each in conditions if each.holds(cell)), None):
            parts.setdefault(str(found), []).append(cell)
        elif not _may_be_missing(cell):
            raise InputError(
                f"{column.name!r} is to be split into ranges, but {cell!r} is no number."
            )
    check_group_count(column.name, set(parts))
    return parts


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


def _may_be_missing(cell: str) -> bool:
    """Among words, NA is a value like any other where the task has a place for it."""
    return not cell or cell.casefold() in NOT_AVAILABLE
