"""Rechecking a failing sample, for data on which rounding errors are not random.

On constant or sorted data a conforming sum drifts far more than the bounds assume. So the tensor's
operators are replayed as plain conforming kernels, and the bounds are widened by their errors.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.executor import Executor, Job, Results
from jaxref.runtime.policy import should_compile_quickly
from jaxref.tensors import is_float
from jaxref.verify.actual_tensors import (
    get_actual_key,
    get_known_values,
    get_tensor_name,
    select_region_arrays,
)
from jaxref.verify.bounds import BoundedReference, find_node_units, propagate_bounds, replay_region
from jaxref.verify.error_statistics import (
    MAX_LISTED_MISMATCHES,
    ErrorStatistics,
    compare_elements,
    compute_statistics,
)
from jaxref.verify.regions import Region
from jaxref.verify.statistics import MIN_DISTINCT_VALUES, compute_moments, find_outliers
from jaxref.verify.tensor_state import TensorState

_LANE_COUNTS = (1, 8)
# Another conforming summation order may have this multiple of a replay's error, in one element.
_REPLAY_ERROR_MARGIN = 3.0
# A replay has lost its accuracy if an error is both this fraction of the value, and this multiple
# of its bound. A device that sums in that very order conforms, but no other may err as much.
_MAX_RELATIVE_ERROR, _MAX_BOUND_MULTIPLE = 2.0**-9, 32.0

MAX_ERROR_RATIO = 1000.0
"""No order of summation takes an error this far past its bound, so no replay can accept it."""
# The limit after this many sums in series, whose replay takes several times as long as the check.
# A sum of 100,000 equal terms is off by 34 bounds.
_MAX_DEEP_ERROR_RATIO, _MIN_DEEP_SUM_COUNT = 50.0, 8


@dataclass(frozen=True)
class WidenedBounds:
    """A sample's reference and bounds after its replay."""

    estimate: BoundedReference
    replay_moments: np.ndarray
    """The largest ``compute_moments`` of any replay."""
    distinct_count: int
    """The number of different values in the reference."""
    changed: bool
    """Whether any element's bound grew."""

    def check_sample(self, actual: np.ndarray, index: int) -> tuple[ErrorStatistics, bool]:
        """Return the statistics of ``actual``, which is sample ``index``, and whether it fails."""
        counted = compute_statistics(actual, self.estimate, None, index)
        statistics = counted.per_sample
        statistics["past_half_ulp_inward"] *= self.distinct_count >= 2 * MIN_DISTINCT_VALUES
        fails = (
            statistics["mismatches"].any() or find_outliers(statistics, self.replay_moments).any()
        )
        return counted, bool(fails)


