"""``Executor``: how a job is compiled (whole, by node or by tile), and on which devices it runs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, TypeVar

import jax
import numpy as np

from jaxref.graph import Graph
from jaxref.ops.core.settings import isolate_settings
from jaxref.passes.packing import defer_constant_nodes, list_computed_weights, pack_weights
from jaxref.runtime import policy
from jaxref.runtime.batch import Batch
from jaxref.runtime.devices import BYTES_PER_ELEMENT, require_memory
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.runtime.program import Program
from jaxref.runtime.tile_loop import plan_tile_loop
from jaxref.runtime.tiling import Tiling, TilingRequest, plan_tiling

T = TypeVar("T")

Results = tuple[dict[str, Any], Any]
"""A tree of arrays for each output tensor, which broadcast to its shape, and any other tree."""


@dataclass(frozen=True, eq=False)
class Job:
    """A function of one sample, for an ``Executor`` to compile."""

    compute_sample: Callable[[Graph, dict[str, Any], NodeCompiler | None], Results]
    """Takes the executor's graph or a tile's, and the values of its inputs and resident constants.

    If it also gets a ``NodeCompiler``, it is not compiled itself and should call that for each
    node. It must then read each of the graph's constants only when a node needs it.
    """
    key: Any = None
    """Plain data that, with the graph, determines the function. It lets later processes skip
    tracing."""


@dataclass(frozen=True)
class Chunk:
    """A job's ``Results`` for some parts of a batch. A part is a sample, or a tile of one.

    Every array has a leading axis with one row for each part.
    """

    tensors: dict[str, Any]
    extras: Any
    parts: slice
    """Selects the chunk's rows in an array that has a row for each part of the batch."""
    _read_rows: Callable[[str, slice], np.ndarray]
    _tiling: Tiling

    @property
    def completed_sample_count(self) -> int:
        """The number of samples that are complete after this chunk."""
        return self.parts.stop // self._tiling.count

    def read_input(self, key: str) -> np.ndarray:
        """Return the chunk's rows of the array that the batch holds under ``key``."""
        return self._read_rows(key, self.parts)

    def get_sample_index(self, row: int) -> int:
        """Return the index of the sample that ``row`` is a part of."""
        return (self.parts.start + row) // self._tiling.count

    def get_element_index(self, name: str, row: int, index: Sequence[int]) -> tuple[int, ...]:
        """Convert an ``index`` into a row of the tensor ``name`` to an index into its sample."""
        box = self._get_box(name, row)
        return tuple(x + span.start for x, span in zip(index, box, strict=True))

    def store(
        self, name: str, values: np.ndarray, samples: np.ndarray, mask: np.ndarray | None = None
    ) -> None:
        """Copy the rows of ``values``, or those in ``mask``, into the whole tensors ``samples``."""
        if mask is None and self._tiling.count == 1:
            samples[self.parts] = values
            return
        for row in range(len(values)) if mask is None else np.flatnonzero(mask).tolist():
            samples[(self.get_sample_index(row), *self._get_box(name, row))] = values[row]

    def _get_box(self, name: str, row: int) -> tuple[slice, ...]:
        return self._tiling.get_box(name, (self.parts.start + row) % self._tiling.count)


