"""``desc.json``: a test of Arm's tools, with its graph, tensor files and result criteria."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, field

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.tosa.document import convert_json, is_flatbuffer, parse_json
from jaxref.formats.tosa.rules import DraftFeatureError, IllegalGraphError
from jaxref.tensors import as_dtype
from jaxref.tensors.io.files import read_npy


class _Compliance(Struct):
    tensors: dict[str, Any] = {}


class _Meta(Struct):
    compliance: _Compliance = field(default_factory=_Compliance)


class _Details(Struct):
    operator: str | None = None
    violated_rule: str | None = field(default=None, name="ERRORIF")


class Descriptor(Struct):
    """The fields that jaxref uses. Paths are relative to the descriptor."""

    tosa_file: str
    ifm_name: tuple[str, ...] = ()
    ifm_file: tuple[str, ...] = ()
    ofm_name: tuple[str, ...] = ()
    ofm_file: tuple[str, ...] = ()
    expected_failure: bool = False
    test_details: _Details = field(default_factory=_Details)
    meta: _Meta = field(default_factory=_Meta)

    def __post_init__(self) -> None:
        if (len(self.ifm_name), len(self.ofm_name)) != (len(self.ifm_file), len(self.ofm_file)):
            raise ValueError("the lists of tensor names and of their files differ in length")
        for file in (self.tosa_file, *self.ifm_file, *self.ofm_file):
            if not file.isprintable() or not Path(file).name:
                raise ValueError(f"{file!r} is not the name of a file")

    def get_file_names(self, role: str) -> dict[str, str]:
        """Return the file name of each input if ``role`` is ``"input"``, or else of each output."""
        if role == "input":
            return dict(zip(self.ifm_name, self.ifm_file, strict=True))
        return dict(zip(self.ofm_name, self.ofm_file, strict=True))

    def matches_error(self, error: JaxrefError) -> bool:
        """Return whether ``error`` is the ERROR_IF that the test names, or any if it names none."""
        expected_rule = self.test_details.violated_rule
        # Arm's generator marks its negative tests for 1.0 as 1.1 files too.
        if isinstance(error, DraftFeatureError):
            return self.expected_failure and (expected_rule is None or expected_rule in error.rules)
        return isinstance(error, IllegalGraphError) and (
            expected_rule is None or expected_rule in error.rules
        )


class _Data(Struct):
    type: str
    data: Any


def read_descriptor(path: Path) -> Descriptor | None:
    """Read a descriptor. Return None if the file is a graph."""
    with path.open("rb") as file:
        header = file.read(8)
        parsed = None if is_flatbuffer(header) else parse_json(header + file.read())
    if isinstance(parsed, dict) and "tosa_file" in parsed:
        return convert_json(parsed, Descriptor, "a TOSA test descriptor")
    return None


def find_data_file(path: Path) -> Path | None:
    """Return the file that holds a test's tensor: ``path``, or else its JSON form."""
    # Path.is_file raises if a name is too long.
    return next(filter(os.path.isfile, (path, path.with_suffix(".json"))), None)


def read_data(path: Path) -> np.ndarray:
    """Read a tensor from ``.npy``, or from the JSON of ``tosa_json2numpy``."""
    if path.suffix != ".json":
        return read_npy(path)
    with add_error_context(path):
        tensor = convert_json(parse_json(path.read_bytes()), _Data, "TOSA test data")
        try:
            return np.array(tensor.data, as_dtype(tensor.type))
        except (TypeError, ValueError, OverflowError) as error:
            raise JaxrefError(f"not an array of {tensor.type}: {error}") from None
