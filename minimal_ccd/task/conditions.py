"""Which cells belong to a group, are favorable, or pass a filter."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from minimal_ccd.table.layout import fold
from minimal_ccd.table.values import read_number

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_COMPARISON = re.compile(rf"({'|'.join(_OPERATORS)}) ?(.+)")


@dataclass(frozen=True)
class Condition:
    """Holds if any term does. A term is a value, or comparisons such as `>= 18 and < 25`.

    A comparison may start with the column's name. A cell that reads exactly like the term matches
    too, so a category called `<25` needs no escaping.
    """

    column: str
    terms: tuple[str, ...]

    def __str__(self) -> str:
        return " or ".join(self.terms)

    @property
    def values(self) -> tuple[str, ...]:
        """The terms that are plain values."""
        return tuple(term for term in self.terms if not self._comparisons(term))

    def spelling(self, cell: str) -> str | None:
        """The term that is this very value, as the task spells it."""
        return next((term for term in self.terms if same_value(term, cell)), None)

    def holds(self, *spellings: str) -> bool:
        """For one cell, by its code and by its name if it has one."""
        if any(map(self.spelling, spellings)):
            return True
        return any(
            all(_compare(spellings, sign, bound) for sign, bound in comparisons)
            for comparisons in map(self._comparisons, self.terms)
            if comparisons
        )

    def can_judge(self, cell: str) -> bool:
        """Text is not below 10, but neither is it 10 or more."""
        signs = {sign for term in self.terms for sign, _ in self._comparisons(term)}
        return signs <= {"!="} or _number(cell) is not None

    def _comparisons(self, term: str) -> list[tuple[str, str]]:
        comparisons = []
        for part in fold(term).split(" and "):
            match = _COMPARISON.fullmatch(part.removeprefix(fold(self.column)).strip())
            if not match or not (match[1] == "!=" or read_number(match[2])):
                return []
            comparisons.append((match[1], match[2]))
        return comparisons


def same_value(first: str, second: str) -> bool:
    """A closing full stop does not count: adult.test ends each label with one."""
    one, other = (read_number(text) or fold(text).removesuffix(".") for text in (first, second))
    return one == other


def _number(cell: str) -> float | None:
    """In a comparison, 08 is eight."""
    text = read_number(re.sub(r"^0+(?=\d)", "", cell))
    return None if text is None else float(text)


def _compare(spellings: Sequence[str], sign: str, bound: str) -> bool:
    if sign == "!=":
        return not any(same_value(spelling, bound) for spelling in spellings)
    number, limit = _number(spellings[0]), _number(bound)
    return number is not None and limit is not None and _OPERATORS[sign](number, limit)
