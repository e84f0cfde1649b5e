"""Files of several named tensors: ``.npz`` and ``.safetensors``. Both are memory-mapped."""

import math
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import TypeAlias, cast

import msgspec
import numpy as np

from jaxref.errors import JaxrefError, UnsupportedError, add_error_context
from jaxref.tensors.dtypes import get_element_type, is_type_name
from jaxref.tensors.io.files import map_bytes, map_open_file, view_npy
from jaxref.tensors.io.raw import map_tensor
from jaxref.tensors.spec import TensorSpec

# A zip member's local header ends with the lengths of the two fields between it and the data.
_LOCAL_HEADER = struct.Struct("<26xHH")
_MAX_HEADER_BYTES = 100_000_000
_ENCRYPTED_FLAG = 1
_COMPRESSION_METHODS = (
    zipfile.ZIP_STORED,
    zipfile.ZIP_DEFLATED,
    zipfile.ZIP_BZIP2,
    zipfile.ZIP_LZMA,
)

Archive: TypeAlias = dict[str, np.ndarray | UnsupportedError]
"""Tensors by name. A tensor of an unsupported type maps to the error that ``get_tensor`` raises."""


def get_tensor(archive: Archive, name: str) -> np.ndarray:
    """Return a tensor of an archive, or raise ``UnsupportedError`` for its type."""
    tensor = archive[name]
    if isinstance(tensor, UnsupportedError):
        raise tensor
    return tensor


def read_npz(path: Path) -> Archive:
    """Map the tensors of an ``.npz`` file, decompressing members into temporary files."""
    data = map_bytes(path)
    tensors: Archive = {}
    with add_error_context(path):
        try:
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    if member.filename.endswith("/"):
                        continue
                    name = member.filename.removesuffix(".npy")
                    try:
                        with add_error_context(member.filename):
                            tensors[name] = view_npy(_map_member(archive, member, data))
                    except UnsupportedError as error:
                        tensors[name] = error
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise JaxrefError(f"not a whole .npz file ({error})") from None
        return _require_supported_tensor(tensors)


def _require_supported_tensor(tensors: Archive) -> Archive:
    if tensors and all(isinstance(tensor, UnsupportedError) for tensor in tensors.values()):
        get_tensor(tensors, next(iter(tensors)))
    return tensors


def _map_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, data: np.ndarray) -> np.ndarray:
    if member.flag_bits & _ENCRYPTED_FLAG or member.compress_type not in _COMPRESSION_METHODS:
        raise UnsupportedError("it is encrypted, or compressed with an unsupported method")
    with archive.open(member) as stream:
        if member.compress_type != zipfile.ZIP_STORED:
            with tempfile.TemporaryFile() as decompressed:
                shutil.copyfileobj(stream, decompressed)
                return map_open_file(decompressed)
    start = member.header_offset + _LOCAL_HEADER.size
    start += sum(_LOCAL_HEADER.unpack_from(data.data, member.header_offset))
    content = data[start : start + member.file_size]
    if zlib.crc32(content.data) != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} has a bad checksum")
    return content


class _SafetensorsEntry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_safetensors(path: Path) -> Archive:
    """Map the tensors of a ``.safetensors`` file.

    The format's own NumPy reader copies every tensor, and has no bf16 or fp8.
    """
    data = map_bytes(path)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    try:
        if start > min(data.size, _MAX_HEADER_BYTES):
            raise ValueError(f"its header declares {start:,} bytes, and the file has {data.size:,}")
        header = msgspec.json.decode(data[8:start].data, type=dict[str, msgspec.Raw])
        tensors = {
            name: _map_safetensors_entry(
                name, msgspec.json.decode(entry, type=_SafetensorsEntry), data[start:]
            )
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise JaxrefError(f"{path}: not a whole .safetensors file ({error})") from None
    with add_error_context(path):
        return _require_supported_tensor(tensors)


def _map_safetensors_entry(
    name: str, entry: _SafetensorsEntry, body: np.ndarray
) -> np.ndarray | UnsupportedError:
    begin, end = entry.data_offsets
    if not is_type_name(entry.dtype):
        if not 0 <= begin <= end <= body.size:
            raise ValueError(
                f"tensor {name!r} has data_offsets {begin:,} to {end:,}, in {body.size:,} bytes"
            )
        return UnsupportedError(f"tensor {name!r} has the unsupported element type {entry.dtype!r}")
    record = get_element_type(entry.dtype)
    declared_bytes = -(-math.prod(entry.shape) * record.bits // 8)
    if not 0 <= begin <= end <= body.size or end - begin != declared_bytes:
        raise ValueError(
            f"tensor {name!r} declares {declared_bytes:,} bytes, but has data_offsets {begin:,} to"
            f" {end:,}, in {body.size:,} bytes"
        )
    if record.is_packed and declared_bytes > 0:
        spec = TensorSpec(name, tuple(entry.shape), record.dtype)
        # As in ``as_array``, a ``LazyArray`` substitutes for an array.
        return cast(np.ndarray, map_tensor(body[None, begin:end], spec, is_batched=False))
    return body[begin:end].view(record.dtype).reshape(entry.shape)


ARCHIVES = {".npz": read_npz, ".safetensors": read_safetensors}
"""The reader for each suffix."""
