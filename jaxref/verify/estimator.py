"""The job that computes the float64 reference of a graph's tensors, with their error bounds."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxref.graph import Graph
from jaxref.graph.interpreter import check_requirements
from jaxref.ops.core.settings import uses_accelerator
from jaxref.passes.addends import fold_addends
from jaxref.runtime.batch import Batch
from jaxref.runtime.executor import Chunk, Executor, Job, Results
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.verify.actual_tensors import get_actual_key, get_known_values, get_tensor_name
from jaxref.verify.bounds import BoundedReference, estimate_compiled_node, propagate_bounds
from jaxref.verify.error_statistics import compute_statistics_on_device, read_device_statistics

T = TypeVar("T")


class Estimator:
    """Computes references for ``checked_names``, with error bounds for ``bounded_names``.

    Batches also hold the device's values of ``known_names``, which are not checked here.
    """

    def __init__(
        self,
        graph: Graph,
        checked_names: Sequence[str],
        bounded_names: Sequence[str],
        known_names: Collection[str] = (),
        compiler: NodeCompiler | None = None,
    ) -> None:
        self._checked_names, self._bounded_names = checked_names, bounded_names
        self._known_names = {*checked_names, *known_names}
        self._roots = [*checked_names, *(rule.tensor for rule in graph.requirements)]
        self.executor = Executor(
            fold_addends(graph, {*self._roots, *known_names}),
            checked_names,
            "bounds",
            precise=True,
            known_names=self._known_names & graph.producers.keys(),
            get_tensor_name=get_tensor_name,
            compiler=compiler,
        )
        key = "check", checked_names, bounded_names, sorted(self._known_names)
        self._job = Job(self._compute_sample, key)

    def stream(
        self,
        batch: Batch,
        consume: Callable[[Chunk, dict[str, BoundedReference], Any, dict[str, Any]], T],
        distributed: bool,
    ) -> Iterator[T]:
        """Yield ``consume(chunk, references, requirements_met, statistics)`` for each chunk.

        ``statistics`` has the ``compute_statistics_on_device`` of each bounded tensor on an
        accelerator. If those show no mismatch, the tensor's reference has no arrays.
        """

        def unpack(chunk: Chunk) -> T:
            counts, requirements_met, statistics = chunk.extras
            return consume(chunk, _add_counts(chunk.tensors, counts), requirements_met, statistics)

        return self.executor.stream(
            self._job, batch, unpack, distributed=distributed, select=_drop_passing_references
        )

    def estimate_sample(
        self, batch: Batch, sample: int, names: Collection[str]
    ) -> dict[str, BoundedReference]:
        """Return one sample's references of ``names``, with a leading axis of extent 1."""
        references, (counts, *_) = self.executor.collect(
            self._job, batch.get_stacked_sample(sample), names
        )
        if self.executor.parts_per_sample > 1:
            counts = {name: np.array([self.independent_error_count[name]]) for name in counts}
        return _add_counts(references, counts)

    @functools.cached_property
    def independent_error_count(self) -> dict[str, int]:
        """The number of independent roundings in each whole tensor. Its tiles may share some."""
        counts: dict[str, int] = {}

        def record_counts(graph: Graph, values: dict[str, Any]) -> None:
            counts.update(self._compute_sample(graph, values, None)[1][0])

        keys = [*self.executor.graph.inputs, *map(get_actual_key, self._known_names)]
        self.executor.trace(record_counts, keys)
        return counts

    def _compute_sample(
        self, graph: Graph, values: Mapping[str, Any], compiler: NodeCompiler | None
    ) -> Results:
        step = None if compiler is None else functools.partial(estimate_compiled_node, compiler)
        references = propagate_bounds(
            graph, get_known_values(graph, values), self._roots, self._bounded_names, step
        )
        requirements_met = check_requirements(graph, {n: x.value for n, x in references.items()})
        bounded = {name: references[name] for name in self._bounded_names}
        statistics = {
            name: compute_statistics_on_device(values[get_actual_key(name)], bounded[name])
            for name in (bounded if uses_accelerator() else ())
        }
        # A count belongs to a tensor, not to its elements, so it is not assembled from tiles.
        counts = {
            name: reference.independent_error_count
            for name, reference in bounded.items()
            if reference.independent_error_count is not None
        }
        tensors = {name: BoundedReference(references[name].value) for name in self._checked_names}
        tensors |= {n: x._replace(independent_error_count=None) for n, x in bounded.items()}
        return tensors, (counts, requirements_met, statistics)


def _add_counts(
    references: Mapping[str, BoundedReference], counts: Mapping[str, Any]
) -> dict[str, BoundedReference]:
    return {n: x._replace(independent_error_count=counts.get(n)) for n, x in references.items()}


def _drop_passing_references(results: Results) -> Results:
    """Leave on the device the references of the tensors whose elements all passed there."""
    references, (counts, requirements_met, statistics) = results
    statistics = jax.device_get(statistics)
    dropped = {
        name: BoundedReference(None)
        for name, x in statistics.items()
        if not read_device_statistics(x)["mismatches"].any()
    }
    return references | dropped, (counts, requirements_met, statistics)
