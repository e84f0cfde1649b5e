"""Element types, layouts, tensor descriptors and tensor files. Nothing here imports JAX."""

from jaxref.tensors.dtypes import (
    DTypeLike,
    ElementType,
    as_dtype,
    bit_width,
    get_element_type,
    is_float,
    is_integer,
    limits,
)
from jaxref.tensors.io.descriptors import Descriptor
from jaxref.tensors.io.raw import buffer_bytes, read_raw, write_raw
from jaxref.tensors.layout import expand_layout, layout_permutation
from jaxref.tensors.layout_conversion import convert_layout
from jaxref.tensors.spec import Quantization, TensorSpec

__all__ = [
    "DTypeLike",
    "Descriptor",
    "ElementType",
    "Quantization",
    "TensorSpec",
    "as_dtype",
    "bit_width",
    "buffer_bytes",
    "convert_layout",
    "expand_layout",
    "get_element_type",
    "is_float",
    "is_integer",
    "layout_permutation",
    "limits",
    "read_raw",
    "write_raw",
]
