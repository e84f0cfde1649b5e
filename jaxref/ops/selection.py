"""Selecting the largest or smallest elements along an axis."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.axis_mapping import map_other_axes, resolve_axes
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import Element, ElementTrace, explain_row, get_row
from jaxref.ops.core.input_constraints import COPIES_X
from jaxref.ops.core.record import GradientCall
from jaxref.ops.core.rounding import Tensor, as_working, get_index_type
from jaxref.ops.error_bounds.model import ErrorBound, ErrorContext, round_error_to_lsb
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.ops.indexing import scatter_elements
from jaxref.ops.logic import select
from jaxref.tensors import DTypeLike


def _sort_indices(x: Tensor, axis: int, largest: bool) -> Array:
    return jnp.argsort(as_working(x, x.dtype), axis, stable=True, descending=largest)


def _take_last_axis(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, -1, mode="clip")


class _Rows:
    """A call with its axis moved last, and keys that are larger for elements selected earlier."""

    def __init__(self, context: ErrorContext) -> None:
        self.axis, self.largest, error = context["axis"], context["largest"], context.error("x")
        self.x = self.move_last(context["x"])
        self.order = _sort_indices(self.x, -1, self.largest)
        self.ranks = jnp.argsort(self.order, -1)
        if error is None:
            # Counting the distinct values tells apart the integers that float64 does not.
            ordered = _take_last_axis(self.x, self.order)
            previous = jnp.roll(ordered, 1, -1)
            is_new = (ordered != previous) & ~(jnp.isnan(ordered) & jnp.isnan(previous))
            self.keys = -as_float64(_take_last_axis(jnp.cumsum(is_new, -1), self.ranks))
            error = ErrorBound.within(jnp.zeros(()))
        else:
            self.keys = jnp.where(jnp.isnan(self.x), np.inf, as_float64(self.x)) * (
                1 if self.largest else -1
            )
        self.variance, self.radius = (
            self.move_last(jnp.broadcast_to(x, context["x"].shape))
            for x in (error.variance, error.bound)
        )
        is_bounded = self.radius < np.inf
        self.lower = jnp.where(is_bounded, self.keys - self.radius, -np.inf)
        self.upper = jnp.where(is_bounded, self.keys + self.radius, np.inf)
        self.actual_values, self.actual_indices = (
            self.move_last(jnp.full(context.value.shape, np.nan) if x is None else x)
            for x in context.actual_results
        )
        self.has_indices = ~jnp.isnan(self.actual_indices).any(-1, keepdims=True)

    def move_last(self, x: Array) -> Array:
        return jnp.moveaxis(x, self.axis, -1)

    def move_back(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, self.axis)

    def is_valid(self, indices: Array, is_sorted: bool) -> Array:
        """Tell, for each row, whether some values within the bounds of x give these indices."""
        is_selected = jnp.put_along_axis(
            jnp.zeros(self.x.shape, bool), indices, True, -1, inplace=False, mode="drop"
        )
        is_distinct = is_selected.sum(-1, keepdims=True) == indices.shape[-1]
        upper = _take_last_axis(self.upper, indices)
        best_omitted = jnp.where(is_selected, -np.inf, self.lower).max(
            -1, keepdims=True, initial=-np.inf
        )
        is_feasible = (indices >= 0) & (upper >= best_omitted)
        if is_sorted:
            is_feasible &= lax.cummin(upper, upper.ndim - 1) >= _take_last_axis(self.lower, indices)
        return is_distinct & is_feasible.all(-1, keepdims=True)


def _select_reference(context: ErrorContext) -> tuple[Array, Array]:
    """Take the device's indices where they are valid, or else the order of its values."""
    rows = _Rows(context)
    indices = rows.order[..., : context["k"]]
    if not context["sorted"]:
        indices = _take_last_axis(
            indices, jnp.argsort(_sort_indices(rows.actual_values, -1, rows.largest), -1)
        )
    actual = jnp.nan_to_num(rows.actual_indices).astype(indices.dtype)
    indices = jnp.where(
        rows.has_indices & rows.is_valid(actual, context["sorted"]), actual, indices
    )
    return rows.move_back(_take_last_axis(rows.x, indices)), rows.move_back(indices).astype(
        context.dtypes[1]
    )


