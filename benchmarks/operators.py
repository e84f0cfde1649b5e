"""The speedup of large single operators over Arm's reference model, in one process.

``python -m benchmarks.operators [REGEX]``. Weights are inputs, and each result is checked too.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tosa_tools.tosa_reference_model import run

import jaxref
from benchmarks.measuring import measure_seconds, print_table
from benchmarks.peers import suppress_stdout
from benchmarks.tosa_writer import LONG_NAMES, create_single_op_graph, write_graph
from jaxref.targets.tosa import find_tools_directory

# For each input type: the types of the weights, the result and the accumulator.
CONTRACTION_TYPES = {
    "i8": ("i8", "i32", "i32"),
    "i16": ("i8", "i48", "i48"),
    "bf16": ("bf16", "bf16", "f32"),
    "f32": ("f32", "f32", "f32"),
}
NAN_MODE = {"nan_mode": "PROPAGATE"}


def make_zero_point(element):
    return element, [-3 if element == "i8" else 0]


def rescale_int48_result(main, element, shape):
    """The reference model's Python binding cannot return int48, so such a result is rescaled."""
    if element == "i48":
        scaling = [("i16", [1 << 14]), ("i8", [24]), ("i48", [0]), ("i32", [0])]
        operands = ["y", *(main.add_constant(*constant) for constant in scaling)]
        main.op("RESCALE", operands, f"z i32 {shape}", rounding_mode="SINGLE_ROUND")
    return main


def make_convolution_builder(kind, x, w, y, **window):
    def build_graph(element):
        weight, result, accumulator = CONTRACTION_TYPES[element]
        operands = [f"x {element} {x}", f"w {weight} {w}", (result, [1])]
        operands += [make_zero_point(element), (weight, [0])]
        main = create_single_op_graph(
            kind, operands, f"y {result} {y}", acc_type=LONG_NAMES[accumulator], **window
        )
        return rescale_int48_result(main, result, y)

    return build_graph


def build_matmul(element):
    result = CONTRACTION_TYPES[element][2]
    operands = [
        f"a {element} 4 384 512",
        f"b {element} 4 512 384",
        make_zero_point(element),
        make_zero_point(element),
    ]
    return rescale_int48_result(
        create_single_op_graph("MATMUL", operands, f"y {result} 4 384 384"), result, "4 384 384"
    )


def make_pool_builder(kind):
    def build_graph(element):
        operands, attributes = [f"x {element} 2 113 113 64"], NAN_MODE
        if kind == "AVG_POOL2D":
            operands += [make_zero_point(element)] * 2
            attributes = {"acc_type": "INT32" if element.startswith("i") else "FP32"}
        window = {"kernel": [3, 3], "stride": [2, 2], "pad": [1] * 4}
        return create_single_op_graph(
            kind, operands, f"y {element} 2 57 57 64", **window, **attributes
        )

    return build_graph


def append_multiply(main, a, b, declaration):
    return main.op("MUL", [a, b, main.add_constant("i8", [0])], declaration)


def build_rms_norm(element):
    full_type, row_type = f"{element} 2048 768", f"{element} 2048 1"
    main = create_single_op_graph("IDENTITY", [f"x {full_type}"], f"copy {full_type}")
    main.op(
        "REDUCE_SUM",
        [append_multiply(main, "x", "copy", f"squares {full_type}")],
        f"sum {row_type}",
        axis=1,
    )
    mean = append_multiply(main, "sum", main.add_constant(element, [[1 / 768]]), f"mean {row_type}")
    append_multiply(main, "x", main.op("RSQRT", [mean], f"factor {row_type}"), f"y {full_type}")
    return main


def build_attention(element):
    full_type, row_type, zeros = ("f32 8 384 384", "f32 8 384 1", [make_zero_point(element)] * 2)
    operands = [f"q {element} 8 384 64", f"k {element} 8 64 384", *zeros]
    main = create_single_op_graph("MATMUL", operands, f"scores {full_type}")
    main.op("REDUCE_MAX", ["scores"], f"top {row_type}", axis=2, **NAN_MODE)
    main.op("EXP", [main.op("SUB", ["scores", "top"], f"shifted {full_type}")], f"e {full_type}")
    main.op(
        "RECIPROCAL", [main.op("REDUCE_SUM", ["e"], f"sum {row_type}", axis=2)], f"share {row_type}"
    )
    weights = append_multiply(main, "e", "share", f"p {full_type}")
    if element != "f32":
        weights = main.op("CAST", [weights], f"narrow {element} 8 384 384")
    values = main.input(f"v {element} 8 384 64")
    main.op("MATMUL", [weights, values, *(main.add_constant(*x) for x in zeros)], "y f32 8 384 64")
    return main


def make_unit_window(rank):
    return {"pad": [1] * 2 * rank, "stride": [1] * rank, "dilation": [1] * rank}


CASES = {
    "3x3 convolution": make_convolution_builder(
        "CONV2D", "2 56 56 64", "64 3 3 64", "2 56 56 64", **make_unit_window(2)
    ),
    "3-D convolution": make_convolution_builder(
        "CONV3D", "1 12 28 28 24", "32 3 3 3 24", "1 12 28 28 32", **make_unit_window(3)
    ),
    "depthwise convolution": make_convolution_builder(
        "DEPTHWISE_CONV2D", "2 112 112 96", "3 3 96 1", "2 112 112 96", **make_unit_window(2)
    ),
    "transposed convolution": make_convolution_builder(
        "TRANSPOSE_CONV2D", "1 40 40 64", "48 4 4 64", "1 80 80 48", out_pad=[-1] * 4, stride=[2, 2]
    ),
    "matmul": build_matmul,
    "average pool": make_pool_builder("AVG_POOL2D"),
    "max pool": make_pool_builder("MAX_POOL2D"),
    "RMS norm": build_rms_norm,
    "attention": build_attention,
}


def measure_speedup(main):
    tools = find_tools_directory()
    with tempfile.TemporaryDirectory() as directory:
        text = write_graph(main, path=Path(directory, "graph.json"))
        subprocess.run(
            [tools / "flatc", "-o", directory, "-b", tools / "tosa.fbs", text], check=True
        )
        file = text.with_suffix(".tosa")
        model, graph = jaxref.load(file), file.read_bytes()
    inputs, results = model.seeded_inputs(), []
    arrays = [x.view(np.uint16) if x.dtype.name == "bfloat16" else x for x in inputs.values()]
    with suppress_stdout():
        peer_seconds = measure_seconds(lambda: results.append(run(graph, arrays)[0][0]), 1)
    [spec] = model.outputs
    actual = np.frombuffer(results[0], spec.dtype).reshape(spec.shape)
    if not (report := jaxref.check(model, inputs, actual, budget=0)).passed:
        print(report, file=sys.stderr)
    return peer_seconds / measure_seconds(lambda: model.run(inputs), 5)


if __name__ == "__main__":
    rows = [
        [
            name,
            *(
                ""
                if element.startswith("i") and build in (build_rms_norm, build_attention)
                else measure_speedup(build(element))
                for element in CONTRACTION_TYPES
            ),
        ]
        for name, build in CASES.items()
        if re.search("".join(sys.argv[1:]), name)
    ]
    print_table(["Operator", "int8", "int16", "bf16", "f32"], rows, add_mean=False)
