"""Softmax, its logarithm, and the logarithm of its denominator."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.arithmetic import multiply, subtract
from jaxref.ops.backward import cast_to_working, sum_to
from jaxref.ops.core.axis_mapping import Axes, make_reduction_mapping, map_other_axes, resolve_axes
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.element_trace import Element, ElementTrace, explain_row, format_number, get_row
from jaxref.ops.core.guards import fence, log1p, true_divide
from jaxref.ops.core.input_constraints import (
    NEEDS_UNIT_X,
    UNIT_RMS,
    ConstraintContext,
    InputConstraints,
)
from jaxref.ops.core.record import GradientCall
from jaxref.ops.core.rounding import (
    F64,
    Tensor,
    as_working,
    get_float_result_type,
    get_float_type,
    round_to,
)
from jaxref.ops.core.subnormals import BOUNDED_SLOPE, Underflow, UnderflowTrait
from jaxref.ops.core.summation import sum_axes
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    compute_sum_variance,
    get_coarse_log_error,
)
from jaxref.ops.functions import exp
from jaxref.ops.movement import reshape
from jaxref.ops.reduction import reduce_sum
from jaxref.tensors import DTypeLike, get_element_type, is_float

# About three times the range of exp in float32. A larger row maximum is taken as a mask's offset.
_MAX_LOGSUMEXP = 256


def _subtract_max(x: Tensor, axis: Axes) -> tuple[Array, tuple[int, ...]]:
    """Subtract each row's maximum, which keeps ``exp`` in range and changes no result."""
    axes, x = resolve_axes(axis, x.ndim), fence(as_working(x, get_float_type(x)))
    return x - lax.stop_gradient(fence(jnp.max(x, axes, keepdims=True, initial=-np.inf))), axes


def _compute_log_variances(context: ErrorContext, probabilities: Array) -> tuple[Array, Array, int]:
    """Return two components of the variance of ``log(probabilities)``, and the number of rows.

    The first is that of the element's exponential, with weight ``(1 - probabilities)**2``. The
    second is that of the rest of the computation.
    """
    shifted, axes = _subtract_max(context["x"], context["axis"])
    # The subtraction and exp's own range reduction both err in proportion to the exponent, by
    # eps / 2 in all. The polynomial adds a standard deviation of one epsilon.
    variance = jnp.square(context.eps * (1 + jnp.where(probabilities > 0, -shifted, 0) / 2))
    if (inherited := context.variance("x")) is not None:
        variance += jnp.where(probabilities > 0, inherited, 0)
    squares = jnp.square(probabilities)
    weighted, row = squares * variance, sum_axes(squares, axes)
    sum_variance = compute_sum_variance(
        jnp.ones_like(row), row, probabilities.size / max(row.size, 1), context.sum_eps
    )
    other_variance = jnp.maximum(sum_axes(weighted, axes) - weighted, 0)
    return variance, other_variance + (sum_variance + context.eps**2), row.size


def _bound_softmax(context: ErrorContext) -> ErrorBound | None:
    element_variance, rest_variance, row_count = _compute_log_variances(context, context.value)
    # Some kernels take exp(x - logsumexp(x)), and round that term. The cap excludes mask offsets.
    row_max = jnp.max(
        context["x"],
        resolve_axes(context["axis"], context.value.ndim),
        keepdims=True,
        initial=-np.inf,
    )
    rest_variance += jnp.square(context.eps * jnp.minimum(jnp.abs(row_max), _MAX_LOGSUMEXP)) / 12
    squares = jnp.square(context.value)
    variance = (
        jnp.square(1 - context.value) * (squares * element_variance) + squares * rest_variance
    )
    variance = jnp.where(context.value > 0, variance, 0)
    # Libraries flush results of exp below float32's normal range, and those that scale by
    # 2**(n - 1) flush up to 2**-125.5.
    underflow = jnp.where((context["x"] > -np.inf) & (context.dtype != F64), 2.0**-125, 0)
    return add_rounding_error(
        context, ErrorBound.normal(variance, row_count), ErrorBound.within(underflow)
    )


def _estimate_softmax_rms(context: ConstraintContext) -> float:
    shape = context.result.shape
    return 1.6 / max(math.prod(shape[x] for x in resolve_axes(context["axis"], len(shape))), 2)


def _build_softmax_gradient(call: GradientCall) -> Tensor:
    y = softmax(**call.arguments)
    return softmax_backward(y, call.dy, axis=call["axis"], dtype=call["x"].dtype)


