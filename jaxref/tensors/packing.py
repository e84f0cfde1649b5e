"""Sub-byte elements in a packed buffer.

Element ``i`` starts at bit ``i * bits``, counted from the least significant bit of the first byte.
``buffers`` is a uint8 array with one buffer per row, and ``offsets`` count elements.
"""

import math

import numpy as np

from jaxref.tensors.dtypes import bit_width


def unpack_elements(
    buffers: np.ndarray, rows: int | slice, offsets: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Return the elements at ``offsets`` in ``buffers[rows]``.

    >>> unpack_elements(np.uint8([[0x8F, 0x07]]), 0, np.arange(3), np.dtype("int4")).tolist()
    [-1, -8, 7]
    """
    bits = bit_width(dtype)
    indices, shifts = _get_byte_indices(offsets, bits), _get_shifts(offsets, bits)
    patterns = buffers[rows, indices] >> shifts
    if 8 % bits:
        # An element can continue in the next byte. One that starts in the last byte does not.
        patterns |= buffers[rows, np.minimum(indices + 1, buffers.shape[1] - 1)] << 8 - shifts
    return np.asarray(patterns & (1 << bits) - 1).view(dtype)


def pack_elements(
    buffers: np.ndarray, rows: int | slice, offsets: np.ndarray, values: np.ndarray
) -> None:
    """Store ``values`` at ``offsets`` in ``buffers[rows]``, where the bits must be zero."""
    bits = bit_width(values.dtype)
    row_shape, offsets = values.shape[: values.ndim - offsets.ndim], offsets.ravel()
    all_patterns = values.view(np.uint8).reshape(*row_shape, -1) & (1 << bits) - 1
    shifts = _get_shifts(offsets, bits)
    # An indexed assignment updates a byte only once, so each shift needs a separate pass.
    for shift in range(0, 8, math.gcd(bits, 8)):
        selected = np.flatnonzero(shifts == shift)
        patterns = all_patterns.take(selected, axis=-1)
        indices = _get_byte_indices(offsets[selected], bits)
        buffers[rows, indices] |= patterns << shift
        if shift + bits > 8:
            buffers[rows, indices + 1] |= patterns >> 8 - shift


def _get_byte_indices(offsets: np.ndarray, bits: int) -> np.ndarray:
    """Return ``offsets * bits // 8``, with a single shift where ``bits`` divides 8."""
    return offsets * bits >> 3 if 8 % bits else offsets >> int(math.log2(8 // bits))


def _get_shifts(offsets: np.ndarray, bits: int) -> np.ndarray:
    """Return the bit position of each element in its first byte, as uint8."""
    return (offsets.astype(np.uint8) & 7) * bits & 7
