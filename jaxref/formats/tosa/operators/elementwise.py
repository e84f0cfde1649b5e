"""Activations, elementwise operators and comparisons."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.errors import UnpredictableError, add_error_context
from jaxref.formats.tosa.call import Call, Check, Lowering
from jaxref.formats.tosa.elements import RANGES, unpack_elements
from jaxref.formats.tosa.signature import FLOATS, INTEGERS, Kind, expand_types
from jaxref.formats.tosa.value import Value, combine_conditions, fits_type, is_in_range
from jaxref.tensors import bit_width


def check_same_shape(call: Call) -> None:
    """Check that the result is declared with the shape of the first operand."""
    call.check_output_shape(call.inputs[0].shape, "WrongOutputShape")


def _check_broadcast(call: Call) -> None:
    shapes = [x.shape for x in call.inputs[: 2 if call.kind == "MUL" else None]]
    shapes_text = " and ".join(str(list(shape)) for shape in shapes)
    ranks = {len(shape) for shape in (*shapes, call.output.shape)}
    cause = f"the ranks of {shapes_text}, and of the output {list(call.output.shape)}, differ"
    call.check_error_if(len(ranks) > 1, "RankMismatch", cause)
    call.raise_violations()
    extents = list(zip(*shapes, strict=True))
    has_conflict = any(len({*axis} - {1}) > 1 for axis in extents)
    call.check_error_if(has_conflict, "BroadcastShapesMismatch", f"{shapes_text} do not broadcast")
    call.raise_violations()
    call.check_output_shape([max(axis) for axis in extents], "DimensionMismatch")


def _create_lowering(function: Callable[..., Any], **attributes: Any) -> Lowering:
    return lambda call: function(*(x.symbol for x in call.inputs), **attributes)


def _evaluate_at_bounds(function: Callable[..., int], *operands: Value) -> list[int]:
    """Evaluate ``function`` at its operands' bounds, which gives its range if it is monotonic."""
    return list(itertools.starmap(function, itertools.product(*(x.bounds for x in operands))))


def is_sum_exact(a: Any, b: Any, total: Any) -> Array:
    """Return where ``total = a + b`` did not wrap: there it has the sign of ``a`` or ``b``."""
    flipped = ops.bitwise_and(ops.bitwise_xor(a, total), ops.bitwise_xor(b, total))
    return ops.greater_equal(flipped, 0)


def _lower_add_or_subtract(call: Call) -> Any:
    (a, b), is_add = call.inputs, call.kind == "ADD"
    y = (ops.add if is_add else ops.subtract)(a.symbol, b.symbol)
    if not a.is_integer:
        return y
    bounds = _evaluate_at_bounds(int.__add__ if is_add else int.__sub__, a, b)
    if not fits_type(bounds, "i32"):
        first, total = (a.symbol, y) if is_add else (y, a.symbol)
        call.require(is_sum_exact(first, b.symbol, total), "the result overflows i32")
    return call.create_result(y, bounds)


def _lower_multiply(call: Call) -> Any:
    a, b, shift = call.inputs
    if a.element == "i32":
        call.require(is_in_range(shift, 0, 63), "shift is outside 0..63")
    else:
        call.require(is_in_range(shift, 0, 0), f"shift is not 0, and the inputs are {a.element}")
    if not a.is_integer:
        return ops.multiply(a.symbol, b.symbol)
    bounds = _evaluate_at_bounds(int.__mul__, a, b)
    if a.element != "i32" or shift.high <= 0:
        y = ops.multiply(a.cast("int32"), b.cast("int32"))
        return call.create_result(y, bounds if fits_type(bounds, "i32") else ())
    count, min_shift = shift.get_scalar(), max(shift.low, 0)
    y = ops.multiply_shift(a.symbol, b.symbol, count)
    bounds = [(bound + (1 << min_shift >> 1)) >> min_shift for bound in bounds] + [0] * (
        shift.constant_values is None
    )
    if not fits_type(bounds, "i32"):
        wide = ops.shift_right(ops.multiply(a.cast("int64"), b.cast("int64")), count, nearest=True)
        exact = ops.equal(wide, ops.cast(y, dtype="int64"))
        may_wrap = exact if min_shift else ops.bitwise_or(exact, ops.equal(count, 0))
        call.require(may_wrap, "the shifted product overflows i32")
    return call.create_result(y, bounds if min_shift else ())


