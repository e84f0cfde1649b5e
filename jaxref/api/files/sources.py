"""Reading the tensors that a command line names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxref.api.files import dpdk
from jaxref.api.files.storage import Storage
from jaxref.api.model import Model
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.graph import Graph
from jaxref.tensors import Descriptor, TensorSpec
from jaxref.tensors.io.descriptors import DESCRIPTOR_NAME
from jaxref.tensors.io.files import list_tensor_files, read_npy
from jaxref.tensors.io.kinds import RAW_SUFFIXES, read_self_described
from jaxref.tensors.lazy import Array

_FORMAT_SUFFIXES = (".npy", ".pb", ".json")
"""The files that a format's own reader may take from a directory."""


@dataclass(frozen=True)
class _Entry:
    """One tensor of a file or, with no values, a raw file. The name is "" if none is given."""

    name: str
    path: Path
    values: Array | UnsupportedError | None
    storage: Storage
    is_discovered: bool = False
    """Whether it was found in a directory or an archive, instead of named by the user."""


def read_sources(
    model: Model,
    sources: Sequence[str],
    expected: Sequence[str],
    role: str,
    storage: Storage | None = None,
    *,
    graph: Graph | None = None,
    names: Mapping[str, str] | None = None,
) -> dict[str, Array]:
    """Read each ``NAME=FILE``, archive or directory in ``sources``.

    An unnamed file holds the ``expected`` tensors that no other source names; only a raw file can
    hold several. Its types and shapes come from ``graph``, by default the model's. ``names`` maps
    the device's tensor names to the graph's.
    One directory or archive may hold both the inputs and the computed tensors.
    """
    storage = storage or Storage()
    reserved_names = model.file.input_names if role == "input" else ()
    names = {name: target for name, target in (names or {}).items() if name not in reserved_names}
    canonical_names = {**model.file.get_aliases(), **names}
    entries = [x for source in sources for x in _list_entries(model, source, role, storage)]
    entries = _drop_other_role(entries, model, role, canonical_names, storage)
    storage.read_paths.extend(path for entry in entries for path in _list_paths(entry))
    entry_names = [_list_tensor_names(entry, model) for entry in entries]
    assigned = {canonical_names.get(name, name) for group in entry_names for name in group}
    unassigned = [name for name in expected if name not in assigned]
    result: dict[str, Array] = {}
    for entry, group in zip(entries, entry_names, strict=True):
        is_packed = entry.values is None and unassigned and entry_names.count([]) == 1
        if not group and len(unassigned) != 1 and not is_packed:
            raise JaxrefError(
                f"{entry.path}: use NAME=FILE to specify which {role} of {list(expected)} it is"
            )
        group = group or unassigned
        if duplicates := [name for name in group if name in result or group.count(name) > 1]:
            raise JaxrefError(f"{entry.path}: {role} {duplicates[0]!r} is given twice")
        if isinstance(entry.values, UnsupportedError):
            raise UnsupportedError(f"{entry.path}: {entry.values}")
        if entry.values is not None:
            result[group[0]] = entry.values
            continue
        tensors = (graph or model.graph).tensors
        if unknown := [name for name in group if canonical_names.get(name, name) not in tensors]:
            raise JaxrefError(f"{entry.path}: the model has no tensor {unknown[0]!r}")
        specs = [_rename_spec(tensors[canonical_names.get(name, name)], name) for name in group]
        if entry.storage.dpdk:
            result |= dpdk.read_file(entry.path, specs, entry.storage, role)
        else:
            result |= entry.storage.read(entry.path, specs)
    # `check` applies `names` to the actual tensors.
    return result if role != "input" else _rename_inputs(result, names)


def validate_batch_size(
    model: Model,
    inputs: Mapping[str, Array],
    storage: Storage,
    actual: Mapping[str, Array] | None = None,
    names: Mapping[str, str] | None = None,
) -> None:
    """Raise unless the tensors, of any source, match ``storage.samples`` and ``storage.shared``."""
    if storage.samples is None and not storage.shared:
        return
    graph, batch = model.bind(inputs)
    aliases, samples = model.file.get_aliases(), batch.samples
    # Repeated runs on one input are a batch too.
    for name, values in (actual or {}).items():
        tensor_name = (names or {}).get(name, name)
        spec = graph.tensors.get(tensor_name) or graph.tensors.get(
            aliases.get(tensor_name, tensor_name)
        )
        if samples is None and spec is not None and len(values.shape) > spec.rank:
            samples = values.shape[0]
    if storage.samples not in (None, samples) and (storage.samples, samples) != (1, None):
        description = "one sample" if samples is None else f"a batch of {samples}"
        raise JaxrefError(
            f"--samples {storage.samples}: the tensors are {description}."
            " The option neither truncates nor repeats them"
        )
    for name in storage.shared:
        tensor_name = name if name in graph.inputs else aliases.get(name, name)
        if tensor_name not in graph.inputs:
            raise JaxrefError(f"--shared {name}: the model's inputs are {list(graph.inputs)}")
        if tensor_name in batch.stacked:
            raise JaxrefError(
                f"--shared {name}: that input is a batch of {samples}; give it a file of one sample"
            )
        if samples is None:
            raise JaxrefError(f"--shared {name}: there is no batch to share it")


