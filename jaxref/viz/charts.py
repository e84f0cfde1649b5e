"""Charts of errors: against their bounds, by magnitude, by position, by sample and by layer."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from jaxref.tensors import is_float
from jaxref.tensors.conversion import compare_equal_or_nan, get_ulp
from jaxref.viz.canvas import (
    FAIL_COLOR,
    MAGNITUDE_COLORMAP,
    NEUTRAL_COLOR,
    PASS_COLOR,
    TEXT_COLOR,
    escape_label,
    finish_chart,
    get_or_create_axes,
    get_size_inches,
)
from jaxref.viz.heatmap import CELLS_PER_INCH, ColorScale, Heatmap
from jaxref.viz.planes import (
    find_block_maxima,
    find_channel_axis,
    get_axis_names,
    get_plane_axes,
    select_planes,
)
from jaxref.viz.plot_data import ReportLike, ReportOrPair, get_pair

_MAX_POINTS, _MAX_STEMS, _MAX_TICK_LABELS = 1500, 200, 24


def error_against_bound(
    subject: ReportOrPair,
    tensor: str | None = None,
    sample: int | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Plot each element's error and its bound against its reference value.

    A large tensor is split into segments, and the worst element of each is drawn.
    """
    pair = get_pair(subject, tensor, sample)
    figure, [ax] = get_or_create_axes(ax)
    indices, detail = _find_segment_maxima(pair.severity.ravel(), _MAX_POINTS), pair.detail
    value, bound, error = (
        np.broadcast_to(x, pair.spec.shape).flat[indices].astype(np.float64)
        for x in (detail.expected, detail.bound, pair.error)
    )
    failing, is_logarithmic = np.ravel(detail.failing)[indices], is_float(pair.spec.dtype)
    is_logarithmic &= bool((np.isfinite(error) & (error != 0)).any())
    if bound.any():
        ax.plot(value, bound, "_", color=NEUTRAL_COLOR, ms=4, label="bound")
    _plot_points(ax, np.nan_to_num(value, posinf=0, neginf=0), np.abs(error), failing)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    if is_logarithmic:
        ax.set_yscale("log", nonpositive="mask")
    elif not is_float(pair.spec.dtype):
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    title = pair.add_caveats(f"Error against bound: {pair.title}")
    finish_chart(ax, title, "reference value", f"|error|{pair.unit_suffix}")
    return figure


