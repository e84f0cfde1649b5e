"""Packing weights into the layouts that their kernels use, and scheduling that work."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.graph import Graph, Node
from jaxref.graph.structure import INLINE_BYTES, create_unique_name
from jaxref.ops.core.record import OPERATORS
from jaxref.tensors import TensorSpec, layout_permutation


def pack_weights(graph: Graph, required_nodes: Iterable[Node], *, on_host: bool) -> Graph:
    """Transpose the large weights of ``required_nodes``, by adding nodes to the graph.

    With ``on_host``, a weight that is a constant is transposed immediately instead.
    """
    tensors, constants, nodes = dict(graph.tensors), dict(graph.constants), []
    required = set(required_nodes)
    for node in graph.nodes:
        if node in required and (plan := _plan_transpose(graph, node)) is not None:
            operand, order, attributes = plan
            weights = graph.tensors[str(node.inputs[operand])]
            name = create_unique_name(f"weights of {node.output}", tensors)
            if weights.name not in graph.varying and weights.nbytes > INLINE_BYTES:
                tensors[name] = TensorSpec(
                    name, tuple(weights.shape[x] for x in order), weights.dtype
                )
                if on_host and weights.name in constants:
                    constants[name] = np.ascontiguousarray(constants[weights.name].transpose(order))
                else:
                    arguments = {"x": weights.name}, {"order": order}
                    nodes.append(Node(OPERATORS["transpose"], *arguments, (name,), node.source))
                inputs = {**node.inputs, operand: name}
                node = replace(node, inputs=inputs, attributes={**node.attributes, **attributes})
        nodes.append(node)
    hidden = graph.hidden | (tensors.keys() - graph.tensors.keys())
    return replace(graph, tensors=tensors, constants=constants, nodes=tuple(nodes), hidden=hidden)


def list_computed_weights(graph: Graph, nodes: Iterable[Node] | None = None) -> list[str]:
    """Return the tensors that follow from large constants alone, and that other ``nodes`` read."""
    varying = (
        x for x in (graph.nodes if nodes is None else nodes) if x.outputs[0] in graph.varying
    )
    read = {name for node in varying for name in node.reads}
    large = (name for name in graph.constants if graph.tensors[name].nbytes > INLINE_BYTES)
    return sorted((read - graph.varying) & graph.find_downstream(large) & graph.producers.keys())


def defer_constant_nodes(graph: Graph) -> Graph:
    """Move each node that depends on no input to just before the first other node that needs it.

    Exporters put all the nodes that dequantize weights first, which keeps all their results alive.
    """
    ordered: dict[Node, None] = {}
    computed: set[str] = set()
    varying_nodes = [node for node in graph.nodes if node.outputs[0] in graph.varying]
    for reader in (*varying_nodes, *graph.nodes):
        if reader not in ordered:
            for node in graph.list_required_nodes(reader.outputs, computed):
                ordered[node] = None
                computed.update(node.outputs)
    return replace(graph, nodes=tuple(ordered))


def _plan_transpose(graph: Graph, node: Node) -> tuple[str, tuple[int, ...], dict[str, Any]] | None:
    """Return the operand to transpose, its new order of axes, and the attributes that change."""
    if node.operator.name == "conv" and node.attributes["weights_format"] != "XIO":
        rank = graph.tensors[node.output].rank
        order = layout_permutation(node.attributes["weights_format"], "XIO", rank)
        return "w", order, {"weights_format": "XIO"}
    if node.operator.name == "matmul" and node.attributes["transpose_b"]:
        rank = graph.tensors[str(node.inputs["b"])].rank
        if rank > 1:
            return "b", (*range(rank - 2), rank - 1, rank - 2), {"transpose_b": False}
    return None
