import itertools

import jax
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops
from jaxref.ops.core import correlation


def convolve_with_loops(x, w, strides, pads, dilations, groups):
    """Convolve NCX data with OIX weights, one tap at a time."""
    x = np.pad(x, [(0, 0), (0, 0), *pads])
    sizes = (np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilations - 1) // strides + 1
    y = np.zeros((len(x), len(w), *sizes), x.dtype)
    for tap, out, channel in itertools.product(np.ndindex(w.shape[2:]), *map(range, w.shape[:2])):
        input_slices = [
            slice(k * d, k * d + (n - 1) * s + 1, s)
            for k, d, n, s in zip(tap, dilations, sizes, strides, strict=True)
        ]
        y[:, out] += (
            x[:, out // (len(w) // groups) * w.shape[1] + channel, *input_slices]
            * w[out, channel, *tap]
        )
    return y


def convolve_transposed_with_loops(x, w, strides, pads, dilations, groups):
    """Compute the transposed convolution of NCX data with IOX weights."""
    sizes = (np.array(x.shape[2:]) - 1) * strides + (np.array(w.shape[2:]) - 1) * dilations + 1
    y = np.zeros((len(x), w.shape[1] * groups, *sizes), x.dtype)
    for tap, channel, out in itertools.product(np.ndindex(w.shape[2:]), *map(range, w.shape[:2])):
        output_slices = [
            slice(k * d, k * d + (n - 1) * s + 1, s)
            for k, d, n, s in zip(tap, dilations, x.shape[2:], strides, strict=True)
        ]
        y[:, channel // (len(w) // groups) * w.shape[1] + out, *output_slices] += (
            x[:, channel] * w[channel, out, *tap]
        )
    return y[
        :, :, *(slice(before, n - after) for (before, after), n in zip(pads, sizes, strict=True))
    ]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_agree_with_plain_loops(seed, transposed):
    rng = np.random.default_rng([seed, transposed])
    rank, dtype = seed % 3 + 1, ["float32", "int8", "uint8", "int16"][seed % 4]
    groups, inputs, outputs = rng.choice([1, 1, 3]), rng.choice([1, 2, 8]), rng.integers(1, 4)
    kernel, strides, dilations = (rng.integers(1, high, rank) for high in (4, 5, 3))
    pads = rng.integers(0, 2, (rank, 2))
    low, high = (-9, 9) if dtype == "float32" else jaxref.tensors.limits(dtype)
    x = rng.integers(
        low, high + 1, (2, groups * inputs, *rng.integers(5, 14 if seed < 6 else 7, rank))
    )
    w = rng.integers(
        low,
        high + 1,
        ((groups * inputs, outputs) if transposed else (groups * outputs, inputs)) + tuple(kernel),
    )
    x_zero, w_zero = (0, 0) if dtype == "float32" else rng.integers(low, high, 2).tolist()
    bias = rng.integers(-99, 99, groups * outputs)
    oracle, stored = (
        (convolve_transposed_with_loops, "IOX") if transposed else (convolve_with_loops, "OIX")
    )
    expected = oracle(x - x_zero, w - w_zero, strides, pads, dilations, groups) + bias.reshape(
        -1, *[1] * rank
    )
    data_format, weights_format = (
        rng.choice(["NXC", "NCX"]),
        rng.choice(["XIO", "OIX", "OXI", "XOI", "IOX"]),
    )
    y = (ops.conv_transpose if transposed else ops.conv)(
        jaxref.convert_layout(x.astype(dtype), "NCX", data_format),
        jaxref.convert_layout(w.astype(dtype), stored, weights_format),
        bias.astype(dtype if dtype == "float32" else "int32"),
        x_zero,
        w_zero,
        strides=strides,
        padding=pads,
        dilations=dilations,
        groups=groups,
        data_format=data_format,
        weights_format=weights_format,
    )
    np.testing.assert_array_equal(
        jaxref.convert_layout(np.asarray(y), data_format, "NCX"), expected
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 16), (16, 3), (19, 18)])
def test_convolutions_with_many_channels_are_exact_at_the_ends_of_the_range(
    rng, dtype, inputs, outputs
):
    extremes, zero = ([0, 255], 3) if dtype == "uint8" else ([-128, 127], 5 * (dtype == "int8"))
    x, w = rng.choice(extremes, (2, inputs, 15, 14)), rng.choice(extremes, (outputs, inputs, 3, 2))
    layout = {"data_format": "NCX", "weights_format": "OIX"}
    window = {"strides": (1, 2), "padding": 1, "dilations": (2, 1)}
    y = ops.conv(x.astype(dtype), w.astype(dtype), None, zero, **window, **layout)
    np.testing.assert_array_equal(
        y, convolve_with_loops(x - zero, w, [1, 2], [(1, 1)] * 2, [2, 1], 1)
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_nan_reaches_only_its_own_windows_when_weights_differ_by_sample(dtype):
    x, w = np.ones((3, 1, 12, 12, 16), dtype), np.ones((3, 3, 3, 16, 16), dtype)
    x[1, 0, 0, 0, 5] = np.nan
    expected = np.full((3, 1, 10, 10, 16), 144, dtype)
    expected[1, 0, 0, 0] = np.nan
    model = jaxref.trace(lambda x, w: ops.conv(x, w), x[0], w[0])
    np.testing.assert_array_equal(model.run([x, w])["output"], expected)


@pytest.mark.parametrize("size", [2, 7, 20])
def test_the_float64_reference_multiplies_an_infinite_weight_by_the_padding(size):
    x, w = np.ones((1, size, size, 16), "f"), np.ones((3, 3, 16, 16), "f")
    w[0, 0, 0, 0] = np.inf
    model = jaxref.trace(lambda x, w: ops.conv(x, w, padding=1), x, w)
    y = model.run([x, w], precise=True)["output"]
    np.testing.assert_array_equal(y[0, :2, :2, 0], [[np.nan, np.nan], [np.nan, np.inf]])


def test_the_gradients_of_a_wide_convolution_are_its_adjoints(rng):
    x, w, dy = (rng.integers(-4, 5, s) for s in [(2, 16, 7, 7), (17, 16, 3, 3), (2, 17, 3, 3)])

    def run_forward(x, w):
        return ops.conv(x, w, strides=2, data_format="NCX", weights_format="OIX")

    dx, dw = jax.vjp(run_forward, x.astype("f"), w.astype("f"))[1](dy.astype("f"))
    unpadded = [(0, 0)] * 2
    np.testing.assert_array_equal(
        dx, convolve_transposed_with_loops(dy, w, [2, 2], unpadded, [1, 1], 1)
    )
    swapped = convolve_with_loops(x.swapaxes(0, 1), dy.swapaxes(0, 1), [1, 1], unpadded, [2, 2], 1)
    np.testing.assert_array_equal(dw, swapped.swapaxes(0, 1))


@pytest.mark.parametrize("kernel", [3, 8])
def test_a_patch_matrix_built_in_chunks_gives_the_same_sums(rng, monkeypatch, kernel):
    monkeypatch.setattr(correlation, "_PATCH_ELEMENTS", 3000)
    x, w = rng.integers(-128, 128, (3, 2, 21, 19)), rng.integers(-128, 128, (5, 2, kernel, kernel))
    y = ops.conv(
        x.astype("int8"),
        w.astype("int8"),
        None,
        5,
        strides=2,
        padding=1,
        data_format="NCHW",
        weights_format="OIHW",
    )
    np.testing.assert_array_equal(y, convolve_with_loops(x - 5, w, [2, 2], [(1, 1)] * 2, [1, 1], 1))


@pytest.mark.parametrize(("weight", "w_zero"), [(-128, 0), (-128, 127), (127, -128)])
def test_integer_sums_stay_exact_at_the_extremes(weight, w_zero):
    length, product = 20_000, (-128 - 127) * (weight - w_zero)
    a, b = np.full((70, length), -128, "int8"), np.full((length, 70), weight, "int8")
    a[0, 0] += 1
    expected = np.full((70, 70), product * length)
    expected[0] += weight - w_zero
    np.testing.assert_array_equal(jax.jit(ops.matmul)(a, b, None, 127, w_zero), expected)
    y = ops.conv(a.reshape(70, 2, 2, -1), b.reshape(2, 2, -1, 70), None, 127, w_zero)
    np.testing.assert_array_equal(y.reshape(70, 70), expected)


def test_zero_points_per_row_and_column(rng):
    a, b = rng.integers(0, 256, (2, 5, 9)), rng.integers(-128, 128, (9, 4))
    rows, columns = rng.integers(0, 256, (5, 1)), rng.integers(-128, 128, 4)
    y = ops.matmul(
        a.astype("uint8"), b.astype("int8"), None, rows.astype("uint8"), columns.astype("int8")
    )
    np.testing.assert_array_equal(y, (a - rows) @ (b - columns))


@pytest.mark.parametrize(
    ("padding", "expected"), [("SAME_UPPER", [21, 32, 3]), ("SAME_LOWER", [10, 21, 32])]
)
def test_same_padding_puts_the_odd_element_on_the_named_side(padding, expected):
    x, w = np.float32([1, 2, 3]).reshape(1, 3, 1), np.float32([1, 10]).reshape(2, 1, 1)
    assert ops.conv(x, w, padding=padding).ravel().tolist() == expected


def test_nan_stays_in_its_own_depthwise_channel():
    x = np.ones((1, 40, 40, 4))
    x[0, 5, 5, 1] = np.nan
    y = np.asarray(ops.conv(x, np.ones((3, 3, 1, 4)), groups=4))
    assert y.dtype == np.float64
    assert np.isnan(y).sum((0, 1, 2)).tolist() == [0, 9, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w": np.zeros((3, 3, 2, 4), "int8")}, "Is groups=2 meant"),
        ({"w": np.zeros((9, 3, 4, 4), "int8")}, "more than the padded input"),
        ({"w": np.zeros((3, 3, 4, 4), "float32")}, "cannot mix int8 and float32"),
        ({"x_zero_point": 128}, "zero point of int8 x is 128"),
        ({"padding": "FULL"}, "is not one of VALID"),
        ({"strides": (1, 1, 1)}, "one per spatial axis"),
        ({"dtype": "int8"}, "use rescale"),
    ],
)
def test_invalid_arguments_are_rejected_with_the_reason(arguments, message):
    operands = {"x": np.zeros((1, 5, 5, 4), "int8"), "w": np.zeros((3, 3, 4, 4), "int8")}
    with pytest.raises(JaxrefError, match=f"conv: .*{message}"):
        ops.conv(**operands | arguments)


def test_a_traced_call_that_needs_64_bits_names_enable_x64():
    with pytest.raises(JaxrefError, match="enable_x64"):
        jax.jit(ops.matmul)(np.ones((2, 2), "int16"), np.ones((2, 2), "int8"))
