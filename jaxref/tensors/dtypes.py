"""Element types: one ``ElementType`` record for each NumPy or ``ml_dtypes`` dtype."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from jaxref.errors import JaxrefError

DTypeLike: TypeAlias = Any
"""A dtype, a scalar type, or a name such as ``"int8"``, ``"s8"`` or ``"bf16"``."""


@dataclass(frozen=True)
class ElementType:
    """The width, range, precision and special values of an element type.

    The precision of integers and ``bool`` is described as a spacing of 1 at every magnitude.

    >>> e4m3 = get_element_type("e4m3")
    >>> e4m3.fraction_bits, e4m3.smallest_normal, e4m3.max_value, e4m3.has_infinity
    (3, 0.015625, 448.0, False)
    """

    dtype: np.dtype
    kind: Literal["bool", "integer", "float"]
    bits: int
    """The width in a packed buffer. ``bool`` occupies one byte."""
    min_value: Any
    max_value: Any
    """The lowest and highest finite values, as Python numbers."""
    storage_dtype: np.dtype
    """A type of whole bytes that XLA supports and that represents every value exactly.

    It differs from ``dtype`` only for a sub-byte type.
    """
    fraction_bits: int = 0
    """The number of significand bits after the leading one."""
    min_exponent: int = 0
    max_exponent: int = 0
    """The base-2 exponents of the smallest normal value and of the largest finite value."""
    has_infinity: bool = False
    has_nan: bool = False
    has_negative_zero: bool = False

    @property
    def is_packed(self) -> bool:
        """Whether elements share bytes in a packed buffer. In a NumPy array each has one byte."""
        return self.bits < 8

    @property
    def epsilon(self) -> float:
        """The spacing between 1 and the next larger value."""
        return 2.0**-self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that has full precision."""
        return 2.0**self.min_exponent


ELEMENT_TYPES: dict[np.dtype, ElementType] = {}
"""The record of each supported dtype."""

_TYPES_BY_NAME: dict[str, ElementType] = {}


def _add_element_type(scalar_type: Any, *aliases: str) -> None:
    record = _create_record(np.dtype(scalar_type))
    ELEMENT_TYPES[record.dtype] = record
    _TYPES_BY_NAME.update(dict.fromkeys((record.dtype.name, *aliases), record))


def _create_record(dtype: np.dtype) -> ElementType:
    if dtype == np.bool_:
        return ElementType(dtype, "bool", 8, False, True, dtype)
    if "int" in dtype.name:
        info = ml_dtypes.iinfo(dtype)
        storage_dtype = np.dtype(f"{'i' if info.min else 'u'}{dtype.itemsize}")
        return ElementType(dtype, "integer", info.bits, int(info.min), int(info.max), storage_dtype)
    float_info = ml_dtypes.finfo(dtype)
    infinity, nan, zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(np.float64)
    return ElementType(
        dtype,
        "float",
        float_info.bits,
        float(float_info.min),
        float(float_info.max),
        dtype if float_info.bits >= 8 else np.dtype(np.float16),
        fraction_bits=int(float_info.nmant),
        min_exponent=math.frexp(float_info.smallest_normal)[1] - 1,
        max_exponent=math.frexp(float_info.max)[1] - 1,
        has_infinity=math.isinf(infinity),
        has_nan=math.isnan(nan),
        has_negative_zero=bool(zero == 0 and np.signbit(zero)),
    )


# The number in an alias counts bits: "i8" is int8 here, although NumPy parses it as int64.
# The aliases include the type names of oneDNN, TOSA and safetensors, in lower case.
_add_element_type(np.bool_, "boolean")
_add_element_type(ml_dtypes.int4, "i4", "s4")
_add_element_type(ml_dtypes.uint4, "u4")
_add_element_type(np.int8, "i8", "s8")
_add_element_type(np.uint8, "u8")
_add_element_type(np.int16, "i16", "s16")
_add_element_type(np.uint16, "u16")
_add_element_type(np.int32, "i32", "s32")
_add_element_type(np.uint32, "u32")
_add_element_type(np.int64, "i64", "s64")
_add_element_type(np.uint64, "u64")
_add_element_type(ml_dtypes.float8_e4m3fn, "f8_e4m3", "fp8e4m3", "e4m3")
_add_element_type(ml_dtypes.float8_e5m2, "f8_e5m2", "fp8e5m2", "e5m2")
_add_element_type(np.float16, "f16", "fp16")
_add_element_type(ml_dtypes.bfloat16, "bf16")
_add_element_type(np.float32, "f32", "fp32")
_add_element_type(np.float64, "f64", "fp64")


def get_element_type(dtype: DTypeLike) -> ElementType:
    """Return the record of ``dtype``, or raise ``JaxrefError`` if the type is not supported."""
    # Look up by dtype first: evaluating ``dtype.name`` takes microseconds.
    if isinstance(dtype, np.dtype) and (record := ELEMENT_TYPES.get(dtype)):
        return record
    name = dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _TYPES_BY_NAME:
        supported = ", ".join(supported_dtype.name for supported_dtype in ELEMENT_TYPES)
        raise JaxrefError(f"unknown element type {name!r}; the types are {supported}")
    return _TYPES_BY_NAME[name]


def is_type_name(name: str) -> bool:
    """Return whether ``name`` is the name or an alias of a supported element type."""
    return name.lower() in _TYPES_BY_NAME


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the NumPy dtype that ``dtype`` denotes, in native byte order.

    >>> as_dtype("bf16"), as_dtype("s8")
    (dtype(bfloat16), dtype('int8'))
    """
    return get_element_type(dtype).dtype


def is_float(dtype: DTypeLike) -> bool:
    """Return whether ``dtype`` is a floating-point type of any width."""
    return get_element_type(dtype).kind == "float"


def is_integer(dtype: DTypeLike) -> bool:
    """Return whether ``dtype`` is a signed or unsigned integer type. ``bool`` is not."""
    return get_element_type(dtype).kind == "integer"


def bit_width(dtype: DTypeLike) -> int:
    """Return the width of one element in a packed buffer. ``bool`` occupies one byte."""
    return get_element_type(dtype).bits


def limits(dtype: DTypeLike) -> tuple[Any, Any]:
    """Return the lowest and highest finite values of ``dtype`` as Python numbers.

    >>> limits("int4"), limits("e4m3")
    ((-8, 7), (-448.0, 448.0))
    """
    record = get_element_type(dtype)
    return record.min_value, record.max_value


def get_overflow_threshold(dtype: DTypeLike) -> float:
    """Return the magnitude above which rounding to the float type ``dtype`` overflows.

    It is the largest finite value plus half a ULP.

    >>> get_overflow_threshold("f16"), get_overflow_threshold("e4m3")
    (65520.0, 464.0)
    """
    record = get_element_type(dtype)
    return record.max_value + 2.0 ** (record.max_exponent - record.fraction_bits - 1)