def _lower_divide(call: Call) -> Any:
    a, b = call.inputs
    if b.low <= 0 <= b.high:
        call.require(ops.bitwise_not(ops.equal(b.symbol, 0)), "division by zero")
    if a.low == -(2**31) and b.low <= -1 <= b.high:
        overflows = ops.bitwise_and(ops.equal(a.symbol, a.low), ops.equal(b.symbol, -1))
        call.require(ops.bitwise_not(overflows), "-2**31 / -1 overflows i32")
    return call.create_result(ops.divide(a.symbol, b.symbol), (*a.bounds, -a.low, -a.high))


def _lower_power(call: Call) -> Any:
    # Compare in float64, where the subnormals of the operands are not flushed to zero.
    a, b = (x.cast("float64") for x in call.inputs)
    finite = [ops.greater(math.inf, ops.absolute(x)) for x in (a, b)]
    call.require(combine_conditions(*finite), "an operand is NaN or infinite")
    call.require(ops.greater_equal(a, 0), "the base is negative")
    positive = ops.bitwise_or(ops.greater(a, 0), ops.greater(b, 0))
    call.require(positive, "the base is 0 and the exponent is not positive")
    return ops.power(*(x.symbol for x in call.inputs))


def _create_extremum_lowering(
    function: Callable[..., Any], integer_function: Callable[..., int]
) -> Lowering:
    def lower(call: Call) -> Value:
        a, b = call.inputs
        return call.create_result(
            function(a.symbol, b.symbol, nan=call.nan), _evaluate_at_bounds(integer_function, a, b)
        )

    return lower


def _lower_shift(call: Call) -> Value:
    x, count = call.inputs
    max_shift = bit_width(call.dtype) - 1
    call.require(is_in_range(count, 0, max_shift), f"a shift is outside 0..{max_shift}")
    pairs = list(
        itertools.product(x.bounds, [min(max(bound, 0), max_shift) for bound in count.bounds])
    )
    if call.kind == "LOGICAL_LEFT_SHIFT":
        bounds = [bound << amount for bound, amount in pairs]
        y = ops.shift_left(x.symbol, count.symbol)
        return call.create_result(y, bounds if fits_type(bounds, x.element) else ())
    nearest = call.attributes.round
    bounds = [(bound + nearest * (1 << amount >> 1)) >> amount for bound, amount in pairs]
    if call.kind == "LOGICAL_RIGHT_SHIFT":
        y = ops.shift_right_logical(x.symbol, count.symbol)
        return call.create_result(y, bounds if x.low >= 0 else ())
    return call.create_result(ops.shift_right(x.symbol, count.symbol, nearest=nearest), bounds)


def _lower_table(call: Call) -> Value:
    x, table = call.inputs
    length, scale = (256, 1) if x.element == "i8" else (513, 128)
    if table.shape != (length,):
        raise UnpredictableError(f"the result is unpredictable: {table} needs {length} entries")
    steps_fit = table.constant_values is not None and fits_type(
        np.diff(table.constant_values.astype(int)).tolist(), "i16"
    )
    if x.element == "i16" and not steps_fit:
        entries = table.cast("int32")
        low, high = (ops.strided_slice(entries, starts=[i], stops=[512 + i]) for i in (0, 1))
        steps = ops.gather(high - low, ops.shift_right(x.cast("int32"), 7) + 256)
        call.require(
            is_in_range(Value.from_symbol(steps, "i32"), *RANGES["i16"]),
            "a table step overflows i16",
        )
    return call.create_result(
        ops.lookup(x.symbol, table.symbol), [bound * scale for bound in table.bounds]
    )


