"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.formats.tosa.call import Call
from jaxref.formats.tosa.elements import DTYPES, SHORT_NAMES
from jaxref.formats.tosa.operators.overflow import (
    get_max_magnitude,
    get_max_weight_sum,
    get_zero_point,
    require_bias_fits,
    require_sums_fit,
    subtract_zero_point,
)
from jaxref.formats.tosa.signature import FLOATS, FP8, Kind, expand_types
from jaxref.formats.tosa.value import Value
from jaxref.ops.core.windows import compute_spans
from jaxref.ops.partial_sums import sums_fit


def split_pairs(entries: Sequence[int]) -> list[tuple[int, int]]:
    """Split a flat list into ``(before, after)`` pairs."""
    return list(zip(entries[::2], entries[1::2], strict=True))


def _get_accumulator(call: Call) -> np.dtype:
    return DTYPES[SHORT_NAMES[call.attributes.acc_type]]


def _check_minimum(call: Call, name: str, minimum: int) -> None:
    values = getattr(call.attributes, name)
    rule = f"{name.capitalize()}Smaller{'One' if minimum else 'Zero'}"
    call.check_error_if(
        min(values) < minimum, rule, f"{name} {list(values)} must be at least {minimum}"
    )


def _check_window(call: Call, spans: Sequence[int], rule_prefix: str) -> list[int]:
    """Check a window's strides and padding, and return the spatial extents of the output."""
    pad, stride = call.attributes.pad, call.attributes.stride
    _check_minimum(call, "stride", 1)
    _check_minimum(call, "pad", 0)
    call.raise_violations()
    axes = zip(call.inputs[0].shape[1:-1], split_pairs(pad), spans, strict=True)
    distances = [size + sum(padding) - span for size, padding, span in axes]
    steps, remainders = zip(*map(divmod, distances, stride), strict=True)
    cause = f"stride {list(stride)} does not divide the padded size minus the span, {distances}"
    call.check_error_if(any(remainders), f"{rule_prefix}OutputShapeNonInteger", cause)
    call.raise_violations()
    call.check_limit("kernel", "the kernel's span or padding", *spans, *pad)
    call.check_limit("stride", "a stride", *stride)
    return [count + 1 for count in steps]


def _check_transposed_window(call: Call, kernel: Sequence[int]) -> list[int]:
    """Check a transposed convolution's strides and padding, and return its output extents."""
    pad, stride = call.attributes.out_pad, call.attributes.stride
    _check_minimum(call, "stride", 1)
    crops_kernel = any(
        min(pair) <= -size for pair, size in zip(split_pairs(pad), kernel, strict=True)
    )
    cause = f"out_pad {list(pad)} crops the entire kernel {list(kernel)}"
    call.check_error_if(crops_kernel, "PadLargerEqualKernel", cause)
    call.raise_violations()
    call.check_limit("kernel", "the kernel or padding", *kernel, *pad)
    call.check_limit("stride", "a stride", *stride)
    axes = zip(
        compute_spans(call.inputs[0].shape[1:-1], stride), kernel, split_pairs(pad), strict=True
    )
    return [span + size - 1 + sum(padding) for span, size, padding in axes]


def _check_convolution(call: Call) -> None:
    x, w, bias, x_zero_point, w_zero_point = call.inputs
    call.check_zero_point(x_zero_point, "input")
    call.check_zero_point(w_zero_point, "weight")
    if call.kind == "DEPTHWISE_CONV2D":
        kernel, inputs, outputs = w.shape[:2], w.shape[2], w.shape[2] * w.shape[3]
    else:
        kernel, inputs, outputs = w.shape[1:-1], w.shape[-1], w.shape[0]
    cause = f"the weight {w} has {inputs} input channels, but the input {x} has {x.shape[-1]}"
    call.check_error_if(inputs != x.shape[-1], "ChannelMismatch", cause)
    cause = f"the bias {bias} needs 1 or {outputs} values"
    call.check_error_if(bias.shape[0] not in (1, outputs), "ConvBiasShapeMismatch", cause)
    if call.kind == "TRANSPOSE_CONV2D":
        sizes = _check_transposed_window(call, kernel)
    else:
        dilation = call.attributes.dilation
        _check_minimum(call, "dilation", 1)
        sizes = _check_window(call, compute_spans(kernel, dilation), "Conv")
        call.check_limit("kernel", "dilation times kernel", *map(int.__mul__, kernel, dilation))
    call.check_output_shape((x.shape[0], *sizes, outputs), "ConvOutputShapeMismatch")


