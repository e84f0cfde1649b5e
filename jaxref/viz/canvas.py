"""The colours, labels and figure class that all plots share.

This module uses neither pyplot nor ``rcParams`` changes, so a figure needs no display or ``close``.
"""

import io
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from jaxref.errors import JaxrefError

AxesArgument: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None

VALUE_COLORMAP = colormaps["viridis"]
# Even steps in CIELAB, from blue through a light grey to rust. Both arms darken at the same rate.
SIGNED_COLORMAP = LinearSegmentedColormap.from_list(
    "jaxref.signed",
    [
        "#0063be",
        "#6283cb",
        "#95a6d8",
        "#c4cbe5",
        "#f1f1f1",
        "#e4c5b7",
        "#d29b80",
        "#bc724c",
        "#a24918",
    ],
    N=255,
)
MAGNITUDE_COLORMAP = LinearSegmentedColormap.from_list(
    "jaxref.magnitudes", SIGNED_COLORMAP(np.linspace(0.5, 1, 5))
)

# From Okabe and Ito's palette for colour-blind readers. A marker shape accompanies each colour.
PASS_COLOR, FAIL_COLOR, NEUTRAL_COLOR, TEXT_COLOR = "#0072b2", "#d55e00", "#999999", "#222222"
SERIES_COLORS = (PASS_COLOR, FAIL_COLOR, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", TEXT_COLOR)

TITLE_POINTS, LABEL_POINTS, SMALL_POINTS = 10, 9, 8
CHART_INCHES = (5.0, 3.2)


class NotebookFigure(Figure):
    """A figure that Jupyter can display."""

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, Any]:
        return {"image/png": render_png(self), "text/plain": "<figure>"}


def render_png(figure: Figure) -> bytes:
    """Return a figure as the bytes of a PNG file."""
    stream = io.BytesIO()
    figure.savefig(stream, format="png", bbox_inches="tight", metadata={"Software": None})
    return stream.getvalue()


def get_or_create_axes(
    ax: AxesArgument, count: int = 1, inches: tuple[float, float] = CHART_INCHES
) -> tuple[Figure, list[Axes]]:
    """Return ``ax`` and its figure, or else ``count`` new axes on a figure of size ``inches``."""
    if ax is None:
        figure = NotebookFigure(inches, dpi=100, layout="constrained")
        FigureCanvasAgg(figure)
        # Approximate the constrained layout, so that get_size_inches is valid before it has run.
        horizontal = {"left": 0.45 / inches[0], "right": 1, "wspace": 0.45 * count / inches[0]}
        vertical = {"bottom": 0, "top": max(1 - 1.3 / inches[1], 0.1)}
        return figure, list(
            figure.subplots(1, count, squeeze=False, gridspec_kw=horizontal | vertical)[0]
        )
    axes = list(np.ravel(np.array(ax, object)))
    if len(axes) != count:
        raise JaxrefError(f"this figure is drawn on {count} axes, not {len(axes)}")
    return cast(Figure, axes[0].figure.figure), axes


def get_size_inches(ax: Axes) -> tuple[float, float]:
    """Return the width and height of the drawing area of ``ax``."""
    box = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    return box.width / ax.figure.dpi, box.height / ax.figure.dpi


def escape_label(name: object, max_length: int = 40) -> str:
    """Return ``name`` as one line of at most ``max_length`` characters, with mathtext escaped.

    >>> print(escape_label("$x_$"), escape_label("encoder/block_11/attention", 12))
    \\$x_\\$ encod…ention
    """
    text = "".join(character if character.isprintable() else "?" for character in str(name))
    if len(text) > max_length:
        text = f"{text[: (max_length - 1) // 2]}…{text[-(max_length // 2) :]}"
    return text.replace("$", r"\$")


def set_labels(ax: Axes, title: str, x: str = "", y: str = "") -> None:
    """Set the title and the axis labels of ``ax``."""
    ax.set_title(title, fontsize=TITLE_POINTS)
    ax.set_xlabel(x, fontsize=LABEL_POINTS)
    ax.set_ylabel(y, fontsize=LABEL_POINTS)
    ax.tick_params(which="both", labelsize=SMALL_POINTS)


def finish_chart(ax: Axes, title: str, x: str, y: str) -> None:
    """Label a chart, and put its legend between the title and the data so that it hides neither."""
    set_labels(ax, title, x, y)
    ax.spines[["top", "right"]].set_visible(False)
    if labels := ax.get_legend_handles_labels()[1]:
        inches = 0.4 * len(labels) + 0.055 * sum(map(len, labels))
        row_count = min(math.ceil(inches / (get_size_inches(ax)[0] + 0.3)), len(labels))
        ax.legend(
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=math.ceil(len(labels) / row_count),
            fontsize=SMALL_POINTS,
            frameon=False,
            columnspacing=1.0,
            handletextpad=0.4,
            borderaxespad=0.3,
        )
        ax.set_title(title, fontsize=TITLE_POINTS, pad=10 + 12 * row_count)
