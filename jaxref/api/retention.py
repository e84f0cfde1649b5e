"""The few samples of a stream of batches that its report keeps for inspection."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest

import numpy as np

from jaxref.api.snapshot import MAX_FAILURE_COPY_BYTES, Snapshot, copy_read_only
from jaxref.errors import JaxrefError
from jaxref.formats.base import ResultCriteria
from jaxref.runtime.batch import Batch
from jaxref.tensors.conversion import are_bitwise_equal
from jaxref.verify.error_statistics import select_worst
from jaxref.verify.results import ElementwiseComparison, Mismatch, Result

MAX_RETAINED_SAMPLES = 64
"""The worst sample of each failing tensor is retained even beyond this, or the limit in bytes."""

# The most samples that are retained for failing, and for being the closest to a tensor's bound.
# The remainder are the first samples, on which diagnosis screens its candidates too.
_MAX_FIRST_FAILURES, _MAX_TIGHTEST = 48, 8


@dataclass(frozen=True)
class RetainedSample:
    """One sample, stacked as its block was, and the criteria that checked that block."""

    batch: Batch
    criteria: ResultCriteria


@dataclass(frozen=True)
class RetainedBatch(Snapshot):
    """A batch that has the values of only some samples, and raises for the others."""

    retained: Mapping[int, RetainedSample] = field(default_factory=dict)

    def get_sample(self, index: int) -> Batch:
        return self.get_stacked_sample(index).get_sample(0)

    def get_stacked_sample(self, index: int) -> Batch:
        return self._get_retained(index).batch

    def compare_sample(
        self, _batch: Batch, result: Result, name: str, sample: int
    ) -> ElementwiseComparison:
        """Compare the elements of one sample by the criteria that checked it."""
        return self._get_retained(sample).criteria.compare_sample(self, result, name, sample)

    def select_unchanged(self, names: Iterable[str]) -> Batch:
        if len(self.retained) < len(self):
            raise JaxrefError(
                f"this needs all {len(self):,} samples, but the check of an iterable retained only"
                f" {len(self.retained)}; pass one batch of arrays to `check`"
            )
        return self.stack_retained().select_arrays(names)

    def stack_retained(self) -> Batch:
        """Return the retained samples as one batch, in the order of ``retained``."""
        first, *others = batches = [sample.batch for sample in self.retained.values()]
        stacked = {
            key: np.concatenate([batch.get_rows(key, 0, 1) for batch in batches])
            for key, x in first.arrays.items()
            if key in first.stacked or any(batch.arrays[key] is not x for batch in others)
        }
        return Batch({**first.arrays, **stacked}, frozenset(stacked), len(batches))

    def _get_retained(self, index: int) -> RetainedSample:
        if index not in self.retained:
            listed = ", ".join(map(str, self.retained))
            raise JaxrefError(
                f"sample {index} was not retained: the check of an iterable keeps the values of"
                f" only a few samples ({listed}). Check its batch separately"
            )
        return self.retained[index]


class SampleRetainer:
    """Selects and copies the samples to retain, block by block."""

    def __init__(self) -> None:
        self._retained: dict[int, RetainedSample] = {}
        self._shared: dict[str, np.ndarray] = {}
        self._worst: dict[str, list[Mismatch]] = {}
        self._first_failures: dict[str, list[int]] = {}
        self._tightest: dict[str, tuple[float, int]] = {}
        self._sample_count = 0

    def add_block(self, block: Batch, result: Result, criteria: ResultCriteria) -> None:
        """Retain samples of the next ``block``, and release those that they displace."""
        offset, self._sample_count = self._sample_count, self._sample_count + len(block)
        for name, tensor in result.tensors.items():
            worst = (replace(x, sample=offset + x.sample) for x in tensor.worst)
            self._worst[name] = select_worst([*self._worst.get(name, ()), *worst])
            failures = self._first_failures.setdefault(name, [])
            free_count = _MAX_FIRST_FAILURES - len(failures)
            failures += [offset + sample for sample in tensor.failing_samples[:free_count]]
            if name not in self._tightest or tensor.bound_used > self._tightest[name][0]:
                sample = offset + int(tensor.bound_used_by_sample.argmax())
                self._tightest[name] = tensor.bound_used, sample
        # Blocks that have equal shared inputs share one copy of them.
        self._shared = {
            key: self._shared[key]
            if key in self._shared and are_bitwise_equal(self._shared[key], x)
            else copy_read_only(x)
            for key, x in block.arrays.items()
            if key not in block.stacked
        }
        sample_bytes = sum(block.arrays[key].nbytes for key in block.stacked) // len(block)
        capacity = min(MAX_RETAINED_SAMPLES, MAX_FAILURE_COPY_BYTES // max(sample_bytes, 1))
        required, optional = self._rank_samples()
        available = (x for x in [*required, *optional] if x >= offset or x in self._retained)
        self._retained = {
            sample: self._retained.get(sample)
            or RetainedSample(self._copy_sample(block, sample - offset), criteria)
            for sample in sorted([*dict.fromkeys(available)][: max(capacity, len(required), 1)])
        }

    def create_batch(self) -> RetainedBatch:
        """Return the batch of all samples so far."""
        return RetainedBatch(samples=self._sample_count, retained=self._retained)

    def _rank_samples(self) -> tuple[set[int], list[int]]:
        """Return the worst sample of each failing tensor, and the others by descending priority."""
        ranked = [
            [*(mismatch.sample for mismatch in self._worst[name]), *failures]
            for name, failures in self._first_failures.items()
            if failures
        ]
        interleaved = (x for samples in zip_longest(*ranked) for x in samples if x is not None)
        failing = [*dict.fromkeys(interleaved)][:_MAX_FIRST_FAILURES]
        tightest = sorted(self._tightest.values(), key=lambda pair: pair[0])[::-1]
        first = range(min(MAX_RETAINED_SAMPLES, self._sample_count))
        optional = chain(failing, (sample for _, sample in tightest[:_MAX_TIGHTEST]), first)
        return {samples[0] for samples in ranked}, list(optional)

    def _copy_sample(self, block: Batch, index: int) -> Batch:
        rows = {key: copy_read_only(block.get_rows(key, index, index + 1)) for key in block.stacked}
        return Batch(self._shared | rows, block.stacked, 1)
