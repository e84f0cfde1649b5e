import json
import subprocess

import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, UnsupportedError
from jaxref.api.suites.runner import run_case
from jaxref.formats.base import Case
from jaxref.formats.tosa.elements import unpack_elements
from jaxref.formats.tosa.generated import tosa_generated as schema
from jaxref.formats.tosa.results import write_results
from jaxref.formats.tosa.rewriting import serialize_graph
from jaxref.targets.tosa import find_tools_directory

X = np.array([1, 2, 3], "int32")


@pytest.fixture
def adder(create_single_op):
    return create_single_op("ADD", ["x i32 3", ("i32", [10, 20, 30])], "y i32 3")


@pytest.fixture
def binary_path(peer, save_graph, adder, tmp_path):
    peer("tosa_tools")
    tools = find_tools_directory()
    command = [tools / "flatc", "--binary", "-o", tmp_path, tools / "tosa.fbs", save_graph(adder)]
    subprocess.run(command, check=True)
    return tmp_path / "graph.tosa"


@pytest.mark.parametrize("name", ["ad_int8", "kws_int8", "resnet8_int8", "resnet8_f32"])
def test_real_models_match_the_reference_model(corpus, name):
    stem = corpus / "mlperf-tiny" / name
    [y] = jaxref.load(f"{stem}.tosa").run(np.load(f"{stem}.input.npy")[0]).values()
    np.testing.assert_allclose(y, np.load(f"{stem}.output.npy")[0], rtol=0, atol=1e-5)


def test_no_convolution_or_rescale_of_a_real_model_needs_a_run_time_check(corpus):
    model = jaxref.load(corpus / "mlperf-tiny" / "resnet8_int8.tosa")
    assert model.inputs[0].layout == "NHWC"
    assert all(model.graph.tensors[rule.tensor].size <= 10 for rule in model.graph.requirements)


def test_binary_and_json_forms_give_the_same_result(binary_path):
    for path in (binary_path, binary_path.with_suffix(".json")):
        assert jaxref.load(path).run(X)["y"].tolist() == [11, 22, 33]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_may_have_a_byte_order_mark(save_graph, adder, encoding):
    path = save_graph(adder)
    path.write_text(path.read_text(), encoding)
    assert jaxref.load(path).run(X)["y"].tolist() == [11, 22, 33]


def test_tensor_data_may_follow_the_flatbuffer(binary_path):
    graph = schema.TosaGraphT.InitFromPackedBuf(binary_path.read_bytes())
    tensor = graph.regions[0].blocks[0].tensors[1]
    tensor.data, tensor.offset, tensor.size = None, 4096, 12
    content = serialize_graph(graph).ljust(4096, b"\0") + (7 * X).tobytes()
    binary_path.write_bytes(content)
    assert jaxref.load(binary_path).run(X)["y"].tolist() == [8, 16, 24]
    binary_path.write_bytes(content[:-1])
    with pytest.raises(JaxrefError, match="truncated"):
        jaxref.load(binary_path)


def test_a_truncated_file_is_reported_as_truncated(binary_path):
    content = binary_path.read_bytes()
    for length in range(8, len(content.rstrip(b"\0")), 3):
        binary_path.write_bytes(content[:length])
        with pytest.raises(JaxrefError, match="truncated"):
            jaxref.load(binary_path)


def test_a_corrupt_file_loads_or_gives_a_clear_error(binary_path, rng):
    content, rejected_count = np.frombuffer(binary_path.read_bytes(), np.uint8), 0
    for _ in range(300):
        changed = content.copy()
        changed[rng.integers(8, len(content))] = rng.integers(256)
        binary_path.write_bytes(changed.tobytes())
        try:
            jaxref.load(binary_path)
        except JaxrefError:
            rejected_count += 1
    assert rejected_count > 100


def test_an_unsupported_version_is_reported(save_graph, adder):
    with pytest.raises(UnsupportedError, match=r"TOSA 0\.80\.0"):
        jaxref.load(save_graph(adder, version=(0, 80, 0)))


def test_unsupported_operators_are_all_listed(load_graph, adder):
    adder.op("CUSTOM", ["y"], "z i32 3", operator_name="blur", domain_name="acme")
    adder.op("MATMUL_T", ["z", "z"], "w i32 3")
    with pytest.raises(UnsupportedError, match=r"CUSTOM \('acme.blur'\).*MATMUL_T \(TOSA 1.1\)"):
        load_graph(adder)


_FP8_ZEROS = [("e4m3", [0]), ("e5m2", [0])]
_F32_ZEROS = [("f32", [0])] * 2
_WINDOW = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1], "acc_type": "FP32"}


