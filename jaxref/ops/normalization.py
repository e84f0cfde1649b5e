"""One normalisation, under the names batch, layer, group and RMS norm."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.arithmetic import add, divide, multiply, negate, subtract
from jaxref.ops.backward import cast_to_working, sum_to
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import (
    Axes,
    CallSpec,
    SplitAxis,
    map_broadcast_axes,
    map_other_axes,
    resolve_axes,
)
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.element_trace import Element, ElementTrace, explain_row, format_number, get_row
from jaxref.ops.core.guards import fence, sqrt, true_divide
from jaxref.ops.core.input_constraints import POSITIVE, InputConstraints, ValueConstraint
from jaxref.ops.core.record import GradientCall
from jaxref.ops.core.rounding import (
    Operand,
    Tensor,
    as_working,
    get_float_type,
    is_tensor,
    round_to,
)
from jaxref.ops.core.subnormals import Underflow, UnderflowCall, UnderflowTrait
from jaxref.ops.core.summation import sum_axes
from jaxref.ops.core.validation import as_tensor
from jaxref.ops.error_bounds.model import (
    MEAN_EXTRA_TERMS,
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    compute_sum_variance,
)
from jaxref.ops.error_bounds.rules import as_float64, propagate_errors
from jaxref.ops.functions import rsqrt
from jaxref.ops.movement import reshape
from jaxref.ops.quantization import allow_rounding
from jaxref.ops.reduction import reduce_mean
from jaxref.tensors.layout import find_axis


def _compute_mean(x: Array, axes: tuple[int, ...]) -> Array:
    return true_divide(sum_axes(x, axes), math.prod(x.shape[axis] for axis in axes))


def _compute_statistics(
    x: Array, mean: Any, variance: Any, axis: Axes, center: bool
) -> tuple[Array, Array]:
    """Return the mean and variance that ``normalize`` uses: those given, or else x's own."""
    axes = resolve_axes(axis, x.ndim)
    if mean is None:
        mean = _compute_mean(x, axes) if center else 0.0
    mean = as_working(mean, x.dtype)
    if variance is None:
        variance = _compute_mean(jnp.square(x - mean), axes)
    return mean, as_working(variance, x.dtype)


def _bound_normalization(context: ErrorContext) -> ErrorBound | None:
    x, axes = context["x"], resolve_axes(context["axis"], context.value.ndim)
    mean, variance = _compute_statistics(
        x, context["mean"], context["variance"], context["axis"], context["center"]
    )
    count, centred = math.prod(x.shape[axis] for axis in axes), x - mean
    inverse_variance = 1 / (variance + context["epsilon"])
    gamma_squared = 1.0 if context["gamma"] is None else jnp.square(as_float64(context["gamma"]))
    x_variance = context.variance("x")

    def compute_mean_variance(terms: Array, inherited: Array | None) -> Array:
        inherited = None if inherited is None else sum_axes(inherited, axes)
        sums, squares = sum_axes(terms, axes), sum_axes(jnp.square(terms), axes)
        return (
            compute_sum_variance(
                sums, squares, count + MEAN_EXTRA_TERMS, context.sum_eps, inherited
            )
            / count**2
        )

    centred_variance: Array | float = 0.0 if x_variance is None else x_variance
    statistic_variance: Array | float = 0.0
    if context["mean"] is None and context["center"]:
        centred_variance += (mean_variance := compute_mean_variance(x, x_variance))
        # The mean's error d adds d**2 to the variance. d**2 reaches SIGMAS**2 times d's variance,
        # which is SIGMAS standard deviations if the factor is about SIGMAS**2.
        statistic_variance += 50 * jnp.square(mean_variance)
    if context["variance"] is None:
        # The slope of a square is 2 * centred.
        squared = jnp.square(centred)
        statistic_variance += compute_mean_variance(
            squared, None if x_variance is None else 4 * squared * x_variance
        )
    # Kernels often compute x * a + b, whose two terms may be far larger than their sum.
    # Each has up to six roundings, of eps**2 / 12 each.
    centred_variance += context.eps**2 / 2 * (jnp.square(x) + jnp.square(mean))
    # rsqrt halves the variance's relative error, and adds a standard deviation of one epsilon.
    relative_variance = statistic_variance * jnp.square(inverse_variance) / 4 + context.eps**2
    local_variance = (
        gamma_squared
        * inverse_variance
        * (centred_variance + jnp.square(centred) * relative_variance)
    )
    # Two more roundings: the product with gamma, and the sum with beta.
    local_variance += context.eps**2 / 6 * jnp.square(context.value)
    statistics_shape = jnp.broadcast_shapes(mean.shape, variance.shape)
    propagated = propagate_errors(context, "gamma", "beta", "mean", "variance")
    return add_rounding_error(
        context, ErrorBound.normal(local_variance, math.prod(statistics_shape)), propagated
    )


