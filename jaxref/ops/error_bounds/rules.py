"""The error rules that several operators share."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.ops.core.arguments import round_arithmetic_scalar
from jaxref.ops.core.rounding import F32, F64, Operand, saturate
from jaxref.ops.core.tensor_cores import TF32_FRACTION_BITS, simulates_hardware
from jaxref.ops.error_bounds.model import (
    SIGMAS,
    ErrorBound,
    ErrorContext,
    SingleErrorRule,
    add_rounding_error,
    combine_errors,
    compute_sum_variance,
    get_rounding_error,
    round_error_to_lsb,
)
from jaxref.ops.error_bounds.truncation import estimate_truncation_error, find_conforming_units
from jaxref.tensors import bit_width, is_float
from jaxref.tensors.dtypes import get_element_type

Propagator = Callable[[ErrorContext, str, ErrorBound], ErrorBound]


def reject_infeasible_choices(
    context: ErrorContext,
    error: ErrorBound,
    is_feasible: Callable[[Array], Array],
    residual_bound: Any = 0,
) -> ErrorBound:
    """Reduce the bound to ``residual_bound`` where ``is_feasible`` rejects the actual result."""
    if context.actual is None:
        return error
    is_accepted = jnp.isnan(context.actual) | is_feasible(context.actual) | (error.bound == np.inf)
    return replace(error, bound=jnp.where(is_accepted, error.bound, residual_bound))


def as_float64(x: Operand) -> Array:
    """Return integers, booleans or float64 values as float64."""
    return jnp.asarray(float(x) if isinstance(x, int) else x).astype(F64)


def bound_exact(_context: ErrorContext) -> None:
    """The rule for integer operators: exact operands give an exact result."""


def bound_unknown(context: ErrorContext) -> list[ErrorBound | None]:
    """The default rule. Integers from integers are exact, and anything else is unbounded."""
    operands = jax.tree.leaves([context[name] for name in context.operands])
    if not any(map(is_float, [*context.dtypes, *map(jnp.result_type, operands)])):
        return [None] * len(context.results)
    return [ErrorBound.within(jnp.full(x.shape, np.inf)) for x in context.results]


def compute_endpoint_changes(
    context: ErrorContext, operand: str, error_radius: Array
) -> list[Array]:
    """Return the changes in the result when one operand moves by ``-+error_radius``."""
    x = jnp.asarray(context[operand])
    ends = [as_float64(x) - error_radius, as_float64(x) + error_radius]
    if x.dtype == np.bool_:
        ends = [ends[0] >= 1, ends[1] > 0]
    elif not is_float(x.dtype):
        ends = [saturate(end, x.dtype) for end in ends]
    return [as_float64(context.apply(**{operand: end})) - as_float64(context.value) for end in ends]


def get_max_change(changes: list[Array], error_radius: Array) -> Array:
    """Return the larger of the two ``compute_endpoint_changes``."""
    # One end may leave the domain, as under a square root; the other is then used for both.
    return jnp.where(error_radius < np.inf, jnp.fmax(*map(jnp.abs, changes)), np.inf)


def propagate_interval(context: ErrorContext, operand: str, error: ErrorBound) -> ErrorBound:
    """Propagate one operand's error by evaluating the operator at both ends of its interval."""
    return _scale_to_bound(
        error, get_max_change(compute_endpoint_changes(context, operand, error.bound), error.bound)
    )


def _scale_to_bound(error: ErrorBound, max_change: Array) -> ErrorBound:
    """Scale an error so that its bound is ``max_change``."""
    slope = max_change / jnp.where(error.bound > 0, error.bound, 1)
    return ErrorBound(jnp.square(slope) * error.variance, max_change)


