"""The budgets of library functions, against published limits and the errors of known algorithms.

OpenCL's limits are those of ``math_brute_force/function_list.cpp`` in its conformance tests.
"""

import math

import numpy as np
import pytest

from benchmarks import error_model_kernels as kernels
from benchmarks.error_model_cases import SHAPE
from benchmarks.error_model_measuring import compute_bounds, trace_graph
from jaxref import ops
from jaxref.ops import trigonometry

EPS = 2.0**-23
# Just above a power of two, a relative budget is the fewest ULP.
ABOVE_ONE = 1.001


def get_reference(function, x, **allowances):
    inputs = [np.resize(x, SHAPE).astype(np.float32)]
    return compute_bounds(trace_graph(function, inputs, **allowances), inputs)


def assert_near_limit(bound, limit):
    """Accept a range of less than a factor of 2, which allows for the last rounding."""
    assert 0.75 < bound / limit < 1.4


@pytest.mark.parametrize(
    ("function", "x", "ulps"),
    [
        # OpenCL's full profile.
        (ops.reciprocal, 1 / ABOVE_ONE, 2.5),
        (ops.sqrt, ABOVE_ONE, 3),
        (ops.exp, 0.001, 3),
        (trigonometry.cosh, 0.01, 4),
        (trigonometry.sinh, ABOVE_ONE / 1024, 4),
        (trigonometry.tan, ABOVE_ONE / 1024, 5),
        (trigonometry.asin, math.sin(ABOVE_ONE), 4),
        (trigonometry.acos, math.cos(2 * ABOVE_ONE), 4),
        (trigonometry.atan, math.tan(ABOVE_ONE), 5),
        (trigonometry.asinh, math.sinh(ABOVE_ONE), 4),
        (trigonometry.acosh, math.cosh(ABOVE_ONE), 4),
        (trigonometry.atanh, math.tanh(ABOVE_ONE), 5),
        # OpenCL's embedded profile. A power of 1 is an exponential of 0.
        (ops.rsqrt, 1 / ABOVE_ONE, 4),
        (ops.log, math.exp(64 * ABOVE_ONE), 4),
        (ops.log1p, math.exp(64 * ABOVE_ONE), 4),
        (trigonometry.expm1, ABOVE_ONE / 1024, 4),
        (lambda x: ops.power(x, 2.0), ABOVE_ONE, 4),
        # TOSA's limit for the exponential in a power.
        (lambda x: ops.power(x, 64.0), 2 * ABOVE_ONE, 3 + 2 * 64 * math.log(2)),
    ],
)
def test_a_relative_budget_is_the_published_limit(function, x, ulps):
    reference = get_reference(function, x)
    assert_near_limit(reference.bound[0, 0] / np.spacing(np.float32(reference.value[0, 0])), ulps)


@pytest.mark.parametrize(
    ("function", "x", "limit"),
    [
        # TOSA's limit near 1.
        (ops.log, 1.0001, 0.5 * EPS),
        # OpenCL's 4 ULP, of the largest values of sin and cos and of an asin that acos subtracts.
        (ops.sin, 0.001, 4 * np.spacing(np.float32(0.99))),
        (trigonometry.acos, 0.9999, 4 * np.spacing(np.float32(0.99))),
    ],
)
def test_an_absolute_budget_is_the_published_limit(function, x, limit):
    assert_near_limit(get_reference(function, x).bound[0, 0], limit)


@pytest.mark.parametrize(
    ("function", "kernel", "low", "high"),
    [
        (ops.exp, kernels.exp_by_exp2, 40, 80),
        (ops.tanh, kernels.tanh_by_sigmoid, -0.2, 0.2),
        (ops.erf, kernels.erf_by_polynomial, -0.1, 0.1),
        (ops.cos, lambda x: kernels.evaluate_in_turns(np.cos, x), 50, 100),
    ],
)
def test_an_algorithm_needs_over_half_of_the_budget_that_allows_for_it(function, kernel, low, high):
    x = np.random.default_rng(0).uniform(low, high, SHAPE).astype(np.float32)
    reference = get_reference(function, x)
    assert 0.5 < np.max(np.abs(kernel(x) - reference.value) / reference.bound) <= 1


def test_a_coarse_logarithm_covers_the_error_measured_for_onednn():
    assert 1 < get_reference(ops.log, 1.0001, coarse_log=True).bound[0, 0] / 3.4e-6 < 2
