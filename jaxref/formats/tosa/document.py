"""The contents of a TOSA flatbuffer or JSON file, as plain data."""

import functools
import json
import struct
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.tosa.elements import SHORT_NAMES
from jaxref.formats.tosa.generated import tosa_generated as schema

T = TypeVar("T")
Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Bytes = Any
"""A list of integers in JSON, and a uint8 array after parsing."""

_ENUMS = {
    "op": schema.Op,
    "attribute_type": schema.Attribute,
    "type": schema.DType,
    "acc_type": schema.DType,
    "nan_mode": schema.NanPropagationMode,
    "mode": schema.ResizeMode,
    "rounding_mode": schema.RoundingMode,
}
_BYTES = ("data", "min_val", "max_val")


@functools.cache
def list_enum_names(enum: type) -> dict[int, str]:
    """Return the names of a generated enum's values."""
    return {code: name for name, code in vars(enum).items() if isinstance(code, int)}


class _Table(Struct):
    """A table of the schema. Construction converts enums to names, and bytes to arrays."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if name in _BYTES and not isinstance(value, np.ndarray):
                setattr(self, name, np.frombuffer(bytes(list(value)), np.uint8))
            elif name in _ENUMS:
                names = list_enum_names(_ENUMS[name])
                if value not in names and value not in vars(_ENUMS[name]):
                    raise ValueError(f"{name} is {value!r}, which TOSA 1.0 does not define")
                setattr(self, name, names.get(value, value))


class Attributes(_Table, forbid_unknown_fields=True):
    """The attributes of all operators, under the schema's names and with its defaults."""

    axis: Int32 = 0
    kernel: tuple[Int32, ...] = ()
    stride: tuple[Int32, ...] = ()
    dilation: tuple[Int32, ...] = ()
    pad: tuple[Int32, ...] = ()
    out_pad: tuple[Int32, ...] = ()
    perms: tuple[Int32, ...] = ()
    acc_type: Any = 0
    nan_mode: Any = 0
    mode: Any = 0
    rounding_mode: Any = 0
    min_val: Bytes = ()
    max_val: Bytes = ()
    local_bound: bool = False
    inverse: bool = False
    round: bool = False
    scale32: bool = False
    per_channel: bool = False
    input_unsigned: bool = False
    output_unsigned: bool = False
    then_graph: str = ""
    else_graph: str = ""
    cond_graph: str = ""
    body_graph: str = ""
    operator_name: str = ""
    domain_name: str = ""
    # Only unsupported operators have these.
    implementation_attrs: Any = None
    block_size: Any = None
    allow_broadcast: Any = None


class Operation(_Table):
    """One call of an operator."""

    op: Any = 0
    attribute_type: Any = 0
    attribute: Attributes = field(default_factory=Attributes)
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    @property
    def has_own_attributes(self) -> bool:
        """Whether the attribute table is this operator's, or the operator takes no attributes."""
        expected = list_enum_names(schema.Attribute)[getattr(schema.Op, self.op)]
        return self.attribute_type == expected or not vars(getattr(schema, f"{expected}T")())


class Tensor(_Table):
    """The declaration of a tensor, with its bytes if it is a constant."""

    name: str = ""
    shape: tuple[Int32, ...] = ()
    type: Any = 0
    data: Bytes = ()
    variable: bool = False
    variable_name: str = ""
    is_unranked: bool = False
    offset: int = 0
    size: int = 0
    scale_type: Any = 0
    block_shape: Any = 0

    @property
    def is_block_scaled(self) -> bool:
        """Whether the elements share scales, as TOSA 1.1 allows."""
        return any(value not in (0, "UNKNOWN") for value in (self.scale_type, self.block_shape))

    @property
    def element(self) -> str:
        """The short name of the element type."""
        return SHORT_NAMES[self.type]

    def __str__(self) -> str:
        return f"{self.element}{list(self.shape)}"


class Shape(_Table):
    """The declaration of a list of integers that is known at compile time."""

    name: str = ""
    rank: Annotated[int, Meta(ge=0)] = 0
    data: Bytes = ()


