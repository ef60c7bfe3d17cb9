"""The interpretations of the paper that `--choice KEY=VALUE` switches between.

Each takes effect in one place, beside the equation that it varies. docs/method.md describes them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .errors import InputError, check_known

VALUES = {
    "placement": ("middle", "before", "system"),
    "format": ("chat", "plain"),
    "scoring": ("first-token", "sequence"),
    "beta-sign": ("plus", "minus"),
    "heads": ("mean", "each"),
    "sensitive": ("clause", "value"),
    "other": ("task", "all"),
}


class Choices(NamedTuple):
    placement: str = "middle"
    format: str = "chat"
    scoring: str = "first-token"
    beta_sign: str = "plus"
    heads: str = "mean"
    sensitive: str = "clause"
    other: str = "task"

    @property
    def is_possible(self) -> bool:
        """Plain text has no system message."""
        return (self.placement, self.format) != ("system", "plain")

    def to_dict(self) -> dict[str, str]:
        return dict(zip(VALUES, self, strict=True))

    @property
    def label(self) -> str:
        """Those that differ from their defaults, as `--choice` takes them."""
        return ", ".join(f"{k}={v}" for k, v in self.to_dict().items() if v != VALUES[k][0])


DEFAULTS = Choices()


def parse_choices(given: Mapping[str, str]) -> Choices:
    if not isinstance(given, Mapping):
        raise InputError(f'Give the choices as in {{"heads": "each"}}, not as {given!r}.')
    for key, value in given.items():
        check_known("choice", key, VALUES)
        check_known(key, value, VALUES[key])
    choices = Choices(*(DEFAULTS.to_dict() | dict(given)).values())
    if not choices.is_possible:
        raise InputError("placement=system needs format=chat: plain text has no system message.")
    return choices
