"""Resizing by nearest-neighbour, linear or cubic interpolation."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import Element, ElementTrace, format_number
from jaxref.ops.core.input_constraints import FOLLOWS_X
from jaxref.ops.core.record import get_accumulator_type
from jaxref.ops.core.rounding import (
    Rounding,
    Tensor,
    as_working,
    require_available,
    round_quotient,
    round_to,
)
from jaxref.ops.core.subnormals import SUMMING
from jaxref.ops.error_bounds.gradients import ForwardCall, compute_weighted_sum_error
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
)
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.tensors import is_float
from jaxref.tensors.layout import list_spatial_axes

Line: TypeAlias = tuple[int, int, int]
"""``(step, offset, unit)``: output ``o`` samples the input at ``(o * step + offset) / unit``."""


def get_sampling_line(coordinates: str, size: int, new_size: int) -> Line:
    """Return where the outputs of one axis sample the input, under a named convention."""
    lines = {
        "half_pixel": (2 * size, size - new_size, 2 * new_size),
        "asymmetric": (size, 0, new_size),
        "align_corners": (size - 1, 0, max(new_size - 1, 1)),
    }
    if coordinates not in lines:
        raise JaxrefError(f"coordinates={coordinates!r} is not one of {', '.join(lines)}")
    return lines[coordinates]


def _compute_cubic_weights(distance: np.ndarray, a: Any) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return near * (distance <= 1) + far * ((distance > 1) & (distance < 2))


def _compute_filter(
    arguments: Arguments, floor_index: np.ndarray, fraction: np.ndarray, size: int, stretch: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and weights of a linear or cubic filter, ``stretch`` times as wide."""
    is_cubic = arguments["method"] == "cubic"
    radius = math.ceil((2 if is_cubic else 1) * stretch)
    tap_offsets = np.arange(1 - radius, radius + 1)[:, None]
    indices, distance = floor_index + tap_offsets, np.abs(tap_offsets - fraction) / stretch
    weights = (
        _compute_cubic_weights(distance, arguments["cubic_a"])
        if is_cubic
        else np.maximum(1 - distance, 0)
    )
    if arguments["exclude_outside"]:
        weights = weights * ((indices >= 0) & (indices < size))
    sums = weights.sum(0)
    return indices, weights / (sums + (sums == 0))


def _list_sampling_lines(arguments: Arguments) -> list[tuple[int, int, Line]]:
    """Return each resized axis, its new extent, and where its outputs sample the input."""
    x, coordinates, sizes = arguments["x"], arguments["coordinates"], arguments["sizes"]
    axes, layout = arguments["axes"], arguments["data_format"]
    if axes is not None and layout is not None:
        raise JaxrefError(f"pass only one of axes={axes} and data_format={layout!r}")
    if axes is None:
        axes = range(1, len(sizes) + 1) if layout is None else list_spatial_axes(layout, x.ndim)
    if len(resolve_axes(axes, x.ndim)) != len(sizes) or min(sizes, default=1) < 1:
        raise JaxrefError(
            f"sizes={sizes} needs a positive extent for each of the axes {list(axes)}"
        )
    if isinstance(coordinates, str):
        pairs = zip(axes, sizes, strict=True)
        coordinates = [get_sampling_line(coordinates, x.shape[axis], size) for axis, size in pairs]
    for name in ("coordinates", "antialias", "inexact_positions"):
        if isinstance(arguments[name], tuple) and len(arguments[name]) != len(sizes):
            raise JaxrefError(f"{name}={arguments[name]} needs an entry for each of sizes={sizes}")
    return list(zip([axis % x.ndim for axis in axes], sizes, coordinates, strict=True))


