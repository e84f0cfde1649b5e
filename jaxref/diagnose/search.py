"""Identifying the cause of a fault, by replaying its region under each catalogued variant."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxref.diagnose.candidates import FaultCandidate, list_fault_candidates
from jaxref.diagnose.patterns import describe_pattern
from jaxref.graph import Graph
from jaxref.passes.patterns import find_factor_dtypes
from jaxref.passes.rewriting import extract_subgraph
from jaxref.passes.variants import is_applicable
from jaxref.runtime.batch import Batch
from jaxref.runtime.node_executor import NodeExecutor
from jaxref.tensors import is_float
from jaxref.tensors.conversion import compare_equal_or_nan
from jaxref.verify.actual_tensors import get_actual_key, get_subgraph_batch, select_samples
from jaxref.verify.checker import SIMULATION_RULE, Checker
from jaxref.verify.results import ElementwiseComparison, Fault, Result, TensorResult

DEFAULT_TIMEOUT = 30.0
"""The default timeout of a diagnosis, in seconds."""

_SCREENED_ELEMENTS, _SCREENED_SAMPLES = 1 << 18, 16
_MAX_CONFIRMATIONS, _MAX_SIMULATED_RESIDUAL = 8, 0.4
# With many operators and few elements, some variant will match by chance. A cause is reported only
# up to this false-match probability.
_MAX_FALSE_MATCH_PROBABILITY = 0.01


@dataclass(frozen=True)
class CandidateResult:
    candidate: FaultCandidate
    graph: Graph
    residual: float
    """The device's distance from this variant, over its distance from the reference."""
    summary: str


def diagnose_faults(
    checker: Checker,
    batch: Batch,
    result: Result,
    get_detail: Callable[[str, int], ElementwiseComparison],
    budget: float = DEFAULT_TIMEOUT,
    sample_indices: Sequence[int] | None = None,
) -> Result:
    """Set each fault's cause or, if no variant reproduces it, a description of its pattern.

    ``get_detail(tensor, sample)`` compares elements by the rule that produced ``result``. If
    ``batch`` has only some of the samples of ``result``, ``sample_indices`` lists them.
    """
    deadline, faults = time.monotonic() + budget, []
    for index, fault in enumerate(result.faults):
        if time.monotonic() >= deadline:
            faults.append(fault)
            continue
        # Divide the remaining time among up to three faults.
        timeout = (deadline - time.monotonic()) / min(len(result.faults) - index, 3)
        tensor = result.tensors[fault.tensor]
        search = FaultSearch(
            checker.graph,
            checker.known,
            batch,
            _renumber_samples(tensor, sample_indices),
            time.monotonic() + timeout,
        )
        fault = search.find_cause(fault) if fault.tensor in checker.graph.producers else fault
        if fault.cause is None:
            if (pattern := tensor.reason) is None:
                sample, layout = tensor.worst[0].sample, checker.graph.tensors[tensor.name].layout
                pattern = describe_pattern(get_detail(tensor.name, sample), layout)
                pattern = f"in sample {sample}, the worst, " * ((result.samples or 1) > 1) + pattern
            fault = replace(fault, summary=pattern + search.describe_timeout(budget))
        faults.append(fault)
    return replace(result, faults=tuple(faults))


def _renumber_samples(tensor: TensorResult, sample_indices: Sequence[int] | None) -> TensorResult:
    """Return ``tensor`` with its failing samples as positions in ``sample_indices``."""
    if sample_indices is None:
        return tensor
    positions = {sample: position for position, sample in enumerate(sample_indices)}
    worst = (replace(x, sample=positions[x.sample]) for x in tensor.worst if x.sample in positions)
    failing = (positions[sample] for sample in tensor.failing_samples if sample in positions)
    return replace(tensor, worst=tuple(worst), failing_samples=tuple(failing))


