"""The backward graph."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.graph.builder import Symbol, as_symbol
from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.rounding import Tensor
from jaxref.passes.parameters import hold_weights_as_float, list_parameters
from jaxref.passes.rewriting import rebuild_graph
from jaxref.passes.straight_through import add_surrogates, has_quantized_path
from jaxref.tensors import TensorSpec, is_float


def _select_wrt(graph: Graph, wrt: Sequence[str] | None) -> Sequence[str]:
    """Return the tensors to differentiate for, by default the float inputs."""
    floats = [name for name in graph.inputs if is_float(graph.tensors[name].dtype)]
    wrt, parameters = floats if wrt is None else wrt, list_parameters(graph)
    intermediates = {name for name in graph.computed if name not in graph.outputs}
    if not wrt or not set(wrt) <= {*floats, *parameters, *intermediates}:
        raise JaxrefError(
            f"cannot differentiate for {list(wrt)}: the float inputs are {floats}"
            + (f", and the first parameters are {parameters[:8]}" if parameters else "")
        )
    if not any(is_float(graph.tensors[name].dtype) for name in graph.outputs):
        raise JaxrefError(f"none of the outputs {list(graph.outputs)} is a float, with a gradient")
    return wrt


def _skip_surrogate_value(node: Node, symbols: Mapping[str, Symbol]) -> Tensor | None:
    """Read only the exact operand of ``straight_through``, so the other one is not computed."""
    if node.operator.name != "straight_through":
        return None
    x, surrogate = (node.arguments(symbols)[name] for name in ("x", "surrogate"))
    return ops.identity(x) if x.dtype == surrogate.dtype else ops.cast(x, dtype=surrogate.dtype)


def build_backward_graph(graph: Graph, wrt: Sequence[str] | None) -> Graph:
    """Return the graph from the inputs and ``grad_OUTPUT`` to ``grad_NAME`` for each of ``wrt``."""
    wrt = _select_wrt(graph, wrt)
    roots = [*graph.outputs, *wrt, *(rule.tensor for rule in graph.requirements)]
    graph = hold_weights_as_float(
        replace(graph, nodes=tuple(graph.list_required_nodes(roots))), wrt
    )
    surrogates: dict[str, str] = {}
    if has_quantized_path(graph) or not all(is_float(graph.tensors[x].dtype) for x in wrt):
        graph, surrogates = add_surrogates(graph, wrt, wrt)
    named = (name for name in (*graph.computed, *graph.inputs, *wrt) if name not in graph.outputs)
    labels = {surrogates.get(name, name): name for name in named}
    builder, symbols = rebuild_graph(graph, _skip_surrogate_value)
    contributions: dict[str, list[Tensor]] = {
        name: [
            builder.add_input(TensorSpec(f"grad_{name}", symbols[name].shape, symbols[name].dtype))
        ]
        for name in graph.outputs
        if is_float(symbols[name].dtype)
    }

    @functools.cache
    def sum_gradient(name: str) -> Symbol:
        total = as_symbol(functools.reduce(ops.add, contributions[name]))
        return builder.name(total, f"grad_{labels[name]}") if name in labels else total

    targets = [surrogates.get(name, name) for name in wrt]
    affected = {
        name
        for name in graph.find_downstream(targets)
        if name in symbols and is_float(symbols[name].dtype)
    }
    for node in reversed(graph.nodes):
        if differentiated := affected.intersection(node.outputs).intersection(contributions):
            with builder.source(f"grad_{node.source.name}", f"{node.source.kind} backward"):
                dy = [sum_gradient(x) if x in differentiated else None for x in node.outputs]
                for name, contribution in _list_contributions(node, dy, symbols, affected):
                    contributions.setdefault(name, []).append(contribution)
    results = []
    for name, target in zip(wrt, targets, strict=True):
        with builder.source(f"grad_{name}", "add"):
            if target not in contributions:
                zeros = np.zeros(symbols[target].shape, symbols[target].dtype)
                contributions[target] = [builder.add_constant(zeros)]
            results.append(sum_gradient(target))
    backward = builder.finish(
        results, name=f"{graph.name} backward", format="jaxref", allow=graph.allow
    )
    kept = [*backward.outputs, *backward.computed, *(x.tensor for x in backward.requirements)]
    return replace(backward, nodes=tuple(backward.list_required_nodes(kept)))


def _list_contributions(
    node: Node, cotangents: Sequence[Symbol | None], symbols: dict[str, Symbol], affected: set[str]
) -> Iterator[tuple[str, Symbol]]:
    """Yield what one node adds to the gradient of each tensor that it reads."""
    dy = cotangents[0] if len(cotangents) == 1 else tuple(cotangents)
    for operand, names in node.inputs.items():
        if (node.operator.name, operand) == ("straight_through", "x"):
            continue
        if affected.intersection(listed := jax.tree.leaves(names)):
            gradients = ops.vjp(node.operator.name, operand, dy, **node.arguments(symbols))
            yield from zip(listed, jax.tree.leaves(gradients), strict=True)
