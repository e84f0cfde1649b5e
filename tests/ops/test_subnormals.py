"""XLA flushes subnormals on a CPU. NumPy does not, and gives the expected values."""

import functools

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops

f32, f64, bf16 = np.float32, np.float64, ml_dtypes.bfloat16
ONES = np.ones((2, 2), f32)


@pytest.mark.parametrize(
    ("function", "oracle", "x"),
    [
        (lambda x: ops.add(x, x), lambda x: x + x, np.array([1e-39, -3e-40, 1], bf16)),
        (lambda x: ops.multiply(x, x), lambda x: x * x, f32([1e-20, 3e-22, 1])),
        (lambda x: ops.multiply(x, 1e-30), lambda x: x * f32(1e-30), f32([1e-10, 1])),
        (lambda x: ops.divide(1e-5, x), lambda x: f32(1e-5) / x, f32([1e35, 1])),
        (lambda x: ops.subtract(x, 1.5e-38), lambda x: x - f32(1.5e-38), f32([2e-38, 1])),
        (lambda x: ops.greater(x, 0.0), lambda x: x > 0, f32([1e-45, 0])),
        (lambda x: ops.argmax(x), lambda x: np.int32(x.argmax()), f32([1e-44, 1e-42, 0])),
        (lambda x: ops.matmul(x, ONES), lambda x: x @ ONES, f32([[1e-40, 2e-41]])),
        (lambda x: ops.matmul(x, x), lambda x: x @ x, ONES * f32(2.0**-70)),
        (lambda x: ops.add(x, f32([1e-40, 1])), lambda x: x + f32([1e-40, 1]), f32([0, 1])),
        (lambda x: ops.exp(x), lambda x: f32(np.exp(f64(x))), f32([-100, 0])),
        (lambda x: ops.reduce_product(x), np.prod, np.full(14, 2.0**-10, f32)),
        (
            lambda x: ops.multiply(ops.multiply(x, x), 1e30),
            lambda x: x * x * f32(1e30),
            f32([2.0**-70, 1]),
        ),
    ],
)
def test_subnormal_operands_and_results_are_kept(function, oracle, x):
    model, expected = jaxref.trace(function, x), np.asarray(oracle(x))
    for actual in (function(x), model.function(x), model.run(x)["output"]):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
    assert jaxref.check(model, x, expected, budget=0).verdict == "pass"


def test_flushing_device_fails_by_default():
    x = f32([1e-40, 1])
    model = jaxref.trace(lambda x: x + x, x)
    assert jaxref.check(model, x, f32([0, 2]), budget=0).verdict == "fail"


def test_subnormal_sample_does_not_change_the_rest_of_its_batch(rng):
    x = rng.uniform(1, 2, (300, 16)).astype(f32)
    model = jaxref.trace(lambda x: ops.log(x), x[0])
    ordinary = model.run(x)["output"]
    x[280] = 1e-40
    mixed = model.run(x)["output"]
    np.testing.assert_array_equal(mixed[280], f32(np.log(f64(x[280]))))
    np.testing.assert_array_equal(np.delete(mixed, 280, 0), np.delete(ordinary, 280, 0))


def test_large_weights_are_prepared_with_subnormals():
    weights = np.full(2048, 2.0**-70, f32)

    def scale_by_weights(x):
        constant = x.builder.add_constant(weights)
        return ops.identity(x * (constant * constant))

    x = np.full(2048, 4, f32)
    assert (jaxref.trace(scale_by_weights, x).run(x)["output"] == f32(2.0**-138)).all()


