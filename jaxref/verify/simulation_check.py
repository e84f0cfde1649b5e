"""The stage of a check that compares a device with simulated conforming ones."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.runtime.runner import Progress
from jaxref.verify.actual_tensors import get_actual_key, select_region_arrays
from jaxref.verify.bounds import BoundedReference
from jaxref.verify.error_statistics import STATISTICS_DTYPE, ErrorStatistics, compute_statistics
from jaxref.verify.regions import Region
from jaxref.verify.replay_check import MAX_ERROR_RATIO
from jaxref.verify.simulator import Simulation, Simulator
from jaxref.verify.spread import (
    BatchBias,
    SpreadResult,
    add_tight_bounds,
    compare_with_spread,
    find_masked_elements,
    get_tight_limit,
)
from jaxref.verify.tensor_state import TensorState

TIGHT_BOUNDS = -1
"""The ``device_count`` of a sample that passed the tight bounds, and not by a simulation."""

# A sample that passes beside the first few devices is done. Any other gets the larger count, since
# a few devices may all miss a rare flip. Small graphs have the rarest flips, and can afford more.
_FIRST_DEVICE_COUNT, _FINAL_DEVICE_COUNT, _SMALL_GRAPH_DEVICE_COUNT = 4, 16, 64
_SMALL_GRAPH_ELEMENTS = 1 << 18
# More devices do not accept an energy of this many times the limit, if it is also this fraction of
# the tensor's own. After one failure is certain, other samples need only the second ratio.
_GROSS_RATIO, _GROSS_FRACTION, _RATIO_AFTER_FAILURE = 100.0, 0.05, 4.0
# Propagated bounds are too narrow if simulated devices have this multiple of their variance.
_MAX_VARIANCE_RATIO = 1.5
# Larger tensors of a shallow region are not simulated, which would take gigabytes.
_MAX_TILE_ELEMENTS, _MAX_RESULT_ELEMENTS = 1 << 24, 1 << 22
# Conclusive bounds are refined only from this relative RMS error on, which float32 seldom reaches,
# and at first only in this many samples: those with the largest errors for their bounds.
_MIN_REFINED_ERROR, _MAX_SCREENED_SAMPLES = 2.0**-18, 16
_KEPT_FIELDS = (
    *("mismatches", "max_ratio", "max_error", "size", "nan_count"),
    *("error_squares", "value_squares"),
)


@dataclass
class Request:
    """Some samples of a tensor on which the propagated bounds did not have the last word."""

    state: TensorState
    samples: Collection[int]
    is_conclusive: bool
    """Whether those bounds were narrow enough for a verdict, which then stands unless refuted."""
    overrules_bounds: bool = False
    """Whether a sample that those bounds reject passes if the simulation accepts it."""
    remaining_samples: Collection[int] = ()
    """Samples with smaller errors, which are simulated only if one of ``samples`` fails."""
    bias: BatchBias = field(default_factory=BatchBias)
    has_failure: bool = False
    needs_devices: bool = True
    """Whether a sample of the latest chunk was outside the tight bounds."""


class SimulationCheck:
    """Simulates devices for the tensors that need them, on demand."""

    def __init__(self, graph: Graph, known_names: Collection[str], uses_tight_bounds: bool) -> None:
        self._graph, self._known_names = graph, known_names
        self._uses_tight_bounds = uses_tight_bounds
        self._compiler = NodeCompiler("simulation", synchronous=True)
        self._simulators: dict[tuple[tuple[str, ...], int], Simulator] = {}
        self._latest: dict[str, Simulator] = {}

    def revise_states(
        self, batch: Batch, requests: Mapping[str, Request], progress: Progress | None = None
    ) -> None:
        """Decide the requested samples, and record that in each request's ``state``."""
        names, graph = tuple(requests), self._graph
        regions = [Region(graph, name, self._known_names) for name in names]
        samples = sorted({sample for request in requests.values() for sample in request.samples})
        simulator = self._get_simulator(names, len(samples))
        if not any(region.is_deep for region in regions) and (
            simulator.executor.largest_size > _MAX_TILE_ELEMENTS
            or max(graph.tensors[name].size for name in names) > _MAX_RESULT_ELEMENTS
        ):
            return
        element_count = sum(graph.tensors[x.outputs[0]].size for r in regions for x in r.nodes)
        is_small = element_count <= _SMALL_GRAPH_ELEMENTS
        final_count = _SMALL_GRAPH_DEVICE_COUNT if is_small else _FINAL_DEVICE_COUNT
        batch = select_region_arrays(graph, batch, names, self._known_names)
        for start in range(0, len(samples), simulator.chunk_length):
            chunk = samples[start : start + simulator.chunk_length]
            pending = [(x, name) for x in chunk for name in names if x in requests[name].samples]
            # The first chunk is always simulated, which gives the detection threshold.
            counts = [0] * (not any(request.needs_devices for request in requests.values()))
            for request in requests.values():
                request.needs_devices = False
            for count in (*counts, _FIRST_DEVICE_COUNT, final_count):
                if not (rows := list(dict.fromkeys(sample for sample, _ in pending))):
                    break
                simulations = simulator.simulate_samples(batch, rows, count)
                pending = [
                    (sample, name)
                    for sample, name in pending
                    for row in [_select_row(simulations[name], rows.index(sample))]
                    if not self._decide_sample(
                        requests[name], batch, sample, row, count == final_count
                    )
                ]
            if progress is not None:
                progress(chunk[-1] + 1, len(batch))
        for request in requests.values():
            if not request.state.failing.any() and (reason := request.bias.describe_failure()):
                request.state.failing[list(request.samples)] = True
                request.state.reasons |= dict.fromkeys(request.samples, reason)
        follow_ups = {
            name: Request(x.state, set(x.remaining_samples), True, has_failure=True)
            for name, x in requests.items()
            if x.has_failure and x.remaining_samples
        }
        if follow_ups:
            self.revise_states(batch, follow_ups)

    def estimate_sample(
        self, batch: Batch, name: str, sample: int, device_count: int
    ) -> BoundedReference:
        """Return the reference and the bounds that decided a sample, with a leading axis."""
        simulator = self._latest.get(name) or self._get_simulator((name,), 1)
        batch = batch.get_stacked_sample(sample)
        batch = select_region_arrays(self._graph, batch, simulator.names, self._known_names)
        estimate = simulator.simulate_samples(batch, [0], max(device_count, 0))[name].reference
        if device_count > 0:
            return estimate
        return add_tight_bounds(estimate.value, self._graph.tensors[name].dtype)

    def _decide_sample(
        self, request: Request, batch: Batch, sample: int, simulation: Simulation, is_final: bool
    ) -> bool:
        """Record the verdict on one sample, or return False if it needs more devices."""
        state, (estimate, errors) = request.state, simulation
        actual = batch.get_rows(get_actual_key(state.name), sample, sample + 1)
        tight = (
            _check_tight_bounds(actual, estimate.value, sample) if self._uses_tight_bounds else None
        )
        request.needs_devices |= tight is None
        if not errors:
            if tight is not None:
                _record_sample(request, sample, tight, None, False)
            return tight is not None
        counted = compute_statistics(actual, estimate, None, sample)
        spread = compare_with_spread(actual, estimate, errors)
        counted.per_sample["device_count"] = len(errors)
        fails = bool(spread.reason or counted.per_sample["mismatches"][0])
        is_wide = spread.spread_ratio >= 1 or np.isinf(counted.per_sample["bound_squares"][0])
        if tight is not None and (fails or is_wide):
            _record_sample(request, sample, tight, None, False)
            return True
        is_certain = fails and _is_certain_failure(request, counted.per_sample[0], spread)
        if (fails or spread.spread_ratio >= 1) and not (is_final or is_certain):
            return False
        request.has_failure |= fails
        if not fails:
            with np.errstate(invalid="ignore"):
                error = actual.astype(np.float64) - estimate.value
            is_masked = find_masked_elements(estimate.value)
            unmasked = [np.where(is_masked, 0, x) for x in (error, *errors[:_FIRST_DEVICE_COUNT])]
            request.bias.add_sample(unmasked, spread.max_energy)
        _record_sample(request, sample, counted, spread, fails)
        if fails and spread.reason and not state.statistics["mismatches"][sample]:
            state.reasons.setdefault(sample, batch.format_sample_prefix(sample) + spread.reason)
        return True

    def _get_simulator(self, names: tuple[str, ...], sample_count: int) -> Simulator:
        # Few lengths of chunk are compiled, and a chunk is at most four times as long as needed.
        key = names, next((x for x in (1, 4, 16, 64) if x >= sample_count), 256)
        if key not in self._simulators:
            self._simulators[key] = Simulator(
                self._graph, names, self._known_names, key[1], self._compiler
            )
        self._latest |= dict.fromkeys(names, self._simulators[key])
        return self._simulators[key]


