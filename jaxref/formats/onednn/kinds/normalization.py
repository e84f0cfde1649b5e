"""Batch, layer, group and RMS norm, with their statistics and gradients."""

import math
from collections.abc import Sequence

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onednn.kind import (
    DATA_FORMAT,
    REQUIRED,
    Call,
    Kind,
    align_to_axis,
    reshape_tensor,
    to_float32,
    validate_shape,
)
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.rounding import Tensor

Results = tuple[Tensor, ...]

_BATCH_NORM_ATTRIBUTES = {"epsilon": REQUIRED, **DATA_FORMAT}
_LAYER_NORM_ATTRIBUTES = {"begin_norm_axis": -1, "epsilon": 1e-5}


def _compute_moments(x: Tensor, axes: Sequence[int], shape: Sequence[int]) -> Results:
    """Return the mean and the biased variance."""
    mean = ops.reduce_mean(x := to_float32(x), axis=axes, keepdims=True)
    centred = x - mean
    return reshape_tensor(mean, shape), reshape_tensor(
        ops.reduce_mean(centred * centred, axis=axes), shape
    )


def _list_other_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _validate_gamma_and_beta(gamma: Tensor | None, beta: Tensor | None) -> Results:
    if gamma is None or beta is None:
        raise JaxrefError("needs both gamma and beta")
    return gamma, beta


def _lower_batch_norm_inference(op: Call, x: Tensor, *parameters: Tensor) -> Tensor:
    op.get_channel_axis(x)
    return ops.batch_norm(x, *parameters, **op.select_attributes("epsilon", "data_format"))


def _lower_batch_norm_training(
    op: Call,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
) -> Results:
    # A constant, so that 1 - momentum is a node and inherits the error of a six-digit momentum.
    channel, momentum = op.get_channel_axis(x), op.builder.add_constant(np.float32(op["momentum"]))
    y = _lower_batch_norm_inference(
        op, x, *(() if gamma is None else _validate_gamma_and_beta(gamma, beta))
    )
    moments, running = _compute_moments(x, _list_other_axes(x, [channel]), [x.shape[channel]]), []
    for name, previous, current in zip(
        ("mean", "variance"), (mean, variance), moments, strict=True
    ):
        validate_shape(name, previous, current.shape)
        running.append(to_float32(previous) * momentum + current * (1 - momentum))
    return y, *running, *moments


def _compute_gradients(
    op: Call, x: Tensor, dy: Tensor, parameters: dict[str, Tensor], axes: Sequence[int]
) -> Results:
    """Return the gradients of x and, if there is a gamma, of gamma and beta."""
    validate_shape("diff_dst", dy, x.shape)
    gamma, statistics = parameters.get("gamma"), (parameters["mean"], parameters["variance"])
    # A gradient does not depend on beta's values, so gamma is passed as a placeholder.
    gradients = ops.normalize_backward(
        dy, x, gamma, gamma, *statistics, axis=axes, epsilon=op["epsilon"]
    )
    return tuple(gradient for gradient in gradients if gradient is not None)


def _lower_batch_norm_backward(op: Call, x: Tensor, dy: Tensor, *vectors: Tensor) -> Results:
    op.validate_output_count((1, 3), "this kind")
    channel = op.get_channel_axis(x)
    named_values = zip(("mean", "variance", "gamma"), vectors, strict=False)
    parameters = {name: align_to_axis(values, x, channel, name) for name, values in named_values}
    if len(op.types) == 1:
        validate_shape("diff_dst", dy, x.shape)
        return (
            ops.normalize(dy, mean=0.0, variance=parameters["variance"], epsilon=op["epsilon"]),
        )
    if "gamma" not in parameters:
        parameters["gamma"] = op.make_zeros(parameters["mean"].shape, op.types[1]) + 1.0
    dx, *parameter_gradients = _compute_gradients(
        op, x, dy, parameters, _list_other_axes(x, [channel])
    )
    return dx, *(reshape_tensor(each, [x.shape[channel]]) for each in parameter_gradients)


def _get_normalized_axes(op: Call, x: Tensor) -> range:
    return range(resolve_axes(op["begin_norm_axis"], x.ndim)[0], x.ndim)


def _reshape_parameter(name: str, values: Tensor, x: Tensor, axes: range) -> Tensor:
    """Return a gamma or beta in the shape of the normalized axes. It may be flattened."""
    shape = x.shape[axes.start :]
    if values.shape != (math.prod(shape),):
        validate_shape(name, values, shape)
    return reshape_tensor(values, shape)


