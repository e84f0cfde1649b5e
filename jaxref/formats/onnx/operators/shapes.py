"""Constants, shapes, and operators that move elements to indices known at compile time."""

import math
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.table import (
    Call,
    Static,
    look_up_attribute,
    normalize_axis,
    permute_axes,
    register_lowering,
    reshape_tensor,
    slice_axis,
    to_list,
    to_scalar,
)
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.rounding import Tensor

MAX_REPEATS = 256
"""The maximum repetitions of an axis by ``reflect`` or ``wrap`` padding. Each adds compile time."""

_FOLDED_NOTE = "Evaluated at compile time."

register_lowering("Identity", "identity")(lambda x: x)
register_lowering("Size", note=_FOLDED_NOTE)(lambda x: np.array(math.prod(x.shape), np.int64))
register_lowering("Shape", note=_FOLDED_NOTE)(
    lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64)
)


@register_lowering("Constant", note="Strings and sparse values are unsupported.")
def lower_constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> np.ndarray:
    forms = [
        (value, None),
        (value_float, "f4"),
        (value_floats, "f4"),
        (value_int, "i8"),
        (value_ints, "i8"),
    ]
    arrays = [np.asarray(values, dtype) for values, dtype in forms if values is not None]
    if len(arrays) != 1:
        raise JaxrefError(f"expected exactly one value attribute, got {len(arrays)}")
    return arrays[0]


@register_lowering("Reshape", "reshape")
def lower_reshape(x: Tensor, shape: Static, *, allowzero: int = 0) -> Tensor:
    extents = to_list(shape)
    if min(extents, default=0) < -1 or (not allowzero and 0 in extents[x.ndim :]):
        raise JaxrefError(f"shape={extents} is invalid for an input of shape {list(x.shape)}")
    resolved_extents = [
        x.shape[axis] if not (each or allowzero) else each for axis, each in enumerate(extents)
    ]
    return reshape_tensor(x, np.broadcast_to(0, x.shape).reshape(resolved_extents).shape)


@register_lowering("Flatten", "reshape")
def lower_flatten(x: Tensor, *, axis: int) -> Tensor:
    split = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return reshape_tensor(x, [math.prod(x.shape[:split]), math.prod(x.shape[split:])])


@register_lowering("Squeeze", "reshape")
def lower_squeeze(x: Tensor, axes: Static = None, *, call: Call) -> Tensor:
    # From opset 13 an empty list of axes removes none.
    is_default = axes is None or (call.version < 13 and not to_list(axes))
    removed_axes = None if is_default else resolve_axes(to_list(axes), x.ndim)
    return reshape_tensor(x, np.broadcast_to(0, x.shape).squeeze(removed_axes).shape)


@register_lowering("Unsqueeze", "reshape")
def lower_unsqueeze(x: Tensor, axes: Static) -> Tensor:
    added_axes = resolve_axes(to_list(axes), x.ndim + np.size(axes))
    return reshape_tensor(x, np.expand_dims(np.broadcast_to(0, x.shape), added_axes).shape)


@register_lowering("Transpose", "transpose")
def lower_transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise JaxrefError(f"perm={perm} is not a permutation of the {x.ndim} axes")
    return ops.transpose(x, order=perm)


@register_lowering("Expand", "broadcast_to")
def lower_expand(x: Tensor, shape: Static) -> Tensor:
    return ops.broadcast_to(x, shape=np.broadcast_shapes(x.shape, tuple(to_list(shape))))


@register_lowering("Tile", "tile")
def lower_tile(x: Tensor, repeats: Static) -> Tensor:
    if len(to_list(repeats)) != x.ndim or min(to_list(repeats), default=0) < 0:
        raise JaxrefError(f"repeats={to_list(repeats)} needs a count for each of {x.ndim} axes")
    return ops.tile(x, multiples=to_list(repeats))


@register_lowering("Concat", "concatenate")
def lower_concat(*inputs: Tensor, axis: int) -> Tensor:
    if isinstance(inputs[0], np.ndarray):
        return np.concatenate(inputs, axis)
    return ops.concatenate(inputs, axis=axis)


