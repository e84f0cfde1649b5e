"""Operators in which an element's result depends on those before it, by index or by value."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxref.ops.core.axis_mapping import map_other_axes, resolve_axes
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import explain_row
from jaxref.ops.core.guards import fence
from jaxref.ops.core.rounding import Tensor, as_working, get_index_type, round_to
from jaxref.ops.core.subnormals import SUMMING
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    round_error_to_lsb,
)
from jaxref.ops.error_bounds.rules import as_float64, compute_sum_error, reject_infeasible_choices
from jaxref.tensors import DTypeLike


def _bound_cumulative_sum(context: ErrorContext) -> ErrorBound | None:
    x = as_float64(context["x"])

    def sum_terms(values: Array) -> Array:
        return context.apply(x=values)

    error = compute_sum_error(context, sum_terms, x, sum_terms(jnp.ones_like(x)))
    # Each sum includes the errors of all earlier sums, so a row is one independent error.
    row_count = x.size // max(x.shape[context["axis"]], 1)
    return add_rounding_error(context, error and replace(error, independent_error_count=row_count))


@operator(
    category="reduction",
    error=_bound_cumulative_sum,
    explain_element=explain_row,
    underflow=SUMMING,
)
def cumulative_sum(x: Tensor, *, axis: int = -1) -> Array:
    """``y[i] = x[0] + ... + x[i]`` along ``axis``. Integers wrap.

    >>> cumulative_sum(jnp.array([1, 2, 3]))
    Array([1, 3, 6], dtype=int32)
    """
    values = fence(as_working(x, x.dtype))
    return round_to(lax.cumsum(values, resolve_axes(axis, x.ndim)[0]), x.dtype)


def _bound_argsort(context: ErrorContext) -> ErrorBound | None:
    error, axis = context.error("x"), resolve_axes(context["axis"], context.value.ndim)[0]
    if error is None:
        return None
    signed = as_float64(context["x"]) * (-1 if context["descending"] else 1)
    x, error_radius = (
        jnp.moveaxis(jnp.take_along_axis(each, context.value, axis), axis, -1)
        for each in (signed, jnp.broadcast_to(error.bound, signed.shape))
    )
    # An index is certain if no element before or after it in sorted order can cross it.
    last_axis = x.ndim - 1
    highest, lowest = (
        lax.cummax(x + error_radius, last_axis),
        lax.cummin(x - error_radius, last_axis, reverse=True),
    )
    may_swap = highest[..., :-1] > lowest[..., 1:]
    batch_padding = [(0, 0)] * last_axis
    is_uncertain = jnp.pad(may_swap, [*batch_padding, (1, 0)]) | jnp.pad(
        may_swap, [*batch_padding, (0, 1)]
    )

    def is_feasible(actual: Array) -> Array:
        chosen = jnp.take_along_axis(signed, actual.astype(int), axis, mode="clip")
        distance = jnp.abs(chosen - jnp.moveaxis(x, -1, axis))
        # Neither the chosen element nor the expected one is off by more than the largest bound.
        is_too_far = distance > 2 * jnp.moveaxis(error_radius, -1, axis).max(axis, keepdims=True)
        return (actual >= 0) & (actual < x.shape[-1]) & ~is_too_far

    bound = jnp.moveaxis(as_float64(is_uncertain), -1, axis) * (x.shape[-1] - 1)
    return reject_infeasible_choices(
        context, round_error_to_lsb(ErrorBound.within(bound)), is_feasible
    )


@operator(
    category="selection",
    error=_bound_argsort,
    reads_actual=True,
    axis_mapping=map_other_axes,
    explain_element=explain_row,
)
def argsort(
    x: Tensor, *, axis: int = -1, descending: bool = False, dtype: DTypeLike = "int32"
) -> Array:
    """Find the indices that sort ``axis``. Equal elements keep their order, and NaN is largest.

    >>> argsort(jnp.array([2.0, 9.0, 2.0]), descending=True)
    Array([1, 0, 2], dtype=int32)
    """
    values = as_working(x, x.dtype)
    resolved_axis = resolve_axes(axis, x.ndim)[0]
    dtype = get_index_type(dtype, x.shape[resolved_axis])
    return jnp.argsort(values, resolved_axis, stable=True, descending=descending).astype(dtype)
