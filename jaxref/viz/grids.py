"""Tensors as grids of planes: alone, side by side, and beside their reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxref.errors import JaxrefError
from jaxref.tensors import Quantization, TensorSpec, is_integer
from jaxref.tensors.arrays import as_array
from jaxref.viz.canvas import (
    TITLE_POINTS,
    AxesArgument,
    escape_label,
    get_or_create_axes,
    get_size_inches,
)
from jaxref.viz.heatmap import CELLS_PER_INCH, ColorScale, Heatmap, compute_panel_size
from jaxref.viz.planes import PlaneSelection, find_channel_axis, get_axis_names, select_planes
from jaxref.viz.plot_data import ReportOrPair, get_pair

_MAX_PLANES_SINGLE, _MAX_PLANES_PER_PANEL = 64, 16
_PAGE_INCHES = 10.2


def tensor(
    values: Any,
    spec: TensorSpec | None = None,
    *,
    name: str | None = None,
    layout: str | None = None,
    quantization: Quantization | None = None,
    signed: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw a tensor of any rank as a labelled grid of planes, with its values if they fit.

    ``name``, ``layout`` and ``quantization`` override the ``spec``. Quantized values are coloured
    by their real values. ``signed`` centres the colours on zero. A large tensor is downsampled to
    the elements that are furthest from its median, NaN and infinity first.
    """
    values = as_array(values, name or "values")
    if spec is not None and spec.shape != values.shape:
        raise JaxrefError(f"the values are {list(values.shape)}, but {spec.name!r} is {spec}")
    spec = spec or TensorSpec("", values.shape, values.dtype)
    spec = replace(
        spec,
        name=name or spec.name,
        layout=layout or spec.layout,
        quantization=quantization or spec.quantization,
    )
    figure, [ax] = get_or_create_axes(ax, 1, compute_panel_size(spec, _MAX_PLANES_SINGLE, 6.5))
    title = f"{escape_label(spec.name)}  {values.dtype.name}{list(spec.shape)}".strip()
    _draw_tensor(ax, values, spec, _MAX_PLANES_SINGLE, title, signed)
    return figure


def tensors(
    named: Mapping[str, Any],
    *,
    layout: str | None = None,
    signed: bool = False,
    shared: bool = False,
    label: str | None = None,
    ax: AxesArgument = None,
) -> Figure:
    """Draw several tensors side by side, under their names; if ``shared``, on one scale.

    ``label`` is the colour bar's label.
    """
    arrays = {name: as_array(values, name) for name, values in named.items()}
    specs = [TensorSpec(name, x.shape, x.dtype, layout) for name, x in arrays.items()]
    if not specs:
        raise JaxrefError("there is no tensor to draw")
    width = min(_PAGE_INCHES / len(specs), 4.0)
    sizes = np.max([compute_panel_size(spec, _MAX_PLANES_PER_PANEL, width) for spec in specs], 0)
    figure, axes = get_or_create_axes(ax, len(specs), (sizes[0] * len(specs), sizes[1]))
    all_values = (
        np.concatenate([x.astype(float).ravel() for x in arrays.values()]) if shared else None
    )
    for each, values, spec in zip(axes, arrays.values(), specs, strict=True):
        _draw_tensor(
            each,
            values,
            spec,
            _MAX_PLANES_PER_PANEL,
            escape_label(spec.name),
            signed,
            all_values,
            label,
        )
    return figure


