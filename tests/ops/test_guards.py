"""Chains of operators that XLA would miscompile without the guards."""

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxref import ops

sizes = pytest.mark.parametrize("size", [64, 8192])


@sizes
@pytest.mark.parametrize(
    "run_chain",
    [
        lambda x: ops.reduce_max(x),
        lambda x: ops.reduce_min(x),
        lambda x: ops.max_pool(x.reshape(1, 4, 4, -1), kernel=2),
        lambda x: ops.reduce_sum(ops.relu(x)),
        lambda x: ops.relu(ops.reduce_sum(x)),
        lambda x: ops.reduce_sum(ops.clamp(x, 0.0, 6.0)),
        lambda x: ops.relu(ops.matmul(x.reshape(-1, 64), np.ones((64, 64), "float32"))),
        lambda x: ops.softmax(x),
    ],
)
def test_nan_always_propagates(run_chain, size):
    x = np.ones(size, np.float32)
    x[5] = np.nan
    assert np.isnan(jax.jit(run_chain)(x)).any()


@sizes
def test_integers_wrap_before_a_reduction(size):
    assert jax.jit(lambda x: ops.reduce_max(ops.add(x, x)))(np.full(size, 100, "int8")) == -56
    assert (
        jax.jit(lambda x: ops.reduce_max(ops.cast(x, dtype="int8")))(np.full(size, 200, "uint8"))
        == -56
    )


@sizes
def test_a_rounding_is_kept_before_a_reduction(size):
    def run_chain(x):
        return ops.reduce_sum(ops.cast(ops.cast(x, dtype="bf16"), dtype="f32"), axis=1)

    assert (jax.jit(run_chain)(np.full((size, 2), 1 + 2**-10, np.float32)) == 2).all()


@sizes
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_operator_rounds_as_numpy_does(rng, size, dtype):
    a, b, c = rng.standard_normal((3, size)).astype(dtype)
    k = dtype(0.3)

    def run_chain(a, b, c):
        return ops.divide(ops.subtract(ops.add(ops.add(ops.multiply(a, b), c), k), k), k)

    np.testing.assert_array_equal(jax.jit(jax.vmap(run_chain))(a, b, c), (a * b + c + k - k) / k)


@sizes
def test_widening_keeps_subnormals(size):
    x = np.arange(size, dtype=np.uint32).view(np.float32)
    np.testing.assert_array_equal(ops.cast(x, dtype="f64"), np.arange(size) * 2.0**-149)


def test_leading_zeros_of_a_negative_constant():
    assert jax.jit(lambda: ops.count_leading_zeros(jax.numpy.array([-1], "int32")))() == 0


def test_log1p_is_accurate_where_xlas_is_not():
    x = np.linspace(-0.45, -0.35, 2000)
    np.testing.assert_allclose(ops.log1p(x), np.log1p(x), rtol=1e-15)


def test_64_bit_numpy_operands_keep_their_precision_without_changing_jax():
    assert np.asarray(ops.add(np.array([2**40]), 5)).item() == 2**40 + 5
    assert np.asarray(ops.add(np.array([0.1]), 0.2)).item() == 0.1 + 0.2
    assert not jax.config.jax_enable_x64
