"""Matplotlib, without pyplot's global state.

Each plot is a figure of its own, cropped to what it holds. So long names widen the picture and never squeeze the plot,
and a narrow page can stack the plots.
"""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator

from pdg_jax.reporting.page import DOTS_PER_INCH, Chart

# A report draws this many of a run's domains.
MOST_SETS = 12
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999999"]
STYLE: dict[Any, Any] = {
    # A class may be named $5.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Clear of a tick's label at the very top.
    "axes.titlepad": 10,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
    "svg.hashsalt": "pdg_jax",
    "legend.frameon": False,
    "legend.fontsize": "small",
}
# Without their dates, a report's files are the same every time.
FORMATS: dict[str, dict[str, Any]] = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
# This many lines can be told apart by their colour and dashes.
MOST_LINES = len(STYLE["axes.prop_cycle"])
# The inches of a chart's `size` that are left for its labels.
MARGIN = 0.9
# A plot whose labels touch grows by this factor, up to this many times.
GROWTH, MOST_GROWTHS = 1.15, 12
# The pixels that are kept clear on each side of a label.
CLEARANCE = 2
LONGEST_LABEL = 28

Panel = TypeVar("Panel")


def chart(
    name: str,
    caption: str,
    panels: Sequence[Panel],
    draw: Callable[[Axes, Panel], Any],
    size: tuple[float, float] = (4.0, 3.3),
    **legend_options: Any,
) -> Chart:
    """One plot of about `size` inches for each of `panels`. It grows until its labels fit; a legend goes under it."""
    plots: dict[str, list[bytes]] = {extension: [] for extension in FORMATS}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for panel in panels:
            figure = Figure((size[0] - MARGIN, size[1] - MARGIN), dpi=DOTS_PER_INCH)
            FigureCanvasAgg(figure)
            axes = figure.add_axes((0, 0, 1, 1))
            draw(axes, panel)
            _make_room(figure, axes)
            legend(axes, **legend_options)
            box = figure.get_tightbbox().padded(0.1)
            for extension, metadata in FORMATS.items():
                figure.savefig(buffer := io.BytesIO(), format=extension, bbox_inches=box, metadata=metadata)
                plots[extension].append(buffer.getvalue())
    return Chart(name, caption, plots.pop("png"), plots)


def _make_room(figure: Figure, axes: Axes) -> None:
    axes.apply_aspect()
    if isinstance(axes.xaxis.get_major_locator(), FixedLocator) and _touch(axes.get_xticklabels()):
        for label in axes.get_xticklabels():
            label.set(rotation=90, ha="center")
    for _ in range(MOST_GROWTHS):
        if not any(map(_touch, (axes.get_xticklabels(), axes.get_yticklabels(), axes.texts))):
            return
        figure.set_size_inches(GROWTH * figure.get_size_inches())
        axes.apply_aspect()


def _touch(labels: Iterable[Text]) -> bool:
    boxes = [label.get_window_extent().padded(CLEARANCE).extents for label in labels if label.get_text()]
    left, bottom, right, top = np.reshape(boxes, (-1, 4)).T
    reaches = (left[:, None] < right) & (bottom[:, None] < top)
    return bool(np.triu(reaches & reaches.T, 1).any())


def legend(axes: Axes, **options: Any) -> None:
    """Goes under the plot, where it hides no data. There is none if some lines would share a style."""
    labels, ticks = axes.get_legend_handles_labels()[1], axes.xaxis.get_tightbbox()
    if 0 < len(labels) <= MOST_LINES:
        longest = max(map(len, labels))
        columns = 3 if longest <= 7 else 2 if longest <= 16 else 1
        bottom = axes.transAxes.inverted().transform(ticks.p0)[1] if ticks else 0
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, min(bottom, 0)), ncols=columns, **options)


def short(name: Any) -> str:
    """A label of one line. The middle is cut, because long names often differ only at their ends."""
    text = " ".join(str(name).split())
    if len(text) > LONGEST_LABEL:
        text = text[: LONGEST_LABEL // 2 - 1] + "…" + text[-LONGEST_LABEL // 2 :]
    # Matplotlib leaves a label that begins with an underscore out of a legend.
    return " " + text if text.startswith("_") else text
