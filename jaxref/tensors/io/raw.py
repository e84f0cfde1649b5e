"""Raw files: the bytes of a device's buffers, with no header.

A file contains one record per sample, and a record contains its tensors in order. Each tensor
starts on a byte boundary. Values are little-endian, and sub-byte elements fill the low bits first.
"""

import itertools
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.arrays import as_array
from jaxref.tensors.conversion import convert_values
from jaxref.tensors.io.files import map_bytes, preallocate_file
from jaxref.tensors.io.staging import stage_file
from jaxref.tensors.lazy import Array, Box, LazyArray, read_box, split_into_boxes
from jaxref.tensors.packing import pack_elements, unpack_elements
from jaxref.tensors.placement import Placement, get_placement
from jaxref.tensors.spec import TensorSpec

_SUGGESTED_TYPES = (
    ("int4", "uint4"),
    ("int8", "uint8", "e4m3", "e5m2"),
    ("f16", "bf16", "int16"),
    ("f32", "int32"),
    ("f64", "int64"),
)
_RATIO_NAMES = {
    0.125: "an eighth of",
    0.25: "a quarter of",
    0.5: "half",
    2: "twice",
    4: "four times",
}


def buffer_bytes(spec: TensorSpec, align: int = 1) -> int:
    """Return the size of a tensor's buffer, with the padding of its strides or blocks."""
    return _count_bytes(_get_placement(spec).allocated_size, spec, align)


