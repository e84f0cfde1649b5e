"""Turning weights and real-valued attributes into inputs, so that they can vary and be fitted."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxref.errors import JaxrefError
from jaxref.graph.structure import Graph, Node, SourceOperator, create_unique_name
from jaxref.ops.core.record import OPERATORS
from jaxref.ops.core.rounding import F32, F64
from jaxref.passes.edits import find_node
from jaxref.tensors import TensorSpec, bit_width, is_float

_WEIGHT_OPERANDS = {"dequantize": ("x",), "contraction": ("a", "b", "x", "w", "bias")}


def _find_quantized_weights(graph: Graph, nodes: Sequence[Node]) -> set[str]:
    """Return the integer or fp8 constants that, moved or not, are dequantized or contracted."""
    weights: set[str] = set()
    for node in reversed(nodes):
        name, category = node.operator.name, node.operator.category
        operands = _WEIGHT_OPERANDS.get(name) or _WEIGHT_OPERANDS.get(category, ())
        if category == "movement" and node.outputs[0] in weights:
            operands = node.operator.operands[:1]
        weights.update(jax.tree.leaves([node.inputs.get(operand) for operand in operands]))
    return {name for name in weights & graph.constants.keys() if _fits_float32(graph, name)}


def _fits_float32(graph: Graph, name: str) -> bool:
    """Tell whether a constant has a quantized type, and only values that float32 represents."""
    dtype = graph.tensors[name].dtype
    if is_float(dtype) or bit_width(dtype) <= 16:
        return dtype != np.bool_ and bit_width(dtype) <= (8 if is_float(dtype) else 16)
    values = np.asarray(graph.constants[name])
    return bit_width(dtype) == 32 and bool((values.astype(F32) == values).all())


def list_parameters(graph: Graph) -> list[str]:
    """Return the float constants and the quantized weights that the outputs depend on."""
    nodes = graph.list_required_nodes(graph.outputs)
    floats = {x for node in nodes for x in node.reads if is_float(graph.tensors[x].dtype)}
    names = floats | _find_quantized_weights(graph, nodes)
    return [name for name in graph.constants if name in names]


def hold_weights_as_float(graph: Graph, names: Sequence[str]) -> Graph:
    """Make the quantized weights among ``names`` float32 constants, which a new node rounds."""
    weights = _find_quantized_weights(graph, graph.nodes).intersection(names)
    if not weights:
        return graph
    tensors, constants, rounding_nodes = dict(graph.tensors), dict(graph.constants), []
    renamed = {name: name for name in tensors}
    for name in (name for name in names if name in weights):
        spec, rounded = tensors[name], create_unique_name(f"{name}.rounded", tensors)
        tensors |= {
            name: replace(spec, dtype=F32),
            rounded: TensorSpec(rounded, spec.shape, spec.dtype),
        }
        constants[name], renamed[name] = np.asarray(constants[name]).astype(F32), rounded
        quantize = OPERATORS["quantize"]
        options = {"dtype": spec.dtype, "gradient_mask": "after_rounding"}
        attributes = quantize.bind((np.zeros((), F32), 1.0), options)
        del attributes["x"]
        source = SourceOperator(rounded, "quantize")
        rounding_nodes.append(Node(quantize, {"x": name}, attributes, (rounded,), source))
    return replace(
        graph,
        tensors=tensors,
        constants=constants,
        nodes=(*rounding_nodes, *(replace(x, inputs=x.operands(renamed)) for x in graph.nodes)),
        hidden=graph.hidden.union(renamed[name] for name in weights),
    )


def lift_parameters(graph: Graph, names: Sequence[str]) -> Graph:
    """Append ``names`` to the inputs. Each is a constant, or an attribute as ``NODE.ATTRIBUTE``."""
    graph = hold_weights_as_float(graph, names)
    tensors, nodes = dict(graph.tensors), {node: node for node in graph.nodes}
    for name in (name for name in names if name not in graph.constants):
        source_name, _, attribute = name.rpartition(".")
        if name in tensors or not any(each.name == source_name for each in graph.sources):
            listed = ", ".join(map(repr, list_parameters(graph)[:8])) or "none"
            raise JaxrefError(f"{graph.name} has no parameter {name!r}; the first are {listed}")
        original = find_node(graph, source_name, [attribute])
        node = nodes[original]
        if attribute not in node.operator.real_attributes:
            raise JaxrefError(f"{attribute} of {node.source} is not a real-valued attribute")
        is_float64 = any(graph.tensors[each].dtype == F64 for each in (*node.reads, *node.outputs))
        tensors[name] = TensorSpec(name, (), F64 if is_float64 else F32)
        attributes = {key: value for key, value in node.attributes.items() if key != attribute}
        nodes[original] = replace(
            node, inputs={**node.inputs, attribute: name}, attributes=attributes
        )
    return replace(
        graph,
        inputs=(*graph.inputs, *names),
        tensors=tensors | {name: replace(tensors[name], direction="input") for name in names},
        constants={name: x for name, x in graph.constants.items() if name not in names},
        nodes=tuple(nodes.values()),
        hidden=graph.hidden - set(names),
    )
