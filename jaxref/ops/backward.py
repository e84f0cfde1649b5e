"""Backward operators: the gradients of the forward ones, with error rules of their own.

They are ``jax.vjp`` of the forward operator, unless its record has a ``vjp_rule``.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.axis_mapping import CallSpec, Merge, SplitAxis, map_broadcast_axes
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.element_trace import (
    Element,
    ElementTrace,
    explain_elementwise,
    explain_from_slices,
)
from jaxref.ops.core.record import OPERATORS, GradientCall
from jaxref.ops.core.rounding import (
    F64,
    Operand,
    Tensor,
    as_working,
    get_working_type,
    is_tensor,
    round_to,
)
from jaxref.ops.core.subnormals import Underflow, UnderflowTrait
from jaxref.ops.error_bounds.gradients import ForwardCall
from jaxref.ops.error_bounds.model import ErrorBound, ErrorContext
from jaxref.ops.error_bounds.subgradients import select_subgradient
from jaxref.ops.movement import reshape
from jaxref.ops.quantization import cast
from jaxref.ops.reduction import reduce_sum
from jaxref.tensors import DTypeLike, is_float

OperandT = TypeVar("OperandT", bound=Operand)

_SLOTS = ("first", "second", "third")


def _get_forward_call(arguments: Arguments) -> ForwardCall:
    slots = dict(zip(arguments["operands"], _SLOTS, strict=False))
    forward = dict(arguments["settings"]) | {name: arguments[x] for name, x in slots.items()}
    return ForwardCall(OPERATORS[arguments["of"]].function, forward, arguments["wrt"], slots)


def _bound_nearest_gradient(context: ErrorContext) -> tuple[Array, ErrorBound | None]:
    """Return the reference that is nearest to the device's result, and its error."""
    record, forward = OPERATORS[context["of"]], _get_forward_call(context.arguments)
    assert record.gradient_error is not None
    if record.subgradients is None:
        return context.value, record.gradient_error(context, forward)
    context = replace(context, results=[context.apply()])
    error = record.gradient_error(context, forward)
    return select_subgradient(context, forward, error, record.subgradients)


def _select_reference(context: ErrorContext) -> Sequence[Array]:
    has_kinks = OPERATORS[context["of"]].subgradients is not None
    return [_bound_nearest_gradient(context)[0]] if has_kinks else context.results


def _map_pullback_axes(call: CallSpec) -> list[SplitAxis]:
    """Transpose the forward operator's mapping: its broadcast axes are summed over here."""
    record, forward = OPERATORS[call["of"]], _get_forward_call(call.arguments)
    if record.is_elementwise:
        return map_broadcast_axes(call)
    splits = []
    for split in record.axis_mapping(CallSpec(forward.arguments, call.shapes["dy"])):
        # An offset or a shape would have to change inside ``settings``.
        if split.merge in (None, "sum") and not (split.shape_attribute or split.offset_operand):
            axes = {forward.slots[name]: axis for name, axis in split.operand_axes.items()}
            axes |= {} if split.result_axis is None else {"dy": split.result_axis}
            primal_axis = split.operand_axes.get(forward.wrt)
            merge: Merge | None = "sum" if primal_axis is None else None
            # jax.vjp chooses the order of the sums that it introduces.
            splits.append(SplitAxis(axes, primal_axis, merge, is_ordered=False))
    return splits


def _explain_pullback(element: Element) -> ElementTrace:
    is_elementwise = OPERATORS[element["of"]].is_elementwise
    trace = (explain_elementwise if is_elementwise else explain_from_slices)(element)
    heading = f"the gradient of {element['of']} for {element['wrt']}"
    return ElementTrace((heading, *trace.lines), trace.columns, trace.rows, trace.origins)