def _list_entries(model: Model, source: str, role: str, storage: Storage) -> Iterator[_Entry]:
    name, path = _split_source(source)
    tensors: Mapping[str, Array | UnsupportedError] | None = model.file.read_tensors(path, role)
    if tensors is None and path.is_dir():
        entries = list(_list_directory_entries(path, storage))
    elif tensors is None and (tensors := read_self_described(path)) is None:
        entries = [_Entry("", path, None, storage)]
    else:
        entries = [
            _Entry(tensor_name, path, values, storage)
            for tensor_name, values in (tensors or {}).items()
        ]
    if not entries:
        raise JaxrefError(f"{path}: holds no tensors")
    if name and len(entries) > 1:
        raise JaxrefError(f"{path}: holds {len(entries)} tensors, so it cannot be {name!r}")
    return (
        replace(x, name=name or x.name, is_discovered=not name and bool(x.name)) for x in entries
    )


def _drop_other_role(
    entries: list[_Entry],
    model: Model,
    role: str,
    canonical_names: Mapping[str, str],
    storage: Storage,
) -> list[_Entry]:
    """Drop the computed tensors found beside inputs, or the input files found beside outputs."""
    input_names, retained = (*model.file.input_names, *model.file.optional_input_names), []
    for entry in entries:
        name = canonical_names.get(entry.name, entry.name)
        if role == "input":
            is_dropped = bool(name) and name not in input_names and model.file.is_computed(name)
            if is_dropped and not entry.is_discovered:
                raise JaxrefError(f"{entry.path}: the model has no input {name!r}; it computes it")
        else:
            # `check` compares any other copy of an input with the input.
            is_read = (
                entry.is_discovered and entry.values is None and entry.path in storage.read_paths
            )
            is_dropped = is_read and name in input_names and name not in model.graph.outputs
        if not is_dropped:
            retained.append(entry)
    return retained


def _list_paths(entry: _Entry) -> list[Path]:
    """Return the files that an entry may have been read from."""
    if entry.path.is_dir():
        return [path for path in entry.path.iterdir() if path.suffix in _FORMAT_SUFFIXES]
    descriptor = entry.path.parent / DESCRIPTOR_NAME
    return (
        [entry.path, descriptor] if entry.values is None and entry.is_discovered else [entry.path]
    )


def _rename_inputs(inputs: dict[str, Array], names: Mapping[str, str]) -> dict[str, Array]:
    renamed = {names.get(name, name): values for name, values in inputs.items()}
    if len(renamed) < len(inputs):
        raise JaxrefError("the name map gives two of the inputs the same name")
    return renamed


def _list_directory_entries(directory: Path, storage: Storage) -> Iterator[_Entry]:
    for name, file in list_tensor_files(directory, ".npy"):
        yield _Entry(name, file, read_npy(file), storage)
    if storage.descriptor is None and (directory / DESCRIPTOR_NAME).is_file():
        storage = replace(storage, descriptor=Descriptor.read(directory / DESCRIPTOR_NAME))
    for name, file in list_tensor_files(directory, *RAW_SUFFIXES):
        yield _Entry(name, file, None, storage)


def _list_tensor_names(entry: _Entry, model: Model) -> list[str]:
    """Return the tensor names that ``entry`` declares. ``A,B=FILE`` packs two in a raw file."""
    is_name_list = (
        entry.values is None and "," in entry.name and entry.name not in model.graph.tensors
    )
    return entry.name.split(",") if is_name_list else [entry.name] * bool(entry.name)


def _rename_spec(spec: TensorSpec, name: str) -> TensorSpec:
    """Return ``spec`` under the user's ``name``, with its original name as an alias."""
    return replace(spec, name=name, aliases=(spec.name, *spec.aliases))


def _split_source(source: str) -> tuple[str, Path]:
    """Split at the first = that precedes an existing path, since names and paths may contain =."""
    separators = [-1, *(index for index, character in enumerate(source) if character == "=")]
    candidates = [
        (source[: max(separator, 0)], Path(source[separator + 1 :]).expanduser())
        for separator in separators
    ]
    for name, path in candidates:
        # Unlike Path.exists, this does not raise for a name that is too long for a file.
        if os.path.exists(path):  # noqa: PTH110
            return name, path
    raise JaxrefError(f"{candidates[-1][1]}: no such file or directory")
