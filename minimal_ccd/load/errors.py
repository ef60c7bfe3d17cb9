"""How we speak to the user: one exception for faults that they can mend, and one log."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

log = logging.getLogger("minimal_ccd")

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command exits with 2."""


@contextmanager
def refusing(fault: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of these kinds into a refusal that gives their cause.

    A missing library is no fault of the input, so its error passes unless it is named.
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, (InputError,) if ImportError in kinds else (InputError, ImportError)):
            raise
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        cause = f"it lacks {cause}" if isinstance(error, KeyError) else cause.removesuffix(".")
        raise InputError(f"{fault} ({cause[:400]}). {remedy}") from error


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
