"""Compiling a function of one node, once for all the nodes that have the same structure."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxref.cache import MemoryCache
from jaxref.graph import Graph, Node
from jaxref.runtime.compiling import get_compiler_options
from jaxref.runtime.policy import Purpose, should_compile_quickly

T = TypeVar("T")

_MAX_PROGRAM_COUNT = 2048


def describe_call(node: Node) -> tuple[Any, ...]:
    """Return what a node computes from the tensors in ``node.reads``, without their names."""
    positions = node.operands({name: node.reads.index(name) for name in node.reads})
    return node.operator, positions, node.attributes


class NodeCompiler:
    """The compiled functions of single nodes.

    With ``synchronous``, a call returns only when its node has run, so that the operands of later
    nodes do not wait in the device's memory.
    """

    def __init__(self, purpose: Purpose, synchronous: bool = False) -> None:
        self._purpose, self._synchronous = purpose, synchronous
        self._programs = MemoryCache(_MAX_PROGRAM_COUNT)

    def call(
        self,
        function: Callable[..., T],
        graph: Graph,
        node: Node,
        *arguments: Any,
        key: Any = None,
        sample_count: int = 1,
    ) -> T:
        """Return ``function(*arguments)``. The arguments and the result are trees of arrays.

        Nodes with the same call, tensor types and ``key`` share the first one's program, so ``key``
        must hold whatever else ``function`` depends on.
        """
        specs = (graph.tensors[name] for name in (*node.reads, *node.outputs))
        types = [(spec.shape, spec.dtype) for spec in specs]
        quick = should_compile_quickly(
            graph, [node], self._purpose, by_node=True, sample_count=sample_count
        )

        def compile_function() -> Callable[..., Any]:
            # Under vmap the results are tracers, which cannot be awaited. A constant result can.
            token = 0 if self._synchronous else None
            options = get_compiler_options(quick)
            return jax.jit(lambda *values: (function(*values), token), compiler_options=options)

        program_key = describe_call(node), types, quick, key
        result, token = self._programs.get_or_compute(program_key, compile_function)(*arguments)
        if token is not None:
            token.block_until_ready()
        return result
