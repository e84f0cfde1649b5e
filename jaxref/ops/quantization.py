"""Quantization by a real scale, and casts between element types."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.arithmetic import divide, multiply, negate, round_whole
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import make_quantization_mapping, resolve_axes
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.element_trace import Element, ElementTrace, format_difference, format_number
from jaxref.ops.core.guards import fence, select_larger, select_smaller, true_divide
from jaxref.ops.core.input_constraints import (
    COPIES_X,
    POSITIVE,
    UNIT_RMS,
    ConstraintContext,
    InputConstraints,
    ValueConstraint,
    make_zero_point_constraint,
)
from jaxref.ops.core.record import GradientCall, widen_type_attributes
from jaxref.ops.core.rounding import (
    F32,
    F64,
    Operand,
    Rounding,
    Tensor,
    apply_float_function,
    as_working,
    convert_to_float,
    get_common_type,
    get_float_result_type,
    get_float_type,
    get_spacing,
    get_working_type,
    has_64_bits,
    holds_values,
    is_tensor,
    require_available,
    round_to,
    round_to_integer,
    saturate,
)
from jaxref.ops.core.subnormals import FOLLOWS_OPERANDS, Underflow, UnderflowTrait
from jaxref.ops.core.validation import require_range
from jaxref.ops.error_bounds.gradients import (
    ForwardCall,
    bound_arithmetic_gradient,
)
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
    get_rounding_error,
    round_error_to_lsb,
)
from jaxref.ops.error_bounds.rules import (
    as_float64,
    bound_integral,
    compute_endpoint_changes,
    get_float32_rounding,
    get_max_change,
    propagate_errors,
    reject_infeasible_choices,
)
from jaxref.ops.error_bounds.subgradients import make_kink_rule
from jaxref.ops.movement import pad, reshape
from jaxref.ops.reduction import reduce_sum
from jaxref.tensors import DTypeLike, bit_width, is_float, limits

GradientMask = Literal["before_rounding", "after_rounding"]


def _is_keepdims_shape(own_shape: Sequence[int], shape: Sequence[int], axis: int | None) -> bool:
    """Tell whether a parameter has the rank of ``shape``, and extent 1 on all but ``axis``."""
    if axis is None or len(own_shape) != len(shape):
        return False
    return list(own_shape) == [x if i == axis % len(shape) else 1 for i, x in enumerate(shape)]


def broadcast_quantization_parameter(
    name: str,
    values: Tensor,
    shape: tuple[int, ...],
    axis: int | None,
    block: int | Sequence[int] | None,
) -> Tensor:
    """Shape a scale or zero point so that it broadcasts against a tensor of ``shape``."""
    own_shape, axes = np.shape(values), resolve_axes(axis if shape else None, len(shape))
    if block is not None and np.min(block, initial=1) < 1:
        raise JaxrefError(f"group={block} must be positive")
    if np.size(values) == 1:
        return values.reshape(()) if own_shape else values
    if block is None and _is_keepdims_shape(own_shape, shape, axis):
        return values
    if axis is None and not isinstance(block, Sequence):
        raise JaxrefError(
            f"{name} has shape {list(own_shape)}: pass the `axis` that it varies along"
        )
    if block is None:
        if own_shape != (shape[axes[0]],):
            raise JaxrefError(
                f"{name} has shape {list(own_shape)}, but axis {axis} of {list(shape)} differs"
            )
        return values.reshape(-1, *[1] * (len(shape) - axes[0] - 1))
    if isinstance(block, int):
        block = [block if each in axes else 1 for each in range(len(shape))]
    expected = tuple(-(-extent // size) for extent, size in zip(shape, block, strict=True))
    if own_shape != expected:
        raise JaxrefError(
            f"{name} has shape {list(own_shape)}, but {list(shape)} in groups of {list(block)}"
            f" needs {list(expected)}"
        )
    for each, size in enumerate(block):
        values = lax.slice_in_dim(jnp.repeat(values, size, each), 0, shape[each], axis=each)
    return values


def _broadcast_parameters(
    arguments: Arguments, shape: tuple[int, ...], dtype: np.dtype
) -> list[Tensor]:
    layout = shape, arguments["axis"], arguments["group"]
    return [
        broadcast_quantization_parameter(name, as_working(arguments[name], dtype), *layout)
        for name in ("scale", "zero_point")
    ]


def _get_quantized_limits(arguments: Arguments) -> tuple[Any, Any]:
    return arguments["quantized_range"] or limits(arguments["codes"] or arguments["dtype"])


def _check_quantize(arguments: Arguments) -> None:
    dtype, codes, x = arguments["dtype"], arguments["codes"], arguments["x"]
    if np.bool_ in (dtype, codes):
        raise JaxrefError("quantized values cannot be bool")
    if codes is not None and not (
        is_float(dtype) and (bit_width(dtype) > 16 or holds_values(dtype, codes))
    ):
        raise JaxrefError(f"dtype={dtype.name} is not a float type that holds codes={codes.name}")
    if (bounds := arguments["quantized_range"]) is not None:
        low, high = limits(target := codes or dtype)
        if is_float(target) or len(bounds) != 2 or not low <= bounds[0] < bounds[1] <= high:
            raise JaxrefError(
                f"quantized_range={list(bounds)} must be two increasing values of an integer type,"
                f" and the type is {target.name}"
            )
    largest = limits(get_working_type(get_float_type(x)))[1]
    require_range("a scale", arguments["scale"], -largest, largest, nonzero=True)
    limit = 0 if is_float(codes or dtype) else 2**32
    require_range("the zero point", arguments["zero_point"], -limit, limit, integral=True)


def _bound_quantize(context: ErrorContext) -> ErrorBound | None:
    x, codes = context["x"], context["codes"] or context.dtype
    scale, zero_point = _broadcast_parameters(context.arguments, x.shape, F64)
    scaled = jnp.where(jnp.isfinite(x), x / scale, 0)
    # Dividing by a power of two is exact. Any other scale may go through a rounded reciprocal:
    # two roundings of eps / 2, with a margin of 2.
    scaled_radius = jnp.where(
        jnp.abs(jnp.frexp(scale)[0]) == 0.5, 0, 2 * context.eps * jnp.abs(scaled)
    )
    if (scale_error := context.error("scale")) is not None:
        bound = broadcast_quantization_parameter(
            "scale", scale_error.bound, x.shape, context["axis"], context["group"]
        )
        scaled_radius += jnp.abs(scaled * bound / scale)
    scaled_radius += jnp.where(
        zero_point != 0, get_rounding_error(scaled + zero_point, F32, None).bound, 0
    )
    error_radius = scaled_radius * jnp.abs(scale)
    if (inherited := context.error("x")) is not None:
        error_radius += inherited.bound
    down, up = compute_endpoint_changes(context, "x", error_radius)
    max_change, error_sign = (
        get_max_change([down, up], error_radius),
        jnp.where(down * up == 0, jnp.sign(down + up), 0),
    )
    variance = 0 * max_change if inherited is None else inherited.variance / jnp.square(scale)
    if is_float(codes):
        # A flip has a variance of at most 1 / 4 of its square. Below a power of two, 1 LSB is half
        # of the spacing.
        variance = jnp.where(max_change > 0, variance + jnp.square(max_change) / 4, 0)
        return ErrorBound(
            variance, max_change, step=get_spacing(context.value, codes) / 2, error_sign=error_sign
        )
    return round_error_to_lsb(ErrorBound(variance, max_change, error_sign=error_sign))


def _get_quantizer_step(arguments: Arguments) -> Array:
    x, codes = arguments["x"], arguments["codes"] or arguments["dtype"]
    scale = jnp.abs(_broadcast_parameters(arguments, x.shape, x.dtype)[0])
    return scale * get_spacing(x / scale, codes) if is_float(codes) else scale


def get_element_parameter(element: Element, name: str) -> Any:
    """Return the scale, zero point or other per-channel parameter that applies to an element."""
    layout = element.result.shape, element["axis"], element.arguments.get("group")
    return element.get_value(
        broadcast_quantization_parameter(name, np.asarray(element[name]), *layout)
    )


def _get_element_operands(element: Element) -> list[Any]:
    parameters = (get_element_parameter(element, name) for name in ("scale", "zero_point"))
    return [element.get_value(element["x"]), *parameters]


def _explain_quantize(element: Element) -> ElementTrace:
    (x, scale, zero_point), (low, high) = (
        _get_element_operands(element),
        _get_quantized_limits(element.arguments),
    )
    steps = f"+ zero point {format_number(zero_point)}", f"rounded ({element['rounding']})"
    lines = (
        "{} / {} = {}".format(*map(format_number, (x, scale, x / scale))),
        ", ".join(
            [*steps[:: 1 if element["zero_point_first"] else -1], f"saturated to {low}..{high}"]
        ),
    )
    return ElementTrace(lines, origins=(("x", element.index),))


def _estimate_zero_point(context: ConstraintContext, dtype: np.dtype) -> float:
    values = context.get_constant("zero_point")
    return float(values.mean()) if values is not None and values.size else sum(limits(dtype)) / 2


def _get_full_range_rms(context: ConstraintContext) -> float:
    """Return the RMS of quantized values that fill the type's range, and seldom saturate."""
    dtype = context["codes"] or context["dtype"]
    low, high = context["quantized_range"] or limits(dtype)
    zero_point = _estimate_zero_point(context, context.result.dtype)
    near, far = sorted((high - zero_point, zero_point - low))
    # A zero point at one end of the range is made for values of one sign.
    return 4.0 if is_float(dtype) else min((near if near > far / 16 else far) / 4, 2.0**13)