def _compute_taps(arguments: Arguments) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Return, per axis, the ``[tap, output]`` indices and weights of the interpolation."""
    x, stretches, taps = arguments["x"], arguments["antialias"], []
    for index, (axis, new_size, (step, offset, unit)) in enumerate(_list_sampling_lines(arguments)):
        size = x.shape[axis]
        # Python integers, since the exact ratio of a float scale can exceed 64 bits.
        points = np.arange(new_size, dtype=object) * step + offset
        floor_index, remainder = points // unit, points % unit
        indices: np.ndarray
        if arguments["method"] == "nearest":
            nearest: Any = round_quotient(floor_index, remainder, unit, arguments["rounding"])
            indices, weights = nearest[None], np.ones((1, new_size), int)
        elif is_float(x.dtype):
            stretch = stretches[index] if isinstance(stretches, tuple) else step / unit
            stretch = max(stretch, 1) if stretches else 1
            indices, weights = _compute_filter(
                arguments, floor_index, (remainder / unit).astype(float), size, stretch
            )
        else:
            indices = floor_index + np.array([[0], [1]])
            weights = np.stack([unit - remainder, remainder]).astype(int)
        taps.append((axis, np.clip(indices, 0, size - 1).astype(np.int32), weights))
    return taps


def _interpolate(x: Array, taps: Sequence[tuple[int, np.ndarray, np.ndarray]]) -> Array:
    for axis, indices, weights in taps:
        gathered = [jnp.take(x, row, axis, mode="clip") for row in indices]
        shaped = weights.astype(x.dtype).reshape(len(weights), -1, *[1] * (x.ndim - axis - 1))
        terms = [each * weight for each, weight in zip(gathered, shaped, strict=True)]
        x = gathered[0] if len(gathered) == 1 else sum(terms[1:], terms[0])
    return x


def _bound_nearest_tie(context: ErrorContext) -> ErrorBound | None:
    """Return the error of selecting another neighbour because the position is rounded."""
    choices = []
    for (_, size, (step, offset, unit)), is_inexact in zip(
        _list_sampling_lines(context.arguments), context["inexact_positions"] or (), strict=False
    ):
        # Up to four float32 roundings of the farthest position, which are 2 epsilons or 2**-22.
        scale = 2**22
        position_error = abs(step) * size + abs(offset) + unit
        shifted_lines = [
            (step * scale, offset * scale + delta, unit * scale)
            for delta in (-position_error, position_error)
        ]
        choices.append(shifted_lines if is_inexact else [(step, offset, unit)])
    if all(len(lines) == 1 for lines in choices):
        return None
    alternatives = (
        as_float64(context.apply(coordinates=lines)) for lines in itertools.product(*choices)
    )
    distance = jnp.stack(
        [jnp.abs(alternative - as_float64(context.value)) for alternative in alternatives]
    ).max(0)
    return ErrorBound(jnp.square(distance), distance)


def _count_weight_epsilons(x: Array, taps: Sequence[tuple[int, np.ndarray, np.ndarray]]) -> int:
    """Return the absolute error of a weight whose position is computed in floats, in epsilons."""
    # A position errs by an epsilon of the extent. The filter, the product and the sum add 4.
    return sum(x.shape[axis] for axis, _, _ in taps) + 4


def _bound_resize(context: ErrorContext) -> ErrorBound | None:
    taps, x, error = _compute_taps(context.arguments), as_float64(context["x"]), context.error("x")
    if error is not None:
        absolute_taps = [(axis, indices, abs(weights)) for axis, indices, weights in taps]
        error = ErrorBound(
            jnp.square(_interpolate(jnp.sqrt(error.variance), absolute_taps)),
            _interpolate(error.bound, absolute_taps),
        )
    if context["method"] == "nearest":
        return combine_errors(error, _bound_nearest_tie(context))
    if not is_float(context.dtype):
        return error
    unit_taps = [(axis, indices, np.ones(weights.shape)) for axis, indices, weights in taps]
    weight_epsilons = _count_weight_epsilons(x, taps)
    local_error = ErrorBound.within(
        context.eps * weight_epsilons * jnp.sqrt(_interpolate(jnp.square(x), unit_taps))
    )
    return add_rounding_error(context, error, local_error)


def _explain_resize(element: Element) -> ElementTrace:
    taps, index, rows = _compute_taps(element.arguments), list(element.index), []
    lines = [
        f"axis {axis} samples the input at {(index[axis] * step + offset) / unit:.10g}"
        for axis, _, (step, offset, unit) in _list_sampling_lines(element.arguments)
    ]
    choices = [
        [
            (axis, int(source), weight.item())
            for source, weight in zip(sources[:, index[axis]], weights[:, index[axis]], strict=True)
        ]
        for axis, sources, weights in taps
    ]
    for choice in itertools.product(*choices):
        for axis, source, _ in choice:
            index[axis] = source
        x, weight = element["x"][tuple(index)].item(), math.prod(each[2] for each in choice)
        rows.append((list(index), x, weight, x * weight))
    lines.append(f"sum of {len(rows)} weighted terms = {format_number(sum(x[-1] for x in rows))}")
    origins = (("x", tuple(index)),) * (len(rows) == 1)
    return ElementTrace(tuple(lines), ("x at", "x", "weight", "product"), tuple(rows), origins)


def _bound_gradient(context: ErrorContext, forward: ForwardCall) -> ErrorBound | None:
    taps, x = _compute_taps(forward.arguments), as_float64(forward["x"])

    def scatter(transform: Callable[[np.ndarray], np.ndarray], dy: Array) -> Array:
        transformed = [(axis, indices, transform(weights)) for axis, indices, weights in taps]
        return jax.vjp(lambda x: _interpolate(x, transformed), x)[1](dy)[0]

    # A cubic filter has weights of both signs, and a weight near 0 has the error of any other.
    error = compute_weighted_sum_error(context, forward, partial(scatter, np.abs))
    if forward["method"] == "nearest":
        return add_rounding_error(context, error)
    weight_error = context.eps * _count_weight_epsilons(x, taps)
    limit = weight_error * scatter(np.ones_like, jnp.abs(context["dy"]))
    return add_rounding_error(context, error, ErrorBound.within(limit))


@operator(
    category="reduction",
    error=_bound_resize,
    input_constraints=FOLLOWS_X,
    explain_element=_explain_resize,
    gradient_error=_bound_gradient,
    underflow=SUMMING,
)
def resize(
    x: Tensor,
    *,
    sizes: Sequence[int],
    axes: Sequence[int] | None = None,
    method: Literal["nearest", "linear", "cubic"] = "linear",
    coordinates: str | Sequence[Line] = "half_pixel",
    rounding: Rounding = "half_up",
    cubic_a: float = -0.75,
    antialias: bool | Sequence[float] | None = None,
    exclude_outside: bool = False,
    inexact_positions: Sequence[bool] | None = None,
    data_format: str | None = None,
) -> Array:
    """Sample ``x`` at new positions along ``axes``, or along the spatial axes of ``data_format``.

    With neither, ``sizes`` applies from axis 1 on, as in NXC.

    ``coordinates`` is ``"half_pixel"``, ``"asymmetric"``, ``"align_corners"``, or per axis the
    integers ``(step, offset, unit)``, which put output ``o`` at ``(o * step + offset) / unit``.
    Positions are exact ratios, and those outside the input take the edge's value. ``rounding``
    selects the nearest neighbour. Interpolated integers are not divided by ``unit``: they are
    returned in the accumulator's type, for a ``rescale`` to follow.

    For floats, ``antialias`` widens each axis's filter by a factor, or if True by the ratio of
    downsampling. ``exclude_outside`` drops the taps outside the input and renormalizes, as PyTorch
    does when it antialiases. ``inexact_positions`` changes no value: it marks axes on which a
    conforming kernel rounds positions, and so may break ties either way.

    >>> resize(jnp.array([10.0, 20.0]), sizes=(4,), axes=(0,))
    Array([10. , 12.5, 17.5, 20. ], dtype=float32)
    """
    taps = _compute_taps(locals())
    if method == "nearest":
        return _interpolate(jnp.asarray(x), taps)
    if is_float(x.dtype):
        return round_to(_interpolate(as_working(x, x.dtype), taps), x.dtype)
    if method == "cubic" or antialias or exclude_outside:
        raise JaxrefError(f"only plain linear interpolation takes {x.dtype.name}; cast it to float")
    return _interpolate(as_working(x, require_available(get_accumulator_type(None, x.dtype))), taps)