@register_lowering("Split", "strided_slice")
def lower_split(
    x: Tensor, split: Static = None, *, axis: int, num_outputs: int | None = None, call: Call
) -> list[Tensor]:
    axis_index = normalize_axis(axis, x.ndim)
    extent, count, sizes = x.shape[axis_index], len(call.output_names), to_list(split)
    if sizes and num_outputs is not None:
        raise JaxrefError(f"split={sizes} cannot be combined with num_outputs={num_outputs}")
    if not sizes:
        chunk_size = -(-extent // count)
        last = chunk_size if num_outputs is None else extent - chunk_size * (count - 1)
        sizes = [chunk_size] * (count - 1) + [last]
    if sum(sizes) != extent or min(sizes) < 0 or {len(sizes), num_outputs or count} != {count}:
        raise JaxrefError(f"an axis of {extent} does not split into {count} outputs of {sizes}")
    stops = np.cumsum(sizes).tolist()
    return [
        slice_axis(x, axis_index, stop - size, stop)
        for size, stop in zip(sizes, stops, strict=True)
    ]


def _normalize_axes(axes: Static, default: int, rank: int) -> list[int]:
    selected_axes = list(range(default)) if axes is None else to_list(axes)
    resolve_axes(selected_axes, rank)
    return [axis % rank for axis in selected_axes]


@register_lowering("Slice", "strided_slice reverse")
def lower_slice(
    x: Tensor, starts: Static, ends: Static, axes: Static = None, steps: Static = None
) -> Tensor:
    count = len(to_list(starts))
    lists = (
        _normalize_axes(axes, count, x.ndim),
        to_list(starts),
        to_list(ends),
        to_list(steps) or [1] * count,
    )
    if any(len(each) != count for each in lists):
        raise JaxrefError("starts, ends, axes and steps must have equal lengths")
    for axis, start, end, step in zip(*lists, strict=True):
        extent = x.shape[axis]
        # With a negative step and start < -extent, ONNX still selects the first element.
        indices = range(extent)[max(start, -extent) : end : step]
        ascending = indices if step > 0 else indices[::-1]
        bounds = (ascending[0], ascending[-1] + 1, min(abs(step), extent)) if ascending else (0, 0)
        x = slice_axis(x, axis, *bounds)
        x = x if step > 0 else ops.reverse(x, axis=axis)
    return x


@register_lowering("Pad", "pad strided_slice", "Negative pads crop before the others are added.")
def lower_pad(
    x: Tensor, pads: Static, value: Tensor | None = None, axes: Static = None, *, mode: Any
) -> Tensor:
    selected_axes, amounts = _normalize_axes(axes, x.ndim, x.ndim), to_list(pads)
    if len(amounts) != 2 * len(selected_axes):
        raise JaxrefError(f"pads={amounts} needs two numbers for each of {len(selected_axes)} axes")
    padding = [(0, 0)] * x.ndim
    for axis, before, after in zip(
        selected_axes, amounts, amounts[len(selected_axes) :], strict=False
    ):
        if -min(before, 0) - min(after, 0) > x.shape[axis] and mode != "constant":
            raise JaxrefError(f"pads={amounts} crop more than axis {axis} of {list(x.shape)}")
        if mode == "constant":
            padding[axis] = before, after
        else:
            x = slice_axis(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
            padding[axis] = max(before, 0), max(after, 0)
            if mode != "edge" and max(padding[axis]) > MAX_REPEATS * x.shape[axis]:
                raise UnsupportedError(
                    f"pads={amounts} would repeat axis {axis} of {list(x.shape)} more than the"
                    f" limit of {MAX_REPEATS} times"
                )
    fill = 0 if value is None or np.shape(value) == (0,) else value
    return ops.pad(x, fill, padding=padding, mode=mode)


@register_lowering("CenterCropPad", "pad")
def lower_center_crop_pad(x: Tensor, shape: Static, *, axes: list[int] | None = None) -> Tensor:
    selected_axes, extents = _normalize_axes(axes, x.ndim, x.ndim), to_list(shape)
    if len(extents) != len(selected_axes) or min(extents, default=0) < 0:
        raise JaxrefError(f"shape={extents} needs an extent for each of {len(selected_axes)} axes")
    padding = [(0, 0)] * x.ndim
    for axis, extent in zip(selected_axes, extents, strict=True):
        total_padding = extent - x.shape[axis]
        before = total_padding // 2 if total_padding > 0 else -(-total_padding // 2)
        padding[axis] = before, total_padding - before
    return ops.pad(x, padding=padding)


def _get_block_axes(x: Tensor, blocksize: int, mode: str) -> list[int]:
    """Return the axes of the channel, block row and block column once the depth axis is split."""
    if x.ndim != 4 or blocksize < 1:
        raise JaxrefError(
            f"expected an NCHW tensor and a positive blocksize, got shape {list(x.shape)} and"
            f" blocksize={blocksize}"
        )
    return look_up_attribute("mode", mode, {"DCR": [3, 1, 2], "CRD": [1, 2, 3]})


@register_lowering("DepthToSpace", "transpose")
def lower_depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    channel, row, column = _get_block_axes(x, blocksize, mode)
    batch, depth, height, width = x.shape
    parts = [depth // blocksize**2 if axis == channel else blocksize for axis in (1, 2, 3)]
    y = permute_axes(
        reshape_tensor(x, [batch, *parts, height, width]), [0, channel, 4, row, 5, column]
    )
    return reshape_tensor(y, [batch, depth // blocksize**2, height * blocksize, width * blocksize])


@register_lowering("SpaceToDepth", "transpose")
def lower_space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    channel, row, column = _get_block_axes(x, blocksize, mode)
    batch, depth = x.shape[:2]
    height, width = (extent // blocksize for extent in x.shape[2:])
    y = reshape_tensor(x, [batch, depth, height, blocksize, width, blocksize])
    y = permute_axes(y, np.argsort([0, channel, 4, row, 5, column]).tolist())
    return reshape_tensor(y, [batch, depth * blocksize**2, height, width])


@register_lowering("Trilu", "add greater_equal select")
def lower_trilu(x: Tensor, k: Static = None, *, upper: int) -> Tensor:
    if x.ndim < 2:
        raise JaxrefError(f"the input must have rank 2 or more, got shape {list(x.shape)}")
    rows, columns = (ops.positions(x, axis=axis) for axis in (-2, -1))
    max_offset = max(x.shape[-2:])
    diagonal = ops.add(
        rows, 0 if k is None else min(max(to_scalar("k", k), -max_offset), max_offset)
    )
    is_in_triangle = ops.greater_equal(*((columns, diagonal) if upper else (diagonal, columns)))
    return ops.select(is_in_triangle, x, np.zeros((), x.dtype))
