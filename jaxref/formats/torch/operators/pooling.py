"""Max and average pooling, with fixed and with adaptive windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.formats.torch.table import Call, compute_in_working_type, register_lowering, reshape
from jaxref.ops.core.rounding import Tensor, get_working_type


def _pool(pool: Callable[..., Tensor], x: Tensor, rank: int, **attributes: Any) -> Tensor:
    """Pool the last ``rank`` axes of ``x``, which may lack the batch axis."""
    batched = reshape(x, (1,) * (rank + 2 - x.ndim) + x.shape)
    y = pool(batched, data_format="NCX", **attributes)
    return reshape(y, y.shape[y.ndim - x.ndim :])


def _expand(values: int | Sequence[int], rank: int) -> list[int]:
    return np.broadcast_to(values, rank).tolist()


def _get_window(rank: int, kernel: Any, strides: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    return {
        "kernel": _expand(kernel, rank),
        "strides": _expand(strides or kernel, rank),
        "padding": [(amount, amount) for amount in _expand(padding, rank)],
        "overhang": "keep_if_inside" if ceil else "drop",
    }


def _combine_taps(x: Tensor, taps: Sequence[np.ndarray]) -> np.ndarray:
    """From each axis's ``[output, tap]`` positions to ``[*outputs, tap]`` flat indices."""
    rank = len(taps)
    indices = np.zeros((), np.int64)
    for extent, positions in zip(x.shape[-rank:], taps, strict=True):
        indices = np.add.outer(indices * extent, positions)
    indices = indices.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    return indices.reshape(*indices.shape[:rank], math.prod(indices.shape[rank:]))


def _gather_windows(x: Tensor, indices: np.ndarray) -> Tensor:
    rank = indices.ndim - 1
    return ops.gather(reshape(x, (*x.shape[:-rank], math.prod(x.shape[-rank:]))), indices, axis=-1)


def _find_max_indices(call: Call, x: Tensor, taps: Sequence[np.ndarray]) -> Tensor:
    """Return the flat spatial index of the first maximum of each window."""
    indices = _combine_taps(x, taps)
    tap = ops.argmax(_gather_windows(x, indices), axis=-1, keepdims=True)
    table = indices.reshape((1,) * (tap.ndim - indices.ndim) + indices.shape)
    return reshape(ops.gather_elements(table, tap, axis=-1), call.shape)


def _lower_max_pool(rank: int, call: Call, x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    kernel, strides, padding, dilations, ceil = arguments
    window = _get_window(rank, kernel, strides, padding, ceil)
    window["dilations"] = _expand(dilations, rank)

    def list_taps(axis: int) -> np.ndarray:
        starts = np.arange(call.shape[axis])[:, None] * window["strides"][axis]
        starts, dilation = starts - window["padding"][axis][0], window["dilations"][axis]
        # A tap in the padding repeats the window's nearest tap inside of x.
        first, last = -(starts // dilation), (x.shape[axis] - 1 - starts) // dilation
        return starts + dilation * np.clip(np.arange(window["kernel"][axis]), first, last)

    return (
        partial(_pool, ops.max_pool, call.promote(x), rank, **window),
        lambda: _find_max_indices(call, x, [list_taps(axis) for axis in range(-rank, 0)]),
    )


def _lower_avg_pool(rank: int, call: Call, x: Tensor, *arguments: Any) -> Tensor:
    kernel, strides, padding, ceil, include_padding, divisor = arguments
    window, x = _get_window(rank, kernel, strides, padding, ceil), call.promote(x)
    if divisor is None:
        mode = "padded" if include_padding else "inside"
        return _pool(ops.avg_pool, x, rank, divisor=mode, **window)
    widened = replace(call, dtype=get_working_type(call.dtype)).promote(x)
    means = _pool(ops.avg_pool, widened, rank, divisor="kernel", **window)
    return call.promote(ops.multiply(means, math.prod(window["kernel"]) / divisor))


def _get_uniform_kernel(rank: int, call: Call, x: Tensor) -> list[int] | None:
    """Return the kernel of adaptive windows that do not overlap, else None."""
    pairs = list(zip(x.shape[-rank:], call.shape[-rank:], strict=True))
    if any(not count or extent % count for extent, count in pairs):
        return None
    return [extent // count for extent, count in pairs]


def _list_adaptive_taps(rank: int, call: Call, x: Tensor) -> list[np.ndarray]:
    """Return each axis's ``[output, tap]`` positions. A short window repeats its last one."""
    taps = []
    for extent, count in zip(x.shape[-rank:], call.shape[-rank:], strict=True):
        outputs = np.arange(count)[:, None]
        starts, stops = outputs * extent // count, -(-(outputs + 1) * extent // count)
        taps.append(np.minimum(starts + np.arange((stops - starts).max(initial=1)), stops - 1))
    return taps


def _lower_adaptive_max_pool(rank: int, call: Call, x: Tensor, _sizes: Any) -> tuple[Any, ...]:
    taps, kernel = _list_adaptive_taps(rank, call, x), _get_uniform_kernel(rank, call, x)

    def compute_maxima() -> Tensor:
        if kernel is not None:
            return _pool(ops.max_pool, call.promote(x), rank, kernel=kernel)
        return ops.reduce_max(_gather_windows(call.promote(x), _combine_taps(x, taps)), axis=-1)

    return compute_maxima, partial(_find_max_indices, call, x, taps)


def _lower_adaptive_avg_pool(rank: int, call: Call, x: Tensor, _sizes: Any) -> Tensor:
    if (kernel := _get_uniform_kernel(rank, call, x)) is not None:
        return _pool(ops.avg_pool, call.promote(x), rank, kernel=kernel)
    return _average_windows(call, x, _combine_taps(x, _list_adaptive_taps(rank, call, x)))


@compute_in_working_type
def _average_windows(call: Call, x: Tensor, indices: np.ndarray) -> Tensor:
    # Taps ascend in row-major order, so one that sets no new maximum is a repetition.
    is_new = np.diff(np.maximum.accumulate(indices, -1), prepend=-1) > 0
    terms = ops.select(is_new, _gather_windows(call.promote(x), indices), 0.0)
    counts = call.promote(call.builder.add_constant(is_new.sum(-1)))
    return ops.divide(ops.reduce_sum(terms, axis=-1), counts)


for _rank in (2, 3):
    register_lowering(f"max_pool{_rank}d_with_indices")(partial(_lower_max_pool, _rank))
    register_lowering(f"avg_pool{_rank}d")(partial(_lower_avg_pool, _rank))
    register_lowering(f"adaptive_max_pool{_rank}d")(partial(_lower_adaptive_max_pool, _rank))
    register_lowering(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(
        partial(_lower_adaptive_avg_pool, _rank)
    )