def _map_axes(call: CallSpec) -> list[SplitAxis]:
    has_statistics = {"mean", "variance"} <= call.shapes.keys()
    return (map_broadcast_axes if has_statistics else map_other_axes)(call)


def _explain_normalization(element: Element) -> ElementTrace:
    row, get_value = get_row(element).astype(np.float64), element.get_value
    mean, variance = element["mean"], element["variance"]
    mean = row.mean() * element["center"] if mean is None else get_value(mean)
    variance = np.square(row - mean).mean() if variance is None else get_value(variance)
    values = get_value(element["x"]), mean, variance, get_value(element["epsilon"])
    lines = ["({} - {}) / sqrt({} + {})".format(*map(format_number, values))]
    lines += [
        f"{sign} {name} {format_number(get_value(element[name]))}"
        for sign, name in (("*", "gamma"), ("+", "beta"))
        if element[name] is not None
    ]
    return explain_row(element, *lines)


def _build_statistic_gradient(call: GradientCall) -> Tensor:
    """Derive the terms of the gradient for a given ``mean`` or ``variance`` from that for ``x``."""
    x, mean, variance = (cast_to_working(call[name]) for name in ("x", "mean", "variance"))
    dx = call.build_gradient("x", x=x)
    if call.wrt == "mean":
        return negate(dx)
    return divide(multiply(dx, subtract(x, mean)), multiply(add(variance, call["epsilon"]), -2.0))


def _build_gradient(call: GradientCall) -> Tensor | None:
    operands, is_fixed = ("x", "gamma", "beta"), call["mean"] is not None
    if call.wrt == "epsilon" or is_fixed != (call["variance"] is not None):
        raise call.create_unsupported_error()
    if call.wrt not in operands:
        return _build_statistic_gradient(call)
    gradients = normalize_backward(call.dy, **call.arguments, fixed_statistics=is_fixed)
    return gradients[operands.index(call.wrt)]


def _is_epsilon_below(attributes: Arguments, exponent: int) -> bool:
    """Return whether ``epsilon`` may be below ``2**exponent``, as one that is a tensor may."""
    epsilon = attributes.get("epsilon")
    return not isinstance(epsilon, int | float) or epsilon < 2.0**exponent


