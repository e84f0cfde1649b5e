"""Changes to a graph as plain data, which a profile can store."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.graph.builder import Symbol
from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.arguments import Arguments
from jaxref.passes.rewriting import rewrite_graph


class _Edit(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
    tag_field="edit",
):
    node: str
    """The name of an operator in the user's model."""
    index: int | None = None
    """Which of its core operators to change, if several have the arguments that the edit names."""

    def list_argument_names(self) -> tuple[str, ...]:
        """Return the arguments that a core operator must have for the edit to apply to it."""
        raise NotImplementedError

    def edit_arguments(self, arguments: Arguments) -> Arguments | Symbol:
        """Return the new arguments of the call, or the tensor that replaces its result."""
        raise NotImplementedError


class SetArgument(_Edit, frozen=True, tag="set"):
    """An attribute, or an operand that is a number, has another value."""

    name: str
    value: Any

    def list_argument_names(self) -> tuple[str, ...]:
        return (self.name,)

    def edit_arguments(self, arguments: Arguments) -> Arguments:
        return {**arguments, self.name: self.value}

    def __str__(self) -> str:
        return f"{self.name}={self.value!r} at {self.node}"


class SwapOperands(_Edit, frozen=True, tag="swap"):
    """Two operands are exchanged."""

    operands: tuple[str, str]

    def list_argument_names(self) -> tuple[str, ...]:
        return self.operands

    def edit_arguments(self, arguments: Arguments) -> Arguments:
        first, second = self.operands
        return {**arguments, first: arguments[second], second: arguments[first]}

    def __str__(self) -> str:
        return f"{' and '.join(self.operands)} swapped at {self.node}"


class SkipOperator(_Edit, frozen=True, tag="skip"):
    """The operator is left out, and its readers get one of its operands."""

    operand: str = "x"

    def list_argument_names(self) -> tuple[str, ...]:
        return (self.operand,)

    def edit_arguments(self, arguments: Arguments) -> Symbol:
        if not isinstance(result := arguments[self.operand], Symbol):
            raise JaxrefError(f"{self.operand} is not a tensor, and cannot replace the result")
        return result

    def __str__(self) -> str:
        return f"{self.node} skipped"


Edit: TypeAlias = SetArgument | SwapOperands | SkipOperator


def parse_edits(edits: Sequence[Edit | Mapping[str, Any]]) -> tuple[Edit, ...]:
    """Return edits from their JSON form, such as ``{"edit": "skip", "node": "relu_1"}``."""
    try:
        # The round trip through JSON rejects what a profile could not store.
        text = json.dumps(
            msgspec.to_builtins(list(edits), enc_hook=_convert_to_builtin), allow_nan=False
        )
        return msgspec.json.decode(text, type=tuple[Edit, ...])
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise JaxrefError(f"edits: {error}") from None


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return value.name
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of type {type(value).__name__} cannot be stored")
    return value.tolist()


def apply_edits(graph: Graph, edits: Sequence[Edit]) -> Graph:
    """Return the edited graph. The edits of one node apply in order."""
    edits_by_node: dict[Node, list[Edit]] = {}
    for edit in edits:
        with add_error_context(f"the edit '{edit}'"):
            node = find_node(graph, edit.node, edit.list_argument_names(), edit.index)
            if isinstance(edit, SkipOperator) and len(node.outputs) > 1:
                raise JaxrefError(f"{node.source} has {len(node.outputs)} results")
        edits_by_node.setdefault(node, []).append(edit)

    def rewrite_node(node: Node, symbols: Mapping[str, Symbol]) -> Any:
        if node not in edits_by_node:
            return None
        arguments: Any = node.arguments(symbols)
        builder = next(iter(symbols.values())).builder
        for edit in edits_by_node[node]:
            if isinstance(arguments := edit.edit_arguments(arguments), Symbol):
                return arguments
        return builder.record(node.operator, node.operator.bind((), arguments))

    return rewrite_graph(graph, rewrite_node) if edits else graph


def find_node(
    graph: Graph, source_name: str, argument_names: Sequence[str], index: int | None = None
) -> Node:
    """Return the core operator that has ``argument_names``, within one of the user's operators."""
    nodes = [node for node in graph.nodes if node.source.name == source_name]
    if not nodes:
        raise JaxrefError(f"{graph.name} has no node {source_name!r}")
    matches = [x for x in nodes if set(argument_names) <= x.operator.signature.parameters.keys()]
    if not matches:
        signatures = (
            f"{x.operator.name}({', '.join(x.operator.signature.parameters)})" for x in nodes
        )
        raise JaxrefError(
            f"{nodes[0].source} has no argument {' and '.join(argument_names)}; it calls"
            f" {', '.join(dict.fromkeys(signatures))}"
        )
    if (index is None and len(matches) > 1) or not 0 <= (index or 0) < len(matches):
        listed = ", ".join(f"{i} ({node.operator.name})" for i, node in enumerate(matches))
        raise JaxrefError(
            f"index={index} must choose among the calls of {nodes[0].source}: {listed}"
        )
    return matches[index or 0]