def _select_row(simulation: Simulation, row: int) -> Simulation:
    return jax.tree.map(lambda x: x[row : row + 1], simulation)


def _check_tight_bounds(
    actual: np.ndarray, expected: np.ndarray, sample: int
) -> ErrorStatistics | None:
    """Return the statistics of a sample that is as close as its type allows, or else None."""
    counted = compute_statistics(actual, add_tight_bounds(expected, actual.dtype), None, sample)
    [row] = counted.per_sample
    row["device_count"] = TIGHT_BOUNDS
    max_squares = get_tight_limit(actual.dtype) ** 2 * row["value_squares"]
    return None if row["mismatches"] or row["error_squares"] > max_squares else counted


def _is_certain_failure(request: Request, row: np.ndarray, spread: SpreadResult) -> bool:
    energy = spread.energy
    if request.has_failure:
        return bool(energy > _RATIO_AFTER_FAILURE * spread.max_energy)
    is_large = energy > _GROSS_FRACTION * row["value_squares"]
    return bool(is_large and energy > _GROSS_RATIO * spread.max_energy)


def _record_sample(
    request: Request,
    sample: int,
    counted: ErrorStatistics,
    spread: SpreadResult | None,
    fails: bool,
) -> None:
    """Replace the result of the propagated bounds, unless it stands."""
    state, [row] = request.state, counted.per_sample
    earlier, undetected = state.statistics[sample], np.nan
    is_bounded = np.isfinite(row["bound_squares"])
    if spread is not None and is_bounded:
        undetected = spread.max_energy - (0 if fails else spread.energy)
    if state.failing[sample]:
        is_too_narrow = spread and spread.mean_energy > _MAX_VARIANCE_RATIO * earlier["variances"]
        if fails or not (request.overrules_bounds or is_too_narrow):
            return
    elif request.is_conclusive and not fails:
        earlier["undetected_squares"] = np.fmin(earlier["undetected_squares"], undetected)
        return
    # The fields by which propagated bounds are tested, or are too wide, no longer apply.
    kept = np.zeros(1, STATISTICS_DTYPE)
    for name in (*_KEPT_FIELDS, "device_count"):
        kept[name] = row[name]
    kept["undetected_squares"], kept["bound_squares"] = undetected, 0 if is_bounded else np.inf
    kept["spread_ratio"] = 0 if spread is None else spread.spread_ratio
    state.replace_sample(sample, ErrorStatistics(kept, counted.worst), fails)