def _explain_softmax(element: Element) -> ElementTrace:
    row, x = get_row(element).astype(F64), element.get_value(element["x"])
    return explain_row(
        element,
        f"x = {format_number(x)}, maximum {format_number(row.max())},"
        f" sum of exp(x - maximum) = {format_number(np.exp(row - row.max()).sum())}",
    )


@operator(
    category="normalization",
    error=_bound_softmax,
    axis_mapping=map_other_axes,
    input_constraints=InputConstraints({"x": UNIT_RMS}, estimate_rms=_estimate_softmax_rms),
    explain_element=_explain_softmax,
    vjp_rule=_build_softmax_gradient,
    underflow=Underflow(UnderflowTrait.DECAYING),
)
def softmax(
    x: Tensor, *, axis: Axes = -1, masked_as_zero: bool = False, dtype: DTypeLike = None
) -> Array:
    """Turn scores into probabilities: ``exp(x - max(x)) / sum(exp(x - max(x)))``.

    A row that is all ``-inf`` gives NaN, or zeros with ``masked_as_zero``.

    >>> softmax(jnp.array([1.0, 1.0, -jnp.inf]))
    Array([0.5, 0.5, 0. ], dtype=float32)
    """
    masked: Array | bool = False
    if masked_as_zero:
        masked = jnp.all(x == -np.inf, resolve_axes(axis, x.ndim), keepdims=True)
        x = jnp.where(masked, jnp.zeros_like(x), x)
    shifted, axes = _subtract_max(x, axis)
    exponentials = jnp.exp(shifted)
    probabilities = jnp.where(masked, 0, true_divide(exponentials, sum_axes(exponentials, axes)))
    return round_to(probabilities, get_float_result_type(dtype or x.dtype))


def _build_log_softmax_gradient(call: GradientCall) -> Tensor:
    y = log_softmax(**call.arguments)
    return log_softmax_backward(y, call.dy, axis=call["axis"], dtype=call["x"].dtype)


def _bound_log_softmax(context: ErrorContext) -> ErrorBound | None:
    probabilities = jnp.exp(context.value)
    element_variance, rest_variance, row_count = _compute_log_variances(context, probabilities)
    variance = jnp.square(1 - probabilities) * element_variance + rest_variance
    if (inherited := context.variance("x")) is not None:
        variance += jnp.where(probabilities > 0, 0, inherited)
    # Some kernels form max + log(sum) first, which is as large as x.
    variance += context.eps**2 * (
        jnp.square(context.value) + jnp.square(context["x"] - context.value) / 12
    )
    return add_rounding_error(
        context, ErrorBound.normal(variance, row_count), get_coarse_log_error(context)
    )


@operator(
    category="normalization",
    error=_bound_log_softmax,
    axis_mapping=map_other_axes,
    input_constraints=NEEDS_UNIT_X,
    explain_element=_explain_softmax,
    vjp_rule=_build_log_softmax_gradient,
    underflow=BOUNDED_SLOPE,
)
def log_softmax(x: Tensor, *, axis: Axes = -1, dtype: DTypeLike = None) -> Array:
    """Take the logarithm of ``softmax``: ``x - max(x) - log(sum(exp(x - max(x))))``.

    >>> log_softmax(jnp.array([0.0, -1000.0]))
    Array([    0., -1000.], dtype=float32)
    """
    shifted, axes = _subtract_max(x, axis)
    # Leaving the maximum's 1 out of the sum keeps a tiny log-probability from rounding to 0.
    is_max = shifted == 0
    rest = sum_axes(jnp.where(is_max, jnp.expm1(shifted), jnp.exp(shifted)), axes)
    rest += jnp.sum(is_max, axes, shifted.dtype, keepdims=True) - 1
    return round_to(shifted - log1p(rest), get_float_result_type(dtype or x.dtype))


