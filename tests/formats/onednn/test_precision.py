"""A dump prints floats with six digits. The bounds allow for that rounding only."""

import ml_dtypes
import numpy as np
import pytest

import jaxref

from .dumps import NCX, load_dump, make_op

# The float32 values furthest from the decimals 0.1 and 0.123457 that still print as those.
ABOVE, BELOW = np.float32(0.10000049), np.float32(0.12345651)
X = np.linspace(-3, 3, 512, dtype=np.float32)
QUANTIZED = np.arange(256, dtype=np.uint8)


def round_to_six_digits(value):
    return float(f"{value:g}")


def get_verdict(model, inputs, actual):
    return jaxref.check(model, inputs, actual, budget=0).verdict


@pytest.mark.parametrize(
    ("create_op", "inputs", "compute"),
    [
        (
            lambda a: make_op("Dequantize", ["u8 256"], scales=[a]),
            [QUANTIZED],
            lambda a: QUANTIZED * a,
        ),
        (
            lambda a: make_op("LeakyReLU", ["512"], alpha=a),
            [X],
            lambda a: np.where(X > 0, X, X * a),
        ),
        (lambda a: make_op("Clamp", ["512"], min=-a, max=a), [X], lambda a: X.clip(-a, a)),
        (
            lambda a: make_op("EluBackward", ["512", "512"], alpha=a, use_dst=0),
            [X / 4, X],
            lambda a: np.where(X > 0, X, X * np.exp(X / 4) * a),
        ),
        (
            lambda a: make_op("RMSNorm", ["1x512"], epsilon=a),
            [X[None] / 128],
            lambda a: X[None] / 128 / np.sqrt(np.mean((X / 128) ** 2) + a),
        ),
    ],
    ids=["scales", "alpha", "limits", "backward", "epsilon"],
)
def test_an_attribute_may_be_any_value_that_prints_the_same(tmp_path, create_op, inputs, compute):
    for value in (ABOVE, BELOW):
        model = load_dump(tmp_path, create_op(round_to_six_digits(value)))
        assert get_verdict(model, inputs, compute(value)) == "pass"
        assert get_verdict(model, inputs, compute(value * np.float32(1.00002))) == "fail"


def test_momentum_may_be_any_value_that_prints_the_same(tmp_path):
    training = make_op(
        "BatchNormForwardTraining", ["2x256", "256", "256"], ["f32"] * 5, epsilon=1, momentum=0.999
    )
    model, x, zeros = (
        load_dump(tmp_path, training),
        np.float32([QUANTIZED] * 2),
        np.zeros(256, "float32"),
    )
    for momentum, verdict in ((0.9990004, "pass"), (0.999002, "fail")):
        running_mean = {"4": x[0] * (1 - np.float32(momentum))}
        report = jaxref.check(model, [x, zeros, zeros], running_mean, outputs=["4"], budget=0)
        assert report.verdict == verdict


@pytest.mark.parametrize("low", [0, -64])
def test_two_inexact_scales_propagate_through_a_matmul(tmp_path, rng, low):
    a, b = (rng.integers(low, 64, shape).astype("int8") for shape in ((64, 12), (12, 64)))
    model = load_dump(
        tmp_path,
        make_op("Dequantize", ["0=s8 64x12"], ["1=f32"], scales=[0.1]),
        make_op("Dequantize", ["2=s8 12x64"], ["3=f32"], scales=[0.1], id=1),
        make_op("MatMul", ["1=f32", "3=f32"], ["4=f32"], id=2),
    )
    actual = (a.astype(int) @ b * float(ABOVE) ** 2).astype("float32")
    assert get_verdict(model, [a, b], actual) == "pass"
    assert get_verdict(model, [a, b], actual * np.float32(1.0001)) == "fail"


def test_quantize_may_differ_only_near_a_tie(tmp_path):
    x = np.float32([100.5002, 100.51, 7, 20, 30, 40]) * np.float32(0.1)
    model = load_dump(tmp_path, make_op("Quantize", ["6"], ["u8"], scales=[0.1]))
    assert np.rint(x / ABOVE).tolist() == [100, 101, 7, 20, 30, 40]
    assert get_verdict(model, x, np.uint8([100, 101, 7, 20, 30, 40])) == "pass"
    assert get_verdict(model, x, np.uint8([100, 100, 7, 20, 30, 40])) == "fail"


def test_clamp_backward_accepts_a_result_clamped_to_the_unrounded_limit(tmp_path):
    limit = np.float32(2 / 3)
    y, dy = X.clip(-4, limit), np.where(limit > X, 1, 1e-3).astype("float32")
    model = load_dump(
        tmp_path, make_op("ClampBackward", ["512", "512"], min=-4, max=round_to_six_digits(limit))
    )
    assert get_verdict(model, [y, dy], np.where(y < limit, dy, 0)) == "pass"


@pytest.mark.parametrize(
    ("scale", "options"), [(0.125, {}), (0.100000012, {}), (0.1, {"op_attrs": "0:scales:0.1"})]
)
def test_an_exact_attribute_gets_no_allowance(tmp_path, scale, options):
    model = load_dump(tmp_path, make_op("Dequantize", ["u8 256"], scales=[scale]), **options)
    assert get_verdict(model, QUANTIZED, QUANTIZED * np.float32(scale)) == "pass"
    assert get_verdict(model, QUANTIZED, QUANTIZED * np.float32(scale * 1.000001)) == "fail"


def test_a_16_bit_result_keeps_its_test_for_bias(tmp_path, rng):
    x = rng.uniform(-66, -56, 4096).astype("float32")
    model = load_dump(
        tmp_path,
        make_op("LeakyReLU", ["4096"], alpha=0.3),
        make_op("TypeCast", ["1=f32"], ["2=bf16"], id=1),
        make_op("Exp", ["2=bf16"], ["3=bf16"], id=2),
    )
    exact = np.exp(x * 0.3)
    assert get_verdict(model, x, exact.astype(ml_dtypes.bfloat16)) == "pass"
    report = jaxref.check(model, x, (exact * 1.05).astype(ml_dtypes.bfloat16), budget=0)
    assert (report.verdict, report.tensors["3"].mismatches) == ("fail", 0)


@pytest.mark.parametrize(
    ("scale", "output", "extent"),
    [(0.333333, "f32", 3), (0.333333, "1x1x3", 3), (0.333333, "1x1x2", 2), (0.33333, "f32", 2)],
)
def test_interpolate_gives_the_extent_of_the_scale_before_printing(tmp_path, scale, output, extent):
    op_record = make_op("Interpolate", ["1x1x9"], [output], **NCX, mode="nearest", scales=[scale])
    assert load_dump(tmp_path, op_record).outputs[0].shape == (1, 1, extent)