def error_histogram(
    subject: ReportOrPair,
    tensor: str | None = None,
    sample: int | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Plot a histogram of the signed errors: in ULP for a float tensor, and otherwise in LSB."""
    pair = get_pair(subject, tensor, sample)
    figure, [ax] = get_or_create_axes(ax)
    has_floats, error = is_float(pair.spec.dtype), pair.error
    with np.errstate(all="ignore"):
        scaled_errors = np.asarray(
            error / get_ulp(pair.detail.expected, pair.spec.dtype) if has_floats else error
        )
    finite, failing = np.isfinite(scaled_errors), pair.detail.failing
    max_error = float(np.abs(scaled_errors[finite]).max(initial=0))
    if max_error > (4 if has_floats else 32):
        decades = math.ceil(math.log10(max_error) + 1e-9)
        positive_edges = np.geomspace(0.5, 10.0**decades, 24)
        edges = np.concatenate([-positive_edges[::-1], positive_edges])
        ax.set_xscale("symlog", linthresh=1, linscale=max(decades / 10, 0.4))
        ticks = 10.0 ** np.arange(decades, 0, -math.ceil(decades / 3))
        ax.set_xticks([*-ticks, 0, *ticks])
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        width = 0.1 if has_floats else 1.0
        count = math.ceil(max(max_error, 1) / width) + 1
        edges = (np.arange(-count, count + 2) - 0.5) * width
        ax.xaxis.set_major_locator(MaxNLocator(integer=not has_floats))
    inside, outside = (
        np.histogram(scaled_errors[finite & x], edges)[0] for x in (~failing, failing)
    )
    bars = {
        "x": edges[:-1],
        "width": np.diff(edges),
        "align": "edge",
        "edgecolor": "white",
        "lw": 0.3,
    }
    ax.bar(height=inside, color=PASS_COLOR, label="within its bound", **bars)
    if outside.any():
        ax.bar(height=outside, bottom=inside, color=FAIL_COLOR, hatch="//", label="fails", **bars)
    ax.set(ylim=(0.5, max(2 * pair.spec.size, 10)), yscale="log")
    label = f"error (ULP of {pair.spec.dtype.name})" if has_floats else "error (LSB)"
    if non_finite_count := np.count_nonzero(~finite):
        label += f"; {non_finite_count:,} more not finite"
    finish_chart(ax, pair.add_caveats(f"Error histogram: {pair.title}"), label, "elements")
    return figure


def error_by_channel(
    subject: ReportOrPair,
    tensor: str | None = None,
    sample: int | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Plot the largest error in each channel. With no layout, the last axis holds the channels."""
    pair = get_pair(subject, tensor, sample)
    figure, [ax] = get_or_create_axes(ax)
    axis = find_channel_axis(pair.spec)
    other_axes = tuple(i for i in range(pair.spec.rank) if i != axis)
    max_errors, failing = (
        np.abs(pair.error).max(other_axes),
        np.any(pair.detail.failing, other_axes),
    )
    _plot_stems(ax, np.ravel(max_errors), np.ravel(failing))
    name = "" if axis is None else get_axis_names(pair.spec)[axis]
    title = pair.add_caveats(f"Error by channel: {pair.title}")
    finish_chart(ax, title, name, f"largest |error|{pair.unit_suffix}")
    return figure


def error_by_position(
    subject: ReportOrPair,
    tensor: str | None = None,
    sample: int | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Map the largest error at each position, over all channels. Failing ones are outlined."""
    pair = get_pair(subject, tensor, sample)
    figure, [ax] = get_or_create_axes(ax, 1, (5.0, 3.6))
    other_axes = tuple(
        axis for axis in range(pair.spec.rank) if axis not in get_plane_axes(pair.spec)
    )
    max_errors, severity, failing = (
        np.max(x, other_axes, keepdims=True)
        for x in (np.abs(pair.error), pair.severity, pair.detail.failing)
    )
    spec = replace(pair.spec, shape=max_errors.shape)
    selection = select_planes(
        spec, severity, 1, int(min(get_size_inches(ax)) * CELLS_PER_INCH * 0.7)
    )
    cell_values, heatmap = selection.take(max_errors), Heatmap(ax, selection)
    scale = ColorScale.from_values(
        cell_values, f"largest |error|{pair.unit_suffix}; outlined if it fails", signed=True
    )
    title = pair.add_caveats(f"Error by position: {pair.title}")
    title = "\n".join([title, *selection.describe_omissions("worst")])
    heatmap.draw_values(cell_values, replace(scale, colormap=MAGNITUDE_COLORMAP, low=0.0), title)
    heatmap.outline_cells(selection.take(failing))
    return figure


def error_by_sample(
    report: ReportLike, tensor: str | None = None, *, ax: Axes | None = None
) -> Figure:
    """Plot the largest error-to-bound ratio of each sample."""
    statistics = report.result.tensors[report.resolve_selection(tensor, None)[0]]
    figure, [ax] = get_or_create_axes(ax)
    ratios = statistics.bound_used_by_sample
    failing = np.isin(np.arange(len(ratios)), statistics.failing_samples)
    finite_ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
    if finite_ratios.size:
        _plot_stems(ax, ratios, failing)
        ax.axhline(1, color=TEXT_COLOR, lw=0.8, ls="--", label="bound")
        if finite_ratios.max() > 10:
            ax.set_yscale("symlog", linthresh=1)
        ax.set_ylim(0, max(finite_ratios.max(), 1) * (3 if finite_ratios.max() > 10 else 1.1))
    else:
        _plot_stems(ax, failing.astype(float), failing)
        ax.set_yticks([0, 1], ["no error found", "fails"])
    title = (
        f"{escape_label(statistics.name, 28)}: {failing.sum():,} of {len(ratios):,} samples fail"
    )
    if statistics.verdict == "inconclusive":
        title += "\n(the tensor has no verdict)"
    if statistics.inherits:
        title += "\n(it is computed from a tensor that fails)"
    finish_chart(ax, title, "sample", "largest |error| / bound" if finite_ratios.size else "")
    return figure


def error_growth(
    report: ReportLike, sample: int | None = None, *, ax: Axes | None = None
) -> Figure:
    """Plot, tensor by tensor, the accumulated error and the error that each layer adds.

    The first is against the float64 reference from the inputs, the second against the reference
    from the device's earlier tensors. Both are RMS errors, divided by the float64 reference's RMS.
    """
    sample = report.resolve_selection(None, sample)[1]
    references, results = report.compute_reference(sample), list(report.result.tensors.values())
    figure, [ax] = get_or_create_axes(
        ax, 1, (float(np.clip(0.42 * len(results) + 1.5, 5, 10)), 3.8)
    )
    accumulated, added = np.zeros((2, len(results)))
    for index, result in enumerate(results):
        detail, reference = report.detail(result.name, sample), references[result.name]
        accumulated[index], added[index] = (
            _compute_relative_rms_error(detail.actual, x, reference)
            for x in (reference, detail.expected)
        )
    positions = np.arange(len(results))
    ax.plot(
        positions, accumulated, "-s", color=NEUTRAL_COLOR, ms=7, mfc="none", label="accumulated"
    )
    failing = np.array([sample in result.failing_samples for result in results])
    _plot_points(
        ax, positions, added, failing, ("added here, within bounds", "added here, fails"), 7
    )
    all_errors = np.concatenate([accumulated, added])
    if (positive := all_errors[np.isfinite(all_errors) & (all_errors > 0)]).size:
        floor = 10.0 ** math.floor(math.log10(positive.min()))
        ax.set_yscale("symlog", linthresh=floor, linscale=0.6)
        ax.set_ylim(-0.3 * floor, max(positive.max() * 3, floor * 10))
    labelled = _find_segment_maxima(failing.astype(float), _MAX_TICK_LABELS)
    is_crowded = len(results) > _MAX_TICK_LABELS
    labels = [escape_label(results[index].name, 16) for index in labelled]
    ax.set_xticks(
        labelled, labels, rotation=90 if is_crowded else 35, ha="center" if is_crowded else "right"
    )
    suffix = "" if report.result.samples is None else f", sample {sample}"
    finish_chart(ax, f"Error layer by layer{suffix}", "", "relative RMS error")
    return figure


def _compute_relative_rms_error(
    actual: np.ndarray, expected: np.ndarray, reference: np.ndarray
) -> float:
    actual, expected, reference = (np.asarray(x, np.float64) for x in (actual, expected, reference))
    with np.errstate(all="ignore"):
        error = np.linalg.norm(
            np.where(compare_equal_or_nan(actual, expected), 0, actual - expected).ravel()
        )
        return float(error / (np.linalg.norm(reference[np.isfinite(reference)]) or 1))


def _find_segment_maxima(score: np.ndarray, max_count: int) -> np.ndarray:
    """Split ``score`` into at most ``max_count`` segments, and return the argmax of each."""
    return find_block_maxima(score[None], (1, max(math.ceil(score.size / max_count), 1)))[1][0]


def _plot_points(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    failing: np.ndarray,
    labels: tuple[str, str] = ("within its bound", "fails"),
    size: float = 4,
) -> None:
    """Plot passing and failing points separately, and non-finite ones along the top edge."""
    finite = np.isfinite(y)
    series = (
        (finite & ~failing, ".", PASS_COLOR, labels[0]),
        (finite & failing, "x", FAIL_COLOR, labels[1]),
    )
    for mask, marker, color, label in series:
        if mask.any():
            ax.plot(x[mask], y[mask], marker, color=color, ms=size, label=label)
    if not finite.all():
        [line] = ax.plot(
            x[~finite], np.ones(np.count_nonzero(~finite)), "^", transform=ax.get_xaxis_transform()
        )
        line.set(color=FAIL_COLOR, clip_on=False, label="not finite")


def _plot_stems(ax: Axes, heights: np.ndarray, failing: np.ndarray) -> None:
    size = np.nan_to_num(heights, nan=1e300, posinf=1e300)
    indices = _find_segment_maxima(failing + size / (2 * size.max() or 1), _MAX_STEMS)
    x = indices[np.isfinite(heights[indices])]
    ax.vlines(x, 0, heights[x], np.where(failing[x], FAIL_COLOR, PASS_COLOR).tolist(), lw=0.8)
    _plot_points(ax, indices, heights[indices], failing[indices], ("within bounds", "fails"), 6)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
