"""A graph as an attribute of a node, such as the body of a loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxref.graph.interpreter import check_requirements, evaluate_graph
from jaxref.graph.structure import Graph
from jaxref.ops.error_bounds.model import Subgraph
from jaxref.tensors import is_float


@dataclass(frozen=True, eq=False, repr=False)
class NestedGraph(Subgraph):
    """The ``Subgraph`` that operators call. Passes and bounds read its ``graph``."""

    graph: Graph
    evaluate: Callable[[Graph, Mapping[str, Any], Sequence[str]], Mapping[str, Any]] = (
        evaluate_graph
    )
    """From the graph, its inputs and some of its tensors' names, to those tensors."""

    @cached_property
    def reference(self) -> "NestedGraph":
        is_default = self.evaluate is evaluate_graph
        return (
            NestedGraph(self.graph, partial(evaluate_graph, precise=True)) if is_default else self
        )

    @property
    def has_floats(self) -> bool:
        return any(is_float(spec.dtype) for spec in self.graph.tensors.values())

    def as_data(self) -> Any:
        return self.graph.as_data(), self.graph.outputs

    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], Array]:
        graph = self.graph
        names = [*graph.outputs, *(each.tensor for each in graph.requirements)]
        values = self.evaluate(graph, dict(zip(graph.inputs, inputs, strict=True)), names)
        outputs = [jnp.asarray(values[name]) for name in graph.outputs]
        return outputs, check_requirements(graph, values)
