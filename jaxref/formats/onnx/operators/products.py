"""Matrix products."""

import math
import re
from collections import Counter

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.operators.indexing import require_in_bounds
from jaxref.formats.onnx.operators.quantization import requantize_sums
from jaxref.formats.onnx.table import (
    Call,
    compute_in_float,
    convert_dtype,
    permute_axes,
    register_lowering,
    reshape_tensor,
)
from jaxref.ops.core.rounding import F32, Tensor
from jaxref.tensors import bit_width, is_float, limits

_TERM_PATTERN = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION_PATTERN = re.compile(rf"{_TERM_PATTERN}(?:,{_TERM_PATTERN})*(?:->{_TERM_PATTERN})?")
_MAX_EQUATION_LENGTH = 512

LabelledTensor = tuple[Tensor, list[str]]


def _get_accumulator_dtype(x: Tensor) -> np.dtype | None:
    return None if is_float(x.dtype) else x.dtype


@register_lowering("MatMul", "matmul")
def lower_matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b, accumulator=_get_accumulator_dtype(a))


@register_lowering(
    "Gemm", "matmul multiply add", "For integers, alpha and beta must have integer values."
)
def lower_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    call: Call,
) -> Tensor:
    if b.ndim != 2 or (a.ndim != 2 and call.version < 29):
        raise JaxrefError(f"A {list(a.shape)} and B {list(b.shape)} must be matrices")
    attributes: dict = {
        "transpose_a": bool(transA),
        "transpose_b": bool(transB),
        "accumulator": _get_accumulator_dtype(a),
    }
    c = None if beta == 0 else c
    if alpha == 1 and (beta == 1 or c is None):
        return ops.matmul(a, b, c, **attributes)
    working_dtype = F32 if bit_width(a.dtype) < 32 else a.dtype
    if not is_float(working_dtype):
        low, high = limits(working_dtype)
        if not all(factor.is_integer() and low <= factor <= high for factor in (alpha, beta)):
            raise UnsupportedError(
                f"alpha={alpha} and beta={beta} are supported only if"
                f" {working_dtype.name} represents them"
            )
        alpha, beta = int(alpha), int(beta)
    y = ops.multiply(ops.matmul(a, b, dtype=working_dtype, **attributes), alpha)
    if c is not None:
        y = ops.add(
            y, ops.multiply(ops.broadcast_to(convert_dtype(c, working_dtype), shape=y.shape), beta)
        )
    return convert_dtype(y, a.dtype)


@register_lowering("GroupedMatMul", "gather matmul", "A group index out of range is unpredictable.")
def lower_grouped_matmul(
    x: Tensor,
    weights: Tensor,
    indices: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int,
    call: Call,
) -> Tensor:
    if (x.ndim, weights.ndim, indices.ndim) != (2, 3, 2) or len({x.shape[0], indices.shape[0]}) > 1:
        raise JaxrefError(
            f"input {list(x.shape)}, weights {list(weights.shape)} and group_indices"
            f" {list(indices.shape)} must be [M, K], [G, K, N] and [M, S]"
        )
    group_count, column_count = weights.shape[0], weights.shape[1 if transB else 2]
    if bias is not None and bias.shape != (group_count, column_count):
        raise JaxrefError(f"bias {list(bias.shape)} must be {[group_count, column_count]}")
    require_in_bounds(indices, group_count, call, lowest=0)
    bias = None if bias is None else reshape_tensor(bias, [group_count, 1, column_count])
    # Every row is multiplied by every group, which takes less memory than gathering the weights.
    products = ops.matmul(
        x, weights, bias, transpose_b=bool(transB), accumulator=_get_accumulator_dtype(x)
    )
    return ops.gather(permute_axes(products, [1, 0, 2]), indices, axis=1, batch_axes=1)


def _reshape_row_parameter(values: Tensor) -> Tensor:
    """Reshape a per-row quantization parameter from ONNX's vector to a column."""
    return (
        reshape_tensor(values, [*values.shape, 1])
        if values.ndim == 1 and values.shape != (1,)
        else values
    )


@register_lowering("MatMulInteger", "matmul")
def lower_matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    a_zero = 0 if a_zero_point is None else _reshape_row_parameter(a_zero_point)
    return ops.matmul(a, b, None, a_zero, 0 if b_zero_point is None else b_zero_point)


@register_lowering(
    "QLinearMatMul", "matmul multiply quantize", "The result has one scale. fp8 is unsupported."
)
def lower_qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    if any(is_float(x.dtype) for x in (a, b, y_zero_point)):
        raise UnsupportedError("fp8 quantized values are not supported")
    scales = [
        reshape_tensor(x, ()) if x.shape == (1,) else x
        for x in (_reshape_row_parameter(a_scale), b_scale)
    ]
    sums = lower_matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantize_sums(sums, (scales[0], scales[1]), y_scale, y_zero_point)


