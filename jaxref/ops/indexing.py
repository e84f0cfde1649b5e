"""Operators that gather or scatter elements at the indices in a tensor."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import CallSpec, SplitAxis, resolve_axes
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.element_trace import make_copy_explainer
from jaxref.ops.core.guards import fence
from jaxref.ops.core.input_constraints import ConstraintContext, InputConstraints, ValueConstraint
from jaxref.ops.core.promotion import Promotion
from jaxref.ops.core.rounding import (
    Tensor,
    as_working,
    convert_like,
    get_common_type,
    require_available,
    round_to,
    saturate,
)
from jaxref.ops.core.subnormals import SUMMING
from jaxref.ops.core.validation import require_convertible, require_range
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    compute_sum_variance,
)
from jaxref.ops.error_bounds.rules import as_float64, make_movement_rule
from jaxref.tensors import is_integer

_SCATTER_PROMOTION = Promotion(("x", "updates"), to_first=True)


def _check_indices(arguments: Arguments) -> None:
    x, indices = arguments["x"], arguments["indices"]
    if not is_integer(dtype := get_common_type(indices)):
        raise JaxrefError(f"indices must be integers, not {dtype.name}")
    extent = x.shape[resolve_axes(arguments["axis"], x.ndim)[0]]
    if not jax.export.is_symbolic_dim(extent):
        require_range("an index", indices, -extent, extent - 1)
    if "updates" in arguments:
        require_convertible("an update", arguments["updates"], x.dtype)


def _widen_indices(indices: Tensor, x: Tensor) -> Array:
    """Return indices in a type in which adding an extent to a negative one cannot overflow."""
    is_long = any(not jax.export.is_symbolic_dim(n) and n >= 2**31 for n in x.shape)
    dtype = np.dtype(np.int64 if is_long else np.int32)
    return saturate(as_working(indices, get_common_type(indices)), require_available(dtype))


def _constrain_indices(context: ConstraintContext, distinct: bool = False) -> ValueConstraint:
    return ValueConstraint(span=(0, context["x"].shape[context["axis"]] - 1), distinct=distinct)


_GATHER_CONSTRAINTS = InputConstraints({"indices": _constrain_indices}, copied=("x",))


def _map_gathered_axes(call: CallSpec) -> list[SplitAxis]:
    rank, batch_axes = len(call.shapes["x"]), call["batch_axes"]
    [axis] = resolve_axes(call["axis"], rank)
    operand_axes = [
        *({"x": each, "indices": each} for each in range(batch_axes)),
        *({"x": each} for each in range(batch_axes, axis)),
        *({"indices": batch_axes + each} for each in range(len(call.result_shape) - rank + 1)),
        *({"x": each} for each in range(axis + 1, rank)),
    ]
    return [SplitAxis(x, i) for i, x in enumerate(operand_axes) if x.keys() <= call.shapes.keys()]


@operator(
    category="movement",
    check=_check_indices,
    axis_mapping=_map_gathered_axes,
    input_constraints=_GATHER_CONSTRAINTS,
)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_axes: int = 0) -> Array:
    """Select slices along ``axis``, as ``numpy.take`` does.

    The first ``batch_axes`` axes of ``x`` and ``indices`` are paired up. An index that is out of
    range is an error; under ``jax.jit``, which cannot raise, it gives NaN or an extreme integer.

    >>> gather(jnp.array([10, 20, 30]), jnp.array([2, 0, -1]))
    Array([30, 10, 30], dtype=int32)
    """
    inner_axis = resolve_axes(axis, x.ndim)[0] - batch_axes
    if batch_axes < 0 or inner_axis < 0:
        raise JaxrefError(
            f"batch_axes={batch_axes} must lie in 0..{inner_axis + batch_axes}, the axis"
        )

    def take_slices(x: Tensor, indices: Tensor) -> Array:
        return jnp.take(x, indices, inner_axis, mode="fill")

    for _ in range(batch_axes):
        take_slices = jax.vmap(take_slices)
    return take_slices(x, _widen_indices(indices, x))


@operator(category="movement", check=_check_indices, input_constraints=_GATHER_CONSTRAINTS)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Array:
    """Select one element for each index, as ``numpy.take_along_axis`` does.

    >>> gather_elements(jnp.array([[1, 2], [3, 4]]), jnp.array([[1], [0]]), axis=1).ravel()
    Array([2, 3], dtype=int32)
    """
    return jnp.take_along_axis(x, _widen_indices(indices, x), axis, mode="fill")


def _get_scatter_index(x: Tensor, indices: Tensor, axis: int) -> tuple[Array, ...]:
    """Return the index tuple of ``numpy.put_along_axis``, which broadcasts on the other axes."""
    resolved_axis, index = resolve_axes(axis, x.ndim)[0], list(jnp.ix_(*map(jnp.arange, x.shape)))
    if indices.ndim != x.ndim or any(
        indices.shape[each] not in (1, x.shape[each]) and x.shape[each] != 1
        for each in range(x.ndim)
        if each != resolved_axis
    ):
        raise JaxrefError(
            f"indices {list(indices.shape)} must broadcast against x {list(x.shape)} on every axis"
            f" but axis={axis}"
        )
    index[resolved_axis] = _widen_indices(indices, x)
    return tuple(index)


@operator(
    category="movement",
    error=make_movement_rule("x", "updates"),
    check=_check_indices,
    promotion=_SCATTER_PROMOTION,
    input_constraints=InputConstraints(
        {"indices": partial(_constrain_indices, distinct=True)}, copied=("x", "updates")
    ),
    explain_element=make_copy_explainer("x", "updates"),
)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0) -> Array:
    """Replace elements, as ``numpy.put_along_axis`` does.

    Of repeated indices the last is written on a CPU, and ``check`` requires the same of a kernel.

    >>> scatter_elements(jnp.array([1, 2, 3]), jnp.array([2]), jnp.array([9]))
    Array([1, 2, 9], dtype=int32)
    """
    selection = jnp.asarray(x).at[_get_scatter_index(x, indices, axis)]
    return selection.set(convert_like(updates, x), mode="drop")


def _bound_scatter_reduce(context: ErrorContext) -> ErrorBound | None:
    x, updates = as_float64(context["x"]), as_float64(context["updates"])
    errors = [context.error("x"), context.error("updates")]
    has_error = any(error is not None for error in errors)
    x_error, update_error = (
        error or ErrorBound.within(jnp.zeros_like(each))
        for error, each in zip(errors, (x, updates), strict=True)
    )

    def scatter_values(x: Array, updates: Array, reduction: str = "add") -> Array:
        return context.apply(x=x, updates=updates, reduction=reduction)

    if context["reduction"] in ("max", "min"):
        variance = scatter_values(x_error.variance, update_error.variance, "max")
        return (
            ErrorBound(variance, scatter_values(x_error.bound, update_error.bound, "max"))
            if has_error
            else None
        )
    if not has_error and not context.sum_eps:
        return None
    count, value = (
        scatter_values(jnp.zeros_like(x), jnp.ones_like(updates)),
        as_float64(context.value),
    )
    if context["reduction"] == "add":
        squares, inherited = (
            scatter_values(x**2, updates**2),
            scatter_values(x_error.variance, update_error.variance),
        )
        variance = compute_sum_variance(value, squares, count, context.sum_eps, inherited)
    else:
        # As in reduce_product, each multiplication's error is uniform within an epsilon.
        relative_variances = [
            jnp.where(error.variance > 0, error.variance / each**2, 0)
            for error, each in ((x_error, x), (update_error, updates))
        ]
        variance = (
            count * context.sum_eps**2 / 3
            + scatter_values(relative_variances[0], relative_variances[1])
        ) * value**2
    return add_rounding_error(
        context, ErrorBound.normal(jnp.where(count > 0, variance, x_error.variance))
    )


@operator(
    category="reduction",
    error=_bound_scatter_reduce,
    check=_check_indices,
    promotion=_SCATTER_PROMOTION,
    input_constraints=InputConstraints({"indices": _constrain_indices}),
    underflow=SUMMING,
)
def scatter_reduce(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["add", "multiply", "max", "min"] = "add",
) -> Array:
    """Combine each update with the element that ``scatter_elements`` would replace by it.

    >>> scatter_reduce(jnp.array([1, 2, 3]), jnp.array([2, 2]), jnp.array([10, 20]))
    Array([ 1,  2, 33], dtype=int32)
    """
    selection = fence(as_working(x, x.dtype)).at[_get_scatter_index(x, indices, axis)]
    updates = as_working(convert_like(updates, x), x.dtype)
    return round_to(getattr(selection, reduction)(updates, mode="drop"), x.dtype)
