"""Reducing a tensor's elements to a few statistics for each sample."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.graph.interpreter import widen_to_float64
from jaxref.ops.core.guards import fence
from jaxref.ops.core.rounding import get_working_type
from jaxref.ops.error_bounds.model import get_epsilon
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.tensors import get_element_type, is_float
from jaxref.tensors.conversion import compute_difference
from jaxref.verify.bounds import BoundedReference
from jaxref.verify.criteria import Criterion, compute_error_to_bound_ratio, match_non_finite
from jaxref.verify.results import ElementwiseComparison, Mismatch

MAX_LISTED_MISMATCHES = 5
_BLOCK_ELEMENTS = 1 << 15
# The inverse square of a smaller bound may overflow.
_MIN_BOUND = 1e-140

STATISTICS_DTYPE = np.dtype(
    [
        (name, np.float64)
        for name in (
            "mismatches",
            "max_ratio",  # the largest error over its bound
            "max_error",  # the largest finite error
            "score_count",  # how many elements have a score, which is error / sigma
            "independent_count",  # how many of those scores can be taken as independent
            "score_sum",
            "outward_sum",  # of scores signed so that positive is away from zero
            "score_squares",
            "drift_sum",  # of half the drift's magnitude, in standard deviations
            "drift_squares",
            "one_ulp_squares",  # of one working-type epsilon of each value
            "variances",
            "bound_squares",
            "bounded_count",  # elements whose bound is not 0
            "inverse_bound_squares",  # of those
            "value_squares",
            "error_squares",  # of the finite errors
            "bound_exceeds_value_count",  # excluding bounds in the subnormal range
            "size",
            "nan_count",  # elements whose reference is NaN
            "within_ulp_inward",  # 16-bit elements up to a ULP nearer zero than the reference
            "past_half_ulp_inward",  # those of them that rounding to nearest would not give
            "shiftable_count",  # quantized elements that may be off by 1 LSB
            "multi_step_count",  # quantized elements that may be off by 2 LSB or more
            "unclamped",  # shiftable elements, and the others that are not at an end of the range
            "lowest",  # the ends of that range
            "highest",
            "at_lowest",  # the elements there that are not shiftable
            "at_highest",
            "undetected_squares",  # of the weakest noise that fails; NaN if that is unknown
            "device_count",  # of the simulation that decided, if one did
            "spread_ratio",  # the squared error that it accepts, over that of a wrong result
        )
    ]
)
_MERGE_FUNCTIONS: dict[str, Any] = {
    "max_ratio": np.max,
    "max_error": np.max,
    "lowest": np.min,
    "highest": np.max,
}


@dataclass(frozen=True)
class ErrorStatistics:
    """``STATISTICS_DTYPE`` for each of some samples, and their worst elements."""

    per_sample: np.ndarray
    worst: list[Mismatch]


def compare_elements(
    actual: np.ndarray, estimate: BoundedReference, criterion: Criterion | None
) -> ElementwiseComparison:
    """Check each element, by ``criterion`` or else by its derived bound."""
    expected = estimate.value
    if criterion is not None:
        bound = criterion.compute_bound(expected, actual.dtype)
        return ElementwiseComparison(
            actual, expected, bound, criterion.compute_ratio(actual, expected)
        )
    with np.errstate(invalid="ignore"):
        bound = _select_bound(np.asarray(actual), estimate)
    ratio = compute_error_to_bound_ratio(actual, expected, bound)
    if np.isinf(ratio).any():
        ratio = np.where(bound == np.inf, 0, ratio)
    return ElementwiseComparison(actual, expected, bound, ratio)


def compute_statistics(
    actual: np.ndarray, estimate: BoundedReference, criterion: Criterion | None, first_sample: int
) -> ErrorStatistics:
    """Check the samples along each array's leading axis. The first has index ``first_sample``."""
    count, shape = len(actual), actual.shape[1:]
    assert estimate.value.shape == actual.shape
    statistics = np.zeros(count, STATISTICS_DTYPE)
    if (
        estimate.bound is None
        and not is_float(actual.dtype)
        and np.array_equal(actual, estimate.value)
    ):
        values = actual.reshape(count, -1)
        statistics["value_squares"] = np.einsum("ij,ij->i", values, values, dtype=np.float64)
        return ErrorStatistics(statistics, [])
    worst: list[Mismatch] = []
    actual = actual.reshape(count, -1)
    flat = BoundedReference(*(_flatten_samples(part, count) for part in estimate))
    if estimate.step is not None:
        values = flat.value.astype(np.float64)
        statistics["lowest"] = values.min(1, initial=np.inf)
        statistics["highest"] = values.max(1, initial=-np.inf)
    with np.errstate(all="ignore"):
        for rows, columns in _split_into_blocks(*actual.shape):
            part = BoundedReference(
                *(x if x is None or x.shape[1] == 1 else x[:, columns] for x in flat)
            )
            part = BoundedReference(*(x if x is None else x[rows] for x in part))
            comparison = compare_elements(actual[rows, columns], part, criterion)
            _accumulate_block(statistics[rows], comparison, part)
            for row, column in _find_worst_indices(comparison):
                index = np.unravel_index(columns.start + column, shape)
                numbers = (
                    x[row, column].item()
                    for x in (comparison.expected, comparison.actual, comparison.bound)
                )
                worst.append(
                    Mismatch(first_sample + rows.start + row, tuple(map(int, index)), *numbers)
                )
            worst = select_worst(worst)
    statistics["size"] = actual.shape[1]
    if estimate.independent_error_count is not None:
        statistics["independent_count"] = np.minimum(
            statistics["score_count"], estimate.independent_error_count
        )
    return ErrorStatistics(statistics, worst)


