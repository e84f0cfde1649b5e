"""The one traversal of a graph, and its plain use: computing values as JAX operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.errors import JaxrefError, UnpredictableError, add_error_context
from jaxref.graph.structure import Graph, Node, Requirement
from jaxref.ops.core.guards import materialize
from jaxref.ops.core.rounding import F64, round_to, widen_float
from jaxref.ops.core.sharding import apply_with_sharding
from jaxref.ops.core.tensor_cores import simulates_hardware
from jaxref.ops.core.validation import is_traced
from jaxref.ops.error_bounds.model import Subgraph
from jaxref.tensors import is_float

Value = TypeVar("Value")


def interpret_graph(
    graph: Graph,
    inputs: Mapping[str, Any],
    evaluate_node: Callable[[Node, dict[str, Value]], Sequence[Value]],
    output_names: Iterable[str] | None = None,
    load_value: Callable[[str, Any], Value] = lambda _name, value: value,
) -> dict[str, Value]:
    """Evaluate the nodes that ``output_names`` need, by default the graph's outputs.

    ``evaluate_node(node, operands)`` maps the tensors that a node reads, by name, to one value for
    each of its results. A value is whatever it chooses: an array, a symbol, an array with a bound.
    ``load_value(name, array)`` makes one from an input or a constant when it is first read, and
    every value is released after its last reader.

    ``inputs`` may include computed tensors, and their readers then get those values. Such a tensor
    is still computed if it is among ``output_names``.
    """
    output_names = list(graph.outputs if output_names is None else output_names)
    nodes, returned = graph.list_required_nodes(output_names, inputs), set(output_names)
    last_readers = {name: node for node in nodes for name in node.reads}
    live: dict[str, Value] = {}
    outputs: dict[str, Value] = {}

    def read_value(name: str) -> Value:
        if name not in live:
            live[name] = load_value(name, inputs[name] if name in inputs else graph.constants[name])
        return live[name]

    for node in nodes:
        results = evaluate_node(node, {name: read_value(name) for name in node.reads})
        for name, value in zip(node.outputs, results, strict=True):
            if name in returned:
                outputs[name] = value
            if name in last_readers and name not in inputs:
                live[name] = value
        for name in {name for name in node.reads if last_readers[name] is node}:
            del live[name]
    return {name: outputs[name] if name in outputs else read_value(name) for name in output_names}


def widen_to_float64(x: Any) -> Any:
    """Widen a float tensor to float64. NumPy constants stay in NumPy."""
    if not is_float(x.dtype):
        return x
    return x.astype(F64) if isinstance(x, np.ndarray | np.generic) else widen_float(x)


def get_reference_arguments(graph: Graph, node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a node's arguments for the float64 reference, in which no float is ever rounded."""
    arguments, declared = node.arguments(values), graph.tensors[node.outputs[0]].dtype
    if simulates_hardware(arguments):
        # A tensor core's result depends on its operands' types, and its rounding is intentional.
        for name, spec in node.operands(graph.tensors).items():
            if arguments[name] is not None:
                arguments[name] = round_to(jnp.asarray(arguments[name]), spec.dtype)
        return {**arguments, "dtype": F64}
    arguments |= {name: x.reference for name, x in arguments.items() if isinstance(x, Subgraph)}
    return node.operator.widen_attributes(arguments, declared)


def evaluate_node(
    graph: Graph,
    node: Node,
    operands: Mapping[str, Any],
    precise: bool = False,
    keep_subnormals: bool = False,
) -> list[Any]:
    """Compute a node's results from the tensors that it reads, by name."""
    arguments = (
        get_reference_arguments(graph, node, operands) if precise else node.arguments(operands)
    )
    dtypes = [graph.tensors[name].dtype for name in node.outputs]
    # The scope's name survives into the compiled program, and maps its instructions to nodes.
    with (
        add_error_context(node.source),
        jax.named_scope(f"node{graph.node_indices[node.outputs[0]]}"),
    ):
        if keep_subnormals:
            results = jax.tree.leaves(node.operator.apply_in_float64(arguments, *dtypes))
        else:
            operator = node.operator
            traced = {
                name: arguments.pop(name) for name in node.inputs if is_traced(arguments[name])
            }
            applied = apply_with_sharding(operator.apply, traced, arguments, operator.axis_mapping)
            results = [jnp.asarray(x) for x in jax.tree.leaves(applied)]
        if node.outputs[0] in graph.fusion_boundaries:
            results = list(map(materialize, results))
    return list(map(widen_to_float64, results)) if precise else results


def evaluate_graph(
    graph: Graph,
    input_values: Mapping[str, Any],
    output_names: Iterable[str],
    precise: bool = False,
    keep_subnormals: bool = False,
) -> dict[str, Any]:
    """Compute the tensors ``output_names`` as JAX operations, in their types or in float64.

    ``input_values`` may also replace computed tensors. ``keep_subnormals`` computes each node in
    float64, and rounds it to its declared type.
    """
    output_names = list(output_names)

    def load_value(_name: str, value: Any) -> Any:
        return widen_to_float64(value) if precise else value

    computed = interpret_graph(
        graph,
        input_values,
        partial(evaluate_node, graph, precise=precise, keep_subnormals=keep_subnormals),
        [name for name in output_names if name not in input_values],
        load_value,
    )
    return {
        name: computed[name] if name in computed else load_value(name, input_values[name])
        for name in output_names
    }


def check_requirements(graph: Graph, values: Mapping[str, Any]) -> jax.Array:
    """Return one boolean for each of the graph's requirements."""
    return jnp.array([jnp.all(values[rule.tensor]) for rule in graph.requirements], bool)


def create_requirement_error(rule: Requirement, sample: int | None) -> JaxrefError:
    """Return the error for a requirement that a sample does not meet."""
    sample_text = "" if sample is None else f" for sample {sample}"
    problem = "the result is unpredictable" if rule.error is UnpredictableError else "cannot be run"
    return rule.error(f"{rule.source}: {problem}{sample_text}: {rule.rule}")
