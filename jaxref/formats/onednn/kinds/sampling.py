"""Pooling and interpolation, and their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onednn.kind import DATA_FORMAT, REQUIRED, Call, Kind, OneOf, validate_shape
from jaxref.formats.onednn.kinds.convolution import (
    WINDOW_ATTRIBUTES,
    get_gradient_shape,
    get_padding,
    get_per_axis_attribute,
    get_spatial_extents,
)
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.pooling import get_pool_window
from jaxref.tensors import limits

_POOL_ATTRIBUTES = {**WINDOW_ATTRIBUTES, "kernel": REQUIRED}
_MAX_POOL_ATTRIBUTES = {**_POOL_ATTRIBUTES, "dilations": ()}
_AVG_POOL_ATTRIBUTES = {**_POOL_ATTRIBUTES, "exclude_pad": REQUIRED}
_ROUNDING_ATTRIBUTES = {"rounding_type": OneOf(("floor", "ceil"))}
_INTERPOLATE_ATTRIBUTES = {
    "mode": OneOf(("nearest", "linear", "bilinear", "trilinear"), required=True),
    "coordinate_transformation_mode": OneOf(("half_pixel", "align_corners")),
    "sizes": (),
    "scales": (),
    **DATA_FORMAT,
}


def get_pool_attributes(attributes: Any, shape: Sequence[int]) -> dict[str, Any]:
    """Return the core pools' attributes, for an input of this shape."""
    rank = len(get_spatial_extents(shape, attributes["data_format"]))
    pool_attributes = {name: attributes[name] for name in ("kernel", "strides", "data_format")}
    if "exclude_pad" in attributes:
        pool_attributes["divisor"] = "inside" if attributes["exclude_pad"] else "kernel"
    return pool_attributes | {
        "padding": get_padding(attributes, rank),
        "dilations": get_per_axis_attribute(attributes, "dilations", rank, 1)
        if "dilations" in attributes
        else 1,
        "overhang": "keep" if attributes.get("rounding_type") == "ceil" else "drop",
    }


def _lower_max_pool(op: Call, x: Tensor) -> Tensor:
    attributes = get_pool_attributes(op.attributes, x.shape)
    y, window = ops.max_pool(x, **attributes), get_pool_window({"x": x, **attributes})[1]
    taps = (window.positions(axis) for axis in range(len(window.sizes)))
    has_input_tap = (
        ((positions >= 0) & (positions < size)).any(1)
        for positions, size in zip(taps, window.sizes, strict=True)
    )
    # The library starts from the lowest finite value, the result for a window of only padding.
    return y if all(map(np.all, has_input_tap)) else ops.maximum(y, limits(x.dtype)[0])


def _lower_pool_backward(operator: str, op: Call, x: Tensor, dy: Tensor) -> Tensor:
    attributes = get_pool_attributes(op.attributes, x.shape)
    outputs = get_pool_window({"x": x, **attributes})[1].outputs
    validate_shape("diff_dst", dy, _replace_spatial_extents(op, x, outputs))
    return ops.vjp(operator, "x", dy, x=x, **attributes)


def _lower_avg_pool_backward(op: Call, dy: Tensor, _shape: Tensor | None = None) -> Tensor:
    x = op.make_zeros(get_gradient_shape(op, "src_shape", dy.ndim), dy.dtype)
    return _lower_pool_backward("avg_pool", op, x, dy)


def _replace_spatial_extents(op: Call, x: Tensor, sizes: Sequence[int]) -> tuple[int, ...]:
    first = op["data_format"].index("X")
    return (*x.shape[:first], *sizes, *x.shape[first + len(sizes) :])


def _get_resize_attributes(
    op: Call, x: Tensor, sizes: Sequence[int] | None = None
) -> dict[str, Any]:
    input_sizes, first = (
        get_spatial_extents(x.shape, op["data_format"]),
        op["data_format"].index("X"),
    )
    if sizes is None:
        if sorted(map(len, (op["sizes"], op["scales"]))) != [0, len(input_sizes)]:
            raise JaxrefError(f"needs either sizes or scales, with {len(input_sizes)} entries")
        with np.errstate(all="ignore"):
            scaled = np.array(input_sizes, np.float32) * np.array(op["scales"] or 1, np.float32)
            sizes = tuple(op["sizes"] or map(int, scaled.astype(np.int64)))
    return {
        "sizes": sizes,
        "axes": range(first, first + len(input_sizes)),
        "method": "nearest" if op["mode"] == "nearest" else "linear",
        "coordinates": op["coordinate_transformation_mode"],
    }


def _lower_interpolate_backward(
    op: Call, x: Tensor, dy: Tensor, _sizes: Tensor | None = None
) -> Tensor:
    attributes = _get_resize_attributes(op, x, get_spatial_extents(dy.shape, op["data_format"]))
    validate_shape("diff_dst", dy, _replace_spatial_extents(op, x, attributes["sizes"]))
    return ops.vjp("resize", "x", dy, x=op.make_zeros(x.shape, x.dtype), **attributes)


KINDS = [
    Kind(
        "MaxPool",
        "src -> dst",
        "max_pool",
        _lower_max_pool,
        {**_MAX_POOL_ATTRIBUTES, **_ROUNDING_ATTRIBUTES},
        note="ceil never drops a last window. A window of only padding gives the lowest float.",
    ),
    Kind(
        "AvgPool",
        "src -> dst",
        "avg_pool",
        lambda op, x: ops.avg_pool(x, **get_pool_attributes(op.attributes, x.shape)),
        {**_AVG_POOL_ATTRIBUTES, **_ROUNDING_ATTRIBUTES},
        note="Without exclude_pad the divisor is the kernel's volume, even where ceil overhangs.",
    ),
    Kind(
        "MaxPoolBackward",
        "src diff_dst -> diff_src",
        "max_pool",
        lambda op, x, dy: _lower_pool_backward("max_pool", op, x, dy),
        _MAX_POOL_ATTRIBUTES,
        note="At a tie, the first maximum in row-major order receives the gradient.",
    ),
    Kind(
        "AvgPoolBackward",
        "diff_dst [shape:s32] -> diff_src",
        "avg_pool",
        _lower_avg_pool_backward,
        {**_AVG_POOL_ATTRIBUTES, "src_shape": ()},
    ),
    Kind(
        "Interpolate",
        "src [sizes:s32] -> dst",
        "resize",
        lambda op, x, _sizes=None: ops.resize(x, **_get_resize_attributes(op, x)),
        _INTERPOLATE_ATTRIBUTES,
        note="scales only set the output's size, and coordinates use the ratio of the sizes.",
    ),
    Kind(
        "InterpolateBackward",
        "src diff_dst [sizes:s32] -> diff_src",
        "resize",
        _lower_interpolate_backward,
        _INTERPOLATE_ATTRIBUTES,
        note="Only the shapes of src and diff_dst set the ratio.",
    ),
]