def propagate_errors(
    context: ErrorContext, *operands: str, propagate: Propagator = propagate_interval
) -> ErrorBound | None:
    """Propagate the errors of an elementwise operator's operands to its result."""
    parts = [
        propagate(context, operand, error)
        for operand in operands or context.operands
        if (error := context.error(operand)) is not None
    ]
    error = combine_errors(*parts)
    if error is None or len(parts) == 1:
        return error
    # Along a residual chain, a sum of bounds would grow faster than any actual error.
    return replace(error, bound=jnp.minimum(error.bound, SIGMAS * jnp.sqrt(error.variance)))


def add_joint_jump(
    context: ErrorContext, error: ErrorBound | None, first: str, second: str
) -> ErrorBound | None:
    """Add the jump at a discontinuity that two operands' errors can reach only together."""
    errors = context.error(first), context.error(second)
    if error is None or errors[0] is None or errors[1] is None:
        return error
    ends = [
        (context[name] - each.bound, context[name] + each.bound)
        for name, each in zip((first, second), errors, strict=True)
    ]
    corners = (context.apply(**{first: a, second: b}) for a, b in itertools.product(*ends))
    change = functools.reduce(jnp.fmax, (jnp.abs(x - context.value) for x in corners))
    # Without a jump, the change is the sum of the two operands' effects, each within the bound.
    return combine_errors(error, ErrorBound.within(jnp.where(change > 2 * error.bound, change, 0)))


def bound_unrounded(context: ErrorContext) -> ErrorBound | None:
    """The rule for elementwise operators that round nothing, such as ``maximum``."""
    error = propagate_errors(context)
    return error if error is None or is_float(context.dtype) else round_error_to_lsb(error)


def bound_clamp(context: ErrorContext) -> ErrorBound | None:
    """``bound_unrounded``, in fewer operations, for ``clamp`` and ``relu``."""
    if not is_float(context.dtype) or context.errors.keys() != {"x"}:
        return bound_unrounded(context)
    error, x, y = context.error("x"), context["x"], context.value
    low, high = (
        as_float64(context.arguments.get("low", 0)),
        as_float64(context.arguments.get("high", np.inf)),
    )
    up = jnp.where(x + error.bound > high, high, x + error.bound) - y
    down = y - jnp.where(x - error.bound < low, low, x - error.bound)
    max_change = jnp.where(up > down, up, down)
    return _scale_to_bound(
        error, jnp.where(error.bound < np.inf, jnp.where(max_change > 0, max_change, 0), np.inf)
    )


def bound_integral(context: ErrorContext) -> ErrorBound | None:
    """The rule for elementwise operators whose results are integers, such as ``floor``."""
    error = propagate_errors(context)
    return error and reject_infeasible_choices(
        context, round_error_to_lsb(error), lambda actual: actual == jnp.floor(actual)
    )


def get_scalar_error(context: ErrorContext) -> ErrorBound | None:
    """Return the effect of rounding a Python scalar to a 16-bit or 8-bit result type.

    NumPy and JAX round it, while PyTorch and most kernels keep it in float32.
    """
    promotion = context.promotion
    if not (promotion.arithmetic and is_float(context.dtype)):
        return None
    for name in (name for name in promotion.operands if isinstance(context[name], float)):
        scalar = round_arithmetic_scalar(context[name], context.dtype)
        if abs(scalar - context[name]) > 0:
            change = jnp.abs(context.apply(**{name: scalar}) - context.value)
            return ErrorBound.shared(change)
    return None


def get_float32_rounding(context: ErrorContext) -> ErrorBound | None:
    """Return the error of holding a result in float32 before it is rounded to a narrower type."""
    is_narrow = is_float(context.dtype) and bit_width(context.dtype) < 32
    return get_rounding_error(context.value, F32, None) if is_narrow else None


