"""The results of a check, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from jaxref.graph import SourceOperator
from jaxref.verify.detection import compute_detection_threshold, compute_relative_rms_error

Verdict = Literal["pass", "fail", "inconclusive"]
VERDICT_PRIORITIES: Mapping[str, int] = {"fail": 0, "inconclusive": 1, "pass": 2}

SAMPLE_STATISTICS_DTYPE = np.dtype(
    [
        (name, np.float64)
        for name in (
            *("mismatches", "max_error", "max_ratio"),
            # Whether a pass is conclusive depends on these fields of all samples.
            *("size", "nan_count", "score_count", "bound_squares", "value_squares"),
            *("bound_exceeds_value_count", "shiftable_count", "multi_step_count", "unclamped"),
            *("spread_ratio", "device_count", "error_squares", "undetected_squares"),
        )
    ]
)
"""The fields of ``error_statistics.STATISTICS_DTYPE`` that a result keeps for each sample."""


def select_sample_statistics(statistics: np.ndarray) -> np.ndarray:
    """Return a copy of the fields of ``statistics`` that are in ``SAMPLE_STATISTICS_DTYPE``."""
    return statistics[list(SAMPLE_STATISTICS_DTYPE.names or ())].astype(SAMPLE_STATISTICS_DTYPE)


@dataclass(frozen=True)
class Mismatch:
    """One element whose error exceeds its bound."""

    sample: int
    index: tuple[int, ...]
    expected: float
    actual: float
    bound: float


@dataclass(frozen=True)
class TensorResult:
    """The result for one tensor, computed from the nearest upstream tensors of the device."""

    name: str
    verdict: Verdict
    rule: str
    elements: int
    """Over all samples."""
    mismatches: int = 0
    failing_samples: tuple[int, ...] = ()
    """In ascending order. An unbatched tensor is sample 0."""
    worst: tuple[Mismatch, ...] = ()
    max_error: float = 0.0
    bound_used: float = 0.0
    """The largest ratio of an element's error to its bound."""
    reason: str | None = None
    """Why it fails or is inconclusive, where the mismatches do not say."""
    inherits: bool = False
    """Whether it depends on a tensor that fails, and so propagates that error."""
    statistics: np.ndarray = field(
        default_factory=lambda: np.zeros(1, SAMPLE_STATISTICS_DTYPE), compare=False, repr=False
    )
    """A row of ``SAMPLE_STATISTICS_DTYPE`` for each sample."""
    replayed_samples: frozenset[int] = frozenset()
    """The samples whose verdict depends on the wider bounds of a replay check."""
    unpredictable_samples: tuple[int, ...] = ()
    """The samples that have no reference, since they violate a requirement of the format."""
    is_pooled_outlier: bool = False
    """Whether the errors of several samples fail a statistical test when taken as one sample."""

    @property
    def relative_rms_error(self) -> float | None:
        """The RMS of the finite errors over that of the reference, or None if that is undefined."""
        return compute_relative_rms_error(self.statistics)

    @property
    def detection_threshold(self) -> float | None:
        """The ``relative_rms_error`` at which independent noise on every element would fail."""
        if self.verdict == "inconclusive":
            return None
        return compute_detection_threshold(self.statistics, np.array(self.failing_samples, int))

    @property
    def bound_used_by_sample(self) -> np.ndarray:
        """``bound_used`` for each sample."""
        return self.statistics["max_ratio"]


@dataclass(frozen=True)
class Fault:
    """A location where an error originates."""

    tensor: str
    """The first of the device's tensors that shows it."""
    region: tuple[SourceOperator, ...]
    """The operators between that tensor and the ones given before it."""
    node: SourceOperator | None = None
    """The operator at fault, if the region or the cause identifies one."""
    cause: str | None = None
    """The name of the variant that reproduces the device's values."""
    form: str = ""
    """Which form of that variant, if it has several."""
    summary: str | None = None
    """What that variant does or, if there is no cause, the pattern of the failing elements."""
    alternatives: tuple[str, ...] = ()
    """Other variants that these data cannot distinguish from the cause."""
    faulty_operators: tuple[SourceOperator, ...] = ()
    """The operators to which the cause was applied."""


@dataclass(frozen=True)
class Result:
    """The verdict of a whole check."""

    verdict: Verdict
    samples: int | None
    tensors: Mapping[str, TensorResult]
    """In execution order."""
    faults: tuple[Fault, ...] = ()
    reasons: tuple[str, ...] = ()
    """Why there is no verdict, and any warnings."""
    settled_by: tuple[str, ...] = ()
    """The intermediate tensors that would make an inconclusive verdict conclusive."""
    profile: tuple[str, ...] | None = None
    """The entries of the profile applied to the reference, or None if there is no profile."""
    allowances: tuple[str, ...] = ()
    """The names of the allowances that widened the bounds."""
    violations: Mapping[int, int] = field(default_factory=dict)
    """For each violated requirement, by index, the first sample that violates it."""
    warnings: tuple[str, ...] = ()
    """The ``reasons`` that ``add_warning`` appended."""

    def add_warning(self, text: str) -> "Result":
        """Return this result with ``text`` among its reasons. The verdict stays the same."""
        if text in self.reasons:
            return self
        return replace(self, reasons=(*self.reasons, text), warnings=(*self.warnings, text))


@dataclass(frozen=True)
class ElementwiseComparison:
    """One sample of one tensor, element by element."""

    actual: np.ndarray
    expected: np.ndarray
    bound: np.ndarray
    """Each element's maximum distance from ``expected``."""
    error_to_bound_ratio: np.ndarray
    """Each element's error over its bound: above 1, perhaps infinite, where it fails."""

    @property
    def failing(self) -> np.ndarray:
        """Where the element fails."""
        return self.error_to_bound_ratio > 1