class Executor:
    """Runs jobs that compute the tensors ``output_names`` of a graph, and its requirements.

    ``precise`` says that the jobs compute floats in float64. Batches hold the inputs and the
    computed tensors ``known_names``, under keys that ``get_tensor_name`` maps to names. With
    ``whole``, a job is one program for a whole sample, however large that is. Executors of one
    graph may share the ``compiler`` with which they run by node.
    """

    def __init__(
        self,
        graph: Graph,
        output_names: Sequence[str],
        purpose: policy.Purpose,
        *,
        precise: bool = False,
        known_names: Collection[str] = (),
        get_tensor_name: Callable[[str], str] = str,
        whole: bool = False,
        compiler: NodeCompiler | None = None,
    ) -> None:
        self._roots = [*output_names, *(rule.tensor for rule in graph.requirements)]
        self._purpose, self._known_names = purpose, known_names
        self._get_tensor_name = get_tensor_name
        nodes = graph.list_required_nodes(self._roots, known_names)
        is_oversized = policy.exceeds_weight_budget(graph, nodes)
        graph = pack_weights(graph, nodes, on_host=not is_oversized)
        self.loads_on_demand = is_oversized and not whole
        """Whether each constant is on the device only while a node that reads it runs."""
        by_node = self.loads_on_demand or (not whole and policy.runs_by_node(graph, purpose))
        self.graph = defer_constant_nodes(graph) if by_node else graph
        """The graph of a whole sample, with its weights packed."""
        self._node_compiler = (compiler or NodeCompiler(purpose, True)) if by_node else None
        # Node by node, the float64 temporaries of only one node exist at a time.
        self._precise = precise and not by_node
        self.prepared_names = self._list_prepared_names()
        """The tensors that depend on large constants alone, which ``prepare`` computes once."""
        request = TilingRequest(output_names, self._precise, known_names, self.prepared_names)
        self._tiling = Tiling(self.graph) if whole else plan_tiling(self.graph, request)
        tile_graph = self._tiling.graph
        self.tile_loop = None
        """The loop with which a program tiles reduced axes, within each part of a sample."""
        if not (whole or by_node):
            self.tile_loop = plan_tile_loop(tile_graph, request, keeps_order=purpose == "replay")
        if purpose == "replay":
            self._quick = policy.should_compile_quickly(graph, nodes, purpose)
        else:
            self._quick = policy.should_compile_quickly(tile_graph, tile_graph.nodes, purpose)
        self._prepared: dict[str, Any] = {x: graph.tensors[x] for x in self.prepared_names}
        self._programs: dict[Job, Program] = {}

    @property
    def parts_per_sample(self) -> int:
        """The number of rows that chunks have for each sample. A sample's rows are consecutive."""
        return self._tiling.count

    @property
    def largest_size(self) -> int:
        """The number of elements of the largest result of any node, in one part of a sample."""
        graph = self._tiling.graph
        nodes = graph.list_required_nodes(self._roots, self._known_names)
        return max((graph.tensors[x].size for node in nodes for x in node.outputs), default=0)

    def prepare(self, job: Job) -> Results:
        """Run a job that computes ``prepared_names``, which stay resident for the other jobs."""
        program = self._create_program(job, self._select_resident(self.prepared_names, {}), True)
        [results] = program.stream(Batch(), lambda _parts, results: results)
        self._prepared, extras = jax.tree.map(lambda x: x[0, ...], results)
        return self._prepared, extras

    def stream(
        self,
        job: Job,
        batch: Batch,
        consume: Callable[[Chunk], T],
        *,
        distributed: bool = False,
        select: Callable[[Results], Results] | None = None,
    ) -> Iterator[T]:
        """Yield ``consume(chunk)`` for each chunk of a batch, in order.

        ``consume`` runs in worker threads, and only a few chunks are in memory at a time.
        ``distributed`` says that all the processes of ``jax.distributed`` make this call, so that
        they can share a batch of several samples. ``select`` may drop the results that need not be
        copied from an accelerator to the host. It is skipped for a tile that overlaps another,
        since the extras of such a tile cover the overlap too.
        """
        if job not in self._programs:
            resident = self._select_resident(self._roots, self._prepared)
            self._programs[job] = self._create_program(job, resident)
        tiles = self._tiling.split_batch(batch, self._get_tensor_name)

        def consume_parts(parts: slice, results: Results) -> list[T]:
            return list(map(consume, self._create_chunks(tiles, parts, results)))

        def select_results(parts: slice, results: Results) -> Results:
            return results if select is None or self._list_overlapping(parts) else select(results)

        is_shared = distributed and bool(batch.stacked)
        return chain.from_iterable(
            self._programs[job].stream(tiles, consume_parts, is_shared, select_results)
        )

    def collect(self, job: Job, sample: Batch, names: Collection[str]) -> Results:
        """Return the whole tensors ``names`` of one sample, and the extras of its last chunk.

        Every array has a leading axis, of extent 1 in the tensors.
        """
        tensors: dict[str, Any] = {}
        for chunk in self.stream(job, sample, lambda chunk: chunk):
            if self.parts_per_sample == 1:
                return {name: chunk.tensors[name] for name in names}, chunk.extras
            for name, tree in ((name, chunk.tensors[name]) for name in names):
                if name not in tensors:
                    tensors[name] = self._allocate_sample(name, tree)
                jax.tree.map(partial(chunk.store, name), tree, tensors[name])
        return tensors, chunk.extras

    def compile(self, job: Job, *, preparing: bool = False) -> jax.stages.Compiled:
        """Return the executable for one sample, or for ``prepare``, with no data on the device."""
        if preparing:
            inputs, resident = {}, self._select_resident(self.prepared_names, {})
        else:
            inputs = {name: self._tiling.graph.tensors[name] for name in self._tiling.graph.inputs}
            resident = self._select_resident(self._roots, self._prepared)
        return self._create_program(job, resident, preparing).compile(inputs, frozenset())

    def trace(self, function: Callable[[Graph, dict[str, Any]], Any], keys: Iterable[str]) -> None:
        """Call ``function`` on the whole graph, with tracers for ``keys`` and large constants."""
        graph = self.graph
        specs = {key: graph.tensors[self._get_tensor_name(key)] for key in keys}
        specs |= {x: graph.tensors[x] for x in policy.list_large_constants(graph, graph.constants)}
        abstract = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in specs.items()}
        with isolate_settings():
            jax.eval_shape(partial(function, graph), abstract)

    def _list_overlapping(self, parts: slice) -> list[int]:
        return list(filter(self._tiling.has_overlap, range(parts.start, parts.stop)))

    def _create_chunks(self, tiles: Batch, parts: slice, results: Results) -> Iterator[Chunk]:
        """Yield the results of ``parts``. An overlapping tile is a chunk of its own, trimmed."""
        tiling, overlapping = self._tiling, self._list_overlapping(parts)

        def read_rows(key: str, selected: slice) -> np.ndarray:
            rows = tiles.get_rows(key, selected.start, selected.stop)
            if selected.start in overlapping:
                return tiling.drop_overlap(self._get_tensor_name(key), rows)
            return rows

        ends = {parts.start, parts.stop, *overlapping, *(index + 1 for index in overlapping)}
        for start, stop in pairwise(sorted(ends)):
            rows = slice(start - parts.start, stop - parts.start)
            tensors, extras = jax.tree.map(itemgetter(rows), results) if overlapping else results
            if start in overlapping:
                tensors = {
                    name: jax.tree.map(partial(tiling.drop_overlap, name), tree)
                    for name, tree in tensors.items()
                }
            yield Chunk(tensors, extras, slice(start, stop), read_rows, tiling)

    def _list_prepared_names(self) -> list[str]:
        # Bounds and replays depend on the rounding errors of these tensors too.
        if self._purpose != "values" or self.loads_on_demand:
            return []
        nodes = self.graph.list_required_nodes(self._roots, self._known_names)
        return list_computed_weights(self.graph, nodes)

    def _select_resident(self, roots: Sequence[str], prepared: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arrays that stay on the device for a program that computes ``roots``."""
        if self.loads_on_demand:
            return {}
        graph = self.graph
        nodes = graph.list_required_nodes(
            (name for name in roots if name not in prepared), {*self._known_names, *prepared}
        )
        names = [*roots, *(name for node in nodes for name in node.reads)]
        constants = {x: graph.constants[x] for x in policy.list_large_constants(graph, names)}
        return constants | {name: prepared[name] for name in names if name in prepared}

    def _create_program(
        self, job: Job, resident: Mapping[str, Any], preparing: bool = False
    ) -> Program:
        graph, compiler = self._tiling.graph, self._node_compiler
        loop = None if preparing else self.tile_loop
        sample_bytes = None if compiler is None else BYTES_PER_ELEMENT * self.largest_size

        def compute_graph(graph: Graph, values: dict[str, Any]) -> Results:
            return job.compute_sample(graph, values, compiler)

        def compute_sample(values: dict[str, Any]) -> Results:
            if loop is None:
                return compute_graph(graph, values)
            return loop.run(compute_graph, values, self._get_tensor_name)

        graph_data = graph.as_data(), loop and loop.tiling.graph.as_data()
        return Program(
            compute_sample,
            resident,
            devices=jax.local_devices(),
            chunk_length=policy.get_chunk_length(graph, self._precise),
            quick=self._quick,
            key=None if job.key is None or compiler else (job.key, graph_data),
            uncompiled_sample_bytes=sample_bytes,
            sequential=self.loads_on_demand,
        )

    def _allocate_sample(self, name: str, tiles: Any) -> Any:
        """Return a tree like ``tiles``, with an uninitialized whole tensor for each array."""
        spec = self.graph.tensors[name]
        require_memory(BYTES_PER_ELEMENT * spec.size, f"the elementwise results of {name} need")
        return jax.tree.map(lambda tile: np.empty((1, *spec.shape), tile.dtype), tiles)
