"""The child-process side of a fake target. The request selects its behavior."""

import ctypes
import os
import time

import numpy as np

from jaxref.targets import onednn_library


def execute(request, arrays):
    if request == "echo":
        return arrays
    if request == "pid":
        return {"pid": np.int64(os.getpid())}
    if request == "hang":
        time.sleep(600)
    # Return the memory that the oneDNN library would read, from the buffer's first byte.
    logical = onednn_library._create_logical_tensor(
        0, "f32", request["shape"], request["strides"], "undef"
    )
    buffer = onednn_library._Buffer(logical, arrays.get("x"))
    address = buffer.memory.ctypes.data
    return {
        "memory": np.frombuffer(
            ctypes.string_at(address, 4 * request["element_count"]), np.float32
        ),
        "address": np.uint64(address),
        "copied": np.bool_(not any(np.shares_memory(buffer.memory, x) for x in arrays.values())),
    }
