"""Activation functions. Each rule is the error budget of a library, in epsilons."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.guards import log1p, select_larger, select_smaller
from jaxref.ops.core.input_constraints import FOLLOWS_X, NEEDS_UNIT_X
from jaxref.ops.core.rounding import (
    Operand,
    apply_elementwise,
    apply_float_function,
    as_working,
    get_common_type,
    promote_operand,
    require_available,
    round_to,
)
from jaxref.ops.core.subnormals import BOUNDED_SLOPE, SCALING, Underflow, UnderflowTrait
from jaxref.ops.error_bounds.gradients import make_library_gradient_rule
from jaxref.ops.error_bounds.rules import (
    bound_clamp,
    make_correctly_rounded_rule,
    make_library_rule,
)
from jaxref.ops.error_bounds.subgradients import make_kink_rule

# x times a gate between 0 and 1, whose absolute error is a few epsilons. GELU with the erf of
# Abramowitz and Stegun 7.1.26 uses 0.4 of this budget.
_bound_gated = make_library_rule(lambda x, y: 4 * x + 2 * y)
# exp(x) - 1 has exp's absolute error near 1, and OpenCL's embedded profile allows expm1 4 ULP.
_bound_near_one = make_library_rule(lambda _x, y: 2 + 4 * y)
# The gate alpha * x + beta takes up to 4 roundings, at a magnitude of about 1.
_GATE_KINKS = make_kink_rule(lambda context, forward: 2 * context.eps * (abs(forward["x"]) + 1))
_SATURATING = UnderflowTrait.DECAYING | UnderflowTrait.ABSOLUTE_BOUND
_GATED_UNDERFLOW = Underflow(_SATURATING | UnderflowTrait.CANCELLING_ELEMENTWISE)


def _apply_slope(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope * x)


def _clamp_to_unit(x: Array) -> Array:
    return select_smaller(jnp.ones_like(x), select_larger(jnp.zeros_like(x), x))


def _compute_softplus(x: Array) -> Array:
    # Each branch keeps exp's argument negative, so neither it nor its gradient overflows.
    return jnp.where(x > 0, x, 0) + log1p(jnp.exp(jnp.where(x > 0, -x, x)))


@operator(
    category="arithmetic",
    error=bound_clamp,
    input_constraints=FOLLOWS_X,
    underflow=BOUNDED_SLOPE,
    subgradients=make_kink_rule(),
)
def relu(x: Operand) -> Array:
    """``maximum(x, 0)``. Its gradient at 0 is 0.

    >>> relu(jnp.array([-1.0, 2.0]))
    Array([0., 2.], dtype=float32)
    """
    return apply_elementwise(lambda x: select_larger(jnp.zeros_like(x), x), x)


@operator(
    category="arithmetic",
    error=make_correctly_rounded_rule(),
    input_constraints=FOLLOWS_X,
    underflow=Underflow(SCALING | UnderflowTrait.BOUNDED_SLOPE, ("x", "slope")),
    subgradients=make_kink_rule(),
)
def leaky_relu(x: Operand, slope: Operand = 0.01) -> Array:
    """``x if x > 0 else slope * x``. With a tensor of slopes, which broadcasts, it is PReLU.

    >>> leaky_relu(jnp.array([-4.0, 2.0]), 0.25)
    Array([-1.,  2.], dtype=float32)
    """
    dtype = require_available(get_common_type(x, slope))
    # As in PyTorch and ONNX, a Python slope stays float32 beside a 16-bit x.
    return round_to(_apply_slope(promote_operand(x, dtype), as_working(slope, dtype)), dtype)


@operator(
    category="elementwise",
    error=_bound_near_one,
    input_constraints=FOLLOWS_X,
    underflow=BOUNDED_SLOPE,
    subgradients=make_kink_rule(),
)
def elu(x: Operand, *, alpha: float = 1.0) -> Array:
    """``x if x > 0 else alpha * (exp(x) - 1)``.

    >>> elu(jnp.array([-jnp.inf, 2.0]))
    Array([-1.,  2.], dtype=float32)
    """
    return apply_float_function(
        lambda x: jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x))), x
    )


# exp's relative error times the slope y * (1 - y), 1 for kernels that return 1 - sigmoid(-x), and
# 2 for the addition and the reciprocal.
@operator(
    category="elementwise",
    error=make_library_rule(lambda x, y: 1 + (3 + x) * y * (1 - y) + 2 * y),
    input_constraints=NEEDS_UNIT_X,
    gradient_error=make_library_gradient_rule(lambda y: y * (1 - y)),
    underflow=Underflow(_SATURATING),
)
def sigmoid(x: Operand) -> Array:
    """``1 / (1 + exp(-x))``.

    >>> sigmoid(jnp.array([0.0, jnp.inf]))
    Array([0.5, 1. ], dtype=float32)
    """
    return apply_float_function(lax.logistic, x)


@operator(
    category="elementwise",
    error=_bound_near_one,
    input_constraints=NEEDS_UNIT_X,
    underflow=BOUNDED_SLOPE,
    subgradients=_GATE_KINKS,
)
def hard_sigmoid(x: Operand, *, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """``clamp(alpha * x + beta, 0, 1)``.

    >>> hard_sigmoid(jnp.array([-4.0, 0.0, 4.0]))
    Array([0. , 0.5, 1. ], dtype=float32)
    """
    return apply_float_function(lambda x: _clamp_to_unit(alpha * x + beta), x)


@operator(
    category="elementwise",
    error=_bound_gated,
    input_constraints=FOLLOWS_X,
    underflow=Underflow(UnderflowTrait.BOUNDED_SLOPE | UnderflowTrait.CANCELLING_ELEMENTWISE),
    subgradients=_GATE_KINKS,
)
def hard_swish(x: Operand) -> Array:
    """``x * clamp(x / 6 + 1 / 2, 0, 1)``.

    >>> hard_swish(jnp.array([0.0, 4.0]))
    Array([0., 4.], dtype=float32)
    """
    return apply_float_function(lambda x: x * _clamp_to_unit(x / 6 + 0.5), x)


@operator(
    category="elementwise",
    error=_bound_gated,
    input_constraints=FOLLOWS_X,
    underflow=_GATED_UNDERFLOW,
)
def silu(x: Operand) -> Array:
    """``x * sigmoid(x)``, also called swish.

    >>> silu(jnp.array([0.0, 50.0]))
    Array([ 0., 50.], dtype=float32)
    """
    return apply_float_function(lambda x: x * lax.logistic(x), x)


# Kernels form n * log(2) + log(2**-n + exp(r)), whose terms are as large as x and cancel.
# Each rounds by up to an epsilon of x, the logarithm has 4 ULP, and exp's error near 1 is absolute.
@operator(
    category="elementwise",
    error=make_library_rule(lambda x, y: 2 + 2 * x + 4 * y),
    input_constraints=NEEDS_UNIT_X,
    underflow=Underflow(_SATURATING),
)
def softplus(x: Operand, *, beta: float = 1.0) -> Array:
    """``log(1 + exp(beta * x)) / beta``.

    >>> softplus(jnp.array([-jnp.inf, 200.0]))
    Array([  0., 200.], dtype=float32)
    """
    if isinstance(beta, int | float) and not beta:
        raise JaxrefError("beta must not be 0")
    return apply_float_function(lambda x: _compute_softplus(beta * x) / beta, x)


@operator(
    category="elementwise",
    error=_bound_gated,
    input_constraints=FOLLOWS_X,
    underflow=_GATED_UNDERFLOW,
)
def mish(x: Operand) -> Array:
    """``x * tanh(softplus(x))``.

    >>> mish(jnp.array([0.0, 50.0]))
    Array([ 0., 50.], dtype=float32)
    """
    return apply_float_function(lambda x: x * jnp.tanh(_compute_softplus(x)), x)


def _compute_gelu_erf(x: Array) -> Array:
    # erfc keeps the small results for negative x, which 1 + erf loses to cancellation.
    return x / 2 * lax.erfc(-x * math.sqrt(0.5))


def _compute_gelu_tanh(x: Array) -> Array:
    return x * lax.logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@operator(
    category="elementwise",
    error=_bound_gated,
    input_constraints=FOLLOWS_X,
    underflow=_GATED_UNDERFLOW,
)
def gelu(x: Operand, *, form: Literal["erf", "tanh"] = "erf") -> Array:
    """``x / 2 * (1 + erf(x / sqrt(2)))``.

    The ``"tanh"`` form replaces erf with ``tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))``.

    >>> gelu(jnp.array([0.0, 9.0]))
    Array([0., 9.], dtype=float32)
    """
    return apply_float_function(_compute_gelu_erf if form == "erf" else _compute_gelu_tanh, x)
