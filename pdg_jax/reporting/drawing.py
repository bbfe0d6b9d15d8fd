"""Matplotlib, without pyplot's global state.

Each plot is a figure of its own, cropped to what it holds. So long names widen the picture and never squeeze the plot,
and a narrow page can stack the plots.
"""

import contextlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator
from PIL import Image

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
    "legend.frameon": False,
    "legend.fontsize": "small",
}
# This many lines can be told apart by their colour and dashes.
MOST_LINES = len(STYLE["axes.prop_cycle"])
COLUMNS = 3
# The inches of a chart's `size` that are left for its labels.
MARGIN = 0.9
# A plot whose labels touch grows by this factor, up to this many times.
GROWTH, MOST_GROWTHS = 1.15, 12
# The pixels that are kept clear on each side of a label.
CLEARANCE = 2
LONGEST_LABEL = 28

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
    """One plot of about `size` inches for each of `panels`. It grows until its labels fit; a legend goes under it."""
    plots = []
    with _styled():
        for panel in panels:
            figure, buffer = Figure((size[0] - MARGIN, size[1] - MARGIN), dpi=DOTS_PER_INCH), io.BytesIO()
            FigureCanvasAgg(figure)
            axes = figure.add_axes((0, 0, 1, 1))
            draw(axes, panel)
            _make_room(figure, axes)
            _lower_legend(axes)
            figure.savefig(buffer, format="png", bbox_inches="tight", metadata={"Software": None})
            plots.append(buffer.getvalue())
    return Chart(name, caption, _tiled(plots), plots)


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


def _lower_legend(axes: Axes) -> None:
    """Anywhere inside the plot, it could hide some data."""
    if legend := axes.get_legend():
        labels = axes.xaxis.get_tightbbox()
        bottom = axes.transAxes.inverted().transform(labels.p0)[1] if labels else 0
        legend.set_loc("upper center")
        legend.set_bbox_to_anchor((0.5, min(bottom, 0)))


def legend(axes: Axes, **options: Any) -> None:
    """In as many columns as its longest label allows. Where lines would share a style, there is none."""
    labels = axes.get_legend_handles_labels()[1]
    if 0 < len(labels) <= MOST_LINES:
        longest = max(map(len, labels))
        axes.legend(ncols=3 if longest <= 7 else 2 if longest <= 16 else 1, **options)


def _tiled(plots: Sequence[bytes]) -> bytes:
    """The plots as one picture, in rows of `COLUMNS`."""
    if len(plots) == 1:
        return plots[0]
    images = [Image.open(io.BytesIO(plot)) for plot in plots]
    rows = [images[start : start + COLUMNS] for start in range(0, len(images), COLUMNS)]
    width = max(image.width for image in images)
    tops = [0, *itertools.accumulate(max(image.height for image in row) for row in rows)]
    sheet, buffer = Image.new("RGB", (width * len(rows[0]), tops[-1]), "white"), io.BytesIO()
    for row, top in zip(rows, tops, strict=False):
        for column, image in enumerate(row):
            sheet.paste(image, (width * (column + 1) - image.width, top))
    sheet.save(buffer, "PNG")
    return buffer.getvalue()


def short(name: Any) -> str:
    """As a label of one line. Long names often differ only at their ends, so it is the middle that is cut."""
    text = " ".join(str(name).split())
    if len(text) > LONGEST_LABEL:
        text = text[: LONGEST_LABEL // 2 - 1] + "…" + text[-LONGEST_LABEL // 2 :]
    # Matplotlib leaves a label that begins with an underscore out of a legend.
    return " " + text if text.startswith("_") else text
