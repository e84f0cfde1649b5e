"""Isolating a report from later changes to the arrays that the caller passed to ``check``."""

import functools
import math
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.runtime.batch import Batch
from jaxref.runtime.devices import DeviceArray
from jaxref.tensors.lazy import split_into_boxes
from jaxref.verify.actual_tensors import get_tensor_name

MAX_COPY_BYTES = 16 << 20
"""The total size of the arrays that are copied whole."""
MAX_FAILURE_COPY_BYTES = 128 << 20
"""The total size of the samples that are copied from the other arrays when a check fails."""

_BLOCK_BYTES = 1 << 18
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Snapshot(Batch):
    """A batch that returns the values that were checked, or raises ``JaxrefError``.

    Small arrays are private copies. The others are borrowed from the caller: each sample's checksum
    is recorded when the check first reads it, and compared on every read after ``seal``.
    """

    checksums: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each borrowed array, one checksum per sample, or 0 until the sample is read."""
    copies: Mapping[tuple[str, int], np.ndarray] = field(default_factory=dict)
    """Private copies of single samples of borrowed arrays, by key and sample index."""
    is_sealed: bool = False

    def get_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self.checksums:
            return super().get_rows(name, start, stop)
        start, stop = (start, stop) if name in self.stacked else (0, 1)
        if stop == start + 1 and (name, start) in self.copies:
            return self.copies[name, start]
        if self.is_sealed:
            self._validate_mapping(name)
            rows = copy_read_only(super().get_rows(name, start, stop))
            self._validate_rows(name, start, rows)
            return rows
        rows, recorded = super().get_rows(name, start, stop), self.checksums[name][start:stop]
        if not recorded.all():
            recorded[:] = compute_checksums(rows)
        return rows

    def get_stacked_sample(self, index: int) -> Batch:
        sample = self.get_sample(index).arrays
        arrays = {name: x[None] if name in self.stacked else x for name, x in sample.items()}
        return Batch(arrays, self.stacked, self.samples and 1)

    def finish_recording(self, samples: Iterable[int], max_bytes: int) -> "Snapshot":
        """End the recording, and copy ``samples``, in that order, up to ``max_bytes`` in total."""
        # Under jax.distributed, other processes have read some of the inputs.
        for name, recorded in self.checksums.items():
            if not recorded.all():
                for start, stop in self._split_samples(name):
                    self.get_rows(name, start, stop)
        copies = {}
        for sample in samples:
            # The actual tensors come last in `arrays`, and are the likeliest to be reused.
            for name in reversed([*self.checksums]):
                index, size = sample * (name in self.stacked), self._get_sample_bytes(name)
                if size <= max_bytes and (name, index) not in copies:
                    copies[name, index] = copy_read_only(self.get_rows(name, index, index + 1))
                    max_bytes -= size
        return replace(self, copies=copies, is_sealed=True)

    def select_unchanged(self, names: Iterable[str]) -> Batch:
        """Return all samples of ``names``, without copying. Raise if one of them has changed."""
        arrays = {name: self.arrays[name] for name in names}
        for name in arrays.keys() & self.checksums.keys():
            if name not in self.stacked:
                arrays[name] = self.get_rows(name, 0, 1)[0, ...]
                continue
            self._validate_mapping(name)
            for start, stop in self._split_samples(name):
                self._validate_rows(name, start, super().get_rows(name, start, stop))
        stacked = self.stacked.intersection(arrays)
        return Batch(arrays, stacked, self.samples if stacked else None)

    def _get_sample_bytes(self, name: str) -> int:
        return _count_bytes(self.arrays[name]) // len(self.checksums[name])

    def _split_samples(self, name: str) -> Iterable[tuple[int, int]]:
        step = max(MAX_COPY_BYTES // max(self._get_sample_bytes(name), 1), 1)
        return ((start, start + step) for start in range(0, len(self.checksums[name]), step))

    def _validate_rows(self, name: str, start: int, rows: np.ndarray) -> None:
        changed = compute_checksums(rows) != self.checksums[name][start : start + len(rows)]
        if changed.any():
            where = f" in sample {start + changed.argmax()}" * (name in self.stacked)
            raise _create_change_error(name, f"has changed{where}")

    def _validate_mapping(self, name: str) -> None:
        """Reading a mapped page past the end of a truncated file would raise SIGBUS."""
        array: Any = self.arrays[name]
        while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
            array = array.base
        is_mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
        if is_mapped and array.base.size() < array.offset + array.nbytes:
            raise _create_change_error(name, "is in a file that has been truncated")


def take_snapshot(batch: Batch) -> Snapshot:
    """Copy the smallest arrays of ``batch``, up to ``MAX_COPY_BYTES``, and borrow the others."""
    arrays, free_bytes = dict(batch.arrays), MAX_COPY_BYTES
    borrowed = set()
    # A DeviceArray is already a private copy.
    on_host = [name for name, array in arrays.items() if not isinstance(array, DeviceArray)]
    for name in sorted(on_host, key=lambda name: _count_bytes(arrays[name])):
        free_bytes -= _count_bytes(arrays[name])
        if free_bytes >= 0:
            arrays[name] = copy_read_only(arrays[name])
        else:
            borrowed.add(name)
    checksums = {
        name: np.zeros(len(batch) if name in batch.stacked else 1, np.uint64)
        for name in arrays
        if name in borrowed
    }
    return Snapshot(arrays, batch.stacked, batch.samples, checksums)


def compute_checksums(rows: np.ndarray) -> np.ndarray:
    """Return a nonzero checksum of the bytes of each index of the first axis.

    It is a sum of 32-bit words with random 64-bit weights. That is as fast as ``zlib.crc32``, and
    needs no Python loop over samples.
    """
    sums = np.zeros(len(rows), np.uint64)
    for box in split_into_boxes(rows.shape, _BLOCK_BYTES // rows.itemsize):
        block = np.ascontiguousarray(rows[box])
        data = block.reshape(len(block), -1).view(np.uint8)
        words = data.view(f"u{math.gcd(data.shape[1], 4)}")
        weighted = np.einsum("ij,j->i", words, _generate_weights()[: words.shape[1]])
        sums[box[0]] = sums[box[0]] * _MULTIPLIER + weighted
    return sums | np.uint64(1)


@functools.cache
def _generate_weights() -> np.ndarray:
    # A block whose length is odd has a word for each byte.
    weights = np.random.default_rng(0).integers(2**64, size=_BLOCK_BYTES, dtype=np.uint64)
    return weights | np.uint64(1)


def _count_bytes(array: np.ndarray) -> int:
    return array.size * array.dtype.itemsize


def copy_read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy that cannot be modified."""
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy


def _create_change_error(key: str, change: str) -> JaxrefError:
    role = "input" if get_tensor_name(key) == key else "actual"
    return JaxrefError(
        f"{role} {get_tensor_name(key)!r} {change} since the check, and was too large"
        " for the report to copy; pass a copy to `check`, or use the report before modifying the"
        " data"
    )
