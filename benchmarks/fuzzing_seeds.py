"""For each reader, a function that writes valid files, and returns them with the reader."""

import json
import shutil
from pathlib import Path

import numpy as np

import jaxref
from benchmarks.tosa_writer import Block, create_single_op_graph, write_graph
from jaxref.formats.onednn import list_cases
from jaxref.tensors import Descriptor, Quantization, TensorSpec, read_raw, write_raw
from jaxref.tensors.io.archives import ARCHIVES
from jaxref.tensors.io.files import read_npy

DATA = Path(__file__).parent.parent / "data"
VALUES = np.arange(6, dtype="f4").reshape(2, 3)
ONNX_GRAPHS = (
    """(float[N,2,6,6] x) => (float[N,18] y) <float[2,2,1,1] w = {1,2,3,4}, int64[2] s = {0,-1}> {
        a = Conv<strides=[1,1], pads=[0,0,0,0], dilations=[1,1], group=1>(x, w)
        b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        c = Reshape(b, s)
        y = Softmax<axis=-1>(c) }""",
    """(float[2,3] x) => (float[4,14] y) <int64[4] p = {0,1,0,3}, float[2] s = {2,2}> {
        a = Pad<mode="reflect">(x, p)
        b = Resize<mode="linear">(a, , s)
        y = local.Twice(b) }
    <domain: "local", opset_import: ["" : 21]> Twice(a) => (b) { b = Add(a, a) }""",
    """(float[4,3] x) => (int8[2,3] y) <int64 a = {0}, int64 b = {2}, float w = {1}, int8 z = {3}> {
        c = Constant<value_int=1>()
        i = Range(a, b, c)
        g = Gather<axis=0>(x, i)
        y = QuantizeLinear(g, w, z) }""",
)


def _write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def _load_graph(path, **options):
    return jaxref.load(path, **options).graph


def create_onednn_seeds(directory):
    return sorted((DATA / "onednn").glob("*.json")), _load_graph


def create_batch_seeds(directory):
    shutil.copytree(DATA / "onednn", directory, dirs_exist_ok=True)
    (directory / "flags.batch").write_text(
        "--mb=2 --op-attrs=0:transpose_b:1 --attr-fpmath=bf16:true --tensor-property=0:constant\n"
        "--in-shapes=0:2x4x40x8*acbd+1:2x4x40x8*1280x320x8x1+2:2x4x40x8 --case=attention.json\n"
        "--reset --batch=attention.batch\n"
    )

    def read_file(path):
        for case in list_cases(path)[:3]:
            _load_graph(case.path, **case.options)

    return sorted(directory.glob("*.batch")), read_file


def create_tosa_seeds(directory):
    return [DATA / "digits_int8.tosa"], _load_graph


def create_tosa_json_seeds(directory):
    operands = ["x i8 1 4 4 2", ("i8", np.ones((2, 1, 1, 2))), ("i32", [1, 2]), *[("i8", [0])] * 2]
    window = {"pad": [0] * 4, "stride": [1, 1]}
    main = create_single_op_graph(
        "CONV2D", operands, "a i32 1 4 4 2", **window, dilation=[1, 1], acc_type="INT32"
    )
    scaling = [
        main.add_constant(*x) for x in [("i32", [1 << 30]), ("i8", [31]), ("i32", [0]), ("i8", [0])]
    ]
    main.op("RESCALE", ["a", *scaling], "b i8 1 4 4 2", scale32=True, rounding_mode="SINGLE_ROUND")
    main.op("MAX_POOL2D", ["b"], "c i8 1 3 3 2", **window, kernel=[2, 2], nan_mode="PROPAGATE")
    main.op("TRANSPOSE", ["c"], "y i8 1 2 3 3", perms=[0, 3, 1, 2])
    branch = Block("branch")
    branch.op("ADD", [branch.input("a f32 2"), branch.tensor("v f32 2", variable=True)], "b f32 2")
    calls = {"then_graph": "branch", "else_graph": "branch"}
    choice = create_single_op_graph("COND_IF", ["c bool 1", "x f32 2"], "y f32 2", **calls)
    graphs = {"net.json": [main], "choice.json": [choice, branch]}
    return [
        write_graph(*blocks, path=directory / name) for name, blocks in graphs.items()
    ], _load_graph