def read_raw(
    path: str | PathLike[str],
    specs: TensorSpec | Iterable[TensorSpec],
    samples: int | None = None,
    *,
    align: int = 1,
) -> dict[str, Array]:
    """Map a raw file, and return its tensors by name, in logical axis order.

    If ``samples`` is given, each tensor has a leading axis of that extent. Each tensor is padded to
    a multiple of ``align`` bytes. A tensor is a view of the file, or a ``LazyArray`` if strides
    cannot describe it.
    """
    specs, data = _validate_arguments(specs, samples, align), map_bytes(Path(path))
    with add_error_context(path):
        if data.size not in [(samples or 1) * size for size in _list_record_sizes(specs, align)]:
            raise JaxrefError(_format_size_mismatch(data.size, specs, samples, align))
        records = data.reshape(samples or 1, data.size // (samples or 1))
        return {
            spec.name: map_tensor(buffers, spec, samples is not None)
            for spec, buffers in _split_records(records, specs, align)
        }


def write_raw(
    path: str | PathLike[str],
    specs: TensorSpec | Iterable[TensorSpec],
    tensors: Mapping[str, Any],
    samples: int | None = None,
    *,
    align: int = 1,
) -> None:
    """Atomically write the file that ``read_raw`` reads. Padding bytes are zero.

    Values of another dtype are rounded to the spec's, using its quantization if it has one.
    """
    specs, path = _validate_arguments(specs, samples, align), Path(path)
    shape = (samples or 1, _list_record_sizes(specs, align)[0])
    with stage_file(path) as file:
        file.touch()
        records = np.zeros((shape[0], 0), np.uint8)
        if shape[1]:
            records = np.memmap(file, np.uint8, "w+", shape=shape)
            preallocate_file(file)
        for spec, buffers in _split_records(np.asarray(records), specs, align):
            _write_tensor(
                buffers, spec, _convert_to_spec(spec, tensors, samples), samples is not None
            )


def get_batch_spec(spec: TensorSpec, samples: int | None) -> TensorSpec:
    """Return the name, dtype, shape and quantization of a batch of ``samples`` tensors."""
    quantization = spec.quantization
    if quantization is not None and quantization.axis is not None and quantization.axis >= 0:
        quantization = replace(quantization, axis=quantization.axis + (samples is not None))
    shape = spec.shape if samples is None else (samples, *spec.shape)
    return TensorSpec(spec.name, shape, spec.dtype, quantization=quantization)


def _validate_arguments(
    specs: TensorSpec | Iterable[TensorSpec], samples: int | None, align: int
) -> list[TensorSpec]:
    if align < 1 or (samples is not None and samples < 1):
        raise JaxrefError(f"samples and align must be at least 1; got {samples} and {align}")
    return [specs] if isinstance(specs, TensorSpec) else list(specs)


def _get_placement(spec: TensorSpec) -> Placement:
    with add_error_context(f"tensor {spec.name!r}"):
        return get_placement(spec)


def _count_bytes(element_count: int, spec: TensorSpec, align: int) -> int:
    return -(-element_count * spec.bits // (8 * align)) * align


def _list_record_sizes(specs: Sequence[TensorSpec], align: int) -> list[int]:
    """Return a record's size and, for one tensor, also its size without the last row's padding."""
    sizes = [sum(buffer_bytes(spec, align) for spec in specs)]
    if len(specs) == 1:
        sizes.append(_count_bytes(_get_placement(specs[0]).span, specs[0], align))
    return sizes


def _split_records(
    records: np.ndarray, specs: Sequence[TensorSpec], align: int
) -> Iterator[tuple[TensorSpec, np.ndarray]]:
    """Yield each tensor with its bytes in every record."""
    starts = itertools.accumulate((buffer_bytes(spec, align) for spec in specs), initial=0)
    for spec, start in zip(specs, starts, strict=False):
        if spec.encoding is not None:
            raise JaxrefError(
                f"tensor {spec.name!r}: jaxref cannot decode the type {spec.encoding};"
                " specify a type with --dtype"
            )
        yield spec, records[:, start : start + _count_bytes(_get_placement(spec).span, spec, 1)]


def _get_strided_view(buffers: np.ndarray, spec: TensorSpec, is_batched: bool) -> np.ndarray | None:
    """Return the tensor as a view of its buffers, if strides can describe it."""
    strides = get_placement(spec).strides
    if strides is None or spec.bits < 8 or spec.dtype == bool:
        return None
    # as_strided supports only NumPy's built-in dtypes.
    words = buffers.view(f"u{spec.dtype.itemsize}")
    byte_strides = (words.strides[0], *(stride * words.itemsize for stride in strides))
    view = np.lib.stride_tricks.as_strided(words, (len(words), *spec.shape), byte_strides)
    return view.view(spec.dtype) if is_batched else view.view(spec.dtype)[0, ...]


def map_tensor(buffers: np.ndarray, spec: TensorSpec, is_batched: bool) -> Array:
    """Return the tensor in ``buffers``, which has one row of bytes per sample, without copying."""
    if (view := _get_strided_view(buffers, spec, is_batched)) is not None:
        return view
    placement = get_placement(spec)

    def read_elements(box: Box) -> np.ndarray:
        rows, offsets = (
            (box[0], placement.compute_offsets(box[1:]))
            if is_batched
            else (0, placement.compute_offsets(box))
        )
        if spec.bits < 8:
            return unpack_elements(buffers, rows, offsets, spec.dtype)
        if spec.dtype == bool:
            return np.asarray(buffers[rows, offsets] != 0)
        return np.asarray(buffers.view(spec.dtype)[rows, offsets])

    return LazyArray(
        (len(buffers), *spec.shape) if is_batched else spec.shape, spec.dtype, read_elements
    )


def _convert_to_spec(spec: TensorSpec, tensors: Mapping[str, Any], samples: int | None) -> Array:
    context, batch_spec = f"tensor {spec.name!r}", get_batch_spec(spec, samples)
    if spec.name not in tensors:
        raise JaxrefError(f"{context} is missing")
    values = as_array(tensors[spec.name], spec.name)
    if values.shape != batch_spec.shape:
        raise JaxrefError(
            f"{context}: has shape {list(values.shape)}, not {list(batch_spec.shape)}"
        )
    if get_placement(spec).overlaps:
        raise JaxrefError(f"{context}: its strides {spec.strides} overlap, so values would be lost")
    return convert_values(
        values, spec.dtype, batch_spec.quantization, allow_rounding=True, where=context
    )


def _write_tensor(buffers: np.ndarray, spec: TensorSpec, values: Array, is_batched: bool) -> None:
    view, placement = _get_strided_view(buffers, spec, is_batched), get_placement(spec)
    for box in split_into_boxes(values.shape):
        box_values = read_box(values, box)
        if view is not None:
            view[box] = box_values
            continue
        rows, offsets = (
            (box[0], placement.compute_offsets(box[1:]))
            if is_batched
            else (0, placement.compute_offsets(box))
        )
        if spec.bits < 8:
            pack_elements(buffers, rows, offsets, box_values)
        else:
            buffers.view(spec.dtype)[rows, offsets] = box_values


def _format_size_mismatch(
    size: int, specs: Sequence[TensorSpec], samples: int | None, align: int
) -> str:
    """Return a message with the actual and expected sizes, and the options that match ``size``."""
    sample_count, record_size = samples or 1, _list_record_sizes(specs, align)[0]
    tensors = ", ".join(f"{spec.name!r} ({spec})" for spec in specs[:4]) + ", ..." * (
        len(specs) > 4
    )
    samples_text = f"{samples:,} samples of " if samples else ""
    verb = "takes" if len(specs) == 1 and not samples_text else "take"
    text = f"has {size:,} bytes, but {samples_text}{tensors} {verb} {sample_count * record_size:,}"
    if not size or not record_size:
        return text

    def matches_size(candidates: Iterable[TensorSpec], align: int = align) -> bool:
        return size in [
            sample_count * candidate for candidate in _list_record_sizes(list(candidates), align)
        ]

    suggestions = [
        f"is it {' or '.join(names)} (--dtype)?"
        for names in _SUGGESTED_TYPES
        if matches_size(replace(spec, dtype=names[0]) for spec in specs)  # type: ignore[arg-type]
    ]
    if size == record_size and sample_count > 1:
        suggestions.append("is it one sample for the whole batch (--shared)?")
    elif size % record_size == 0:
        suggestions.append(
            f"is it {size // record_size:,} samples (--samples {size // record_size})?"
        )
    if len(specs) > 1:
        matching_names = [spec.name for spec in specs if matches_size([spec])]
        suggestions += [f"is it {name!r} alone ({name}=FILE)?" for name in matching_names[:2]]
    else:
        tags = [
            tag
            for tag in _generate_padded_tags(specs[0])
            if matches_size([replace(specs[0], strides=None, tag=tag)])
        ]
        suggestions += [f"is it padded to blocks, as in --layout {tag}?" for tag in tags[:1]]
    if not suggestions:
        alignments = [1 << power for power in range(2, 13) if matches_size(specs, 1 << power)]
        suggestions += [
            f"is each tensor padded (--align {candidate})?" for candidate in alignments[:1]
        ]
    ratio = _RATIO_NAMES.get(size / (sample_count * record_size))
    prefix = f"That is {ratio} the bytes" if ratio else "Options that match this size"
    return f"{text}. {prefix}: {' Or '.join(suggestions)}" if suggestions else text


def _generate_padded_tags(spec: TensorSpec) -> Iterator[str]:
    """Yield the tags with one blocked axis whose extent is not a multiple of the block size."""
    letters = string.ascii_lowercase[: spec.rank] if 1 < spec.rank < 24 else ""
    for axis, block in itertools.product(range(1, len(letters)), (16, 8, 4, 32, 64)):
        if spec.shape[axis] % block:
            yield f"{letters.replace(letters[axis], letters[axis].upper())}{block}{letters[axis]}"
