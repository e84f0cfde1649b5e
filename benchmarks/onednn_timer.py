"""The oneDNN target's child process, reporting how long the library takes to execute a graph."""

import time
from unittest import mock

import numpy as np

from jaxref.targets import onednn_library
from jaxref.tensors.arrays import ALIGNMENT, allocate_aligned_bytes


def copy_to_memory(values):
    copy = allocate_aligned_bytes(values.nbytes + ALIGNMENT)[: values.nbytes].view(values.dtype)
    copy[:] = values.ravel()
    return copy.reshape(values.shape)


def execute(request, arrays):
    """Execute each partition three times, and return the total seconds of each round."""
    # Large inputs are mapped from a file, and the library should not be timed fetching their pages.
    arrays = {name: copy_to_memory(values) for name, values in arrays.items()}
    call, seconds = onednn_library.Library.call, np.zeros(3)

    def call_with_timing(library, name, *arguments, **options):
        if name != "graph_compiled_partition_execute":
            return call(library, name, *arguments, **options)
        for round_index in range(len(seconds)):
            start = time.perf_counter()
            call(library, name, *arguments)
            call(library, "stream_wait", library.stream)
            seconds[round_index] += time.perf_counter() - start
        return None

    with mock.patch.object(onednn_library.Library, "call", call_with_timing):
        onednn_library.execute(request, arrays)
    return {"seconds": seconds}
