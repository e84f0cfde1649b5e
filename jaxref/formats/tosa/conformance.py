"""Checking the outputs of a TOSA test against the specification's result criteria."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError, UnpredictableError
from jaxref.formats.tosa import criteria
from jaxref.formats.tosa.document import Operation, convert_json
from jaxref.formats.tosa.execution import compute_outputs
from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.runner import Progress
from jaxref.tensors import is_float
from jaxref.verify.actual_tensors import get_actual_key
from jaxref.verify.error_statistics import MAX_LISTED_MISMATCHES
from jaxref.verify.merging import concatenate_results, merge_tensor_results
from jaxref.verify.results import (
    SAMPLE_STATISTICS_DTYPE,
    ElementwiseComparison,
    Fault,
    Mismatch,
    Result,
    TensorResult,
)

Values = dict[str, np.ndarray]

_CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
# The number of leading operands that hold the terms of each kind of sum.
_TERM_OPERAND_COUNTS = {
    **dict.fromkeys(_CONVOLUTIONS, 3),
    **{"MATMUL": 2, "FFT2D": 2, "RFFT2D": 1, "AVG_POOL2D": 1, "REDUCE_SUM": 1},
}
# The modes that depend on the operands, and the operators to which they apply.
_OPERATORS_BY_MODE: dict[str, Any] = {
    "ABS_ERROR": criteria.ARGUMENT_TERMS,
    "PRECOMPUTED": ("POW",),
    "RESCALE_INEXACT": ("RESCALE",),
    "DOT_PRODUCT": _TERM_OPERAND_COUNTS,
    "FP_SPECIAL": _TERM_OPERAND_COUNTS,
}


@dataclass(frozen=True)
class CheckedOutput:
    """An output, its rule, and the properties of its TOSA operator that the rule needs."""

    name: str
    rule: criteria.Rule
    kind: str = ""
    operands: tuple[str, ...] = ()
    local_bound: bool = False
    unsigned: tuple[bool, bool] = (False, False)
    """Whether a RESCALE's input and output are unsigned."""
    result_index: int = 0
    """The output's index among the operator's results."""


def parse_checked_output(name: str, rule_json: Any, operation: Operation | None) -> CheckedOutput:
    """Parse the rule for the output ``name``, which ``operation`` produces."""
    rule = convert_json(rule_json, criteria.Rule, f"a rule for {name!r}")
    if operation is None:
        return CheckedOutput(name, rule)
    attributes = operation.attribute
    return CheckedOutput(
        name,
        rule,
        operation.op,
        operation.inputs,
        attributes.local_bound,
        (attributes.input_unsigned, attributes.output_unsigned),
        operation.outputs.index(name),
    )


