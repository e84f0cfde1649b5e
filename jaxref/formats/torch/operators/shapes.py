"""Operators that create, convert, copy or rearrange tensors."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxref import ops
from jaxref.formats.torch.table import (
    TABLE,
    Call,
    broadcast_to,
    register_lowering,
    reshape,
    slice_axis,
    stop_gradient,
)
from jaxref.ops.core.rounding import Tensor, get_working_type
from jaxref.tensors import is_float


@register_lowering(
    "view _unsafe_view reshape squeeze squeeze.dim squeeze.dims unsqueeze flatten.using_ints"
    " unflatten.int alias clone contiguous lift_fresh_copy"
)
def lower_reshape(call: Call, x: Tensor, *_shape_arguments: Any) -> Tensor:
    return reshape(x, call.shape)


@register_lowering("_to_copy to.dtype to.device to.dtype_layout type_as")
def lower_conversion(call: Call, x: Tensor, *_targets: Any, **_options: Any) -> Tensor:
    return call.promote(x)


@register_lowering("detach")
def lower_detach(call: Call, x: Tensor) -> Tensor:
    return stop_gradient(call.builder, x)


TABLE["jaxref.straight_through.default"] = lambda _call, *operands: ops.straight_through(*operands)


@register_lowering("copy")
def lower_copy(call: Call, _destination: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    return broadcast_to(call.promote(source), call.shape)


@register_lowering("expand")
def lower_expand(call: Call, x: Tensor, _size: Any, *, implicit: bool) -> Tensor:
    return broadcast_to(x, call.shape)


@register_lowering("permute")
def lower_permute(_call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return ops.transpose(x, order=[axis % x.ndim for axis in order])


@register_lowering("transpose.int")
def lower_transpose(_call: Call, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order=order)


@register_lowering("t numpy_T")
def lower_reversed_axes(_call: Call, x: Tensor) -> Tensor:
    return ops.transpose(x, order=list(range(x.ndim))[::-1])


@register_lowering("slice.Tensor")
def lower_slice(_call: Call, x: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    return slice_axis(x, axis, slice(start, stop, step))


@register_lowering("select.int")
def lower_select(call: Call, x: Tensor, axis: int, index: int) -> Tensor:
    return reshape(slice_axis(x, axis, slice(index, index + 1 or None)), call.shape)


@register_lowering("split_with_sizes")
def lower_split(_call: Call, x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Any, ...]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(partial(slice_axis, x, axis, slice(*pair)) for pair in ends)


@register_lowering("cat")
def lower_cat(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    # PyTorch skips a tensor of shape [0], whatever the rank of the others.
    parts = [call.promote(x) for x in tensors if math.prod(x.shape)]
    return ops.concatenate(parts, axis=axis) if parts else call.fill(0)


@register_lowering("flip")
def lower_flip(_call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.reverse(x, axis=axes) if x.ndim else x


@register_lowering("repeat")
def lower_repeat(_call: Call, x: Tensor, multiples: Sequence[int]) -> Tensor:
    return ops.tile(reshape(x, (1,) * (len(multiples) - x.ndim) + x.shape), multiples=multiples)


def _lower_pad(mode: Any, call: Call, x: Tensor, amounts: Sequence[int], fill: Any = 0) -> Tensor:
    """``amounts`` has a pair for each axis from the last one on, and negative ones crop."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    padding = [(max(before, 0), max(after, 0)) for before, after in pairs]
    y: Tensor = ops.pad(call.promote(x), call.promote(fill), padding=padding, mode=mode)
    for axis, (before, after) in enumerate(pairs):
        y = slice_axis(y, axis, slice(max(-before, 0), after if after < 0 else None))
    return y


register_lowering("constant_pad_nd")(partial(_lower_pad, "constant"))
for _rank in (1, 2, 3):
    register_lowering(f"reflection_pad{_rank}d")(partial(_lower_pad, "reflect"))
    register_lowering(f"replication_pad{_rank}d")(partial(_lower_pad, "edge"))


@register_lowering("full full_like fill.Scalar scalar_tensor")
def lower_full(call: Call, *arguments: Any, dtype: Any = None) -> Tensor:
    return call.fill(arguments[-1])


@register_lowering("empty.memory_format empty_like empty_strided empty_permuted")
def lower_empty(call: Call, *_shape_arguments: Any, dtype: Any) -> Tensor:
    # An element that is never written must not look like a valid result.
    return call.fill(math.nan if is_float(call.dtype) else 0)


@register_lowering("arange arange.start arange.start_step")
def lower_arange(call: Call, *arguments: Any, dtype: Any) -> Tensor:
    start = arguments[0] if len(arguments) > 1 else 0
    step = arguments[2] if len(arguments) > 2 else 1
    values = start + step * np.arange(call.shape[0])
    if not is_float(call.dtype) or (values.astype(call.dtype) == values).all():
        return call.builder.add_constant(values.astype(call.dtype))
    # Kernels compute start + step * index, with rounding errors that need a bound.
    working_dtype = get_working_type(call.dtype)
    indices = call.builder.add_constant(np.arange(call.shape[0], dtype=working_dtype))
    return call.promote(ops.add(ops.multiply(indices, float(step)), float(start)))
