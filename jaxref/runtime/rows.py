"""Running the rows of a model's own batch axis as samples, where they are proved independent."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxref.cache import make_key
from jaxref.errors import JaxrefError
from jaxref.graph import Graph, Node
from jaxref.graph.axis_analysis import Partition, find_partition
from jaxref.ops.core.settings import isolate_settings
from jaxref.runtime.batch import Batch
from jaxref.runtime.devices import DeviceArray
from jaxref.runtime.policy import get_chunk_length
from jaxref.tensors import TensorSpec
from jaxref.tensors.conversion import are_bitwise_equal


@dataclass(frozen=True)
class RowSplit:
    """The graph for a batch axis of extent 1, which computes any row of a longer batch."""

    graph: Graph
    axes: Mapping[str, int]
    """The batch axis of each tensor that has one. A row may span several of its indices."""
    shared_names: frozenset[str]
    """The other tensors, except those whose values depend on the number of rows."""

    def count_rows(self, name: str, shape: tuple[int, ...]) -> int:
        """Return the number of rows in the tensor ``name`` if it has ``shape``."""
        axis = self.axes[name]
        return shape[axis] // self.graph.tensors[name].shape[axis]

    def get_whole_spec(self, name: str, row_count: int) -> TensorSpec:
        """Return the spec of the tensor ``name`` in a batch of ``row_count`` rows."""
        spec, axis = self.graph.tensors[name], self.axes.get(name)
        return replace(spec, shape=_scale_extent(spec.shape, axis, row_count))

    def split_batch(
        self, whole: Batch, row_count: int, get_tensor_name: Callable[[str], str] = str
    ) -> Batch:
        """Return the rows of the single sample ``whole`` as samples.

        An array without a batch axis is shared if it is an input, and repeated otherwise.
        """
        stacked: dict[str, Any] = {}
        for key, array in whole.arrays.items():
            if (name := get_tensor_name(key)) in self.axes:
                stacked[key] = split_array(array, self.axes[name], row_count)
            elif key != name:
                stacked[key] = np.broadcast_to(array, (row_count, *array.shape))
        return Batch({**whole.arrays, **stacked}, frozenset(stacked), row_count)

    def merge_batch(self, rows: Batch, get_tensor_name: Callable[[str], str] = str) -> Batch | None:
        """Invert ``split_batch``, or return None if other inputs than its own are stacked."""
        arrays = {}
        for key in rows.arrays:
            name = get_tensor_name(key)
            if (key in rows.stacked) != (name in self.axes or key != name):
                return None
            values = rows.get_rows(key, 0, len(rows) if name in self.axes else 1)
            arrays[key] = self.merge_rows(name, values) if name in self.axes else values[0, ...]
        return Batch(arrays)

    def merge_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the whole tensor ``name``, from its rows along an extra leading axis."""
        shape = _scale_extent(rows.shape[1:], self.axes[name], len(rows))
        return np.moveaxis(rows, 0, self.axes[name]).reshape(shape)


