"""Casts, quantization and dequantization."""

import math

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.protos import get_dtype
from jaxref.formats.onnx.table import (
    Call,
    convert_dtype,
    normalize_axis,
    register_lowering,
    reshape_tensor,
)
from jaxref.ops.core.rounding import F32, F64, Operand, Rounding, Tensor, get_working_type
from jaxref.tensors import bit_width, is_float, is_integer, limits

_CAST_NOTE = (
    "A float is truncated to an integer, or rounded to nearest even for 4 bits. Out of range it is"
    " unpredictable."
)


def cast_checked(x: Tensor, dtype: np.dtype, call: Call) -> Tensor:
    """Convert as Cast does, requiring float values to be in range of an integer ``dtype``."""
    if is_integer(dtype) and is_float(x.dtype):
        low, high = limits(dtype)
        # ONNX defines this rounding in its page on 4-bit types, not in the text of Cast.
        rounding: Rounding = "half_even" if bit_width(dtype) == 4 else "toward_zero"
        rounded = ops.round_whole(convert_dtype(x, get_working_type(x.dtype)), rounding=rounding)
        conditions = ops.greater_equal(rounded, float(low)), ops.greater(float(high + 1), rounded)
        call.require(ops.bitwise_and(*conditions), f"a float cast to {dtype.name} must be in range")
        return ops.cast(x, dtype=dtype, rounding=rounding)
    return convert_dtype(x, dtype)


def _cast_with_saturation(x: Tensor, dtype: np.dtype, saturate: int, call: Call) -> Tensor:
    if x.dtype != dtype and is_float(dtype) and bit_width(dtype) == 8 and saturate:
        x = ops.clamp(convert_dtype(x, F64 if x.dtype == F64 else F32), *limits(dtype))
    return cast_checked(x, dtype, call)


# round_mode applies only to an unsupported type.
@register_lowering("Cast", "cast clamp", _CAST_NOTE)
def lower_cast(
    x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "", call: Call
) -> Tensor:
    return _cast_with_saturation(x, get_dtype(to), saturate, call)


@register_lowering("CastLike", "cast clamp", _CAST_NOTE)
def lower_cast_like(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "", call: Call
) -> Tensor:
    return _cast_with_saturation(x, like.dtype, saturate, call)


def _get_parameter_layout(
    x: Tensor, scale: Tensor, axis: int | None, block_size: int
) -> dict[str, int | None]:
    if block_size < 0:
        raise JaxrefError(f"block_size={block_size} is negative")
    if math.prod(scale.shape) == 1:
        return {"axis": None, "group": None}
    return {
        "axis": None if axis is None else normalize_axis(axis, x.ndim),
        "group": block_size or None,
    }


@register_lowering(
    "QuantizeLinear",
    "quantize divide",
    "A division in 16 bits is rounded to that type. An fp8 zero point must be 0.",
)
def lower_quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    call: Call,
) -> Tensor:
    dtype = np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    if output_dtype and zero_point is not None and get_dtype(output_dtype) != dtype:
        raise JaxrefError(f"output_dtype is not the zero point's type, {dtype.name}")
    dtype = get_dtype(output_dtype) if output_dtype else dtype
    working_dtype = get_dtype(precision) if precision else scale.dtype
    if not is_float(working_dtype):
        raise UnsupportedError(f"dividing in {working_dtype.name} is not supported")
    layout: dict = _get_parameter_layout(x, scale, axis, block_size)
    x, scale = convert_dtype(x, working_dtype), convert_dtype(scale, working_dtype)
    if zero_point is not None and is_float(dtype):
        rule = "an fp8 zero point other than 0 is not supported"
        call.require(ops.equal(zero_point, 0.0), rule, UnsupportedError)
        zero_point = None
    divisor: Operand = scale
    if bit_width(working_dtype) < 32:
        broadcast_scale = ops.dequantize(np.ones(x.shape, np.int8), scale, **layout)
        x, divisor = ops.divide(x, broadcast_scale), 1.0
    zero = 0 if zero_point is None else zero_point
    return ops.quantize(x, divisor, zero, dtype=dtype, saturating=bool(saturate), **layout)


@register_lowering("DequantizeLinear", "dequantize")
def lower_dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = get_dtype(output_dtype) if output_dtype else scale.dtype
    if not is_float(dtype):
        raise JaxrefError(f"the result must have a float type, got {dtype.name}")
    layout: dict = _get_parameter_layout(x, scale, axis, block_size)
    return ops.dequantize(x, scale, 0 if zero_point is None else zero_point, dtype=dtype, **layout)


@register_lowering(
    "DynamicQuantizeLinear",
    "reduce_min reduce_max minimum maximum subtract divide negate equal select quantize",
    "An input of all zeros has the scale 1.",
)
def lower_dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    low, high = ops.minimum(ops.reduce_min(x), 0.0), ops.maximum(ops.reduce_max(x), 0.0)
    value_range = ops.subtract(high, low)
    scale = ops.select(ops.equal(value_range, 0.0), 1.0, ops.divide(value_range, 255.0))
    zero_point = ops.quantize(ops.negate(low), scale, dtype="uint8")
    return [ops.quantize(x, scale, zero_point, dtype="uint8"), scale, zero_point]


def requantize_sums(
    sums: Tensor, scales: tuple[Tensor, Tensor], scale: Tensor, zero_point: Tensor
) -> Tensor:
    """Quantize integer ``sums``. The operands' ``scales`` broadcast against ``sums``."""
    sum_scale = ops.multiply(*(convert_dtype(each, F32) for each in scales))
    dequantized = ops.multiply(convert_dtype(sums, F32), sum_scale)
    return ops.quantize(
        dequantized,
        reshape_tensor(convert_dtype(scale, F32), ()),
        reshape_tensor(zero_point, ()),
        dtype=zero_point.dtype,
    )
