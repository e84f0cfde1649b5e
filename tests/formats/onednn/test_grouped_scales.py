"""Per-channel scales of a grouped ConvTranspose count the output channels of all groups."""

import itertools

import numpy as np
import pytest

from jaxref import JaxrefError

from .dumps import NCX, load_dump, make_op

SCALES, ZERO_POINTS = [1, 2, 3, 4, 5, 6], [0, 1, 2, -1, -2, -3]
WINDOW = {"strides": [1], "dilations": [1], "pads_begin": [0], "pads_end": [0], "groups": 2, **NCX}


def create_conv_transpose(weights_format):
    ports = ["8=1x4x1", "9=f32"], ["10=f32"]
    return make_op("ConvTranspose", *ports, **WINDOW, weights_format=weights_format, id=1)


@pytest.mark.parametrize("options", [{}, {"in_shapes": "8:1x4x1"}])
@pytest.mark.parametrize("kind", ["Dequantize", "DynamicDequantize"])
@pytest.mark.parametrize(("weights_format", "axis"), [("IOX", 1), ("XOI", -2)])
def test_each_output_channel_has_its_own_scale(tmp_path, rng, weights_format, axis, kind, options):
    x, w = rng.integers(-9, 9, (1, 4, 1)), rng.integers(-9, 9, (4, 3, 1))
    expected = np.zeros(6)
    for channel, index in itertools.product(range(4), range(3)):
        output = channel // 2 * 3 + index
        weight = (w[channel, index, 0] - ZERO_POINTS[output]) * SCALES[output]
        expected[output] += x[0, channel, 0] * weight
    inputs = {"8": x.astype("float32"), "0": (w if weights_format == "IOX" else w.T).astype("int8")}
    ports = ["s8 " + "x".join(map(str, inputs["0"].shape))]
    attributes = {"qtype": "per_channel", "axis": axis}
    if kind == "Dequantize":
        attributes |= {"scales": SCALES, "zps": ZERO_POINTS}
    else:
        ports += ["6", "s8 6"]
        inputs |= {"1": np.float32(SCALES), "2": np.int8(ZERO_POINTS)}
    dequantize = make_op(kind, ports, ["9=f32"], **attributes)
    model = load_dump(tmp_path, dequantize, create_conv_transpose(weights_format), **options)
    assert model.run(inputs)["10"].ravel().tolist() == expected.tolist()


def test_float_weights_are_quantized_with_the_same_scales(tmp_path):
    attributes = {"qtype": "per_channel", "axis": 1, "scales": SCALES}
    model = load_dump(
        tmp_path,
        make_op("Quantize", ["4x3x1"], ["s8"], **attributes, id=2),
        make_op("Dequantize", ["1=s8"], ["9=f32"], **attributes),
        create_conv_transpose("IOX"),
    )
    inputs = {"0": np.full((4, 3, 1), 60, "float32"), "8": np.ones((1, 4, 1), "float32")}
    quantized = model.run(inputs, intermediates=["1"])["1"]
    assert quantized[..., 0].tolist() == [[60, 30, 20]] * 2 + [[15, 12, 10]] * 2


def test_a_mismatched_scale_count_is_rejected(tmp_path):
    dequantize = make_op(
        "Dequantize", ["s8 4x3x1"], ["9=f32"], qtype="per_channel", scales=SCALES[:5]
    )
    with pytest.raises(JaxrefError, match=r"has 5 scales, .* needs 6"):
        load_dump(tmp_path, dequantize, create_conv_transpose("IOX"))
