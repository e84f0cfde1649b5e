"""``ops.mma`` against recordings of real tensor cores, and against a plain NumPy model."""

import jax
import numpy as np
import pytest

import jaxref
from benchmarks import tensor_core_model
from jaxref import JaxrefError, ops
from jaxref.tensors import as_dtype

UNITS = [
    ("v100", "f16"),
    *(
        (hardware, x)
        for hardware in ("a100", "ada", "h100", "b200")
        for x in ("f16", "bf16", "f32")
    ),
    *((hardware, x) for hardware in ("ada", "h100", "b200") for x in ("e4m3", "e5m2")),
]


def draw_operands(rng, dtype, *shapes, scale=1.0):
    return [(rng.standard_normal(shape) * scale).astype(as_dtype(dtype)) for shape in shapes]


def assert_equal_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.int32), expected.view(np.int32))


@pytest.mark.parametrize(("hardware", "dtype"), UNITS)
def test_mma_equals_the_published_recordings_and_they_pass_by_default(corpus, hardware, dtype):
    recordings = np.load(corpus / "tensor-cores" / "dot_products.npz")
    a, b, c, d = (recordings[f"{hardware}/{dtype.replace('f32', 'tf32')}/{x}"] for x in "abcd")
    a, b = a[:, None].astype(as_dtype(dtype)), b[:, :, None].astype(as_dtype(dtype))
    c, d = c.reshape(-1, 1, 1), d.reshape(-1, 1, 1)
    assert_equal_bits(ops.mma(a, b, c, hardware=hardware), d)
    model = jaxref.trace(lambda a, b, c: ops.matmul(a, b, c, dtype="f32"), a, b, c)
    assert jaxref.check(model, [a, b, c], d, allow=["tf32"] * (dtype == "f32"), budget=0).passed


@pytest.mark.parametrize(("hardware", "dtype"), UNITS)
def test_mma_chains_blocks_over_a_long_k_at_every_magnitude(rng, hardware, dtype):
    tiny = float(jax.numpy.finfo(as_dtype(dtype)).tiny)
    # The last scale makes subnormal results, or subnormal factors in the types of less range.
    for scale in (
        1.0,
        2.0 ** rng.integers(-6, 5, (5, 75)),
        tiny**0.5 / 4 if tiny < 1e-30 else tiny,
    ):
        a, b = draw_operands(rng, dtype, (5, 75), (5, 75), scale=scale)
        [c] = draw_operands(rng, "f32", (5, 5), scale=np.min(scale) ** 2)
        expected = tensor_core_model.multiply_matrices(a, b.T, hardware, c)
        np.testing.assert_array_equal(ops.mma(a, b.T, c, hardware=hardware), expected)


@pytest.mark.parametrize(("hardware", "dtype"), [("h100", "f16"), ("b200", "e4m3")])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_block_of_the_largest_significands_does_not_overflow(hardware, dtype, sign):
    a = np.full((1, 32), 2 - jax.numpy.finfo(as_dtype(dtype)).eps, as_dtype(dtype))
    b, c = (sign * a.T).astype(a.dtype), np.float32(sign * 1.99)
    assert_equal_bits(
        ops.mma(a, b, c, hardware=hardware), tensor_core_model.multiply_matrices(a, b, hardware, c)
    )


@pytest.mark.parametrize("row_count", [70, 200])
def test_mma_is_exact_at_the_sizes_where_xla_changes_kernels(rng, row_count):
    a, b = draw_operands(rng, "f16", (row_count, 20), (20, row_count))
    assert_equal_bits(
        ops.mma(a, b, hardware="a100"), tensor_core_model.multiply_matrices(a, b, "a100")
    )


def test_nan_and_infinity_propagate_as_in_a_matmul():
    a = np.float16([[np.inf, 1], [np.inf, -np.inf], [np.nan, 0], [1, 2]])
    b, c = np.float16([[1, 0, -6e-8], [1, 1, 1]]), np.float32([0, 0, -np.inf])
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float32) @ b.astype(np.float32) + c
    np.testing.assert_array_equal(ops.mma(a, b, c, hardware="a100"), expected)


def test_a_float16_accumulator_is_rounded_to_nearest_even_after_each_block():
    a, b = np.zeros((2, 8), np.float16), np.ones((8, 1), np.float16)
    a[:, 0], a[:, 4] = [1, 3], 1
    # Above 2048 the spacing is 2: 2049 rounds down to 2048, and 2051 up to 2052.
    result = ops.mma(a, b, np.float16(2048), hardware="v100")
    assert (result.dtype, result.ravel().tolist()) == (np.float16, [2048, 2052])


def test_mma_is_batched_and_differentiable_as_a_matmul(rng):
    a, b = draw_operands(rng, "f32", (3, 4, 20), (20, 5))
    [c] = draw_operands(rng, "f32", (5,))
    multiply = lambda a, b, c: ops.mma(a, b, c, hardware="h100")
    expected = np.stack([tensor_core_model.multiply_matrices(x, b, "h100", c) for x in a])
    assert_equal_bits(multiply(a, b, c), expected)
    assert_equal_bits(jax.jit(jax.vmap(multiply, (0, None, None)))(a, b, c), expected)
    stacked = np.stack([c, 2 * c])[:, None]
    assert_equal_bits(multiply(a[0], b, stacked)[0], expected[0])
    model = jaxref.trace(multiply, a, b, c)
    assert_equal_bits(model.run([a, b, c])["output"], expected)
    [dy] = draw_operands(rng, "f32", expected.shape)
    gradients = dy @ b.T, np.einsum("bmk,bmn->kn", a, dy), dy.sum((0, 1))
    for actual in jax.vjp(multiply, a, b, c)[1](dy), model.vjp().run([a, b, c, dy]).values():
        for actual_gradient, gradient in zip(actual, gradients, strict=True):
            np.testing.assert_allclose(actual_gradient, gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("hardware", "dtypes", "message"),
    [
        ("v100", ("bf16", "bf16", "f32"), "cannot multiply bfloat16 by bfloat16"),
        ("a100", ("e4m3", "e4m3", "f32"), "both be f16 or both bf16 or both tf32"),
        ("h100", ("f16", "bf16", "f32"), "cannot multiply float16 by bfloat16"),
        ("h100", ("int8", "int8", "f32"), "cannot multiply int8"),
        ("h100", ("bf16", "bf16", "bf16"), "accumulator must be float32"),
        ("h100", ("f16", "f16", "int32"), "accumulator must be float32"),
        ("mi300", ("f16", "f16", "f32"), "'mi300' is not one of"),
    ],
)
def test_unsupported_hardware_and_types_are_rejected(hardware, dtypes, message):
    with pytest.raises(JaxrefError, match=message):
        ops.mma(*(np.ones((2, 2), as_dtype(x)) for x in dtypes), hardware=hardware)
