"""Dropout, with the counter-based generator that oneDNN uses."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.arithmetic import divide, multiply, subtract
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.decorators import composite, operator
from jaxref.ops.core.input_constraints import POSITIVE, InputConstraints, ValueConstraint
from jaxref.ops.core.rounding import (
    F64,
    Operand,
    Tensor,
    get_float_type,
    get_working_type,
    require_available,
    widen_float,
)
from jaxref.ops.core.sharding import match_varying_axes
from jaxref.ops.core.subnormals import FOLLOWS_OPERANDS
from jaxref.ops.core.validation import as_tensor, require_range
from jaxref.ops.error_bounds.rules import bound_exact
from jaxref.ops.logic import select
from jaxref.ops.movement import reshape
from jaxref.tensors import is_float

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_INCREMENTS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_ROUND_COUNT = 10


def _split_words(x: Array) -> tuple[Array, Array]:
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    """Return Philox4x32-10's four words, for a counter of four 32-bit words and a key of two."""

    def apply_round(index: Array, words: list[Array]) -> list[Array]:
        low_a, high_a = _split_words(_MULTIPLIERS[0] * words[0].astype(np.uint64))
        low_b, high_b = _split_words(_MULTIPLIERS[1] * words[2].astype(np.uint64))
        first, second = (k + step * index for k, step in zip(key, _KEY_INCREMENTS, strict=True))
        return [high_b ^ words[1] ^ first, low_b, high_a ^ words[3] ^ second, low_a]

    start = [match_varying_axes(x, *counter, *key) for x in jnp.broadcast_arrays(*counter)]
    # A loop, since XLA takes minutes to compile the rounds unrolled into one fusion.
    return lax.fori_loop(np.uint32(0), np.uint32(_ROUND_COUNT), apply_round, start)


def _generate_random_words(indices: Array, seed: Array, offset: Array) -> Array:
    """Return the 32-bit random word for each memory index."""
    low, high = _split_words(indices & ~np.uint64(3))
    (seed_low, seed_high), is_legacy = _split_words(seed), offset == 0
    choices = zip((low, low + 1, low, low + 3), (*_split_words(offset), low, high), strict=True)
    counter = [jnp.where(is_legacy, *pair) for pair in choices]
    words = philox(counter, (seed_low, jnp.where(is_legacy, seed_low, seed_high)))
    return lax.select_n(jnp.where(is_legacy, 2, (indices & 3).astype(np.int32)), *words)


def _check_dropout(arguments: Arguments) -> None:
    for name in ("seed", "offset"):
        if isinstance(arguments[name], float) or is_float(getattr(arguments[name], "dtype", int)):
            raise JaxrefError(f"{name} must be an integer")
    require_range("probability", arguments["probability"], 0, 1)


_SEED = ValueConstraint(span=(1, 2**62))


@operator(
    error=bound_exact,
    check=_check_dropout,
    input_constraints=InputConstraints(
        {"seed": _SEED, "offset": _SEED, "probability": replace(POSITIVE, rms=0.25)}
    ),
    underflow=FOLLOWS_OPERANDS,
)
def dropout_mask(
    seed: Operand,
    offset: Operand,
    probability: Operand,
    *,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    """Choose the elements that dropout keeps: ``draw(i) > (2**32 - 1) * probability``.

    ``i`` is the element's memory index under ``strides``, by default row-major. ``draw(i)`` is
    word ``i % 4`` of Philox4x32-10, keyed by the 64-bit ``seed``, at the counter
    ``(offset, i - i % 4)``. Offset 0 selects oneDNN's legacy scheme, in which four consecutive
    elements share a random word.

    >>> dropout_mask(123456, 1, 0.5, shape=(5,))
    Array([False, False,  True,  True,  True], dtype=bool)
    """
    if any(np.size(each) != 1 for each in (seed, offset, probability)):
        raise JaxrefError("seed, offset and probability must be one value each")
    index_dtype = require_available("uint64")
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    indices = jnp.zeros(shape, index_dtype)
    for axis, step in zip(range(len(shape)), strides, strict=True):
        indices += lax.broadcasted_iota(index_dtype, shape, axis) * np.uint64(step)
    seed, offset = (jnp.asarray(each).astype(index_dtype).reshape(()) for each in (seed, offset))
    return _generate_random_words(indices, seed, offset).astype(F64) > (2**32 - 1) * widen_float(
        probability
    ).reshape(())


@composite
def drop(x: Tensor, kept: Tensor, probability: Operand) -> Tensor:
    """Apply a dropout mask: ``x * (1 / (1 - probability))`` where ``kept``, and 0 elsewhere.

    >>> drop(jnp.array([1.0, 2.0]), jnp.array([True, False]), 0.75)
    Array([4., 0.], dtype=float32)
    """
    require_range("probability", probability, 0, 1)
    factor: Operand
    if isinstance(probability, int | float):
        # As a Python number, the factor does not change the type of x.
        one = get_working_type(get_float_type(x)).type(1)
        factor = float(one / (one - float(probability))) if probability < 1 else math.inf
    else:
        factor = divide(
            1.0,
            subtract(
                1.0,
                reshape(as_tensor(probability), shape=()) if np.ndim(probability) else probability,
            ),
        )
    return select(kept, multiply(x, factor), 0.0)
