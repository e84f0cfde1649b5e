"""Running a model into raw files, in a device's storage format."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from jaxref.api.files.run_directory import INPUT_DIRECTORY, get_file_names, stage_run
from jaxref.api.files.storage import Storage
from jaxref.api.model import Model, Tensors
from jaxref.errors import JaxrefError
from jaxref.runtime.runner import Progress
from jaxref.tensors import Descriptor, TensorSpec, is_float, write_raw
from jaxref.tensors.io.descriptors import DESCRIPTOR_NAME
from jaxref.tensors.io.files import get_file_name, get_output_path, read_npy
from jaxref.tensors.lazy import Array


def run_to_raw(
    model: Model,
    directory: str | PathLike[str],
    inputs: Tensors = None,
    storage: Storage | None = None,
    *,
    packed: bool = False,
    precise: bool = False,
    intermediates: bool | Iterable[str] = False,
    save_inputs: bool = False,
    progress: Progress | None = None,
    force: bool = False,
    protected: Iterable[Path] = (),
) -> list[TensorSpec]:
    """``Model.run_to_folder``, but to ``NAME.bin`` files and a descriptor of them.

    ``packed`` writes all outputs to ``outputs.bin``, and all saved inputs to ``inputs/inputs.bin``.
    """
    if packed and intermediates:
        raise JaxrefError("a packed file holds only the outputs, not the intermediates")
    storage, (graph, batch) = storage or Storage(), model.bind(inputs)
    if save_inputs and batch.stacked and batch.stacked != set(graph.inputs):
        raise JaxrefError(
            "inputs can be saved as raw files only if all or none of them are batches"
        )
    if isinstance(intermediates, bool):
        intermediates = graph.computed if intermediates else ()
    intermediates = [intermediates] if isinstance(intermediates, str) else list(intermediates)
    output_names = ["outputs"] if packed else dict.fromkeys([*intermediates, *graph.outputs])
    names = [*get_file_names(output_names, ".bin"), DESCRIPTOR_NAME]
    if save_inputs:
        names += get_file_names(["inputs"] if packed else graph.inputs, ".bin", INPUT_DIRECTORY)
        names.append(f"{INPUT_DIRECTORY}/{DESCRIPTOR_NAME}")
    protected = [*protected, *model.file.list_source_paths()]
    with (
        stage_run(Path(directory), graph, batch, names, force, protected) as staging_directory,
        tempfile.TemporaryDirectory(dir=staging_directory) as npy_directory,
    ):
        results = model.run_to_folder(
            npy_directory, inputs, precise=precise, intermediates=intermediates, progress=progress
        )
        specs = [
            storage.get_stored_spec(replace(graph.tensors[x.name], dtype=x.dtype)) for x in results
        ]
        tensors = {}
        for result in results:
            # Regardless of its dtype, a .npy file holds a float's bits or an integer's value.
            stored = read_npy(Path(npy_directory) / get_file_name(result.name))
            tensors[result.name] = stored.view(result.dtype) if is_float(result.dtype) else stored
        _write_raw_files(
            staging_directory, specs, tensors, batch.samples, storage.alignment, "outputs" * packed
        )
        if save_inputs:
            specs = [storage.get_stored_spec(graph.tensors[name]) for name in graph.inputs]
            _write_raw_files(
                staging_directory / INPUT_DIRECTORY,
                specs,
                batch.arrays,
                batch.samples,
                storage.alignment,
                "inputs" * packed,
            )
        storage.reject_unused()
    return results


def _write_raw_files(
    directory: Path,
    specs: Sequence[TensorSpec],
    tensors: Mapping[str, Array],
    samples: int | None,
    align: int,
    packed_name: str,
) -> None:
    files = {packed_name: specs} if packed_name else {spec.name: [spec] for spec in specs}
    for name, file_specs in files.items():
        write_raw(
            get_output_path(directory, name, ".bin"), file_specs, tensors, samples, align=align
        )
    Descriptor(tuple(specs), samples, align).write(directory / DESCRIPTOR_NAME)
