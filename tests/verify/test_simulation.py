"""Deep models get a verdict from their outputs alone. The devices here are written in NumPy."""

import numpy as np
import pytest

import jaxref
from jaxref import ops

F16, F32 = np.float16, np.float32
WIDTH, DEPTH, SAMPLE_COUNT = 64, 20, 16
SCALE, WEIGHT_SCALE = F32(0.0301), F32(0.0013)
WEIGHTS = (np.random.default_rng(0).standard_normal((DEPTH, WIDTH, WIDTH)) / 16).astype(F16)


def run_residual_network(x):
    for w in WEIGHTS:
        x = x + ops.tanh(ops.matmul(x, w))
    return x


def check_quickly(model, x, actual, **options):
    return jaxref.check(model, x, actual, budget=0, **options)


def measure_distance(a, b):
    a, b = (np.asarray(x, np.float64) for x in (a, b))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.fixture(scope="module")
def residual():
    """Return a float16 residual network, its inputs, and a function that computes it."""
    x = np.random.default_rng(2).standard_normal((SAMPLE_COUNT, 8, WIDTH)).astype(F16)

    def run_device(storage, gain=1.0, working=F32):
        def store(y):
            return y.astype(storage).astype(working)

        y = x.astype(working)
        for index, w in enumerate(WEIGHTS.astype(working)):
            y = store(y + store(np.tanh(store(y @ w * (gain if index == 7 else 1)))))
        return y

    return jaxref.trace(run_residual_network, x[0]), x, run_device


@pytest.mark.parametrize("storage", [F16, F32])
def test_a_deep_float16_model_passes_whether_or_not_it_rounds_between_operators(residual, storage):
    model, x, run_device = residual
    report = check_quickly(model, x, run_device(storage).astype(F16))
    assert report.passed and report.tensors["output"].rule == "simulated devices"


def test_a_fault_in_one_layer_fails_if_it_moves_the_output_three_times_as_far(residual):
    model, x, run_device = residual
    exact, faulty = run_device(float, working=float), run_device(F16, gain=1.025)
    assert 3 < measure_distance(faulty, exact) / measure_distance(run_device(F16), exact) < 6
    report = check_quickly(model, x, faulty.astype(F16))
    assert report.failing_samples == tuple(range(SAMPLE_COUNT))


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_one_wrong_element_fails_and_is_shown(residual, value):
    model, x, run_device = residual
    actual = run_device(F16).astype(F16)
    actual[3, 2, 5] += value
    report = check_quickly(model, x, actual)
    assert report.failing_samples == (3,)
    assert np.argwhere(report.detail().failing).tolist() == [[2, 5]]
    assert report.detail().bound[2, 5] == report.tensors["output"].worst[0].bound or np.isnan(value)


def test_an_error_that_all_samples_share_fails_only_as_a_batch(residual, rng):
    model, x, run_device = residual
    exact = run_device(float, working=float)
    offset = (run_device(F16) - exact).std() * rng.standard_normal(exact.shape[1:])
    actual = (exact + 0.9 * offset).astype(F16)
    assert "biased" in check_quickly(model, x, actual).tensors["output"].reason
    # The same errors pass if each sample has them at other indices.
    shifted = np.stack([np.roll(offset, index) for index in range(SAMPLE_COUNT)])
    assert check_quickly(model, x, (exact + 0.9 * shifted).astype(F16)).passed


def test_repeats_of_one_input_are_no_evidence_of_bias(residual):
    model, x, run_device = residual
    repeats = [0] * SAMPLE_COUNT
    assert check_quickly(model, x[repeats], run_device(F16).astype(F16)[repeats]).passed


def test_the_verdict_and_its_figures_repeat(residual):
    model, x, run_device = residual
    reports = [check_quickly(model, x, run_device(F16).astype(F16)).to_json() for _ in range(2)]
    assert reports[0] == reports[1]


def assert_threshold_separates(model, x, exact, dtype, rng):
    """Noise at 1.3 times the reported threshold fails, and at 0.7 times it passes."""
    report = check_quickly(model, x, exact.astype(dtype))
    tensor = report.to_json()["outputs"]["output"]
    error, threshold = tensor["relative_rms_error"], tensor["detection_threshold"]
    assert error == pytest.approx(measure_distance(exact.astype(dtype), exact), rel=1e-3)
    assert f"is {error:.2g}; this check detects noise from {threshold:.2g}." in str(report)
    noise = threshold * np.sqrt(np.mean(exact**2)) * rng.standard_normal(exact.shape)
    assert check_quickly(model, x, (exact + 0.7 * noise).astype(dtype)).passed
    assert check_quickly(model, x, (exact + 1.3 * noise).astype(dtype)).verdict == "fail"


