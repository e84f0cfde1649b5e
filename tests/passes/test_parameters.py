"""Weights and real-valued attributes can be varied, differentiated and fitted."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.ops.core.record import OPERATORS

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(1, 4, 3)
W = np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3)


def test_tied_weights_are_one_parameter_with_one_gradient():
    model = jaxref.trace(lambda x: (x @ W) @ W, X)
    assert list(model.parameters) == ["matmul_1.b"]
    expected = jax.grad(lambda w: (X @ w @ w).sum())(W)
    gradients = jax.grad(lambda parameters: model.apply(parameters, X).sum())(model.parameters)
    np.testing.assert_allclose(gradients["matmul_1.b"], expected, atol=1e-5)
    backward = model.vjp(["matmul_1.b"])
    assert jaxref.check(backward, [X, np.ones_like(X)], {"grad_matmul_1.b": expected}).passed


def test_an_attribute_is_fitted_by_gradient_with_one_compilation():
    model, traces = jaxref.trace(lambda x: ops.hard_sigmoid(x, alpha=0.2), X), []
    device = np.clip(X / 6 + 0.5, 0, 1)

    @jax.jit
    def descend(alpha):
        traces.append(alpha)
        get_loss = lambda a: jnp.square(model.apply({"hard_sigmoid_1.alpha": a}, X) - device).mean()
        return alpha - 0.25 * jax.grad(get_loss)(alpha)

    alpha = np.float32(0.2)
    for _ in range(20):
        alpha = descend(alpha)
    assert (float(alpha), len(traces)) == (pytest.approx(1 / 6, abs=1e-6), 1)


REQUIRED = {"resize": {"sizes": (7,), "method": "cubic"}}


@pytest.mark.parametrize(
    ("name", "attribute"),
    [(name, each) for name, record in OPERATORS.items() for each in record.real_attributes],
)
def test_every_real_attribute_has_the_gradient_of_a_finite_difference(name, attribute):
    function = getattr(inspect.getmodule(OPERATORS[name].function), name)

    def compute(value):
        return (function(X, **REQUIRED.get(name, {}), **{attribute: value}) ** 2).sum()

    expected = (compute(0.21) - compute(0.19)) / 0.02
    assert jax.jit(jax.grad(compute))(0.2) == pytest.approx(float(expected), rel=0.02)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("W", "no parameter 'W'; the first are 'matmul_1.b'"),
        ("softmax_1.axis", "not a real-valued"),
    ],
)
def test_an_unknown_parameter_is_rejected(name, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.trace(lambda x: ops.softmax(x @ W), X).apply({name: 1.0}, X)
