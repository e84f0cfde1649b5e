"""Operators that rearrange elements without changing their values."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import (
    Axes,
    CallSpec,
    SplitAxis,
    map_broadcast_axes,
    map_other_axes,
    resolve_axes,
)
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.element_trace import Element, ElementTrace, make_copy_explainer
from jaxref.ops.core.input_constraints import InputConstraints
from jaxref.ops.core.promotion import Promotion
from jaxref.ops.core.record import GradientCall
from jaxref.ops.core.rounding import Operand, Tensor, convert_like, get_common_type, get_index_type
from jaxref.ops.core.subnormals import COPYING, Underflow, UnderflowTrait
from jaxref.ops.core.validation import is_traced, require_convertible
from jaxref.ops.error_bounds.rules import make_movement_rule
from jaxref.tensors import DTypeLike, is_float, is_integer
from jaxref.tensors.layout_conversion import plan_conversion


@operator(category="movement", axis_mapping=map_broadcast_axes)
def identity(x: Tensor) -> Array:
    """Return ``x``.

    >>> identity(jnp.array([1, 2]))
    Array([1, 2], dtype=int32)
    """
    return jnp.asarray(x)


def _build_reshape_gradient(call: GradientCall) -> Tensor:
    return reshape(call.dy, shape=call["x"].shape)


def _map_reshaped_axes(call: CallSpec) -> Iterator[SplitAxis]:
    # Equal parts of two axes hold the same elements if as many indices come before each.
    old_shape, new_shape = call.shapes["x"], call.result_shape
    for source, target in itertools.product(range(len(old_shape)), range(len(new_shape))):
        if {old_shape[source], new_shape[target]}.isdisjoint((0, 1)) and math.prod(
            old_shape[:source]
        ) == math.prod(new_shape[:target]):
            yield SplitAxis({"x": source}, target, shape_attribute="shape")


@operator(
    category="movement",
    axis_mapping=_map_reshaped_axes,
    vjp_rule=_build_reshape_gradient,
)
def reshape(x: Tensor, *, shape: Sequence[int]) -> Array:
    """Give the same elements, in row-major order, a new shape. One extent may be -1.

    >>> reshape(jnp.arange(4), shape=(-1, 4))
    Array([[0, 1, 2, 3]], dtype=int32)
    """
    return jnp.reshape(x, shape)


def _map_transposed_axes(call: CallSpec) -> list[SplitAxis]:
    rank = len(call.result_shape)
    order = call["order"] or range(rank)[::-1]
    return [SplitAxis({"x": source % rank}, target) for target, source in enumerate(order)]


@operator(category="movement", axis_mapping=_map_transposed_axes)
def transpose(x: Tensor, *, order: Sequence[int] | None = None) -> Array:
    """Reorder the axes: result axis ``i`` is ``x``'s axis ``order[i]``. By default, reverse them.

    >>> transpose(jnp.zeros((2, 3, 4)), order=(2, 0, 1)).shape
    (4, 2, 3)
    """
    return jnp.transpose(x, order)


@composite
def convert_layout(
    x: Tensor, source: str, target: str, *, extents: Mapping[str, int] | None = None
) -> Tensor:
    """Rearrange ``x`` from one named layout to another.

    A blocked layout such as ``nChw16c`` has one more axis for each block, and is padded with
    zeros to whole blocks. ``extents`` gives the logical extents of the axes that are blocked in
    ``source``; the others keep their padding.

    >>> convert_layout(jnp.zeros((3, 3, 8, 16)), "XIO", "OIX").shape
    (16, 8, 3, 3)
    >>> blocked = convert_layout(jnp.array([[1, 2, 3]]), "NC", "nC2c")
    >>> blocked.tolist(), convert_layout(blocked, "nC2c", "NC", extents={"C": 3}).tolist()
    ([[[1, 2], [3, 0]]], [[1, 2, 3]])
    """
    for operation, argument in plan_conversion(x.shape, source, target, extents):
        match operation:
            case "transpose":
                x = transpose(x, order=argument)
            case "reshape":
                x = reshape(x, shape=argument)
            case "crop":
                x = strided_slice(x, starts=[0] * x.ndim, stops=argument)
            case "pad":
                x = pad(x, padding=argument)
    return x


@operator(
    category="movement",
    axis_mapping=lambda call: [
        replace(each, shape_attribute="shape") for each in map_broadcast_axes(call)
    ],
)
def broadcast_to(x: Tensor, *, shape: Sequence[int]) -> Array:
    """Repeat along new leading axes and along axes of extent 1.

    >>> broadcast_to(jnp.array([7]), shape=(1, 3))
    Array([[7, 7, 7]], dtype=int32)
    """
    return jnp.broadcast_to(x, shape)


@operator(category="movement")
def tile(x: Tensor, *, multiples: Sequence[int]) -> Array:
    """Repeat the whole tensor along each axis.

    >>> tile(jnp.array([1, 2]), multiples=(2,))
    Array([1, 2, 1, 2], dtype=int32)
    """
    if min(multiples, default=0) < 0:
        raise JaxrefError(f"multiples={multiples} must not be negative")
    return jnp.tile(x, multiples)


@operator(category="movement", axis_mapping=map_other_axes)
def reverse(x: Tensor, *, axis: Axes = None) -> Array:
    """Flip along ``axis``.

    >>> reverse(jnp.array([1, 2, 3]))
    Array([3, 2, 1], dtype=int32)
    """
    return jnp.flip(x, resolve_axes(axis, x.ndim))


@operator(category="movement")
def strided_slice(
    x: Tensor, *, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int] | None = None
) -> Array:
    """Take ``x[start:stop:step]`` on every axis, inside the bounds of ``x``, with steps > 0.

    >>> strided_slice(jnp.arange(6), starts=(1,), stops=(6,), steps=(2,))
    Array([1, 3, 5], dtype=int32)
    """
    return lax.slice(x, starts, stops, steps)


def _build_concatenate_gradient(call: GradientCall) -> tuple[Tensor, ...]:
    """Slice ``dy`` into the gradient of each tensor that was concatenated."""
    dy, [axis] = call.dy, resolve_axes(call["axis"], call.dy.ndim)
    ends = np.cumsum([0, *(x.shape[axis] for x in call["tensors"])]).tolist()
    return tuple(
        strided_slice(
            dy,
            starts=[start * (each == axis) for each in range(dy.ndim)],
            stops=[*dy.shape[:axis], stop, *dy.shape[axis + 1 :]],
        )
        for start, stop in itertools.pairwise(ends)
    )


@operator(
    category="movement",
    error=make_movement_rule("tensors"),
    axis_mapping=map_other_axes,
    input_constraints=InputConstraints(copied=("tensors",)),
    explain_element=make_copy_explainer("tensors"),
    vjp_rule=_build_concatenate_gradient,
)
def concatenate(tensors: Sequence[Tensor], *, axis: int = 0) -> Array:
    """Concatenate tensors of one type along ``axis``.

    >>> concatenate([jnp.array([1]), jnp.array([2, 3])])
    Array([1, 2, 3], dtype=int32)
    """
    return lax.concatenate(tensors, resolve_axes(axis, np.ndim(tensors[0]))[0])


def _pad_with_copies(x: Tensor, padding: Sequence[Sequence[int]], mode: str) -> Array:
    for axis, pair in enumerate(padding):
        # jnp.pad rejects reflection with a symbolic extent, even on an axis that it does not pad.
        if jax.export.is_symbolic_dim(x.shape[axis]) and not any(pair):
            other_pairs = (*padding[:axis], *padding[axis + 1 :])
            pad_slice = partial(_pad_with_copies, padding=other_pairs, mode=mode)
            return jax.vmap(pad_slice, axis, axis)(x)
    return jnp.pad(x, padding, mode)


def _check_fill(arguments: Arguments) -> None:
    fill, mode = arguments["fill"], arguments["mode"]
    require_convertible("fill", fill, arguments["x"].dtype)
    if mode != "constant" and isinstance(fill, int | float) and fill:
        raise JaxrefError(f"fill={fill} has no effect with mode={mode!r}")


@operator(
    category="movement",
    error=make_movement_rule("x", "fill"),
    check=_check_fill,
    promotion=Promotion(("x", "fill"), to_first=True),
    input_constraints=InputConstraints(copied=("x", "fill")),
    explain_element=make_copy_explainer("x", "fill"),
    underflow=Underflow(UnderflowTrait.COPIES_BITS),
)
def pad(
    x: Tensor,
    fill: Operand = 0,
    *,
    padding: Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Array:
    """Add ``(before, after)`` elements on each axis: ``fill``, or copies as in ``numpy.pad``.

    >>> pad(jnp.array([1, 2]), 9, padding=[(1, 2)])
    Array([9, 1, 2, 9, 9], dtype=int32)
    """
    if len(padding) != x.ndim or any(len(pair) != 2 for pair in padding):
        raise JaxrefError(f"padding={padding} needs a pair for each of {x.ndim} axes")
    if mode != "constant":
        return _pad_with_copies(x, padding, mode)
    config = [(before, after, 0) for before, after in padding]
    fill_value = convert_like(fill, x).reshape(())
    if not is_traced(fill) or not is_float(fill_value.dtype):
        return lax.pad(x, fill_value, config)
    # The gradient of lax.pad for its fill is a difference of two sums, which cancels, and it
    # fails unless x is differentiated too.
    is_interior = lax.pad(jnp.ones_like(x, bool), False, config)
    return jnp.where(is_interior, lax.pad(x, jnp.zeros_like(fill_value), config), fill_value)


def _map_position_axes(call: CallSpec) -> list[SplitAxis]:
    [resolved_axis] = resolve_axes(call["axis"], len(call.result_shape))
    return [
        SplitAxis({"x": axis}, axis, offset_operand="start" if axis == resolved_axis else None)
        for axis in range(len(call.result_shape))
    ]


def _explain_position(element: Element) -> ElementTrace:
    index, start = element.index[element["axis"]], element.get_value(element["start"])
    return ElementTrace((f"index {index} on axis {element['axis']}" + f" + {start}" * bool(start),))


@operator(
    error=lambda context: context.consulted.add("x"),
    axis_mapping=_map_position_axes,
    explain_element=_explain_position,
    underflow=COPYING,
)
def positions(x: Tensor, start: Operand = 0, *, axis: int, dtype: DTypeLike = "int32") -> Array:
    """Iota: each element is ``start`` plus its own index along ``axis``. ``x`` gives the shape.

    >>> positions(jnp.zeros((1, 3)), axis=1)
    Array([[0, 1, 2]], dtype=int32)
    """
    resolved_axis = resolve_axes(axis, x.ndim)[0]
    if np.ndim(start) or not is_integer(get_common_type(start)):
        raise JaxrefError(f"start must be one integer; got {start!r}")
    dtype = get_index_type(dtype, x.shape[resolved_axis] + (start if isinstance(start, int) else 0))
    return lax.broadcasted_iota(dtype, x.shape, resolved_axis) + jnp.asarray(start, dtype)
