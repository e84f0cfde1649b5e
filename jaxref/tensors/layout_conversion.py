"""Converting an array between two layouts, either of which may be blocked."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors.arrays import as_array
from jaxref.tensors.layout import (
    expand_layout,
    layout_permutation,
    list_stored_axes,
    parse_format_tag,
)

ConversionStep: TypeAlias = tuple[Literal["transpose", "reshape", "crop", "pad"], tuple[Any, ...]]
"""An operation, and its axis order, its result's shape, or its ``(before, after)`` pairs."""


def convert_layout(
    x: Any, source: str, target: str, *, extents: Mapping[str, int] | None = None
) -> Any:
    """Rearrange an array from one layout to another. A PyTorch tensor gives a NumPy array.

    ``N`` is the batch, ``C`` the channels, ``I`` and ``O`` a weight's input and output channels,
    and ``X`` the spatial axes, which may also be written as ``W``, ``HW`` or ``DHW``.

    A blocked layout such as ``nChw16c`` has one more axis for each block, and is padded with
    zeros to whole blocks. ``extents`` gives the logical extents of the axes that are blocked in
    ``source``; the others keep their padding.

    >>> convert_layout(np.zeros((1, 5, 7, 3)), "NXC", "NCHW").shape
    (1, 3, 5, 7)
    >>> blocked = convert_layout(np.ones((1, 20, 5, 7)), "NCHW", "nChw16c")
    >>> blocked.shape, convert_layout(blocked, "nChw16c", "NHWC", extents={"C": 20}).shape
    ((1, 2, 5, 7, 16), (1, 5, 7, 20))
    """
    if hasattr(x, "convert_layout"):
        return x.convert_layout(source, target, extents)
    if not hasattr(x, "__array_namespace__"):
        x = np.asarray(as_array(x, "x"))
    for operation, argument in plan_conversion(x.shape, source, target, extents):
        if operation == "crop":
            x = x[tuple(map(slice, argument))]
        else:
            x = getattr(x.__array_namespace__(), operation)(x, argument)
    return x


def plan_conversion(
    shape: tuple[int, ...], source: str, target: str, extents: Mapping[str, int] | None
) -> list[ConversionStep]:
    """Return the steps that convert an array of ``shape``: unblock, transpose, and block."""
    (source_axes, source_blocks), (target_axes, target_blocks) = map(_split_tag, (source, target))
    rank = len(shape) - len(source_blocks)
    if source_blocks and "X" not in source_axes and rank != len(source_axes):
        raise JaxrefError(
            f"layout {source} has {len(source_axes) + len(source_blocks)} axes, one for each"
            f" letter, but the tensor has {len(shape)}"
        )
    order = layout_permutation(source_axes, target_axes, rank)
    steps, logical_shape = _plan_unblocking(shape, source, rank, extents or {})
    steps.append(("transpose", order))
    if target_blocks:
        steps += _plan_blocking(tuple(logical_shape[axis] for axis in order), target)
    return steps


def _split_tag(layout: str) -> tuple[str, list[tuple[str, int]]]:
    """Return the outer axes of a layout, and its blocks."""
    if not any(map(str.isdigit, layout)):
        return layout, []
    _, outer, blocks = parse_format_tag(layout)
    return outer.upper(), blocks


def _index_blocks(layout: str, rank: int) -> tuple[str, list[tuple[int, int]]]:
    """Return a letter for each outer axis of a layout, and its blocks as ``(axis, extent)``."""
    outer, blocks = _split_tag(layout)
    letters = expand_layout(outer, rank)
    return letters, [(letters.index(letter.upper()), extent) for letter, extent in blocks]


def _group_by_axis(stored_axes: list[tuple[int, int]]) -> list[int]:
    """Return the permutation that puts each block after its outer axis."""
    return sorted(range(len(stored_axes)), key=lambda index: stored_axes[index][0])


def _compute_padded_shape(stored_axes: list[tuple[int, int]], rank: int) -> tuple[int, ...]:
    return tuple(math.prod(n for each, n in stored_axes if each == axis) for axis in range(rank))


def _plan_blocking(shape: tuple[int, ...], layout: str) -> list[ConversionStep]:
    rank = len(shape)
    stored_axes = list_stored_axes(shape, range(rank), _index_blocks(layout, rank)[1])
    padded_shape, grouping = _compute_padded_shape(stored_axes, rank), _group_by_axis(stored_axes)
    padding = tuple((0, new - old) for old, new in zip(shape, padded_shape, strict=True))
    steps: list[ConversionStep] = [("pad", padding)] if padded_shape != shape else []
    steps.append(("reshape", tuple(stored_axes[index][1] for index in grouping)))
    return [*steps, ("transpose", tuple(map(grouping.index, range(len(grouping)))))]


def _plan_unblocking(
    shape: tuple[int, ...], layout: str, rank: int, extents: Mapping[str, int]
) -> tuple[list[ConversionStep], tuple[int, ...]]:
    """Return the steps that merge each block into its outer axis, and the resulting shape."""
    letters, blocks = _index_blocks(layout, rank)
    if not isinstance(extents, Mapping) or not all(
        name in set(letters) and isinstance(extent, Integral) and extent >= 0
        for name, extent in extents.items()
    ):
        raise JaxrefError(
            f"extents={extents!r} must map letters of {letters} to extents, as {{'C': 20}} does"
        )
    stored_axes = [*enumerate(shape[:rank]), *blocks]
    padded_shape = _compute_padded_shape(stored_axes, rank)
    logical_shape = tuple(map(extents.get, letters, padded_shape))
    expected = tuple(extent for _, extent in list_stored_axes(logical_shape, range(rank), blocks))
    if expected != tuple(shape):
        raise JaxrefError(
            f"{letters} {list(logical_shape)} has shape {list(expected)} in layout {layout}, but"
            f" the tensor has shape {list(shape)}"
        )
    steps: list[ConversionStep] = []
    if blocks:
        steps += [("transpose", tuple(_group_by_axis(stored_axes))), ("reshape", padded_shape)]
    if logical_shape != padded_shape:
        steps.append(("crop", logical_shape))
    return steps, logical_shape
