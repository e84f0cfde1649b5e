"""Tests on a sample as a whole: for bias, for excess variance, and for bounds too wide."""

from typing import Any, TypeAlias

import numpy as np

from jaxref.ops.error_bounds.model import SIGMAS

Statistics: TypeAlias = Any
"""An array of ``STATISTICS_DTYPE``, or a dict of its fields as JAX arrays."""

# The limits on the mean and RMS of the scores, however many elements there are. A shared error at
# its bound has a mean score of 0.29, and an error that is uniform within a bound an RMS of 1.15.
# Rounding twice where the model rounds once has an RMS of 1.41.
_MAX_BIAS, _MAX_RMS_SCORE = 0.3, 1.25
# Another order of summation may have this many times the bias of a replay.
_REPLAY_BIAS_MARGIN = 2
# Truncation moves every element inward by under 1 ULP, and half of them by over half a ULP. The
# limits leave a margin for the errors before it, and for results that are exact.
_MIN_INWARD_FRACTION, _MIN_PAST_HALF_ULP_FRACTION = 0.98, 0.3
MIN_DISTINCT_VALUES = 32
"""The number of distinct values from which errors in one direction are significant.

Their false-match probability is 2**-32, which is near that of one element exceeding its bound.
"""

# These define an inconclusive verdict, as docs/verdicts.md states it. They are not measurements.
_MAX_RELATIVE_BOUND = 0.25
_MAX_UNCHECKED_FRACTION, _MAX_MULTI_STEP_FRACTION = 0.9, 0.25
# In a tensor that is mostly clamped, up to this fraction of all elements may be uncertain.
_NEGLIGIBLE_FRACTION = 0.1


def compute_moments(statistics: Statistics) -> Any:
    """Return ``[3, samples]``: the mean score, the mean outward score, and the RMS score.

    Each is what remains after the part that a conforming device's drift can explain.
    """
    xp = statistics["size"].__array_namespace__()
    count = xp.maximum(statistics["score_count"], 1)
    rms_score = xp.sqrt(statistics["score_squares"] / count)
    rms_score = xp.maximum(
        rms_score - xp.sqrt(statistics["drift_squares"] / count), xp.minimum(rms_score, 1)
    )
    sums = xp.stack([statistics["score_sum"], statistics["outward_sum"]])
    means = xp.sign(sums) * xp.maximum(xp.abs(sums) - statistics["drift_sum"], 0) / count
    return xp.vstack([means, rms_score])


def get_max_rms_score(statistics: Statistics) -> Any:
    """Return each sample's limit on the RMS score, with its margin for sampling noise."""
    xp = statistics["size"].__array_namespace__()
    return _MAX_RMS_SCORE + SIGMAS / xp.sqrt(xp.maximum(statistics["independent_count"], 1))


def find_outliers(statistics: Statistics, replay_moments: np.ndarray | None = None) -> Any:
    """Mark the moments that sampling noise does not explain, and in a fourth row truncated samples.

    ``replay_moments`` has the moments of a conforming result.
    """
    xp, moments = statistics["size"].__array_namespace__(), compute_moments(statistics)
    max_rms_score = get_max_rms_score(statistics)
    # A factor that was rounded once, such as a product of scales, moves all elements by eps / 2.
    with np.errstate(all="ignore"):
        shared_rounding = (
            xp.nan_to_num(xp.sqrt(statistics["one_ulp_squares"] / statistics["variances"])) / 2
        )
    bias = _MAX_BIAS + shared_rounding + (max_rms_score - _MAX_RMS_SCORE) * moments[2]
    limits = xp.stack([bias, bias, max_rms_score])
    if replay_moments is not None:
        limits[:2] += _REPLAY_BIAS_MARGIN * xp.abs(replay_moments[:2])
        limits[2] *= xp.maximum(replay_moments[2], 1)
    # A fused kernel that truncates may still err less than the bounds allow an unfused one.
    truncated = statistics["within_ulp_inward"] >= _MIN_INWARD_FRACTION * statistics["size"]
    truncated &= statistics["past_half_ulp_inward"] >= xp.maximum(
        _MIN_PAST_HALF_ULP_FRACTION * statistics["size"], MIN_DISTINCT_VALUES
    )
    return xp.vstack([xp.abs(moments) > limits, truncated])


def describe_outlier(statistics: np.ndarray) -> str:
    """Describe the statistical test that a sample fails although each error is inside its bound."""
    mean, outward, rms_score = compute_moments(statistics)[:, 0]
    flagged = find_outliers(statistics)[:, 0]
    if flagged[3]:
        return "every element is inside its bound, but they are truncated, not rounded"
    if flagged[1] and abs(outward) >= abs(mean):
        pattern = (
            f"are biased {'away from' if outward > 0 else 'toward'} zero, by {abs(outward):.2f}"
        )
    elif flagged[0]:
        pattern = f"are biased {'upwards' if mean > 0 else 'downwards'}, by {abs(mean):.2f}"
    else:
        pattern = f"are too large as a whole: their RMS is {rms_score:.2f}"
    return f"every element is inside its bound, but the errors {pattern} standard deviations"


def find_inconclusive_conditions(
    statistics: Statistics, size: int, is_float: bool
) -> dict[str, Any]:
    """Return whether each reason for an inconclusive verdict holds, for all samples together."""
    xp, unclamped_count = statistics["size"].__array_namespace__(), statistics["unclamped"].sum()
    negligible_count = _NEGLIGIBLE_FRACTION * size * len(statistics["size"])
    one_step_limit = xp.maximum(_MAX_UNCHECKED_FRACTION * unclamped_count, negligible_count)
    multi_step_limit = xp.maximum(_MAX_MULTI_STEP_FRACTION * unclamped_count, negligible_count)
    unchecked_limit = xp.maximum(_MAX_UNCHECKED_FRACTION * statistics["score_count"], size / 2)
    bounds = statistics["bound_squares"]
    return {
        "a one-step shift of its values would pass too": (
            statistics["shiftable_count"].sum() > one_step_limit
        ),
        "over a quarter of its values could be off by several steps": (
            statistics["multi_step_count"].sum() > multi_step_limit
        ),
        "some elements have no bound, after an overflow or an uncertain index": (
            xp.isinf(bounds).any()
        ),
        "its bound is comparable to its values (RMS {ratio:.2g} times theirs)": (
            is_float & (bounds > _MAX_RELATIVE_BOUND**2 * _get_value_scale(statistics)).any()
        ),
        "nearly all of its values are smaller than their bounds": (
            statistics["bound_exceeds_value_count"] > unchecked_limit
        ).all(),
        "conforming devices differ about as much as a wrong result would": (
            2 * (statistics["spread_ratio"] >= 1).sum() > len(statistics["size"])
        ),
    }


def get_inconclusive_reason(statistics: np.ndarray, size: int, is_float: bool) -> str | None:
    """Return why passing these bounds would be inconclusive, or None if it is conclusive."""
    for reason, holds in find_inconclusive_conditions(statistics, size, is_float).items():
        if holds:
            with np.errstate(all="ignore"):
                ratios = np.sqrt(statistics["bound_squares"] / _get_value_scale(statistics))
            return reason.format(ratio=np.fmax.reduce(ratios))
    return None


def _get_value_scale(statistics: Statistics) -> Any:
    """Return each sample's sum of squared values, but at least the median of those sums."""
    xp, squares = statistics["size"].__array_namespace__(), statistics["value_squares"]
    return squares if len(squares) == 1 else xp.maximum(squares, xp.median(squares))
