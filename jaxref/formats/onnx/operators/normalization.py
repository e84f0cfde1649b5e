"""Normalization operators, Softmax, LogSoftmax and Hardmax."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.protos import get_dtype
from jaxref.formats.onnx.table import (
    Call,
    compute_in_float,
    convert_dtype,
    look_up_attribute,
    normalize_axis,
    register_lowering,
    reshape_tensor,
)
from jaxref.ops.core.rounding import F32, F64, Tensor, get_working_type

_STASH_TYPE_NOTE = (
    "stash_type must be float or double. A double input is standardized in that type."
)


def _get_stash_type(stash_type: int) -> np.dtype:
    if (dtype := get_dtype(stash_type)) not in (F32, F64):
        raise UnsupportedError(f"statistics in {dtype.name} are not supported")
    return dtype


def _normalize_in_stages(
    x: Tensor, scale: Tensor, bias: Tensor | None, stash_type: int, **attributes: Any
) -> Tensor:
    """Standardize ``x`` in the stash type, then scale and shift it in the type of ``scale``."""
    for parameter in (scale, bias):
        if parameter is not None and np.broadcast_shapes(x.shape, parameter.shape) != x.shape:
            raise JaxrefError(f"{list(parameter.shape)} does not broadcast to {list(x.shape)}")
    stash_dtype = _get_stash_type(stash_type)
    if x.dtype == scale.dtype and get_working_type(x.dtype) == stash_dtype:
        return ops.normalize(x, scale, bias, **attributes)
    y = convert_dtype(ops.normalize(convert_dtype(x, stash_dtype), **attributes), scale.dtype)
    y = ops.multiply(y, scale)
    return y if bias is None else ops.add(y, bias)


def _compute_moments(x: Tensor, axes: range | list[int]) -> tuple[Tensor, Tensor]:
    x = convert_dtype(x, get_working_type(x.dtype))
    mean = ops.reduce_mean(x, axis=axes, keepdims=True)
    return mean, ops.reduce_mean(ops.power(ops.subtract(x, mean), 2.0), axis=axes, keepdims=True)


def _validate_channel_axis(x: Tensor) -> None:
    if x.ndim < 2:
        raise JaxrefError(f"the input {list(x.shape)} needs a batch and a channel axis")


def _merge_spatial_axes(x: Tensor) -> Tensor:
    """Merge the spatial axes if there are more than three, the maximum that layouts support."""
    _validate_channel_axis(x)
    return x if x.ndim <= 5 else reshape_tensor(x, [*x.shape[:2], math.prod(x.shape[2:])])


@register_lowering(
    "BatchNormalization",
    "normalize reduce_mean subtract power multiply add",
    "Training is supported from opset 14.",
)
def lower_batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Tensor]:
    look_up_attribute("spatial", spatial, {1: None})
    rows = reshape_tensor(x, [*x.shape, 1]) if x.ndim == 1 else _merge_spatial_axes(x)
    statistics = () if training_mode else (mean, variance)
    y = ops.batch_norm(rows, scale, bias, *statistics, epsilon=epsilon, data_format="NCX")
    results = [reshape_tensor(y, x.shape)]
    if training_mode:
        for previous, current in zip(
            (mean, variance), _compute_moments(rows, [0, *range(2, rows.ndim)]), strict=True
        ):
            decayed = ops.multiply(convert_dtype(previous, current.dtype), momentum)
            running = ops.add(
                decayed, ops.multiply(reshape_tensor(current, previous.shape), 1 - momentum)
            )
            results.append(convert_dtype(running, previous.dtype))
    return results


@register_lowering(
    "LayerNormalization",
    "normalize multiply reduce_mean subtract power add rsqrt",
    _STASH_TYPE_NOTE,
)
def lower_layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    call: Call,
) -> list[Tensor]:
    axes = range(normalize_axis(axis, x.ndim), x.ndim)
    y = _normalize_in_stages(x, scale, bias, stash_type, axis=axes, epsilon=epsilon)
    if not any(call.output_names[1:]):
        return [y]
    mean, variance = _compute_moments(convert_dtype(x, _get_stash_type(stash_type)), axes)
    return [y, mean, ops.rsqrt(ops.add(variance, epsilon))]


@register_lowering("RMSNormalization", "normalize multiply", _STASH_TYPE_NOTE)
def lower_rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    axes = range(normalize_axis(axis, x.ndim), x.ndim)
    return _normalize_in_stages(
        x, scale, None, stash_type, axis=axes, epsilon=epsilon, center=False
    )


@register_lowering("GroupNormalization", "normalize multiply add", _STASH_TYPE_NOTE)
def lower_group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int | None = None,
    call: Call,
) -> Tensor:
    _validate_channel_axis(x)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise JaxrefError(f"num_groups={num_groups} does not divide the {x.shape[1]} channels")
    group_size = x.shape[1] // num_groups
    # Before opset 21 the parameters have one value for each group.
    group_parameter_count = 1 if call.version < 21 and scale.shape == (num_groups,) else group_size
    if not scale.shape == bias.shape == (num_groups * group_parameter_count,):
        raise JaxrefError(
            f"scale {list(scale.shape)} and bias {list(bias.shape)} must be"
            f" [{num_groups * group_parameter_count}]"
        )
    y = _normalize_in_stages(
        reshape_tensor(x, [x.shape[0], num_groups, group_size, math.prod(x.shape[2:])]),
        reshape_tensor(scale, [num_groups, group_parameter_count, 1]),
        reshape_tensor(bias, [num_groups, group_parameter_count, 1]),
        stash_type or (TensorProto.DOUBLE if x.dtype == F64 else TensorProto.FLOAT),
        axis=(2, 3),
        epsilon=epsilon,
    )
    return reshape_tensor(y, x.shape)


@register_lowering("InstanceNormalization", "normalize")
def lower_instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float
) -> Tensor:
    _validate_channel_axis(x)
    parameters = [reshape_tensor(each, [x.shape[1], *[1] * (x.ndim - 2)]) for each in (scale, bias)]
    return ops.normalize(x, *parameters, axis=range(2, x.ndim), epsilon=epsilon)


@register_lowering("MeanVarianceNormalization", "reduce_mean subtract power sqrt add divide")
@compute_in_float
def lower_mean_variance_normalization(
    x: Tensor, *, axes: list[int], epsilon: float = 1e-9
) -> Tensor:
    mean, variance = _compute_moments(x, axes or range(x.ndim))
    return ops.divide(ops.subtract(x, mean), ops.add(ops.sqrt(variance), epsilon))


@register_lowering("LpNormalization", "absolute power reduce_sum sqrt equal select divide")
@compute_in_float
def lower_lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    is_l2 = look_up_attribute("p", p, {1: False, 2: True})
    sums = ops.reduce_sum(ops.power(x, 2.0) if is_l2 else ops.absolute(x), axis=axis, keepdims=True)
    norm = ops.sqrt(sums) if is_l2 else sums
    return ops.divide(x, ops.select(ops.equal(norm, 0.0), 1.0, norm))


@register_lowering("LRN", "power avg_pool multiply add divide")
@compute_in_float
def lower_lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    _validate_channel_axis(x)
    # The window slides along the channels, so the channel axis is treated as spatial.
    squares = reshape_tensor(ops.power(x, 2.0), [*x.shape[:2], math.prod(x.shape[2:])])
    padding = [((size - 1) // 2, size // 2)]
    means = ops.avg_pool(squares, kernel=size, strides=1, padding=padding, divisor="kernel")
    return ops.divide(
        x, ops.power(ops.add(ops.multiply(reshape_tensor(means, x.shape), alpha), bias), beta)
    )


def _get_softmax_axes(x: Tensor, axis: int, call: Call) -> range:
    """Return the normalized axes. Before opset 13 these are ``axis`` and all later axes."""
    first = normalize_axis(axis, x.ndim)
    return range(first, x.ndim if call.version < 13 else first + 1)


_SOFTMAX_AXES_NOTE = "Before opset 13 it normalizes over `axis` and all later axes."


@register_lowering("Softmax", "softmax", _SOFTMAX_AXES_NOTE)
def lower_softmax(x: Tensor, *, axis: int, call: Call) -> Tensor:
    return ops.softmax(x, axis=_get_softmax_axes(x, axis, call))


@register_lowering("LogSoftmax", "log_softmax", _SOFTMAX_AXES_NOTE)
def lower_log_softmax(x: Tensor, *, axis: int, call: Call) -> Tensor:
    return ops.log_softmax(x, axis=_get_softmax_axes(x, axis, call))


@register_lowering("Hardmax", "argmax equal", _SOFTMAX_AXES_NOTE)
def lower_hardmax(x: Tensor, *, axis: int, call: Call) -> Tensor:
    axes = _get_softmax_axes(x, axis, call)
    if 0 in x.shape:
        return x
    parts = x.shape[: axes.start], x.shape[axes.start : axes.stop], x.shape[axes.stop :]
    rows = reshape_tensor(x, [math.prod(part) for part in parts])
    column_indices = np.arange(rows.shape[1], dtype=np.int32)[:, None]
    is_maximum = ops.equal(ops.argmax(rows, axis=1, keepdims=True), column_indices)
    return reshape_tensor(convert_dtype(is_maximum, x.dtype), x.shape)
