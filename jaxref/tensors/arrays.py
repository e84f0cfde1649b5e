"""Converting NumPy, JAX and PyTorch arguments to NumPy arrays, and allocating aligned arrays."""

import math
from typing import Any, cast

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.dtypes import as_dtype
from jaxref.tensors.lazy import LazyArray

ALIGNMENT = 64
"""The buffer alignment that XLA and oneDNN require, in bytes."""


def allocate_aligned_bytes(byte_count: int) -> np.ndarray:
    """Return uninitialised bytes whose address is a multiple of ``ALIGNMENT``."""
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:byte_count]


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array that XLA can read without copying."""
    return allocate_aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def as_array(value: Any, name: str) -> np.ndarray:
    """Return ``value`` as a NumPy array of the same dtype, without copying if possible.

    A ``LazyArray`` is returned unchanged, so that its file is not loaded into memory. ``name``
    identifies the tensor in error messages.
    """
    if isinstance(value, np.ndarray | LazyArray):
        return cast(np.ndarray, value)
    with add_error_context(f"tensor {name!r}"):
        if hasattr(value, "detach"):
            # Tensor.numpy rejects bfloat16 and fp8, so convert the bytes and reinterpret them.
            dtype = as_dtype(str(value.dtype).removeprefix("torch."))
            # A single element counts as contiguous with any stride, but view needs a stride of 1.
            data = value.detach().cpu().contiguous().as_strided([value.numel()], [1])
            as_bytes = data.view(data.new_empty(0).byte().dtype).numpy()
            return as_bytes.view(dtype).reshape(tuple(value.shape))
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise JaxrefError(f"not an array ({error})") from None
        if array.dtype.kind in "OUS":
            raise JaxrefError(f"expected an array of numbers, not {type(value).__name__}")
        return array