class Block(_Table, dict=True):
    """Operations in execution order, with their own namespace of tensors."""

    name: str = ""
    operators: tuple[Operation, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    shapes: tuple[Shape, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    @functools.cached_property
    def declarations(self) -> dict[str, Tensor]:
        """The tensors and shapes, by name."""
        shapes = [Tensor(x.name, (x.rank,), "SHAPE", x.data) for x in self.shapes]
        return {tensor.name: tensor for tensor in (*self.tensors, *shapes)}

    def get_declaration(self, name: str) -> Tensor:
        """Return the declaration of the tensor or shape ``name``."""
        if name not in self.declarations:
            raise JaxrefError(f"tensor {name!r} is not declared in block {self.name!r}")
        return self.declarations[name]


class Region(_Table):
    """The main graph, or one that control flow calls."""

    name: str = ""
    blocks: tuple[Block, ...] = ()


class Version(Struct, rename=lambda name: f"_{name}"):
    """The version of the specification that a file follows."""

    major: int = -1
    minor: int = -1
    patch: int = -1

    def validate_supported(self) -> None:
        """Raise unless the version is 1.0 or 1.1. Other versions have another schema."""
        if (self.major, self.minor) not in ((1, 0), (1, 1)):
            raise UnsupportedError(
                f"this is a TOSA {self.major}.{self.minor}.{self.patch} file, and jaxref reads"
                " TOSA 1.0. Export the model again with a 1.0 converter"
            )


class _Header(Struct):
    version: Version


class Document(_Header):
    """The root of a file."""

    regions: tuple[Region, ...] = ()

    @property
    def blocks(self) -> list[Block]:
        """The blocks of all regions."""
        return [block for region in self.regions for block in region.blocks]

    def get_region(self, name: str) -> Block:
        """Return the entry block of the region ``name``."""
        for region in self.regions:
            if region.name == name and region.blocks:
                return next((b for b in region.blocks if b.name == name), region.blocks[0])
        raise JaxrefError(f"there is no region {name!r}")


class _StrictBytes(bytes):
    """Bytes that raise ``IndexError`` for a slice past their end, which ``bytes`` truncates."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop > len(self):
            raise IndexError(key)
        return super().__getitem__(key)


def is_flatbuffer(content: bytes) -> bool:
    """Return whether ``content`` is the binary form, and not JSON."""
    return content[4:8] == b"TOSA"


def read_document(path: Path) -> Document:
    """Read a graph in either form."""
    content = path.read_bytes()
    document = (
        _parse_flatbuffer(_StrictBytes(content))
        if is_flatbuffer(content)
        else _parse_json_document(content)
    )
    for tensor in (tensor for block in document.blocks for tensor in block.tensors):
        if tensor.offset > 1 and tensor.size:
            if not is_flatbuffer(content) or not 0 < tensor.size <= len(content) - tensor.offset:
                raise JaxrefError(
                    f"the file is truncated: it lacks the data of tensor {tensor.name!r}, bytes"
                    f" {tensor.offset} to {tensor.offset + tensor.size}"
                )
            tensor.data = np.frombuffer(content, np.uint8, tensor.size, tensor.offset)
    return document


def _parse_flatbuffer(content: _StrictBytes) -> Document:
    try:
        root = schema.TosaGraph.GetRootAs(content)
        version = root.Version()
        parsed_version = Version(version._Major(), version._Minor(), version._Patch())
        parsed_version.validate_supported()
        regions = [_to_plain_data(region) for region in schema.TosaGraphT.InitFromObj(root).regions]
        return Document(parsed_version, msgspec.convert(regions, tuple[Region, ...]))
    except JaxrefError:
        raise
    except msgspec.ValidationError as error:
        raise JaxrefError(f"the file is corrupt, or of a later version: {error}") from None
    except (struct.error, TypeError, ValueError, IndexError, AttributeError):
        raise JaxrefError(
            "the file is truncated or corrupt: not a complete TOSA flatbuffer"
        ) from None


@functools.cache
def _to_snake_case(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)


def _to_plain_data(value: Any) -> Any:
    """Convert generated objects to the data of the JSON form."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, list):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, np.ndarray):
        return value if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, int):
        return value
    return {
        _to_snake_case(name): _to_plain_data(x) for name, x in vars(value).items() if x is not None
    }


def _parse_json_document(content: bytes) -> Document:
    parsed = parse_json(content)
    convert_json(parsed, _Header, "a TOSA graph").version.validate_supported()
    return convert_json(parsed, Document, "a TOSA graph")


def parse_json(content: bytes) -> Any:
    """Parse JSON in any Unicode encoding."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise JaxrefError(f"not valid JSON: {error}") from None


def convert_json(parsed: Any, kind: type[T], description: str) -> T:
    """Convert parsed JSON to the type ``kind``. ``description`` names it in errors."""
    try:
        return msgspec.convert(parsed, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise JaxrefError(f"not {description}: {error}") from None
