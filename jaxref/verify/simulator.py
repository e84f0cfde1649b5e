"""The job that runs simulated devices, and derives each element's bound from their spread."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.graph import Graph
from jaxref.ops.core.rounding import F32, F64
from jaxref.ops.error_bounds.model import SIGMAS, ErrorBound
from jaxref.ops.error_bounds.rules import as_float64
from jaxref.passes.addends import fold_addends
from jaxref.runtime.batch import Batch
from jaxref.runtime.executor import Executor, Job, Results
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.runtime.policy import get_chunk_length
from jaxref.tensors import is_float
from jaxref.verify.actual_tensors import get_known_values, get_tensor_name, select_samples
from jaxref.verify.bounds import BoundedReference, estimate_compiled_node, propagate_bounds
from jaxref.verify.regions import Region
from jaxref.verify.simulated_devices import DeviceSimulator

# An element's bound is at least this multiple of the largest error of any simulated device, scaled
# down to the element's standard deviation. That covers errors with heavy tails.
_EXTREME_ERROR_MARGIN = 2
_DEQUANTIZE_EPSILONS = 8
_MAX_GROUPED_ELEMENTS = 1 << 20
# Every count of devices is a multiple of this.
_DEVICE_GROUP_LENGTH = 4


class Simulation(NamedTuple):
    """A tensor in some samples. Every array has a leading axis for them."""

    reference: BoundedReference
    errors: list[Any]
    """The difference of each simulated device from the reference."""


class Simulator:
    """Simulates devices for the tensors ``names``, up to ``max_sample_count`` samples at a time."""

    def __init__(
        self,
        graph: Graph,
        names: Sequence[str],
        known_names: Collection[str],
        max_sample_count: int,
        compiler: NodeCompiler,
    ) -> None:
        self.names, self._known_names = names, known_names
        graph = replace(fold_addends(graph, [*names, *known_names]), requirements=())
        self.chunk_length = min(
            get_chunk_length(replace(graph, constants={}), precise=True), max_sample_count
        )
        self.executor = Executor(
            replace(graph, max_chunk_length=self.chunk_length),
            names,
            "simulation",
            precise=True,
            known_names=graph.producers.keys() & known_names,
            get_tensor_name=get_tensor_name,
            compiler=compiler,
        )
        self._get_job = functools.cache(
            lambda count: Job(functools.partial(self._compute_sample, count))
        )

    def simulate_samples(
        self, batch: Batch, samples: Sequence[int], device_count: int
    ) -> dict[str, Simulation]:
        """Simulate up to ``chunk_length`` samples. With no device, the reference has no bound."""
        is_single = self.chunk_length == 1
        selected = batch.get_sample(samples[0]) if is_single else select_samples(batch, samples)
        tensors, _ = self.executor.collect(self._get_job(device_count), selected, self.names)
        # Repeated runs on one input have one reference.
        return jax.tree.map(lambda x: np.broadcast_to(x, (len(samples), *x.shape[1:])), tensors)

    def _compute_sample(
        self, device_count: int, graph: Graph, values: Mapping[str, Any], compiler: Any
    ) -> Results:
        known, names = get_known_values(graph, values), self.names
        tails = {name: Region(graph, name, self._known_names).tail_inputs for name in names}
        measured = list(dict.fromkeys(x for tail in tails.values() for x in tail))
        simulator = DeviceSimulator(
            graph, known, [*names, *measured], compiler, not self.executor.loads_on_demand
        )
        reference = simulator.compute_reference()
        errors: dict[str, list[jax.Array]] = {name: [] for name in names}
        moments = dict.fromkeys(measured, (0.0, 0.0))
        # Devices that run together read each weight once, and take fewer calls.
        is_small = self.executor.largest_size * self.chunk_length <= _MAX_GROUPED_ELEMENTS
        group_length = _DEVICE_GROUP_LENGTH if is_small else 1
        for indices in np.arange(device_count, dtype=np.uint32).reshape(-1, group_length):
            tensors = simulator.run_devices(indices)
            for name in names:
                errors[name] += _list_errors(tensors[name], reference[name])
            for name in measured:
                moments[name] = _add_moments(tensors[name], reference[name], *moments[name])
        spreads = {
            name: _bound_spread(*moments[name], device_count, simulator.has_open_choice([name]))
            for name in (measured if device_count else ())
        }
        estimates = {}
        for name, tail in tails.items():
            if not device_count or tail == [name]:
                fields = vars(spreads[name]) if device_count else {}
                estimate = BoundedReference(reference[name], **fields)
            else:
                given = known | {x: reference[x] for x in tail}
                estimate = _bound_tail(graph, name, given, {x: spreads[x] for x in tail}, compiler)
            estimates[name] = estimate._replace(independent_error_count=None)
        return {name: Simulation(estimates[name], errors[name]) for name in names}, None


def _bound_tail(
    graph: Graph,
    name: str,
    values: dict[str, Any],
    errors: Mapping[str, ErrorBound],
    compiler: NodeCompiler,
) -> BoundedReference:
    """Propagate the ``errors`` of some of ``values`` to the tensor ``name``, by the rules."""
    nodes, is_real = graph.list_required_nodes([name], values), is_float(graph.tensors[name].dtype)
    if is_real and not any(node.operator.select_reference for node in nodes):
        # Only a choice among tie candidates is tested against the device's own values.
        values.pop(name, None)
    step = functools.partial(estimate_compiled_node, compiler)
    estimate = propagate_bounds(graph, values, [name], [name], step, errors)[name]
    if not is_real or estimate.step is None:
        return estimate
    # A kernel may dequantize as q * scale + offset, whose terms are as large as the range.
    magnitudes = jnp.abs(jnp.nan_to_num(estimate.value, posinf=0, neginf=0))
    margin = _DEQUANTIZE_EPSILONS * np.finfo(F32).eps * magnitudes.max(initial=0)
    return estimate._replace(bound=estimate.bound + margin)


def _compute_error(values: jax.Array, reference: jax.Array) -> jax.Array:
    """Return the difference, which is infinite where only one of the two is finite."""
    values, reference = as_float64(values), as_float64(reference)
    error = jnp.where(jnp.isfinite(values), values - reference, np.inf)
    return jnp.where(jnp.isfinite(reference), error, 0)


@jax.jit
def _list_errors(values: jax.Array, reference: jax.Array) -> list[jax.Array]:
    return list(_compute_error(values, reference).astype(F64 if values.dtype == F64 else F32))


@jax.jit
def _add_moments(
    values: jax.Array, reference: jax.Array, squares: Any, max_square: Any
) -> tuple[Any, Any]:
    square = jnp.square(_compute_error(values, reference))
    return squares + square.sum(0), jnp.maximum(max_square, square.max(0))


@jax.jit
def _bound_spread(
    squares: jax.Array, max_square: jax.Array, device_count: int, is_unbounded: Any
) -> ErrorBound:
    """Return each element's error, from the sum and the maximum of the devices' squared errors."""
    own = jnp.where(is_unbounded, np.inf, squares / device_count)
    finite = jnp.where(own < np.inf, own, 0)
    # Few devices estimate one element's variance poorly. Tokens and channels differ in scale, so
    # the pooled estimate is the product of a factor for each axis.
    mean = finite.mean() + np.finfo(F64).tiny
    factors = (
        finite.mean([x for x in range(own.ndim) if x != axis], keepdims=True) / mean
        for axis in range(own.ndim)
    )
    pooled = mean * jnp.maximum(functools.reduce(jnp.multiply, factors, jnp.ones(own.shape)), 1)
    max_square = jnp.where(own < np.inf, max_square, 0)
    extreme = jnp.minimum((max_square / pooled).max(initial=0) * pooled, max_square.max(initial=0))
    pooled = jnp.maximum(pooled, extreme * (_EXTREME_ERROR_MARGIN / SIGMAS) ** 2)
    # The fewer squares a mean has, the further it may be below its expected value.
    sampling_factor = 1 + SIGMAS**2 / (device_count * max(own.size, 1))
    return ErrorBound.normal(sampling_factor * jnp.maximum(own, pooled))
