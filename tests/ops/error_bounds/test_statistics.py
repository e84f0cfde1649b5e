"""The thresholds of the tests on a whole sample, on errors whose distribution is known."""

import math

import numpy as np
import pytest

from benchmarks.error_model_measuring import is_accepted
from jaxref.ops.error_bounds.model import SIGMAS, ErrorBound
from jaxref.verify import attribute_errors
from jaxref.verify.bounds import BoundedReference
from jaxref.verify.error_statistics import STATISTICS_DTYPE
from jaxref.verify.statistics import find_outliers, get_inconclusive_reason

SIZE = 200_000


def accepts_errors(errors, variance):
    """Check ``errors``, in units far above the values' rounding, under an ample bound."""
    value, unit = np.ones(SIZE), 1e-6
    reference = BoundedReference(value, 1e-3, float(variance) * unit**2, np.array(SIZE))
    return is_accepted(value + errors * unit, reference)


def create_statistics(**fields):
    statistics = np.zeros(1, STATISTICS_DTYPE)
    for name, value in fields.items():
        statistics[name] = value
    return statistics


def is_biased(mean_score, replay_moments=None, **fields):
    counts = dict.fromkeys(["score_count", "independent_count", "size"], 1e12)
    statistics = create_statistics(score_sum=mean_score * 1e12, **counts, **fields)
    return find_outliers(statistics, replay_moments).any()


def test_an_approximation_may_err_uniformly_within_its_limit_but_not_always_near_it():
    variance, generator = ErrorBound.within(1.0).variance, np.random.default_rng(0)
    assert accepts_errors(generator.uniform(-1, 1, SIZE), variance)
    assert not accepts_errors(generator.choice([-0.8, 0.8], SIZE), variance)


def test_one_rounding_passes_and_a_second_one_fails():
    first, second = np.random.default_rng(0).uniform(-0.5, 0.5, (2, SIZE))
    assert accepts_errors(first, 1 / 12)
    assert not accepts_errors(first + second, 1 / 12)


def test_a_shared_error_may_reach_its_bound_in_every_element_but_not_exceed_it():
    variance = ErrorBound.shared(1.0).variance
    assert accepts_errors(1.0, variance)
    assert not accepts_errors(1.25, variance)


def test_a_factor_that_was_rounded_once_may_bias_every_element():
    factors = np.random.default_rng(0).uniform(1, 1.01, 1000)
    max_epsilons = np.abs(factors.astype(np.float32) / factors - 1).max() / 2.0**-23
    # An epsilon is 100 standard deviations here.
    fields = {"one_ulp_squares": 100**2, "variances": 1}
    assert not is_biased(100 * max_epsilons, **fields)
    assert is_biased(150 * max_epsilons, **fields)


def test_a_kernel_may_have_twice_the_bias_of_a_replay():
    # On constant data the error of a sum doubles from one binade to the next.
    replay_moments = np.array([[10.0], [0], [0]])
    assert not is_biased(20, replay_moments)
    assert is_biased(30, replay_moments)


def is_truncated(inward_errors):
    """``inward_errors`` are in ULP, and positive toward zero."""
    is_within = (inward_errors >= 0) & (inward_errors <= 1)
    statistics = create_statistics(
        size=inward_errors.size,
        within_ulp_inward=is_within.sum(),
        past_half_ulp_inward=(is_within & (inward_errors > 0.5)).sum(),
    )
    return find_outliers(statistics)[3, 0]


def test_truncation_is_told_from_rounding_and_from_noise():
    generator = np.random.default_rng(0)
    truncation, noise = generator.uniform(0, 1, 10_000), generator.normal(size=10_000)
    assert is_truncated(truncation + 0.01 * noise)
    assert not is_truncated(truncation + 0.3 * noise)
    # ReLU leaves half of the results exact, and a rounding kernel may be biased by a quarter ULP.
    assert not is_truncated(truncation * (noise > 0))
    assert not is_truncated(truncation * 0.6)


def test_truncation_needs_as_many_values_as_make_chance_as_rare_as_a_false_alarm():
    count = next(x for x in range(1, 200) if is_truncated(np.full(x, 0.75)))
    assert math.erfc(SIGMAS / math.sqrt(2)) < 2.0**-count < 1e-9


@pytest.mark.parametrize(
    ("field", "limit", "others"),
    [
        ("shiftable_count", 900, {"unclamped": 1000}),
        ("multi_step_count", 250, {"unclamped": 1000}),
        ("shiftable_count", 100, {"unclamped": 105}),
        ("multi_step_count", 100, {"unclamped": 105}),
        ("bound_squares", 1 / 4**2, {"value_squares": 1}),
        ("bound_exceeds_value_count", 900, {"score_count": 1000}),
        ("bound_exceeds_value_count", 500, {"score_count": 525}),
    ],
)
def test_a_verdict_is_inconclusive_from_the_documented_fraction_on(field, limit, others):
    reasons = [
        get_inconclusive_reason(create_statistics(**{field: limit * x}, **others), 1000, True)
        for x in (0.96, 1.04)
    ]
    assert [reason is not None for reason in reasons] == [False, True]


def test_the_radius_of_six_digits_is_the_largest_error_of_printing_and_parsing():
    values = np.float32(10 ** np.random.default_rng(0).uniform(-3, 3, 5000))
    printed = np.float32([f"{x:.6g}" for x in values])
    ratios = np.abs(values.astype(np.float64) - printed) / attribute_errors.compute_radius(printed)
    assert 0.99 < ratios.max() <= 1
    powers = 10.0 ** np.arange(-30, 30)
    assert attribute_errors.compute_radius(np.float32(powers)) / powers == pytest.approx(5e-6, 0.02)


def test_a_sum_covers_two_inexact_factors_until_its_terms_count_as_coherent():
    terms = np.ones(9)
    variance = 2 * np.square(attribute_errors._DEVIATION * terms).sum()
    assert 1 < ErrorBound.normal(variance).bound / (2 * terms.sum()) < 2


def test_an_inexact_epsilon_just_passes_the_test_for_bias():
    variance = attribute_errors._EPSILON_DEVIATION**2
    assert accepts_errors(1.0, variance)
    assert not accepts_errors(1.5, variance)
