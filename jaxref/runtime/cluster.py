"""Sharing a batch between the processes of ``jax.distributed``.

Every process runs the same job on the same files, computes its part of each chunk, and receives
the others' results. So each ends with the same report.
"""

from typing import Any

import jax
import numpy as np

from jaxref.errors import JaxrefError


def join_cluster(coordinator: str, processes: int, index: int) -> None:
    """Join the other processes. Process 0 listens at ``coordinator``, a ``HOST:PORT``."""
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    except (RuntimeError, ValueError) as error:
        raise JaxrefError(f"cannot join the processes at {coordinator}: {error}") from None


def gather_results(results: Any) -> Any:
    """Return every process's tree of arrays, concatenated along axis 0 in process order."""
    from jax.experimental.multihost_utils import process_allgather

    leaves, structure = jax.tree.flatten(results)
    # As bytes, every element type is sent unchanged, and in one message.
    packed = np.concatenate(
        [np.ascontiguousarray(leaf).reshape(-1).view(np.uint8) for leaf in leaves]
    )
    try:
        received = np.asarray(process_allgather(packed))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise JaxrefError(f"another process was lost: {str(error).splitlines()[0]}") from None
    parts = np.split(received, np.cumsum([leaf.nbytes for leaf in leaves])[:-1], axis=1)
    return jax.tree.unflatten(
        structure,
        [
            np.ascontiguousarray(part)
            .view(leaf.dtype)
            .reshape(len(part) * len(leaf), *leaf.shape[1:])
            for part, leaf in zip(parts, leaves, strict=True)
        ],
    )
