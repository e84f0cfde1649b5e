"""Matrix products, convolutions, norms, softmax and attention."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.torch.operators.reductions import lower_variance
from jaxref.formats.torch.table import (
    RANDOM_MESSAGE,
    Call,
    broadcast_to,
    convert_operand,
    register_lowering,
    reshape,
)
from jaxref.ops.core.rounding import Tensor, get_working_type


@register_lowering("matmul mm bmm mv dot")
def lower_matmul(_call: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@register_lowering("mm.dtype bmm.dtype")
def lower_widening_matmul(call: Call, a: Tensor, b: Tensor, _dtype: Any) -> Tensor:
    return ops.matmul(a, b, dtype=call.dtype)


@register_lowering("linear")
def lower_linear(_call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.matmul(x, weight, bias, transpose_b=weight.ndim > 1)


@register_lowering("addmm baddbmm addmv")
def lower_addmm(
    call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float
) -> Tensor:
    if alpha == 1 and beta in (0, 1):
        return ops.matmul(a, b, bias if beta else None)
    dtype = get_working_type(call.dtype)
    y = ops.multiply(ops.matmul(a, b, dtype=dtype), alpha)
    return call.promote(ops.add(y, ops.multiply(convert_operand(bias, dtype), beta)) if beta else y)


@register_lowering("_trilinear")
def lower_trilinear(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    a_axes: Sequence[int],
    b_axes: Sequence[int],
    c_axes: Sequence[int],
    summed_axes: Sequence[int],
    _unrolled_axis: int,
) -> Tensor:
    dtype = get_working_type(call.dtype)
    a, b, c = (
        reshape(convert_operand(x, dtype), np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)
        for x, axes in ((a, a_axes), (b, b_axes), (c, c_axes))
    )
    return call.promote(ops.reduce_sum(ops.multiply(ops.multiply(a, b), c), axis=summed_axes))


@register_lowering("convolution")
def lower_convolution(
    _call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    def expand(values: Sequence[int]) -> list[int]:
        return list(values) * (x.ndim - 2 if len(values) == 1 else 1)

    window: dict[str, Any] = {
        "strides": expand(strides),
        "padding": [(amount, amount) for amount in expand(padding)],
        "dilations": expand(dilations),
        "groups": groups,
        "data_format": "NCX",
    }
    if not transposed:
        return ops.conv(x, weight, bias, weights_format="OIX", **window)
    return ops.conv_transpose(
        x, weight, bias, output_padding=expand(output_padding), weights_format="IOX", **window
    )


@register_lowering("softmax.int _softmax")
def lower_softmax(call: Call, x: Tensor, axis: int, _result_type: Any) -> Tensor:
    return ops.softmax(call.promote(x), axis=axis if x.ndim else None)


@register_lowering("log_softmax.int _log_softmax")
def lower_log_softmax(call: Call, x: Tensor, axis: int, _result_type: Any) -> Tensor:
    return ops.log_softmax(call.promote(x), axis=axis if x.ndim else None)


@register_lowering("layer_norm native_layer_norm")
def lower_layer_norm(
    call: Call,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    _use_cudnn: bool = True,
) -> Tensor:
    axes = list(range(-len(shape), 0))
    return ops.layer_norm(call.promote(x), weight, bias, axis=axes, epsilon=epsilon)


@register_lowering("rms_norm")
def lower_rms_norm(
    call: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None, epsilon: float | None
) -> Tensor:
    if epsilon is None:
        epsilon = float(np.finfo(get_working_type(x.dtype)).eps)
    return call.promote(ops.rms_norm(x, weight, axis=list(range(-len(shape), 0)), epsilon=epsilon))


@register_lowering("group_norm")
def lower_group_norm(
    call: Call,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    _use_cudnn: bool,
) -> Tensor:
    x = call.promote(x)
    return ops.group_norm(x, weight, bias, groups=groups, epsilon=epsilon, data_format="NCX")


def _normalize_batch(x: Tensor, *operands: Tensor | None, epsilon: float) -> Tensor:
    shape = (x.shape[1],) + (1,) * (x.ndim - 2)
    parameters = [None if each is None else reshape(each, shape) for each in operands]
    return ops.normalize(x, *parameters, axis=[0, *range(2, x.ndim)], epsilon=epsilon)


@register_lowering("_native_batch_norm_legit_no_training")
def lower_inference_batch_norm(_call: Call, x: Tensor, *arguments: Any) -> Tensor:
    weight, bias, mean, variance, _momentum, epsilon = arguments
    return _normalize_batch(x, weight, bias, mean, variance, epsilon=epsilon)


@register_lowering("_native_batch_norm_legit.no_stats")
def lower_untracked_batch_norm(_call: Call, x: Tensor, *arguments: Any) -> Tensor:
    weight, bias, _training, _momentum, epsilon = arguments
    return _normalize_batch(x, weight, bias, epsilon=epsilon)


@register_lowering("_native_batch_norm_legit_functional")
def lower_batch_norm(call: Call, x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    """The results are y, two saved statistics, and the updated running mean and variance."""
    weight, bias, mean, variance, training, momentum, epsilon = arguments
    if not training:
        y = _normalize_batch(x, weight, bias, mean, variance, epsilon=epsilon)
        return y, None, None, mean, variance
    axes = [0, *range(2, x.ndim)]
    statistic_call = Call(call.builder, mean.shape, get_working_type(x.dtype))

    def update_average(running: Tensor, current: Tensor) -> Tensor:
        previous = ops.multiply(statistic_call.promote(running), 1.0 - momentum)
        average = ops.add(previous, ops.multiply(current, float(momentum)))
        return convert_operand(average, running.dtype)

    compute_variance = partial(lower_variance, correction=1, keepdim=False)
    return (
        _normalize_batch(x, weight, bias, epsilon=epsilon),
        None,
        None,
        lambda: update_average(mean, ops.reduce_mean(statistic_call.promote(x), axis=axes)),
        lambda: update_average(variance, compute_variance(statistic_call, x, axes)),
    )


@register_lowering("scaled_dot_product_attention")
def lower_attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_probability: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if dropout_probability:
        raise JaxrefError(f"with dropout_p={dropout_probability}, {RANDOM_MESSAGE}")
    leading_shape = key_shape = call.shape[:-2]
    if enable_gqa:
        head_count = math.lcm(k.shape[-3], v.shape[-3])
        key_shape = (*leading_shape[:-1], head_count)
        k, v = (
            x
            if x.shape[-3] == head_count
            else ops.gather(x, np.arange(head_count) * x.shape[-3] // head_count, axis=-3)
            for x in (k, v)
        )
    q = broadcast_to(q, leading_shape + q.shape[-2:])
    k, v = (broadcast_to(x, key_shape + x.shape[-2:]) for x in (k, v))
    return ops.attention(q, k, v, mask, scale=scale, causal=is_causal)
