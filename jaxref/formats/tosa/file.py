"""``TosaFile``: a TOSA graph, and the conventions of the tools that come with the format."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.formats.base import ModelFile, ResultCriteria
from jaxref.formats.tosa.descriptor import Descriptor, find_data_file, read_data
from jaxref.formats.tosa.document import Operation, read_document
from jaxref.formats.tosa.elements import DTYPES
from jaxref.formats.tosa.execution import compute_outputs
from jaxref.formats.tosa.lowering import lower_document
from jaxref.formats.tosa.rules import Level
from jaxref.tensors import limits
from jaxref.tensors.files import to_storage
from jaxref.tensors.io.files import write_npy


class TosaFile(ModelFile):
    """A graph file, or the test that ``descriptor`` describes."""

    path: Path

    def __init__(
        self, path: Path, descriptor: Descriptor | None, level: Level, external_state: bool
    ) -> None:
        self.descriptor, self.level, self.external_state = descriptor, level, external_state
        self.graph_path = path if descriptor is None else path.parent / descriptor.tosa_file
        with nullcontext() if descriptor is None else add_error_context(descriptor.tosa_file):
            self.document = read_document(self.graph_path)
            name = path.stem if descriptor is None else path.absolute().parent.name
            super().__init__(lower_document(self.document, name, level, external_state), path)

    @cached_property
    def producers(self) -> dict[str, Operation]:
        """The operation of the main block that produces each tensor."""
        operations = self.document.get_region("main").operators
        return {name: operation for operation in operations for name in operation.outputs}

    @cached_property
    def unsigned_names(self) -> set[str]:
        """The tensors whose bits a RESCALE interprets as unsigned integers."""
        names = set()
        for operation in self.producers.values():
            if operation.op == "RESCALE" and operation.attribute.input_unsigned:
                names |= {operation.inputs[0], operation.inputs[3]}
            if operation.op == "RESCALE" and operation.attribute.output_unsigned:
                names |= {operation.outputs[0], operation.inputs[4]}
        return names

    def list_source_paths(self) -> list[Path]:
        names = () if self.descriptor is None else self.descriptor.ifm_file
        inputs = filter(None, (find_data_file(self.path.parent / name) for name in names))
        return [self.path, self.graph_path, *inputs]

    def read_stored_inputs(self) -> dict[str, np.ndarray] | None:
        if self.descriptor is None:
            return None
        return self._read_files(self.path.parent, self.descriptor.get_file_names("input"))

    def read_tensors(self, path: Path, role: str) -> dict[str, np.ndarray] | None:
        files = {} if self.descriptor is None else self.descriptor.get_file_names(role)
        if path.is_dir():
            has_files = any(find_data_file(path / file) for file in files.values())
            return self._read_files(path, files) if has_files else None
        names = [name for name, file in files.items() if Path(file).stem == path.stem]
        if path.suffix == ".json" or (names and path.suffix == ".npy"):
            return {names[0] if names else "": read_data(path)}
        return None

    def decode_tensor(self, name: str, values: np.ndarray) -> np.ndarray:
        dtype = self.graph.tensors[name].dtype
        is_stored_as_bits = dtype == DTYPES["e5m2"] or name in self.unsigned_names
        if is_stored_as_bits and values.dtype == f"uint{8 * dtype.itemsize}":
            return values.view(dtype)
        if (
            self.descriptor is not None
            and values.dtype == np.int32
            and dtype in (np.int8, np.int16)
        ):
            low, high = limits(f"u{dtype}" if name in self.unsigned_names else dtype)
            if values.size and low <= values.min() and values.max() <= high:
                return values.astype(dtype)
        if values.dtype == bool and values.view(np.uint8).max(initial=0) > 1:
            return values.view(np.uint8) != 0
        return values

    def encode_tensor(self, values: np.ndarray) -> np.ndarray:
        return values.view(np.uint8) if values.dtype == DTYPES["e5m2"] else to_storage(values)

    def create_result_criteria(self, names: Iterable[str]) -> ResultCriteria | None:
        if self.descriptor is None:
            return None
        # Loading and running a model should not pay for importing `verify`.
        from jaxref.formats.tosa.conformance import ConformanceCheck, parse_checked_output

        rules, outputs = self.descriptor.meta.compliance.tensors, []
        with add_error_context(self.path):
            for name in names:
                if name not in rules:
                    return None
                outputs.append(parse_checked_output(name, rules[name], self.producers.get(name)))
            return ConformanceCheck(self.graph, outputs)

    def run_test(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        return compute_outputs(self.graph, inputs, self.graph.outputs, False)

    def write_tensor(self, path: Path, values: np.ndarray) -> None:
        """Write a ``.npy`` file that Arm's tools read."""
        # In their own types these get the header '<V2' or '<V1'. The tools reject '|V2'.
        keeps_dtype = values.dtype in (DTYPES["bf16"], DTYPES["e4m3"])
        write_npy(
            path, np.asarray(values if keeps_dtype else self.encode_tensor(values), order="C")
        )

    @staticmethod
    def _read_files(directory: Path, files: dict[str, str]) -> dict[str, np.ndarray]:
        arrays = {}
        for name, file in files.items():
            path = find_data_file(directory / file)
            if path is None:
                raise JaxrefError(f"{directory / file}: the test's file for {name!r} is missing")
            arrays[name] = read_data(path)
        return arrays
