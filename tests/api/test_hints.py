"""A failing report names the allowance that would pass it."""

import numpy as np
import pytest

import jaxref
from jaxref import ops


def truncate_fraction(x, bit_count):
    return (x.view(np.uint32) >> (23 - bit_count) << (23 - bit_count)).view(np.float32)


@pytest.fixture(scope="module")
def product():
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    return jaxref.trace(lambda a, b: ops.matmul(a, b), a, b), [a, b]


@pytest.mark.parametrize(("bit_count", "name"), [(10, "tf32"), (7, "bf16-operands")])
def test_narrow_operands_get_the_narrowest_allowance(product, bit_count, name):
    model, inputs = product
    actual = np.matmul(*(truncate_fraction(x, bit_count) for x in inputs))
    report = jaxref.check(model, inputs, actual)
    assert report.verdict == "fail"
    assert f"passes with allow=['{name}']" in str(report)
    assert "allow=" not in str(jaxref.check(model, inputs, actual, budget=0))


def test_a_fault_that_no_allowance_passes_gets_no_hint(product):
    model, (a, b) = product
    assert "allow=" not in str(jaxref.check(model, [a, b], a[:, :-1] @ b[:-1]))


def test_a_float16_accumulator_is_named(rng):
    x = rng.standard_normal((16, 64)).astype(np.float16)
    model = jaxref.trace(lambda x: ops.reduce_sum(x, axis=1), x)
    assert "allow=['f16-accumulator']" in str(jaxref.check(model, x, np.cumsum(x, 1)[:, -1]))


def test_flushed_subnormals_are_named():
    x = np.float32([1e-40, 1, 2, -3])
    model = jaxref.trace(lambda x: ops.add(x, x), x)
    assert "allow=['flush-subnormals']" in str(jaxref.check(model, x, np.float32([0, 2, 4, -6])))
