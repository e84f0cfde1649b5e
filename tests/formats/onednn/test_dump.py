import json

import numpy as np
import pytest

import jaxref
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onednn.dump import read_dump

from .dumps import CONV, NCX, POOL, X, load_dump, make_op, make_window_attributes, write_dump


def test_ports_are_derived_and_operators_sorted(tmp_path):
    path = write_dump(
        tmp_path,
        make_op("Add", ["5=f32", "9=3"], ["6=f32"], id=2),
        make_op("End", ["5=f32"], [], id=3),
        make_op("ReLU", ["4=2x3"], ["5=undef"], id=1),
        input_ports=[1, 1],
        output_ports=[77],
    )
    model = jaxref.load(path)
    assert [(spec.name, spec.shape) for spec in model.inputs] == [("4", (2, 3)), ("9", (3,))]
    assert [(spec.name, spec.shape) for spec in model.outputs] == [("6", (2, 3)), ("5", (2, 3))]
    assert [source.name for source in model.graph.sources] == ["1", "2"]


def test_strides_and_layouts_are_kept_and_change_no_value(tmp_path):
    plain, strided = (make_op("BiasAdd", ["2x3x4", "3"], **NCX) for _ in range(2))
    strided["inputs"][0]["stride"] = [24, 1, 6]
    first, second = load_dump(tmp_path, plain), load_dump(tmp_path, strided)
    assert (second.inputs[0].strides, second.inputs[0].layout) == ((24, 1, 6), "NCX")
    inputs = first.seeded_inputs()
    np.testing.assert_array_equal(first.run(inputs)["2"], second.run(inputs)["2"])


def test_legacy_names_are_read(tmp_path):
    new = make_op(
        "ConvolutionBackwardWeights",
        [X, "2x4x5x6"],
        **CONV,
        weights_shape=[6, 2, 3, 2],
        weights_format="OIX",
    )
    text = json.dumps(new).replace("BackwardWeights", "BackpropFilters")
    old = json.loads(text.replace("weights_", "filter_"))
    assert load_dump(tmp_path, old).file.dump.ops == load_dump(tmp_path, new).file.dump.ops


@pytest.mark.parametrize(
    ("text", "expected"), [("inf", np.inf), ("-inf", -np.inf), ("nan", np.nan), ("-nan", np.nan)]
)
def test_non_finite_floats_are_read_as_cpp_prints_them(tmp_path, text, expected):
    path = write_dump(tmp_path, make_op("SoftMax", ["2x3"], mode="inf_as_zero"))
    assert jaxref.load(path).file.dump.ops[0].attributes["mode"] == "inf_as_zero"
    op_record = make_op("Elu", ["2x3"], alpha=123) | {"name": 'a "quoted" inf'}
    path.write_text(write_dump(tmp_path, op_record).read_text().replace("123", text))
    np.testing.assert_equal(read_dump(path).ops[0].attributes["alpha"], expected)


def test_partition_attributes_and_arbitrary_bytes_in_names_are_ignored(tmp_path):
    op_record = make_op("ReLU", ["2"]) | {"name": "NAME"}
    op_record["attrs"] = {
        name: {"type": "string", "value": "7"} for name in ("partition_id", "backend")
    }
    path = write_dump(tmp_path, op_record)
    path.write_bytes(path.read_bytes().replace(b"NAME", b"caf\xe9\x01"))
    assert jaxref.load(path).run(np.float32([-1, 2]))["1"].tolist() == [0, 2]


def test_twelve_entry_defaults_are_truncated_to_the_rank(tmp_path):
    model = load_dump(tmp_path, make_op("MaxPool", [X], **POOL, dilations=[1] * 12))
    assert model.outputs[0].shape == (2, 4, 6, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_crlf_files_with_a_byte_order_mark_are_read(tmp_path, encoding):
    path = write_dump(tmp_path, make_op("ReLU", ["2x3"]))
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding=encoding)
    assert jaxref.load(path).outputs[0].shape == (2, 3)


