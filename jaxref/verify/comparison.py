"""Comparing two tensors, with no graph, in one pass of cache-sized chunks."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxref.tensors.conversion import (
    compare_equal_or_nan,
    compute_difference,
    divide_by_ulp,
    is_64_bit_integer,
)
from jaxref.tensors.lazy import Array, Box, read_box, split_into_boxes
from jaxref.verify.criteria import Criterion

# BLAS would split a longer dot product across threads, which takes far longer than the product.
_MAX_DOT_LENGTH = 1 << 12
_CHUNK_ELEMENTS = 16 * _MAX_DOT_LENGTH
# Sums of squares in this range are unaffected by float32's overflow or underflow.
_SAFE_SQUARES = 1e-28, 1e37


@dataclass(frozen=True)
class Deviation:
    """How far one element is from its reference."""

    value: float
    index: tuple[int, ...]
    actual: float
    expected: float


@dataclass(frozen=True)
class ComparisonStatistics:
    """How two tensors differ. A worst deviation is None if no element deviates."""

    elements: int
    mismatches: int
    first_mismatch: Deviation | None
    """Its value is the absolute deviation."""
    absolute: Deviation | None
    relative: Deviation | None
    percent: Deviation | None
    ulp: Deviation | None
    """In ULP of the actual tensor's type, at the expected value."""
    not_finite: int
    """The count of elements with NaN or infinity in either tensor. Later fields exclude them."""
    bias: float
    """The mean of ``actual - expected``."""
    sqnr: float
    """The power of the expected values over that of the error, in dB."""
    cosine: float


def compare_arrays(actual: Array, expected: Array, criterion: Criterion) -> ComparisonStatistics:
    """Check each element of two arrays of equal shape, and return the statistics."""
    accumulator = _StatisticsAccumulator(
        criterion, all(np.can_cast(x.dtype, np.float32) for x in (actual, expected))
    )
    with np.errstate(all="ignore"):
        for box in split_into_boxes(actual.shape, _CHUNK_ELEMENTS):
            accumulator.add_chunk(
                read_box(actual, box).ravel(), read_box(expected, box).ravel(), box
            )
        return accumulator.get_statistics(actual.size)


class _ChunkStatistics(NamedTuple):
    """The statistics of one chunk."""

    deviations: tuple[np.ndarray, ...]
    """Absolute, relative and in ULP."""
    peaks: list[float]
    sums: list[float]
    """The sums of error, error**2, actual**2, expected**2 and actual * expected."""
    not_finite: int


