"""Embedding tables, and bags of their rows."""

import math

import numpy as np

from jaxref import ops
from jaxref.formats.torch.table import (
    Call,
    compute_in_working_type,
    convert_operand,
    register_lowering,
    reshape,
    slice_axis,
    stop_gradient,
)
from jaxref.ops.core.arguments import Constraint
from jaxref.ops.core.rounding import Tensor

_SUM, _MEAN, _MAX = range(3)
_INT32 = np.dtype(np.int32)


def _gather_rows(weight: Tensor, indices: Tensor) -> Tensor:
    indices.constrain("an index", Constraint(0, weight.shape[0] - 1))  # type: ignore[union-attr]
    return ops.gather(weight, indices)


def _count_indices(indices: Tensor, is_counted: Tensor, extent: int) -> Tensor:
    """Return how often each of ``0..extent - 1`` occurs in the vector ``indices``."""
    return ops.scatter_reduce(
        np.zeros(extent, _INT32), indices, convert_operand(is_counted, _INT32)
    )


@register_lowering("embedding")
def lower_embedding(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    padding_index: int,
    scales_gradient: bool,
    _sparse: bool,
) -> Tensor:
    rows = _gather_rows(weight, indices)
    column_shape = (*indices.shape, 1)
    if scales_gradient:
        flat = reshape(indices, (math.prod(indices.shape),))
        counts = ops.gather(
            _count_indices(flat, np.ones(flat.shape, _INT32), weight.shape[0]), flat
        )
        surrogate = ops.divide(rows, call.promote(reshape(counts, column_shape)))
        rows = ops.straight_through(rows, surrogate)
    if padding_index < 0:
        return rows
    is_padding = reshape(ops.equal(indices, padding_index), column_shape)
    return ops.select(is_padding, stop_gradient(call.builder, rows), rows)


@register_lowering("embedding_renorm")
@compute_in_working_type
def lower_renormalization(
    call: Call, weight: Tensor, indices: Tensor, max_norm: float, order: float
) -> Tensor:
    weight, indices = call.promote(weight), reshape(indices, (math.prod(indices.shape),))
    magnitudes = ops.absolute(_gather_rows(weight, indices))
    if order == math.inf:
        norms = ops.reduce_max(magnitudes, axis=1)
    else:
        norms = ops.power(ops.reduce_sum(ops.power(magnitudes, float(order)), axis=1), 1 / order)
    factors = ops.divide(float(max_norm), ops.add(norms, 1e-7))
    ones = Call(call.builder, weight.shape[:1], call.dtype).fill(1)
    scales = ops.scatter_reduce(ones, indices, factors, reduction="min")
    return ops.multiply(weight, reshape(scales, (-1, 1)))


@register_lowering("_embedding_bag _embedding_bag_forward_only")
@compute_in_working_type
def lower_embedding_bag(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scales_gradient: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Tensor | None,
    _includes_last_offset: bool,
    padding_index: int,
) -> Tensor:
    [index_count], bag_count = indices.shape, call.shape[0]
    if not index_count or not bag_count:
        return call.fill(0)
    # An index belongs to the last bag that starts at or before it.
    starts = slice_axis(offsets, 0, slice(bag_count))
    start_counts = _count_indices(starts, np.ones(bag_count, _INT32), index_count + 1)
    bags = slice_axis(ops.subtract(ops.cumulative_sum(start_counts), 1), 0, slice(index_count))
    is_used = ops.bitwise_not(ops.equal(indices, padding_index))
    if offsets.shape[0] > bag_count:
        end = slice_axis(offsets, 0, slice(bag_count, None))
        is_used = ops.bitwise_and(is_used, ops.greater(end, ops.positions(indices, axis=0)))
    rows = call.promote(_gather_rows(weight, indices))
    if sample_weights is not None:
        rows = ops.multiply(rows, reshape(call.promote(sample_weights), (-1, 1)))
    neutral = -math.inf if mode == _MAX else 0.0
    totals = ops.scatter_reduce(
        call.fill(neutral),
        reshape(bags, (-1, 1)),
        ops.select(reshape(is_used, (-1, 1)), rows, neutral),
        reduction="max" if mode == _MAX else "add",
    )
    if mode == _SUM:
        return totals
    counts = reshape(_count_indices(bags, is_used, bag_count), (-1, 1))
    if mode == _MEAN:
        return ops.divide(totals, call.promote(ops.maximum(counts, 1)))
    return ops.select(ops.greater(counts, 0), totals, 0.0)