def _parse_labels(term: str, rank: int) -> list[str]:
    """Return one label per axis. Ellipsis axes are numbered from the right, for broadcasting."""
    before, ellipsis, after = term.partition("...")
    ellipsis_rank = rank - len(before) - len(after)
    if ellipsis_rank < 0 or (ellipsis_rank and not ellipsis):
        raise JaxrefError(f"{term!r} does not match a tensor of rank {rank}")
    return [*before, *map(str, reversed(range(ellipsis_rank))), *after]


def _group_axes(operand: LabelledTensor, *groups: list[str]) -> Tensor:
    """Order the axes as ``groups`` lists them, and merge each group into one axis."""
    x, labels = operand
    order = [labels.index(label) for group in groups for label in group]
    shape = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    return reshape_tensor(permute_axes(x, order), shape)


def _simplify_operand(
    operand: LabelledTensor, extents: dict[str, int], required_labels: set[str]
) -> LabelledTensor:
    """Broadcast, take diagonals, and sum over the axes not in ``required_labels``."""
    x, labels = operand
    if (shape := tuple(extents[label] for label in labels)) != x.shape:
        x = ops.broadcast_to(x, shape=shape)
    for label, count in Counter(labels).items():
        if count > 1:
            diagonal_axes = [axis for axis, each in enumerate(labels) if each == label]
            other_axes = [axis for axis in range(x.ndim) if axis not in diagonal_axes]
            size, kept = extents[label], [x.shape[axis] for axis in other_axes]
            x = reshape_tensor(permute_axes(x, diagonal_axes + other_axes), [size**count, *kept])
            x = ops.gather(x, np.arange(size) * sum(size**power for power in range(count)))
            labels = [label, *(labels[axis] for axis in other_axes)]
    if reduced := [axis for axis, label in enumerate(labels) if label not in required_labels]:
        x = ops.reduce_sum(x, axis=reduced, accumulator=_get_accumulator_dtype(x))
    return x, [label for label in labels if label in required_labels]


def _contract_pair(
    a: LabelledTensor, b: LabelledTensor, extents: dict[str, int], required_labels: set[str]
) -> LabelledTensor:
    shared = [label for label in a[1] if label in b[1]]
    batch, reduced = (
        [x for x in shared if (x in required_labels) == kept] for kept in (True, False)
    )
    rows, columns = ([x for x in labels if x not in shared] for _, labels in (a, b))
    product = lower_matmul(
        _group_axes(a, batch, rows, reduced), _group_axes(b, batch, reduced, columns)
    )
    labels = batch + rows + columns
    return reshape_tensor(product, [extents[label] for label in labels]), labels


def _contract_operands(*inputs: Tensor, equation: str) -> Tensor:
    left, arrow, right = (text := equation.replace(" ", "")).partition("->")
    terms = left.split(",")
    if len(text) > _MAX_EQUATION_LENGTH:
        raise UnsupportedError(
            f"the equation exceeds the limit of {_MAX_EQUATION_LENGTH} characters"
        )
    if len(terms) != len(inputs) or not _EQUATION_PATTERN.fullmatch(text):
        raise JaxrefError(f"{equation[:80]!r} is not an equation for {len(inputs)} inputs")
    operands = [(x, _parse_labels(term, x.ndim)) for x, term in zip(inputs, terms, strict=True)]
    extents: dict[str, int] = {}
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            extents[label] = extent if extents.get(label, 1) == 1 else extents[label]
    if not arrow:
        right = "..." + "".join(sorted(x for x in extents if x.isalpha() and left.count(x) == 1))
    ellipsis_rank = sum(map(str.isdigit, extents)) if "..." in right else 0
    output_labels = _parse_labels(right, len(right.replace("...", "")) + ellipsis_rank)
    if len(set(output_labels)) != len(output_labels) or not set(output_labels) <= set(extents):
        raise JaxrefError(f"the result of {equation!r} has a repeated or undefined label")
    product: LabelledTensor | None = None
    for index, operand in enumerate(operands):
        remaining_labels = set(output_labels).union(
            *(labels for _, labels in operands[index + 1 :])
        )
        operand = _simplify_operand(
            operand, extents, remaining_labels.union(product[1] if product else ())
        )
        product = (
            operand
            if product is None
            else _contract_pair(product, operand, extents, remaining_labels)
        )
    assert product is not None
    return _group_axes(product, *([label] for label in output_labels))


@register_lowering(
    "Einsum", "matmul reduce_sum gather", "Operands are contracted from left to right."
)
def lower_einsum(*inputs: Tensor, equation: str) -> Tensor:
    dtype = inputs[0].dtype
    if is_float(dtype):
        return compute_in_float(_contract_operands)(*inputs, equation=equation)
    return convert_dtype(
        _contract_operands(*(convert_dtype(x, np.int64) for x in inputs), equation=equation), dtype
    )
