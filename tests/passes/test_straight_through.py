"""Gradients pass through the quantized paths of every format, or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from benchmarks.tosa_writer import Block, write_graph
from jaxref import ops
from tests.formats.onednn.dumps import load_dump, make_op
from tests.formats.onnx.models import parse_model, save_model

X = np.float32([[0.31, -0.52, 0.73, 0.11]])
DY = np.float32([[1.0, -2.0]])
QUANTIZED_WEIGHTS = np.int8([[10, -20], [30, 5], [-15, 25], [8, 12]])
SCALE = np.float32(0.05)
WEIGHTS = QUANTIZED_WEIGHTS * SCALE

ONNX_BODIES = {
    "quantize_clip_dequantize": """q = QuantizeLinear(x, s, z) c = Clip(q, low, high)
        r = DequantizeLinear(c, s, z) w = DequantizeLinear(Wq, s) y = MatMul(r, w)""",
    "qlinear_matmul": """q = QuantizeLinear(x, s, z) r = QLinearMatMul(q, s, z, Wq, s, zero, s, z)
        y = DequantizeLinear(r, s, z)""",
    "qlinear_conv": """q = QuantizeLinear(x, s, z) image = Unsqueeze(q, axes)
        r = QLinearConv(image, s, z, kernel, scales, zeros, s, z) f = Flatten(r)
        y = DequantizeLinear(f, s, z)""",
    "dynamic": """q, xs, xz = DynamicQuantizeLinear(x) a = MatMulInteger(q, Wq, xz)
        r = Cast<to=1>(a) ys = Mul(xs, s) y = Mul(r, ys)""",
    "fp8": """q = QuantizeLinear<output_dtype=17>(x, s) r = DequantizeLinear(q, s)
        w = DequantizeLinear(Wq, s) y = MatMul(r, w)""",
}


def load_onnx(directory, form, batch_size=1):
    weights = {"s": SCALE, "z": np.int8(3), "zero": np.int8(0), "Wq": QUANTIZED_WEIGHTS}
    weights |= {"low": np.int8(-127), "high": np.int8(127), "axes": np.int64([2])}
    weights |= {"scales": np.float32([SCALE] * 2), "zeros": np.int8([1, -2])}
    weights["kernel"] = (QUANTIZED_WEIGHTS + weights["zeros"]).T[..., None]
    text = f"g (float[{batch_size},4] x) => (float[{batch_size},2] y) {{ {ONNX_BODIES[form]} }}"
    return jaxref.load(save_model(parse_model(text, **weights), directory))


def load_tosa(directory):
    main = Block()
    constant, shift = main.add_constant, main.add_constant("i8", [0])
    scaled = main.op(
        "MUL", [main.input("x f32 1 1 4"), constant("f32", [[[20]]]), shift], "m f32 1 1 4"
    )
    operands = [main.op("CAST", [scaled], "q i8 1 1 4"), constant("i8", [QUANTIZED_WEIGHTS])]
    sums = main.op("MATMUL", [*operands, shift, shift], "a i32 1 1 2")
    factors = constant("i32", [round(0.05 * 2**35)]), constant("i8", [35]), constant("i32", [0])
    attributes = {"scale32": True, "rounding_mode": "SINGLE_ROUND"}
    result = main.op("RESCALE", [sums, *factors, shift], "r i8 1 1 2", **attributes)
    real = main.op("CAST", [result], "f f32 1 1 2")
    main.op("MUL", [real, constant("f32", [[[SCALE]]]), shift], "y f32 1 1 2")
    return jaxref.load(write_graph(main, path=directory / "graph.json"))


def assert_has_gradient(model, x, dy, expected, tolerance=1e-5):
    """Compare ``jax.vjp`` and the backward model with ``expected``, and the values with ``run``."""

    def compute_vjp(x):
        y, pull_back = jax.vjp(model.function, x)
        return y, pull_back(dy)[0]

    y, gradient = jax.jit(compute_vjp)(x)
    np.testing.assert_array_equal(y, *model.run(x).values())
    np.testing.assert_allclose(gradient, expected, atol=tolerance)
    np.testing.assert_allclose(*model.vjp().run([x, dy]).values(), expected, atol=tolerance)
    return gradient


@pytest.mark.parametrize("form", ONNX_BODIES)
def test_onnx_form_has_the_gradient_of_the_float_model(tmp_path, form):
    model = load_onnx(tmp_path, form)
    # The dynamic scale depends on x, and scales the rounding errors.
    gradient = assert_has_gradient(
        model, X, DY, DY @ WEIGHTS.T, 0.02 if form == "dynamic" else 1e-5
    )
    if form == "qlinear_matmul":
        backward = model.vjp()
        assert jaxref.check(backward, [X, DY], gradient).passed
        assert jaxref.check(backward, [X, DY], 0 * X, budget=0).verdict == "fail"


def test_tosa_integer_graph_has_the_gradient_of_the_float_model(tmp_path):
    assert_has_gradient(load_tosa(tmp_path), X[None], DY[None], [DY @ WEIGHTS.T])


def test_onednn_gradient_is_zero_only_where_values_saturate(tmp_path):
    attributes = {"scales": [0.005], "zps": [0], "qtype": "per_tensor"}
    model = load_dump(
        tmp_path,
        make_op("Quantize", ["0=1x4"], ["1=s8"], **attributes),
        make_op("Dequantize", ["1=s8"], ["2=f32"], id=1, **attributes),
    )
    assert_has_gradient(model, X, 2 * np.ones_like(X), [[2, 2, 0, 2]])


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("float16", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"),
        ("float16", "h = Div(x, s) q = Cast<to=3>(h) r = Cast<to=10>(q) y = Mul(r, s)"),
        ("float", "h = Div(x, s) q = Cast<to=17>(h) y = DequantizeLinear(q, s)"),
    ],
)
def test_small_gradient_does_not_underflow_in_a_narrow_quotient(tmp_path, dtype, body):
    x = (X / 100).astype(np.float16 if dtype == "float16" else np.float32)
    text = f"g ({dtype}[1,4] x) => ({dtype}[1,4] y) {{ {body} }}"
    proto = parse_model(text, s=x.dtype.type(2e-4), z=np.int8(0))
    dy = np.full_like(x, 1e-4)
    assert_has_gradient(jaxref.load(save_model(proto, tmp_path)), x, dy, dy, 1e-9)


def test_small_gradient_does_not_underflow_in_onednn_fp8(tmp_path):
    attributes = {"scales": [0.004], "qtype": "per_tensor"}
    model = load_dump(
        tmp_path,
        make_op("Quantize", ["0=1x4"], ["1=f8_e4m3"], **attributes),
        make_op("Dequantize", ["1=f8_e4m3"], ["2=f32"], id=1, **attributes),
    )
    dy = np.full_like(X, 1e-6)
    assert_has_gradient(model, X, dy, dy, 1e-12)
    np.testing.assert_allclose(model.vjp(["1"]).run([X, dy])["grad_1"], dy * 0.004, rtol=1e-6)


def test_manual_quantizer_has_the_straight_through_gradient(tmp_path):
    text = """g (float[1,4] x) => (float[1,4] y) { h = Div(x, s) r = Round(h)
        c = Clip(r, low, high) q = Cast<to=3>(c) y = DequantizeLinear(q, s) }"""
    proto = parse_model(text, s=SCALE, low=np.float32(-10), high=np.float32(7))
    # X rounds to 6, -10 (the lower limit), 15 (clipped) and 2.
    model = jaxref.load(save_model(proto, tmp_path))
    assert_has_gradient(model, X, np.ones_like(X), [[1, 1, 0, 1]])


def test_floor_before_a_quantizer_has_no_gradient():
    def quantize_floor(x):
        return ops.dequantize(quantize_image(ops.round_whole(x, rounding="down")), 1 / 64)

    model = jaxref.trace(quantize_floor, X)
    assert not jax.jit(jax.grad(lambda x: model.function(x).sum()))(X).any()


def test_rounding_that_is_both_dequantized_and_read_as_a_floor_raises():
    def add_fraction(x):
        floor = ops.round_whole(x, rounding="down")
        return ops.dequantize(ops.cast(floor, dtype="int8"), 0.5) + (x - floor)

    with pytest.raises(jaxref.JaxrefError, match="no gradient passes through round_whole"):
        jaxref.trace(add_fraction, X).vjp()


def test_small_tied_weight_is_one_parameter(tmp_path):
    text = """g (float[1,4] x) => (float[1,4] y) { w = DequantizeLinear(Wq, s) h = MatMul(x, w)
        t = Transpose(Wq) v = DequantizeLinear(t, s) y = MatMul(h, v) }"""
    model = jaxref.load(save_model(parse_model(text, Wq=QUANTIZED_WEIGHTS, s=SCALE), tmp_path))
    assert set(model.parameters) == {"Wq", "s"}
    y = jax.jit(model.apply)({"Wq": np.float32(2) * QUANTIZED_WEIGHTS}, X)
    np.testing.assert_allclose(y, 4 * X @ WEIGHTS @ WEIGHTS.T, rtol=1e-5)
    expected = 2 * SCALE * X.T @ X @ WEIGHTS
    np.testing.assert_allclose(model.vjp(["Wq"]).run([X, X])["grad_Wq"], expected, rtol=1e-5)


def test_static_operand_is_evaluated_from_int32_arithmetic(tmp_path):
    text = """g (float[1,4] x) => (float[2,2] y) {
        doubled = Add(half, half) shape = Cast<to=7>(doubled) y = Reshape(x, shape) }"""
    model = jaxref.load(save_model(parse_model(text, half=np.int32([1, 1])), tmp_path))
    np.testing.assert_array_equal(model.run(X)["y"], X.reshape(2, 2))


def test_weight_has_a_gradient_while_it_rounds_into_range(tmp_path):
    text = "g (float[1,4] x) => (float[1,4] y) { w = DequantizeLinear(Wq, s) y = Mul(x, w) }"
    model = jaxref.load(save_model(parse_model(text, Wq=np.int8([0] * 4), s=SCALE), tmp_path))
    compute_gradient = jax.jit(jax.grad(lambda w: model.apply({"Wq": w}, X).sum()))
    gradient = compute_gradient(np.float32([127.01, -128.4, 127.6, 3]))
    np.testing.assert_allclose(gradient, X[0] * SCALE * [1, 1, 0, 1], rtol=1e-6)


def quantize_image(x):
    return ops.reshape(ops.quantize(x, 1 / 64, dtype="int8"), shape=(1, 4, 1))


HALVING_TABLE = (np.arange(-128, 128) // 2).astype(np.int8)
INTEGER_PATHS = {
    "avg_pool": (lambda q: ops.avg_pool(q, 3, kernel=2), [0.5] * 4),
    "max_pool": (lambda q: ops.max_pool(q, kernel=2), [1, 0, 1, 0]),
    "clamp": (lambda q: ops.clamp(q, 7, 20), [1, 0, 0, 1]),
    "lookup": (lambda q: ops.lookup(q, HALVING_TABLE), [0.5] * 4),
    "saturating_rescale": (lambda q: ops.rescale(q, 12, 2, dtype="int8"), [3, 3, 0, 3]),
    "shift_and_square": (
        lambda q: ops.multiply_shift(ops.shift_left(ops.cast(q, dtype="int32"), 2), q, 3),
        [20, -33, 47, 7],
    ),
    "resize": (lambda q: ops.resize(q, sizes=[7], coordinates=[(1, 0, 2)]), [3, 4, 4, 3]),
    "argmax": (lambda q: ops.argmax(q, axis=1), [0] * 4),
}


@pytest.mark.parametrize("name", INTEGER_PATHS)
def test_integer_operator_has_the_gradient_of_its_real_form(name):
    function, expected = INTEGER_PATHS[name]
    model = jaxref.trace(lambda x: ops.dequantize(function(quantize_image(x)), 1 / 64), X)
    gradient = jax.jit(jax.grad(lambda x: model.function(x).sum()))(X)
    np.testing.assert_allclose(gradient, [expected], rtol=1e-6)


def test_truncation_to_int32_is_a_floor_with_no_gradient():
    def compute_fraction(x):
        return x - ops.cast(ops.cast(x, dtype="int32", rounding="toward_zero"), dtype="f32")

    model = jaxref.trace(compute_fraction, X)
    np.testing.assert_array_equal(jax.grad(lambda x: model.function(x).sum())(X), [[1] * 4])


def test_operator_without_a_rule_raises_only_when_differentiated():
    def mask_bits(x, gain):
        return ops.dequantize(ops.bitwise_and(quantize_image(x), -2), 1.0) * gain

    model, gain = jaxref.trace(mask_bits, X, SCALE), np.float32(2)
    compute_sum = jax.jit(lambda x, gain: model.function(x, gain).sum())
    assert jax.vmap(compute_sum, (0, None))(X[None], gain) == 2 * (20 - 34 + 46 + 6)
    assert jax.grad(compute_sum, 1)(X, gain) == 20 - 34 + 46 + 6
    for differentiate in (model.vjp, lambda: jax.grad(compute_sum)(X, gain)):
        with pytest.raises(jaxref.JaxrefError, match="no gradient passes through bitwise_and"):
            differentiate()


def test_model_with_only_integer_outputs_raises():
    model = jaxref.trace(quantize_image, X)
    with pytest.raises(jaxref.JaxrefError, match="integers, which carry no gradient"):
        jax.grad(lambda x: model.function(x).astype("float32").sum())(X)
    with pytest.raises(jaxref.JaxrefError, match="is a float"):
        model.vjp()


def test_second_derivative_passes_through_a_quantized_path():
    model = jaxref.trace(lambda x: ops.dequantize(quantize_image(x), 1 / 64), X)
    hessian = jax.jit(jax.hessian(lambda x: jnp.square(model.function(x)).sum()))(X)
    np.testing.assert_allclose(hessian.reshape(4, 4), 2 * np.eye(4))


def test_quantized_weights_and_intermediates_have_gradients_per_lsb(tmp_path):
    model, quantized_x = load_onnx(tmp_path, "qlinear_matmul"), np.round(X / SCALE)
    assert model.parameters["Wq"].dtype == np.float32
    np.testing.assert_array_equal(model.parameters["Wq"], QUANTIZED_WEIGHTS)
    gradients = model.vjp(["Wq", "q"]).run([X, DY])
    np.testing.assert_allclose(gradients["grad_Wq"], quantized_x.T @ DY * SCALE**2, rtol=1e-5)
    np.testing.assert_allclose(gradients["grad_q"], DY @ WEIGHTS.T * SCALE, atol=1e-6)
    results = model.apply({"Wq": QUANTIZED_WEIGHTS + np.float32(0.4)}, X, intermediates=["q"])
    np.testing.assert_array_equal(results["q"], quantized_x + 3)
    np.testing.assert_array_equal(results["y"], model.run(X)["y"])


def test_optax_fine_tunes_the_int8_weights_of_an_onnx_model(tmp_path, peer, rng):
    optax, model = peer("optax"), load_onnx(tmp_path, "qlinear_matmul", 256)
    target_weights = QUANTIZED_WEIGHTS + rng.integers(-9, 9, (4, 2))
    x = rng.uniform(-1, 1, (256, 4)).astype(np.float32)
    y = (x @ target_weights * SCALE).astype(np.float32)
    optimizer = optax.adam(optax.linear_schedule(0.5, 0.0, 100))

    @jax.jit
    def update(parameters, state):
        gradients = jax.grad(lambda p: jnp.square(model.apply(p, x) - y).mean())(parameters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state

    parameters = {"Wq": model.parameters["Wq"]}
    state = optimizer.init(parameters)
    for _ in range(100):
        parameters, state = update(parameters, state)
    np.testing.assert_allclose(parameters["Wq"], target_weights, atol=0.6)


def test_loop_that_quantizes_raises(tmp_path):
    main, test, body = Block(), Block("test"), Block("body")
    main.op("WHILE_LOOP", [main.input("x f32")], "y f32", cond_graph="test", body_graph="body")
    test.op("GREATER", [test.input("x f32"), test.add_constant("f32", 127)], "y bool")
    body.op("CAST", [body.op("CAST", [body.input("x f32")], "q i8")], "y f32")
    model = jaxref.load(write_graph(main, test, body, path=tmp_path / "graph.json"))
    with pytest.raises(jaxref.JaxrefError, match="no gradient passes through while_loop"):
        jax.jvp(model.function, [np.float32(127.25)], [np.float32(1)])