def _bound_log_sum_exp(context: ErrorContext) -> ErrorBound | None:
    x, axes = context["x"], resolve_axes(context["axis"], context["x"].ndim)
    shifted = _subtract_max(x, axes)[0]
    log_sum = jnp.log(sum_axes(jnp.exp(shifted), axes))
    probabilities = jnp.exp(shifted - log_sum)

    def sum_weighted(weights: Array, values: Array) -> Array:
        return sum_axes(jnp.where(weights > 0, weights * values, 0), axes)

    # The terms are those of softmax's denominator.
    squares = jnp.square(probabilities)
    variance = sum_weighted(squares, jnp.square(context.eps * (1 - shifted / 2)))
    term_count = math.prod(x.shape[axis] for axis in axes)
    variance += compute_sum_variance(
        jnp.ones_like(log_sum), sum_axes(squares, axes), term_count, context.sum_eps
    )
    # The logarithm is approximate, and a kernel in base 2 rescales the maximum and the result.
    value = context.value.reshape(log_sum.shape)
    variance += context.eps**2 * (jnp.square(log_sum) + jnp.square(value) / 4)
    if (inherited := context.variance("x")) is not None:
        # The errors of a row may be fully correlated, as those of one query's scores are.
        variance += sum_weighted(probabilities, inherited)
    error = ErrorBound.normal(variance.reshape(context.value.shape))
    term_error = None
    if (term_dtype := context["term_dtype"]) is not None:
        # A short polynomial for exp errs in one direction, so the terms' errors do not average out.
        limit = get_element_type(term_dtype).epsilon / 2
        term_error = ErrorBound.shared(jnp.full_like(context.value, limit))
    return add_rounding_error(context, error, term_error, get_coarse_log_error(context))


def _build_log_sum_exp_gradient(call: GradientCall) -> Tensor:
    x = cast_to_working(call["x"])
    axes = resolve_axes(call["axis"], x.ndim)
    dy = reshape(call.dy, shape=[1 if i in axes else extent for i, extent in enumerate(x.shape)])
    return multiply(softmax(x, axis=call["axis"], masked_as_zero=True), cast_to_working(dy))


@operator(
    category="reduction",
    error=_bound_log_sum_exp,
    axis_mapping=make_reduction_mapping(),
    input_constraints=NEEDS_UNIT_X,
    explain_element=explain_row,
    vjp_rule=_build_log_sum_exp_gradient,
    underflow=BOUNDED_SLOPE,
)
def log_sum_exp(
    x: Tensor, *, axis: Axes = -1, keepdims: bool = False, term_dtype: DTypeLike = None
) -> Array:
    """Take the logarithm of softmax's denominator: ``max(x) + log(sum(exp(x - max(x))))``.

    A row that is all ``-inf`` gives ``-inf``, and has a gradient of zero. A conforming kernel may
    compute each exponential only to the precision of the float type ``term_dtype``.

    >>> log_sum_exp(jnp.array([[1000.0, -jnp.inf], [-jnp.inf, -jnp.inf]]))
    Array([1000.,  -inf], dtype=float32)
    """
    if term_dtype is not None and not is_float(term_dtype):
        raise JaxrefError(f"term_dtype={term_dtype.name} is not a float type")
    dtype, axes = get_float_type(x), resolve_axes(axis, x.ndim)
    wide = fence(as_working(x, dtype))
    row_max = lax.stop_gradient(fence(jnp.max(wide, axes, keepdims=True, initial=-np.inf)))
    row_max = jnp.where(jnp.isfinite(row_max), row_max, 0)
    sums = sum_axes(jnp.exp(wide - row_max), axes)
    y = jnp.where(sums == 0, -np.inf, row_max + jnp.log(jnp.where(sums == 0, 1, sums)))
    return round_to(y if keepdims else y.squeeze(axes), dtype)


@composite
def softmax_backward(y: Tensor, dy: Tensor, *, axis: Axes = -1, dtype: DTypeLike = None) -> Tensor:
    """The gradient of ``softmax``, from its result: ``y * (dy - sum(dy * y))``.

    >>> softmax_backward(jnp.array([0.5, 0.5]), jnp.array([1.0, 0.0]))
    Array([ 0.25, -0.25], dtype=float32)
    """
    dtype, y, dy = dtype or y.dtype, cast_to_working(y), cast_to_working(dy)
    mean = reduce_sum(multiply(dy, y), axis=axis, keepdims=True)
    return sum_to(multiply(y, subtract(dy, mean)), y.shape, dtype)


@composite
def log_softmax_backward(
    y: Tensor, dy: Tensor, *, axis: Axes = -1, dtype: DTypeLike = None
) -> Tensor:
    """The gradient of ``log_softmax``, from its result: ``dy - exp(y) * sum(dy)``.

    >>> log_softmax_backward(jnp.array([0.0, -jnp.inf]), jnp.array([1.0, 2.0]))
    Array([-2.,  2.], dtype=float32)
    """
    dtype, y, dy = dtype or y.dtype, cast_to_working(y), cast_to_working(dy)
    return sum_to(
        subtract(dy, multiply(exp(y), reduce_sum(dy, axis=axis, keepdims=True))), y.shape, dtype
    )
