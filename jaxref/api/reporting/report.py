"""``Report``: the result of a check, and the methods that inspect it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.api.model import Model
from jaxref.api.reporting.json_data import to_json_data
from jaxref.api.reporting.junit import Outcome, write_junit
from jaxref.api.reporting.reproducer import save_reproducer
from jaxref.api.reporting.table import build_table
from jaxref.api.reporting.text_report import (
    MAX_FAULTS_SHOWN,
    describe_conditions,
    describe_result,
    describe_verdict,
    list_unchecked_outputs,
)
from jaxref.api.retention import RetainedBatch
from jaxref.api.snapshot import MAX_COPY_BYTES, MAX_FAILURE_COPY_BYTES, Snapshot
from jaxref.diagnose.explanation import Explanation, Step, trace_steps
from jaxref.diagnose.fault_coverage import FaultCoverage, measure_fault_coverage
from jaxref.errors import JaxrefError
from jaxref.formats.base import ResultCriteria
from jaxref.graph import Graph
from jaxref.passes.profile import Profile
from jaxref.passes.rewriting import extract_subgraph
from jaxref.runtime.batch import Batch
from jaxref.runtime.node_executor import NodeExecutor
from jaxref.runtime.runner import Runner
from jaxref.tensors.io.outputs import OverwritePolicy
from jaxref.verify.actual_tensors import get_actual_key, get_subgraph_batch
from jaxref.verify.caveats import describe_failing_inputs
from jaxref.verify.checker import Checker
from jaxref.verify.results import (
    VERDICT_PRIORITIES,
    ElementwiseComparison,
    Fault,
    Result,
    TensorResult,
    Verdict,
)

REPORT_VERSION = 1
EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


class Report:
    """Whether a device's tensors conform, where their errors originate, and why."""

    def __init__(
        self,
        model: Model,
        checker: Checker,
        batch: Snapshot,
        result: Result,
        criteria: ResultCriteria,
    ) -> None:
        self.model, self.checker, self.result, self.graph = model, checker, result, checker.graph
        self.criteria, self.batch = criteria, batch
        max_bytes = MAX_FAILURE_COPY_BYTES if result.faults else MAX_COPY_BYTES
        self.batch = batch.finish_recording(self._list_default_samples(), max_bytes)
        comparer = batch if isinstance(batch, RetainedBatch) else criteria
        self._compare_elements = lru_cache(2)(partial(comparer.compare_sample, self.batch, result))

    @property
    def verdict(self) -> Verdict:
        """``"pass"``, ``"fail"`` or ``"inconclusive"``."""
        return self.result.verdict

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass. An inconclusive one is not."""
        return self.verdict == "pass"

    @property
    def tensors(self) -> Mapping[str, TensorResult]:
        """The statistics of every checked tensor, in execution order."""
        return self.result.tensors

    @property
    def faults(self) -> tuple[Fault, ...]:
        """The locations where errors originate, in execution order."""
        return self.result.faults

    @property
    def failing_samples(self) -> tuple[int, ...]:
        """The samples in which any tensor fails."""
        return tuple(sorted({s for each in self.tensors.values() for s in each.failing_samples}))

    @property
    def focus(self) -> tuple[str, int]:
        """The default tensor and sample: the first failure, or else the closest to its bound."""
        tensor = min(self.tensors.values(), key=lambda each: VERDICT_PRIORITIES[each.verdict])
        if tensor.verdict == "pass":
            tensor = max(reversed(list(self.tensors.values())), key=lambda each: each.bound_used)
        return tensor.name, self._get_worst_sample(tensor)

    def detail(self, tensor: str | None = None, sample: int | None = None) -> ElementwiseComparison:
        """Return one sample of a tensor, element by element; by default the worst."""
        tensor, sample = self.resolve_selection(tensor, sample)
        return self._compare_elements(tensor, sample)

    def compute_reference(self, sample: int = 0) -> dict[str, np.ndarray]:
        """Return the float64 reference of the checked tensors, computed from the inputs only.

        ``detail`` starts from the device's own intermediates. Against these values, an error
        appears in every tensor to which it propagates.
        """
        output_names = tuple(self.tensors)
        graph = self.model.get_or_compute(
            (self.graph, "free"), lambda: replace(self.graph, requirements=())
        )
        runner = self.model.get_or_compute(
            (graph, output_names, True), lambda: Runner(graph, output_names, True)
        )
        input_values = self.batch.get_sample(self.resolve_selection(None, sample)[1]).arrays
        return runner.compute_results(Batch({name: input_values[name] for name in graph.inputs}))

    def explain(
        self,
        tensor: str | None = None,
        index: Sequence[int] | None = None,
        sample: int | None = None,
    ) -> Explanation:
        """Trace the arithmetic of one element, by default the worst, with the device's value."""
        tensor, sample = self.resolve_selection(tensor, sample)
        detail = self.detail(tensor, sample)
        index = _resolve_index(detail, index)
        subgraph = extract_subgraph(self.graph, [tensor], self.checker.known)
        inputs = get_subgraph_batch(subgraph, self.batch.get_sample(sample))

        def trace_element(graph: Graph) -> tuple[Step, ...]:
            return trace_steps(graph, _compute_all_tensors(graph, inputs), index)

        cause_trace = None
        for fault in self.faults:
            if fault.tensor == tensor and fault.cause is not None:
                cause_trace = fault.cause, trace_element(_build_profile([fault]).apply_to(subgraph))
        numbers = (x[index].item() for x in (detail.expected, detail.actual, detail.bound))
        expected, actual, bound = numbers
        caveat = describe_failing_inputs(self.graph, self.result, tensor, sample)
        return Explanation(
            tensor,
            index,
            sample,
            trace_element(subgraph),
            expected,
            actual,
            bound,
            cause_trace,
            caveat,
        )

    def blind_spots(self) -> list[FaultCoverage]:
        """List the catalogued faults that these inputs and tensors cannot detect."""
        inputs = self.batch.select_unchanged(self.graph.inputs)
        return [
            coverage
            for coverage in measure_fault_coverage(self.checker, inputs)
            if not coverage.samples
        ]

    def profile(self) -> Profile:
        """Return the profile that applies the diagnosed causes to the model."""
        diagnosed, base = _build_profile(self.faults), self.model.profile or Profile()
        if not diagnosed.nodes:
            raise JaxrefError("no cause was found, so no profile can be created")
        return base.add_variants(self.model.file.graph, diagnosed.nodes)

    def save_reproducer(
        self,
        folder: str | PathLike[str],
        fault: Fault | None = None,
        *,
        force: bool = False,
        protected: Iterable[Path] = (),
    ) -> None:
        """Save ``reproduce.py`` and the tensors of ``fault``'s operator, by default the first."""
        if not (fault := fault or next(iter(self.faults), None)) or not fault.region:
            raise JaxrefError("no operator is at fault, so there is nothing to reproduce")
        subgraph = extract_subgraph(self.graph, [fault.tensor], self.checker.known)
        sample = self.batch.get_sample(self.resolve_selection(fault.tensor, None)[1])
        batch = get_subgraph_batch(subgraph, sample)
        values = _compute_all_tensors(subgraph, batch)
        if names := [x for x, node in subgraph.producers.items() if node.source == fault.node]:
            reads = {x for node in subgraph.nodes if node.source != fault.node for x in node.reads}
            results = [name for name in names if name in reads or name == fault.tensor]
            subgraph = extract_subgraph(subgraph, results, set(values) - set(names))
        actual = batch.arrays[get_actual_key(fault.tensor)]
        save_reproducer(
            Path(folder),
            subgraph,
            values,
            actual if subgraph.outputs == (fault.tensor,) else None,
            OverwritePolicy(force, [*protected, *self.model.file.list_source_paths()]),
        )

    def resolve_selection(self, tensor: str | None, sample: int | None) -> tuple[str, int]:
        """Validate ``tensor`` and ``sample``, and replace None with the worst."""
        tensor = self.focus[0] if tensor is None else tensor
        if tensor not in self.tensors:
            raise JaxrefError(
                f"tensor {tensor!r} was not checked; the checked tensors are {list(self.tensors)}"
            )
        if sample is not None and not 0 <= sample < len(self.batch):
            raise JaxrefError(f"sample {sample} is outside 0..{len(self.batch) - 1}")
        return tensor, self._get_worst_sample(self.tensors[tensor]) if sample is None else sample

    def to_json(self) -> dict[str, Any]:
        """Return the report as JSON data. ``docs/checking.md`` describes it."""
        statistics = {name: _tensor_to_json(each) for name, each in self.tensors.items()}
        profile = self.result.profile
        return {
            "version": REPORT_VERSION,
            "model": self.graph.name,
            "verdict": self.verdict,
            "profile": None if profile is None else list(profile),
            "allow": list(self.result.allowances),
            "unchecked_outputs": list_unchecked_outputs(self.graph, self.result),
            "samples": self.result.samples,
            "outputs": {n: x for n, x in statistics.items() if n in self.graph.outputs},
            "intermediates": {n: x for n, x in statistics.items() if n not in self.graph.outputs},
            "faults": [_fault_to_json(fault) for fault in self.faults],
            "reasons": list(self.result.reasons),
            "settled_by": list(self.result.settled_by),
        }

    def to_table(self) -> dict[str, np.ndarray]:
        """Return columns with one row for each sample and tensor, as ``pandas.DataFrame`` takes."""
        return build_table(self.graph, self.result)

    def save_junit(self, path: str | PathLike[str], *, force: bool = False) -> None:
        """Write the report as JUnit XML, with a test case for each tensor."""
        description, outcomes = str(self), []
        conditions = describe_conditions(self.graph, self.result)
        for name, tensor in self.tensors.items():
            message = description
            if tensor.verdict == "pass":
                message = ", ".join([describe_verdict(tensor), *conditions])
                message = message if conditions or tensor.inherits else ""
            outcomes.append(Outcome(name, tensor.verdict, message))
        if all(outcome.status != self.verdict for outcome in outcomes):
            outcomes.append(Outcome("(the whole graph)", self.verdict, description))
        policy = OverwritePolicy(force, self.model.file.list_source_paths())
        write_junit(Path(path), self.graph.name, outcomes, policy)

    def to_html(self) -> str:
        """Return the report as one self-contained HTML page, with plots."""
        from jaxref.api.reporting.html_report import render_report

        return render_report(self, whole_page=True)

    def explore(self) -> Any:
        """Return a Jupyter widget that steps through tensors, samples and channels."""
        from jaxref.api.reporting.widgets import explore_report

        return explore_report(self)

    def _repr_html_(self) -> str:
        from jaxref.api.reporting.html_report import render_report

        return render_report(self, whole_page=False)

    def _list_default_samples(self) -> list[int]:
        """Return the samples that are shown when none is specified, the most likely first."""
        names = [self.focus[0], *(fault.tensor for fault in self.faults), *self.tensors]
        samples = [self._get_worst_sample(self.tensors[name]) for name in names[:MAX_FAULTS_SHOWN]]
        return list(dict.fromkeys([*samples, 0]))

    def _get_worst_sample(self, tensor: TensorResult) -> int:
        if tensor.worst:
            return tensor.worst[0].sample
        sample = next(iter(tensor.failing_samples), int(tensor.bound_used_by_sample.argmax()))
        if isinstance(self.batch, RetainedBatch) and sample not in self.batch.retained:
            return max(self.batch.retained, key=lambda index: tensor.bound_used_by_sample[index])
        return sample

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return describe_result(self.graph, self.result)


