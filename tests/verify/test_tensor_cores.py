"""Verdicts, profiles and diagnoses for results of tensor cores, from a plain NumPy model."""

import functools

import numpy as np
import pytest

import jaxref
from benchmarks.tensor_core_model import multiply_in_parts, multiply_matrices
from jaxref import JaxrefError, ops
from jaxref.tensors import as_dtype

K = 4096
DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "log-normal": lambda rng, shape: np.exp(rng.standard_normal(shape)),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.3, 1)),
    "sorted": lambda rng, shape: np.sort(rng.standard_normal(shape), shape.index(max(shape))),
}


@functools.cache
def create_case(dtype, data, result_dtype="f32"):
    rng = np.random.default_rng(list(f"{dtype}{data}".encode()))
    a, b = (DATA[data](rng, shape).astype(as_dtype(dtype)) for shape in [(16, K), (K, 24)])
    return create_model(dtype, result_dtype), a, b


@functools.cache
def create_model(dtype, result_dtype):
    examples = (np.zeros(shape, as_dtype(dtype)) for shape in [(16, K), (K, 24)])
    return jaxref.trace(lambda a, b: ops.matmul(a, b, dtype=result_dtype), *examples)


def get_verdict(model, inputs, actual, **options):
    return jaxref.check(model, inputs, actual, budget=0, **options).verdict


def multiply_exactly(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    ("dtype", "units", "part_lengths"),
    [
        ("f16", ["v100", "a100", "h100"], [K, 1360]),
        ("bf16", ["a100", "h100"], [K, 512]),
        ("e4m3", ["ada", "h100", "b200"], [128, 96]),
    ],
)
def test_every_unit_conforms_under_any_split_of_k(dtype, units, part_lengths, data):
    model, a, b = create_case(dtype, data)
    for hardware in units:
        for length in part_lengths:
            actual = multiply_in_parts(a, b, hardware, length)
            assert get_verdict(model, [a, b], actual) == "pass", (hardware, length)
    assert get_verdict(model, [a, b], multiply_exactly(a, b).astype(np.float32)) == "pass"


@pytest.mark.parametrize("data", ["normal", "uniform"])
def test_a_float16_result_conforms(data):
    model, a, b = create_case("f16", data, "f16")
    assert get_verdict(model, [a, b], multiply_matrices(a, b, "v100").astype(np.float16)) == "pass"


