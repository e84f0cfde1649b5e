"""ONNX models. The ``onnx`` package only parses the files; it computes no values."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from jaxref.errors import JaxrefError
from jaxref.formats.base import ModelFile


def read(path: Path, options: Mapping[str, str]) -> ModelFile:
    """Read an ONNX model. ``options`` maps named dimensions to their extents."""
    if find_spec("onnx") is None:
        raise JaxrefError("reading an ONNX model needs the onnx package: pip install onnx")
    from jaxref.formats.onnx.model import OnnxFile

    return OnnxFile(path, options)
