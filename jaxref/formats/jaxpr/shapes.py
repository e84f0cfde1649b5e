"""Primitives that rearrange elements by fixed indices."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.formats.jaxpr.table import (
    Equation,
    broadcast,
    lowers,
    replace_extent,
    reshape,
    slice_axis,
    transpose,
)
from jaxref.ops.core.rounding import Tensor


@lowers("broadcast_in_dim")
def _lower_broadcast(
    equation: Equation, x: Tensor, *, shape: Sequence[int], broadcast_dimensions: Sequence[int]
) -> Tensor:
    if (scalar := equation.constants.get_scalar(x)) is not None:
        return equation.constants.add_filled(scalar, shape, x.dtype)
    extents = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = transpose(x, np.argsort(broadcast_dimensions).tolist())
    return broadcast(reshape(x, [extents.get(axis, 1) for axis in range(len(shape))]), shape)


@lowers("reshape")
def _lower_reshape(
    _equation: Equation, x: Tensor, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None
) -> Tensor:
    return reshape(transpose(x, dimensions or ()), new_sizes)


@lowers("squeeze")
def _lower_squeeze(equation: Equation, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    return reshape(x, equation.shape)


@lowers("transpose")
def _lower_transpose(_equation: Equation, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return transpose(x, permutation)


@lowers("rev")
def _lower_reverse(_equation: Equation, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    return ops.reverse(x, axis=dimensions) if dimensions else x


@lowers("slice")
def _lower_slice(
    _equation: Equation, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Tensor:
    return ops.strided_slice(x, starts=start_indices, stops=limit_indices, steps=strides)


@lowers("concatenate")
def _lower_concatenate(_equation: Equation, *tensors: Tensor, dimension: int) -> Tensor:
    return ops.concatenate(tensors, axis=dimension)


@lowers("split")
def _lower_split(_equation: Equation, x: Tensor, *, sizes: Any, axis: int) -> list[Tensor]:
    return [slice_axis(x, axis, *ends) for ends in pairwise(accumulate(map(int, sizes), initial=0))]


@lowers("stack")
def _lower_stack(_equation: Equation, *tensors: Tensor, axis: int) -> Tensor:
    return stack_tensors(tensors, axis)


@lowers("unstack")
def _lower_unstack(equation: Equation, x: Tensor, *, axis: int) -> list[Tensor]:
    return [reshape(slice_axis(x, axis, i, i + 1), equation.shape) for i in range(x.shape[axis])]


@lowers("tile")
def _lower_tile(_equation: Equation, x: Tensor, *, reps: Sequence[int]) -> Tensor:
    return ops.tile(x, multiples=reps)


@lowers("iota")
def _lower_iota(equation: Equation, *, dtype: Any, shape: Sequence[int], dimension: int) -> Tensor:
    indices = np.arange(shape[dimension]).reshape(-1, *[1] * (len(shape) - dimension - 1))
    return broadcast(equation.constants.add_array(indices, dtype), shape)


@lowers("pad")
def _lower_pad(equation: Equation, x: Tensor, fill: Tensor, *, padding_config: Any) -> Tensor:
    scalar = equation.constants.get_scalar(fill)
    return pad_tensor(x, fill if scalar is None else scalar, padding_config)


def stack_tensors(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate ``tensors`` along a new ``axis``."""
    shape = (*tensors[0].shape[:axis], 1, *tensors[0].shape[axis:])
    return ops.concatenate([reshape(x, shape) for x in tensors], axis=axis)


def pad_tensor(x: Tensor, fill: Any, config: Sequence[Sequence[int]]) -> Tensor:
    """``lax.pad``: ``config`` has ``(before, after, interior)`` for each axis. Negative crops."""
    for axis, (_, _, interior) in enumerate(config):
        if interior and (extent := x.shape[axis]) > 1:
            padding = [(0, interior * (each == axis + 1)) for each in range(x.ndim + 1)]
            spread = ops.pad(
                reshape(x, replace_extent(x.shape, axis, extent, 1)), fill, padding=padding
            )
            x = reshape(spread, replace_extent(x.shape, axis, extent * (interior + 1)))
            x = slice_axis(x, axis, 0, x.shape[axis] - interior)
    padding = [(max(before, 0), max(after, 0)) for before, after, _ in config]
    x = ops.pad(x, fill, padding=padding) if np.any(padding) else x
    for axis, (before, after, _) in enumerate(config):
        x = slice_axis(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x