def _estimate_quantized_rms(context: ConstraintContext) -> float:
    if any(map(context.is_adjustable, ("x", "scale", "zero_point"))):
        return _get_full_range_rms(context)
    return min(
        context.get_rms("x") / (context.get_rms("scale") or 1), 2 * _get_full_range_rms(context)
    )


def _constrain_real_values(context: ConstraintContext) -> ValueConstraint:
    if context.is_adjustable("scale"):
        return UNIT_RMS
    return ValueConstraint(context.get_rms("scale") * _get_full_range_rms(context))


def _widen_quantize(arguments: Arguments, dtype: np.dtype) -> dict[str, Any]:
    # Rounding to fp8 is the operator's definition, not an error.
    codes = arguments["codes"] or (dtype if is_float(dtype) else None)
    return {**widen_type_attributes(arguments, dtype), "codes": codes}


def _sum_to_parameter(call: GradientCall, terms: Tensor) -> Tensor:
    """Sum ``terms``, of x's shape, over the elements that share each value of ``call.wrt``."""
    shape, axis, group = call[call.wrt].shape, call["axis"], call["group"]
    if math.prod(shape) == 1:
        return reshape(reduce_sum(terms), shape=shape)
    if group is None:
        other_axes = [each for each in range(terms.ndim) if each != axis % terms.ndim]
        return reshape(reduce_sum(terms, axis=other_axes) if other_axes else terms, shape=shape)
    if isinstance(group, int):
        group = [group if each == axis % terms.ndim else 1 for each in range(terms.ndim)]
    padding = [(0, -extent % size) for extent, size in zip(terms.shape, group, strict=True)]
    split_shape = [extent for pair in zip(shape, group, strict=True) for extent in pair]
    split = reshape(pad(terms, padding=padding), shape=split_shape)
    return reduce_sum(split, axis=range(1, split.ndim, 2))


