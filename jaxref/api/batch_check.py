"""``BatchCheck``: checking one batch under the options of a call of ``check``."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxref.api.hardware_orders import find_closest_order
from jaxref.api.hints import add_allowance_hint, add_byte_order_hint
from jaxref.api.model import Model, Tensors
from jaxref.api.reporting.report import Report
from jaxref.api.snapshot import Snapshot, take_snapshot
from jaxref.api.streams import is_stream
from jaxref.api.validation import drop_inputs, reject_unused_allowances, reject_unused_names
from jaxref.diagnose.shapes import explain_shape
from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.graph import Graph
from jaxref.ops.core.rounding import F64
from jaxref.runtime.batch import Batch
from jaxref.runtime.policy import get_chunk_length
from jaxref.runtime.rows import RowSplit
from jaxref.runtime.runner import Progress, Runner
from jaxref.targets import Target, load_target
from jaxref.tensors import as_dtype
from jaxref.verify.actual_tensors import add_actual_tensors, get_tensor_name
from jaxref.verify.checker import Checker
from jaxref.verify.conclusive_tensors import find_conclusive_tensors
from jaxref.verify.criteria import Criterion
from jaxref.verify.results import Result

ALLOWANCES: dict[str, dict[str, Any]] = {
    "tf32": {"operand_bits": 10},
    "bf16-operands": {"operand_bits": 7},
    "f16-accumulator": {"accumulator": as_dtype("f16")},
    "bf16-accumulator": {"accumulator": as_dtype("bf16")},
    "winograd": {"winograd": True},
    "flush-subnormals": {"flush_subnormals": True},
}
EXPOSED_RUN_REASON = (
    "The outputs alone gave no verdict. This pass is for a second run that exposed intermediate"
    " tensors, which can prevent fusion"
)
# The most elements that splitting rows may add, by repeating actual tensors with no batch axis.
_MAX_REPEATED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class BatchCheck:
    """A model and the options of ``check``."""

    model: Model
    target: str | None
    outputs: Sequence[str] | None
    names: Mapping[str, str] | None
    allow: tuple[str, ...]
    criterion: Criterion | None
    explains_shapes: bool
    progress: Progress | None

    def check_tensors(self, inputs: Tensors, actual: Tensors) -> Report:
        """Check ``actual``, or the target's results, for one batch of ``inputs``."""
        graph, batch = self.model.bind(inputs)
        reject_unused_names(self.names, actual, graph)

        def check_actual(tensors: Tensors) -> Report:
            return self._check_rows(graph, self.add_actual(graph, batch, tensors))

        if self.target is None:
            report = check_actual(actual)
        else:
            run_target = partial(self.run_target, graph, batch)
            report = _check_target(graph, self.list_required_names(graph), check_actual, run_target)
        return self.try_other_orders(report, lambda other: other.check_tensors(inputs, actual))

    def list_required_names(self, graph: Graph) -> tuple[str, ...]:
        """Return the tensors of which actual values are required."""
        names = dict.fromkeys(graph.outputs if self.outputs is None else self.outputs)
        # This rejects unknown names, and resolves aliases.
        return tuple(
            self.model.map_tensors_to_names(names, (), _list_visible_names(graph), "tensor")
        )

    def resolve_actual(self, graph: Graph, inputs: Batch | None, actual: Tensors) -> dict[str, Any]:
        """Return ``actual`` by the model's names. It may repeat ``inputs``, if those are given."""
        if self.names is not None and isinstance(actual, Mapping):
            actual = _rename_tensors(actual, self.names)
        if inputs is not None:
            actual = drop_inputs(self.model, graph, inputs, actual)
        tensors = resolve_actual_tensors(self.model, graph, actual, self.list_required_names(graph))
        reject_unused_allowances(self.allow, self.criterion, [graph.tensors[x] for x in tensors])
        return tensors

    def add_actual(self, graph: Graph, inputs: Batch, actual: Tensors) -> Batch:
        """Return the batch of ``inputs`` and ``actual``, which is validated against ``graph``."""
        tensors = self.resolve_actual(graph, inputs, actual)
        allowed_graph = apply_allowances(graph, self.allow)
        return _create_actual_batch(allowed_graph, inputs, tensors, self.explains_shapes)

    def run_target(self, graph: Graph, inputs: Batch, names: Sequence[str]) -> Tensors:
        """Return the target's values of the tensors ``names``."""
        return _run_target(load_target(str(self.target)), self.model, graph, inputs, names)

    def check_snapshot(
        self, graph: Graph, snapshot: Snapshot, split: RowSplit | None = None
    ) -> Report:
        """Check a batch of the inputs and actual tensors of ``graph``, or the rows of ``split``."""
        model, allow, criterion = self.model, self.allow, self.criterion
        _reject_float64_underflow(model, graph, snapshot.select_arrays(graph.inputs))
        names = list_actual_names(snapshot)
        allowed_graph = model.get_or_compute((graph, allow), lambda: apply_allowances(graph, allow))
        if self.target is not None and graph.allow.six_digit_values:
            # A target is given the attributes as they were parsed, so for it they are exact.
            exact_attributes = replace(
                allowed_graph, allow=replace(allowed_graph.allow, six_digit_values=())
            )
            allowed_graph = model.get_or_compute(
                (allowed_graph, "target"), lambda: exact_attributes
            )
        key = (allowed_graph, frozenset(names), criterion)
        checker = model.get_or_compute(key, lambda: Checker(allowed_graph, names, criterion))
        format_criteria = (
            None
            if criterion is not None or allow or model.profile
            else model.file.create_result_criteria(names)
        )
        result = (
            format_criteria.check_batch(snapshot, self.progress)
            if format_criteria
            else checker.check_batch(snapshot, self.progress, reported=True)
        )
        if split is not None and (reasons := self._test_rows_together(split, snapshot, result)):
            failure: dict[str, Any] = {
                "verdict": "fail",
                "failing_samples": tuple(range(len(snapshot))),
            }
            failed = {x: replace(result.tensors[x], reason=reasons[x], **failure) for x in reasons}
            result = checker.merge_results([replace(result, tensors={**result.tensors, **failed})])
        if result.verdict == "inconclusive" and not format_criteria and not snapshot.first_sample:
            result = replace(result, settled_by=find_conclusive_tensors(checker, snapshot, result))
        result = add_byte_order_hint(_add_conditions(result, model, allowed_graph, allow), snapshot)
        return Report(model, checker, snapshot, result, format_criteria or checker)

    def try_other_orders(self, report: Report, recheck: Callable[["BatchCheck"], Report]) -> Report:
        """Return ``report``, or a better one for another summation order of a hardware profile."""
        hardware = None if self.model.profile is None else self.model.profile.get_hardware()
        if hardware is None or self.criterion is not None or report.passed:
            return report

        def check_model(model: Model, allow: list[str]) -> Report:
            return recheck(replace(self, model=model, allow=(*self.allow, *allow), progress=None))

        return find_closest_order(report, hardware, check_model)

    def suggest_allowance(
        self, report: Report, inputs: Tensors, actual: Tensors, timeout: float
    ) -> Result:
        """Return a failing report's result, with the allowance that passes it if there is one."""
        # A criterion ignores allowances, and a stream cannot be read again.
        if self.criterion is not None or is_stream(inputs) or is_stream(actual):
            return report.result

        def recheck(name: str) -> Report:
            other = replace(self, allow=(*self.allow, name), progress=None)
            return other.check_tensors(inputs, actual)

        return add_allowance_hint(report, recheck, timeout)

    def _test_rows_together(self, split: RowSplit, rows: Batch, result: Result) -> dict[str, str]:
        """Return why each tensor fails as a whole, although none of its rows does.

        A row may be too short to show a bias. The pooled statistics overstate the evidence, since
        rows share some errors, so a check of the whole tensor decides.
        """
        names = [
            x.name for x in result.tensors.values() if x.is_pooled_outlier and x.verdict != "fail"
        ]
        if not names or (whole := split.merge_batch(rows, get_tensor_name)) is None:
            return {}
        graph = self.model.specialize_graph(whole.select_arrays(split.graph.inputs).arrays)
        if self.model.row_splitter.find_split(graph, whole) is None:
            return {}
        tensors = replace(self, progress=None).check_snapshot(graph, Snapshot(whole.arrays)).tensors
        scope = f"over samples {rows.first_sample} to {rows.first_sample + len(rows) - 1} together"
        return {
            name: f"{scope}, {tensors[name].reason or 'some elements fail'}"
            for name in names
            if tensors[name].verdict == "fail"
        }

    def _check_rows(self, graph: Graph, whole: Batch) -> Report:
        """Check ``whole``, with each row of a symbolic batch axis as a sample where possible."""
        if (found := self.model.row_splitter.find_split(graph, whole)) is not None:
            split, row_count = found
            row_graph = self.model.row_splitter.limit_padding(split.graph, row_count, precise=True)
            repeated = set(list_actual_names(whole)) - split.axes.keys()
            copy_count = max(row_count, get_chunk_length(row_graph, precise=True))
            repeated_size = copy_count * sum(graph.tensors[name].size for name in repeated)
            if repeated <= split.shared_names and repeated_size <= _MAX_REPEATED_ELEMENTS:
                rows = split.split_batch(whole, row_count, get_tensor_name)
                report = self.check_snapshot(row_graph, take_snapshot(rows), split)
                if row_count == 1:
                    report.result = replace(report.result, samples=None)
                return report
        return self.check_snapshot(graph, take_snapshot(whole))


