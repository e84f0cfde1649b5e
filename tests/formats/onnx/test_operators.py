"""Each lowering, against onnx's own tests and worked examples."""

import numpy as np
import pytest

import jaxref
from benchmarks import onnx_node_tests as node_tests
from jaxref.errors import UnpredictableError
from jaxref.formats.onnx.operators import TABLE, UNSUPPORTED
from jaxref.ops.core.record import OPERATORS

from .models import make_single_node_model, save_model

# Core operators that only reshape, convert or express a precondition.
AUXILIARY_OPERATORS = {
    "identity",
    "reshape",
    "transpose",
    "strided_slice",
    "reverse",
    "pad",
    "broadcast_to",
    "cast",
    "positions",
}


@pytest.mark.parametrize("kind", sorted(TABLE))
def test_onnx_node_tests_pass_and_use_the_declared_core_operators(kind):
    """Two cases of each operator. benchmarks/onnx_node_tests.py runs them all."""
    names = [
        name
        for name, case in node_tests.collect_cases().items()
        if [node.op_type for node in case.model.graph.node] == [kind]
        and not node_tests.get_known_discrepancy(name)
    ]
    pass_count = 0
    for name in dict.fromkeys(names[:1] + names[len(names) // 2 :]):
        result, details = node_tests.run_case(name)
        assert result != "failed", f"{name}: {details}"
        if result == "passed":
            model, inputs, _ = node_tests.load_case(node_tests.collect_cases()[name])
            graph = model.bind(inputs)[0]
            used_operators = {
                node.operator.name for node in graph.list_required_nodes(graph.outputs)
            }
            assert used_operators - AUXILIARY_OPERATORS <= set(TABLE[kind].core)
        if (pass_count := pass_count + (result == "passed")) == 2:
            break
    if not names:
        pytest.skip("this release of onnx has no test of it")
    assert pass_count


def test_the_table_lists_existing_core_operators_and_each_onnx_operator_once():
    assert {name for entry in TABLE.values() for name in entry.core} <= set(OPERATORS)
    names = [*TABLE, *(name for group in UNSUPPORTED.values() for name in group)]
    assert len(names) == len(set(names))


def run_node(directory, kind, inputs, **attributes):
    proto, input_values = make_single_node_model(kind, inputs, **attributes)
    return jaxref.load(save_model(proto, directory)).run(input_values)["y0"]


def make_f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "expected"),
    [
        ("Clip", [make_f32(-3, 0.5, 3)], {"opset": 9, "min": -1.0}, [-1, 0.5, 3]),
        ("Pad", [make_f32(1)], {"opset": 9, "pads": [1, 0], "value": 7.0}, [7, 1]),
        ("Slice", [make_f32(1, 2, 3)], {"opset": 9, "starts": [1], "ends": [9]}, [2, 3]),
        ("Split", [make_f32(1, 2, 3)], {"opset": 11, "split": [2, 1], "outputs": 2}, [1, 2]),
        ("Squeeze", [make_f32([[1]])], {"opset": 11, "axes": [-1]}, [[1]]),
        ("TopK", [make_f32(1, 5, 3)], {"opset": 9, "k": 2, "outputs": 2}, [5, 3]),
        ("Resize", [make_f32(1, 2), [1.5]], {"opset": 10}, [1, 1, 2]),
        ("Resize", [np.arange(10, dtype="f4"), None, [0.7]], {}, [0, 2, 3, 5, 6, 7, 9]),
        ("GlobalLpPool", [make_f32([[3, -4]])], {}, [[[5]]]),
        ("Div", [np.array([-7]), np.array([2])], {}, [-3]),
        ("ReduceMean", [np.array([-4, -3])], {}, [-3]),
        ("Cast", [make_f32(-1.9, 127.9)], {"to": 3}, [-1, 127]),
        ("DynamicQuantizeLinear", [make_f32(0, 0)], {"outputs": 3}, [0, 0]),
        # In float16, 2048 / 3 is the tie 682.5, which goes to the even value.
        ("QuantizeLinear", [np.array([2048], "f2"), np.float16(3), np.int16(0)], {}, [682]),
    ],
)
def test_worked_examples(tmp_path, kind, inputs, attributes, expected):
    np.testing.assert_allclose(run_node(tmp_path, kind, inputs, **attributes), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "rule"),
    [
        ("Gather", [make_f32(1, 2), np.array([2])], {}, "must lie in -2..1"),
        ("GatherND", [make_f32([1, 2], [3, 4]), np.array([[0, 2]])], {}, "must lie in -2..1"),
        (
            "ScatterElements",
            [make_f32(1, 2), np.array([1, -1]), make_f32(3, 4)],
            {},
            "may be repeated",
        ),
        ("Div", [np.array([1]), np.array([0])], {}, "must not be 0"),
        ("Cast", [make_f32(128)], {"to": 3}, "must be in range"),
        ("Cast", [make_f32(np.nan)], {"to": 6}, "must be in range"),
    ],
)
def test_undefined_results_raise_unpredictable_error(tmp_path, kind, inputs, attributes, rule):
    with pytest.raises(UnpredictableError, match=rule):
        run_node(tmp_path, kind, inputs, **attributes)
