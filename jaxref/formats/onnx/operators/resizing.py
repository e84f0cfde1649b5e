"""Resize and Upsample. Source coordinates are computed as exact fractions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.table import Call, Static, look_up_attribute, register_lowering, to_list
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.interpolation import Line
from jaxref.tensors import is_float

MAX_EXTENT = 1 << 20
"""The maximum input or output extent of a resized axis."""

_HALF, _ZERO = Fraction(1, 2), Fraction(0)
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
    "floor": "down",
    "ceil": "up",
}


@dataclass(frozen=True)
class _ResizedAxis:
    index: int
    size: int
    new_size: int
    scale: Fraction
    start: Fraction
    end: Fraction


def _map_half_pixel(axis: _ResizedAxis) -> tuple[Fraction, Fraction]:
    return 1 / axis.scale, _HALF / axis.scale - _HALF


def _map_half_pixel_symmetric(axis: _ResizedAxis) -> tuple[Fraction, Fraction]:
    step, first = _map_half_pixel(axis)
    return step, first + (axis.size - axis.new_size / axis.scale) / 2


def _map_crop_and_resize(axis: _ResizedAxis) -> tuple[Fraction, Fraction]:
    last = axis.size - 1
    if axis.new_size == 1:
        return _ZERO, (axis.start + axis.end) * last / 2
    return (axis.end - axis.start) * last / (axis.new_size - 1), axis.start * last


# Each returns the source-coordinate step between adjacent outputs, and the first coordinate.
_COORDINATE_MAPPINGS: dict[str, Callable[[_ResizedAxis], tuple[Fraction, Fraction]]] = {
    "half_pixel": _map_half_pixel,
    "half_pixel_symmetric": _map_half_pixel_symmetric,
    "pytorch_half_pixel": lambda axis: (
        _map_half_pixel(axis) if axis.new_size > 1 else (_ZERO, _ZERO)
    ),
    "align_corners": lambda axis: (Fraction(axis.size - 1, max(axis.new_size - 1, 1)), _ZERO),
    "asymmetric": lambda axis: (1 / axis.scale, _ZERO),
    "tf_half_pixel_for_nn": lambda axis: (1 / axis.scale, _HALF / axis.scale),
    "tf_crop_and_resize": _map_crop_and_resize,
}


def _to_integer_line(step: Fraction, first: Fraction) -> Line:
    denominator = math.lcm(step.denominator, first.denominator)
    return int(step * denominator), int(first * denominator), denominator


def _resolve_resized_axes(
    x: Tensor,
    selected_axes: list[int],
    roi: list[float],
    scales: list[float],
    sizes: list[int],
    policy: str,
) -> list[_ResizedAxis]:
    resolve_axes(selected_axes, x.ndim)
    input_sizes, requested, count = (
        [x.shape[axis] for axis in selected_axes],
        scales or sizes,
        len(selected_axes),
    )
    if bool(scales) == bool(sizes) or len(requested) != count or len(roi) not in (0, 2 * count):
        raise JaxrefError(
            f"expected either scales or sizes for {count} axes, and a roi for all or none"
        )
    is_valid = [
        0 < each < math.inf if scales or size else each == 0
        for size, each in zip(input_sizes, requested, strict=True)
    ]
    if not all(is_valid) or not np.isfinite(roi).all():
        raise JaxrefError(f"{input_sizes} cannot be resized by {requested}")
    if max((*requested, *input_sizes), default=0) > MAX_EXTENT:
        raise UnsupportedError(
            f"resizing {input_sizes} by {requested} exceeds the limit of {MAX_EXTENT:,}"
        )
    starts, ends = (roi[:count], roi[count:]) if roi else ([0.0] * count, [1.0] * count)
    if scales and (set(starts), set(ends)) != ({0}, {1}):
        raise UnsupportedError("ONNX and its runtimes disagree on scales with a roi; use sizes")
    if scales:
        ratios = [Fraction(scale) for scale in scales]
        # In float32, as runtimes do: 10 times 0.7 is 7.
        sizes = [
            int(np.float32(size * scale)) for size, scale in zip(input_sizes, scales, strict=True)
        ]
    else:
        ratios = [
            Fraction(new or 1, size or 1) for new, size in zip(sizes, input_sizes, strict=True)
        ]
        policies: dict[str, Any] = {"stretch": None, "not_larger": min, "not_smaller": max}
        if select_ratio := look_up_attribute("keep_aspect_ratio_policy", policy, policies):
            ratios = [select_ratio(ratios)] * count
            sizes = [math.floor(ratios[0] * size + _HALF) for size in input_sizes]
    if max(sizes) > MAX_EXTENT:
        raise UnsupportedError(f"the extents {sizes} exceed the limit of {MAX_EXTENT:,}")
    axis_fields = zip(
        selected_axes,
        input_sizes,
        sizes,
        ratios,
        map(Fraction, starts),
        map(Fraction, ends),
        strict=True,
    )
    return [_ResizedAxis(axis % x.ndim, *rest) for axis, *rest in axis_fields]


def _is_inexact(axis: _ResizedAxis, mode: str) -> bool:
    """Return whether float32 arithmetic can move a position across a tie."""
    uses_scale = mode not in ("align_corners", "tf_crop_and_resize")
    ratios = [axis.scale] if uses_scale else _COORDINATE_MAPPINGS[mode](axis)
    return any(256 % ratio.denominator for ratio in ratios)


def _fill_extrapolation_value(y: Tensor, axis: _ResizedAxis, line: Line, value: float) -> Tensor:
    step, first, denominator = line
    positions = np.arange(axis.new_size, dtype=object) * step + first
    is_in_bounds = ((positions >= 0) & (positions <= (axis.size - 1) * denominator)).astype(bool)
    if is_in_bounds.all():
        return y
    is_in_bounds = is_in_bounds.reshape(-1, *[1] * (y.ndim - axis.index - 1))
    return ops.select(is_in_bounds, y, np.array(value).astype(y.dtype))


@register_lowering(
    "Resize",
    "resize select",
    "Integers require mode=nearest: ONNX does not specify how interpolated values are rounded.",
)
def lower_resize(
    x: Tensor,
    roi: Static = None,
    scales: Static = None,
    sizes: Static = None,
    *,
    mode: Any,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str | None = None,
    call: Call,
) -> Tensor:
    if call.version < 11:
        roi, scales = None, roi
    map_coordinates = look_up_attribute(
        "coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATE_MAPPINGS
    )
    if mode != "nearest" and not is_float(x.dtype):
        raise UnsupportedError(f"ONNX does not specify how mode={mode} rounds {x.dtype.name}")
    roi_values = to_list(roi) if map_coordinates is _map_crop_and_resize else []
    resized_axes = _resolve_resized_axes(
        x,
        axes or list(range(x.ndim)),
        roi_values,
        to_list(scales),
        to_list(sizes),
        keep_aspect_ratio_policy,
    )
    shape = list(x.shape)
    for axis in resized_axes:
        shape[axis.index] = axis.new_size
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    lines = {axis: _to_integer_line(*map_coordinates(axis)) for axis in resized_axes}
    changed_axes = [
        axis for axis in resized_axes if axis.size != axis.new_size or lines[axis] != (1, 0, 1)
    ]
    changed_axes = [axis for axis in changed_axes if (axis.size, axis.new_size) != (1, 1)]
    # Unspecified in opset 10. Runtimes round up when downsampling, and down when upsampling.
    is_downsampled = {axis.scale < 1 for axis in changed_axes}
    if nearest_mode is None and mode == "nearest" and len(is_downsampled) > 1:
        raise UnsupportedError(
            "before opset 11, the nearest neighbour is not defined for these scales"
        )
    rounding = look_up_attribute(
        "nearest_mode", nearest_mode or ("ceil" if any(is_downsampled) else "floor"), _ROUNDINGS
    )
    y: Tensor = ops.resize(
        x,
        sizes=[axis.new_size for axis in changed_axes],
        axes=[axis.index for axis in changed_axes],
        method=mode,
        coordinates=[lines[axis] for axis in changed_axes],
        rounding=rounding,
        cubic_a=cubic_coeff_a,
        antialias=[float(1 / axis.scale) for axis in changed_axes] if antialias else None,
        exclude_outside=bool(exclude_outside),
        inexact_positions=[
            _is_inexact(axis, coordinate_transformation_mode) for axis in changed_axes
        ],
    )
    for axis in changed_axes if map_coordinates is _map_crop_and_resize else ():
        y = _fill_extrapolation_value(y, axis, lines[axis], extrapolation_value)
    return y


@register_lowering("Upsample", "resize")
def lower_upsample(x: Tensor, scales: Static, *, mode: str, call: Call) -> Tensor:
    return lower_resize(x, scales, mode=mode, call=call)
