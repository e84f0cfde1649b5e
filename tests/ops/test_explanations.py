"""Every operator explains an element, and those that copy one name the right origin."""

import re

import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.diagnose.explanation import explain_element
from jaxref.ops.core.record import OPERATORS
from tests.ops.operator_cases import CASES
from tests.ops.test_properties import FUNCTIONS, draw_call

X = np.arange(12, dtype=np.float32).reshape(3, 4) ** 2


def explain(function, index, **tensors):
    model = jaxref.trace(
        lambda *xs: function(**dict(zip(tensors, xs, strict=True))), *tensors.values()
    )
    graph = model.graph
    values = dict(graph.constants) | dict(zip(graph.inputs, tensors.values(), strict=True))
    for node in graph.nodes:
        results = node.operator.execute(node.arguments(values))
        values |= zip(
            node.outputs, map(np.asarray, results if node.outputs[1:] else [results]), strict=True
        )
    name = graph.outputs[0]
    last = tuple(extent - 1 for extent in values[name].shape)
    return explain_element(graph, name, values, last if index is None else index)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_shows_numbers(name):
    dtypes = list(CASES[name].dtypes)
    arguments = draw_call(name, np.dtype("float32") if np.float32 in dtypes else dtypes[-1], 0)[1]
    first = next(
        key for key in OPERATORS[name].operands if isinstance(arguments[key], np.ndarray | list)
    )
    listed = isinstance(arguments[first], list)

    def call(x):
        return FUNCTIONS[name](**arguments | {first: [x, *arguments[first][1:]] if listed else x})

    trace = explain(call, None, x=arguments[first][0] if listed else arguments[first])
    assert trace.rows or re.search(r"\d|inf|nan|True|False|fill", " ".join(trace.lines))


@pytest.mark.parametrize(
    ("function", "index", "line"),
    [
        (lambda x: ops.gather(x, np.int32([2, 0]), axis=1), (1, 0), "copied from [1, 2]"),
        (lambda x: ops.concatenate([x, x], axis=1), (2, 5), "copied from tensors[1][2, 1]"),
        (lambda x: ops.pad(x, 7.0, padding=[(1, 0), (0, 0)]), (0, 0), "copied from fill"),
        (lambda x: ops.pad(x, padding=[(1, 0), (0, 0)], mode="reflect"), (0, 3), "from [1, 3]"),
    ],
)
def test_a_copy_names_its_origin(function, index, line):
    assert line in explain(function, index, x=X).lines[0]


def test_resize_lists_its_taps():
    trace = explain(lambda x: ops.resize(x, sizes=(8,), axes=(1,)), (1, 3), x=X)
    # Output 3 of 8 samples 4 inputs at (3 + 0.5) / 2 - 0.5.
    assert trace.lines[0] == "axis 1 samples the input at 1.25"
    assert trace.rows == (([1, 1], 25.0, 0.75, 18.75), ([1, 2], 36.0, 0.25, 9.0))
