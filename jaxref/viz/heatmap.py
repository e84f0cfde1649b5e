"""Drawing selected planes on one ``Axes``, with their colour bar, values and markers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap, Normalize
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from jaxref.tensors import TensorSpec
from jaxref.viz.canvas import (
    SIGNED_COLORMAP,
    SMALL_POINTS,
    TEXT_COLOR,
    VALUE_COLORMAP,
    get_size_inches,
    set_labels,
)
from jaxref.viz.planes import (
    PlaneSelection,
    arrange_planes,
    get_axis_names,
    get_plane_axes,
    get_plane_geometry,
)

# A cell is then at least two pixels wide at 100 dpi.
CELLS_PER_INCH = 36
_GAP, _LABEL_INCHES, _MAX_PRINTED_VALUES = 0.08, 0.2, 300
_WHITE_STROKE = [withStroke(linewidth=1.9, foreground="white")]
_NON_FINITE_MARKERS = (
    ("NaN", np.isnan, "X", "\N{HEAVY MULTIPLICATION X}"),
    ("+inf", np.isposinf, "^", "\N{BLACK UP-POINTING TRIANGLE}"),
    ("-inf", np.isneginf, "v", "\N{BLACK DOWN-POINTING TRIANGLE}"),
)


@dataclass(frozen=True)
class ColorScale:
    """The mapping from values to colours."""

    colormap: Colormap
    low: float
    high: float
    label: str
    is_integral: bool = False

    @classmethod
    def from_values(cls, values: np.ndarray, label: str, signed: bool = False) -> "ColorScale":
        """Cover the finite ``values``; if ``signed``, with zero in the middle."""
        finite = np.clip(values[np.isfinite(values)], -1e300, 1e300)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        is_integral = bool((finite == np.round(finite)).all())
        if signed:
            limit = max(-low, high) or 1.0
            return cls(SIGNED_COLORMAP, -limit, limit, label, is_integral)
        return cls(
            VALUE_COLORMAP, low, high if high > low else low + max(abs(low), 1), label, is_integral
        )


def compute_panel_size(spec: TensorSpec, max_planes: int, width: float) -> tuple[float, float]:
    """Return a size for one panel, including labels and colour bar, at most ``width`` wide."""
    plane_count, extents = get_plane_geometry(spec)
    rows, columns, ratio = arrange_planes(min(plane_count, max_planes), extents)
    inner_width = min(
        width - 0.5, max(columns * extents[1] * 0.5, 1.9), 5.0 * columns / (rows * ratio)
    )
    labels = rows * _LABEL_INCHES if plane_count > 1 else 0
    height = inner_width * rows * ratio / columns * (0.85 if plane_count > 1 else 1) + labels
    return max(inner_width, 1.9) + 0.5, max(height, 0.7) + 1.3


@dataclass(frozen=True)
class Heatmap:
    """Selected planes laid out on ``ax``, whose data coordinates are in elements."""

    ax: Axes
    selection: PlaneSelection

    @cached_property
    def _arrangement(self) -> tuple[int, int, float]:
        return arrange_planes(len(self.selection.labels), self.selection.extents)

    @cached_property
    def _plane_inches(self) -> float:
        (rows, columns, ratio), (width, height) = self._arrangement, get_size_inches(self.ax)
        return 0.95 * min(width / columns, height / (rows * ratio))

    @cached_property
    def _corners(self) -> np.ndarray:
        """``[planes, 2]``: the x and y of each plane's top left corner."""
        (height, width), (_, columns, ratio) = self.selection.extents, self._arrangement
        row, column = np.divmod(np.arange(len(self.selection.labels)), columns)
        pitch = width * (1 + _GAP), height * (1 + _LABEL_INCHES / (self._plane_inches * ratio))
        return np.stack([column, row], 1) * pitch - 0.5

    @cached_property
    def _cell_size(self) -> np.ndarray:
        return np.divide(self.selection.extents, self.selection.flat_indices.shape[1:])[::-1]

    def draw_values(
        self,
        values: np.ndarray,
        scale: ColorScale,
        title: str,
        cell_values: np.ndarray | None = None,
    ) -> None:
        """Colour the cells by ``values``, and print ``cell_values`` or ``values`` if they fit."""
        ax, (height, width) = self.ax, self.selection.extents
        norm = Normalize(scale.low, scale.high)
        mappable = ScalarMappable(norm, scale.colormap.with_extremes(bad="white"))
        finite = np.ma.masked_invalid(values)
        pixels = np.stack([mappable.to_rgba(plane.clip(scale.low, scale.high)) for plane in finite])
        points = min(72 * self._plane_inches / (0.6 * max(map(len, self.selection.labels)) or 1), 7)
        for plane, label, (x, y) in zip(pixels, self.selection.labels, self._corners, strict=True):
            ax.imshow(plane, extent=(x, x + width, y + height, y), interpolation="nearest")
            ax.annotate(label, (x, y), (0, 2), textcoords="offset points", fontsize=points)
        self._set_frame()
        if not self._print_values(values if cell_values is None else cell_values, pixels):
            scale = replace(scale, label=scale.label + self._mark_non_finite(values))
        names = get_axis_names(self.selection.spec)
        y_label, x_label = (
            "" if axis is None else names[axis] for axis in get_plane_axes(self.selection.spec)
        )
        if len(self.selection.labels) > 1:
            y_label, x_label = f"{y_label} (0 to {height - 1:,})", f"{x_label} (0 to {width - 1:,})"
        set_labels(ax, title, x_label, y_label)
        self._add_colorbar(mappable, scale, finite)

    def outline_cells(self, mask: np.ndarray) -> None:
        """Outline each connected group of cells in ``mask``."""
        segments = []
        for axis, stroke in ((1, (1, 0)), (2, (0, 1))):
            cells = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False))
            start = self._get_coordinates(cells, 0)
            segments.append(np.stack([start, start + self._cell_size * stroke], 1))
        width = min(self._plane_inches / mask.shape[2] * 12, 1.0)
        lines = LineCollection(list(np.concatenate(segments)), colors=TEXT_COLOR, linewidths=width)
        lines.set(capstyle="projecting", clip_on=False, gid="outline", in_layout=False)
        self.ax.add_collection(lines, autolim=False)

    def circle_cell(self, cell: tuple[np.intp, ...]) -> None:
        """Circle one cell."""
        x, y = self._get_coordinates(np.array([cell]), 0.5)[0]
        points = float(
            np.clip(self._plane_inches / self.selection.flat_indices.shape[2] * 76, 13, 34)
        )
        [ring] = self.ax.plot(
            x, y, "o", ms=points, mfc="none", mec=TEXT_COLOR, mew=0.9, gid="worst"
        )
        ring.set(path_effects=_WHITE_STROKE, clip_on=False, in_layout=False)

    def _get_coordinates(self, cells: np.ndarray, offset: float) -> np.ndarray:
        """Return the x and y of ``[plane, row, column]`` cells, ``offset`` cells into each."""
        return self._corners[cells[:, 0]] + (cells[:, :0:-1] + offset) * self._cell_size

    def _set_frame(self) -> None:
        ax, (height, width) = self.ax, self.selection.extents
        is_grid = len(self.selection.labels) > 1
        right, bottom = self._corners.max(0) + np.array([width, height])
        top_margin = (
            height * _LABEL_INCHES / (self._plane_inches * self._arrangement[2]) if is_grid else 0
        )
        ax.set(xlim=(-0.5, right), ylim=(bottom, -0.5 - top_margin), frame_on=not is_grid)
        ax.set_aspect(self._arrangement[2] * width / height)
        for axis, extent in ((ax.xaxis, width), (ax.yaxis, height)):
            if is_grid or extent == 1:
                axis.set_ticks([])
            else:
                axis.set_major_locator(MaxNLocator("auto", integer=True))
                axis.get_offset_text().set_fontsize(SMALL_POINTS)

    def _print_values(self, values: np.ndarray, pixels: np.ndarray) -> bool:
        if values.size > _MAX_PRINTED_VALUES or self.selection.block != (1, 1):
            return False
        texts = [_format_number(value) for value in values.astype(np.float64).ravel().tolist()]
        rows, columns = values.shape[1:]
        cell_width, cell_height = (
            72 * self._plane_inches / columns,
            72 * self._plane_inches * self._arrangement[2] / rows,
        )
        ems = max(sum(0.35 if character in "-." else 0.64 for character in text) for text in texts)
        points = min(cell_width / (ems + 0.7), cell_height / 1.3, 9)
        if points < 6:
            return False
        centers = self._get_coordinates(np.argwhere(np.ones(values.shape)), 0.5)
        dark = pixels.reshape(-1, 4) @ (0.3, 0.6, 0.1, 0) < 0.5
        for text, (x, y), is_dark in zip(texts, centers, dark, strict=True):
            color = "white" if is_dark else "black"
            self.ax.text(
                x, y, text, size=points, c=color, ha="center", va="center", in_layout=False
            )
        return True

    def _mark_non_finite(self, values: np.ndarray) -> str:
        """Mark NaN and the infinities, and return a legend for the markers."""
        legend = []
        for name, predicate, marker, glyph in _NON_FINITE_MARKERS:
            if len(cells := np.argwhere(predicate(values))):
                x, y = self._get_coordinates(cells, 0.5).T
                size = 8 if len(cells) < 30 else 4
                self.ax.plot(x, y, marker, ms=size, mfc=TEXT_COLOR, mec="white", mew=0.6, gid=name)
                legend.append(f"{glyph} {name}")
        return f"\n{'   '.join(legend)}" if legend else ""

    def _add_colorbar(
        self, mappable: ScalarMappable, scale: ColorScale, finite: np.ndarray
    ) -> None:
        is_exceeded = bool((finite < scale.low).any()), bool((finite > scale.high).any())
        extend = ("neither", "max", "min", "both")[2 * is_exceeded[0] + is_exceeded[1]]
        fraction = float(np.clip(0.2 / get_size_inches(self.ax)[1], 0.15, 0.6))
        pad = float(np.clip(0.08 / get_size_inches(self.ax)[1], 0.03, 0.15))
        geometry: dict[str, Any] = {"fraction": fraction, "shrink": 0.85, "aspect": 26, "pad": pad}
        bar = self.ax.figure.colorbar(
            mappable, ax=self.ax, location="bottom", extend=extend, **geometry
        )
        bar.set_label(scale.label, fontsize=SMALL_POINTS)
        ticks = MaxNLocator(4, integer=scale.is_integral, symmetric=scale.low == -scale.high)
        is_narrow = scale.high - scale.low < 0.01 * abs(scale.high)
        bar.locator = MaxNLocator(2) if is_narrow else ticks
        bar.ax.xaxis.set_major_formatter("{x:.9g}" if is_narrow else "{x:.6g}")
        bar.ax.tick_params(labelsize=SMALL_POINTS)


def _format_number(value: float) -> str:
    if np.isnan(value):
        return "NaN"
    return f"{value + 0:.0f}" if abs(value) < 1e7 and value == round(value) else f"{value:.3g}"
