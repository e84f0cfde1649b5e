"""The gradients that conform at a kink. An operator names its rule in ``subgradients``.

A rule returns a gradient that is valid by construction, and the device's result only selects it.
So the comparison that follows needs no tolerance beyond rounding.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.ops.error_bounds.gradients import ForwardCall
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    combine_errors,
    get_epsilon,
    get_rounding_error,
)
from jaxref.ops.error_bounds.rules import as_float64

# A displacement that survives in float64 only beside 0.
_TINY = 2.0**-1000
# Curvature changes a slope by less than this fraction over the margin of a kink.
_MIN_RELATIVE_JUMP = 2.0**-12

SubgradientRule: TypeAlias = Callable[[ErrorContext, ForwardCall, Array], tuple[Array, Array]]
"""From the context of a ``pullback`` and the device's result, to the nearest valid gradient and the
error with which a kernel computes it. The device's result is finite, or NaN where it is not known.
"""
TieConvention: TypeAlias = Callable[[Array], Array]
"""A linear map that distributes the ``dy`` of each tied window among its equal extrema."""


def select_subgradient(
    context: ErrorContext, forward: ForwardCall, error: ErrorBound | None, rule: SubgradientRule
) -> tuple[Array, ErrorBound | None]:
    """Return the valid gradient nearest to the device's, and its error.

    Where the device's is not known, that is the default gradient: a bound that covered the other
    subgradients would also cover invalid ones.
    """
    value, actual = context.value, context.actual
    if actual is None:
        return value, error
    actual = jnp.where(jnp.isfinite(actual - value), actual, jnp.nan)
    reference, radius = rule(context, forward, actual)
    rounding = get_rounding_error(reference, context.dtype, None).bound
    radius += jnp.where(jnp.abs(reference - value) > 0, rounding, 0)
    # A kernel makes the same choice at every kink, so these errors are not independent.
    return reference, combine_errors(error, ErrorBound(jnp.square(3 * radius), radius))


def _get_cotangent_radius(context: ErrorContext) -> Array:
    """Return the error of a fraction of ``dy``: its own, and that of two roundings."""
    error, dy = context.error("dy"), jnp.nan_to_num(context["dy"], posinf=0, neginf=0)
    rounding = max(get_epsilon(context.dtype), context.sum_eps) * jnp.abs(dy)
    return rounding if error is None else rounding + error.bound


def make_kink_rule(
    get_margin: Callable[[ErrorContext, ForwardCall], Any] = lambda _context, _forward: 0,
) -> SubgradientRule:
    """Return the rule of an elementwise operator: any slope between the one-sided ones.

    ``get_margin`` returns how far from the kink a kernel's rounded arithmetic may locate it.
    """

    def find_subgradient(
        context: ErrorContext, forward: ForwardCall, actual: Array
    ) -> tuple[Array, Array]:
        slot, dy, value = forward.slots[forward.wrt], context["dy"], context.value
        x = as_float64(context[slot])
        step = jnp.abs(x) * 2.0**-51 + _TINY + get_margin(context, forward)
        step = jnp.where(jnp.isfinite(step), step, 0)
        slopes = [context.apply(dy=jnp.ones_like(dy), **{slot: x + each}) for each in (-step, step)]
        ends = jnp.stack([value, *(slope * dy for slope in slopes)])
        nearest = jnp.clip(actual, ends.min(0), ends.max(0))
        jump = jnp.abs(slopes[1] - slopes[0])
        is_kink = (jump > _MIN_RELATIVE_JUMP * jnp.abs(slopes[0])) & jnp.isfinite(nearest + jump)
        is_changed = is_kink & (nearest != value)
        return (
            jnp.where(is_changed, nearest, value),
            jnp.where(is_changed, jump * _get_cotangent_radius(context), 0),
        )

    return find_subgradient


def find_choice_subgradient(
    context: ErrorContext, forward: ForwardCall, actual: Array
) -> tuple[Array, Array]:
    """The rule of an operator that selects one of two operands by comparing them.

    The gradients of two tensors are checked separately. At a tie each is the default or ``dy / 2``,
    which excludes giving ``dy`` to both or to neither.
    """
    nearest, radius = make_kink_rule()(context, forward, actual)
    if len(forward.slots) == 1:
        return nearest, radius
    half = context["dy"] / 2
    is_split = jnp.abs(nearest - half) < jnp.abs(nearest - context.value)
    return jnp.where(is_split, half, context.value), jnp.where(is_split, radius, 0)


def make_tie_rule(
    scatter_to_ties: Callable[[Mapping[str, Any], Array, Array], Array],
    get_reduced_axes: Callable[[Mapping[str, Any]], Iterable[int]],
    list_conventions: Callable[[Mapping[str, Any], Array], Iterable[TieConvention]] | None = None,
) -> SubgradientRule:
    """Return the rule of a maximum or minimum: equal extrema share ``dy``.

    ``scatter_to_ties`` is as for ``make_extremum_gradient_rule``. The shares are proportional to
    the device's result, which reproduces every valid gradient unless windows overlap. For those,
    ``list_conventions(arguments, error_radius)`` adds candidates. One candidate is selected for
    each slice along ``get_reduced_axes(arguments)``.
    """

    def find_subgradient(
        context: ErrorContext, forward: ForwardCall, actual: Array
    ) -> tuple[Array, Array]:
        arguments, value = forward.arguments, context.value
        tie_radius, axes = jnp.full(value.shape, _TINY), tuple(get_reduced_axes(arguments))
        scatter = partial(scatter_to_ties, arguments, tie_radius)
        tie_counts, transpose = jax.vjp(scatter, jnp.ones_like(context["dy"]))

        def sum_over_ties(values: Array) -> Array:
            return transpose(values)[0]

        def compute_distance(gradient: Array) -> Array:
            is_compared = (tie_counts > 0) & ~jnp.isnan(actual)
            return jnp.where(is_compared, jnp.abs(gradient - actual), 0).sum(axes, keepdims=True)

        is_tied = sum_over_ties(jnp.ones_like(tie_counts)) > 0
        is_tied &= jnp.isfinite(context["dy"]) & ~jnp.isnan(forward.function(**arguments))
        dy, dy_radius = (
            jnp.where(is_tied, x, 0) for x in (context["dy"], _get_cotangent_radius(context))
        )
        untied_gradient = value - context.apply(dy=dy)
        weights = jnp.nan_to_num(jnp.abs(actual - untied_gradient))
        # A window whose weights are all 0 is split evenly, so that its shares still sum to dy.
        is_empty = is_tied & (sum_over_ties(weights) == 0)
        weights = jnp.where(scatter(as_float64(is_empty)) > 0, 1, weights)
        totals = jnp.where(is_tied, sum_over_ties(weights), 1)
        conventions = list(list_conventions(arguments, tie_radius)) if list_conventions else []
        conventions.append(lambda x: weights * scatter(x / totals))

        nearest, radius = value, jnp.zeros_like(value)
        for distribute in conventions:
            candidate = untied_gradient + distribute(dy)
            # A candidate that differs by rounding alone does not replace an earlier one.
            is_nearer = 2 * compute_distance(candidate) < compute_distance(nearest)
            nearest = jnp.where(is_nearer, candidate, nearest)
            radius = jnp.where(is_nearer, distribute(dy_radius), radius)
        return nearest, radius * jnp.sqrt(tie_counts)

    return find_subgradient
