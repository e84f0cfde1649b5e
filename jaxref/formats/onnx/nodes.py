"""A model's nodes as one list: local functions inlined, and producers before consumers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

import onnx
from onnx import helper

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onnx import schemas

MAX_NODES = 1 << 18
"""The maximum node count of a model after its functions are inlined."""

MAX_FUNCTION_DEPTH = 64

FunctionKey: TypeAlias = tuple[str, str, str]
"""A local function's domain, name and overload."""


@dataclass(frozen=True)
class InlinedNode:
    """One call of an operator, with tensor names that are unique in the whole model."""

    proto: onnx.NodeProto
    name: str
    opset: int | None
    """The version of the standard operators in the model or function that contains the node."""


@dataclass(frozen=True)
class LocalTensor:
    """The location of a tensor that exists only inside a function."""

    call_indices: tuple[int, ...]
    """The index of the call among the graph's nodes, then among each enclosing function's."""
    name: str


def get_function_key(proto: onnx.NodeProto | onnx.FunctionProto) -> FunctionKey:
    """Return the key under which a node finds the function that it calls."""
    name = proto.op_type if isinstance(proto, onnx.NodeProto) else proto.name
    return "" if proto.domain == "ai.onnx" else proto.domain, name, proto.overload


class Inliner:
    """Computes ``nodes`` and ``local_tensors``, and leaves the model unchanged.

    A node or tensor ``t`` inside the call ``c`` is named ``c/t``.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._functions = {get_function_key(each): each for each in model.functions}
        if len(self._functions) < len(model.functions):
            [(key, _)] = Counter(map(get_function_key, model.functions)).most_common(1)
            raise JaxrefError(f"the function {key[1]} is defined twice")
        self._validate_size(graph)
        self._used_names = {each.name for each in (*graph.input, *graph.initializer, *graph.output)}
        self._used_names.update(name for node in graph.node for name in (*node.input, *node.output))
        self.local_tensors: dict[str, LocalTensor] = {}
        inlined = self._inline_nodes(
            graph.node, _get_node_names(graph.node), schemas.get_opset(model), ()
        )
        self.nodes = _sort_topologically(list(inlined))

    def _validate_size(self, graph: onnx.GraphProto) -> None:
        callees = {key: list(map(get_function_key, x.node)) for key, x in self._functions.items()}
        sizes: dict[FunctionKey, int] = {}
        depths: dict[FunctionKey, int] = {}
        try:
            for key in TopologicalSorter(callees).static_order():
                sizes[key] = min(sum(sizes[x] for x in callees.get(key, ())) + 1, MAX_NODES + 1)
                depths[key] = max((depths[x] + 1 for x in callees.get(key, ())), default=0)
        except CycleError as error:
            raise JaxrefError(f"the function {error.args[1][0][1]} calls itself") from None
        node_count = sum(sizes.get(get_function_key(node), 1) for node in graph.node)
        if node_count > MAX_NODES or max(depths.values(), default=0) > MAX_FUNCTION_DEPTH:
            raise UnsupportedError(
                f"the model exceeds the limit of {MAX_NODES:,} nodes or {MAX_FUNCTION_DEPTH}"
                " nested functions"
            )

    def _inline_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        node_names: Sequence[str],
        opset: int | None,
        call_indices: tuple[int, ...],
    ) -> Iterator[InlinedNode]:
        for index, (proto, name) in enumerate(zip(nodes, node_names, strict=True)):
            node = InlinedNode(proto, name, opset)
            if (function := self._functions.get(get_function_key(proto))) is None:
                yield node
            else:
                yield from self._inline_call(node, function, (*call_indices, index))

    def _inline_call(
        self, call: InlinedNode, function: onnx.FunctionProto, call_indices: tuple[int, ...]
    ) -> Iterator[InlinedNode]:
        _validate_call(call, function)
        # An input that the call omits is absent wherever the body reads it.
        names = dict.fromkeys(["", *function.input], "")
        names.update(zip(function.input, call.proto.input, strict=False))
        pairs = zip(function.output, call.proto.output, strict=False)
        outputs = [(formal, actual) for formal, actual in pairs if actual]
        for formal, actual in outputs:
            names.setdefault(formal, actual)
        for name in (name for node in function.node for name in node.output):
            if name not in names:
                names[name] = self._reserve_name(f"{call.name}/{name}")
                self.local_tensors[names[name]] = LocalTensor(call_indices, name)
        attributes = {x.name: x for x in (*function.attribute_proto, *call.proto.attribute)}
        body = [_instantiate_node(node, names, attributes) for node in function.node]
        node_names = [f"{call.name}/{name}" for name in _get_node_names(function.node)]
        opset = schemas.get_opset(function) or call.opset
        yield from self._inline_nodes(body, node_names, opset, call_indices)
        for formal, actual in outputs:
            if names[formal] != actual:
                copy = helper.make_node("Identity", [names[formal]], [actual])
                yield InlinedNode(copy, actual, opset)

    def _reserve_name(self, name: str) -> str:
        while name in self._used_names:
            name += "'"
        self._used_names.add(name)
        return name


def _get_node_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Name each node by its ``name`` field if that is unique, or else by its first output."""
    counts = Counter(node.name for node in nodes)
    return [
        node.name if node.name and counts[node.name] == 1 else next(filter(None, node.output), "")
        for node in nodes
    ]


def _validate_call(call: InlinedNode, function: onnx.FunctionProto) -> None:
    prefix = f"op {call.name} ({function.name})"
    for role, actual, formal in (
        ("inputs", call.proto.input, function.input),
        ("outputs", call.proto.output, function.output),
    ):
        if any(actual[len(formal) :]):
            raise JaxrefError(f"{prefix}: got {len(actual)} {role}, expected {len(formal)}")
    declared = {*function.attribute, *(each.name for each in function.attribute_proto)}
    declared.update(each.ref_attr_name for node in function.node for each in node.attribute)
    if unknown := [each.name for each in call.proto.attribute if each.name not in declared]:
        raise JaxrefError(f"{prefix}: the function has no attribute {unknown[0]!r}")
    defined = {"", *function.input, *(name for node in function.node for name in node.output)}
    used = [*function.output, *(name for node in function.node for name in node.input)]
    if undefined := [name for name in used if name not in defined]:
        raise JaxrefError(f"{prefix}: the function uses {undefined[0]!r}, but does not define it")


def _instantiate_node(
    node: onnx.NodeProto, names: Mapping[str, str], attributes: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """Return a node of a function's body with one call's tensor names and attribute values."""
    result = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload,
        input=[names[name] for name in node.input],
        output=[names[name] for name in node.output],
    )
    for attribute in node.attribute:
        value = attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if value is not None:
            result.attribute.append(value)
            result.attribute[-1].name = attribute.name
    return result


def _sort_topologically(nodes: Sequence[InlinedNode]) -> list[InlinedNode]:
    """Move each node before its first consumer, and otherwise keep the order."""
    producers = {x: index for index, node in enumerate(nodes) for x in node.proto.output if x}
    visited: set[int] = set()
    ordered: dict[int, InlinedNode] = {}
    stack = list(reversed(range(len(nodes))))
    while stack:
        index = stack[-1]
        node = nodes[index]
        if index in visited:
            ordered.setdefault(stack.pop(), node)
            continue
        visited.add(index)
        for name in reversed(node.proto.input):
            if name not in producers or producers[name] in ordered:
                continue
            if producers[name] in visited:
                raise JaxrefError(
                    f"op {node.name} ({node.proto.op_type}): input {name!r} depends on this op:"
                    " the graph has a cycle"
                )
            stack.append(producers[name])
    return list(ordered.values())
