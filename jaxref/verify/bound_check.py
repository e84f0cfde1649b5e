"""The first stage of a check: every sample against propagated bounds, or against a criterion."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.executor import Chunk
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.runtime.runner import Progress
from jaxref.verify.actual_tensors import get_actual_key, select_region_arrays
from jaxref.verify.bounds import BoundedReference
from jaxref.verify.criteria import Criterion
from jaxref.verify.error_statistics import (
    STATISTICS_DTYPE,
    ErrorStatistics,
    compute_statistics,
    merge_tile_statistics,
    read_device_statistics,
    select_worst,
)
from jaxref.verify.estimator import Estimator
from jaxref.verify.results import Mismatch
from jaxref.verify.statistics import find_outliers
from jaxref.verify.tensor_state import TensorState


class BoundCheck:
    """The compiled comparison of the tensors in ``criteria``. None stands for derived bounds."""

    def __init__(
        self,
        graph: Graph,
        criteria: Mapping[str, Criterion | None],
        known_names: Collection[str],
        compiler: NodeCompiler,
    ) -> None:
        self.criteria, self._graph = criteria, graph
        self._known_names, self._compiler = known_names, compiler

    def check_batch(
        self, batch: Batch, progress: Progress | None, distributed: bool
    ) -> tuple[dict[str, TensorState], dict[int, list[int]]]:
        """Return each tensor's state, and by requirement index the samples that violate it."""
        if not (self.criteria or self._graph.requirements):
            return {}, {}
        worst: dict[str, list[Mismatch]] = {name: [] for name in self.criteria}
        violations: dict[int, list[int]] = defaultdict(list)
        derived: set[str] = set()
        part_count = self._estimator.executor.parts_per_sample
        statistics = {x: np.zeros(len(batch) * part_count, STATISTICS_DTYPE) for x in self.criteria}

        def compare_chunk(
            chunk: Chunk,
            estimates: dict[str, BoundedReference],
            requirements_met: Any,
            on_device: Any,
        ) -> tuple[Chunk, dict[str, ErrorStatistics], Any]:
            derived.update(n for n, x in estimates.items() if x.independent_error_count is not None)
            chunk_statistics = {
                name: ErrorStatistics(read_device_statistics(on_device[name]), [])
                if estimates[name].value is None
                else compute_statistics(
                    chunk.read_input(get_actual_key(name)), estimates[name], rule, 0
                )
                for name, rule in self.criteria.items()
            }
            # The references are not kept while the chunk waits for the earlier ones.
            return replace(chunk, tensors={}), chunk_statistics, requirements_met

        chunks = self._estimator.stream(self._select_arrays(batch), compare_chunk, distributed)
        for chunk, chunk_statistics, requirements_met in chunks:
            for row, rule in np.argwhere(~requirements_met).tolist():
                violations[rule].append(chunk.get_sample_index(row))
            for name, error_statistics in chunk_statistics.items():
                statistics[name][chunk.parts] = error_statistics.per_sample
                located = (_locate_mismatch(chunk, name, x) for x in error_statistics.worst)
                worst[name] = select_worst([*worst[name], *located])
            if progress is not None:
                progress(chunk.completed_sample_count, len(batch))
        states = {}
        for name, rows in statistics.items():
            rows = self._merge_parts(name, rows.reshape(-1, part_count)) if part_count > 1 else rows
            failing = (rows["mismatches"] > 0) | find_outliers(rows).any(0)
            states[name] = TensorState(name, rows, failing, worst[name], name in derived)
        return states, violations

    def estimate_sample(self, batch: Batch, name: str, sample: int) -> BoundedReference:
        """Return one sample's reference and bounds, with a leading axis of extent 1."""
        selected = self._select_arrays(batch.get_stacked_sample(sample))
        return self._estimator.estimate_sample(selected, 0, [name])[name]

    @cached_property
    def _estimator(self) -> Estimator:
        bounded = [name for name, criterion in self.criteria.items() if criterion is None]
        return Estimator(self._graph, [*self.criteria], bounded, self._known_names, self._compiler)

    def _select_arrays(self, batch: Batch) -> Batch:
        return select_region_arrays(self._graph, batch, [*self.criteria], self._known_names)

    def _merge_parts(self, name: str, parts: np.ndarray) -> np.ndarray:
        """Return the statistics of whole samples, from a row of ``parts`` for each."""
        statistics = merge_tile_statistics(parts)
        # Counting the independent errors takes a second trace, and can only clear an outlier.
        statistics["independent_count"] = statistics["score_count"]
        if find_outliers(statistics).any():
            statistics["independent_count"] = np.minimum(
                statistics["score_count"], self._estimator.independent_error_count[name]
            )
        return statistics


def _locate_mismatch(chunk: Chunk, name: str, mismatch: Mismatch) -> Mismatch:
    """Convert a mismatch's position in a row of ``chunk`` to its position in the batch."""
    row = mismatch.sample
    index = chunk.get_element_index(name, row, mismatch.index)
    return replace(mismatch, sample=chunk.get_sample_index(row), index=index)
