"""Rounding and conversion between element types, each done once and exactly."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import round_arithmetic_scalar
from jaxref.ops.core.guards import fence, get_bits
from jaxref.tensors import DTypeLike, as_dtype, bit_width, get_element_type, is_float, limits

Tensor: TypeAlias = Array | np.ndarray
"""A JAX or NumPy array. A symbol under ``jaxref.trace`` type-checks as a JAX array."""

Operand: TypeAlias = Tensor | np.number | np.bool_ | float
"""A tensor or a number."""

Rounding = Literal["half_even", "half_away", "half_up", "half_down", "toward_zero", "down", "up"]

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
_SMALLEST_NORMAL_F32 = 2.0**-126


def is_tensor(operand: Operand | None) -> TypeGuard[Tensor]:
    """Tell whether an operand has a shape and a dtype, unlike a Python number or None."""
    return hasattr(operand, "dtype")


def has_64_bits() -> bool:
    """Tell whether JAX's 64-bit types are enabled."""
    return jax.dtypes.canonicalize_dtype(F64) == F64


def require_available(dtype: DTypeLike) -> np.dtype:
    """Return ``dtype``, or raise ``JaxrefError`` if JAX would silently narrow it to 32 bits."""
    dtype = as_dtype(dtype)
    if bit_width(dtype) == 64 and not has_64_bits():
        raise JaxrefError(
            f"needs {dtype.name}, but JAX's 64-bit types are off. Put `with jax.enable_x64(True):`"
            " around the whole call, outside any jit, vmap or grad"
        )
    return dtype


def get_common_type(*operands: Operand | None) -> np.dtype:
    """Return the result type: that of the array operands, promoted as in JAX if they differ."""
    present = [operand for operand in operands if operand is not None]
    types = {operand.dtype for operand in present if hasattr(operand, "dtype")}
    if not any(map(is_float, types)):
        if any(isinstance(operand, float) for operand in present):
            return F32
        if types == {np.dtype(bool)} and any(type(operand) is int for operand in present):
            return np.dtype(np.int32)
    if len(types) == 1:
        return np.dtype(types.pop())
    tensors = [x if isinstance(x, Array | int | float) else x.dtype for x in present]
    with jax.enable_x64(bool(types) or has_64_bits()):
        try:
            dtype = np.dtype(jnp.result_type(*tensors))
        except ValueError:
            dtype = None
    if dtype is None or (is_float(dtype) and not any(map(is_float, types))):
        names = " and ".join(sorted(each.name for each in types))
        raise JaxrefError(f"{names} have no common type; cast one of them")
    return dtype


def holds_values(dtype: np.dtype, source: np.dtype) -> bool:
    """Tell whether every value of the type ``source`` is also a value of ``dtype``."""
    (low, high), (source_low, source_high) = limits(dtype), limits(source)
    if not is_float(dtype):
        return not is_float(source) and low <= source_low and source_high <= high
    precision = get_element_type(dtype).fraction_bits
    if not is_float(source):
        return max(-source_low, source_high) <= 2 ** (precision + 1)
    return get_element_type(source).fraction_bits <= precision and source_high <= high


def get_index_type(dtype: np.dtype, extent: int) -> np.dtype:
    """Return ``dtype``, which must hold every index of an axis with ``extent`` elements."""
    largest = (
        2 ** (get_element_type(dtype).fraction_bits + 1) if is_float(dtype) else limits(dtype)[1]
    )
    if jax.export.is_symbolic_dim(extent):
        if largest < 2**31 - 1:
            raise JaxrefError(f"{dtype.name} may not hold every index of symbolic extent {extent}")
    elif extent - 1 > largest:
        raise JaxrefError(f"dtype={dtype.name} cannot hold indices up to {extent - 1}")
    return require_available(dtype)


def get_float_result_type(dtype: np.dtype) -> np.dtype:
    """Return the attribute ``dtype``, which must be a float type."""
    if not is_float(dtype):
        raise JaxrefError(f"dtype={dtype.name} is not a float type; quantize or cast the result")
    return require_available(dtype)


def get_working_type(dtype: np.dtype) -> np.dtype:
    """Return the type to compute in: floats of at least 32 bits, integers of at least 8."""
    if is_float(dtype):
        return F64 if dtype == F64 else F32
    return np.dtype(np.int8) if get_element_type(dtype).is_packed else dtype


