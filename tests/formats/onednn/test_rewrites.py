import pytest

from jaxref.errors import JaxrefError

from .dumps import CONV, X, load_dump, make_op

DENSE = [
    make_op("MatMul", ["0=2x3x4", "1=2x4x5"], ["2=2x3x5"]),
    make_op("Multiply", ["2=2x3x5", "3=1"], ["4=2x3x5"], id=1),
    make_op("ReLU", ["4=2x3x5"], ["5=2x3x5"], id=2),
]


def get_shapes(model):
    return {spec.name: spec.shape for spec in (*model.inputs, *model.outputs)}


def test_new_input_shapes_propagate_to_the_outputs(tmp_path):
    model = load_dump(tmp_path, *DENSE, in_shapes="0:7x4+1:4x9+3:-")
    assert get_shapes(model) == {"0": (7, 4), "1": (4, 9), "3": (), "5": (7, 9)}


@pytest.mark.parametrize(
    ("text", "input_strides", "output_strides"),
    [
        ("0:*acb", (12, 1, 3), (15, 1, 3)),
        ("0:*24x8x2", (24, 8, 2), (15, 5, 1)),
        ("0:2x6x4*cab", (6, 1, 12), (6, 1, 12)),
        ("5:*bac", (12, 4, 1), (5, 10, 1)),
    ],
)
def test_tags_and_strides_set_the_layout_of_inputs_and_outputs(
    tmp_path, text, input_strides, output_strides
):
    model = load_dump(tmp_path, *DENSE, in_shapes=text)
    assert (model.inputs[0].strides, model.outputs[0].strides) == (input_strides, output_strides)


def test_in_shapes_without_a_known_id_warns(tmp_path):
    with pytest.warns(UserWarning, match="names no tensor"):
        assert load_dump(tmp_path, *DENSE, in_shapes="77:2x3").outputs[0].shape == (2, 3, 5)


def test_mb_changes_only_inputs_with_a_batch_axis(tmp_path):
    expected = {"0": (8, 3, 4), "1": (8, 4, 5), "3": (1,), "5": (8, 3, 5)}
    assert get_shapes(load_dump(tmp_path, *DENSE, mb="8")) == expected
    convolution = load_dump(tmp_path, make_op("Convolution", [X, "3x2x2x6"], **CONV), mb="5")
    assert get_shapes(convolution) == {"0": (5, 7, 6, 4), "1": (3, 2, 2, 6), "2": (5, 4, 5, 6)}


def test_attributes_are_set_and_added(tmp_path):
    op_record = make_op("Convolution", [X, "3x2x2x6"], ["2x4x5x6"], **CONV)
    model = load_dump(tmp_path, op_record, op_attrs="0:strides:1x3*auto_pad:SAME_UPPER")
    assert model.outputs[0].shape == (2, 7, 2, 6)


def test_kinds_are_swapped_and_deleted(tmp_path):
    model = load_dump(tmp_path, *DENSE, op_kind="1:undef+2:Tanh")
    assert [source.kind for source in model.graph.sources] == ["MatMul", "Tanh"]
    assert model.graph.inputs == ("0", "1")


def test_dt_excludes_conditions_and_statistics(tmp_path):
    model = load_dump(
        tmp_path,
        make_op("BatchNormInference", [X, *"4444"], epsilon=1),
        make_op("Select", ["6=boolean 4", "5=f32", "7=4"], ["8=f32"], id=1),
        dt="bf16",
    )
    types = [spec.dtype.name for spec in (*model.inputs, *model.outputs)]
    assert types == ["bfloat16", *["float32"] * 4, "bool", "bfloat16", "bfloat16"]


def test_dt_retypes_single_tensors(tmp_path):
    model = load_dump(tmp_path, *DENSE, dt="0:f16+1:f16")
    assert [spec.dtype.name for spec in model.inputs] == ["float16", "float16", "float32"]


def test_fpmath_mode_becomes_an_allowance(tmp_path):
    bits = [
        load_dump(tmp_path, *DENSE, attr_fpmath=m).graph.allow.operand_bits for m in ("", "bf16")
    ]
    assert bits == [None, 7]


def test_per_channel_scales_are_resized_to_a_new_channel_count(tmp_path):
    op_record = make_op("Dequantize", ["s8 1x2"], scales=[1, 2], zps=[1, 1], qtype="per_channel")
    model = load_dump(tmp_path, op_record, in_shapes="0:1x5")
    assert model.run({"0": [[3] * 5]})["1"].tolist() == [[2, 4, 3, 6, 3]]


def test_group_shape_and_scale_shape_stay_consistent(tmp_path):
    op_record = make_op(
        "DynamicDequantize", ["s4 8x4", "2x4"], qtype="per_group", group_shape=[4, 1]
    )
    assert load_dump(tmp_path, op_record, op_attrs="0:group_shape:2x1").inputs[1].shape == (4, 4)
    resized = load_dump(tmp_path, op_record, in_shapes="0:16x4").file.dump
    assert resized.ops[0].attributes["group_shape"] == (8, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shapes": "2:3x3"}, "--in-shapes=2:3x3: tensor 2 is computed by op 0"),
        ({"in_shapes": "0:2x3x4*ab"}, "ab is not a layout of a tensor with 3 axes"),
        ({"in_shapes": "0:2by3"}, "is not a shape"),
        ({"in_shapes": "0:2x3x4+0:4"}, "id 0 is specified twice"),
        ({"in_shapes": "0:2x3x9"}, r"op 0 \(MatMul\)"),
        ({"in_shapes": "5:2x2x2"}, "tensor 5 is declared"),
        ({"op_attrs": "9:axis:1"}, "the graph has no op 9"),
        ({"op_attrs": "0:transpose_a:yes"}, "must have type bool, got 'yes'"),
        ({"op_kind": "2:Relu"}, "did you mean ReLU"),
        ({"op_kind": "0:undef"}, "can be deleted"),
        ({"dt": "f32,bf16"}, "jaxref suite"),
        ({"dt": "s8"}, "not one of f32"),
        ({"mb": "-1"}, "non-negative integer"),
        ({"shapes": "0:1"}, "no option 'shapes'"),
    ],
)
def test_an_invalid_rewrite_is_rejected(tmp_path, options, message):
    with pytest.raises(JaxrefError, match=message):
        load_dump(tmp_path, *DENSE, **options)
