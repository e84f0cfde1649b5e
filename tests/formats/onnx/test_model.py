"""Reading models: dimensions, functions, files, and rejected inputs."""

import re

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jaxref
from jaxref.api.files.sources import read_sources
from jaxref.api.files.storage import Storage
from jaxref.errors import JaxrefError
from jaxref.formats import onnx as onnx_format

from .models import make_single_node_model, parse_model, save_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FLATTEN_MODEL = """g (float[rows, columns] x, float[columns] b) => (float[n] y) {
    shape = Shape(x)
    count = ReduceProd(shape)
    sum = Add(x, b)
    y = Reshape(sum, count)
}"""
SCALE_MODEL = "g (float[2, 3] x) => (float[2, 3] y) { y = Mul(x, w) }"


def test_shape_inputs_and_outputs_may_share_one_mapping(tmp_path):
    text = "g (float[2, 3] x, int64[1] shape) => (float[n] y) { y = Reshape(x, shape) }"
    model = jaxref.load(save_model(parse_model(text), tmp_path))
    tensors = {"x": X, "shape": np.int64([6]), "y": X.ravel()}
    assert jaxref.check(model, tensors, tensors).passed


@pytest.fixture
def load(tmp_path):
    return lambda text, **weights: jaxref.load(save_model(parse_model(text, **weights), tmp_path))


def test_named_dimensions_are_bound_from_the_inputs_and_shapes_are_folded(load):
    model = load(FLATTEN_MODEL)
    for x in (X, X.T):
        graph = model.bind([x, x[0]])[0]
        assert [node.operator.name for node in graph.nodes] == ["add", "reshape"]
        assert graph is model.bind([x + 1, x[0]])[0]
        np.testing.assert_array_equal(model.run([x, x[0]])["y"], (x + x[0]).ravel())


def test_an_extra_leading_axis_is_a_batch_axis(load):
    assert load(FLATTEN_MODEL).run([np.stack([X] * 5), X[0]])["y"].shape == (5, 6)


def test_a_dimension_cannot_have_two_extents(load):
    with pytest.raises(JaxrefError, match="columns is 2 in input 'b', but 3 in input 'x'"):
        load(FLATTEN_MODEL).run([X, X[:, 0]])


def test_options_bind_named_dimensions(tmp_path):
    path = save_model(parse_model(FLATTEN_MODEL), tmp_path)
    assert jaxref.load(path, rows="4", columns=5).outputs[0].shape == (20,)
    with pytest.raises(JaxrefError, match=r"'row' is not one of .*\['columns', 'rows'\]"):
        jaxref.load(path, row="4")
    with pytest.raises(JaxrefError, match="rows must be a non-negative integer"):
        jaxref.load(path, rows="-1")


def test_a_model_incompatible_with_the_default_extents_still_runs(load):
    model = load("g (float[a, b] x) => (float[6] y) { y = Reshape(x, to) }", to=[6])
    assert model.run(X)["y"].shape == (6,)
    with pytest.raises(JaxrefError, match="free dimensions defaulted to"):
        model.seeded_inputs()


def test_a_small_input_may_determine_a_shape(load):
    model = load(
        "g (float[2, 3] x, int64[2] s) => (float[a, b] y) { t = Abs(s) y = Reshape(x, t) }"
    )
    assert [model.run([X, np.array(s)])["y"].shape for s in ([-3, 2], [1, 6])] == [(3, 2), (1, 6)]
    with pytest.raises(JaxrefError, match="all samples must share it"):
        model.run([X, np.array([[3, 2], [1, 6]])])


def test_an_initializer_is_the_default_of_the_input_of_its_name(load, tmp_path):
    text = "g (float[n] w, float[2, 3] x) => (float[2, 3] y) { y = Mul(x, w) }"
    model = load(text, w=np.float32([2]))
    assert [spec.name for spec in model.inputs] == ["x"]
    np.testing.assert_array_equal(model.run({"x": X, "w": X[1]})["y"], X * X[1])
    np.testing.assert_array_equal(model.run(X)["y"], 2 * X)
    np.testing.assert_array_equal(model.run({"x": X, "w": X})["y"], X * X[:, None])
    for index, values in enumerate((X[1], X)):
        onnx.save_tensor(numpy_helper.from_array(values), tmp_path / f"input_{index}.pb")
    inputs = read_sources(model, [str(tmp_path)], ["x"], "input")
    np.testing.assert_array_equal(model.run(inputs)["y"], X * X[1])


def test_one_directory_may_contain_an_overriding_input_and_the_output(load, tmp_path):
    model = load("g (float[2, 3] x, float[3] w) => (float[2, 3] y) { y = Mul(x, w) }", w=X[0])
    directory, storage = tmp_path / "tensors", Storage()
    directory.mkdir()
    for name, values in {"x": X, "w": X[1], "y": X * X[1]}.items():
        values.tofile(directory / f"{name}.bin")
    inputs = read_sources(model, [str(directory)], ["x"], "input", storage)
    actual = read_sources(model, [str(directory)], ["y"], "actual", storage)
    assert list(actual) == ["y"]
    assert jaxref.check(model, inputs, actual).passed


