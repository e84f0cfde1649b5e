"""Operators that gather or scatter elements at the positions in an index tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onnx.table import (
    Call,
    Static,
    convert_dtype,
    flatten_tensor,
    look_up_attribute,
    normalize_axis,
    register_lowering,
    reshape_tensor,
    slice_axis,
    to_scalar,
)
from jaxref.ops.core.rounding import Tensor, get_working_type
from jaxref.ops.core.validation import require_range
from jaxref.ops.indexing import scatter_reduce
from jaxref.tensors import is_float

_INDEX_NOTE = "An index out of range is unpredictable."
_SCATTER_NOTE = (
    "An index out of range is unpredictable, and so is a repeated one without a reduction."
)
_SCATTER_OPERATORS = "scatter_elements scatter_reduce add subtract multiply divide remainder"
_REDUCTIONS = {
    "none": None,
    "add": "add",
    "mul": "multiply",
    "max": "max",
    "min": "min",
    "mean": "add",
}


def require_in_bounds(
    indices: Tensor, extent: int, call: Call, lowest: int | None = None, role: str = "an index"
) -> None:
    """Require ``lowest <= indices < extent``. ``lowest`` defaults to ``-extent``."""
    lowest = -extent if lowest is None else lowest
    conditions = ops.greater_equal(indices, lowest), ops.greater(extent, indices)
    call.require(ops.bitwise_and(*conditions), f"{role} must lie in {lowest}..{extent - 1}")


def _normalize_indices(indices: Tensor, extent: int, call: Call) -> Tensor:
    indices = convert_dtype(indices, np.int64)
    require_in_bounds(indices, extent, call)
    return ops.remainder(indices, extent, floored=True)


def _ravel_indices(indices: Tensor, extents: Sequence[int], call: Call) -> Tensor:
    """Convert each coordinate tuple along the last axis to one row-major index."""
    rows: Tensor = np.zeros((*indices.shape[:-1], 1), np.int64)
    for axis, extent in enumerate(extents):
        coordinate = _normalize_indices(
            slice_axis(indices, indices.ndim - 1, axis, axis + 1), extent, call
        )
        rows = ops.add(ops.multiply(rows, extent), coordinate) if axis else coordinate
    return reshape_tensor(rows, indices.shape[:-1])


@register_lowering("Gather", "gather", _INDEX_NOTE)
def lower_gather(x: Tensor, indices: Tensor, *, axis: int, call: Call) -> Tensor:
    extent = x.shape[normalize_axis(axis, x.ndim)]
    if isinstance(x, np.ndarray):
        require_range("an index", indices, -extent, extent - 1)
        return np.take(x, indices, axis)
    require_in_bounds(indices, extent, call)
    return ops.gather(x, indices, axis=axis)


def _resolve_element_axis(x: Tensor, indices: Tensor, axis: int) -> int:
    axis_index = normalize_axis(axis, x.ndim)
    other_axes = (each for each in range(x.ndim) if each != axis_index)
    if indices.ndim != x.ndim or any(indices.shape[each] > x.shape[each] for each in other_axes):
        raise JaxrefError(
            f"the indices {list(indices.shape)} do not match the data {list(x.shape)}"
        )
    return axis_index


@register_lowering("GatherElements", "gather_elements", _INDEX_NOTE)
def lower_gather_elements(x: Tensor, indices: Tensor, *, axis: int, call: Call) -> Tensor:
    axis_index = _resolve_element_axis(x, indices, axis)
    require_in_bounds(indices, x.shape[axis_index], call)
    for each, extent in enumerate(indices.shape):
        x = x if each == axis_index else slice_axis(x, each, 0, extent)
    return ops.gather_elements(x, indices, axis=axis_index)


def _get_indexed_axes_end(x: Tensor, indices: Tensor, batch_rank: int) -> int:
    """Return the axis of ``x`` after the last one that the tuples in ``indices`` address."""
    is_batch_equal = (
        0 <= batch_rank < indices.ndim and x.shape[:batch_rank] == indices.shape[:batch_rank]
    )
    if not is_batch_equal or batch_rank + indices.shape[-1] > x.ndim:
        raise JaxrefError(
            f"the indices {list(indices.shape)} do not match the data {list(x.shape)}"
        )
    return batch_rank + indices.shape[-1]


@register_lowering("GatherND", "gather remainder multiply add", _INDEX_NOTE)
def lower_gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0, call: Call) -> Tensor:
    end = _get_indexed_axes_end(x, indices, batch_dims)
    extents = x.shape[batch_dims:end]
    rows = reshape_tensor(x, [*x.shape[:batch_dims], math.prod(extents), *x.shape[end:]])
    return ops.gather(
        rows, _ravel_indices(indices, extents, call), axis=batch_dims, batch_axes=batch_dims
    )


def _scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str, call: Call) -> Tensor:
    """Scatter the rows of the matrix ``updates`` into those of the matrix ``x``."""
    core_reduction: Any = look_up_attribute("reduction", reduction, _REDUCTIONS)
    if x.dtype == np.bool_:
        core_reduction = {"add": "max", "multiply": "min"}.get(core_reduction, core_reduction)
    rows = reshape_tensor(rows, [updates.shape[0], 1])
    target_indices = ops.broadcast_to(rows, shape=updates.shape)
    if reduction not in ("none", "mean"):
        return scatter_reduce(x, target_indices, updates, reduction=core_reduction)
    counts: Tensor = scatter_reduce(
        np.ones((x.shape[0], 1), np.int64), rows, np.ones(rows.shape, np.int64)
    )
    if reduction == "none":
        call.require(ops.greater(3, counts), "without a reduction, no index may be repeated")
        return ops.scatter_elements(x, target_indices, updates)
    working_dtype = get_working_type(x.dtype) if is_float(x.dtype) else np.dtype(np.int64)
    sums, counts = (
        scatter_reduce(
            convert_dtype(x, working_dtype), target_indices, convert_dtype(updates, working_dtype)
        ),
        convert_dtype(counts, working_dtype),
    )
    if not is_float(working_dtype):
        sums = ops.subtract(sums, ops.remainder(sums, counts, floored=True))
    return convert_dtype(ops.divide(sums, counts), x.dtype)


@register_lowering("Scatter", _SCATTER_OPERATORS, _SCATTER_NOTE)
@register_lowering("ScatterElements", _SCATTER_OPERATORS, _SCATTER_NOTE)
def lower_scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none", call: Call
) -> Tensor:
    axis_index = _resolve_element_axis(x, indices, axis)
    if updates.shape != indices.shape:
        raise JaxrefError(
            f"the updates {list(updates.shape)} and indices {list(indices.shape)} differ"
        )
    target_indices = None
    for each, extent in enumerate(x.shape):
        coordinates = (
            _normalize_indices(indices, extent, call)
            if each == axis_index
            else ops.positions(indices, axis=each, dtype="int64")
        )
        target_indices = (
            coordinates
            if target_indices is None
            else ops.add(ops.multiply(target_indices, extent), coordinates)
        )
    assert target_indices is not None
    x_column, update_column = (
        reshape_tensor(each, [math.prod(each.shape), 1]) for each in (x, updates)
    )
    return reshape_tensor(
        _scatter_rows(x_column, target_indices, update_column, reduction, call), x.shape
    )


@register_lowering("ScatterND", _SCATTER_OPERATORS, _SCATTER_NOTE)
def lower_scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", call: Call
) -> Tensor:
    end = _get_indexed_axes_end(x, indices, 0)
    if updates.shape != (expected := indices.shape[:-1] + x.shape[end:]):
        raise JaxrefError(f"the updates are {list(updates.shape)}, but must be {list(expected)}")
    width, rows = math.prod(x.shape[end:]), _ravel_indices(indices, x.shape[:end], call)
    matrix = reshape_tensor(x, [math.prod(x.shape[:end]), width])
    updates = reshape_tensor(updates, [math.prod(rows.shape), width])
    return reshape_tensor(_scatter_rows(matrix, rows, updates, reduction, call), x.shape)


@register_lowering("OneHot", "equal greater add select")
def lower_one_hot(
    indices: Tensor, depth: Static, values: Tensor, *, axis: int, call: Call
) -> Tensor:
    count, axis_index = int(to_scalar("depth", depth)), normalize_axis(axis, indices.ndim + 1)
    if count < 1 or math.prod(values.shape) != 2:
        raise JaxrefError(
            f"depth must be positive and values must have 2 elements, got depth={count} and"
            f" shape {list(values.shape)}"
        )
    before, after = indices.shape[:axis_index], indices.shape[axis_index:]
    indices = reshape_tensor(convert_dtype(indices, np.int64), [*before, 1, *after])
    if call.version >= 11:
        indices = ops.select(ops.greater(0, indices), ops.add(indices, count), indices)
    broadcast_indices = ops.broadcast_to(indices, shape=[*before, count, *after])
    off_value, on_value = (
        slice_axis(flatten_tensor(values), 0, index, index + 1) for index in (0, 1)
    )
    return ops.select(
        ops.equal(
            broadcast_indices, ops.positions(broadcast_indices, axis=axis_index, dtype="int64")
        ),
        on_value,
        off_value,
    )


@register_lowering("TensorScatter", "scatter_elements add remainder", _INDEX_NOTE)
def lower_tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str, call: Call
) -> Tensor:
    axis_index = normalize_axis(axis, cache.ndim)
    extent, other_axes = (
        cache.shape[axis_index],
        [x.shape[:axis_index] + x.shape[axis_index + 1 :] for x in (cache, update)],
    )
    if not axis_index or other_axes[0] != other_axes[1] or update.shape[axis_index] > extent:
        raise JaxrefError(
            f"the update {list(update.shape)} does not match the cache for axis {axis}"
        )
    target_indices = ops.positions(update, axis=axis_index, dtype="int64")
    if starts is not None:
        target_indices = ops.add(
            target_indices, reshape_tensor(starts, [cache.shape[0], *[1] * (cache.ndim - 1)])
        )
    if look_up_attribute("mode", mode, {"linear": False, "circular": True}):
        target_indices = ops.remainder(target_indices, extent, floored=True)
    require_in_bounds(target_indices, extent, call, lowest=0)
    return ops.scatter_elements(cache, target_indices, update, axis=axis_index)
