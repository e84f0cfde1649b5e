import math
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxref import JaxrefError, ops

HALF = Fraction(1, 2)
RULES = {
    "half_even": round,
    "half_up": lambda x: math.floor(x + HALF),
    "half_down": lambda x: math.ceil(x - HALF),
    "half_away": lambda x: math.floor(abs(x) + HALF) * (1 if x > 0 else -1),
    "toward_zero": math.trunc,
    "down": math.floor,
    "up": math.ceil,
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rounding_rule_is_that_of_exact_fractions(rule):
    integers = np.arange(-2100, 2100, dtype=np.int32)
    expected = np.clip([RULES[rule](Fraction(x, 8)) + 3 for x in integers.tolist()], -128, 127)
    quantized = ops.quantize(integers.astype(np.float32) * 7, 56.0, 3, dtype="int8", rounding=rule)
    np.testing.assert_array_equal(quantized, expected)
    np.testing.assert_array_equal(
        ops.rescale(integers, 1 << 30, 33, 0, 3, dtype="int8", rounding=rule), expected
    )
    quantized_rows = np.zeros((len(integers), 8, 1), np.int16)
    quantized_rows[:, 0, 0] = integers
    np.testing.assert_array_equal(
        np.clip(ops.avg_pool(quantized_rows, 0, 3, rounding=rule).ravel(), -128, 127), expected
    )


def test_a_value_just_under_a_half_is_no_tie():
    x = np.float32([0.49999997, -0.49999997])
    for rule in ("half_up", "half_down", "half_away"):
        assert ops.quantize(x, 1.0, dtype="int8", rounding=rule).tolist() == [0, 0]


@pytest.mark.parametrize("double", [False, True])
def test_rescale_follows_the_tosa_formula_per_channel(rng, double):
    x = rng.integers(-(2**31), 2**31, (50, 100)) >> rng.integers(0, 24, (50, 100))
    multiplier, shift = rng.integers(2**30, 2**31, 100), rng.integers(28, 50, 100)

    def apply_scale(value, m, s):
        rounding_offset = (2**30 if value >= 0 else -(2**30)) * (double and s > 31)
        return min(max(((value * m + 2 ** (s - 1) + rounding_offset) >> s) - 5, -32768), 32767)

    expected = [
        list(map(apply_scale, row, multiplier.tolist(), shift.tolist())) for row in x.tolist()
    ]
    operands = multiplier.astype("int32"), shift.astype("int8"), 0, -5
    rescale = jax.jit(
        lambda x: ops.rescale(
            x, *operands, dtype="int16", rounding="double" if double else "single"
        )
    )
    assert jax.vmap(rescale)(x.astype("int32")).tolist() == expected


def test_tosa_average_multiplies_by_a_reciprocal():
    x = np.int8([[-1, 0], [1, 0], [-3, 0]])[..., None]
    assert ops.avg_pool(x, rounding="reciprocal").ravel().tolist() == [-1, 1, -2]


def test_padding_of_an_integer_average_counts_as_the_zero_point():
    x = np.int8([30, 60]).reshape(1, 2, 1)
    y = ops.avg_pool(x, 10, kernel=2, strides=1, padding=1, divisor="padded")
    assert y.ravel().tolist() == [20, 45, 35]


def test_groups_repeat_their_scale_and_zero_point():
    scale = np.float32([[1, 2, 3, 4]])
    y = ops.dequantize(np.full((1, 7), 9, "int8"), scale, scale.astype("int8"), axis=1, group=2)
    assert y.tolist() == [[8, 8, 14, 14, 18, 18, 20]]


def test_per_channel_values_saturate_to_four_bits():
    q = ops.quantize(np.float32([[1, 9], [-9, 3]]), np.float32([1, 0.5]), dtype="int4", axis=0)
    assert (q.dtype, q.tolist()) == (ml_dtypes.int4, [[1, 7], [-8, 6]])


def test_fp8_values_saturate_unless_saturating_is_false():
    x = np.float32([17, 1000])
    assert ops.quantize(x, 1.0, dtype="e4m3").tolist() == [16, 448]
    assert np.isnan(ops.quantize(x, 1.0, dtype="e4m3", saturating=False)[1])


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_float64_is_rounded_once_at_every_midpoint(dtype):
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << (8 * size - 1), dtype=f"u{size}").view(dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    middle, even = (values[:-1] + values[1:]) / 2, np.arange(len(values) - 1) % 2 == 0
    points = np.stack([np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf)])
    expected = np.stack([values[:-1], np.where(even, values[:-1], values[1:]), values[1:]])
    np.testing.assert_array_equal(
        np.asarray(ops.cast(-points, dtype=dtype)).astype(np.float64), -expected
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.quantize(x, 0.0, dtype="int8"), "scale is zero"),
        (lambda x: ops.quantize(x, x[0], dtype="int8"), "pass the `axis`"),
        (lambda x: ops.quantize(x, 1.0, dtype="int8", rounding="even"), "is not one of"),
        (lambda x: ops.rescale(x.astype("int32"), 1, 70, dtype="int8"), "shift is 70"),
        (lambda x: ops.rescale(x, 1, 7, dtype="int8"), "must be an integer"),
        (lambda x: ops.add(x.astype("int8"), 200), "does not fit"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(JaxrefError, match=message):
        call(np.ones((2, 2), np.float32))
