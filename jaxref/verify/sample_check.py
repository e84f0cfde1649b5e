"""The first stage of a check, for one sample, as JAX operations: no replay and no diagnosis."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxref.graph import Graph
from jaxref.graph.interpreter import check_requirements
from jaxref.graph.underflow import evaluate_and_detect_underflow
from jaxref.ops.core.rounding import F32, F64
from jaxref.ops.core.subnormals import get_min_exponent, has_small_values
from jaxref.passes.addends import fold_addends
from jaxref.tensors import is_float
from jaxref.verify.actual_tensors import get_actual_key, get_known_values
from jaxref.verify.bounds import propagate_bounds
from jaxref.verify.error_statistics import (
    STATISTICS_DTYPE,
    compute_statistics_on_device,
    pool_statistics,
)
from jaxref.verify.statistics import Statistics, find_inconclusive_conditions, find_outliers

# A float64 tensor's reference has rounding errors like the tensor's own, and they differ from one
# compiled program to another. The tensor must pass with this multiple of its errors.
_FLOAT64_ERROR_MARGIN = 2


class SampleResult(NamedTuple):
    """The result for one sample, over all of its checked tensors. Each field is a scalar array."""

    passed: jax.Array
    """Whether the sample passes conclusively, without a replay check."""
    error_to_bound_ratio: jax.Array
    """The largest ratio of an element's error to its bound, as float32. It is never NaN."""
    mismatch_count: jax.Array
    """The number of elements outside their bounds, as int32."""


def compute_sample_result(
    graph: Graph, checked_names: Sequence[str], shared: Mapping[str, Any], rows: Mapping[str, Any]
) -> SampleResult:
    """Check one sample, whose inputs and actual tensors are keyed as in a ``Batch``.

    The tensors in ``rows`` have a leading axis for the rows of the model's own batch axis, which
    the statistical tests treat as samples. ``graph`` is then that of one row.
    """
    is_valid, vectors = jax.vmap(
        lambda row: _compute_statistics(graph, checked_names, {**shared, **row}),
        axis_size=None if rows else 1,
    )(rows)
    # Outputs that are all empty leave no number to compare.
    passed = is_valid.all() & any(graph.tensors[name].size for name in graph.outputs)
    max_ratio, mismatch_count = jnp.zeros(()), jnp.zeros(())
    for name, vector in vectors.items():
        statistics = {field: vector[:, i] for i, field in enumerate(STATISTICS_DTYPE.names or ())}
        passed &= _is_conclusive_pass(graph, name, statistics)
        max_ratio = jnp.maximum(max_ratio, statistics["max_ratio"].max())
        mismatch_count += statistics["mismatches"].sum()
    return SampleResult(passed, max_ratio.astype(F32), mismatch_count.astype(jnp.int32))


def _compute_statistics(
    graph: Graph, checked_names: Sequence[str], values: Mapping[str, Any]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return whether the inputs have a valid reference, and each checked tensor's statistics."""
    roots = [*checked_names, *(rule.tensor for rule in graph.requirements)]
    references = propagate_bounds(
        fold_addends(graph, roots), get_known_values(graph, values), roots, checked_names
    )
    requirements_met = check_requirements(graph, {n: x.value for n, x in references.items()})
    return requirements_met.all() & ~_detect_float64_underflow(graph, values), {
        name: compute_statistics_on_device(values[get_actual_key(name)], references[name])
        for name in checked_names
    }


def _is_conclusive_pass(graph: Graph, name: str, statistics: Statistics) -> jax.Array:
    spec = graph.tensors[name]
    rejections = [statistics["mismatches"] > 0]
    if spec.dtype == F64:
        powers = {"max_ratio": 1, "score_sum": 1, "outward_sum": 1, "score_squares": 2}
        scaled = {x: statistics[x] * _FLOAT64_ERROR_MARGIN**n for x, n in powers.items()}
        statistics = statistics | scaled
        rejections.append(statistics["max_ratio"] > 1)
    if name in graph.outputs and spec.size:
        rejections.append((statistics["nan_count"] == spec.size).all())
    rejections.append(find_outliers(statistics))
    if len(statistics["mismatches"]) > 1:
        # A row may be too short to show a bias that ``check`` finds in the whole tensor.
        rejections.append(find_outliers(pool_statistics(statistics)))
    rejections += find_inconclusive_conditions(statistics, spec.size, is_float(spec.dtype)).values()
    return ~functools.reduce(jnp.logical_or, map(jnp.any, rejections))


def _detect_float64_underflow(graph: Graph, values: Mapping[str, Any]) -> jax.Array:
    """Tell whether XLA would flush a subnormal in a float64 tensor, or in its reference."""
    flag = jnp.zeros((), bool)
    if any(spec.dtype == F64 for spec in graph.tensors.values()):
        inputs = {name: x for name, x in values.items() if name in graph.tensors}
        flag |= evaluate_and_detect_underflow(
            graph, inputs, graph.outputs, {}, precise=True, keep_subnormals=False
        )[1][1]
    for x in values.values():
        if x.dtype == F64:
            flag |= has_small_values(x, get_min_exponent(x))
    return flag
