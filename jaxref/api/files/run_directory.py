"""The output directory of a run, which never mixes its results with those of an earlier run."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.graph import Graph
from jaxref.runtime.batch import Batch
from jaxref.tensors.conversion import are_bitwise_equal
from jaxref.tensors.files import from_storage
from jaxref.tensors.io.descriptors import DESCRIPTOR_NAME
from jaxref.tensors.io.files import get_file_name, get_output_path, read_npy
from jaxref.tensors.io.outputs import OverwritePolicy, stage_result

INPUT_DIRECTORY = "inputs"
_SUFFIXES = (".npy", ".bin")


def get_file_names(tensor_names: Iterable[str], suffix: str, directory: str = "") -> list[str]:
    """Return the relative path of each tensor's file."""
    return [get_output_path(Path(directory), name, suffix).as_posix() for name in tensor_names]


def stage_run(
    directory: Path,
    graph: Graph,
    batch: Batch,
    file_names: Collection[str],
    force: bool,
    protected: Iterable[Path],
) -> AbstractContextManager[Path]:
    """Validate ``directory`` for a run on ``batch`` that writes ``file_names``, and stage them."""
    input_directory = directory / INPUT_DIRECTORY
    unwritten = {
        name: values
        for name, values in batch.arrays.items()
        if f"{INPUT_DIRECTORY}/{get_file_name(name)}" not in file_names
    }
    protected = [*protected, *_find_unchanged_inputs(input_directory, unwritten)]
    policy = OverwritePolicy(force, protected)
    if any(map(policy.is_protected, input_directory.glob("*.bin"))):
        policy = OverwritePolicy(force, [*protected, input_directory / DESCRIPTOR_NAME])
    suffixes = {Path(name).suffix for name in file_names} & {*_SUFFIXES}
    intermediates = _list_existing(directory, set(graph.computed) - set(graph.outputs), suffixes)
    stale = [name for name in intermediates if name not in file_names]
    stale = [name for name in stale if not policy.is_protected(directory / name)]
    if stale and not force:
        raise JaxrefError(
            f"{directory / stale[0]} is from an earlier run, and this one would not replace it."
            " Choose another directory, or add --force (force=True in Python) to delete it"
        )
    inputs = _list_existing(input_directory, [*graph.inputs, "inputs"], _SUFFIXES)
    conflicts = [*stale, *(f"{INPUT_DIRECTORY}/{name}" for name in inputs)]
    saved = {f"{INPUT_DIRECTORY}/{path.name}" for path in input_directory.glob("*")}
    outputs = _list_existing(directory, [*graph.outputs, "outputs", "reference"], _SUFFIXES)
    return stage_result(
        directory,
        file_names,
        policy,
        conflicts=conflicts,
        superseded=[*outputs, *saved],
        # Another model's saved inputs are removed, but its outputs stay.
        independent=saved - {*conflicts, *file_names},
    )


def _list_existing(
    directory: Path, tensor_names: Iterable[str], suffixes: Collection[str]
) -> list[str]:
    names = {get_file_name(name, suffix) for name in tensor_names for suffix in suffixes}
    return sorted(names.intersection(path.name for path in directory.glob("*")))


def _find_unchanged_inputs(directory: Path, inputs: Mapping[str, np.ndarray]) -> Iterator[Path]:
    """Yield the saved inputs that hold the values of ``inputs``, and so are not stale."""
    for name, values in inputs.items():
        with suppress(JaxrefError):
            path = directory / get_file_name(name)
            if are_bitwise_equal(from_storage(read_npy(path), values.dtype), values):
                yield path