def _get_parameter_layout(call: GradientCall) -> dict[str, Any]:
    return {"axis": call["axis"], "group": call["group"], "dtype": get_working_type(call.dy.dtype)}


def _build_quantize_gradient(call: GradientCall) -> Tensor | None:
    """Derive the gradient of a parameter from that of ``x``, which is ``dy / scale`` or 0."""
    if call.wrt == "x":
        return None
    x, layout = call["x"], _get_parameter_layout(call)
    x = x if x.dtype == layout["dtype"] else cast(x, dtype=layout["dtype"])
    dx = call.build_gradient("x", x=x)
    if call.wrt == "zero_point":
        return _sum_to_parameter(call, dequantize(dx, call["scale"], **layout))
    return negate(divide(_sum_to_parameter(call, multiply(dx, x)), call["scale"]))


def _get_saturation_margin(context: ErrorContext, forward: ForwardCall) -> Array:
    """Return the change in ``x`` that the roundings of ``x / scale + zero_point`` amount to."""
    scale, zero_point = _broadcast_parameters(forward.arguments, forward["x"].shape, F64)
    return 2 * context.eps * (jnp.abs(forward["x"]) + jnp.abs(scale * zero_point))


def _build_dequantize_gradient(call: GradientCall) -> Tensor | None:
    if call.wrt == "x":
        return None
    layout = _get_parameter_layout(call)
    if call.wrt == "zero_point":
        return negate(_sum_to_parameter(call, dequantize(call.dy, call["scale"], **layout)))
    centered = dequantize(call["x"], 1.0, call["zero_point"], **layout)
    return _sum_to_parameter(call, multiply(call.dy, centered))