def test_an_input_may_override_an_initializer_that_determines_a_shape(load):
    text = "g (float[2, 3] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }"
    model = load(text, s=[1, 6])
    cases = {"x": X}, {"x": X, "s": np.array([3, 2])}, {"x": X}
    assert [model.run(inputs)["y"].shape for inputs in cases] == [(1, 6), (3, 2), (1, 6)]


def test_seeded_token_ids_and_masks_are_valid(load):
    text = """g (int64[b, s] ids, int64[b, s] attention_mask) => (float[b, s] y) {
        words = Gather(table, ids)
        mask = Cast <to = 1> (attention_mask)
        y = Mul(words, mask)
    }"""
    inputs = load(text, table=np.ones(7, np.float32)).seeded_inputs(samples=9)
    assert np.unique(inputs["ids"]).tolist() == list(range(7))
    assert np.unique(inputs["attention_mask"]).tolist() == [0, 1]
    assert inputs["attention_mask"][..., 0].all()


def test_gradients_propagate_through_a_qdq_pair(load):
    text = """g (float[2] x) => (float[2] y) {
        q = QuantizeLinear(x, scale)
        y = DequantizeLinear(q, scale)
    }"""
    function = load(text, scale=np.float32(0.1)).function
    assert jax.grad(lambda x: function(x).sum())(np.float32([1, 99])).tolist() == [1, 0]


def test_local_functions_are_inlined(load):
    text = """g (float[2, 3] x) => (float[2, 3] y) { y = local.Twice <slope = 0.5> (x) }
    <domain: "local", opset_import: ["" : 21]>
    Twice <slope> (a) => (c) { b = Neg(a) c = LeakyRelu <alpha: float = @slope> (b) }"""
    model = load(text)
    assert [source.kind for source in model.graph.sources] == ["Neg", "LeakyRelu"]
    np.testing.assert_array_equal(model.run(X)["y"], -X / 2)


def make_nested_functions(depth, calls):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    steps = "b = local.F{0}(a) c = local.F{0}(b)" if calls == 2 else "c = local.F{0}(a)"
    functions = [f"{header} F{n} (a) => (c) {{ {steps.format(n + 1)} }}" for n in range(depth)]
    return "g (float x) => (float y) { y = local.F0(x) }" + "".join(functions)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "g (float[2] x) => (float y) { a = NonZero(x) b = SequenceConstruct(x) c = Det(x)"
            " d = Loop(x) e = StringConcat(x, x) y = local.Mine(x) }",
            "Det, Loop (control flow), NonZero (data-dependent shape), SequenceConstruct"
            " (sequences), StringConcat (strings), local.Mine (not a standard operator)",
        ),
        (
            "g (float[99] x) => (float[n] y) { s = ArgMax(x) [r] y = Reshape(x, s) }",
            "op r (Reshape): the operand 'shape' depends on the input 'x'",
        ),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", "type string is not supported"),
        ("g (seq(float[2]) x) => (float y) { y = Identity(x) }", "sequence values are not"),
        ("g (float[2] x) => (float[2] y) { y = Elu <alfa = 2.0> (x) }", "did you mean 'alpha'?"),
        ("g (float[2] x) => (float[2] y) { y = Elu <alpha = 2> (x) }", "must be of type FLOAT"),
        ('g (float x) => (float y) { y = Gelu <approximate = "fast"> (x) }', "'fast' is not one"),
        ("g (float[2] x) => (float[4] y) { y = Concat(x, x) }", "attribute axis is missing"),
        ("g (float x, int32 n) => (float y) { y = Add(x, n) }", "must be float32 to match"),
        ("g (int32 x) => (int32 y) { y = Sqrt(x) }", "X cannot be int32"),
        ("g (float x) => (float y) { y = Add(x) }", "got 1 inputs, expected at least 2"),
        ("g (float x) => (float y) { y = Add(x, y) }", "input 'y' depends on this op"),
        ("g (float x) => (float y) { y = Neg(x) y = Abs(x) }", "'y' is defined twice"),
        ("g (float x) => (float z) { y = Neg(x) }", "no op produces the output 'z'"),
        (
            "g (float x) => (double y) { y = Neg(x) }",
            "declared float64, but is inferred as float32",
        ),
        ("g (float[2] x) => (float[3] y) { y = Neg(x) }", "declared [3], but is inferred as [2]"),
        ("g (float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }", "op y (Add): "),
        (make_nested_functions(40, 2), "exceeds the limit of 262,144 nodes"),
        (make_nested_functions(70, 1), "64 nested functions"),
        (make_nested_functions(2, 1).replace("F2", "F0"), "calls itself"),
    ],
    ids=lambda value: value[-24:],
)
def test_invalid_models_are_rejected_at_load_time_with_the_cause(load, text, message):
    with pytest.raises(JaxrefError, match=r"model\.onnx: .*" + re.escape(message)):
        load(text)


