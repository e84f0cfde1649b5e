"""The kinds against PyTorch and plain NumPy, where the library provides no expected values."""

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref.formats.onednn import KINDS

from .dumps import (
    CATALOGUE,
    CONV,
    NCX,
    POOL,
    THREE_OUTPUTS,
    X,
    get_kind_name,
    load_dump,
    make_op,
    make_window_attributes,
    run_op,
)


def test_the_catalogue_has_every_kind():
    assert {op_record["kind"] for op_record in CATALOGUE} | {"End"} == set(KINDS)
    assert len(KINDS) == 87


def test_the_table_lists_only_operators_that_each_kind_uses(tmp_path):
    used_operators = {name: set() for name in KINDS}
    for op_record in CATALOGUE:
        for node in load_dump(tmp_path, op_record).graph.nodes:
            used_operators[op_record["kind"]] |= {
                node.operator.name,
                *map(str, node.attributes.values()),
            }
    for name, kind in KINDS.items():
        for operator in kind.operators.split():
            assert any(operator in each for each in used_operators[name]), name


# Each takes torch.nn.functional and the inputs.
TORCH_CASES = [
    (make_op("Pow", [X], beta=1.5), lambda f, x: x**1.5),
    (make_op("Reciprocal", [X]), lambda f, x: 1 / x),
    (make_op("SoftPlus", [X], beta=2), lambda f, x: f.softplus(x, 2)),
    (make_op("GELU", [X], mode="gelu_tanh"), lambda f, x: f.gelu(x, approximate="tanh")),
    (make_op("SquaredDifference", [X, "4"]), lambda f, a, b: (a - b) ** 2),
    (make_op("BiasAddBackward", [X], **NCX), lambda f, x: x.sum((0, 2, 3))),
    (make_op("PReLU", [X, "7"], **NCX), lambda f, x, slope: f.prelu(x, slope)),
    (make_op("MatMul", ["2x9x5", "9", "5"], transpose_a=1), lambda f, a, b, c: a.mT @ b + c),
    (make_op("ReduceL2", [X], axes=[0, 2]), lambda f, x: x.square().sum((0, 2)).sqrt()),
    (make_op("SoftMax", [X]), lambda f, x: f.softmax(x, 1)),
    (make_op("LogSoftmax", [X]), lambda f, x: f.log_softmax(x, -1)),
    (
        make_op("Convolution", ["2x4x7x6", "6x2x3x2", "6"], **CONV, **NCX, weights_format="OIX"),
        lambda f, x, w, b: f.conv2d(f.pad(x, (0, 1, 1, 2)), w, b, (2, 1), 0, (1, 2), 2),
    ),
    (
        make_op("ConvTranspose", ["2x4x7x6", "4x3x3x2"], **CONV, **NCX, weights_format="IOX"),
        lambda f, x, w: f.conv_transpose2d(x, w, None, (2, 1), 0, 0, 2, (1, 2))[..., 1:-2, :-1],
    ),
    (
        make_op("AvgPool", [X], **POOL, **NCX, exclude_pad=0, rounding_type="ceil"),
        lambda f, x: f.avg_pool2d(f.pad(x, (0, 1, 1, 2)), (3, 2), (2, 1)),
    ),
    (
        make_op(
            "Interpolate",
            [X],
            **NCX,
            mode="linear",
            sizes=[9, 3],
            coordinate_transformation_mode="align_corners",
        ),
        lambda f, x: f.interpolate(x, (9, 3), mode="bilinear", align_corners=True),
    ),
    (
        make_op("LayerNorm", [X, "6x4", "24"], begin_norm_axis=2, keep_stats=0),
        lambda f, x, g, b: f.layer_norm(x, (6, 4), g, b.reshape(6, 4)),
    ),
    (
        make_op("RMSNorm", [X, "6x4"], begin_norm_axis=-2, epsilon=0.5),
        lambda f, x, g: f.rms_norm(x, (6, 4), g, 0.5),
    ),
    (
        make_op("GroupNorm", ["2x6x5", "6", "6"], **NCX, groups=3, keep_stats=0, epsilon=0.5),
        lambda f, x, g, b: f.group_norm(x, 3, g, b, 0.5),
    ),
]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(
    ("op_record", "reference"), TORCH_CASES, ids=[get_kind_name(one) for one, _ in TORCH_CASES]
)
def test_kinds_agree_with_torch_and_round_once(tmp_path, peer, op_record, reference, dtype):
    torch, model = peer("torch"), load_dump(tmp_path, op_record, dt=dtype)
    inputs = model.seeded_inputs()
    exact = reference(
        torch.nn.functional, *(torch.tensor(x.astype(float)) for x in inputs.values())
    )
    [result], half = model.run(inputs).values(), ml_dtypes.finfo(model.outputs[0].dtype).eps / 2
    assert result.dtype == model.outputs[0].dtype
    np.testing.assert_allclose(result.astype(float), exact, rtol=float(half), atol=3e-6)


def test_statistics_outputs(tmp_path, rng):
    x, old = rng.normal(1, 2, (2, 7, 6, 4)).astype("f"), np.float32([1, 2, 3, 4])
    op_record = make_op(
        "BatchNormForwardTraining", [X, "4", "4"], ["f32"] * 5, epsilon=1, momentum=0.75
    )
    moments = [x.mean((0, 1, 2)), x.var((0, 1, 2))]
    expected = [*(0.75 * old + 0.25 * each for each in moments), *moments]
    np.testing.assert_allclose(run_op(tmp_path, op_record, x, old, old)[1:], expected, rtol=1e-5)
    grouped = x.reshape(2, 42, 2, 2)
    actual = run_op(tmp_path, make_op("GroupNorm", [X], THREE_OUTPUTS, groups=2, use_affine=0), x)[
        1:
    ]
    np.testing.assert_allclose(actual, [grouped.mean((1, 3)), grouped.var((1, 3))], rtol=1e-5)