def make_correctly_rounded_rule(propagate: Propagator = propagate_interval) -> SingleErrorRule:
    """Return the rule for an elementwise operator that IEEE 754 defines, such as ``add``.

    ``propagate`` may be a cheaper form of ``propagate_interval``, for floats.
    """

    def bound_result(context: ErrorContext) -> ErrorBound | None:
        inherited = propagate_errors(
            context, propagate=propagate if is_float(context.dtype) else propagate_interval
        )
        has_scalar = any(isinstance(context[name], float) for name in context.operands)
        intermediate = get_float32_rounding(context) if has_scalar else None
        return add_rounding_error(context, inherited, get_scalar_error(context), intermediate)

    return bound_result


def make_library_rule(get_budget: Callable[[Array, Array], Array]) -> SingleErrorRule:
    """Return the rule for a library function.

    ``get_budget(abs(x), abs(y))`` bounds a conforming library's error, in units of the working
    type's epsilon. Libraries may also flush results below float32's normal range.
    """

    def bound_result(context: ErrorContext) -> ErrorBound | None:
        if not is_float(context.dtype):
            return bound_unrounded(context)
        x, y = jnp.abs(as_float64(context[context.operands[0]])), jnp.abs(context.value)
        limit = context.eps * get_budget(
            *(jnp.where(magnitude < np.inf, magnitude, 0) for magnitude in (x, y))
        )
        underflow = 0.0 if context.dtype == F64 else get_element_type(F32).smallest_normal
        return add_rounding_error(
            context,
            propagate_errors(context),
            ErrorBound.within(limit + underflow),
            get_scalar_error(context),
        )

    return bound_result


def make_movement_rule(*operands: str) -> SingleErrorRule:
    """Return the rule for an operator that copies the elements of ``operands`` to new indices."""

    def bound_result(context: ErrorContext) -> ErrorBound | None:
        errors = {name: context.error(name) for name in operands}
        if all(error is None for error in errors.values()):
            return None

        def move_field(field: str) -> Array:
            return context.apply(
                **{name: _get_error_field(context[name], errors[name], field) for name in operands}
            )

        first = errors[operands[0]]
        step = _get_uniform_step(first) if isinstance(first, ErrorBound) else None
        return ErrorBound(move_field("variance"), move_field("bound"), step=step)

    return bound_result


def _get_uniform_step(error: ErrorBound) -> Array | float | None:
    """Return the quantization step if it is uniform, and so invariant under movement."""
    return None if error.step is None or np.size(error.step) > 1 else error.step


def _get_error_field(operand: Any, error: Any, field: str) -> Any:
    if isinstance(operand, tuple):
        errors = error or (None,) * len(operand)
        return tuple(
            _get_error_field(item, each, field) for item, each in zip(operand, errors, strict=True)
        )
    return jnp.zeros(jnp.shape(operand), F64) if error is None else getattr(error, field)


def make_extremum_rule(compute_max: Callable[[ErrorContext, Array], Array]) -> SingleErrorRule:
    """Return the rule for a maximum or minimum over many elements of ``x``.

    ``compute_max(context, values)`` reduces other values over the same elements.
    """

    def bound_result(context: ErrorContext) -> ErrorBound | None:
        error = context.error("x")
        if error is None:
            return None
        bound = _compute_monotonic_change(context, error.bound)
        max_variance = context.merge_tiles(compute_max(context, error.variance), "max")
        variance = jnp.minimum(max_variance, jnp.square(bound))
        return ErrorBound(variance, bound, step=_get_uniform_step(error))

    return bound_result


def _compute_monotonic_change(context: ErrorContext, error_radius: Array) -> Array:
    x, y = as_float64(context["x"]), as_float64(context.value)
    high, low = (context.merge_tiles(context.apply(x=x + d)) for d in (error_radius, -error_radius))
    return jnp.maximum(high - y, y - low)


def merge_sums(context: ErrorContext, compute_sums: Callable[..., Array]) -> Callable[..., Array]:
    """Return ``compute_sums``, declared as additive over slices of the operator's reduced axes."""
    return lambda *terms: context.merge_tiles(compute_sums(*terms), "sum")