class ReplayCheck:
    """Replays the subgraph that computes a tensor, on demand."""

    def __init__(self, graph: Graph, known_names: Collection[str]) -> None:
        self._graph, self._known_names = graph, known_names
        self._jobs: dict[str, tuple[Executor, Job]] = {}

    def revise_state(
        self,
        batch: Batch,
        state: TensorState,
        region: Region,
        estimate_sample: Callable[[int], BoundedReference],
        reported: bool,
    ) -> None:
        """Recheck failing samples, until one fails again or, if ``reported``, a few do."""
        name = state.name
        depth = region.sum_depths.get(name, 0)
        max_ratio = MAX_ERROR_RATIO if depth < _MIN_DEEP_SUM_COUNT else _MAX_DEEP_ERROR_RATIO
        for sample in state.list_failing_samples():
            # The verdict is then certain, and only the bound to report needs a replay.
            is_certain = state.statistics["max_ratio"][sample] > max_ratio
            if is_certain and not (reported and self._is_cheap(name)):
                break
            widened = self.widen_bounds(batch.get_sample(sample), name, estimate_sample(sample))
            actual = batch.get_rows(get_actual_key(name), sample, sample + 1)
            statistics, fails = widened.check_sample(actual, sample)
            if (fails and not widened.changed) or (is_certain and not fails):
                break
            state.replace_sample(sample, statistics, fails)
            state.replayed_samples.add(sample)
            # One failure decides the verdict; a few more give the listed mismatches their bounds.
            if fails and (not reported or len(state.replayed_samples) >= MAX_LISTED_MISMATCHES):
                break

    def widen_bounds(self, sample: Batch, name: str, estimate: BoundedReference) -> WidenedBounds:
        """Return ``estimate`` widened by the errors of the replays of ``sample``."""
        dtype, expected = self._graph.tensors[name].dtype, estimate.value
        replays = self._run_replays(sample, name)
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(replays - expected.astype(np.float64), nan=0, posinf=0, neginf=0)
            if is_float(dtype):
                # The replay's own sums flush subnormals, which must not widen the device's bounds.
                errors[:, np.abs(expected[0]) < float(ml_dtypes.finfo(np.float32).tiny)] = 0
            results = expected + errors[:, None]
            statistics = np.concatenate(
                [compute_statistics(x, estimate, None, 0).per_sample for x in results]
            )
            # The bounds already cover a tensor core, so one that stays inside them widens nothing.
            counted = (statistics["mismatches"] > 0) | find_outliers(statistics).any(0)
            counted[: len(_LANE_COUNTS)] = True
            actual = sample.get_rows(get_actual_key(name), 0, 1).astype(np.float64)
            max_error = np.maximum(
                _MAX_RELATIVE_ERROR * np.abs(expected), _MAX_BOUND_MULTIPLE * estimate.bound
            )
            is_usable = np.array(
                [
                    not (np.abs(error) > max_error).any()
                    or not (np.abs(actual - result) > estimate.bound).any()
                    for error, result in zip(errors, results, strict=True)
                ]
            )
            counted &= is_usable
            moments = np.abs(compute_moments(statistics[counted]))
            replay_moments = moments.max(1, keepdims=True, initial=0)
            bound = estimate.bound * max(replay_moments[2, 0], 1)
            drift = 0 if estimate.drift is None else np.abs(estimate.drift)
            failing = [compare_elements(x, estimate, None).failing for x in results[is_usable]]
            outside = np.any(failing, 0)
            required_bound = (
                _REPLAY_ERROR_MARGIN * np.abs(errors[counted]).max(0, initial=0) + drift
            )
            bound = np.where(outside, np.maximum(bound, required_bound), bound)
        distinct_count = _count_distinct_values(expected)
        independent_error_count = np.minimum(estimate.independent_error_count, distinct_count)
        changed = not np.array_equal(bound, estimate.bound)
        return WidenedBounds(
            estimate._replace(bound=bound, independent_error_count=independent_error_count),
            replay_moments,
            distinct_count,
            changed,
        )

    def _is_cheap(self, name: str) -> bool:
        """Tell whether the subgraph that computes ``name`` can be replayed in about a second."""
        nodes = self._graph.list_required_nodes([name], self._known_names)
        return should_compile_quickly(self._graph, nodes, "replay")

    def _run_replays(self, sample: Batch, name: str) -> np.ndarray:
        """Return the tensor as each kernel computes it, along a leading axis."""
        if name not in self._jobs:
            executor = Executor(
                replace(self._graph, requirements=()),
                [name],
                "replay",
                precise=True,
                known_names=self._graph.producers.keys() & self._known_names,
                get_tensor_name=get_tensor_name,
            )
            self._jobs[name] = executor, Job(functools.partial(_compute_replays, name))
        executor, job = self._jobs[name]
        sample = select_region_arrays(self._graph, sample, [name], self._known_names)
        return np.concatenate(executor.collect(job, sample, [name])[0][name])


def _compute_replays(name: str, graph: Graph, values: dict[str, Any], _compiler: Any) -> Results:
    known_values = get_known_values(graph, values)
    nodes = graph.list_required_nodes([name], known_values)
    units = [find_node_units(graph, node) for node in nodes]
    unit_indices = range(max(map(len, units), default=0))
    replays = [
        replay_region(graph, known_values, [name], lane_count)[name] for lane_count in _LANE_COUNTS
    ]
    replays += [
        replay_region(graph, known_values, [name], _LANE_COUNTS[-1], index)[name]
        for index in unit_indices
    ]
    if any(node.operator.select_reference for node in nodes):
        # A replay makes the default choice. Its distance from the device's choice is not an error.
        selected, default = (
            propagate_bounds(graph, known_values, [name], bounded_names)[name].value
            for bounded_names in ([name], [])
        )
        replays = [jnp.where(selected == default, x, x - default + selected) for x in replays]
    return {name: replays}, None


def _count_distinct_values(values: np.ndarray) -> int:
    """Equal values tend to have equal errors, which are then no evidence of bias."""
    with np.errstate(over="ignore"):
        return len(np.unique(values.astype(np.float32)))
