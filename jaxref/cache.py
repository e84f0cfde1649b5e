"""Cache keys, memoization in memory, and entries on disk that later processes reuse.

A disk entry is named by a digest of its key and of all the code that computes it, and it has a
checksum. So a stale or corrupt entry is recomputed, never used.
"""

import dataclasses
import functools
import hashlib
import inspect
import os
import re
import struct
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")

_LIBRARIES = ("jax", "jaxlib", "ml_dtypes", "numpy")
_MAX_BYTES, _MAX_ENTRIES = 1 << 28, 10_000
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_ENTRY_NAME = re.compile("[0-9a-f]{64}")

# A value of one of these types is its own key: it equals no other value's key.
_ATOMIC_TYPES = frozenset({str, int, type(None)})
_pack_float = struct.Struct("d").pack

_directory: Path | None = None
# None stands for a registered function that has no source file.
_source_digests: set[bytes | None] = set()


class _IdentityKey:
    """The key of an unhashable object. It keeps the object alive, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.value is other.value


def make_key(value: Any) -> Hashable:
    """Return a key that is equal for two values only if their types and contents are identical.

    Floats compare by their bits. Tuples, lists, mappings and dataclasses that define equality
    compare item by item, in order. Any other object compares by its type and its own equality or,
    if it is unhashable as an array is, by identity.

    >>> len({make_key(x) for x in (1, 1.0, True, 0.0, -0.0, float("nan"), float("nan"))})
    6
    """
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind, *[x if type(x) in _ATOMIC_TYPES else make_key(x) for x in value]
    if kind is dict:
        return (
            kind,
            *[x if type(x) in _ATOMIC_TYPES else make_key(x) for x in (*value, *value.values())],
        )
    return _select_key_function(kind)(value)


@functools.lru_cache(maxsize=1024)
def _select_key_function(kind: Any) -> Callable[[Any], Any]:
    if kind in _ATOMIC_TYPES:
        return lambda value: value
    if issubclass(kind, np.generic):
        return lambda value: (kind, value.tobytes())
    if issubclass(kind, float):
        return lambda value: (kind, _pack_float(value))
    if issubclass(kind, tuple | list | frozenset):
        return lambda value: (kind, make_key(tuple(value)))
    if issubclass(kind, Mapping):
        return lambda value: (kind, make_key(dict(value)))
    if issubclass(kind, msgspec.Struct):
        return lambda value: (kind, make_key(msgspec.structs.astuple(value)))
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda value: (kind, make_key([getattr(value, name) for name in names]))
    return (lambda value: (kind, value)) if issubclass(kind, Hashable) else _IdentityKey


class MemoryCache:
    """Holds up to ``max_entries`` values by ``make_key``, and evicts the least recently used."""

    def __init__(self, max_entries: int) -> None:
        self._get_slot: Any = functools.lru_cache(max_entries)(lambda _key: [])
        self.clear = self._get_slot.cache_clear

    def get_or_compute(self, key: Any, compute_value: Callable[[], T]) -> T:
        """Return the value for ``key``. ``compute_value`` is called if there is none yet."""
        slot = self._get_slot(make_key(key))
        if not slot:
            slot.append(compute_value())
        return slot[0]


def register_source(function: Callable[..., Any]) -> None:
    """Make the names of disk entries depend on the source of a plug-in's ``function``.

    That is every Python file of its top-level package, or its module if it is in no package. A
    function with no source file, as in a notebook, disables the disk entries for this process.
    """
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    definition: Any = function if inspect.isroutine(function) else type(function)
    try:
        package = sys.modules.get(str(definition.__module__).partition(".")[0])
        digest = _digest_files([Path(inspect.getfile(definition))])
        digest += b"".join(map(_digest_package, getattr(package, "__path__", ())))
    except (OSError, TypeError):
        _source_digests.add(None)
    else:
        _source_digests.add(definition.__qualname__.encode() + digest)


def set_directory(directory: Path | None) -> None:
    """Store disk entries in ``directory`` from now on. None disables them."""
    global _directory
    _directory = directory


def get_entry_path(key: Any) -> Path | None:
    """Return the file for ``key``, or None if entries are disabled or it is not plain data."""
    if _directory is None or None in _source_digests:
        return None
    try:
        encoded_key = msgspec.msgpack.encode(key, enc_hook=_encode_numpy_value)
    except (TypeError, ValueError, OverflowError):
        return None
    sources = b"".join(sorted(filter(None, _source_digests)))
    return _directory / hashlib.sha256(_digest_code() + sources + encoded_key).hexdigest()


def read_or_compute(entry: Path, compute_value: Callable[[], bytes]) -> bytes:
    """Return the content of ``entry``, or else call ``compute_value`` and try to store it."""
    if (content := _read_entry(entry)) is not None:
        return content
    content = compute_value()
    if len(content) + _CHECKSUM_BYTES > _MAX_BYTES:
        return content
    with suppress(OSError):
        _evict_entries(entry.parent)
        with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:
            file.write(_compute_checksum(entry, content) + content)
        Path(file.name).replace(entry)
    return content


def _read_entry(entry: Path) -> bytes | None:
    """Return the content of an entry, or None if it is missing or its checksum is wrong."""
    with suppress(OSError):
        if entry.stat().st_size <= _MAX_BYTES:
            stored = entry.read_bytes()
            if stored[:_CHECKSUM_BYTES] == _compute_checksum(entry, stored[_CHECKSUM_BYTES:]):
                return stored[_CHECKSUM_BYTES:]
    return None


def _compute_checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + content).digest()


def _encode_numpy_value(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return {"dtype": str(value)}
    if isinstance(value, np.ndarray | np.generic):
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return {"array": [value.dtype, value.shape, hashlib.sha256(data.data).digest()]}
    raise TypeError


@functools.cache
def _digest_code() -> bytes:
    """Digest jaxref's source, the versions of its libraries, and JAX's environment variables."""
    versions = [sys.modules[name].__version__ for name in _LIBRARIES]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("JAX_"))
    return repr((versions, settings)).encode() + _digest_package(str(Path(__file__).parent))


@functools.cache
def _digest_package(directory: str) -> bytes:
    return _digest_files(sorted(Path(directory).rglob("*.py")))


def _digest_files(paths: Iterable[Path]) -> bytes:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.digest()


@functools.cache
def _evict_entries(directory: Path) -> None:
    """Delete the oldest entries beyond the limits, once in a process, and no other file."""
    directory.mkdir(mode=0o700, exist_ok=True)
    files = [
        (file.stat(), Path(file.path))
        for file in os.scandir(directory)
        if _ENTRY_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False)
    ]
    kept_bytes = kept_count = 0
    for status, path in sorted(files, key=lambda item: -item[0].st_mtime):
        if kept_bytes + status.st_size <= _MAX_BYTES and kept_count < _MAX_ENTRIES:
            kept_bytes, kept_count = kept_bytes + status.st_size, kept_count + 1
        elif _read_entry(path) is not None:
            path.unlink(missing_ok=True)
