"""Convolution and its transpose, over 1 to 3 spatial axes."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.backward import build_contraction_gradient
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import make_window_mapping
from jaxref.ops.core.contraction import (
    Bilinear,
    check_zero_points,
    contract_operands,
    finalize_sums,
)
from jaxref.ops.core.correlation import correlate, overlap_add
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import Element, ElementTrace, Index, explain_products
from jaxref.ops.core.input_constraints import (
    ConstraintContext,
    InputConstraints,
    make_zero_point_domains,
)
from jaxref.ops.core.rounding import F32, F64, Operand, Tensor
from jaxref.ops.core.subnormals import Underflow, UnderflowTrait
from jaxref.ops.core.summation import TensorCoreOrder, is_ordered, sum_axes, use_summation_order
from jaxref.ops.core.tensor_cores import Hardware, get_tensor_core
from jaxref.ops.core.windows import (
    Padding,
    PerAxis,
    Window,
    compute_spans,
    expand_per_axis,
    make_window,
    require_fit,
    resolve_padding,
)
from jaxref.ops.error_bounds.gradients import ForwardCall, make_contraction_gradient_rule
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
)
from jaxref.ops.error_bounds.rules import as_float64, compute_product_error
from jaxref.tensors import DTypeLike, convert_layout, expand_layout, is_float
from jaxref.tensors.layout import convert_shape

# How much an F(4x4, 3x3) tile amplifies rounding errors, with the usual points 0, +-1 and +-2.
# The corner outputs of a tile err most, and reach a third of the resulting bound.
_WINOGRAD_GAIN = 16.0
# The inputs that can share a tile of 6 with a given one.
_WINOGRAD_NEIGHBORHOOD = 11
# From this product of strides on, overlap-add is faster than convolving a zero-dilated input.
_MIN_OVERLAP_ADD_STRIDE = 4


def _broadcast_along(values: Tensor, layout: str, letter: str, rank: int) -> Array:
    """Shape per-channel values to broadcast along one named axis."""
    shape = [-1 if each == letter else 1 for each in expand_layout(layout, rank)]
    return jnp.reshape(as_float64(values), shape)


def _bound_convolution(context: ErrorContext) -> ErrorBound | None:
    x, w, rank = context["x"], context["w"], context.value.ndim
    if not is_float(context.dtype) and not context.errors:
        return None
    defaults = {"bias": None, "x_zero_point": 0, "w_zero_point": 0, "accumulator": None}
    bilinear_arguments = {**defaults, "dtype": F64, "hardware": None}
    factors = (
        as_float64(x) - as_float64(context["x_zero_point"]),
        as_float64(w)
        - _broadcast_along(context["w_zero_point"], context["weights_format"], "O", rank),
    )
    layout = context["data_format"]
    term_count = w.size / max(convert_layout(context.value, layout, "NXC").shape[-1], 1)
    bias = None if context["bias"] is None else _broadcast_along(context["bias"], layout, "C", rank)
    variances = context.variance("x"), context.variance("w")
    error = compute_product_error(
        context,
        lambda x, w: context.apply(x=x, w=w, **bilinear_arguments),
        ("x", "w"),
        factors,
        variances,
        term_count,
        bias,
    )
    if context.allow.winograd and context.sum_eps:
        # A tile's outputs share their errors, so the largest neighboring input bounds each.
        spatial_axes = [
            axis for axis, each in enumerate(expand_layout(layout, rank)) if each not in "NC"
        ]
        neighborhood = [
            _WINOGRAD_NEIGHBORHOOD if axis in spatial_axes else 1 for axis in range(rank)
        ]
        max_squares = lax.reduce_window(
            jnp.square(x), 0.0, lax.max, neighborhood, [1] * rank, "SAME"
        )
        squares = context.apply(x=max_squares, w=jnp.square(w), **bilinear_arguments)
        gain = (_WINOGRAD_GAIN * context.sum_eps) ** 2 / 12 * math.sqrt(term_count)
        error = combine_errors(error, ErrorBound.normal(gain * squares))
    if (offset := context.error("bias")) is not None:
        variance, bound = (
            _broadcast_along(x, layout, "C", rank) for x in (offset.variance, offset.bound)
        )
        error = combine_errors(error, ErrorBound(variance, bound))
    return add_rounding_error(context, error)


def _count_terms(context: ConstraintContext, transposed: bool = False) -> float:
    channels = context.result.shape[1 if context["data_format"][1] == "C" else -1]
    upsampling = context.result.size / max(context["x"].size, 1) if transposed else 1
    return context["w"].size / max(channels, 1) / max(min(upsampling, 4), 1)


def _count_forward_terms(forward: ForwardCall, dy: Array) -> float:
    return forward["w"].size / dy.shape[1 if forward["data_format"].upper()[1] == "C" else -1]


def _list_taps(element: Element, transposed: bool) -> Iterator[tuple[Index, Index | None]]:
    """Yield each tap with the input position that it reads, or None for padding."""
    window, position = get_conv_window(element.arguments), element.channels_last[1:-1]
    pads = window.pads
    if transposed:
        pads = resolve_padding(
            element["padding"], np.subtract(window.spans, window.strides).tolist()
        )
    for tap in itertools.product(*map(range, window.kernel)):
        offsets = np.multiply(tap, window.dilations) - [before for before, _ in pads]
        source, remainder = (
            np.divmod(position - offsets, window.strides)
            if transposed
            else (np.multiply(position, window.strides) + offsets, 0)
        )
        is_inside = bool(((source >= 0) & (source < window.sizes) & (remainder == 0)).all())
        if is_inside or not transposed:
            yield tap, tuple(source.tolist()) if is_inside else None


def _explain_convolution(element: Element, transposed: bool = False) -> ElementTrace:
    x = convert_layout(element["x"], element["data_format"], "NXC")
    w = convert_layout(element["w"], element["weights_format"], "XIO")
    batch, *_, channel = element.channels_last
    output_count = w.shape[-1] * (element["groups"] if transposed else 1)
    group, channel_in_group = divmod(channel, output_count // element["groups"])
    group_size = x.shape[-1] // element["groups"]

    def get_channel_value(operand: Any) -> Any:
        return 0 if operand is None else np.broadcast_to(operand, output_count)[channel].item()

    zero_points = (
        np.asarray(element["x_zero_point"]).item(),
        get_channel_value(element["w_zero_point"]),
    )
    terms = [
        (
            "padding" if source is None else list(source),
            c,
            zero_points[0] if source is None else x[batch, *source, c].item(),
            (
                w[*tap, c, channel_in_group] if transposed else w[*tap, c % group_size, channel]
            ).item(),
        )
        for tap, source in _list_taps(element, transposed)
        for c in range(group * group_size, (group + 1) * group_size)
    ]
    return explain_products(element, terms, zero_points, get_channel_value(element["bias"]))


_CONSTRAINTS = InputConstraints(
    make_zero_point_domains("x", "w"), factors=("x", "w"), count_terms=_count_terms
)
_UNDERFLOW = Underflow(UnderflowTrait.BOUNDED_SLOPE | UnderflowTrait.PROPAGATING, ("x", "w"))


@operator(
    category="contraction",
    error=_bound_convolution,
    check=check_zero_points("x", "w"),
    axis_mapping=make_window_mapping("N"),
    input_constraints=_CONSTRAINTS,
    explain_element=_explain_convolution,
    vjp_rule=build_contraction_gradient,
    gradient_error=make_contraction_gradient_rule(_count_forward_terms),
    underflow=_UNDERFLOW,
)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    x_zero_point: Operand = 0,
    w_zero_point: Operand = 0,
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    dilations: PerAxis = 1,
    groups: int = 1,
    data_format: str = "NXC",
    weights_format: str = "XIO",
    accumulator: DTypeLike = None,
    dtype: DTypeLike = None,
    hardware: Literal[Hardware, None] = None,
) -> Array:
    """Convolve: ``y[p, o] = bias[o] + sum(x'[p*stride + k*dilation - pad, c] * w'[k, c, o])``.

    The sum runs over the taps ``k`` and the input channels ``c`` of output ``o``'s group. The
    kernel is not flipped. ``x' = x - x_zero_point`` and ``w' = w - w_zero_point``, and padding
    counts as the zero point. The weights' I axis holds the channels of one group, so a depthwise
    convolution has ``groups=C`` and I of extent 1.

    Integer sums are exact, and are returned in the ``accumulator`` type: int32, or int64 for
    16-bit operands. They wrap on overflow. Floats are accumulated in at least float32 and
    rounded once to ``dtype``, by default the operands' type. With ``hardware`` they are summed as
    ``mma`` does, tap by tap with the channels innermost, and the bias is added last.

    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 4, 1)
    >>> w = jnp.array([1.0, 0.0, -1.0]).reshape(3, 1, 1)
    >>> conv(x, w, padding="SAME").ravel()
    Array([-2., -2., -2.,  3.], dtype=float32)
    """
    shape = w.shape
    x, w = convert_layout(x, data_format, "NXC"), _as_xio(w, weights_format, x.ndim)
    if groups < 1 or w.shape[-2] * groups != x.shape[-1] or w.shape[-1] % groups:
        inferred_groups, remainder = divmod(x.shape[-1], max(w.shape[-2], 1))
        raise JaxrefError(
            f"the weights have {w.shape[-2]} input and {w.shape[-1]} output channels, but x has"
            f" {x.shape[-1]} channels with groups={groups}. Their shape {list(shape)} is read as"
            f" {weights_format}."
            + (
                f" Is groups={inferred_groups} meant?"
                if not remainder and inferred_groups != groups
                else ""
            )
        )
    window = require_fit(make_window(x.shape[1:-1], w.shape[:-2], strides, dilations, padding))
    correlate_operands = functools.partial(correlate, window=window)
    y = _compute_convolution(
        correlate_operands, x, w, bias, (x_zero_point, w_zero_point), accumulator, dtype, hardware
    )
    return convert_layout(y, "NXC", data_format)


@operator(
    category="contraction",
    error=_bound_convolution,
    check=check_zero_points("x", "w"),
    axis_mapping=make_window_mapping("N"),
    input_constraints=replace(_CONSTRAINTS, count_terms=partial(_count_terms, transposed=True)),
    explain_element=partial(_explain_convolution, transposed=True),
    vjp_rule=build_contraction_gradient,
    gradient_error=make_contraction_gradient_rule(_count_forward_terms),
    underflow=_UNDERFLOW,
)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    x_zero_point: Operand = 0,
    w_zero_point: Operand = 0,
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    output_padding: PerAxis = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
    data_format: str = "NXC",
    weights_format: str = "XOI",
    accumulator: DTypeLike = None,
    dtype: DTypeLike = None,
    hardware: Literal[Hardware, None] = None,
) -> Array:
    """Scatter: ``x'[p, c] * w'[k, o, c]`` is added to ``y[p*stride + k*dilation - pad, o]``.

    This is the adjoint of ``conv``, with the same types and zero points. ``padding`` crops the
    result, or widens it where negative, and SAME leaves ``stride`` times the input's extent.
    ``output_padding`` extends each axis's end. The weights' I axis holds all input channels and
    their O axis the output channels of one group.

    >>> x = jnp.array([1.0, 10.0]).reshape(1, 2, 1)
    >>> w = jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    >>> conv_transpose(x, w, strides=2).ravel()
    Array([ 1.,  2., 13., 20., 30.], dtype=float32)
    """
    shape = w.shape
    x, w = convert_layout(x, data_format, "NXC"), _as_xio(w, weights_format, x.ndim)
    *kernel, inputs, outputs = w.shape
    if groups < 1 or inputs != x.shape[-1] or inputs % groups:
        raise JaxrefError(
            f"the weights have {inputs} input channels, but x has {x.shape[-1]} with"
            f" groups={groups}. Their shape {list(shape)} is read as {weights_format}."
        )
    rank = len(kernel)
    w = w.reshape(*kernel, groups, inputs // groups, outputs).swapaxes(-3, -2)
    w = jnp.flip(w.reshape(*kernel, inputs // groups, groups * outputs), range(rank))
    steps = expand_per_axis("strides", strides, rank)
    extra = expand_per_axis("output_padding", output_padding, rank, lowest=0)
    window = _make_transposed_window(
        make_window(x.shape[1:-1], kernel, 1, dilations, 0), steps, padding, extra
    )

    def correlate_operands(x: Array, w: Array, fill: Operand, dtype: np.dtype) -> Array:
        if math.prod(steps) >= _MIN_OVERLAP_ADD_STRIDE and groups == 1 and not is_ordered():
            return overlap_add(x, w, fill, dtype, window=window, steps=steps)
        interior_padding = [(0, 0, 0), *((0, 0, step - 1) for step in steps), (0, 0, 0)]
        dilated = lax.pad(x, jnp.asarray(fill).astype(x.dtype).reshape(()), interior_padding)
        return correlate(dilated, w, fill, dtype, window=window)

    y = _compute_convolution(
        correlate_operands, x, w, bias, (x_zero_point, w_zero_point), accumulator, dtype, hardware
    )
    return convert_layout(y, "NXC", data_format)


def get_conv_window(arguments: Arguments) -> Window:
    """Return the window that a call's attributes describe, as a forward convolution's."""
    sizes = convert_shape(arguments["x"].shape, arguments["data_format"], "NXC")[1:-1]
    kernel = convert_shape(arguments["w"].shape, arguments["weights_format"], "XIO")[:-2]
    return make_window(
        sizes, kernel, *(arguments[name] for name in ("strides", "dilations", "padding"))
    )


def _make_transposed_window(
    window: Window, strides: tuple[int, ...], padding: Padding, extra: tuple[int, ...]
) -> Window:
    """Return the window of the equivalent convolution over the zero-dilated input."""
    spans = window.spans
    crops = resolve_padding(
        padding, [span - step for span, step in zip(spans, strides, strict=True)]
    )
    if isinstance(padding, str) and padding.upper() != "VALID":
        axes = zip(crops, spans, strides, strict=True)
        crops = tuple((before, after + min(span - step, 0)) for (before, after), span, step in axes)
    sizes = compute_spans(window.sizes, strides)
    pads = tuple(
        (span - 1 - before, span - 1 - after + extra_padding)
        for span, (before, after), extra_padding in zip(spans, crops, extra, strict=True)
    )
    window = replace(window, sizes=sizes, pads=pads)
    if min(window.outputs) < 1:
        raise JaxrefError(f"padding={padding} crops the result to an empty tensor")
    return window


def _as_xio(w: Tensor, weights_format: str, rank: int) -> Array:
    if w.ndim != rank:
        raise JaxrefError(f"x has {rank} axes, but the weights {list(w.shape)} have {w.ndim}")
    return convert_layout(w, weights_format, "XIO")


def _compute_convolution(
    correlate_operands: Bilinear,
    x: Array,
    w: Array,
    bias: Tensor | None,
    zero_points: tuple[Operand, Operand],
    accumulator: np.dtype | None,
    dtype: np.dtype | None,
    hardware: str | None,
) -> Array:
    channels = w.shape[-1]
    for name, operand in (("bias", bias), ("w_zero_point", zero_points[1])):
        if operand is not None and np.shape(operand) not in ((), (1,), (channels,)):
            raise JaxrefError(
                f"{name} has shape {list(np.shape(operand))}, for {channels} output channels"
            )
    if np.size(zero_points[0]) != 1:
        raise JaxrefError(f"x_zero_point must be one value, not {list(np.shape(zero_points[0]))}")
    if hardware is not None:
        if accumulator is not None and accumulator != F32:
            raise JaxrefError(
                f"hardware={hardware!r} needs a float32 accumulator, not {accumulator}"
            )
        unit = get_tensor_core(hardware, x.dtype, w.dtype, accumulator)
        with use_summation_order(TensorCoreOrder(unit, (x.dtype, w.dtype))):
            return finalize_sums(
                correlate_operands(x.astype(F32), w.astype(F32), 0, F32), bias, (x, w), dtype
            )
    term_count = math.prod(w.shape[:-1])
    sums = contract_operands(
        correlate_operands,
        (x, w),
        zero_points,
        term_count,
        lambda w: sum_axes(w, range(w.ndim - 1)).ravel(),
        accumulator,
    )
    return finalize_sums(sums, bias, (x, w), dtype)