@pytest.mark.parametrize(("opset", "message"), [(6, "version in opset 6"), (999, "upgrade onnx")])
def test_unsupported_opsets_are_rejected(tmp_path, opset, message):
    with pytest.raises(JaxrefError, match=message):
        jaxref.load(save_model(make_single_node_model("Add", [X, X], opset)[0], tmp_path))


def test_missing_onnx_package_error_names_the_install_command(load, monkeypatch):
    monkeypatch.setattr(onnx_format, "find_spec", lambda _name: None)
    with pytest.raises(JaxrefError, match="pip install onnx"):
        load(SCALE_MODEL, w=X)


def test_corrupted_files_load_or_raise_jaxref_error(tmp_path, rng):
    text = """g (float[1, 1, 2, 3] x) => (float[1, 1, 1, 2] y) {
        a = Conv <strides = [1, 1], pads = [0, 0, 0, 0]> (x, w)
        y = Softmax <axis = 3> (a)
    }"""
    data = parse_model(text, w=np.ones((1, 1, 2, 2), np.float32)).SerializeToString()
    offsets = rng.integers(1, len(data), 300)
    corrupted = [data[:offset] + rng.bytes(1) + data[offset + 1 :] for offset in offsets]
    rejected = 0
    for content in corrupted + [data[:offset] for offset in offsets[:30]]:
        (tmp_path / "model.onnx").write_bytes(content)
        try:
            assert jaxref.load(tmp_path / "model.onnx").outputs
        except JaxrefError:
            rejected += 1
    assert rejected > 200


def write_external_weight_model(directory, **entries):
    model = parse_model(SCALE_MODEL)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[2, 3], data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    directory.mkdir(exist_ok=True)
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory / "model.onnx"


def test_external_weights_are_read_from_the_model_directory(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"skip" + X.tobytes())
    model = jaxref.load(write_external_weight_model(tmp_path, location="w.bin", offset=4))
    assert tmp_path / "w.bin" in model.file.list_source_paths()
    np.testing.assert_array_equal(model.run(X)["y"], X * X)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../secret.bin"}, "outside the model's directory"),
        ({"location": "{}/secret.bin"}, "outside the model's directory"),
        ({"location": "link.bin"}, "outside the model's directory"),
        ({"location": "absent.bin"}, "not a file in the model's directory"),
        ({"location": "w.bin", "offset": 4}, "requires 24 bytes, got length=24 at offset=4"),
        ({"location": "w.bin", "length": "many"}, "invalid external_data"),
    ],
)
def test_invalid_external_weights_are_rejected(tmp_path, entries, message):
    entries = {key: str(value).format(tmp_path) for key, value in entries.items()}
    path = write_external_weight_model(tmp_path / "inner", **entries)
    for file in (tmp_path / "secret.bin", path.with_name("w.bin")):
        file.write_bytes(X.tobytes())
    path.with_name("link.bin").symlink_to(tmp_path / "secret.bin")
    with pytest.raises(JaxrefError, match=f"tensor 'w': .*{message}"):
        jaxref.load(path)


def test_an_external_constant_is_read_once_on_loading(tmp_path):
    proto = parse_model("g (float[n, 3] x) => (float[n, 3] y) { y = Mul(x, w) }")
    value = numpy_helper.from_array(X[1], "w")
    proto.graph.node.append(helper.make_node("Constant", [], ["w"], value=value))
    options = {"location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    model = jaxref.load(save_model(proto, tmp_path, save_as_external_data=True, **options))
    (tmp_path / "w.bin").unlink()
    np.testing.assert_array_equal(model.run(X)["y"], X * X[1])


def test_a_truncated_weight_is_rejected(tmp_path):
    model = parse_model(SCALE_MODEL)
    model.graph.initializer.add(name="w", data_type=22, dims=[2**40], raw_data=b"1234")
    with pytest.raises(JaxrefError, match="do not match int4"):
        jaxref.load(save_model(model, tmp_path))


def test_a_test_data_set_is_read_by_name_or_else_by_number(load, tmp_path):
    model, directory = load(FLATTEN_MODEL), tmp_path / "test_data_set_0"
    directory.mkdir()
    files = {"input_0": (X, ""), "input_1": (X[0], "b"), "output_0": ((X + X[0]).ravel(), "old")}
    for stem, (values, name) in files.items():
        onnx.save_tensor(numpy_helper.from_array(values, name), directory / f"{stem}.pb")
    inputs = read_sources(model, [str(directory)], ["x", "b"], "input")
    for source in (directory, directory / "output_0.pb", f"y={directory}/output_0.pb"):
        actual = read_sources(model, [str(source)], ["y"], "actual")
        assert jaxref.check(model, inputs, actual).passed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX tensor"),
        (b"\xff\xff", "does not parse"),
        (helper.make_tensor("x", 8, [1], [b"a"]).SerializeToString(), "string is not supported"),
    ],
)
def test_an_invalid_tensor_file_is_rejected(load, tmp_path, content, message):
    (tmp_path / "x.pb").write_bytes(content)
    with pytest.raises(JaxrefError, match=rf"x\.pb: .*{message}"):
        read_sources(load(SCALE_MODEL, w=X), [str(tmp_path / "x.pb")], ["x"], "input")
