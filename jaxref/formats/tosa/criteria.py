"""TOSA's result criteria, with the parameters from a test's ``desc.json``.

All arrays are NumPy arrays. ``reference`` is the float64 result, not rounded to the output type.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import ml_dtypes
import numpy as np
from msgspec import Meta, Struct, field

from jaxref.tensors import is_float
from jaxref.tensors.dtypes import get_overflow_threshold
from jaxref.verify.criteria import compute_error_to_bound_ratio
from jaxref.verify.results import ElementwiseComparison

NonNegative = Annotated[float, Meta(ge=0)]
Mode = Literal[
    "EXACT",
    "ULP",
    "ABS_ERROR",
    "PRECOMPUTED",
    "MAX_RELATIVE",
    "REDUCE_PRODUCT",
    "DOT_PRODUCT",
    "FP_SPECIAL",
    "RESCALE_INEXACT",
]


class _Ulp(Struct):
    ulp: NonNegative
    ulp_lower: NonNegative = 0


class _AbsError(Struct):
    base_bound: NonNegative = 0
    lower_bound: NonNegative = 0
    normal_divisor: Annotated[float, Meta(gt=0)] = 1
    bound_as_magnitude: bool = False
    max_compare: NonNegative = 0


class _MaxRelative(Struct):
    max: NonNegative
    scale: NonNegative
    ulp_bound: NonNegative


class _ReduceProduct(Struct):
    n: Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _DotProduct(Struct):
    s: int
    ksb: NonNegative
    abs_bound: NonNegative | None = None
    variance_error_bound: NonNegative | None = None


class _RescaleInexact(Struct):
    unsigned_data: bool


class Rule(Struct):
    """One entry of ``meta.compliance.tensors``. A mode's parameters are in ``MODE_info``."""

    mode: Mode
    abs_error_info: _AbsError = field(default_factory=_AbsError)
    # `__post_init__` raises if the field of the selected mode is None, so users need no check.
    ulp_info: _Ulp = None  # type: ignore[assignment]
    max_relative_info: _MaxRelative = None  # type: ignore[assignment]
    reduce_product_info: _ReduceProduct = None  # type: ignore[assignment]
    dot_product_info: _DotProduct = None  # type: ignore[assignment]
    rescale_inexact_info: _RescaleInexact = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if getattr(self, f"{self.mode.lower()}_info", True) is None:
            raise ValueError(f"mode {self.mode} needs {self.mode.lower()}_info")

    def __str__(self) -> str:
        return f"TOSA {self.mode}"


def get_precision(dtype: np.dtype) -> tuple[float, float]:
    """Return a float type's epsilon and its smallest normal number."""
    info = ml_dtypes.finfo(dtype)
    return float(info.eps), float(info.tiny)


def _create_comparison(
    actual: np.ndarray, reference: np.ndarray, bound: np.ndarray, passes: np.ndarray
) -> ElementwiseComparison:
    """Return a comparison whose error-to-bound ratio exceeds 1 exactly where not ``passes``."""
    ratio = np.abs(actual.astype(np.float64) - reference) / bound
    error_to_bound_ratio = np.where(ratio <= 1, ratio, 0)
    if not passes.all():
        error_to_bound_ratio = np.where(
            passes, error_to_bound_ratio, np.where(ratio > 1, ratio, np.inf)
        )
    return ElementwiseComparison(
        actual, reference, np.broadcast_to(bound, reference.shape), error_to_bound_ratio
    )


def compare_exact(actual: np.ndarray, reference: np.ndarray) -> ElementwiseComparison:
    """Require equality. Zeros may have either sign, and subnormals may be flushed."""
    if is_float(actual.dtype):
        return compare_interval(actual, reference, np.zeros(()))
    return ElementwiseComparison(
        actual,
        reference,
        np.broadcast_to(0.0, reference.shape),
        compute_error_to_bound_ratio(actual, reference, 0),
    )


