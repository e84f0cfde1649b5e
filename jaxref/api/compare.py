"""``compare``: comparing two tensors without a graph. This module does not import JAX."""

from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.api.files.storage import Storage
from jaxref.api.reporting.json_data import to_json_data
from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors import TensorSpec, as_dtype, is_float, read_raw
from jaxref.tensors.arrays import as_array
from jaxref.tensors.conversion import convert_values
from jaxref.tensors.files import from_storage
from jaxref.tensors.io import byte_order
from jaxref.tensors.io.archives import Archive, get_tensor
from jaxref.tensors.io.kinds import read_self_described
from jaxref.tensors.io.raw import get_batch_spec
from jaxref.tensors.lazy import Array, read_box, split_into_boxes
from jaxref.verify.comparison import ComparisonStatistics, Deviation, compare_arrays
from jaxref.verify.criteria import Exact, choose_criterion

COMPARISON_VERSION = 1
_ROLES = ("actual", "expected")


@dataclass(frozen=True, repr=False)
class Comparison(ComparisonStatistics):
    """Whether two tensors agree by ``rule``, and how they differ."""

    rule: str
    actual: TensorSpec
    expected: TensorSpec
    hint: str | None = None
    """A likely cause of the mismatches in the file encoding, such as the byte order."""
    is_all_nan: bool = False
    """Whether both tensors hold only NaN, so that no number was compared."""

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass. An inconclusive one is not."""
        return self.verdict == "pass"

    @property
    def verdict(self) -> str:
        """``"pass"``, ``"fail"``, or ``"inconclusive"`` if every element is NaN."""
        return "fail" if self.mismatches else "inconclusive" if self.is_all_nan else "pass"

    def to_json(self) -> dict[str, Any]:
        """Return the comparison as JSON data."""
        types = {role: str(getattr(self, role)) for role in _ROLES}
        return to_json_data(
            {"version": COMPARISON_VERSION, "verdict": self.verdict, **asdict(self), **types}
        )

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        rows = {
            "first mismatch": self.first_mismatch,
            "worst absolute": self.absolute,
            "worst relative": self.relative,
            "worst percent": self.percent,
            "worst ULP": self.ulp,
        }
        lines = [
            f"{self.verdict.upper()}: {self.actual} against {self.expected}, rule: {self.rule}",
            f"mismatches      {self.mismatches:,} of {self.elements:,}",
            *(f"{label:15} {self._format_deviation(row)}" for label, row in rows.items() if row),
            f"bias {self.bias:.3g}, SQNR {self.sqnr:.1f} dB, cosine {self.cosine:.9g}",
        ]
        if self.is_all_nan:
            lines.append("Every element is NaN in both tensors, so no number was compared.")
        elif self.not_finite:
            lines.append(
                f"NaN or infinite in either tensor: {self.not_finite:,} of {self.elements:,}"
            )
        return "\n".join([*lines, f"{self.hint}."] if self.hint else lines)

    def _format_deviation(self, row: Deviation) -> str:
        has_float64 = np.float64 in (self.actual.dtype, self.expected.dtype)
        actual, expected = (
            f"{x:.9g}" if isinstance(x, float) and not has_float64 else x
            for x in (row.actual, row.expected)
        )
        return f"{row.value:<10.4g} at {list(row.index)}: actual {actual}, expected {expected}"


def compare(
    actual: Any,
    expected: Any,
    *,
    exact: bool = False,
    ulp: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tolerance: float | None = None,
    storage: Storage | None = None,
    tensor: str | None = None,
) -> Comparison:
    """Compare two arrays or tensor files of one shape: exactly, unless a criterion is given.

    ``tolerance`` is DPDK's, in percent. ``tensor`` names one in an archive or a descriptor.
    ``storage`` describes raw files, under the names "actual" and "expected"; by default a raw file
    has the other tensor's type and shape.

    >>> result = compare(np.float32([1, 2.5]), np.float32([1, 2]), rtol=0.1)
    >>> result.passed, result.mismatches, result.percent.value, result.percent.index
    (False, 1, 25.0, (1,))
    """
    tolerances = {"ulp": ulp, "rtol": rtol, "atol": atol, "tolerance": tolerance}
    rule = choose_criterion(exact=exact, rounds_reference=False, **tolerances) or Exact()
    storage, sources = storage or Storage(), dict(zip(_ROLES, (actual, expected), strict=True))
    archives = {role: _read_archive(value, role) for role, value in sources.items()}
    _reject_unused_options(list(archives.values()), storage, tensor)
    arrays = {
        role: None
        if tensors is None
        else _select_array(tensors, sources[role], role, storage, tensor)
        for role, tensors in archives.items()
    }
    other = next((array for array in arrays.values() if array is not None), None)
    actual, expected = (
        _read_raw_tensor(Path(sources[role]), role, storage, tensor, other)
        if array is None
        else array
        for role, array in arrays.items()
    )
    storage.reject_unused()
    if actual.shape != expected.shape:
        raise JaxrefError(
            f"actual has shape {list(actual.shape)}, but expected has {list(expected.shape)}"
        )
    if not actual.size:
        raise JaxrefError(
            f"the tensors have shape {list(actual.shape)}: there is nothing to compare"
        )
    statistics = compare_arrays(actual, expected, rule)
    return Comparison(
        **vars(statistics),
        hint=_find_byte_order_hint(actual, expected, statistics),
        is_all_nan=statistics.not_finite == actual.size
        and all(map(_is_all_nan, (actual, expected))),
        rule=str(rule),
        actual=TensorSpec("actual", actual.shape, actual.dtype),
        expected=TensorSpec("expected", expected.shape, expected.dtype),
    )


def _is_all_nan(array: Array) -> bool:
    return all(np.isnan(read_box(array, box)).all() for box in split_into_boxes(array.shape))


def _find_byte_order_hint(
    actual: Array, expected: Array, statistics: ComparisonStatistics
) -> str | None:
    if not statistics.mismatches:
        return None
    rows = statistics.first_mismatch, statistics.absolute, statistics.relative
    left, right = (np.stack([x[row.index] for row in rows if row]) for x in (actual, expected))
    if byte_order.matches_when_swapped(left, right) or byte_order.matches_when_swapped(right, left):
        return byte_order.format_hint("one of the two tensors")
    return None


def _read_archive(value: Any, role: str) -> Archive | None:
    """Return a self-describing file's tensors, an array under the key "", or None for raw data."""
    if isinstance(value, str | PathLike):
        return read_self_described(Path(value))
    return {"": as_array(value, role)}


