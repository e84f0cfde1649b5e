"""The kinds that combine tensors: binary ones, Select, bias, PReLU, MatMul and Dropout."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onednn.kind import (
    DATA_FORMAT,
    FLOAT_TYPES,
    Call,
    Kind,
    OneOf,
    align_to_axis,
    reshape_tensor,
    to_float32,
    validate_shape,
)
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.dropout import drop, dropout_mask
from jaxref.tensors import as_dtype

_BROADCAST_ATTRIBUTES = {"auto_broadcast": OneOf(("numpy", "none"))}
_NUMERIC_TYPES = (*FLOAT_TYPES, "s32")


def _broadcast_shapes(op: Call, a: Tensor, b: Tensor) -> tuple[int, ...]:
    shapes = f"the shapes {list(a.shape)} and {list(b.shape)}"
    if op["auto_broadcast"] == "none" and a.shape != b.shape:
        raise JaxrefError(f"{shapes} differ, and auto_broadcast is none")
    try:
        return np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise JaxrefError(f"{shapes} do not broadcast") from None


def _validate_broadcastable(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(x_extent not in (1, extent) for x_extent, extent in pairs):
        raise JaxrefError(f"{name} {list(x.shape)} does not broadcast to {list(shape)}")


def _lower_binary(
    function: Callable[[Tensor, Tensor], Tensor], op: Call, a: Tensor, b: Tensor
) -> Tensor:
    _broadcast_shapes(op, a, b)
    is_same_dtype = a.dtype == b.dtype and op.types[0] in (a.dtype, np.bool_)
    return function(a, b) if is_same_dtype else function(to_float32(a), to_float32(b))


def _compute_squared_difference(a: Tensor, b: Tensor) -> Tensor:
    difference = to_float32(a) - to_float32(b)
    return difference * difference


def _lower_select(op: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    shape = _broadcast_shapes(op, a, b)
    if op["auto_broadcast"] == "none":
        validate_shape("cond", condition, shape)
    _validate_broadcastable("cond", condition, shape)
    return ops.select(condition, a, b)


def _lower_bias_add_backward(op: Call, dy: Tensor) -> Tensor:
    channel = op.get_channel_axis(dy)
    return ops.reduce_sum(dy, axis=[axis for axis in range(dy.ndim) if axis != channel])


def _align_slope(op: Call, x: Tensor, slope: Tensor, per_channel: bool) -> Tensor:
    if slope.ndim == 1 and slope.shape != (1,) and per_channel and x.ndim > 1:
        return align_to_axis(slope, x, op.get_channel_axis(x), "slope")
    _validate_broadcastable("slope", slope, x.shape)
    return slope


def _lower_prelu_backward(op: Call, x: Tensor, slope: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    validate_shape("diff_dst", dy, x.shape)
    aligned_slope = _align_slope(op, x, slope, per_channel=True)
    dx, dslope = (
        ops.vjp("leaky_relu", wrt, dy, x=x, slope=aligned_slope) for wrt in ("x", "slope")
    )
    return dx, reshape_tensor(dslope, slope.shape)


def _lower_matmul(op: Call, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    [dtype] = op.types
    if dtype not in (a.dtype, np.float32):
        raise JaxrefError(f"dst is {dtype.name}, but must be {a.dtype.name} or float32")
    accumulator_types = {"f16": as_dtype("f16"), "relaxed": a.dtype, "any": a.dtype}
    return ops.matmul(
        a,
        b,
        bias,
        **op.select_attributes("transpose_a", "transpose_b"),
        accumulator=accumulator_types.get(op["accumulation_mode"]),
        dtype=dtype,
    )


def _lower_dropout(
    op: Call, x: Tensor, seed: Tensor, offset: Tensor, probability: Tensor
) -> tuple[Tensor, ...]:
    keep_mask = dropout_mask(seed, offset, probability, shape=x.shape, strides=op.strides(x.shape))
    return (drop(to_float32(x), keep_mask, probability), keep_mask)[: len(op.types)]


KINDS = [
    *(
        Kind(
            name,
            "src_0 src_1:U -> dst:V",
            function.__name__,
            partial(_lower_binary, function),
            _BROADCAST_ATTRIBUTES,
            dict.fromkeys("TUV", types),
            "The operands and the result may each have a type of their own.",
        )
        for name, function, types in (
            ("Add", ops.add, _NUMERIC_TYPES),
            ("Subtract", ops.subtract, _NUMERIC_TYPES),
            ("Multiply", ops.multiply, FLOAT_TYPES),
            ("Divide", ops.divide, FLOAT_TYPES),
        )
    ),
    *(
        Kind(
            name,
            "src_0 src_1 -> dst",
            operators,
            partial(_lower_binary, function),
            _BROADCAST_ATTRIBUTES,
        )
        for name, operators, function in (
            ("Maximum", "maximum", ops.maximum),
            ("Minimum", "minimum", ops.minimum),
            ("SquaredDifference", "subtract multiply", _compute_squared_difference),
        )
    ),
    Kind(
        "GreaterEqual",
        "src_0 src_1 -> dst:boolean",
        "greater_equal",
        partial(_lower_binary, ops.greater_equal),
        _BROADCAST_ATTRIBUTES,
        {"T": _NUMERIC_TYPES},
    ),
    Kind(
        "Select",
        "cond:boolean src_0 src_1 -> dst",
        "select",
        _lower_select,
        _BROADCAST_ATTRIBUTES,
        note="cond broadcasts to the shape of the other two, and may not enlarge it.",
    ),
    Kind(
        "BiasAdd",
        "src bias -> dst",
        "add",
        lambda op, x, bias: x + align_to_axis(bias, x, op.get_channel_axis(x), "bias"),
        DATA_FORMAT,
    ),
    Kind(
        "BiasAddBackward",
        "diff_dst -> diff_bias",
        "reduce_sum",
        _lower_bias_add_backward,
        DATA_FORMAT,
    ),
    Kind(
        "PReLU",
        "src slope -> dst",
        "leaky_relu",
        lambda op, x, slope: ops.leaky_relu(
            x, _align_slope(op, x, slope, op["per_channel_broadcast"])
        ),
        {**DATA_FORMAT, "per_channel_broadcast": True},
        note="A 1-D slope applies to the channel axis, or the last without per_channel_broadcast.",
    ),
    Kind(
        "PReLUBackward",
        "src slope diff_dst -> diff_src diff_slope",
        "leaky_relu",
        _lower_prelu_backward,
        DATA_FORMAT,
    ),
    Kind(
        "MatMul",
        "src weights [bias] -> dst:U",
        "matmul",
        _lower_matmul,
        {
            "transpose_a": False,
            "transpose_b": False,
            "accumulation_mode": OneOf(("strict", "relaxed", "any", "f32", "s32", "f16")),
        },
        note="accumulation_mode f16 allows sums in f16, and relaxed or any in the operands' type.",
    ),
    Kind(
        "Dropout",
        "src seed:s64 offset:s64 probability:f32 -> dst [mask:u8]",
        "dropout_mask",
        _lower_dropout,
        note="An element's random value depends on its memory offset. The backward pass is the"
        " same kind.",
    ),
]
