"""The oneDNN library as a target, through its Graph API."""

import ctypes.util
import functools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.base import ModelFile
from jaxref.formats.onednn import OnednnFile
from jaxref.formats.onednn.attributes import ATTRIBUTE_NAMES_BY_TYPE, ATTRIBUTE_TYPES
from jaxref.formats.onednn.dump import (
    Dump,
    LogicalTensor,
    Op,
    compute_dense_strides,
    get_axis_order,
)
from jaxref.graph import Graph
from jaxref.targets import Target
from jaxref.targets.process import TargetProcess

_FILE_NAMES = ("libdnnl.so", "libdnnl.so.3", "libdnnl.dylib")
_FIRST_ATTRIBUTE = {"f32": 1, "f32[]": 32, "s64": 48, "s64[]": 64, "bool": 96, "string": 128}


def find_library() -> str | None:
    """Return the ``libdnnl`` that ``JAXREF_DNNL`` names, or the environment's, or the system's."""
    if configured := os.environ.get("JAXREF_DNNL"):
        path = Path(configured).expanduser().absolute()
        for file in (
            path,
            *(path / directory / n for directory in ("", "lib") for n in _FILE_NAMES),
        ):
            if file.is_file():
                return str(file)
        raise JaxrefError(f"JAXREF_DNNL is {configured}, which contains no libdnnl")
    prefixes = filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX")))
    files = (Path(prefix, "lib", name) for prefix in prefixes for name in _FILE_NAMES)
    return next((str(file) for file in files if file.is_file()), ctypes.util.find_library("dnnl"))


def run(
    file: ModelFile,
    graph: Graph,
    samples: Sequence[Mapping[str, np.ndarray]],
    output_names: Sequence[str],
) -> list[dict[str, np.ndarray]]:
    """Run each sample, with the library's own fusion unless that hides one of ``output_names``."""
    assert isinstance(file, OnednnFile)
    (library, process), dump = _connect_library(), file.dump
    intermediate_ids = [int(name) for name in output_names if int(name) not in dump.outputs]

    def run_samples(exposed_ids: Sequence[int]) -> list[dict[str, np.ndarray]]:
        request = {
            "library": library,
            "output_names": [*output_names],
            **_serialize_dump(dump, exposed_ids),
        }
        return [process.call(request, sample) for sample in samples]

    try:
        return run_samples(intermediate_ids)
    except UnsupportedError:
        # Some kinds and types run only when fused. Partition outputs are still returned.
        if not intermediate_ids:
            raise
        return run_samples(())


def probe_graph(file: ModelFile) -> None:
    """Compile a oneDNN graph, and raise as ``run`` would if the library does not support it."""
    if isinstance(file, OnednnFile):
        library, process = _connect_library()
        process.call(
            {"library": library, "output_names": None, **_serialize_dump(file.dump, ())}, {}
        )


def _connect_library() -> tuple[str, TargetProcess]:
    """Return the library's path, and the process that loads it."""
    library = find_library()
    if library is None:
        raise UnsupportedError(
            "libdnnl was not found; install conda-forge's onednn, or set JAXREF_DNNL to a build's"
        )
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith(("ONEDNN_", "DNNL_"))
    )
    return library, _get_process(library, tuple(settings))


@functools.lru_cache(maxsize=4)
def _get_process(library: str, _settings: tuple[tuple[str, str], ...]) -> TargetProcess:
    """Return one process for each library and each set of oneDNN environment variables."""
    # The library may need a newer C++ runtime, from its directory, than the one NumPy loads.
    directories = [str(Path(library).parent)] * Path(library).is_absolute()
    directories += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return TargetProcess(
        "jaxref.targets.onednn_library", {"LD_LIBRARY_PATH": os.pathsep.join(directories)}
    )


def _serialize_dump(dump: Dump, exposed_ids: Sequence[int]) -> dict[str, Any]:
    """Return the graph as plain data. An End op makes the library write each exposed tensor."""
    first_unused_id = max(op.id for op in dump.ops) + 1
    end_ops = [
        Op(first_unused_id + index, "End", {}, (id,), ()) for index, id in enumerate(exposed_ids)
    ]
    return {
        "fpmath": [dump.fpmath_mode, dump.fpmath_for_integers],
        "ops": [
            {
                "id": op.id,
                "kind": op.kind,
                "attributes": [_encode_attribute(*item) for item in op.attributes.items()],
                "inputs": op.inputs,
                "outputs": op.outputs,
            }
            for op in (*dump.ops, *end_ops)
        ],
        "tensors": {
            id: {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "strides": _get_nonoverlapping_strides(tensor),
                "property": tensor.property,
            }
            for id, tensor in dump.tensors.items()
        },
    }


def _encode_attribute(name: str, value: Any) -> tuple[int, str, Any]:
    type_name = ATTRIBUTE_TYPES[name]
    return (
        _FIRST_ATTRIBUTE[type_name] + ATTRIBUTE_NAMES_BY_TYPE[type_name].split().index(name),
        type_name,
        value,
    )


def _get_nonoverlapping_strides(tensor: LogicalTensor) -> tuple[int, ...]:
    """Return the tensor's strides, or dense ones if two elements would share an address."""
    shape, strides, element_span = tensor.shape or (), tensor.strides or (), 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride < element_span:
            return compute_dense_strides(shape, get_axis_order(shape, strides))
        element_span += stride * max(extent - 1, 0)
    return strides


TARGET = Target("onednn", format="onednn", run=run, probe=probe_graph)
