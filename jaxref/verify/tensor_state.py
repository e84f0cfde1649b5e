"""What is known of one tensor in each sample, as the stages of a check revise it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxref.verify.error_statistics import ErrorStatistics, select_worst
from jaxref.verify.results import Mismatch


@dataclass
class TensorState:
    """The statistics and the verdict of each sample."""

    name: str
    statistics: np.ndarray
    """A row of ``STATISTICS_DTYPE`` for each sample."""
    failing: np.ndarray
    worst: list[Mismatch] = field(default_factory=list)
    has_bounds: bool = False
    """Whether the bounds are derived from the graph, unlike a criterion's or an exact match."""
    unpredictable_samples: set[int] = field(default_factory=set)
    replayed_samples: set[int] = field(default_factory=set)
    reasons: dict[int, str] = field(default_factory=dict)
    """Why some samples fail as a whole."""

    def replace_sample(self, sample: int, statistics: ErrorStatistics, fails: bool) -> None:
        """Record the result of a later stage for ``sample``."""
        self.statistics[sample], self.failing[sample] = statistics.per_sample[0], fails
        others = (mismatch for mismatch in self.worst if mismatch.sample != sample)
        self.worst = select_worst([*others, *statistics.worst])

    def discard_samples(self, samples: Sequence[int]) -> None:
        """Record that ``samples`` have no reference, since they violate a requirement."""
        self.statistics[samples], self.failing[samples] = 0, False
        self.unpredictable_samples.update(samples)

    def list_failing_samples(self) -> list[int]:
        """Return the failing samples, the furthest outside its bounds first."""
        samples = np.flatnonzero(self.failing)
        return samples[np.argsort(-self.statistics["max_ratio"][samples], kind="stable")].tolist()
