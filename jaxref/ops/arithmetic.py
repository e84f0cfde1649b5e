"""Elementwise arithmetic. Operands broadcast, floats are rounded once, and integers wrap."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.guards import select_larger, select_smaller, true_divide
from jaxref.ops.core.input_constraints import (
    FOLLOWS_X,
    NONZERO,
    POSITIVE,
    ConstraintContext,
    InputConstraints,
    ValueConstraint,
)
from jaxref.ops.core.promotion import ARITHMETIC, BINARY, Promotion
from jaxref.ops.core.rounding import (
    Operand,
    Rounding,
    apply_elementwise,
    apply_float_function,
    get_common_type,
    round_to_integer,
)
from jaxref.ops.core.subnormals import (
    BOUNDED_SLOPE,
    SCALING,
    ExponentRanges,
    Underflow,
    UnderflowTrait,
)
from jaxref.ops.core.validation import require_range
from jaxref.ops.error_bounds.gradients import bound_choice_gradient
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    get_rounding_error,
)
from jaxref.ops.error_bounds.rules import (
    add_joint_jump,
    as_float64,
    bound_clamp,
    bound_integral,
    bound_unrounded,
    get_scalar_error,
    make_correctly_rounded_rule,
    propagate_errors,
    propagate_interval,
)
from jaxref.ops.error_bounds.subgradients import find_choice_subgradient, make_kink_rule
from jaxref.ops.reduction import NanMode
from jaxref.tensors import is_float


def _propagate_term(context: ErrorContext, _operand: str, error: ErrorBound) -> ErrorBound:
    # A far larger term, such as the offset of a mask, absorbs the error in float64, whose half
    # spacing is at least 2**-54 of the value.
    magnitude = jnp.abs(context.value)
    is_significant = (error.bound >= magnitude * 2.0**-54) | (error.bound == np.inf)
    # As in ``propagate_interval``, the effect on an exact NaN or infinity is NaN.
    return ErrorBound(
        jnp.where(is_significant, error.variance, 0),
        jnp.where(is_significant, error.bound, magnitude * 0),
    )


def _scale_error(
    context: ErrorContext, operand: str, error: ErrorBound, slope: Array
) -> ErrorBound:
    """Return the effect of an operand that is multiplied by ``slope``."""
    # In a product with infinity, only an uncertain sign matters.
    is_sign_uncertain = (error.bound > jnp.abs(as_float64(context[operand]))) & ~jnp.isnan(
        context.value
    )
    nonfinite_error = jnp.where(is_sign_uncertain | (error.bound == np.inf), np.inf, np.nan)
    is_finite = jnp.isfinite(context.value)
    return ErrorBound(
        jnp.where(is_finite, error.variance * jnp.square(slope), nonfinite_error),
        jnp.where(is_finite, error.bound * jnp.abs(slope), nonfinite_error),
    )


def _propagate_factor(context: ErrorContext, operand: str, error: ErrorBound) -> ErrorBound:
    return _scale_error(
        context, operand, error, as_float64(context["b" if operand == "a" else "a"])
    )


def _propagate_quotient(context: ErrorContext, operand: str, error: ErrorBound) -> ErrorBound:
    if operand == "b":
        return propagate_interval(context, operand, error)
    return _scale_error(context, operand, error, 1 / as_float64(context["b"]))


_bound_sum = make_correctly_rounded_rule(_propagate_term)


_SUM_UNDERFLOW = Underflow(
    UnderflowTrait.BOUNDED_SLOPE
    | UnderflowTrait.PROPAGATING
    | UnderflowTrait.CANCELLING_ELEMENTWISE
)


@operator(
    category="arithmetic",
    error=_bound_sum,
    promotion=ARITHMETIC,
    input_constraints=InputConstraints(terms=("a", "b")),
    underflow=_SUM_UNDERFLOW,
)
def add(a: Operand, b: Operand) -> Array:
    """``a + b``.

    >>> add(jnp.array([1.0, 2.0]), 0.5)
    Array([1.5, 2.5], dtype=float32)
    """
    return apply_elementwise(jnp.add, a, b)


@operator(
    category="arithmetic",
    error=_bound_sum,
    promotion=ARITHMETIC,
    input_constraints=InputConstraints(terms=("a", "b"), keeps_sign=False),
    underflow=_SUM_UNDERFLOW,
)
def subtract(a: Operand, b: Operand) -> Array:
    """``a - b``.

    >>> subtract(jnp.array([-128], "int8"), 1)
    Array([127], dtype=int8)
    """
    return apply_elementwise(jnp.subtract, a, b)


def _constrain_factor(name: str, context: ConstraintContext) -> ValueConstraint | None:
    """A factor of one element is a scale."""
    return replace(POSITIVE, rms=math.inf, octaves=0.5) if context[name].size == 1 else None


@operator(
    category="arithmetic",
    error=make_correctly_rounded_rule(_propagate_factor),
    promotion=ARITHMETIC,
    input_constraints=InputConstraints(
        {name: partial(_constrain_factor, name) for name in "ab"}, factors=("a", "b")
    ),
    underflow=Underflow(SCALING | UnderflowTrait.BOUNDED_SLOPE, ("a", "b")),
)
def multiply(a: Operand, b: Operand) -> Array:
    """``a * b``.

    >>> multiply(jnp.array([1.0, 2.0]), 3.0)
    Array([3., 6.], dtype=float32)
    """
    return apply_elementwise(jnp.multiply, a, b)


def _compute_quotient(a: Array, b: Array) -> Array:
    return true_divide(a, b) if is_float(a.dtype) else lax.div(*jnp.broadcast_arrays(a, b))


def _bound_quotient(context: ErrorContext) -> ErrorBound | None:
    if not is_float(context.dtype):
        return bound_integral(context)
    # The divisor may be replaced by its reciprocal, rounded to the result's type.
    reciprocal = get_rounding_error(1 / as_float64(context["b"]), context.dtype, None)
    magnitude = jnp.abs(as_float64(context["a"]))
    error = ErrorBound(
        reciprocal.variance * jnp.square(magnitude),
        reciprocal.bound * magnitude,
        jnp.size(context["b"]),
    )
    return add_rounding_error(
        context,
        propagate_errors(context, propagate=_propagate_quotient),
        error,
        get_scalar_error(context),
    )


def _check_divisor(arguments: Arguments) -> None:
    if (dtype := get_common_type(arguments["a"], arguments["b"])) == np.bool_:
        raise JaxrefError("takes numbers, not bool")
    if not is_float(dtype):
        require_range(
            "the integer divisor b", arguments["b"], nonzero=True, error=UnpredictableError
        )


def _estimate_quotient_rms(context: ConstraintContext) -> float | None:
    is_known = context.get_constant("b") is not None
    return context.get_rms("a") / (context.get_rms("b") or 1) if is_known else None


def _estimate_quotient_exponent(ranges: ExponentRanges, _attributes: Arguments) -> float:
    return ranges.get("a", (0, 0))[0] - ranges.get("b", (0, 0))[1] - 1


@operator(
    category="arithmetic",
    error=_bound_quotient,
    check=_check_divisor,
    promotion=ARITHMETIC,
    input_constraints=InputConstraints(
        {"b": NONZERO}, terms=("a",), estimate_rms=_estimate_quotient_rms
    ),
    underflow=Underflow(
        SCALING | UnderflowTrait.SINGULAR_AT_ZERO,
        estimate_exponent=_estimate_quotient_exponent,
        amplifies=lambda attributes: not abs(attributes.get("b", 0)) >= 2.0**-30,
    ),
)
def divide(a: Operand, b: Operand) -> Array:
    """``a / b``. Integer quotients are truncated toward zero, and need a nonzero ``b``.

    >>> divide(jnp.array([7, -7]), 2)
    Array([ 3, -3], dtype=int32)
    """
    return apply_elementwise(_compute_quotient, a, b)


def _bound_remainder(context: ErrorContext) -> ErrorBound | None:
    if not is_float(context.dtype):
        return bound_unrounded(context)
    error = add_joint_jump(context, propagate_errors(context), "a", "b")
    # The truncated remainder is exact. The floored one adds b to it, which rounds.
    return add_rounding_error(context, error) if context["floored"] else error


@operator(
    category="arithmetic",
    error=_bound_remainder,
    check=_check_divisor,
    promotion=BINARY,
    input_constraints=InputConstraints({"b": NONZERO}),
    underflow=Underflow(UnderflowTrait.SINGULAR_AT_ZERO | UnderflowTrait.CANCELLING_ELEMENTWISE),
)
def remainder(a: Operand, b: Operand, *, floored: bool = False) -> Array:
    """The remainder of ``a / b``. It has the sign of ``a``, or of ``b`` if ``floored``.

    >>> remainder(jnp.array([7, -7]), 3, floored=True)
    Array([1, 2], dtype=int32)
    """
    return apply_elementwise(jnp.remainder if floored else jnp.fmod, a, b)


@operator(
    category="arithmetic",
    error=bound_unrounded,
    input_constraints=InputConstraints(terms=("x",), keeps_sign=False),
    underflow=Underflow(UnderflowTrait.BOUNDED_SLOPE | UnderflowTrait.PROPAGATING),
)
def negate(x: Operand) -> Array:
    """``-x``.

    >>> negate(jnp.array([1.0, -2.0]))
    Array([-1.,  2.], dtype=float32)
    """
    return apply_elementwise(jnp.negative, x)


@operator(
    category="arithmetic",
    error=bound_unrounded,
    input_constraints=InputConstraints(terms=("x",), keeps_sign=False),
    underflow=BOUNDED_SLOPE,
    subgradients=make_kink_rule(),
)
def absolute(x: Operand) -> Array:
    """``abs(x)``. Its gradient at 0 is 0.

    >>> absolute(jnp.array([1.0, -2.0]))
    Array([1., 2.], dtype=float32)
    """
    return apply_elementwise(lambda x: jnp.where(x == 0, jnp.zeros_like(x), jnp.abs(x)), x)


@operator(category="arithmetic", error=bound_integral, reads_actual=True)
def sign(x: Operand) -> Array:
    """-1, 0 or 1, by the sign of ``x``.

    >>> sign(jnp.array([-5, 0, 5]))
    Array([-1,  0,  1], dtype=int32)
    """
    return apply_elementwise(jnp.sign, x)


@operator(
    category="arithmetic", error=bound_integral, reads_actual=True, input_constraints=FOLLOWS_X
)
def round_whole(x: Operand, *, rounding: Rounding = "half_even") -> Array:
    """Round to integers, keeping the type. ``"down"`` is floor and ``"up"`` is ceiling.

    >>> round_whole(jnp.array([0.5, 1.5, -2.5]))
    Array([ 0.,  2., -2.], dtype=float32)
    """
    return apply_float_function(lambda x: round_to_integer(x, rounding), x)


def _apply_nan_mode(select: Callable[[Array, Array], Array], nan: NanMode) -> Callable[..., Array]:
    if nan == "propagate":
        return select
    return lambda a, b: jnp.where(jnp.isnan(a), b, jnp.where(jnp.isnan(b), a, select(a, b)))


@operator(
    category="arithmetic",
    error=bound_unrounded,
    promotion=BINARY,
    input_constraints=InputConstraints(copied=("a", "b")),
    gradient_error=bound_choice_gradient,
    underflow=BOUNDED_SLOPE,
    subgradients=find_choice_subgradient,
)
def maximum(a: Operand, b: Operand, *, nan: NanMode = "propagate") -> Array:
    """The larger of ``a`` and ``b``. At a tie, ``a`` receives the gradient.

    >>> maximum(jnp.array([1.0, jnp.nan]), 2.0)
    Array([ 2., nan], dtype=float32)
    """
    return apply_elementwise(_apply_nan_mode(select_larger, nan), a, b)


@operator(
    category="arithmetic",
    error=bound_unrounded,
    promotion=BINARY,
    input_constraints=InputConstraints(copied=("a", "b")),
    gradient_error=bound_choice_gradient,
    underflow=BOUNDED_SLOPE,
    subgradients=find_choice_subgradient,
)
def minimum(a: Operand, b: Operand, *, nan: NanMode = "propagate") -> Array:
    """The smaller of ``a`` and ``b``. At a tie, ``a`` receives the gradient.

    >>> minimum(jnp.array([1.0, jnp.nan]), 2.0, nan="ignore")
    Array([1., 2.], dtype=float32)
    """
    return apply_elementwise(_apply_nan_mode(select_smaller, nan), a, b)


@operator(
    category="arithmetic",
    error=bound_clamp,
    promotion=Promotion(("x", "low", "high")),
    input_constraints=FOLLOWS_X,
    underflow=BOUNDED_SLOPE,
    subgradients=make_kink_rule(),
)
def clamp(x: Operand, low: Operand, high: Operand, *, nan: NanMode = "propagate") -> Array:
    """``minimum(maximum(x, low), high)``. Its gradient at either limit is 0.

    >>> clamp(jnp.array([-1.0, 3.0, 9.0]), 0.0, 6.0)
    Array([0., 3., 6.], dtype=float32)
    """
    select_max, select_min = (
        _apply_nan_mode(select_larger, nan),
        _apply_nan_mode(select_smaller, nan),
    )
    return apply_elementwise(
        lambda x, low, high: select_min(high, select_max(low, x)), x, low, high
    )
