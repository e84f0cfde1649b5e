"""Process-wide settings, used only in jaxref's own processes: the command and suite workers.

The command imports this before it knows whether it needs JAX.
"""

import gc


def raise_gc_thresholds() -> None:
    """Raise the GC thresholds: importing and tracing create many objects and little garbage."""

    def lower_threshold(_phase: str, _info: object) -> None:
        gc.set_threshold(50_000, 20, 20)

    # The first collection would visit every imported object, and a short command ends without one.
    gc.set_threshold(1_000_000)
    gc.callbacks.append(lower_threshold)


def use_compilation_cache() -> None:
    """Cache compiled programs on disk, across processes."""
    from jaxref.runtime.compiling import enable_disk_cache

    enable_disk_cache()


def join_processes(coordinator: str, processes: int, index: int) -> None:
    """Shard every batch across the processes that connect to ``coordinator``, a ``HOST:PORT``."""
    from jaxref.runtime.cluster import join_cluster

    join_cluster(coordinator, processes, index)