def compute_product_error(
    context: ErrorContext,
    contract: Callable[[Array, Array], Array],
    operands: tuple[str, str],
    factors: tuple[Array, Array],
    variances: tuple[Array | None, Array | None],
    term_count: float,
    bias: Operand | None = None,
) -> ErrorBound | None:
    """Return the error, before the last rounding, of sums of ``term_count`` products and a bias.

    ``contract`` is the operator as a plain bilinear function of the two ``operands``, and ``bias``
    is broadcastable to its result.
    """
    if not is_float(context.dtype) and all(variance is None for variance in variances):
        return None
    contract = merge_sums(context, contract)
    first, second = (jnp.square(factor) for factor in factors)
    squares = contract(first, second)
    dtypes = context.find_factor_dtypes(operands)
    simulated = simulates_hardware(context.arguments)
    if simulated:
        variances = (
            _add_operand_rounding(variances[0], first, dtypes[0]),
            _add_operand_rounding(variances[1], second, dtypes[1]),
        )
    parts = []
    if variances[0] is not None:
        parts.append(contract(variances[0], second))
    if variances[1] is not None:
        parts.append(contract(first, variances[1]))
    bits = context.allow.operand_bits
    if bits and not any(get_element_type(x).fraction_bits > bits for x in dtypes):
        bits = None
    if bits:
        # Truncation is uniform on 0..2**-bits, with mean square 4**-bits / 3, in both factors.
        parts.append(squares * (2 * 4.0**-bits / 3))
    inherited = functools.reduce(jnp.add, parts) if parts else None
    offset = 0.0 if bias is None else as_float64(bias)
    result = as_float64(context.value) - offset
    variance = compute_sum_variance(result, squares, term_count, context.sum_eps, inherited)
    # Narrowing hardware may truncate, which is a bias by design: no evidence of a fault.
    independent_error_count = 1 if bits else None
    # The bias may start the sum, which adds bias * (bias + sum) to each partial sum's mean square.
    if has_bias := bias is not None and is_float(context.dtype):
        variance += context.sum_eps**2 / 12 * term_count * jnp.abs(offset * context.value)
    error: ErrorBound | None = ErrorBound.normal(variance, independent_error_count)
    units = find_conforming_units(dtypes[0], dtypes[1], context.allow)
    if units and not simulated and context.accumulator != F64:
        # float32 counts signs exactly up to 2**24, and is faster than float64.
        sign_sums = contract(*(jnp.sign(factor).astype(F32) for factor in factors))
        truncation = estimate_truncation_error(
            units, result, squares, sign_sums, offset, term_count
        )
        error = combine_errors(error, truncation)
    # Or the bias may be added to a sum that was already rounded to the result's type.
    return (
        combine_errors(error, get_rounding_error(result, context.dtype, error))
        if has_bias
        else error
    )


def _add_operand_rounding(variance: Array | None, squares: Array, dtype: np.dtype) -> Array | None:
    """A simulated tensor core rounds an uncertain operand, so the reference has that error too."""
    # The two roundings to a narrow type are independent. A TF32 truncation is uniform on one ULP.
    if variance is None or dtype != F32:
        return None if variance is None else 2 * variance
    return variance + jnp.where(variance > 0, squares * 4.0**-TF32_FRACTION_BITS / 3, 0)


def compute_sum_error(
    context: ErrorContext,
    sum_terms: Callable[[Array], Array],
    x: Array,
    term_count: Any,
    divisor: Any = 1,
) -> ErrorBound | None:
    """Return the error, before the last rounding, of ``sum_terms(x) / divisor``."""
    inherited = context.variance("x")
    if not is_float(context.dtype) and inherited is None:
        return None
    sum_terms = merge_sums(context, sum_terms)
    inherited = None if inherited is None else sum_terms(inherited)
    variance = compute_sum_variance(
        sum_terms(x), sum_terms(jnp.square(x)), term_count, context.sum_eps, inherited
    )
    return ErrorBound.normal(variance / jnp.square(as_float64(divisor)))
