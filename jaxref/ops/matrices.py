"""Matrix products."""

import itertools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops.backward import build_contraction_gradient
from jaxref.ops.core.axis_mapping import CallSpec, SplitAxis, get_broadcast_axes, map_broadcast_axes
from jaxref.ops.core.contraction import check_zero_points, contract_operands, finalize_sums
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.element_trace import Element, ElementTrace, explain_products
from jaxref.ops.core.input_constraints import (
    ConstraintContext,
    InputConstraints,
    make_zero_point_domains,
)
from jaxref.ops.core.rounding import (
    F32,
    F64,
    Operand,
    Tensor,
    as_working,
    get_common_type,
    round_to,
)
from jaxref.ops.core.subnormals import Underflow, UnderflowTrait
from jaxref.ops.core.summation import multiply_matrices, sum_axes
from jaxref.ops.core.tensor_cores import (
    TENSOR_CORES,
    Hardware,
    get_tensor_core,
    multiply_accumulate,
    simulates_hardware,
)
from jaxref.ops.error_bounds.gradients import ForwardCall, make_contraction_gradient_rule
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
)
from jaxref.ops.error_bounds.rules import as_float64, compute_product_error
from jaxref.ops.movement import broadcast_to
from jaxref.tensors import DTypeLike, is_float


def _bound_matmul(context: ErrorContext) -> ErrorBound | None:
    if not is_float(context.dtype) and not context.errors:
        return None
    defaults = {"bias": None, "a_zero_point": 0, "b_zero_point": 0, "accumulator": None}
    bilinear_arguments = {**defaults, "dtype": F64, "hardware": None}
    a, b = _as_matrices(context["a"], context["b"], context["transpose_a"], context["transpose_b"])
    factors = (
        as_float64(a) - as_float64(context["a_zero_point"]),
        as_float64(b) - as_float64(context["b_zero_point"]),
    )
    variances = [context.variance(name) for name in "ab"]
    if variances[0] is not None:
        variances[0] = _as_matrices(variances[0], b, context["transpose_a"], False)[0]
    if variances[1] is not None:
        variances[1] = _as_matrices(a, variances[1], False, context["transpose_b"])[1]

    def multiply_factors(a: Array, b: Array) -> Array:
        result = context.apply(a=a, b=b, transpose_a=False, transpose_b=False, **bilinear_arguments)
        return result.reshape(context.value.shape)

    error = compute_product_error(
        context,
        multiply_factors,
        ("a", "b"),
        factors,
        (variances[0], variances[1]),
        a.shape[-1],
        context["bias"],
    )
    return add_rounding_error(context, combine_errors(error, context.error("bias")))


def _get_inner_extent(call: ConstraintContext | ForwardCall) -> int:
    return call["a"].shape[-2:][0 if call["transpose_a"] else -1]


def _map_product_axes(call: CallSpec) -> list[SplitAxis]:
    a_rank, b_rank, rank = len(call.shapes["a"]), len(call.shapes["b"]), len(call.result_shape)
    if min(a_rank, b_rank) < 2:
        return []
    rows, a_inner = (a_rank - 2, a_rank - 1)[:: -1 if call["transpose_a"] else 1]
    b_inner, columns = (b_rank - 2, b_rank - 1)[:: -1 if call["transpose_b"] else 1]
    other_operands = call.shapes.keys() - {"a", "b"}
    splits = [
        *map_broadcast_axes(call)[:-2],
        SplitAxis({"a": rows, **get_broadcast_axes(call, rank - 2, other_operands)}, rank - 2),
        SplitAxis({"b": columns, **get_broadcast_axes(call, rank - 1, other_operands)}, rank - 1),
    ]
    # Each part would add the bias, and a tensor core's result depends on the order of K.
    if call["bias"] is None and not simulates_hardware(call.arguments):
        splits.append(SplitAxis({"a": a_inner, "b": b_inner}, None, "sum"))
    return splits


def _explain_product(element: Element) -> ElementTrace:
    a, b = element["a"], element["b"]
    a = a.swapaxes(-1, -2) if element["transpose_a"] and a.ndim > 1 else a
    b = b if element["transpose_b"] or b.ndim == 1 else b.swapaxes(-1, -2)
    if a.ndim > 1 and b.ndim > 1:
        a, b = a[..., :, None, :], b[..., None, :, :]
    row, column = (
        np.broadcast_to(x, (*element.result.shape, x.shape[-1]))[element.index] for x in (a, b)
    )
    terms = list(zip(itertools.count(), row.tolist(), column.tolist()))
    a_zero, b_zero = (element.get_value(element[f"{name}_zero_point"]) for name in "ab")
    bias = 0 if element["bias"] is None else element.get_value(element["bias"])
    return explain_products(element, terms, (a_zero, b_zero), bias)


