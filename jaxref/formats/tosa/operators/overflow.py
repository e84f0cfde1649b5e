"""The REQUIRE of integer sums of products: no partial sum may overflow the accumulator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.formats.tosa.call import Call
from jaxref.formats.tosa.elements import RANGES
from jaxref.formats.tosa.operators.elementwise import is_sum_exact
from jaxref.formats.tosa.value import Value, fits_type, is_in_range


def get_zero_point(zero_point: Value) -> Any:
    """Return a zero point as an operand. Validation ensures that it is 0 unless it is i8."""
    return zero_point.get_scalar() if zero_point.element == "i8" else 0


def get_max_magnitude(x: Value, zero_point: Value) -> int:
    """Return the largest magnitude that ``x - zero_point`` can have."""
    low, high = zero_point.bounds if zero_point.element == "i8" else (0, 0)
    return max(x.high - low, high - x.low)


def subtract_zero_point(x: Value, zero_point: Value) -> Array:
    """Return ``x - zero_point`` as int32."""
    return x.cast("int32") - ops.reshape(zero_point.cast("int32"), shape=())


def get_max_weight_sum(w: Value, zero_point: Value, axes: tuple[int, ...]) -> int:
    """Return the maximum sum of ``abs(w - zero_point)`` over ``axes``."""
    if w.constant_values is None or zero_point.constant_values is None:
        return get_max_magnitude(w, zero_point) * int(np.prod([w.shape[axis] for axis in axes]))
    return int(
        np.abs(w.constant_values.astype(np.int32) - zero_point.low).sum(axes, np.int64).max()
    )


def require_sums_fit(
    call: Call, element: str, max_sum: int, build_check: Callable[[int], Array]
) -> None:
    """Require partial sums to fit ``element``, by ``build_check(bits)`` unless ranges prove it."""
    if not fits_type((-max_sum, max_sum), element):
        call.require(build_check(int(element[1:])), f"a partial sum overflows {element}")


def require_bias_fits(call: Call, y: Array, max_sum: int, bias: Value) -> Value:
    """Require that ``y``, which is ``bias`` plus a sum bounded by ``max_sum``, did not overflow."""
    element = call.output.element
    bounds = (bias.low - max_sum, bias.high + max_sum)
    if not fits_type(bounds, element):
        if element == "i32":
            is_exact = is_sum_exact(y - bias.symbol, bias.symbol, y)
        else:
            is_exact = is_in_range(Value(y, element, y.shape, *bounds), *RANGES[element])
        call.require(is_exact, f"adding the bias overflows {element}")
    return call.create_result(y, bounds)
