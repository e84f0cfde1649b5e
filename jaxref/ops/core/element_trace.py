"""The arithmetic of one element, in Python numbers: the explainers that operators share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxref.ops.core.axis_mapping import SplitAxis, resolve_axes
from jaxref.tensors import layout_permutation

Index: TypeAlias = tuple[int, ...]

_MAX_LISTED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class ElementTrace:
    """A table of terms, if there are any, and the lines that lead from it to the result."""

    lines: tuple[str, ...]
    columns: tuple[str, ...] = ()
    rows: tuple[tuple[Any, ...], ...] = ()
    origins: tuple[tuple[str, Index], ...] = ()
    """The single elements from which the result comes: an operand's name, and the index in it.

    The index into a sequence of tensors starts with the tensor's index in the sequence.
    """


@dataclass(frozen=True)
class Element:
    """One element of an operator's result, with the call's tensors as NumPy arrays."""

    operator_name: str
    operands: tuple[str, ...]
    arguments: Mapping[str, Any]
    index: Index
    result: np.ndarray
    result_index: int
    split_axes: Sequence[SplitAxis]
    recompute: Callable[..., Any]
    """Run the operator again, with the arguments that the keywords change."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get_value(self, operand: Any) -> Any:
        """Return the element of an array or number that broadcasts to this one."""
        return np.broadcast_to(operand, self.result.shape)[self.index].item()

    @property
    def channels_last(self) -> Index:
        """The index in NXC order."""
        order = layout_permutation(self["data_format"], "NXC", len(self.index))
        return tuple(self.index[axis] for axis in order)


Explainer: TypeAlias = Callable[[Element], ElementTrace]


def format_number(value: Any) -> str:
    """Return a float with ten significant digits, and an integer in full."""
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_difference(value: Any, zero_point: Any) -> str:
    """Return ``(value - zero_point)``, or ``value`` alone if the zero point is 0."""
    if not zero_point:
        return format_number(value)
    sign = "+" if zero_point < 0 else "-"
    return f"({format_number(value)} {sign} {format_number(abs(zero_point))})"


def explain_from_slices(element: Element) -> ElementTrace:
    """List the slice of each operand that ``axis_mapping`` leaves. It suits any operator."""
    arguments, rows = [], list[tuple[Any, ...]]()
    for name in element.operands:
        for x in jax.tree.leaves(element[name]):
            fixed = {
                split.operand_axes[name]: element.index[split.result_axis]
                for split in element.split_axes
                if name in split.operand_axes and split.result_axis is not None
            }
            axes = range(np.ndim(x))
            part = np.asarray(x)[tuple(fixed.get(axis, slice(None)) for axis in axes)]
            label = ", ".join(str(fixed.get(axis, ":")) for axis in axes)
            arguments.append(f"{name}[{label}]" if axes else format_number(part.item()))
            values = part.ravel()[:_MAX_LISTED_ELEMENTS].tolist() if axes else []
            rows += [(name, *pair) for pair in enumerate(values)]
    line = f"{element.operator_name}({', '.join(arguments)})"
    return ElementTrace((line,), ("operand", "position", "value"), tuple(rows))


def explain_elementwise(element: Element) -> ElementTrace:
    """Write the call on the operands' elements at this index."""
    present = [name for name in element.operands if element[name] is not None]
    origins = []
    for name in present:
        shape = np.shape(element[name])
        aligned = zip(element.index[len(element.index) - len(shape) :], shape, strict=True)
        origins.append((name, tuple(min(index, extent - 1) for index, extent in aligned)))
    values = ", ".join(format_number(element.get_value(element[name])) for name in present)
    return ElementTrace((f"{element.operator_name}({values})",), origins=tuple(origins))


def make_copy_explainer(*operands: str) -> Explainer:
    """Return the explainer of an operator that copies the elements of ``operands``."""

    def explain_copy(element: Element) -> ElementTrace:
        # Running the operator on consecutive numbers shows which element it copies.
        numbered, starts, count = {}, [], 0
        for name in operands:
            tensors, structure = jax.tree.flatten(element[name])
            is_sequence = isinstance(element[name], tuple)
            for item, shape in enumerate(map(np.shape, tensors)):
                starts.append((count, name, (item,) * is_sequence, shape))
                tensors[item] = np.arange(count, count := count + math.prod(shape)).reshape(shape)
            numbered[name] = jax.tree.unflatten(structure, tensors)
        number = np.asarray(element.recompute(**numbered))[element.index]
        start, name, prefix, shape = [each for each in starts if each[0] <= number][-1]
        index = tuple(map(int, np.unravel_index(number - start, shape)))
        label = "" if name == "x" else name + "".join(f"[{each}]" for each in prefix)
        label += str(list(index)) if index or not label else ""
        return ElementTrace((f"copied from {label}",), origins=((name, (*prefix, *index)),))

    return explain_copy


def get_row(element: Element) -> np.ndarray:
    """Return the elements of ``x``, along ``axis``, that take part in this one."""
    x = element["x"]
    axes = resolve_axes(element["axis"], x.ndim)
    kept = iter(
        element.index
        if element.result.ndim < x.ndim
        else [index for axis, index in enumerate(element.index) if axis not in axes]
    )
    return x[tuple(slice(None) if axis in axes else next(kept) for axis in range(x.ndim))].ravel()


def explain_row(element: Element, *lines: str) -> ElementTrace:
    """List the row of ``x`` along ``axis``, followed by ``lines``."""
    row = get_row(element)
    heading = f"{element.operator_name} over {row.size} elements"
    return ElementTrace((heading, *lines), ("position", "x"), tuple(enumerate(row.tolist())))


def explain_products(
    element: Element, terms: list[tuple[Any, ...]], zero_points: tuple[Any, Any], bias: Any
) -> ElementTrace:
    """Write a sum of products. Each of ``terms`` ends in the two factors."""
    x_zero, w_zero = zero_points
    rows = [(*term, (term[-2] - x_zero) * (term[-1] - w_zero)) for term in terms]
    total = sum(row[-1] for row in rows)
    formula = f"product = {format_difference('x', x_zero)} * {format_difference('w', w_zero)}"
    lines = [formula] * any(zero_points)
    lines.append(f"accumulator = sum of {len(rows)} products = {format_number(total)}")
    if bias:
        lines.append(f"+ bias {format_number(bias)} = {format_number(total + bias)}")
    if hardware := element["hardware"]:
        truncated = format_number(element.get_value(element.result))
        lines.append(f"as the {hardware} tensor core truncates it = {truncated}")
    columns = ("input at", "channel", "x", "w", "product")[-len(rows[0]) :] if rows else ()
    return ElementTrace(tuple(lines), columns, tuple(rows))
