"""Detecting tensors with reversed byte order. Detection yields a hint, never a conversion."""

import numpy as np

from jaxref.tensors.dtypes import is_float
from jaxref.tensors.lazy import Array, read_box, split_into_boxes

_SAMPLE_SIZE = 4096


def format_hint(subject: str) -> str:
    """Return the hint for the file or tensor named by ``subject``, without a final period."""
    return (
        f"The byte order of {subject} appears to be reversed. Raw files are read as little-endian;"
        " convert big-endian data with NumPy's array.byteswap()"
    )


def matches_when_swapped(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether mismatching elements are within 1% of ``expected`` after a byte swap.

    >>> matches_when_swapped(np.int16([0x0100, 0x0201]), np.int16([1, 0x0102]))
    True
    """
    if actual.dtype.itemsize == 1 or not actual.size:
        return False
    with np.errstate(all="ignore"):
        reference = expected.astype(np.float64)
        tolerance = 0.01 * np.abs(reference).max() if is_float(actual.dtype) else 0
        error, swapped_error = (
            np.abs(values.astype(np.float64) - reference)
            for values in (actual, _swap_bytes(actual))
        )
    return bool((swapped_error <= tolerance).all() and not (error <= tolerance).all())


def is_plausible_only_when_swapped(array: Array) -> bool:
    """Return whether the first floats of ``array`` have typical magnitudes only if byte-swapped."""
    if not is_float(array.dtype) or array.dtype.itemsize == 1 or not array.size:
        return False
    values = read_box(array, next(split_into_boxes(array.shape, _SAMPLE_SIZE))).ravel()
    values = values[values.view(f"u{values.itemsize}") != 0]
    if values.size < 4:
        return False
    return (
        _compute_typical_fraction(_swap_bytes(values)) >= 0.98
        and _compute_typical_fraction(values) <= 0.85
    )


def _compute_typical_fraction(values: np.ndarray) -> float:
    low, high = (2.0**-14, 2.0**10) if values.dtype == np.float16 else (2.0**-30, 2.0**30)
    with np.errstate(all="ignore"):
        magnitudes = np.abs(values.astype(np.float64))
    return float(((low <= magnitudes) & (magnitudes <= high)).mean())


def _swap_bytes(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}").byteswap().view(values.dtype)
