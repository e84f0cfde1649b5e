"""``Graph`` and ``Node``: the intermediate representation of every format."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.ops.core.record import Operator
from jaxref.ops.error_bounds.model import Allowances, Subgraph
from jaxref.tensors import TensorSpec

INLINE_BYTES = 4096
"""Constants up to this size are compiled in. Larger ones are arguments, to compile fast."""

MAX_FUSED_CHAIN = 128
"""XLA compiles a fused chain recursively, and overflows its stack at about 2,000 nodes."""


@dataclass(frozen=True)
class SourceOperator:
    """An operator of the user's graph, under its own name and kind. It may become several nodes."""

    name: str
    kind: str

    def __str__(self) -> str:
        return f"op {self.name} ({self.kind})"


@dataclass(frozen=True, eq=False)
class Node:
    """One call of a core operator."""

    operator: Operator
    inputs: Mapping[str, str | tuple[str, ...]]
    """The tensor, or tensors, bound to each operand, and to any real-valued attribute."""
    attributes: Mapping[str, Any]
    """Every other argument: the attributes, and operands given as plain numbers or left out."""
    outputs: tuple[str, ...]
    source: SourceOperator

    @property
    def output(self) -> str:
        """The only result. Code that may meet any operator must use ``outputs``."""
        [name] = self.outputs
        return name

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The names of all the tensors that the node takes."""
        return tuple(self.list_tensors(*self.inputs))

    def list_tensors(self, *operands: str) -> list[str]:
        """Return the names of the tensors that are bound to ``operands``, in order."""
        groups = (self.inputs.get(operand, ()) for operand in operands)
        return [name for each in groups for name in (each if isinstance(each, tuple) else (each,))]

    def operands(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Look the node's tensors up in ``table``, operand by operand."""
        return {
            operand: tuple(table[n] for n in names) if isinstance(names, tuple) else table[names]
            for operand, names in self.inputs.items()
        }

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return all the arguments of the call, with its tensors taken from ``values``."""
        return {**self.attributes, **self.operands(values)}


@dataclass(frozen=True)
class Requirement:
    """A condition without which the format leaves the result undefined."""

    tensor: str
    """A boolean tensor, all of which must be true."""
    source: SourceOperator
    rule: str
    error: Callable[[str], JaxrefError] = UnpredictableError
    """The exception type. A format may define a violation as an illegal graph."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order, over tensors of fixed shapes and types."""

    name: str
    format: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tensors: Mapping[str, TensorSpec]
    constants: Mapping[str, np.ndarray]
    nodes: tuple[Node, ...]
    hidden: frozenset[str] = frozenset()
    """Tensors that exist only inside a source operator, and that the user has no name for."""
    requirements: tuple[Requirement, ...] = ()
    allow: Allowances = field(default_factory=Allowances)
    max_chunk_length: int | None = None
    """The most samples that run at once. Short batches set it, since a chunk is padded."""

    @cached_property
    def producers(self) -> dict[str, Node]:
        """The node that computes each tensor."""
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def computed(self) -> tuple[str, ...]:
        """The named tensors that nodes compute, outputs included, in execution order."""
        return tuple(name for name in self.producers if name not in self.hidden)

    @cached_property
    def sources(self) -> tuple[SourceOperator, ...]:
        """The source operators, in execution order."""
        return tuple(dict.fromkeys(node.source for node in self.nodes))

    def as_data(self) -> tuple[Any, ...]:
        """Return everything that determines the computation, with operators by name."""
        return (
            self.inputs,
            [(spec.name, spec.shape, spec.dtype) for spec in self.tensors.values()],
            self.constants,
            [
                (node.operator.name, node.inputs, _get_attribute_data(node), node.outputs)
                for node in self.nodes
            ],
            [rule.tensor for rule in self.requirements],
            self.allow,
        )

    def list_required_nodes(
        self, output_names: Iterable[str], boundary_names: Collection[str] = ()
    ) -> list[Node]:
        """Return, in order, the nodes that compute ``output_names`` from ``boundary_names``."""
        required: set[Node] = set()
        pending = list(output_names)
        while pending:
            node = self.producers.get(pending.pop())
            if node is not None and node not in required:
                required.add(node)
                pending.extend(name for name in node.reads if name not in boundary_names)
        return sorted(required, key=lambda node: self.node_indices[node.outputs[0]])

    def find_downstream(self, names: Iterable[str]) -> set[str]:
        """Return ``names`` and every tensor that depends on one of them."""
        reached = set(names)
        for node in self.nodes:
            if reached.intersection(node.reads):
                reached.update(node.outputs)
        return reached

    @cached_property
    def varying(self) -> set[str]:
        """The tensors that depend on an input."""
        return self.find_downstream(self.inputs)

    @cached_property
    def fusion_boundaries(self) -> frozenset[str]:
        """The tensors that split each node chain into segments of ``MAX_FUSED_CHAIN`` or fewer."""
        lengths: dict[str, int] = {}
        for node in self.nodes:
            longest = max((lengths.get(name, 0) for name in node.reads), default=0)
            lengths |= dict.fromkeys(node.outputs, (longest + 1) % MAX_FUSED_CHAIN)
        return frozenset(name for name, length in lengths.items() if not length)

    @cached_property
    def node_indices(self) -> dict[str, int]:
        """The index in ``nodes`` of each computed tensor's producer."""
        return {name: index for index, node in enumerate(self.nodes) for name in node.outputs}


def _get_attribute_data(node: Node) -> dict[str, Any]:
    attributes = node.attributes.items()
    return {name: x.as_data() if isinstance(x, Subgraph) else x for name, x in attributes}


def create_unique_name(name: str, used_names: Collection[str]) -> str:
    """Return ``name``, with as many primes appended as keep it out of ``used_names``."""
    while name in used_names:
        name += "'"
    return name
