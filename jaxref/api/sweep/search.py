"""``sweep_shapes``: its options, the search for a failure, and the analysis of one."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

from jaxref.api.checking import check
from jaxref.api.progress import show_progress_bar
from jaxref.api.sweep.cases import Case, CaseRunner, Failure, ShapeOutcome
from jaxref.api.sweep.conditions import infer_conditions
from jaxref.api.sweep.inputs import DISTRIBUTIONS, FRAMEWORKS, STRIDED_LAYOUTS
from jaxref.api.sweep.result import SweepResult, format_reproducer
from jaxref.api.sweep.shapes import Extents, Shape, format_shape, parse_shape_space
from jaxref.api.sweep.shrinking import probe_dimensions, shrink_shape
from jaxref.errors import JaxrefError
from jaxref.runtime.runner import Progress
from jaxref.tensors import DTypeLike, as_dtype

_CHECK_OPTIONS = ("allow", "profile", "budget", "exact", "ulp", "rtol", "atol", "tolerance")


def sweep_shapes(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    shapes: str,
    *,
    dtype: DTypeLike | Sequence[DTypeLike] = "float32",
    extents: Mapping[str, Extents] | None = None,
    multiples: Mapping[str, int] | None = None,
    distributions: Sequence[str] = tuple(DISTRIBUTIONS),
    strided: bool = False,
    repeats: int = 2,
    framework: Literal["numpy", "torch", "jax"] = "numpy",
    device: Any = None,
    seed: int = 0,
    timeout: float = 60.0,
    progress: Progress | bool = True,
    **check_options: Any,
) -> SweepResult:
    """Search for inputs on which ``kernel`` does not conform to ``reference``, and shrink them.

    ``shapes`` names the axes of each input, as in ``"m k, k n"``, and ``dtype`` is one type or one
    for each input. ``extents`` restricts a dimension to an integer, a range or a list, and
    ``multiples`` to the multiples of an integer. Each shape is run with each of ``distributions``
    and, if ``strided``, as non-contiguous views. Each case calls ``kernel`` ``repeats`` times, with
    arrays of ``framework`` on ``device``.

    ``timeout``, in seconds, applies to the search and again to shrinking; it does not interrupt a
    call. ``progress`` is a callback of two shape counts, or whether a terminal shows a bar. The
    other keywords, such as ``allow`` and ``profile``, are those of ``check``.
    """
    space = parse_shape_space(shapes, extents or {}, multiples or {})
    dtype = _get_dtype_names(dtype)
    dtype_names = [dtype] * len(space.operands) if isinstance(dtype, str) else dtype
    if len(dtype_names) != len(space.operands):
        raise JaxrefError(f"dtype={dtype} must have one type for each input of {shapes!r}")
    distributions = (distributions,) if isinstance(distributions, str) else tuple(distributions)
    options = {
        "dtype": dtype,
        "extents": extents,
        "multiples": multiples,
        "distributions": distributions,
        "strided": strided,
        "repeats": repeats,
        "framework": framework,
        "device": str(device) if framework == "torch" and device is not None else device,
        "seed": seed,
        "timeout": timeout,
    }
    _validate_options(kernel, options, check_options)
    cases = [Case(name) for name in distributions]
    cases += [Case(distributions[0], layout) for layout in STRIDED_LAYOUTS if strided]
    dtypes = list(map(as_dtype, dtype_names))
    runner = CaseRunner(
        reference, kernel, space, dtypes, cases, repeats, framework, device, seed, check_options
    )
    bar = show_progress_bar("Shapes") if progress is True else nullcontext(progress or None)
    with bar as update_progress:
        search = _Search(runner, timeout, update_progress)
        failure = search.find_failure()
        failure, conditions = (None, []) if failure is None else search.analyze_failure(failure)
    result = SweepResult(shapes, list(search.outcomes.values()), notes=search.notes)
    if failure is None:
        return result
    if failure.check_report is not None:
        diagnosed = check(
            failure.check_report.model, failure.inputs, failure.outputs, **check_options
        )
        failure = replace(failure, check_report=diagnosed)
    parameters = inspect.signature(sweep_shapes).parameters
    changed = {name: x for name, x in options.items() if x != parameters[name].default}
    reproducer = format_reproducer(reference, kernel, shapes, changed | check_options, failure)
    return replace(result, failure=failure, conditions=conditions, reproducer=reproducer)


class _Search:
    """Runs each shape at most once, until a deadline."""

    def __init__(self, runner: CaseRunner, timeout: float, progress: Progress | None) -> None:
        self._runner, self._timeout, self._progress = runner, timeout, progress
        self._planned_shapes = runner.space.plan_shapes(runner.seed)
        self._deadline, self._timed_out = time.monotonic() + timeout, False
        self.outcomes: dict[tuple[int, ...], ShapeOutcome] = {}
        self.notes: list[str] = []

    def find_failure(self) -> Failure | None:
        """Run the planned shapes, and return the first failure."""
        for shape in self._planned_shapes:
            if self._is_failing(shape):
                return self._get_failure(shape)
        if self._timed_out:
            self.notes.append(
                f"The search reached timeout={self._timeout:g} s after {len(self.outcomes)} of"
                f" {len(self._planned_shapes)} shapes."
            )
        errors = [x.trace_error for x in self.outcomes.values() if x.trace_error is not None]
        if len(errors) == len(self.outcomes):
            raise errors[-1]
        return None

    def analyze_failure(self, failure: Failure) -> tuple[Failure, list[str]]:
        """Return the failure on a minimal shape, and the conditions under which shapes fail."""
        if (changed_shape := self._find_changed_shape(failure)) is not None:
            description = (
                f"{failure.description}. It depends on earlier calls, or on chance: a case of"
                f" {format_shape(changed_shape)} passed before, and fails now"
            )
            return replace(failure, kind="state_between_calls", description=description), []
        self._deadline, space = time.monotonic() + self._timeout, self._runner.space
        shape = shrink_shape(space, failure.shape, self._is_failing)
        failure = self._get_failure(shape)
        # Which shapes a race hits is a matter of chance.
        is_deterministic = failure.kind != "varying_result"
        if is_deterministic:
            probe_dimensions(space, shape, self._is_failing)
        if self._timed_out:
            self.notes.append(f"Shrinking reached timeout={self._timeout:g} s.")
        if self._timed_out or not is_deterministic:
            return failure, []
        failing = [x.shape for x in self.outcomes.values() if x.failure]
        passing = [x.shape for x in self.outcomes.values() if x.passing_cases and not x.failure]
        return failure, infer_conditions(failing, passing)

    def _find_changed_shape(self, failure: Failure) -> Shape | None:
        """Repeat the last case that passed, and return its shape if it no longer does."""
        passed = [x for x in self.outcomes.values() if x.passing_cases]
        if not passed or failure.kind in ("varying_result", "stale_output"):
            return None
        outcome = self._runner.run_shape(passed[-1].shape, passed[-1].passing_cases[-1:])
        return None if outcome.failure is None else outcome.shape

    def _is_failing(self, shape: Shape) -> bool:
        """Tell whether ``shape`` fails. After the deadline a new shape is not run, and does not."""
        key = tuple(shape.values())
        if key not in self.outcomes:
            if self.outcomes and time.monotonic() > self._deadline:
                self._timed_out = True
                return False
            self.outcomes[key] = self._runner.run_shape(shape)
            if self._progress is not None:
                count = len(self.outcomes)
                self._progress(count, max(count, len(self._planned_shapes)))
        return self.outcomes[key].failure is not None

    def _get_failure(self, shape: Shape) -> Failure:
        failure = self.outcomes[tuple(shape.values())].failure
        assert failure is not None
        return failure


def _get_dtype_names(dtype: Any) -> Any:
    """Return the name of a NumPy, JAX or PyTorch type, or a list of names for a sequence."""
    if isinstance(dtype, list | tuple):
        return [_get_dtype_names(each) for each in dtype]
    is_torch_type = type(dtype).__module__ == "torch"
    return as_dtype(str(dtype).removeprefix("torch.") if is_torch_type else dtype).name


def _validate_options(
    kernel: Any, options: Mapping[str, Any], check_options: Mapping[str, Any]
) -> None:
    if not callable(kernel):
        raise JaxrefError(f"kernel must be a function; got {type(kernel).__name__}")
    if unknown := [name for name in check_options if name not in _CHECK_OPTIONS]:
        raise JaxrefError(f"sweep_shapes has no option {unknown[0]!r}")
    distributions, framework = options["distributions"], options["framework"]
    repeats, seed, timeout = options["repeats"], options["seed"], options["timeout"]
    requirements = {
        "distributions": (
            distributions and set(distributions) <= DISTRIBUTIONS.keys(),
            f"be among {', '.join(DISTRIBUTIONS)}",
        ),
        "framework": (framework in FRAMEWORKS, f"be one of {', '.join(FRAMEWORKS)}"),
        "device": (options["device"] is None or framework != "numpy", "be None for NumPy arrays"),
        "strided": (not (options["strided"] and framework == "jax"), "be False for JAX arrays"),
        "repeats": (isinstance(repeats, int) and repeats > 0, "be a positive integer"),
        "seed": (isinstance(seed, int) and seed >= 0, "be a non-negative integer"),
        "timeout": (isinstance(timeout, int | float) and timeout > 0, "be a positive number"),
    }
    for name, (is_valid, requirement) in requirements.items():
        if not is_valid:
            raise JaxrefError(f"{name}={options[name]!r} must {requirement}")
