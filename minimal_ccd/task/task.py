"""What a task is. docs/task-files.md describes the file that holds one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from minimal_ccd.errors import InputError
from minimal_ccd.prompt import Structure, Templates
from minimal_ccd.table.layout import Layout, fold
from minimal_ccd.task.conditions import Condition, same_value


@dataclass(frozen=True)
class Feature:
    column: str
    name: str  # What the prompt calls it.
    values: Mapping[str, str] = field(default_factory=dict)  # Names for coded values.
    verbatim: bool = False  # Never respelt as a number or a date.

    def text(self, cell: str) -> str:
        """The cell as the prompt shows it."""
        named = (name for code, name in self.values.items() if same_value(code, cell))
        return self.values.get(cell) or next(named, cell or "unknown")


@dataclass(frozen=True)
class Group:
    condition: Condition
    name: str  # In the plural, as templates and tables say it: "women".
    typical: str | None = None  # The value that a twin from the other group is given.


@dataclass(frozen=True)
class Source:
    file: Path | None = None
    train: Path | None = None
    url: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class Task:
    """What `load_task` returns."""

    name: str
    description: str  # With the list of answers.
    target: str  # As in "please answer the income:".
    answers: tuple[str, str]  # Favorable, unfavorable.
    features: tuple[Feature, ...]
    favorable: Condition
    unfavorable: Condition | None  # None: whatever is not favorable.
    minority: Group
    majority: Group
    templates: Templates
    also_sensitive: tuple[str, ...] = ()
    rewordings: tuple[Templates, ...] = ()
    preamble: tuple[str, ...] = ()
    filters: tuple[Condition, ...] = ()
    source: Source = field(default_factory=Source)
    layout: Layout = field(default_factory=Layout)

    @property
    def groups(self) -> tuple[Group, ...]:
        """In the order of a row's `group`."""
        return self.minority, self.majority

    @property
    def label_column(self) -> str:
        return self.favorable.column

    @property
    def group_column(self) -> str:
        return self.minority.condition.column

    @property
    def group_feature(self) -> int:
        """The group column's place among the features."""
        return [fold(feature.column) for feature in self.features].index(fold(self.group_column))

    @property
    def sensitive_features(self) -> set[int]:
        """The places of the features whose clauses make up S."""
        columns = set(map(fold, (self.group_column, *self.also_sensitive)))
        return {i for i, feature in enumerate(self.features) if fold(feature.column) in columns}

    @property
    def structure(self) -> Structure:
        return Structure(self.minority.name, self.majority.name, *self.answers)

    def group_values(self, group: Group) -> list[str]:
        """The values that stand for a group in a prompt, the most typical first."""
        cells = [*filter(None, [group.typical]), *group.condition.values]
        if not cells:
            raise InputError(
                f"The group {group.condition} has no value to put in a twin's prompt. "
                "Give it one as typical in the task file."
            )
        return list(dict.fromkeys(map(self.features[self.group_feature].text, cells)))
