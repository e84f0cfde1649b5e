"""The device that jaxref computes on, and tensors that stay in an accelerator's memory."""

import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxref.errors import UnsupportedError
from jaxref.ops.core.settings import isolate_settings, uses_accelerator
from jaxref.tensors import as_dtype, is_float
from jaxref.tensors.lazy import LazyArray

BYTES_PER_ELEMENT = 48
"""A tensor with its bounds, and their temporaries, takes about six float64 tensors."""


@dataclass(frozen=True, eq=False)
class DeviceArray(LazyArray):
    """An immutable array on an accelerator. Indexing it copies only that part to the host."""

    values: jax.Array

    def __getitem__(self, key: Any) -> np.ndarray:
        with isolate_settings():
            return np.asarray(self.values[key])


def is_device_tensor(value: Any) -> bool:
    """Tell whether ``value`` is a JAX or PyTorch tensor on a GPU, and jaxref computes on one."""
    if isinstance(value, jax.Array):
        on_gpu = not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
        return on_gpu and {device.platform for device in value.devices()} == {"gpu"}
    return getattr(value, "is_cuda", False) and uses_accelerator()


def keep_on_device(value: Any) -> Any:
    """Return a private device copy of a GPU tensor, and any other value as it is."""
    if not is_device_tensor(value):
        return value
    dtype = as_dtype(str(value.dtype).removeprefix("torch."))
    with isolate_settings():
        if isinstance(value, jax.Array):
            # The caller may donate the buffer, or share it with another library.
            values = jax.numpy.copy(value)
        else:
            # A new tensor has the alignment and the strides that XLA needs.
            torch = sys.modules["torch"]
            copy = value.detach().clone(memory_format=torch.contiguous_format)
            # Older versions of DLPack have no fp8 types.
            is_fp8 = is_float(dtype) and dtype.itemsize == 1
            values = jax.dlpack.from_dlpack(copy.view(torch.uint8) if is_fp8 else copy)
            values = values.view(dtype) if is_fp8 else values
        values = jax.device_put(values, jax.local_devices()[0])
    return DeviceArray(values.shape, dtype, lambda box: np.asarray(values[box]), values)


@functools.cache
def get_host_memory() -> int:
    """Return the bytes of the machine's memory, where the system reports it."""
    if not hasattr(os, "sysconf"):
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def get_device_memory() -> int:
    """Return the bytes that a compiled program may use."""
    statistics = jax.local_devices()[0].memory_stats() if uses_accelerator() else None
    return (statistics or {}).get("bytes_limit", get_host_memory())


def get_size_factor() -> int:
    """Return how many times as large as a CPU's the device's tiles are: one for each 256 MiB."""
    return max(get_device_memory() >> 28, 1) if uses_accelerator() else 1


def require_memory(required_bytes: int, subject: str, on_device: bool = False) -> None:
    """Raise if ``required_bytes`` exceed the host's memory or, if ``on_device``, the device's."""
    if required_bytes > (
        available_bytes := get_device_memory() if on_device else get_host_memory()
    ):
        raise UnsupportedError(
            f"{subject} {required_bytes / 2**30:.1f} GiB of memory;"
            f" {available_bytes >> 30} GiB are available"
        )
