"""TOSA's element types, and how its files pack them."""

import math
from collections.abc import Sequence

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors import as_dtype, is_integer, limits

# The schema's name, the short name that rules and messages use, and the storage dtype.
_TYPES = (
    ("BOOL", "bool", "bool"),
    ("INT4", "i4", "int4"),
    ("INT8", "i8", "int8"),
    ("INT16", "i16", "int16"),
    ("INT32", "i32", "int32"),
    ("INT48", "i48", "int64"),
    ("FP32", "f32", "float32"),
    ("FP16", "f16", "float16"),
    ("BF16", "bf16", "bfloat16"),
    ("SHAPE", "shape", "int64"),
    ("FP8E4M3", "e4m3", "float8_e4m3fn"),
    ("FP8E5M2", "e5m2", "float8_e5m2"),
)
SHORT_NAMES = {name: short for name, short, _ in _TYPES}
DTYPES = {short: as_dtype(dtype) for _, short, dtype in _TYPES}
RANGES: dict[str, tuple[int, int]] = {
    **{short: limits(dtype) for short, dtype in DTYPES.items() if is_integer(dtype)},
    "i4": (-7, 7),
    "i48": (-(2**47), 2**47 - 1),
}
"""The minimum and maximum of each integer type."""


def get_packed_size(element: str, count: int) -> int:
    """Return the size in bytes of ``count`` elements in a file."""
    if element == "i4":
        return (count + 1) // 2
    return count * (6 if element == "i48" else DTYPES[element].itemsize)


def unpack_elements(data: np.ndarray, element: str, shape: Sequence[int]) -> np.ndarray:
    """Decode a file's bytes. Trailing bytes are ignored, because writers may add padding.

    >>> unpack_elements(np.array([0xE1, 0x03], "uint8"), "i4", [3]).astype(int)
    array([ 1, -2,  3])
    """
    count = math.prod(shape)
    size = get_packed_size(element, count)
    if len(data) < size:
        raise JaxrefError(f"{element}{list(shape)} takes {size} bytes, but {len(data)} are stored")
    data = data[:size]
    if element == "i4":
        values = np.stack([data << 4, data], -1).view(np.int8).ravel()[:count] >> 4
    elif element == "i48":
        values = np.pad(data.reshape(count, 6), ((0, 0), (2, 0))).view(np.int64) >> 16
    else:
        values = data != 0 if element == "bool" else data.view(DTYPES[element])
    return np.require(values, DTYPES[element], "A").reshape(shape)
