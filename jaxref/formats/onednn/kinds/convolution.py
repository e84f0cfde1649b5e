"""Convolution and ConvTranspose, and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onednn.kind import DATA_FORMAT, REQUIRED, Call, Kind, OneOf, validate_shape
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.core.windows import (
    Window,
    compute_spans,
    expand_per_axis,
    make_window,
    require_fit,
    resolve_padding,
)
from jaxref.tensors import layout_permutation

WINDOW_ATTRIBUTES = {
    "strides": REQUIRED,
    "pads_begin": REQUIRED,
    "pads_end": REQUIRED,
    "auto_pad": OneOf(("None", "VALID", "SAME_UPPER", "SAME_LOWER")),
    **DATA_FORMAT,
}
_COMMON_ATTRIBUTES = {**WINDOW_ATTRIBUTES, "dilations": REQUIRED, "groups": 1}
_CONV_ATTRIBUTES = {**_COMMON_ATTRIBUTES, "weights_format": OneOf(("XIO", "OIX"))}
_CONV_TRANSPOSE_ATTRIBUTES = {**_COMMON_ATTRIBUTES, "weights_format": OneOf(("XOI", "IOX"))}
# The layout under which the adjoint operator reads the same weights.
_ADJOINT_LAYOUTS = {"XIO": "XOI", "OIX": "IOX", "XOI": "XIO", "IOX": "OIX"}


def get_spatial_extents(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Return the spatial extents of data or weights."""
    if not 3 <= len(shape) <= 5:
        raise JaxrefError(f"{list(shape)} must have 1 to 3 spatial axes as {layout}")
    return tuple(shape[layout.index("X") :][: len(shape) - 2])


def get_per_axis_attribute(op: Any, name: str, rank: int, default: int) -> tuple[int, ...]:
    """Return a list attribute whose default the library dumps with twelve entries."""
    values = op[name] or (default,) * rank
    return values[:rank] if set(values[rank:]) <= {default} else values


def get_padding(op: Any, rank: int) -> Any:
    """Return the core operators' ``padding``."""
    if op["auto_pad"] != "None":
        return op["auto_pad"]
    begin, end = (op[name] or (0,) * rank for name in ("pads_begin", "pads_end"))
    # A negative pads_end crops. The library rejects it, but benchdnn ships a graph that has one.
    if len(begin) != rank or len(end) != rank or min(begin) < 0:
        raise JaxrefError(
            f"pads_begin {list(begin)} and pads_end {list(end)} need {rank} entries, none negative"
        )
    return tuple(zip(begin, end, strict=True))


def make_conv_window(op: Any, data: Sequence[int], weights: Sequence[int]) -> Window:
    """Return the window that slides over ``data``, the input of the non-transposed convolution."""
    sizes, kernel = (
        get_spatial_extents(data, op["data_format"]),
        get_spatial_extents(weights, op["weights_format"]),
    )
    padding = get_padding(op, len(sizes))
    return require_fit(make_window(sizes, kernel, op["strides"], op["dilations"], padding))


def get_transposed_padding(op: Any, weights: Sequence[int]) -> Any:
    """Return the padding that ConvTranspose crops. SAME crops none if stride > kernel span."""
    kernel = get_spatial_extents(weights, op["weights_format"])
    strides, dilations = (expand_per_axis(n, op[n], len(kernel)) for n in ("strides", "dilations"))
    totals = [
        span - step for span, step in zip(compute_spans(kernel, dilations), strides, strict=True)
    ]
    return resolve_padding(get_padding(op, len(kernel)), totals)


def _get_conv_attributes(op: Call, adjoint: bool = False) -> dict[str, Any]:
    layout = _ADJOINT_LAYOUTS[op["weights_format"]] if adjoint else op["weights_format"]
    return {
        **op.select_attributes("strides", "dilations", "groups", "data_format"),
        "weights_format": layout,
    }


def get_gradient_shape(op: Call, name: str, rank: int) -> tuple[int, ...]:
    """Return a gradient's shape: the output's own if that is known, or else an attribute's."""
    shape = op[name] if op.shape is None else op.shape
    if len(shape) != rank or min(shape) < 0:
        raise JaxrefError(
            f"needs the result's {rank} extents in {name} or on the output, not {list(shape)}"
        )
    return shape


