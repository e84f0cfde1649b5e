"""Scalars, mixed types, foreign arrays and invalid arguments, in eager calls and traced models."""

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops
from jaxref.tensors.arrays import allocate_aligned

f16, f32, f64, bf16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
FLOATS, INTEGERS = f32([[1.5, -2, 3]]), np.int8([[1, -2, 3]])
MATRIX = f32([[1, -2, 3], [0.5, 4, -7]])


def assert_all_modes_give(function, inputs, expected):
    model = jaxref.trace(function, *inputs)
    for actual in (function(*inputs), model.function(*inputs), model.run(inputs)["output"]):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
    assert jaxref.check(model, inputs, expected, budget=0).verdict == "pass"


def test_bfloat16_mask_value_takes_the_type_of_the_scores(rng):
    x, mask = rng.standard_normal(64).astype(bf16), rng.random(64) < 0.5
    expected = np.where(mask, x, bf16(-1e9))
    assert_all_modes_give(lambda x, mask: ops.select(mask, x, -1e9), [x, mask], expected)


def test_scalar_argument_of_jit_takes_the_type_of_the_tensor():
    assert jax.jit(ops.equal)(f16([0.1, 0.2]), 0.1).tolist() == [True, False]


def test_check_admits_a_factor_rounded_to_float16_or_kept_in_float32_but_no_other(rng):
    x = rng.standard_normal(8192).astype(f16)
    assert_all_modes_give(lambda x: ops.multiply(x, 0.3), [x], x * 0.3)
    model = jaxref.trace(lambda x: x * 0.3, x)
    for factor, verdict in ((0.3, "pass"), (0.3006, "fail")):
        actual = (f32(x) * f32(factor)).astype(f16)
        assert jaxref.check(model, x, actual, budget=0).verdict == verdict


