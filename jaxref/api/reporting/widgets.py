"""Interactive Jupyter widgets: one for a report, one for an operator's attributes."""

import html
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

from matplotlib.figure import Figure

from jaxref import viz
from jaxref.api.reporting.text_report import describe_verdict, format_headline
from jaxref.errors import JaxrefError
from jaxref.verify.results import TensorResult
from jaxref.viz.canvas import render_png
from jaxref.viz.planes import find_channel_axis
from jaxref.viz.plot_data import ReportLike, get_pair, get_tensor_spec

try:
    import ipywidgets
except ImportError:
    raise JaxrefError("the explorers need ipywidgets: pip install ipywidgets") from None

_VIEWS: dict[str, Callable[..., Figure]] = {
    "deviation": viz.deviation,
    "error against bound": viz.error_against_bound,
    "error histogram": viz.error_histogram,
    "error by channel": viz.error_by_channel,
    "error by position": viz.error_by_position,
}
_VERDICT_SYMBOLS = {"pass": "\N{CHECK MARK}", "fail": "\N{BALLOT X}", "inconclusive": "?"}


class Explorer(ipywidgets.VBox):
    """Controls above a figure, which ``draw_figure`` recreates when one of them changes."""

    def __init__(
        self,
        controls: Mapping[str, Any],
        draw_figure: Callable[..., tuple[Figure, str]],
        heading: str | None = None,
    ) -> None:
        self.controls, self._draw_figure = controls, draw_figure
        headings = [] if heading is None else [ipywidgets.HTML(f"<b>{_escape_text(heading)}</b>")]
        self.status = ipywidgets.HTML()
        self.image = ipywidgets.Image(layout={"max_width": "100%", "align_self": "flex-start"})
        row = ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([*headings, row, self.status, self.image])
        for name, control in controls.items():
            control.description, control.style.description_width = name, "initial"
            control.observe(self._update_figure, "value")
        self._update_figure()

    def _update_figure(self, _change: object = None) -> None:
        try:
            figure, text = self._draw_figure(**{name: x.value for name, x in self.controls.items()})
        except JaxrefError as error:
            self.image.layout.display, text = "none", str(error)
        else:
            self.image.layout.display, self.image.value = None, render_png(figure)
        self.status.value = _escape_text(text)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Add a static image, for viewers without a running kernel."""
        static_output = {"image/png": bytes(self.image.value), "text/plain": "<explorer>"}
        return super()._repr_mimebundle_(**options) | static_output


def _escape_text(text: str) -> str:
    return f'<span class="mathjax_ignore">{html.escape(text)}</span>'


def explore_report(report: ReportLike) -> Explorer:
    """Step through a report's tensors, samples and channels, starting with the worst."""
    worst_tensor, worst_sample = report.resolve_selection(None, None)
    names = [(_format_option(tensor), name) for name, tensor in report.result.tensors.items()]
    controls = {
        "tensor": ipywidgets.Dropdown(options=names, value=worst_tensor),
        "sample": ipywidgets.IntSlider(
            worst_sample, max=(report.result.samples or 1) - 1, continuous_update=False
        ),
        "channel": ipywidgets.Dropdown(layout={"width": "140px"}),
        "view": ipywidgets.Dropdown(options=list(_VIEWS)),
    }

    def update_channel_options(_change: object = None) -> None:
        spec = get_tensor_spec(report.graph, controls["tensor"].value)
        count = 0 if (axis := find_channel_axis(spec)) is None else spec.shape[axis]
        controls["channel"].options = ["all", *range(count)]
        controls["channel"].value = "all"

    def draw_figure(tensor: str, sample: int, channel: Any, view: str) -> tuple[Figure, str]:
        controls["channel"].disabled = view != "deviation"
        selected = {"channel": channel} if view == "deviation" and isinstance(channel, int) else {}
        pair, result = get_pair(report, tensor, sample), report.result.tensors[tensor]
        failing = pair.detail.failing
        status = f"{tensor}, sample {sample}: {failing.sum():,} of {failing.size:,} elements fail"
        status += "".join(f"; {caveat}" for caveat in pair.caveats) + "."
        status += f" Over all samples: {describe_verdict(result)}" + (
            f" ({result.reason})." if result.reason else "."
        )
        return _VIEWS[view](pair, **selected), status

    update_channel_options()
    controls["tensor"].observe(update_channel_options, "value")
    return Explorer(controls, draw_figure, format_headline(report.graph, report.result))


def _format_option(tensor: TensorResult) -> str:
    suffix = " (on failing inputs)" if tensor.inherits else ""
    return f"{_VERDICT_SYMBOLS[tensor.verdict]} {tensor.name}{suffix}"


def explore_operator(function: Callable[..., Any], *operands: Any, **attributes: Any) -> Explorer:
    """Change the attributes of an operator, or of a plot in ``jaxref.viz``, interactively.

    An attribute given as a ``list`` or a ``range`` of choices gets a control, and so does one that
    is omitted and has named choices, such as ``rounding``. Any other is fixed: use a tuple for
    one value with several entries.
    """
    parameters = inspect.signature(function).parameters
    if unknown := [name for name in attributes if name not in parameters]:
        raise JaxrefError(f"{function.__name__} has no {unknown[0]!r}; it has {list(parameters)}")
    choices: dict[str, Any] = {
        name: [
            parameter.default,
            *(x for x in get_args(parameter.annotation) if x != parameter.default),
        ]
        for name, parameter in parameters.items()
        if get_origin(parameter.annotation) is Literal and parameter.default is not parameter.empty
    } | attributes
    controls = {
        name: _create_control(name, options)
        for name, options in choices.items()
        if isinstance(options, list | range)
    }

    def draw_figure(**selected: Any) -> tuple[Figure, str]:
        result = function(*operands, **choices | selected)
        settings = ", ".join(f"{name}={value!r}" for name, value in selected.items())
        if isinstance(result, Figure):
            return result, settings
        default = parameters["data_format"].default if "data_format" in parameters else None
        layout: Any = (choices | selected).get("data_format", default)
        figure = viz.tensors({"input": operands[0], "output": result}, layout=layout)
        return figure, f"{function.__name__}({settings}) is {result.dtype}{list(result.shape)}"

    return Explorer(controls, draw_figure)


def _create_control(name: str, options: list[Any] | range) -> Any:
    if not options:
        raise JaxrefError(f"{name} has no choices")
    if isinstance(options, range):
        return ipywidgets.SelectionSlider(options=list(options), continuous_update=False)
    return ipywidgets.Dropdown(options=[(str(option), option) for option in options])