def _lower_convolution(call: Call) -> Any:
    x, w, bias, x_zero_point, w_zero_point = call.inputs
    attributes, depthwise = call.attributes, call.kind == "DEPTHWISE_CONV2D"
    groups, layout = (x.shape[-1], "XIO") if depthwise else (1, "OXI")

    def reshape_weights(weights: Array) -> Array:
        return ops.reshape(weights, shape=(*w.shape[:2], 1, -1)) if depthwise else weights

    if call.kind == "TRANSPOSE_CONV2D":
        function: Any = ops.conv_transpose
        window: dict[str, Any] = {"padding": split_pairs([-size for size in attributes.out_pad])}
    else:
        function = ops.conv
        window = {"padding": split_pairs(attributes.pad), "dilations": attributes.dilation}
    window |= {"strides": attributes.stride, "groups": groups}
    zero_points = get_zero_point(x_zero_point), get_zero_point(w_zero_point)
    types = {"accumulator": _get_accumulator(call), "dtype": call.dtype}
    y = function(
        x.symbol,
        reshape_weights(w.symbol),
        bias.symbol,
        *zero_points,
        weights_format=layout,
        **window,
        **types,
    )
    if not x.is_integer:
        return y

    def build_check(bits: int) -> Array:
        data = subtract_zero_point(x, x_zero_point)
        weights = ops.convert_layout(
            reshape_weights(subtract_zero_point(w, w_zero_point)), layout, "XIO"
        )
        if function is ops.conv:
            return sums_fit(data, weights, bits=bits, **window)
        # Reversing and dilating the input puts the taps in the specification's order.
        axes = zip(split_pairs(attributes.out_pad), w.shape[1:3], strict=True)
        padding = [(size - 1 + after, size - 1 + before) for (before, after), size in axes]
        reversed_data = ops.reverse(data, axis=(1, 2))
        return sums_fit(
            reversed_data, weights, bits=bits, padding=padding, spread=attributes.stride
        )

    reduced_axes = (0, 1) if depthwise else tuple(range(1, w.rank))
    max_sum = get_max_magnitude(x, x_zero_point) * get_max_weight_sum(w, w_zero_point, reduced_axes)
    require_sums_fit(call, call.output.element, max_sum, build_check)
    return require_bias_fits(call, y, max_sum, bias)


def _check_pool(call: Call) -> None:
    (x, *zero_points), kernel, pad = call.inputs, call.attributes.kernel, call.attributes.pad
    for zero_point, role in zip(zero_points, ("input", "output"), strict=False):
        call.check_zero_point(zero_point, role)
    _check_minimum(call, "kernel", 1)
    has_excess_padding = any(
        max(pair) >= size > 0 for pair, size in zip(split_pairs(pad), kernel, strict=True)
    )
    call.check_error_if(
        has_excess_padding,
        "PadLargerEqualKernel",
        f"pad {list(pad)} is not below kernel {list(kernel)}",
    )
    sizes = _check_window(call, kernel, "Pooling")
    call.check_output_shape((x.shape[0], *sizes, x.shape[-1]), "PoolingOutputShapeMismatch")


def _get_window_arguments(call: Call) -> dict[str, Any]:
    return {"strides": call.attributes.stride, "padding": split_pairs(call.attributes.pad)}


def _lower_avg_pool(call: Call) -> Array:
    (x, *zero_points), kernel = call.inputs, call.attributes.kernel

    def build_check(bits: int) -> Array:
        ones = np.ones((*kernel, 1, x.shape[-1]), np.int8)
        data = subtract_zero_point(x, zero_points[0])
        return sums_fit(data, ones, bits=bits, groups=x.shape[-1], **_get_window_arguments(call))

    if x.is_integer:
        max_sum = get_max_magnitude(x, zero_points[0]) * math.prod(kernel)
        require_sums_fit(call, "i32", max_sum, build_check)
    return ops.avg_pool(
        x.symbol,
        *map(get_zero_point, zero_points),
        kernel=kernel,
        rounding="reciprocal",
        accumulator=_get_accumulator(call),
        **_get_window_arguments(call),
    )


def _lower_max_pool(call: Call) -> Value:
    [x] = call.inputs
    y = ops.max_pool(
        x.symbol, kernel=call.attributes.kernel, nan=call.nan, **_get_window_arguments(call)
    )
    return call.create_result(y, x.bounds)


def _declare_convolution(layout: str, attributes: str) -> Kind:
    rank = len(layout)
    return Kind(
        f"input T {rank}, weight W {rank}, bias O 1, input_zp T [1], weight_zp W [1]"
        f" -> output O {rank}",
        [
            *("i8 i8 i32 i32", "i8 i4 i32 i32", "i16 i8 i48 i48", "f16 f16 f16 f16"),
            *expand_types(FLOATS, "{} {} {} f32"),
            *expand_types(FP8, "{} {} f16 f16"),
        ],
        _lower_convolution,
        _check_convolution,
        f"{attributes} acc_type",
        layout,
    )


KINDS = {
    "CONV2D": _declare_convolution("NHWC", "pad:4 stride:2 dilation:2"),
    "CONV3D": _declare_convolution("NDHWC", "pad:6 stride:3 dilation:3"),
    "DEPTHWISE_CONV2D": _declare_convolution("NHWC", "pad:4 stride:2 dilation:2"),
    "TRANSPOSE_CONV2D": _declare_convolution("NHWC", "out_pad:4 stride:2"),
    "AVG_POOL2D": Kind(
        "input T 4, input_zp T [1], output_zp T [1] -> output T 4",
        expand_types("i8 i16", "{} i32")
        + expand_types(FLOATS, "{} f32")
        + expand_types(f"f16 {FP8}", "{} f16"),
        _lower_avg_pool,
        _check_pool,
        "kernel:2 stride:2 pad:4 acc_type",
        "NHWC",
    ),
    "MAX_POOL2D": Kind(
        "input T 4 -> output T 4",
        expand_types(f"i8 i16 {FLOATS} {FP8}"),
        _lower_max_pool,
        _check_pool,
        "kernel:2 stride:2 pad:4 nan_mode",
        "NHWC",
    ),
}
