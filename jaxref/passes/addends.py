"""Folding an addition into the matmul before it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import permutations

from jaxref.graph.structure import Graph, Node
from jaxref.ops.error_bounds.truncation import find_conforming_units
from jaxref.passes.patterns import find_factor_dtypes


def fold_addends(graph: Graph, kept: Collection[str]) -> Graph:
    """Turn ``matmul(a, b) + c`` into a matmul with the bias ``c``, where a tensor core may run it.

    Such a kernel may start its accumulator from ``c``, which the matmul's error rule must know.
    The ``kept`` tensors stay in the graph.
    """
    reader_counts = Counter(name for node in graph.nodes for name in node.reads)
    nodes = dict(graph.producers)
    for node in (node for node in graph.nodes if node.operator.name == "add"):
        spec = graph.tensors[node.output]
        for name, addend in permutations(node.reads, 2):
            product, own = nodes.get(name), graph.tensors[name]
            if product is None or product.operator.name != "matmul" or name in kept:
                continue
            is_plain = "bias" not in product.inputs and product.attributes["bias"] is None
            is_plain &= product.attributes["hardware"] is None and reader_counts[name] == 1
            fits = (
                own.shape == spec.shape and own.dtype == spec.dtype == graph.tensors[addend].dtype
            )
            dtypes = find_factor_dtypes(graph, product.reads[:2])
            if is_plain and fits and find_conforming_units(dtypes[0], dtypes[1], graph.allow):
                attributes = {key: x for key, x in product.attributes.items() if key != "bias"}
                inputs = {**product.inputs, "bias": addend}
                nodes[node.output] = Node(
                    product.operator, inputs, attributes, node.outputs, node.source
                )
                del nodes[name]
                break
    folded = tuple(dict.fromkeys(nodes.values()))
    return graph if len(folded) == len(graph.nodes) else replace(graph, nodes=folded)
