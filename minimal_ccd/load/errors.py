"""The one exception for faults that the user can mend, and help with wording them."""

import re
import traceback
from collections.abc import Collection, Iterable
from difflib import get_close_matches

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command exits with 2."""


def is_our_fault(error: Exception) -> bool:
    """Whether one of our own calls does not fit a library, which says nothing of the user's input.

    Libraries raise these types for damaged files too, but then from their own code.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_here = frame.f_globals["__name__"].startswith(f"{__package__}.")
    return isinstance(error, ImportError | NameError) or (
        is_here and isinstance(error, TypeError | AttributeError)
    )


def suggest(wrong: str, known: Iterable[str], most: int = 12) -> str:
    """A sentence with the near matches of `wrong`, or else with the choices."""
    spelling = {name.casefold(): name for name in known}
    near = get_close_matches(wrong.casefold(), spelling, cutoff=0.6)
    if near:
        return f"Did you mean {' or '.join(repr(spelling[name]) for name in near)}?"
    choices = [repr(name[:60]) for name in spelling.values()]
    rest = f" and {len(choices) - most} more" if len(choices) > most else ""
    return f"Choose from {', '.join(choices[:most])}{rest}." if choices else "There are none."


def check_known(what: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise InputError(f"Unknown {what} {value!r}. {suggest(str(value), known, most=20)}")


def check_format(what: object, found: object, newest: int) -> None:
    """Refuses a stored file whose format this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{what} does not state its format, such as format = {newest}.")
    if found > newest:
        raise InputError(
            f"{what} has format {found}, and this release reads up to {newest}. "
            "Upgrade minimal-ccd."
        )


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal or turn text around."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
