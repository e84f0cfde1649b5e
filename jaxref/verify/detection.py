"""The detection threshold: the relative RMS error at which noise on every element fails a check."""

from statistics import NormalDist

import numpy as np

from jaxref.verify.statistics import compute_moments, get_max_rms_score


def estimate_undetected_squares(statistics: np.ndarray, failing: np.ndarray) -> np.ndarray:
    """Return for each sample the sum of squares of the weakest noise that its bounds reject.

    Elements that must be exact are left out, since any noise fails there.
    """
    size, count = statistics["size"], statistics["bounded_count"]
    with np.errstate(all="ignore"):
        # Narrow bounds decide, so the mean of the squared bounds is the harmonic one.
        bound_square = np.nan_to_num(count / statistics["inverse_bound_squares"], posinf=np.inf)
        extreme = _get_median_extreme(max(int(count.max(initial=1)), 1))
        variance = bound_square * statistics["variances"] / statistics["bound_squares"]
        used = np.where(failing, 0, np.square(compute_moments(statistics)[2]))
        by_rms = variance * np.maximum(np.square(get_max_rms_score(statistics)) - used, 0)
        squares = size * np.fmin(bound_square / extreme**2, np.where(variance > 0, by_rms, np.nan))
    # Quantized values change by 1 LSB or not at all, and one such change fails.
    squares = np.where(statistics["unclamped"] > 0, bound_square, squares)
    return np.where(np.isinf(statistics["bound_squares"]), np.nan, squares)


def compute_relative_rms_error(statistics: np.ndarray) -> float | None:
    """Return the RMS of the finite errors over that of the reference, or None if undefined."""
    error, signal = statistics["error_squares"].sum(), statistics["value_squares"].sum()
    if not error:
        return None if statistics["mismatches"].any() else 0.0
    return float(np.sqrt(error / signal)) if signal else None


def compute_detection_threshold(statistics: np.ndarray, failing: np.ndarray) -> float | None:
    """Return the relative RMS error at which added noise fails the most sensitive sample."""
    undetected = np.fmin.reduce(statistics["undetected_squares"], initial=np.inf)
    present = np.delete(statistics["error_squares"], failing).sum()
    squares, signal = present + len(statistics) * undetected, statistics["value_squares"].sum()
    if not squares:
        return 0.0
    return float(np.sqrt(squares / signal)) if signal and np.isfinite(squares) else None


def _get_median_extreme(count: int) -> float:
    """Return the median of the largest magnitude among ``count`` standard normal variates."""
    return -NormalDist().inv_cdf(-np.expm1(np.log(0.5) / count) / 2)
