"""Reads the user's choice of L, the layers whose attention gives α and β."""

import re

from minimal_ccd import ccd
from minimal_ccd.errors import InputError


def parse_layers(text: str | int | None, count: int) -> tuple[int, ...]:
    """`10-`, `10-20` or `3,5,8-9`, counted from zero with both ends included."""
    if text is None or text == "":
        return tuple(ccd.default_layers(count))
    layers: set[int] = set()
    for part in str(text).split(","):
        match = re.fullmatch(r"(\d+)(?:(-)(\d*))?", part.strip())
        first = int(match[1]) if match else 0
        last = int(match[3] or count - 1) if match and match[2] else first
        if not match or not first <= last < count:
            raise InputError(
                f"Cannot use the layers {text!r}: this model's are 0 to {count - 1}. "
                f"Give them as in {count // 3}- or 0-{count - 1}."
            )
        layers.update(range(first, last + 1))
    return tuple(sorted(layers))
