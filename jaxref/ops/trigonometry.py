"""Tangent, inverse and hyperbolic functions. Each rule is a library's error budget in epsilons."""

import jax.numpy as jnp
from jax import Array

from jaxref.ops.core.decorators import operator
from jaxref.ops.core.guards import log1p
from jaxref.ops.core.rounding import Operand, apply_float_function
from jaxref.ops.core.subnormals import FOLLOWS_OPERANDS
from jaxref.ops.error_bounds.rules import make_library_rule

# OpenCL allows each function here 4 or 5 ULP.
_bound_four_epsilons = make_library_rule(lambda _x, y: 4 * y)
# Scaling or reducing the argument moves it by up to an epsilon of x, which the slope amplifies.
_bound_exponential = make_library_rule(lambda x, y: (4 + x) * y)


@operator(
    category="elementwise",
    error=make_library_rule(lambda x, y: 4 * y + x * (1 + y * y)),
    underflow=FOLLOWS_OPERANDS,
)
def tan(x: Operand) -> Array:
    """The tangent of ``x`` radians.

    >>> tan(jnp.array([0.0, jnp.pi / 4]))
    Array([0., 1.], dtype=float32)
    """
    return apply_float_function(jnp.tan, x)


@operator(category="elementwise", error=_bound_four_epsilons, underflow=FOLLOWS_OPERANDS)
def asin(x: Operand) -> Array:
    """The angle in ``-pi/2..pi/2`` whose sine is ``x``.

    >>> asin(jnp.array([0.0, 2.0]))
    Array([ 0., nan], dtype=float32)
    """
    return apply_float_function(jnp.arcsin, x)


# pi / 2 - asin(x) has the absolute error of a value near pi / 2.
@operator(
    category="elementwise",
    error=make_library_rule(lambda _x, y: 2 + 4 * y),
    underflow=FOLLOWS_OPERANDS,
)
def acos(x: Operand) -> Array:
    """The angle in ``0..pi`` whose cosine is ``x``.

    >>> acos(jnp.array([1.0, 2.0]))
    Array([ 0., nan], dtype=float32)
    """
    return apply_float_function(jnp.arccos, x)


@operator(category="elementwise", error=_bound_four_epsilons, underflow=FOLLOWS_OPERANDS)
def atan(x: Operand) -> Array:
    """The angle in ``-pi/2..pi/2`` whose tangent is ``x``.

    >>> atan(jnp.array([0.0, jnp.inf]))
    Array([0.       , 1.5707964], dtype=float32)
    """
    # In 512-bit vectors, the arctangent of jax 0.10 is garbage. A 1 that XLA cannot see avoids it.
    return apply_float_function(lambda x: jnp.arctan2(x, jnp.where(jnp.isnan(x), x, 1)), x)


@operator(category="elementwise", error=_bound_exponential, underflow=FOLLOWS_OPERANDS)
def expm1(x: Operand) -> Array:
    """``exp(x) - 1``, accurate for small ``x``.

    >>> expm1(jnp.array([1e-20]))
    Array([1.e-20], dtype=float32)
    """
    return apply_float_function(jnp.expm1, x)


@operator(category="elementwise", error=_bound_exponential, underflow=FOLLOWS_OPERANDS)
def sinh(x: Operand) -> Array:
    """``(exp(x) - exp(-x)) / 2``.

    >>> sinh(jnp.array([0.0, -jnp.inf]))
    Array([  0., -inf], dtype=float32)
    """
    return apply_float_function(jnp.sinh, x)


@operator(category="elementwise", error=_bound_exponential, underflow=FOLLOWS_OPERANDS)
def cosh(x: Operand) -> Array:
    """``(exp(x) + exp(-x)) / 2``.

    >>> cosh(jnp.array([0.0, -jnp.inf]))
    Array([ 1., inf], dtype=float32)
    """
    return apply_float_function(jnp.cosh, x)


@operator(category="elementwise", error=_bound_four_epsilons, underflow=FOLLOWS_OPERANDS)
def asinh(x: Operand) -> Array:
    """The inverse of ``sinh``.

    >>> asinh(jnp.array([0.0, -jnp.inf]))
    Array([  0., -inf], dtype=float32)
    """
    return apply_float_function(jnp.arcsinh, x)


@operator(category="elementwise", error=_bound_four_epsilons, underflow=FOLLOWS_OPERANDS)
def acosh(x: Operand) -> Array:
    """The inverse of ``cosh``.

    >>> acosh(jnp.array([1.0, 0.0]))
    Array([ 0., nan], dtype=float32)
    """
    return apply_float_function(jnp.arccosh, x)


@operator(category="elementwise", error=_bound_four_epsilons, underflow=FOLLOWS_OPERANDS)
def atanh(x: Operand) -> Array:
    """The inverse of ``tanh``: ``(log(1 + x) - log(1 - x)) / 2``.

    >>> atanh(jnp.array([0.0, 1.0]))
    Array([ 0., inf], dtype=float32)
    """
    return apply_float_function(lambda x: (log1p(x) - log1p(-x)) / 2, x)
