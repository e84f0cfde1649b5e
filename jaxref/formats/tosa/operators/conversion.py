"""RESIZE, CAST and RESCALE."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import UnsupportedError
from jaxref.formats.tosa.call import Call
from jaxref.formats.tosa.elements import RANGES
from jaxref.formats.tosa.operators.elementwise import check_same_shape
from jaxref.formats.tosa.operators.windows import split_pairs
from jaxref.formats.tosa.signature import FLOATS, FP8, INTEGERS, Kind, expand_types
from jaxref.formats.tosa.value import Value, combine_conditions, fits_type, is_in_range
from jaxref.tensors import limits


def _check_resize(call: Call) -> None:
    x, declared, mode = call.inputs[0], call.output.shape, call.attributes.mode
    scale, offsets, borders = (operand.entries for operand in call.inputs[1:])
    lengths = len(scale), len(offsets), len(borders)
    cause = f"scale, offset and border need 4, 2 and 2 entries, not {lengths}"
    call.check_error_if(lengths != (4, 2, 2), "WrongInputShape", cause)
    is_widened = call.output.element != x.element
    cause = f"{mode} does not convert {x.element} to {call.output.element}"
    call.check_error_if(x.is_integer and is_widened != (mode == "BILINEAR"), "WrongType", cause)
    cause = f"the input {x} and the output {call.output} differ in "
    call.check_error_if(declared[0] != x.shape[0], "BatchMismatch", cause + "batch")
    call.check_error_if(declared[3] != x.shape[3], "ChannelMismatch", cause + "channels")
    max_extent = max(*x.shape[1:3], *declared[1:3])
    call.check_error_if(
        max_extent >= 16384, "MaxDimExceeded", f"an extent of {max_extent} is not below 16384"
    )
    cause = f"scale {list(scale)} is not positive"
    call.check_error_if(min(scale, default=1) < 1, "ScaleSmallerEqualZero", cause)
    call.raise_violations()
    axes = list(zip(x.shape[1:3], split_pairs(scale), offsets, borders, strict=True))
    for _, (n, d), offset, border in axes:
        call.check_error_if(n > 2048, "ScaleNLargerMax", f"the numerator {n} is above 2048")
        call.check_error_if(d >= 16 * n, "ScaleDLargerMax", f"the scale {n}/{d} is not above 1/16")
        call.check_error_if(offset < -n, "OffsetSmallerMin", f"offset {offset} is below {-n}")
        call.check_error_if(
            offset >= 16 * n, "OffsetLargerEqualMax", f"offset {offset} is not below {16 * n}"
        )
        call.check_error_if(
            border < -16 * n, "BorderSmallerMin", f"border {border} is below {-16 * n}"
        )
        call.check_error_if(
            border >= n, "BorderLargerEqualMax", f"border {border} is not below {n}"
        )
        call.check_limit("scale", "the scale", n / d)
    call.raise_violations()
    sizes = []
    for size, (n, d), offset, border in axes:
        scaled_extent = (size - 1) * n - offset + border
        call.check_error_if(
            scaled_extent % d, "ResizeOutputShapeNonInteger", f"{d} does not divide {scaled_extent}"
        )
        sizes.append(scaled_extent // d + 1)
    call.raise_violations()
    call.check_output_shape((x.shape[0], *sizes, x.shape[3]), "ResizeOutputShapeMismatch")


def _lower_resize(call: Call) -> Value:
    x, scale, offsets, _ = call.inputs
    coordinates = [
        (d, o, n) for (n, d), o in zip(split_pairs(scale.entries), offsets.entries, strict=True)
    ]
    method: Any = "nearest" if call.attributes.mode == "NEAREST" else "linear"
    y = ops.resize(x.symbol, sizes=call.output.shape[1:3], method=method, coordinates=coordinates)
    gain = 1 if method == "nearest" else coordinates[0][2] * coordinates[1][2]
    return call.create_result(y, [bound * gain for bound in x.bounds])


def _lower_cast(call: Call) -> Value:
    [x], element = call.inputs, call.output.element
    if call.attributes.input_unsigned:
        raise UnsupportedError("input_unsigned belongs to TOSA 1.1, and jaxref reads TOSA 1.0")
    if element in RANGES and x.element in FLOATS.split():
        call.require(ops.equal(x.symbol, x.symbol), "NaN has no integer value")
    preserves_range = x.is_integer and element in RANGES and fits_type(x.bounds, element)
    bounds = (0, 1) if x.element == "bool" else x.bounds if preserves_range else ()
    return call.create_result(ops.cast(x.symbol, dtype=call.dtype), bounds)


def _check_rescale(call: Call) -> None:
    (x, multiplier, shift, *zero_points), attributes = call.inputs, call.attributes
    elements = {"Input": x.element, "Output": call.output.element}
    unsigned = {"Input": attributes.input_unsigned, "Output": attributes.output_unsigned}
    for (role, element), zero_point in zip(elements.items(), zero_points, strict=True):
        if element == "i16" and unsigned[role]:
            cause = f"the zero point of an unsigned 16-bit {role.lower()} must be 0 or 32768"
            call.check_allowed_values(zero_point, (0, -32768), f"U16{role}ZeroPointNotValid", cause)
        else:
            call.check_zero_point(zero_point, role.lower())
        for flag in (flag for flag in unsigned if unsigned[flag] and element in ("i32", "i48")):
            rule = f"Rescale{element.upper()}{role}{flag * (flag != role)}Unsigned"
            call.check_error_if(
                True, rule, f"{flag.lower()}_unsigned with an {element} {role.lower()}"
            )
    cause = "input and output are both unsigned"
    call.check_error_if(all(unsigned.values()), "RescaleInputUnsignedOutputUnsigned", cause)
    call.check_error_if(
        attributes.scale32 and x.element == "i48", "ScaleTrue", "scale32 with an i48 input"
    )
    is_double_round = attributes.rounding_mode == "DOUBLE_ROUND"
    call.check_error_if(
        is_double_round and not attributes.scale32, "ScaleNotTrue", "DOUBLE_ROUND without scale32"
    )
    call.check_error_if(
        attributes.per_channel and not x.rank, "RescalePerChannelRank0", "per_channel at rank 0"
    )
    cause = f"the multiplier is {multiplier.element}, with scale32={attributes.scale32}"
    call.check_error_if((multiplier.element == "i32") != attributes.scale32, "WrongType", cause)
    call.raise_violations()
    count = x.shape[-1:] if attributes.per_channel else (1,)
    cause = f"the multiplier {multiplier} and the shift {shift} need shape {list(count)}"
    call.check_error_if({multiplier.shape, shift.shape} != {count}, "WrongInputShape", cause)
    check_same_shape(call)


def _reinterpret_unsigned(x: Value) -> Value:
    """Reinterpret a tensor's bits as unsigned integers."""
    dtype = np.dtype(f"u{x.symbol.dtype}")
    if x.constant_values is not None:
        return Value.from_constant(x.cast(dtype.name), x.element, x.constant_values.view(dtype))
    return replace(x, symbol=x.cast(dtype.name), low=0, high=limits(dtype)[1])


