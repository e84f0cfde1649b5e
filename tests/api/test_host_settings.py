"""No JAX setting of the host program crashes jaxref or changes its results."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest

import jaxref
from jaxref import ops


@contextmanager
def set_globally(name, value):
    previous = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous)


SETTINGS = {
    "global transfer guard": lambda: set_globally("jax_transfer_guard_host_to_device", "disallow"),
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "type promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "disabled jit": jax.disable_jit,
    "transfer guard": lambda: jax.transfer_guard("disallow"),
    "explicit transfer guard": lambda: jax.transfer_guard("disallow_explicit"),
    "matmul precision": lambda: jax.default_matmul_precision("BF16_BF16_F32"),
    "x64": lambda: jax.enable_x64(True),
    "NaN check": lambda: jax.debug_nans(True),
    "infinity check": lambda: jax.debug_infs(True),
}


def apply_layer(x, w, bias):
    return ops.softmax(ops.gelu(ops.add(ops.matmul(x, w), bias)))


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_and_verdicts_ignore_a_host_setting(setting, rng):
    # A distinct shape prevents each case from reusing programs that another one traced.
    row_count = 3 + list(SETTINGS).index(setting)
    inputs = [rng.standard_normal(shape, np.float32) for shape in [(row_count, 16), (16, 4), (4,)]]
    inputs[0][0, 0] = np.nan
    faulty = np.asarray(apply_layer(*inputs)) * np.float32(1.01)

    def compute_results():
        model = jaxref.trace(apply_layer, *inputs)
        output = model.run(inputs)["output"]
        report = jaxref.check(model, inputs, faulty, budget=1)
        assert jaxref.check(model, inputs, output).passed
        assert report.verdict == "fail"
        return output, np.asarray(apply_layer(*inputs)), report.detail().bound

    with SETTINGS[setting]():
        actual = compute_results()
    for under_setting, by_default in zip(actual, compute_results(), strict=True):
        np.testing.assert_array_equal(under_setting, by_default)


@pytest.mark.parametrize("setting", ["rank promotion", "type promotion", "matmul precision"])
def test_gradients_ignore_a_host_setting(setting, rng):
    shapes = [(2, 6, 6, 3), (3, 3, 3, 4), (4,)]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def compute_loss(x, w, bias):
        y = ops.layer_norm(ops.max_pool(ops.conv(x, w, bias), kernel=2), bias, bias)
        return ops.reduce_sum(ops.divide(ops.softmax(y), bias), axis=(0, 1, 2, 3))

    with SETTINGS[setting]():
        actual = jax.grad(compute_loss, 1)(*inputs)
    np.testing.assert_array_equal(actual, jax.grad(compute_loss, 1)(*inputs))


def test_tracing_promotes_types_under_strict_promotion():
    inputs = [np.float32([1, 2]), np.float16([3, 4])]
    with SETTINGS["type promotion"]():
        output = jaxref.trace(lambda u, v: u + v, *inputs).run(inputs)["output"]
    np.testing.assert_array_equal(output, np.add(*inputs), strict=True)
