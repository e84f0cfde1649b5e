"""Arithmetic, comparisons, library functions and activations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.formats.torch.table import (
    Call,
    Lowering,
    compute_in_working_type,
    convert_operand,
    register_lowering,
)
from jaxref.ops.core.rounding import F32, F64, Tensor, get_common_type
from jaxref.tensors import is_float

_PROMOTING: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(ops, name)
        for name in (
            "acos acosh asin asinh atan atanh bitwise_not cos cosh erf exp expm1 log log1p mish"
            " reciprocal relu rsqrt sigmoid silu sin sinh sqrt tan tanh"
        ).split()
    },
    "abs": ops.absolute,
    "neg": ops.negate,
    "sign sgn": lambda x: ops.select(ops.equal(x, x), ops.sign(x), 0),
    "square": lambda x: ops.power(x, 2),
    "exp2": partial(ops.power, 2.0),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": ops.power,
    "fmod.Tensor fmod.Scalar": ops.remainder,
    "remainder.Tensor remainder.Scalar": partial(ops.remainder, floored=True),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "fmax": partial(ops.maximum, nan="ignore"),
    "fmin": partial(ops.minimum, nan="ignore"),
    "bitwise_and.Tensor bitwise_and.Scalar logical_and": ops.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar logical_or": ops.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar logical_xor": ops.bitwise_xor,
    "logical_not": ops.bitwise_not,
    "__lshift__.Tensor __lshift__.Scalar": ops.shift_left,
    "__rshift__.Tensor __rshift__.Scalar": ops.shift_right,
    "hardsigmoid": ops.hard_sigmoid,
    "hardswish": ops.hard_swish,
    "hardtanh": ops.clamp,
    "leaky_relu _prelu_kernel": ops.leaky_relu,
    "log_sigmoid": lambda x: ops.negate(ops.softplus(ops.negate(x))),
}
"""The operators that convert every operand to the result's type."""

_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "eq": ops.equal,
    "ne": lambda a, b: ops.bitwise_not(ops.equal(a, b)),
    "gt": ops.greater,
    "ge": ops.greater_equal,
    "lt": lambda a, b: ops.greater(b, a),
    "le": lambda a, b: ops.greater_equal(b, a),
}

_ROUNDINGS = {"round": "half_even", "floor": "down", "ceil": "up", "trunc": "toward_zero"}


def _lower_promoting(function: Callable[..., Tensor], call: Call, *operands: Any) -> Tensor:
    return function(*map(call.promote, operands))


def _keep_scalar_precision(lowering: Lowering) -> Lowering:
    """Convert a 0-d CPU tensor ``b`` to the working type, as PyTorch's ``mul`` and ``div`` do."""

    def lower_scaling(call: Call, a: Any, b: Any, **options: Any) -> Tensor:
        if call.has_cpu_scalar and b.dtype != call.dtype:
            return compute_in_working_type(lowering)(call, call.promote(a), b, **options)
        return lowering(call, a, b, **options)

    return lower_scaling


def _get_comparison_type(*operands: Any) -> np.dtype:
    """Promote as PyTorch does: by kind, and then tensors before 0-d tensors before numbers."""

    def get_priority(x: Any) -> tuple[int, int]:
        dtype = np.dtype(type(x)) if isinstance(x, int | float) else x.dtype
        kind = 2 if is_float(dtype) else int(dtype != np.bool_)
        return kind, 0 if isinstance(x, int | float) else 2 if x.ndim else 1

    highest = max(map(get_priority, operands))
    if not highest[1]:
        return np.dtype((np.bool_, np.int64, F32)[highest[0]])
    return get_common_type(*(x for x in operands if get_priority(x) == highest))


def _lower_comparison(function: Callable[..., Tensor], _call: Call, a: Any, b: Any) -> Tensor:
    dtype = _get_comparison_type(a, b)
    return function(convert_operand(a, dtype), convert_operand(b, dtype))


def _lower_rounding(rounding: Any, _call: Call, x: Tensor) -> Tensor:
    return ops.round_whole(x, rounding=rounding) if is_float(x.dtype) else x


@compute_in_working_type
def _add_scaled(call: Call, function: Callable[..., Tensor], a: Any, b: Any, alpha: Any) -> Tensor:
    a, b, alpha = map(call.promote, (a, b, alpha))
    return function(a, b * alpha)


def _lower_sum(function: Callable[..., Tensor], call: Call, a: Any, b: Any, alpha: Any) -> Tensor:
    a, b = call.promote(a), call.promote(b)
    return function(a, b) if alpha == 1 else _add_scaled(call, function, a, b, alpha)


