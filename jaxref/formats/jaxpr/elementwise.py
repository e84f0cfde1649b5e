"""Elementwise primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxref import ops
from jaxref.errors import UnsupportedError
from jaxref.formats.jaxpr.table import Equation, broadcast, convert, lowers
from jaxref.ops.backward import cast_to_working
from jaxref.ops.core.rounding import Tensor
from jaxref.tensors import get_element_type, is_float

_SAME_NAMES = (
    "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p rsqrt sign sin sinh sqrt"
    " tan tanh shift_left shift_right_logical"
)


def _compute_erfc(x: Tensor) -> Tensor:
    return convert(ops.subtract(1.0, ops.erf(cast_to_working(x))), x.dtype)


def _compute_logistic(x: Tensor) -> Tensor:
    # JAX rounds each of these steps to the type of x, and ops.sigmoid only its result.
    is_narrow = x.dtype.itemsize < 4
    return ops.divide(1.0, ops.add(1.0, ops.exp(ops.negate(x)))) if is_narrow else ops.sigmoid(x)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in _SAME_NAMES.split()},
    "abs": ops.absolute,
    "add": ops.add,
    "add_any": ops.add,
    "and": ops.bitwise_and,
    "ceil": lambda x: ops.round_whole(x, rounding="up"),
    "clamp": lambda low, x, high: ops.clamp(x, low, high),
    "clz": ops.count_leading_zeros,
    "div": ops.divide,
    "eq": ops.equal,
    "erfc": _compute_erfc,
    "exp2": lambda x: ops.exp(ops.multiply(x, math.log(2))),
    "floor": lambda x: ops.round_whole(x, rounding="down"),
    "ge": ops.greater_equal,
    "gt": ops.greater,
    "is_finite": lambda x: ops.greater(math.inf, ops.absolute(x)),
    "le": lambda a, b: ops.greater_equal(b, a),
    "logistic": _compute_logistic,
    "lt": lambda a, b: ops.greater(b, a),
    "max": ops.maximum,
    "min": ops.minimum,
    "mul": ops.multiply,
    "ne": lambda a, b: ops.bitwise_not(ops.equal(a, b)),
    "neg": ops.negate,
    "not": ops.bitwise_not,
    "or": ops.bitwise_or,
    "pow": ops.power,
    "rem": ops.remainder,
    "shift_right_arithmetic": ops.shift_right,
    "square": lambda x: ops.multiply(x, x),
    "sub": ops.subtract,
    "xor": ops.bitwise_xor,
}
# Known numbers are folded where that is exact, as in the `count - ddof` of jnp.var.
_FOLDED_FUNCTIONS = {
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "sub": np.subtract,
}


@lowers(*_FUNCTIONS)
def _lower_function(equation: Equation, *operands: Tensor, out_dtype: Any = None) -> Tensor:
    if (folded := _fold_scalars(equation, operands)) is not None:
        return folded
    if out_dtype is not None or equation.primitive == "pow":
        operands = tuple(convert(x, equation.dtype) for x in operands)
    result = _FUNCTIONS[equation.primitive](*_inline_scalars(equation, operands))
    return broadcast(result, equation.shape)


def _fold_scalars(equation: Equation, operands: tuple[Tensor, ...]) -> Tensor | None:
    scalars = list(map(equation.constants.get_scalar, operands))
    if None in scalars or equation.primitive not in _FOLDED_FUNCTIONS:
        return None
    if any(x.dtype.itemsize == 8 for x in operands):
        return None
    with np.errstate(all="ignore"):
        value = _FOLDED_FUNCTIONS[equation.primitive](*map(np.float64, scalars))
        is_exact = value.astype(equation.dtype).item() == value
    return (
        equation.constants.add_filled(value, equation.shape, equation.dtype) if is_exact else None
    )


def _inline_scalars(equation: Equation, operands: tuple[Tensor, ...]) -> list[Any]:
    """Replace known numbers by Python numbers, but keep one tensor, which gives the type."""
    scalars = list(map(equation.constants.get_scalar, operands))
    if None not in scalars:
        scalars[0] = None
    return [x if scalar is None else scalar for x, scalar in zip(operands, scalars, strict=True)]


@lowers("select_n")
def _lower_select(equation: Equation, index: Tensor, *cases: Tensor) -> Tensor:
    if (known_index := equation.constants.get_scalar(index)) is not None:
        return cases[int(known_index)]
    result = cases[0]
    for case_index, case in enumerate(cases[1:], 1):
        condition = index if index.dtype == np.bool_ else ops.equal(index, case_index)
        result = ops.select(condition, *_inline_scalars(equation, (case, result)))
    return broadcast(result, equation.shape)


@lowers("integer_pow")
def _lower_integer_power(equation: Equation, x: Tensor, *, y: int) -> Tensor:
    """Multiply by repeated squaring, as JAX does, with a rounding for each product."""
    if y == 0:
        return equation.constants.add_filled(1, equation.shape, equation.dtype)
    if y < 0:
        return ops.divide(1.0, _lower_integer_power(equation, x, y=-y))
    if y > 3 and x.dtype.itemsize >= 4:
        return ops.power(x, y)
    result = x
    for _ in range(y - 1):
        result = ops.multiply(result, x)
    return result


@lowers("round")
def _lower_round(_equation: Equation, x: Tensor, *, rounding_method: Any) -> Tensor:
    is_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return ops.round_whole(x, rounding="half_even" if is_even else "half_away")


@lowers("convert_element_type")
def _lower_conversion(equation: Equation, x: Tensor, *, new_dtype: np.dtype) -> Tensor:
    truncates = is_float(x.dtype) and not is_float(new_dtype) and new_dtype != np.bool_
    if truncates:
        return ops.cast(x, dtype=new_dtype, rounding="toward_zero")
    if (scalar := equation.constants.get_scalar(x)) is not None:
        return equation.constants.add_filled(scalar, equation.shape, new_dtype)
    return convert(x, new_dtype)


@lowers("reduce_precision")
def _lower_reduce_precision(
    _equation: Equation, x: Tensor, *, exponent_bits: int, mantissa_bits: int
) -> Tensor:
    element_type = get_element_type(x.dtype)
    if exponent_bits < element_type.bits - element_type.fraction_bits - 1:
        raise UnsupportedError(f"exponent_bits={exponent_bits} narrows the range; use astype")
    is_exact = mantissa_bits >= element_type.fraction_bits
    return x if is_exact else ops.round_fraction(x, bits=mantissa_bits)


@lowers("stop_gradient")
def _lower_stop_gradient(equation: Equation, x: Tensor) -> Tensor:
    if not is_float(x.dtype) or equation.constants.get_scalar(x) is not None:
        return x
    return ops.straight_through(x, equation.constants.add_filled(0, x.shape, x.dtype))


@lowers("copy", "copy_p", "device_put", "name", "optimization_barrier", "sharding_constraint")
def _lower_copy(_equation: Equation, *operands: Tensor, **_placement: Any) -> tuple[Tensor, ...]:
    return operands
