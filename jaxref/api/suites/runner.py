"""``run_suite``: run and check many cases of any format."""

import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from jaxref.api.checking import check
from jaxref.api.model import Model, Tensors, load
from jaxref.api.process import use_compilation_cache
from jaxref.api.reporting.junit import Outcome, Status
from jaxref.api.suites.workers import map_in_workers
from jaxref.errors import JaxrefError, UnpredictableError, UnsupportedError
from jaxref.formats import find_test_format, list_cases
from jaxref.formats.base import Case, Expectation
from jaxref.runtime.program import get_worker_count
from jaxref.targets import TargetCrashError, get_timeout, load_target

_DIAGNOSIS_TIMEOUT = 2.0
_STATUS_LABELS: dict[Status, str] = {
    "pass": "passed",
    "fail": "failed",
    "crash": "crashed the target",
    "error": "could not be run",
    "inconclusive": "inconclusive",
    "skipped": "skipped",
}
# The first status that any case has decides the exit status.
_EXIT_STATUS: dict[Status, int] = {"fail": 1, "crash": 2, "error": 2, "inconclusive": 3, "pass": 0}


@dataclass(frozen=True)
class SuiteReport:
    """The outcome of each case, in the suite's order."""

    outcomes: tuple[Outcome, ...]
    seconds: float

    @property
    def counts(self) -> Counter[Status]:
        """The number of cases with each status."""
        return Counter(outcome.status for outcome in self.outcomes)

    @property
    def exit_status(self) -> int:
        """0 if every case passed or was skipped. If all were skipped there is no verdict."""
        return next((code for status, code in _EXIT_STATUS.items() if self.counts[status]), 3)

    @property
    def passed(self) -> bool:
        """Whether some case passed, and all others were skipped."""
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        counts = self.counts
        parts = [
            f"{counts[status]:,} {label}"
            for status, label in _STATUS_LABELS.items()
            if counts[status]
        ]
        if conditional_count := sum(outcome.is_conditional for outcome in self.outcomes):
            parts[0] += f" ({conditional_count:,} under an allowance)"
        return f"{', '.join(parts)}, of {len(self.outcomes):,} in {self.seconds:.1f} s"


def list_suite_files(paths: Iterable[Path], options: Mapping[str, str]) -> Iterator[Path]:
    """Yield the files that a suite reads. This loads each model to find its weights and inputs."""
    paths = list(paths)
    yield from paths
    for path, case in {case.path: case for case in _select_cases(paths, options, None)}.items():
        yield path
        with suppress(JaxrefError):
            yield from load(path, **case.options).file.list_source_paths()


def run_suite(
    paths: Iterable[str | PathLike[str]] | str | PathLike[str],
    *,
    target: str | None = None,
    match: str | None = None,
    shard: tuple[int, int] = (1, 1),
    jobs: int | None = None,
    seed: int | None = None,
    progress: Callable[[Outcome, int, int], None] | None = None,
    options: Mapping[str, str] | None = None,
) -> SuiteReport:
    """Run every case on ``target``, or else on jaxref in the declared types, and check it.

    ``match`` is a regular expression that a case's name must contain, and ``shard=(i, n)`` takes
    the i-th of every n cases. ``progress`` gets each outcome, the completed count and the total.
    ``options`` are passed to ``load``. ``seed``, by default 0, is for cases without inputs.
    """
    start = time.perf_counter()
    if target is not None:
        # Report an invalid target or timeout once, not once for each case.
        load_target(target)
        get_timeout()
    if not 1 <= shard[0] <= shard[1] or (jobs is not None and jobs < 1):
        raise JaxrefError(
            f"shard must be I/N with 1 <= I <= N, and jobs must be at least 1;"
            f" got shard={shard[0]}/{shard[1]} and jobs={jobs}"
        )
    path_list = [paths] if isinstance(paths, str | PathLike) else paths
    cases = _select_cases(map(Path, path_list), options or {}, match)
    if seed is not None and all(find_test_format(case.path) for case in cases):
        raise JaxrefError(f"seed {seed} has no effect: every case is a test with its own inputs")
    cases = cases[shard[0] - 1 :: shard[1]]
    outcomes: dict[int, Outcome] = {}
    run = functools.partial(_run_in_worker, target=target, seed=seed or 0)
    for index, outcome in map_in_workers(
        run, cases, jobs or get_worker_count(), _create_crash_outcome
    ):
        outcomes[index] = outcome
        if progress is not None:
            progress(outcome, len(outcomes), len(cases))
    return SuiteReport(tuple(outcomes[i] for i in sorted(outcomes)), time.perf_counter() - start)


