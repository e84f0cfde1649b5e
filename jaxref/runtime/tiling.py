"""Splitting a large sample into equal tiles, which then run as the samples of a batch do.

A tile's temporaries stay in cache and are reused. A whole sample's take gigabytes of new pages.
Where no tile length divides an extent, the last tile overlaps the one before it, so that one
program runs them all, and the overlap is dropped from its results.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.graph import Graph, Node
from jaxref.graph.axis_analysis import Partition, create_tile_graph, find_partition, get_offset_name
from jaxref.ops.core.axis_mapping import SplitAxis
from jaxref.ops.core.settings import isolate_settings
from jaxref.runtime.batch import Batch
from jaxref.runtime.policy import choose_tile_length, get_tile_size, get_weighted_size, should_tile
from jaxref.tensors.lazy import Box


@dataclass(frozen=True)
class Split:
    """A partition of ``graph`` into tiles of ``length`` units.

    Each split axis consists of ``unit_count`` units. Across a reshape, their extents differ.
    """

    graph: Graph
    partition: Partition
    unit_count: int
    length: int

    @property
    def count(self) -> int:
        """The number of tiles, including a partial one."""
        return -(-self.unit_count // self.length)

    @property
    def overlap(self) -> int:
        """The number of units that the last tile lacks."""
        return -self.unit_count % self.length

    def get_unit_extent(self, name: str) -> int:
        """Return the number of indices in one unit of the split tensor ``name``."""
        return self.graph.tensors[name].shape[self.partition.axes[name]] // self.unit_count


@dataclass(frozen=True)
class Tiling:
    """The graph of one tile, and the nested splits that produce it. Only the last may overlap."""

    graph: Graph
    splits: tuple[Split, ...] = ()

    @functools.cached_property
    def count(self) -> int:
        """The number of tiles in a sample."""
        return math.prod(split.count for split in self.splits)

    def is_split(self, name: str) -> bool:
        """Tell whether the tiles hold different elements of a tensor."""
        return any(name in split.partition.axes for split in self.splits)

    def get_starts(self, name: str, first_units: Sequence[Any]) -> list[Any]:
        """Return the index in a tensor of the tile that starts at ``first_units`` of the splits."""
        starts = [0] * self.graph.tensors[name].rank
        for split, unit in zip(self.splits, first_units, strict=True):
            if name in split.partition.axes:
                starts[split.partition.axes[name]] += unit * split.get_unit_extent(name)
        return starts

    def get_offsets(self, first_units: Sequence[Any]) -> dict[str, Any]:
        """Return the values of the offset inputs, for the tile that starts at ``first_units``."""
        offsets: dict[str, Any] = {}
        for split, unit in zip(self.splits, first_units, strict=True):
            for name, node_split in split.partition.node_splits.items():
                if operand := node_split.offset_operand:
                    initial = split.graph.producers[name].attributes.get(operand, 0)
                    key = get_offset_name(name)
                    offsets[key] = offsets.get(key, initial) + unit * split.get_unit_extent(name)
        return offsets

    def has_overlap(self, tile_index: int) -> bool:
        """Tell whether a tile, counted over a batch, repeats elements of the one before it."""
        return any(x.overlap and (tile_index + 1) % x.count == 0 for x in self.splits[-1:])

    def drop_overlap(self, name: str, values: Any) -> Any:
        """Slice an array that broadcasts to an overlapping tile of ``name`` to its new elements."""
        split = self.splits[-1]
        if name not in split.partition.axes:
            return values
        from_end = self.graph.tensors[name].rank - split.partition.axes[name]
        if values.ndim <= from_end or values.shape[-from_end] == 1:
            return values
        new_indices = slice(split.overlap * split.get_unit_extent(name), None)
        return values[(..., new_indices, *[slice(None)] * (from_end - 1))]

    def get_box(self, name: str, tile_index: int, *, with_overlap: bool = False) -> Box:
        """Return the slices of a tile in the whole tensor."""
        full_starts = self.get_starts(name, self._get_first_units(tile_index, True))
        starts = self.get_starts(name, self._get_first_units(tile_index, with_overlap))
        extents = zip(starts, full_starts, self.graph.tensors[name].shape, strict=True)
        return tuple(slice(start, full_start + extent) for start, full_start, extent in extents)

    def split_batch(self, batch: Batch, get_tensor_name: Callable[[str], str] = str) -> Batch:
        """Return every sample's tiles as one batch. ``get_tensor_name`` maps keys to names."""
        if not self.splits:
            return batch
        offsets = {key: np.int64(x) for key, x in self.get_offsets([0] * len(self.splits)).items()}
        stacked = batch.stacked.union(
            offsets, (key for key in batch.arrays if self.is_split(get_tensor_name(key)))
        )

        # A sample in a raw file is decoded once, not once a tile.
        @functools.lru_cache(maxsize=2 * len(stacked))
        def read_sample(key: str, sample: int) -> Any:
            return batch.get_device_rows(key, sample, sample + 1)[0, ...]

        def read(key: str, index: int) -> Any:
            sample, tile_index = divmod(index, self.count)
            if key in offsets:
                offset = self.get_offsets(self._get_first_units(tile_index, True))[key]
                return np.array(offset, np.int64)
            box = self.get_box(get_tensor_name(key), tile_index, with_overlap=True)
            return read_sample(key, sample)[(*box, ...)]

        arrays: Mapping[str, Any] = {**batch.arrays, **offsets}
        return _TileBatch(arrays, stacked, len(batch) * self.count, read=read)

    def _get_first_units(self, tile_index: int, with_overlap: bool) -> list[int]:
        first_units: list[int] = []
        for split in reversed(self.splits):
            tile_index, part = divmod(tile_index, split.count)
            shift = split.overlap if with_overlap and part == split.count - 1 else 0
            first_units.insert(0, part * split.length - shift)
        return first_units


