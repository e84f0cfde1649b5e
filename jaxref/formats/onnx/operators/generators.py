"""Operators that generate a tensor from a shape or a few scalars."""

import math
from collections.abc import Sequence

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onnx.protos import get_dtype
from jaxref.formats.onnx.table import (
    Call,
    Static,
    convert_dtype,
    register_lowering,
    to_list,
    to_scalar,
    validate_generated_size,
)
from jaxref.ops.core.rounding import F32, Tensor
from jaxref.tensors import is_float

_FOLDED_NOTE = "Evaluated at compile time."


@register_lowering("ConstantOfShape", note=_FOLDED_NOTE)
def lower_constant_of_shape(shape: Static, *, value: np.ndarray | None = None) -> np.ndarray:
    extents = to_list(shape)
    if min(extents, default=0) < 0:
        raise JaxrefError(f"the shape {extents} has a negative extent")
    validate_generated_size(math.prod(extents))
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), extents)


@register_lowering("EyeLike", note=_FOLDED_NOTE)
def lower_eye_like(x: Tensor, *, k: int = 0, dtype: int = 0) -> np.ndarray:
    if x.ndim != 2:
        raise JaxrefError(f"the input must have rank 2, got shape {list(x.shape)}")
    rows, columns = x.shape
    validate_generated_size(rows * columns)
    return np.eye(rows, columns, k, get_dtype(dtype) if dtype else x.dtype)


@register_lowering("Range", "multiply add", "The number of float elements is computed in float64.")
def lower_range(
    start: Static, limit: Static, delta: Static, *, stash_type: int = 1, call: Call
) -> Tensor:
    first, last, step = (
        to_scalar("start", start),
        to_scalar("limit", limit),
        to_scalar("delta", delta),
    )
    if not step or math.isnan(quotient := (last - first) / step):
        raise JaxrefError(f"start={first}, limit={last} and delta={step} define no element count")
    validate_generated_size(quotient)
    if not is_float(start.dtype):
        count = max(-((first - last) // step), 0)
        return (first + np.arange(count) * step).astype(start.dtype)
    dtype = get_dtype(stash_type) if start.dtype.itemsize == 2 else start.dtype
    indices = call.add_constant(np.arange(math.ceil(max(quotient, 0))).astype(dtype))
    return convert_dtype(ops.add(ops.multiply(indices, step), first), start.dtype)


def _sum_cosines(
    coefficients: Sequence[float], size: Static, output_datatype: int, periodic: int, call: Call
) -> Tensor:
    """Return the sum over ``k`` of ``coefficients[k] * cos(2 * pi * k * n / period)``."""
    count, dtype = to_scalar("size", size), get_dtype(output_datatype)
    if count < 0:
        raise JaxrefError(f"size={count} is negative")
    validate_generated_size(count)
    period = count if periodic else count - 1
    call.require(period != 0 or not count, "a symmetric window must not have size 1")

    def add_scalar(value: float) -> Tensor:
        # ONNX computes windows in float32. The cast gives the constant its error bound.
        return convert_dtype(call.add_constant(np.array(value, np.float64)), F32)

    indices = call.add_constant(np.arange(count).astype(F32))
    angles = ops.multiply(indices, add_scalar(2 * math.pi / max(period, 1)))
    window = add_scalar(coefficients[0])
    for order, coefficient in enumerate(coefficients[1:], 1):
        cosines = ops.cos(ops.multiply(angles, float(order)))
        window = ops.add(window, ops.multiply(cosines, add_scalar(coefficient)))
    return convert_dtype(window, dtype)


_WINDOW_OPERATORS = "multiply cos add"


@register_lowering("HannWindow", _WINDOW_OPERATORS)
def lower_hann_window(size: Static, *, output_datatype: int, periodic: int, call: Call) -> Tensor:
    return _sum_cosines((0.5, -0.5), size, output_datatype, periodic, call)


@register_lowering(
    "HammingWindow", _WINDOW_OPERATORS, "Before opset 29 the coefficients are 25/46 and 21/46."
)
def lower_hamming_window(
    size: Static,
    *,
    output_datatype: int,
    periodic: int,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    call: Call,
) -> Tensor:
    return _sum_cosines((alpha, -beta), size, output_datatype, periodic, call)


@register_lowering("BlackmanWindow", _WINDOW_OPERATORS)
def lower_blackman_window(
    size: Static, *, output_datatype: int, periodic: int, call: Call
) -> Tensor:
    return _sum_cosines((0.42, -0.5, 0.08), size, output_datatype, periodic, call)
