"""Rotary position embeddings."""

import math
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import JaxrefError
from jaxref.ops import functions
from jaxref.ops.arithmetic import add, divide, multiply, negate, subtract
from jaxref.ops.backward import cast_to_working
from jaxref.ops.core.axis_mapping import CallSpec, SplitAxis, map_broadcast_axes
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.input_constraints import UNIT_RMS, InputConstraints
from jaxref.ops.core.record import GradientCall
from jaxref.ops.core.rounding import Tensor, as_working, get_working_type, round_to
from jaxref.ops.core.subnormals import Underflow, UnderflowTrait
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    combine_errors,
    get_flush_error,
    get_rounding_error,
)
from jaxref.ops.movement import positions, strided_slice
from jaxref.ops.quantization import allow_rounding, cast
from jaxref.tensors import bit_width, is_float, is_integer

Pairing: TypeAlias = Literal["half", "interleaved"]


def _get_pair_slices(pair_count: int, pairing: Pairing) -> tuple[slice, slice]:
    """Return the features that are the first of their pair, and those that are the second."""
    if pairing == "half":
        return slice(0, pair_count, 1), slice(pair_count, 2 * pair_count, 1)
    return slice(0, 2 * pair_count, 2), slice(min(pair_count, 1), 2 * pair_count, 2)


def _compute_products(x: Array, cos: Array, sin: Array, pairing: Pairing) -> tuple[Array, Array]:
    """Return each rotated feature times ``cos``, and the other of its pair times ``sin``."""
    first, second = (x[..., each] for each in _get_pair_slices(cos.shape[-1], pairing))

    def join_pairs(first: Array, second: Array) -> Array:
        pairs = jnp.stack([first, second], -2 if pairing == "half" else -1)
        return pairs.reshape(*x.shape[:-1], 2 * cos.shape[-1])

    return join_pairs(first * cos, second * cos), join_pairs(second * sin, first * sin)


def _bound_rotation(context: ErrorContext) -> ErrorBound | None:
    x, cos, sin = (jnp.asarray(context[name]) for name in ("x", "cos", "sin"))
    rotated_count, pairing = 2 * cos.shape[-1], context["pairing"]
    errors = [context.error(name) for name in ("x", "cos", "sin")]

    def propagate_field(field: str, exponent: int) -> list[Array]:
        values = [jnp.abs(each) ** exponent for each in (x, cos, sin)]
        x_error, cos_error, sin_error = (
            jnp.zeros_like(value) + (0 if error is None else getattr(error, field))
            for value, error in zip(values, errors, strict=True)
        )
        from_x = _compute_products(x_error, values[1] + cos_error, values[2] + sin_error, pairing)
        from_angle = _compute_products(values[0], cos_error, sin_error, pairing)
        return [*map(jnp.add, from_x, from_angle), x_error[..., rotated_count:]]

    *inherited, copied = map(
        ErrorBound, propagate_field("variance", 2), propagate_field("bound", 1)
    )
    parts = list(inherited)
    for product, prior in zip(_compute_products(x, cos, sin, pairing), inherited, strict=True):
        parts.append(get_rounding_error(product, context.dtype, prior))
        if context.allow.flush_subnormals and bit_width(context.dtype) > 8:
            parts.append(get_flush_error(product, context.dtype, prior.bound))
    rotated = combine_errors(*parts)
    assert rotated is not None
    variance = jnp.concatenate([rotated.variance, copied.variance], -1)
    bound = jnp.concatenate([rotated.bound, copied.bound], -1)
    return add_rounding_error(context, ErrorBound(variance, bound))


def _map_leading_axes(call: CallSpec) -> list[SplitAxis]:
    return map_broadcast_axes(call)[:-1]


def _slice_last_axis(x: Tensor, features: slice) -> Tensor:
    return strided_slice(
        x,
        starts=[*[0] * (x.ndim - 1), features.start],
        stops=[*x.shape[:-1], features.stop],
        steps=[*[1] * (x.ndim - 1), features.step],
    )


def _build_rotation_gradient(call: GradientCall) -> Tensor:
    if call.wrt == "x":
        return rotate_pairs(call.dy, call["cos"], negate(call["sin"]), pairing=call["pairing"])
    slices = _get_pair_slices(call["cos"].shape[-1], call["pairing"])
    x, dy = (
        [cast_to_working(_slice_last_axis(tensor, each)) for each in slices]
        for tensor in (call["x"], call.dy)
    )
    if call.wrt == "cos":
        return add(multiply(dy[0], x[0]), multiply(dy[1], x[1]))
    return subtract(multiply(dy[1], x[0]), multiply(dy[0], x[1]))


