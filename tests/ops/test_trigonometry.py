import numpy as np
import pytest

import jaxref
from jaxref.ops import trigonometry
from jaxref.tensors import TensorSpec

DOMAINS = {
    "tan": (-9, 9),
    "asin": (-1, 1),
    "acos": (-1, 1),
    "atan": (-99, 99),
    "expm1": (-9, 9),
    "sinh": (-9, 9),
    "cosh": (-9, 9),
    "asinh": (-99, 99),
    "acosh": (1, 99),
    "atanh": (-1, 1),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_numpy_passes_and_a_small_error_fails(rng, name):
    x = rng.uniform(*DOMAINS[name], 5000).astype(np.float32)
    y, model = getattr(np, name)(x), jaxref.trace(getattr(trigonometry, name), x)
    np.testing.assert_allclose(model.run(x)["output"], y, rtol=2e-6)
    assert jaxref.check(model, x, y).passed
    assert jaxref.check(model, x, y * np.float32(1.00001), budget=0).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", DOMAINS)
def test_a_batch_is_accurate_in_the_widest_vectors(rng, name, dtype):
    x = rng.uniform(*DOMAINS[name], (2, 5000)).astype(dtype)
    y = jaxref.trace(getattr(trigonometry, name), TensorSpec("x", [5000], dtype)).run(x)["output"]
    np.testing.assert_allclose(y, getattr(np, name)(x), rtol=16 * np.finfo(dtype).eps)
