"""Checking each tensor from a device, against a reference computed from its actual operands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxref.errors import UnpredictableError
from jaxref.graph import Graph, SourceOperator
from jaxref.graph.interpreter import create_requirement_error
from jaxref.runtime.batch import Batch
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.runtime.runner import Progress
from jaxref.tensors import is_float
from jaxref.verify.actual_tensors import get_actual_key
from jaxref.verify.bound_check import BoundCheck
from jaxref.verify.bounds import BoundedReference
from jaxref.verify.criteria import Criterion
from jaxref.verify.detection import estimate_undetected_squares
from jaxref.verify.error_statistics import (
    STATISTICS_DTYPE,
    compare_elements,
    compute_statistics,
    pool_statistics,
)
from jaxref.verify.merging import concatenate_results
from jaxref.verify.regions import Region, group_tensors
from jaxref.verify.replay_check import ReplayCheck
from jaxref.verify.results import (
    ElementwiseComparison,
    Fault,
    Result,
    TensorResult,
    Verdict,
    select_sample_statistics,
)
from jaxref.verify.simulation_check import Request, SimulationCheck, create_request
from jaxref.verify.statistics import describe_outlier, find_outliers, get_inconclusive_reason
from jaxref.verify.tensor_state import TensorState

SIMULATION_RULE = "simulated devices"
NO_NUMBERS = "no number was compared"


class Checker:
    """The compiled check of the tensors ``checked_names``. Batches hold the device's values."""

    def __init__(
        self,
        graph: Graph,
        checked_names: Sequence[str],
        criterion: Criterion | None,
        *,
        uses_tight_bounds: bool = True,
    ) -> None:
        self.graph = graph
        self.checked_names = tuple(
            sorted(checked_names, key=lambda name: graph.node_indices.get(name, -1))
        )
        self.known = frozenset(checked_names)
        self.criteria = {
            name: criterion
            if criterion and criterion.applies_to(graph.tensors[name].dtype)
            else None
            for name in checked_names
        }
        self._regions = {name: Region(graph, name, self.known) for name in self.checked_names}
        self._groups = group_tensors(graph, self.checked_names)
        self._deep_names = {
            name for name, x in self._regions.items() if self.criteria[name] is None and x.is_deep
        }
        compiler = NodeCompiler("bounds", synchronous=True)
        self._bound_checks = [
            BoundCheck(graph, criteria, self.known, compiler)
            for group in self._groups
            for criteria in [{x: self.criteria[x] for x in group if x not in self._deep_names}]
        ]
        self._replay_check = ReplayCheck(graph, self.known)
        self._simulation_check = SimulationCheck(graph, self.known, uses_tight_bounds)

    def check_batch(
        self, batch: Batch, progress: Progress | None = None, reported: bool = False
    ) -> Result:
        """Check every sample.

        ``reported`` says that the user gets this result: the bounds of its mismatches then matter,
        and every process of ``jax.distributed`` makes the call.
        """
        results: dict[str, TensorResult] = {}
        violations: dict[int, list[int]] = {}
        for group, bound_check in zip(self._groups, self._bound_checks, strict=True):
            shown_progress = progress if group is self._groups[-1] else None
            is_first_stage = not self._deep_names.intersection(group)
            states, violated = bound_check.check_batch(
                batch, shown_progress if is_first_stage else None, reported
            )
            violations |= violated
            for name in self._deep_names.intersection(group):
                statistics = np.zeros(len(batch), STATISTICS_DTYPE)
                states[name] = TensorState(name, statistics, np.zeros(len(batch), bool))
            for rule, samples in violated.items():
                source = self.graph.requirements[rule].source
                for name in states.keys() & self._find_dependent_tensors(source):
                    states[name].discard_samples(samples)
            requests = {
                name: request
                for name in group
                if (request := self._replay_and_select(batch, states[name], reported))
            }
            if requests:
                self._simulation_check.revise_states(batch, requests, shown_progress)
            results |= {name: self._conclude_tensor(batch, states[name]) for name in group}
        first_violations = {rule: batch.first_sample + x[0] for rule, x in violations.items()}
        ordered = [results[name] for name in self.checked_names]
        return self._summarize_results(batch.samples, ordered, first_violations)

    def merge_results(self, parts: Sequence[Result]) -> Result:
        """Return the result for the concatenation of the batches that gave ``parts``."""
        merged, results = concatenate_results(parts), []
        for name, tensor in merged.tensors.items():
            if tensor.verdict != "fail":
                reason = self._get_inconclusive_reason(name, tensor.statistics)
                tensor = replace(
                    tensor, verdict="inconclusive" if reason else "pass", reason=reason
                )
            results.append(replace(tensor, reason=None) if tensor.mismatches else tensor)
        result = self._summarize_results(merged.samples, results, dict(merged.violations))
        is_inconclusive = result.verdict == "inconclusive"
        return replace(result, settled_by=merged.settled_by if is_inconclusive else ())

    def compare_sample(
        self, batch: Batch, result: Result, name: str, sample: int
    ) -> ElementwiseComparison:
        """Return one sample of a tensor, element by element, by the bounds that gave ``result``."""
        tensor = result.tensors[name]
        device_count = int(tensor.statistics["device_count"][sample])
        estimate = self._estimate_sample(batch, name, sample, device_count)
        values = batch.get_sample(sample)
        if sample in tensor.replayed_samples and not device_count:
            estimate = self._replay_check.widen_bounds(values, name, estimate).estimate
        estimate = jax.tree.map(lambda x: x[0, ...], estimate)
        return compare_elements(values.arrays[get_actual_key(name)], estimate, self.criteria[name])

    def _estimate_sample(
        self, batch: Batch, name: str, sample: int, device_count: int = 0
    ) -> BoundedReference:
        """Return one sample's reference and bounds, with a leading axis of extent 1."""
        if device_count or name in self._deep_names:
            return self._simulation_check.estimate_sample(batch, name, sample, device_count)
        bound_check = next(x for x in self._bound_checks if name in x.criteria)
        return bound_check.estimate_sample(batch, name, sample)

    def _replay_and_select(
        self, batch: Batch, state: TensorState, reported: bool
    ) -> Request | None:
        """Apply the replay check, and return the samples that then need a simulation."""
        name, region = state.name, self._regions[state.name]
        if name in self._deep_names:
            return create_request(region, state, False)
        if state.has_bounds and not region.is_quantized_chain:
            estimate_sample = partial(self._estimate_sample, batch, name)
            self._replay_check.revise_state(batch, state, region, estimate_sample, reported)
        statistics, spec = state.statistics, self.graph.tensors[name]
        statistics["undetected_squares"] = estimate_undetected_squares(statistics, state.failing)
        if not state.has_bounds:
            return None
        reason = get_inconclusive_reason(statistics, spec.size, is_float(spec.dtype))
        return create_request(region, state, reason is None)

    def _list_region_operators(self, name: str) -> tuple[SourceOperator, ...]:
        """Return the operators that lead from the known tensors to ``name``."""
        nodes = self._regions[name].nodes
        varying = [node for node in nodes if node.outputs[0] in self.graph.varying]
        return tuple(dict.fromkeys(node.source for node in varying or nodes))

    def _find_dependent_tensors(self, source: SourceOperator) -> frozenset[str]:
        """Return the checked tensors that an unpredictable operator leaves without a reference."""
        produced = (name for name, node in self.graph.producers.items() if node.source == source)
        return self.known & self.graph.find_downstream(produced)

    def _conclude_tensor(self, batch: Batch, state: TensorState) -> TensorResult:
        name, statistics, failing = state.name, state.statistics, state.failing
        worst = [mismatch for mismatch in state.worst if failing[mismatch.sample]]
        if not worst and statistics["mismatches"].any():
            sample = int(statistics["max_ratio"].argmax())
            actual = batch.get_rows(get_actual_key(name), sample, sample + 1)
            count = int(statistics["device_count"][sample])
            estimate = self._estimate_sample(batch, name, sample, count)
            worst = compute_statistics(actual, estimate, None, sample).worst
        mismatches, reason = int(statistics["mismatches"].sum()), None
        if not failing.any():
            reason = self._get_inconclusive_reason(name, statistics)
        elif not mismatches:
            first = int(failing.argmax())
            reason = state.reasons.get(first) or (
                batch.format_sample_prefix(first) + describe_outlier(statistics[first : first + 1])
            )
        rule = "derived bounds" if state.has_bounds else "exact"
        if name in self._deep_names or statistics["device_count"].any():
            rule = SIMULATION_RULE
        return TensorResult(
            name,
            "fail" if failing.any() else "inconclusive" if reason else "pass",
            str(self.criteria[name] or rule),
            self.graph.tensors[name].size * len(batch),
            mismatches,
            tuple(np.flatnonzero(failing).tolist()),
            tuple(worst),
            float(abs(statistics["max_error"].max())),
            float(statistics["max_ratio"].max()),
            reason,
            statistics=select_sample_statistics(statistics),
            replayed_samples=frozenset(state.replayed_samples),
            unpredictable_samples=tuple(sorted(state.unpredictable_samples)),
            is_pooled_outlier=len(batch) > 1 and _is_pooled_outlier(statistics),
        )

    def _get_inconclusive_reason(self, name: str, statistics: np.ndarray) -> str | None:
        spec, reason = self.graph.tensors[name], self._describe_vacuous_pass(name, statistics)
        return reason or get_inconclusive_reason(statistics, spec.size, is_float(spec.dtype))

    def _describe_vacuous_pass(self, name: str, statistics: np.ndarray) -> str | None:
        """Return why a pass compared no number, or None if it compared some."""
        # A NaN intermediate or an empty tensor is ordinary, beside outputs that hold numbers.
        outputs = [
            other for other in self.checked_names if other in self.graph.outputs
        ] or self.checked_names
        size = self.graph.tensors[name].size
        if name not in outputs:
            return None
        if not size:
            all_empty = not any(self.graph.tensors[other].size for other in outputs)
            return f"it is empty, so {NO_NUMBERS}" if all_empty else None
        if (statistics["nan_count"] == size).all():
            return f"its reference is all NaN for these inputs, so {NO_NUMBERS}"
        return None

    def _summarize_results(
        self, sample_count: int | None, results: list[TensorResult], violations: dict[int, int]
    ) -> Result:
        graph = self.graph
        reasons: list[str] = []
        tensors = {result.name: result for result in results}
        for index, sample in sorted(violations.items()):
            rule = graph.requirements[index]
            error = create_requirement_error(rule, None if sample_count is None else sample)
            if not isinstance(error, UnpredictableError):
                raise error
            reasons = reasons or [str(error)]
            for name in self._find_dependent_tensors(rule.source):
                if tensors[name].verdict == "pass":
                    tensors[name] = replace(
                        tensors[name], verdict="inconclusive", reason="unpredictable"
                    )
        failed_names = [result.name for result in results if result.verdict == "fail"]
        inconclusive = [result for result in results if result.verdict == "inconclusive"]
        reasons += [
            f"{result.name} cannot be checked: {result.reason}" for result in inconclusive[:3]
        ]
        readers = [
            x for x, node in graph.producers.items() if set(failed_names).intersection(node.reads)
        ]
        for name in self.known & graph.find_downstream(readers):
            tensors[name] = replace(tensors[name], inherits=True)
        regions = {name: self._list_region_operators(name) for name in failed_names}
        faults = [
            Fault(n, region, region[0] if len(region) == 1 else None)
            for n, region in regions.items()
        ]
        verdict: Verdict = "fail" if failed_names else "inconclusive" if reasons else "pass"
        result = Result(verdict, sample_count, tensors, tuple(faults), tuple(reasons))
        return replace(result, violations=violations)


def _is_pooled_outlier(statistics: np.ndarray) -> bool:
    """Test all samples as one, as if no two of their errors were correlated."""
    return bool(
        statistics["score_count"].any() and find_outliers(pool_statistics(statistics)).any()
    )
