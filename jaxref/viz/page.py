"""Reports and models as HTML that needs no other file, no script and no network."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jinja2
from matplotlib.figure import Figure

from jaxref.graph import Graph
from jaxref.viz import charts, diagram, grids
from jaxref.viz.canvas import render_png
from jaxref.viz.plot_data import ReportLike, get_pair

_MAX_TABLE_ROWS = 200


@dataclass(frozen=True)
class FaultText:
    """The text for one location where an error originates."""

    tensor: str
    location: str
    cause: str | None
    explanation: str | None = None
    """How the worst element is computed, as preformatted text."""


@dataclass(frozen=True)
class ReportText:
    """The text of a report."""

    headline: str
    faults: Sequence[FaultText]
    notes: Sequence[str]


def render_report_html(report: ReportLike, text: ReportText, whole_page: bool) -> str:
    """Return the verdict, then the location and the cause, then the plots.

    A whole page has every plot. A fragment, for a notebook, has the first fault's deviation.
    """
    focus = report.resolve_selection(None, None)[0]
    has_plots = report.graph.tensors[focus].size and (whole_page or report.result.verdict == "fail")
    return _render_template(
        "page.html" if whole_page else "report.html",
        graph=report.graph,
        result=report.result,
        text=text,
        whole_page=whole_page,
        deviation=grids.deviation(report) if has_plots else None,
        plots=_create_plots(report) if has_plots and whole_page else (),
    )


def render_graph_html(graph: Graph) -> str:
    """Return a table of a graph's inputs and outputs, and a diagram of its operators."""
    return _render_template("model.html", graph=graph, diagram=diagram.graph(graph))


def _create_plots(report: ReportLike) -> Iterator[tuple[str, Figure]]:
    yield "The graph, with the verdict on each operator", diagram.graph(report)
    if len(report.result.tensors) > 1:
        yield "Error layer by layer", charts.error_growth(report)
    if (report.result.samples or 1) > 1:
        yield "Error by sample", charts.error_by_sample(report)
    pair = get_pair(report)
    if sum(extent > 1 for extent in pair.spec.shape) > 2:
        yield "Error by position", charts.error_by_position(pair)
    yield "Error by channel", charts.error_by_channel(pair)
    yield "Error against bound", charts.error_against_bound(pair)
    yield "Error histogram", charts.error_histogram(pair)


def _render_template(template: str, **context: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxref.viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "inline": lambda figure: (
            f"data:image/png;base64,{base64.b64encode(render_png(figure)).decode()}"
        ),
        "count": "{:,}".format,
        "number": lambda x: f"{x:.9g}" if isinstance(x, float) else str(x),
    }
    return environment.get_template(template).render(context, max_rows=_MAX_TABLE_ROWS)
