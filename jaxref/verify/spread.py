"""Comparing a device with the spread of simulated ones: as a whole, and for bias over a batch.

An energy is the sum of a tensor's squared errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxref.ops.error_bounds.model import SIGMAS
from jaxref.tensors import get_element_type, is_float
from jaxref.verify.bounds import BoundedReference

# A device's RMS error may be this multiple of the simulated devices'.
_RMS_MARGIN = 1.5
# A quantized or discrete tensor may also have this many elements at their bounds. Its flips are
# rare events, whose rate a few devices do not show.
_MAX_RARE_FLIPS = 4
# The fraction of the simulated RMS error that may be systematic, as that of a rounded scalar is.
_MAX_SYSTEMATIC_FRACTION = 0.4
# However far conforming devices are apart, their results keep this fraction of their magnitude.
_MIN_MAGNITUDE_FRACTION, _MIN_MAGNITUDE_SIZE = 0.25, 32
# The tight limit on the relative RMS error is this multiple of the result's rounding, and in
# float32 what a few operators lose.
_TIGHT_ROUNDINGS, _TIGHT_FLOAT32_EPSILONS = 2, 4
# One rounding has a relative RMS error of 0.21 epsilons, on average over a binade.
_ROUNDING_EPSILONS = 0.21
_MIN_BATCH_LENGTH = 4
_MIN_MASK_MAGNITUDE, _MIN_MASK_RATIO = 900.0, 32.0
# If noise and signal are normal and equally strong, 87% of the values are within 1.5 deviations.
_MAX_NOISE_FRACTION = 0.8


def get_tight_limit(dtype: np.dtype) -> float:
    """Return the relative RMS error that conforms after any operators. It is 0 for integers."""
    if not is_float(dtype):
        return 0.0
    element_type = get_element_type(dtype)
    if element_type.bits < 32:
        return _TIGHT_ROUNDINGS * _ROUNDING_EPSILONS * element_type.epsilon
    return _TIGHT_FLOAT32_EPSILONS * element_type.epsilon


def find_masked_elements(expected: np.ndarray) -> np.ndarray:
    """Mark the huge values of a mask, such as -10000, which would hide the errors of all others."""
    magnitudes = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0))
    is_masked = magnitudes >= max(magnitudes.max(initial=0) / 4, _MIN_MASK_MAGNITUDE)
    others = magnitudes[~is_masked]
    has_gap = others.size and _MIN_MASK_RATIO * others.max() < magnitudes.max()
    return is_masked & bool(has_gap and is_float(expected.dtype))


def add_tight_bounds(expected: np.ndarray, dtype: np.dtype) -> BoundedReference:
    """Return the reference of one sample with the bounds of ``get_tight_limit``."""
    if not is_float(dtype) or not expected.size:
        return BoundedReference(expected)
    magnitudes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    floor = np.quantile(magnitudes[~find_masked_elements(magnitudes)], 0.25)
    deviation = get_tight_limit(dtype) * (magnitudes + 4 * floor)
    return BoundedReference(expected, SIGMAS * deviation, np.square(deviation))


@dataclass(frozen=True)
class SpreadResult:
    """One sample of one tensor, beside the simulated devices."""

    reason: str | None
    """Why it fails as a whole, or None."""
    energy: float
    mean_energy: float
    """That of the simulated devices."""
    max_energy: float
    """The largest energy that passes."""
    spread_ratio: float
    """``max_energy`` over the energy of a wrong answer, which is that of a constant one."""


def compare_with_spread(
    actual: np.ndarray, estimate: BoundedReference, errors: Sequence[np.ndarray]
) -> SpreadResult:
    """Test one sample's RMS error, gain, mean error and magnitude."""
    if estimate.bound is not None and np.isinf(estimate.bound).any():
        return SpreadResult(None, 0.0, np.inf, np.inf, 0.0)
    if (is_masked := find_masked_elements(estimate.value)).any():
        actual, *errors = (x[~is_masked] for x in (actual, *errors))
        bound = np.broadcast_to(0 if estimate.bound is None else estimate.bound, is_masked.shape)
        estimate = estimate._replace(value=estimate.value[~is_masked], bound=bound[~is_masked])
    expected = _to_finite_vector(estimate.value)
    error = _to_finite_vector(actual.astype(np.float64) - estimate.value)
    signal = expected if is_float(actual.dtype) else expected - expected.mean()
    signal_energy = _compute_dot(signal, signal)
    signal_norm = np.sqrt(signal_energy) or 1.0

    def measure_error(error: np.ndarray) -> list[float]:
        """Return its energy, and its projections on the signal and on a constant."""
        gain = _compute_dot(error, signal) / signal_norm
        return [_compute_dot(error, error), gain, error.sum() / np.sqrt(error.size)]

    energy, *projections = measured = measure_error(error)
    simulated = np.array([measure_error(_to_finite_vector(x)) for x in errors])
    mean_energy = simulated[:, 0].mean()
    # The errors of a few elements, or of one that dominates, vary as much as one element's does.
    is_discrete = estimate.step is not None or not is_float(actual.dtype)
    bounds = np.zeros(1) if estimate.bound is None else _to_finite_vector(estimate.bound)
    count = min(_MAX_RARE_FLIPS if is_discrete else 1, bounds.size)
    element_energy = np.square(np.partition(bounds, -count)[-count:]).sum()
    max_energy = max(_compute_limit(simulated[:, 0]), mean_energy + element_energy)
    spread_ratio = max_energy / signal_energy if signal_energy else np.inf if max_energy else 0.0
    # A few large values must not hide that all the others are noise.
    variances = sum(np.square(_to_finite_vector(x)) for x in errors) / len(errors)
    is_noise = (signal != 0) & (np.square(signal) < _RMS_MARGIN**2 * variances)
    if is_noise.sum() > _MAX_NOISE_FRACTION * np.count_nonzero(signal):
        spread_ratio = max(spread_ratio, 1.0)

    def format_relative(value: float) -> str:
        return f"{value / signal_norm:.2g}"

    reason = None
    margin = np.sqrt(_MAX_SYSTEMATIC_FRACTION**2 * mean_energy + element_energy)
    for label, value, column in zip(("gain", "mean"), projections, simulated.T[1:], strict=True):
        radius = SIGMAS * column.std() + margin
        if not min(column.mean(), 0) - radius <= value <= max(column.mean(), 0) + radius:
            reason = (
                f"its {label} is off by {format_relative(value)} of its RMS value, and that of"
                f" simulated devices by at most {format_relative(np.abs(column).max())}"
            )
    if energy > max_energy:
        reason = (
            f"its relative RMS error is {format_relative(np.sqrt(energy))}, and that of simulated"
            f" devices at most {format_relative(np.sqrt(simulated[:, 0].max()))}"
        )
    # The energy of signal + error, without the error's mean for integers.
    rows = np.array([measured, *simulated])
    powers = signal_energy + rows[:, 0] + 2 * signal_norm * rows[:, 1] * (signal_energy > 0)
    powers -= np.square(rows[:, 2]) * (not is_float(actual.dtype))
    min_power = _MIN_MAGNITUDE_FRACTION**2 * min(powers[1:].min(), signal_energy)
    if error.size >= _MIN_MAGNITUDE_SIZE and max(powers[0], 0) < min_power:
        reason = reason or "its values are far smaller than those of any simulated device"
    return SpreadResult(reason, energy, mean_energy, max_energy, spread_ratio)


