"""``SweepResult``: the verdict of a sweep, its text, and the test that reproduces a failure."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxref.api.reporting.text_report import format_count
from jaxref.api.sweep.cases import Failure, ShapeOutcome
from jaxref.api.sweep.shapes import Shape, format_shape
from jaxref.api.sweep.source import SourceWriter, is_literal
from jaxref.verify.results import Verdict

# A race that appeared in a few calls is very likely to appear in this many.
_MIN_VARYING_REPEATS = 100


@dataclass(frozen=True, repr=False)
class SweepResult:
    """What ``sweep_shapes`` found. It is true if the sweep passed, and prints as ``report``."""

    signature: str
    outcomes: Sequence[ShapeOutcome]
    """Every shape that was run, in order, including those of shrinking."""
    failure: Failure | None = None
    """The failing call on ``minimal_failing_shape``."""
    conditions: Sequence[str] = ()
    """Conditions that hold for all the failing shapes, and together for no passing one."""
    reproducer: str | None = None
    """The source of a pytest module that fails in the same way."""
    notes: Sequence[str] = ()

    @property
    def verdict(self) -> Verdict:
        """``"pass"``, ``"fail"`` or ``"inconclusive"``."""
        if self.failure is not None:
            return "fail"
        return "inconclusive" if self._get_inconclusive_reason() else "pass"

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass. An inconclusive one is not."""
        return self.verdict == "pass"

    @property
    def minimal_failing_shape(self) -> Shape | None:
        """The extents of the smallest failing shape that was found, by name, or None."""
        return None if self.failure is None else dict(self.failure.shape)

    @property
    def report(self) -> str:
        """The result as text. ``failure.check_report`` is the ``Report`` of the failing case."""
        return "\n".join(self._list_lines())

    def assert_passed(self) -> None:
        """Raise ``AssertionError`` with ``report``, unless the verdict is a pass."""
        __tracebackhide__ = True
        if not self.passed:
            cause = None if self.failure is None else self.failure.exception
            raise AssertionError(self.report) from cause

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.report

    def _get_inconclusive_reason(self) -> str | None:
        traced = [x for x in self.outcomes if x.trace_error is None]
        if unchecked := [x.shape for x in traced if not x.passing_cases]:
            count = format_count(len(unchecked), "shape")
            return f"No case is conclusive for {count}, such as {format_shape(unchecked[0])}."
        if sum(len(x.passing_cases) - x.inconclusive_reasons.total() for x in traced) <= 0:
            return "At least half of the cases are inconclusive."
        if 2 * len(traced) < len(self.outcomes):
            return "Most shapes were skipped; restrict them with `extents` or `multiples`."
        return None

    def _list_lines(self) -> Iterator[str]:
        reasons = sum((x.inconclusive_reasons for x in self.outcomes), Counter[str]())
        passing_count = sum(len(x.passing_cases) for x in self.outcomes)
        failing_count = sum(x.failure is not None for x in self.outcomes)
        yield (
            f"{self.verdict.upper()}: sweep of {self.signature!r},"
            f" {format_count(len(self.outcomes), 'shape')}; cases: {passing_count:,} passed,"
            f" {failing_count:,} failed, {reasons.total():,} inconclusive"
        )
        if self.failure is not None:
            yield from self._describe_failure(self.failure, failing_count)
            return
        yield from filter(None, [self._get_inconclusive_reason()])
        if reasons:
            yield f"The most frequent inconclusive result: {reasons.most_common(1)[0][0]}."
        if skipped := [x for x in self.outcomes if x.trace_error is not None]:
            yield (
                f"Skipped {format_count(len(skipped), 'shape')} for which tracing the reference"
                f" raises, such as {format_shape(skipped[0].shape)}: {skipped[0].trace_error}"
            )
        yield from self.notes

    def _describe_failure(self, failure: Failure, failing_count: int) -> Iterator[str]:
        yield (
            f"The smallest failing shape found is {format_shape(failure.shape)}, with"
            f" {failure.case.distribution} values in a {failure.case.layout} layout."
        )
        yield f"The kernel {failure.description}."
        if self.conditions:
            yield f"Among the shapes run, it fails exactly where {' and '.join(self.conditions)}."
        elif failing_count == len(self.outcomes) > 1:
            yield "Every shape that was run fails."
        yield from self.notes
        if failure.check_report is not None:
            yield f"\n{failure.check_report}"
        yield f"\nThis test reproduces the failure:\n\n{self.reproducer}"


def format_reproducer(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    signature: str,
    options: Mapping[str, Any],
    failure: Failure,
) -> str:
    """Return a pytest module. ``options`` are the keywords of the sweep that are not defaults."""
    writer = SourceWriter()
    writer.imports.append("import jaxref")
    names = [
        writer.bind_unique_name("reference", reference),
        writer.bind_unique_name("kernel", kernel),
    ]
    if failure.kind == "varying_result":
        options = {**options, "repeats": max(options.get("repeats", 0), _MIN_VARYING_REPEATS)}

    def format_call(keywords: Mapping[str, Any]) -> str:
        arguments = [*names, repr(signature)] + [
            f"{key}={repr(x) if is_literal(x) else writer.bind_unique_name(key, x)}"
            for key, x in keywords.items()
        ]
        return f"    jaxref.sweep_shapes({', '.join(arguments)}).assert_passed()"

    test = [
        "def test_kernel():",
        format_call({**options, "extents": failure.shape}),
        "    # A failure that depends on earlier calls needs the other shapes too.",
        format_call(options),
    ]
    if writer.undefined_names:
        undefined = ", ".join(dict.fromkeys(writer.undefined_names))
        writer.imports.append(f"# Define as in the sweep (no source is available): {undefined}")
    return "\n\n".join(["\n".join(writer.imports), *writer.definitions, "\n".join(test)]) + "\n"