class ConformanceCheck:
    """The ``ResultCriteria`` of a test's outputs."""

    def __init__(self, graph: Graph, outputs: Sequence[CheckedOutput]) -> None:
        self.graph, self.outputs = graph, tuple(outputs)
        for output in outputs:
            mode, dtype = output.rule.mode, graph.tensors[output.name].dtype
            accepts_dtype = is_float(dtype) or mode in ("EXACT", "RESCALE_INEXACT")
            if output.kind not in _OPERATORS_BY_MODE.get(mode, [output.kind]) or not accepts_dtype:
                raise JaxrefError(
                    f"mode {mode} does not apply to {output.name!r}, the {dtype.name} result of"
                    f" {output.kind or 'no operator'}"
                )

    def check_batch(self, batch: Batch, progress: Progress | None = None) -> Result:
        """Check the actual tensors of every sample."""
        sample_results: dict[str, list[TensorResult]] = {output.name: [] for output in self.outputs}
        reasons: list[str] = []
        for sample in range(len(batch)):
            try:
                for name, (comparison, reason) in self._compare_outputs(batch, sample).items():
                    prefix = batch.format_sample_prefix(sample)
                    sample_results[name].append(
                        _summarize_comparison(name, comparison, reason and prefix + reason)
                    )
            except UnpredictableError as error:
                prefix = f"sample {batch.first_sample + sample}: " * (batch.samples is not None)
                reasons.append(prefix + str(error))
                for name, results in sample_results.items():
                    results.append(
                        TensorResult(
                            name,
                            "inconclusive",
                            "",
                            0,
                            reason="unpredictable",
                            unpredictable_samples=(0,),
                        )
                    )
            if progress is not None:
                progress(sample + 1, len(batch))
        tensors = {
            output.name: replace(
                merge_tensor_results(sample_results[output.name]), rule=str(output.rule)
            )
            for output in self.outputs
        }
        faults = tuple(
            self._create_fault(name) for name in tensors if tensors[name].verdict == "fail"
        )
        verdict: Any = "fail" if faults else "inconclusive" if reasons else "pass"
        return Result(verdict, batch.samples, tensors, faults, tuple(reasons[:1]))

    def merge_results(self, parts: Sequence[Result]) -> Result:
        """Return the result for the concatenation of the batches that gave ``parts``."""
        return concatenate_results(parts)

    def compare_sample(
        self, batch: Batch, _result: Result, name: str, sample: int
    ) -> ElementwiseComparison:
        """Return the elementwise comparison of one sample of an output."""
        return self._compare_outputs(batch, sample)[name][0]

    def _create_fault(self, name: str) -> Fault:
        region = tuple(
            dict.fromkeys(node.source for node in self.graph.list_required_nodes([name]))
        )
        return Fault(name, region, region[0] if len(region) == 1 else None)

    def _compare_outputs(
        self, batch: Batch, sample: int
    ) -> dict[str, tuple[ElementwiseComparison, str | None]]:
        graph, arrays = self.graph, batch.get_sample(sample).arrays
        names = [output.name for output in self.outputs]
        operand_names = [
            n
            for output in self.outputs
            if output.rule.mode in _OPERATORS_BY_MODE
            for n in output.operands
        ]
        input_values = {name: arrays[name] for name in graph.inputs}
        with np.errstate(all="ignore"):
            if set(operand_names) & set(graph.producers):
                input_values |= compute_outputs(graph, input_values, operand_names, True)
            values = {**graph.constants, **input_values}
            references = compute_outputs(graph, input_values, names, True)
            return {
                output.name: self._apply_rule(
                    output,
                    arrays[get_actual_key(output.name)],
                    references[output.name],
                    values,
                )
                for output in self.outputs
            }

    def _apply_rule(
        self,
        output: CheckedOutput,
        actual: np.ndarray,
        reference: np.ndarray,
        values: Values,
    ) -> tuple[ElementwiseComparison, str | None]:
        rule, dtype = output.rule, actual.dtype

        def get_operand(index: int) -> np.ndarray:
            return values[output.operands[index]].astype(np.float64)

        match rule.mode:
            case "EXACT":
                return criteria.compare_exact(actual, reference), None
            case "ULP":
                return criteria.compare_ulps(actual, reference, rule), None
            case "RESCALE_INEXACT":
                operands = [values[name] for name in output.operands]
                return criteria.compare_inexact_rescale(actual, operands, output.unsigned), None
            case "DOT_PRODUCT" | "FP_SPECIAL":
                terms = [get_operand(index) for index in range(_TERM_OPERAND_COUNTS[output.kind])]
                return self._compare_sums(output, actual, reference, terms, values)
            case "ABS_ERROR":
                argument_term = criteria.ARGUMENT_TERMS[output.kind](np.abs(get_operand(0)))
                tolerance = criteria.compute_function_tolerance(
                    reference, argument_term, dtype, rule
                )
            case "PRECOMPUTED":
                tolerance = criteria.compute_power_tolerance(
                    reference, get_operand(0), get_operand(1), dtype
                )
            case "MAX_RELATIVE":
                tolerance = criteria.compute_resize_tolerance(dtype, rule)
            case "REDUCE_PRODUCT":
                tolerance = criteria.compute_product_tolerance(reference, dtype, rule)
        return criteria.compare_interval(actual, reference, tolerance), None

    def _compare_sums(
        self,
        output: CheckedOutput,
        actual: np.ndarray,
        reference: np.ndarray,
        terms: list[np.ndarray],
        values: Values,
    ) -> tuple[ElementwiseComparison, str | None]:
        def compute_reference(*operands: np.ndarray) -> np.ndarray:
            input_values = values | dict(zip(output.operands, operands, strict=False))
            names = [output.name for output in self.outputs]
            return compute_outputs(self.graph, input_values, names, True)[output.name]

        tiny = criteria.get_precision(self.graph.tensors[output.operands[0]].dtype)[1]
        magnitudes = [np.maximum(np.abs(term), tiny) for term in terms]
        if output.kind in _CONVOLUTIONS:
            absolute_sum = compute_reference(
                magnitudes[0] if output.local_bound else _fill_with_maximum(magnitudes[0]),
                *magnitudes[1:],
            )
            if not np.isfinite(terms[1]).all():
                reference = _convolve_skipping_padding(compute_reference, *terms)
        elif "FFT" in output.kind:
            is_imaginary = output.result_index == 1
            magnitudes = (
                magnitudes if output.local_bound else list(map(_fill_with_maximum, magnitudes))
            )
            absolute_sum = _sum_fourier_magnitudes(magnitudes, reference.shape, is_imaginary, tiny)
        else:
            absolute_sum = compute_reference(*magnitudes)
        if output.rule.mode == "FP_SPECIAL":
            return criteria.compare_special_values(actual, reference, absolute_sum), None
        return criteria.compare_dot_product(actual, reference, absolute_sum, output.rule)