@pytest.mark.parametrize("data", ["normal", "uniform"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_small_faults_still_fail(dtype, data):
    model, a, b = create_case(dtype, data)
    exact, narrow = multiply_exactly(a, b), np.zeros((16, 24), np.float16)
    for start in range(0, K, 16):
        block = slice(start, start + 16)
        narrow = (narrow + multiply_exactly(a[:, block], b[block])).astype(np.float16)
    for faulty in (exact * 1.001, exact * 0.999, multiply_exactly(a[:, 1:], b[1:]), narrow):
        assert get_verdict(model, [a, b], faulty.astype(np.float32)) == "fail"


def test_the_wider_bound_is_one_sided_and_near_what_the_hardware_needs():
    model, a, b = create_case("f16", "uniform")
    exact = multiply_exactly(a, b)
    error = multiply_matrices(a, b, "v100") - exact
    verdicts = [get_verdict(model, [a, b], np.float32(exact + x * error)) for x in (1, -0.5, 2.5)]
    assert verdicts == ["pass", "fail", "fail"]


def test_later_operators_inherit_the_truncation():
    _, a, b = create_case("f16", "uniform")
    run_layer = lambda a, b: ops.reduce_sum(
        ops.relu(ops.matmul(a, b, dtype="f32") * -0.5 + 900), axis=0
    )
    model = jaxref.trace(run_layer, a, b)
    actual = np.maximum(multiply_matrices(a, b, "v100") * np.float32(-0.5) + 900, 0).sum(0)
    assert get_verdict(model, [a, b], actual) == "pass"
    assert get_verdict(model, [a, b], actual * np.float32(1.01)) == "fail"


def test_unpromoted_fp8_fails_with_its_cause_and_passes_under_the_profile():
    hardware, label = "ada", "an Ada"
    model, a, b = create_case("e4m3", "uniform")
    actual = multiply_matrices(a, b, hardware)
    report = jaxref.check(model, [a, b], actual)
    assert [(fault.cause, fault.form) for fault in report.faults] == [("tensor_core", hardware)]
    assert f"bit-exact with {label} tensor core, K summed in order" in str(report)
    assert "every 128 terms" in str(report)
    assert f"as the {hardware} tensor core truncates it" in repr(report.explain())
    assert get_verdict(model, [a, b], actual, profile=hardware) == "pass"
    assert get_verdict(model, [a, b], actual, profile=report.profile()) == "pass"
    assert get_verdict(model, [a, b], actual * np.float32(0.99), profile=hardware) == "fail"


def test_a_profile_also_accepts_another_order_and_reports_it():
    model, a, b = create_case("e4m3", "uniform")
    report = jaxref.check(model, [a, b], multiply_in_parts(a, b, "h100", 128), profile="h100")
    assert report.passed
    assert "tensor_core:h100" in str(report).splitlines()[0]
    assert "checked against the default bounds" in str(report)


def test_a_failure_under_a_profile_is_reported_for_the_closest_order():
    model, a, b = create_case("e4m3", "uniform")
    actual = multiply_in_parts(a, b, "h100", 128)
    actual[0, 0] += 100
    report = jaxref.check(model, [a, b], actual, profile="h100", budget=0)
    assert (report.verdict, report.tensors["output"].mismatches) == ("fail", 1)


@pytest.mark.parametrize("form", ["h100_split4", "h100_bias_first"])
@pytest.mark.slow
def test_unpromoted_fp8_in_another_order_is_named_and_passes_under_the_profile(form):
    _, a, b = create_case("e4m3", "uniform")
    bias = np.linspace(100, 900, 24, dtype=np.float32)
    model = jaxref.trace(lambda a, b: ops.matmul(a, b, bias, dtype="f32"), a, b)
    actual = multiply_matrices(a, b, "h100", bias)
    if form == "h100_split4":
        actual = multiply_in_parts(a, b, "h100", K // 4) + bias
    report = jaxref.check(model, [a, b], actual)
    assert [(fault.cause, fault.form) for fault in report.faults] == [("tensor_core", form)]
    assert get_verdict(model, [a, b], actual, profile="h100") == "pass"


@pytest.mark.parametrize("scale", [1, 300])
def test_an_addend_may_start_the_accumulator(rng, scale):
    _, a, b = create_case("f16", "normal")
    c = scale * rng.standard_normal((16, 24), np.float32)
    model = jaxref.trace(lambda a, b, c: c + ops.matmul(a, b, dtype="f32"), a, b, c)
    for hardware in ("v100", "a100"):
        assert get_verdict(model, [a, b, c], multiply_matrices(a, b, hardware, c)) == "pass"
    assert get_verdict(model, [a, b, c], multiply_matrices(a[:, 1:], b[1:], "a100", c)) == "fail"


def test_tf32_in_a_backward_product_is_named_and_passes_under_the_profile(rng):
    a, b, dy = rng.standard_normal((3, 64, 64), np.float32)
    model = jaxref.trace(lambda a, b: a @ b, a, b)
    gradients = [multiply_matrices(dy, b.T, "h100"), multiply_matrices(a.T, dy, "h100")]
    report = jaxref.check(model.vjp(), [a, b, dy], gradients)
    assert [fault.cause for fault in report.faults] == ["narrow_operands"] * 2
    assert "allow_tf32" in str(report)
    assert get_verdict(model.with_profile("h100").vjp(), [a, b, dy], gradients) == "pass"


@pytest.mark.slow
def test_a_reference_that_widens_its_factors_first_is_the_same_product():
    _, a, b = create_case("e4m3", "uniform")
    model = jaxref.trace(lambda a, b: ops.cast(a, dtype="f32") @ ops.cast(b, dtype="f32"), a, b)
    assert get_verdict(model, [a, b], multiply_in_parts(a, b, "h100", 128)) == "pass"
    actual = multiply_matrices(a, b, "h100")
    assert [fault.cause for fault in jaxref.check(model, [a, b], actual).faults] == ["tensor_core"]
    np.testing.assert_array_equal(model.with_profile("h100").run([a, b])["output"], actual)


@pytest.mark.parametrize("data", ["normal", "uniform"])
@pytest.mark.parametrize("rounded", [False, True])
def test_tf32_fails_is_named_with_its_setting_and_passes_when_allowed(data, rounded):
    model, a, b = create_case("f32", data)
    # cuBLAS rounds the factors to TF32, and Triton leaves the unit to truncate them.
    factors = [((x.view(np.int32) + 0x1000 * rounded) & -0x2000).view(np.float32) for x in (a, b)]
    actual = multiply_matrices(*factors, "h100")
    report = jaxref.check(model, [a, b], actual)
    assert report.verdict == "fail"
    assert all(word in str(report) for word in ("TF32", "allow_tf32", "input_precision"))
    assert get_verdict(model, [a, b], actual, allow=["tf32"]) == "pass"
    assert get_verdict(model, [a, b], actual, profile="h100") == "pass"
    assert get_verdict(model, [a, b], actual, profile=report.profile()) == "pass"


@pytest.mark.slow
def test_an_exact_check_identifies_the_hardware_of_a_conforming_result():
    model, a, b = create_case("f16", "normal")
    report = jaxref.check(model, [a, b], multiply_matrices(a, b, "a100"), exact=True)
    assert "bit-exact with an A100 tensor core, K summed in order. Ada has the same" in str(report)


def test_a_profile_predicts_a_network(rng):
    shapes = [(1, 6, 6, 8), (3, 3, 8, 16), (16,), (16, 5), (5,)]
    x, w, bias, dense, offset = (rng.standard_normal(s).astype(np.float16) for s in shapes)
    run_network = lambda x: ops.matmul(ops.relu(ops.conv(x, w, bias)), dense, offset)
    model = jaxref.trace(run_network, x).with_profile("v100")
    windows = np.lib.stride_tricks.sliding_window_view(x[0], (3, 3), (0, 1))
    patches = windows.transpose(0, 1, 3, 4, 2).reshape(16, 72)
    hidden = (
        (multiply_matrices(patches, w.reshape(72, 16), "v100") + bias).astype(np.float16).clip(0)
    )
    expected = (
        (multiply_matrices(hidden, dense, "v100") + offset).astype(np.float16).reshape(1, 4, 4, 5)
    )
    np.testing.assert_array_equal(model.run(x)["output"], expected)
    assert get_verdict(model, x, expected) == "pass"


@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
def test_a_profile_applies_to_every_kind_of_convolution(rng, operator):
    x, w = rng.standard_normal((1, 9, 4), np.float32), rng.standard_normal((3, 1, 4), np.float32)
    model = jaxref.trace(lambda x, w: operator(x, w, groups=4, strides=2), x, w)
    truncated = [(each.view(np.int32) & -0x2000).view(np.float32) for each in (x, w)]
    actual = model.with_profile("a100").run([x, w])["output"]
    np.testing.assert_allclose(actual, model.run(truncated)["output"], atol=2e-6)
    assert np.abs(actual - model.run([x, w])["output"]).max() > 1e-4


def test_a_profile_for_other_operand_types_lists_the_supported_types():
    with pytest.raises(JaxrefError, match=r"v100 changes nothing .* operands in f16"):
        _ = create_model("f32", "f32").with_profile("v100").graph


def test_an_unknown_profile_lists_the_built_in_ones():
    with pytest.raises(JaxrefError, match=r"h200: no such file; .* v100, a100, ada, h100, b200"):
        create_model("f16", "f32").with_profile("h200")
