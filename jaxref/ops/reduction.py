"""Reductions over axes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import Axes, make_reduction_mapping, resolve_axes
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import explain_row
from jaxref.ops.core.guards import compute_row_max, fence, true_divide
from jaxref.ops.core.input_constraints import (
    COPIES_X,
    FOLLOWS_X,
    NONZERO,
    ConstraintContext,
    InputConstraints,
    ValueConstraint,
)
from jaxref.ops.core.record import get_accumulator_type
from jaxref.ops.core.rounding import (
    Tensor,
    as_working,
    get_float_type,
    get_index_type,
    get_working_type,
    holds_values,
    require_available,
    round_to,
    saturate,
)
from jaxref.ops.core.subnormals import (
    BOUNDED_SLOPE,
    SUMMING,
    Underflow,
    UnderflowCall,
    estimate_any_exponent,
)
from jaxref.ops.core.summation import as_rows, sum_axes
from jaxref.ops.error_bounds.gradients import bound_linear_gradient, make_extremum_gradient_rule
from jaxref.ops.error_bounds.model import (
    MEAN_EXTRA_TERMS,
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    round_error_to_lsb,
)
from jaxref.ops.error_bounds.rules import (
    as_float64,
    compute_sum_error,
    make_extremum_rule,
    reject_infeasible_choices,
)
from jaxref.ops.error_bounds.subgradients import make_tie_rule
from jaxref.tensors import DTypeLike, is_float, limits
from jaxref.tensors.dtypes import get_element_type

NanMode = Literal["propagate", "ignore"]


def reduce_ignoring_nan(compute_max: Callable[[Array], Array], x: Array) -> Array:
    """Take maxima that are NaN only where every candidate is."""
    if not is_float(x.dtype):
        return compute_max(x)
    is_nan = jnp.isnan(x)
    any_number = compute_max(jnp.where(is_nan, -np.inf, jnp.zeros_like(x))) == 0
    return jnp.where(any_number, compute_max(jnp.where(is_nan, -np.inf, x)), np.nan)


def _reduce_rows(reduce: Callable[[Array], Array], x: Array, axis: Axes, keepdims: bool) -> Array:
    axes = resolve_axes(axis, x.ndim)
    y = reduce(as_rows(x, axes))
    return jnp.expand_dims(y, axes) if keepdims else y


def _count_elements(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[each] for each in resolve_axes(axis, x.ndim))


def get_sum_type(dtype: np.dtype, accumulator: np.dtype | None) -> np.dtype:
    """Return the type in which values of ``dtype`` are accumulated."""
    sum_dtype = get_accumulator_type(accumulator, dtype)
    if is_float(sum_dtype) != is_float(dtype) or sum_dtype == np.bool_:
        raise JaxrefError(f"{dtype.name} values cannot be added up in accumulator={sum_dtype.name}")
    if accumulator is None and dtype.kind == "u" and not holds_values(sum_dtype, dtype):
        sum_dtype = dtype
    return require_available(
        get_accumulator_type(None, sum_dtype, dtype) if is_float(dtype) else sum_dtype
    )


def _compute_sum(x: Tensor, axis: Axes, keepdims: bool, accumulator: np.dtype | None) -> Array:
    axes = resolve_axes(axis, x.ndim)
    sums = sum_axes(as_working(x, get_sum_type(x.dtype, accumulator)), axes)
    return sums if keepdims else sums.squeeze(axes)


def _bound_sum(context: ErrorContext, is_mean: bool = False) -> ErrorBound | None:
    x, count = as_float64(context["x"]), _count_elements(context["x"], context["axis"])

    def sum_terms(values: Array) -> Array:
        return _compute_sum(values, context["axis"], context["keepdims"], None)

    return add_rounding_error(
        context,
        compute_sum_error(
            context, sum_terms, x, count + MEAN_EXTRA_TERMS * is_mean, count if is_mean else 1
        ),
    )


def _count_reduced(context: ConstraintContext) -> float:
    return context["x"].size / max(context.result.size, 1)


@operator(
    category="reduction",
    error=_bound_sum,
    axis_mapping=make_reduction_mapping("sum"),
    input_constraints=InputConstraints(terms=("x",), count_terms=_count_reduced),
    explain_element=explain_row,
    gradient_error=bound_linear_gradient,
    underflow=SUMMING,
)
def reduce_sum(
    x: Tensor, *, axis: Axes = None, keepdims: bool = False, accumulator: DTypeLike = None
) -> Array:
    """Sum. Floats keep their type; integers are returned in the accumulator's, and wrap in it.

    >>> reduce_sum(jnp.array([[100, 100], [1, 2]], "int8"), axis=1)
    Array([200,   3], dtype=int32)
    """
    sums = _compute_sum(x, axis, keepdims, accumulator)
    return round_to(sums, x.dtype) if is_float(x.dtype) else sums.astype(accumulator or sums.dtype)


@operator(
    category="reduction",
    error=partial(_bound_sum, is_mean=True),
    axis_mapping=make_reduction_mapping("mean"),
    input_constraints=FOLLOWS_X,
    explain_element=explain_row,
    gradient_error=bound_linear_gradient,
    underflow=SUMMING,
)
def reduce_mean(
    x: Tensor, *, axis: Axes = None, keepdims: bool = False, accumulator: DTypeLike = None
) -> Array:
    """Average: ``sum(x) / count``.

    >>> reduce_mean(jnp.array([1.0, 2.0, 6.0]))
    Array(3., dtype=float32)
    """
    dtype = get_float_type(x)
    return round_to(
        true_divide(_compute_sum(x, axis, keepdims, accumulator), _count_elements(x, axis)), dtype
    )


def _bound_product(context: ErrorContext) -> ErrorBound | None:
    if not is_float(context.dtype):
        return None
    x, inherited = context["x"], context.variance("x")
    # Each multiplication's error is taken as uniform within an epsilon, twice that of rounding.
    relative_variance: Array | float = _count_elements(x, context["axis"]) * context.sum_eps**2 / 3
    if inherited is not None:
        relative_variances = jnp.where(inherited > 0, inherited / jnp.square(x), 0)
        relative_variance += _compute_sum(
            relative_variances, context["axis"], context["keepdims"], None
        )
    # Each partial product in the subnormal range is rounded to a multiple of the smallest value.
    working_type = get_element_type(get_working_type(context.dtype))
    smallest_normal = working_type.smallest_normal
    gradual = _count_elements(x, context["axis"]) * (smallest_normal * working_type.epsilon)
    underflow = ErrorBound.within(
        jnp.full_like(context.value, smallest_normal if context.allow.flush_subnormals else gradual)
    )
    return add_rounding_error(
        context, ErrorBound.normal(relative_variance * jnp.square(context.value)), underflow
    )


def _constrain_factors(context: ConstraintContext) -> ValueConstraint:
    return replace(NONZERO, octaves=min(1, 2 / math.sqrt(max(_count_reduced(context), 1))))


def _detect_product_underflow(call: UnderflowCall) -> Array:
    is_nonzero = (call.arguments["x"] != 0).astype(call.result.dtype)
    return (call.is_small & (call.apply({**call.arguments, "x": is_nonzero}) != 0)).any()


@operator(
    category="reduction",
    error=_bound_product,
    axis_mapping=make_reduction_mapping(),
    input_constraints=InputConstraints({"x": _constrain_factors}),
    explain_element=explain_row,
    underflow=Underflow(estimate_exponent=estimate_any_exponent, detect=_detect_product_underflow),
)
def reduce_product(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Multiply together.

    >>> reduce_product(jnp.array([2.0, 3.0, 4.0]))
    Array(24., dtype=float32)
    """
    values = fence(as_working(x, x.dtype))
    product = _reduce_rows(lambda rows: jnp.prod(rows, -1, rows.dtype), values, axis, keepdims)
    return round_to(product, x.dtype)