def _fill_with_maximum(magnitudes: np.ndarray) -> np.ndarray:
    """Replace all magnitudes with the maximum, which allows for algorithms that mix elements."""
    return np.full_like(magnitudes, magnitudes.max())


def _convolve_skipping_padding(
    convolve: Callable[..., np.ndarray], x: np.ndarray, w: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Convolve as the specification does: an infinite or NaN weight never multiplies padding."""

    def has_product(*pairs: tuple[np.ndarray, np.ndarray]) -> Any:
        return sum(convolve(a * 1.0, b * 1.0, np.zeros_like(bias)) for a, b in pairs) > 0

    reference = convolve(x, np.nan_to_num(w, posinf=1, neginf=-1), bias)
    for infinity in (np.inf, -np.inf):
        reference = reference + np.where(
            has_product((x > 0, w == infinity), (x < 0, w == -infinity)), infinity, 0
        )
    return np.where(
        has_product((x == 0, np.isinf(w)), (np.ones_like(x), np.isnan(w))), np.nan, reference
    )


def _sum_fourier_magnitudes(
    magnitudes: list[np.ndarray], shape: tuple[int, ...], is_imaginary: bool, tiny: float
) -> np.ndarray:
    """Sum the magnitudes of a transform's terms: each input magnitude times a cosine or sine."""
    _, height, width = magnitudes[0].shape
    # Both extents are powers of two, so every angle is a multiple of one step.
    steps = max(height, width, 4)
    half_turn = np.sin(2 * np.pi * np.arange(steps // 2) / steps)
    sines = np.maximum(np.tile(half_turn, 2), tiny)
    factors = [np.roll(sines, steps // 4), sines][:: -1 if is_imaginary else 1]
    rows, columns = (np.arange(0, steps, steps // extent) for extent in (height, width))
    # The angle indices are uniformly distributed over the multiples of gcd(frequencies, steps).
    is_uniform = all(magnitude.min() == magnitude.max() for magnitude in magnitudes)
    absolute_sum = np.zeros(shape)
    for u, v in np.ndindex(shape[1:]):
        if is_uniform:
            stride = math.gcd(int(rows[u]), int(columns[v]), steps)
            means = [factor[::stride].mean() for factor in factors]
            absolute_sum[:, u, v] = sum(
                x.item(0) * mean for x, mean in zip(magnitudes, means, strict=False)
            )
            continue
        angles = np.add.outer(u * rows, v * columns).ravel() & (steps - 1)
        for magnitude, factor in zip(magnitudes, factors, strict=False):
            absolute_sum[:, u, v] += magnitude.reshape(len(magnitude), -1) @ factor[angles]
    return absolute_sum * (height * width if is_uniform else 1)


def _summarize_comparison(
    name: str, comparison: ElementwiseComparison, reason: str | None
) -> TensorResult:
    ratios = comparison.error_to_bound_ratio.ravel()
    failing_indices, mismatches = np.flatnonzero(ratios > 1), []
    worst = np.argsort(-ratios[failing_indices], kind="stable")[:MAX_LISTED_MISMATCHES]
    for flat_index in failing_indices[worst]:
        index = tuple(map(int, np.unravel_index(flat_index, comparison.error_to_bound_ratio.shape)))
        numbers = (
            x[index].item() for x in (comparison.expected, comparison.actual, comparison.bound)
        )
        mismatches.append(Mismatch(0, index, *numbers))
    with np.errstate(all="ignore"):
        errors = np.abs(comparison.actual.astype(np.float64) - comparison.expected)
    has_failed = bool(mismatches or reason)
    max_error = float(np.max(errors, initial=0, where=np.isfinite(errors)))
    statistics = np.zeros(1, SAMPLE_STATISTICS_DTYPE)
    statistics["mismatches"], statistics["max_error"] = len(failing_indices), max_error
    statistics["max_ratio"] = max_ratio = float(ratios.max())
    for field, values in (("error_squares", errors), ("value_squares", comparison.expected)):
        statistics[field] = np.square(values[np.isfinite(errors)], dtype=np.float64).sum()
    statistics["undetected_squares"] = np.nan
    return TensorResult(
        name,
        "fail" if has_failed else "pass",
        "",
        ratios.size,
        len(failing_indices),
        (0,) * has_failed,
        tuple(mismatches),
        max_error,
        max_ratio,
        None if mismatches else reason,
        statistics=statistics,
    )