def merge_tile_statistics(tiles: np.ndarray) -> np.ndarray:
    """Return each sample's statistics, from those of its tiles along the second axis."""
    statistics: np.ndarray = np.zeros(len(tiles), STATISTICS_DTYPE)
    for name, values in _merge_fields(tiles).items():
        statistics[name] = values
    return statistics


def pool_statistics(samples: Any) -> dict[str, Any]:
    """Return the statistics of all ``samples`` as one, as if no two errors were correlated."""
    pooled = _merge_fields({name: samples[name][None] for name in STATISTICS_DTYPE.names or ()})
    return pooled | {"independent_count": pooled["score_count"]}


def _merge_fields(parts: Any) -> dict[str, Any]:
    """Merge along the second axis. Each field of ``parts`` is a NumPy or a JAX array."""
    names = STATISTICS_DTYPE.names or ()
    merged = {name: _MERGE_FUNCTIONS.get(name, np.sum)(parts[name], 1) for name in names}
    # The ends of a part's range need not be those of the whole.
    for end in ("lowest", "highest"):
        inside = (merged["lowest"] < parts[end].T) & (merged["highest"] > parts[end].T)
        merged["unclamped"] += (parts[f"at_{end}"].T * inside).sum(0)
    return merged


def select_worst(mismatches: Iterable[Mismatch]) -> list[Mismatch]:
    """Return the mismatches that are furthest outside their bounds."""

    def get_severity(mismatch: Mismatch) -> float:
        error = abs(mismatch.actual - mismatch.expected)
        return float(_compute_severity(np.float64(error), np.float64(mismatch.bound)))

    return heapq.nlargest(MAX_LISTED_MISMATCHES, mismatches, get_severity)


