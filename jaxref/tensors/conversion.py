"""Rounding in NumPy, and conversion between a file's element type and a model's."""

import numpy as np

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors.dtypes import get_element_type, is_float, limits
from jaxref.tensors.lazy import Array, Box, LazyArray, read_box, split_into_boxes
from jaxref.tensors.spec import Quantization


def get_ulp(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the ULP of ``dtype`` at each of ``values``. For integer types it is 1.

    >>> get_ulp(np.array([0.0, 1.0, -3.0]), np.dtype("float16")).tolist() == [2**-24, 2**-10, 2**-9]
    True
    """
    widened = np.asarray(values, np.float64)
    return _compute_binade(widened, dtype, np.empty_like(widened)) * get_element_type(dtype).epsilon


def divide_by_ulp(
    magnitudes: np.ndarray, values: np.ndarray, dtype: np.dtype, out: np.ndarray
) -> np.ndarray:
    """Write ``magnitudes / get_ulp(values, dtype)`` to ``out``.

    The three arrays must all be float32, or all float64.
    """
    return np.multiply(
        np.divide(magnitudes, _compute_binade(values, dtype, out), out),
        1 / get_element_type(dtype).epsilon,
        out,
    )


def _compute_binade(values: np.ndarray, dtype: np.dtype, out: np.ndarray) -> np.ndarray:
    """Write ``2 ** floor(log2(abs(values)))``, clamped to ``dtype``'s normal range, to ``out``."""
    bits_dtype = f"i{out.itemsize}"
    # The bit pattern of infinity is the mask of the exponent field.
    np.bitwise_and(
        values.view(bits_dtype), np.array(np.inf, out.dtype).view(bits_dtype), out.view(bits_dtype)
    )
    record = get_element_type(dtype)
    return out.clip(record.smallest_normal, 2.0**record.max_exponent, out)


def round_to_nearest(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to the float type ``dtype``, ties to even. ``astype`` rounds twice for bf16 and fp8."""
    with np.errstate(all="ignore"):
        widened = np.asarray(values, np.float64)
        ulp = get_ulp(widened, dtype)
        return np.asarray(np.rint(widened / ulp) * ulp).astype(dtype)


def compare_equal_or_nan(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a mask of the elements that are equal, or both NaN."""
    return (a == b) | ((a != a) & (b != b))


def are_bitwise_equal(a: Array, b: Array) -> bool:
    """Return whether ``a`` and ``b`` have the same shape, dtype and bits, reading box by box."""
    return (a.shape, a.dtype.name) == (b.shape, b.dtype.name) and all(
        read_box(a, box).tobytes() == read_box(b, box).tobytes()
        for box in split_into_boxes(a.shape)
    )


def compute_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``a - b`` in float64, without first rounding 64-bit integer operands."""
    if not (is_64_bit_integer(a) or is_64_bit_integer(b)):
        return a.astype(np.float64, copy=False) - b.astype(np.float64, copy=False)
    low_a, low_b = (x & 0xFFFF if is_64_bit_integer(x) else np.zeros((), x.dtype) for x in (a, b))
    high_a, high_b = (x >> 16 << 16 if is_64_bit_integer(x) else x for x in (a, b))
    high = high_a.astype(np.float64) - high_b.astype(np.float64)
    return high + (low_a.astype(np.float64) - low_b.astype(np.float64))


def is_64_bit_integer(values: np.ndarray) -> bool:
    """Return whether ``values`` are int64 or uint64, the types that float64 cannot represent."""
    return values.dtype.kind in "iu" and values.dtype.itemsize == 8


def convert_values(
    array: Array,
    dtype: np.dtype,
    quantization: Quantization | None = None,
    *,
    allow_rounding: bool = False,
    where: str = "the array",
    advice: str = "",
) -> Array:
    """Return ``array`` as ``dtype``, converted lazily.

    Between a float type and an integer type, ``quantization`` quantizes or dequantizes. A value
    that is not representable in ``dtype`` is an error, unless ``allow_rounding`` is set: values are
    then rounded to nearest, ties to even, and quantized values saturate. ``where`` is the prefix of
    the error message, and ``advice`` its suffix.
    """
    if array.dtype == dtype:
        return array
    parameters = None
    if quantization is not None and is_float(array.dtype) != is_float(dtype):
        with add_error_context(where):
            parameters = [
                np.broadcast_to(x, array.shape)
                for x in quantization.get_broadcast_parameters(array.shape)
            ]

    def read_converted_box(box: Box) -> np.ndarray:
        values = read_box(array, box)
        with np.errstate(all="ignore"):
            if parameters is None:
                result, is_valid = _cast_values(values, dtype, allow_rounding)
            elif is_float(dtype):
                return round_to_nearest(
                    compute_difference(values, parameters[1][box])
                    * _round_to_float32(parameters[0][box]),
                    dtype,
                )
            else:
                result, is_valid = _quantize_values(
                    values, dtype, parameters[0][box], parameters[1][box], allow_rounding
                )
        if not is_valid.all():
            box_index = np.unravel_index(is_valid.argmin(), is_valid.shape)
            index = [
                axis_slice.start + int(offset)
                for axis_slice, offset in zip(box, box_index, strict=True)
            ]
            quantization_text = "" if parameters is None else f" with {quantization}"
            may_need_scale = parameters is None and is_float(array.dtype) and not is_float(dtype)
            raise JaxrefError(
                f"{where}: {values[box_index]} at {index} is not representable in"
                f" {dtype.name}{quantization_text}"
                + (advice or "; is a scale missing?" * may_need_scale)
            )
        return result

    return LazyArray(array.shape, dtype, read_converted_box)


def _round_to_float32(scale: np.ndarray) -> np.ndarray:
    """Round ``scale`` as devices store it: 0.1 denotes the float32 nearest to 0.1."""
    return np.asarray(scale, np.float32)


def _cast_values(
    values: np.ndarray, dtype: np.dtype, allow_rounding: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``values`` as ``dtype``, and a mask of the elements whose conversion is valid."""
    # ml_dtypes has no direct casts between its own types.
    widened = values if values.dtype.kind in "iu" else values.astype(np.float64)
    result = round_to_nearest(widened, dtype) if is_float(dtype) else widened.astype(dtype)
    is_valid = (compute_difference(result, widened) == 0) | (allow_rounding and is_float(dtype))
    if is_float(dtype) and is_float(values.dtype):
        is_valid |= compare_equal_or_nan(result.astype(np.float64), widened)
        if not get_element_type(dtype).has_nan:
            is_valid &= ~np.isnan(widened)
    return result, np.asarray(is_valid)


def _quantize_values(
    values: np.ndarray,
    dtype: np.dtype,
    scale: np.ndarray,
    zero_point: np.ndarray,
    allow_rounding: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest quantized values, and a mask of the elements whose conversion is valid."""
    real_values, scale = values.astype(np.float64), _round_to_float32(scale)
    quantized = saturate_to_integer(np.rint(real_values / scale) + zero_point, dtype)
    # The device rounded each product to the file's type, and its scale may differ in the last bit.
    tolerance = get_ulp(real_values, values.dtype) + np.abs(real_values) * 2.0**-22
    is_representable = np.isfinite(real_values) & (
        np.abs(compute_difference(quantized, zero_point) * scale - real_values) <= tolerance
    )
    return quantized, np.asarray(~np.isnan(real_values) if allow_rounding else is_representable)


def saturate_to_integer(integral_values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Clamp integral floats to the range of the integer type ``dtype``. NaN becomes 0."""
    low, high = limits(dtype)
    integral_values = np.nan_to_num(np.asarray(integral_values, np.float64))
    # float64 rounds the highest 64-bit integers up, to a value outside the range of dtype.
    is_at_maximum = integral_values >= high
    return np.where(
        is_at_maximum,
        np.array(high, dtype),
        np.where(is_at_maximum, 0, integral_values).clip(low).astype(dtype),
    )
