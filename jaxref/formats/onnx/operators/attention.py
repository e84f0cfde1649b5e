"""Attention and rotary position embeddings."""

import math

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx.operators.indexing import require_in_bounds
from jaxref.formats.onnx.protos import get_dtype
from jaxref.formats.onnx.table import (
    Call,
    convert_dtype,
    look_up_attribute,
    permute_axes,
    register_lowering,
    reshape_tensor,
)
from jaxref.ops.attention import broadcast_key_lengths, compute_attention_stages, validate_operands
from jaxref.ops.core.rounding import Operand, Tensor, get_working_type
from jaxref.tensors import bit_width, is_float


def _split_heads(x: Tensor, attribute: str, head_count: int | None) -> Tensor:
    """Return ``x`` as ``[batch, heads, sequence, features]``."""
    if x.ndim == 4 and head_count in (None, 0, x.shape[1]):
        return x
    if x.ndim != 3 or head_count is None or head_count < 1 or x.shape[2] % head_count:
        raise JaxrefError(f"an input {list(x.shape)} does not have {attribute}={head_count} heads")
    heads = reshape_tensor(x, [*x.shape[:2], head_count, x.shape[2] // head_count])
    return permute_axes(heads, [0, 2, 1, 3])


def _merge_heads(x: Tensor) -> Tensor:
    batch_size, head_count, length, feature_count = x.shape
    return reshape_tensor(
        permute_axes(x, [0, 2, 1, 3]), [batch_size, length, head_count * feature_count]
    )


def _pad_mask(mask: Tensor, key_count: int, dtype: np.dtype, call: Call) -> Tensor:
    """Return a boolean or additive mask that excludes the keys past its last axis."""
    is_boolean = mask.dtype == np.bool_
    mask = mask if is_boolean else convert_dtype(mask, dtype)
    # Padding was introduced in opset 24. Before it, an extent of 1 broadcasts.
    if not mask.ndim or mask.shape[-1] >= key_count or (call.version < 24 and mask.shape[-1] == 1):
        return mask
    padding = [*[(0, 0)] * (mask.ndim - 1), (0, key_count - mask.shape[-1])]
    return ops.pad(mask, False if is_boolean else -math.inf, padding=padding)


@register_lowering(
    "Attention",
    "matmul multiply sqrt negate divide tanh add subtract greater greater_equal bitwise_and select"
    " softmax gather concatenate",
    "It is `attention`, with every stage rounded to the type of Q.",
)
def lower_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    call: Call,
) -> list[Tensor]:
    stage_index = look_up_attribute(
        "qk_matmul_output_mode", qk_matmul_output_mode, {x: x for x in range(4)}
    )
    softmax_dtype = get_dtype(softmax_precision) if softmax_precision else q.dtype
    if not is_float(softmax_dtype) or bit_width(softmax_dtype) < 16:
        raise JaxrefError(f"softmax_precision cannot be {softmax_dtype.name}")
    if softcap < 0:
        raise UnsupportedError(f"softcap={softcap} is negative, on which runtimes disagree")
    if (past_key is None) != (past_value is None):
        raise JaxrefError("past_key and past_value must be passed together")
    if past_key is not None and key_lengths is not None:
        raise JaxrefError("nonpad_kv_seqlen cannot be combined with past_key and past_value")
    is_merged = q.ndim == 3
    q = _split_heads(q, "q_num_heads", q_num_heads)
    k, v = (_split_heads(x, "kv_num_heads", kv_num_heads) for x in (k, v))
    query_offset: Operand = 0
    if past_key is not None and past_value is not None:
        k, v = ops.concatenate([past_key, k], axis=2), ops.concatenate([past_value, v], axis=2)
        query_offset = past_key.shape[2]
    mask = None if mask is None else _pad_mask(mask, k.shape[2], q.dtype, call)
    validate_operands(q, k, v, mask)
    if key_lengths is not None:
        require_in_bounds(key_lengths, k.shape[2] + 1, call, lowest=0, role="nonpad_kv_seqlen")
        key_lengths = broadcast_key_lengths(key_lengths, k)
        query_offset = ops.subtract(key_lengths, q.shape[2])
    # The specification multiplies both Q and K by sqrt(scale), so that 16-bit scores stay finite.
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    wide_sqrt_scale = ops.sqrt(call.add_constant(np.array(abs(scale), get_working_type(q.dtype))))
    sqrt_scale = convert_dtype(wide_sqrt_scale, q.dtype)
    stages = compute_attention_stages(
        ops.multiply(q, ops.negate(sqrt_scale) if scale < 0 else sqrt_scale),
        ops.multiply(k, sqrt_scale),
        v,
        mask,
        key_lengths,
        query_offset,
        scale=1,
        softcap=softcap or None,
        causal=bool(is_causal),
        window=[None if size == -1 else size for size in (left_window_size, right_window_size)],
        score_dtype=q.dtype,
        softmax_dtype=softmax_dtype,
    )
    return [_merge_heads(stages.output) if is_merged else stages.output, k, v, stages[stage_index]]


@register_lowering(
    "RotaryEmbedding",
    "gather rotate_pairs",
    "A position outside the caches is unpredictable.",
)
def lower_rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
    call: Call,
) -> Tensor:
    heads = x if x.ndim == 4 else _split_heads(x, "num_heads", num_heads)
    batch_size, _, length, feature_count = heads.shape
    rotated_count = rotary_embedding_dim or feature_count
    if rotated_count % 2 or not 0 <= rotated_count <= feature_count:
        raise JaxrefError(f"cannot rotate {rotated_count} of {feature_count} features in pairs")
    pair_count = rotated_count // 2

    def select_angles(cache: Tensor) -> Tensor:
        if position_ids is not None and cache.ndim == 2:
            require_in_bounds(position_ids, cache.shape[0], call, lowest=0, role="position_ids")
            cache = ops.gather(cache, position_ids)
        if cache.ndim != 3 or cache.shape[2] != pair_count:
            raise JaxrefError(
                f"the cos or sin values have shape {list(cache.shape)}, expected"
                f" {[batch_size, length, pair_count]}"
            )
        cache = reshape_tensor(cache, [cache.shape[0], 1, *cache.shape[1:]])
        return ops.broadcast_to(cache, shape=[batch_size, 1, length, pair_count])

    cos, sin = select_angles(cos_cache), select_angles(sin_cache)
    y = ops.rotate_pairs(heads, cos, sin, pairing="interleaved" if interleaved else "half")
    return y if x.ndim == 4 else _merge_heads(y)