def test_divisor_outside_the_range_of_float16_is_not_rounded_to_infinity():
    assert_all_modes_give(lambda x: ops.divide(x, 2**17), [f16([4096, 512])], f16([2**-5, 2**-8]))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: ops.multiply(x, ops.sqrt(f64(3))), f64([1, 7]), f64([1, 7]) * np.sqrt(3.0)),
        (lambda x: ops.multiply(x, np.sqrt(3.0)), f32([1, 7]), f32([1, 7]) * f32(3**0.5)),
        (lambda x: ops.dequantize(x, 0.1, dtype="f64"), np.int8([3, 7]), f64([3, 7]) * 0.1),
        (lambda x: ops.gather(f64([0.1, 0.2]), x), np.int8([1, 0]), f64([0.2, 0.1])),
        (lambda x: ops.select(x, f64(0.1), f64(0.2)), np.array([False, True]), f64([0.2, 0.1])),
        (lambda x: ops.maximum(x, f16([1, 2])), np.int32([2049, 0]), f16([2048, 2])),
        (lambda x: ops.dequantize(x, f64(0.01)), np.int8([3, 7]), f32([3, 7]) * f32(0.01)),
        (lambda x: ops.divide(x, np.sqrt(3)), np.int32([3, 7]), f32([3, 7]) / f32(3**0.5)),
        (lambda x: ops.multiply(x, np.sqrt(3)), f64([1, 7]), f64([1, 7]) * np.sqrt(3)),
        (lambda x: ops.add(x, 1), np.array([True, False]), np.int32([2, 1])),
        (lambda x: ops.greater(x, np.int32([-1])), np.uint32([2**32 - 1]), np.array([True])),
        (lambda x: ops.shift_left(x, np.int32([256, 2])), np.int8([1, 65]), np.int8([0, 4])),
        (lambda x: ops.reduce_sum(x, axis=0), np.uint32([[2**31], [5]]), np.uint32([2**31 + 5])),
        (lambda x: ops.cast(x, dtype="f32"), np.uint64([2**63 + 2**39 + 1]), f32([2**63 + 2**40])),
        (lambda x: ops.power(x, 65), np.int64([3, 2]), np.power(np.int64([3, 2]), 65)),
    ],
)
def test_types_and_values_at_the_edges_of_promotion(function, x, expected):
    assert_all_modes_give(function, [x], expected)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: ops.reduce_sum(x, accumulator="i32"), FLOATS, "cannot be added up in"),
        (lambda x: ops.reduce_sum(x, axis=0.5), FLOATS, "axis=0.5 is not int"),
        (lambda x: ops.reduce_max(x, keepdims="no"), FLOATS, "must be True or False"),
        (lambda x: ops.layer_norm(x, epsilon="0"), FLOATS, "epsilon='0' is not float"),
        (lambda x: ops.layer_norm(x, epsilon=-1), FLOATS, "epsilon=-1"),
        (lambda x: ops.softmax(x, dtype="i8"), FLOATS, "dtype=int8 is not a float type"),
        (lambda x: ops.dequantize(x, 2.5, dtype="i32"), INTEGERS, "is not a float type"),
        (lambda x: ops.cast(x, dtype=None), FLOATS, "unknown element type"),
        (lambda x: ops.quantize(x, 1.0, dtype="f16", codes="i16"), FLOATS, "holds codes=int16"),
        (lambda x: ops.rescale(x, 1, 1, dtype="f32"), INTEGERS, "dtype must be an integer type"),
        (lambda x: ops.pad(x, 1.5, padding=[(1, 1)] * 2), INTEGERS, "fill is 1.5"),
        (lambda x: ops.pad(x, np.int32(300), padding=[(1, 1)] * 2), INTEGERS, "fill is 300"),
        (lambda x: ops.pad(x, 1, padding=[(1, 1)] * 2, mode="edge"), FLOATS, "has no effect"),
        (lambda x: ops.argmax(ops.tile(x, multiples=[50]), dtype="i8"), FLOATS, "up to 149"),
        (lambda x: ops.gather(x, f32([0])), FLOATS, "indices must be integers"),
        (lambda x: ops.gather(x, np.int8([0]), batch_axes=1), FLOATS, "batch_axes=1"),
        (lambda x: ops.matmul(x, x, None, 0.5, transpose_b=True), INTEGERS, "zero point.* 0.5"),
        (lambda x: ops.add(x, np.uint64([1])), INTEGERS, "int8 and uint64 have no common type"),
        (lambda x: ops.add(x, None), FLOATS, "b must be a tensor or a number"),
        (lambda x: ops.matmul(x, 2.0), FLOATS, "needs an array where it got float"),
        (lambda x: ops.resize(x, sizes=[5], antialias=[1, 2]), FLOATS, "an entry for each"),
        (lambda x: ops.quantize(x, 1.0, dtype="i8", axis=2), FLOATS, "axis=2"),
        (lambda x: ops.round_fraction(x, bits=-1), FLOATS, "bits=-1"),
    ],
)
def test_invalid_arguments_are_rejected_eagerly_and_when_tracing(function, x, message):
    for call in (function, lambda x: jaxref.trace(function, x)):
        with pytest.raises(JaxrefError, match=message):
            call(x)


@pytest.mark.parametrize(
    ("function", "valid", "invalid", "name"),
    [
        (lambda i: ops.gather(FLOATS, i, axis=1), np.int8([-3]), np.int8([3]), "an index"),
        (lambda s: ops.quantize(FLOATS, s, dtype="i8"), f32([2]), f32([0]), "a scale"),
        (lambda z: ops.quantize(FLOATS, 1.0, z, dtype="i8"), f32([2]), f32([0.5]), "zero point"),
        (lambda n: ops.rescale(INTEGERS, 9, n, dtype="i8"), np.int8([2]), np.int8([63]), "shift"),
        (lambda b: ops.divide(INTEGERS, b), np.int8([2]), np.int8([0]), "divisor"),
        (lambda b: ops.power(INTEGERS, b), np.int8([2]), np.int8([-1]), "exponent"),
        (lambda z: ops.matmul(INTEGERS, INTEGERS.T, None, z), np.int32(1), np.int32(128), "zero"),
    ],
)
def test_traced_model_validates_the_values_of_its_inputs(function, valid, invalid, name):
    model = jaxref.trace(function, valid)
    output = model.run(valid)["output"]
    for call in (function, model.run, model.function):
        with pytest.raises(JaxrefError, match=name):
            call(invalid)
    assert jaxref.check(model, invalid, output, budget=0).verdict == "inconclusive"
    model.run(model.seeded_inputs())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.reshape(x, shape=6), MATRIX.reshape(6)),
        (lambda x: ops.reshape(x, shape=np.array([1.5, 1]) * 2), MATRIX.reshape(3, 2)),
        (lambda x: ops.tile(x, multiples=2), np.tile(MATRIX, 2)),
        (lambda x: ops.transpose(x, order=reversed(range(2))), MATRIX.T),
        (lambda x: ops.argmax(ops.exp(x), axis=None), np.int32(MATRIX.argmax())),
        (
            lambda x: ops.argmin(x, axis=None, keepdims=True, last=True),
            np.int32(MATRIX.argmin(keepdims=True)),
        ),
    ],
)
def test_attributes_take_the_forms_that_numpy_users_pass(function, expected):
    assert_all_modes_give(function, [MATRIX], expected)