def deviation(
    subject: ReportOrPair,
    tensor: str | None = None,
    sample: int | None = None,
    *,
    channel: int | None = None,
    ax: AxesArgument = None,
) -> Figure:
    """Draw the reference, the actual values and their difference, on three axes.

    Failing elements are outlined, and the worst is circled. A large tensor is reduced to its worst
    planes and, within them, to the worst element of each block: the same one in all three panels.
    """
    pair = get_pair(subject, tensor, sample)
    heading = pair.title
    if channel is not None:
        axis = find_channel_axis(pair.spec)
        if axis is None or not 0 <= channel < pair.spec.shape[axis]:
            raise JaxrefError(f"{pair.spec.name!r} is {pair.spec}, and has no channel {channel}")
        pair, heading = (
            pair.select_index(axis, channel),
            f"{heading}, {get_axis_names(pair.spec)[axis]} = {channel}",
        )
    spec, detail = pair.spec, pair.detail
    width, height = compute_panel_size(spec, _MAX_PLANES_PER_PANEL, _PAGE_INCHES / 3)
    title_inches = (0.45 if spec.size > 1024 else 0.25) + 0.2 * len(pair.caveats)
    figure, axes = get_or_create_axes(ax, 3, (3 * width, height + title_inches))
    selection = _select_planes_for_axes(axes[0], spec, pair.severity, _MAX_PLANES_PER_PANEL)
    reference, actual, errors = (Heatmap(each, selection) for each in axes)
    reference_values, actual_values = (
        _dequantize_cells(selection, detail.expected),
        _dequantize_cells(selection, detail.actual),
    )
    # The reference sets the colour range, so that an outlier from the device cannot compress it.
    is_constant = (reference_values == reference_values.flat[0]).all()
    scale = ColorScale.from_values(
        np.stack([reference_values, actual_values]) if is_constant else reference_values,
        _format_scale_label(spec),
    )
    reference.draw_values(reference_values, scale, "reference", selection.take(detail.expected))
    actual.draw_values(actual_values, scale, "actual", selection.take(detail.actual))
    error = selection.take(pair.error)
    scale = ColorScale.from_values(
        error, f"actual \N{MINUS SIGN} reference{pair.unit_suffix}", signed=True
    )
    errors.draw_values(error, scale, "deviation")
    heading += f": {np.count_nonzero(detail.failing):,} of {spec.size:,} elements fail"
    if (failing := selection.take(detail.failing)).any():
        worst = np.unravel_index(selection.take(pair.severity).argmax(), failing.shape)
        errors.outline_cells(failing)
        errors.circle_cell(worst)
        actual.circle_cell(worst)
        heading += " (outlined; the worst is circled)"
    if ax is None:
        notes = "; ".join(selection.describe_omissions("worst"))
        figure.suptitle(f"{pair.add_caveats(heading)}\n{notes}".strip(), fontsize=TITLE_POINTS)
    return figure


def _draw_tensor(
    ax: Axes,
    values: np.ndarray,
    spec: TensorSpec,
    max_planes: int,
    title: str,
    signed: bool,
    scale_values: np.ndarray | None = None,
    label: str | None = None,
) -> None:
    selection = _select_planes_for_axes(ax, spec, _compute_median_distance(values), max_planes)
    real = _dequantize_cells(selection, values)
    label = _format_scale_label(spec) if label is None else escape_label(label, 60)
    scale = ColorScale.from_values(real if scale_values is None else scale_values, label, signed)
    title = "\n".join([title, *selection.describe_omissions("most extreme")])
    Heatmap(ax, selection).draw_values(real, scale, title, selection.take(values))


def _select_planes_for_axes(
    ax: Axes, spec: TensorSpec, score: np.ndarray, max_planes: int
) -> PlaneSelection:
    return select_planes(spec, score, max_planes, int(get_size_inches(ax)[0] * CELLS_PER_INCH))


def _compute_median_distance(values: np.ndarray) -> np.ndarray:
    real = values.astype(np.float64)
    subsample = real.flat[:: max(real.size // 10_000, 1)]
    subsample = subsample[np.isfinite(subsample)]
    distance = np.abs(real - (np.median(subsample) if subsample.size else 0))
    return np.asarray(np.nan_to_num(distance, nan=np.inf))


def _dequantize_cells(selection: PlaneSelection, values: np.ndarray) -> np.ndarray:
    """Return the selected elements of ``values`` as real numbers."""
    spec, cell_values = selection.spec, selection.take(values).astype(np.float64)
    if spec.quantization is None:
        return cell_values
    axis = spec.quantization.axis
    parameter_shape = () if axis is None else (-1, *[1] * (spec.rank - 1 - axis % spec.rank))
    scale, zero_point = (
        selection.take(np.reshape(each, parameter_shape))
        for each in (spec.quantization.scale, spec.quantization.zero_point)
    )
    return scale * (cell_values - zero_point)


def _format_scale_label(spec: TensorSpec) -> str:
    quantization = spec.quantization
    if quantization is None:
        return "quantized value" if is_integer(spec.dtype) and spec.dtype.itemsize == 1 else "value"
    zero_point = int(np.ravel(quantization.zero_point)[0])
    offset = f"- {zero_point}" if zero_point >= 0 else f"+ {-zero_point}"
    if quantization.axis is not None:
        return (
            f"real value, with a scale for each index of {get_axis_names(spec)[quantization.axis]}"
        )
    return f"real value = {np.ravel(quantization.scale)[0]:.4g} (q {offset})"