def set_attribute(op_record, name, type, value):
    op_record["attrs"][name] = {"type": type, "value": value}
    return op_record


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (
            [make_op("Softmax", [X])],
            r"op 0 \(Softmax\): unknown kind 'Softmax'; did you mean SoftMax",
        ),
        (
            [set_attribute(make_op("GroupNorm", [X]), "eps", "f32", 1)],
            r"GroupNorm\).*did you mean epsilon",
        ),
        ([set_attribute(make_op("Elu", [X]), "alpha", "s64", 1)], r"Elu\).*has type f32, not s64"),
        (
            [set_attribute(make_op("Concat", [X]), "axis", "s64", 1.5)],
            r"Concat\).*axis is not a valid s64",
        ),
        ([make_op("ReLU", [X], alpha=1)], r"ReLU\): this kind has no attribute alpha"),
        ([make_op("Elu", [X])], r"Elu\): attribute alpha is required"),
        ([make_op("MaxPool", [X], **POOL, auto_pad="same_upper")], "did you mean SAME_UPPER"),
        ([make_op("Add", [X])], r"Add\): has 1 inputs"),
        ([make_op("ReLU", [X], ["bf16"])], r"ReLU\): dst is bf16, but src is f32"),
        ([make_op("ReLU", [f"s8 {X}"], ["s8"])], "src is s8, not one of"),
        ([make_op("ReLU", ["f64 3"])], r"op 0 \(ReLU\): Invalid enum value 'f64'"),
        ([make_op("ReLU", ["f32"])], "input tensor 0 has no known shape"),
        (
            [make_op("ReLU", ["2x3"], ["3x2"])],
            r"ReLU\): tensor 1 is declared \[3, 2\], but is inferred",
        ),
        ([make_op("Add", ["2x3", "2"])], r"Add\): the shapes \[2, 3\] and \[2\] do not broadcast"),
        ([make_op("Add", ["2x3", "3"], auto_broadcast="none")], "auto_broadcast is none"),
        ([make_op("Select", ["boolean 2x3", "3", "3"])], "cond .* does not broadcast"),
        ([make_op("MatMul", ["2x3", "4x5"])], r"MatMul\): .*3 columns"),
        ([make_op("Convolution", [X, "3x2x4x6"], **CONV)], r"Convolution\): .*Is groups=1 meant"),
        ([make_op("Convolution", [X, "3x2x2x6", "1"], **CONV)], r"bias has shape \[1\]"),
        (
            [make_op("ConvTranspose", [X, "3x2x3x4"], **CONV, output_padding=[0, 1])],
            "must be below",
        ),
        (
            [make_op("ConvolutionBackwardData", [X, "3x2x2x4"], **CONV)],
            "needs the result's 4 extents",
        ),
        ([make_op("MaxPoolBackward", [X, X], **POOL)], "diff_dst has shape"),
        (
            [make_op("MaxPool", [X], **make_window_attributes(kernel=[2, 2], pads_begin=[-1, 0]))],
            "negative",
        ),
        ([make_op("Interpolate", [X], mode="linear", sizes=[2, 2], scales=[1, 1])], "either sizes"),
        ([make_op("LayerNorm", [X, "4", "4"])], "has 1 outputs, but keep_stats requires 3"),
        ([make_op("StaticReshape", [X], shape=[0, -1], special_zero=0)], "cannot be reshaped"),
        ([make_op("Quantize", [X], ["s8"], scales=[0])], "a scale is zero"),
        ([make_op("Quantize", [X], ["s8"], scales=[1, 2])], "has 2 scales, but per_tensor needs 1"),
        ([make_op("Quantize", [X], ["f8_e4m3"], scales=[1], zps=[3])], "no zero point"),
        (
            [make_op("ReLU", ["1=3"], ["2=3"]), make_op("Abs", ["2=3"], ["1=3"], id=7)],
            r"cycle: .*7 \(Abs\)",
        ),
        (
            [make_op("ReLU", ["3"], ["3"]), make_op("Abs", ["1=4"], ["2=4"], id=7)],
            r"7 \(Abs\): tensor 1 has shape",
        ),
        (
            [make_op("ReLU", ["3"]), make_op("Abs", ["3"], id=7)],
            "tensor 1 is also produced by op 0",
        ),
        (
            [make_op("ReLU", ["3"]), make_op("Abs", ["1=3"], ["2=3"])],
            "another operator has this id",
        ),
        ([make_op("ReLU", ["99999999x99999999"])], "exceeds the limit"),
        ([], "not a oneDNN Graph dump"),
    ],
)
def test_an_invalid_graph_is_rejected_with_its_operator_and_cause(tmp_path, ops, message):
    with pytest.raises(JaxrefError, match=f"graph.json: .*{message}"):
        load_dump(tmp_path, *ops)


def test_wildcard_is_rejected_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match=r"op 0 \(Wildcard\)"):
        load_dump(tmp_path, make_op("Wildcard", [X]))


@pytest.mark.parametrize("text", ['{"graph": [{"id": 0,', '{"graph": ' + "[" * 100_000])
def test_malformed_json_is_rejected(tmp_path, text):
    (tmp_path / "graph.json").write_text(text)
    with pytest.raises(JaxrefError, match="not valid JSON"):
        jaxref.load(tmp_path / "graph.json")


def test_every_graph_of_the_corpus_loads(corpus):
    paths = sorted((corpus / "onednn").rglob("*.json"))
    assert len([jaxref.load(path).outputs[0] for path in paths]) == 250
