"""The two-dimensional discrete Fourier transform, on real and imaginary parts."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.decorators import operator
from jaxref.ops.core.rounding import (
    F32,
    F64,
    Tensor,
    as_working,
    get_float_type,
    has_64_bits,
    round_to,
)
from jaxref.ops.core.sharding import replicate_axes
from jaxref.ops.core.subnormals import SUMMING
from jaxref.ops.error_bounds.model import (
    ErrorBound,
    ErrorContext,
    add_rounding_error,
    compute_sum_variance,
)
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.tensors.layout import list_spatial_axes


def _get_image_axes(data_format: str | None, rank: int) -> tuple[int, ...]:
    axes = (-2, -1) if data_format is None else tuple(list_spatial_axes(data_format, rank))
    if len(axes) != 2:
        raise JaxrefError(f"data_format={data_format!r} gives {len(axes)} spatial axes, not 2")
    return axes


def _bound_fft(context: ErrorContext) -> ErrorBound | None:
    axes = _get_image_axes(context["data_format"], context.value.ndim)
    extents = [context["real"].shape[axis] for axis in axes]

    def sum_image(values: list[Array]) -> Array:
        return sum(x.sum(axes, keepdims=True) for x in values) + jnp.zeros_like(context.value)

    names = [name for name in ("real", "imag") if context[name] is not None]
    squares = sum_image([jnp.square(as_float64(context[name])) for name in names])
    inherited = sum_image([x for x in map(context.variance, names) if x is not None])
    # A direct sum rounds each term. Its angles are rounded too, and reach pi times H + W.
    term_count = len(names) * math.prod(extents)
    angle_variance = (math.pi * sum(extents) * context.eps) ** 2 / 12 * squares
    variance = compute_sum_variance(context.value, squares, term_count, context.sum_eps)
    return add_rounding_error(context, ErrorBound.normal(variance + angle_variance + inherited))


@operator(category="reduction", error=_bound_fft, underflow=SUMMING)
def fft2(
    real: Tensor,
    imag: Tensor | None = None,
    *,
    part: Literal["real", "imag"] = "real",
    inverse: bool = False,
    data_format: str | None = None,
) -> Array:
    """One ``part`` of ``Y[u, v] = sum(X[h, w] * exp(-2j * pi * (u*h/H + v*w/W)))``.

    ``X = real + 1j * imag``, over the spatial axes of ``data_format``, by default the last two
    axes. ``inverse`` flips the exponent's sign, and neither direction is normalised. Without
    ``imag``, the columns ``v <= W // 2`` are returned.

    >>> fft2(jnp.array([[1.0, 2.0], [3.0, 4.0]])).ravel()
    Array([10., -2., -4.,  0.], dtype=float32)
    """
    dtype, working_dtype = get_float_type(real, imag), F64 if has_64_bits() else F32
    if imag is not None and np.shape(imag) != real.shape:
        raise JaxrefError(f"real is {list(real.shape)}, but imag is {list(np.shape(imag))}")
    a, axes = as_working(real, working_dtype), _get_image_axes(data_format, real.ndim)
    b = jnp.zeros_like(a) if imag is None else as_working(imag, working_dtype)
    # Swapping the parts before and after turns the transform into its inverse.
    signal = lax.complex(b, a) if inverse else lax.complex(a, b)
    # XLA's FFT along a partitioned axis mixes complex64 into complex128, and fails to compile.
    spectrum = replicate_axes(jnp.fft.fft2(replicate_axes(signal, axes), axes=axes), axes)
    y = spectrum.real if (part == "real") != inverse else spectrum.imag
    if imag is None:
        y = lax.slice_in_dim(y, 0, a.shape[axes[1]] // 2 + 1, axis=axes[1])
    return round_to(y, dtype)