def create_request(region: Region, state: TensorState, is_conclusive: bool) -> Request | None:
    """Return the samples that need a simulation after the propagated bounds, if any do."""
    statistics, dtype = state.statistics, region.graph.tensors[state.name].dtype
    selected = np.zeros(len(statistics), bool)
    if state.failing.any():
        is_refutable = region.is_quantized_chain or (
            region.sums_shared_errors and statistics["max_ratio"].max() <= MAX_ERROR_RATIO
        )
        if not is_refutable:
            return None
        selected |= state.failing
    remaining: list[int] = []
    if not is_conclusive:
        selected[:] = True
    elif region.sum_depths.get(state.name, 0) > 1:
        # The bounds of one sum are calibrated, while those of several ignore how errors cancel.
        limit = max(get_tight_limit(dtype), _MIN_REFINED_ERROR)
        is_large = statistics["error_squares"] > limit**2 * statistics["value_squares"]
        loose = np.flatnonzero(is_large & ~selected & (statistics["variances"] > 0))
        ratios = statistics["error_squares"][loose] / statistics["variances"][loose]
        ranked = loose[np.argsort(-ratios, kind="stable")].tolist()
        selected[ranked[:_MAX_SCREENED_SAMPLES]] = True
        remaining = ranked[_MAX_SCREENED_SAMPLES:]
    if region.is_quantized_chain:
        # The simulation has the last word on a failure, so only it has a detection threshold.
        statistics["undetected_squares"] = np.nan
        selected[0] |= not selected.any()
    overrules_bounds = region.is_quantized_chain or not is_conclusive
    samples = set(np.flatnonzero(selected).tolist()) - state.unpredictable_samples
    return Request(state, samples, is_conclusive, overrules_bounds, remaining) if samples else None
