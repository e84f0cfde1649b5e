"""Comparisons, selection, and operators on bits. On booleans, bitwise means logical."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.guards import fence
from jaxref.ops.core.input_constraints import InputConstraints, ValueConstraint
from jaxref.ops.core.promotion import BINARY
from jaxref.ops.core.rounding import (
    Operand,
    apply_elementwise,
    as_working,
    get_common_type,
    promote_operand,
    require_available,
)
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    combine_errors,
    get_rounding_error,
    round_error_to_lsb,
)
from jaxref.ops.error_bounds.rules import as_float64, bound_unrounded, reject_infeasible_choices
from jaxref.tensors import bit_width, is_float, is_integer
from jaxref.tensors.dtypes import get_element_type


def _apply_relation(relation: Callable[[Array, Array], Array], a: Operand, b: Operand) -> Array:
    dtype = require_available(get_common_type(a, b))
    return relation(promote_operand(a, dtype), promote_operand(b, dtype))


def _bound_comparison(context: ErrorContext) -> ErrorBound | None:
    error = combine_errors(context.error("a"), context.error("b"))
    if error is None:
        return None
    is_near_tie = (jnp.abs(as_float64(context["a"]) - as_float64(context["b"])) <= error.bound) & (
        error.bound > 0
    )
    return round_error_to_lsb(ErrorBound.within(as_float64(is_near_tie)))


def _get_integer_type(name: str, *operands: Operand | None) -> np.dtype:
    dtype = get_common_type(*operands)
    if not is_integer(dtype):
        raise JaxrefError(f"{name} must be an integer, not {dtype.name}")
    return dtype


def _as_bits(x: Array, dtype: np.dtype) -> Array:
    """Clear the sign extension that a packed value has in its working type."""
    element_type = get_element_type(dtype)
    return x & ((1 << element_type.bits) - 1) if element_type.is_packed else x


def _apply_shift(
    shift_function: Callable[[Array, Array], Array], x: Operand, count: Operand
) -> Array:
    """Shift in the type of ``x``. As in NumPy, a count outside its width shifts every bit out."""
    dtype = _get_integer_type("x", x, None if hasattr(x, "dtype") else count)
    count = as_working(count, _get_integer_type("count", count))
    x, limit = as_working(x, dtype), bit_width(dtype) + 1
    count = jnp.where((count < 0) | (count > limit), limit, count).astype(x.dtype)
    x = _as_bits(x, dtype) if shift_function is lax.shift_right_logical else x
    return shift_function(*jnp.broadcast_arrays(x, count)).astype(dtype)


@operator(category="arithmetic", error=_bound_comparison, promotion=BINARY, gradient_error=None)
def equal(a: Operand, b: Operand) -> Array:
    """``a == b``. NaN equals nothing, and -0 equals +0.

    >>> equal(jnp.array([-0.0, jnp.nan]), 0.0)
    Array([ True, False], dtype=bool)
    """
    return _apply_relation(jnp.equal, a, b)


@operator(category="arithmetic", error=_bound_comparison, promotion=BINARY, gradient_error=None)
def greater(a: Operand, b: Operand) -> Array:
    """``a > b``.

    >>> greater(jnp.array([1, 2]), 1)
    Array([False,  True], dtype=bool)
    """
    return _apply_relation(jnp.greater, a, b)


@operator(category="arithmetic", error=_bound_comparison, promotion=BINARY, gradient_error=None)
def greater_equal(a: Operand, b: Operand) -> Array:
    """``a >= b``.

    >>> greater_equal(jnp.array([0, 1]), 1)
    Array([False,  True], dtype=bool)
    """
    return _apply_relation(jnp.greater_equal, a, b)


def _bound_select(context: ErrorContext) -> ErrorBound | None:
    error, condition_error = bound_unrounded(context), context.error("condition")
    if error is None or condition_error is None:
        return error

    def matches_branch(actual: Array, branch: str) -> Array:
        branch_error = context.error(branch)
        error_radius = 0 if branch_error is None else branch_error.bound
        if is_float(context.dtype):
            error_radius += get_rounding_error(
                as_float64(context[branch]), context.dtype, branch_error
            ).bound
        return (jnp.abs(actual - as_float64(context[branch])) <= error_radius) | (
            actual == context[branch]
        )

    return reject_infeasible_choices(
        context,
        error,
        lambda x: (condition_error.bound == 0) | matches_branch(x, "a") | matches_branch(x, "b"),
    )


@operator(
    category="arithmetic",
    error=_bound_select,
    reads_actual=True,
    promotion=BINARY,
    input_constraints=InputConstraints(copied=("a", "b")),
)
def select(condition: Operand, a: Operand, b: Operand) -> Array:
    """``a`` where ``condition`` holds, else ``b``.

    >>> select(jnp.array([True, False]), jnp.array([1, 2]), 0)
    Array([1, 0], dtype=int32)
    """
    dtype = require_available(get_common_type(a, b))
    return jnp.where(condition, promote_operand(a, dtype), promote_operand(b, dtype)).astype(dtype)


@operator(category="arithmetic", error=bound_unrounded)
def bitwise_and(a: Operand, b: Operand) -> Array:
    """``a & b``.

    >>> bitwise_and(jnp.array([12]), 10)
    Array([8], dtype=int32)
    """
    return apply_elementwise(jnp.bitwise_and, a, b)


@operator(category="arithmetic", error=bound_unrounded)
def bitwise_or(a: Operand, b: Operand) -> Array:
    """``a | b``.

    >>> bitwise_or(jnp.array([12]), 10)
    Array([14], dtype=int32)
    """
    return apply_elementwise(jnp.bitwise_or, a, b)


@operator(category="arithmetic", error=bound_unrounded)
def bitwise_xor(a: Operand, b: Operand) -> Array:
    """``a ^ b``.

    >>> bitwise_xor(jnp.array([12]), 10)
    Array([6], dtype=int32)
    """
    return apply_elementwise(jnp.bitwise_xor, a, b)


@operator(category="arithmetic", error=bound_unrounded)
def bitwise_not(x: Operand) -> Array:
    """``~x``.

    >>> bitwise_not(jnp.array([True, False]))
    Array([False,  True], dtype=bool)
    """
    return apply_elementwise(jnp.invert, x)


_SHIFT_CONSTRAINTS = InputConstraints(
    {"count": lambda context: ValueConstraint(span=(0, bit_width(context["count"].dtype) - 1))}
)


@operator(category="arithmetic", error=bound_unrounded, input_constraints=_SHIFT_CONSTRAINTS)
def shift_left(x: Operand, count: Operand) -> Array:
    """``x << count``, within x's width. In all shifts, a ``count`` that is negative or at least
    that width shifts every bit out.

    >>> shift_left(jnp.array([65], "int8"), 2)
    Array([4], dtype=int8)
    """
    return _apply_shift(lax.shift_left, x, count)


@operator(category="arithmetic", error=bound_unrounded, input_constraints=_SHIFT_CONSTRAINTS)
def shift_right_logical(x: Operand, count: Operand) -> Array:
    """Shift right, filling with zeros.

    >>> shift_right_logical(jnp.array([-128], "int8"), 1)
    Array([64], dtype=int8)
    """
    return _apply_shift(lax.shift_right_logical, x, count)


def _shift_and_round(x: Array, count: Array) -> Array:
    return (x >> count) + jnp.where(count > 0, (x >> (count - 1)) & 1, 0)


@operator(category="arithmetic", error=bound_unrounded, input_constraints=_SHIFT_CONSTRAINTS)
def shift_right(x: Operand, count: Operand, *, nearest: bool = False) -> Array:
    """``x >> count``, keeping the sign. It rounds down, or to the ``nearest`` with ties upwards.

    >>> shift_right(jnp.array([-3, 3]), 1, nearest=True)
    Array([-1,  2], dtype=int32)
    """
    return _apply_shift(_shift_and_round if nearest else jnp.right_shift, x, count)


@operator(category="arithmetic", error=bound_unrounded)
def count_leading_zeros(x: Operand) -> Array:
    """Count the zero bits above the highest set one.

    >>> count_leading_zeros(jnp.array([0, 1, -1]))
    Array([32, 31,  0], dtype=int32)
    """
    dtype = _get_integer_type("x", x)
    # Folded as a constant, a negative value would count -32.
    zeros = lax.clz(fence(_as_bits(as_working(x, dtype), dtype)))
    return (zeros - (bit_width(zeros.dtype) - bit_width(dtype))).astype(dtype)
