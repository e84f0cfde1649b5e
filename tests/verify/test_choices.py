"""Near a tie a device may select either tie candidate, and nothing else. Infinities must match."""

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.runtime import policy


def list_verdicts(function, x, expected, index, values):
    model, verdicts = jaxref.trace(function, x), []
    for value in values:
        actual = expected.copy()
        actual[index] = value
        verdicts.append(jaxref.check(model, x, actual, budget=0).verdict)
    return verdicts


@pytest.mark.parametrize("chain", [0, 1000])
@pytest.mark.parametrize(
    "index",
    [
        ops.argmax,
        lambda p: ops.cast(ops.reshape(ops.argmax(p, keepdims=True), shape=[16]), dtype="int64"),
        lambda p: ops.strided_slice(ops.argsort(p, descending=True), starts=[0, 0], stops=[16, 1]),
    ],
)
def test_an_index_must_be_that_of_a_tie_candidate(monkeypatch, index, chain):
    monkeypatch.setattr(policy, "_MAX_CHAIN_LENGTH", chain)
    x = np.tile(np.linspace(-5, 0, 64, dtype="float32"), (16, 1))
    x[0, 0] = 0
    [spec] = jaxref.trace(lambda x: index(ops.softmax(x)), x).outputs
    expected = np.full(spec.shape, 63, spec.dtype)
    verdicts = list_verdicts(lambda x: index(ops.softmax(x)), x, expected, 0, [0, 63, 30, -40])
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_a_selection_must_be_one_of_its_branches(rng):
    x = np.append(0, rng.standard_normal(99)).astype("float32")
    select_branch = lambda x: ops.select(ops.greater(ops.sigmoid(x), 0.5), x + 1, x - 1)
    verdicts = list_verdicts(select_branch, x, np.where(x > 0, x + 1, x - 1), 0, [1, -1, 0.2, -2.9])
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_a_quantized_value_must_be_on_its_grid(rng):
    x = np.append(0.05, rng.standard_normal(99)).astype("float32")
    expected = np.round(x / np.float32(0.1)) * np.float32(0.1)
    fake_quantize = lambda x: ops.fake_quantize(x, 0.1, dtype="int8")
    assert list_verdicts(fake_quantize, x, expected, 0, [0, 0.1, 0.037]) == ["pass", "pass", "fail"]


@pytest.mark.parametrize(
    ("function", "x", "y"),
    [
        (ops.log, [0, 2], [-np.inf, np.log(2)]),
        (lambda x: ops.exp(x * 2), [np.inf, 0], [np.inf, 1]),
        (lambda x: x @ np.ones((1, 2), "float32"), [np.inf], [np.inf, np.inf]),
        (lambda x: ops.quantize(x, 0.3, dtype="int8"), [np.inf, 0.6], np.int8([127, 2])),
    ],
)
def test_an_exact_infinity_is_checked(function, x, y):
    y = np.float32(y) if isinstance(y, list) else y
    assert list_verdicts(function, np.float32(x), y, 0, [y[0], 0]) == ["pass", "fail"]


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "sqrt", "rsqrt", "reciprocal"])
def test_a_gradient_may_start_from_the_rounded_result(peer, rng, name):
    torch = peer("torch")
    x, dy = torch.tensor(rng.uniform(0.1, 3, (2, 999)), dtype=torch.bfloat16)
    getattr(torch, name)(x.requires_grad_()).backward(dy)
    backward = jaxref.trace(lambda x: getattr(ops, name)(x), x).vjp()
    jaxref.assert_conforms(backward, [x, dy], x.grad, budget=0)
    assert jaxref.check(backward, [x, dy], x.grad * 1.03, budget=0).verdict == "fail"


def test_one_large_value_does_not_make_wide_bounds_conclusive(rng):
    x, scale = (rng.normal(m, d, 999).astype(ml_dtypes.bfloat16) for m, d in ((200, 3), (1, 0.01)))
    offset = x * scale
    offset[0] = -3000
    model = jaxref.trace(lambda x, scale, offset: x * scale - offset, x, scale, offset)
    assert jaxref.check(model, [x, scale, offset], x * scale - offset).verdict == "inconclusive"