@dataclass(frozen=True)
class _TileBatch(Batch):
    read: Callable[[str, int], Any] = field(kw_only=True)

    def get_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self.stacked:
            return super().get_rows(name, start, stop)
        return np.asarray(self.get_device_rows(name, start, stop))

    def get_device_rows(self, name: str, start: int, stop: int) -> Any:
        if name not in self.stacked:
            return super().get_device_rows(name, start, stop)
        with isolate_settings():
            tiles = [self.read(name, index) for index in range(start, min(stop, len(self)))]
            return (
                tiles[0][None] if len(tiles) == 1 else tiles[0].__array_namespace__().stack(tiles)
            )


@dataclass(frozen=True)
class TilingRequest:
    """The part of a graph that a job computes."""

    output_names: Sequence[str]
    precise: bool
    """Whether floats are computed in float64."""
    known_names: Collection[str] = ()
    """The computed tensors whose values the job is given."""
    resident_names: Collection[str] = ()
    """The computed tensors that stay on the device, as constants do."""

    def list_roots(self, graph: Graph) -> list[str]:
        """Return ``output_names``, and the tensors of the graph's requirements."""
        return [*self.output_names, *(rule.tensor for rule in graph.requirements)]


def plan_tiling(
    graph: Graph, request: TilingRequest, can_merge: Callable[[SplitAxis], bool] | None = None
) -> Tiling:
    """Split until a tile is small, or no axis remains.

    Without ``can_merge`` the tiles are independent, and each has its own part of every output.
    """
    tiling = Tiling(graph)
    if not should_tile(graph, request.precise):
        return tiling
    while split := next(_find_splits(tiling, request, can_merge), None):
        tile_graph = create_tile_graph(split.graph, split.partition, split.length, split.unit_count)
        if tile_graph is None:
            break
        tiling = Tiling(tile_graph, (*tiling.splits, split))
        if split.overlap:
            break
    return tiling


def _find_splits(
    tiling: Tiling, request: TilingRequest, can_merge: Callable[[SplitAxis], bool] | None
) -> Iterator[Split]:
    """Yield the further splits that bring a tile's largest tensor down to the target size."""
    graph = tiling.graph
    nodes = graph.list_required_nodes(request.list_roots(graph), request.known_names)
    names = (name for node in nodes for name in (*node.reads, *node.outputs))
    sizes = {name: get_weighted_size(graph.tensors[name], request.precise) for name in names}
    # Merging saves only temporaries, and an input needs none unless it is widened to float64.
    counts_inputs = can_merge is None or request.precise
    candidates = [name for name in sizes if counts_inputs or name in graph.producers]
    if not candidates:
        return
    largest = max(candidates, key=sizes.__getitem__)
    for axis in range(graph.tensors[largest].rank):
        if (partition := find_partition(graph, nodes, largest, axis, can_merge)) is None:
            continue
        axes = partition.axes
        if (
            # Constants stay on the device, so they are never split.
            any(name in graph.constants or name in request.resident_names for name in axes)
            or not any(name in graph.inputs or name in request.known_names for name in axes)
            or (can_merge is None and not axes.keys() >= set(request.output_names))
            or not _merges_once(nodes, [*(x.partition for x in tiling.splits), partition], request)
        ):
            continue
        # An unsplit tensor is read, or even computed, again for every tile.
        target_size = max([get_tile_size(), *(x for name, x in sizes.items() if name not in axes)])
        unit_count = math.gcd(*(graph.tensors[name].shape[x] for name, x in axes.items()))
        if unit_count > 1 and sizes[largest] >= 2 * target_size:
            length = choose_tile_length(unit_count, unit_count * target_size // sizes[largest])
            yield Split(graph, partition, unit_count, length)


def _merges_once(
    nodes: Sequence[Node], partitions: Sequence[Partition], request: TilingRequest
) -> bool:
    """Tell whether one pass over the tiles suffices: no split node waits for a merged tensor."""
    waiting: set[str] = set()
    for node in nodes:
        name = node.outputs[0]
        splits = [x.node_splits[name] for x in partitions if name in x.node_splits]
        merges = {split.merge for split in splits if split.result_axis is None}
        reads_merged = not waiting.isdisjoint(node.reads)
        if len(merges) > 1 or (splits and reads_merged):
            return False
        if merges or reads_merged:
            waiting.update(x for x in node.outputs if x not in request.known_names)
    return True
