"""Primitives that combine many elements: products, convolutions, reductions and windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxref import ops
from jaxref.errors import UnsupportedError
from jaxref.formats.jaxpr.shapes import pad_tensor
from jaxref.formats.jaxpr.table import (
    Equation,
    convert,
    list_other_axes,
    lowers,
    reshape,
    slice_axis,
    transpose,
)
from jaxref.ops.core.rounding import Tensor, holds_values
from jaxref.ops.core.windows import make_window
from jaxref.tensors import as_dtype, is_float, limits


def _compute_sum(x: Tensor, axis: Sequence[int]) -> Tensor:
    # A lax sum accumulates in its operand's type. jnp.sum converts to float32 first.
    is_narrow = is_float(x.dtype) and x.dtype.itemsize == 2
    return convert(
        ops.reduce_sum(x, axis=axis, accumulator=x.dtype if is_narrow else None), x.dtype
    )


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": _compute_sum,
    "prod": ops.reduce_product,
    "max": ops.reduce_max,
    "min": ops.reduce_min,
    "or": ops.reduce_max,
    "and": ops.reduce_min,
}
_COMBINERS: dict[str, Callable[..., Tensor]] = {
    "prod": ops.multiply,
    "max": ops.maximum,
    "min": ops.minimum,
}
# The algorithms that sum in float32, with the type to which each rounds its operands.
_ALGORITHM_TYPES = {
    lax.DotAlgorithmPreset.F32_F32_F32: "float32",
    lax.DotAlgorithmPreset.F16_F16_F32: "float16",
    lax.DotAlgorithmPreset.BF16_BF16_F32: "bfloat16",
}


def _get_identity(reduction: str, dtype: np.dtype) -> float:
    low, high = (-math.inf, math.inf) if is_float(dtype) else limits(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[reduction]


@lowers(*(f"reduce_{name}" for name in _REDUCTIONS))
def _lower_reduction(equation: Equation, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    reduction = equation.primitive.removeprefix("reduce_")
    if reduction in ("and", "or") and x.dtype != np.bool_:
        raise UnsupportedError(f"takes booleans, not {x.dtype.name}")
    return _REDUCTIONS[reduction](x, axis=axes) if axes else x


@lowers("cumsum")
def _lower_cumulative_sum(equation: Equation, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    if is_float(x.dtype) and x.dtype.itemsize < 4:
        # cumulative_sum accumulates in float32. JAX rounds every partial sum, in any order.
        extent, config = x.shape[axis], [(0, 0, 0)] * x.ndim
        config[axis] = (0, extent - 1, 0) if reverse else (extent - 1, 0, 0)
        windows = equation.constants.add_array(np.add.outer(*[np.arange(extent)] * 2), np.int32)
        return _compute_sum(ops.gather(pad_tensor(x, 0, config), windows, axis=axis), [axis + 1])
    if not reverse:
        return ops.cumulative_sum(x, axis=axis)
    return ops.reverse(ops.cumulative_sum(ops.reverse(x, axis=axis), axis=axis), axis=axis)


@lowers("cummax", "cummin", "cumprod")
def _lower_cumulative(equation: Equation, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    """Combine each element with the one 1, 2, 4, ... before it, rounding at every step."""
    reduction = equation.primitive.removeprefix("cum")
    for level in range(max(x.shape[axis] - 1, 0).bit_length()):
        shift, config = (-1 if reverse else 1) << level, [(0, 0, 0)] * x.ndim
        config[axis] = shift, -shift, 0
        x = _COMBINERS[reduction](x, pad_tensor(x, _get_identity(reduction, x.dtype), config))
    return x


@lowers("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _lower_reduce_window(
    equation: Equation,
    x: Tensor,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Tensor:
    reduction = equation.primitive.removeprefix("reduce_window_")
    config = [(*pair, step - 1) for pair, step in zip(padding, base_dilation, strict=True)]
    settings = window_dimensions, window_strides, window_dilation
    axes = [
        axis
        for axis in range(x.ndim)
        if (window_dimensions[axis], window_strides[axis], *config[axis]) != (1, 1, 0, 0, 0)
    ]
    is_pooling = all(min(each) >= 0 and each[2] == 0 for each in config)
    if reduction == "max" and is_pooling and axes and axes[-1] - axes[0] < 3:
        span = slice(axes[0], axes[-1] + 1)
        shape = (math.prod(x.shape[: span.start]), *x.shape[span], math.prod(x.shape[span.stop :]))
        kernel, strides, dilations = (each[span] for each in settings)
        pooled = ops.max_pool(
            reshape(x, shape),
            kernel=kernel,
            strides=strides,
            dilations=dilations,
            padding=padding[span],
        )
        return reshape(pooled, equation.shape)
    x = pad_tensor(x, _get_identity(reduction, x.dtype), config)
    window = make_window(x.shape, *settings, "VALID")
    for axis in reversed(axes):
        x = ops.gather(x, equation.constants.add_array(window.positions(axis), np.int32), axis=axis)
    tap_axes = [axis + count for count, axis in enumerate(axes, 1)]
    return _REDUCTIONS[reduction](x, axis=tap_axes) if axes else x


def _reject_algorithm(precision: Any, *operands: Tensor) -> None:
    """``lax.Precision`` is a hint to the hardware, but an algorithm may change the function."""
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if not is_algorithm or precision == lax.DotAlgorithmPreset.DEFAULT:
        return
    dtype = _ALGORITHM_TYPES.get(precision)
    if dtype is None or not all(holds_values(as_dtype(dtype), x.dtype) for x in operands):
        raise UnsupportedError(f"precision={precision} adds roundings; use astype or allow=")


def _contract(
    operator: Callable[..., Tensor], a: Tensor, b: Tensor, dtype: np.dtype, **attributes: Any
) -> Tensor:
    """Call a matmul or convolution, whose result has the type ``dtype``."""
    if not is_float(dtype):
        if is_float(a.dtype) or is_float(b.dtype) or dtype == np.bool_:
            raise UnsupportedError(f"cannot give {dtype.name} from {a.dtype} and {b.dtype}")
        accumulator = np.int64 if dtype.itemsize == 8 else np.int32
        return convert(operator(a, b, accumulator=accumulator, **attributes), dtype)
    a, b = (x if is_float(x.dtype) else convert(x, dtype) for x in (a, b))
    is_default = a.dtype == b.dtype == dtype
    return operator(a, b, dtype=None if is_default else dtype, **attributes)


@lowers("dot_general")
def _lower_dot(
    equation: Equation,
    a: Tensor,
    b: Tensor,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
) -> Tensor:
    _reject_algorithm(precision, a, b)
    (a_inner, b_inner), (a_batch, b_batch) = dimension_numbers
    rows = list_other_axes(a.ndim, [*a_inner, *a_batch])
    columns = list_other_axes(b.ndim, [*b_inner, *b_batch])

    def merge_axes(x: Tensor, *groups: Sequence[int]) -> Tensor:
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return reshape(transpose(x, [axis for group in groups for axis in group]), shape)

    # Without batch axes, the leading axes of `a` broadcast against the matrix `b`.
    row_groups = [rows] if a_batch or not rows else [[axis] for axis in rows]
    a = merge_axes(a, *([axis] for axis in a_batch), *row_groups, a_inner)
    b = merge_axes(b, *([axis] for axis in b_batch), b_inner, columns)
    return reshape(_contract(ops.matmul, a, b, equation.dtype), equation.shape)


@lowers("conv_general_dilated")
def _lower_convolution(
    equation: Equation,
    x: Tensor,
    w: Tensor,
    *,
    window_strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
) -> Tensor:
    _reject_algorithm(precision, x, w)
    x_axes, w_axes, result_axes = dimension_numbers
    x = transpose(x, [x_axes[0], *x_axes[2:], x_axes[1]])
    w = transpose(w, [*w_axes[2:], w_axes[1], w_axes[0]])
    if batch_group_count > 1:
        # Each group of the batch becomes a group of channels.
        size = x.shape[0] // batch_group_count
        groups = [slice_axis(x, 0, i * size, (i + 1) * size) for i in range(batch_group_count)]
        x = ops.concatenate(groups, axis=-1)
    pairs = zip(padding, lhs_dilation, strict=True)
    config = [(before, after, step - 1) for (before, after), step in pairs]
    if any(min(each) < 0 or each[2] for each in config):
        x, padding = pad_tensor(x, 0, [(0, 0, 0), *config, (0, 0, 0)]), [(0, 0)] * len(config)
    result = _contract(
        ops.conv,
        x,
        w,
        equation.dtype,
        strides=window_strides,
        padding=padding,
        dilations=rhs_dilation,
        groups=feature_group_count * batch_group_count,
    )
    order = [result_axes[0], *result_axes[2:], result_axes[1]]
    return transpose(result, np.argsort(order).tolist())
