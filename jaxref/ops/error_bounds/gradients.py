"""The error rules of gradients. An operator names its own in ``gradient_error``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
    get_epsilon,
    get_rounding_error,
)
from jaxref.ops.error_bounds.rules import (
    add_joint_jump,
    as_float64,
    compute_product_error,
    propagate_errors,
    propagate_interval,
)


@dataclass(frozen=True)
class ForwardCall:
    """The call that a ``pullback`` differentiates."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    wrt: str
    slots: Mapping[str, str]
    """For each of its tensors, the operand of the ``pullback`` that holds it."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]


GradientErrorRule: TypeAlias = Callable[[ErrorContext, ForwardCall], ErrorBound | None]
"""From the context of a ``pullback``, whose cotangent is ``dy``, to the error of its result."""


def bound_arithmetic_gradient(context: ErrorContext, _forward: ForwardCall) -> ErrorBound | None:
    """Bound ``dy`` times a derivative that takes a few correctly rounded operations."""
    # Up to four roundings of eps / 2, as in the divisor's gradient -dy * a * (1 / b) / b.
    limit = context.eps * 2 * jnp.abs(context.value)
    inherited = propagate_errors(context, propagate=_propagate_to_gradient)
    return add_rounding_error(context, inherited, ErrorBound.within(limit))


def bound_choice_gradient(context: ErrorContext, forward: ForwardCall) -> ErrorBound | None:
    """Bound the gradient of an operator that selects one of two operands by comparing them."""
    error = bound_arithmetic_gradient(context, forward)
    return add_joint_jump(_use_largest_cotangent(context), error, "first", "second")


def _use_largest_cotangent(context: ErrorContext) -> ErrorContext:
    """Return the call with the largest possible ``abs(dy)``, which scales a jump in the slope."""
    error = context.error("dy")
    dy = jnp.abs(context["dy"]) + (0 if error is None else error.bound)
    return replace(
        context, arguments={**context.arguments, "dy": dy}, results=[context.apply(dy=dy)]
    )


def _propagate_to_gradient(context: ErrorContext, operand: str, error: ErrorBound) -> ErrorBound:
    is_scaled = operand != "dy" and "dy" in context.errors
    return propagate_interval(
        _use_largest_cotangent(context) if is_scaled else context, operand, error
    )


def make_library_gradient_rule(
    derivative: Callable[[Array], Array] | None = None,
    subtrahend: Callable[[Array], Array] = jnp.zeros_like,
) -> GradientErrorRule:
    """Return the rule for the gradient of an elementwise library function.

    ``derivative`` maps the result to the slope, if kernels compute it from the saved result.
    ``subtrahend`` maps the result to a rounded term that cancels in the slope.
    """

    def bound_gradient(context: ErrorContext, forward: ForwardCall) -> ErrorBound | None:
        # A derivative such as 1 - tanh(x)**2 is a difference of terms near 1. It has up to
        # two library calls of 4 epsilons each, and range reduction errs in proportion to x.
        magnitude = jnp.abs(context.value) + jnp.abs(context["dy"])
        limit = context.eps * 8 * (1 + jnp.abs(as_float64(context["first"]))) * magnitude
        saved_result_error = derivative and _bound_saved_result(
            context, forward, derivative, subtrahend
        )
        return add_rounding_error(
            context, propagate_errors(context), ErrorBound.within(limit), saved_result_error
        )

    return bound_gradient


def _bound_saved_result(
    context: ErrorContext,
    forward: ForwardCall,
    derivative: Callable[[Array], Array],
    subtrahend: Callable[[Array], Array],
) -> ErrorBound:
    y = forward.function(**forward.arguments)
    radius, slope = get_rounding_error(y, context.dtype, None).bound, derivative(y)
    change = jnp.fmax(*(jnp.abs(derivative(y + step) - slope) for step in (radius, -radius)))
    # Kernels that work in 16 bits also round the derivative, in steps, before they multiply.
    rounding = get_epsilon(context.dtype) * jnp.abs(slope)
    rounding += get_rounding_error(subtrahend(y), context.dtype, None).bound
    return ErrorBound.within(jnp.abs(context["dy"]) * (change + rounding))


def make_contraction_gradient_rule(
    count_terms: Callable[[ForwardCall, Array], float],
) -> GradientErrorRule:
    """Return the rule for a product's gradient. ``count_terms(forward, dy)`` is the forward K."""

    def bound_gradient(context: ErrorContext, forward: ForwardCall) -> ErrorBound | None:
        primal, dy = forward.slots[forward.wrt], context["dy"]
        other = "second" if primal == "first" else "first"
        # The gradient does not depend on the factor that it is taken for.
        context.error(primal)

        def contract(dy: Array, factor: Array) -> Array:
            return context.apply(dy=dy, **{other: factor})

        term_count = count_terms(forward, dy) * (dy.size / max(context.value.size, 1))
        variances = context.variance("dy"), context.variance(other)
        error = compute_product_error(
            context, contract, ("dy", other), (dy, context[other]), variances, term_count
        )
        return add_rounding_error(context, error)

    return bound_gradient


def bound_linear_gradient(context: ErrorContext, forward: ForwardCall) -> ErrorBound | None:
    """Bound a sum of elements of ``dy``, with weights of one sign."""
    return add_rounding_error(context, compute_weighted_sum_error(context, forward))


def make_extremum_gradient_rule(
    scatter_to_ties: Callable[[Mapping[str, Any], Array, Array], Array],
) -> GradientErrorRule:
    """Return the rule for the gradient of a maximum or minimum.

    ``scatter_to_ties(arguments, error_radius, abs(dy))`` gives the gradient that may go to each
    element of ``x``, where several could be the extremum.
    """

    def bound_gradient(context: ErrorContext, forward: ForwardCall) -> ErrorBound | None:
        error, tie_error = compute_weighted_sum_error(context, forward), None
        if (inherited := context.error(forward.slots[forward.wrt])) is not None:
            max_dy = _use_largest_cotangent(context)["dy"]
            tie_gradient = scatter_to_ties(forward.arguments, inherited.bound, max_dy)
            tie_error = ErrorBound.within(tie_gradient)
        return add_rounding_error(context, error, tie_error)

    return bound_gradient


def compute_weighted_sum_error(
    context: ErrorContext,
    forward: ForwardCall,
    scatter_cotangent: Callable[[Array], Array] | None = None,
) -> ErrorBound | None:
    """Return the error, before the last rounding, of a gradient that is linear in ``dy``.

    ``scatter_cotangent`` applies the weights' magnitudes, and is needed if their signs differ.
    """
    scatter_cotangent = scatter_cotangent or (
        lambda dy: jnp.abs(context.merge_tiles(context.apply(dy=dy), "sum"))
    )
    dy = context["dy"]
    context.error(forward.slots[forward.wrt])
    term_count = jnp.maximum(
        scatter_cotangent(jnp.ones_like(dy)), dy.size / max(context.value.size, 1)
    )
    # The weight and its product are rounded, with a margin of 2. The roundings of the partial sums
    # grow as sqrt(term_count), and 2 epsilons are SIGMAS standard deviations of one rounding.
    epsilons = 2 + 2 * jnp.sqrt(term_count)
    local_error = ErrorBound.within(context.sum_eps * epsilons * scatter_cotangent(jnp.abs(dy)))
    if (error := context.error("dy")) is None:
        return local_error
    variance = jnp.square(scatter_cotangent(jnp.sqrt(error.variance)))
    return combine_errors(local_error, ErrorBound(variance, scatter_cotangent(error.bound)))
