"""Evaluating a graph with detection of the subnormal values that XLA would flush."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxref.graph.interpreter import evaluate_graph
from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.rounding import F32, F64
from jaxref.ops.core.subnormals import (
    MIN_EXPONENT,
    UnderflowCall,
    UnderflowTrait,
    detect_underflow,
    get_exponent_range,
    get_min_exponent,
    has_small_values,
)
from jaxref.tensors import is_float


def is_near_underflow(
    graph: Graph, names: Iterable[str], ranges: Mapping[str, tuple[int, int]]
) -> bool:
    """Tell whether computing ``names`` needs underflow detection, which slows elementwise nodes.

    ``ranges`` has the ``get_exponent_range`` of every input and constant. Exponents are followed
    through products, quotients and ``exp``. Other results count as no smaller than the data.
    """
    nodes = graph.list_required_nodes(names, ranges)
    if any(
        graph.tensors[name].dtype == F64 for node in nodes for name in (*node.reads, *node.outputs)
    ):
        return True
    if graph.allow.flush_subnormals:
        return False
    exponents = _estimate_min_exponents(nodes, ranges, UnderflowTrait.SHRINKING)
    return min(exponents.values(), default=0) < MIN_EXPONENT[F32]


def list_shrinking_tensors(
    graph: Graph, names: Sequence[str], ranges: Mapping[str, tuple[int, int]]
) -> list[str]:
    """Return those of ``names`` that a chain of sums and products could make subnormal.

    This is the worst case, and too pessimistic to enable detection. The chain ends at an operator
    such as ``relu``, whose zeros would look like flushed values.
    """
    exponents = _estimate_min_exponents(
        graph.list_required_nodes(names, ranges), ranges, UnderflowTrait.PROPAGATING
    )
    return [
        name
        for name in names
        if exponents.get(name, 0) < MIN_EXPONENT[F32]
        and graph.producers[name].operator.underflow.has_trait(UnderflowTrait.PROPAGATING)
    ]


def may_amplify_flushed_zero(graph: Graph, names: Iterable[str]) -> bool:
    """Tell whether a zero that XLA made of a computed subnormal could become infinite or NaN."""
    return any(
        node.operator.underflow.has_trait(UnderflowTrait.SINGULAR_AT_ZERO)
        and node.operator.underflow.may_amplify(node.attributes)
        and any(x in graph.producers and graph.tensors[x].dtype in MIN_EXPONENT for x in node.reads)
        for node in graph.list_required_nodes(names)
    )


def _estimate_min_exponents(
    nodes: Iterable[Node], ranges: Mapping[str, tuple[int, int]], followed: UnderflowTrait
) -> dict[str, float]:
    """Return each node's smallest exponent. It propagates if the trait is ``followed``."""
    known: dict[str, tuple[float, float]] = dict(ranges)
    lows, highs = zip((0, 0), *ranges.values(), strict=True)
    low, high, exponents = min(lows), max(highs), dict[str, float]()
    for node in nodes:
        operands = {key: known[x] for key, x in node.inputs.items() if isinstance(x, str)}
        operands |= {
            key: get_exponent_range(x) for key, x in node.attributes.items() if isinstance(x, float)
        }
        exponent = node.operator.underflow.estimate_min_exponent(operands, node.attributes)
        is_followed = node.operator.underflow.has_trait(followed)
        known |= dict.fromkeys(node.outputs, (exponent if is_followed else low, high))
        exponents |= dict.fromkeys(node.outputs, exponent)
    return exponents


def shows_underflow_in_results(
    graph: Graph, names: Iterable[str], ranges: Mapping[str, tuple[int, int]]
) -> bool:
    """Tell whether a flushed value can matter only where one of the tensors ``names`` is tiny.

    That avoids per-node detection in a trained network whose dead channels have tiny weights.
    """
    return all(high < 30 for _, high in ranges.values()) and not any(
        graph.tensors[node.outputs[0]].dtype == F64
        or node.operator.underflow.may_amplify(node.attributes)
        or any(
            isinstance(x, float) and 2.0**30 <= abs(x) < math.inf for x in node.attributes.values()
        )
        for node in graph.list_required_nodes(names, ranges)
    )