class RowSplitter:
    """Finds the ``RowSplit`` of each graph that ``specialize_graph`` returns for some inputs.

    ``batch_input_names`` are the inputs whose leading dimension is symbolic.
    """

    def __init__(
        self,
        specialize_graph: Callable[[Mapping[str, Any]], Graph],
        batch_input_names: Collection[str],
    ) -> None:
        self._specialize_graph, self._batch_input_names = specialize_graph, batch_input_names
        self._splits: WeakKeyDictionary[Graph, RowSplit | None] = WeakKeyDictionary()
        self._sized_graphs: dict[tuple[Graph, bool], dict[float, Graph]] = {}

    def find_split(
        self, graph: Graph, batch: Batch, expects_more: bool = False
    ) -> tuple[RowSplit, int] | None:
        """Return the split of ``graph`` and its number of rows, or None if it must stay whole.

        One row compiles faster whole. It is split only if a longer batch has been, or if the caller
        ``expects_more`` batches.
        """
        if not self._batch_input_names or batch.samples is not None:
            return None
        name = max(self._batch_input_names, key=lambda x: graph.tensors[x].shape[0])
        row_count = graph.tensors[name].shape[0]
        inputs = {x: batch.arrays[x] for x in graph.inputs}
        if graph not in self._splits and (row_count > 1 or (row_count and expects_more)):
            try:
                split = self._prove_split(graph, inputs, name)
            except JaxrefError:
                split = None
            self._splits[graph] = split
            if split is not None and self._splits.get(split.graph) is None:
                self._splits[split.graph] = split
        split = self._splits.get(graph)
        return None if split is None else (split, row_count)

    def limit_padding(self, graph: Graph, row_count: int, precise: bool) -> Graph:
        """Return ``graph``, or a copy with shorter chunks if large weights make them too long.

        The graph for an earlier batch is reused unless this batch is longer.
        """
        graphs = self._sized_graphs.setdefault((graph, precise), {})
        if not any(capacity >= row_count for capacity in graphs):
            min_length = get_chunk_length(replace(graph, constants={}), precise)
            limited = limit_chunk_length(graph, max(row_count, min_length), precise)
            graphs[limited.max_chunk_length or np.inf] = limited
        return graphs[min(capacity for capacity in graphs if capacity >= row_count)]

    def _prove_split(self, graph: Graph, inputs: Mapping[str, Any], name: str) -> RowSplit | None:
        """Follow the leading axis of the input ``name``, and compare with the graph of one row."""
        if (row_count := graph.tensors[name].shape[0]) == 1:
            doubled = {**inputs, **{x: np.repeat(inputs[x], 2, 0) for x in self._batch_input_names}}
            split = self._prove_split(self._specialize_graph(doubled), doubled, name)
            return split if split is not None and split.graph is graph else None
        partition = find_partition(graph, graph.nodes, name, 0)
        if partition is None or not (axes := partition.axes).keys() >= set(graph.outputs):
            return None
        first_row = {
            x: array[(*[slice(None)] * axes[x], slice(array.shape[axes[x]] // row_count))]
            for x, array in inputs.items()
            if x in axes
        }
        row_graph = self._specialize_graph({**inputs, **first_row})
        # Shape arithmetic is folded, so a constant or an attribute may depend on the row count.
        matching = {
            x for x in graph.tensors if _is_same_tensor(graph, row_graph, x, axes.get(x), row_count)
        }
        used = (x for node in graph.nodes for x in (*node.reads, *node.outputs))
        if (
            matching.issuperset([*graph.inputs, *used])
            and graph.requirements == row_graph.requirements
            and len(graph.nodes) == len(row_graph.nodes)
            and all(map(partial(_is_same_call, partition), graph.nodes, row_graph.nodes))
        ):
            return RowSplit(row_graph, axes, frozenset(matching - axes.keys()))
        return None


def limit_chunk_length(graph: Graph, sample_count: int, precise: bool) -> Graph:
    """Return ``graph``, or a copy with the shortest chunks that hold ``sample_count`` samples."""
    length = 1 << (sample_count - 1).bit_length()
    is_shorter = length < get_chunk_length(graph, precise)
    return replace(graph, max_chunk_length=length) if is_shorter else graph


def _is_same_tensor(
    graph: Graph, row_graph: Graph, name: str, axis: int | None, row_count: int
) -> bool:
    """Tell whether the type and any constant value in ``row_graph`` are those of every row."""
    spec, row_spec = graph.tensors[name], row_graph.tensors.get(name)
    if row_spec is None or (name in graph.constants) != (name in row_graph.constants):
        return False
    if (spec.shape, spec.dtype) != (_scale_extent(row_spec.shape, axis, row_count), row_spec.dtype):
        return False
    if name not in graph.constants or graph.constants[name] is row_graph.constants[name]:
        return True
    values = graph.constants[name]
    rows = [values] if axis is None else split_array(values, axis, row_count)
    return all(are_bitwise_equal(row, row_graph.constants[name]) for row in rows)


def _is_same_call(partition: Partition, node: Node, row_node: Node) -> bool:
    """Tell whether ``row_node`` computes any row of ``node``, given that their shapes match."""
    split = partition.node_splits.get(node.outputs[0])
    if split is not None and split.offset_operand:
        # The result depends on the row's index.
        return False
    resized = split and split.shape_attribute
    calls = [
        (
            x.operator,
            x.inputs,
            x.outputs,
            {k: v for k, v in x.attributes.items() if k != resized},
        )
        for x in (node, row_node)
    ]
    return make_key(calls[0]) == make_key(calls[1])


def _scale_extent(shape: tuple[int, ...], axis: int | None, factor: int) -> tuple[int, ...]:
    return tuple(extent * factor if index == axis else extent for index, extent in enumerate(shape))


def split_array(array: Any, axis: int, row_count: int) -> Any:
    """Return the ``row_count`` equal parts of ``axis`` along a new leading axis."""
    shape = (
        *array.shape[:axis],
        row_count,
        array.shape[axis] // row_count,
        *array.shape[axis + 1 :],
    )
    if not isinstance(array, DeviceArray):
        return array.__array_namespace__().moveaxis(array.reshape(shape), axis, 0)
    with isolate_settings():
        rows = array.values.__array_namespace__().moveaxis(array.values.reshape(shape), axis, 0)
    return DeviceArray(rows.shape, array.dtype, lambda box: np.asarray(rows[box]), rows)
