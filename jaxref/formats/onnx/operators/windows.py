"""Convolution and pooling operators."""

import math
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.operators.indexing import require_in_bounds
from jaxref.formats.onnx.operators.quantization import requantize_sums
from jaxref.formats.onnx.table import (
    Call,
    Static,
    compute_in_float,
    flatten_tensor,
    look_up_attribute,
    register_lowering,
    reshape_tensor,
    slice_axis,
    to_list,
)
from jaxref.ops.core.rounding import Operand, Tensor
from jaxref.ops.core.windows import compute_spans, expand_per_axis
from jaxref.ops.pooling import get_pool_window

MAX_WINDOW_EXTENT = 1 << 20
"""The maximum kernel extent, stride, dilation or padding of a pool."""

OptionalInts = list[int] | None
_AUTO_PADS = {
    "NOTSET": None,
    "VALID": "VALID",
    "SAME_UPPER": "SAME_UPPER",
    "SAME_LOWER": "SAME_LOWER",
}


def _to_padding_pairs(pads: OptionalInts, rank: int) -> list[tuple[int, int]]:
    pads = pads or [0] * 2 * rank
    if len(pads) != 2 * rank or min(pads, default=0) < 0:
        raise JaxrefError(f"pads={pads} must be {2 * rank} non-negative integers")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _get_window_attributes(
    x: Tensor, auto_pad: str, pads: OptionalInts, strides: OptionalInts, dilations: OptionalInts
) -> dict[str, Any]:
    """Return the attributes common to all sliding-window operators."""
    rank, padding = x.ndim - 2, look_up_attribute("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    if not 1 <= rank <= 3:
        raise UnsupportedError(
            f"1 to 3 spatial axes are supported, but the input is {list(x.shape)}"
        )
    if padding and any(pads or ()):
        raise JaxrefError(f"pads={pads} cannot be combined with auto_pad={auto_pad}")
    return {
        "strides": expand_per_axis("strides", strides or 1, rank),
        "padding": padding or _to_padding_pairs(pads, rank),
        "dilations": expand_per_axis("dilations", dilations or 1, rank),
        "data_format": "NCX",
    }


def _validate_kernel(w: Tensor, kernel_shape: OptionalInts) -> None:
    if w.shape[1:2] == (0,):
        raise UnsupportedError(f"weights {list(w.shape)} without channels are not supported")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise JaxrefError(f"kernel_shape={kernel_shape} does not match the weights {list(w.shape)}")


def lower_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    /,
    *zero_points: Operand,
    auto_pad: str,
    group: int,
    dilations: OptionalInts = None,
    kernel_shape: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Tensor:
    _validate_kernel(w, kernel_shape)
    window_attributes = _get_window_attributes(x, auto_pad, pads, strides, dilations)
    return ops.conv(
        x, w, bias, *zero_points, groups=group, weights_format="OIX", **window_attributes
    )


register_lowering("Conv", "conv")(lower_conv)


@register_lowering("ConvInteger", "conv", forwards_to=lower_conv)
def lower_conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **window: Any,
) -> Tensor:
    zero_points = [0 if each is None else each for each in (x_zero_point, w_zero_point)]
    return lower_conv(x, w, None, *zero_points, **window)


@register_lowering("QLinearConv", "conv multiply quantize", forwards_to=lower_conv)
def lower_qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = lower_conv(x, w, bias, x_zero_point, w_zero_point, **window)
    per_channel = reshape_tensor(w_scale, [math.prod(w_scale.shape), *[1] * (x.ndim - 2)])
    return requantize_sums(sums, (reshape_tensor(x_scale, ()), per_channel), y_scale, y_zero_point)


