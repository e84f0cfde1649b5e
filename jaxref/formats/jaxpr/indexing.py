"""Primitives that take indices from a tensor, or compute them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import lax

from jaxref import ops
from jaxref.errors import UnsupportedError
from jaxref.formats.jaxpr.table import (
    Equation,
    broadcast,
    convert,
    list_other_axes,
    lowers,
    reshape,
    slice_axis,
    transpose,
)
from jaxref.ops.core.rounding import Tensor
from jaxref.tensors import limits

_SCATTER_REDUCTIONS: dict[str, Literal["add", "multiply", "max", "min"]] = {
    "scatter-add": "add",
    "scatter-sub": "add",
    "scatter-mul": "multiply",
    "scatter-max": "max",
    "scatter-min": "min",
}


class _Rows(NamedTuple):
    """The windows of a gather or scatter, as rows of the operand transposed to a matrix."""

    indexed_axes: list[int]
    """The operand's axes that number the rows."""
    whole_axes: list[int]
    """The other axes, which every window spans."""
    indices: Tensor
    """The row of each window element, shaped ``[*batch, *window extents on indexed_axes]``."""
    is_valid: Tensor | None
    """Whether the window lay within the operand before clamping. It broadcasts to ``indices``."""

    def to_matrix(self, x: Tensor) -> Tensor:
        groups = self.indexed_axes, self.whole_axes
        shape = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
        return reshape(transpose(x, self.indexed_axes + self.whole_axes), shape)

    def get_result_order(self, window_axes: Sequence[int], kept_axes: Sequence[int]) -> list[int]:
        """Return the result's axes in the order in which the rows' elements are stored."""
        result_axes = dict(zip(kept_axes, window_axes, strict=True))
        batch_rank = self.indices.ndim - len(self.indexed_axes)
        stored = (result_axes[x] for x in self.indexed_axes + self.whole_axes if x in result_axes)
        return [*list_other_axes(batch_rank + len(window_axes), window_axes), *stored]


def _clamp_index(index: Tensor, high: int) -> Tensor:
    return convert(ops.clamp(index, 0, min(high, int(limits(index.dtype)[1]))), np.int32)


def _find_rows(
    equation: Equation,
    shape: Sequence[int],
    starts: Tensor,
    sizes: Sequence[int],
    start_axes: Sequence[int],
    batching: dict[int, int],
) -> _Rows:
    """``starts[..., i]`` is on ``start_axes[i]``. ``batching`` maps axes to those of ``starts``."""
    indexed = [
        axis
        for axis, extent in enumerate(shape)
        if axis in start_axes or axis in batching or sizes[axis] != extent
    ]
    if math.prod(shape[axis] for axis in indexed) >= 2**31:
        raise UnsupportedError(f"the operand {list(shape)} needs 64-bit indices")
    batch_shape = starts.shape[:-1]
    grid = np.indices((*batch_shape, *(sizes[axis] for axis in indexed)), sparse=True)
    offsets, terms, conditions = np.zeros([1] * len(grid), int), [], []
    for position, axis in enumerate(indexed):
        stride = math.prod(shape[each] for each in indexed[position + 1 :])
        offsets = offsets + stride * grid[batching.get(axis, len(batch_shape) + position)]
        if axis in start_axes:
            column = start_axes.index(axis)
            start = slice_axis(starts, starts.ndim - 1, column, column + 1)
            start = reshape(start, (*batch_shape, *[1] * len(indexed)))
            clamped = _clamp_index(start, shape[axis] - sizes[axis])
            conditions.append(ops.equal(convert(clamped, start.dtype), start))
            terms.append(clamped if stride == 1 else ops.multiply(clamped, stride))
    if offsets.any() or not terms:
        terms.append(equation.constants.add_array(offsets, np.int32))
    indices = broadcast(reduce(ops.add, terms), (*batch_shape, *(sizes[x] for x in indexed)))
    is_valid = reduce(ops.bitwise_and, conditions) if conditions else None
    return _Rows(indexed, list_other_axes(len(shape), indexed), indices, is_valid)


@lowers("gather")
def _lower_gather(
    equation: Equation,
    x: Tensor,
    starts: Tensor,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
) -> Tensor:
    numbers = dimension_numbers
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    batching = dict(pairs)
    rows = _find_rows(equation, x.shape, starts, slice_sizes, numbers.start_index_map, batching)
    result: Tensor = ops.gather(rows.to_matrix(x), rows.indices)
    if mode == lax.GatherScatterMode.FILL_OR_DROP and rows.is_valid is not None:
        is_valid = reshape(rows.is_valid, (*rows.is_valid.shape, 1))
        result = ops.select(is_valid, result, np.asarray(fill_value, x.dtype).item())
    kept_axes = list_other_axes(x.ndim, [*numbers.collapsed_slice_dims, *batching])
    order = rows.get_result_order(numbers.offset_dims, kept_axes)
    result = reshape(result, [equation.shape[axis] for axis in order])
    return transpose(result, np.argsort(order).tolist())


