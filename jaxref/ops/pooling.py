"""Max and average pooling, over 1 to 3 spatial axes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import CallSpec, SplitAxis, make_window_mapping
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import Element, ElementTrace, format_difference, format_number
from jaxref.ops.core.guards import compute_row_max, fence, select_larger, true_divide
from jaxref.ops.core.input_constraints import COPIES_X, InputConstraints, make_zero_point_domains
from jaxref.ops.core.rounding import (
    Operand,
    Rounding,
    Tensor,
    as_working,
    round_quotient,
    round_to,
    saturate,
)
from jaxref.ops.core.subnormals import BOUNDED_SLOPE, SUMMING
from jaxref.ops.core.summation import is_ordered, sum_axes
from jaxref.ops.core.validation import require_range
from jaxref.ops.core.windows import Padding, PerAxis, Window, make_window, require_fit
from jaxref.ops.error_bounds.gradients import bound_linear_gradient, make_extremum_gradient_rule
from jaxref.ops.error_bounds.model import (
    MEAN_EXTRA_TERMS,
    ErrorBound,
    ErrorContext,
    add_rounding_error,
)
from jaxref.ops.error_bounds.rules import as_float64, compute_sum_error, make_extremum_rule
from jaxref.ops.error_bounds.subgradients import TieConvention, make_tie_rule
from jaxref.ops.reduction import (
    NanMode,
    find_argmax_candidates,
    get_sum_type,
    reduce_ignoring_nan,
    restore_type,
)
from jaxref.tensors import DTypeLike, bit_width, convert_layout, is_float, is_integer, limits
from jaxref.tensors.layout import convert_shape, list_spatial_axes

Overhang = Literal["drop", "keep", "keep_if_inside"]
Divisor = Literal["inside", "padded", "kernel"]

_MAX_UNROLLED_TAPS = 8


def get_pool_window(arguments: Arguments) -> tuple[Window, Window]:
    """Return a pool's window as given, and as widened to hold the windows that overhang."""
    sizes = convert_shape(arguments["x"].shape, arguments["data_format"], "NXC")[1:-1]
    kernel = sizes if arguments["kernel"] is None else arguments["kernel"]
    strides = kernel if arguments["strides"] is None else arguments["strides"]
    declared = make_window(sizes, kernel, strides, arguments["dilations"], arguments["padding"])
    pads = []
    for axis, (before, after) in enumerate(declared.pads):
        extra_padding = (declared.spans[axis] - declared.padded[axis]) % declared.strides[axis]
        starts_inside = (
            declared.outputs[axis] * declared.strides[axis] < before + declared.sizes[axis]
        )
        is_kept = {"drop": False, "keep": True, "keep_if_inside": starts_inside}[
            arguments["overhang"]
        ]
        pads.append((before, after + extra_padding * is_kept))
    return declared, require_fit(replace(declared, pads=tuple(pads)))


def _reduce_windows(
    padded: Array,
    window: Window,
    combine: Callable[[Array, Array], Array],
    reduce_last: Callable[[Array], Array],
) -> Array:
    """Reduce every window, one axis at a time. Going backwards keeps row-major order for ties."""
    rank = len(window.sizes)
    for axis in reversed(range(rank)):
        kernel, strides, dilations = (
            tuple(value if each == axis else 1 for each, value in enumerate(values))
            for values in (window.kernel, window.strides, window.dilations)
        )
        line = Window(padded.shape[1:-1], kernel, strides, dilations, ((0, 0),) * rank)
        if line.taps <= _MAX_UNROLLED_TAPS:
            padded = functools.reduce(combine, line.slices(padded))
        else:
            padded = reduce_last(line.patches(padded).swapaxes(-1, -2))
    return padded


def _sum_windows(x: Array, window: Window) -> Array:
    padded = window.pad(x, 0)
    if is_ordered() or max(window.outputs) == 1:
        return sum_axes(window.patches(padded), [x.ndim - 1]).squeeze(-2)
    return _reduce_windows(
        padded, window, jnp.add, lambda rows: sum_axes(rows, [rows.ndim - 1])[..., 0]
    )


