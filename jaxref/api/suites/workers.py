"""Mapping a function over worker processes, any of which may crash."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from jaxref.api.process import raise_gc_thresholds
from jaxref.errors import JaxrefError
from jaxref.runtime.program import CORES_VARIABLE, get_worker_count

T = TypeVar("T")
R = TypeVar("R")

# Consecutive items go to the same worker, so that they can share its compiled programs.
_MAX_CHUNK_SIZE = 24


class _Worker:
    def __init__(self, function: Callable[[Any], Any], core_count: int) -> None:
        # JAX is multithreaded, so fork is unsafe.
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(
            target=_serve_requests, args=(function, child_pipe, core_count), daemon=True
        )
        self.process.start()
        child_pipe.close()
        self.started = False
        self.pending: deque[int] = deque()

    def stop(self) -> None:
        self.pipe.close()
        self.process.terminate()
        self.process.join()


def _serve_requests(function: Callable[[Any], Any], pipe: Connection, core_count: int) -> None:
    os.environ[CORES_VARIABLE] = str(core_count)
    raise_gc_thresholds()
    try:
        pipe.send(None)
        while True:
            for item in pipe.recv():
                pipe.send(function(item))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return


def map_in_workers(
    function: Callable[[T], R],
    items: Sequence[T],
    jobs: int,
    on_crash: Callable[[T, int | None], R],
) -> Iterator[tuple[int, R]]:
    """Yield each item's index and result, in order of completion.

    If a worker crashes, its item's result is ``on_crash(item, exit_code)``, and it is replaced.
    """
    unassigned = deque(range(len(items)))
    worker_count = min(jobs, len(items))
    core_count = max(get_worker_count() // max(worker_count, 1), 1)
    workers = [_Worker(function, core_count) for _ in range(worker_count)]
    try:
        while unassigned or any(worker.pending for worker in workers):
            ready = wait([worker.pipe for worker in workers])
            for worker in [worker for worker in workers if worker.pipe in ready]:
                try:
                    result = worker.pipe.recv()
                except (EOFError, ConnectionError):
                    worker.stop()
                    if not worker.started:
                        raise JaxrefError("a worker process could not start") from None
                    workers[workers.index(worker)] = _Worker(function, core_count)
                    if worker.pending:
                        index = worker.pending.popleft()
                        unassigned.extendleft(reversed(worker.pending))
                        yield index, on_crash(items[index], worker.process.exitcode)
                    continue
                finished_index = worker.pending.popleft() if worker.started else None
                worker.started = True
                if unassigned and not worker.pending:
                    chunk_size = min(-(-len(unassigned) // (4 * jobs)), _MAX_CHUNK_SIZE)
                    worker.pending.extend(unassigned.popleft() for _ in range(chunk_size))
                    worker.pipe.send([items[index] for index in worker.pending])
                if finished_index is not None:
                    yield finished_index, result
    finally:
        for worker in workers:
            worker.stop()