class FaultSearch:
    """The search for the variant that explains one tensor."""

    def __init__(
        self,
        graph: Graph,
        known: Collection[str],
        batch: Batch,
        tensor: TensorResult,
        deadline: float,
    ) -> None:
        self._name, self._deadline = tensor.name, deadline
        self._evaluated_count, self._timed_out = 0, False
        self._graph = extract_subgraph(graph, [tensor.name], known)
        self._batch = get_subgraph_batch(self._graph, batch)
        self._tensor = tensor
        self._residuals: set[float] = set()

    def find_cause(self, fault: Fault) -> Fault:
        """Return the fault with its cause, if one is found."""
        screened = self._select_screening_samples()
        self._executor = NodeExecutor(screened)
        self._actual = screened.get_rows(get_actual_key(self._name), 0, len(screened))
        self._reference = self._simulate_graph(self._graph)
        self._distance = _measure_distance(self._actual, self._reference)
        candidates = list_fault_candidates(self._graph, has_time=self._has_time)
        graph_results = list(self._evaluate_candidates(candidates))
        matches = self._confirm_candidates(graph_results)
        # The variant with the smallest residual at all operators is the likeliest at a single one.
        ranked = matches or sorted(
            graph_results, key=lambda result: (result.residual == 1, result.residual)
        )
        single_candidates = dict.fromkeys(
            single for result in ranked for single in result.candidate.split_by_source()
        )
        single_results = self._evaluate_candidates(
            filter(None, (x.apply_to(self._graph) for x in single_candidates if self._has_time()))
        )
        matches = (
            self._confirm_candidates(
                single_results if matches else _take_until_exact(single_results)
            )
            + matches
        )
        if not matches or (
            len(fault.region) > 1
            and self._estimate_false_match_probability() > _MAX_FALSE_MATCH_PROBABILITY
        ):
            return fault
        closest = min(matches, key=lambda result: result.residual)
        best = closest.candidate
        if best.variant.is_hardware and not closest.residual:
            matches = [result for result in matches if not result.residual]
        alternatives = [
            result.candidate for result in matches if result.candidate.variant is not best.variant
        ]
        return replace(
            fault,
            node=best.sources[0] if len(best.sources) == 1 else None,
            cause=best.variant.name,
            form=best.form,
            summary=closest.summary,
            alternatives=tuple(
                dict.fromkeys(alternative.variant.name for alternative in alternatives)
            ),
            faulty_operators=best.sources,
        )

    def describe_timeout(self, budget: float) -> str:
        """Return a suffix for the summary if the search timed out, else an empty string."""
        suffix = f"; the search timed out after {budget:g} s and {self._evaluated_count} variants"
        return suffix * self._timed_out

    def _has_time(self) -> bool:
        self._timed_out = time.monotonic() > self._deadline
        return not self._timed_out

    def _select_screening_samples(self) -> Batch:
        """Select a few samples, failing and passing, on which to try every variant."""
        largest = max(self._graph.tensors[name].size for name in self._graph.producers)
        count = min(max(_SCREENED_ELEMENTS // max(largest, 1), 1), _SCREENED_SAMPLES)
        failing = [
            *(mismatch.sample for mismatch in self._tensor.worst[:1]),
            *self._tensor.failing_samples[: count // 2 + 1],
        ]
        samples = list(dict.fromkeys([*failing, *range(min(count, len(self._batch)))]))[:count]
        return select_samples(self._batch, samples)

    def _simulate_graph(self, graph: Graph) -> np.ndarray:
        return self._executor.run(graph, [self._name])[self._name]

    def _evaluate_candidates(
        self, faulty: Iterable[tuple[FaultCandidate, Graph]]
    ) -> Iterator[CandidateResult]:
        for candidate, graph in faulty:
            if not self._has_time():
                return
            if graph.tensors[self._name].shape == self._graph.tensors[self._name].shape:
                self._evaluated_count += 1
                simulated = self._simulate_graph(graph)
                residual = _measure_distance(self._actual, simulated) / (self._distance or 1)
                self._residuals.add(residual)
                if (summary := self._describe_match(candidate, residual == 0)) is None:
                    continue
                if candidate.variant.allow:
                    # The variant's bounds admit a drift, which may hide what the variant explains.
                    distances = [
                        _measure_after_gain(self._actual, x) for x in (simulated, self._reference)
                    ]
                    residual = min(residual, distances[0] / (distances[1] or 1))
                yield CandidateResult(candidate, graph, residual, summary)

    def _describe_match(self, candidate: FaultCandidate, bit_exact: bool) -> str | None:
        """Return the summary of a match, or None if the variant does not accept this one."""
        variant, graph = candidate.variant, self._graph
        if variant.describe is None:
            return variant.summary + (f" ({candidate.form})" if candidate.form else "")
        nodes = (node for node in graph.nodes if node.source in candidate.sources)
        summaries = [
            variant.describe(candidate.form, find_factor_dtypes(graph, node.reads[:2]), bit_exact)
            for node in nodes
            if is_applicable(variant, node)
        ]
        summary = max(filter(None, summaries), key=len, default=None)
        if summary and variant.is_hardware and len(self._actual) < len(self._batch):
            return f"{summary}. Bits were compared in {len(self._actual)} of the samples"
        return summary

    def _confirm_candidates(self, results: Iterable[CandidateResult]) -> list[CandidateResult]:
        """Return the ``results`` under which the device passes a full check of all samples."""
        exact = self._tensor.rule == "exact" and not is_float(self._actual.dtype)
        # The spread of simulated devices may be wide enough to accept an unrelated variant.
        is_simulated = self._tensor.rule == SIMULATION_RULE
        max_residual = 0 if exact else _MAX_SIMULATED_RESIDUAL if is_simulated else 0.8
        close = sorted((x for x in results if x.residual <= max_residual), key=lambda x: x.residual)
        if exact and len(self._actual) == len(self._batch):
            return close
        confirmed: list[CandidateResult] = []
        for index, result in enumerate(close[:_MAX_CONFIRMATIONS]):
            if (confirmed or (index and is_simulated)) and time.monotonic() > self._deadline:
                break
            verdict = Checker(result.graph, [self._name], None).check_batch(self._batch).verdict
            # An inconclusive verdict confirms a candidate only if its residual is small.
            if verdict == "pass" or (verdict == "inconclusive" and result.residual < 0.1):
                confirmed.append(result)
        return confirmed

    def _estimate_false_match_probability(self) -> float:
        """Estimate the probability that some evaluated candidate matches an unrelated fault."""
        size = self._actual.size
        mismatch_count = int(np.count_nonzero(self._actual != self._reference))
        log_index_choices = (
            math.lgamma(size + 1)
            - math.lgamma(mismatch_count + 1)
            - math.lgamma(size - mismatch_count + 1)
        )
        errors = np.abs(self._actual.astype(np.float64) - self._reference.astype(np.float64))
        log_value_choices = (
            mismatch_count * 8.0
            if is_float(self._actual.dtype)
            else np.log(2 * errors[errors > 0]).sum()
        )
        return len(self._residuals) * math.exp(-log_index_choices - log_value_choices)


def _take_until_exact(results: Iterator[CandidateResult]) -> Iterator[CandidateResult]:
    for result in results:
        yield result
        if result.residual < 1e-3:
            return


def _measure_after_gain(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the distance after scaling ``expected`` to ``actual`` by least squares."""
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (actual, expected))
    with np.errstate(all="ignore"):
        return _measure_distance(a, b * (a * b).sum() / (b * b).sum())


def _measure_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return the summed difference, dominated by any unmatched NaN or infinity."""
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        # The square root keeps a few large differences from dominating many small ones.
        return float(
            np.sqrt(
                np.nan_to_num(np.abs(a - b)[~compare_equal_or_nan(a, b)], nan=1e100, posinf=1e100)
            ).sum()
            ** 2
        )
