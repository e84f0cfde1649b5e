"""Operators that read or write elements at indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.torch.table import (
    Call,
    broadcast_to,
    convert_operand,
    register_lowering,
    reshape,
    slice_axis,
)
from jaxref.ops.core.arguments import Constraint
from jaxref.ops.core.rounding import Tensor
from jaxref.tensors import is_integer

_SCATTER_REDUCTIONS = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _move_axes_to_front(rank: int, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else ops.transpose(x, order=order)


def _as_vector_if_scalar(x: Tensor) -> Tensor:
    return reshape(x, x.shape or (1,))


@register_lowering("index_select")
def lower_index_select(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return reshape(ops.gather(_as_vector_if_scalar(x), indices, axis=axis), call.shape)


@register_lowering("gather")
def lower_gather(call: Call, x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    x, indices = _as_vector_if_scalar(x), _as_vector_if_scalar(indices)
    for other_axis in (each for each in range(x.ndim) if each != axis % x.ndim):
        x = slice_axis(x, other_axis, slice(indices.shape[other_axis]))
    return reshape(ops.gather_elements(x, indices, axis=axis), call.shape)


def _flatten_indexed_axes(
    x: Tensor, indices: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor, list[int], list[int]]:
    """Merge the indexed axes of ``x`` into a first axis.

    Returns that tensor, the indices into its first axis, the order of x's axes in it, and the
    permutation from the gathered elements to PyTorch's result.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not all(is_integer(index.dtype) and index.dtype != np.uint8 for index in given.values()):
        raise JaxrefError("indexing by a mask is not supported; use torch.where")
    axes = list(given)
    flat_index: Any = given[axes[0]]
    if len(axes) > 1:
        flat_index = 0
        for axis, index in given.items():
            extent, wide_index = x.shape[axis], convert_operand(index, np.dtype(np.int64))
            wide_index.constrain("an index", Constraint(-extent, extent - 1))
            flat_index = flat_index * extent + ops.remainder(wide_index, extent, floored=True)
    order = _move_axes_to_front(x.ndim, axes)
    x = _transpose(x, order)
    x = reshape(x, (math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))
    # As in NumPy, the result's indexed axes come first unless they are adjacent in x.
    leading_count = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    leading_axes = range(flat_index.ndim, flat_index.ndim + leading_count)
    return x, flat_index, order, _move_axes_to_front(flat_index.ndim + x.ndim - 1, leading_axes)


@register_lowering("index.Tensor _unsafe_index.Tensor")
def lower_index(_call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    flat, flat_index, _, result_order = _flatten_indexed_axes(x, indices)
    return _transpose(ops.gather(flat, flat_index), result_order)


@register_lowering("index_put _unsafe_index_put")
def lower_index_put(
    call: Call, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool
) -> Tensor:
    values, mask = call.promote(values), indices[-1]
    is_masked = all(index is None for index in indices[:-1]) and mask.dtype == np.bool_
    if is_masked and math.prod(values.shape) == 1:
        mask = reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim - len(indices) + 1))
        values = reshape(values, ())
        return ops.select(mask, ops.add(x, values) if accumulate else values, x)
    flat, flat_index, order, result_order = _flatten_indexed_axes(x, indices)
    gathered_shape = flat_index.shape + flat.shape[1:]
    values = broadcast_to(values, [gathered_shape[axis] for axis in result_order])
    count = math.prod(flat_index.shape)
    updates = reshape(
        _transpose(values, np.argsort(result_order).tolist()), (count, *flat.shape[1:])
    )
    rows = reshape(flat_index, (count,) + (1,) * (flat.ndim - 1))
    scatter = ops.scatter_reduce if accumulate else ops.scatter_elements
    y = reshape(scatter(flat, rows, updates), [x.shape[axis] for axis in order])
    return _transpose(y, np.argsort(order).tolist())


@register_lowering("scatter.src scatter.value")
def lower_scatter(
    call: Call, x: Tensor, axis: int, indices: Tensor, updates: Any, reduction: Any = None
) -> Tensor:
    if isinstance(updates, int | float):
        updates = Call(call.builder, indices.shape, call.dtype).fill(updates)
    x, indices, updates = map(_as_vector_if_scalar, (x, indices, updates))
    for each, extent in enumerate(indices.shape):
        updates = slice_axis(updates, each, slice(extent))
        if each != axis % x.ndim and extent != x.shape[each]:
            raise JaxrefError(
                f"index {list(indices.shape)} must match {list(x.shape)} on every axis but {axis}"
            )
    if reduction is None:
        return reshape(ops.scatter_elements(x, indices, updates, axis=axis), call.shape)
    y = ops.scatter_reduce(x, indices, updates, axis=axis, reduction=reduction)
    return reshape(y, call.shape)


@register_lowering("scatter_add")
def lower_scatter_add(call: Call, x: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    return lower_scatter(call, x, axis, indices, updates, "add")


@register_lowering("scatter_reduce.two")
def lower_scatter_reduce(
    call: Call,
    x: Tensor,
    axis: int,
    indices: Tensor,
    updates: Tensor,
    reduce: str,
    *,
    include_self: bool,
) -> Tensor:
    if reduce not in _SCATTER_REDUCTIONS or not include_self:
        raise JaxrefError(f"reduce={reduce!r} with include_self={include_self} is not supported")
    return lower_scatter(call, x, axis, indices, updates, _SCATTER_REDUCTIONS[reduce])


@register_lowering("slice_scatter")
def lower_slice_scatter(
    call: Call, x: Tensor, source: Tensor, axis: int, start: Any, stop: Any, step: int
) -> Tensor:
    source, extent = call.promote(source), x.shape[axis]
    written = np.arange(extent)[start:stop:step]
    if len(written) in (0, extent):
        return source if len(written) else x
    if step == 1:
        before = slice_axis(x, axis, slice(int(written[0])))
        after = slice_axis(x, axis, slice(int(written[-1]) + 1, None))
        return ops.concatenate([y for y in (before, source, after) if y.shape[axis]], axis=axis)
    origins = np.arange(extent)
    origins[written] = extent + np.arange(len(written))
    return ops.gather(ops.concatenate([x, source], axis=axis), origins, axis=axis)


@register_lowering("select_scatter")
def lower_select_scatter(call: Call, x: Tensor, source: Tensor, axis: int, index: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = 1
    return lower_slice_scatter(call, x, reshape(source, shape), axis, index, index + 1 or None, 1)


@register_lowering("unfold")
def lower_unfold(call: Call, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    x = _as_vector_if_scalar(x)
    axis %= x.ndim
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    windows = ops.gather(x, starts[:, None] + np.arange(size), axis=axis)
    order = [*(each for each in range(windows.ndim) if each != axis + 1), axis + 1]
    return reshape(_transpose(windows, order), call.shape)


@register_lowering("diagonal")
def lower_diagonal(call: Call, x: Tensor, offset: int, row_axis: int, column_axis: int) -> Tensor:
    axes = [row_axis % x.ndim, column_axis % x.ndim]
    row_count, column_count = (x.shape[axis] for axis in axes)
    x = _transpose(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    start = offset if offset > 0 else -offset * column_count
    indices = start + np.arange(call.shape[-1]) * (column_count + 1)
    return ops.gather(reshape(x, (*call.shape[:-1], row_count * column_count)), indices, axis=-1)
