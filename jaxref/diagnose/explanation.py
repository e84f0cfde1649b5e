"""The arithmetic behind one element, operator by operator."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxref.graph import Graph, SourceOperator
from jaxref.graph.axis_analysis import list_split_axes
from jaxref.ops.core.element_trace import Element, ElementTrace
from jaxref.passes.patterns import reads_padded_input

_MAX_STEPS = 8
_MAX_DISPLAYED_ROWS = 16


@dataclass(frozen=True)
class Step:
    """One operator's contribution to an element."""

    source: SourceOperator
    trace: ElementTrace
    result: float


@dataclass(frozen=True)
class Explanation:
    """The reference computation of one element, with the device's value."""

    tensor: str
    index: tuple[int, ...]
    sample: int
    steps: tuple[Step, ...]
    """In execution order. They start at the nearest sum or window, or at a supplied tensor."""
    expected: float
    actual: float
    bound: float
    under_cause: "tuple[str, tuple[Step, ...]] | None" = None
    """The diagnosed cause, and the steps of the operators as it changes them."""
    caveat: str | None = None
    """A warning, if the steps start from tensors that fail."""

    def __repr__(self) -> str:
        lines = [
            f"{self.tensor}{list(self.index)} of sample {self.sample}",
            *_format_steps(self.steps),
        ]
        if self.under_cause is not None:
            lines += [
                f"With {self.under_cause[0]}:",
                *(f"  {line}" for line in _format_steps(self.under_cause[1])),
            ]
        allowed = f", allowed {self.bound:.3g}" if self.bound else ""
        expected, actual = (_format_cell(x, 10) for x in (self.expected, self.actual))
        lines.append(f"reference {expected}, device {actual}{allowed}")
        return "\n".join(lines + [f"({self.caveat})"] * (self.caveat is not None))


def explain_element(
    graph: Graph, name: str, values: Mapping[str, np.ndarray], index: tuple[int, ...]
) -> ElementTrace:
    """Return the trace of element ``index`` of the tensor ``name`` in its producer node."""
    node = graph.producers[name]
    operator, arguments, result_index = (
        node.operator,
        node.arguments(values),
        node.outputs.index(name),
    )

    def recompute(**changes: Any) -> Any:
        return jax.tree.leaves(operator.execute({**arguments, **changes}))[result_index]

    return operator.explain_element(
        Element(
            operator.name,
            operator.operands,
            arguments,
            index,
            values[name],
            result_index,
            list_split_axes(graph, node),
            recompute,
        )
    )


def trace_steps(
    graph: Graph, values: Mapping[str, np.ndarray], index: tuple[int, ...]
) -> tuple[Step, ...]:
    """Follow an element of a region's output back through the operators that computed it."""
    steps: list[Step] = []
    element: tuple[str, tuple[int, ...]] | None = graph.outputs[0], index
    while element is not None and element[0] in graph.producers and len(steps) < _MAX_STEPS:
        name, index = element
        node = graph.producers[name]
        trace = explain_element(graph, name, values, index)
        if trace.columns[:1] == ("input at",) and reads_padded_input(graph, node):
            trace = replace(trace, columns=("padded input at", *trace.columns[1:]))
        steps.append(Step(node.source, trace, values[name][index].item()))
        origins = [
            (names[origin[0]], origin[1:]) if isinstance(names, tuple) else (names, origin)
            for operand, origin in trace.origins
            if (names := node.inputs.get(operand))
        ]
        computed = [
            each for each in origins if each[0] in graph.producers and each[0] in graph.varying
        ]
        element = max(computed, key=lambda each: graph.node_indices[each[0]], default=None)
    return tuple(reversed(steps))


def _format_steps(steps: tuple[Step, ...]) -> list[str]:
    lines = []
    for step in steps:
        lines.append(f"{step.source} -> {_format_cell(step.result, 10)}")
        if rows := step.trace.rows:
            # Evenly spaced terms sample every part of a window.
            shown = rows[:: -(-len(rows) // _MAX_DISPLAYED_ROWS)]
            table = [step.trace.columns, *([_format_cell(x) for x in row] for row in shown)]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["  " + "  ".join(map(str.rjust, row, widths)) for row in table]
            lines += [f"  ({len(shown)} of {len(rows):,} terms)"] * (len(rows) > len(shown))
        lines += [f"  {line}" for line in step.trace.lines]
    return lines


def _format_cell(value: object, digits: int = 7) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