@pytest.mark.parametrize(
    ("kind", "operands", "output", "attributes"),
    [
        ("CAST", ["x bool 3"], "y f32 3", {}),
        ("GATHER", ["x bool 1 2 3", "i i32 1 4"], "y bool 1 4 3", {}),
        ("MATMUL", ["a e4m3 1 2 3", "b e5m2 1 3 4", *_FP8_ZEROS], "y f32 1 2 4", {}),
        ("MATMUL", ["a f32 5 2 3", "b f32 1 3 4", *_F32_ZEROS], "y f32 5 2 4", {}),
        ("MATMUL", ["a f32 2 3", "b f32 3 4", *_F32_ZEROS], "y f32 2 4", {}),
        (
            "CONV2D",
            ["x e4m3 1 2 2 3", "w e5m2 4 1 1 3", "b f32 4", *_FP8_ZEROS],
            "y f32 1 2 2 4",
            _WINDOW,
        ),
    ],
)
def test_a_1_1_feature_is_unsupported_in_a_1_1_file_and_illegal_in_a_1_0_file(
    save_graph, create_single_op, kind, operands, output, attributes
):
    block = create_single_op(kind, operands, output, **attributes)
    with pytest.raises(UnsupportedError, match=rf"{kind}.*need TOSA 1\.1"):
        jaxref.load(save_graph(block, version=(1, 1, 0)))
    with pytest.raises(JaxrefError, match="illegal"):
        jaxref.load(save_graph(block))


@pytest.mark.parametrize(
    ("kind", "operands", "output"),
    [
        ("CAST", ["x bool 3"], "y f16 3"),
        ("MATMUL", ["a f32 5 2 3", "b f32 2 3 4", *_F32_ZEROS], "y f32 5 2 4"),
    ],
)
def test_an_operation_that_1_1_also_forbids_is_illegal(
    save_graph, create_single_op, kind, operands, output
):
    with pytest.raises(JaxrefError, match="illegal"):
        jaxref.load(save_graph(create_single_op(kind, operands, output), version=(1, 1, 0)))


def test_a_block_scaled_tensor_is_not_read_without_its_scales(save_graph, create_single_op):
    block = create_single_op("CAST", ["x e4m3 32"], "y f32 32")
    block.data["tensors"][0] |= {"scale_type": "FP8UE8M0", "block_shape": "BLOCK_SHAPE_32"}
    with pytest.raises(UnsupportedError, match="block-scaled"):
        jaxref.load(save_graph(block, version=(1, 1, 0)))


def test_an_unknown_attribute_or_option_is_rejected(load_graph, create_single_op, adder):
    with pytest.raises(JaxrefError, match="axes"):
        load_graph(create_single_op("REVERSE", ["x i8 3"], "y i8 3", axes=0))
    with pytest.raises(JaxrefError, match="level=8k"):
        load_graph(adder, level="4k")


def test_int48_takes_six_bytes():
    data = np.frombuffer(bytes.fromhex("feffffffffff 000000000040"), np.uint8)
    assert unpack_elements(data, "i48", [2]).tolist() == [-2, 2**46]


def test_stored_inputs_are_read_from_npy_or_json(write_test, adder):
    directory = write_test(adder, {"x": X})
    assert jaxref.load(directory).run()["y"].tolist() == [11, 22, 33]
    (directory / "x.npy").unlink()
    with pytest.raises(JaxrefError, match=r"x\.npy.*missing"):
        jaxref.load(directory).run()
    (directory / "x.json").write_text(json.dumps({"type": "int32", "data": [0, 0, 1]}))
    assert jaxref.load(directory).run()["y"].tolist() == [10, 20, 31]


def test_uint8_is_accepted_only_for_an_unsigned_input(load_graph, create_single_op):
    operands = ["x i8 1", ("i32", [1 << 30]), ("i8", [30]), ("i8", [0]), ("i16", [0])]
    attributes = {"scale32": True, "rounding_mode": "SINGLE_ROUND"}
    x = np.array([200], "uint8")
    model = load_graph(
        create_single_op("RESCALE", operands, "y i16 1", input_unsigned=True, **attributes)
    )
    assert model.run(x)["y"].tolist() == [200]
    with pytest.raises(JaxrefError, match="uint8"):
        load_graph(create_single_op("RESCALE", operands, "y i16 1", **attributes)).run(x)


@pytest.mark.parametrize(("element", "header"), [("bf16", "<V2"), ("e4m3", "<V1"), ("e5m2", "|u1")])
def test_results_are_stored_as_arms_tools_store_them(write_test, create_single_op, element, header):
    directory = write_test(
        create_single_op("CAST", ["x f32 1"], f"y {element} 1"), {"x": np.ones(1, "f")}
    )
    write_results(directory / "desc.json", lambda file: jaxref.Model(file).run())
    assert f"'{header}'".encode() in (directory / "result.npy").read_bytes()
    jaxref.load(directory).run_to_folder(directory)
    assert np.load(directory / "y.npy").tobytes() == np.load(directory / "result.npy").tobytes()


@pytest.mark.parametrize(("rule", "expected"), [("WrongType", "pass"), ("WrongRank", "error")])
def test_a_negative_test_may_expect_a_1_0_rule_that_1_1_removes(
    write_test, save_graph, create_single_op, rule, expected
):
    block = create_single_op("CAST", ["x bool 1"], "y f32 1")
    fields = {"expected_failure": True, "test_details": {"ERRORIF": rule}}
    directory = write_test(block, {"x": np.ones(1, bool)}, **fields)
    save_graph(block, path=directory / "graph.json", version=(1, 1, 0))
    assert run_case(Case("cast", directory / "desc.json")).status == expected
