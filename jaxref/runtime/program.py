"""Compiling a function of one sample, and streaming a batch through it in cache-sized chunks."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxref.ops.core.settings import isolate_settings, uses_accelerator
from jaxref.runtime.batch import Batch
from jaxref.runtime.cluster import gather_results
from jaxref.runtime.compiling import get_compiler_options, lower_function
from jaxref.runtime.devices import get_device_memory, require_memory
from jaxref.tensors.arrays import ALIGNMENT, allocate_aligned

T = TypeVar("T")

CORES_VARIABLE = "PJRT_NPROC"
"""The environment variable that limits XLA's threads, and so jaxref's too."""

# From this size on, NumPy asks for huge pages.
_LARGE_BYTES = 1 << 22


def get_worker_count() -> int:
    """Return the number of cores that this process may use."""
    if (core_count := os.environ.get(CORES_VARIABLE, "")).isdecimal() and int(core_count):
        return int(core_count)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Program:
    """A function from one sample's tensors to a tree of arrays, as an ``Executor`` runs it.

    ``function`` also gets ``resident``, arrays that stay on the ``devices`` from call to call. Each
    device takes ``chunk_length`` samples at a time. ``quick`` trades run time for compile time on a
    single sample. ``key`` is plain data that determines ``function``, or None. With
    ``uncompiled_sample_bytes``, the memory that one sample needs, ``function`` compiles its own
    parts. ``sequential`` runs only one chunk at a time.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Any]], Any],
        resident: Mapping[str, Any],
        *,
        devices: Sequence[Any],
        chunk_length: int,
        quick: bool,
        key: Any,
        uncompiled_sample_bytes: int | None,
        sequential: bool,
    ) -> None:
        self._compute_sample, self._key, self._quick = function, key, quick
        self._uncompiled_sample_bytes = uncompiled_sample_bytes
        self._whole = uncompiled_sample_bytes is None
        self._sequential = sequential
        self._mesh = Mesh(list(devices), ("samples",))
        self._chunk_length = chunk_length * len(devices)
        self._compiled: dict[Any, jax.stages.Compiled] = {}
        self._memory_statistics: dict[jax.stages.Compiled, Any] = {}
        self._resident = resident
        self._resident_on_device: dict[bool, Any] = {}

    def compile(self, specs: Mapping[str, Any], stacked: frozenset[str]) -> jax.stages.Compiled:
        """Return the executable for one sample's ``specs``, mapped over a chunk of ``stacked``."""
        shapes = {name: (spec.shape, spec.dtype) for name, spec in specs.items()}
        key = (frozenset(shapes.items()), stacked)
        if key not in self._compiled:
            shared = {n: jax.ShapeDtypeStruct(*shapes[n]) for n in shapes if n not in stacked}
            chunk = {
                n: jax.ShapeDtypeStruct((self._chunk_length, *shapes[n][0]), shapes[n][1])
                for n in stacked
            }
            function, disk_key = self._vectorize(stacked), self._key
            if self._is_sharded(stacked):
                disk_key = None
                # Each device runs the same program that one device would, so results do not change.
                function = jax.shard_map(
                    function,
                    mesh=self._mesh,
                    in_specs=(P(), P(), P("samples")),
                    out_specs=P("samples"),
                    check_vma=False,
                )
            resident = {
                n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in self._resident.items()
            }
            with isolate_settings():
                program = lower_function(function, (resident, shared, chunk), disk_key)
                self._compiled[key] = program.compile(
                    get_compiler_options(self._quick and not stacked)
                )
        return self._compiled[key]

    def stream(
        self,
        batch: Batch,
        consume: Callable[[slice, Any], T],
        distributed: bool = False,
        select: Callable[[slice, Any], Any] | None = None,
    ) -> Iterator[T]:
        """Yield ``consume(samples, results)`` for each chunk, as ``Executor.stream`` describes.

        ``results`` are NumPy arrays with a leading axis for the slice ``samples`` of the batch.
        """
        first_sample, stacked = (
            {name: batch.get_first(name) for name in batch.arrays},
            batch.stacked,
        )
        executable = (
            self.compile(first_sample, stacked) if self._whole else self._vectorize(stacked)
        )
        process_count = jax.process_count() if distributed and stacked else 1
        max_chunk_count = self._count_concurrent_chunks(executable, bool(stacked))
        length, offset = (
            self._chunk_length * process_count,
            self._chunk_length * jax.process_index() * (process_count > 1),
        )
        resident = self._get_resident_arrays(stacked)
        shared = {name: _align_array(x) for name, x in first_sample.items() if name not in stacked}
        if stacked or not self._whole:
            shared = self._transfer_arrays(shared, stacked, P())

        @isolate_settings()
        def run_chunk(start: int) -> T:
            stop, local_start = min(start + length, len(batch)), min(start + offset, len(batch) - 1)
            chunk = {
                name: self._pad_chunk(
                    batch.get_device_rows(name, local_start, local_start + self._chunk_length)
                )
                for name in stacked
            }
            if self._is_sharded(stacked):
                chunk = self._transfer_arrays(chunk, stacked, P("samples"))
            results = executable(resident, shared, chunk)
            if process_count > 1:
                results = gather_results(jax.tree.map(np.asarray, results))
            elif uses_accelerator():
                results = jax.device_get(
                    results if select is None else select(slice(start, stop), results)
                )
            rows = slice(stop - start) if stacked else None
            return consume(slice(start, stop), jax.tree.map(lambda x: np.asarray(x)[rows], results))

        starts = range(0, len(batch), length)
        # Processes must exchange their chunks in the same order.
        is_sequential = self._sequential or len(starts) == 1 or process_count > 1
        worker_count = 1 if is_sequential else min(max_chunk_count, get_worker_count())
        if worker_count == 1:
            yield from map(run_chunk, starts)
            return
        with ThreadPoolExecutor(worker_count) as pool:
            running: deque[Future[T]] = deque()
            for start in starts:
                running.append(pool.submit(run_chunk, start))
                if len(running) > 2 * worker_count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _vectorize(self, stacked: frozenset[str]) -> Callable[[dict, dict, dict], Any]:
        def compute_sample(resident: dict, shared: dict, per_sample: dict) -> Any:
            return self._compute_sample({**resident, **shared, **per_sample})

        return jax.vmap(compute_sample, (None, None, 0)) if stacked else compute_sample

    def _is_sharded(self, stacked: frozenset[str]) -> bool:
        return bool(stacked) and self._mesh.size > 1

    def _transfer_arrays(
        self, arrays: Mapping[str, Any], stacked: frozenset[str], spec: P
    ) -> dict[str, Any]:
        sharding = NamedSharding(self._mesh, spec) if self._is_sharded(stacked) else None
        with isolate_settings():
            return jax.device_put(dict(arrays), sharding)

    def _get_resident_arrays(self, stacked: frozenset[str]) -> dict[str, Any]:
        key = self._is_sharded(stacked)
        if key not in self._resident_on_device:
            self._resident_on_device[key] = self._transfer_arrays(self._resident, stacked, P())
        return self._resident_on_device[key]

    def _count_concurrent_chunks(self, executable: Any, batched: bool) -> int:
        """Return how many chunks fit in memory at once, and raise if not even one does."""
        required_bytes = (self._uncompiled_sample_bytes or 0) * (
            self._chunk_length if batched else 1
        )
        if self._whole:
            # memory_analysis takes longer than running a small model.
            if executable not in self._memory_statistics:
                self._memory_statistics[executable] = executable.memory_analysis()
            if (statistics := self._memory_statistics[executable]) is not None:
                required_bytes = statistics.temp_size_in_bytes + statistics.output_size_in_bytes
        require_memory(required_bytes, "one step needs", on_device=True)
        max_chunk_count = max(get_device_memory() // 2 // max(required_bytes, 1), 1)
        # An accelerator runs one chunk at a time, while the host prepares the next.
        return min(max_chunk_count, 2) if uses_accelerator() else max_chunk_count

    def _pad_chunk(self, rows: Any) -> Any:
        """Pad a short chunk with copies of its last sample, so that one executable runs all."""
        padding_length = self._chunk_length - len(rows)
        xp = rows.__array_namespace__()
        return (
            xp.concatenate([rows, xp.repeat(rows[-1:], padding_length, 0)])
            if padding_length
            else rows
        )


def _align_array(x: Any) -> Any:
    """Return ``x`` aligned, so that XLA reads it in place. XLA copies far slower than NumPy."""
    if (
        uses_accelerator()
        or x.nbytes < _LARGE_BYTES
        or (x.flags.c_contiguous and not x.ctypes.data % ALIGNMENT)
    ):
        return x
    copy = allocate_aligned(x.shape, x.dtype)
    copy[...] = x
    return copy
