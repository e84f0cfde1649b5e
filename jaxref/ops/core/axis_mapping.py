"""The axes along which a call can be split into smaller calls of the same operator.

An operator's ``axis_mapping`` lists them. It may leave any out: the call is then not split there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from jaxref.errors import JaxrefError
from jaxref.tensors import expand_layout, is_float

Axes: TypeAlias = int | Sequence[int] | None
"""One axis, several, or None for all. Negative ones count from the end."""

Merge = Literal["sum", "mean", "max", "min"]


def resolve_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    """Return ``axis`` as sorted, non-negative axes of a tensor of this rank."""
    listed = range(rank) if axis is None else (axis,) if isinstance(axis, int) else axis
    axes = {each % rank for each in listed if -rank <= each < rank}
    if len(axes) != len(listed):
        raise JaxrefError(f"axis={axis} must name distinct axes of a tensor of rank {rank}")
    return tuple(sorted(axes))


@dataclass(frozen=True)
class CallSpec:
    """A call without its values. A tensor argument is anything that has a shape and a dtype."""

    arguments: Mapping[str, Any]
    result_shape: tuple[int, ...]
    """The shape of the first result."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor argument; for a sequence of tensors, that of the first."""
        firsts = {
            name: x[0] if isinstance(x, tuple) and x else x for name, x in self.arguments.items()
        }
        return {name: tuple(x.shape) for name, x in firsts.items() if hasattr(x, "dtype")}


@dataclass(frozen=True)
class SplitAxis:
    """One way to split a call: slicing ``operand_axes`` gives a slice, or a part, of each result.

    The operands that are not listed are read whole.
    """

    operand_axes: Mapping[str, int]
    result_axis: int | None
    """The axis of every result that follows the slices, or None if the call reduces them."""
    merge: Merge | None = None
    """For a reduced axis, how the results of the slices combine into the whole one."""
    shape_attribute: str | None = None
    """An attribute that holds the result's shape, and so differs for a slice."""
    offset_operand: str | None = None
    """An integer operand to which the index of a slice's first element must be added."""
    is_ordered: bool = True
    """Whether ``use_summation_order`` applies to a summed axis. A replay then keeps it whole."""


AxisMapping: TypeAlias = Callable[[CallSpec], Iterable[SplitAxis]]


def get_broadcast_axes(
    call: CallSpec, axis: int, operands: Iterable[str] | None = None
) -> dict[str, int]:
    """Return the axis of each operand that broadcasting aligns with a result axis, if it varies."""
    shapes, from_end = call.shapes, axis - len(call.result_shape)
    return {
        name: len(shapes[name]) + from_end
        for name in (shapes if operands is None else shapes.keys() & operands)
        if len(shapes[name]) >= -from_end and shapes[name][from_end] != 1
    }


def map_no_axes(_call: CallSpec) -> list[SplitAxis]:
    """Declare no split, which is slow on large tensors and correct for any operator."""
    return []


def map_broadcast_axes(call: CallSpec) -> list[SplitAxis]:
    """Map every axis of an elementwise operator."""
    return [SplitAxis(get_broadcast_axes(call, x), x) for x in range(len(call.result_shape))]


def map_other_axes(call: CallSpec) -> list[SplitAxis]:
    """Map the axes other than ``axis``, for an operator that keeps its operands' rank."""
    mixed = resolve_axes(call["axis"], len(call.result_shape))
    return [each for each in map_broadcast_axes(call) if each.result_axis not in mixed]


def make_reduction_mapping(merge: Merge | None = None) -> AxisMapping:
    """Return the mapping of a reduction of ``x`` over ``axis``, with ``keepdims``."""

    def map_axes(call: CallSpec) -> list[SplitAxis]:
        rank = len(call.shapes["x"])
        reduced = resolve_axes(call["axis"], rank)
        kept = [axis for axis in range(rank) if axis not in reduced]
        # The merges propagate NaN, and an integer sum wraps before it is divided.
        is_mergeable = merge is not None and call.arguments.get("nan") != "ignore"
        is_mergeable &= merge != "mean" or is_float(call["x"].dtype)
        return [
            *(SplitAxis({"x": x}, x if call["keepdims"] else i) for i, x in enumerate(kept)),
            *(SplitAxis({"x": axis}, None, merge) for axis in reduced if is_mergeable),
        ]

    return map_axes


def make_window_mapping(letters: str) -> AxisMapping:
    """Return the mapping of a sliding window over ``x`` that keeps the axes ``letters`` apart."""

    def map_axes(call: CallSpec) -> list[SplitAxis]:
        layout = expand_layout(call["data_format"], len(call.result_shape))
        return [SplitAxis({"x": axis}, axis) for axis, x in enumerate(layout) if x in letters]

    return map_axes


def make_quantization_mapping(*broadcast_operands: str) -> AxisMapping:
    """Return the mapping of an operator on ``x`` whose other operands lie along ``axis``.

    The ``broadcast_operands`` broadcast against ``x`` instead.
    """

    def map_axes(call: CallSpec) -> list[SplitAxis]:
        rank, channel = len(call.result_shape), call.arguments.get("axis")
        return [
            SplitAxis(get_broadcast_axes(call, axis, ("x", *broadcast_operands)), axis)
            for axis in range(rank)
            if call.arguments.get("group") is None and (channel is None or channel % rank != axis)
        ]

    return map_axes