def _compute_max(x: Array, axis: Axes, keepdims: bool, nan: NanMode) -> Array:
    def reduce(rows: Array) -> Array:
        if not rows.shape[-1]:
            lowest = -np.inf if is_float(x.dtype) else limits(x.dtype)[0]
            return jnp.full(rows.shape[:-1], lowest, x.dtype)
        return (
            reduce_ignoring_nan(compute_row_max, rows) if nan == "ignore" else compute_row_max(rows)
        )

    return _reduce_rows(reduce, x, axis, keepdims)


def restore_type(extrema: Array, dtype: np.dtype) -> Array:
    """Convert from the working type, whose limit, the extremum of no elements, may not fit."""
    return saturate(extrema, dtype) if get_element_type(dtype).is_packed else extrema.astype(dtype)


def _reverse_order(x: Array) -> Array:
    return -x if is_float(x.dtype) else ~x


_bound_extremum = make_extremum_rule(
    lambda context, values: _compute_max(values, context["axis"], context["keepdims"], "propagate")
)


def _get_reduced_axes(arguments: Arguments) -> tuple[int, ...]:
    return tuple(resolve_axes(arguments["axis"], arguments["x"].ndim))


def _scatter_to_ties(sign: int, arguments: Arguments, error_radius: Array, dy: Array) -> Array:
    """Scatter ``dy`` to the elements that could be the extremum, where several could."""
    x, axes = arguments["x"] * sign, _get_reduced_axes(arguments)
    candidates = find_argmax_candidates(x, error_radius, axes)
    is_uncertain = (candidates * error_radius).any(axes, keepdims=True)
    is_tied = (candidates.sum(axes, keepdims=True) > 1) & is_uncertain
    return candidates * is_tied * dy.reshape(is_tied.shape)


@operator(
    category="selection",
    error=_bound_extremum,
    axis_mapping=make_reduction_mapping("max"),
    input_constraints=COPIES_X,
    explain_element=explain_row,
    gradient_error=make_extremum_gradient_rule(partial(_scatter_to_ties, 1)),
    underflow=BOUNDED_SLOPE,
    subgradients=make_tie_rule(partial(_scatter_to_ties, 1), _get_reduced_axes),
)
def reduce_max(
    x: Tensor, *, axis: Axes = None, keepdims: bool = False, nan: NanMode = "propagate"
) -> Array:
    """Take the largest element; for booleans, whether any is true.

    With ``nan="ignore"`` the result is NaN only if every element is. At a tie, the first maximum
    receives the gradient.

    >>> reduce_max(jnp.array([1.0, jnp.nan, 3.0]), nan="ignore")
    Array(3., dtype=float32)
    """
    return restore_type(_compute_max(as_working(x, x.dtype), axis, keepdims, nan), x.dtype)


