"""The constants of the error model, against simulations and tail probabilities."""

import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks import error_model_kernels as kernels
from benchmarks.error_model_cases import CASES, SHAPE
from benchmarks.error_model_measuring import compute_bounds, measure_case, trace_graph
from jaxref import ops
from jaxref.ops import arithmetic
from jaxref.ops.core.settings import isolate_settings
from jaxref.ops.error_bounds import model, rules
from jaxref.ops.error_bounds.model import ErrorBound
from jaxref.ops.ordering import argsort
from jaxref.verify.bounds import propagate_bounds

F32, EPS = np.dtype(np.float32), 2.0**-23


def get_reference(function, *inputs, **allowances):
    return compute_bounds(trace_graph(function, inputs, **allowances), inputs)


def simulate_variance(intermediates):
    """Round each value along the last axis with a relative error that is uniform within eps / 2."""
    errors = np.random.default_rng(0).uniform(-EPS / 2, EPS / 2, intermediates.shape)
    return np.mean(np.square((intermediates * errors).sum(-1)))


@isolate_settings()
def get_sum_variance(result, squares, term_count, eps=EPS, inherited=None):
    return np.asarray(model.compute_sum_variance(result, squares, term_count, eps, inherited))


def test_a_bound_is_the_narrowest_with_rare_false_alarms_in_a_billion_elements():
    sigmas = float(ErrorBound.normal(1.0).bound)
    false_alarms = [1e9 * math.erfc(x / math.sqrt(2)) for x in (sigmas, sigmas - 1)]
    assert false_alarms[0] < 0.01 < false_alarms[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_rounding_has_exactly_the_modeled_variance_and_bound(dtype):
    [case] = [case for case in CASES if case.name == f"cast, to {dtype}"]
    assert measure_case(case, "float64")[:2] == pytest.approx((1, 1), rel=0.02)


def test_float64_bounds_cover_the_error_of_the_reference_too():
    x = np.random.default_rng(0).uniform(1, 1.1, SHAPE)
    reference = get_reference(ops.multiply, x, x)
    rounding_error = np.abs(reference.value - np.square(x.astype(np.longdouble))).max()
    # The device and the reference may round in opposite directions, and libraries need twice that.
    assert reference.bound.max() / rounding_error == pytest.approx(2 * 2, rel=0.05)


def test_the_variance_of_a_sum_of_one_sign_is_that_of_its_partial_sums():
    partial_sums = np.ones((4000, 200)).cumsum(1)
    expected = simulate_variance(partial_sums)
    assert get_sum_variance(200.0, 200.0, 200) / expected == pytest.approx(1, rel=0.1)


def test_the_variance_of_a_sum_of_random_signs_is_that_of_a_random_walk():
    partial_sums = np.random.default_rng(1).choice([-1.0, 1.0], (4000, 200)).cumsum(1)
    expected = simulate_variance(partial_sums)
    assert get_sum_variance(0.0, 200.0, 200) / expected == pytest.approx(1, rel=0.1)


def test_a_mean_allows_for_two_more_roundings():
    # The two roundings are of a value near 1, as are the terms' sum and their squares' sum.
    extra = get_sum_variance(1.0, 1.0, model.MEAN_EXTRA_TERMS) - get_sum_variance(1.0, 1.0, 0)
    assert 1 < extra / simulate_variance(np.ones((4000, 2))) < 2


def test_independent_errors_add_and_are_seldom_taken_as_shared():
    sums = np.random.default_rng(0).normal(size=SHAPE) * math.sqrt(1000)
    inflation = get_sum_variance(sums, 1000.0, 1000, 0.0, 1.0)
    assert np.median(inflation) == 1
    assert 0.001 < np.mean(inflation > 1) < 0.01


def test_equal_terms_may_share_one_error():
    shared_errors = np.random.default_rng(0).normal(size=(4000, 1)).repeat(1000, 1)
    variance = get_sum_variance(1000.0, 1000.0, 1000, 0.0, 1000.0)
    assert variance / shared_errors.sum(1).var() == pytest.approx(1, rel=0.1)


def test_a_bias_that_starts_a_sum_is_rounded_with_every_term():
    generator = np.random.default_rng(0)
    a, b = (generator.normal(size=shape).astype(F32) for shape in (SHAPE, (32, 32)))
    # Just above a power of two, the spacing is as large as the model assumes.
    bias = np.full(SHAPE, 1.02 * 2**12, F32)
    reference = get_reference(ops.matmul, a, b, bias)
    error = kernels.multiply_matrices(a, b, bias) - reference.value
    assert np.mean(error**2 / reference.variance) == pytest.approx(1, rel=0.15)


def test_truncated_factors_have_the_modeled_variance():
    [case] = [case for case in CASES if case.name == "matmul, TF32"]
    assert measure_case(case, "float32").rms_score == pytest.approx(1, rel=0.1)


@isolate_settings()
def test_a_simulated_tensor_core_rounds_the_reference_s_operands_too():
    x, y = np.random.default_rng(0).uniform(1, 1.02, (2, 20_000))
    errors = [each.astype(np.float16) - each for each in (x, y)]
    variance = rules._add_operand_rounding(errors[0].var(), 1.0, np.dtype(np.float16))
    assert variance / np.var(errors[0] - errors[1]) == pytest.approx(1, rel=0.1)
    truncation = np.mean(np.square(kernels.truncate_fraction(x, 10) - x))
    assert rules._add_operand_rounding(1e-20, 1.0, F32) / truncation == pytest.approx(1, rel=0.1)


@isolate_settings()
def test_a_flip_of_one_lsb_has_the_variance_of_a_fair_coin():
    error = model.round_error_to_lsb(ErrorBound(0.0, 1e-6))
    flips = np.random.default_rng(0).integers(0, 2, 10_000)
    assert error.bound == error.step == np.ptp(flips)
    assert error.variance == pytest.approx(flips.var(), rel=0.01)


@isolate_settings()
def test_a_sum_drops_only_the_errors_that_float64_absorbs():
    # Of all values, one just below a power of two absorbs the smallest relative error.
    value, errors = np.nextafter(2, 0), 2.0**-53 * np.array([0.7, 1.4])
    context = SimpleNamespace(value=value)
    kept = arithmetic._propagate_term(context, "a", ErrorBound(errors**2, errors)).bound
    assert (kept > 0).tolist() == (value + errors != value).tolist() == [False, True]


def test_a_value_may_be_quantized_either_way_within_twice_the_error_of_a_reciprocal():
    generator = np.random.default_rng(0)
    x, scales = generator.uniform(1, 2, (2, 50_000)).astype(F32)
    max_error = np.abs(x * (1 / scales) / (x.astype(np.float64) / scales) - 1).max()
    scale, ties = np.float32(0.3), generator.integers(1, 100, SHAPE) + 0.5
    x = (ties * scale * (1 + generator.uniform(-8, 8, SHAPE) * EPS)).astype(F32)
    reference = get_reference(lambda x: ops.quantize(x, float(scale), dtype="int8"), x)
    distances = np.abs(x.astype(np.float64) / scale / ties - 1)
    assert 1.5 < distances[reference.bound > 0].max() / max_error < 3


def test_a_tie_is_certain_if_the_scale_is_a_power_of_two():
    x = np.full(SHAPE, 0.375, F32)
    assert not get_reference(lambda x: ops.quantize(x, 0.25, dtype="int8"), x).bound.any()


def test_an_fp8_tie_flips_like_a_fair_coin_to_the_neighboring_value():
    # 15 and 16 are neighbors in e4m3, where the spacing doubles.
    x = np.full(SHAPE, 15.5 * 3, F32)
    reference = get_reference(lambda x: ops.quantize(x, 3.0, dtype="float8_e4m3fn"), x)
    assert (reference.bound[0, 0], reference.step[0, 0]) == (16 - 15, 16 - 15)
    assert reference.variance[0, 0] == np.var([15, 16])


@pytest.mark.parametrize(("epsilons", "is_uncertain"), [(2, True), (4, False)])
def test_a_rounded_position_may_cross_a_tie_by_four_roundings(epsilons, is_uncertain):
    line = (0, 2**22 + epsilons, 2**23)
    options = {"sizes": [1], "axes": [0], "coordinates": [line], "inexact_positions": [True]}
    x = np.float32([1, 2])
    reference = get_reference(lambda x: ops.resize(x, method="nearest", **options), x)
    assert reference.bound.any() == is_uncertain


@isolate_settings()
def test_a_sort_may_exchange_two_elements_only_if_their_intervals_overlap():
    # Rounding to bfloat16 moves each by up to 2**-8, so only neighbors overlap.
    x = np.tile(np.float32(1.001 + 1.5 * 2**-8 * np.arange(3)), (2, 1))
    graph = trace_graph(lambda x: argsort(ops.cast(x, dtype="bfloat16")), [x])
    [input_name], [name] = graph.inputs, graph.outputs
    values = {input_name: x, name: np.int32([[1, 0, 2], [2, 1, 0]])}
    bound = jax.jit(lambda x: propagate_bounds(graph, x, [name], [name])[name].bound)(values)
    assert (bound[:, 0] > 0).tolist() == [True, False]


def test_an_input_affects_the_winograd_bounds_of_every_tile_that_can_hold_it():
    x, w = np.zeros((1, 41, 1), F32), np.ones((3, 1, 1), F32)
    x[0, 20] = 1
    bound = get_reference(lambda x, w: ops.conv(x, w, padding=1), x, w, winograd=True).bound
    # A tile of 6 inputs computes the outputs at its 4 inner indices.
    distance = max(abs(output - index) for output in range(1, 5) for index in range(6))
    assert distance <= np.abs(np.nonzero(bound.ravel())[0] - 20).max() < 2 * distance


def test_softmax_allows_for_logsumexp_up_to_three_times_the_range_of_exp():
    x = np.random.default_rng(0).normal(size=SHAPE)
    near, far = ((x + offset).astype(F32) for offset in (3 * 88, 10_000))
    references = [get_reference(ops.softmax, each) for each in (near, far)]
    error = kernels.exp(kernels.subtract_logsumexp(near)) - references[0].value
    assert np.mean(error**2 / references[0].variance) == pytest.approx(1, rel=0.2)
    near_bound, far_bound = (np.mean(each.bound / each.value) for each in references)
    assert far_bound == pytest.approx(near_bound, rel=0.1)


def test_softmax_may_flush_what_a_scaled_exponential_does():
    # A kernel that computes 2**(n - 1) * exp(r) * 2, with n = round(x / log(2)), flushes n = -126.
    x = np.full(SHAPE, -125.5 * math.log(2), F32)
    x[:, 0] = 0
    reference = get_reference(ops.softmax, x)
    assert 1 < reference.bound[0, 1] / reference.value[0, 1] < 2