def as_working(x: Operand, dtype: np.dtype) -> Array:
    """Return ``x`` in the working type of ``dtype``."""
    working = get_working_type(dtype)
    if not hasattr(x, "dtype"):
        if not is_float(dtype) and not limits(dtype)[0] <= x <= limits(dtype)[1]:
            raise JaxrefError(f"{x} does not fit in {dtype.name}")
        return jnp.asarray(np.asarray(x if is_float(dtype) else int(x), working))
    return widen_float(x) if working == F64 else jnp.asarray(x).astype(working)


def promote_operand(x: Operand, dtype: np.dtype) -> Array:
    """Round an operand to the common type ``dtype``, and return it in the working type."""
    if not hasattr(x, "dtype"):
        return as_working(round_arithmetic_scalar(x, dtype) if is_float(dtype) else x, dtype)
    if is_float(dtype) and not holds_values(dtype, x.dtype):
        x = convert_to_float(x, dtype)
    return as_working(x, dtype)


def convert_like(operand: Operand, x: Tensor) -> Array:
    """Return an operand in the type of ``x``."""
    if hasattr(operand, "dtype") and operand.dtype == x.dtype:
        return jnp.asarray(operand)
    return promote_operand(operand, x.dtype).astype(x.dtype)


def apply_elementwise(function: Callable[..., Array], *operands: Operand) -> Array:
    """Apply ``function`` in the operands' working type, and round its result once."""
    dtype = require_available(get_common_type(*operands))
    return round_to(function(*(promote_operand(operand, dtype) for operand in operands)), dtype)


def get_float_type(*operands: Operand | None) -> np.dtype:
    """Return the operands' common type, which must be a float type."""
    dtype = get_common_type(*operands)
    if not is_float(dtype):
        raise JaxrefError(f"takes floating-point values, not {dtype.name}; cast or dequantize them")
    return dtype


def apply_float_function(function: Callable[..., Array], *operands: Operand) -> Array:
    """Apply ``function`` as ``apply_elementwise`` does, to floating-point operands only."""
    get_float_type(*operands)
    return apply_elementwise(function, *operands)


def widen_float(x: Operand) -> Array:
    """Convert to float64, keeping the subnormals that XLA would flush."""
    if isinstance(x, np.ndarray | np.generic):
        # XLA would rewrite a float32 constant such as [1e-40, 1, 2] as an iota.
        return jnp.asarray(x.astype(F64))
    x = jnp.asarray(x)
    if x.dtype in (F32, ml_dtypes.bfloat16):
        return _widen_float32(x.astype(F32))
    return x.astype(F64)


@jax.custom_jvp
def _widen_float32(x: Array) -> Array:
    bits = get_bits(x)
    magnitude = bits & 0x7FFFFFFF
    subnormal = magnitude.astype(F64) * 2.0**-149
    return jnp.where(magnitude < 1 << 23, jnp.where(bits < 0, -subnormal, subnormal), x.astype(F64))


_widen_float32.defjvps(lambda tangent, _result, _x: tangent.astype(F64))


def get_spacing(x: Array, dtype: np.dtype) -> Array:
    """Return the spacing of adjacent ``dtype`` values around each float32 or float64 ``x``."""
    target, source = get_element_type(dtype), get_element_type(x.dtype)
    exponent_mask = (1 << (source.bits - 1)) - (1 << source.fraction_bits)
    binade = lax.bitcast_convert_type(get_bits(x) & exponent_mask, x.dtype)
    lowest = max(target.smallest_normal, source.smallest_normal / target.epsilon)
    return jnp.clip(binade, lowest, 2.0**source.max_exponent) * target.epsilon


def round_to_integer(x: Array, rounding: Rounding) -> Array:
    """Round floats to integral values, keeping their type."""
    if rounding == "half_even":
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    if rounding in ("toward_zero", "down", "up"):
        directed: dict[str, Any] = {"toward_zero": jnp.trunc, "down": jnp.floor, "up": jnp.ceil}
        return directed[rounding](x)
    away = lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
    # floor(x + 0.5) would round the sum first, and send 0.49999997 to 1.
    if rounding == "half_up":
        return jnp.where(x - away == 0.5, away + 1, away)
    return jnp.where(away - x == 0.5, away - 1, away) if rounding == "half_down" else away


