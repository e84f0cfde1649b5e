"""A graph as a column of its operators, with the faulty ones marked."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle

from jaxref.graph import Graph, SourceOperator
from jaxref.verify.results import Result
from jaxref.viz.canvas import (
    FAIL_COLOR,
    NEUTRAL_COLOR,
    PASS_COLOR,
    SMALL_POINTS,
    TEXT_COLOR,
    escape_label,
    get_or_create_axes,
    set_labels,
)
from jaxref.viz.plot_data import ReportLike

_MAX_ROWS, _ROW_INCHES, _BOX_WIDTH = 28, 0.36, 2.9
# For each state: the box's fill colour, its edge colour and its status text. A collapsed row takes
# the last of its operators' states in this order.
_STATE_STYLES = {
    "input": ("white", NEUTRAL_COLOR, ""),
    "plain": ("#f0f0f0", NEUTRAL_COLOR, ""),
    "passing": ("#e1eef6", PASS_COLOR, "\N{CHECK MARK} pass"),
    "inheriting": ("#e1eef6", PASS_COLOR, "\N{CHECK MARK} on failing inputs"),
    "excluded": ("#f0f0f0", NEUTRAL_COLOR, "not the cause"),
    "partial": ("#f0f0f0", NEUTRAL_COLOR, "partly checked"),
    "indirect": ("#f0f0f0", NEUTRAL_COLOR, "not checked directly"),
    "unchecked": ("#f0f0f0", NEUTRAL_COLOR, "not checked"),
    "inconclusive": ("#f0f0f0", NEUTRAL_COLOR, "? no verdict"),
    "candidate": ("#fbe9dc", FAIL_COLOR, "? may be at fault"),
    "faulty": ("#f3bf96", FAIL_COLOR, "\N{BALLOT X} at fault"),
}


@dataclass
class _Row:
    label: str
    state: str
    writes: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    note: str = ""
    is_mixed: bool = False
    """Whether it represents operators in different states, which ``note`` then counts."""


def graph(subject: Graph | ReportLike, *, ax: Axes | None = None) -> Figure:
    """Draw ``model.graph``, or a report's graph with the verdict on each operator.

    An operator passes only if all its own results were checked.

    Operators are in execution order, with each input just above its first reader. An operator on
    constants is omitted unless it is at fault. In a long graph, rows far from a fault collapse.
    """
    drawn_graph = subject if isinstance(subject, Graph) else subject.graph
    result = None if isinstance(subject, Graph) else subject.result
    rows = _collapse_rows(_build_rows(drawn_graph, result))
    figure, [ax] = get_or_create_axes(
        ax, 1, (9.0 if result else 7.0, 0.4 + _ROW_INCHES * len(rows))
    )
    for index, (row, sources) in enumerate(zip(rows, _list_source_rows(rows), strict=True)):
        fill, edge, status = _STATE_STYLES[row.state]
        is_bold = row.state == "faulty"
        ax.add_patch(
            Rectangle((0, index - 0.3), _BOX_WIDTH, 0.6, fc=fill, ec=edge, lw=2 if is_bold else 0.8)
        )
        style: dict[str, Any] = {
            "va": "center",
            "size": SMALL_POINTS,
            "weight": "bold" if is_bold else "normal",
        }
        ax.text(_BOX_WIDTH / 2, index, row.label, ha="center", **style)
        ax.text(_BOX_WIDTH + 0.1, index, row.note, va="center", size=SMALL_POINTS, color="#555555")
        ax.text(_BOX_WIDTH + 3.2, index, "" if row.is_mixed else status, color=TEXT_COLOR, **style)
        for source in sources:
            _draw_arrow(ax, source, index)
    ax.set(xlim=(-1.0, 8.0 if result else 6.0), ylim=(len(rows) - 0.5, -0.5))
    ax.set_axis_off()
    title = escape_label(drawn_graph.name, 60)
    if result is not None:
        title += ", under a profile" * (result.profile is not None)
        title += f", allowing {' and '.join(result.allowances)}" * bool(result.allowances)
    set_labels(ax, title)
    return figure


def _draw_arrow(ax: Axes, source: int, target: int) -> None:
    if target == source + 1:
        ends, curvature = ((_BOX_WIDTH / 2, source + 0.3), (_BOX_WIDTH / 2, target - 0.3)), 0.0
    else:
        length = (target - source) * _ROW_INCHES
        ends, curvature = ((0, source), (0, target)), min(0.35 + 0.25 * length, 1.7) / length
    ax.add_patch(
        FancyArrowPatch(
            *ends,
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={curvature}",
            mutation_scale=8,
            shrinkA=0,
            shrinkB=0,
            color="#555555",
            lw=0.8,
        )
    )


def _build_rows(graph: Graph, result: Result | None) -> list[_Row]:
    states = {} if result is None else _classify_operators(graph, result)
    inputs = [_Row(f"input {escape_label(name, 28)}", "input", [name]) for name in graph.inputs]
    operators: dict[SourceOperator, _Row] = {}
    for node in graph.nodes:
        is_visible = any(name in graph.varying or name in graph.outputs for name in node.outputs)
        if is_visible or states.get(node.source) in ("faulty", "candidate"):
            source = node.source
            name = escape_label(source.name, max(34 - len(source.kind), 10))
            label = f"{name} ({escape_label(source.kind, 24)})"
            row = operators.setdefault(source, _Row(label, states.get(source, "plain")))
            row.writes += node.outputs
            row.reads += node.reads
    for row in inputs:
        row.note = escape_label(graph.tensors[row.writes[0]])
    for row in operators.values():
        *others, name = [n for n in row.writes if n not in graph.hidden] or row.writes[-1:]
        spec, suffix = str(graph.tensors[name]), f" (+{len(others)})" * bool(others)
        name = escape_label(name, max(44 - len(spec + suffix), 12))
        row.note = f"{name}: {escape_label(spec, 32)}{suffix}"
    return _move_inputs_to_readers([*inputs, *operators.values()])


def _list_source_rows(rows: list[_Row]) -> list[set[int]]:
    """Return, for each row, the indices of the other rows whose tensors it reads."""
    producer_rows = {name: index for index, row in enumerate(rows) for name in row.writes}
    return [
        {producer_rows[name] for name in row.reads if name in producer_rows} - {index}
        for index, row in enumerate(rows)
    ]


def _move_inputs_to_readers(rows: list[_Row]) -> list[_Row]:
    """Move each row that reads no other down to its first reader, to keep the arrows short."""
    sources, positions = _list_source_rows(rows), [float(index) for index in range(len(rows))]
    for reader in reversed(range(len(rows))):
        for source in sources[reader]:
            if not sources[source]:
                positions[source] = reader - 0.5
    return [rows[index] for index in sorted(range(len(rows)), key=positions.__getitem__)]


def _classify_operators(graph: Graph, result: Result) -> dict[SourceOperator, str]:
    states = dict.fromkeys(graph.sources, "unchecked")
    states |= {node.source: "indirect" for node in graph.list_required_nodes(result.tensors)}
    outputs: dict[SourceOperator, list[str]] = defaultdict(list)
    for name in graph.computed:
        outputs[graph.producers[name].source].append(name)
    # A fault that is located elsewhere, with no alternative cause, excludes the rest of its region.
    located = [fault for fault in result.faults if fault.node or fault.faulty_operators]
    excluded = (fault.region for fault in located if not fault.alternatives)
    states |= dict.fromkeys(itertools.chain(*excluded), "excluded")
    for source, names in outputs.items():
        checked = [result.tensors[name] for name in names if name in result.tensors]
        verdicts = {tensor.verdict for tensor in checked}
        if "inconclusive" in verdicts:
            states[source] = "inconclusive"
        elif verdicts == {"pass"} and len(checked) < len(names):
            states[source] = "partial"
        elif verdicts == {"pass"}:
            states[source] = "inheriting" if any(x.inherits for x in checked) else "passing"
    for fault in result.faults:
        if fault not in located:
            states |= dict.fromkeys(fault.region, "candidate")
    for fault in located:
        states |= dict.fromkeys([fault.node] if fault.node else fault.faulty_operators, "faulty")
    return states


def _collapse_rows(rows: list[_Row]) -> list[_Row]:
    if len(rows) <= _MAX_ROWS:
        return rows
    faults = [index for index, row in enumerate(rows) if row.state == "faulty"][:4]
    marked = faults or [index for index, row in enumerate(rows) if row.state == "candidate"][:1]
    anchors = [*marked, 0, len(rows) - 1]
    nearest = sorted(range(len(rows)), key=lambda i: min(abs(i - anchor) for anchor in anchors))
    kept = set(nearest[: _MAX_ROWS - len(anchors) + 1])
    collapsed = []
    for is_kept, positions in itertools.groupby(range(len(rows)), kept.__contains__):
        group = [rows[index] for index in positions]
        if is_kept or len(group) == 1:
            collapsed += group
            continue
        counts = Counter(row.state for row in group)
        states = [state for state in reversed(_STATE_STYLES) if counts[state]]
        parts = [f"{_STATE_STYLES[x][2]} ({counts[x]:,})" for x in states if _STATE_STYLES[x][2]]
        is_mixed = len(parts) > 1
        note = ", ".join(parts[:3] + ["…"] * (len(parts) > 3)) if is_mixed else ""
        writes = [name for row in group for name in row.writes]
        reads = [name for row in group for name in row.reads]
        collapsed.append(_Row(f"… {len(group):,} more …", states[0], writes, reads, note, is_mixed))
    return collapsed