def create_desc_seeds(directory):
    write_graph(
        create_single_op_graph("ADD", ["a f32 2 3", "b f32 2 3"], "y f32 2 3"),
        path=directory / "g.json",
    )
    np.save(directory / "a.npy", VALUES)
    data = _write_json(directory / "b.json", {"type": "float32", "data": VALUES.tolist()})
    files = {"ifm_name": ["a", "b"], "ifm_file": ["a.npy", "b.npy"], "ofm_file": ["a.npy"]}
    test = _write_json(directory / "desc.json", {"tosa_file": "g.json", "ofm_name": ["y"], **files})

    def read_file(path):
        model = jaxref.load(path if path.name.endswith(test.name) else test)
        model.bind(None)
        model.file.read_tensors(directory if path.name.endswith(test.name) else path, "actual")

    return [test, data], read_file


def create_onnx_seeds(directory):
    from onnx import parser, save

    paths = [directory / f"{index}.onnx" for index in range(len(ONNX_GRAPHS))]
    for path, text in zip(paths, ONNX_GRAPHS, strict=True):
        header = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]> g '
        save(parser.parse_model(header + text), path)
    return paths, _load_graph


def create_profile_seeds(directory):
    tables = {"kinds": {"RESCALE": ["float_rescale"]}, "nodes": {"p": "average_divisor:padded"}}
    return [_write_json(directory / "profile.json", {"version": 1, **tables})], jaxref.Profile.load


def _write_raw_file(directory):
    specs = (
        TensorSpec("x", (1, 3, 2, 2), "i8", "NCHW", Quantization((1, 2, 3), 0, 1), tag="nChw4c"),
        TensorSpec("y", (2, 3), "f16", strides=(4, 1)),
        TensorSpec("z", (1, 3), "int4", aliases=("w",)),
    )
    tensors = {spec.name: np.ones((2, *spec.shape), spec.dtype) for spec in specs}
    write_raw(directory / "data.bin", specs, tensors, 2, align=4)
    Descriptor(specs, 2, 4).write(directory / "tensors.json")
    return directory / "data.bin", directory / "tensors.json"


def _read_raw(data, descriptor_path):
    descriptor = Descriptor.read(descriptor_path)
    tensors = read_raw(data, descriptor.tensors, descriptor.samples, align=descriptor.align)
    return [np.asarray(values[(slice(4),) * values.ndim]) for values in tensors.values()]


def create_descriptor_seeds(directory):
    data, descriptor_path = _write_raw_file(directory)
    return [descriptor_path], lambda path: _read_raw(data, path)


def create_raw_seeds(directory):
    data, descriptor_path = _write_raw_file(directory)
    return [data], lambda path: _read_raw(path, descriptor_path)


def create_npy_seeds(directory):
    np.save(directory / "x.npy", VALUES)
    return [directory / "x.npy"], read_npy


def create_npz_seeds(directory):
    np.savez(directory / "plain.npz", x=VALUES, y=VALUES.T)
    np.savez_compressed(directory / "small.npz", x=VALUES, y=VALUES.T)
    return sorted(directory.glob("*.npz")), ARCHIVES[".npz"]


def create_safetensors_seeds(directory):
    entry = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    header = json.dumps({"x": entry, "__metadata__": {"format": "np"}}).encode()
    path = directory / "x.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + VALUES.tobytes())
    return [path], ARCHIVES[".safetensors"]


READERS = {
    "onednn": create_onednn_seeds,
    "batch": create_batch_seeds,
    "tosa": create_tosa_seeds,
    "tosa_json": create_tosa_json_seeds,
    "desc": create_desc_seeds,
    "onnx": create_onnx_seeds,
    "profile": create_profile_seeds,
    "descriptor": create_descriptor_seeds,
    "raw": create_raw_seeds,
    "npy": create_npy_seeds,
    "npz": create_npz_seeds,
    "safetensors": create_safetensors_seeds,
}
