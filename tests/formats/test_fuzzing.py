import json
import sys

import pytest

import jaxref
from benchmarks.fuzzing import fuzz_reader
from benchmarks.fuzzing_seeds import DATA, READERS
from jaxref.errors import JaxrefError
from jaxref.formats.onednn import list_cases

ATTENTION = DATA / "onednn" / "attention.json"


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit reads /proc")
@pytest.mark.parametrize("reader", READERS)
def test_corrupt_input_is_read_or_rejected(reader, tmp_path, peer):
    if reader == "onnx":
        peer("onnx")
    outcomes, failures = fuzz_reader(reader, 40 if reader == "tosa" else 150, 0, tmp_path)
    assert not failures
    assert outcomes["read"] and outcomes["rejected"]


def test_an_unpaired_surrogate_is_rejected(tmp_path):
    (tmp_path / "g.json").write_text(ATTENTION.read_text().replace('"f32"', r'"\ud800"'))
    with pytest.raises(JaxrefError, match=r"g.json: op 0 \(MatMul\): .*surrogates"):
        jaxref.load(tmp_path / "g.json")


def test_a_nul_in_a_batch_file_is_rejected(tmp_path):
    (tmp_path / "b").write_text("--reset\n--batch=a\0b")
    with pytest.raises(JaxrefError, match="line 2: found a NUL"):
        list_cases(tmp_path / "b")


def test_a_path_that_is_too_long_is_rejected(tmp_path):
    with pytest.raises(JaxrefError, match="too long"):
        jaxref.load(tmp_path / ("x" * 300))


@pytest.mark.parametrize("name", ["", "a\0"])
def test_a_tosa_test_must_name_files(name, tmp_path):
    (tmp_path / "desc.json").write_text(json.dumps({"tosa_file": name}))
    with pytest.raises(JaxrefError, match="is not the name of a file"):
        jaxref.load(tmp_path)


def test_a_huge_window_is_rejected():
    with pytest.raises(JaxrefError, match=r"op 0 .* pads_begin=.* exceeds the limit"):
        jaxref.load(ATTENTION, op_attrs=f"0:pads_begin:1x{2**40}")


def test_broadcasting_scales_has_a_channel_limit(tmp_path):
    scales = {"type": "f32[]", "value": [1.0]}
    op = {
        "id": 0,
        "kind": "Dequantize",
        "attrs": {"qtype": {"type": "string", "value": "per_channel"}, "scales": scales},
        "inputs": [{"id": 0, "dtype": "s8", "shape": [1, 1]}],
        "outputs": [{"id": 1, "dtype": "f32", "shape": [1, 1]}],
    }
    (tmp_path / "g.json").write_text(json.dumps({"graph": [op]}))
    with pytest.raises(JaxrefError, match="1,048,577 channels exceeds the limit"):
        jaxref.load(tmp_path / "g.json", in_shapes=f"0:1x{2**20 + 1}")


def test_reflect_padding_has_a_repetition_limit(tmp_path, peer):
    onnx = peer("onnx")
    text = """<ir_version: 10, opset_import: ["" : 21]> g (float[2] x) => (float[N] y)
        <int64[2] p = {0, 513}> { y = Pad<mode="reflect">(x, p) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    with pytest.raises(JaxrefError, match=r"Pad.* more than the limit of 256 times"):
        jaxref.load(tmp_path / "m.onnx")
