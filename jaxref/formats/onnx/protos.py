"""Reading of ONNX protobuf files, and conversion of their messages to arrays and dtypes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from jaxref.errors import JaxrefError, UnsupportedError, add_error_context
from jaxref.tensors import TensorSpec, bit_width
from jaxref.tensors.dtypes import ELEMENT_TYPES

M = TypeVar("M", bound=Message)

_DTYPES_BY_CODE: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in ELEMENT_TYPES
}
# Smaller tensors may be shapes or axes, which onnxruntime cannot take from an external file.
_MIN_EXTERNAL_BYTES = 1024
_DATA_SET_FILE_PATTERN = re.compile(r"(input|output)_(\d+)\.pb")


def _parse_message(message: M, path: Path, message_kind: str) -> M:
    try:
        message.ParseFromString(path.read_bytes())
    except DecodeError:
        raise JaxrefError(f"not a valid ONNX {message_kind}: the protobuf does not parse") from None
    return message


def read_model_proto(path: Path) -> onnx.ModelProto:
    """Read a model, without loading its external weights."""
    model = _parse_message(onnx.ModelProto(), path, "model")
    graph = model.graph
    if not graph.output:
        raise JaxrefError("not a valid ONNX model: it has no graph with outputs")
    nodes = [node for owner in (graph, *model.functions) for node in owner.node]
    names: list[Any] = [
        each.name for each in (*graph.input, *graph.output, *graph.initializer, *nodes)
    ]
    names += [name for node in nodes for name in node.output]
    names += [each.name for each in model.functions]
    names += [dim for info in graph.input for dim in get_declared_shape(info) or ()]
    # protobuf returns a string field as bytes if it is not valid UTF-8.
    if invalid_names := [name for name in names if isinstance(name, bytes)]:
        raise JaxrefError(f"the name {invalid_names[0]!r} is not UTF-8 text")
    return model


def get_type_name(code: int) -> str:
    """Return ONNX's name for an element type, as used in its schemas."""
    is_defined = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_defined else f"number {code}"


def get_dtype(code: int) -> np.dtype:
    """Return the dtype for the ``TensorProto.DataType`` value ``code``."""
    if code not in _DTYPES_BY_CODE:
        raise UnsupportedError(f"the element type {get_type_name(code)} is not supported")
    return _DTYPES_BY_CODE[code]


def get_declared_dtype(info: onnx.ValueInfoProto) -> np.dtype:
    """Return the element type of a graph's input or output, which must be a plain tensor."""
    kind = info.type.WhichOneof("value")
    with add_error_context(f"tensor {info.name!r}"):
        if kind != "tensor_type":
            message_kind = (kind or "untyped").removesuffix("_type").replace("_", " ")
            raise UnsupportedError(f"{message_kind} values are not supported")
        return get_dtype(info.type.tensor_type.elem_type)


def get_declared_shape(info: onnx.ValueInfoProto) -> list[int | str] | None:
    """Return each dimension's extent, its name, or "" if unknown; None if the rank is unknown."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in info.type.tensor_type.shape.dim
    ]


def list_external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Return the files in which the model at ``path`` stores tensors."""
    entries = (entry for tensor, _ in _list_tensors(model) for entry in tensor.external_data)
    locations = {str(entry.value) for entry in entries if entry.key == "location"}
    return [path.absolute().parent / location for location in sorted(locations)]


def _list_tensors(model: onnx.ModelProto) -> list[tuple[TensorProto, bool]]:
    """Return each stored tensor, and whether it is an initializer and not an attribute."""
    nodes = [node for owner in (model.graph, *model.functions) for node in owner.node]
    attributes = [each for node in nodes for each in node.attribute]
    attributes += [each for function in model.functions for each in function.attribute_proto]
    initializers = [(each, True) for each in model.graph.initializer]
    return initializers + [(each.t, False) for each in attributes if each.HasField("t")]


