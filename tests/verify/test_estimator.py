import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.runtime import policy


@pytest.mark.parametrize("shape", [(6, 6), (3, 6, 6)])
def test_bounds_compiled_node_by_node_are_those_of_one_program(rng, monkeypatch, shape):
    w = rng.standard_normal((6, 6), np.float32)

    def apply_network(x):
        y = ops.layer_norm(x * x @ w)
        return ops.fake_quantize(ops.concatenate([y * x, y * y]), 0.01, dtype="int8")

    x, bounds = rng.standard_normal(shape, np.float32), []
    for max_chain_length in (0, 1000):
        monkeypatch.setattr(policy, "_MAX_CHAIN_LENGTH", max_chain_length)
        model = jaxref.trace(apply_network, w)
        report = jaxref.check(model, x, model.run(x))
        assert report.passed
        bounds.append(report.detail("output", 0).bound)
    assert bounds[0].any()
    np.testing.assert_allclose(*bounds, rtol=1e-9)


def test_products_of_widened_and_of_float32_factors_share_no_program(rng, monkeypatch):
    def multiply(a, b, c, d):
        return ops.cast(a, dtype="float32") @ ops.cast(b, dtype="float32"), c @ d

    c, d = rng.standard_normal((2, 32, 32), np.float32)
    inputs, bounds = [c.astype(np.float16), d.astype(np.float16), c, d], []
    for max_chain_length in (0, 1000):
        monkeypatch.setattr(policy, "_MAX_CHAIN_LENGTH", max_chain_length)
        model = jaxref.trace(multiply, *inputs)
        report = jaxref.check(model, inputs, model.run(inputs))
        bounds.append([report.detail(name).bound for name in ("output_0", "output_1")])
    np.testing.assert_allclose(*bounds, rtol=1e-9)