def compare_interval(
    actual: np.ndarray, reference: np.ndarray, outward: np.ndarray, inward: np.ndarray | None = None
) -> ElementwiseComparison:
    """Allow a magnitude from ``inward`` below the reference's to ``outward`` above it."""
    info, inward = ml_dtypes.finfo(actual.dtype), outward if inward is None else inward
    y, largest = actual.astype(np.float64), float(info.max)
    signed_actual, low, high = (
        np.where(reference < 0, -y, y),
        np.abs(reference) - inward,
        np.abs(reference) + outward,
    )
    low = np.where(np.abs(low) > largest, low * np.inf, low)
    high = np.where(high > largest, np.inf, high)
    passes = (low <= signed_actual) & (signed_actual <= high)
    if actual.dtype.itemsize > 1:
        passes |= (y == 0) & (low < float(info.tiny))
    elif actual.dtype == ml_dtypes.float8_e4m3fn:
        passes |= np.isnan(y) & (high == np.inf)
    passes = np.where(np.isnan(reference), np.isnan(y), passes | ~np.isfinite(outward))
    bound = (
        outward
        if inward is outward
        else np.where(signed_actual < np.abs(reference), inward, outward)
    )
    return _create_comparison(actual, reference, bound, passes)


def compare_ulps(actual: np.ndarray, reference: np.ndarray, rule: Rule) -> ElementwiseComparison:
    """Allow an error of the rule's number of ULPs of the reference."""
    (eps, tiny), info = get_precision(actual.dtype), rule.ulp_info
    normal = np.isfinite(reference) & (reference != 0)
    unit = np.where(normal, eps * np.maximum(np.ldexp(0.5, np.frexp(reference)[1]), tiny), 0)
    return compare_interval(
        actual, reference, info.ulp * unit, info.ulp_lower * unit if info.ulp_lower else None
    )


# The term of each function's tolerance that depends on its argument x, given abs(x).
ARGUMENT_TERMS = {
    "EXP": lambda magnitude: 2 * magnitude,
    "SIGMOID": lambda magnitude: 2 * (1 + magnitude),
    "TANH": lambda magnitude: 8 * magnitude,
    "LOG": lambda magnitude: np.full_like(magnitude, 5),
    "SIN": lambda magnitude: magnitude,
    "COS": lambda magnitude: 1 + magnitude,
}


def compute_function_tolerance(
    reference: np.ndarray, argument_term: np.ndarray, dtype: np.dtype, rule: Rule
) -> np.ndarray:
    """Return the tolerance of mode ABS_ERROR."""
    (eps, tiny), info = get_precision(dtype), rule.abs_error_info
    if info.bound_as_magnitude:
        magnitude = np.maximum(argument_term, tiny) * info.base_bound
    else:
        magnitude = np.maximum(np.abs(reference), tiny) * (info.base_bound + argument_term)
    tolerance = eps ** (1 / info.normal_divisor) * np.maximum(magnitude, info.lower_bound)
    return np.where(
        np.isfinite(argument_term) | (reference != 0), np.maximum(tolerance, info.max_compare), 0
    )


