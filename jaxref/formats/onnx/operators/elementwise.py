"""Arithmetic, logic and activations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.operators.quantization import cast_checked
from jaxref.formats.onnx.table import (
    Call,
    Static,
    compute_in_float,
    convert_dtype,
    look_up_attribute,
    register_lowering,
    reshape_tensor,
    to_list,
)
from jaxref.ops import trigonometry
from jaxref.ops.core.rounding import F32, F64, Operand, Tensor, get_working_type, is_tensor
from jaxref.tensors import bit_width, is_float, limits

_DIRECT_MAPPINGS: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.absolute,
    "Acos": trigonometry.acos,
    "Acosh": trigonometry.acosh,
    "Add": ops.add,
    "And": ops.bitwise_and,
    "Asin": trigonometry.asin,
    "Asinh": trigonometry.asinh,
    "Atan": trigonometry.atan,
    "Atanh": trigonometry.atanh,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_not,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Cos": ops.cos,
    "Cosh": trigonometry.cosh,
    "Elu": ops.elu,
    "Equal": ops.equal,
    "Exp": ops.exp,
    "Expm1": trigonometry.expm1,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "HardSigmoid": ops.hard_sigmoid,
    "HardSwish": ops.hard_swish,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": ops.mish,
    "Mul": ops.multiply,
    "Neg": ops.negate,
    "Not": ops.bitwise_not,
    "Or": ops.bitwise_or,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round_whole,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": trigonometry.sinh,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tan": trigonometry.tan,
    "Tanh": ops.tanh,
    "Where": ops.select,
    "Xor": ops.bitwise_xor,
}

for _name, _operator in _DIRECT_MAPPINGS.items():
    register_lowering(_name, _operator.__name__)(_operator)

register_lowering("Ceil", "round_whole")(lambda x: ops.round_whole(x, rounding="up"))
register_lowering("Floor", "round_whole")(lambda x: ops.round_whole(x, rounding="down"))
register_lowering("Less", "greater")(lambda a, b: ops.greater(b, a))
register_lowering("LessOrEqual", "greater_equal")(lambda a, b: ops.greater_equal(b, a))
register_lowering("LeakyRelu", "leaky_relu")(lambda x, *, alpha: ops.leaky_relu(x, alpha))
register_lowering("Max", "maximum")(lambda *inputs: functools.reduce(ops.maximum, inputs))
register_lowering("Min", "minimum")(lambda *inputs: functools.reduce(ops.minimum, inputs))


@register_lowering("Erf", "erf")
def lower_erf(x: Tensor) -> Tensor:
    if not is_float(x.dtype):
        raise UnsupportedError(f"ONNX does not specify how the result is rounded to {x.dtype.name}")
    return ops.erf(x)


@register_lowering("PRelu", "leaky_relu")
def lower_prelu(x: Tensor, slope: Tensor) -> Tensor:
    if np.broadcast_shapes(x.shape, slope.shape) != x.shape:
        raise JaxrefError(f"the slope {list(slope.shape)} does not broadcast to {list(x.shape)}")
    return ops.leaky_relu(x, slope)


@register_lowering("Sum", "add")
@compute_in_float
def lower_sum(*inputs: Tensor) -> Tensor:
    return functools.reduce(ops.add, inputs)


@register_lowering("Mean", "add divide")
@compute_in_float
def lower_mean(*inputs: Tensor) -> Tensor:
    return ops.divide(lower_sum(*inputs), float(len(inputs)))


def _require_nonzero_divisor(b: Tensor, call: Call) -> None:
    if not is_float(b.dtype):
        call.require(ops.bitwise_not(ops.equal(b, 0)), "an integer divisor must not be 0")


@register_lowering("Div", "divide", "An integer divisor of 0 is unpredictable.")
def lower_div(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    _require_nonzero_divisor(b, call)
    return ops.divide(a, b)


@register_lowering("Mod", "remainder", "An integer divisor of 0 is unpredictable.")
def lower_mod(a: Tensor, b: Tensor, *, fmod: int, call: Call) -> Tensor:
    _require_nonzero_divisor(b, call)
    return ops.remainder(a, b, floored=look_up_attribute("fmod", fmod, {0: True, 1: False}))


@register_lowering(
    "Pow",
    "power bitwise_and greater select negate",
    "An integer to a negative integer power is unpredictable.",
)
def lower_pow(base: Tensor, exponent: Tensor, *, call: Call) -> Tensor:
    working_dtype: np.dtype
    if not is_float(base.dtype) and not is_float(exponent.dtype):
        call.require(ops.greater_equal(exponent, 0), "an integer's exponent must not be negative")
        working_dtype = np.dtype(np.int64)
    elif base.dtype == exponent.dtype:
        working_dtype = base.dtype
    else:
        working_dtype = (
            F32 if is_float(base.dtype) and F64 not in (base.dtype, exponent.dtype) else F64
        )
    y = ops.power(convert_dtype(base, working_dtype), convert_dtype(exponent, working_dtype))
    if is_float(working_dtype) and not is_float(exponent.dtype) and bit_width(exponent.dtype) >= 32:
        # A large odd exponent is even as a float, which loses the sign of a negative base.
        is_odd = ops.greater(ops.bitwise_and(exponent, 1), 0)
        has_wrong_sign = ops.bitwise_and(ops.greater(0.0, base), ops.greater(y, 0.0))
        y = ops.select(ops.bitwise_and(is_odd, has_wrong_sign), ops.negate(y), y)
    return cast_checked(y, base.dtype, call)


@register_lowering("BitShift", "shift_left shift_right")
def lower_bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    shifts: dict[str, Any] = {"LEFT": ops.shift_left, "RIGHT": ops.shift_right}
    return look_up_attribute("direction", direction, shifts)(x, count)


@register_lowering("IsNaN", "greater_equal bitwise_not")
def lower_is_nan(x: Tensor) -> Tensor:
    # x != x would compare two close values, which is uncertain wherever x has an error.
    return ops.bitwise_not(
        ops.greater_equal(convert_dtype(x, _get_dtype_with_infinity(x)), -np.inf)
    )


@register_lowering("IsInf", "equal bitwise_or")
def lower_is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = convert_dtype(x, _get_dtype_with_infinity(x))
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return ops.bitwise_or(ops.equal(x, low), ops.equal(x, high))


def _get_dtype_with_infinity(x: Tensor) -> np.dtype:
    return F32 if x.dtype.itemsize == 1 else x.dtype


@register_lowering("Clip", "clamp", "An omitted limit is the type's most extreme finite value.")
def lower_clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    def get_limit(limit: Operand | None, default: float) -> Tensor:
        if is_tensor(limit):
            return reshape_tensor(limit, ())
        with np.errstate(over="ignore"):
            return np.array(default if limit is None else limit, x.dtype)

    lowest, highest = limits(x.dtype)
    return ops.clamp(x, get_limit(min, lowest), get_limit(max, highest))


@register_lowering("Gelu", "gelu")
def lower_gelu(x: Tensor, *, approximate: str) -> Tensor:
    forms: dict[str, Any] = {"none": "erf", "tanh": "tanh"}
    return ops.gelu(x, form=look_up_attribute("approximate", approximate, forms))


@register_lowering("Swish", "silu sigmoid multiply")
@compute_in_float
def lower_swish(x: Tensor, *, alpha: float) -> Tensor:
    return ops.silu(x) if alpha == 1 else ops.multiply(x, ops.sigmoid(ops.multiply(x, alpha)))


def _validate_same_shape(gate: Tensor, x: Tensor) -> None:
    if gate.shape != x.shape:
        raise JaxrefError(f"A {list(gate.shape)} and B {list(x.shape)} must have equal shapes")


@register_lowering("GeGLU", "gelu multiply")
@compute_in_float
def lower_geglu(gate: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    _validate_same_shape(gate, x)
    return ops.multiply(lower_gelu(gate, approximate=approximate), x)


@register_lowering("SwiGLU", "silu sigmoid multiply")
def lower_swiglu(gate: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    _validate_same_shape(gate, x)
    return ops.multiply(lower_swish(gate, alpha=alpha), x)


@register_lowering("Selu", "elu multiply")
@compute_in_float
def lower_selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return ops.multiply(ops.elu(x, alpha=alpha), gamma)


@register_lowering("Celu", "divide elu multiply expm1 greater select")
@compute_in_float
def lower_celu(x: Tensor, *, alpha: float) -> Tensor:
    if not alpha:
        raise JaxrefError("alpha must not be 0")
    scaled = ops.divide(x, alpha)
    if alpha > 0:
        return ops.multiply(ops.elu(scaled), alpha)
    return ops.select(ops.greater(x, 0.0), x, ops.multiply(ops.expm1(scaled), alpha))


@register_lowering("Softsign", "absolute add divide")
@compute_in_float
def lower_softsign(x: Tensor) -> Tensor:
    return ops.divide(x, ops.add(ops.absolute(x), 1.0))


@register_lowering("ThresholdedRelu", "greater select")
@compute_in_float
def lower_thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.select(ops.greater(x, alpha), x, 0.0)


@register_lowering("Shrink", "greater select add subtract")
def lower_shrink(x: Tensor, *, bias: float, lambd: float, call: Call) -> Tensor:
    float_x = convert_dtype(x, get_working_type(x.dtype) if is_float(x.dtype) else F64)
    # float64 would round a 64-bit integer.
    is_exact = not is_float(x.dtype) and bias.is_integer() and 0 <= bias <= limits(x.dtype)[1]
    values, offset = (x, np.array(int(bias), x.dtype)) if is_exact else (float_x, bias)
    y = ops.select(ops.greater(float_x, lambd), ops.subtract(values, offset), 0)
    y = ops.select(ops.greater(-lambd, float_x), ops.add(values, offset), y)
    return cast_checked(y, x.dtype, call)


@register_lowering(
    "Dropout", "identity", "Training with a ratio above 0 is random, and is unsupported."
)
def lower_dropout(
    x: Tensor, ratio: Static = None, training: Static = None, *, seed: int = 0, call: Call
) -> list[Tensor]:
    if any(to_list(training)) and any(to_list(ratio) or [0.5]):
        raise UnsupportedError("the result is random in training mode")
    # The mask had the data's type before opset 10.
    return [x, np.broadcast_to(np.ones((), bool if call.version >= 10 else x.dtype), x.shape)]
