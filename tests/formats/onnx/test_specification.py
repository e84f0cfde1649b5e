"""Values derived from the ONNX specification, for cases where onnxruntime fails or deviates."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, defs

import jaxref
from jaxref.errors import JaxrefError, UnpredictableError, UnsupportedError

from .models import make_single_node_model, save_model

f16, f32, i32, i64, inf = np.float16, np.float32, np.int32, np.int64, np.inf
NO_AXES = (np.zeros(0, i64),)
CONV_TRANSPOSE_INPUTS = [f32([[[1, 2]]]), f32([[[1, 10]]])]


@pytest.fixture
def run_node(tmp_path):
    def run_single_node(kind, inputs, **attributes):
        if attributes.get("opset", 21) > defs.onnx_opset_version():
            pytest.skip("this release of onnx lacks the opset")
        proto, input_values = make_single_node_model(kind, inputs, **attributes)
        return list(jaxref.load(save_model(proto, tmp_path)).run(input_values).values())

    return run_single_node


def make_range(dtype, *values):
    return [(dtype(value),) for value in values]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "expected"),
    [
        ("BitShift", [np.uint8([1, 1]), np.uint8([7, 8])], {"direction": "LEFT"}, [128, 0]),
        (
            "BitShift",
            [np.int8([-8, -8, 8]), np.int8([-1, 9, -1])],
            {"direction": "RIGHT", "opset": 28},
            [-1, -1, 0],
        ),
        ("Cast", [f32([0.5, 3.5, -0.7, -8.5])], {"to": TensorProto.INT4}, [0, 4, -1, -8]),
        ("CastLike", [f16([14.5, 0.9]), np.zeros(1, ml_dtypes.uint4)], {}, [14, 1]),
        ("Cast", [i32([9, -9])], {"to": TensorProto.INT4}, [-7, 7]),
        ("Clip", [f16([-inf, inf, np.nan])], {}, [-65504, 65504, np.nan]),
        ("Clip", [f16([-inf, 9]), None, f16(1)], {}, [-65504, 1]),
        ("Clip", [np.uint64([2**64 - 1, 0]), np.uint64(5)], {}, np.uint64([2**64 - 1, 5])),
        ("Clip", [f32([0, 9]), f32(5), f32(2)], {}, [2, 2]),
        (
            "ConvTranspose",
            CONV_TRANSPOSE_INPUTS,
            {"auto_pad": "SAME_LOWER", "strides": [6]},
            [[[0, 0, 1, 10, 0, 0, 0, 0, 2, 20, 0, 0]]],
        ),
        ("ConvTranspose", CONV_TRANSPOSE_INPUTS, {"output_shape": [6]}, [[[0, 1, 12, 20, 0, 0]]]),
        (
            "Conv",
            [f32([[[1, 2, 3, 4]]]), f32([[[1]]])],
            {"auto_pad": "SAME_UPPER", "strides": [4]},
            [[[1]]],
        ),
        ("Celu", [f32([-inf, 0, 2])], {"alpha": -1.0}, [-inf, 0, 2]),
        (
            "Einsum",
            [f32([[1, 2]]), f32([[3], [4], [5]])],
            {"equation": "aB,CD"},
            np.reshape([3, 4, 5, 6, 8, 10], (2, 3, 1, 1)),
        ),
        ("Slice", [f32([1, 2]), [1], [2**63 - 1], [0], [-1]], {}, []),
        ("Hardmax", [np.zeros((2, 0), f32)], {}, [[], []]),
        ("Pow", [f32([-1, -1]), i64([2**24 + 1, 2**24])], {}, [-1, 1]),
        ("Range", make_range(f32, 0, 0.3, 0.1), {}, f32([0, 0.1, 0.2, 0.3])),
        ("Range", make_range(i64, 2**40, 0, 1), {}, []),
        ("Range", make_range(i64, 2**60, 2**60 - 3, -2), {}, [2**60, 2**60 - 2]),
        ("ReduceMean", [i32([2**31 - 1, 2**31 - 3])], {}, [2**31 - 2]),
        ("Resize", [np.zeros((0, 2), f32), None, [1.0, 2.0]], {}, np.zeros((0, 4))),
        (
            "RMSNormalization",
            [f16([3, -3]), f32([1.0001, 1])],
            {"opset": 23, "epsilon": 0.0},
            f32([1.0001, -1]),
        ),
        (
            "ScatterND",
            [np.array([False, True]), i64([[0], [0], [1]]), np.array([True, True, False])],
            {"reduction": "add"},
            [True, True],
        ),
        ("Shrink", [i64([2**60 + 3, 0, -5])], {"bias": 2.0}, [2**60 + 1, 0, -3]),
        ("Squeeze", [f32([[7]]), NO_AXES], {}, [[7]]),
    ],
)
def test_result_follows_the_specification(run_node, kind, inputs, attributes, expected):
    [y] = run_node(kind, inputs, **attributes)
    assert y.shape == np.shape(expected)
    np.testing.assert_array_equal(np.array(y.tolist()), np.array(np.asarray(expected).tolist()))


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "error", "message"),
    [
        ("Cast", [f32([7.5])], {"to": TensorProto.INT4}, UnpredictableError, "must be in range"),
        ("Pow", [i32([2]), f32([40])], {}, UnpredictableError, "must be in range"),
        ("ReduceMean", [np.zeros((2, 0), f32), [1]], {}, UnpredictableError, "no elements"),
        ("HannWindow", [(i64(1),)], {"periodic": 0}, UnpredictableError, "size 1"),
        (
            "MaxUnpool",
            [f32([[[1, 2]]]), i64([[[1, 1]]])],
            {"kernel_shape": [2]},
            UnpredictableError,
            "must be equal",
        ),
        (
            "NegativeLogLikelihoodLoss",
            [f32([[1, 2]]), i64([-1])],
            {},
            UnpredictableError,
            "a label must lie in 0..1",
        ),
        ("ConstantOfShape", [[2**14, 2**14 + 1]], {}, UnsupportedError, "exceeds the limit"),
        ("Range", make_range(f32, 0, inf, 1), {}, UnsupportedError, "exceeds the limit"),
        ("HannWindow", [(i64(2**30),)], {}, UnsupportedError, "exceeds the limit"),
        ("Resize", [f32([1]), None, None, [2**21]], {}, UnsupportedError, "exceeds the limit"),
        ("Erf", [i32([1])], {"opset": 9}, UnsupportedError, "rounded to int32"),
        (
            "ConvTranspose",
            CONV_TRANSPOSE_INPUTS,
            {"auto_pad": "SAME_UPPER", "strides": [3]},
            UnsupportedError,
            "negative odd total",
        ),
        (
            "AveragePool",
            [f32([[[1, 2, 3]]])],
            {"auto_pad": "SAME_UPPER", "strides": [3], "kernel_shape": [1]},
            UnsupportedError,
            r"total padding \[-2\]",
        ),
        (
            "QuantizeLinear",
            [f32([1]), f32(1), np.ones((), ml_dtypes.float8_e5m2)],
            {},
            UnsupportedError,
            "fp8 zero point",
        ),
        ("ConstantOfShape", [[-1, -1]], {}, JaxrefError, "negative extent"),
        ("PRelu", [f32([1]), f32([1, 2])], {}, JaxrefError, "does not broadcast"),
        ("Transpose", [f32([[1]])], {"perm": [-1, 0]}, JaxrefError, "not a permutation"),
        ("Split", [f32([1]), [1]], {"num_outputs": 1}, JaxrefError, "cannot be combined"),
    ],
)
def test_error_type_distinguishes_undefined_unsupported_or_invalid(
    run_node, kind, inputs, attributes, error, message
):
    with pytest.raises(JaxrefError, match=message) as raised:
        run_node(kind, inputs, **attributes)
    assert raised.type is error


@pytest.mark.parametrize("attributes", [{"opset": 11}, {"num_outputs": 3}])
@pytest.mark.parametrize("unnamed_index", [0, 2])
def test_split_counts_unnamed_outputs(tmp_path, attributes, unnamed_index):
    x = np.arange(6, dtype=f32)
    proto, inputs = make_single_node_model("Split", [x], outputs=3, **attributes)
    proto.graph.node[0].output[unnamed_index] = ""
    del proto.graph.output[unnamed_index]
    assert jaxref.load(save_model(proto, tmp_path)).run(inputs)["y1"].tolist() == [2, 3]


def test_a_float_range_may_be_rounded_once_or_twice(tmp_path):
    proto, _ = make_single_node_model("Range", make_range(f32, 0.7, 90, 0.1))
    model = jaxref.load(save_model(proto, tmp_path))
    for dtype in (f32, np.float64):
        y = f32(0.7) + np.arange(893, dtype=dtype) * f32(0.1)
        assert jaxref.check(model, {}, y.astype(f32), budget=0).passed


def test_layer_norm_standardizes_doubles_in_the_stash_type(run_node):
    """The two elements are equal in float32."""
    inputs = [np.array([1, 1 + 2**-30]), np.ones(2)]
    for stash_type, expected in ((TensorProto.FLOAT, [0, 0]), (TensorProto.DOUBLE, [-1, 1])):
        [y] = run_node("LayerNormalization", inputs, epsilon=1e-30, stash_type=stash_type)
        np.testing.assert_allclose(y, expected)


@pytest.mark.parametrize("mode", range(4))
def test_attention_stages_with_a_cache_a_cap_and_a_short_mask(run_node, rng, mode):
    q, (k, v) = rng.standard_normal((1, 2, 3, 4)), rng.standard_normal((2, 1, 1, 6, 4))
    mask = rng.standard_normal((3, 5))
    mask[1] = -inf
    scores = q @ k.swapaxes(2, 3) / 2
    capped = 2 * np.tanh(scores / 2)
    # Two keys are cached, so query i attends keys up to i + 2 although four keys are new.
    masked = np.where(np.tri(3, 6, 2), capped + np.c_[mask, np.full(3, -inf)], -inf)
    probabilities = np.exp(masked) / np.maximum(np.exp(masked).sum(3, keepdims=True), 1e-300)
    inputs = [q, k[:, :, 2:], v[:, :, 2:], mask, k[:, :, :2], v[:, :, :2]]
    attributes = {"is_causal": 1, "softcap": 2.0, "qk_matmul_output_mode": mode}
    outputs = run_node("Attention", inputs, opset=24, outputs=4, **attributes)
    expected = probabilities @ v, k, v, (scores, capped, masked, probabilities)[mode]
    for output, values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, values, 1e-12)


@pytest.mark.parametrize(("opset", "expected"), [(23, 3), (24, 2)])
def test_an_attention_mask_of_one_key_broadcasts_until_opset_24_pads_it(run_node, opset, expected):
    q, v = np.zeros((1, 1, 1, 1), f32), f32([[[[2], [4]]]])
    [y] = run_node("Attention", [q, v, v, np.ones((1, 1), bool)], opset=opset)
    assert y.item() == expected


def test_causal_attention_is_aligned_with_each_sequences_last_key(run_node):
    """Equal scores make each output the mean of the values that its query attends."""
    q, v = np.zeros((2, 1, 2, 1), f32), np.tile(f32([2, 4, 6, 8])[:, None], (2, 1, 1, 1))
    inputs = [q, v, v, None, None, None, i64([3, 1])]
    [y] = run_node("Attention", inputs, opset=24, is_causal=1)
    np.testing.assert_allclose(y.ravel(), [3, 4, 0, 2], 1e-6)
    inputs[-1] = i64([5, 1])
    with pytest.raises(JaxrefError, match=r"0\.\.4|-5\.\.4"):
        run_node("Attention", inputs, opset=24)
