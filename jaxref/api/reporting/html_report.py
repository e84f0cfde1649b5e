"""Reports as HTML. Importing this module imports matplotlib."""

from dataclasses import replace

from jaxref.api.reporting import text_report
from jaxref.viz import page
from jaxref.viz.plot_data import ReportLike


def render_report(report: ReportLike, whole_page: bool) -> str:
    """Return ``report`` as a self-contained page with all its plots, or as a Jupyter fragment."""
    result = report.result
    listed = result.faults[: text_report.MAX_FAULTS_SHOWN]
    faults = [
        page.FaultText(f.tensor, text_report.format_location(f), text_report.format_cause(f))
        for f in listed
    ]
    if listed and listed[0].region and result.tensors[listed[0].tensor].worst:
        faults[0] = replace(faults[0], explanation=str(report.explain(listed[0].tensor)))
    text = page.ReportText(
        text_report.format_headline(report.graph, result), faults, text_report.list_notes(result)
    )
    return page.render_report_html(report, text, whole_page)
