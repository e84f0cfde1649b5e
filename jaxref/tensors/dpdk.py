"""DPDK's mldev library: ``rte_ml_io_info``, and its conversions to and from float32."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.conversion import compute_difference, round_to_nearest, saturate_to_integer
from jaxref.tensors.dtypes import DTypeLike, as_dtype, is_float, limits
from jaxref.tensors.io.descriptors import get_type_fields
from jaxref.tensors.spec import Quantization, TensorSpec

Release = tuple[int, int]
"""A DPDK release, such as ``(23, 11)``."""

CURRENT_RELEASE: Release = (24, 11)
"""The release that introduced the current types, descriptor and conversions."""

_INTEGER_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_FLOAT_TYPES = ("fp8", "float16", "float32", "bfloat16")
_MAX_NAME_BYTES = 127


def get_io_types(release: Release = CURRENT_RELEASE) -> dict[int, str]:
    """Return the values of ``rte_ml_io_type``, with their type names.

    Release 24.03 inserted the 64-bit types before the floats, which renumbered the floats.
    """
    types_64_bit = ("int64", "uint64") if release >= (24, 3) else ()
    return dict(enumerate((*_INTEGER_TYPES, *types_64_bit, *_FLOAT_TYPES), 1))


def to_io_info(spec: TensorSpec, release: Release = CURRENT_RELEASE) -> dict[str, Any]:
    """Return the fields of a tensor's ``rte_ml_io_info``, which describes a dense buffer.

    >>> to_io_info(TensorSpec("y", (2, 5), "f16"), (23, 11))
    {'name': 'y', 'nb_dims': 2, 'shape': [2, 5], 'type': 8, 'nb_elements': 10, 'size': 20}
    """
    with add_error_context(f"tensor {spec.name!r}"):
        type_codes = {name: code for code, name in get_io_types(release).items()}
        # DPDK has a single fp8 type, whose encoding is unspecified.
        name = "fp8" if spec.type_name.startswith("float8") else spec.type_name
        if name not in type_codes:
            raise JaxrefError(f"DPDK {release[0]}.{release[1]:02} has no type {name}")
        if len(spec.name.encode()) > _MAX_NAME_BYTES or max(spec.shape, default=0) >= 1 << 32:
            raise JaxrefError(
                f"the name must have at most {_MAX_NAME_BYTES} bytes, and each extent of shape"
                f" {list(spec.shape)} must be below 2**32"
            )
        info = {
            "name": spec.name,
            "nb_dims": spec.rank,
            "shape": list(spec.shape),
            "type": type_codes[name],
            "nb_elements": spec.size,
            "size": spec.nbytes,
        }
        if release < CURRENT_RELEASE:
            return info
        scale, zero_point = get_per_tensor_parameters(spec.quantization or Quantization(1.0))
        return info | {"scale": scale, "zero_point": zero_point}


def from_io_info(
    info: Mapping[str, Any],
    direction: Literal["input", "output"] | None = None,
    release: Release = CURRENT_RELEASE,
) -> TensorSpec:
    """Return the spec that an ``rte_ml_io_info`` describes, or raise if its fields conflict."""
    with add_error_context(f"rte_ml_io_info {info.get('name')!r}"):
        if missing := [field for field in ("name", "shape", "type") if field not in info]:
            raise JaxrefError(f"the field {missing[0]!r} is missing")
        if (name := get_io_types(release).get(info["type"])) is None:
            raise JaxrefError(f"type {info['type']!r} is unknown")
        quantization = None
        if info.get("scale") and name not in _FLOAT_TYPES:
            quantization = Quantization(info["scale"], info.get("zero_point", 0))
        fields = {**get_type_fields(name), "quantization": quantization, "direction": direction}
        spec = TensorSpec(info["name"], info["shape"], **fields)
        for field, value in {
            "nb_dims": spec.rank,
            "nb_elements": spec.size,
            "size": spec.nbytes,
        }.items():
            if info.get(field, value) != value:
                hint = ". Is it from another release?" * (field == "size")
                raise JaxrefError(f"{field} is {info[field]}, but {spec} has {value}{hint}")
        return spec


def get_per_tensor_parameters(quantization: Quantization) -> tuple[float, int]:
    """Return the per-tensor scale and zero point. DPDK has no per-axis quantization."""
    if np.size(quantization.scale) != 1 or np.size(quantization.zero_point) != 1:
        raise JaxrefError("DPDK supports only a per-tensor scale and zero point")
    scale, zero_point = Quantization(
        quantization.scale, quantization.zero_point
    ).get_broadcast_parameters(())
    return float(scale), int(zero_point)


def from_float32(
    values: Any,
    dtype: DTypeLike,
    scale: float = 1.0,
    zero_point: int = 0,
    *,
    release: Release = CURRENT_RELEASE,
    neon: bool = False,
) -> np.ndarray:
    """Convert as ``rte_ml_io_float32_to_*`` does: ``clamp(round(x / scale) + zero_point)``.

    Ties round away from zero. Before 24.11, ``x`` is multiplied by ``scale``. With ``neon``, the
    zero point is added before rounding, and int8 and int16 saturate at their minimum plus 1.
    Overflow saturates, although it is undefined in the scalar code. Conversions to a float type
    round ties to even.

    >>> from_float32([0.25, -0.25, 99], "int8", 0.5, 10)
    array([ 11,   9, 127], dtype=int8)
    """
    dtype, real_values = (
        _validate_conversion(dtype, scale, zero_point, release),
        np.asarray(values, np.float32),
    )
    if is_float(dtype):
        return round_to_nearest(real_values, dtype)
    if np.isnan(real_values).any():
        raise JaxrefError(f"DPDK does not define the conversion of NaN to {dtype.name}")
    with np.errstate(all="ignore"):
        scaled = (
            real_values / np.float32(scale)
            if release >= CURRENT_RELEASE
            else real_values * np.float32(scale)
        )
    if not neon or release < CURRENT_RELEASE:
        return saturate_to_integer(_round_half_away(scaled) + zero_point, dtype)
    quantized = saturate_to_integer(_round_half_away(scaled + np.float32(zero_point)), dtype)
    return np.maximum(quantized, -limits(dtype)[1]) if dtype in (np.int8, np.int16) else quantized


def to_float32(
    values: Any,
    scale: float = 1.0,
    zero_point: int = 0,
    *,
    release: Release = CURRENT_RELEASE,
    neon: bool = False,
) -> np.ndarray:
    """Convert as ``rte_ml_io_*_to_float32`` does: ``scale * (q - zero_point)``, in float32.

    With ``neon``, ``q`` and ``zero_point`` are rounded to float32 before the subtraction. Floats
    are widened exactly.

    >>> to_float32(np.array([11, 9], "int8"), 0.5, 10)
    array([ 0.5, -0.5], dtype=float32)
    """
    quantized = np.asarray(values)
    if is_float(_validate_conversion(quantized.dtype, scale, zero_point, release)):
        return quantized.astype(np.float32)
    if neon:
        return np.float32(scale) * (quantized.astype(np.float32) - np.float32(zero_point))
    return np.float32(scale) * compute_difference(quantized, np.asarray(zero_point)).astype(
        np.float32
    )


def _validate_conversion(
    dtype: DTypeLike, scale: float, zero_point: int, release: Release
) -> np.dtype:
    dtype = as_dtype(dtype)
    if dtype.name not in get_io_types(release).values():
        raise JaxrefError(f"DPDK has no conversion between float32 and {dtype.name}")
    if get_per_tensor_parameters(Quantization(scale, zero_point)) != (1, 0) and is_float(dtype):
        raise JaxrefError(f"DPDK converts {dtype.name} with no scale and no zero point")
    if zero_point and release < CURRENT_RELEASE:
        raise JaxrefError("before 24.11, DPDK's conversions have no zero point")
    return dtype


def _round_half_away(scaled: np.ndarray) -> np.ndarray:
    # In float64, adding 0.5 to a float32 value never rounds across an integer.
    return np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled))
