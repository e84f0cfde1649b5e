"""Plots that illustrate the semantics of an operator or a layout."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.ops.core.rounding import Rounding
from jaxref.ops.core.windows import Padding, PerAxis, make_window, require_fit
from jaxref.tensors import (
    DTypeLike,
    TensorSpec,
    as_dtype,
    is_integer,
    limits,
)
from jaxref.tensors.arrays import as_array
from jaxref.tensors.placement import get_placement
from jaxref.viz import grids
from jaxref.viz.canvas import (
    FAIL_COLOR,
    NEUTRAL_COLOR,
    PASS_COLOR,
    SERIES_COLORS,
    SMALL_POINTS,
    TEXT_COLOR,
    AxesArgument,
    escape_label,
    finish_chart,
    get_or_create_axes,
    set_labels,
)
from jaxref.viz.planes import find_channel_axis, get_axis_names

_TAP_COLOR, _CELL_COLOR = "#f3bf96", "#e1eef6"
_CHANNEL_COLORS = ("#bcdcf0", "#f3bf96", "#b5e3d2", "#ecc9dd", "#f5eea0", "#d5d5d5")
_MAX_AXIS_CELLS, _MAX_SLOTS, _SLOTS_PER_LINE = 32, 256, 24


def sliding_window(
    size: Sequence[int],
    kernel: PerAxis,
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    dilations: PerAxis = 1,
    at: Sequence[int] | None = None,
    ax: AxesArgument = None,
) -> Figure:
    """Draw the taps of the window that computes output ``at``, on an input of one or two axes.

    The attributes are those of ``ops.conv``. Each input cell shows how many windows read it.
    """
    window = require_fit(make_window(size, kernel, strides, dilations, padding))
    rank, at = len(size), tuple(at or (0,) * len(size))
    if rank > 2 or max(window.padded) > _MAX_AXIS_CELLS or np.min(window.pads) < 0:
        raise JaxrefError(
            f"a window is drawn on one or two axes of at most {_MAX_AXIS_CELLS} cells, with no"
            f" negative padding; this is {list(size)} padded by {list(window.pads)}"
        )
    if len(at) != rank or not all(0 <= i < n for i, n in zip(at, window.outputs, strict=True)):
        raise JaxrefError(f"at={list(at)} is outside the output, which is {list(window.outputs)}")
    reads = [np.zeros((1, 1), int)] * (2 - rank) + [window.positions(a) for a in range(rank)]
    pads, sizes, at = ((0, 0), *window.pads)[-2:], (1, *size)[-2:], (0, *at)[-2:]
    spans = [range(-pad[0], extent + pad[1]) for extent, pad in zip(sizes, pads, strict=True)]
    cell = min(0.42, 4.2 / max(window.padded))
    width = max(2 * cell * len(spans[1]), 5.5) + 1.2
    figure, (source, result) = get_or_create_axes(ax, 2, (width, cell * len(spans[0]) + 1.2))
    for row, column in itertools.product(*spans):
        is_input = 0 <= row < sizes[0] and 0 <= column < sizes[1]
        is_tap = row in reads[0][at[0]] and column in reads[1][at[1]]
        count = np.sum(reads[0] == row) * np.sum(reads[1] == column)
        fill = _TAP_COLOR if is_tap else _CELL_COLOR if is_input else "white"
        _draw_cell(
            source, column, row, fill, str(count) if is_input else "", "" if is_input else "////"
        )
    for index in itertools.product(*(range(len(each)) for each in reads)):
        _draw_cell(result, index[1], index[0], _TAP_COLOR if index == at else _CELL_COLOR)
    pad_text = ", ".join(f"{before}+{after}" for before, after in window.pads)
    padded = f"padding {pad_text} (hatched)" if np.any(window.pads) else "no padding"
    title = f"input {_format_extents(size)}, {padded}"
    set_labels(source, title, "numbers: how many windows read the cell")
    title = f"output {_format_extents(window.outputs)}"
    settings = f"kernel {_format_extents(window.kernel)}, stride {_format_extents(window.strides)}"
    set_labels(result, title, f"{settings}, dilation {_format_extents(window.dilations)}")
    _frame_cells(source, spans, spans)
    _frame_cells(result, [range(len(each)) for each in reads], spans)
    return figure


def memory_order(
    shape: Sequence[int],
    layout: str,
    stored_as: str | None = None,
    *,
    strides: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw memory slot by slot, with the index of the element that each one holds.

    ``layout`` names the axes of ``shape``. The order is that of ``stored_as``, which may be blocked
    as ``nChw8c`` is, or follows from ``strides``, which count elements. Slots that no element
    uses are hatched.
    """
    spec = TensorSpec("tensor", tuple(shape), np.dtype(np.int8), layout)
    if strides is not None and (len(strides) != spec.rank or min(strides) < 0):
        raise JaxrefError(f"strides {list(strides)} need {spec.rank} entries, none negative")
    placement = get_placement(
        replace(spec, tag=stored_as) if strides is None else replace(spec, strides=tuple(strides))
    )
    slot_count = placement.span
    if not spec.size or max(slot_count, spec.size) > _MAX_SLOTS:
        raise JaxrefError(
            f"1 to {_MAX_SLOTS} slots can be drawn, and this tensor takes {slot_count:,}"
        )
    offsets = placement.compute_offsets(tuple(slice(0, extent) for extent in spec.shape))
    index_by_slot = {int(slot): index for index, slot in reversed(list(np.ndenumerate(offsets)))}
    names, channel = get_axis_names(spec), find_channel_axis(spec) or 0
    drawn_axes = [axis for axis in range(spec.rank) if shape[axis] > 1] or [channel]
    # A line holds whole blocks, if they fit.
    block_size = math.prod(extent for axis in placement.digits for extent, _ in axis[:-1])
    block_size = min(block_size, _MAX_AXIS_CELLS)
    column_count = min(slot_count, math.ceil(_SLOTS_PER_LINE / block_size) * block_size)
    line_count = math.ceil(slot_count / column_count)
    pitch = len(drawn_axes) + 1.4
    figure, [ax] = get_or_create_axes(
        ax, 1, (max(0.38 * column_count + 1, 5), 0.27 * line_count * pitch + 0.5)
    )
    for slot in range(slot_count):
        (line, column), index = divmod(slot, column_count), index_by_slot.get(slot)
        ax.text(
            column, line * pitch - 0.9, str(slot), size=7, ha="center", va="center", c="#555555"
        )
        for row, axis in enumerate(drawn_axes):
            if index is None:
                _draw_cell(ax, column, line * pitch + row, "white", hatch="////")
            else:
                fill = _CHANNEL_COLORS[index[channel] % len(_CHANNEL_COLORS)]
                _draw_cell(ax, column, line * pitch + row, fill, str(index[axis]))
    rows = [
        line * pitch + row for line in range(line_count) for row in (-0.9, *range(len(drawn_axes)))
    ]
    ax.set_yticks(rows, ["offset", *(names[axis] for axis in drawn_axes)] * line_count)
    ax.set(
        xlim=(-0.6, column_count - 0.4),
        ylim=(line_count * pitch - 1.8, -1.4),
        xticks=[],
        frame_on=False,
    )
    ax.tick_params(length=0)
    stored = f" stored as {stored_as}" if stored_as else ""
    summary = f"{slot_count - spec.size} of {slot_count} slots are padding"
    if placement.strides is not None:
        summary = f"strides {list(placement.strides)}"
    title = f"{''.join(names)} {list(shape)}{stored}: {summary}"
    set_labels(ax, title, f"one colour for each index of {names[channel]}")
    return figure


