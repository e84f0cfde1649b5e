"""Hints for a failed check whose cause lies in the tensor files, or in a permitted shortcut."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from jaxref.api.reporting.report import Report
from jaxref.ops.catalogue import CATALOGUE
from jaxref.passes.allowances import list_summation_allowances
from jaxref.runtime.batch import Batch
from jaxref.tensors import get_element_type
from jaxref.tensors.io import byte_order
from jaxref.verify.actual_tensors import get_actual_key
from jaxref.verify.results import Result

# Bounds that admit a larger relative RMS error give no verdict, so no allowance can pass it.
_MAX_RELATIVE_ERROR = 0.25
_FLUSH_VARIANT = "subnormals_flushed"


def add_byte_order_hint(result: Result, batch: Batch) -> Result:
    """Add a hint if a tensor's worst elements would match the reference after a byte swap."""
    for tensor in result.tensors.values():
        if tensor.verdict != "fail" or not tensor.worst:
            continue
        array, is_stacked = (
            batch.arrays[get_actual_key(tensor.name)],
            get_actual_key(tensor.name) in batch.stacked,
        )
        indices = [
            (mismatch.sample,) * is_stacked + tuple(mismatch.index) for mismatch in tensor.worst
        ]
        actual = np.stack([array[index] for index in indices])
        if byte_order.matches_when_swapped(actual, np.array([x.expected for x in tensor.worst])):
            hint = byte_order.format_hint(f"tensor {tensor.name!r}")
            return result.add_warning(hint)
    return result


def add_allowance_hint(report: Report, recheck: Callable[[str], Report], timeout: float) -> Result:
    """Name the first applicable allowance with which ``recheck`` passes a failing ``report``."""
    deadline, causes = time.monotonic() + timeout, [x.cause for x in report.faults if x.cause]
    # Wider bounds would only hide a diagnosed fault of another kind.
    if any(cause != _FLUSH_VARIANT and not CATALOGUE[cause].allow for cause in causes):
        return report.result
    for name in _list_applicable_allowances(report):
        if time.monotonic() > deadline:
            break
        if name not in report.result.allowances and recheck(name).passed:
            allow = [*report.result.allowances, name]
            return report.result.add_warning(
                f"This result passes with allow={allow} (--allow {name}), which is appropriate"
                " only if the device is meant to compute that way"
            )
    return report.result


def _list_applicable_allowances(report: Report) -> Iterator[str]:
    """Yield the allowances that could widen the failing tensors' bounds enough, narrowest first."""
    graph = report.graph
    failing = [x for x in report.tensors.values() if x.verdict == "fail"]
    nodes = graph.list_required_nodes([x.name for x in failing], report.checker.known)
    if _has_subnormals(report):
        yield "flush-subnormals"
    if all((x.relative_rms_error or 0) <= _MAX_RELATIVE_ERROR for x in failing):
        yield from list_summation_allowances(graph, nodes)


def _has_subnormals(report: Report) -> bool:
    """Tell whether the worst sample has a subnormal input or expected value, or the cause does."""
    if any(fault.cause == _FLUSH_VARIANT for fault in report.faults):
        return True
    name, sample = report.focus
    arrays = report.batch.get_sample(sample).arrays
    expected = np.array([x.expected for x in report.tensors[name].worst])
    for key, values in [(name, expected), *((x, arrays[x]) for x in report.graph.inputs)]:
        element_type = get_element_type(report.graph.tensors[key].dtype)
        if element_type.kind == "float" and element_type.bits > 8:
            magnitudes = np.abs(np.asarray(values))
            if ((magnitudes > 0) & (magnitudes < element_type.smallest_normal)).any():
                return True
    return False