def _bound_top_k(context: ErrorContext) -> tuple[ErrorBound | None, ErrorBound]:
    rows = _Rows(context)
    values, indices = map(rows.move_last, context.results)
    ranks = _take_last_axis(rows.ranks, indices)
    # Without the device's indices, a value is that of any element that can take its rank.
    lower, upper = (_take_last_axis(-jnp.sort(-x, -1), ranks) for x in (rows.lower, rows.upper))
    keys, last_axis = _take_last_axis(rows.keys, indices), values.ndim - 1
    radius = jnp.nan_to_num(jnp.maximum(upper - keys, keys - lower), posinf=np.inf)
    variance = jnp.minimum(rows.variance.max(-1, keepdims=True, initial=0), jnp.square(radius))
    earlier = lax.cummin(_take_last_axis(rows.lower, rows.order), last_axis)
    later = lax.cummax(_take_last_axis(rows.upper, rows.order), last_axis, reverse=True)
    may_swap, padding = earlier[..., :-1] <= later[..., 1:], [(0, 0)] * last_axis
    is_tied = _take_last_axis(
        jnp.pad(may_swap, [*padding, (1, 0)]) | jnp.pad(may_swap, [*padding, (0, 1)]), ranks
    )
    is_any_order = not context["sorted"] and context["k"] > 1
    if is_any_order:
        is_unknown = (jnp.isnan(rows.actual_values) & ~jnp.isnan(values)).any(-1, keepdims=True)
        spread = jnp.ptp(as_float64(values), -1, keepdims=True) + radius.max(-1, keepdims=True)
        radius = jnp.where(is_unknown, spread, radius)
        variance = jnp.where(is_unknown, jnp.square(spread), variance)
    value_error = ErrorBound(
        rows.move_back(
            jnp.where(rows.has_indices, _take_last_axis(rows.variance, indices), variance)
        ),
        rows.move_back(jnp.where(rows.has_indices, _take_last_axis(rows.radius, indices), radius)),
    )
    index_radius = as_float64((is_tied | is_any_order) & ~rows.has_indices) * (rows.x.shape[-1] - 1)
    index_error = round_error_to_lsb(ErrorBound.within(rows.move_back(index_radius)))
    return value_error if context.errors or is_any_order else None, index_error


def _explain_selection(element: Element) -> ElementTrace:
    axis, rank = element["axis"] % len(element.index), element.index[element["axis"]]
    row = get_row(element)
    indices = top_k(row, k=rank + 1, largest=element["largest"])[1]
    index = int(np.asarray(indices)[rank])
    order = "largest" if element["largest"] else "smallest"
    lines = [f"number {rank + 1} from the {order} is at index {index}"]
    if not element["sorted"] or (row == row[index]).sum() > 1:
        lines.append("another choice is valid too, and then replaces this one as the reference")
    trace = explain_row(element, *lines)
    origin = (*element.index[:axis], index, *element.index[axis + 1 :])
    return replace(trace, origins=(("x", origin),))


def _build_gradient(call: GradientCall) -> Tensor:
    zeros, indices = select(False, call["x"], 0), top_k(**call.arguments)[1]
    return scatter_elements(zeros, indices, call.dy[0], axis=call["axis"])


@operator(
    category="selection",
    error=_bound_top_k,
    reads_actual=True,
    select_reference=_select_reference,
    axis_mapping=map_other_axes,
    input_constraints=COPIES_X,
    explain_element=_explain_selection,
    vjp_rule=_build_gradient,
)
def top_k(
    x: Tensor,
    *,
    k: int,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    index_dtype: DTypeLike = "int32",
) -> tuple[Array, Array]:
    """Return the ``k`` largest (or smallest) elements along ``axis``, and their indices.

    NaN is the largest value. The results are in order, with the first of equal elements first. A
    check against the derived bounds accepts any choice among equal elements and, with
    ``sorted=False``, any order. Unless the device gives its indices, what depends on that choice
    is inconclusive.

    >>> top_k(jnp.array([2.0, 9.0, 2.0, 1.0]), k=2)
    (Array([9., 2.], dtype=float32), Array([1, 0], dtype=int32))
    """
    [axis] = resolve_axes(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise JaxrefError(f"k={k} is out of range for an axis of {x.shape[axis]} elements")
    indices = lax.slice_in_dim(_sort_indices(x, axis, largest), 0, k, axis=axis)
    return jnp.take_along_axis(x, indices, axis), indices.astype(
        get_index_type(index_dtype, x.shape[axis])
    )
