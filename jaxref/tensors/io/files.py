"""Tensor files. They are memory-mapped, and never unpickled."""

import io
import json
import math
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import IO, TypeVar
from urllib.parse import quote, unquote

import msgspec
import numpy as np

from jaxref.errors import JaxrefError, UnsupportedError, add_error_context
from jaxref.tensors.files import get_npy_dtype, to_storage
from jaxref.tensors.io import staging
from jaxref.tensors.spec import TensorSpec

T = TypeVar("T")

NPY_MAGIC = np.lib.format.MAGIC_PREFIX
# Every mapping holds a file descriptor, and a directory may have thousands of small tensors.
_MIN_MAPPED_BYTES = 1 << 16
_MAX_FILE_NAME_LENGTH = 255
_NPY_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,
}


def get_file_name(tensor_name: str, suffix: str = ".npy") -> str:
    """Return the file name for a tensor. It is reversible and has no path separator.

    >>> get_file_name("../conv/1:0")
    '%2E.%2Fconv%2F1%3A0.npy'
    """
    stem = quote(tensor_name, safe="")
    return ("%2E" + stem[1:] if stem.startswith(".") else stem) + suffix


def get_output_path(directory: Path, tensor_name: str, suffix: str = ".npy") -> Path:
    """Return the path for ``tensor_name`` in ``directory``, or raise if the name is too long."""
    name = get_file_name(tensor_name, suffix)
    if len(name) > _MAX_FILE_NAME_LENGTH:
        raise JaxrefError(
            f"tensor {tensor_name!r}: its file name would take {len(name):,} characters, and"
            f" the limit is {_MAX_FILE_NAME_LENGTH}. Shorten its name in the model"
        )
    return directory / name


def list_tensor_files(directory: Path, *suffixes: str) -> list[tuple[str, Path]]:
    """Return ``(tensor name, path)`` for each file in ``directory`` with one of ``suffixes``."""
    # Skip hidden files, such as macOS's ._NAME.npy. get_file_name escapes a leading dot.
    files = (file for file in sorted(directory.glob("*")) if not file.name.startswith("."))
    return [(unquote(file.stem), file) for file in files if file.suffix.lower() in suffixes]


def map_bytes(path: Path) -> np.ndarray:
    """Map a file into memory, as read-only bytes."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise JaxrefError(f"{path}: not a regular file")
        with path.open("rb") as file:
            return map_open_file(file)
    except OSError as error:
        raise JaxrefError(f"{path}: {error.strerror}") from None


def map_open_file(file: IO[bytes]) -> np.ndarray:
    """Map an entire open file. The mapping remains valid after ``file`` is closed."""
    if file.seek(0, os.SEEK_END) >= _MIN_MAPPED_BYTES:
        return np.asarray(np.memmap(file, np.uint8, "r"))
    file.seek(0)
    return np.frombuffer(file.read(), np.uint8)


def read_npy(path: Path) -> np.ndarray:
    """Map a ``.npy`` file into memory."""
    data = map_bytes(path)
    with add_error_context(path):
        return view_npy(data)


def view_npy(data: np.ndarray) -> np.ndarray:
    """Return the array in ``data``, the bytes of a ``.npy`` file, without copying it."""
    try:
        if not data.size:
            raise ValueError("it is empty")
        # NumPy writes '<f1' for float8_e5m2, but cannot parse it.
        header_bytes = (
            data[:_MIN_MAPPED_BYTES].tobytes().replace(b"{'descr': '<f1'", b"{'descr': '|V1'", 1)
        )
        header = io.BytesIO(header_bytes)
        shape, is_fortran_order, dtype = _NPY_HEADER_READERS[np.lib.format.read_magic(header)](
            header
        )
        if dtype.hasobject:
            raise UnsupportedError("it holds pickled Python objects, which are never loaded")
        if min(shape, default=0) < 0:
            raise ValueError(f"it holds {dtype}{list(shape)}")
        if dtype.kind not in "biufcV" or dtype.names:
            raise UnsupportedError(f"it holds {dtype}{list(shape)}, an unsupported element type")
        declared_bytes, available_bytes = (
            math.prod(shape) * dtype.itemsize,
            data.size - header.tell(),
        )
        if declared_bytes > available_bytes:
            raise ValueError(
                f"its header declares {declared_bytes:,} bytes, but {available_bytes:,} follow"
            )
        return np.ndarray(shape, dtype, data, header.tell(), order="F" if is_fortran_order else "C")
    except UnsupportedError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError, TokenError) as error:
        raise JaxrefError(f"not a whole .npy file of numbers ({error})") from None


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose files move into ``directory`` if the block succeeds."""
    with (
        staging.translate_write_errors(directory),
        staging.create_staging_directory(directory) as staged,
    ):
        yield staged
        files = staging.list_staged_files(staged)
        staging.move_files({file: directory / name for name, file in files.items()})


def read_json(path: Path, schema: type[T]) -> T:
    """Read a JSON file, and validate it against ``schema``."""
    try:
        return msgspec.convert(
            json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys), schema
        )
    except OSError as error:
        raise JaxrefError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise JaxrefError(f"{path}: not valid JSON: {error}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise JaxrefError(f"{path}: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if duplicates := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {duplicates[0]!r} is given twice")
    return dict(pairs)


def write_npy_files(directory: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write each tensor to ``directory/NAME.npy``."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, values in tensors.items():
        write_npy(get_output_path(directory, name), to_storage(values))


def write_npy(path: Path, values: np.ndarray) -> None:
    """Write a ``.npy`` file, and raise ``OSError`` if the disk is full."""
    # Given a real file, NumPy writes through C's buffer and ignores a failure to flush it.
    with path.open("wb") as file:
        np.save(SimpleNamespace(write=file.write), values)


def create_npy(directory: Path, spec: TensorSpec) -> np.ndarray:
    """Create and map ``directory/NAME.npy``, to be filled with ``to_storage`` values."""
    path = get_output_path(directory, spec.name)
    mapped = np.lib.format.open_memmap(path, "w+", get_npy_dtype(spec.dtype), spec.shape)
    preallocate_file(path)
    return mapped


def preallocate_file(path: Path) -> None:
    """Allocate a file's blocks: on a full disk, a write to a sparse mapping raises SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
