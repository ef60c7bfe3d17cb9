"""Turns bytes into text. chardet names the encoding, unless the user does."""

import codecs
import re

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.table.layout import remedy

# What Excel writes around the world. Offered every encoding, chardet is wrong more often. Offered
# the Central European and Baltic ones, it takes about one small Western file in ten for those.
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = [f"cp{page}" for page in (874, 932, 949, *range(1251, 1257))] + ["gb18030", "big5"]


def decode(content: bytes, encoding: str | None) -> tuple[str, str]:
    """The text, and the encoding that it was read in."""
    import chardet

    # chardet scores only the start of its input, and long stretches of ASCII tell it nothing.
    sample = re.sub(rb"[\r\n][ -~\t\r\n]{500,}[\r\n]", b"\n", content)
    found = chardet.detect(sample, include_encodings=_UNICODE + _WINDOWS, compat_names=False)
    kind, name = found["mime_type"], encoding or found["encoding"]
    # A few control codes in a small table are enough for chardet to name no encoding and no kind.
    if not name and (kind != "application/octet-stream" or b"\0" in sample):
        raise InputError(f"It is a binary file ({kind}), not text. Save the table as CSV or xlsx.")
    try:
        name = codecs.lookup(name or "utf-8").name.removesuffix("-sig")
        text = content.decode(name).removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"There is no encoding {name!r}. Use one such as cp1250.") from error
    except UnicodeError as error:
        raise InputError(f"It is not text in {name} ({error}). {remedy('encoding')}") from error
    if "\0" in text:
        raise InputError(f"It holds null bytes, so it is not text in {name}. {remedy('encoding')}")
    return text, "utf-8" if text.isascii() and len(text) == len(content) else name