def _reject_unused_options(
    archives: list[Archive | None], storage: Storage, tensor: str | None
) -> None:
    if storage.samples is not None and None not in archives:
        raise JaxrefError("--samples applies to no tensor in a raw file")
    has_archive = any(tensors is not None and "" not in tensors for tensors in archives)
    if tensor is not None and not has_archive and storage.descriptor is None:
        raise JaxrefError(
            f"--tensor {tensor} has no effect: neither argument is an .npz or .safetensors"
            " file, and there is no --spec"
        )


def _select_array(
    tensors: Archive, source: Any, role: str, storage: Storage, tensor: str | None
) -> Array:
    with add_error_context(source if isinstance(source, str | PathLike) else role):
        array = get_tensor(tensors, "" if "" in tensors else _select_name(list(tensors), tensor))
        if array.dtype.type is np.void:
            if (dtype := storage.get_override("dtype", role)) is None:
                raise JaxrefError(
                    "has an element type that NumPy lacks; specify it, for example --dtype bf16"
                )
            array = from_storage(array, as_dtype(dtype))
        as_dtype(array.dtype)
    return array


def _select_name(names: list[str], tensor: str | None) -> str:
    if tensor in names or (tensor is None and len(names) == 1):
        return names[0] if tensor is None else tensor
    listing = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
    raise JaxrefError(f"select one of its {len(names)} tensors with --tensor: {listing}")


def _read_raw_tensor(
    path: Path, role: str, storage: Storage, tensor: str | None, other: Array | None
) -> Array:
    """Read a raw file. Integers with a specified scale are dequantized to float32."""
    samples = storage.get_sample_count([TensorSpec(role, (), np.dtype(bool))])
    if storage.descriptor is not None:
        specs = {spec.name: spec for spec in storage.descriptor.tensors}
        with add_error_context("the descriptor"):
            logical = specs[_select_name(list(specs), tensor)]
    elif other is not None:
        logical = TensorSpec(role, other.shape[samples is not None :], other.dtype)
    else:
        shape, dtype = storage.get_override("shape", role), storage.get_override("dtype", role)
        if shape is None or dtype is None:
            raise JaxrefError(f"{path}: a raw file needs --dtype and --shape, or --spec")
        logical = TensorSpec(role, shape, dtype)
    # A descriptor's quantization applies to both tensors, so quantized values are compared.
    logical = replace(logical, name=role, quantization=None)
    overrides_only = replace(storage, descriptor=None)
    spec = overrides_only.get_stored_spec(logical)
    if not is_float(spec.dtype):
        spec = overrides_only.get_stored_spec(logical, with_quantization=True)
    elif spec.quantization is not None:
        raise JaxrefError(f"{path}: holds {spec.type_name}, but a scale applies only to integers")
    values = read_raw(path, spec, samples, align=storage.alignment)[role]
    if spec.quantization is None:
        return values
    return convert_values(
        values, as_dtype("f32"), get_batch_spec(spec, samples).quantization, where=str(path)
    )