def _lower_layer_norm(
    op: Call, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Results:
    op.validate_output_count((3 if op["keep_stats"] else 1,), "keep_stats")
    axes = _get_normalized_axes(op, x)
    named_values = (
        zip(("gamma", "beta"), _validate_gamma_and_beta(gamma, beta), strict=True)
        if op["use_affine"]
        else ()
    )
    parameters = [_reshape_parameter(name, values, x, axes) for name, values in named_values]
    y = ops.layer_norm(x, *parameters, axis=axes, epsilon=op["epsilon"])
    return y, *(_compute_moments(x, axes, x.shape[: axes.start]) if op["keep_stats"] else ())


def _lower_layer_norm_backward(
    op: Call,
    x: Tensor,
    dy: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    _beta: Tensor | None = None,
) -> Results:
    op.validate_output_count((3 if op["use_affine"] else 1,), "use_affine")
    axes, parameters = _get_normalized_axes(op, x), {}
    for name, values in (("mean", mean), ("variance", variance)):
        validate_shape(name, values, x.shape[: axes.start])
        parameters[name] = reshape_tensor(values, (*values.shape, *[1] * len(axes)))
    if not op["use_affine"]:
        return _compute_gradients(op, x, dy, parameters, axes)[:1]
    if gamma is None:
        raise JaxrefError("needs gamma, since use_affine is set")
    parameters["gamma"] = _reshape_parameter("gamma", gamma, x, axes)
    dx, *parameter_gradients = _compute_gradients(op, x, dy, parameters, axes)
    return dx, *(reshape_tensor(each, gamma.shape) for each in parameter_gradients)


def _lower_group_norm(
    op: Call, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Results:
    op.validate_output_count((3 if op["keep_stats"] else 1,), "keep_stats")
    channel, groups = op.get_channel_axis(x), op["groups"]
    parameters = _validate_gamma_and_beta(gamma, beta) if op["use_affine"] else ()
    y = ops.group_norm(x, *parameters, **op.select_attributes("groups", "epsilon", "data_format"))
    if not op["keep_stats"]:
        return (y,)
    split = (*x.shape[:channel], groups, x.shape[channel] // groups, *x.shape[channel + 1 :])
    grouped = reshape_tensor(x, split)
    return y, *_compute_moments(
        grouped, _list_other_axes(grouped, [0, channel]), (x.shape[0], groups)
    )


def _lower_rms_norm(op: Call, x: Tensor, gamma: Tensor | None = None) -> Tensor:
    axes = _get_normalized_axes(op, x)
    gamma = None if gamma is None else _reshape_parameter("gamma", gamma, x, axes)
    return ops.rms_norm(x, gamma, axis=axes, epsilon=op["epsilon"])


KINDS = [
    Kind(
        "BatchNormInference",
        "src gamma:S beta:S mean:S variance:S -> dst",
        "normalize",
        _lower_batch_norm_inference,
        _BATCH_NORM_ATTRIBUTES,
    ),
    Kind(
        "BatchNormForwardTraining",
        "src mean:S variance:S [gamma:S] [beta:S]"
        " -> dst running_mean:S running_variance:S batch_mean:S batch_variance:S",
        "normalize reduce_mean",
        _lower_batch_norm_training,
        {**_BATCH_NORM_ATTRIBUTES, "momentum": 0.5},
        note="running = momentum * old + (1 - momentum) * batch, with no Bessel correction.",
    ),
    Kind(
        "BatchNormTrainingBackward",
        "src diff_dst mean:S variance:S [gamma:S] -> diff_src [diff_gamma:S] [diff_beta:S]",
        "rsqrt reduce_mean reduce_sum",
        _lower_batch_norm_backward,
        _BATCH_NORM_ATTRIBUTES,
        note="With one output, the statistics are treated as constants and gamma is ignored.",
    ),
    Kind(
        "LayerNorm",
        "src [gamma:S] [beta:S] -> dst [mean:S] [variance:S]",
        "normalize reduce_mean",
        _lower_layer_norm,
        {**_LAYER_NORM_ATTRIBUTES, "use_affine": True, "keep_stats": True},
    ),
    Kind(
        "LayerNormBackward",
        "src diff_dst mean:S variance:S [gamma:S] [beta:S]"
        " -> diff_src [diff_gamma:S] [diff_beta:S]",
        "rsqrt reduce_mean reduce_sum",
        _lower_layer_norm_backward,
        {**_LAYER_NORM_ATTRIBUTES, "use_affine": True},
    ),
    Kind(
        "GroupNorm",
        "src [gamma:S] [beta:S] -> dst [mean:S] [variance:S]",
        "normalize reduce_mean",
        _lower_group_norm,
        {
            "groups": REQUIRED,
            "use_affine": True,
            "keep_stats": True,
            "epsilon": 1e-5,
            **DATA_FORMAT,
        },
    ),
    Kind(
        "RMSNorm",
        "src [gamma:S] -> dst",
        "normalize",
        _lower_rms_norm,
        _LAYER_NORM_ATTRIBUTES,
        note="epsilon is added to the mean square, inside the square root.",
    ),
]
