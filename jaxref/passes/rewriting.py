"""Making one graph from another: a part of it, or the same with some nodes rewritten."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxref.errors import JaxrefError
from jaxref.graph.builder import GraphBuilder, Symbol
from jaxref.graph.interpreter import interpret_graph
from jaxref.graph.structure import Graph, Node, create_unique_name

Rewrite = Callable[[Node, Mapping[str, Symbol]], Any]
"""From a node and the symbols so far, to its new result, a tuple of several, or None."""


def extract_subgraph(
    graph: Graph, output_names: Sequence[str], boundary_names: Collection[str]
) -> Graph:
    """Return the part that computes ``output_names`` from the inputs and ``boundary_names``."""
    nodes, tensors = graph.list_required_nodes(output_names, boundary_names), dict(graph.tensors)

    def hide_boundary(name: str) -> str:
        # One result of a node can be given while another is needed. Its readers get the given one.
        if name not in boundary_names or name in output_names:
            return name
        spec = replace(tensors[name], name=create_unique_name(name, tensors))
        tensors[spec.name] = spec
        return spec.name

    nodes = [
        replace(node, outputs=tuple(map(hide_boundary, node.outputs))) if node.outputs[1:] else node
        for node in nodes
    ]
    computed = {name for node in nodes for name in node.outputs}
    read = dict.fromkeys(name for node in nodes for name in node.reads if name not in computed)
    return replace(
        graph,
        inputs=tuple(name for name in read if name not in graph.constants),
        outputs=tuple(output_names),
        tensors=tensors,
        constants={name: graph.constants[name] for name in read if name in graph.constants},
        nodes=tuple(nodes),
        hidden=graph.hidden - set(output_names) | (tensors.keys() - graph.tensors.keys()),
        requirements=(),
    )


def rebuild_graph(
    graph: Graph, rewrite_node: Rewrite | None = None
) -> tuple[GraphBuilder, dict[str, Symbol]]:
    """Record a graph again, and return the builder and its symbols by their old names.

    ``rewrite_node`` may return other results for a node. Shapes follow the new results.
    """
    builder = GraphBuilder()
    symbols = {name: builder.add_input(graph.tensors[name]) for name in graph.inputs}
    for name, values in graph.constants.items():
        symbols[name] = builder.add_constant(
            values, None if name in graph.hidden else name, label=name
        )

    def restore_name(name: str, result: Symbol) -> Symbol:
        spec = graph.tensors[name]
        is_unchanged = (spec.shape, spec.dtype) == (result.shape, result.dtype)
        return (
            result if name in graph.hidden else builder.name(result, spec if is_unchanged else name)
        )

    def record_node(node: Node, operands: Mapping[str, Symbol]) -> list[Symbol]:
        with builder.source(node.source.name, node.source.kind):
            results = None if rewrite_node is None else rewrite_node(node, symbols)
            if results is None:
                results = builder.record(node.operator, node.arguments(operands))
            named = list(map(restore_name, node.outputs, jax.tree.leaves(results)))
        symbols.update(zip(node.outputs, named, strict=True))
        return named

    interpret_graph(graph, dict(symbols), record_node, graph.producers)
    for requirement in graph.requirements:
        with builder.source(requirement.source.name, requirement.source.kind):
            builder.require(symbols[requirement.tensor], requirement.rule, requirement.error)
    return builder, symbols


def rewrite_graph(graph: Graph, rewrite_node: Rewrite) -> Graph:
    """Return the graph that ``rebuild_graph`` records, without the nodes that nothing needs."""
    builder, symbols = rebuild_graph(graph, rewrite_node)
    outputs = [symbols[name] for name in graph.outputs]
    result = builder.finish(outputs, name=graph.name, format=graph.format, allow=graph.allow)
    kept = [*result.outputs, *result.computed, *(each.tensor for each in result.requirements)]
    return replace(result, nodes=tuple(result.list_required_nodes(kept)))


def remove_unused_nodes(graph: Graph) -> Graph:
    """Return ``graph`` with only the nodes and tensors that its outputs and requirements need."""
    roots = [*graph.outputs, *(each.tensor for each in graph.requirements)]
    nodes = graph.list_required_nodes(roots)
    used = {*graph.inputs, *roots, *(x for node in nodes for x in (*node.reads, *node.outputs))}
    return replace(
        graph,
        nodes=tuple(nodes),
        tensors={name: spec for name, spec in graph.tensors.items() if name in used},
        constants={name: values for name, values in graph.constants.items() if name in used},
        hidden=graph.hidden & used,
    )


def rename_outputs(graph: Graph, output_names: Sequence[str]) -> Graph:
    """Return ``graph`` with ``output_names``. Any other tensor of such a name gets a prime."""
    if conflicts := set(output_names).intersection(graph.inputs):
        raise JaxrefError(f"tensor {min(conflicts)!r} is defined twice")
    used_names = {*graph.tensors, *output_names}
    names = {
        name: create_unique_name(name, used_names) if name in output_names else name
        for name in graph.tensors
    } | dict(zip(graph.outputs, output_names, strict=True))
    return replace(
        graph,
        outputs=tuple(output_names),
        tensors={names[name]: replace(x, name=names[name]) for name, x in graph.tensors.items()},
        constants={names[name]: values for name, values in graph.constants.items()},
        nodes=tuple(
            replace(
                node, inputs=node.operands(names), outputs=tuple(names[x] for x in node.outputs)
            )
            for node in graph.nodes
        ),
        hidden=frozenset(names[name] for name in graph.hidden),
        requirements=tuple(replace(x, tensor=names[x.tensor]) for x in graph.requirements),
    )