@operator(
    error=lambda context: _bound_nearest_gradient(context)[1],
    reads_actual=True,
    select_reference=_select_reference,
    axis_mapping=_map_pullback_axes,
    explain_element=_explain_pullback,
    underflow=Underflow(
        UnderflowTrait.SINGULAR_AT_ZERO | UnderflowTrait.PROPAGATING, ("dy", "first", "second")
    ),
)
def pullback(
    dy: Tensor,
    first: Tensor,
    second: Tensor | None = None,
    third: Tensor | None = None,
    *,
    of: str,
    wrt: str,
    operands: Sequence[str],
    settings: Sequence[Sequence[Any]],
    dtype: DTypeLike,
) -> Array:
    """Apply ``jax.vjp`` to the operator ``of``, for its operand ``wrt``. Call it through ``vjp``.

    ``operands`` names the forward operands given here, and ``settings`` pairs the names of its
    other arguments with their values. An elementwise gradient keeps ``dy``'s shape.

    >>> x = jnp.array([-1.0, 2.0])
    >>> pullback(jnp.ones(2), x, of="relu", wrt="x", operands=["x"], settings=[], dtype="f32")
    Array([0., 1.], dtype=float32)
    """
    forward = dict(_get_forward_call(locals()).arguments)
    working_dtype = F64 if dy.dtype == F64 else get_working_type(dtype)
    for name, value in forward.items():
        if name in operands and is_float(value.dtype):
            forward[name] = as_working(value, working_dtype)
        elif name in ("dtype", "accumulator"):
            forward[name] = working_dtype
    primal = forward[wrt]
    if OPERATORS[of].is_elementwise:
        primal = jnp.broadcast_to(primal, dy.shape)
    result, apply_vjp = jax.vjp(lambda x: OPERATORS[of].apply({**forward, wrt: x}), primal)
    if result.shape != dy.shape:
        raise JaxrefError(f"dy has shape {list(dy.shape)}, but {of} gives {list(result.shape)}")
    return round_to(apply_vjp(as_working(dy, working_dtype))[0], dtype)


def cast_to_working(x: OperandT) -> OperandT | Array:
    """Widen a 16-bit or 8-bit float tensor to float32, and return anything else as it is."""
    if not is_tensor(x) or x.dtype == get_working_type(x.dtype):
        return x
    return cast(x, dtype=get_working_type(x.dtype))


def sum_to(x: Tensor, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """Undo a broadcast from ``shape`` by summation, and round the result to ``dtype``."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    if axes := [axis for axis in range(x.ndim) if x.shape[axis] != padded[axis]]:
        x = reduce_sum(cast_to_working(x), axis=axes, keepdims=True)
    x = x if x.shape == tuple(shape) else reshape(x, shape=shape)
    return x if x.dtype == dtype else cast(x, dtype=dtype)


def _build_pullback(call: GradientCall) -> Tensor:
    """Return the gradient as one ``pullback``, summed over the axes that were broadcast."""
    record, primal = call.operator, call[call.wrt]
    if record.gradient_error is None or isinstance(call.dy, tuple) or isinstance(primal, tuple):
        raise call.create_unsupported_error()
    tensors = {name: x for name, x in call.arguments.items() if hasattr(x, "dtype")}
    gradient = pullback(
        call.dy,
        *tensors.values(),
        of=record.name,
        wrt=call.wrt,
        operands=list(tensors),
        settings=[pair for pair in call.arguments.items() if pair[0] not in tensors],
        dtype=primal.dtype,
    )
    return sum_to(gradient, primal.shape, primal.dtype)


def build_contraction_gradient(call: GradientCall) -> Tensor:
    """The ``vjp_rule`` of a matmul or convolution."""
    if call.wrt == "bias":
        bias = call["bias"]
        channels_first = call.arguments.get("data_format", "NXC").upper()[1] == "C"
        shape = (*bias.shape, *[1] * (call.dy.ndim - 2) * channels_first)
        return reshape(sum_to(call.dy, shape, bias.dtype), shape=bias.shape)
    zero_points = {name: 0 for name in call.arguments if name.endswith("zero_point")}
    arguments = {**call.arguments, **zero_points, "bias": None, "hardware": None}
    return _build_pullback(replace(call, arguments=arguments))


@composite
def vjp(
    of: str, wrt: str, dy: Tensor | tuple[Tensor | None, ...] | None, /, **forward: Any
) -> Tensor:
    """Return the gradient for the operand ``wrt`` of the operator ``of``, given its result's.

    The keywords are the forward call's arguments. The gradient has the operand's shape and type.
    For an operator with several results, ``dy`` is a tuple, with None for those without a gradient.

    >>> vjp("matmul", "b", jnp.ones((1, 1)), a=jnp.array([[2.0, 3.0]]), b=jnp.zeros((2, 1))).ravel()
    Array([2., 3.], dtype=float32)
    """
    if of not in OPERATORS:
        raise JaxrefError(f"{of!r} is not a core operator")
    record = OPERATORS[of]

    def build_gradient(operand: str, **changes: Any) -> Tensor:
        return vjp(of, operand, dy, **forward | changes)

    call = GradientCall(record, record.bind((), forward), wrt, dy, build_gradient)
    gradient = None if record.vjp_rule is None else record.vjp_rule(call)
    if gradient is None:
        return _build_pullback(call)
    return jax.tree.map(
        lambda x, primal: sum_to(x, primal.shape, primal.dtype), gradient, call[wrt]
    )
