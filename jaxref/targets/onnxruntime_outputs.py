"""Making intermediate tensors of an ONNX model outputs, so that onnxruntime returns them."""

from collections.abc import Sequence

import onnx

from jaxref.formats.onnx.model import OnnxFile
from jaxref.formats.onnx.nodes import LocalTensor, get_function_key


def add_outputs(file: OnnxFile, names: Sequence[str]) -> onnx.ModelProto:
    """Return a copy of the user's model that has ``names`` among its outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(file.proto)
    output_names = {info.name for info in model.graph.output}
    for name in names:
        if name in file.local_tensors:
            _return_from_functions(model, file.local_tensors[name], name)
        if name not in output_names:
            model.graph.output.add(name=name)
    # onnxruntime requires every call of a function to list all its outputs.
    functions = {get_function_key(function): function for function in model.functions}
    for node in (node for owner in (model.graph, *model.functions) for node in owner.node):
        if function := functions.get(get_function_key(node)):
            node.output.extend([""] * (len(function.output) - len(node.output)))
    return model


def _return_from_functions(model: onnx.ModelProto, tensor: LocalTensor, name: str) -> None:
    """Add a function's tensor to the outputs of each enclosing call, as ``name`` in the graph."""
    functions = {get_function_key(function): function for function in model.functions}
    calls, nodes = [], model.graph.node
    for index in tensor.call_indices:
        calls.append(nodes[index])
        nodes = functions[get_function_key(calls[-1])].node
    inner_name = tensor.name
    for call in reversed(calls):
        outputs = functions[get_function_key(call)].output
        if inner_name not in outputs:
            outputs.append(inner_name)
        call.output.extend([""] * (len(outputs) - len(call.output)))
        index = list(outputs).index(inner_name)
        inner_name = call.output[index] = call.output[index] or name