@jax.custom_jvp
def _replace_gradient(value: Array, _surrogate: Array) -> Array:
    return value


@_replace_gradient.defjvp
def _replace_gradient_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
    return _replace_gradient(*primals), tangents[1]


_QUANTIZE_CONSTRAINTS = InputConstraints(
    {
        "x": _constrain_real_values,
        "scale": lambda context: replace(
            POSITIVE, rms=1 / _get_full_range_rms(context), octaves=0.5
        ),
        "zero_point": make_zero_point_constraint("zero_point", "result"),
    },
    estimate_rms=_estimate_quantized_rms,
)


@operator(
    category="quantization",
    error=_bound_quantize,
    check=_check_quantize,
    axis_mapping=make_quantization_mapping(),
    input_constraints=_QUANTIZE_CONSTRAINTS,
    explain_element=_explain_quantize,
    vjp_rule=_build_quantize_gradient,
    gradient_error=bound_arithmetic_gradient,
    underflow=FOLLOWS_OPERANDS,
    get_input_step=_get_quantizer_step,
    widen_attributes=_widen_quantize,
    subgradients=make_kink_rule(_get_saturation_margin),
)
def quantize(
    x: Tensor,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    dtype: DTypeLike,
    axis: int | None = None,
    group: int | Sequence[int] | None = None,
    rounding: Rounding = "half_even",
    zero_point_first: bool = False,
    saturating: bool = True,
    codes: DTypeLike = None,
    quantized_range: Sequence[int] | None = None,
    gradient_mask: GradientMask = "before_rounding",
) -> Array:
    """Map real values to quantized values: ``saturate(round(x / scale) + zero_point)``.

    ``scale`` and ``zero_point`` hold one value, or one per index of ``axis`` (as a vector or in
    ``keepdims`` shape), or, with x's rank, one per ``group`` of neighbours along ``axis``
    (``group`` may also give a size for every axis). Integers saturate to ``quantized_range``, by
    default their type's: (-127, 127) is int8's narrow range, and (-4, 3) is 3 bits.
    ``zero_point_first`` adds before rounding, as oneDNN does. fp8 values are rounded to that type,
    and overflow unless ``saturating``.

    Integers carry no gradient. For the straight-through one, pass the quantized type as ``codes``
    and a float ``dtype`` to store the values, or call ``fake_quantize``. It is that of
    ``x / scale + zero_point``, and 0 where this is out of range. ``gradient_mask`` says whether
    the range is tested before rounding or, as in PyTorch, after.

    >>> quantize(jnp.array([0.25, 0.75, 1.25, 99.0]), 0.5, dtype="int8")
    Array([  0,   2,   2, 127], dtype=int8)
    """
    working_dtype, target = get_float_type(x), codes or dtype
    # float32 holds sums of up to 24 bits.
    needs_float64 = not is_float(target) and bit_width(target) > 16 and has_64_bits()
    offset = _broadcast_parameters(locals(), x.shape, F64 if needs_float64 else working_dtype)[1]
    scale, zero_point = _broadcast_parameters(locals(), x.shape, working_dtype)
    scaled = true_divide(as_working(x, working_dtype), scale)
    bounds = _get_quantized_limits(locals())
    low, high = (jnp.asarray(limit, scaled.dtype) for limit in map(float, bounds))
    unrounded = scaled if is_float(target) else fence(scaled + zero_point)
    clamped = (
        select_smaller(select_larger(unrounded, low), high)
        if saturating or not is_float(target)
        else scaled
    )
    if is_float(target):
        result = round_to(clamped, target, rounding)
    else:
        rounded = (
            round_to_integer(unrounded, rounding)
            if zero_point_first
            else round_to_integer(scaled, rounding).astype(offset.dtype) + offset
        )
        if gradient_mask == "after_rounding":
            clamped = jnp.where((rounded < low) | (rounded > high), 0, unrounded)
        if quantized_range is not None:
            rounded = jnp.clip(rounded, *map(float, bounds))
        result = saturate(rounded, require_available(target))
    if codes is None:
        return result
    surrogate = jnp.where(jnp.isfinite(clamped), clamped, 0)
    return _replace_gradient(result.astype(scaled.dtype), surrogate).astype(dtype)


