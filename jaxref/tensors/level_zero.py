"""``TensorSpec`` to and from the argument properties of Level Zero's NPU graph extension.

Properties are dicts with the field names of the C structures. Versions 1 to 3 have five dims;
version 4 has eight, one precision and one layout, and neither names nor a rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.io.descriptors import get_type_fields
from jaxref.tensors.layout import expand_layout
from jaxref.tensors.placement import BLOCKED, get_placement
from jaxref.tensors.spec import TensorSpec

PRECISIONS = {
    0x01: "float32",
    0x02: "float16",
    0x03: "uint16",
    0x04: "uint8",
    0x05: "int32",
    0x06: "int16",
    0x07: "int8",
    0x08: "binary",
    0x09: "bfloat16",
    0x0A: "uint32",
    0x0B: "uint4",
    0x0C: "int4",
    0x0E: "bool",
    0x0F: "float64",
    0x10: "uint64",
    0x11: "int64",
    0x12: "nf4",
    0x13: "float8_e4m3fn",
    0x14: "float8_e5m2",
    0x15: "e8m0",
    0x16: "uint2",
    0x17: "int2",
}
LAYOUTS = {
    0x00: None,
    0x01: "NCHW",
    0x02: "NHWC",
    0x03: "NCDHW",
    0x04: "NDHWC",
    0x40: "OIHW",
    0x60: "C",
    0x80: "CHW",
    0xC0: "HW",
    0xC1: "NC",
    0xC2: "CN",
    0xC8: BLOCKED,
}
_UNSIZED_PRECISIONS = {0x00: "UNKNOWN", 0x0D: "DYNAMIC"}
_PRECISION_CODES = {name: code for code, name in PRECISIONS.items()}
_LAYOUT_CODES = {name: code for code, name in LAYOUTS.items()}
_DIRECTIONS: dict[int, Literal["input", "output"]] = {0: "input", 1: "output"}
_STRUCTURE_TYPES = {1: 0x4, 2: 0xC, 3: 0xD}
_MAX_NAME_BYTES, _MAX_ALIASES = 255, 32


def to_level_zero(spec: TensorSpec, version: int = 3) -> dict[str, Any]:
    """Return a graph argument's properties. A value that exceeds a field raises an error.

    The quantization fields have no defined formula, so they are set to the values that drivers
    report.

    >>> to_level_zero(TensorSpec("x", (1, 3, 8, 8), "f16", "NCHW", direction="input"), 4)
    {'type': 0, 'dims': [1, 3, 8, 8, 1, 1, 1, 1], 'precision': 2, 'layout': 1}
    """
    with add_error_context(f"tensor {spec.name!r}"):
        if version not in (1, 2, 3, 4):
            raise JaxrefError(f"argument properties have versions 1 to 4, not {version}")
        if spec.direction is None:
            raise JaxrefError('direction must be "input" or "output"; got None')
        if spec.type_name not in _PRECISION_CODES:
            raise JaxrefError(f"Level Zero has no precision for {spec.type_name}")
        argument_type, dims = int(spec.direction == "output"), _encode_dims(spec, version)
        precision, (network, device) = _PRECISION_CODES[spec.type_name], _encode_layouts(spec)
        if version == 4:
            if device not in (network, _LAYOUT_CODES[BLOCKED]):
                raise JaxrefError("version 4 has one layout, so memory must be in logical order")
            return {"type": argument_type, "dims": dims, "precision": precision, "layout": device}
        fields = {
            "stype": _STRUCTURE_TYPES[version],
            "name": _validate_name(spec.name),
            "type": argument_type,
            "dims": dims,
            "networkPrecision": precision,
            "networkLayout": network,
            "devicePrecision": precision,
            "deviceLayout": device,
        }
        if version >= 2:
            fields |= {"quantReverseScale": float(spec.direction == "input"), "quantZeroPoint": 0}
        if version == 3:
            if len(spec.aliases) > _MAX_ALIASES:
                raise JaxrefError(f"has {len(spec.aliases)} aliases; the limit is {_MAX_ALIASES}")
            fields |= {
                "dims_count": spec.rank,
                "debug_friendly_name": spec.name,
                "associated_tensor_names": list(map(_validate_name, spec.aliases)),
                "associated_tensor_names_count": len(spec.aliases),
            }
        return fields


def from_level_zero(
    properties: Mapping[str, Any], *, name: str | None = None, rank: int | None = None
) -> TensorSpec:
    """Return the spec of an argument's device buffer, from properties of any version.

    Pass ``name`` and ``rank`` if the version has no such field. Without ``rank``, the layout
    determines the rank; without a layout, trailing dims of 0 or 1 are dropped, which does not
    change the buffer's size.
    """
    name = properties.get("name", "") if name is None else name
    with add_error_context(f"argument {name!r}"):
        try:
            field_names = ("precision", "layout", "layout")
            if "precision" not in properties:
                field_names = ("devicePrecision", "networkLayout", "deviceLayout")
            precision, *layouts = (properties[field] for field in field_names)
            argument_type, dims = properties["type"], list(properties["dims"])
        except KeyError as error:
            raise JaxrefError(f"the field {error} is missing") from None
        if precision in _UNSIZED_PRECISIONS:
            raise JaxrefError(
                f"precision {_UNSIZED_PRECISIONS[precision]} does not define an element size"
            )
        network, device = (_decode_enum(LAYOUTS, code, "layout") for code in layouts)
        layout = None if network == BLOCKED else network
        rank = properties.get("dims_count") if rank is None else rank
        alias_count = properties.get("associated_tensor_names_count")
        fields = {
            **get_type_fields(_decode_enum(PRECISIONS, precision, "precision")),
            "shape": _decode_shape(dims, len(layout) if rank is None and layout else rank),
            "direction": _decode_enum(_DIRECTIONS, argument_type, "type"),
            "aliases": tuple(properties.get("associated_tensor_names", ())[:alias_count]),
        }
    return TensorSpec(name, layout=layout, tag=None if device == layout else device, **fields)


def _decode_enum(table: Mapping[int, Any], code: int, field: str) -> Any:
    if code not in table:
        raise JaxrefError(f"{field} {code!r} is not defined by Level Zero")
    return table[code]


def _validate_name(name: str) -> str:
    if len(name.encode()) > _MAX_NAME_BYTES or "\0" in name:
        raise JaxrefError(f"a name must be a C string of at most {_MAX_NAME_BYTES} bytes")
    return name


def _encode_dims(spec: TensorSpec, version: int) -> list[int]:
    max_rank = 8 if version == 4 else 5
    if spec.rank > max_rank:
        raise JaxrefError(f"has {spec.rank} axes, but version {version} supports {max_rank}")
    if not all(0 < extent < 1 << 32 for extent in spec.shape):
        raise JaxrefError(f"the extents {list(spec.shape)} must be from 1 to 2**32 - 1")
    return [*spec.shape, *[1] * (max_rank - spec.rank)]


def _decode_shape(dims: Sequence[int], rank: int | None) -> Sequence[int]:
    if rank is None:
        rank = max((axis + 1 for axis, extent in enumerate(dims) if extent > 1), default=0)
    if not 0 <= rank <= len(dims):
        raise JaxrefError(f"has rank {rank}, but only {len(dims)} dims: its shape is truncated")
    if 0 in dims[:rank] or set(dims[rank:]) - {0, 1}:
        raise JaxrefError(f"dims {list(dims)} are not {rank} extents followed by padding of 0 or 1")
    return dims[:rank]


def _encode_layouts(spec: TensorSpec) -> tuple[int, int]:
    """Return the codes for the order of the dims, and for the order in memory."""
    logical = spec.layout and expand_layout(spec.layout, spec.rank)
    network = _LAYOUT_CODES.get(logical, 0)
    if spec.tag in _LAYOUT_CODES and spec.tag is not None:
        return network, _LAYOUT_CODES[spec.tag]
    if get_placement(spec).strides is None:
        return network, _LAYOUT_CODES[BLOCKED]
    orders = [x for x in LAYOUTS.values() if network and x and set(x) == set(logical or "")]
    for tag in (None, *orders):
        if _get_significant_strides(spec) == _get_significant_strides(
            replace(spec, strides=None, tag=tag)
        ):
            return network, network if tag is None else _LAYOUT_CODES[tag]
    raise JaxrefError(f"no Level Zero layout has the strides {get_placement(spec).strides}")


def _get_significant_strides(spec: TensorSpec) -> list[int]:
    """Return the strides of the axes with extent > 1. The others do not affect any offset."""
    pairs = zip(get_placement(spec).strides or (), spec.shape, strict=True)
    return [stride for stride, extent in pairs if extent > 1]