def list_actual_names(batch: Batch) -> list[str]:
    """Return the tensors of which ``batch`` holds the device's values."""
    return [name for key in batch.arrays if (name := get_tensor_name(key)) != key]


def _reject_float64_underflow(model: Model, graph: Graph, batch: Batch) -> None:
    """Raise if the float64 reference of a float64 model would lose a subnormal value."""
    if any(
        graph.tensors[name].dtype == F64
        for name in (*graph.inputs, *graph.constants, *graph.computed)
    ):
        outputs = graph.outputs
        runner = model.get_or_compute((graph, outputs, True), lambda: Runner(graph, outputs, True))
        # The check itself reports a violated requirement.
        with suppress(UnpredictableError):
            runner.write_results({}, batch)


def _list_visible_names(graph: Graph) -> tuple[str, ...]:
    constants = (name for name in graph.constants if name not in graph.hidden)
    return (*graph.outputs, *graph.computed, *constants)


def resolve_actual_tensors(
    model: Model, graph: Graph, tensors: Tensors, required: Sequence[str]
) -> dict[str, Any]:
    """Return the device's tensors by their names in ``graph``. They must include ``required``."""
    actual_tensors = model.map_tensors_to_names(
        tensors, required, _list_visible_names(graph), "tensor"
    )
    if missing := [name for name in required if name not in actual_tensors]:
        raise JaxrefError(
            f"actual values of {missing} are missing; pass them, or name the outputs to check"
        )
    if not actual_tensors:
        raise JaxrefError("there is no tensor to check")
    return actual_tensors


