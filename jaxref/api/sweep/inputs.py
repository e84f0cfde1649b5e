"""The inputs of a case: their values, their memory layout, and their array type."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors import is_float, limits
from jaxref.tensors.arrays import as_array

DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "negative": lambda rng, shape: rng.uniform(-2, -0.5, shape),
    "small": lambda rng, shape: rng.standard_normal(shape) / 128,
    # One element in twelve overflows exp in float32, unless the maximum is subtracted.
    "large": lambda rng, shape: rng.standard_normal(shape) * 64,
    "sparse": lambda rng, shape: np.where(rng.random(shape) < 0.5, rng.standard_normal(shape), 0),
}

CONTIGUOUS = "contiguous"
# From the extent of the last axis to that of its buffer, and the slice of the buffer that it is.
_SLICES: dict[str, Callable[[int], tuple[int, slice]]] = {
    "padded": lambda extent: (extent + 3, slice(1, extent + 1)),
    "stepped": lambda extent: (2 * extent, slice(None, None, 2)),
}
STRIDED_LAYOUTS = ("transposed", *_SLICES)
FRAMEWORKS = ("numpy", "torch", "jax")


def generate_floats(
    distribution: str, rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Return finite values of ``dtype`` from one of ``DISTRIBUTIONS``."""
    return np.asarray(np.clip(DISTRIBUTIONS[distribution](rng, shape), *limits(dtype)), dtype)


def convert_array(values: np.ndarray, framework: str, device: Any = None) -> Any:
    """Return a copy of ``values`` as an array of ``framework``, on ``device``."""
    values = np.array(values, order="C")
    if framework == "numpy":
        return values
    if framework == "jax":
        if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
            raise JaxrefError(f"framework='jax' needs jax_enable_x64 for {values.dtype} inputs")
        return jax.device_put(values, device)
    torch = import_module("torch")
    if not hasattr(torch, values.dtype.name) or not values.size:
        raise JaxrefError(f"cannot create a torch tensor of {values.dtype}{list(values.shape)}")
    # torch.from_numpy rejects bfloat16 and fp8, so convert the bytes and reinterpret them.
    data = torch.from_numpy(values.reshape(-1).view(np.uint8))
    return data.view(getattr(torch, values.dtype.name)).reshape(values.shape).to(device)


class InputBuffer:
    """The memory of one input, which keeps its address when it gets new values.

    A kernel that caches results by address therefore returns a stale one. The gaps of a strided
    view hold NaN, or 1 for integers.
    """

    def __init__(self, layout: str, framework: str, device: Any) -> None:
        self._layout, self._framework, self._device = layout, framework, device
        self._buffer: Any = None
        self._contents = b""
        self.view: Any = None
        """The array that the kernel gets."""

    def write_values(self, values: np.ndarray) -> None:
        """Store ``values`` in ``view``. Their shape and type are the same in every call."""
        shape = list(values.shape)
        if self._layout == "transposed":
            shape[-2:] = shape[-2:][::-1]
        elif self._layout in _SLICES and shape:
            shape[-1] = _SLICES[self._layout](shape[-1])[0]
        contents = np.full(shape, np.nan if is_float(values.dtype) else 1, values.dtype)
        self._select_view(contents, values.shape)[...] = values
        self._contents, self._shape = contents.tobytes(), values.shape
        converted = convert_array(contents, self._framework, self._device)
        if self._buffer is None or self._framework == "jax":
            self._buffer, self.view = converted, self._select_view(converted, values.shape)
        else:
            self._buffer[...] = converted

    def is_modified(self) -> bool:
        """Tell whether the buffer, gaps included, has changed since ``write_values``."""
        if self._framework == "jax" and self._buffer.is_deleted():
            return True
        contents = as_array(self._buffer, "input").tobytes()
        return contents != self._contents or tuple(self.view.shape) != self._shape

    def _select_view(self, buffer: Any, shape: tuple[int, ...]) -> Any:
        if self._layout == "transposed" and len(shape) > 1:
            return buffer.swapaxes(-1, -2)
        if self._layout in _SLICES and shape:
            return buffer[..., _SLICES[self._layout](shape[-1])[1]]
        return buffer
