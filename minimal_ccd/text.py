"""Keeps users' text harmless wherever it is shown."""

import re

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal or turn text around."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def as_cell(text: str) -> str:
    """For a CSV file. An apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if re.match(r"\s*[-=+@]|'", text) else text