def _select_cases(
    paths: Iterable[Path], options: Mapping[str, str], match: str | None
) -> list[Case]:
    try:
        pattern = re.compile(match or "")
    except re.error as error:
        raise JaxrefError(f"{match!r} is not a regular expression: {error}") from None
    cases = []
    for path in paths:
        try:
            path.stat()
            path_cases = list_cases(path, options)
        except OSError as error:
            raise JaxrefError(f"{error.filename}: {error.strerror}") from None
        if not path_cases:
            raise JaxrefError(f"{path}: it contains no case")
        cases += path_cases
    matching = [case for case in cases if pattern.search(case.name)]
    if not matching:
        raise JaxrefError(f"none of the {len(cases):,} cases matches {match!r}")
    return matching


def _run_in_worker(case: Case, target: str | None, seed: int) -> Outcome:
    # A format's tests compile in less time than a cache lookup takes.
    if find_test_format(case.path) is None:
        use_compilation_cache()
    return run_case(case, target, seed)


def _create_crash_outcome(case: Case, exit_code: int | None) -> Outcome:
    return Outcome(case.name, "error", f"its worker process crashed (exit code {exit_code})")


def run_case(case: Case, target: str | None = None, seed: int = 0) -> Outcome:
    """Run and check one case in this process. Any exception becomes its outcome."""
    start, expectation = time.perf_counter(), Expectation()
    status: Status
    try:
        if test_format := find_test_format(case.path):
            expectation = test_format.read_expectation(case.path)
        if test_format and expectation.error_name is not None:
            status, message = _check_negative_test(case, test_format.name, expectation, target)
        else:
            status, message = _check_outputs(case, target, seed)
    except UnpredictableError as error:
        status, message = "inconclusive", str(error)
    except JaxrefError as error:
        status, message = "crash" if isinstance(error, TargetCrashError) else "error", str(error)
    except Exception as error:
        status, message = "error", f"internal error ({type(error).__name__}: {error})"
    return Outcome(case.name, status, message, time.perf_counter() - start, expectation.group)


def _check_negative_test(
    case: Case, format: str, expectation: Expectation, target_name: str | None
) -> tuple[Status, str]:
    """Check that jaxref raises the expected error, and that the target rejects the graph too."""
    expected = f"expected {expectation.error_name}"
    try:
        load(case.path, **case.options).run()
    except JaxrefError as error:
        if not expectation.matches_error(error):
            if isinstance(error, UnsupportedError):
                raise
            return "fail", f"{expected}, but found: {error}"
    else:
        return "fail", f"{expected}, but the graph is legal"
    if target_name is None:
        return "pass", ""
    target = load_target(target_name)
    target.validate_format(format)
    if target.rejects_case is None:
        return "skipped", f"target {target_name} does not run negative tests"
    try:
        is_rejected = target.rejects_case(case)
    except UnsupportedError as error:
        return "skipped", str(error)
    return ("pass", "") if is_rejected else ("fail", f"{expected}, but the target accepts it")


def _check_outputs(case: Case, target_name: str | None, seed: int) -> tuple[Status, str]:
    model = load(case.path, **case.options)
    if target_name is not None:
        # Seeding can take seconds, and a target rejects many graphs for their types alone.
        try:
            load_target(target_name).probe(model.file)
        except UnsupportedError as error:
            return "skipped", str(error)
    inputs = model.file.read_stored_inputs() or model.seeded_inputs(seed)
    check_case = functools.partial(check, model, inputs, budget=_DIAGNOSIS_TIMEOUT)
    if target_name is not None:
        try:
            report = check_case(target=target_name)
        except UnsupportedError as error:
            return "skipped", str(error)
    elif (outputs := _run_test(case, model, inputs)) is not None:
        report = check_case(outputs)
    else:
        report = check_case(model.run(inputs))
        if report.result.settled_by:
            report = check_case(model.run(inputs, intermediates=True))
    return report.verdict, "" if report.passed and not report.result.allowances else str(report)


def _run_test(case: Case, model: Model, inputs: Tensors) -> Tensors:
    """Return the outputs of a single-sample test by its format's fast path, or else None."""
    if find_test_format(case.path) is None:
        return None
    _, batch = model.bind(inputs)
    return model.file.run_test(batch.get_sample(0).arrays) if batch.samples is None else None
