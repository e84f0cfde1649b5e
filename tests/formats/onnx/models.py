"""Small ONNX models for the tests."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def parse_model(text, opset=21, **weights):
    """Parse a graph in ONNX's text syntax, and add ``weights`` to it."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()
    )
    return model


def make_single_node_model(kind, inputs, opset=21, outputs=1, **attributes):
    """Return a model and its inputs. Arrays are inputs, and lists and 1-tuples are weights."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph([helper.make_node(kind, names, results, **attributes)], kind, [], [])
    input_values = {}
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, np.ndarray | np.generic):
            input_values[name], code = np.asarray(x), helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
        elif x is not None:
            values = np.asarray(x[0] if isinstance(x, tuple) else x)
            is_float_list = isinstance(x, list) and values.dtype.kind == "f"
            graph.initializer.append(
                numpy_helper.from_array(values.astype("f4") if is_float_list else values, name)
            )
    for name in results:
        graph.output.add(name=name)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), input_values


def save_model(model, directory, **options):
    onnx.save(model, directory / "model.onnx", **options)
    return directory / "model.onnx"
