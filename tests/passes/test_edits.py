"""Edits change a graph as their JSON form says, and survive a profile file."""

import json

import numpy as np
import pytest

import jaxref
from jaxref import ops

X, Y = np.float32([[-2, 1, 4], [3, 0, -1]]), np.float32([[1, 1, 2], [5, 2, 2]])


@pytest.fixture(scope="module")
def model():
    return jaxref.trace(lambda x, y: ops.layer_norm(ops.relu(x - y), epsilon=1.0), X, Y)


def normalize(x, epsilon=1.0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


SET = {"edit": "set", "node": "layer_norm_1", "name": "epsilon", "value": 0.25}
SWAP = {"edit": "swap", "node": "subtract_1", "operands": ["a", "b"]}
SKIP = {"edit": "skip", "node": "relu_1"}


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([SET], normalize(np.maximum(X - Y, 0), 0.25)),
        ([SWAP], normalize(np.maximum(Y - X, 0))),
        ([SKIP, SWAP, SET], normalize(Y - X, 0.25)),
    ],
)
def test_a_saved_profile_applies_its_edits(model, tmp_path, edits, expected):
    path = tmp_path / "profile.json"
    jaxref.Profile(edits=edits).save(path)
    assert json.loads(path.read_text()) == {"version": 2, "kinds": {}, "nodes": {}, "edits": edits}
    assert jaxref.check(model, [X, Y], expected, profile=path).passed
    assert jaxref.check(model, [X, Y], expected, budget=0).verdict == "fail"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (SKIP | {"node": "relu_2"}, "has no node 'relu_2'"),
        (SET | {"name": "eps"}, r"has no argument eps; it calls normalize\(x, gamma"),
        (SET | {"value": "small"}, "epsilon='small' is not float"),
        (SET | {"value": np.inf}, "not JSON compliant"),
        (SET | {"index": 1}, r"index=1 must choose among .*0 \(normalize\)"),
        (SET | {"edit": "delete"}, "Invalid value 'delete'"),
        (SKIP | {"operand": "gamma", "node": "layer_norm_1"}, "gamma is not a tensor"),
    ],
)
def test_an_edit_that_does_not_fit_is_rejected(model, edit, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        model.with_profile(jaxref.Profile(edits=[edit])).run([X, Y])


def test_profiles_that_differ_only_in_an_edit_are_not_confused(tmp_path):
    model, path = jaxref.trace(lambda x: ops.transpose(x, order=(0, 1)) / 2.0, Y), tmp_path / "p"
    for divisor, order in ((0.0, [0, 1]), (np.float32(-0.0), [1, 0]), (-0.0, [0, 1])):
        edits = [
            {"edit": "set", "node": "divide_1", "name": "b", "value": divisor},
            {"edit": "set", "node": "transpose_1", "name": "order", "value": order},
        ]
        jaxref.Profile(edits=edits).save(path, force=True)
        expected = np.copysign(np.inf, divisor) * Y.transpose(order)
        np.testing.assert_array_equal(model.with_profile(path).run(Y)["output"], expected)
