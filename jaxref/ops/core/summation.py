"""The two summation primitives of every operator, which centralize the summation order."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.ops.core.guards import fence
from jaxref.ops.core.rounding import F32, as_working, round_to
from jaxref.ops.core.sharding import match_varying_axes
from jaxref.ops.core.tensor_cores import TensorCore, multiply_accumulate, to_outer_factors
from jaxref.tensors import is_float


@dataclass(frozen=True)
class SummationOrder:
    """Add terms one at a time into ``lanes`` interleaved sums, each rounded to ``accumulator``."""

    lanes: int
    accumulator: np.dtype


@dataclass(frozen=True)
class TensorCoreOrder:
    """Add the products of a dot as ``unit`` does, reading the factors as ``operand_dtypes``."""

    unit: TensorCore
    operand_dtypes: Sequence[np.dtype]
    promote: bool = False


_ORDER: ContextVar[SummationOrder | TensorCoreOrder | None] = ContextVar("order", default=None)
_SATURATES_PAIRS: ContextVar[bool] = ContextVar("pairs", default=False)


@contextmanager
def use_summation_order(order: SummationOrder | TensorCoreOrder | None) -> Iterator[None]:
    """Make the float sums traced in the block follow ``order``, not XLA's choice."""
    token = _ORDER.set(order)
    try:
        yield
    finally:
        _ORDER.reset(token)


@contextmanager
def use_pair_saturation() -> Iterator[None]:
    """Make the int8 dots traced in the block add neighbouring products in saturating int16."""
    token = _SATURATES_PAIRS.set(True)
    try:
        yield
    finally:
        _SATURATES_PAIRS.reset(token)


def is_ordered() -> bool:
    """Tell whether a summation order is set, which excludes kernels with their own order."""
    return _ORDER.get() is not None


def as_rows(x: Array, axes: Sequence[int]) -> Array:
    """Move ``axes`` to the end and merge them into one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return x.transpose(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), length)


def sum_axes(x: Array, axes: Sequence[int]) -> Array:
    """Sum over ``axes`` in ``x``'s own type, keeping them with extent 1."""
    order = _ORDER.get()
    if not isinstance(order, SummationOrder) or not is_float(x.dtype):
        return fence(jnp.sum(fence(x), tuple(axes), x.dtype, keepdims=True))
    terms = jnp.moveaxis(as_rows(x, axes), -1, 0)
    return jnp.expand_dims(_sum_in_order(order, lambda term: term, terms), tuple(axes))


def multiply_matrices(a: Array, b: Array, dtype: np.dtype) -> Array:
    """Multiply ``[..., M, K]`` by ``[..., K, N]`` matrices, accumulating in ``dtype``."""
    order = _ORDER.get()
    if order is None or not is_float(dtype):
        # HIGHEST keeps a GPU from rounding float32 operands to TF32.
        sums = jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=dtype)
        return _saturate_pairs(sums, a, b) if _SATURATES_PAIRS.get() else sums
    if isinstance(order, TensorCoreOrder):
        a, b = map(round_to, (a, b), order.operand_dtypes)
        sums = multiply_accumulate(order.unit, order.promote, a, b, jnp.zeros((), F32))
        return as_working(sums, dtype)
    return _sum_in_order(order, lambda column, row: fence(column * row), *to_outer_factors(a, b))


def _saturate_pairs(sums: Array, a: Array, b: Array) -> Array:
    """Add the int16 saturation error to exact ``sums``. The hardware shifts ``a`` to uint8."""

    def add_saturation_error(sums: Array, pair: list[Array]) -> tuple[Array, None]:
        columns, rows = (each.astype(np.int32) for each in pair)
        exact = (columns[0] + 128) * rows[0] + (columns[1] + 128) * rows[1]
        return sums + jnp.clip(exact, -(1 << 15), (1 << 15) - 1) - exact, None

    pair_count = a.shape[-1] // 2
    return lax.scan(
        add_saturation_error,
        sums,
        [x[: 2 * pair_count].reshape(pair_count, 2, *x.shape[1:]) for x in to_outer_factors(a, b)],
    )[0]


def _sum_in_order(order: SummationOrder, term: Callable[..., Array], *sequences: Array) -> Array:
    """Sum ``term`` over the leading axis of ``sequences``."""
    step_count = -(-len(sequences[0]) // order.lanes)
    dtype = sequences[0].dtype

    def split_into_lanes(x: Array) -> Array:
        padding = [(0, step_count * order.lanes - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(step_count, order.lanes, *x.shape[1:])

    def add_terms(sums: Array, items: list[Array]) -> tuple[Array, None]:
        return fence((sums + term(*items)).astype(order.accumulator)).astype(dtype), None

    shape = jnp.broadcast_shapes(*(x.shape[1:] for x in sequences))
    start = match_varying_axes(jnp.zeros((order.lanes, *shape), dtype), *sequences)
    return lax.scan(add_terms, start, [split_into_lanes(x) for x in sequences])[0].sum(0)
