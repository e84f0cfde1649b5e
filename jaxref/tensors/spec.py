"""``TensorSpec``: the metadata of a tensor."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.dtypes import as_dtype, bit_width
from jaxref.tensors.layout import expand_layout

ENCODING_BITS = {"binary": 1, "int2": 2, "uint2": 2, "nf4": 4, "e8m0": 8, "fp8": 8}
"""Types that a device's descriptor may name, but in which jaxref does not compute."""


@dataclass(frozen=True)
class Quantization:
    """``real = scale * (quantized - zero_point)``, per tensor or per index of ``axis``."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None

    def get_broadcast_parameters(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the scales and the zero points, shaped to broadcast against ``shape``."""
        scale, zero_point = np.asarray(self.scale, np.float64), np.asarray(self.zero_point)
        if not (np.isfinite(scale) & (scale != 0)).all():
            raise JaxrefError(f"scale {self.scale} must be finite and not zero")
        if zero_point.dtype.kind not in "iu":
            raise JaxrefError(f"zero point {self.zero_point} must be an integer of up to 64 bits")
        extents = [1] * len(shape)
        if self.axis is not None:
            if not -len(shape) <= self.axis < len(shape):
                raise JaxrefError(f"shape {list(shape)} has no axis {self.axis} to quantize along")
            extents[self.axis] = shape[self.axis]
        if {scale.size, zero_point.size} - {1, math.prod(extents)}:
            raise JaxrefError(
                f"{scale.size} scales and {zero_point.size} zero points do not match axis"
                f" {self.axis} of shape {list(shape)}"
            )
        scale, zero_point = (x.reshape(extents if x.size != 1 else ()) for x in (scale, zero_point))
        return scale, zero_point

    def __str__(self) -> str:
        if self.axis is not None:
            return f"quantized along axis {self.axis}"
        return f"scale {self.scale}, zero point {self.zero_point}"


@dataclass(frozen=True)
class TensorSpec:
    """The name, logical shape and element type of a tensor of any rank.

    ``layout`` names the logical axes. Either ``strides``, in elements, or a ``tag`` such as
    ``NHWC`` or ``nChw16c`` gives the layout in a device's memory; neither changes a value.
    ``encoding`` is a key of ``ENCODING_BITS``, and ``dtype`` is then uint8.

    >>> spec = TensorSpec("w", (3, 5), "int4")
    >>> str(spec), spec.size, spec.nbytes
    ('int4[3, 5]', 15, 8)
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    layout: str | None = None
    quantization: Quantization | None = None
    strides: tuple[int, ...] | None = None
    direction: Literal["input", "output"] | None = None
    aliases: tuple[str, ...] = ()
    tag: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        with add_error_context(f"tensor {self.name!r}"):
            object.__setattr__(self, "dtype", as_dtype(self.dtype))
            object.__setattr__(self, "shape", tuple(int(extent) for extent in self.shape))
            if any(extent < 0 for extent in self.shape):
                raise JaxrefError(f"shape {list(self.shape)} has a negative extent")
            if self.layout is not None:
                expand_layout(self.layout, self.rank)
            if self.encoding not in (None, *ENCODING_BITS):
                raise JaxrefError(f"encoding {self.encoding!r} is not one of {list(ENCODING_BITS)}")

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        """The name of the element type."""
        return self.encoding or self.dtype.name

    @property
    def bits(self) -> int:
        """The width of one element in a packed buffer."""
        return ENCODING_BITS[self.encoding] if self.encoding else bit_width(self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of a dense buffer in bytes, with sub-byte elements packed."""
        return -(-self.size * self.bits // 8)

    def __str__(self) -> str:
        return f"{self.type_name}{list(self.shape)}"