class _StatisticsAccumulator:
    """The running statistics of the chunks processed so far.

    Where float32 holds both tensors, a chunk is measured in it first, which is twice as fast. A
    chunk with a new maximum, or outside float32's range, is measured again in float64.
    """

    def __init__(self, criterion: Criterion, fits_float32: bool) -> None:
        self._criterion, self._fits_float32 = criterion, fits_float32
        self._mismatches = self._not_finite = 0
        self._first_mismatch: Deviation | None = None
        self._worst: list[Deviation | None] = [None, None, None]
        self._sums = np.zeros(5)
        # Newly allocated temporaries would cost more in page faults than all the arithmetic.
        self._float32_scratch, self._float64_scratch = (
            np.empty((4, _CHUNK_ELEMENTS), np.float32),
            np.empty((4, _CHUNK_ELEMENTS)),
        )

    def add_chunk(self, actual: np.ndarray, expected: np.ndarray, box: Box) -> None:
        """Accumulate the flattened elements of ``box``."""

        def create_deviation(flat_index: np.intp, value: float) -> Deviation:
            offsets = (
                np.unravel_index(
                    flat_index, [axis_slice.stop - axis_slice.start for axis_slice in box]
                )
                if box
                else ()
            )
            index = tuple(
                axis_slice.start + int(x) for axis_slice, x in zip(box, offsets, strict=True)
            )
            return Deviation(
                float(value), index, actual[flat_index].item(), expected[flat_index].item()
            )

        chunk = (
            _measure_chunk(actual, expected, self._float32_scratch) if self._fits_float32 else None
        )
        if chunk is None or not self._is_float32_sufficient(chunk):
            chunk = _measure_chunk(actual, expected, self._float64_scratch)
            for kind, (peak, worst) in enumerate(zip(chunk.peaks, self._worst, strict=True)):
                if peak > (worst.value if worst else 0):
                    self._worst[kind] = create_deviation(
                        (chunk.deviations[kind] == peak).argmax(), peak
                    )
        self._sums += chunk.sums
        self._not_finite += chunk.not_finite
        if chunk.not_finite:
            candidates = np.arange(actual.size)
        elif self._criterion.is_certain_pass(*chunk.peaks):
            return
        else:
            candidates = np.flatnonzero(~self._criterion.is_certain_pass(*chunk.deviations))
        if candidates.size:
            a, b = actual[candidates], expected[candidates]
            # The expected tensor is not a float64 reference, so an overflow does not match it.
            failing = candidates[
                (self._criterion.compute_ratio(a, b) > 1) | (np.isfinite(a) != np.isfinite(b))
            ]
            self._mismatches += failing.size
            if failing.size and self._first_mismatch is None:
                flat_index = failing[0]
                element = _measure_chunk(
                    actual[flat_index, None], expected[flat_index, None], self._float64_scratch
                )
                self._first_mismatch = create_deviation(flat_index, element.peaks[0])

    def _is_float32_sufficient(self, chunk: _ChunkStatistics) -> bool:
        """Tell whether float32 was sufficient for a chunk."""
        low, high = _SAFE_SQUARES
        # If no element deviates, a zero sum of squared errors is not an underflow.
        squares = chunk.sums[1 if chunk.peaks[0] else 2 : 4]
        maxima = (worst.value if worst else 0.0 for worst in self._worst)
        return all(low < each < high for each in squares) and all(
            peak <= float(np.float32(min(record, high))) or record == math.inf
            for peak, record in zip(chunk.peaks, maxima, strict=True)
        )

    def get_statistics(self, elements: int) -> ComparisonStatistics:
        """Return the statistics of all chunks."""
        total, noise, power, signal, product = self._sums
        absolute, relative, ulps = self._worst
        finite, lengths = elements - self._not_finite, np.sqrt([power, signal])
        if noise < signal / 4:
            # Close to 1, the law of cosines keeps the digits that the product has lost.
            product = lengths.prod() - (noise - (lengths[0] - lengths[1]) ** 2) / 2
        return ComparisonStatistics(
            elements,
            self._mismatches,
            self._first_mismatch,
            absolute,
            relative,
            relative and replace(relative, value=100 * relative.value),
            ulps,
            self._not_finite,
            bias=float(total / finite) if finite else math.nan,
            sqnr=float(10 * np.log10(signal / noise)),
            cosine=float((product / lengths.prod()).clip(-1, 1)),
        )


def _measure_chunk(
    actual: np.ndarray, expected: np.ndarray, scratch: np.ndarray
) -> _ChunkStatistics:
    """Measure a chunk in the type of ``scratch``. The deviations are views of its rows."""
    error, magnitude, first, second = scratch[:, : actual.size]
    values, reference = (_convert_in_buffer(actual, first), _convert_in_buffer(expected, second))
    if is_64_bit_integer(actual) or is_64_bit_integer(expected):
        error[:] = compute_difference(actual, expected)
    else:
        np.subtract(values, reference, error)
    np.abs(error, magnitude)
    noise, not_finite = _compute_dot(error, error), 0
    if not math.isfinite(noise):
        is_non_finite = ~(np.isfinite(values) & np.isfinite(reference))
        magnitude[is_non_finite] = np.where(
            compare_equal_or_nan(values[is_non_finite], reference[is_non_finite]), 0, np.inf
        )
        values, reference, error[is_non_finite] = (
            np.where(is_non_finite, 0, values),
            np.where(is_non_finite, 0, reference),
            0,
        )
        noise, not_finite = _compute_dot(error, error), int(np.count_nonzero(is_non_finite))
    pairs = (values, values), (reference, reference), (values, reference)
    sums = [float(np.einsum("i->", error)), noise, *(_compute_dot(*pair) for pair in pairs)]
    relative = np.divide(magnitude, np.abs(reference, first), first)
    deviations = magnitude, relative, divide_by_ulp(magnitude, reference, actual.dtype, error)
    # An element that is zero in both has the relative deviation 0 / 0, which fmax ignores.
    peaks = [float(np.fmax.reduce(each, initial=0)) for each in deviations]
    return _ChunkStatistics(deviations, peaks, sums, not_finite)


def _convert_in_buffer(values: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """Return ``values`` in the type of ``buffer``, copied into it if the types differ."""
    if values.dtype == buffer.dtype:
        return values
    buffer[:] = values
    return buffer


def _compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    blocked_length = a.size - a.size % _MAX_DOT_LENGTH
    rows = np.vecdot(
        a[:blocked_length].reshape(-1, _MAX_DOT_LENGTH),
        b[:blocked_length].reshape(-1, _MAX_DOT_LENGTH),
    )
    return sum(
        rows.tolist(),
        float(a[blocked_length:] @ b[blocked_length:]) if blocked_length < a.size else 0.0,
    )
