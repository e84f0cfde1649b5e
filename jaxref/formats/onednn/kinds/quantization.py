"""Quantization and casts."""

import math
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onednn.kind import (
    REQUIRED,
    Call,
    Kind,
    OneOf,
    WeightGrouping,
    reshape_tensor,
    validate_shape,
)
from jaxref.graph import Symbol
from jaxref.graph.builder import as_symbol
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.rounding import Tensor
from jaxref.tensors import is_float

_INT8_TYPES, _INT4_TYPES = ("s8", "u8"), ("s4", "u4")
_STATIC_QUANTIZED_TYPES = {"T": (*_INT8_TYPES, "f8_e4m3", "f8_e5m2")}
_GRANULARITY_ATTRIBUTES = {"qtype": OneOf(("per_tensor", "per_channel")), "axis": 1}
_STATIC_ATTRIBUTES = {**_GRANULARITY_ATTRIBUTES, "scales": REQUIRED, "zps": ()}


def _arrange_parameters(op: Call, x: Tensor, scales: Any, zps: Any) -> dict[str, Any]:
    """Validate vectors of scales and zero points, and return the core operator's arguments."""
    axis = resolve_axes(op["axis"], x.ndim)[0] if op["qtype"] == "per_channel" else None
    count, grouping = 1 if axis is None else x.shape[axis], op.grouping
    if grouping is not None and axis is not None and grouping.is_output_axis(axis, x.ndim):
        count *= grouping.groups if _count_elements(scales) > count else 1
    for name, values, counts in (("scales", scales, {count}), ("zps", zps, {count, 1})):
        if (actual_count := _count_elements(values)) not in counts:
            location = "" if axis is None else f" on axis {axis} of {list(x.shape)}"
            raise JaxrefError(
                f"has {actual_count} {name}, but {op['qtype']}{location} needs {count}"
            )
    if grouping is None or axis is None or count == x.shape[axis]:
        return {"scale": scales, "zero_point": zps, "axis": axis}
    return _arrange_by_group(grouping, x, scales, zps)


