"""``TensorSpec``s as a JSON file, which ``jaxref info --json`` writes and ``--spec`` reads."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.dtypes import as_dtype, is_type_name
from jaxref.tensors.io.files import read_json
from jaxref.tensors.io.outputs import OverwritePolicy, write_editable_file
from jaxref.tensors.spec import ENCODING_BITS, Quantization, TensorSpec

DESCRIPTOR_VERSION = 1
DESCRIPTOR_NAME = "tensors.json"
"""The name of the descriptor file in a directory of raw files."""

_PositiveInt = Annotated[int, msgspec.Meta(ge=1)]


class _QuantizationSchema(msgspec.Struct, forbid_unknown_fields=True):
    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None


class _TensorSchema(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    direction: Literal["input", "output"] | None = None
    aliases: tuple[str, ...] = ()
    layout: str | None = None
    strides: tuple[int, ...] | None = None
    tag: str | None = None
    quantization: _QuantizationSchema | None = None
    # These two fields are derived from the others, and are written for external readers.
    size: int | None = None
    nbytes: int | None = None


class _FileSchema(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    tensors: list[_TensorSchema]
    samples: _PositiveInt | None = None
    align: _PositiveInt = 1
    workload: Any = None


@dataclass(frozen=True)
class Descriptor:
    """The contents of raw files: the tensors, the sample count and the alignment in bytes."""

    tensors: tuple[TensorSpec, ...]
    samples: int | None = None
    align: int = 1

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Descriptor":
        """Read a descriptor file."""
        file = read_json(Path(path), _FileSchema)
        with add_error_context(path):
            if file.version != DESCRIPTOR_VERSION:
                raise JaxrefError(f"has version {file.version}, not {DESCRIPTOR_VERSION}")
            return cls(tuple(map(_decode_spec, file.tensors)), file.samples, file.align)

    def write(
        self,
        path: str | PathLike[str],
        workload: Mapping[str, Any] | None = None,
        *,
        force: bool = False,
        protected: Iterable[Path] = (),
    ) -> None:
        """Write a descriptor file, with a workload report if one is given.

        ``force`` overwrites a file that jaxref did not write, unless it is ``protected``.
        """
        header = {"version": DESCRIPTOR_VERSION, "samples": self.samples, "align": self.align}
        body = {"tensors": list(map(_encode_spec, self.tensors)), "workload": workload}
        document = {key: value for key, value in (header | body).items() if value is not None}
        text = json.dumps(document, indent=2) + "\n"
        write_editable_file(Path(path), text, OverwritePolicy(force, protected))

    def find(self, *names: str) -> TensorSpec | None:
        """Return the first tensor with a name in ``names``, or else with such an alias."""
        named = (spec for name in names for spec in self.tensors if spec.name == name)
        aliased = (spec for spec in self.tensors if set(names) & set(spec.aliases))
        return next(named, None) or next(aliased, None)


def _encode_spec(spec: TensorSpec) -> dict[str, Any]:
    fields = {name: getattr(spec, name) for name in _TensorSchema.__struct_fields__}
    quantization = spec.quantization and vars(spec.quantization)
    return fields | {"dtype": spec.type_name, "quantization": quantization}


def _decode_spec(entry: _TensorSchema) -> TensorSpec:
    fields = msgspec.structs.asdict(entry)
    del fields["size"], fields["nbytes"]
    if entry.quantization is not None:
        fields["quantization"] = Quantization(**msgspec.structs.asdict(entry.quantization))
    with add_error_context(f"tensor {entry.name!r}"):
        fields |= get_type_fields(entry.dtype)
    return TensorSpec(**fields)


def get_type_fields(name: str) -> dict[str, Any]:
    """Return the ``dtype`` and ``encoding`` fields of a spec for the type name ``name``."""
    encoding = name if name in ENCODING_BITS and not is_type_name(name) else None
    return {"dtype": as_dtype("uint8" if encoding else name), "encoding": encoding}