def round_quotient(
    quotient: Array, remainder: Array, divisor: Tensor | int, rounding: Rounding
) -> Array:
    """Round exactly ``quotient + remainder / divisor``, for ``0 <= remainder < divisor``."""
    if rounding in ("toward_zero", "down", "up"):
        rounds_up = quotient < 0 if rounding == "toward_zero" else rounding == "up"
        return quotient + (rounds_up & (remainder > 0))
    complement = divisor - remainder
    tie_rounds_up: dict[str, Array | bool] = {
        "half_even": (quotient & 1) == 1,
        "half_away": quotient >= 0,
        "half_up": True,
        "half_down": False,
    }
    return quotient + (
        (remainder > complement) | ((remainder == complement) & tie_rounds_up[rounding])
    )


def saturate(x: Array, dtype: np.dtype) -> Array:
    """Convert integral values to the integer type ``dtype``, with saturation. NaN gives 0."""
    low, high = limits(dtype)
    if not is_float(x.dtype):
        source_low, source_high = limits(x.dtype)
        low, high = (
            np.array(max(low, source_low), x.dtype),
            np.array(min(high, source_high), x.dtype),
        )
        return jnp.clip(x, low, high).astype(dtype)
    # XLA's conversion saturates too, which covers a limit that the float type rounds upwards.
    return fence(jnp.clip(x, float(low), float(high)).astype(get_working_type(dtype))).astype(dtype)


def round_to(x: Array, dtype: np.dtype, rounding: Rounding = "half_even") -> Array:
    """Convert a working value to ``dtype``. Floats are rounded once and integers wrap."""
    if not is_float(dtype):
        return x.astype(dtype)
    if x.dtype == dtype or (x.dtype == F32 and rounding == "half_even"):
        return fence(x.astype(dtype))
    return fence(widen_float(x) if dtype == F64 else _narrow_float(x, dtype, rounding))


def convert_to_float(x: Operand, dtype: np.dtype, rounding: Rounding = "half_even") -> Array:
    """Convert any operand to the float type ``dtype``, rounding once."""
    source = get_common_type(x)
    if not is_float(source) and bit_width(source) == 64 and has_64_bits():
        # float64 cannot hold these, so the significant bits are rounded as integers.
        x = jnp.asarray(x)
        length = 64 - lax.clz(fence(jnp.where(x < 0, ~x, x))).astype(np.int32)
        shift = jnp.maximum(length - get_element_type(dtype).fraction_bits - 1, 0).astype(x.dtype)
        unit = 1 << shift
        significand = round_quotient(x >> shift, x & (unit - 1), unit, rounding)
        return round_to(significand.astype(F64) * unit.astype(F64), dtype, rounding)
    # Going through float32 would round a wide integer or a Python float twice.
    fits_float32 = hasattr(x, "dtype") and holds_values(F32, source)
    needs_float64 = dtype == F64 or (not fits_float32 and has_64_bits())
    return round_to(as_working(x, F64 if needs_float64 else F32), dtype, rounding)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _narrow_float(x: Array, dtype: np.dtype, rounding: Rounding) -> Array:
    # XLA goes from float64 through float32, which rounds twice and flushes subnormals.
    spacing = get_spacing(x, dtype)
    significand = round_to_integer(x / spacing, rounding)
    rounded, largest = significand * spacing, limits(dtype)[1]
    # IEEE 754: a directed rounding does not overflow in the opposite direction.
    if rounding in ("toward_zero", "down"):
        rounded = jnp.where((x > largest) & (x < np.inf), largest, rounded)
    if rounding in ("toward_zero", "up"):
        rounded = jnp.where((x < -largest) & (x > -np.inf), -largest, rounded)
    result = rounded.astype(F32).astype(dtype)
    if x.dtype != F64 or get_element_type(dtype).smallest_normal > _SMALLEST_NORMAL_F32:
        return result
    unsigned = np.dtype(f"uint{bit_width(dtype)}")
    sign = jnp.signbit(x).astype(unsigned) << (bit_width(dtype) - 1)
    subnormal = lax.bitcast_convert_type(jnp.abs(significand).astype(unsigned) | sign, dtype)
    return jnp.where(jnp.abs(x) < _SMALLEST_NORMAL_F32, subnormal, result)


@_narrow_float.defjvp
def _narrow_float_jvp(
    dtype: np.dtype, rounding: Rounding, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _narrow_float(primals[0], dtype, rounding), tangents[0].astype(dtype)
