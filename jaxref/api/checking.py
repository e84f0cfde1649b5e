"""``check``: compare a device's outputs with the reference, and diagnose failures."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from jaxref.api.batch_check import BatchCheck, validate_allowances
from jaxref.api.function_models import bind_function
from jaxref.api.model import Model, Tensors
from jaxref.api.reporting.report import Report
from jaxref.api.retention import RetainedBatch
from jaxref.api.stream_check import StreamCheck
from jaxref.api.streams import is_stream
from jaxref.diagnose.search import DEFAULT_TIMEOUT, diagnose_faults
from jaxref.errors import JaxrefError
from jaxref.passes.profile import Profile
from jaxref.runtime.runner import Progress
from jaxref.verify.criteria import choose_criterion
from jaxref.verify.results import Result


def check(
    model: Model | Callable[..., Any],
    inputs: Tensors = None,
    actual: Tensors = None,
    *,
    target: str | None = None,
    outputs: Sequence[str] | None = None,
    names: Mapping[str, str] | None = None,
    allow: Iterable[str] = (),
    profile: Profile | str | PathLike[str] | None = None,
    budget: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    before_diagnosis: Callable[[Report], None] | None = None,
    exact: bool = False,
    ulp: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tolerance: float | None = None,
) -> Report:
    """Check what a device computed from ``inputs``: ``actual``, or the results of a ``target``.

    ``actual`` holds every output, or those named in ``outputs``, and any intermediate tensors,
    which locate a fault. ``names`` maps the device's tensor names to the model's. Integers must be
    exact, and floats within bounds derived from the graph, which ``allow`` widens. A
    criterion, such as ``rtol`` and ``atol``, replaces the derived bounds. A ``profile`` lists the
    device's permitted deviations. ``budget`` is the timeout of a failure's diagnosis, in seconds,
    and ``before_diagnosis`` is called with the failing report when that starts.

    ``inputs`` and ``actual`` may be iterables of batches of any lengths, such as a DataLoader.

    ``model`` may be a function or module that ``trace`` takes. ``inputs`` are then its arguments.
    """
    if not isinstance(model, Model) and callable(model):
        model, inputs = bind_function(model, inputs)
    validate_model(model)
    if (actual is None) == (target is None):
        count = "neither" if actual is None else "both"
        raise JaxrefError(f"pass exactly one of `actual` and `target`; got {count}")
    model = model if profile is None else model.with_profile(profile)
    if inputs is None and target is not None:
        inputs = model.file.read_stored_inputs() or model.seeded_inputs()
    allow = (allow,) if isinstance(allow, str) else tuple(allow)
    validate_allowances(allow)
    criterion = choose_criterion(exact=exact, ulp=ulp, rtol=rtol, atol=atol, tolerance=tolerance)
    outputs = [outputs] if isinstance(outputs, str) else outputs
    batch_check = BatchCheck(model, target, outputs, names, allow, criterion, budget > 0, progress)
    if is_stream(inputs) or is_stream(actual):
        report = StreamCheck(batch_check).check_items(inputs, actual)
    else:
        report = batch_check.check_tensors(inputs, actual)
    if report.faults and budget > 0:
        if before_diagnosis is not None:
            before_diagnosis(report)
        report.result = _diagnose_report(report, budget)
        report.result = batch_check.suggest_allowance(report, inputs, actual, budget)
    return report


def assert_conforms(
    model: Model | Callable[..., Any],
    inputs: Tensors = None,
    actual: Tensors = None,
    **options: Any,
) -> Report:
    """``check``, and raise ``AssertionError`` with the report unless the verdict is a pass."""
    __tracebackhide__ = True
    report = check(model, inputs, actual, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report


def validate_model(model: Any) -> None:
    """Raise unless ``model`` is a ``Model``."""
    if not isinstance(model, Model):
        raise JaxrefError(
            "the model must come from jaxref.load(path) or jaxref.trace(function, ...)"
        )


def _diagnose_report(report: Report, timeout: float) -> Result:
    """Return the report's result with the causes of its faults."""
    batch = report.batch
    if not isinstance(batch, RetainedBatch):
        return diagnose_faults(report.checker, batch, report.result, report.detail, timeout)
    indices = list(batch.retained)
    result = diagnose_faults(
        report.checker, batch.stack_retained(), report.result, report.detail, timeout, indices
    )
    if len(indices) < len(batch) and any(fault.cause for fault in result.faults):
        return result.add_warning(f"Causes were confirmed on the {len(indices)} retained samples")
    return result
