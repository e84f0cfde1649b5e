"""The constraints on a graph's inputs, inferred without running it.

Typical magnitudes propagate forward from default inputs. Then each operator, from last to first,
constrains its operands so that its own result meets the constraints of its readers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.input_constraints import POSITIVE, ValueConstraint
from jaxref.tensors import TensorSpec, is_float, is_integer, limits

_MAX_INSPECTED_VALUES = 4096


def infer_input_constraints(graph: Graph) -> dict[str, ValueConstraint]:
    """Return the constraint on each input."""
    calls = _estimate_magnitudes(graph)
    constraints: dict[str, ValueConstraint] = {}

    def resolve_constraint(name: str) -> ValueConstraint:
        constraint, dtype = constraints.get(name, ValueConstraint()), graph.tensors[name].dtype
        rms = calls.rms[name] if constraint.rms == math.inf else constraint.rms
        return replace(constraint, rms=min(rms, max(_get_max_rms(dtype), 16)))

    for node in reversed(graph.nodes):
        call = _Call(graph, node, calls.rms, calls.adjustable)
        inherited = call.propagate_constraint(resolve_constraint(node.outputs[0]))
        for name, constraint in (*inherited, *call.list_domains()):
            constraints[name] = constraints.get(name, ValueConstraint()).intersect(constraint)
    return {name: resolve_constraint(name) for name in graph.inputs}


def get_default_rms(dtype: np.dtype) -> float:
    """Return the root mean square of the values that an unconstrained tensor gets."""
    if not is_integer(dtype):
        return 1.0
    low, high = limits(dtype)
    return (min(high, 255) - max(low, -128) + 1) / math.sqrt(12)


def _get_max_rms(dtype: np.dtype) -> float:
    """Return an RMS far below the type's maximum, since sums of products have long tails."""
    return min(limits(dtype)[1] / 256, 2.0**24) if is_float(dtype) else math.inf


@dataclass(frozen=True)
class _Magnitudes:
    rms: dict[str, float]
    adjustable: set[str]
    """The tensors whose magnitude follows that of some input."""


def _estimate_magnitudes(graph: Graph) -> _Magnitudes:
    rms = {name: get_default_rms(graph.tensors[name].dtype) for name in graph.inputs}
    adjustable = set(graph.inputs)
    for node in graph.nodes:
        call = _Call(graph, node, rms, adjustable)
        is_contraction = node.operator.category == "contraction"
        if is_contraction:
            call.scale_weights()
        rms |= dict.fromkeys(node.outputs, min(max(call.estimate_rms(), 1e-30), 1e30))
        sources = call.list_sources()
        # A layer with stored weights was trained on default inputs, whatever is estimated here.
        is_trained = is_contraction and not graph.varying.issuperset(sources)
        if adjustable.intersection(sources) and not is_trained:
            adjustable.add(node.outputs[0])
    return _Magnitudes(rms, adjustable)


class _Call:
    """One node: the ``ConstraintContext`` of its operator, and what follows from its record."""

    def __init__(
        self, graph: Graph, node: Node, rms: dict[str, float], adjustable: set[str]
    ) -> None:
        self._graph, self._node, self._rms, self._adjustable = graph, node, rms, adjustable
        self._declared, self._arguments = (
            node.operator.input_constraints,
            node.arguments(graph.tensors),
        )

    @property
    def result(self) -> TensorSpec:
        return self._graph.tensors[self._node.outputs[0]]

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def get_constant(self, operand: str) -> np.ndarray | None:
        names = self._node.list_tensors(operand)
        values = self._graph.constants.get(names[0]) if names else self._arguments.get(operand)
        if values is None:
            return None
        return np.asarray(values).flat[:_MAX_INSPECTED_VALUES].astype(np.float64)

    def get_rms(self, operand: str) -> float:
        if (values := self.get_constant(operand)) is None:
            return max((self._rms.get(x, 1.0) for x in self._node.list_tensors(operand)), default=0)
        # Exclude the large offsets of additive masks.
        values = values[np.abs(values) < 1e9]
        return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0

    def is_adjustable(self, operand: str) -> bool:
        return not self._adjustable.isdisjoint(self._node.list_tensors(operand))

    def scale_weights(self) -> None:
        """Start weights at a magnitude that keeps a layer's result from growing."""
        data, weights = self._node.operator.operands[:2]
        for name in set(self._node.list_tensors(weights)).intersection(self._graph.inputs):
            if is_float(self._graph.tensors[name].dtype):
                growth = math.sqrt(self._declared.count_terms(self)) * min(self.get_rms(data), 1)
                self._rms[name] = min(self._rms[name], 1 / max(growth, 1))

    def list_sources(self) -> list[str]:
        """Return the tensors whose magnitude the result's follows."""
        declared, has_float_result = self._declared, is_float(self.result.dtype)
        if not (has_float_result or declared.copied):
            return []
        if declared.scale is not None:
            is_scaled = self.is_adjustable(declared.scale)
            return self._node.list_tensors(*[declared.scale] if is_scaled else declared.factors)
        names = self._node.list_tensors(*declared.copied, *declared.terms, *declared.factors)
        return [x for x in names if is_float(self._graph.tensors[x].dtype) == has_float_result]

    def estimate_rms(self) -> float:
        """Return the root mean square of the result."""
        declared = self._declared
        if (rms := declared.estimate_rms(self)) is not None:
            return rms
        gain = math.sqrt(declared.count_terms(self))
        if declared.factors:
            return gain * math.prod(map(self.get_rms, declared.factors))
        return gain * max(map(self.get_rms, (*declared.copied, *declared.terms)), default=0) or 1.0

    def propagate_constraint(
        self, constraint: ValueConstraint
    ) -> Iterator[tuple[str, ValueConstraint]]:
        """Yield the constraints on tensors under which the result meets ``constraint``."""
        sources = self.list_sources()
        if self._declared.copied:
            yield from ((name, constraint) for name in sources)
            return
        if self.result.name not in self._adjustable:
            return
        is_square = len(sources) == 2 and sources[0] == sources[1]
        needs_sign = constraint.positive or bool(constraint.octaves)
        is_positive = needs_sign and self._declared.keeps_sign and not is_square
        signed = POSITIVE if is_positive else ValueConstraint()
        ratio = constraint.rms / self._rms[self.result.name]
        adjusted = [name for name in sources if name in self._adjustable]
        for name in adjusted:
            if self._declared.factors:
                rms = self._rms[name] * ratio ** (1 / len(adjusted))
            else:
                rms = ratio * max(self._rms.get(source, 0) for source in sources)
            yield name, replace(signed, rms=rms)
        for name in self._node.list_tensors("bias"):
            yield name, replace(signed, rms=constraint.rms / 2)

    def list_domains(self) -> Iterator[tuple[str, ValueConstraint]]:
        """Yield the constraints that the operator itself puts on its tensors."""
        for operand in self._node.inputs:
            domain = self._declared.domains.get(operand)
            if (constraint := domain(self) if callable(domain) else domain) is not None:
                yield from ((name, constraint) for name in self._node.list_tensors(operand))
