"""Describing the location of a tensor's failing elements, and the form of their error."""

import numpy as np

from jaxref.tensors import expand_layout, get_element_type, is_float
from jaxref.verify.results import ElementwiseComparison

_AXIS_NAMES = {"C": "channel", "H": "row", "W": "column", "D": "plane", "N": "batch entry"}
_MAX_BORDER_WIDTH = 3


def describe_pattern(comparison: ElementwiseComparison, layout: str | None) -> str:
    """Describe one failing sample."""
    failing = comparison.failing
    actual, expected = (x.astype(np.float64) for x in (comparison.actual, comparison.expected))
    with np.errstate(all="ignore"):
        value_pattern = _describe_values(actual, expected, comparison)
    return "; ".join(filter(None, (_describe_locations(failing, layout), value_pattern)))


def _describe_locations(failing: np.ndarray, layout: str | None) -> str:
    count = int(failing.sum())
    if count == 1:
        return "a single element fails"
    letters = expand_layout(layout, failing.ndim) if layout else "?" * failing.ndim
    limits = []
    for axis, letter in enumerate(letters):
        indices = np.flatnonzero(
            failing.any(tuple(each for each in range(failing.ndim) if each != axis))
        )
        extent, noun = failing.shape[axis], _AXIS_NAMES.get(letter)
        # A few scattered elements leave most indices unaffected by chance.
        if len(indices) == extent or (len(indices) / extent) ** (count - 1) * extent > 0.01:
            continue
        if len(indices) == 1:
            limits.append(f"{noun} {indices[0]}" if noun else f"index {indices[0]} of axis {axis}")
        elif indices[-1] - indices[0] + 1 == len(indices):
            span = (
                f"the last {len(indices)}"
                if indices[-1] == extent - 1
                else f"{indices[0]} to {indices[-1]}"
            )
            limits.append(f"{span} along axis {axis}" + (f" ({noun}s)" if noun else ""))
        elif len(set(np.diff(indices))) == 1 and len(indices) > 2:
            limits.append(
                f"one index in {indices[1] - indices[0]} of axis {axis}, from {indices[0]}"
            )
    if limits:
        return "the failing elements are only in " + " and ".join(limits)
    if _fails_only_on_borders(failing, letters):
        return "the failing elements are only on the borders"
    if failing.all():
        return "every element fails"
    return f"{count:,} of {failing.size:,} elements fail, in no recognized pattern"


def _fails_only_on_borders(failing: np.ndarray, letters: str) -> bool:
    rank = failing.ndim
    spatial = [axis for axis, letter in enumerate(letters) if letter in "DHW"]
    candidate_axes = [range(1, rank - 1), range(2, rank)] if rank > 2 else [range(rank)]
    for axes in [spatial] if spatial else candidate_axes:
        for width in range(1, _MAX_BORDER_WIDTH + 1):
            inside = failing[
                tuple(slice(width, -width) if axis in axes else slice(None) for axis in range(rank))
            ]
            false_match_probability = (1 - inside.size / failing.size) ** failing.sum()
            if false_match_probability < 0.01 and not inside.any():
                return True
    return False


def _describe_values(
    actual: np.ndarray, expected: np.ndarray, comparison: ElementwiseComparison
) -> str | None:
    values, reference = actual[comparison.failing], expected[comparison.failing]
    margin, errors = comparison.bound[comparison.failing], values - reference
    if is_float(comparison.actual.dtype):
        margin = margin + get_element_type(comparison.actual.dtype).epsilon * np.abs(values)
    if not np.isfinite(values).any():
        return "the device has NaN or infinity there"
    if not is_float(comparison.actual.dtype) and (np.abs(errors) == 1).all():
        return "the error is 1 LSB" + {1: " up", -1: " down"}.get(errors.mean(), "")
    if len(values) < 3:
        return None
    if (values == values[0]).all():
        return f"they all equal {values[0]:g}"
    sorted_errors = np.abs(np.sort(values) - np.sort(reference))
    if (sorted_errors <= margin.max()).all() and sorted_errors.sum() < np.abs(errors).sum() / 10:
        return "they are a permutation of the expected values"
    offset, factor = (np.median(errors), np.vdot(values, reference) / np.vdot(reference, reference))
    if (np.abs(errors - offset) <= 2 * margin.max()).all() and abs(offset) > 4 * margin.max():
        return f"they differ by a constant {offset:.6g}"
    rounding = 0 if is_float(comparison.actual.dtype) else 1
    if (np.abs(values - factor * reference) <= 2 * margin * max(abs(factor), 1) + rounding).all():
        return f"they differ by a constant factor of {factor:.7g}"
    return None
