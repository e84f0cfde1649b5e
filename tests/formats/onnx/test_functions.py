"""Local functions, and the order of nodes."""

import numpy as np
import pytest

import jaxref
from jaxref.errors import JaxrefError
from jaxref.targets import onnxruntime

from .models import parse_model, save_model

X = np.float32([[-2, -1], [1, 2]])
HEADER = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
LEAKY = (
    HEADER + "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
)


@pytest.fixture
def load(tmp_path):
    def load_graph(body, *functions):
        text = f"g (float[2, 2] x) => (float[2, 2] y) {{ {body} }}" + "\n".join(functions)
        return jaxref.load(save_model(parse_model(text), tmp_path))

    return load_graph


@pytest.mark.parametrize(
    ("call", "declaration", "slope"),
    [
        ("Leaky", "s", 0.5),
        ("Leaky <slope = 0.25>", "s", 0.25),
        ("Outer", "s", 0.5),
        ("Outer", "s: float = 4.0", 4),
        ("Outer <s = 3.0>", "s: float = 4.0", 3),
    ],
)
def test_an_attribute_comes_from_the_call_or_else_the_nearest_default(
    load, call, declaration, slope
):
    body = "q = local.Leaky <slope: float = @s> (p)"
    outer = f"{HEADER} Outer <{declaration}> (p) => (q) {{ {body} }}"
    y = load(f"y = local.{call} (x)", LEAKY, outer).run(X)["y"]
    np.testing.assert_array_equal(y, np.where(X < 0, slope * X, X))


def test_an_attribute_without_any_value_takes_the_operators_default(load):
    y = load("y = local.Leaky(x)", LEAKY.replace(": float = 0.5", "")).run(X)["y"]
    np.testing.assert_allclose(y, np.where(X < 0, 0.01 * X, X))


def test_omitted_inputs_and_outputs_are_absent_inside_the_function(load):
    function = HEADER + "F (a, x, high) => (t, c) { t = Neg(a) c = Clip(t, x, high) }"
    body = 'one = Constant <value_float = 1.0> () "", y = local.F(x, "", one)'
    assert load(body, function).run(X)["y"].tolist() == [[1, 1], [-1, -2]]


def test_a_function_may_return_its_input(load):
    function = HEADER + "F (a) => (a, b) { b = Abs(a) }"
    y = load("p, q = local.F(x) y = Add(p, q)", function).run(X)["y"]
    assert y.tolist() == [[0, 0], [2, 4]]


def test_a_function_keeps_its_own_opset(load):
    """In opset 11 Softmax normalizes over ``axis`` and all later axes."""
    function = HEADER.replace("21", "11") + "F (a) => (b) { b = Softmax <axis = 0> (a) }"
    y = load("y = local.F(x)", function).run(X)["y"]
    np.testing.assert_allclose(y, np.exp(X) / np.exp(X).sum(), 1e-6)


def test_an_unused_function_may_contain_unsupported_operators(load):
    assert load("y = Abs(x)", HEADER + "F (a) => (b) { b = Det(a) }").run(X)["y"].min() == 1


def test_nodes_are_sorted_in_the_graph_and_in_functions(load):
    function = HEADER + "F (a) => (c) { c = Relu(b) b = Neg(a) }"
    model = load("y = Add(q, p) q = local.F(p) p = Add(x, x)", function)
    assert model.run(X)["y"].tolist() == [[0, 0], [2, 4]]


@pytest.mark.parametrize(
    ("body", "function", "message"),
    [
        ("y = local.Leaky <slop = 1.0> (x)", LEAKY, "has no attribute 'slop'"),
        ("y = local.Leaky(x, x)", LEAKY, "got 2 inputs, expected 1"),
        ("y = local.F(x)", HEADER + "F (a) => (b) { b = Add(a, x) }", "uses 'x', but does not"),
        ("y = local.Leaky(x)", LEAKY + LEAKY, "Leaky is defined twice"),
        ("y = Neg(a) a = Neg(b) b = Add(a, x)", "", "has a cycle"),
    ],
)
def test_invalid_structure_is_rejected(load, body, function, message):
    with pytest.raises(JaxrefError, match=message):
        load(body, function)


def test_onnxruntime_gets_the_functions_and_returns_their_tensors(load, peer):
    peer("onnxruntime")
    inner = HEADER + "Inner (a) => (c) { b = local.Leaky(a) c = Neg(b) }"
    outer = HEADER + "Outer (a) => (c) { b = local.Inner(a) c = local.Inner(b) }"
    model = load("[one] h = local.Outer(x) [two] y = local.Outer(h)", LEAKY, inner, outer)
    assert [node.op_type for node in model.file.proto.graph.node] == ["Outer", "Outer"]
    expected, values = {}, X
    for prefix, name in (("one/b", "one/b"), ("one/c", "h"), ("two/b", "two/b"), ("two/c", "y")):
        expected[f"{prefix}/b"] = np.where(values < 0, values / 2, values)
        expected[name] = values = -expected[f"{prefix}/b"]
    for names in (list(expected), ["two/b/b", "y"]):
        [actual] = onnxruntime.run(model.file, model.graph, [{"x": X}], names)
        assert {x: actual[x].tolist() for x in names} == {x: expected[x].tolist() for x in names}
