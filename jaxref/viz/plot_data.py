"""The input of the error plots: a check's report, or two arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np

from jaxref.diagnose.explanation import Explanation
from jaxref.errors import JaxrefError
from jaxref.graph import Graph, Node
from jaxref.graph.axis_analysis import list_split_axes
from jaxref.tensors import TensorSpec, is_float
from jaxref.tensors.arrays import as_array
from jaxref.verify.caveats import list_caveats
from jaxref.verify.criteria import compute_error_to_bound_ratio
from jaxref.verify.results import ElementwiseComparison, Result
from jaxref.viz.canvas import escape_label


class ReportLike(Protocol):
    """The part of ``jaxref.Report`` that plots, HTML pages and widgets read."""

    graph: Graph
    result: Result

    def resolve_selection(self, tensor: str | None, sample: int | None) -> tuple[str, int]: ...

    def detail(
        self, tensor: str | None = None, sample: int | None = None
    ) -> ElementwiseComparison: ...

    def explain(self, tensor: str | None = None) -> Explanation: ...

    def compute_reference(self, sample: int = 0) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True)
class TensorPair:
    """One sample of one tensor, and its reference."""

    detail: ElementwiseComparison
    spec: TensorSpec
    sample: int | None = None
    caveats: tuple[str, ...] = ()
    """Notes for the title of a plot of ``detail``, where it does not show the whole verdict."""

    @property
    def title(self) -> str:
        """The tensor's name, and the sample if it is one of several."""
        name = escape_label(self.spec.name, 32)
        return name if self.sample is None else f"{name}, sample {self.sample}"

    def add_caveats(self, title: str) -> str:
        """Return ``title``, followed by a line for each caveat."""
        return "\n".join([title, *(f"({escape_label(caveat, 60)})" for caveat in self.caveats)])

    @property
    def unit_suffix(self) -> str:
        """The suffix of an error axis's label."""
        return "" if is_float(self.spec.dtype) else " (LSB)"

    @cached_property
    def error(self) -> np.ndarray:
        """``actual - expected``. It is 0 where a NaN or an infinity matches the reference."""
        actual, expected = self.detail.actual, self.detail.expected
        with np.errstate(all="ignore"):
            error = np.asarray(actual.astype(np.float64) - expected.astype(np.float64, copy=False))
        error[~np.isfinite(error) & ~self.detail.failing] = 0
        return error

    @cached_property
    def severity(self) -> np.ndarray:
        """A sort key: the error-to-bound ratio, and the error where the bound is zero."""
        failing, severity = (
            self.detail.failing,
            np.array(self.detail.error_to_bound_ratio, np.float64),
        )
        bound = np.broadcast_to(self.detail.bound, severity.shape)[failing]
        with np.errstate(all="ignore"):
            ratio = np.abs(self.error[failing]) / np.maximum(bound, 1e-200)
        severity[failing] = np.where(np.isnan(ratio), np.inf, 1 + ratio)
        return severity

    def select_index(self, axis: int, index: int) -> "TensorPair":
        """Return one index of an axis, such as one channel."""

        def select(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values, self.spec.shape).take([index], axis)

        original, quantization = self.detail, self.spec.quantization
        detail = ElementwiseComparison(
            *map(
                select,
                (original.actual, original.expected, original.bound, original.error_to_bound_ratio),
            )
        )
        quantization = (
            quantization if quantization is not None and quantization.axis is None else None
        )
        spec = replace(
            self.spec, shape=detail.actual.shape, quantization=quantization, strides=None
        )
        return replace(self, detail=detail, spec=spec)


ReportOrPair: TypeAlias = ReportLike | TensorPair


def pair(
    actual: Any, expected: Any, bound: Any = 0.0, *, name: str = "tensor", layout: str | None = None
) -> TensorPair:
    """Wrap two arrays for the error plots. Elements may differ by ``bound``."""
    actual, expected = as_array(actual, "actual"), as_array(expected, "expected")
    if actual.shape != expected.shape:
        raise JaxrefError(f"actual is {list(actual.shape)}, but expected is {list(expected.shape)}")
    bound = as_array(bound, "bound")
    if is_float(expected.dtype):
        expected = expected.astype(np.float64)
    ratio = np.asarray(compute_error_to_bound_ratio(actual, expected, bound))
    detail = ElementwiseComparison(actual, expected, np.broadcast_to(bound, actual.shape), ratio)
    return TensorPair(detail, TensorSpec(name, actual.shape, actual.dtype, layout))


def get_pair(
    subject: ReportOrPair, tensor: str | None = None, sample: int | None = None
) -> TensorPair:
    """Return one sample of one tensor from a report; by default the worst."""
    if isinstance(subject, TensorPair):
        return subject
    tensor, sample = subject.resolve_selection(tensor, sample)
    sample_label = None if subject.result.samples is None else sample
    detail = subject.detail(tensor, sample)
    caveats = list_caveats(subject.graph, subject.result, tensor, sample, detail)
    return TensorPair(detail, get_tensor_spec(subject.graph, tensor), sample_label, tuple(caveats))


def get_tensor_spec(graph: Graph, name: str) -> TensorSpec:
    """Return a tensor's spec. A missing layout is taken from the upstream operators."""
    spec = ancestor = graph.tensors[name]
    while ancestor.layout is None and (node := graph.producers.get(ancestor.name)) is not None:
        if node.attributes.get("data_format") and 2 <= spec.rank <= 5:
            return replace(spec, layout=node.attributes["data_format"])
        same_shape_reads = [read for read in node.reads if graph.tensors[read].shape == spec.shape]
        if not same_shape_reads or _permutes_axes(graph, node, same_shape_reads[0]):
            break
        ancestor = graph.tensors[same_shape_reads[0]]
    return replace(spec, layout=ancestor.layout)


def _permutes_axes(graph: Graph, node: Node, name: str) -> bool:
    """Return whether ``node`` maps an axis of the tensor ``name`` to a different result axis."""
    return any(
        node.inputs.get(operand) == name and split.result_axis not in (axis, None)
        for split in list_split_axes(graph, node)
        for operand, axis in split.operand_axes.items()
    )
