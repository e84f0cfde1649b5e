"""Running many variants of one graph, node by node, so that they share programs and results."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxref.cache import make_key
from jaxref.graph import Graph, Node
from jaxref.graph.interpreter import (
    evaluate_node,
    interpret_graph,
    widen_to_float64,
)
from jaxref.ops.core.rounding import round_to
from jaxref.ops.core.settings import isolate_settings
from jaxref.runtime.batch import Batch
from jaxref.runtime.node_compiler import NodeCompiler, describe_call

_COMPILER = NodeCompiler("single_use", synchronous=True)
_MAX_KEPT_BYTES = 1 << 28


class _Value(NamedTuple):
    array: Any
    is_stacked: bool
    """Whether ``array`` has a leading axis of samples."""
    key: Hashable
    """Identifies an input, a constant or a result of the first graph. None for any other."""


class NodeExecutor:
    """Simulates an ideal device on one batch: each node is computed in float64 and rounded once.

    The results for the first graph are kept, up to 256 MiB, and later graphs reuse those that they
    share with it.
    """

    def __init__(self, batch: Batch) -> None:
        self._sample_count = len(batch)
        self._free_bytes = _MAX_KEPT_BYTES
        self._inputs: dict[str, _Value] = {}
        self._first_results: dict[Hashable, list[_Value]] = {}
        with isolate_settings():
            for name in batch.arrays:
                rows, is_stacked = batch.get_rows(name, 0, len(batch)), name in batch.stacked
                array = jax.device_put(rows if is_stacked else rows[0])
                self._inputs[name] = _Value(array, is_stacked, name)

    def run(self, graph: Graph, output_names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the tensors ``output_names``, each with a leading axis of samples."""
        run_node = partial(self._run_node, graph, not self._first_results)
        inputs = {name: self._inputs[name] for name in graph.inputs}

        def load_value(name: str, value: Any) -> _Value:
            return value if name in inputs else _Value(value, False, make_key(value))

        with isolate_settings():
            values = interpret_graph(graph, inputs, run_node, output_names, load_value)
        return {
            name: np.broadcast_to(
                np.asarray(value.array), (self._sample_count, *graph.tensors[name].shape)
            )
            for name, value in values.items()
        }

    def _run_node(
        self, graph: Graph, is_first: bool, node: Node, operands: Mapping[str, _Value]
    ) -> list[_Value]:
        values = [operands[name] for name in node.reads]
        key = make_key(describe_call(node)), *(value.key for value in values)
        if key in self._first_results:
            return self._first_results[key]
        # The program outlives the graph, so it must not refer to the graph and its constants.
        tensors = {name: graph.tensors[name] for name in (*node.reads, *node.outputs)}
        node_graph = replace(graph, tensors=tensors, constants={}, nodes=(node,), requirements=())
        function: Any = partial(_compute_and_round, node_graph)
        axes = [0 if value.is_stacked else None for value in values]
        is_stacked = 0 in axes
        arrays = _COMPILER.call(
            jax.vmap(function, axes) if is_stacked else function,
            graph,
            node,
            *(value.array for value in values),
            key=axes,
            sample_count=self._sample_count,
        )
        self._free_bytes -= sum(array.nbytes for array in arrays) * is_first
        is_kept = is_first and self._free_bytes >= 0
        results = [_Value(array, is_stacked, object() if is_kept else None) for array in arrays]
        if is_kept:
            self._first_results[key] = results
        return results


def _compute_and_round(graph: Graph, *arrays: Any) -> list[jax.Array]:
    [node] = graph.nodes
    operands = dict(zip(node.reads, map(widen_to_float64, arrays), strict=True))
    results = evaluate_node(graph, node, operands, precise=True)
    return list(map(round_to, results, (graph.tensors[name].dtype for name in node.outputs)))