@pytest.mark.parametrize("x64", [False, True])
def test_function_converts_inputs_independently_of_x64(x64):
    single, half = (jaxref.trace(lambda x: -x, dtype(1)).function for dtype in (f32, f16))
    with jax.enable_x64(x64):
        for function, dtype, x in [(single, f32, f64(0.1)), (single, f32, 2), (half, f16, f64(2))]:
            np.testing.assert_array_equal(np.asarray(function(x)), -dtype(x), strict=True)
        with pytest.raises(JaxrefError, match=r"input 'x': has type float64.*astype"):
            half(f64(0.1))


def test_quantize_adds_a_zero_point_past_24_bits_exactly():
    assert ops.quantize(f32([1]), 1.0, 2**24, dtype="i32").tolist() == [2**24 + 1]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: ops.leaky_relu(x, 0.1), f16),
        (lambda x: ops.dequantize(x, 0.1, dtype="f16"), np.int16),
        (lambda x: ops.dequantize(x, 0.1, 0.3), np.int16),
        (lambda x: ops.dequantize(x, 0.1, 3), f16),
    ],
)
def test_run_that_rounds_twice_passes_its_own_check_on_every_16_bit_value(function, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    model = jaxref.trace(function, x)
    assert jaxref.check(model, x, model.run(x), budget=0).verdict == "pass"


def test_backward_model_validates_indices():
    model = jaxref.trace(lambda x, i: ops.gather(x, i), f32([1, 2]), np.int32([0])).vjp()
    with pytest.raises(JaxrefError, match="an index"):
        model.run([f32([1, 2]), np.int32([2]), f32([1])])


def test_function_rejects_int64_inputs_that_int32_cannot_hold():
    model = jaxref.trace(lambda x: -x, np.int32([1]))
    with pytest.raises(JaxrefError, match="input 'x'"):
        model.function(np.int64([2**32 + 1]))


@pytest.mark.parametrize(
    "function", [lambda x: ops.identity(x), lambda x: ops.matmul(x, x), lambda x: ops.relu(x)]
)
def test_results_ignore_later_writes_to_the_operand(function):
    # XLA reads an aligned array in place.
    x = allocate_aligned((512, 512), np.dtype(f32))
    for call in (function, jaxref.trace(function, x).function):
        x[...] = np.eye(512)
        y = call(x)
        x[...] = 0
        np.testing.assert_array_equal(y, np.eye(512))


def test_traced_constants_ignore_later_writes(peer):
    weights, bias = f32([1, 2]), peer("torch").ones(2)
    model = jaxref.trace(lambda x: x * weights + bias, weights)
    weights[...], bias[...] = 0, 0
    assert model.run(f32([3, 3]))["output"].tolist() == [4, 7]


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_arrays_work_on_either_side_of_python_operators(peer, library):
    w, x = f32([[1, 2], [4, 8]]), f32([[2, 1], [4, 2]])
    torch = peer("torch")
    convert = {"numpy": np.asarray, "jax": jax.numpy.asarray}.get(library)
    operand = convert(w) if convert else torch.nn.Parameter(torch.tensor(w))

    def compute(w, x):
        return w + x, w - x, w * x, w / x, w @ x, x + w, x - w, x * w, x / w, x @ w

    results = jaxref.trace(lambda x: compute(operand, x), x).run(x)
    np.testing.assert_array_equal(list(results.values()), compute(w, x))


def test_composites_take_bfloat16_torch_parameters(peer):
    torch = peer("torch")
    x, gamma = (
        torch.tensor([[-3, 3]]).bfloat16(),
        torch.nn.Parameter(torch.tensor([2, 5]).bfloat16()),
    )
    assert ops.rms_norm(x, gamma, epsilon=0).tolist() == [[-2, 5]]
    assert ops.fake_quantize(gamma, 2.0, dtype="int8").tolist() == [2, 4]
