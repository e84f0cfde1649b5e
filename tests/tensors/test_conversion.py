import numpy as np
import pytest

from jaxref.errors import JaxrefError
from jaxref.tensors import Quantization, as_dtype
from jaxref.tensors.conversion import compute_difference, convert_values, get_ulp, round_to_nearest


@pytest.mark.parametrize("dtype", [as_dtype(x) for x in ("f16", "bf16", "e4m3", "e5m2")], ids=str)
def test_rounding_is_correct_at_and_adjacent_to_every_midpoint(dtype):
    bit_patterns = np.arange(1 << 8 * dtype.itemsize - 1).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        representable = bit_patterns.view(dtype).astype("f8")
    representable = representable[np.isfinite(representable)]
    midpoints, low, high = (
        (representable[:-1] + representable[1:]) / 2,
        representable[:-1],
        representable[1:],
    )
    even = np.where(np.arange(midpoints.size) % 2, high, low)
    for values, expected in [
        (midpoints, even),
        (np.nextafter(midpoints, 0), low),
        (np.nextafter(midpoints, np.inf), high),
    ]:
        np.testing.assert_array_equal(round_to_nearest(-values, dtype).astype("f8"), -expected)
    np.testing.assert_array_equal(get_ulp(low, dtype), high - low)


def test_difference_of_64_bit_integers_matches_python_integers():
    a, b = np.int64([2**62 + 1, -(2**63), 5]), np.uint64([2**62 + 100, 2**64 - 1, 5])
    assert compute_difference(a, b).tolist() == [
        float(int(x) - int(y)) for x, y in zip(a, b, strict=True)
    ]
    assert compute_difference(np.int64([2**53 + 1]), np.float64([2**53])).tolist() == [1]


@pytest.mark.parametrize(
    ("values", "dtype", "quantization"),
    [
        (np.float32([1, 1.5]), "i8", None),
        (np.float32([1, np.nan]), "i8", None),
        (np.int32([1, 128]), "i8", None),
        (np.int8([1, -1]), "u64", None),
        (np.int8([1, 8]), "i4", None),
        (np.uint8([1, 2]), "bool", None),
        (np.float32([1, 1.0001]), "bf16", None),
        (np.float32([1, 1e9]), "f16", None),
        (np.float32([1, 1.1]), "i8", Quantization(0.5)),
        (np.float32([1, 64]), "i8", Quantization(0.5)),
        (np.float32([1, np.nan]), "i8", Quantization(0.5)),
        (np.float32([1, np.inf]), "i8", Quantization(0.5)),
    ],
)
def test_an_unrepresentable_value_is_rejected(values, dtype, quantization):
    with pytest.raises(JaxrefError, match=r"at \[1\] is not representable in"):
        np.asarray(convert_values(values, as_dtype(dtype), quantization))


def test_per_axis_quantization_round_trips():
    quantized, scale = (
        np.arange(-128, 128).astype("i1").reshape(2, 128),
        np.float32([[0.1], [3e-4]]),
    )
    quantization = Quantization((0.1, 3e-4), (-128, 7), axis=0)
    real_values = convert_values(quantized, as_dtype("f32"), quantization)
    np.testing.assert_array_equal(real_values, scale * (quantized - np.float32([[-128], [7]])))
    np.testing.assert_array_equal(
        convert_values(real_values, quantized.dtype, quantization), quantized
    )


def test_allow_rounding_rounds_ties_to_even_and_saturates():
    real_values = np.float32([0.25, 0.75, -99, np.inf])
    quantized = convert_values(
        real_values, as_dtype("i4"), Quantization(0.5, 1), allow_rounding=True
    )
    assert quantized.astype(int).tolist() == [1, 3, -8, 7]