def find_tiny_samples(tensors: Iterable[np.ndarray], sample_count: int) -> np.ndarray:
    """Mark each of ``count`` samples that has a zero or tiny value in a type that XLA flushes."""
    mask = np.zeros(sample_count, bool)
    for x in (x for x in tensors if x.dtype in MIN_EXPONENT):
        mask |= (np.abs(x) < 2.0**-60).any(tuple(range(1, x.ndim)))
    return mask


def find_nonfinite_samples(tensors: Iterable[np.ndarray], sample_count: int) -> np.ndarray:
    """Mark each of ``count`` samples that has an infinity or a NaN."""
    mask = np.zeros(sample_count, bool)
    for x in (x for x in tensors if is_float(x.dtype)):
        mask |= ~np.isfinite(x).all(tuple(range(1, x.ndim)))
    return mask


def find_arithmetic_sources(graph: Graph) -> set[str]:
    """Return the tensors that reach float arithmetic, which may amplify a flushed value in them."""
    computing = (x.outputs[0] for x in graph.nodes if x.operator.underflow.may_flush(x.attributes))
    return {name for node in graph.list_required_nodes(computing) for name in node.reads}


def evaluate_and_detect_underflow(
    graph: Graph,
    input_values: Mapping[str, Any],
    names: Iterable[str],
    min_exponents: Mapping[str, Any],
    *,
    precise: bool,
    keep_subnormals: bool,
) -> tuple[dict[str, Any], Any]:
    """Return the tensors ``names``, and flags for underflow in narrower types and in float64.

    After the first flag, the results are valid only with ``keep_subnormals``. After the second
    they never are. ``min_exponents`` avoids scanning the tensors that are known in advance.
    """
    names, known = list(names), ChainMap(dict(input_values), graph.constants)  # type: ignore[arg-type]
    nodes = graph.list_required_nodes((name for name in names if name not in known), known)
    used = {*names, *(name for node in nodes for name in (*node.reads, *node.outputs))}
    values = evaluate_graph(graph, input_values, used, precise, keep_subnormals)
    nodes = [node for node in nodes if node.operator.underflow.may_flush(node.attributes)]
    flags, exponents = [jnp.zeros((), bool)] * 2, dict(min_exponents)

    def needs_detection(name: str) -> bool:
        is_handled = precise or keep_subnormals or graph.allow.flush_subnormals
        return graph.tensors[name].dtype == F64 or not is_handled

    def get_exponent(name: str) -> Any:
        if name not in exponents:
            exponents[name] = get_min_exponent(known.get(name, values[name]))
        return exponents[name]

    def record_flag(name: str, flag: Any) -> None:
        flags[int(graph.tensors[name].dtype == F64)] |= flag

    upstream = graph.list_required_nodes((node.outputs[0] for node in nodes), known)
    for name in dict.fromkeys(name for node in upstream for name in node.reads):
        if name in known and needs_detection(name):
            record_flag(name, has_small_values(graph.tensors[name], get_exponent(name)))
    consumed = find_arithmetic_sources(graph)
    for node in (node for node in nodes if needs_detection(node.outputs[0])):
        arguments = node.arguments(values)

        def get_operand_exponent(operand: str, node: Any = node) -> Any:
            if operand in node.inputs:
                return get_exponent(node.inputs[operand])
            return get_min_exponent(node.attributes[operand])

        first, operator = node.outputs[0], node.operator
        call = UnderflowCall(arguments, values[first], operator.apply, get_operand_exponent)
        flag = detect_underflow(operator.underflow, call, first not in consumed)
        record_flag(first, operator.underflow.merge_tiles(flag))
    return {name: values[name] for name in names}, jnp.stack(flags)
