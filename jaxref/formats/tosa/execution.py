"""Running a test's graph on a program that all graphs of the same structure share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.cache import MemoryCache
from jaxref.graph import Graph
from jaxref.graph.interpreter import check_requirements, create_requirement_error, evaluate_graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.executor import Executor, Job, Results
from jaxref.tensors import is_float

_EXECUTORS = MemoryCache(32)


def _create_job(graph: Graph, output_names: Sequence[str], precise: bool) -> tuple[Executor, Job]:
    """Return a job that takes the constants as inputs, so that similar tests share it."""
    graph = replace(graph, constants={}, inputs=(*graph.inputs, *graph.constants))
    roots = [*output_names, *(rule.tensor for rule in graph.requirements)]

    def compute_sample(graph: Graph, inputs: dict[str, Any], _compiler: Any) -> Results:
        values = evaluate_graph(graph, inputs, roots, precise)
        return {name: values[name] for name in output_names}, check_requirements(graph, values)

    return Executor(graph, output_names, "single_use", whole=True), Job(compute_sample)


def compute_outputs(
    graph: Graph, inputs: Mapping[str, np.ndarray], output_names: Sequence[str], precise: bool
) -> dict[str, np.ndarray]:
    """Run one sample, on a program that is shared by all graphs of the same structure."""
    inputs = {**graph.constants, **inputs}
    if precise:
        inputs = {n: x.astype(np.float64) if is_float(x.dtype) else x for n, x in inputs.items()}
    if set(output_names) <= set(inputs) and not graph.requirements:
        return {name: inputs[name] for name in output_names}
    calls = [(n.operator.name, n.inputs, n.attributes, n.outputs) for n in graph.nodes]
    precise &= any(is_float(spec.dtype) for spec in graph.tensors.values())
    key = calls, [rule.tensor for rule in graph.requirements], tuple(output_names), precise
    executor, job = _EXECUTORS.get_or_compute(
        key, lambda: _create_job(graph, output_names, precise)
    )
    values, is_satisfied = executor.collect(job, Batch(inputs), output_names)
    if not is_satisfied.all():
        raise create_requirement_error(graph.requirements[int(is_satisfied.argmin())], None)
    return {name: values[name][0, ...] for name in output_names}