@compute_in_working_type
def _lower_logarithm(call: Call, x: Tensor, *, base: int) -> Tensor:
    return ops.multiply(ops.log(call.promote(x)), 1 / math.log(base))


for _overloads, _function in _PROMOTING.items():
    register_lowering(_overloads)(partial(_lower_promoting, _function))
for _name, _function in _COMPARISONS.items():
    register_lowering(f"{_name}.Tensor {_name}.Scalar")(partial(_lower_comparison, _function))
for _name, _rounding in _ROUNDINGS.items():
    register_lowering(_name)(partial(_lower_rounding, _rounding))
for _name, _function in {"mul": ops.multiply, "div": ops.divide}.items():
    register_lowering(f"{_name}.Tensor {_name}.Scalar")(
        _keep_scalar_precision(partial(_lower_promoting, _function))
    )
register_lowering("add.Tensor add.Scalar")(partial(_lower_sum, ops.add))
register_lowering("sub.Tensor sub.Scalar")(partial(_lower_sum, ops.subtract))
register_lowering("log2")(partial(_lower_logarithm, base=2))
register_lowering("log10")(partial(_lower_logarithm, base=10))


@register_lowering("div.Tensor_mode div.Scalar_mode")
@_keep_scalar_precision
def lower_rounded_division(call: Call, a: Any, b: Any, *, rounding_mode: str | None) -> Tensor:
    a, b = call.promote(a), call.promote(b)
    if rounding_mode is None:
        return ops.divide(a, b)
    if rounding_mode == "trunc":
        return _lower_rounding("toward_zero", call, ops.divide(a, b))
    return _divide_floored(call, a, b)


@compute_in_working_type
def _divide_floored(call: Call, a: Any, b: Any) -> Tensor:
    a, b = call.promote(a), call.promote(b)
    multiple = ops.subtract(a, ops.remainder(a, b, floored=True))
    return _lower_rounding("half_even", call, ops.divide(multiple, b))


@register_lowering("clamp clamp.Tensor")
def lower_clamp(call: Call, x: Tensor, low: Any, high: Any) -> Tensor:
    x, low, high = map(call.promote, (x, low, high))
    if low is None or high is None:
        return ops.maximum(x, low) if high is None else ops.minimum(x, high)
    return ops.clamp(x, low, high)


@register_lowering("where.self")
def lower_where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.select(condition, call.promote(a), call.promote(b))


@register_lowering("masked_fill.Scalar masked_fill.Tensor")
def lower_masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return ops.select(mask, call.promote(value), x)


@register_lowering("isnan")
def lower_isnan(_call: Call, x: Tensor) -> Tensor:
    return ops.bitwise_not(ops.equal(x, x))


@register_lowering("isinf")
def lower_isinf(call: Call, x: Tensor) -> Tensor:
    return ops.equal(ops.absolute(x), math.inf) if is_float(x.dtype) else call.fill(False)


@register_lowering("gelu")
def lower_gelu(_call: Call, x: Tensor, *, approximate: str) -> Tensor:
    return ops.gelu(x, form="tanh" if approximate == "tanh" else "erf")


@register_lowering("elu")
def lower_elu(call: Call, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if scale == input_scale == 1:
        return ops.elu(x, alpha=float(alpha))
    return _lower_scaled_elu(call, x, alpha, scale, input_scale)


@compute_in_working_type
def _lower_scaled_elu(
    call: Call, x: Tensor, alpha: float, scale: float, input_scale: float
) -> Tensor:
    x = call.promote(x)
    if input_scale > 0:
        y = ops.elu(ops.multiply(x, float(input_scale)), alpha=float(alpha * input_scale))
        return ops.multiply(y, scale / input_scale)
    negative = ops.multiply(ops.expm1(ops.multiply(x, float(input_scale))), float(alpha))
    return ops.multiply(ops.select(ops.greater(x, 0), x, negative), float(scale))


@register_lowering("celu")
def lower_celu(call: Call, x: Tensor, alpha: float) -> Tensor:
    return lower_elu(call, x, alpha, 1, 1 / alpha)


@register_lowering("softplus")
def lower_softplus(call: Call, x: Tensor, beta: float, threshold: float) -> Tensor:
    y = ops.softplus(x, beta=float(beta))
    # Beyond 20, softplus and x agree to 1e-10, so only float64 can tell them apart.
    if threshold >= 20 and call.dtype != F64:
        return y
    scaled = ops.multiply(x if call.dtype == F64 else convert_operand(x, F32), float(beta))
    return ops.select(ops.greater(scaled, float(threshold)), x, y)