def _resolve_index(detail: ElementwiseComparison, index: Sequence[int] | None) -> tuple[int, ...]:
    shape = detail.error_to_bound_ratio.shape
    if index is None:
        error = np.abs(detail.actual.astype(np.float64) - detail.expected)
        worst = np.where(
            detail.error_to_bound_ratio == detail.error_to_bound_ratio.max(),
            np.nan_to_num(error, nan=np.inf),
            -1,
        )
        return tuple(map(int, np.unravel_index(worst.argmax(), shape)))
    index = tuple(np.atleast_1d(index).tolist())
    if len(index) != len(shape) or not all(-n <= i < n for i, n in zip(index, shape, strict=True)):
        raise JaxrefError(f"index {list(index)} is out of range for the shape {list(shape)}")
    return tuple(i % extent for i, extent in zip(index, shape, strict=True))


def _compute_all_tensors(graph: Graph, sample: Batch) -> dict[str, np.ndarray]:
    """Return every tensor of ``graph``, for one sample."""
    computed = NodeExecutor(sample).run(graph, list(graph.producers))
    return {**graph.constants, **sample.arrays, **{name: x[0, ...] for name, x in computed.items()}}


def _build_profile(faults: Sequence[Fault]) -> Profile:
    variant_ids = [(fault, f"{fault.cause}:{fault.form}".rstrip(":")) for fault in faults]
    return Profile(
        nodes={
            source.name: [description]
            for fault, description in variant_ids
            for source in fault.faulty_operators
        }
    )


def _tensor_to_json(tensor: TensorResult) -> dict[str, Any]:
    fields = vars(tensor) | {"worst": list(map(asdict, tensor.worst))}
    fields |= {x: getattr(tensor, x) for x in ("relative_rms_error", "detection_threshold")}
    internal = ("statistics", "replayed_samples", "unpredictable_samples", "is_pooled_outlier")
    for name in ("name", *internal):
        del fields[name]
    return to_json_data(fields)


def _fault_to_json(fault: Fault) -> dict[str, Any]:
    return {
        "node": fault.node and fault.node.name,
        "kind": fault.node and fault.node.kind,
        "cause": fault.cause,
        "form": fault.form or None,
        "summary": fault.summary,
        "alternatives": list(fault.alternatives),
        "tensor": fault.tensor,
        "region": [source.name for source in fault.region],
    }