def _read_clamp_limits(call: Call) -> list[Any]:
    limits = []
    for name in ("min_val", "max_val"):
        with add_error_context(name):
            limits.append(unpack_elements(getattr(call.attributes, name), call.output.element, ()))
    return limits


def _check_clamp(call: Call) -> None:
    low, high = (float(limit) for limit in _read_clamp_limits(call))
    call.check_error_if(high < low, "MaxSmallerMin", f"max_val {high:g} is below min_val {low:g}")
    call.check_error_if(math.isnan(low) or math.isnan(high), "ClampLimitNaN", "a limit is NaN")
    check_same_shape(call)


def _lower_clamp(call: Call) -> Value:
    [x], (low, high) = call.inputs, (limit.item() for limit in _read_clamp_limits(call))
    bounds = [min(max(bound, low), high) for bound in x.bounds] if x.is_integer else ()
    return call.create_result(ops.clamp(x.symbol, low, high, nan=call.nan), bounds)


def _check_negate(call: Call) -> None:
    call.check_zero_point(call.inputs[1], "input")
    call.check_zero_point(call.inputs[2], "output")
    check_same_shape(call)


def _require_negatable(call: Call) -> None:
    if call.inputs[0].element == "i32":
        call.require(is_in_range(call.inputs[0], 1 - 2**31, 2**31), "-(-2**31) overflows i32")


def _lower_negate(call: Call) -> Value:
    x, *zero_points = call.inputs
    _require_negatable(call)
    if x.element not in ("i8", "i16"):
        return call.create_result(ops.negate(x.symbol), (-x.low, -x.high))
    y = ops.negate(x.cast("int32"))
    for zero_point in zero_points:
        y += (
            ops.reshape(zero_point.cast("int32"), shape=())
            if zero_point.constant_values is None
            else zero_point.get_scalar()
        )
    return call.create_result(ops.cast(ops.clamp(y, *RANGES[x.element]), dtype=call.dtype))


def _lower_absolute(call: Call) -> Value:
    [x] = call.inputs
    _require_negatable(call)
    return call.create_result(ops.absolute(x.symbol), (0, abs(x.low), abs(x.high)))


def _lower_count_leading_zeros(call: Call) -> Value:
    [x] = call.inputs
    bounds = [32 - bound.bit_length() for bound in x.bounds] if x.low >= 0 else (0, 32)
    return call.create_result(ops.count_leading_zeros(x.symbol), bounds)


def _lower_select(call: Call) -> Value:
    condition, a, b = call.inputs
    return call.create_result(
        ops.select(condition.symbol, a.symbol, b.symbol), (*a.bounds, *b.bounds)
    )


def _declare_elementwise(
    signature: str, check: Check, elements: str, lower: Lowering, attributes: str = ""
) -> Kind:
    return Kind(signature, expand_types(elements), lower, check, attributes, "same")


_declare_unary = functools.partial(_declare_elementwise, "input T -> output T", check_same_shape)
_declare_binary = functools.partial(
    _declare_elementwise, "input1 T, input2 T -> output T", _check_broadcast
)
_NUMBERS = f"i32 {FLOATS}"
_declare_comparison = functools.partial(
    _declare_elementwise, "input1 T, input2 T -> output bool", _check_broadcast, _NUMBERS
)

