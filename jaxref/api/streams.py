"""Reading iterables of batches, and regrouping their samples into blocks of one length."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.runtime.policy import get_chunk_length
from jaxref.runtime.program import get_worker_count
from jaxref.tensors.conversion import are_bitwise_equal

T = TypeVar("T")

# A block has this many chunks for each core, if they fit in the bytes below.
_CHUNKS_PER_WORKER = 4
_MAX_BLOCK_BYTES = 64 << 20


def is_stream(value: Any) -> bool:
    """Tell whether ``value`` is an iterable of batches, and not arrays or a collection of them."""
    is_array = any(hasattr(value, name) for name in ("dtype", "__array__"))
    return isinstance(value, Iterable) and not (is_array or isinstance(value, Mapping | Sequence))


def map_items(function: Callable[[Any], T], items: Any, role: str) -> Iterator[T]:
    """Yield ``function(item)`` lazily, with the item's index in errors. Arrays are one item."""
    index = -1
    for index, item in enumerate(items if is_stream(items) else [items]):
        with add_error_context(f"batch {index} of `{role}`"):
            if item is None or is_stream(item):
                raise JaxrefError(
                    f"expected an array, or a list or dict of arrays; got {type(item).__name__}"
                )
            result = function(item)
        yield result
    if index < 0:
        raise JaxrefError(f"`{role}` yielded no batch; an iterator can be read only once")


def validate_item_length(item: Any, names: Sequence[str]) -> None:
    """Raise if ``item`` lists more or fewer arrays than ``names``, as one with labels does."""
    is_listed = isinstance(item, tuple | list) and any(hasattr(x, "dtype") for x in item)
    if is_listed and len(item) != len(names):
        raise JaxrefError(
            f"has {len(item)} entries, but expected one for each of {list(names)}. Select them with"
            " a generator, such as (x for x, label in loader)"
        )


def get_block_length(graph: Graph, stacked_names: Iterable[str]) -> int:
    """Return how many samples to check at a time, which is a whole number of chunks."""
    chunk_length = get_chunk_length(graph, precise=True) * jax.device_count()
    chunk_bytes = chunk_length * sum(graph.tensors[name].nbytes for name in stacked_names)
    # The processes of jax.distributed must agree on the length, whatever their core counts.
    worker_count = get_worker_count() if jax.process_count() == 1 else 1
    max_chunk_count = max(_MAX_BLOCK_BYTES // max(chunk_bytes, 1), 1)
    return chunk_length * min(_CHUNKS_PER_WORKER * worker_count, max_chunk_count)


class SampleReader:
    """Reads runs of samples across the boundaries of stacked ``batches``.

    It copies what it reads before it advances, since a producer may reuse its buffers.
    """

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches, self._position = batches, 0
        self._current: Batch | None = None
        self.sample_count = 0
        """The number of samples that have been read."""

    def peek_batch(self) -> Batch | None:
        """Return the batch that has the next sample, or None at the end."""
        if self._current is None or self._position == len(self._current):
            self._current = None
            self._current, self._position = next(self._batches, None), 0
        return self._current

    def get_stacked_keys(self) -> frozenset[str]:
        """Return the keys of the stacked arrays of the next sample's batch."""
        return frozenset() if (batch := self.peek_batch()) is None else batch.stacked

    def read_samples(self, max_count: int) -> Batch | None:
        """Return the next ``max_count`` samples, or fewer where a shared input changes."""
        if (batch := self.peek_batch()) is None:
            return None
        stacked, count = batch.stacked, 0
        shared = {key: np.array(x) for key, x in batch.arrays.items() if key not in stacked}
        buffers = {
            key: np.empty((max_count, *x.shape[1:]), x.dtype.newbyteorder("="))
            for key, x in batch.arrays.items()
            if key in stacked
        }
        while batch is not None:
            start, length = self._position, min(len(batch) - self._position, max_count - count)
            for key, buffer in buffers.items():
                buffer[count : count + length] = batch.get_rows(key, start, start + length)
            self._position, count = start + length, count + length
            if count == max_count or (batch := self.peek_batch()) is None:
                break
            if batch.stacked != stacked or not all(
                are_bitwise_equal(batch.arrays[key], x) for key, x in shared.items()
            ):
                break
        arrays = shared | {key: buffer[:count] for key, buffer in buffers.items()}
        first_sample, self.sample_count = self.sample_count, self.sample_count + count
        return Batch(arrays, stacked, count, first_sample=first_sample)
