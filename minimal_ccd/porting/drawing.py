"""The look that all figures share, and saving them so that equal figures give equal files."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from minimal_ccd.load.errors import printable

# Okabe and Ito's colours, which stay apart with any kind of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#777777"
WIDTH = 5.2  # Inches: still legible on a phone.
# No date, and the mark by which a figure is recognised as ours before it is replaced.
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": "minimal-ccd"},
    "svg": {"Creator": "minimal-ccd", "Date": None},
    "pdf": {"Creator": "minimal-ccd", "CreationDate": None},
}


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Users' text may be in any script.
        matplotlib.rcParams.update(
            {
                "font.size": 9,
                "text.parse_math": False,  # A dollar sign in a user's text stays one.
                "text.usetex": False,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "legend.frameon": False,
                "figure.constrained_layout.use": True,
                "svg.hashsalt": "minimal-ccd",
            }
        )
        yield


def to_bytes(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=150, metadata=_METADATA[kind])
    return buffer.getvalue()


def name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


def cross_out(axes: Axes, x: ArrayLike, y: ArrayLike, is_useless: ArrayLike) -> None:
    """Marks the points at which nearly every row gets one answer."""
    if (chosen := np.asarray(is_useless, bool)).any():
        axes.plot(np.asarray(x)[chosen], np.asarray(y)[chosen], "kx", markersize=9)
        axes.set_title("× one answer", loc="right", fontsize=7)


def short(text: str, most: int = 32) -> str:
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= most else text[: most - 1] + "…"