def test_a_masked_row_gives_zeros_and_a_zero_statistic(tmp_path):
    x = np.float32([[-np.inf, -np.inf], [3, 3]])
    y, stats = run_op(tmp_path, make_op("SoftMax", ["2x2"], ["f32", "f32"], mode="inf_as_zero"), x)
    assert y.tolist() == [[0, 0], [0.5, 0.5]]
    np.testing.assert_allclose(stats, [[0], [3 + np.log(2)]], rtol=1e-6)
    assert np.isnan(run_op(tmp_path, make_op("SoftMax", ["2x2"]), x)[0][0]).all()


def test_a_window_of_only_padding_gives_the_lowest_finite_value(tmp_path):
    overrides = make_window_attributes(
        kernel=[1], strides=[2], pads_begin=[0], pads_end=[0], rounding_type="ceil"
    )
    [y] = run_op(tmp_path, make_op("MaxPool", ["1x2x1"], **overrides), np.float32([[[5], [6]]]))
    assert y.ravel().tolist() == [5, np.finfo("f").min]


def test_the_zero_point_is_added_before_rounding(tmp_path):
    op_record = make_op("Quantize", ["4"], ["u8"], scales=[0.5], zps=[1])
    assert run_op(tmp_path, op_record, np.float32([0.25, 0.75, -9, 999]))[0].tolist() == [
        2,
        2,
        0,
        255,
    ]


def test_fp8_is_rounded_through_f16_and_does_not_saturate(tmp_path):
    # Just above the midpoint of 1 and 1.125, but on it once rounded to f16.
    x = np.float32([1.0625 + 2**-13, 464, 480])
    [y] = run_op(tmp_path, make_op("Quantize", ["3"], ["f8_e4m3"], scales=[1]), x)
    np.testing.assert_array_equal(y.astype(float), [1, 448, np.nan])


def test_each_group_shares_one_scale(tmp_path):
    op_record = make_op(
        "DynamicDequantize", ["u4 1x8", "1x4", "u8 1x4"], qtype="per_group", group_shape=[1, 2]
    )
    scales = np.arange(1, 5)[None]
    [y] = run_op(
        tmp_path, op_record, np.full((1, 8), 9, "uint4"), np.float32(scales), np.uint8(scales)
    )
    assert y.tolist() == [[8, 8, 14, 14, 18, 18, 20, 20]]


def test_dropout_random_values_follow_memory_offsets(tmp_path):
    op_record = make_op("Dropout", ["2x3", "s64 -", "s64 -", "f32 -"], ["2x3", "u8"])
    op_record["outputs"][0]["stride"] = [1, 2]
    y, mask = run_op(
        tmp_path, op_record, np.ones((2, 3), "f"), np.int64(123456), np.int64(1), np.float32(0.5)
    )
    assert mask.T.ravel().tolist() == [0, 0, 1, 1, 1, 0]
    assert (y == 2 * mask).all()


def test_an_empty_tensor_runs(tmp_path):
    model = load_dump(
        tmp_path,
        make_op("Concat", ["0x3", "2x3"], axis=0),
        make_op("ReLU", ["0x3"], ["5=f32"], id=1),
    )
    assert [y.shape for y in model.run(model.seeded_inputs()).values()] == [(2, 3), (0, 3)]


LAYOUTS = {"NXC": "NCX", "XIO": "OIX", "XOI": "IOX"}
WITH_LAYOUT = [
    one
    for one in CATALOGUE
    if "data_format" in KINDS[one["kind"]].attributes and "data_format" not in one["attrs"]
]


@pytest.mark.parametrize("op_record", WITH_LAYOUT, ids=get_kind_name)
def test_channels_last_agrees_with_channels_first(tmp_path, op_record):
    last = load_dump(tmp_path, op_record)
    inputs = last.seeded_inputs()

    def to_channels_first(spec, values):
        is_channels_last = spec.layout in LAYOUTS
        return (
            jaxref.convert_layout(values, spec.layout, LAYOUTS[spec.layout])
            if is_channels_last
            else values
        )

    ncx_inputs = {spec.name: to_channels_first(spec, inputs[spec.name]) for spec in last.inputs}
    expected = {
        spec.name: to_channels_first(spec, last.run(inputs)[spec.name]) for spec in last.outputs
    }
    overrides = ["data_format:NCX"]
    for spec in (*last.inputs, *last.outputs):
        if spec.layout in ("XIO", "XOI"):
            overrides.append(f"weights_format:{LAYOUTS[spec.layout]}")
    for name in {"dst_shape", "src_shape", "weights_shape"} & set(op_record["attrs"]):
        overrides.append(f"{name}:" + "x".join(map(str, next(iter(expected.values())).shape)))
    shapes = "+".join(f"{name}:" + "x".join(map(str, x.shape)) for name, x in ncx_inputs.items())
    first = load_dump(tmp_path, op_record, in_shapes=shapes, op_attrs="0:" + "*".join(overrides))
    for name, values in first.run(ncx_inputs).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-5, atol=1e-5)
