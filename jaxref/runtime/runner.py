"""Running a graph on a batch: a prepare stage on the constants, once, and then the run stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxref.graph import Graph, Node
from jaxref.graph.interpreter import (
    check_requirements,
    create_requirement_error,
    evaluate_graph,
    interpret_graph,
    widen_to_float64,
)
from jaxref.graph.underflow import (
    evaluate_and_detect_underflow,
    find_arithmetic_sources,
    find_nonfinite_samples,
    find_tiny_samples,
    is_near_underflow,
    list_shrinking_tensors,
    may_amplify_flushed_zero,
    shows_underflow_in_results,
)
from jaxref.ops.core.rounding import F64
from jaxref.ops.core.settings import isolate_settings
from jaxref.ops.core.subnormals import (
    MIN_EXPONENT,
    create_subnormal_error,
    get_exponent_range,
    get_max_exponent,
    get_min_exponent,
)
from jaxref.runtime.batch import Batch
from jaxref.runtime.devices import require_memory
from jaxref.runtime.executor import Chunk, Executor, Job, Results
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.tensors import TensorSpec, is_float

_SCAN_ELEMENTS = 1 << 20
_MAX_EXPONENT = 1024

Progress = Callable[[int, int], None]
"""Called after each chunk with the number of completed samples and the total."""


class Runner:
    """Computes the tensors ``output_names``. ``whole`` is passed to the ``Executor``.

    Samples in which XLA may have flushed a subnormal run again with ``keep_subnormals``.
    """

    def __init__(
        self,
        graph: Graph,
        output_names: Sequence[str],
        precise: bool = False,
        whole: bool = False,
        keep_subnormals: bool = False,
    ) -> None:
        self.graph, self.output_names = graph, tuple(output_names)
        self.executor = Executor(graph, output_names, "values", precise=precise, whole=whole)
        self._precise, self._keep_subnormals = precise, keep_subnormals
        self._may_rerun = not (precise or keep_subnormals or graph.allow.flush_subnormals)
        self._reruns_nonfinite = self._may_rerun and may_amplify_flushed_zero(graph, output_names)
        specs = [graph.tensors[name] for name in output_names]
        self._result_specs = list(map(_widen_spec, specs)) if precise else specs
        self._sample_bytes = sum(spec.size * spec.dtype.itemsize for spec in self._result_specs)
        self._roots = [*output_names, *(rule.tensor for rule in graph.requirements)]
        self._ranges: dict[str, tuple[int, int]] = {}
        self._choices: dict[Any, tuple[Job, Sequence[str]]] = {}
        self._plain_job, self._detecting_job = (
            Job(
                partial(self._compute_outputs, x),
                ("run", output_names, precise, keep_subnormals, x),
            )
            for x in (False, True)
        )

    def compile(self, preparing: bool = False) -> jax.stages.Compiled:
        """Return the executable of one sample's run stage, or of the prepare stage."""
        prepare = partial(self._compute_tensors, self.executor.prepared_names, False)
        job = Job(prepare if preparing else self._plain_job.compute_sample)
        return self.executor.compile(job, preparing=preparing)

    def get_result_specs(self, batch: Batch) -> list[TensorSpec]:
        """Return the shapes and types of the results."""
        batch_shape = () if batch.samples is None else (batch.samples,)
        return [TensorSpec(x.name, (*batch_shape, *x.shape), x.dtype) for x in self._result_specs]

    def compute_results(
        self, batch: Batch, progress: Progress | None = None
    ) -> dict[str, np.ndarray]:
        """Return the output tensors, with a leading axis of samples if the batch has one."""
        require_memory(len(batch) * self._sample_bytes, "the results need")
        batch_shape = () if batch.samples is None else (batch.samples,)
        arrays = {x.name: np.empty((*batch_shape, *x.shape), x.dtype) for x in self._result_specs}
        self.write_results(arrays, batch, progress)
        return arrays

    def write_results(
        self,
        arrays: Mapping[str, np.ndarray],
        batch: Batch,
        progress: Progress | None = None,
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        """Write the results, through ``convert``, into ``arrays``, which may be mapped files."""
        if (flushed := self._store_parts(arrays, batch, progress, convert)).any():
            self._subnormal_runner._store_parts(arrays, batch, None, convert, flushed)

    @cached_property
    def _subnormal_runner(self) -> "Runner":
        return Runner(self.graph, self.output_names, keep_subnormals=True)

    @cached_property
    def _prepared_underflow(self) -> np.ndarray:
        """Scan the constants and run the prepare stage, once. Return its two underflow flags."""
        graph, names = self.executor.graph, self.executor.prepared_names
        if not self.executor.loads_on_demand:
            self._ranges = {name: get_exponent_range(x) for name, x in graph.constants.items()}
        if not names:
            return np.zeros(2, bool)
        detects_underflow = is_near_underflow(graph, names, self._ranges)
        key = "prepare", names, self._precise, self._keep_subnormals, detects_underflow
        job = Job(partial(self._compute_tensors, names, detects_underflow), key)
        prepared, flags = self.executor.prepare(job)
        self._ranges |= {name: get_exponent_range(x) for name, x in prepared.items()}
        return flags if detects_underflow else np.zeros(2, bool)

    def _compute_outputs(
        self,
        detects_underflow: bool,
        graph: Graph,
        inputs: dict[str, Any],
        compiler: NodeCompiler | None,
    ) -> Results:
        values, flags = self._compute_tensors(
            self._roots, detects_underflow, graph, inputs, compiler
        )
        outputs = {name: values[name] for name in self.output_names}
        return outputs, (check_requirements(graph, values), flags)

    def _compute_tensors(
        self,
        names: Sequence[str],
        detects_underflow: bool,
        graph: Graph,
        inputs: dict[str, Any],
        compiler: NodeCompiler | None,
    ) -> Results:
        """Return the tensors ``names`` and, if ``detects_underflow``, the two underflow flags."""
        mode = {"precise": self._precise, "keep_subnormals": self._keep_subnormals}
        if compiler is not None:
            return _evaluate_by_node(graph, inputs, names, compiler, mode)
        if not detects_underflow:
            return evaluate_graph(graph, inputs, names, **mode), None
        min_exponents = {name: low for name, (low, _) in self._ranges.items()}
        return evaluate_and_detect_underflow(graph, inputs, names, min_exponents, **mode)

    def _choose_job(self, batch: Batch) -> tuple[Job, Sequence[str]]:
        """Return the job for this data, and the results whose tiny values reveal underflow."""
        if self.executor.loads_on_demand:
            # The ranges of the constants are unknown until their nodes run.
            return self._detecting_job, ()
        specs = [self.graph.tensors[name] for name in self.graph.inputs]

        def choose_cached(lows: list[int], highs: list[int]) -> tuple[Job, Sequence[str]]:
            key = tuple(zip(lows, highs, strict=True))
            if key not in self._choices:
                input_ranges = dict(zip(self.graph.inputs, key, strict=True))
                self._choices[key] = self._choose_for_ranges(self._ranges | input_ranges)
            return self._choices[key]

        # Each end of the range is scanned only if its worst case needs underflow detection.
        lows, highs = [-_MAX_EXPONENT] * len(specs), [_MAX_EXPONENT] * len(specs)
        for limits, reduce, scan in ((lows, min, get_min_exponent), (highs, max, get_max_exponent)):
            job, inspected_names = choose_cached(lows, highs)
            if job is self._plain_job and not inspected_names:
                break
            limits[:] = [reduce(_scan_input(batch, spec, scan)) for spec in specs]
        return choose_cached(lows, highs)

    def _choose_for_ranges(
        self, ranges: Mapping[str, tuple[int, int]]
    ) -> tuple[Job, Sequence[str]]:
        graph = self.executor.graph
        job, inspected_names = (
            self._plain_job,
            list_shrinking_tensors(graph, self.output_names, ranges),
        )
        if is_near_underflow(graph, self._roots, ranges):
            if shows_underflow_in_results(graph, self._roots, ranges):
                inspected_names = list(self.output_names)
            else:
                job = self._detecting_job
        return job, inspected_names if self._may_rerun else ()

    def _store_parts(
        self,
        arrays: Mapping[str, np.ndarray],
        batch: Batch,
        progress: Progress | None,
        convert: Callable[[np.ndarray], np.ndarray],
        selected_parts: np.ndarray | None = None,
    ) -> np.ndarray:
        """Store all parts of the batch or ``selected_parts``. Mark those that may be flushed."""
        prepared_flags = self._prepared_underflow
        job, inspected_names = self._choose_job(batch)
        flushed_parts = np.zeros(len(batch) * self.executor.parts_per_sample, bool)

        def store_chunk(chunk: Chunk) -> int:
            values, (requirements_met, flags) = chunk.tensors, chunk.extras
            flags = np.zeros((len(requirements_met), 2), bool) if flags is None else flags
            flushed, flushed_float64 = (flags | prepared_flags).T
            if flushed_float64.any():
                raise create_subnormal_error(self.graph.name)
            if inspected_names:
                flushed |= find_tiny_samples(
                    (values[name] for name in inspected_names), len(requirements_met)
                )
            if self._reruns_nonfinite:
                flushed |= find_nonfinite_samples(values.values(), len(requirements_met))
            flushed_parts[chunk.parts] = flushed
            requirements_met = requirements_met | flushed[:, None]
            if not requirements_met.all():
                row, rule = np.argwhere(~requirements_met)[0].tolist()
                sample = None if batch.samples is None else chunk.get_sample_index(row)
                raise create_requirement_error(self.graph.requirements[rule], sample)
            mask = None if selected_parts is None else selected_parts[chunk.parts]
            for name, array in arrays.items():
                samples = array[None] if batch.samples is None else array
                chunk.store(name, convert(values[name]), samples, mask)
            return chunk.completed_sample_count

        for completed_count in self.executor.stream(job, batch, store_chunk, distributed=True):
            if progress is not None:
                progress(completed_count, len(batch))
        return flushed_parts


def _evaluate_by_node(
    graph: Graph,
    inputs: Mapping[str, Any],
    names: Sequence[str],
    compiler: NodeCompiler,
    mode: Mapping[str, bool],
) -> Results:
    """Return what ``evaluate_and_detect_underflow`` does, with one program for each node."""
    flags = np.zeros(2, bool)
    arithmetic_sources = find_arithmetic_sources(graph)

    def evaluate_node(node: Node, operands: Mapping[str, Any]) -> list[Any]:
        nonlocal flags
        is_final = node.outputs[0] not in arithmetic_sources

        def evaluate_operands(values: Sequence[Any]) -> tuple[list[Any], Any]:
            results, node_flags = evaluate_and_detect_underflow(
                replace(graph, constants={}),
                dict(zip(node.reads, values, strict=True)),
                node.outputs,
                {},
                **mode,
            )
            return [results[name] for name in node.outputs], node_flags

        values = [operands[name] for name in node.reads]
        results, node_flags = compiler.call(evaluate_operands, graph, node, values, key=is_final)
        flags = node_flags | flags
        return results

    values = interpret_graph(graph, inputs, evaluate_node, names)
    return {
        name: widen_to_float64(x) if mode["precise"] else x for name, x in values.items()
    }, flags


def _scan_input(batch: Batch, spec: TensorSpec, scan: Callable[[Any], Any]) -> Iterator[int]:
    """Yield the exponent that ``scan`` finds in an input, for a few samples at a time."""
    if spec.dtype not in MIN_EXPONENT:
        yield scan(spec)
        return
    step = max(_SCAN_ELEMENTS // max(spec.size, 1), 1)
    for start in range(0, len(batch) if spec.name in batch.stacked else 1, step):
        rows = batch.get_device_rows(spec.name, start, start + step)
        with nullcontext() if isinstance(rows, np.ndarray) else isolate_settings():
            exponent = int(scan(rows))
        yield exponent


def _widen_spec(spec: TensorSpec) -> TensorSpec:
    return replace(spec, dtype=F64) if is_float(spec.dtype) else spec
