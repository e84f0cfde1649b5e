"""The cross-correlation that implements every convolution, in the forms fastest under XLA."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxref.ops.core.contraction import is_zero
from jaxref.ops.core.rounding import F32, Operand
from jaxref.ops.core.settings import uses_accelerator
from jaxref.ops.core.summation import is_ordered, multiply_matrices
from jaxref.ops.core.windows import UNROLLED_TAPS, Window
from jaxref.tensors import is_float

# The patch matrix is built in chunks of at most this many elements.
_PATCH_ELEMENTS, _ACCELERATOR_PATCH_ELEMENTS = 1 << 22, 1 << 27
# XLA's fast kernel is for 2-D convolutions with enough output positions, and over 16 channels in or
# out.
_MIN_KERNEL_CHANNELS, _MIN_KERNEL_POSITIONS = 16, 49


def correlate(x: Array, w: Array, fill: Operand, dtype: np.dtype, *, window: Window) -> Array:
    """Slide XIO weights over NXC data that is padded with ``fill``, accumulating in ``dtype``."""
    input_channels, groups = w.shape[-2], x.shape[-1] // max(w.shape[-2], 1)
    if input_channels == 1 and groups > 1 and window.taps <= UNROLLED_TAPS and not is_ordered():
        return _correlate_depthwise(window.pad(x, fill), w, window, dtype)
    if is_float(dtype) and groups == 1 and _has_fast_kernel(x, w, window) and not is_ordered():
        return _correlate_with_kernel(x, w, window)
    return _correlate_with_matmul(window.pad(x, fill), w, window, dtype)


def _has_fast_kernel(x: Array, w: Array, window: Window) -> bool:
    """Tell whether XLA has a kernel faster than im2col. Its fallback is 10 times slower."""
    # cuDNN may choose an FFT or Winograd's algorithm, which lose accuracy and propagate NaN.
    if uses_accelerator():
        return False
    (input_channels, output_channels), positions = w.shape[-2:], math.prod(window.outputs)
    if window.taps > 1 and x.dtype == F32 and input_channels >= 8:
        return True
    if (
        window.taps == 1
        or x.ndim != 4
        or positions < _MIN_KERNEL_POSITIONS
        or np.min(window.pads) < 0
    ):
        return False
    sample_count = 1 if jax.export.is_symbolic_dim(x.shape[0]) else len(x)
    is_large = sample_count * positions * window.taps * input_channels > _PATCH_ELEMENTS
    return input_channels >= _MIN_KERNEL_CHANNELS or (
        is_large and input_channels > 1 and output_channels >= _MIN_KERNEL_CHANNELS
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _correlate_with_kernel(x: Array, w: Array, window: Window) -> Array:
    spatial, output_channels = "DHW"[-len(window.sizes) :], w.shape[-1]
    if x.dtype != F32 and max(w.shape[-2:]) == _MIN_KERNEL_CHANNELS:
        w = jnp.pad(w, [(0, 0)] * 3 + [(0, _MIN_KERNEL_CHANNELS + 1 - output_channels)])
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        window.pads,
        rhs_dilation=window.dilations,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        precision=lax.Precision.HIGHEST,
    )[..., :output_channels]


@functools.partial(_correlate_with_kernel.defjvp, symbolic_zeros=True)
def _correlate_with_kernel_jvp(
    window: Window, primals: tuple[Array, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    # The gradients of XLA's own convolution would use the slow fallback.
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    parts = [
        _correlate_with_matmul(window.pad(x, 0), w, window, x.dtype)
        for (x, w), tangent in zip(pairs, tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
    ]
    return _correlate_with_kernel(*primals, window), functools.reduce(jnp.add, parts)


def _correlate_with_matmul(padded: Array, w: Array, window: Window, dtype: np.dtype) -> Array:
    if window.taps == 1:
        return _correlate_patches(padded, w, window, dtype)
    if jax.export.is_symbolic_dim(padded.shape[0]):
        # One sample at a time bounds the patch matrix for a batch of any size.
        return lax.map(lambda x: _correlate_with_matmul(x[None], w, window, dtype)[0], padded)
    rows = len(padded) * window.outputs[0]
    row_elements = math.prod(window.outputs[1:]) * window.taps * padded.shape[-1]
    limit = _ACCELERATOR_PATCH_ELEMENTS if uses_accelerator() else _PATCH_ELEMENTS
    if rows * row_elements <= limit:
        return _correlate_patches(padded, w, window, dtype)
    return _correlate_row_chunks(padded, w, window, dtype, max(limit // row_elements, 1))


def overlap_add(
    x: Array, w: Array, fill: Operand, dtype: np.dtype, *, window: Window, steps: tuple[int, ...]
) -> Array:
    """Compute ``correlate`` over ``x`` dilated by ``steps``, skipping the inserted elements."""
    rank, (input_channels, output_channels) = len(steps), w.shape[-2:]
    columns = jnp.moveaxis(w, -2, 0).reshape(input_channels, -1)
    products = multiply_matrices(x, columns, dtype).reshape(
        *x.shape[:-1], *window.kernel, output_channels
    )
    y = jnp.zeros((x.shape[0], *window.outputs, output_channels), dtype)
    if not is_zero(fill):
        from_fill = jnp.asarray(fill, dtype).reshape(()) * w.astype(dtype).sum(-2, dtype)
        products, y = products - from_fill, y + from_fill.sum(tuple(range(rank)), dtype)
    grid = jnp.ix_(*(jnp.arange(extent) for extent in products.shape[1:-1]))
    indices = [
        grid[axis] * steps[axis] - grid[rank + axis] * window.dilations[axis] + window.pads[axis][0]
        for axis in range(rank)
    ]
    return y.at[:, *indices].add(products, mode="drop", wrap_negative_indices=False)


def _correlate_depthwise(padded: Array, w: Array, window: Window, dtype: np.dtype) -> Array:
    # XLA's grouped convolution is 20 to 70 times slower, and in float64 leaks NaN between groups.
    padded = jnp.repeat(padded, w.shape[-1] // padded.shape[-1], -1)
    taps = zip(window.slices(padded), w.reshape(window.taps, -1).astype(dtype), strict=True)
    return functools.reduce(
        jnp.add, (input_slice.astype(dtype) * weight for input_slice, weight in taps)
    )


def _correlate_patches(padded: Array, w: Array, window: Window, dtype: np.dtype) -> Array:
    input_channels, output_channels = w.shape[-2:]
    groups, terms = padded.shape[-1] // input_channels, window.taps * input_channels
    shape = (padded.shape[0], *window.outputs, output_channels)
    patches, count = window.patches(padded), math.prod(shape[:-1])
    if groups == 1:
        return multiply_matrices(
            patches.reshape(count, terms), w.reshape(terms, output_channels), dtype
        ).reshape(shape)
    patches = patches.reshape(count, window.taps, groups, input_channels).transpose(2, 0, 1, 3)
    w = w.reshape(terms, groups, output_channels // groups).transpose(1, 0, 2)
    return (
        multiply_matrices(patches.reshape(groups, count, terms), w, dtype)
        .transpose(1, 0, 2)
        .reshape(shape)
    )


def _correlate_row_chunks(
    padded: Array, w: Array, window: Window, dtype: np.dtype, chunk_rows: int
) -> Array:
    height, span = window.outputs[0], window.spans[0]
    strip = replace(window, sizes=(span, *window.padded[1:]), pads=((0, 0),) * len(window.pads))

    @jax.checkpoint
    def correlate_row(index: Array) -> Array:
        start = [index // height, index % height * window.strides[0]]
        start += [jnp.zeros_like(index)] * (padded.ndim - 2)
        input_slice = lax.dynamic_slice(padded, start, (1, span, *padded.shape[2:]))
        return _correlate_patches(input_slice, w, strip, dtype)

    rows = lax.map(correlate_row, jnp.arange(len(padded) * height), batch_size=chunk_rows)
    return rows.reshape(len(padded), *window.outputs, w.shape[-1])
