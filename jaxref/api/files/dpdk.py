"""The files of ``dpdk-test-mldev``: all inputs, or all outputs, packed as float32."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.api.files.run_directory import stage_run
from jaxref.api.files.storage import Storage
from jaxref.api.model import Model, Tensors
from jaxref.errors import JaxrefError, UnpredictableError, UnsupportedError, add_error_context
from jaxref.tensors import Quantization, TensorSpec, dpdk, is_float, read_raw, write_raw
from jaxref.tensors.conversion import convert_values
from jaxref.tensors.lazy import Array, LazyArray, read_box, split_into_boxes

INPUT_FILE, OUTPUT_FILE, REFERENCE_FILE = "input.bin", "output.bin", "reference.bin"

# With --debug, the files of a failing request end in its number.
_QUANTIZED_FILE_PATTERN = re.compile(r".*\.q(\.[0-9]+)?")
_FLOAT32 = np.dtype(np.float32)


def write_files(
    model: Model,
    directory: str | PathLike[str],
    inputs: Tensors = None,
    storage: Storage | None = None,
    *,
    force: bool = False,
    protected: Iterable[Path] = (),
) -> tuple[Path, Path]:
    """Write the input and the reference file for ``--filelist``, and return their paths.

    An integer tensor needs the device's scale, from its spec or from ``storage``. The reference
    is computed from the input file as DPDK quantizes it.
    """
    graph, batch = model.bind(inputs)
    storage, directory = storage or Storage(dpdk=True), Path(directory)
    if batch.samples is not None:
        raise JaxrefError(f"DPDK's files hold one sample, not a batch of {batch.samples}")
    names, protected = (INPUT_FILE, REFERENCE_FILE), [*protected, *model.file.list_source_paths()]
    with stage_run(directory, graph, batch, names, force, protected) as staging_directory:
        specs = [graph.tensors[name] for name in graph.inputs]
        _write_float32_file(staging_directory / INPUT_FILE, specs, batch.arrays, storage)
        outputs = model.run(read_file(staging_directory / INPUT_FILE, specs, storage, "input"))
        _write_float32_file(
            staging_directory / REFERENCE_FILE,
            [graph.tensors[x] for x in graph.outputs],
            outputs,
            storage,
        )
        storage.reject_unused()
    return directory / INPUT_FILE, directory / REFERENCE_FILE


def read_file(
    path: Path, specs: Sequence[TensorSpec], storage: Storage, role: str
) -> dict[str, Array]:
    """Read an input file, quantized as DPDK does, or the ``actual`` output or ``.q`` file."""
    samples = storage.get_sample_count(specs)
    if _QUANTIZED_FILE_PATTERN.fullmatch(path.name):
        for spec in specs:
            # The scales of the float32 files may be specified too; mark them as consumed.
            storage.get_dpdk_quantization(spec)
        return storage.read(path, [replace(spec, strides=None, tag=None) for spec in specs])
    reals = read_raw(path, map(_get_host_spec, specs), samples)
    tensors: dict[str, Array] = {}
    for spec in specs:
        context, parameters = (
            f"{path}: tensor {spec.name!r}",
            _get_quantization_arguments(spec, storage),
        )
        if role == "input":
            convert = functools.partial(
                _quantize, dtype=spec.dtype, neon=storage.neon, **parameters
            )
            tensors[spec.name] = _map_lazily(reals[spec.name], spec.dtype, convert, context)
            if (
                parameters
                and not storage.neon
                and (hint := _find_neon_hint(reals[spec.name], spec, parameters))
            ):
                storage.hints.append(hint)
        else:
            quantization = Quantization(**parameters) if parameters else None
            tensors[spec.name] = convert_values(
                reals[spec.name], spec.dtype, quantization, where=context
            )
    return tensors


def _quantize(
    reals: np.ndarray, dtype: np.dtype, neon: bool, scale: float = 1.0, zero_point: int = 0
) -> np.ndarray:
    """Convert as DPDK does, and raise where its result is undefined or defective."""
    values = dpdk.from_float32(reals, dtype, scale, zero_point, neon=neon)
    if is_float(dtype):
        return values
    if neon and dtype in (np.uint16, np.int32) and (zero_point or values.min(initial=0) < -32767):
        raise UnsupportedError(
            f"DPDK's NEON conversion to {dtype.name} depends on an element's index if the zero"
            f" point ({zero_point}) is not 0 or a value is below -32767"
        )
    with np.errstate(over="ignore"):
        scaled = (reals / np.float32(scale)).astype(np.float64) + zero_point
    if not neon and dtype.itemsize <= 4 and ((scaled >= 2**31) | (scaled < -(2**31))).any():
        raise UnpredictableError(
            f"DPDK's scalar conversion is undefined where value / scale ({scale:g}) exceeds int32"
        )
    return values


def _find_neon_hint(reals: Array, spec: TensorSpec, parameters: Mapping[str, Any]) -> str | None:
    """Return a hint if DPDK's two quantizers give different values for an input."""
    for box in split_into_boxes(reals.shape):
        values = np.nan_to_num(read_box(reals, box))
        scalar, neon = (
            dpdk.from_float32(values, spec.dtype, **parameters, neon=x) for x in (False, True)
        )
        if (scalar != neon).any():
            return (
                f"Input {spec.name!r} was quantized with DPDK's scalar code, and its NEON code"
                " gives other values. If DPDK runs on an Arm host, add --neon"
            )
    return None


def _write_float32_file(
    path: Path, specs: Sequence[TensorSpec], tensors: Mapping[str, Array], storage: Storage
) -> None:
    reals = {}
    for spec in specs:
        convert = functools.partial(
            dpdk.to_float32, neon=storage.neon, **_get_quantization_arguments(spec, storage)
        )
        reals[spec.name] = _map_lazily(
            tensors[spec.name], _FLOAT32, convert, f"tensor {spec.name!r}"
        )
    write_raw(path, map(_get_host_spec, specs), reals)


def _get_host_spec(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.name, spec.shape, _FLOAT32)


def _get_quantization_arguments(spec: TensorSpec, storage: Storage) -> dict:
    """Return the scale and zero point of an integer tensor, as keywords. A float has none."""
    quantization = storage.get_dpdk_quantization(spec)
    if is_float(spec.dtype):
        return {}
    with add_error_context(f"tensor {spec.name!r}"):
        if quantization is None:
            raise JaxrefError(
                f"DPDK's files hold float32, so {spec} needs the device's scale:"
                f" --scale {spec.name}=S --zero-point {spec.name}=Z"
            )
        return dict(
            zip(("scale", "zero_point"), dpdk.get_per_tensor_parameters(quantization), strict=True)
        )


def _map_lazily(
    array: Array, dtype: np.dtype, convert: Callable[[np.ndarray], np.ndarray], context: str
) -> LazyArray:
    @add_error_context(context)
    def read(box: tuple[slice, ...]) -> np.ndarray:
        return convert(read_box(array, box))

    return LazyArray(array.shape, dtype, read)