def _lower_conv(op: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    padding = make_conv_window(op, x.shape, w.shape).pads
    return _validate_bias(
        op, ops.conv(x, w, bias, padding=padding, **_get_conv_attributes(op)), bias
    )


def _lower_conv_transpose(op: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    padding = get_transposed_padding(op, w.shape)
    output_padding = get_per_axis_attribute(op, "output_padding", len(padding), 0)
    if any(amount >= step for amount, step in zip(output_padding, op["strides"], strict=False)):
        raise JaxrefError(
            f"output_padding {list(output_padding)} must be below {list(op['strides'])}"
        )
    y = ops.conv_transpose(
        x, w, bias, padding=padding, output_padding=output_padding, **_get_conv_attributes(op)
    )
    return _validate_bias(op, y, bias)


def _validate_bias(op: Call, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        validate_shape("bias", bias, (y.shape[op.get_channel_axis(y)],))
    return y


def _lower_conv_backward_data(
    op: Call, dy: Tensor, w: Tensor, _shape: Tensor | None = None
) -> Tensor:
    shape = get_gradient_shape(op, "dst_shape", dy.ndim)
    window = make_conv_window(op, shape, w.shape)
    if window.outputs != get_spatial_extents(dy.shape, op["data_format"]):
        raise JaxrefError(
            f"a src of {list(shape)} has {list(window.outputs)} window positions, which do not"
            f" match diff_dst {list(dy.shape)}"
        )
    axes = zip(window.padded, window.spans, window.strides, strict=True)
    output_padding = [(padded - span) % step for padded, span, step in axes]
    dx = ops.conv_transpose(
        dy,
        w,
        padding=window.pads,
        output_padding=output_padding,
        **_get_conv_attributes(op, adjoint=True),
    )
    validate_shape("diff_src", dx, shape)
    return dx


def _lower_conv_transpose_backward_data(op: Call, dy: Tensor, w: Tensor) -> Tensor:
    padding = make_conv_window(op, dy.shape, w.shape).pads
    return ops.conv(dy, w, padding=padding, **_get_conv_attributes(op, adjoint=True))


def _lower_backward_weights(
    transposed: bool, op: Call, x: Tensor, dy: Tensor, _shape: Tensor | None = None
) -> Tensor:
    # ConvTranspose is the adjoint of a convolution from dy to x, and shares its weights' gradient.
    x, dy = (dy, x) if transposed else (x, dy)
    shape, attributes = (
        get_gradient_shape(op, "weights_shape", x.ndim),
        _get_conv_attributes(op, transposed),
    )
    window = make_conv_window(op, x.shape, shape)
    output_channel_count = shape[layout_permutation(attributes["weights_format"], "OIX", x.ndim)[0]]
    ncx_shape = (x.shape[0], output_channel_count, *window.outputs)
    order = layout_permutation("NCX", op["data_format"], x.ndim)
    validate_shape("src" if transposed else "diff_dst", dy, [ncx_shape[axis] for axis in order])
    return ops.vjp(
        "conv", "w", dy, x=x, w=op.make_zeros(shape, x.dtype), padding=window.pads, **attributes
    )


_SHAPE_INPUT_NOTE = "As in the library, the shape input is never read."

KINDS = [
    Kind("Convolution", "src weights [bias] -> dst", "conv", _lower_conv, _CONV_ATTRIBUTES),
    Kind(
        "ConvolutionBackwardData",
        "diff_dst weights [shape:s32] -> diff_src",
        "conv_transpose",
        _lower_conv_backward_data,
        {**_CONV_ATTRIBUTES, "dst_shape": (), "output_padding": ()},
        note="dst_shape is the shape of diff_src, and output_padding has no effect."
        f" {_SHAPE_INPUT_NOTE}",
    ),
    Kind(
        "ConvolutionBackwardWeights",
        "src diff_dst [shape:s32] -> diff_weights",
        "conv",
        partial(_lower_backward_weights, False),
        {**_CONV_ATTRIBUTES, "weights_shape": ()},
        note=_SHAPE_INPUT_NOTE,
    ),
    Kind(
        "ConvTranspose",
        "src weights [bias] -> dst",
        "conv_transpose",
        _lower_conv_transpose,
        {**_CONV_TRANSPOSE_ATTRIBUTES, "output_padding": ()},
        note="Grouped weights have all input channels and one group's output channels. SAME never"
        " widens the result.",
    ),
    Kind(
        "ConvTransposeBackwardData",
        "diff_dst weights -> diff_src",
        "conv",
        _lower_conv_transpose_backward_data,
        _CONV_TRANSPOSE_ATTRIBUTES,
    ),
    Kind(
        "ConvTransposeBackwardWeights",
        "src diff_dst [shape:s32] -> diff_weights",
        "conv",
        partial(_lower_backward_weights, True),
        {**_CONV_TRANSPOSE_ATTRIBUTES, "weights_shape": ()},
        note=_SHAPE_INPUT_NOTE,
    ),
]