@lowers("scatter", *_SCATTER_REDUCTIONS)
def _lower_scatter(
    equation: Equation,
    x: Tensor,
    starts: Tensor,
    updates: Tensor,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
) -> Tensor:
    if equation.primitive == "scatter" and update_jaxpr is not None and update_jaxpr.eqns:
        raise UnsupportedError("applies a function of its own to the elements")
    numbers = dimension_numbers
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    batching, window_axes = dict(pairs), numbers.update_window_dims
    kept_axes = list_other_axes(x.ndim, [*numbers.inserted_window_dims, *batching])
    extents = {axis: updates.shape[each] for axis, each in zip(kept_axes, window_axes, strict=True)}
    sizes = [extents.get(axis, 1) for axis in range(x.ndim)]
    start_axes = numbers.scatter_dims_to_operand_dims
    rows = _find_rows(equation, x.shape, starts, sizes, start_axes, batching)
    matrix, indices = rows.to_matrix(x), rows.indices
    row_count, column_count = matrix.shape
    if mode != lax.GatherScatterMode.CLIP and rows.is_valid is not None:
        # Windows that are out of bounds go to an extra row, which is dropped.
        matrix = ops.pad(matrix, padding=[(0, 1), (0, 0)])
        indices = ops.select(rows.is_valid, indices, row_count)
    update_count = math.prod(indices.shape)
    indices = reshape(indices, (update_count, 1))
    updates = transpose(updates, rows.get_result_order(window_axes, kept_axes))
    updates = reshape(updates, (update_count, column_count))
    if equation.primitive == "scatter":
        matrix = ops.scatter_elements(matrix, indices, updates)
    else:
        updates = ops.negate(updates) if equation.primitive == "scatter-sub" else updates
        reduction = _SCATTER_REDUCTIONS[equation.primitive]
        matrix = ops.scatter_reduce(matrix, indices, updates, reduction=reduction)
    order = rows.indexed_axes + rows.whole_axes
    result = reshape(slice_axis(matrix, 0, 0, row_count), [x.shape[axis] for axis in order])
    return transpose(result, np.argsort(order).tolist())


@lowers("dynamic_slice")
def _lower_dynamic_slice(
    equation: Equation, x: Tensor, *starts: Tensor, slice_sizes: Sequence[int]
) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        high = x.shape[axis] - size
        if (known_start := equation.constants.get_scalar(start) if high else 0) is not None:
            first = min(max(known_start, 0), high)
            x = slice_axis(x, axis, first, first + size)
        else:
            offsets = equation.constants.add_array(np.arange(size), np.int32)
            x = ops.gather(x, ops.add(_clamp_index(start, high), offsets), axis=axis)
    return x


@lowers("dynamic_update_slice")
def _lower_dynamic_update(equation: Equation, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    conditions = []
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        if size == 0:
            return x
        if size < (extent := x.shape[axis]):
            positions = equation.constants.add_array(np.arange(extent), np.int32)
            offsets = ops.subtract(positions, _clamp_index(start, extent - size))
            clamped = ops.clamp(offsets, 0, size - 1)
            update = ops.gather(update, clamped, axis=axis)
            is_inside = ops.equal(clamped, offsets)
            conditions.append(reshape(is_inside, (extent, *[1] * (x.ndim - axis - 1))))
    return ops.select(reduce(ops.bitwise_and, conditions), update, x) if conditions else update


@lowers("argmax", "argmin")
def _lower_argmax(equation: Equation, x: Tensor, *, axes: Sequence[int], index_dtype: Any) -> Any:
    [axis] = axes
    return getattr(ops, equation.primitive)(x, axis=axis, dtype=index_dtype)


@lowers("top_k")
def _lower_top_k(_equation: Equation, x: Tensor, *, k: int, axis: int) -> Any:
    return ops.top_k(x, k=k, axis=axis)


@lowers("sort")
def _lower_sort(
    equation: Equation,
    keys: Tensor,
    *others: Tensor,
    dimension: int,
    is_stable: bool,
    num_keys: int,
) -> list[Tensor]:
    if num_keys != 1:
        raise UnsupportedError(f"num_keys={num_keys} must be 1")
    extent = keys.shape[dimension]
    positions = np.arange(extent).reshape(-1, *[1] * (keys.ndim - dimension - 1))
    values = ops.top_k(keys, k=extent, axis=dimension, largest=False)[0]

    def permute_tensor(x: Tensor) -> Tensor:
        # The indices of jnp.argsort keep the rule that admits each order of near ties.
        constant = equation.constants.builder.get_constant_value(x)
        if constant is not None and x.dtype.kind == "i" and (constant == positions).all():
            return ops.argsort(keys, axis=dimension, dtype=x.dtype)
        return ops.gather_elements(x, ops.argsort(keys, axis=dimension), axis=dimension)

    return [values, *map(permute_tensor, others)]
