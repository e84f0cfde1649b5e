"""Elementwise library functions. Each rule is the error budget of a library, in epsilons."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.ops.core import guards
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.input_constraints import (
    NEEDS_POSITIVE_X,
    NEEDS_UNIT_X,
    NONZERO,
    POSITIVE,
    UNIT_RMS,
    ConstraintContext,
    InputConstraints,
    ValueConstraint,
)
from jaxref.ops.core.promotion import ARITHMETIC
from jaxref.ops.core.rounding import (
    F64,
    Operand,
    apply_elementwise,
    apply_float_function,
    as_working,
    get_common_type,
    get_float_type,
    has_64_bits,
    round_to,
)
from jaxref.ops.core.sharding import match_varying_axes
from jaxref.ops.core.subnormals import (
    BOUNDED_SLOPE,
    FOLLOWS_OPERANDS,
    SCALING,
    SINGULAR_AT_ZERO,
    ExponentRanges,
    Underflow,
    UnderflowTrait,
)
from jaxref.ops.core.validation import require_range
from jaxref.ops.error_bounds.gradients import make_library_gradient_rule
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    combine_errors,
    get_coarse_log_error,
)
from jaxref.ops.error_bounds.rules import make_library_rule
from jaxref.tensors import bit_width, is_float, is_integer

# With the last rounding, this is the 2.5 ULP that OpenCL allows a division.
_bound_two_epsilons = make_library_rule(lambda _x, y: 2 * y)
# OpenCL's embedded profile allows log, log1p and rsqrt 4 ULP. TOSA allows log an absolute 0.5.
_bound_logarithm = make_library_rule(lambda _x, y: 0.5 + 4 * y)
_bound_four_epsilons = make_library_rule(lambda _x, y: 4 * y)
# OpenCL allows exp 3 ULP. The argument is first multiplied by a rounded log2(e) or 1 / (2 * pi),
# and those two roundings move it by up to an epsilon of x.
_bound_exponential = make_library_rule(lambda x, y: (3 + x) * y)
# A polynomial for sin or cos has an absolute error: OpenCL's 4 ULP are 2 epsilons just below 1.
_bound_periodic = make_library_rule(lambda x, _y: 2 + x)
# 2 * sigmoid(2 * x) - 1 has an absolute error, of 1.5 epsilons near 0. OpenCL allows tanh 5 ULP.
_bound_near_one = make_library_rule(lambda _x, y: 2 + 4 * y)


@operator(
    category="elementwise",
    error=_bound_exponential,
    input_constraints=NEEDS_UNIT_X,
    gradient_error=make_library_gradient_rule(lambda y: y),
    underflow=Underflow(
        UnderflowTrait.DECAYING | UnderflowTrait.PROPAGATING | UnderflowTrait.SHRINKING,
        estimate_exponent=lambda ranges, _: -1.5 * 2.0 ** min(ranges.get("x", (0, 0))[1] + 1, 16),
    ),
)
def exp(x: Operand) -> Array:
    """``e ** x``.

    >>> exp(jnp.array([0.0, -jnp.inf]))
    Array([1., 0.], dtype=float32)
    """
    return apply_float_function(jnp.exp, x)


def _bound_log(context: ErrorContext) -> ErrorBound | None:
    return combine_errors(_bound_logarithm(context), get_coarse_log_error(context))


@operator(
    category="elementwise",
    error=_bound_log,
    input_constraints=NEEDS_POSITIVE_X,
    underflow=SINGULAR_AT_ZERO,
)
def log(x: Operand) -> Array:
    """The natural logarithm.

    >>> log(jnp.array([1.0, 0.0]))
    Array([  0., -inf], dtype=float32)
    """
    return apply_float_function(jnp.log, x)


@operator(
    category="elementwise",
    error=_bound_logarithm,
    input_constraints=NEEDS_POSITIVE_X,
    underflow=FOLLOWS_OPERANDS,
)
def log1p(x: Operand) -> Array:
    """``log(1 + x)``, accurate for small ``x``.

    >>> log1p(jnp.array([1e-20]))
    Array([1.e-20], dtype=float32)
    """
    return apply_float_function(guards.log1p, x)


@operator(
    category="elementwise",
    error=_bound_two_epsilons,
    input_constraints=NEEDS_POSITIVE_X,
    gradient_error=make_library_gradient_rule(lambda y: 0.5 / y),
    underflow=FOLLOWS_OPERANDS,
)
def sqrt(x: Operand) -> Array:
    """The square root.

    >>> sqrt(jnp.array([4.0, 9.0]))
    Array([2., 3.], dtype=float32)
    """
    return apply_float_function(guards.sqrt, x)


@operator(
    category="elementwise",
    error=_bound_four_epsilons,
    input_constraints=NEEDS_POSITIVE_X,
    gradient_error=make_library_gradient_rule(lambda y: -y * y * y / 2),
    underflow=SINGULAR_AT_ZERO,
)
def rsqrt(x: Operand) -> Array:
    """``1 / sqrt(x)``.

    >>> rsqrt(jnp.array([4.0, 0.0]))
    Array([0.5, inf], dtype=float32)
    """
    return apply_float_function(lambda x: _compute_reciprocal(guards.fence(guards.sqrt(x))), x)


@operator(
    category="elementwise",
    error=_bound_two_epsilons,
    input_constraints=InputConstraints({"x": NONZERO}),
    gradient_error=make_library_gradient_rule(lambda y: -y * y),
    underflow=Underflow(
        SCALING | UnderflowTrait.SINGULAR_AT_ZERO,
        estimate_exponent=lambda ranges, _: -ranges.get("x", (0, 0))[1] - 1,
    ),
)
def reciprocal(x: Operand) -> Array:
    """``1 / x``.

    >>> reciprocal(jnp.array([4.0, -0.0]))
    Array([0.25, -inf], dtype=float32)
    """
    return apply_float_function(_compute_reciprocal, x)


def _check_exponent(arguments: Arguments) -> None:
    if is_integer(get_common_type(arguments["a"], arguments["b"])):
        require_range("the integer exponent b", arguments["b"], 0, error=UnpredictableError)


def _compute_power(base: Array, exponent: Array) -> Array:
    if is_float(base.dtype):
        return jnp.power(base, exponent)
    if not is_integer(base.dtype):
        raise JaxrefError("takes numbers, not bool")

    # jnp.power reads only the low 6 bits of an integer exponent.
    def multiply_bit(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, square = state
        is_set = (exponent >> index.astype(exponent.dtype)) & 1 == 1
        return jnp.where(is_set, result * square, result), square * square

    ones = jnp.ones(jnp.broadcast_shapes(base.shape, exponent.shape), base.dtype)
    start = match_varying_axes(ones, base, exponent), base
    result = lax.fori_loop(0, bit_width(base.dtype), multiply_bit, start)[0]
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


def _estimate_power_exponent(ranges: ExponentRanges, attributes: Arguments) -> float:
    if not isinstance(exponent := attributes.get("b"), float):
        return -math.inf
    return min(exponent * ranges["a"][0], exponent * (ranges["a"][1] + 1)) if "a" in ranges else 0


def _constrain_base(context: ConstraintContext) -> ValueConstraint:
    exponents = context.get_constant("b")
    is_integral = exponents is not None and (exponents == np.abs(exponents.round())).all()
    return UNIT_RMS if is_integral else POSITIVE


def _constrain_exponent(context: ConstraintContext) -> ValueConstraint:
    return ValueConstraint(span=(0, 3)) if is_integer(context["b"].dtype) else UNIT_RMS


# exp(b * log(a)): exp's 4 ULP, and about 2 epsilons of its argument, which is log(y).
@operator(
    category="elementwise",
    error=make_library_rule(lambda _x, y: (4 + 2 * jnp.abs(jnp.log(jnp.where(y > 0, y, 1)))) * y),
    check=_check_exponent,
    promotion=ARITHMETIC,
    input_constraints=InputConstraints({"a": _constrain_base, "b": _constrain_exponent}),
    underflow=Underflow(
        SCALING | UnderflowTrait.SINGULAR_AT_ZERO, estimate_exponent=_estimate_power_exponent
    ),
)
def power(a: Operand, b: Operand) -> Array:
    """``a ** b``. Integer powers wrap, and need ``b >= 0``.

    >>> power(jnp.array([2.0, 9.0]), jnp.array([3.0, 0.5]))
    Array([8., 3.], dtype=float32)
    """
    return apply_elementwise(_compute_power, a, b)


@operator(
    category="elementwise",
    error=_bound_periodic,
    input_constraints=NEEDS_UNIT_X,
    underflow=FOLLOWS_OPERANDS,
)
def sin(x: Operand) -> Array:
    """The sine of ``x`` radians.

    >>> sin(jnp.array([0.0, jnp.pi / 2]))
    Array([0., 1.], dtype=float32)
    """
    return apply_float_function(jnp.sin, x)


@operator(
    category="elementwise",
    error=_bound_periodic,
    input_constraints=NEEDS_UNIT_X,
    underflow=FOLLOWS_OPERANDS,
)
def cos(x: Operand) -> Array:
    """The cosine of ``x`` radians.

    >>> cos(jnp.array([0.0, jnp.pi]))
    Array([ 1., -1.], dtype=float32)
    """
    return apply_float_function(jnp.cos, x)


@operator(
    category="elementwise",
    error=_bound_near_one,
    input_constraints=NEEDS_UNIT_X,
    gradient_error=make_library_gradient_rule(lambda y: 1 - y * y, jnp.square),
    underflow=BOUNDED_SLOPE,
)
def tanh(x: Operand) -> Array:
    """The hyperbolic tangent.

    >>> tanh(jnp.array([0.0, 20.0]))
    Array([0., 1.], dtype=float32)
    """
    return apply_float_function(jnp.tanh, x)


# Abramowitz and Stegun 7.1.26, evaluated in float32, is off by up to 4 epsilons near 0.
@operator(
    category="elementwise",
    error=make_library_rule(lambda _x, y: 6 + 2 * y),
    input_constraints=NEEDS_UNIT_X,
    underflow=BOUNDED_SLOPE,
)
def erf(x: Operand) -> Array:
    """The error function.

    >>> erf(jnp.array([0.0, -9.0]))
    Array([ 0., -1.], dtype=float32)
    """
    dtype = get_float_type(x)
    # In float32, XLA's is off by more than 5 ULP near 3.7, and can pass 1.
    y = lax.erf(as_working(x, F64 if has_64_bits() else dtype))
    return round_to(guards.select_smaller(guards.select_larger(y, -1), 1), dtype)


def _compute_reciprocal(x: Array) -> Array:
    return guards.true_divide(jnp.ones_like(x), x)
