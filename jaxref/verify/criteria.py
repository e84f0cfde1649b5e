"""Criteria that a user may give in place of derived bounds. Nothing here imports JAX."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors import is_float
from jaxref.tensors.conversion import (
    compare_equal_or_nan,
    compute_difference,
    get_ulp,
    round_to_nearest,
)
from jaxref.tensors.dtypes import get_overflow_threshold

# The deviations passed to ``is_certain_pass`` may have been computed in float32.
_FLOAT32_MARGIN = 1 - 2.0**-20


def compute_error_to_bound_ratio(
    actual: np.ndarray,
    expected: np.ndarray,
    bound: np.ndarray | float,
    bound_may_overflow: bool = True,
) -> np.ndarray:
    """Return each element's error over its bound. NaN and infinity must match: 0, or infinite.

    An overflow matches an expected value too large for the type. With ``bound_may_overflow``, it
    also matches one whose magnitude plus ``bound`` is too large.
    """
    with np.errstate(all="ignore"):
        error = np.abs(compute_difference(actual, expected))
        ratio = error / bound
        if np.isfinite(ratio).all():
            return ratio
        matches = error == 0
        if is_float(actual.dtype) and not np.isfinite(error).all():
            values, reference = actual.astype(np.float64), expected.astype(np.float64)
            margin = bound if bound_may_overflow else 0
            matches = matches | match_non_finite(values, reference, margin, actual.dtype)
        return np.where(matches, 0, np.where(np.isfinite(error), ratio, np.inf))


def match_non_finite(actual: Any, expected: Any, margin: Any, dtype: np.dtype) -> Any:
    """Mark where ``actual`` equals ``expected``, or is the overflow of a value within ``margin``.

    Both are NumPy or JAX arrays that were widened to float64, ``actual`` from ``dtype``.
    """
    xp = expected.__array_namespace__()
    with np.errstate(all="ignore"):
        limits = np.array([-np.inf, np.inf]).astype(dtype).astype(np.float64)
    overflows = xp.abs(expected) + margin >= get_overflow_threshold(dtype)
    is_overflow = compare_equal_or_nan(actual, xp.where(xp.signbit(expected), *limits))
    return compare_equal_or_nan(actual, expected) | (overflows & is_overflow)


class Criterion(ABC):
    """A rule for how far an element may be from the reference. It is hashable; ``str`` names it."""

    def applies_to(self, dtype: np.dtype) -> bool:
        """Tell whether ``check`` uses this rule for a tensor of this type."""
        return is_float(dtype)

    @abstractmethod
    def compute_bound(self, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the allowed distance from each element, for a tensor of type ``dtype``."""

    def compute_ratio(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return each element's error divided by its bound: above 1 where it fails."""
        # However wide a user's bound is, it does not admit an infinity.
        return compute_error_to_bound_ratio(
            actual, expected, self.compute_bound(expected, actual.dtype), bound_may_overflow=False
        )

    def is_certain_pass(self, absolute: Any, relative: Any, ulps: Any) -> Any:
        """Return where these finite deviations certainly pass, without computing the bounds."""
        return np.zeros_like(absolute, bool)


@dataclass(frozen=True)
class Tolerance(Criterion):
    """``abs(actual - expected) <= atol + rtol * abs(expected)``."""

    rtol: float = 0.0
    atol: float = 0.0

    def compute_bound(self, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self.atol + self.rtol * _compute_magnitudes(expected)

    def is_certain_pass(self, absolute: Any, relative: Any, ulps: Any) -> Any:
        return (
            (absolute == 0)
            | (absolute < self.atol * _FLOAT32_MARGIN)
            | (relative < self.rtol * _FLOAT32_MARGIN)
        )

    def __str__(self) -> str:
        return f"rtol {self.rtol:g}, atol {self.atol:g}"


@dataclass(frozen=True)
class Ulps(Criterion):
    """At most ``count`` ULP of the actual tensor's type, at the expected value."""

    count: float

    def applies_to(self, dtype: np.dtype) -> bool:
        return dtype != np.bool_

    def compute_bound(self, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self.count * get_ulp(expected, dtype)

    def is_certain_pass(self, absolute: Any, relative: Any, ulps: Any) -> Any:
        return ulps < self.count * _FLOAT32_MARGIN

    def __str__(self) -> str:
        return f"{self.count:g} ULP"


@dataclass(frozen=True)
class Percent(Criterion):
    """DPDK's rule: ``100 * abs(actual - expected) / abs(expected) <= percent``.

    So a zero reference needs a zero output, and a NaN or an infinity fails even against itself.
    """

    percent: float

    def compute_bound(self, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self.percent * _compute_magnitudes(expected) / 100

    def compute_ratio(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        finite = np.isfinite(actual) & np.isfinite(expected)
        return np.where(finite, super().compute_ratio(actual, expected), np.inf)

    def is_certain_pass(self, absolute: Any, relative: Any, ulps: Any) -> Any:
        return (absolute == 0) | (relative < self.percent / 100 * _FLOAT32_MARGIN)

    def __str__(self) -> str:
        return f"{self.percent:g} percent"


@dataclass(frozen=True)
class Exact(Criterion):
    """Equal values, where NaN equals NaN. With ``bits``, -0 and +0 differ, and so may two NaNs.

    With ``rounds_reference``, the reference is first rounded to the actual's type.
    """

    bits: bool = False
    rounds_reference: bool = False

    def applies_to(self, dtype: np.dtype) -> bool:
        return True

    def compute_bound(self, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
        with np.errstate(all="ignore"):
            return _compute_magnitudes(
                compute_difference(self._round_expected(expected, dtype), expected)
            )

    def compute_ratio(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        reference = self._round_expected(expected, actual.dtype)
        with np.errstate(all="ignore"):
            if not (is_float(actual.dtype) and is_float(reference.dtype)):
                matches = compute_difference(actual, reference) == 0
            elif self.bits and actual.dtype == reference.dtype and not self.rounds_reference:
                matches = actual.view(f"u{actual.itemsize}") == reference.view(
                    f"u{actual.itemsize}"
                )
            else:
                # Across types, and in a float64 reference, a NaN's bit pattern is arbitrary.
                a, b = actual.astype(np.float64), reference.astype(np.float64)
                matches = compare_equal_or_nan(a, b)
                if self.bits:
                    matches = matches & ((np.signbit(a) == np.signbit(b)) | np.isnan(a))
        return np.where(matches, 0.0, np.inf)

    def is_certain_pass(self, absolute: Any, relative: Any, ulps: Any) -> Any:
        return (absolute == 0) & (not self.bits)

    def _round_expected(self, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return (
            round_to_nearest(expected, dtype)
            if self.rounds_reference and is_float(dtype)
            else expected
        )

    def __str__(self) -> str:
        return "equal bits" if self.bits else "exact"


def _compute_magnitudes(values: np.ndarray) -> np.ndarray:
    """Return absolute values in float64, with 0 for NaN and infinity."""
    magnitudes = np.abs(values.astype(np.float64, copy=False))
    return (
        magnitudes
        if magnitudes.max(initial=0) < np.inf
        else np.where(np.isfinite(magnitudes), magnitudes, 0.0)
    )


def choose_criterion(
    *,
    exact: bool = False,
    ulp: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tolerance: float | None = None,
    rounds_reference: bool = True,
) -> Criterion | None:
    """Return the criterion that these options name, or None if they name none.

    ``tolerance`` is DPDK's, in percent. ``rounds_reference`` is passed to ``Exact``.

    >>> print(choose_criterion(ulp=2), choose_criterion(tolerance=0), sep="; ")
    2 ULP; equal bits
    """
    numbers = {"ulp": ulp, "rtol": rtol, "atol": atol, "tolerance": tolerance}
    specified = {name: value for name, value in numbers.items() if value is not None}
    for name, value in specified.items():
        if not 0 <= value < np.inf:
            raise JaxrefError(f"{name} {value:g}: a tolerance must be finite and not negative")
    option_names = ["exact"] * exact + list(specified)
    if len(option_names) > 1 and option_names != ["rtol", "atol"]:
        raise JaxrefError(f"{' and '.join(option_names)} are different criteria; give one")
    if not option_names:
        return None
    if exact or ulp == 0 or tolerance == 0:
        return Exact(bits=tolerance == 0, rounds_reference=rounds_reference)
    if ulp is not None:
        return Ulps(ulp)
    return Tolerance(rtol or 0.0, atol or 0.0) if tolerance is None else Percent(tolerance)
