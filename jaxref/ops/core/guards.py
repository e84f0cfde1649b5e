"""Guards against XLA rewrites that change values. ``docs/numerics.md`` lists the rewrites."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.ops.core.settings import uses_accelerator
from jaxref.tensors import is_float


def get_bits(x: Array) -> Array:
    """Return the bit patterns of a float array as signed integers."""
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


@jax.custom_jvp
def _fence_float(x: Array) -> Array:
    # All bits set is a NaN, so nothing changes, but the optimizer cannot prove that.
    return jnp.where(get_bits(x) == -1, np.array(np.nan, x.dtype), x)


_fence_float.defjvps(lambda tangent, _result, _x: tangent)


def fence(x: Array) -> Array:
    """Return ``x`` unchanged, as a value that XLA must materialize in its type.

    Without it XLA contracts products into FMAs, drops roundings and reassociates. From 4096
    elements on, it also fuses a reduction's neighbours into kernels that drop NaN and saturate.
    """
    x = jnp.asarray(x)
    if is_float(x.dtype):
        return _fence_float(x)
    return x ^ lax.optimization_barrier(jnp.zeros((), x.dtype))


def materialize(x: Array) -> Array:
    """Return ``x`` unchanged, through a branch across which XLA cannot fuse."""
    return lax.cond(lax.optimization_barrier(jnp.bool_(True)), lambda x: x, jnp.zeros_like, x)


def _round_correctly(function: Callable[..., Array], *operands: Array) -> Array:
    """Apply a division or square root, which in float32 XLA only approximates on a GPU."""
    if operands[0].dtype != np.float32 or not uses_accelerator():
        return function(*operands)
    # float64 has over twice the precision, so double rounding changes neither function's result.
    with jax.enable_x64(True):
        return fence(function(*(x.astype(np.float64) for x in operands))).astype(np.float32)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """Take the square root as IEEE 754 does."""
    return _round_correctly(lax.sqrt, x)


sqrt.defjvps(lambda tangent, result, _x: tangent * (0.5 / result))


@jax.custom_jvp
def _divide(x: Array, y: Array) -> Array:
    # Making the divisor depend on x hides that it is constant or broadcast.
    return _round_correctly(lax.div, x, lax.optimization_barrier(jnp.where(jnp.isnan(x), x, y)))


_divide.defjvps(
    lambda tangent, _result, _x, y: tangent / y,
    lambda tangent, result, _x, y: -tangent * (result / y),
)


def true_divide(x: Array, y: Array | np.ndarray | float) -> Array:
    """Divide as IEEE 754 does, where XLA would multiply by the reciprocal."""
    return _divide(*jnp.broadcast_arrays(x, jnp.asarray(y, x.dtype)))


def _to_sort_keys(bits: Array) -> Array:
    """Map float bit patterns to integers that sort as the floats do. It is its own inverse."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


@jax.custom_jvp
def _compute_float_row_max(x: Array) -> Array:
    bits = get_bits(x)
    keys = jnp.where(jnp.isnan(x), np.iinfo(bits.dtype).max, _to_sort_keys(bits))
    return lax.bitcast_convert_type(_to_sort_keys(keys.max(-1)), x.dtype)


def _select_first_maximum_tangent(tangent: Array, _result: Array, x: Array) -> Array:
    is_first_maximum = jnp.argmax(x, -1, keepdims=True) == jnp.arange(x.shape[-1])
    return jnp.where(is_first_maximum, tangent, 0).sum(-1)


_compute_float_row_max.defjvps(_select_first_maximum_tangent)


def compute_row_max(x: Array) -> Array:
    """Return the maximum over the last axis. NaN propagates; the first maximum has the gradient."""
    return _compute_float_row_max(x) if is_float(x.dtype) else fence(fence(x).max(-1))


def select_larger(a: Array, b: Array | float) -> Array:
    """Return the elementwise maximum. NaN propagates, and at a tie ``a`` receives the gradient."""
    return jnp.where((b > a) | jnp.isnan(b), b, a)


def select_smaller(a: Array, b: Array | float) -> Array:
    """Return the elementwise minimum. NaN propagates, and at a tie ``a`` receives the gradient."""
    return jnp.where((b < a) | jnp.isnan(b), b, a)


def log1p(x: Array) -> Array:
    """Return ``log(1 + x)``. XLA's ``log1p`` has an error of 100 ULP near -0.41 in float64."""
    is_inaccurate = (x > -0.5) & (x < -0.25)
    masked = jnp.where(is_inaccurate, x, 0)
    rounded = fence(1 + masked)
    return jnp.where(
        is_inaccurate, jnp.log(rounded) + (masked - (rounded - 1)) / rounded, jnp.log1p(x)
    )