def test_network_with_a_dead_channel_runs_once_without_underflow_detection(rng, monkeypatch):
    weights = rng.standard_normal((8, 8)).astype(f32)
    x, tiny_weights = weights[:2], weights * f32([1e-40] + [1] * 7)
    model = jaxref.trace(lambda x: ops.relu(x @ tiny_weights) @ weights, x)
    monkeypatch.delattr("jaxref.runtime.runner.Runner._subnormal_runner")
    monkeypatch.delattr("jaxref.runtime.runner.evaluate_and_detect_underflow")
    assert jaxref.check(model, x, model.run(x), budget=0).verdict == "pass"


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: ops.log(x), f64([1e-310, 2])),
        (lambda x: ops.greater(x, 0.0), f64([5e-324])),
        (lambda x: ops.multiply(x, x), f64([1e-160, 2])),
        (lambda x: ops.subtract(x, 3e-308), f64([4e-308, 2])),
        (lambda x: ops.exp(x), f64([-720, 2])),
        (lambda x: ops.log(ops.sigmoid(x)), f64([-720, 2])),
        (lambda x: ops.softmax(x), f64([-720, 0])),
        (lambda x: ops.matmul(x, x), np.full((2, 2), 1e-160)),
    ],
)
def test_float64_subnormals_are_rejected(function, x):
    model = jaxref.trace(function, x)
    output = np.zeros(model.outputs[0].shape, model.outputs[0].dtype)
    for call in (function, model.function, model.run, lambda x: jaxref.check(model, x, output)):
        with pytest.raises(JaxrefError, match="float64 operand or result is subnormal"):
            call(x)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x + x, [1e-300, 0, 2.0**-1022], [2e-300, 0, 2.0**-1021]),
        (lambda x: x * 2.0, [1e-300, 0], [2e-300, 0]),
        (lambda x: ops.exp(x), [-1e9, 0], [0, 1]),
        (lambda x: ops.reverse(x), [1e-310, 1], [1, 1e-310]),
    ],
)
def test_float64_values_that_are_not_flushed_are_accepted(function, x, expected):
    model = jaxref.trace(function, f64(x))
    assert model.run(f64(x))["output"].tolist() == expected
    assert jaxref.check(model, f64(x), f64(expected), budget=0).verdict == "pass"


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: ops.multiply(ops.exp(x), ops.exp(x)), f32([-45, 0]), np.exp([-90, 0])),
        (
            lambda x: ops.matmul(ops.matmul(x, x), ops.matmul(x, x)),
            f32([[1e-10, 0], [0, 1]]),
            [[1e-40, 0], [0, 1]],
        ),
        (lambda x: ops.log(ops.softmax(x)), f32([0, -95, 1]), [0, -95, 1] - np.logaddexp(0, [1])),
        (lambda x: ops.log(ops.sigmoid(x)), f32([-88]), [-88]),
        (lambda x: ops.log(ops.sigmoid(x)), np.array([-88], bf16), [-88]),
        (lambda x: ops.log(ops.softplus(x)), f32([-90]), [-90]),
    ],
)
def test_underflow_inside_a_graph_is_kept(function, x, expected):
    model = jaxref.trace(function, x)
    output = model.run(x)["output"]
    for actual in (output, function(x), model.function(x)):
        np.testing.assert_allclose(np.asarray(actual, f64), expected, rtol=1e-4)
    # The bounds of sigmoid and softplus are absolute, so their logarithms get no verdict.
    assert jaxref.check(model, x, output, budget=0).verdict != "fail"


@pytest.mark.parametrize("last", [ops.relu, ops.softmax])
def test_deep_network_with_zeros_in_its_result_runs_once(last, rng, monkeypatch):
    weights = rng.standard_normal((32, 32), f32)
    model = jaxref.trace(lambda x: last(functools.reduce(ops.matmul, [weights] * 12, x)), weights)
    monkeypatch.delattr("jaxref.runtime.runner.Runner._subnormal_runner")
    monkeypatch.delattr("jaxref.runtime.runner.evaluate_and_detect_underflow")
    assert (model.run(weights)["output"] == 0).any()


@pytest.mark.parametrize(
    ("name", "limit"), [("gelu", 50), ("sigmoid", 1000), ("softplus", 1000), ("log_softmax", 360)]
)
def test_float64_activations_may_underflow_in_a_final_result(name, limit, peer):
    torch, x = peer("torch"), np.linspace(-limit, limit, 201)
    options = {"softplus": {"threshold": 100}, "log_softmax": {"dim": 0}}.get(name, {})
    expected = getattr(torch.nn.functional, name)(torch.tensor(x), **options).numpy()
    model = jaxref.trace(lambda x: getattr(ops, name)(x), x)
    for actual in (getattr(ops, name)(x), model.function(x), model.run(x)["output"]):
        np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-14)
        assert jaxref.check(model, x, actual, budget=0).verdict == "pass"
    assert jaxref.check(model, x, expected, budget=0).verdict == "pass"


@pytest.mark.parametrize("operator", ["ReduceLogSumExp", "LogSoftmax", "SoftmaxCrossEntropyLoss"])
def test_float64_onnx_operators_ignore_a_negligible_subnormal_term(operator, peer, tmp_path):
    onnx, x = peer("onnx"), f64([[1, -720]])
    total = np.log(np.exp(x).sum(keepdims=True))
    operands, expected = {
        "ReduceLogSumExp": ("x", total),
        "LogSoftmax": ("x", x - total),
        "SoftmaxCrossEntropyLoss": ("x, label", (total - x)[0, 1]),
    }[operator]
    text = f"""<ir_version: 8, opset_import: ["": 18]>
        graph (double[1, 2] x) => (double{list(expected.shape) or ""} y) <int64[1] label = {{1}}>
        {{ y = {operator}({operands}) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    model = jaxref.load(tmp_path / "model.onnx")
    for actual in (model.run(x)["y"], model.function(x)):
        np.testing.assert_array_equal(actual, expected)
    assert jaxref.check(model, x, expected, budget=0).verdict == "pass"


def test_a_tiny_scalar_divisor_amplifies_a_subnormal_product():
    x = np.float32([2.0**-70])
    model = jaxref.trace(lambda x: x * x / 2.0**-126 + 1.0, x)
    assert model.run(x)["output"].item() == 1 + 2.0**-14
