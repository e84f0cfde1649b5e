"""The constants of the tensor cores' truncation, against integrals and a NumPy model."""

import math

import numpy as np
import pytest

from benchmarks import tensor_core_model
from jaxref.ops.core.settings import isolate_settings
from jaxref.ops.core.tensor_cores import find_tensor_cores
from jaxref.ops.error_bounds import truncation
from jaxref.ops.error_bounds.model import ErrorBound
from jaxref.verify.statistics import _MAX_BIAS


def round_down_to_power_of_two(x):
    return np.ldexp(0.5, np.frexp(x)[1])


def test_the_mean_power_of_two_below_a_growing_sum():
    totals = np.linspace(1, 2, 101)
    ramps = totals[:, None] * np.linspace(1e-6, 1, 2000)
    means = round_down_to_power_of_two(ramps).mean(1) / totals
    assert means.max() == pytest.approx(truncation._MEAN_BINADE, rel=0.01)


def test_the_mean_power_of_two_below_a_value_of_any_size():
    x = 2 ** np.linspace(0, 10, 10_000)
    mean = np.mean(round_down_to_power_of_two(x) / x)
    assert mean == pytest.approx(truncation._BINADE_FRACTION, rel=0.01)


def test_the_losses_of_all_carries_are_a_geometric_series():
    ulps = np.spacing(2.0 ** np.arange(30))
    assert ulps.sum() / ulps[-1] == pytest.approx(truncation._CARRY_ULPS)


def test_random_signs_are_seldom_taken_as_significant():
    assert 0.001 < math.erfc(truncation._CHANCE_SIGMAS / math.sqrt(2)) < 0.01


@isolate_settings()
def measure_drift_fraction(hardware, dtype):
    """Return one unit's mean error on log-normal data, as a fraction of its modeled drift."""
    generator, term_count = np.random.default_rng(0), 128
    a, b = (
        generator.lognormal(-1, 1.6, (32, term_count)).clip(0, 400).astype(dtype) for _ in range(2)
    )
    products = a.astype(np.float64)[:, None] * b.astype(np.float64)
    sums, squares = products.sum(-1).mean(), np.square(products).sum(-1).mean()
    error = tensor_core_model.multiply_matrices(a, b.T, hardware).mean(dtype=np.float64) - sums
    unit = find_tensor_cores(a.dtype, b.dtype)[hardware]
    bound = truncation.estimate_truncation_error([unit], sums, squares, 128.0, 0.0, term_count)
    return error / float(bound.drift)


@pytest.mark.parametrize(("hardware", "dtype"), [("v100", "float16"), ("ada", "float8_e4m3fn")])
def test_the_drift_is_about_twice_a_unit_s_mean_error(hardware, dtype):
    # The model takes the worst binade, a random walk on top of the ramp, and a margin of 30%.
    assert 1 / 3 < measure_drift_fraction(hardware, dtype) < 2 / 3


def test_an_inherited_drift_passes_the_test_for_bias_with_under_twice_the_variance_it_needs():
    deviation = math.sqrt(ErrorBound(0.0, 1.0, drift=1.0).make_symmetric().variance)
    # A truncation loses at most half of its quantum on average.
    mean_score = 0.5 / truncation._MEAN_LOSS / deviation
    assert _MAX_BIAS / math.sqrt(2) < mean_score < _MAX_BIAS