def staircase(
    scale: float = 1.0,
    zero_point: int = 0,
    *,
    dtype: DTypeLike = "int4",
    rounding: Rounding = "half_even",
    span: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the result of ``ops.quantize`` for each real value. Dots show how ties are rounded."""
    if span is None:
        low, high = limits(dtype)
        margin = (high - low) / 8
        span = scale * (low - zero_point - margin), scale * (high - zero_point + margin)

    def quantize(values: np.ndarray) -> np.ndarray:
        quantized = ops.quantize(
            values.astype("f4"), scale, zero_point, dtype=dtype, rounding=rounding
        )
        return np.asarray(quantized).astype(np.float64)

    figure, [ax] = get_or_create_axes(ax)
    x = np.linspace(*span, 2001)
    ax.plot(x, x / scale + zero_point, color=NEUTRAL_COLOR, lw=0.8, ls="--", label="unrounded")
    ax.plot(x, quantize(x), color=PASS_COLOR, lw=1.4, label="quantized")
    first, last = math.ceil(span[0] / scale - 0.5), math.floor(span[1] / scale - 0.5)
    if is_integer(dtype) and last - first < 40:
        ties = (np.arange(first, last + 1) + 0.5) * scale
        ax.plot(ties, quantize(ties), "o", color=FAIL_COLOR, ms=4, label="ties")
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    title = f"{as_dtype(dtype).name}, scale {scale:g}, zero point {zero_point}\n{rounding}"
    finish_chart(ax, title, "real value", "quantized value")
    return figure


def sensitivity(
    function: Callable[[Any], Any],
    x: Any,
    index: Sequence[int],
    *,
    layout: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw the gradient of ``function(x)[index]`` with respect to each element of ``x``."""
    x = as_array(x, "x")
    gradient = _make_gradient_function(function, x, index)(x)
    name = f"gradient of output {list(index)}"
    return grids.tensors({name: gradient}, layout=layout, signed=True, label="gradient", ax=ax)


def receptive_field(
    function: Callable[[Any], Any],
    x: Any,
    index: Sequence[int],
    *,
    layout: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw which elements of an input like ``x`` can affect ``function(x)[index]``.

    A ReLU or a max pool zeroes some gradients on any one input, so this counts for how many of 64
    random inputs an element has a nonzero gradient.
    """
    x = as_array(x, "x")
    random_inputs = np.random.default_rng(0).normal(size=(64, *x.shape)).astype(x.dtype)
    gradient_counts = np.count_nonzero(
        jax.vmap(_make_gradient_function(function, x, index))(random_inputs), 0
    )
    named = {f"receptive field of output {list(index)}": gradient_counts}
    return grids.tensors(
        named, layout=layout, label="inputs, of 64, with a nonzero gradient", ax=ax
    )


def curves(
    x: Any,
    named: Mapping[str, Any],
    *,
    title: str = "",
    labels: tuple[str, str] = ("x", "y"),
    log: str = "",
    ax: Axes | None = None,
) -> Figure:
    """Plot named series against ``x``. ``log`` names the logarithmic axes: "x", "y" or "xy"."""
    figure, [ax] = get_or_create_axes(ax, 1, (6.0, 3.4))
    styles = zip(itertools.cycle(SERIES_COLORS), itertools.cycle(("-", "--", "-.", ":")))
    for (name, y), (color, dashes) in zip(named.items(), styles, strict=False):
        # A label that starts with an underscore would be omitted from the legend.
        ax.plot(
            as_array(x, "x").astype(float),
            as_array(y, name).astype(float),
            dashes,
            c=color,
            label=f" {escape_label(name)}",
        )
    ax.set(**{f"{axis}scale": "log" for axis in log})
    finish_chart(ax, escape_label(title, 70), *(escape_label(label, 60) for label in labels))
    return figure


def _make_gradient_function(
    function: Callable[[Any], Any], x: Any, index: Sequence[int]
) -> Callable[..., Any]:
    shape = jax.eval_shape(function, x).shape
    if len(index) != len(shape) or not all(0 <= i < n for i, n in zip(index, shape, strict=True)):
        raise JaxrefError(f"index {list(index)} is outside the output, which is {list(shape)}")
    return jax.jit(jax.grad(lambda values: function(values)[tuple(index)]))


def _format_extents(extents: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, extents))


def _draw_cell(ax: Axes, x: float, y: float, fill: str, text: str = "", hatch: str = "") -> None:
    edge = "#bbbbbb" if hatch else "#666666"
    box = Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec=edge, lw=0.6, hatch=hatch)
    ax.add_artist(box).set(in_layout=False, zorder=1 if hatch else 2)
    if text:
        ax.text(
            x, y, text, size=SMALL_POINTS, c=TEXT_COLOR, ha="center", va="center", in_layout=False
        )


def _frame_cells(ax: Axes, cells: Sequence[range], view_ranges: Sequence[range]) -> None:
    """Number the ``cells``, and centre them in ``view_ranges``, so two grids share a scale."""
    centers = [(each[0] + each[-1]) / 2 for each in cells]
    half_extents = [len(each) / 2 + 0.05 for each in view_ranges]
    ax.set(
        xlim=(centers[1] - half_extents[1], centers[1] + half_extents[1]), aspect=1, frame_on=False
    )
    ax.set_ylim(centers[0] + half_extents[0], centers[0] - half_extents[0])
    step = 1 + len(view_ranges[1]) // 17
    ax.set(xticks=cells[1][::step], yticks=cells[0][::step] if len(view_ranges[0]) > 1 else [])
    ax.spines["left"].set_position(("data", cells[1][0] - 0.5))
    ax.spines["bottom"].set_position(("data", cells[0][-1] + 0.5))
    ax.tick_params(length=0)
