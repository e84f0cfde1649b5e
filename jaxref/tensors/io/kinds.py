"""Detecting the format of a tensor file."""

from pathlib import Path

from jaxref.tensors.io.archives import ARCHIVES, Archive
from jaxref.tensors.io.files import NPY_MAGIC, map_bytes, read_npy

RAW_SUFFIXES = (".bin", ".raw")
"""The suffixes of raw files in a directory. A raw file passed by its path may have any suffix."""


def read_self_described(path: Path) -> Archive | None:
    """Map a file whose header gives dtypes and shapes, or return None for a raw file.

    The tensor of a ``.npy`` file has no name, so its key is the empty string.
    """
    suffix = path.suffix.lower()
    if suffix in ARCHIVES:
        return ARCHIVES[suffix](path)
    if suffix == ".npy" or map_bytes(path)[: len(NPY_MAGIC)].tobytes() == NPY_MAGIC:
        return {"": read_npy(path)}
    return None