@register_lowering("ConvTranspose", "conv_transpose")
def lower_conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: OptionalInts = None,
    kernel_shape: OptionalInts = None,
    output_padding: OptionalInts = None,
    output_shape: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> Tensor:
    _validate_kernel(w, kernel_shape)
    pads = None if output_shape else pads
    window_attributes, sizes = (
        _get_window_attributes(x, auto_pad, pads, strides, dilations),
        x.shape[2:],
    )
    extra_padding = expand_per_axis("output_padding", output_padding or 0, len(sizes), lowest=0)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [
            size * step for size, step in zip(sizes, window_attributes["strides"], strict=True)
        ]
    if output_shape:
        parts = (
            compute_spans(sizes, window_attributes["strides"]),
            compute_spans(w.shape[2:], window_attributes["dilations"]),
        )
        output_sizes = expand_per_axis("output_shape", output_shape[-len(sizes) :], len(sizes))
        total_padding = (np.sum([*parts, extra_padding], 0) - 1 - output_sizes).tolist()
        if auto_pad.startswith("SAME") and any(total < 0 and total % 2 for total in total_padding):
            raise UnsupportedError(
                f"auto_pad={auto_pad} gives the total padding {total_padding}, and ONNX does not"
                " specify how a negative odd total is split; use pads and output_padding"
            )
        # Negative padding widens the result.
        start_padding = [(total + (auto_pad != "SAME_UPPER")) // 2 for total in total_padding]
        window_attributes["padding"] = [
            (x, total - x) for x, total in zip(start_padding, total_padding, strict=True)
        ]
    return ops.conv_transpose(
        x,
        w,
        bias,
        output_padding=extra_padding,
        groups=group,
        weights_format="IOX",
        **window_attributes,
    )


@register_lowering("CausalConvWithState", "concatenate conv silu")
def lower_causal_conv_with_state(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> list[Tensor]:
    has_silu = look_up_attribute(
        "activation", activation, {"none": False, "silu": True, "swish": True}
    )
    if x.ndim != 3 or w.shape[:-1] != (x.shape[1], 1) or min(w.shape[2], dilation) < 1:
        raise JaxrefError(
            f"input {list(x.shape)} and weight {list(w.shape)} must be [B, C, L] and [C, 1, K],"
            f" with K and dilation={dilation} at least 1"
        )
    length, state_length = x.shape[2], (w.shape[2] - 1) * dilation
    if past_state is None:
        padded = ops.pad(x, padding=[(0, 0), (0, 0), (state_length, 0)])
    elif past_state.shape == (*x.shape[:2], state_length):
        padded = ops.concatenate([past_state, x], axis=2)
    else:
        raise JaxrefError(
            f"past_state {list(past_state.shape)} must be {[*x.shape[:2], state_length]}"
        )
    state = slice_axis(padded, 2, length, length + state_length)
    if 0 in x.shape:
        return [x, state]
    y = lower_conv(padded, w, bias, auto_pad="VALID", group=x.shape[1], dilations=[dilation])
    return [ops.silu(y) if has_silu else y, state]


def _get_pool_attributes(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    strides: OptionalInts = None,
) -> dict[str, Any]:
    window_attributes = _get_window_attributes(x, auto_pad, pads, strides, dilations)
    if (
        max(
            [
                *kernel_shape,
                *(pads or ()),
                *window_attributes["strides"],
                *window_attributes["dilations"],
            ]
        )
        > MAX_WINDOW_EXTENT
    ):
        raise UnsupportedError(
            f"the window exceeds the limit of {MAX_WINDOW_EXTENT:,} along an axis"
        )
    if auto_pad.startswith("SAME"):
        spans = compute_spans(
            expand_per_axis("kernel_shape", kernel_shape, x.ndim - 2),
            window_attributes["dilations"],
        )
        axes = zip(x.shape[2:], window_attributes["strides"], spans, strict=True)
        total_padding = [span - 1 - (size - 1) % stride for size, stride, span in axes if size]
        if min(total_padding, default=0) < -1:
            raise UnsupportedError(
                f"auto_pad={auto_pad} gives the total padding {total_padding}, which runtimes"
                " either crop or ignore where it is negative; use pads"
            )
    # By ONNX's formulas, ceil_mode changes no extent under auto_pad.
    ceil = ceil_mode and not isinstance(window_attributes["padding"], str)
    return {
        "kernel": kernel_shape,
        "overhang": "keep_if_inside" if ceil else "drop",
        **window_attributes,
    }


@register_lowering(
    "AveragePool",
    "avg_pool",
    "ceil_mode drops a window that starts in the padding.",
    forwards_to=_get_pool_attributes,
)
def lower_average_pool(x: Tensor, *, count_include_pad: int, **window: Any) -> Tensor:
    return ops.avg_pool(
        x, divisor="padded" if count_include_pad else "inside", **_get_pool_attributes(x, **window)
    )


@register_lowering(
    "MaxPool",
    "max_pool argmax gather add",
    "ceil_mode drops a window that starts in the padding. Indices refer to the first maximum.",
    forwards_to=_get_pool_attributes,
)
def lower_max_pool(x: Tensor, *, storage_order: int = 0, call: Call, **window: Any) -> list[Tensor]:
    pool_attributes = _get_pool_attributes(x, **window)
    if not any(call.output_names[1:]):
        return [ops.max_pool(x, **pool_attributes)]
    order = look_up_attribute("storage_order", storage_order, {0: "C", 1: "F"})
    return [ops.max_pool(x, **pool_attributes), _compute_max_indices(x, pool_attributes, order)]


def _compute_max_indices(x: Tensor, pool_attributes: dict[str, Any], order: Any) -> Tensor:
    window, leading_shape, rank = (
        get_pool_window({"x": x, **pool_attributes})[1],
        x.shape[:2],
        x.ndim - 2,
    )
    coordinates = []
    for axis, size in enumerate(window.sizes):
        # A tap in the padding is clamped to the nearest input tap, which preserves the maximum.
        taps = np.ma.masked_outside(window.positions(axis), 0, size - 1)
        if taps.count(1).min() == 0:
            raise UnsupportedError("a window contains only padding, so it has no index")
        clamped_taps = np.clip(
            taps.data, *(np.asarray(end)[:, None] for end in (taps.min(1), taps.max(1)))
        )
        coordinates.append(
            np.expand_dims(clamped_taps, [x for x in range(2 * rank) if x % rank != axis])
        )
    gather_indices, storage_indices = (
        np.ravel_multi_index(coordinates, window.sizes, order=each).reshape(-1, window.taps)
        for each in ("C", order)
    )
    plane_size = math.prod(window.sizes)
    patches = ops.gather(
        reshape_tensor(x, [math.prod(leading_shape), plane_size]), gather_indices, axis=1
    )
    max_tap_indices = ops.add(
        ops.argmax(patches, dtype="int64"), np.arange(len(gather_indices)) * window.taps
    )
    plane_offsets = np.arange(math.prod(leading_shape))[:, None] * plane_size
    return reshape_tensor(
        ops.add(ops.gather(storage_indices.ravel(), max_tap_indices), plane_offsets),
        [*leading_shape, *window.outputs],
    )


@register_lowering(
    "MaxUnpool",
    "scatter_elements",
    "Indices refer to the flattened result, for any output shape. Different values for one"
    " index are unpredictable.",
)
def lower_max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Static = None,
    *,
    kernel_shape: list[int],
    pads: OptionalInts = None,
    strides: OptionalInts = None,
    call: Call,
) -> Tensor:
    if indices.shape != x.shape:
        raise JaxrefError(f"the indices {list(indices.shape)} and input {list(x.shape)} differ")
    rank = x.ndim - 2
    spans = compute_spans(x.shape[2:], expand_per_axis("strides", strides or 1, rank))
    axes = zip(
        spans,
        expand_per_axis("kernel_shape", kernel_shape, rank),
        _to_padding_pairs(pads, rank),
        strict=True,
    )
    shape = to_list(output_shape) or [
        *x.shape[:2],
        *(span - 1 + size - sum(pad) for span, size, pad in axes),
    ]
    require_in_bounds(indices, math.prod(shape), call, lowest=0)
    zeros = ops.pad(slice_axis(flatten_tensor(x), 0, 0, 0), padding=[(0, math.prod(shape))])
    y = ops.scatter_elements(zeros, flatten_tensor(indices), flatten_tensor(x))
    stored_values = ops.gather(y, indices)
    differs = ops.bitwise_or(ops.greater(stored_values, x), ops.greater(x, stored_values))
    call.require(ops.bitwise_not(differs), "the values for a repeated index must be equal")
    return reshape_tensor(y, shape)


def _compute_absolute_power(x: Tensor, p: int) -> Tensor:
    if p < 1:
        raise JaxrefError(f"p={p} must be at least 1")
    return ops.power(ops.absolute(x), float(p))


@register_lowering("LpPool", "absolute power avg_pool multiply", forwards_to=_get_pool_attributes)
@compute_in_float
def lower_lp_pool(x: Tensor, *, p: int, **window: Any) -> Tensor:
    means = ops.avg_pool(
        _compute_absolute_power(x, p), divisor="kernel", **_get_pool_attributes(x, **window)
    )
    return ops.power(ops.multiply(means, float(math.prod(window["kernel_shape"]))), 1 / p)


@register_lowering("GlobalLpPool", "absolute power reduce_sum")
@compute_in_float
def lower_global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return ops.power(
        ops.reduce_sum(_compute_absolute_power(x, p), axis=range(2, x.ndim), keepdims=True), 1 / p
    )


@register_lowering("GlobalAveragePool", "reduce_mean")
def lower_global_average_pool(x: Tensor) -> Tensor:
    return ops.reduce_mean(x, axis=range(2, x.ndim), keepdims=True)


@register_lowering("GlobalMaxPool", "reduce_max")
def lower_global_max_pool(x: Tensor) -> Tensor:
    return ops.reduce_max(x, axis=range(2, x.ndim), keepdims=True)