def compute_power_tolerance(
    reference: np.ndarray, x: np.ndarray, z: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Return the tolerance of ``x ** z``: the propagated error of ``exp(z * log(x))``."""
    eps, tiny = get_precision(dtype)
    exponent = z * np.log(x)
    error_bound = eps * np.maximum(5.5 * np.maximum(np.abs(exponent), tiny), 0.55 * np.abs(z))
    exp_error_ulps = (3 if dtype == np.float32 else 1) + 2 * np.abs(exponent + error_bound)
    tolerance = (
        reference * np.expm1(error_bound) + eps * np.maximum(reference, tiny) * exp_error_ulps
    )
    return np.where((x == 0) | (z == 0), 0, tolerance)


def compute_resize_tolerance(dtype: np.dtype, rule: Rule) -> np.ndarray:
    """Return the tolerance of mode MAX_RELATIVE."""
    (eps, tiny), info = get_precision(dtype), rule.max_relative_info
    return np.array(max(info.ulp_bound * eps * max(info.max, tiny), info.scale * info.max))


def compute_product_tolerance(reference: np.ndarray, dtype: np.dtype, rule: Rule) -> np.ndarray:
    """Return the tolerance of mode REDUCE_PRODUCT: 0.5 ULP for each factor."""
    eps, tiny = get_precision(dtype)
    return np.maximum(np.abs(reference), tiny) * (
        np.power(1 + eps / 2, rule.reduce_product_info.n) - 1
    )


def compare_inexact_rescale(
    actual: np.ndarray, operands: Sequence[np.ndarray], unsigned: tuple[bool, bool]
) -> ElementwiseComparison:
    """Allow the results of scaling in float32. ``unsigned`` is for the input and the output."""

    def reinterpret(values: np.ndarray, as_unsigned: bool) -> np.ndarray:
        return values.view(f"u{values.itemsize}") if as_unsigned else values

    x, multiplier, shift, x_zero_point, y_zero_point = operands
    centered = reinterpret(x, unsigned[0]).astype(np.int64) - reinterpret(x_zero_point, unsigned[0])
    scaled = np.ldexp(centered * multiplier.astype(np.float64), -shift.astype(int)).reshape(x.shape)
    shifted, actual = (
        scaled + reinterpret(y_zero_point, unsigned[1]).item(),
        reinterpret(actual, unsigned[1]),
    )
    error_bound, limits = (
        0.5 + (3 * np.abs(scaled) + np.abs(shifted)) / 2**24,
        np.iinfo(actual.dtype),
    )
    low, reference, high = (
        np.clip(values, limits.min, limits.max)
        for values in (np.ceil(shifted - error_bound), shifted, np.floor(shifted + error_bound))
    )
    return _create_comparison(actual, reference, error_bound, (low <= actual) & (actual <= high))


def compare_special_values(
    actual: np.ndarray, reference: np.ndarray, absolute_sum: np.ndarray
) -> ElementwiseComparison:
    """Require only that NaN, infinities and signs agree."""
    y = actual.astype(np.float64)
    finite = np.isfinite(y) & np.isfinite(reference) & (np.signbit(y) == np.signbit(reference))
    passes = (
        finite | (y == reference) | (np.isnan(y) & (np.isnan(reference) | np.isnan(absolute_sum)))
    )
    return _create_comparison(actual, reference, np.array(np.inf), passes)


def compare_dot_product(
    actual: np.ndarray, reference: np.ndarray, absolute_sum: np.ndarray, rule: Rule
) -> tuple[ElementwiseComparison, str | None]:
    """Check sums against ``absolute_sum``, the sums of their terms' magnitudes.

    Also return a reason if the variance or the bias of the errors exceeds its limit.
    """
    (eps, tiny), info = get_precision(actual.dtype), rule.dot_product_info
    max_error = 2 * info.ksb if info.abs_bound is None else info.abs_bound
    variance = 1.6 * info.ksb if info.variance_error_bound is None else info.variance_error_bound
    y, unit = actual.astype(np.float64), np.maximum(absolute_sum * (eps / 2), tiny)
    overflows = absolute_sum * (1 + max_error * eps / 2) >= get_overflow_threshold(actual.dtype)
    # e4m3 has no infinity to overflow to.
    is_unconstrained = np.isnan(absolute_sum) | (
        overflows & (actual.dtype != ml_dtypes.float8_e4m3fn)
    )
    errors = np.where(
        is_unconstrained | np.isnan(reference) | (absolute_sum == 0), 0, (y - reference) / unit
    )
    passes = np.where(absolute_sum == 0, (y == 0) & (reference == 0), np.abs(errors) <= max_error)
    passes = np.where(np.isnan(reference), np.isnan(y), passes)
    comparison = _create_comparison(
        actual, reference, np.where(is_unconstrained, np.inf, max_error * unit), passes
    )
    squares, total, max_squares = np.vdot(errors, errors), errors.sum(), variance * errors.size
    if squares > max_squares:
        mean = squares / errors.size
        return (
            comparison,
            f"the mean squared error is {mean:.3g} units, above the limit {variance:.3g}",
        )
    if info.s in (3, 4, 5) and abs(total) > math.sqrt(10 * max_squares):
        return comparison, (
            f"the errors are biased: their sum is {total:.3g} units, beyond the limit"
            f" {math.sqrt(10 * max_squares):.3g}"
        )
    return comparison, None
