"""Code shared by convolution and matmul: operand types, zero points and the bias."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.record import get_accumulator_type
from jaxref.ops.core.rounding import (
    F64,
    Operand,
    Tensor,
    as_working,
    get_common_type,
    get_working_type,
    has_64_bits,
    require_available,
    round_to,
)
from jaxref.ops.core.validation import as_tensor, get_concrete_values, require_range
from jaxref.tensors import bit_width, is_float, is_integer, limits

Bilinear: TypeAlias = Callable[[Array, Array, Operand, np.dtype], Array]
"""``(a, b, fill, dtype)``: sums of products in ``dtype``, where a's padding holds ``fill``."""


def is_zero(operand: Operand) -> bool:
    """Tell whether an operand is known at trace time to be all zeros."""
    values = get_concrete_values(operand)
    return values is not None and not values.any()


def check_zero_points(*operands: str) -> Callable[[Arguments], None]:
    """Return a validator that requires each ``NAME_zero_point`` to fit its operand's type."""

    def validate_arguments(arguments: Arguments) -> None:
        for name in operands:
            dtype = arguments[name].dtype
            low, high = limits(dtype) if is_integer(dtype) else (0, 0)
            label = f"the zero point of {dtype.name} {name}"
            require_range(label, arguments[f"{name}_zero_point"], low, high, integral=True)

    return validate_arguments


def contract_operands(
    bilinear: Bilinear,
    operands: tuple[Array, Array],
    zero_points: tuple[Operand, Operand],
    term_count: int,
    sum_b: Callable[[Array], Array],
    accumulator: np.dtype | None,
) -> Array:
    """Return the sums of ``(a - a_zero) * (b - b_zero)``, exactly if the operands are integers.

    ``b_sums`` sums ``b`` over the contracted axes. The zero points and its result must broadcast
    against the contraction's result, and the zero points against their operands too.
    """
    (a, b), (a_zero, b_zero) = operands, zero_points
    if is_float(a.dtype) != is_float(b.dtype):
        raise JaxrefError(f"cannot mix {a.dtype.name} and {b.dtype.name}; dequantize the integers")
    accumulator = require_available(get_accumulator_type(accumulator, a.dtype, b.dtype))
    if is_float(accumulator) != is_float(a.dtype):
        raise JaxrefError(f"{a.dtype.name} products cannot be accumulated in {accumulator.name}")
    if is_float(accumulator):
        working = get_working_type(get_accumulator_type(None, accumulator, a.dtype, b.dtype))
        return bilinear(as_working(a, working), as_working(b, working), 0, working)
    widths = bit_width(a.dtype), bit_width(b.dtype)
    if max(widths) > 8 or accumulator != np.int32:
        # XLA has no fast kernel for wide integers, and float64 holds 53 bits exactly.
        fits_float64 = sum(widths) + math.log2(max(term_count, 1)) <= 53 and has_64_bits()
        wide_dtype, compute_dtype = np.dtype(np.int64), F64 if fits_float64 else accumulator
        a, b = (
            x.astype(compute_dtype) - jnp.asarray(zero, compute_dtype)
            for x, zero in ((a, a_zero), (b, b_zero))
        )
        sums = bilinear(a, b, 0, compute_dtype)
        return (sums.astype(wide_dtype) if fits_float64 else sums).astype(accumulator)
    # Multiplying the stored bytes uses the int8 kernel; the zero points are subtracted later.
    (a, a_zero), (b, b_zero) = _as_int8(a, a_zero), _as_int8(b, b_zero)
    sums = bilinear(a, b, a_zero, accumulator)
    if not is_zero(a_zero):
        sums -= a_zero * (sum_b(b.astype(accumulator)) - term_count * b_zero)
    if not is_zero(b_zero):
        sums -= b_zero * bilinear(a, jnp.ones_like(b), a_zero, accumulator)
    return sums


def _as_int8(x: Array, zero: Operand) -> tuple[Array, Tensor]:
    zero = as_tensor(zero).astype(np.int32)
    if x.dtype == np.uint8:
        return (x ^ np.uint8(128)).view(np.int8), zero - 128
    return x.astype(np.int8), zero


def finalize_sums(
    sums: Array, bias: Operand | None, operands: tuple[Tensor, Tensor], dtype: np.dtype | None
) -> Array:
    """Add the bias to the sums, and convert them to the result's type."""
    if bias is not None:
        if is_float(get_common_type(bias)) and not is_float(sums.dtype):
            raise JaxrefError(
                f"the bias of an integer sum must be an integer, not {get_common_type(bias)}"
            )
        sums = sums + as_working(bias, sums.dtype)
    if dtype is None:
        dtype = get_common_type(*operands) if is_float(sums.dtype) else sums.dtype
    if is_float(dtype) != is_float(sums.dtype) or (is_integer(dtype) and dtype != sums.dtype):
        raise JaxrefError(
            f"{sums.dtype.name} sums cannot be returned as {dtype.name}; use rescale or cast"
        )
    return round_to(sums, require_available(dtype))
