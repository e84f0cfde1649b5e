"""Spelled-out operators are replaced, and near misses are not. JAX gives the expected values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxref

# A square input has no shape that would reveal a statistic along the wrong axis.
X = np.random.default_rng(0).standard_normal((8, 8), np.float32)
GAMMA = np.linspace(1, 2, 8, dtype=np.float32)


def compute_mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def normalize_as_flax(x):
    wide = x.astype("float32")
    mean = wide.mean(-1)
    variance = jnp.maximum(0.0, jnp.square(wide).mean(-1) - jnp.square(mean))
    return ((x - mean[:, None]) * (lax.rsqrt(variance[:, None] + 1e-6) * GAMMA)).astype(x.dtype)


def normalize_as_transformers(x):
    wide = x.astype("float32")
    return (wide * lax.rsqrt(compute_mean(wide**2) + 1e-6)).astype(x.dtype)


SPELLINGS = [
    ("softmax", jax.nn.softmax),
    ("softmax", lambda x: jax.nn.softmax(x, 0)),
    ("softmax", lambda x: jnp.exp(x) * (1 / jnp.exp(x).sum())),
    ("softmax", lambda x: jax.nn.softmax(x - x.max(0))),
    ("log_softmax", jax.nn.log_softmax),
    ("normalize", normalize_as_flax),
    ("normalize", normalize_as_transformers),
    ("normalize", lambda x: GAMMA * (x - x.mean(0)) / jnp.sqrt(x.var(0) + 0.1)),
    ("normalize", lambda x: (x - jnp.zeros((8, 1))) * (lax.rsqrt(compute_mean(x**2)) * GAMMA)),
    ("normalize", lambda x: x * (compute_mean(x * x) + 0.1) ** -0.5),
    (None, lambda x: jnp.exp(x) / jnp.exp(x).sum(-1)),
    (None, lambda x: jnp.exp(x) / jnp.exp(x.T).sum(-1, keepdims=True)),
    (None, lambda x: jnp.exp(x) / lax.stop_gradient(jnp.exp(x).sum(0))),
    (None, lambda x: (x - x.mean(0)) / jnp.sqrt(x.var(0, ddof=1) + 0.1)),
    (None, lambda x: (x - compute_mean(x)) / jnp.sqrt(x.var(0) + 0.1)),
    (None, lambda x: x / jnp.sqrt(x.var(0) + 0.1)),
    (None, lambda x: x / (jnp.sqrt(compute_mean(x**2)) + 0.1)),
    (None, lambda x: x * lax.rsqrt(compute_mean(x**2) - 0.01)),
    (None, lambda x: x * lax.rsqrt(compute_mean(x.astype("bfloat16").astype("float32") ** 2))),
]


def list_recognized(model):
    operators = (node.operator for node in model.graph.nodes)
    return [x.name for x in operators if x.category == "normalization"]


@pytest.mark.parametrize(("operator_name", "function"), SPELLINGS)
def test_only_equal_functions_are_replaced(operator_name, function):
    model = jaxref.trace(function, X)
    assert list_recognized(model) == ([operator_name] if operator_name else [])
    np.testing.assert_allclose(model.run(X)["output"], jax.jit(function)(X), rtol=1e-5, atol=1e-6)


def test_a_softmax_that_rounds_each_step_to_16_bits_passes_on_its_own_output():
    x = jnp.asarray(4 * X, "bfloat16")
    report = jaxref.assert_conforms(jax.nn.softmax, [x], jax.nn.softmax(x))
    assert not list_recognized(report.model)


def test_two_widenings_are_merged_only_in_the_forward_model():
    model = jaxref.trace(normalize_as_flax, jnp.asarray(X, "bfloat16"))
    assert list_recognized(model) == ["normalize"]
    kinds = {source.kind for source in model.vjp().graph.sources}
    assert "rsqrt backward" in kinds