def _detect_variance_underflow(call: UnderflowCall) -> Any:
    return (
        _is_epsilon_below(call.arguments, call.limit // 2)
        and 2 * call.get_exponent("x") < call.limit
    )


_CONSTRAINTS = InputConstraints(
    {
        "mean": lambda context: ValueConstraint(context.get_rms("x") / 2),
        "variance": lambda context: replace(POSITIVE, rms=context.get_rms("x") ** 2),
    },
    terms=("gamma", "beta"),
    keeps_sign=False,
)
_UNDERFLOW = Underflow(
    UnderflowTrait.SINGULAR_AT_ZERO,
    ("x", "gamma"),
    lambda ranges, _: sum(ranges.get(name, (0, 0))[0] for name in ("x", "x", "gamma")),
    partial(_is_epsilon_below, exponent=-50),
    _detect_variance_underflow,
)


@operator(
    category="normalization",
    error=_bound_normalization,
    axis_mapping=_map_axes,
    input_constraints=_CONSTRAINTS,
    explain_element=_explain_normalization,
    vjp_rule=_build_gradient,
    underflow=_UNDERFLOW,
)
def normalize(
    x: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    mean: Operand | None = None,
    variance: Operand | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
) -> Array:
    """Standardise: ``gamma * (x - mean) / sqrt(variance + epsilon) + beta``.

    The other operands broadcast against ``x``. Statistics that are not given are taken over
    ``axis``; the variance divides by the count, and is about zero unless ``center`` is set.

    >>> normalize(jnp.array([1.0, 5.0]), epsilon=0)
    Array([-1.,  1.], dtype=float32)
    """
    dtype = get_float_type(x)
    if isinstance(epsilon, int | float) and not epsilon >= 0:
        raise JaxrefError(f"epsilon={epsilon} must be at least 0")
    parameters = [
        np.shape(parameter) for parameter in (gamma, beta, mean, variance) if parameter is not None
    ]
    if jnp.broadcast_shapes(x.shape, *parameters) != x.shape:
        raise JaxrefError(f"the shapes {list(map(list, parameters))} do not fit x {list(x.shape)}")
    x = as_working(x, dtype)
    mean, variance = _compute_statistics(x, mean, variance, axis, center)
    y = true_divide(x - mean, fence(sqrt(variance + epsilon)))
    y = y if gamma is None else y * as_working(gamma, dtype)
    return round_to(y if beta is None else y + as_working(beta, dtype), dtype)


def _reshape_parameter(
    parameter: Operand | None, x: Tensor, axes: tuple[int, ...], shape: list[int] | None = None
) -> Operand | None:
    """Reshape a tensor with a value for each index of x's ``axes``, to broadcast along them."""
    if parameter is None or not np.ndim(parameter):
        return parameter
    expected = tuple(x.shape[axis] for axis in axes)
    if np.shape(parameter) != expected:
        raise JaxrefError(
            f"x {list(x.shape)} needs parameters {list(expected)}, not {list(np.shape(parameter))}"
        )
    shape = shape or [x.shape[axis] if axis in axes else 1 for axis in range(axes[0], x.ndim)]
    return parameter if tuple(shape) == expected else reshape(as_tensor(parameter), shape=shape)


@composite
def batch_norm(
    x: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    mean: Operand | None = None,
    variance: Operand | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NXC",
) -> Tensor:
    """``normalize`` each channel, by the statistics given or, as in training, by the batch's own.

    >>> x = jnp.array([[1.0], [5.0]])
    >>> batch_norm(x, mean=jnp.ones(1), variance=jnp.array([4.0]), epsilon=0)
    Array([[0.],
           [2.]], dtype=float32)
    """
    channel = find_axis(data_format, x.ndim, "C")
    parameters = [
        _reshape_parameter(parameter, x, (channel,)) for parameter in (gamma, beta, mean, variance)
    ]
    reduced_axes = [axis for axis in range(x.ndim) if axis != channel]
    return normalize(x, *parameters, axis=reduced_axes, epsilon=epsilon)


@composite
def layer_norm(
    x: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """``normalize`` over ``axis``. ``gamma`` and ``beta`` have the shape of those axes.

    >>> layer_norm(jnp.array([[1.0, 5.0]]), jnp.array([2.0, 3.0]), epsilon=0)
    Array([[-2.,  3.]], dtype=float32)
    """
    axes = resolve_axes(axis, x.ndim)
    return normalize(
        x,
        _reshape_parameter(gamma, x, axes),
        _reshape_parameter(beta, x, axes),
        axis=axes,
        epsilon=epsilon,
    )


@composite
def rms_norm(
    x: Tensor, gamma: Operand | None = None, *, axis: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    """Scale by the root mean square: ``gamma * x / sqrt(mean(x**2) + epsilon)``.

    >>> rms_norm(jnp.array([-3.0, 3.0]), epsilon=0)
    Array([-1.,  1.], dtype=float32)
    """
    axes = resolve_axes(axis, x.ndim)
    return normalize(
        x, _reshape_parameter(gamma, x, axes), axis=axes, epsilon=epsilon, center=False
    )


@composite
def group_norm(
    x: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: str = "NXC",
) -> Tensor:
    """``normalize`` each sample over its positions and over runs of ``C / groups`` channels.

    ``gamma`` and ``beta`` are per channel. ``groups=C`` is instance norm.

    >>> group_norm(jnp.array([[1.0, 5.0, 8.0, 2.0]]), groups=2, epsilon=0)
    Array([[-1.,  1.,  1., -1.]], dtype=float32)
    """
    channel, batch = (find_axis(data_format, x.ndim, letter) for letter in "CN")
    if groups < 1 or x.shape[channel] % groups:
        raise JaxrefError(f"groups={groups} does not divide the {x.shape[channel]} channels")
    split = [groups, x.shape[channel] // groups]
    grouped = reshape(x, shape=[*x.shape[:channel], *split, *x.shape[channel + 1 :]])
    parameter_shape = split + [1] * (x.ndim - channel - 1)
    parameters = [
        _reshape_parameter(parameter, x, (channel,), parameter_shape) for parameter in (gamma, beta)
    ]
    axes = [axis for axis in range(x.ndim + 1) if axis not in (channel, batch + (batch > channel))]
    return reshape(normalize(grouped, *parameters, axis=axes, epsilon=epsilon), shape=x.shape)


@composite
def normalize_backward(
    dy: Tensor,
    x: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    mean: Operand | None = None,
    variance: Operand | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    fixed_statistics: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of ``normalize`` for x, gamma and beta; None for an operand that is absent.

    With ``r = 1 / sqrt(variance + epsilon)``, ``h = (x - mean) * r`` and ``g = dy * gamma``, x's is
    ``r * (g - mean(g) - h * mean(g * h))``. Given statistics are those saved from the forward pass,
    unless they are ``fixed_statistics``, as in inference, which leaves ``r * g``. Without them,
    a kernel may have saved ``mean`` and ``r`` in the type of ``x``, as PyTorch does on a CPU.

    >>> x = jnp.array([1.0, 5.0])
    >>> normalize_backward(jnp.array([1.0, 3.0]), x, jnp.ones(2), epsilon=0)[1]
    Array([-1.,  3.], dtype=float32)
    """

    def compute_mean(values: Tensor) -> Tensor:
        return reduce_mean(values, axis=axis, keepdims=True)

    def save_statistic(values: Tensor) -> Tensor:
        return values if values.dtype == x.dtype else allow_rounding(values, to=x.dtype)

    dy, centred = cast_to_working(dy), cast_to_working(x)
    deviations = centred
    if mean is not None:
        centred = deviations = subtract(centred, cast_to_working(mean))
    elif center:
        own_mean = compute_mean(centred)
        deviations = subtract(centred, own_mean)
        saved = save_statistic(own_mean)
        centred = deviations if saved is own_mean else subtract(centred, saved)
    if variance is None:
        r = save_statistic(rsqrt(add(compute_mean(multiply(deviations, deviations)), epsilon)))
    else:
        r = rsqrt(add(cast_to_working(variance), epsilon))
    h, g = multiply(centred, r), dy if gamma is None else multiply(dy, cast_to_working(gamma))
    if not fixed_statistics:
        projection = multiply(h, compute_mean(multiply(g, h)))
        g = subtract(subtract(g, compute_mean(g)) if center else g, projection)
    return (
        sum_to(multiply(g, r), x.shape, x.dtype),
        sum_to(multiply(dy, h), gamma.shape, gamma.dtype) if is_tensor(gamma) else None,
        sum_to(dy, beta.shape, beta.dtype) if is_tensor(beta) else None,
    )
