"""Matplotlib, without pyplot's global state."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from pdg_jax.reporting.page import Chart

# A report draws this many of a run's domains.
MOST_SETS = 12
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999999"]
STYLE: dict[Any, Any] = {
    # A class may be named $5.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
    "legend.frameon": False,
    "legend.fontsize": "small",
}
COLUMNS = 3

Panel = TypeVar("Panel")


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def chart(
    name: str,
    caption: str,
    panels: Sequence[Panel],
    draw: Callable[[Axes, Panel], Any],
    size: tuple[float, float] = (4.0, 3.3),
) -> Chart:
    """One plot of `size` inches for each of `panels`."""
    columns, rows = min(len(panels), COLUMNS), math.ceil(len(panels) / COLUMNS)
    with _styled():
        figure, buffer = Figure((size[0] * columns, size[1] * rows), dpi=120, layout="constrained"), io.BytesIO()
        for place, panel in enumerate(panels, 1):
            draw(figure.add_subplot(rows, columns, place), panel)
        figure.savefig(buffer, format="png", metadata={"Software": None})
    return Chart(name, caption, buffer.getvalue())


def short(name: Any) -> str:
    """As a label: matplotlib leaves those that begin with an underscore out of a legend."""
    text = str(name)
    return (" " if text.startswith("_") else "") + (text if len(text) <= 28 else text[:27] + "…")