KINDS = {
    "CLAMP": _declare_elementwise(
        "input T -> output T", _check_clamp, f"i8 i16 {FLOATS}", _lower_clamp, "nan_mode"
    ),
    "ERF": _declare_unary(FLOATS, _create_lowering(ops.erf)),
    "SIGMOID": _declare_unary(FLOATS, _create_lowering(ops.sigmoid)),
    "TANH": _declare_unary(FLOATS, _create_lowering(ops.tanh)),
    "ADD": _declare_binary(_NUMBERS, _lower_add_or_subtract),
    "ARITHMETIC_RIGHT_SHIFT": _declare_binary(INTEGERS, _lower_shift),
    "BITWISE_AND": _declare_binary(INTEGERS, _create_lowering(ops.bitwise_and)),
    "BITWISE_OR": _declare_binary(INTEGERS, _create_lowering(ops.bitwise_or)),
    "BITWISE_XOR": _declare_binary(INTEGERS, _create_lowering(ops.bitwise_xor)),
    "INTDIV": _declare_binary("i32", _lower_divide),
    "LOGICAL_AND": _declare_binary("bool", _create_lowering(ops.bitwise_and)),
    "LOGICAL_LEFT_SHIFT": _declare_binary(INTEGERS, _lower_shift),
    "LOGICAL_RIGHT_SHIFT": _declare_binary(INTEGERS, _lower_shift),
    "LOGICAL_OR": _declare_binary("bool", _create_lowering(ops.bitwise_or)),
    "LOGICAL_XOR": _declare_binary("bool", _create_lowering(ops.bitwise_xor)),
    "MAXIMUM": _declare_binary(_NUMBERS, _create_extremum_lowering(ops.maximum, max), "nan_mode"),
    "MINIMUM": _declare_binary(_NUMBERS, _create_extremum_lowering(ops.minimum, min), "nan_mode"),
    "MUL": Kind(
        "input1 T, input2 T, shift i8 [1] -> output O",
        expand_types(INTEGERS, "{} i32") + expand_types(FLOATS, "{} {}"),
        _lower_multiply,
        _check_broadcast,
        layout="same",
    ),
    "POW": _declare_binary(FLOATS, _lower_power),
    "SUB": _declare_binary(_NUMBERS, _lower_add_or_subtract),
    "TABLE": Kind(
        "input T, table T 1 -> output O",
        ["i8 i8", "i16 i32"],
        _lower_table,
        check_same_shape,
        layout="same",
    ),
    "ABS": _declare_unary(_NUMBERS, _lower_absolute),
    "BITWISE_NOT": _declare_unary(INTEGERS, _create_lowering(ops.bitwise_not)),
    "CEIL": _declare_unary(FLOATS, _create_lowering(ops.round_whole, rounding="up")),
    "CLZ": _declare_unary("i32", _lower_count_leading_zeros),
    "COS": _declare_unary(FLOATS, _create_lowering(ops.cos)),
    "EXP": _declare_unary(FLOATS, _create_lowering(ops.exp)),
    "FLOOR": _declare_unary(FLOATS, _create_lowering(ops.round_whole, rounding="down")),
    "LOG": _declare_unary(FLOATS, _create_lowering(ops.log)),
    "LOGICAL_NOT": _declare_unary("bool", _create_lowering(ops.bitwise_not)),
    "NEGATE": _declare_elementwise(
        "input T, input_zp T [1], output_zp T [1] -> output T",
        _check_negate,
        f"{INTEGERS} {FLOATS}",
        _lower_negate,
    ),
    "RECIPROCAL": _declare_unary(FLOATS, _create_lowering(ops.reciprocal)),
    "RSQRT": _declare_unary(FLOATS, _create_lowering(ops.rsqrt)),
    "SIN": _declare_unary(FLOATS, _create_lowering(ops.sin)),
    "SELECT": _declare_elementwise(
        "condition bool, input1 T, input2 T -> output T",
        _check_broadcast,
        f"bool {INTEGERS} {FLOATS}",
        _lower_select,
    ),
    "EQUAL": _declare_comparison(_create_lowering(ops.equal)),
    "GREATER": _declare_comparison(_create_lowering(ops.greater)),
    "GREATER_EQUAL": _declare_comparison(_create_lowering(ops.greater_equal)),
}