def _validate_factor(call: Call, operand: Value, name: str, low: int, high: int) -> Any:
    """Require a multiplier or shift to be in range, and return it as an operand."""
    in_range = is_in_range(operand, low, high)
    call.require(in_range, f"a {name} is outside {low}..{high}")
    values = operand.symbol if in_range is True else ops.clamp(operand.symbol, low, high)
    return values if call.inputs[0].rank else ops.reshape(values, shape=())


def _lower_rescale(call: Call) -> Value:
    (x, multiplier, shift, x_zero_point, y_zero_point), attributes = call.inputs, call.attributes
    if attributes.input_unsigned:
        x, x_zero_point = _reinterpret_unsigned(x), _reinterpret_unsigned(x_zero_point)
    if attributes.output_unsigned:
        y_zero_point = _reinterpret_unsigned(y_zero_point)
    factors = (
        _validate_factor(call, multiplier, "multiplier", 0, RANGES[multiplier.element][1]),
        _validate_factor(call, shift, "shift", 2, 62),
    )
    centered = x.low - x_zero_point.high, x.high - x_zero_point.low
    bounds = _compute_scaled_range(centered, multiplier, shift)
    shifted = bounds[0] + y_zero_point.low, bounds[1] + y_zero_point.high
    if attributes.scale32:
        half = 1 << (max(shift.low, 2) - 1)
        if centered[0] < -half or centered[1] >= half:
            value = x.cast("int64") - ops.reshape(x_zero_point.cast("int64"), shape=())
            limit = ops.shift_left(1, ops.cast(factors[1], dtype="int64") - 1)
            in_range = combine_conditions(
                ops.greater_equal(value, -limit), ops.greater(limit, value)
            )
            call.require(in_range, "a value is outside -2**(shift - 1)..2**(shift - 1) - 1")
    elif not fits_type((*bounds, *shifted), "i32"):
        wide = ops.rescale(x.symbol, *factors, x_zero_point.get_scalar(), dtype="int64")
        total = wide + ops.reshape(y_zero_point.cast("int64"), shape=())
        conditions = (
            is_in_range(Value.from_symbol(y, "shape"), *RANGES["i32"]) for y in (wide, total)
        )
        call.require(combine_conditions(*conditions), "a scaled value overflows i32")
    rounding: Any = "double" if attributes.rounding_mode == "DOUBLE_ROUND" else "single"
    zero_points, dtype = (
        (x_zero_point.get_scalar(), y_zero_point.get_scalar()),
        y_zero_point.symbol.dtype,
    )
    y = ops.rescale(x.symbol, *factors, *zero_points, dtype=dtype, rounding=rounding)
    if attributes.output_unsigned:
        return call.create_result(ops.cast(y, dtype=call.dtype))
    return call.create_result(y, shifted)


