"""Fixed-point arithmetic: scaling by an integer and a shift, and table lookup."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.ops.core.arguments import Arguments, convert_array
from jaxref.ops.core.axis_mapping import make_quantization_mapping
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import Element, ElementTrace, format_difference
from jaxref.ops.core.guards import fence
from jaxref.ops.core.input_constraints import (
    InputConstraints,
    ValueConstraint,
    make_zero_point_domains,
)
from jaxref.ops.core.rounding import (
    F32,
    F64,
    Operand,
    Rounding,
    Tensor,
    require_available,
    round_quotient,
    saturate,
)
from jaxref.ops.core.subnormals import COPYING, FOLLOWS_OPERANDS
from jaxref.ops.core.validation import as_tensor, get_concrete_values, require_range
from jaxref.ops.error_bounds.model import ErrorBound, ErrorContext, round_error_to_lsb
from jaxref.ops.error_bounds.rules import bound_exact, propagate_errors
from jaxref.ops.quantization import broadcast_quantization_parameter, get_element_parameter
from jaxref.tensors import DTypeLike, is_integer, limits

_LOW_WORD = (1 << 32) - 1
_MAX_SHIFT = 62


def multiplier_and_shift(scale: Operand | Sequence[float], bits: int = 32) -> tuple[Any, Any]:
    """Encode positive real scales as ``multiplier / 2**shift``, for ``rescale``.

    A number gives two integers, and an array two int32 arrays. ``shift`` is at most 62, so the
    multiplier of a scale below ``2**(bits - 64)`` has fewer significant bits.

    >>> multiplier_and_shift(0.75)
    (1610612736, 31)
    """
    scales = np.asarray(convert_array(scale, "scale") if hasattr(scale, "dtype") else scale, F64)
    if (invalid := scales[~((scales > 0) & (scales < np.inf))]).size:
        raise JaxrefError(f"scale {invalid[0]} must be positive and finite")
    if not 2 <= bits <= 32:
        raise JaxrefError(f"bits={bits} is outside 2..32")
    shift = np.minimum(bits - 1 - np.frexp(scales)[1], _MAX_SHIFT)
    shift -= np.round(np.ldexp(scales, shift)) == 2 ** (bits - 1)
    multiplier = np.round(np.ldexp(scales, shift))
    if not scales.ndim:
        return int(multiplier), int(shift)
    return multiplier.astype(np.int32), shift.astype(np.int32)


def _as_int64(name: str, operand: Operand) -> Tensor:
    """Return integers as int64. Constants stay in NumPy, so that work on them is done once."""
    values = as_tensor(operand)
    if not is_integer(values.dtype):
        raise JaxrefError(f"{name} must be an integer, not {values.dtype.name}")
    return values.astype(np.int64)


def _shift_right(x: Array, shift: Tensor) -> Array:
    """Return ``x >> shift``, from the upper word if ``shift >= 32``: AVX2 shifts only those."""
    constant = get_concrete_values(shift)
    if constant is None or constant.min(initial=32) < 32:
        return x >> shift
    return lax.shift_right_logical(x, np.int64(32)).astype(np.int32) >> (constant - 32).astype(
        np.int32
    )


def _scale_and_round(value: Array, multiplier: Tensor, shift: Tensor, rounding: Any) -> Array:
    if rounding == "float32":
        scale = jnp.ldexp(jnp.asarray(multiplier, np.float64), -shift).astype(F32)
        return jnp.round(fence(value.astype(F32) * scale)).astype(np.int64)
    product = value * multiplier
    if rounding in ("single", "double"):
        return _shift_right(product + _get_rounding_addend(value < 0, shift, rounding), shift)
    return round_quotient(product >> shift, product & ((1 << shift) - 1), 1 << shift, rounding)


def _get_rounding_addend(is_negative: Array, shift: Tensor, rounding: Any) -> Tensor:
    half, first_addend = (1 << shift) >> 1, (shift > 31) * np.int64(1 << 30)
    return (
        half
        if rounding == "single"
        else jnp.where(is_negative, half - first_addend, half + first_addend)
    )


def _rescale_wide(
    x: Array,
    multiplier: Tensor,
    shift: Tensor,
    zero_points: tuple[Tensor, Tensor],
    rounding: Any,
) -> Array:
    """Rescale to int64 where the product can exceed 64 bits.

    The result is computed modulo 2**64, and a float64 estimate shows where it must saturate.
    """
    (x_zero, y_zero), (lowest, highest) = zero_points, limits(np.int64)
    estimate = (x.astype(F64) - x_zero) * jnp.ldexp(jnp.asarray(multiplier, F64), -shift) + y_zero
    if rounding == "float32":
        # Next to the limits of int64, the zero point is far below float32's spacing.
        scaled = _scale_and_round(
            jnp.where(jnp.abs(x >> 1) >> 61, x, x - x_zero), multiplier, shift, rounding
        )
    else:
        low = (x & _LOW_WORD) - x_zero
        high, low = (x >> 32) + (low >> 32), (low & _LOW_WORD) * multiplier
        high, low = high * multiplier + (low >> 32), low & _LOW_WORD
        # The product is now high * 2**32 + low.
        quotient = (high >> jnp.maximum(shift - 32, 0) << jnp.maximum(32 - shift, 0)) + (
            low >> shift
        )
        remainder = ((high << 32) + low) & ((1 << shift) - 1)
        if rounding in ("single", "double"):
            addend = _get_rounding_addend(x < x_zero, shift, rounding)
            scaled = quotient + ((remainder + addend) >> shift)
        else:
            scaled = round_quotient(quotient, remainder, 1 << shift, rounding)
    result = scaled + y_zero
    has_wrapped = jnp.abs(result.astype(F64) - estimate) > 2.0**62
    return jnp.where(has_wrapped, jnp.where(estimate < 0, lowest, highest), result)


def _get_range(operand: Operand) -> tuple[int, int]:
    """Return limits of an integer operand: from its values if they are known, else its type."""
    values = get_concrete_values(operand)
    if values is None:
        return limits(as_tensor(operand).dtype)
    return int(values.min(initial=0)), int(values.max(initial=0))


def _is_17_bit_constant(operand: Tensor) -> bool:
    constant = get_concrete_values(operand)
    return constant is not None and np.abs(constant).max(initial=0) < 1 << 16


def _check_rescale(arguments: Arguments) -> None:
    require_range("shift", arguments["shift"], 0, _MAX_SHIFT)
    require_range("multiplier", arguments["multiplier"], *limits(np.int32))
    for name in ("x_zero_point", "y_zero_point"):
        require_range(name, arguments[name], -(2**32), 2**32)
    for name, dtype in (("x", arguments["x"].dtype), ("dtype", arguments["dtype"])):
        if not is_integer(dtype) or dtype == np.uint64:
            raise JaxrefError(f"{name} must be an integer type that int64 holds, not {dtype.name}")


def _check_multiply_shift(arguments: Arguments) -> None:
    require_range("shift", arguments["shift"], 0, 63, error=UnpredictableError)
    for name in ("a", "b"):
        require_range(name, arguments[name], *limits(np.int32))


def _bound_quantized(context: ErrorContext) -> ErrorBound | None:
    error = propagate_errors(context, "x")
    return None if error is None else round_error_to_lsb(error)


def _explain_rescale(element: Element) -> ElementTrace:
    x, x_zero, y_zero = (
        element.get_value(element[name]) for name in ("x", "x_zero_point", "y_zero_point")
    )
    multiplier, shift = (get_element_parameter(element, name) for name in ("multiplier", "shift"))
    product, rounding = (x - x_zero) * multiplier, element["rounding"]
    lines = [
        f"{format_difference(x, x_zero)} * {multiplier} / 2**{shift}"
        f" = {product / (1 << shift):.10g}"
    ]
    if rounding == "double" and shift > 31:
        high = (product + (1 << 30)) >> 31
        lines.append(
            f"first rounding, to 31 bits: {high}, which is {high / (1 << (shift - 31)):.10g}"
        )
    [rounded] = rescale(
        np.array([x - x_zero]), multiplier, shift, dtype="int64", rounding=rounding
    ).tolist()
    low, high = limits(element.result.dtype)
    lines.append(f"rounded ({rounding}): {rounded}")
    lines.append(f"+ zero point {y_zero} = {rounded + y_zero}, saturated to {low}..{high}")
    return ElementTrace(tuple(lines), origins=(("x", element.index),))


_RESCALE_CONSTRAINTS = InputConstraints(
    {
        "multiplier": ValueConstraint(span=(2**14, 2**15 - 1)),
        "shift": ValueConstraint(span=(15, 17)),
        **make_zero_point_domains("x", "y"),
    }
)


@operator(
    category="quantization",
    error=_bound_quantized,
    check=_check_rescale,
    axis_mapping=make_quantization_mapping("x_zero_point", "y_zero_point"),
    input_constraints=_RESCALE_CONSTRAINTS,
    explain_element=_explain_rescale,
    underflow=FOLLOWS_OPERANDS,
)
def rescale(
    x: Tensor,
    multiplier: Operand,
    shift: Operand,
    x_zero_point: Operand = 0,
    y_zero_point: Operand = 0,
    *,
    dtype: DTypeLike,
    rounding: Literal["single", "double", "float32", Rounding] = "single",
    axis: int = -1,
) -> Array:
    """Requantize: ``saturate(round((x - x_zero_point) * multiplier / 2**shift) + y_zero_point)``.

    ``multiplier`` and ``shift`` hold one value or one per index of ``axis``, and the zero points
    broadcast against ``x``. The product is exact. ``"single"`` rounds it once, with ties upwards.
    ``"double"`` first rounds to 31 bits and then again with ties away from zero, as gemmlowp does.
    ``"float32"`` multiplies in float32 and rounds ties to even, as XNNPACK does.

    >>> x = jnp.array([7984])
    >>> [int(rescale(x, 1583594044, 40, dtype="int8", rounding=r)[0]) for r in ("single", "double")]
    [11, 12]
    """
    dtype = require_available(dtype)
    with jax.enable_x64(True):
        multiplier, shift = (
            broadcast_quantization_parameter(name, _as_int64(name, operand), x.shape, axis, None)
            for name, operand in (("multiplier", multiplier), ("shift", shift))
        )
        values, x_zero = jnp.asarray(_as_int64("x", x)), _as_int64("x_zero_point", x_zero_point)
        zero = _as_int64("y_zero_point", y_zero_point)
        (low, high), (zero_low, zero_high) = limits(x.dtype), _get_range(x_zero_point)
        if max(high - zero_low, zero_high - low) > 2**31:
            return saturate(
                _rescale_wide(values, multiplier, shift, (x_zero, zero), rounding), dtype
            )
        scaled = _scale_and_round(values - x_zero, multiplier, shift, rounding)
        if scaled.dtype == np.int32 and dtype.itemsize <= 2 and _is_17_bit_constant(zero):
            scaled, zero = jnp.clip(scaled, -(1 << 30), 1 << 30), zero.astype(np.int32)
        return saturate(scaled + zero, dtype)


@operator(
    category="arithmetic",
    error=bound_exact,
    check=_check_multiply_shift,
    input_constraints=InputConstraints({"shift": ValueConstraint(span=(0, 0))}),
    gradient_error=None,
)
def multiply_shift(a: Tensor, b: Tensor, shift: Operand) -> Array:
    """Multiply int32 values in fixed point: ``(a * b + 2**(shift - 1)) >> shift``.

    The product is exact in 64 bits, and the result keeps its low 32.

    >>> multiply_shift(jnp.array([1 << 30]), jnp.array([7]), 31)
    Array([4], dtype=int32)
    """
    with jax.enable_x64(True):
        product, shift = (
            jnp.asarray(_as_int64("a", a)) * _as_int64("b", b),
            _as_int64("shift", shift),
        )
        # Shifting before the half is added keeps a shift of 63 from overflowing.
        rounded = ((product >> jnp.maximum(shift - 1, 0)) + 1) >> 1
        return jnp.where(shift > 0, rounded, product).astype(np.int32)


def _check_table(arguments: Arguments) -> None:
    if arguments["x"].dtype == np.int16:
        # With 7 fraction bits, these fill the int32 result.
        require_range("a table entry", arguments["table"], -(2**24), 2**24 - 1, integral=True)


def _explain_lookup(element: Element) -> ElementTrace:
    x, table = element.get_value(element["x"]), element["table"].tolist()
    offset = x - limits(element["x"].dtype)[0]
    line = f"entry {offset} of the table, for x = {x}"
    if len(table) > 256:
        entry, fraction = divmod(offset, 128)
        low, high = table[entry : entry + 2]
        line = f"entries {entry} and {entry + 1}, for x = {x}:"
        line += f" {low} * 128 + ({high} - {low}) * {fraction}"
    return ElementTrace((line,), origins=(("x", element.index),))


@operator(
    category="quantization",
    error=_bound_quantized,
    check=_check_table,
    axis_mapping=make_quantization_mapping(),
    explain_element=_explain_lookup,
    underflow=COPYING,
)
def lookup(x: Tensor, table: Tensor) -> Array:
    """Look up quantized values in a table, as integer hardware evaluates an activation.

    For 8-bit ``x`` the table has 256 entries, lowest value first. For int16 it has 513: the top 9
    bits choose an entry, the low 7 interpolate toward the next, and the int32 result has 7
    fraction bits.

    >>> lookup(jnp.array([-32768 + 64], "int16"), jnp.arange(513, dtype="int16"))
    Array([64], dtype=int32)
    """
    entries = {"int8": 256, "uint8": 256, "int16": 513}.get(x.dtype.name)
    if table.shape != (entries,):
        raise JaxrefError(
            "takes 8-bit x and 256 table entries, or int16 x and 513, not"
            f" {x.dtype.name} and {list(table.shape)}"
        )
    offset = jnp.asarray(x, np.int32) - np.iinfo(x.dtype).min
    if entries == 256:
        return jnp.take(table, offset, mode="clip")
    low, high = (
        jnp.take(table, (offset >> 7) + step, mode="clip").astype(np.int32) for step in (0, 1)
    )
    return (low << 7) + (high - low) * (offset & 127)
