"""Matching the user's arrays to a graph's tensors, and splitting a batch into chunks."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.ops.core.settings import isolate_settings
from jaxref.runtime.devices import DeviceArray
from jaxref.tensors import TensorSpec, is_float
from jaxref.tensors.arrays import as_array
from jaxref.tensors.conversion import convert_values
from jaxref.tensors.files import from_storage

# NumPy's defaults, which users get without choosing them. Any other type is likely a wrong tensor.
_DEFAULT_TYPES = ("float64", "int64")


@dataclass(frozen=True)
class Batch:
    """Arrays by tensor name. Those in ``stacked`` have a leading axis of ``samples``."""

    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    stacked: frozenset[str] = frozenset()
    samples: int | None = None
    """None when nothing is stacked."""
    first_sample: int = field(default=0, kw_only=True)
    """For a part of a stream of batches, the index of its first sample there. Messages add it."""

    def __len__(self) -> int:
        return self.samples or 1

    def format_sample_prefix(self, index: int) -> str:
        """Return "in sample N, " for a message, or an empty string if there is only one sample."""
        return f"in sample {self.first_sample + index}, " * (self.first_sample + len(self) > 1)

    def get_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return samples ``start:stop`` of a tensor, with a leading axis even if it is shared."""
        array = self.arrays[name]
        rows = array[start:stop] if name in self.stacked else array[None]
        return np.asarray(rows, rows.dtype.newbyteorder("="))

    def get_device_rows(self, name: str, start: int, stop: int) -> Any:
        """Return ``get_rows``, but leave a tensor that is on an accelerator there."""
        array = self.arrays[name]
        if not isinstance(array, DeviceArray):
            return self.get_rows(name, start, stop)
        with isolate_settings():
            return array.values[start:stop] if name in self.stacked else array.values[None]

    def get_first(self, name: str) -> Any:
        """Return a tensor's first sample, on the host or on the accelerator that holds it."""
        array = self.arrays[name]
        if isinstance(array, DeviceArray) and name not in self.stacked:
            return array.values
        with isolate_settings() if isinstance(array, DeviceArray) else nullcontext():
            return self.get_device_rows(name, 0, 1)[0, ...]

    def get_sample(self, index: int) -> "Batch":
        """Return one sample, with nothing stacked."""
        return Batch({name: self.get_rows(name, index, index + 1)[0, ...] for name in self.arrays})

    def get_stacked_sample(self, index: int) -> "Batch":
        """Return one sample, stacked as this batch is, so that the same program runs it."""
        stacked = {name: self.get_rows(name, index, index + 1) for name in self.stacked}
        return Batch({**self.arrays, **stacked}, self.stacked, self.samples and 1)

    def select_arrays(self, keys: Iterable[str]) -> "Batch":
        """Return the batch of only the arrays ``keys``."""
        arrays = {key: self.arrays[key] for key in keys}
        stacked = self.stacked.intersection(arrays)
        return Batch(arrays, stacked, self.samples if stacked else None)

    def add_tensors(
        self, specs: Iterable[TensorSpec], values: Mapping[str, Any], role: str
    ) -> "Batch":
        """Add the array in ``values`` for each of ``specs``. A wrong shape or type is an error."""
        arrays, stacked, samples = dict(self.arrays), set(self.stacked), self.samples
        for spec in specs:
            if spec.name not in values:
                raise JaxrefError(f"{role} {spec.name!r} ({spec}) is missing")
            array = _convert_to_array(spec, values[spec.name])
            with add_error_context(f"{role} {spec.name!r}"):
                array = from_storage(array, spec.dtype)
                _validate_type(spec, array)
                sample_count = _count_samples(spec, array)
                if sample_count is not None and samples not in (None, sample_count):
                    raise JaxrefError(
                        f"has {sample_count} samples, but {min(stacked)!r} has {samples}"
                    )
            array = _convert_exactly(spec, array, role)
            # A batch in a raw file is decoded chunk by chunk; one sample is needed whole.
            is_whole = sample_count is None and not isinstance(array, DeviceArray)
            arrays[spec.name] = np.asarray(array) if is_whole else array
            if sample_count is not None:
                stacked.add(spec.name)
                samples = sample_count
        return Batch(arrays, frozenset(stacked), samples)


def convert_input(spec: TensorSpec, value: Any) -> np.ndarray:
    """Return an input in the type of ``spec``, under the rules of ``Batch.add_tensors``."""
    array = np.asarray(_convert_to_array(spec, value))
    with add_error_context(f"input {spec.name!r}"):
        _validate_type(spec, array)
    return np.asarray(_convert_exactly(spec, array, "input"))


def _convert_to_array(spec: TensorSpec, value: Any) -> np.ndarray:
    """Return ``value`` as an array. Python numbers and lists get ``spec.dtype`` if exact."""
    array = as_array(value, spec.name)
    if hasattr(value, "dtype") or not isinstance(value, list | tuple | int | float):
        return array
    if any(hasattr(item, "dtype") for item in (value if isinstance(value, list | tuple) else ())):
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
    return converted if is_float(spec.dtype) or (converted == array).all() else array


def _validate_type(spec: TensorSpec, array: np.ndarray) -> None:
    if array.dtype != spec.dtype and array.dtype.name not in (spec.dtype.name, *_DEFAULT_TYPES):
        advice = _format_conversion_advice(spec)
        raise JaxrefError(f"has type {array.dtype.name}, but the model has {spec}{advice}")


def _convert_exactly(spec: TensorSpec, array: np.ndarray, role: str) -> np.ndarray:
    """Return ``array`` in the type of ``spec``. A value that would change is an error."""
    if array.dtype.newbyteorder("=") == spec.dtype:
        return array
    context = f"{role} {spec.name!r}: has type {array.dtype.name}, but the model has {spec}"
    result: Any = convert_values(
        array, spec.dtype, where=context, advice=_format_conversion_advice(spec)
    )
    # A mapped file is converted chunk by chunk. The caller may change any other array later.
    return np.asarray(result) if isinstance(array, np.ndarray) and array.flags.writeable else result


def _format_conversion_advice(spec: TensorSpec) -> str:
    module = "np" if spec.dtype.type.__module__ == "numpy" else "ml_dtypes"
    return (
        ". Save it in the model's type; if a plain cast gives the values that the device had,"
        f" convert it with array.astype({module}.{spec.dtype.name})"
    )


def _count_samples(spec: TensorSpec, array: np.ndarray) -> int | None:
    if array.shape == spec.shape:
        return None
    if array.ndim == spec.rank + 1 and array.shape[1:] == spec.shape:
        if not array.shape[0]:
            raise JaxrefError("is a batch of no samples")
        return array.shape[0]
    batch = ", ".join(["samples", *map(str, spec.shape)])
    hint = ""
    if sorted(spec.shape) in (sorted(array.shape), sorted(array.shape[1:])):
        hint = ". The extents are the same in another order: is the layout different?"
    raise JaxrefError(
        f"has shape {list(array.shape)}, but the model has {list(spec.shape)}, or [{batch}] for a"
        f" batch{hint}"
    )
