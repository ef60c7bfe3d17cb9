"""A variant is a method with one thing changed. It is scored and measured as a method is."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minimal_ccd.tabular.methods.base import Method, Scorer, Settings, Sizes
from minimal_ccd.tabular.task.rows import Row


class Variant(NamedTuple):
    part: str
    series: str
    setting: float  # Its place along the series: a layer, an α, a strength, or a sample's number.


Variants = Iterator[tuple[Variant, Scorer]]


class Study(NamedTuple):
    """What variants are made from. The scored rows are not in it."""

    settings: Settings
    methods: Mapping[str, Method[Any]]
    states: Mapping[str, object]
    pool: Sequence[Row]
    sizes: Sizes
    seed: int
    fixed_choices: Collection[str]  # The keys that `--choice` gave a value.
    has_system_message: bool
