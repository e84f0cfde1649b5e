from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import jaxref
from jaxref.errors import UnsupportedError
from jaxref.targets import onnxruntime

LAYERS = """g (float[N, 40] x) => (float[N, 40] y) {
    [first] a = MatMul(x, w)
    [gate] b = Relu(a)
    [second] y = MatMul(b, w)
}"""


def load_model(directory, text, weights=(), **options):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights)
    onnx.save(model, directory / "model.onnx", **options)
    return jaxref.load(directory / "model.onnx")


@pytest.fixture
def layers(tmp_path, rng, peer):
    peer("onnxruntime")
    w, x = (rng.standard_normal(shape, np.float32) for shape in ((40, 40), (2, 3, 40)))
    return load_model(tmp_path, LAYERS, [("w", w)], save_as_external_data=True), x, w


def test_returns_intermediates_of_a_model_with_external_weights(layers):
    model, x, w = layers
    graph = model.bind(x)[0]
    results = onnxruntime.run(model.file, graph, [{"x": item} for item in x], ["a"])
    np.testing.assert_allclose([item["a"] for item in results], x @ w, atol=1e-4)


def test_gets_the_weights_that_were_loaded_through_symlinks(tmp_path, rng, peer):
    peer("onnxruntime")
    w, x = (rng.standard_normal(shape, np.float32) for shape in ((40, 40), (3, 40)))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    load_model(blobs, LAYERS, [("w", w)], save_as_external_data=True, location="weights")
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"{name}.blob"))
    model = jaxref.load(snapshot / "model.onnx")
    (snapshot / "weights").write_bytes(bytes(w.nbytes))
    [result] = onnxruntime.run(model.file, model.bind(x)[0], [{"x": x}], ["a"])
    np.testing.assert_allclose(result["a"], x @ w, atol=1e-4)


def test_gets_an_input_that_overrides_an_initializer(tmp_path, peer):
    peer("onnxruntime")
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    x = np.float32([1, 2])
    model = load_model(tmp_path, text, [("w", 10 * x)])
    for inputs, expected in (({"x": x}, [11, 22]), ({"x": x, "w": x}, [2, 4])):
        [result] = onnxruntime.run(model.file, model.bind(inputs)[0], [inputs], [])
        assert result["y"].tolist() == expected


def test_a_batch_passes_and_a_changed_layer_is_located(layers):
    model, x, _ = layers
    assert jaxref.check(model, x, target="onnxruntime").passed
    model.file.proto.graph.node[1].op_type = "LeakyRelu"
    report = jaxref.check(model, x, target="onnxruntime", budget=0)
    assert [fault.node.name for fault in report.faults] == ["gate"]


@pytest.mark.parametrize("name", ["bfloat16", "float8e5m2", "float8e4m3fn"])
def test_exchanges_types_that_numpy_lacks(tmp_path, peer, name):
    peer("onnxruntime")
    model = load_model(tmp_path, f"g ({name}[3] x) => ({name}[3] y) {{ y = Identity(x) }}")
    x = np.array([0.75, -np.inf, 3]).astype(getattr(ml_dtypes, name.replace("8e", "8_e")))
    [result] = onnxruntime.run(model.file, model.graph, [{"x": x}], [])
    assert result["y"].dtype == x.dtype
    np.testing.assert_array_equal(result["y"].astype(float), x.astype(float))


def test_a_model_that_onnxruntime_has_no_kernel_for_is_unsupported(tmp_path, peer):
    peer("onnxruntime")
    model = load_model(tmp_path, "g (bfloat16[3] x) => (bfloat16[3] y) { y = Erf(x) }")
    with pytest.raises(UnsupportedError, match=r"onnxruntime cannot load the model: .*Erf"):
        jaxref.check(model, target="onnxruntime")


def test_its_result_without_vnni_is_diagnosed_as_pair_saturation(tmp_path):
    """benchmarks/onnx_pair_saturation.py recorded it from onnxruntime 1.32."""
    text = "g (uint8[8, 32] a, int8[32, 16] b) => (int32[8, 16] y) { y = MatMulInteger(a, b) }"
    recorded = dict(np.load(Path(__file__).with_name("onnxruntime_haswell.npz")))
    actual = recorded.pop("y")
    [fault] = jaxref.check(load_model(tmp_path, text), recorded, actual).faults
    assert (fault.node.kind, fault.cause) == ("MatMulInteger", "pair_saturation")


def test_only_the_named_tensors_of_a_target_are_checked(peer, tmp_path):
    onnx = peer("onnx")
    peer("onnxruntime")
    text = "g (float[4] x) => (float[4] y, float[4] z) { h = Relu(x) y = Neg(h) z = Abs(x) }"
    proto = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 13]>' + text)
    onnx.save(proto, tmp_path / "two.onnx")
    report = jaxref.check(jaxref.load(tmp_path / "two.onnx"), target="onnxruntime", outputs=["h"])
    assert (report.passed, list(report.tensors)) == (True, ["h"])
