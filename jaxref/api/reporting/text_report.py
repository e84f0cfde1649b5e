"""A check's result as text."""

import math
from collections.abc import Iterator, Sequence

from jaxref.graph import Graph
from jaxref.verify.results import Fault, Mismatch, Result, TensorResult

MAX_FAULTS_SHOWN = 10


def format_count(count: int, noun: str) -> str:
    """Return, for instance, "1 sample" or "1,000 samples"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[object], max_items: int = 8) -> str:
    """Join the first ``max_items`` items, and append the count of the others."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix


def format_headline(graph: Graph, result: Result) -> str:
    """Return the verdict with its scope, rule and conditions, in one line."""
    rules = " and ".join(dict.fromkeys(tensor.rule for tensor in result.tensors.values()))
    scope = format_count(result.samples or 1, "sample"), format_count(len(result.tensors), "tensor")
    parts = [graph.name, *scope, f"rule: {rules}", *describe_conditions(graph, result)]
    return f"{result.verdict.upper()}: {', '.join(parts)}"


def describe_conditions(graph: Graph, result: Result) -> list[str]:
    """Return a phrase for each way in which the check is weaker than the default one."""
    conditions = []
    if result.profile is not None:
        conditions.append(f"under a profile ({format_list(result.profile, 3) or 'empty'})")
    if result.allowances:
        conditions.append(f"allowing {' and '.join(result.allowances)}")
    if unchecked := list_unchecked_outputs(graph, result):
        conditions.append(f"{len(unchecked):,} of {len(graph.outputs):,} outputs not checked")
    return conditions


def list_unchecked_outputs(graph: Graph, result: Result) -> list[str]:
    """Return the model's outputs that were not checked."""
    return [name for name in graph.outputs if name not in result.tensors]


def describe_verdict(tensor: TensorResult) -> str:
    """Return one tensor's verdict, with a note if it passes downstream of a failing tensor."""
    return tensor.verdict + ", on failing inputs" * (tensor.verdict == "pass" and tensor.inherits)


def format_location(fault: Fault) -> str:
    """Describe where the error of ``fault`` originates."""
    if fault.node is not None:
        return f"at {fault.node}"
    if fault.faulty_operators:
        return (
            f"at {format_count(len(fault.faulty_operators), 'operator')}:"
            f" {format_list(fault.faulty_operators, 4)}"
        )
    if len(fault.region) > 4:
        first, *_, last = fault.region
        return f"in one of the {len(fault.region)} operators from {first} to {last}"
    return (
        f"in one of {format_list(fault.region)}"
        if fault.region
        else f"in the constant {fault.tensor}"
    )


def format_cause(fault: Fault) -> str | None:
    """Describe the cause of ``fault``, or return None if it was not diagnosed."""
    if fault.summary is None:
        return None
    alternatives = (
        f" These data cannot distinguish it from: {format_list(fault.alternatives)}."
        if fault.alternatives
        else ""
    )
    return f"{fault.cause or 'unexplained'}: {fault.summary}.{alternatives}"


def describe_result(graph: Graph, result: Result) -> str:
    """Return the report that the terminal and a failed assertion show."""
    lines = [format_headline(graph, result)]
    for fault in result.faults[:MAX_FAULTS_SHOWN]:
        lines += ["", f"An error originates {format_location(fault)}."]
        if cause := format_cause(fault):
            lines.append(f"  Cause, {cause}" if fault.cause else f"  The cause is {cause}")
        lines += [
            f"  {line}" for line in _describe_failure(result.tensors[fault.tensor], result.samples)
        ]
    notes = list_notes(result)
    return "\n".join(lines + [""] * bool(result.faults and notes) + notes)


def list_notes(result: Result) -> list[str]:
    """Return the sentences at the end of a report."""
    lines = []
    if omitted := result.faults[MAX_FAULTS_SHOWN:]:
        lines.append(f"Errors also originate in {format_list([x.tensor for x in omitted])}.")
    passing = [tensor for tensor in result.tensors.values() if tensor.verdict == "pass"]
    if inheriting_names := [tensor.name for tensor in passing if tensor.inherits]:
        lines.append(
            "These pass only for the inputs that they read, which already fail:"
            f" {format_list(inheriting_names, 5)}."
        )
    if result.verdict == "pass":
        lines.append(_describe_margin(passing))
    lines += filter(None, [_describe_sensitivity(result)])
    lines += [
        f"{reason[0].upper() + reason[1:] if reason.startswith('op ') else reason}."
        for reason in result.reasons
    ]
    if result.settled_by:
        names = format_list(result.settled_by)
        lines.append(f"These intermediate tensors make the check conclusive: {names}.")
    return lines


def _describe_margin(tensors: Sequence[TensorResult]) -> str:
    elements = format_count(sum(tensor.elements for tensor in tensors), "element")
    tightest = max(tensors, key=lambda tensor: tensor.bound_used)
    if not any(tensor.max_error for tensor in tensors):
        return f"All {elements} equal the reference."
    percent = math.ceil(round(100 * tightest.bound_used, 9))
    return (
        f"All {elements} are within bounds. At most {percent}% of a bound is used,"
        f" in {tightest.name}."
    )


def _describe_sensitivity(result: Result) -> str | None:
    """Give the error and the detection threshold of the first fault, or of the least sensitive."""
    tensors = [x for x in result.tensors.values() if x.verdict == result.verdict]
    if not tensors:
        return None
    tensor = tensors[0]
    if result.verdict == "pass":
        tensor = max(reversed(tensors), key=lambda x: x.detection_threshold or 0)
    error, threshold = tensor.relative_rms_error, tensor.detection_threshold
    measured = "undefined" if error is None else f"{error:.2g}"
    detected = "any error" if threshold == 0 else f"noise from {threshold or 0:.2g}"
    sensitivity = f"this check detects {detected}"
    if threshold is None:
        sensitivity = "there is no detection threshold"
    return f"The relative RMS error of {tensor.name} is {measured}; {sensitivity}."


def _describe_failure(tensor: TensorResult, sample_count: int | None) -> Iterator[str]:
    count = f"{tensor.mismatches:,} of {tensor.elements:,} elements fail"
    yield f"{tensor.name}: {tensor.reason or count}."
    if sample_count is not None:
        failing = tensor.failing_samples
        yield f"Failing samples ({len(failing):,} of {sample_count:,}): {format_list(failing)}."
    if tensor.worst:
        rows = [
            ("sample", "index", "expected", "actual", "allowed"),
            *map(_format_row, tensor.worst),
        ]
        rows = [row[sample_count is None :] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _format_row(mismatch: Mismatch) -> tuple[str, ...]:
    values = [
        f"{x:.9g}" if isinstance(x, float) else str(x) for x in (mismatch.expected, mismatch.actual)
    ]
    return str(mismatch.sample), str(list(mismatch.index)), *values, f"{mismatch.bound:.3g}"
