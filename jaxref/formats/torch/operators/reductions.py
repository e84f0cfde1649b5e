"""Reductions, scans and sorting."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.formats.torch.table import (
    Call,
    compute_in_working_type,
    register_lowering,
    reshape,
    stop_gradient,
)
from jaxref.ops.core.rounding import Tensor

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum sum.dim_IntList": ops.reduce_sum,
    "mean mean.dim": ops.reduce_mean,
    "prod prod.dim_int": ops.reduce_product,
    "amax max any any.dim": ops.reduce_max,
    "amin min all all.dim": ops.reduce_min,
}
_NORM_REDUCTIONS: dict[float, Callable[..., Tensor]] = {
    1: ops.reduce_sum,
    math.inf: ops.reduce_max,
    -math.inf: ops.reduce_min,
}
"""The norms that are one reduction of the magnitudes, by order."""


def _get_axes(x: Tensor, axes: Any) -> Any:
    """PyTorch reduces every axis for an empty list, and lets a scalar have an axis 0."""
    return None if axes == [] or not x.ndim else axes


def _lower_reduction(
    reduce: Callable[..., Tensor],
    call: Call,
    x: Tensor,
    axes: Any = None,
    keepdims: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    return call.promote(reduce(call.promote(x), axis=_get_axes(x, axes), keepdims=keepdims))


def _lower_extremum_index(
    find: Callable[..., Tensor], call: Call, x: Tensor, axis: int | None, _keepdims: bool
) -> Tensor:
    return reshape(find(x, axis=_get_axes(x, axis), dtype="int64"), call.shape)


def _lower_extremum(
    find: Callable[..., Tensor],
    reduce: Callable[..., Tensor],
    call: Call,
    x: Tensor,
    axis: int,
    keepdims: bool,
) -> tuple[Any, ...]:
    return (
        partial(_lower_reduction, reduce, call, x, axis, keepdims),
        partial(_lower_extremum_index, find, call, x, axis, keepdims),
    )


for _overloads, _reduce in _REDUCTIONS.items():
    register_lowering(_overloads)(partial(_lower_reduction, _reduce))
register_lowering("argmax")(partial(_lower_extremum_index, ops.argmax))
register_lowering("argmin")(partial(_lower_extremum_index, ops.argmin))
register_lowering("max.dim")(partial(_lower_extremum, ops.argmax, ops.reduce_max))
register_lowering("min.dim")(partial(_lower_extremum, ops.argmin, ops.reduce_min))


@register_lowering("any.dims")
def lower_any(call: Call, x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    if axes == []:
        return call.promote(x)
    return _lower_reduction(ops.reduce_max, call, x, axes, keepdims)


@register_lowering("var.correction")
@compute_in_working_type
def lower_variance(
    call: Call, x: Tensor, axes: Any, *, correction: float | None, keepdim: bool
) -> Tensor:
    x, axes = call.promote(x), _get_axes(x, axes)
    deviations = ops.subtract(x, ops.reduce_mean(x, axis=axes, keepdims=True))
    squares = ops.power(deviations, 2.0)
    if correction == 0:
        return ops.reduce_mean(squares, axis=axes, keepdims=keepdim)
    count = math.prod(x.shape) // max(math.prod(call.shape), 1)
    divisor = max(count - (1 if correction is None else correction), 0)
    return ops.divide(ops.reduce_sum(squares, axis=axes, keepdims=keepdim), float(divisor))


@register_lowering("var_mean.correction")
def lower_variance_and_mean(
    call: Call, x: Tensor, axes: Any, *, correction: float | None, keepdim: bool
) -> tuple[Any, ...]:
    return (
        partial(lower_variance, call, x, axes, correction=correction, keepdim=keepdim),
        partial(_lower_reduction, ops.reduce_mean, call, x, axes, keepdim),
    )


@register_lowering("linalg_vector_norm")
@compute_in_working_type
def lower_vector_norm(
    call: Call, x: Tensor, order: float, axes: Any, keepdims: bool, *, dtype: Any
) -> Tensor:
    x, order = call.promote(x), float(order)
    if order == 0:
        is_nonzero = ops.bitwise_not(ops.equal(x, 0))
        return _lower_reduction(ops.reduce_sum, call, is_nonzero, axes, keepdims)
    if order in _NORM_REDUCTIONS:
        return _lower_reduction(_NORM_REDUCTIONS[order], call, ops.absolute(x), axes, keepdims)
    # PyTorch gives a zero element the gradient 0, where the chain rule may give NaN.
    x = ops.select(ops.equal(x, 0), stop_gradient(call.builder, x), x)
    powers = ops.power(ops.absolute(x) if order % 2 else x, order)
    return ops.power(_lower_reduction(ops.reduce_sum, call, powers, axes, keepdims), 1 / order)


@register_lowering("cumsum")
def lower_cumsum(call: Call, x: Tensor, axis: int, *, dtype: Any) -> Tensor:
    return ops.cumulative_sum(call.promote(x), axis=axis) if x.ndim else call.promote(x)


@register_lowering("topk")
def lower_topk(
    _call: Call, x: Tensor, k: int, axis: int, largest: bool, is_sorted: bool
) -> tuple[Tensor, ...]:
    return ops.top_k(x, k=k, axis=axis, largest=largest, sorted=is_sorted, index_dtype="int64")


@register_lowering("sort")
def lower_sort(call: Call, x: Tensor, axis: int, descending: bool) -> tuple[Tensor, ...]:
    if not x.ndim:
        return x, Call(call.builder, (), np.dtype(np.int64)).fill(0)
    return lower_topk(call, x, x.shape[axis], axis, descending, True)


@register_lowering("sort.stable")
def lower_stable_sort(
    call: Call, x: Tensor, *, stable: bool | None, dim: int, descending: bool
) -> tuple[Any, ...]:
    if not stable:
        return lower_sort(call, x, dim, descending)
    return (
        lambda: lower_sort(call, x, dim, descending)[0],
        partial(ops.argsort, x, axis=dim, descending=descending, dtype="int64"),
    )