def _bound_dequantize(context: ErrorContext) -> ErrorBound | None:
    scale, zero_point = _broadcast_parameters(context.arguments, context.value.shape, F64)
    error = context.error("x")
    if error is not None:
        error = ErrorBound(error.variance * jnp.square(scale), error.bound * jnp.abs(scale))
    if (scale_error := context.error("scale")) is not None:
        parts = (
            context.apply(scale=part)
            for part in (jnp.sqrt(scale_error.variance), scale_error.bound)
        )
        deviation, bound = map(jnp.abs, parts)
        error = combine_errors(error, ErrorBound(jnp.square(deviation), bound))
    types = [get_common_type(context[name]) for name in ("x", "zero_point")]
    is_shifted = not isinstance(context["zero_point"], int) or context["zero_point"] != 0
    if is_shifted and any(map(is_float, types)) and context.dtype != F64:
        # Unlike a difference of integers, this one is rounded.
        part = get_rounding_error(as_float64(context["x"]) - zero_point, F32, None)
        error = combine_errors(
            error, ErrorBound(part.variance * jnp.square(scale), part.bound * jnp.abs(scale))
        )
    error = add_rounding_error(context, error, get_float32_rounding(context))
    if error is None or (x_error := context.error("x")) is None or x_error.step is None:
        return error
    rounding_bound = error.bound - x_error.bound * jnp.abs(scale)

    def is_on_grid(actual: Array) -> Array:
        quantized = actual / scale + zero_point
        return (jnp.abs((quantized - jnp.round(quantized)) * scale) <= 2 * rounding_bound) | (
            x_error.step != 1
        )

    error = reject_infeasible_choices(context, error, is_on_grid, rounding_bound)
    step = x_error.step * jnp.abs(scale)
    step = jnp.broadcast_to(step, context.value.shape) if step.ndim else step
    # A 16-bit result's own rounding may be half an LSB, in either direction.
    is_one_sided = x_error.error_sign is not None and bit_width(context.dtype) > 16
    return replace(
        error, step=step, error_sign=x_error.error_sign * jnp.sign(scale) if is_one_sided else None
    )


def _check_dequantize(arguments: Arguments) -> None:
    if not is_float(get_common_type(arguments["zero_point"])):
        require_range("the zero point", arguments["zero_point"], -(2**32), 2**32)


def _explain_dequantize(element: Element) -> ElementTrace:
    x, scale, zero_point = _get_element_operands(element)
    line = f"{format_difference(x, zero_point)} * {format_number(scale)}"
    return ElementTrace((line,), origins=(("x", element.index),))


