"""Checking under a built-in profile, whose hardware may sum in more than one order."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from jaxref.api.model import Model
from jaxref.api.reporting.report import Report
from jaxref.errors import JaxrefError
from jaxref.passes.hardware import list_schedule_profiles, uses_tf32

_DEFAULT_BOUNDS = (
    "The result is not the profile's prediction, so it was checked against the default bounds"
)


def find_closest_order(
    report: Report, hardware: str, check_model: Callable[[Model, list[str]], Report]
) -> Report:
    """Return the first passing report among the orders, or else the one with fewest mismatches.

    ``report`` is for one pass over K. ``check_model(model, allow)`` checks the same tensors.
    """
    reports = [report]
    for other in _check_other_orders(report, hardware, check_model):
        if other.passed:
            return other
        reports.append(other)
    # A bound too wide for a verdict does not override a failure.
    comparable = (other for other in reports if other.verdict == report.verdict)
    return min(comparable, key=lambda other: sum(x.mismatches for x in other.tensors.values()))


def _check_other_orders(
    report: Report, hardware: str, check_model: Callable[[Model, list[str]], Report]
) -> Iterator[Report]:
    model, graph = report.model, report.graph
    default = check_model(
        model.get_or_compute("no profile", lambda: Model(model.file)), ["tf32"] * uses_tf32(graph)
    )
    default.result = replace(default.result, profile=report.result.profile)
    default.result = default.result.add_warning(_DEFAULT_BOUNDS)
    yield default
    for form, profile in list_schedule_profiles(graph, hardware).items():
        # A profile that applies to no node of the model raises.
        with suppress(JaxrefError):
            yield check_model(model.get_or_compute(form, partial(Model, model.file, profile)), [])