def _compute_scaled_range(
    bounds: tuple[int, int], multiplier: Value, shift: Value
) -> tuple[int, int]:
    """Return the range of ``value * multiplier / 2**shift`` under any rounding mode."""
    if multiplier.constant_values is None or shift.constant_values is None:
        factors = [(0, shift.low), (multiplier.high, shift.low)]
    else:
        multipliers, shifts = multiplier.constant_values.tolist(), shift.constant_values.tolist()
        factors = list(zip(multipliers, shifts, strict=True))
    scaled = [(bound * m) >> max(s, 0) for m, s in factors for bound in bounds]
    return min(scaled), max(scaled) + 1


_CASTS = [
    *itertools.combinations(f"bool {INTEGERS}".split(), 2),
    *itertools.product(f"{INTEGERS} {FP8}".split(), FLOATS.split()),
    ("f32", "f16"),
    ("f32", "bf16"),
]

KINDS = {
    "RESIZE": Kind(
        "input T 4, scale shape, offset shape, border shape -> output O 4",
        ["i8 i32", "i16 i48", *expand_types(f"i8 i16 {FLOATS}", "{} {}")],
        _lower_resize,
        _check_resize,
        "mode",
        "NHWC",
    ),
    "CAST": Kind(
        "input T -> output O",
        [" ".join(pair) for types in _CASTS for pair in itertools.permutations(types)],
        _lower_cast,
        check_same_shape,
        layout="same",
    ),
    "RESCALE": Kind(
        "input T, multiplier M 1, shift i8 1, input_zp T [1], output_zp O [1] -> output O",
        [
            " ".join(row)
            for row in itertools.product(
                f"{INTEGERS} i48".split(), ("i16", "i32"), INTEGERS.split()
            )
        ],
        _lower_rescale,
        _check_rescale,
        "rounding_mode",
        "same",
    ),
}