def _arrange_by_group(grouping: WeightGrouping, x: Tensor, scales: Any, zps: Any) -> dict[str, Any]:
    """Lay out one scale for each output channel of a grouped ConvTranspose over its weights.

    Output channel ``g * (OC / G) + j`` has index ``j`` of axis O, in the g-th block of axis I.
    """
    input_axis, output_axis = (grouping.get_axis(letter, x.ndim) for letter in "IO")
    if not x.shape[input_axis] or x.shape[input_axis] % grouping.groups:
        raise JaxrefError(f"weights {list(x.shape)} do not divide into {grouping.groups} groups")
    shape = [1] * x.ndim
    shape[input_axis], shape[output_axis] = grouping.groups, x.shape[output_axis]

    def arrange_values(values: Any) -> Any:
        if _count_elements(values) == 1:
            return values
        values = values if isinstance(values, Symbol) else as_symbol(x).builder.add_constant(values)
        table = reshape_tensor(values, (grouping.groups, x.shape[output_axis]))
        return reshape_tensor(
            table if input_axis < output_axis else ops.transpose(table, order=(1, 0)), shape
        )

    group = [extent // count for extent, count in zip(x.shape, shape, strict=True)]
    return {"scale": arrange_values(scales), "zero_point": arrange_values(zps), "group": group}


def _count_elements(values: Any) -> int:
    return math.prod(np.shape(values))


def _get_static_parameters(op: Call, x: Tensor, quantized_dtype: np.dtype) -> dict[str, Any]:
    scales, zps = np.array(op["scales"], np.float32), np.array(op["zps"] or 0)
    if op["zps"] and zps.shape != scales.shape:
        raise JaxrefError(f"has {zps.size} zps for {scales.size} scales")
    if zps.any() and is_float(quantized_dtype):
        raise JaxrefError(f"{quantized_dtype.name} has no zero point")
    if (zps != zps.astype(np.int32)).any():
        raise JaxrefError("a zero point does not fit in 32 bits")
    zero_point = int(zps.flat[0]) if (zps == zps.flat[0]).all() else zps.astype(np.int32)
    return _arrange_parameters(op, x, scales, zero_point)


def _get_dynamic_parameters(
    op: Call, x: Tensor, scales: Tensor, zps: Tensor | None
) -> dict[str, Any]:
    if op["qtype"] != "per_group":
        vectors = (
            0 if v is None else reshape_tensor(v, [_count_elements(v)]) for v in (scales, zps)
        )
        return _arrange_parameters(op, x, *vectors)
    groups = op["group_shape"]
    pairs = list(zip(x.shape, groups, strict=False))
    if len(groups) != x.ndim or any(size < 1 or extent % size for extent, size in pairs):
        raise JaxrefError(f"group_shape {list(groups)} does not divide src {list(x.shape)}")
    if set(groups[:-2]) - {1}:
        raise JaxrefError(f"group_shape {list(groups)} may group only the last two axes")
    for name, values in (("scales", scales), ("zps", zps)):
        if values is not None:
            validate_shape(name, values, [extent // size for extent, size in pairs])
    return {"scale": scales, "zero_point": 0 if zps is None else zps, "group": groups}


def _lower_quantize(op: Call, x: Tensor) -> Tensor:
    [dtype] = op.types
    if not all(op["scales"]):
        raise JaxrefError("a scale is zero")
    parameters = _get_static_parameters(op, x, dtype)
    if not is_float(dtype):
        return ops.quantize(x, **parameters, dtype=dtype, zero_point_first=True)
    if "group" in parameters:
        raise UnsupportedError(f"{dtype.name} has no scales per channel of a grouped ConvTranspose")
    trailing_rank = 0 if parameters["axis"] is None else x.ndim - parameters["axis"] - 1
    scaled = x / parameters["scale"].reshape((-1, *[1] * trailing_rank) if x.ndim else ())
    return ops.quantize(ops.cast(scaled, dtype="f16"), 1.0, dtype=dtype, saturating=False)


KINDS = [
    Kind(
        "Quantize",
        "src:f32 -> dst",
        "quantize",
        _lower_quantize,
        _STATIC_ATTRIBUTES,
        _STATIC_QUANTIZED_TYPES,
        "The zero point is added before rounding. fp8 is converted via f16, which rounds twice,"
        " and does not saturate.",
    ),
    Kind(
        "Dequantize",
        "src -> dst:f32",
        "dequantize",
        lambda op, x: ops.dequantize(x, **_get_static_parameters(op, x, x.dtype)),
        _STATIC_ATTRIBUTES,
        _STATIC_QUANTIZED_TYPES,
    ),
    Kind(
        "DynamicQuantize",
        "src:f32 scales:f32 [zps:Z] -> dst",
        "quantize",
        lambda op, x, scales, zps=None: ops.quantize(
            x,
            **_get_dynamic_parameters(op, x, scales, zps),
            dtype=op.types[0],
            zero_point_first=True,
        ),
        _GRANULARITY_ATTRIBUTES,
        {"T": _INT8_TYPES, "Z": (*_INT8_TYPES, "s32")},
        "The zero point is added before rounding.",
    ),
    Kind(
        "DynamicDequantize",
        "src:Q scales [zps:Z] -> dst",
        "dequantize",
        lambda op, x, scales, zps=None: ops.dequantize(
            x, **_get_dynamic_parameters(op, x, scales, zps)
        ),
        {
            **_GRANULARITY_ATTRIBUTES,
            "qtype": OneOf(("per_tensor", "per_channel", "per_group")),
            "group_shape": (),
        },
        {"Q": (*_INT8_TYPES, *_INT4_TYPES), "Z": (*_INT8_TYPES, *_INT4_TYPES, "s32")},
        "per_group reads group_shape, and ignores axis.",
    ),
    Kind("TypeCast", "src -> dst:U", "cast", lambda op, x: ops.cast(x, dtype=op.types[0])),
]
