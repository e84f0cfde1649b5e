"""Scaled dot-product attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.ops.arithmetic import add, divide, multiply, subtract
from jaxref.ops.core.decorators import composite
from jaxref.ops.core.rounding import Operand, Tensor, get_working_type
from jaxref.ops.core.validation import require_range
from jaxref.ops.functions import tanh
from jaxref.ops.indexing import gather
from jaxref.ops.logic import bitwise_and, greater, greater_equal, select
from jaxref.ops.matrices import matmul
from jaxref.ops.movement import positions, reshape
from jaxref.ops.probabilities import log_sum_exp, softmax
from jaxref.ops.quantization import cast
from jaxref.tensors import is_float, is_integer


class AttentionStages(NamedTuple):
    """The intermediate tensors of attention, each ``[..., queries, keys]``, and its output."""

    scores: Tensor
    capped_scores: Tensor
    masked_scores: Tensor
    probabilities: Tensor
    output: Tensor


@composite
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] = (None, None),
    alignment: Literal["top_left", "bottom_right"] = "top_left",
    return_log_sum_exp: bool = False,
) -> Any:
    """Attend to keys: ``softmax(cap(scale * q @ k.T) + mask) @ v``.

    ``q`` is ``[..., heads, queries, features]``, and ``k`` and ``v`` are
    ``[..., key_heads, keys, features]``; matrices are one head. ``key_heads`` divides ``heads``,
    and consecutive query heads share a key head. ``scale`` defaults to ``1 / sqrt(features)``.
    ``cap(s)`` is ``softcap * tanh(s / softcap)``, or ``s`` if there is no ``softcap``.

    ``mask`` broadcasts to ``[..., heads, queries, keys]``. A boolean mask is true where a query may
    attend, and a float mask is added. ``key_lengths`` has the shape of the axes before the heads,
    and counts the keys that are not padding. A query with no key left gives zeros.

    Query ``i`` has position ``p = i``, or with ``alignment="bottom_right"``
    ``p = i + key_length - queries``. ``causal`` keeps keys ``j <= p``, and ``window=(left, right)``
    keeps ``p - left <= j <= p + right``, where None is unbounded.

    Scores, softmax and sums are in at least float32. The probabilities are rounded to the type of
    ``q``, as in flash kernels, and so is the result.

    With ``return_log_sum_exp`` it returns a pair. The second is the ``log_sum_exp`` of the masked
    scores, ``[..., heads, queries]``: a natural logarithm in at least float32, whose terms need
    only the precision of ``q``, and ``-inf`` for a query with no key. The variants are those of
    ``greater_equal`` (the mask), ``log_sum_exp`` and ``matmul``.

    >>> q, v = jnp.zeros((2, 4)), jnp.array([[1.0], [3.0]])
    >>> attention(q, q, v, causal=True)
    Array([[1.],
           [2.]], dtype=float32)
    """
    validate_operands(q, k, v, mask)
    lengths = None if key_lengths is None else broadcast_key_lengths(key_lengths, k)
    query_offset: Operand = 0
    if alignment == "bottom_right":
        query_count = q.shape[-2]
        query_offset = (
            k.shape[-2] - query_count if lengths is None else subtract(lengths, query_count)
        )
    stages = compute_attention_stages(
        q,
        k,
        v,
        mask,
        lengths,
        query_offset,
        scale=1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale,
        softcap=softcap,
        causal=causal,
        window=window,
        score_dtype=get_working_type(q.dtype),
        softmax_dtype=get_working_type(q.dtype),
    )
    if return_log_sum_exp:
        term_dtype = None if q.dtype == stages.scores.dtype else q.dtype
        return stages.output, log_sum_exp(stages.masked_scores, term_dtype=term_dtype)
    return stages.output


def validate_operands(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """Raise unless the shapes and types are those that ``attention`` documents."""
    shapes = f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if not 2 <= q.ndim == k.ndim or q.shape[:-3] != k.shape[:-3]:
        raise JaxrefError(f"{shapes} need one rank of at least 2, and the same batch axes")
    if q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise JaxrefError(f"{shapes}: k needs the features of q, and the heads and keys of v")
    if q.shape[:-2] != k.shape[:-2] and (not k.shape[-3] or q.shape[-3] % k.shape[-3]):
        raise JaxrefError(f"{shapes}: {k.shape[-3]} key heads do not divide {q.shape[-3]} heads")
    if q.dtype != k.dtype or not is_float(q.dtype) or not is_float(v.dtype):
        raise JaxrefError(
            f"q and k need one float type and v a float type; got {q.dtype}, {k.dtype}, {v.dtype}"
        )
    if mask is None:
        return
    if is_integer(mask.dtype):
        raise JaxrefError(f"mask must be boolean or float; got {mask.dtype}")
    score_shape = [*q.shape[:-1], k.shape[-2]]
    extents = zip(mask.shape[::-1], score_shape[::-1], strict=False)
    if mask.ndim > q.ndim or any(
        extent not in (1, score_extent) for extent, score_extent in extents
    ):
        raise JaxrefError(f"mask {list(mask.shape)} does not broadcast to the scores {score_shape}")


def broadcast_key_lengths(key_lengths: Tensor, k: Tensor) -> Tensor:
    """Validate ``key_lengths``, and return it as int32 with the rank of ``k``."""
    batch_shape, key_count = tuple(k.shape[:-3]), k.shape[-2]
    if not hasattr(key_lengths, "dtype"):
        key_lengths = np.asarray(key_lengths)
    if tuple(key_lengths.shape) != batch_shape or not is_integer(key_lengths.dtype):
        raise JaxrefError(
            f"key_lengths must be integers of shape {list(batch_shape)}; got"
            f" {key_lengths.dtype}{list(key_lengths.shape)}"
        )
    require_range("a key length", key_lengths, 0, key_count)
    # Unlike a cast, a gather makes seeded_inputs draw the lengths from 0..key_count.
    lengths = gather(np.arange(key_count + 1, dtype=np.int32), key_lengths)
    return reshape(lengths, shape=[*batch_shape, *[1] * (k.ndim - len(batch_shape))])


def compute_attention_stages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key_lengths: Tensor | None,
    query_offset: Operand,
    *,
    scale: float,
    softcap: float | None,
    causal: bool,
    window: Sequence[int | None],
    score_dtype: np.dtype,
    softmax_dtype: np.dtype,
) -> AttentionStages:
    """Compute ``attention`` on validated operands, with query ``i`` at ``i + query_offset``.

    ``key_lengths`` is None or comes from ``broadcast_key_lengths``.
    """
    if not math.isfinite(scale) or not (softcap is None or 0 < softcap < math.inf):
        raise JaxrefError(f"scale={scale} must be finite, and softcap={softcap} positive or None")
    scores = _multiply_grouped(q, k, transpose_b=True, dtype=score_dtype)
    scores = capped = scores if scale == 1 else multiply(scores, float(scale))
    if softcap is not None:
        capped = multiply(tanh(divide(scores, float(softcap))), float(softcap))
    masked, conditions = capped, _get_position_conditions(scores, query_offset, causal, window)
    if key_lengths is not None:
        conditions.append(greater(key_lengths, positions(scores, axis=-1)))
        # Padding may be uninitialized memory, and 0 * NaN would reach the output.
        v = select(greater(key_lengths, positions(v, axis=-2)), v, 0.0)
    if mask is not None and is_float(mask.dtype):
        masked = add(masked, _cast_if_needed(mask, score_dtype))
    elif mask is not None:
        conditions.append(mask)
    if conditions:
        masked = select(functools.reduce(bitwise_and, conditions), masked, -math.inf)
    weights = softmax(_cast_if_needed(masked, softmax_dtype), masked_as_zero=True)
    probabilities = _cast_if_needed(weights, q.dtype)
    product_dtype = (
        q.dtype if q.dtype == v.dtype else max(map(get_working_type, (q.dtype, v.dtype)))
    )
    factors = _cast_if_needed(probabilities, product_dtype), _cast_if_needed(v, product_dtype)
    output = _multiply_grouped(*factors, transpose_b=False, dtype=q.dtype)
    return AttentionStages(scores, capped, masked, probabilities, output)


def _cast_if_needed(x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else cast(x, dtype=dtype)


def _multiply_grouped(a: Tensor, b: Tensor, *, transpose_b: bool, dtype: np.dtype) -> Tensor:
    """Multiply each head of ``a`` by the head of ``b`` that its group shares."""
    if a.shape[:-2] == b.shape[:-2]:
        return matmul(a, b, transpose_b=transpose_b, dtype=dtype)
    row_count = a.shape[-3] // b.shape[-3] * a.shape[-2]
    rows = reshape(a, shape=[*b.shape[:-2], row_count, a.shape[-1]])
    product = matmul(rows, b, transpose_b=transpose_b, dtype=dtype)
    return reshape(product, shape=[*a.shape[:-1], product.shape[-1]])


def _get_position_conditions(
    scores: Tensor, query_offset: Operand, causal: bool, window: Sequence[int | None]
) -> list[Tensor]:
    """Return the boolean tensors that are true where ``causal`` and ``window`` keep a key."""
    if len(window) != 2 or any(size is not None and size < 0 for size in window):
        raise JaxrefError(f"window={window} must be (left, right), each None or an integer >= 0")
    left, right = window[0], 0 if causal else window[1]
    if left is None and right is None:
        return []
    query_positions = add(positions(scores, axis=-2), query_offset)
    distance = subtract(positions(scores, axis=-1), query_positions)
    # No distance exceeds max_distance, and clamping to it keeps the sizes within int32.
    max_distance = sum(scores.shape[-2:])
    conditions: list[Tensor] = []
    if left is not None:
        conditions.append(greater_equal(distance, -min(int(left), max_distance)))
    if right is not None:
        conditions.append(greater_equal(min(int(right), max_distance), distance))
    return conditions