_DEQUANTIZE_CONSTRAINTS = InputConstraints(
    {
        "x": lambda context: ValueConstraint(
            center=_estimate_zero_point(context, context["x"].dtype)
        ),
        "scale": replace(POSITIVE, rms=math.inf),
        "zero_point": make_zero_point_constraint("zero_point", "x"),
    },
    factors=("x", "scale"),
    scale="scale",
)


@operator(
    category="quantization",
    error=_bound_dequantize,
    reads_actual=True,
    check=_check_dequantize,
    axis_mapping=make_quantization_mapping(),
    input_constraints=_DEQUANTIZE_CONSTRAINTS,
    explain_element=_explain_dequantize,
    vjp_rule=_build_dequantize_gradient,
    gradient_error=bound_arithmetic_gradient,
    underflow=Underflow(UnderflowTrait.PROPAGATING, ("x", "scale")),
)
def dequantize(
    x: Tensor,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    axis: int | None = None,
    group: int | Sequence[int] | None = None,
    dtype: DTypeLike = None,
) -> Array:
    """Map quantized values to real values: ``(x - zero_point) * scale``.

    The parameters are laid out as for ``quantize``. The result has ``scale``'s type by default.

    >>> dequantize(jnp.array([-128, 127], "int8"), 0.5, 127)
    Array([-127.5,    0. ], dtype=float32)
    """
    dtype = get_float_result_type(dtype or get_common_type(scale, 1.0))
    # float32 holds integers of up to 24 bits.
    types = [get_common_type(operand) for operand in (x, scale)]
    needs_float64 = not all(holds_values(F32, each) for each in types) and has_64_bits()
    working_dtype = F64 if needs_float64 else dtype
    scale, zero_point = _broadcast_parameters(locals(), x.shape, working_dtype)
    return round_to(fence(as_working(x, working_dtype) - zero_point) * scale, dtype)


@composite
def fake_quantize(
    x: Tensor,
    scale: Operand,
    zero_point: Operand = 0,
    *,
    dtype: DTypeLike,
    axis: int | None = None,
    group: int | Sequence[int] | None = None,
    rounding: Rounding = "half_even",
    quantized_range: Sequence[int] | None = None,
    gradient_mask: GradientMask = "before_rounding",
) -> Tensor:
    """``quantize`` to ``dtype`` and ``dequantize`` again, with the straight-through gradient.

    With ``q`` the quantized value, the derivatives for ``x``, ``scale`` and ``zero_point`` are 1,
    ``q - zero_point - x / scale`` and 0 inside the range, and 0, ``q - zero_point`` and ``-scale``
    where values saturate. A float tensor of zero points is rounded, so that it can be learned.

    >>> jax.grad(lambda x: fake_quantize(x, 0.5, dtype="int4").sum())(jnp.array([0.3, 9.0]))
    Array([1., 0.], dtype=float32)
    """
    if is_tensor(zero_point) and is_float(zero_point.dtype):
        zero_point = straight_through(round_whole(zero_point), zero_point)
    storage_dtype = F64 if x.dtype == F64 and has_64_bits() else F32
    quantized = quantize(
        x,
        scale,
        zero_point,
        dtype=storage_dtype,
        codes=dtype,
        axis=axis,
        group=group,
        rounding=rounding,
        quantized_range=quantized_range,
        gradient_mask=gradient_mask,
    )
    return dequantize(quantized, scale, zero_point, axis=axis, group=group, dtype=x.dtype)


def _bound_cast(context: ErrorContext) -> ErrorBound | None:
    if not is_float(context.dtype):
        return bound_integral(context)
    return (
        add_rounding_error(context, context.error("x"))
        if context["rounding"] == "half_even"
        else _bound_explicit_rounding(context)
    )


def _bound_explicit_rounding(context: ErrorContext) -> ErrorBound | None:
    """The rule for an explicit rounding: exact, unless the operand's error can cross a tie."""
    error = propagate_errors(context)
    if error is None:
        return None
    # An operand that was rounded onto a step of a directed rounding moves its result one way only.
    is_directed = context["rounding"] in ("toward_zero", "down", "up")
    return replace(
        ErrorBound.within(error.bound), independent_error_count=1 if is_directed else None
    )


