"""Merging the results of consecutive batches into the result of their concatenation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from jaxref.verify.error_statistics import select_worst
from jaxref.verify.results import VERDICT_PRIORITIES, Result, TensorResult


def merge_tensor_results(parts: Sequence[TensorResult]) -> TensorResult:
    """Concatenate ``parts``. The verdict and the reason are those of the first worst part."""
    offsets = accumulate((len(part.statistics) for part in parts), initial=0)
    pairs = list(zip(parts, offsets, strict=False))

    def shift_samples(field: str) -> tuple[int, ...]:
        return tuple(offset + sample for part, offset in pairs for sample in getattr(part, field))

    worst = (replace(x, sample=offset + x.sample) for part, offset in pairs for x in part.worst)
    return replace(
        min(parts, key=lambda part: VERDICT_PRIORITIES[part.verdict]),
        elements=sum(part.elements for part in parts),
        mismatches=sum(part.mismatches for part in parts),
        failing_samples=shift_samples("failing_samples"),
        worst=tuple(select_worst(worst)),
        max_error=max(part.max_error for part in parts),
        bound_used=max(part.bound_used for part in parts),
        statistics=np.concatenate([part.statistics for part in parts]),
        replayed_samples=frozenset(shift_samples("replayed_samples")),
        unpredictable_samples=shift_samples("unpredictable_samples"),
    )


def concatenate_results(parts: Sequence[Result]) -> Result:
    """Concatenate ``parts``. The verdict and the reasons are those of the first worst part."""
    names = list(parts[0].tensors)
    tensors = {x: merge_tensor_results([part.tensors[x] for part in parts]) for x in names}
    faults = {fault.tensor: fault for part in parts for fault in part.faults}
    return replace(
        min(parts, key=lambda part: VERDICT_PRIORITIES[part.verdict]),
        samples=len(tensors[names[0]].statistics),
        tensors=tensors,
        faults=tuple(faults[name] for name in names if name in faults),
        violations={rule: x for part in reversed(parts) for rule, x in part.violations.items()},
    )
