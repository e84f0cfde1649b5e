"""The axes along which a graph splits into parts, from each operator's ``axis_mapping``."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.graph.inference import infer_result_types
from jaxref.graph.structure import Graph, Node
from jaxref.ops.core.axis_mapping import CallSpec, SplitAxis
from jaxref.tensors import TensorSpec


@dataclass(frozen=True)
class Partition:
    """One axis, followed through a graph."""

    axes: Mapping[str, int]
    """The axis on which each tensor is split. Every part reads the other tensors whole."""
    node_splits: Mapping[str, SplitAxis]
    """How each node that reads or computes a split tensor is split, by its first result."""


def list_split_axes(graph: Graph, node: Node) -> list[SplitAxis]:
    """Return the ways in which a node's operator can be split."""
    call = CallSpec(node.arguments(graph.tensors), graph.tensors[node.outputs[0]].shape)
    return list(node.operator.axis_mapping(call))


def find_partition(
    graph: Graph,
    nodes: Sequence[Node],
    name: str,
    axis: int,
    can_merge: Callable[[SplitAxis], bool] | None = None,
) -> Partition | None:
    """Follow one axis of a tensor through ``nodes``, or return None if one of them mixes along it.

    The axis ends at a node that reduces it, if ``can_merge`` accepts that node's split.
    """
    adjacent: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for tensor in {*node.reads, *node.outputs}:
            adjacent[tensor].append(node)
    found: dict[str, int | None] = {name: axis}
    node_splits: dict[str, SplitAxis] = {}
    pending = [name]
    while pending:
        reached = pending.pop()
        for node in (x for x in adjacent[reached] if x.outputs[0] not in node_splits):
            for split, pairs in _pair_axes(graph, node, can_merge):
                if (reached, found[reached]) in pairs:
                    node_splits[node.outputs[0]] = split
                    break
            else:
                return None
            for tensor, along in pairs:
                if tensor not in found and along is not None:
                    pending.append(tensor)
                if found.setdefault(tensor, along) != along:
                    return None
    return Partition({x: along for x, along in found.items() if along is not None}, node_splits)


def get_offset_name(result_name: str) -> str:
    """Return the name of the tile graph's input that is a node's ``offset_operand``."""
    return f"tile offset of {result_name}"


def create_tile_graph(
    graph: Graph, partition: Partition, length: int, unit_count: int
) -> Graph | None:
    """Return the graph of ``length`` of ``unit_count`` equal parts of each split axis.

    Each ``offset_operand`` becomes an input. The result is None if an operator rejects its shapes.
    """
    tensors, inputs, nodes = dict(graph.tensors), dict.fromkeys(graph.inputs), []
    for name, axis in partition.axes.items():
        shape = list(tensors[name].shape)
        shape[axis] = shape[axis] // unit_count * length
        tensors[name] = replace(tensors[name], shape=tuple(shape))
    for node in graph.nodes:
        if (split := partition.node_splits.get(node.outputs[0])) is not None:
            shapes = [tensors[name].shape for name in node.outputs]
            operands, attributes = dict(node.inputs), dict(node.attributes)
            if split.shape_attribute:
                attributes[split.shape_attribute] = shapes[0]
            if split.offset_operand:
                operands[split.offset_operand] = offset_name = get_offset_name(node.outputs[0])
                tensors[offset_name] = TensorSpec(offset_name, (), np.dtype(np.int64))
                inputs[offset_name] = None
                attributes.pop(split.offset_operand, None)
            node = replace(node, inputs=operands, attributes=attributes)
            try:
                results = infer_result_types(node.operator, node.operands(tensors), attributes)
            except JaxrefError:
                return None
            if [result.shape for result in results] != shapes:
                return None
        nodes.append(node)
    return replace(graph, inputs=tuple(inputs), tensors=tensors, nodes=tuple(nodes))


def _pair_axes(
    graph: Graph, node: Node, can_merge: Callable[[SplitAxis], bool] | None
) -> Iterator[tuple[SplitAxis, list[tuple[str, int | None]]]]:
    """Yield each usable split of a node, and each of its tensors with the axis that is split."""
    shape, offset_name = graph.tensors[node.outputs[0]].shape, get_offset_name(node.outputs[0])
    for split in list_split_axes(graph, node):
        if split.result_axis is None:
            is_usable = can_merge is not None and can_merge(split) and not split.offset_operand
        else:
            # An offset is added on the host, so the operand must not be one of the user's tensors.
            has_fixed_offset = node.inputs.get(split.offset_operand or "") in (None, offset_name)
            is_usable = shape[split.result_axis] > 1 and has_fixed_offset
        if not is_usable:
            continue
        pairs: list[tuple[str, int | None]] = [(name, split.result_axis) for name in node.outputs]
        for operand in node.inputs:
            axis = split.operand_axes.get(operand)
            pairs += [(name, axis) for name in node.list_tensors(operand)]
        yield split, pairs