def _find_ties(arguments: Arguments, error_radius: Array) -> tuple[Array, Callable[..., Array]]:
    """Mark the taps that could be their window's maximum, where several could.

    The mask is ``[N, *outputs, taps, C]``. The function ``scatter(weights, dy)`` that is returned
    with it scatters ``dy`` to the taps, with ``weights`` of that shape.
    """
    window, layout = get_pool_window(arguments)[1], arguments["data_format"]
    x, error_radius = (
        convert_layout(each, layout, "NXC") for each in (arguments["x"], error_radius)
    )
    values = window.patches(window.pad(x, -np.inf))
    patch_radius, scatter_patches = jax.vjp(
        lambda each: window.patches(window.pad(each, 0)), error_radius
    )
    candidates = find_argmax_candidates(values, patch_radius, -2)
    is_tied = (candidates.sum(-2) > 1) & (candidates * patch_radius).any(-2)
    is_inside = window.patches(window.pad(jnp.ones_like(x), 0)) > 0

    def scatter(weights: Array, dy: Array) -> Array:
        patches = weights * convert_layout(dy, layout, "NXC")[..., None, :]
        return convert_layout(scatter_patches(patches)[0], "NXC", layout)

    return candidates & is_inside & is_tied[..., None, :], scatter


def _scatter_to_tie_candidates(arguments: Arguments, error_radius: Array, dy: Array) -> Array:
    """Scatter ``dy`` to the elements that could be a window's maximum, where several could."""
    ties, scatter = _find_ties(arguments, error_radius)
    return scatter(ties, dy)


def _list_tie_conventions(arguments: Arguments, error_radius: Array) -> list[TieConvention]:
    """For overlapping windows, list an even split, the last tie and the first by columns."""
    window = get_pool_window(arguments)[1]
    axes = zip(window.spans, window.strides, window.outputs, strict=True)
    if all(span <= stride or output_size == 1 for span, stride, output_size in axes):
        return []
    ties, scatter = _find_ties(arguments, error_radius)
    weights = [ties / as_float64(jnp.maximum(ties.sum(-2, keepdims=True), 1))]
    taps = np.arange(window.taps, dtype=np.int32)
    for order in (taps[::-1], taps.reshape(window.kernel, order="F").ravel()):
        ranks = jnp.where(ties, order[:, None], window.taps)
        weights.append(ties & (ranks == ranks.min(-2, keepdims=True)))
    return [functools.partial(scatter, each) for each in weights]


def _get_spatial_axes(arguments: Arguments) -> list[int]:
    return list_spatial_axes(arguments["data_format"], arguments["x"].ndim)


def _explain_window(element: Element) -> ElementTrace:
    window, (batch, *position, channel) = (
        get_pool_window(element.arguments)[1],
        element.channels_last,
    )
    x = convert_layout(element["x"], element["data_format"], "NXC")
    inside = [
        [each for each in window.positions(axis)[index].tolist() if 0 <= each < window.sizes[axis]]
        for axis, index in enumerate(position)
    ]
    rows = tuple((list(tap), x[batch, *tap, channel].item()) for tap in itertools.product(*inside))
    line = f"{len(rows)} of the window's {window.taps} taps are inside the input"
    return ElementTrace((line,), ("input at", "x"), rows)


