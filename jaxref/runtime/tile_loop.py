"""Tiling a reduced axis, as a loop inside one program that merges the tiles' partial results.

The loop traces a job on a tile's graph, and collects the results of the nodes that reduce the axis
and the sums that their error rules pass to ``ErrorContext.merge_tiles``. The job is then traced on
the whole graph, with the merged arrays in place of those. So term counts and everything downstream
are as without tiles, and dead-code elimination removes the whole tensors that nothing reads any
more. An error rule that merges nothing still reads them: it costs memory, and stays correct.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxref.graph import Graph, Node
from jaxref.graph.axis_analysis import create_tile_graph
from jaxref.ops.core import merging
from jaxref.ops.core.axis_mapping import Merge, SplitAxis
from jaxref.ops.error_bounds.model import ErrorBound, ErrorContext, apply_error_rule
from jaxref.runtime import policy
from jaxref.runtime.tiling import Tiling, TilingRequest, plan_tiling

T = TypeVar("T")

_FLAG = "underflow flag"
_CONCATENATE = "concatenate"
# ``step`` is left out: it follows from quantization parameters, not from the elements.
_ERROR_FIELDS = ("variance", "bound", "error_sign", "drift")


class _ArrayKey(NamedTuple):
    """Identifies the same array in the traces of a job on a tile and on the whole graph."""

    name: str
    """The result that the array belongs to."""
    role: str
    occurrence: int
    merge: Any


_Arrays: TypeAlias = dict[_ArrayKey, Array]


@dataclass(frozen=True)
class TileLoop:
    """The tiles of ``graph`` that one program loops over."""

    graph: Graph
    tiling: Tiling
    last_graph: Graph | None
    """The graph of the shorter last tile, if there is one."""
    merges: Mapping[str, Any]
    """For each split node, by its first result: its ``Merge`` if it reduces a split axis,
    ``_CONCATENATE`` if the job returns its results, or else None."""

    def run(
        self,
        compute: Callable[[Graph, dict[str, Any]], T],
        values: Mapping[str, Any],
        get_tensor_name: Callable[[str], str],
    ) -> T:
        """Return ``compute(self.graph, values)``, with the split nodes computed tile by tile."""

        def compute_tile(graph: Graph, first_units: Sequence[Any]) -> _Arrays:
            tiles = dict(values)
            for key, whole in values.items():
                if self.tiling.is_split(name := get_tensor_name(key)):
                    starts = self.tiling.get_starts(name, first_units)
                    tiles[key] = lax.dynamic_slice(whole, starts, graph.tensors[name].shape)
            for key, offset in self.tiling.get_offsets(first_units).items():
                tiles[key] = values.get(key, 0) + offset
            trace = _Trace(graph, self.merges, {}, is_tile=True)
            compute(trace.instrument_graph(), tiles)
            return trace.arrays

        trace = _Trace(self.graph, self.merges, self._merge_tiles(compute_tile), is_tile=False)
        return compute(trace.instrument_graph(), dict(values))

    def _merge_tiles(self, compute_tile: Callable[[Graph, Sequence[Any]], _Arrays]) -> _Arrays:
        """Merge the arrays of all full tiles, and then those of the shorter ones."""
        *outer_splits, last = self.tiling.splits
        full_count, remainder = divmod(last.unit_count, last.length)
        loops = [(self.tiling.graph, 0, full_count, last.length)]
        if self.last_graph is not None:
            loops.append((self.last_graph, full_count * last.length, 1, remainder))
        merged: _Arrays = {}
        for graph, first_unit, count, length in loops:
            # With jit, finding the shapes and building the loop share one trace.
            compute = jax.jit(functools.partial(compute_tile, graph))
            specs = compute.eval_shape([jnp.int64(0)] * len(self.tiling.splits))
            if first_unit:
                merged = {key: x for key, x in merged.items() if key in specs}
            else:
                merged = {key: self._allocate_merged(key, x.dtype) for key, x in specs.items()}
            counts = [*(split.count for split in outer_splits), count]
            lengths = [*(split.length for split in outer_splits), length]
            add_tile = functools.partial(self._add_tile, compute, counts, lengths, first_unit)
            merged, _ = lax.scan(add_tile, merged, jnp.arange(math.prod(counts), dtype=jnp.int64))
        return merged

    def _allocate_merged(self, key: _ArrayKey, dtype: Any) -> Array:
        return jnp.zeros(() if key.role == _FLAG else self.graph.tensors[key.name].shape, dtype)

    def _add_tile(
        self,
        compute: Callable[[Sequence[Any]], _Arrays],
        counts: Sequence[int],
        lengths: Sequence[int],
        first_unit: int,
        merged: _Arrays,
        index: Array,
    ) -> tuple[_Arrays, None]:
        """Merge one tile of a grid of ``counts``, whose last axis starts at ``first_unit``."""
        units = [x * n for x, n in zip(jnp.unravel_index(index, counts), lengths, strict=True)]
        units[-1] += first_unit
        parts, updated = compute(units), {}
        for key, whole in merged.items():
            part, node_name = parts[key], self.graph.producers[key.name].outputs[0]
            starts = [] if key.role == _FLAG else self.tiling.get_starts(key.name, units)
            if key.merge != _CONCATENATE:
                previous = lax.dynamic_slice(whole, starts, part.shape)
                is_first: Any = True
                is_repeated: Any = False
                for split, unit, length in zip(self.tiling.splits, units, lengths, strict=True):
                    if key.role == _FLAG or key.name not in split.partition.axes:
                        is_first &= unit == 0
                    if node_name not in split.partition.node_splits:
                        is_repeated |= unit != 0
                    elif key.merge == "mean" and key.name not in split.partition.axes:
                        part = part * length / split.unit_count
                part = jnp.where(is_first, part, merging.merge_results(previous, part, key.merge))
                part = jnp.where(is_repeated, previous, part)
            updated[key] = lax.dynamic_update_slice(whole, part, starts)
        return updated, None


@dataclass
class _Trace:
    """One trace of a job. On a tile it fills ``arrays``; on the whole graph it reads them."""

    graph: Graph
    merges: Mapping[str, Any]
    arrays: _Arrays
    is_tile: bool
    _occurrences: Counter[tuple[str, str]] = field(default_factory=Counter)

    def instrument_graph(self) -> Graph:
        """Return the graph with operators that collect partial results, or return merged ones."""
        nodes = (
            self._instrument_node(node) if node.outputs[0] in self.merges else node
            for node in self.graph.nodes
        )
        return replace(self.graph, nodes=tuple(nodes))

    def _exchange(self, name: str, role: str, x: Array, merge: Any) -> Array:
        """Collect a tile's ``x``, or return the merged array in place of the whole graph's."""
        self._occurrences[name, role] += 1
        key = _ArrayKey(name, role, self._occurrences[name, role], merge)
        is_concatenated = merge == _CONCATENATE
        if not self.is_tile and key in self.arrays:
            merged = self.arrays[key]
            return (
                merged if is_concatenated else merging.narrow_merged_result(merged, merge, x.dtype)
            )
        if self.is_tile and (role == _FLAG or x.shape == self.graph.tensors[name].shape):
            self.arrays[key] = x if is_concatenated else merging.widen_partial_result(x, merge)
        return x

    def _instrument_node(self, node: Node) -> Node:
        operator, first = node.operator, node.outputs[0]
        merge = self.merges[first]

        def exchange_results(role: str, results: Sequence[Array]) -> list[Array]:
            pairs = zip(node.outputs, results, strict=True)
            return [self._exchange(name, role, jnp.asarray(x), merge) for name, x in pairs]

        @functools.wraps(operator.function)
        def compute_results(**arguments: Any) -> Any:
            results, structure = jax.tree.flatten(operator.apply(arguments))
            if self.is_tile and merge in merging.SUMMING_MERGES:
                exchange_results(
                    "value", merging.compute_partial_sums(operator, arguments, results)
                )
                return jax.tree.unflatten(structure, results)
            return jax.tree.unflatten(structure, exchange_results("value", results))

        def bound_results(context: ErrorContext) -> Any:
            context = replace(context, function=operator.function)
            if merge != _CONCATENATE:
                return operator.error(replace(context, merge_tiles=merge_rule_array))
            errors = apply_error_rule(operator.error, context)
            return list(map(self._concatenate_error, node.outputs, errors))

        def merge_rule_array(x: Array, array_merge: Merge | None = None) -> Array:
            return self._exchange(first, "rule", x, array_merge or merge)

        def select_reference(context: ErrorContext) -> Sequence[Array]:
            assert operator.select_reference is not None
            results = operator.select_reference(replace(context, function=operator.function))
            return exchange_results("reference", results) if merge == _CONCATENATE else results

        def merge_flag(flag: Any) -> Any:
            return self._exchange(first, _FLAG, jnp.asarray(flag, bool), "max")

        changes: dict[str, Any] = {"underflow": replace(operator.underflow, merge_tiles=merge_flag)}
        if merge is not None:
            changes |= {"function": compute_results, "error": bound_results}
            changes["select_reference"] = operator.select_reference and select_reference
        return replace(node, operator=replace(operator, **changes))

    def _concatenate_error(self, name: str, error: ErrorBound | None) -> ErrorBound | None:
        if error is None:
            return None
        shape = self.graph.tensors[name].shape
        arrays: dict[str, Any] = {
            role: self._exchange(name, role, jnp.broadcast_to(x, shape), _CONCATENATE)
            for role in _ERROR_FIELDS
            if (x := getattr(error, role)) is not None
        }
        return replace(error, **arrays)


def plan_tile_loop(graph: Graph, request: TilingRequest, keeps_order: bool) -> TileLoop | None:
    """Return the loop that keeps a graph's temporaries small, or None if it would not pay.

    With ``keeps_order``, no sum that ``use_summation_order`` applies to is split.
    """

    def can_merge(split: SplitAxis) -> bool:
        is_reordered = split.is_ordered and split.merge in merging.SUMMING_MERGES
        return split.merge is not None and not (keeps_order and is_reordered)

    tiling, roots = plan_tiling(graph, request, can_merge), set(request.list_roots(graph))
    merges: dict[str, Any] = {}
    for split in tiling.splits:
        for name, node_split in split.partition.node_splits.items():
            if node_split.result_axis is None:
                merges[name] = node_split.merge
            elif name not in merges:
                is_returned = not roots.isdisjoint(graph.producers[name].outputs)
                merges[name] = _CONCATENATE if is_returned else None
    if tiling.count < policy.MIN_LOOP_TILE_COUNT or set(merges.values()) <= {_CONCATENATE, None}:
        return None
    last, last_graph = tiling.splits[-1], None
    if remainder := last.unit_count % last.length:
        last_graph = create_tile_graph(last.graph, last.partition, remainder, last.unit_count)
        if last_graph is None:
            return None
    return TileLoop(graph, tiling, last_graph, merges)
