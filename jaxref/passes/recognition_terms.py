"""Reading a graph as an expression, through the nodes that only copy or widen a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from jaxref import ops
from jaxref.graph.builder import Symbol
from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.axis_mapping import resolve_axes
from jaxref.ops.core.rounding import Tensor, holds_values
from jaxref.tensors import is_float

Axes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Term:
    """A tensor, as it is broadcast against the expression's result, the root.

    Two terms are equal only if they have the same value at every index of the root.
    """

    name: str
    axes: Axes
    """For each of the tensor's axes whose extent is not 1, the axis of the root that it follows."""
    graph: Graph = field(compare=False)
    root_name: str = field(compare=False)
    skips_casts: bool = field(compare=False)

    @classmethod
    def create_root(cls, graph: Graph, name: str, skips_casts: bool) -> "Term":
        """Return the term of the tensor ``name`` itself."""
        return cls(name, _list_long_axes(graph.tensors[name].shape), graph, name, skips_casts)

    @property
    def root_shape(self) -> tuple[int, ...]:
        """The shape of the root."""
        return self.graph.tensors[self.root_name].shape

    @property
    def is_full(self) -> bool:
        """Whether the tensor is not broadcast along any axis."""
        return self.axes == _list_long_axes(self.root_shape)

    def get_operands(self, operator_name: str) -> list["Term | float"]:
        """Return the operands, if that elementwise operator computes the tensor, or else none."""
        if (node := self._get_producer(operator_name)) is None:
            return []
        return [self._read_operand(node, name) for name in node.operator.operands]

    def get_reduction(self, operator_name: str) -> tuple["Term", Axes] | None:
        """Return ``x`` and ``axes``, if this is ``operator(x, axis=axes, keepdims=True)``.

        ``x`` has the root's shape.
        """
        if (node := self._get_producer(operator_name)) is None:
            return None
        shape, root_axes = self.graph.tensors[node.reads[0]].shape, _list_long_axes(self.root_shape)
        if _squeeze_shape(shape) != _squeeze_shape(self.root_shape):
            return None
        reduced = resolve_axes(node.attributes["axis"], len(shape))
        pairs = zip(_list_long_axes(shape), root_axes, strict=True)
        axes = tuple(root_axis for axis, root_axis in pairs if axis in reduced)
        if not axes or self.axes != tuple(axis for axis in root_axes if axis not in axes):
            return None
        return replace(self, name=node.reads[0], axes=root_axes)._skip_copies(), axes

    def build_operand(self, symbols: Mapping[str, Symbol]) -> Tensor:
        """Return the tensor with the root's rank and type."""
        x: Tensor = symbols[self.name]
        shape = tuple(n if axis in self.axes else 1 for axis, n in enumerate(self.root_shape))
        is_aligned = shape[len(shape) - x.ndim :] == x.shape and not self.is_full
        x = x if is_aligned or x.shape == shape else ops.reshape(x, shape=shape)
        dtype = self.graph.tensors[self.root_name].dtype
        return x if x.dtype == dtype else ops.cast(x, dtype=dtype)

    def _get_producer(self, operator_name: str) -> Node | None:
        """Return the node of that operator, if it computes in the root's type and keeps NaN."""
        node, dtype = self.graph.producers.get(self.name), self.graph.tensors[self.root_name].dtype
        if node is None or node.operator.name != operator_name:
            return None
        types = (self.graph.tensors[name].dtype for name in node.reads)
        is_plain = (
            self.graph.tensors[self.name].dtype == dtype
            and all(is_float(x) and holds_values(dtype, x) for x in types)
            and node.attributes.get("nan", "propagate") == "propagate"
            and (node.attributes.get("accumulator") or dtype) == dtype
        )
        return node if is_plain else None

    def _read_operand(self, node: Node, operand: str) -> "Term | float":
        if operand not in node.inputs:
            return float(node.attributes[operand])
        term = self._broadcast_from(str(node.inputs[operand]))._skip_copies()
        constant = self.graph.constants.get(term.name)
        # A named constant is a weight, which stays an operand so that it has a gradient.
        is_number = constant is not None and term.name in self.graph.hidden and constant.size == 1
        return float(np.asarray(constant).item()) if is_number else term

    def _broadcast_from(self, name: str) -> "Term":
        """Return the term of the tensor ``name``, which is broadcast to this one's shape."""
        shape, source_shape = (self.graph.tensors[x].shape for x in (self.name, name))
        root_axes = dict(zip(_list_long_axes(shape), self.axes, strict=True))
        offset = len(shape) - len(source_shape)
        axes = tuple(root_axes[axis + offset] for axis in _list_long_axes(source_shape))
        return replace(self, name=name, axes=axes)

    def _skip_copies(self) -> "Term":
        node = self.graph.producers.get(self.name)
        if node is None or len(node.reads) != 1:
            return self
        source, result = self.graph.tensors[node.reads[0]], self.graph.tensors[self.name]
        match node.operator.name:
            case "identity" | "broadcast_to":
                return self._broadcast_from(source.name)._skip_copies()
            case "subtract" if node.attributes.get("b") == 0:
                return replace(self, name=source.name)._skip_copies()
            case "cast" if self.skips_casts and is_float(source.dtype):
                if holds_values(result.dtype, source.dtype):
                    return replace(self, name=source.name)._skip_copies()
            case "reshape" if _squeeze_shape(source.shape) == _squeeze_shape(result.shape):
                return replace(self, name=source.name)._skip_copies()
        return self


def _list_long_axes(shape: tuple[int, ...]) -> Axes:
    return tuple(axis for axis, extent in enumerate(shape) if extent != 1)


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)