class BatchBias:
    """Tests whether a device errs alike in different samples, more than simulated devices do."""

    def __init__(self) -> None:
        self._sums: list[np.ndarray] = []
        self._energies = np.zeros(1)
        self._sample_count = 0

    def add_sample(self, errors: Sequence[np.ndarray], max_energy: float) -> None:
        """Add the device's error, followed by those of the same simulated devices each time."""
        if not 0 < max_energy < np.inf:
            return
        scaled = [_to_finite_vector(error) / np.sqrt(max_energy) for error in errors]
        self._energies = self._energies + [_compute_dot(x, x) for x in scaled]
        self._sums = list(map(np.add, self._sums, scaled)) or scaled
        self._sample_count += 1

    def describe_failure(self) -> str | None:
        """Return why the samples fail together, or None if they pass."""
        if (count := self._sample_count) < _MIN_BATCH_LENGTH:
            return None
        # The energy of a sum, less that of its terms, adds the products of all pairs of samples.
        totals = np.array([_compute_dot(x, x) for x in self._sums])
        shared, *simulated = totals - self._energies
        mean_energy = self._energies[1:].mean()
        limit = _compute_limit(np.abs(simulated)) + SIGMAS**2 * mean_energy / self._sums[0].size
        # Where similar samples make all devices err alike, the batch is no more evidence than one.
        correlations = np.maximum(simulated, 0) / np.maximum(
            self._energies[1:], np.finfo(float).tiny
        )
        limit = max(limit, count * correlations.mean())
        if shared <= limit + _MAX_SYSTEMATIC_FRACTION**2 * (count - 1) * mean_energy:
            return None
        ratio = np.sqrt(totals[0] / max(totals[1:].max(), np.finfo(float).tiny))
        return (
            f"its errors are biased: their mean over {count:,} samples is {ratio:.2g} times that of"
            " any simulated device"
        )


def _compute_limit(energies: np.ndarray) -> float:
    mean = energies.mean()
    return float(max(_RMS_MARGIN**2 * mean, mean + SIGMAS * energies.std()))


def _to_finite_vector(x: np.ndarray) -> np.ndarray:
    """Flatten to float64, with zeros for NaN and infinity, which the elementwise test compares."""
    x = np.asarray(x, np.float64).ravel()
    return x if np.isfinite(x.sum()) else np.nan_to_num(x, posinf=0, neginf=0)


def _compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    # np.dot would wake BLAS's threads, which then spin on the cores that XLA needs.
    return float(np.einsum("i,i->", a, b))