@operator(
    category="selection",
    error=make_extremum_rule(lambda context, values: context.apply(x=values)),
    axis_mapping=make_window_mapping("NC"),
    input_constraints=COPIES_X,
    explain_element=_explain_window,
    gradient_error=make_extremum_gradient_rule(_scatter_to_tie_candidates),
    underflow=BOUNDED_SLOPE,
    subgradients=make_tie_rule(
        _scatter_to_tie_candidates, _get_spatial_axes, _list_tie_conventions
    ),
)
def max_pool(
    x: Tensor,
    *,
    kernel: PerAxis | None = None,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    dilations: PerAxis = 1,
    overhang: Overhang = "drop",
    nan: NanMode = "propagate",
    data_format: str = "NXC",
) -> Array:
    """Take the largest element of each window. Padding is ignored.

    ``kernel`` defaults to the whole input and ``strides`` to the kernel. ``overhang`` applies
    to a last window that extends past the padded input: ``"keep"`` is oneDNN's ceil mode,
    and ``"keep_if_inside"``, which needs it to start before the end padding, is PyTorch's. At a
    tie, the first maximum in row-major order receives the gradient.

    >>> max_pool(jnp.array([-3.0, -1.0, -2.0]).reshape(1, 3, 1), kernel=2, padding="SAME").ravel()
    Array([-1., -2.], dtype=float32)
    """
    window = get_pool_window(locals())[1]
    lowest = -np.inf if is_float(x.dtype) else limits(x.dtype)[0]

    def compute_max(values: Array) -> Array:
        return _reduce_windows(window.pad(values, lowest), window, select_larger, compute_row_max)

    values = convert_layout(as_working(x, x.dtype), data_format, "NXC")
    y = reduce_ignoring_nan(compute_max, values) if nan == "ignore" else compute_max(values)
    return restore_type(convert_layout(y, "NXC", data_format), x.dtype)


def count_window_taps(arguments: Arguments) -> np.ndarray:
    """Return the divisor of every window, shaped ``[*outputs, 1]``."""
    declared, window = get_pool_window(arguments)
    lengths = []
    for axis, (before, after) in enumerate(declared.pads):
        size, positions = declared.sizes[axis], window.positions(axis)
        ranges = {
            "inside": (0, size),
            "padded": (-before, size + after),
            "kernel": (-np.inf, np.inf),
        }
        low, high = ranges[arguments["divisor"]]
        counts = ((positions >= low) & (positions < high)).sum(1)
        lengths.append(counts[:1] if (counts == counts[0]).all() else counts)
    return functools.reduce(np.multiply.outer, lengths)[..., None]


def _bound_average(context: ErrorContext) -> ErrorBound | None:
    window, layout = get_pool_window(context.arguments)[1], context["data_format"]
    counts = convert_layout(count_window_taps(context.arguments)[None], "NXC", layout)

    def sum_terms(values: Array) -> Array:
        sums = _sum_windows(convert_layout(values, layout, "NXC"), window)
        return convert_layout(sums, "NXC", layout)

    x = as_float64(context["x"]) - as_float64(context["x_zero_point"])
    return add_rounding_error(
        context, compute_sum_error(context, sum_terms, x, window.taps + MEAN_EXTRA_TERMS, counts)
    )


def _check_average(arguments: Arguments) -> None:
    dtype = arguments["x"].dtype
    low, high = limits(dtype) if is_integer(dtype) else (0, 0)
    for name in ("x_zero_point", "y_zero_point"):
        require_range(f"{name} of {dtype.name} x", arguments[name], low, high, integral=True)


def _map_average_axes(call: CallSpec) -> Iterable[SplitAxis]:
    # The zero points broadcast against the data in NXC, whatever its layout is.
    is_uniform = all(math.prod(shape) == 1 for name, shape in call.shapes.items() if name != "x")
    return make_window_mapping("NC")(call) if is_uniform else []


def _explain_average(element: Element) -> ElementTrace:
    trace, outputs = _explain_window(element), get_pool_window(element.arguments)[1].outputs
    batch, *position, channel = element.channels_last
    nxc_shape = convert_layout(element.result, element["data_format"], "NXC").shape
    zero_point = np.broadcast_to(element["x_zero_point"], nxc_shape)[
        batch, *position, channel
    ].item()
    count = np.broadcast_to(count_window_taps(element.arguments), (*outputs, 1))[
        *position, 0
    ].item()
    total = sum(value - zero_point for _, value in trace.rows)
    lines = [
        f"sum of {format_difference('x', zero_point)} = {format_number(total)};"
        f" / {count} = {format_number(total / max(count, 1))}"
    ]
    if not is_float(element["x"].dtype):
        lines.append(f"rounded by the rule {element['rounding']}, plus the zero point")
    return replace(trace, lines=(*trace.lines, *lines))