def _compute_severity(error: np.ndarray | np.float64, bound: np.ndarray | np.float64) -> np.ndarray:
    """Return a sort key: error / bound, or a multiple of the error where the bound is zero."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(error / np.maximum(bound, 1e-200), nan=np.inf)


def _flatten_samples(part: np.ndarray | None, count: int) -> np.ndarray | None:
    return None if part is None else part.reshape(count, -1)


def _split_into_blocks(samples: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Yield the row and column slices of blocks that fit in cache."""
    rows_per_block = max(_BLOCK_ELEMENTS // max(size, 1), 1)
    for row in range(0, samples, rows_per_block):
        for column in range(0, size, _BLOCK_ELEMENTS):
            yield slice(row, row + rows_per_block), slice(column, column + _BLOCK_ELEMENTS)


def _accumulate_block(
    statistics: np.ndarray, comparison: ElementwiseComparison, estimate: BoundedReference
) -> None:
    expected = comparison.expected.astype(np.float64, copy=False)
    error = comparison.actual.astype(np.float64) - expected
    if not np.isfinite(error.sum()):
        statistics["nan_count"] += np.isnan(expected).sum(1)
        expected, error, estimate = _mask_non_finite(expected, error, estimate)
    ratio = comparison.error_to_bound_ratio.max(1)
    if (ratio > 1).any():
        statistics["mismatches"] += np.count_nonzero(comparison.failing, 1)
    statistics["max_ratio"] = np.maximum(statistics["max_ratio"], ratio)
    statistics["max_error"] = np.maximum(
        statistics["max_error"], np.maximum(error.max(1), -error.min(1))
    )
    ends = statistics["lowest"], statistics["highest"]
    if estimate.bound is None:
        bounds = np.broadcast_to(comparison.bound, error.shape)
        for name, sums in _sum_inverse_squares(bounds) if comparison.bound.any() else ():
            statistics[name] += sums
    for name, sums in _sum_rows(comparison.actual.dtype, expected, error, estimate, *ends):
        statistics[name] += sums


def _mask_non_finite(
    expected: Any, error: Any, estimate: BoundedReference
) -> tuple[Any, Any, BoundedReference]:
    """Return the arguments with zeros where ``error`` is not finite, for NumPy or JAX arrays."""
    xp, bound, drift = error.__array_namespace__(), estimate.bound, estimate.drift
    finite = xp.isfinite(error)
    estimate = estimate._replace(
        bound=None if bound is None else xp.where(finite | (bound == np.inf), bound, 0),
        drift=None if drift is None else xp.where(finite, drift, 0),
    )
    return xp.where(finite, expected, 0), xp.where(finite, error, 0), estimate


@jax.jit
def compute_statistics_on_device(actual: jax.Array, estimate: BoundedReference) -> jax.Array:
    """Return the ``STATISTICS_DTYPE`` of one sample, inside a compiled program."""
    estimate = BoundedReference(*(x if x is None else jnp.reshape(x, (1, -1)) for x in estimate))
    dtype, actual = actual.dtype, widen_to_float64(actual).reshape(1, -1)
    expected = as_float64(estimate.value)
    error, bound = as_float64(actual) - expected, _select_bound(as_float64(actual), estimate)
    distance = jnp.abs(compute_difference(actual, estimate.value))
    matches = (distance == 0) | (bound == np.inf)
    if is_float(dtype):
        matches |= ~jnp.isfinite(error) & match_non_finite(actual, expected, bound, dtype)
    ratio = jnp.where(matches, 0, jnp.where(distance < np.inf, distance / bound, np.inf))
    ends = expected.min(1, initial=np.inf), expected.max(1, initial=-np.inf)
    nan_count = jnp.isnan(expected).sum(1)
    expected, error, estimate = _mask_non_finite(expected, error, estimate)
    statistics = {
        "mismatches": (~(ratio <= 1)).sum(1),
        "nan_count": nan_count,
        "max_ratio": ratio.max(1, initial=0),
        "max_error": jnp.abs(error).max(1, initial=0),
        "size": jnp.full(1, actual.size),
    }
    if estimate.step is not None:
        statistics["lowest"], statistics["highest"] = ends
    statistics |= dict(_sum_rows(dtype, expected, error, estimate, *ends))
    if "score_count" in statistics:
        statistics["independent_count"] = jnp.minimum(
            statistics["score_count"], estimate.independent_error_count[0]
        )
    # One array is one transfer to the host.
    return jnp.concatenate(
        [as_float64(statistics.get(name, jnp.zeros(1))) for name in STATISTICS_DTYPE.names or ()]
    )


def read_device_statistics(rows: np.ndarray) -> np.ndarray:
    """Return results of ``compute_statistics_on_device`` as an array of ``STATISTICS_DTYPE``."""
    return np.array(rows, order="C").view(STATISTICS_DTYPE).reshape(-1)


def _sum_rows(
    dtype: np.dtype,
    expected: Any,
    error: Any,
    estimate: BoundedReference,
    lowest: Any,
    highest: Any,
) -> Iterator[tuple[str, Any]]:
    """Yield the ``STATISTICS_DTYPE`` that are sums over each row, for NumPy or JAX arrays."""
    xp, bound = error.__array_namespace__(), estimate.bound
    yield "error_squares", _compute_row_dots(error, error)
    yield "value_squares", (squares := _compute_row_dots(expected, expected))
    if bound is None:
        return
    yield "bound_squares", _compute_row_dots(bound, bound)
    yield from _sum_inverse_squares(bound)
    if estimate.step is not None:
        shiftable, low, high = bound >= estimate.step, lowest[:, None], highest[:, None]
        yield "multi_step_count", (bound >= 2 * estimate.step).sum(1)
        yield "shiftable_count", shiftable.sum(1)
        yield "unclamped", (shiftable | ((expected > low) & (expected < high))).sum(1)
        yield "at_lowest", (~shiftable & (expected == low)).sum(1)
        yield "at_highest", (~shiftable & (expected == high) & (high > low)).sum(1)
        return
    if not is_float(dtype):
        return
    subnormal_margin = get_element_type(dtype).smallest_normal * 4
    yield (
        "bound_exceeds_value_count",
        xp.count_nonzero(bound > xp.abs(expected) + subnormal_margin, axis=1),
    )
    # XLA would turn a division by a plain square root into its far slower rsqrt.
    sigma = xp.sqrt(estimate.variance) + np.sqrt(np.finfo(np.float64).tiny)
    scores = error / sigma
    if estimate.drift is not None:
        # A conforming device has any fraction of the drift, so scores start from half of it.
        middle = estimate.drift / (2 * sigma)
        scores -= middle
        yield "drift_sum", xp.abs(middle).sum(1)
        yield "drift_squares", _compute_row_dots(middle, middle)
    yield "score_count", (estimate.variance > 0).sum(1)
    yield "variances", estimate.variance.sum(1)
    yield "one_ulp_squares", squares * get_epsilon(get_working_type(dtype)) ** 2
    yield "score_sum", scores.sum(1)
    yield "outward_sum", _compute_row_dots(scores, xp.sign(expected))
    yield "score_squares", _compute_row_dots(scores, scores)
    if get_element_type(dtype).bits == 16:
        binade = (expected.view(np.int64) & (2047 << 52)).view(np.float64)
        inward = -error * xp.sign(expected) / (get_epsilon(dtype) * xp.where(binade > 0, binade, 1))
        within = (inward > -0.01) & (inward < 1.01)
        yield "within_ulp_inward", within.sum(1)
        yield "past_half_ulp_inward", (within & (inward > 0.5)).sum(1)


def _sum_inverse_squares(bound: Any) -> Iterator[tuple[str, Any]]:
    xp, is_bounded = bound.__array_namespace__(), bound > _MIN_BOUND
    inverse = is_bounded / (bound + _MIN_BOUND)
    yield "bounded_count", xp.count_nonzero(is_bounded, axis=1)
    yield "inverse_bound_squares", _compute_row_dots(inverse, inverse)


def _select_bound(actual: Any, estimate: BoundedReference) -> Any:
    """Return each element's bound on the side of the reference on which ``actual`` lies."""
    xp, bound = actual.__array_namespace__(), estimate.bound
    if bound is None:
        return xp.broadcast_to(0.0, actual.shape)
    if estimate.error_sign is not None:
        has_opposite_sign = (
            actual.astype(np.float64) - estimate.value
        ) * estimate.error_sign < -estimate.step / 2
        bound = xp.where(has_opposite_sign & (bound < np.inf), 0, bound)
    if estimate.drift is not None:
        opposed = (actual.astype(np.float64) - estimate.value) * estimate.drift < 0
        bound = xp.where(opposed, xp.maximum(bound - xp.abs(estimate.drift), 0), bound)
    return bound


def _compute_row_dots(a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray):
        # np.vecdot would wake BLAS's threads, which then spin on the cores that XLA needs.
        return np.einsum("ij,ij->i", a, b)
    # On a CPU, XLA fuses a square into a sum efficiently, but not a product of two arrays.
    return (a * a if a is b else fence(a * b)).sum(1)


def _find_worst_indices(comparison: ElementwiseComparison) -> list[tuple[int, int]]:
    if comparison.error_to_bound_ratio.max() <= 1:
        return []
    rows, columns = np.nonzero(comparison.failing)
    error = np.abs(
        comparison.actual[rows, columns].astype(np.float64) - comparison.expected[rows, columns]
    )
    order = np.argsort(-_compute_severity(error, comparison.bound[rows, columns]), kind="stable")[
        :MAX_LISTED_MISMATCHES
    ]
    return list(zip(rows[order].tolist(), columns[order].tolist(), strict=True))
