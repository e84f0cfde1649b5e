import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.ops.ordering import argsort, cumulative_sum


@pytest.mark.parametrize("length", [9, 5000])
def test_running_sums_of_integers_wrap(rng, length):
    x = rng.integers(-128, 128, (length, 2), np.int8)
    np.testing.assert_array_equal(cumulative_sum(x, axis=0), np.cumsum(x, 0, np.int8))


def test_a_running_sum_passes_unless_it_drops_a_term(rng):
    x = rng.standard_normal(5000, np.float32)
    model = jaxref.trace(cumulative_sum, x)
    assert jaxref.check(model, x, np.cumsum(x)).passed
    dropped = np.cumsum(np.where(np.arange(5000) == 4096, 0, x))
    assert jaxref.check(model, x, dropped, budget=0).verdict == "fail"


@pytest.mark.parametrize("length", [9, 5000])
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_elements_keep_their_order(rng, length, sign):
    x = rng.integers(-3, 3, length).astype(np.float32)
    expected = sorted(range(length), key=lambda index: sign * x[index])
    assert argsort(x, descending=sign < 0).tolist() == expected


def test_only_elements_closer_than_their_errors_may_swap():
    x = np.float32([0.1, 0.1, *range(2, 40)])
    model, order = jaxref.trace(lambda x: argsort(ops.exp(x)), x), np.arange(40, dtype=np.int32)
    assert jaxref.check(model, x, order[[1, 0, *range(2, 40)]], budget=0).verdict != "fail"
    assert jaxref.check(model, x, order[[0, 1, 3, 2, *range(4, 40)]], budget=0).verdict == "fail"