@operator(
    category="selection",
    error=_bound_extremum,
    axis_mapping=make_reduction_mapping("min"),
    input_constraints=COPIES_X,
    explain_element=explain_row,
    gradient_error=make_extremum_gradient_rule(partial(_scatter_to_ties, -1)),
    underflow=BOUNDED_SLOPE,
    subgradients=make_tie_rule(partial(_scatter_to_ties, -1), _get_reduced_axes),
)
def reduce_min(
    x: Tensor, *, axis: Axes = None, keepdims: bool = False, nan: NanMode = "propagate"
) -> Array:
    """Take the smallest element, as ``reduce_max`` does; for booleans, whether all are true.

    >>> reduce_min(jnp.array([1.0, jnp.nan, 3.0]))
    Array(nan, dtype=float32)
    """
    largest = _compute_max(_reverse_order(as_working(x, x.dtype)), axis, keepdims, nan)
    return restore_type(_reverse_order(largest), x.dtype)


def find_argmax_candidates(x: Array, error_radius: Array, axis: Axes) -> Array:
    """Mark the elements that could be the maximum along ``axis``, within ``error_radius``."""
    return x + error_radius >= _compute_max(x - error_radius, axis, True, "ignore")


def _bound_argmax(context: ErrorContext, sign: int = 1) -> ErrorBound | None:
    error, axis = context.error("x"), context["axis"]
    if error is None:
        return None
    x = as_float64(context["x"]) * sign
    max_index, bounds = context.apply(keepdims=True), error.bound
    if axis is None:
        x, max_index, bounds, axis = x.ravel(), max_index.ravel(), bounds.ravel(), 0
    positions = jnp.expand_dims(jnp.arange(x.shape[axis]), range(1, x.ndim - axis % x.ndim))
    is_uncertain = (bounds > 0) | (jnp.take_along_axis(bounds, max_index, axis) > 0)
    candidates = find_argmax_candidates(x, bounds, axis) & is_uncertain
    distance = jnp.where(candidates, jnp.abs(positions - max_index), 0)
    bound = as_float64(distance.max(axis).reshape(context.value.shape))

    def is_feasible(actual: Array) -> Array:
        return (
            (candidates & (positions == actual.reshape(max_index.shape)))
            .any(axis)
            .reshape(actual.shape)
        )

    error = round_error_to_lsb(ErrorBound.within(bound))
    return reject_infeasible_choices(
        context, error, lambda actual: is_feasible(actual) | (actual == context.value)
    )


def _find_argmax(
    x: Array, axis: int | None, keepdims: bool, nan: NanMode, last: bool, dtype: np.dtype
) -> Array:
    largest = _compute_max(x, axis, True, nan)
    is_max = (x == largest) | (jnp.isnan(x) & jnp.isnan(largest))
    indices = jnp.argmax(jnp.flip(is_max, axis) if last else is_max, axis, keepdims=keepdims)
    extent = x.size if axis is None else x.shape[axis]
    return (extent - 1 - indices if last else indices).astype(get_index_type(dtype, extent))


@operator(
    category="selection",
    error=_bound_argmax,
    reads_actual=True,
    axis_mapping=make_reduction_mapping(),
    explain_element=explain_row,
)
def argmax(
    x: Tensor,
    *,
    axis: int | None = -1,
    keepdims: bool = False,
    nan: NanMode = "propagate",
    last: bool = False,
    dtype: DTypeLike = "int32",
) -> Array:
    """Find the index of the first (or ``last``) maximum. NaN is largest unless ignored.

    With ``axis=None``, the index is into the flattened tensor.

    >>> argmax(jnp.array([1.0, 3.0, 3.0]))
    Array(1, dtype=int32)
    """
    return _find_argmax(as_working(x, x.dtype), axis, keepdims, nan, last, dtype)


@operator(
    category="selection",
    error=partial(_bound_argmax, sign=-1),
    reads_actual=True,
    axis_mapping=make_reduction_mapping(),
    explain_element=explain_row,
)
def argmin(
    x: Tensor,
    *,
    axis: int | None = -1,
    keepdims: bool = False,
    nan: NanMode = "propagate",
    last: bool = False,
    dtype: DTypeLike = "int32",
) -> Array:
    """Find the index of the first (or ``last``) minimum. NaN is smallest unless ignored.

    With ``axis=None``, the index is into the flattened tensor.

    >>> argmin(jnp.array([1.0, 3.0, 1.0]), last=True)
    Array(2, dtype=int32)
    """
    values = _reverse_order(as_working(x, x.dtype))
    return _find_argmax(values, axis, keepdims, nan, last, dtype)
