"""JAX functions as graphs. The expected values are those that JAX itself computes."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxref
from benchmarks.jax_functions import FUNCTIONS
from jaxref import JaxrefError, ops


@pytest.fixture
def inputs(rng):
    return [jnp.asarray(rng.standard_normal(shape), "float32") for shape in ((4, 6), (6, 6))]


def list_operator_names(model):
    return [node.operator.name for node in model.graph.nodes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_computes_what_jax_does(name, inputs):
    expected = jax.tree.leaves(jax.jit(FUNCTIONS[name])(*inputs))
    actual = jaxref.trace(FUNCTIONS[name], *inputs).run(inputs).values()
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)


def test_a_fault_is_reported_at_its_source_line(inputs):
    def compute_reference(x, w):
        return jnp.where(x > 0, x, 0.5 * x) @ w.T

    actual = np.array(compute_reference(*inputs))
    actual[1, 2] *= 1.001
    line = inspect.getsourcelines(compute_reference)[1] + 1
    with pytest.raises(AssertionError, match=rf"dot_general_1 at test_primitives.py:{line}\b"):
        jaxref.assert_conforms(compute_reference, inputs, actual, budget=0)


def test_a_cached_library_function_gets_the_line_of_each_call(inputs):
    def select_twice(x, _w):
        y = jnp.where(x > 0, x, 0)
        return jnp.where(y > 1, y, 0)

    line = inspect.getsourcelines(select_twice)[1]
    sources = jaxref.trace(select_twice, *inputs).graph.sources
    expected = [f"where_{i} at test_primitives.py:{line + i}" for i in (1, 2)]
    assert [source.name for source in sources if source.kind == "where"] == expected


def test_everything_unsupported_is_listed_with_its_line(inputs):
    def compute_reference(x, w):
        y = lax.lgamma(x) @ w
        z = jnp.abs(jnp.fft.fft(y))
        return lax.while_loop(lambda x: x.sum() < 9, jnp.exp, z)

    with pytest.raises(jaxref.UnsupportedError) as error:
        jaxref.trace(compute_reference, *inputs)
    line = inspect.getsourcelines(compute_reference)[1]
    for offset, name in enumerate(("lgamma", "fft", "while"), 1):
        assert f"test_primitives.py:{line + offset}: {name}" in str(error.value)


def test_operators_stay_whole_inside_a_jit_that_ran_before(inputs):
    activate = jax.jit(lambda x: ops.gelu(x))
    expected = activate(inputs[0])
    model = jaxref.trace(lambda x: activate(x.T), inputs[0].T)
    assert list_operator_names(model) == ["transpose", "gelu"]
    np.testing.assert_array_equal(activate(inputs[0] + 0), expected)


def test_closed_over_weights_are_copied_and_shared(inputs):
    w = np.array(inputs[1])
    model, expected = jaxref.trace(lambda x: jnp.dot(jnp.dot(x, w), w), inputs[0]), w.copy()
    w[:] = 0
    [weights] = model.parameters.values()
    np.testing.assert_array_equal(weights, expected)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, dy: (jnp.clip(dy, -0.1, 0.1),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: clip_gradient(x) * w[:4],
        lambda x, w: jax.nn.softplus(x - x[0]) * w[0],
        lambda x, w: lax.stop_gradient(x) * x * w[np.array([0, 2, 2, 5])],
        lambda x, w: lax.cond(x[0, 0] > 9, jnp.sqrt, jnp.negative, x) * w[0],
    ],
    ids=["custom_vjp", "custom_jvp", "stop_gradient", "cond"],
)
def test_the_backward_model_follows_jax(function, inputs):
    dy = inputs[1][2:]
    expected = jax.jit(lambda x, w: jax.vjp(function, x, w)[1](dy))(*inputs)
    actual = jaxref.trace(function, *inputs).vjp().run([*inputs, dy])
    np.testing.assert_allclose(actual["grad_x"], expected[0], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(actual["grad_w"], expected[1], rtol=1e-5, atol=1e-6)


def test_a_custom_derivative_is_never_ignored(inputs):
    model = jaxref.trace(lambda x: clip_gradient(ops.relu(x)), inputs[0])
    with pytest.raises(JaxrefError, match=r"cannot differentiate ops\.relu"):
        model.vjp()
