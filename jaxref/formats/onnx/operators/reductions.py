"""Reductions, cumulative sums and top-k selection."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.errors import UnpredictableError
from jaxref.formats.onnx.table import (
    Static,
    compute_in_float,
    convert_dtype,
    normalize_axis,
    register_lowering,
    slice_axis,
    to_list,
    to_scalar,
)
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.rounding import Tensor
from jaxref.ops.ordering import cumulative_sum
from jaxref.tensors import is_float


def _reduce_sum(x: Tensor, **attributes: Any) -> Tensor:
    return ops.reduce_sum(x, accumulator=None if is_float(x.dtype) else x.dtype, **attributes)


def _reduce_mean(x: Tensor, **attributes: Any) -> Tensor:
    count = math.prod(x.shape[axis] for axis in attributes["axis"])
    if not count and all(x.shape[axis] for axis in range(x.ndim) if axis not in attributes["axis"]):
        raise UnpredictableError("the result is undefined: the mean is over no elements")
    if is_float(x.dtype):
        return ops.reduce_mean(x, **attributes)
    # The sum may overflow the input's type although the mean does not.
    sums = _reduce_sum(convert_dtype(x, np.dtype(f"{x.dtype.kind}8")), **attributes)
    return convert_dtype(ops.divide(sums, max(count, 1)), x.dtype)


@compute_in_float
def _reduce_l2(x: Tensor, **attributes: Any) -> Tensor:
    return ops.sqrt(_reduce_sum(ops.power(x, 2.0), **attributes))


def _reduce_sum_square(x: Tensor, **attributes: Any) -> Tensor:
    if is_float(x.dtype):
        return compute_in_float(lambda x: _reduce_sum(ops.power(x, 2.0), **attributes))(x)
    return _reduce_sum(ops.multiply(x, x), **attributes)


_LOG_SMALLEST_NORMAL = -708.396


@compute_in_float
def _reduce_log_sum_exp(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    maximum = ops.reduce_max(x, axis=axis, keepdims=True)
    maximum = ops.select(ops.greater(np.inf, ops.absolute(maximum)), maximum, 0.0)
    shifted = ops.subtract(x, maximum)
    if x.dtype == np.float64:
        # A subnormal term would raise an error, though it cannot change a sum of at least 1.
        shifted = ops.select(ops.greater(_LOG_SMALLEST_NORMAL, shifted), -np.inf, shifted)
    logs = ops.log(_reduce_sum(ops.exp(shifted), axis=axis, keepdims=keepdims))
    return ops.add(logs, ops.reshape(maximum, shape=logs.shape))


_REDUCTIONS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "ReduceL1": (
        "absolute reduce_sum",
        lambda x, **attributes: _reduce_sum(ops.absolute(x), **attributes),
    ),
    "ReduceL2": ("power reduce_sum sqrt", _reduce_l2),
    "ReduceLogSum": (
        "reduce_sum log",
        compute_in_float(lambda x, **attributes: ops.log(_reduce_sum(x, **attributes))),
    ),
    "ReduceLogSumExp": (
        "reduce_max absolute greater select subtract exp reduce_sum log add",
        _reduce_log_sum_exp,
    ),
    "ReduceMax": ("reduce_max", ops.reduce_max),
    "ReduceMean": ("reduce_mean reduce_sum divide", _reduce_mean),
    "ReduceMin": ("reduce_min", ops.reduce_min),
    "ReduceProd": ("reduce_product", ops.reduce_product),
    "ReduceSum": ("reduce_sum", _reduce_sum),
    "ReduceSumSquare": ("power multiply reduce_sum", _reduce_sum_square),
}


def _make_reduction_lowering(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower_reduction(
        x: Tensor, axes: Static = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        selected_axes = to_list(axes) or ([] if noop_with_empty_axes else None)
        return reduce(x, axis=resolve_axes(selected_axes, x.ndim), keepdims=bool(keepdims))

    return lower_reduction


def _make_arg_reduction_lowering(arg_reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower_reduction(
        x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
    ) -> Tensor:
        axis_index, last = normalize_axis(axis, x.ndim), bool(select_last_index)
        return arg_reduce(x, axis=axis_index, keepdims=bool(keepdims), last=last, dtype="int64")

    return lower_reduction


for _name, (_core, _reduce) in _REDUCTIONS.items():
    register_lowering(_name, _core)(_make_reduction_lowering(_reduce))
register_lowering("ArgMax", "argmax")(_make_arg_reduction_lowering(ops.argmax))
register_lowering("ArgMin", "argmin")(_make_arg_reduction_lowering(ops.argmin))


@register_lowering("CumSum", "cumulative_sum")
def lower_cumsum(x: Tensor, axis: Static, *, exclusive: int, reverse: int) -> Tensor:
    axis_index = normalize_axis(to_scalar("axis", axis), x.ndim)
    x = ops.reverse(x, axis=axis_index) if reverse else x
    if exclusive:
        padding = [(int(each == axis_index), 0) for each in range(x.ndim)]
        x = slice_axis(ops.pad(x, padding=padding), axis_index, 0, x.shape[axis_index])
    sums = cumulative_sum(x, axis=axis_index)
    return ops.reverse(sums, axis=axis_index) if reverse else sums


@register_lowering("TopK", "top_k", "A check accepts either of two equal elements.")
def lower_top_k(
    x: Tensor, k: Static, *, axis: int, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    order = {"largest": bool(largest), "sorted": bool(sorted)}
    axis = normalize_axis(axis, x.ndim)
    return list(ops.top_k(x, k=to_scalar("k", k), axis=axis, index_dtype="int64", **order))