@operator(
    error=_bound_rotation,
    axis_mapping=_map_leading_axes,
    input_constraints=InputConstraints({"cos": UNIT_RMS, "sin": UNIT_RMS}, terms=("x",)),
    vjp_rule=_build_rotation_gradient,
    underflow=Underflow(UnderflowTrait.UNKNOWN, ("x", "cos", "sin")),
)
def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, *, pairing: Pairing = "half") -> Array:
    """Rotate each pair of features: ``(a, b)`` becomes ``(a * cos - b * sin, b * cos + a * sin)``.

    ``cos`` and ``sin`` are ``[..., pairs]``, and their other axes broadcast to those of ``x``.
    Pair ``i`` is the features ``i`` and ``i + pairs``, or if interleaved ``2 * i`` and
    ``2 * i + 1``. Features from ``2 * pairs`` on are copied. This is ``rope`` with given tables.

    Each product may be rounded to the type of ``x``, and the result is.

    >>> rotate_pairs(jnp.array([1.0, 2.0, 3.0]), jnp.array([0.0]), jnp.array([1.0]))
    Array([-2.,  1.,  3.], dtype=float32)
    """
    if not all(is_float(each.dtype) and each.ndim for each in (x, cos, sin)):
        raise JaxrefError("x, cos and sin must be floats with at least one axis")
    rotated_count = 2 * cos.shape[-1]
    extents = zip(cos.shape[-2::-1], x.shape[-2::-1], strict=False)
    broadcasts = cos.ndim <= x.ndim and all(a in (1, b) for a, b in extents)
    if cos.shape != sin.shape or rotated_count > x.shape[-1] or not broadcasts:
        raise JaxrefError(
            f"cos {list(cos.shape)} and sin {list(sin.shape)} need one shape that broadcasts to x"
            f" {list(x.shape)}, with at most half as many elements on the last axis"
        )
    wide_x, wide_cos, wide_sin = (as_working(each, x.dtype) for each in (x, cos, sin))
    direct, crossed = _compute_products(wide_x, wide_cos, wide_sin, pairing)
    is_first = np.zeros(rotated_count, bool)
    is_first[_get_pair_slices(cos.shape[-1], pairing)[0]] = True
    rotated = round_to(jnp.where(is_first, direct - crossed, direct + crossed), x.dtype)
    return jnp.concatenate([rotated, x[..., rotated_count:]], -1)


@composite
def rope(
    x: Tensor,
    offset: Tensor | int = 0,
    *,
    base: float = 10000.0,
    pairing: Pairing = "half",
    rotary_features: int | None = None,
) -> Tensor:
    """Rotate pair ``i`` of token ``t`` by the angle ``(t + offset) * base ** (-i / pairs)``.

    ``x`` is ``[..., tokens, features]``. Its first ``rotary_features``, by default all, form the
    pairs, as in ``rotate_pairs``: ``"half"`` is the pairing of Llama in transformers, and
    ``"interleaved"`` that of GPT-J. ``offset`` is an integer, or an integer tensor that broadcasts
    to ``[..., tokens, 1]``, such as the length of each sequence's cache.

    Frequencies and angles are in at least float32, so the bound grows with the position. The sines,
    the cosines and their products with ``x`` may be rounded to the type of ``x``.

    >>> rope(jnp.array([[1.0, 0.0], [1.0, 0.0]], "float16"))
    Array([[1.    , 0.    ],
           [0.5405, 0.8413]], dtype=float16)
    """
    if x.ndim < 2 or not is_float(x.dtype):
        raise JaxrefError(f"x must be floats [..., tokens, features]; got {x.dtype}{list(x.shape)}")
    rotated_count = x.shape[-1] if rotary_features is None else rotary_features
    if rotated_count % 2 or not 0 < rotated_count <= x.shape[-1]:
        raise JaxrefError(f"cannot rotate {rotated_count} of {x.shape[-1]} features in pairs")
    if not 0 < base < math.inf:
        raise JaxrefError(f"base={base} must be positive and finite")
    offset_dtype = getattr(offset, "dtype", type(offset))
    if not is_integer(offset_dtype) or np.shape(offset)[-1:] > (1,):
        raise JaxrefError(f"offset must be integers that broadcast to {[*x.shape[:-1], 1]}")
    dtype, pair_count = get_working_type(x.dtype), rotated_count // 2

    def list_indices(axis: int, count: int) -> Tensor:
        # Unlike a constant, indices that derive from x get the errors of the operators after them.
        stops = [int(extent != 0) for extent in x.shape]
        stops[axis] = count
        return positions(strided_slice(x, starts=[0] * x.ndim, stops=stops), axis=axis)

    exponents = divide(cast(list_indices(-1, pair_count), dtype=dtype), float(pair_count))
    frequencies = divide(1.0, functions.power(float(base), exponents))
    wide_offset = offset if isinstance(offset, int) else cast(offset, dtype="int32")
    token_positions = cast(add(list_indices(-2, x.shape[-2]), wide_offset), dtype=dtype)
    angles = multiply(token_positions, frequencies)
    cos, sin = (
        table if dtype == x.dtype else allow_rounding(table, to=x.dtype)
        for table in (functions.cos(angles), functions.sin(angles))
    )
    return rotate_pairs(x, cos, sin, pairing=pairing)