@operator(
    category="contraction",
    error=_bound_matmul,
    check=check_zero_points("a", "b"),
    axis_mapping=_map_product_axes,
    input_constraints=InputConstraints(
        make_zero_point_domains("a", "b"), factors=("a", "b"), count_terms=_get_inner_extent
    ),
    explain_element=_explain_product,
    vjp_rule=build_contraction_gradient,
    gradient_error=make_contraction_gradient_rule(lambda forward, _dy: _get_inner_extent(forward)),
    underflow=Underflow(UnderflowTrait.BOUNDED_SLOPE | UnderflowTrait.PROPAGATING, ("a", "b")),
)
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Operand | None = None,
    a_zero_point: Operand = 0,
    b_zero_point: Operand = 0,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    accumulator: DTypeLike = None,
    dtype: DTypeLike = None,
    hardware: Literal[Hardware, None] = None,
) -> Array:
    """Multiply matrices: ``(a - a_zero_point) @ (b - b_zero_point) + bias``.

    Leading axes broadcast and 1-D operands are vectors, as in NumPy. A zero point is one value, or
    one per row of ``a`` (shape ``[M, 1]``) or per column of ``b`` (``[N]``). Types are as for
    ``conv``: integer sums are exact, and floats are summed in at least float32. With ``hardware``
    they are summed as ``mma`` does, starting from the bias.

    >>> a, b = jnp.array([[-128, 127]], "int8"), jnp.array([[-128], [1]], "int8")
    >>> matmul(a, b, a_zero_point=127)
    Array([[32640]], dtype=int32)
    """
    left, right = _as_matrices(a, b, transpose_a, transpose_b)
    if left.shape[-1] != right.shape[-2]:
        raise JaxrefError(
            f"a {list(a.shape)} has {left.shape[-1]} columns, but b {list(b.shape)} has"
            f" {right.shape[-2]} rows"
        )
    if np.shape(a_zero_point)[-1:] > (1,) or np.shape(b_zero_point)[-2:-1] > (1,):
        raise JaxrefError("a zero point may not vary along the axis that is summed over")
    batch_shape = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    matrix_shape = (*batch_shape, left.shape[-2], right.shape[-1])
    shape = (*batch_shape, *left.shape[-2:-1] * (a.ndim > 1), *right.shape[-1:] * (b.ndim > 1))
    if bias is not None and jnp.broadcast_shapes(np.shape(bias), shape) != shape:
        raise JaxrefError(f"bias {list(np.shape(bias))} is larger than the product {list(shape)}")
    if hardware is not None:
        unit = get_tensor_core(hardware, a.dtype, b.dtype, accumulator)
        start = round_to(as_working(0.0 if bias is None else bias, F32), accumulator or F32)
        start = jnp.broadcast_to(start, shape).reshape(matrix_shape)
        sums = multiply_accumulate(unit, False, left, right, start).astype(F32)
        return finalize_sums(sums.reshape(shape), None, (a, b), dtype)
    sums = contract_operands(
        lambda a, b, _fill, dtype: multiply_matrices(a, b, dtype),
        (left, right),
        (a_zero_point, b_zero_point),
        left.shape[-1],
        lambda b: sum_axes(b, [b.ndim - 2]),
        accumulator,
    )
    return finalize_sums(sums.reshape(shape), bias, (a, b), dtype)


@composite
def mma(a: Tensor, b: Tensor, c: Operand | None = None, *, hardware: Hardware) -> Tensor:
    """Compute ``a @ b + c`` bit for bit as an NVIDIA tensor core does, with K in order.

    The operands are float16, bfloat16, fp8, or float32, which is truncated to TF32. The result has
    the type of the accumulator ``c``: float32, or float16 with float16 operands. Shapes and
    gradients are those of ``matmul``. [GPUs](gpu.md) describes the arithmetic.

    >>> x = jnp.array([16.0, 0.125], "float8_e4m3fn")
    >>> mma(x, x, hardware="h100").item(), mma(x, x, hardware="b200").item()
    (256.0, 256.015625)
    """
    if hardware is None:
        raise JaxrefError(f"hardware=None is not one of {', '.join(map(repr, TENSOR_CORES))}")
    dtype = F32 if c is None or isinstance(c, int | float) else get_common_type(c)
    if c is not None and np.ndim(a) > 1 and np.ndim(c) > 2:
        # The batch axes of c broadcast against the operands'.
        batch_shape = np.broadcast_shapes(np.shape(a)[:-2], np.shape(c)[:-2])
        if batch_shape != np.shape(a)[:-2]:
            a = broadcast_to(a, shape=(*batch_shape, *np.shape(a)[-2:]))
    return matmul(a, b, c, accumulator=dtype, dtype=dtype, hardware=hardware)


@composite
def fully_connected(
    x: Tensor,
    w: Tensor,
    bias: Operand | None = None,
    x_zero_point: Operand = 0,
    w_zero_point: Operand = 0,
    *,
    weights_format: str = "IO",
    accumulator: DTypeLike = None,
    dtype: DTypeLike = None,
) -> Tensor:
    """Apply a dense layer to the last axis: ``y[o] = bias[o] + sum(x'[i] * w'[i, o])``.

    >>> fully_connected(jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]]), weights_format="OI")
    Array([[11.]], dtype=float32)
    """
    if weights_format not in ("IO", "OI") or np.ndim(w) != 2:
        raise JaxrefError(
            f"the weights must be 2-D, IO or OI, not {weights_format} {list(w.shape)}"
        )
    operands = x, w, bias, x_zero_point, w_zero_point
    return matmul(
        *operands, transpose_b=weights_format == "OI", accumulator=accumulator, dtype=dtype
    )


def _as_matrices(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> tuple[Array, Array]:
    if not a.ndim or not b.ndim:
        raise JaxrefError("takes vectors and matrices, not scalars")
    a = a[None] if a.ndim == 1 else a.swapaxes(-1, -2) if transpose_a else a
    b = b[:, None] if b.ndim == 1 else b.swapaxes(-1, -2) if transpose_b else b
    # NumPy constants are not converted, so that ``widen_float`` can keep their subnormals.
    return a, b  # type: ignore[return-value]