def load_external_data(model: onnx.ModelProto, path: Path) -> dict[str, bytes]:
    """Read all the data that the model at ``path`` stores in other files.

    Return the bytes of large initializers by name. The rest is embedded in ``model``.
    """
    external_data = {}
    for tensor, is_initializer in _list_tensors(model):
        if (data := _read_external_data(tensor, path)) is None:
            continue
        if is_initializer and len(data) >= _MIN_EXTERNAL_BYTES:
            external_data[tensor.name] = data
        else:
            tensor.raw_data, tensor.data_location = data, TensorProto.DEFAULT
            del tensor.external_data[:]
    return external_data


def _get_spec(tensor: TensorProto) -> TensorSpec:
    with add_error_context(f"tensor {tensor.name!r}"):
        dtype = get_dtype(tensor.data_type)
    return TensorSpec(tensor.name, tuple(tensor.dims), dtype)


def to_array(tensor: TensorProto, external_data: bytes | None = None) -> np.ndarray:
    """Return a tensor's values. An external tensor needs its ``external_data``."""
    spec = _get_spec(tensor)
    with add_error_context(f"tensor {tensor.name!r}"):
        if external_data is not None:
            if bit_width(spec.dtype) >= 8:
                return np.frombuffer(external_data, spec.dtype).reshape(spec.shape)
            tensor = TensorProto(
                data_type=tensor.data_type, dims=tensor.dims, raw_data=external_data
            )
        if tensor.HasField("segment"):
            raise UnsupportedError("tensors that are stored in segments are not supported")
        # Unpacking 4-bit values allocates the declared element count before reading the data.
        if spec.nbytes > 8 * max(len(tensor.raw_data), tensor.ByteSize()):
            raise JaxrefError(f"the stored data do not match {spec}")
        try:
            return numpy_helper.to_array(tensor)
        except (TypeError, ValueError):
            raise JaxrefError(f"the stored data do not match {spec}") from None


def _read_external_data(tensor: TensorProto, owner: Path) -> bytes | None:
    """Return the bytes that a tensor of the file ``owner`` stores in another file, if any."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    spec = _get_spec(tensor)
    with add_error_context(f"tensor {tensor.name!r}"):
        return _read_external_bytes(tensor, owner, spec)


def _read_external_bytes(tensor: TensorProto, owner: Path, spec: TensorSpec) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        file = (owner.parent / location).resolve()
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", spec.nbytes))
    except (ValueError, RuntimeError):
        raise JaxrefError(f"invalid external_data entries: {entries}") from None
    # A download cache symlinks the model and its weights into a common blob directory.
    if not any(map(file.is_relative_to, (owner.parent.resolve(), owner.resolve().parent))):
        raise JaxrefError(f"location {location!r} is outside the model's directory")
    if not file.is_file():
        raise JaxrefError(f"location {location!r} is not a file in the model's directory")
    if length != spec.nbytes or not 0 <= offset <= file.stat().st_size - length:
        raise JaxrefError(
            f"{spec} requires {spec.nbytes} bytes, got length={length} at offset={offset} of"
            f" {location!r}, which has {file.stat().st_size} bytes"
        )
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def get_attribute_value(attribute: onnx.AttributeProto) -> Any:
    """Return an attribute as a Python number, list or string, or as an array."""
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_pb(path: Path) -> tuple[str, np.ndarray]:
    """Return the name and values in a ``.pb`` tensor file."""
    with add_error_context(path):
        try:
            tensor = _parse_message(TensorProto(), path, "tensor")
            if not tensor.data_type:
                raise JaxrefError("not an ONNX tensor: it has no element type")
            return tensor.name, to_array(tensor, _read_external_data(tensor, path))
        except OSError as error:
            raise JaxrefError(str(error.strerror)) from None


def read_data_set(
    directory: Path, prefix: str, tensor_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Read ``PREFIX_N.pb``. Each maps to ``tensor_names[N]`` unless its own name is listed."""
    tensors: dict[str, np.ndarray] = {}
    for file in sorted(directory.glob(f"{prefix}_*.pb")):
        if match := _DATA_SET_FILE_PATTERN.fullmatch(file.name):
            (name, values), index = read_pb(file), int(match[2])
            if name not in tensor_names and index < len(tensor_names):
                name = tensor_names[index]
            if not name or name in tensors:
                raise JaxrefError(f"{file}: the model has no further {prefix} for this file")
            tensors[name] = values
    return tensors