@operator(category="arithmetic", error=_bound_explicit_rounding)
def round_fraction(x: Tensor, *, bits: int, rounding: Rounding = "half_even") -> Array:
    """Round to ``bits`` fraction bits, keeping the type and float32's range. TF32 keeps 10.

    >>> round_fraction(jnp.array([3.14]), bits=7)
    Array([3.140625], dtype=float32)
    """
    if not 0 <= bits <= 52:
        raise JaxrefError(f"bits={bits} is outside 0..52")

    def round_significand(x: Array) -> Array:
        spacing = get_spacing(x, F32) * 2.0 ** (23 - bits)
        return round_to_integer(x / spacing, rounding) * spacing

    return apply_float_function(round_significand, x)


def _widen_cast(arguments: Arguments, dtype: np.dtype) -> dict[str, Any]:
    # A cast that rounds in a direction of its own is an explicit rounding, not an error.
    is_directed = arguments["rounding"] != "half_even"
    return dict(arguments) if is_directed else widen_type_attributes(arguments, dtype)


@operator(
    category="arithmetic",
    error=_bound_cast,
    input_constraints=COPIES_X,
    underflow=Underflow(UnderflowTrait.NARROWING),
    widen_attributes=_widen_cast,
)
def cast(x: Tensor, *, dtype: DTypeLike, rounding: Rounding = "half_even") -> Array:
    """Convert to another element type.

    Floats are rounded once. They saturate as integers, where NaN gives 0, and overflow as floats:
    to infinity, or to NaN in e4m3, unless ``rounding`` is directed toward zero there. Integers keep
    their low bits. Anything but zero is true.

    >>> cast(jnp.array([2.5, 3.5, 300.0]), dtype="int8")
    Array([  2,   4, 127], dtype=int8)
    """
    dtype = require_available(dtype)
    source = F64 if isinstance(x, float) and has_64_bits() else get_common_type(x)
    if dtype == np.bool_:
        return as_working(x, source) != 0
    if not is_float(dtype):
        x = as_working(x, source)
        return (
            saturate(round_to_integer(x, rounding), dtype)
            if is_float(source)
            else fence(x.astype(dtype))
        )
    return convert_to_float(x, dtype, rounding)


def _bound_optional_rounding(context: ErrorContext) -> ErrorBound | None:
    inherited = context.error("x")
    return combine_errors(inherited, get_rounding_error(context.value, context["to"], inherited))


@operator(category="arithmetic", error=_bound_optional_rounding, input_constraints=COPIES_X)
def allow_rounding(x: Tensor, *, to: DTypeLike) -> Array:
    """Return ``x``, which a conforming kernel may have rounded to the narrower float type ``to``.

    >>> allow_rounding(jnp.array([1.001]), to="bfloat16")
    Array([1.001], dtype=float32)
    """
    get_float_type(x)
    if not is_float(to):
        raise JaxrefError(f"to={to.name} is not a float type")
    return jnp.asarray(x)


def _bound_straight_through(context: ErrorContext) -> ErrorBound | None:
    # The result does not depend on the surrogate's values.
    context.error("surrogate")
    return add_rounding_error(context, context.error("x"))


@operator(
    category="arithmetic",
    error=_bound_straight_through,
    input_constraints=COPIES_X,
    vjp_rule=lambda call: call.dy if call.wrt == "surrogate" else None,
    underflow=Underflow(UnderflowTrait.NARROWING),
)
def straight_through(x: Tensor, surrogate: Tensor) -> Array:
    """Return the values of ``x``, with the float type and the gradient of ``surrogate``.

    >>> jax.grad(lambda x: straight_through(jnp.floor(x), x))(np.float32(2.5))
    Array(1., dtype=float32)
    """
    if x.shape != surrogate.shape:
        raise JaxrefError(f"x has shape {list(x.shape)}, but surrogate {list(surrogate.shape)}")
    value = convert_to_float(x, require_available(get_float_type(surrogate)))
    return _replace_gradient(value, jnp.asarray(surrogate))