@operator(
    category="reduction",
    error=_bound_average,
    check=_check_average,
    axis_mapping=_map_average_axes,
    input_constraints=InputConstraints(make_zero_point_domains("x", "y"), terms=("x",)),
    explain_element=_explain_average,
    gradient_error=bound_linear_gradient,
    underflow=SUMMING,
)
def avg_pool(
    x: Tensor,
    x_zero_point: Operand = 0,
    y_zero_point: Operand | None = None,
    *,
    kernel: PerAxis | None = None,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    dilations: PerAxis = 1,
    overhang: Overhang = "drop",
    divisor: Divisor = "inside",
    rounding: Literal[Rounding, "reciprocal"] = "half_even",
    data_format: str = "NXC",
    accumulator: DTypeLike = None,
) -> Array:
    """Average each window: ``round(sum(x - x_zero_point) / count) + y_zero_point``.

    Padding counts as the zero point. ``divisor`` chooses the count: the window's real elements
    (``"inside"``), those and the padding (``"padded"``), or the whole ``"kernel"``, overhang
    included. The window's attributes are as for ``max_pool``.

    Only integers are rounded, and they saturate. ``y_zero_point`` defaults to ``x_zero_point``.
    ``rounding="reciprocal"`` multiplies by TOSA's 30-bit reciprocal of the count.

    >>> x = jnp.array([3.0, 6.0, 9.0]).reshape(1, 3, 1)
    >>> avg_pool(x, kernel=3, strides=1, padding=1).ravel()
    Array([4.5, 6. , 7.5], dtype=float32)
    """
    window, counts = get_pool_window(locals())[1], count_window_taps(locals())
    values = convert_layout(x, data_format, "NXC")
    if accumulator is not None or is_float(x.dtype):
        working_dtype = get_sum_type(x.dtype, accumulator)
    if is_float(x.dtype):
        y = round_to(
            true_divide(_sum_windows(as_working(values, working_dtype), window), counts), x.dtype
        )
        return convert_layout(y, "NXC", data_format)
    if not is_integer(x.dtype) or bit_width(x.dtype) > 32:
        raise JaxrefError(f"takes floats and integers of up to 32 bits, not {x.dtype.name}")
    if not counts.all():
        raise JaxrefError("a window holds padding only, so its integer average has no value")
    y_zero_point = x_zero_point if y_zero_point is None else y_zero_point
    with jax.enable_x64(True):
        sum_dtype = np.int32 if window.taps << bit_width(x.dtype) < 2**31 else np.int64
        sums = _sum_windows(
            fence(values.astype(sum_dtype) - jnp.asarray(x_zero_point, sum_dtype)), window
        )
        means = _divide_and_round(sums.astype(np.int64), counts.astype(np.int64), rounding)
        y = saturate(means + jnp.asarray(y_zero_point, np.int64), x.dtype)
    return convert_layout(y, "NXC", data_format)


def _divide_and_round(sums: Array, counts: np.ndarray, rounding: Any) -> Array:
    if rounding != "reciprocal":
        return round_quotient(sums // counts, sums % counts, counts, rounding)
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    multiplier = (((1 << 30) + 1) << bits) // counts
    # The product with a sum of 32-bit values can exceed 64 bits, so the low 30 bits are separate.
    doubled = ((sums >> 30) * multiplier << 1) + (((sums & (1 << 30) - 1) * multiplier) >> 29)
    return (doubled + (1 << bits)) >> (bits + 1)