def _create_actual_batch(
    graph: Graph, inputs: Batch, actual_tensors: Mapping[str, Any], should_diagnose: bool
) -> Batch:
    try:
        return add_actual_tensors(graph, inputs, actual_tensors)
    except JaxrefError as error:
        arrays = {
            name: np.asarray(x)
            for name, x in actual_tensors.items()
            if isinstance(x, np.ndarray | jax.Array)
        }
        if should_diagnose and (cause := explain_shape(graph, inputs, arrays)):
            raise JaxrefError(
                f"{str(error).partition('. The extents')[0]}. The cause is {cause}"
            ) from None
        raise


def _check_target(
    graph: Graph,
    required: Sequence[str],
    check_tensors: Callable[[Tensors], Report],
    run_target: Callable[[Sequence[str]], Tensors],
) -> Report:
    """Check a target, and request intermediate tensors only if the verdict needs them."""
    upstream_names = [
        name
        for node in graph.list_required_nodes(required)
        for name in node.outputs
        if name not in graph.hidden
    ]

    def check_exposed(intermediates: Sequence[str]) -> Report:
        exposed = check_tensors(run_target([*required, *intermediates]))
        if exposed.passed:
            exposed.result = exposed.result.add_warning(EXPOSED_RUN_REASON)
        return exposed

    report = check_tensors(run_target(required))
    if report.result.settled_by and report.verdict == "inconclusive":
        report = check_exposed(report.result.settled_by)
    if report.passed or set(upstream_names) <= set(report.tensors):
        return report
    full_report = check_exposed(upstream_names)
    # Exposing every tensor prevents fusion. Keep a failure that occurs only with fusion.
    return report if report.verdict == "fail" and full_report.verdict != "fail" else full_report


def validate_allowances(allow: Sequence[str]) -> None:
    """Raise unless each of ``allow`` is a key of ``ALLOWANCES``."""
    if unknown := [name for name in allow if name not in ALLOWANCES]:
        raise JaxrefError(f"cannot allow {unknown[0]!r}; the choices are {', '.join(ALLOWANCES)}")


def apply_allowances(graph: Graph, allow: Sequence[str]) -> Graph:
    """Return ``graph`` with the ``ALLOWANCES`` named in ``allow``."""
    validate_allowances(allow)
    settings = {
        key: x for name in ALLOWANCES if name in allow for key, x in ALLOWANCES[name].items()
    }
    return replace(graph, allow=replace(graph.allow, **settings)) if settings else graph


def _add_conditions(result: Result, model: Model, graph: Graph, allow: Sequence[str]) -> Result:
    """Record the profile and the allowances, including the one that ``fpmath_mode`` declares."""
    profile = model.profile or model.forward_profile
    declared = {"operand_bits": graph.allow.operand_bits}
    return replace(
        result,
        profile=None if profile is None else tuple(profile.list_variants()),
        allowances=tuple(name for name, x in ALLOWANCES.items() if name in allow or x == declared),
    )


def _rename_tensors(tensors: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    renamed = {names.get(name, name): values for name, values in tensors.items()}
    if len(renamed) < len(tensors):
        raise JaxrefError("the name map maps two of the device's tensors to the same name")
    return renamed


def _run_target(
    target: Target, model: Model, graph: Graph, batch: Batch, output_names: Sequence[str]
) -> dict[str, np.ndarray]:
    target.validate_format(graph.format)
    samples = [batch.get_sample(index).arrays for index in range(len(batch))]
    requested_names = list(dict.fromkeys([*output_names, *graph.outputs]))
    results = target.run(model.file, graph, samples, requested_names)
    returned_names = [name for name in results[0] if name in output_names]
    if batch.samples is None:
        return {name: results[0][name] for name in returned_names}
    return {name: np.stack([result[name] for result in results]) for name in returned_names}