def test_the_detection_threshold_of_a_simulation_is_where_noise_fails(residual, rng):
    model, x, run_device = residual
    assert_threshold_separates(model, x, run_device(float, working=float), F16, rng)


def test_the_detection_threshold_of_derived_bounds_is_where_noise_fails(rng):
    a, b = rng.standard_normal((2, 128, 128), F32)
    model = jaxref.trace(lambda a, b: ops.matmul(a, b), a, b)
    assert_threshold_separates(model, [a, b], a.astype(float) @ b, F32, rng)


def test_an_exact_comparison_detects_any_error():
    x = np.arange(6, dtype=np.int32)
    report = check_quickly(jaxref.trace(lambda x: x + x, x), x, 2 * x)
    tensor = report.to_json()["outputs"]["output"]
    assert (tensor["relative_rms_error"], tensor["detection_threshold"]) == (0, 0)
    assert "detects any error" in str(report)


def requantize_as_gemmlowp(sums, real_multiplier):
    """Round the doubled high half of the product, and then the shift, away from zero."""
    fraction, exponent = np.frexp(real_multiplier)
    high = (sums * round(fraction * 2**31) + 2**30) >> 31
    return np.sign(high) * ((np.abs(high) + (1 << (-exponent - 1))) >> -exponent)


def create_quantized_network(depth, gain):
    """Return a QDQ network, its inputs, and a function that runs it on integer kernels."""
    rng = np.random.default_rng(1)
    weights = rng.normal(0, gain / 8 / WEIGHT_SCALE / 4, (depth, WIDTH, WIDTH))
    weights = weights.round().clip(-127, 127).astype(np.int8)
    x = rng.standard_normal((SAMPLE_COUNT, 8, WIDTH), F32)

    def network(x):
        for w in weights:
            x = ops.dequantize(ops.quantize(x, SCALE, dtype="int8"), SCALE)
            x = ops.matmul(x, w * (4 * WEIGHT_SCALE))
        return ops.dequantize(ops.quantize(x, SCALE, dtype="int8"), SCALE)

    def run_device(requantize):
        q = np.round(x / SCALE).clip(-128, 127).astype(np.int64)
        for w in weights:
            q = requantize(q @ w, 4 * float(WEIGHT_SCALE)).clip(-128, 127)
        return q.astype(F32) * SCALE

    return jaxref.trace(network, x[0]), x, run_device


@pytest.mark.parametrize("depth", [6, DEPTH])
def test_a_quantized_chain_accepts_integer_kernels_and_rejects_faults(depth):
    model, x, run_device = create_quantized_network(depth, 1.0)
    actual = run_device(requantize_as_gemmlowp)
    assert measure_distance(actual, model.run(x)["output"]) > 1e-3
    assert check_quickly(model, x, actual).passed
    truncating = run_device(lambda sums, multiplier: np.floor(sums * multiplier).astype(np.int64))
    for wrong in (truncating, 0 * actual, np.roll(actual, 1, 0)):
        assert check_quickly(model, x, wrong).verdict == "fail"


def test_a_chaotic_model_is_inconclusive_until_it_has_the_tensors_that_it_asks_for():
    model, x, run_device = create_quantized_network(DEPTH, 6.0)
    x, actual = x[0], run_device(requantize_as_gemmlowp)[0]
    report = check_quickly(model, x, actual)
    assert report.verdict == "inconclusive" and report.tensors["output"].detection_threshold is None
    assert check_quickly(model, x, 0 * actual).verdict == "fail"
    # A result that equals the reference needs no wide bound.
    assert check_quickly(model, x, model.run(x, precise=True)["output"].astype(F32)).passed
    names = report.result.settled_by
    assert 0 < len(names) <= 7
    tensors = model.run(x, intermediates=names)
    assert check_quickly(model, x, tensors).passed


def test_masked_logits_do_not_hide_the_errors_of_the_others(residual):
    _, x, run_device = residual
    mask = np.where(np.arange(WIDTH) < 12, 0, -10000).astype(F16)
    masked = jaxref.trace(lambda x: run_residual_network(x) + mask, x[0])
    y = run_device(F16).astype(F16)
    assert check_quickly(masked, x[0], y[0] + mask).passed
    assert check_quickly(masked, x[0], y[1] + mask).verdict == "fail"
