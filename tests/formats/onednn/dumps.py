"""Builders of small dumps, and a catalogue that contains every kind."""

import json
import re

import jaxref
from jaxref.formats.onednn.attributes import ATTRIBUTE_TYPES

UNKNOWN = [-(2**63)]


def make_tensor(text, id):
    """``"2x3"``, ``"s8 2x3"``, ``"f32 -"`` for a scalar, ``"bf16"`` for an unknown shape, or
    ``"7=2x3"`` to set the id."""
    explicit_id, dtype, extents = re.fullmatch(r"(?:(\d+)=)?([a-z]\w+)? ?([-\dx]+)?", text).groups()
    shape = UNKNOWN if not extents else [int(n) for n in extents.split("x") if n != "-"]
    return {
        "id": int(explicit_id or id),
        "dtype": dtype or "f32",
        "shape": shape,
        "stride": UNKNOWN,
        "layout_type": "undef",
        "property_type": "undef",
    }


def make_op(kind, inputs, outputs=("f32",), id=0, **attributes):
    """Return an op. Its tensors are numbered from 0, inputs first, unless they specify ids."""
    tensors = [make_tensor(text, index) for index, text in enumerate([*inputs, *outputs])]
    return {
        "id": id,
        "name": kind,
        "kind": kind,
        "attrs": {
            name: {"type": ATTRIBUTE_TYPES[name], "value": x} for name, x in attributes.items()
        },
        "inputs": tensors[: len(inputs)],
        "outputs": tensors[len(inputs) :],
    }


def write_dump(directory, *ops, name="graph.json", **fields):
    path = directory / name
    path.write_text(
        json.dumps({"version": "3.13.0", "fpmath_mode": "strict", **fields, "graph": ops})
    )
    return path


def load_dump(directory, *ops, **options):
    return jaxref.load(write_dump(directory, *ops), **options)


def run_op(directory, op_record, *arrays):
    """Return the outputs of a graph of one operator."""
    return list(load_dump(directory, op_record).run(list(arrays)).values())


def make_window_attributes(**changes):
    return {"strides": [2, 1], "pads_begin": [1, 0], "pads_end": [2, 1], **changes}


X, NCX, THREE_OUTPUTS = "2x7x6x4", {"data_format": "NCX"}, ["f32"] * 3
CONV = make_window_attributes(dilations=[1, 2], groups=2)
UNGROUPED = make_window_attributes(dilations=[1, 2])
POOL = make_window_attributes(kernel=[3, 2])
ATTRIBUTES = {
    "Clamp": {"min": -0.3, "max": 0.7},
    "Elu": {"alpha": 0.7},
    "HardSigmoid": {"alpha": 0.7, "beta": 0.4},
    "LeakyReLU": {"alpha": 0.1},
    "Pow": {"beta": 1.5},
    "SoftPlus": {"beta": 2},
}
WITH_DST = ["Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh"]
WITH_BACKWARD = [*WITH_DST, "Abs", "GELU", "HardSigmoid", "HardSwish", "Mish", "SoftPlus"]
UNARY = [*WITH_BACKWARD, "Exp", "LeakyReLU", "Log", "Pow", "Reciprocal", "Round", "Square"]
BINARY = ["Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference"]
REDUCTIONS = ["L1", "L2", "Max", "Mean", "Min", "Prod", "Sum"]

CATALOGUE = [
    *(make_op(kind, [X], **ATTRIBUTES.get(kind, {})) for kind in UNARY),
    *(make_op(f"{kind}Backward", [X, X], **ATTRIBUTES.get(kind, {})) for kind in WITH_BACKWARD),
    *(
        make_op(f"{kind}Backward", [X, X], **ATTRIBUTES.get(kind, {}), use_dst=0)
        for kind in WITH_DST
    ),
    make_op("GELU", [X], mode="gelu_tanh"),
    make_op("GELUBackward", [X, X], mode="gelu_tanh"),
    *(make_op(kind, [X, "6x1"]) for kind in BINARY),
    make_op("Add", [X, "bf16 4"], ["f16"]),
    make_op("GreaterEqual", [X, "4"], ["boolean"]),
    make_op("Select", ["boolean 6x4", X, X]),
    make_op("BiasAdd", [X, "7"], **NCX),
    make_op("BiasAddBackward", [X]),
    make_op("PReLU", [X, "7"], **NCX),
    make_op("PReLU", [X, "4"], **NCX, per_channel_broadcast=0),
    make_op("PReLUBackward", [X, "4", X], ["f32", "f32"]),
    make_op("MatMul", ["3x1x9x5", "2x6x9", "6"], transpose_a=1, transpose_b=1),
    make_op("MatMul", ["9", "2x9x40"]),
    make_op("MatMul", ["bf16 8x9", "bf16 9x8"]),
    make_op("Convolution", [X, "3x2x2x6", "6"], **CONV),
    make_op("Convolution", [X, "6x2x2x3"], **CONV, weights_format="OIX", auto_pad="SAME_LOWER"),
    make_op("ConvolutionBackwardData", ["2x4x5x6", "3x2x2x6"], **CONV, dst_shape=[2, 7, 6, 4]),
    make_op("ConvolutionBackwardData", ["2x5x5x6", "3x2x4x6"], **UNGROUPED, dst_shape=[2, 8, 6, 4]),
    make_op("ConvolutionBackwardWeights", [X, "2x4x5x6"], **CONV, weights_shape=[3, 2, 2, 6]),
    make_op("ConvTranspose", [X, "3x2x3x4", "6"], **CONV, output_padding=[1, 0]),
    make_op("ConvTranspose", [X, "4x3x1x2"], **CONV, weights_format="IOX", auto_pad="SAME_UPPER"),
    make_op(
        "ConvTransposeBackwardData",
        ["2x12x6x6", "3x2x3x4"],
        **make_window_attributes(dilations=[1, 1], groups=2),
    ),
    make_op("ConvTransposeBackwardWeights", [X, "2x12x7x6"], **CONV, weights_shape=[3, 2, 3, 4]),
    make_op("MaxPool", [X], **POOL, dilations=[1, 2]),
    make_op("MaxPool", [X], **POOL, rounding_type="ceil"),
    make_op("MaxPoolBackward", [X, "2x4x6x4"], **POOL, dilations=[1, 1]),
    make_op("AvgPool", [X], **POOL, exclude_pad=0),
    make_op("AvgPool", [X], **POOL, exclude_pad=1, auto_pad="SAME_UPPER"),
    make_op("AvgPoolBackward", ["2x4x6x4"], **POOL, exclude_pad=1, src_shape=[2, 7, 6, 4]),
    make_op("Interpolate", [X], mode="nearest", sizes=[14, 4]),
    make_op("Interpolate", [X], mode="bilinear", scales=[1.5, 0.7]),
    make_op("InterpolateBackward", [X, "2x9x4x4"], mode="linear", sizes=[9, 4]),
    make_op("BatchNormInference", [X, *"4444"], epsilon=0.01),
    make_op(
        "BatchNormForwardTraining", [X, *"7777"], ["f32"] * 5, **NCX, epsilon=0.01, momentum=0.9
    ),
    make_op("BatchNormForwardTraining", [X, *"44"], ["f32"] * 5, epsilon=0.01),
    make_op("BatchNormTrainingBackward", [X, X, *"444"], THREE_OUTPUTS, epsilon=0.01),
    make_op("BatchNormTrainingBackward", [X, X, *"44"], epsilon=0.01),
    make_op("LayerNorm", [X, *"44"], THREE_OUTPUTS),
    make_op("LayerNorm", [X], use_affine=0, keep_stats=0, epsilon=0.1),
    make_op("LayerNormBackward", [X, X, "2x7x6", "2x7x6", *"44"], THREE_OUTPUTS),
    make_op("GroupNorm", [X, *"44"], THREE_OUTPUTS, groups=2, epsilon=0.1),
    make_op("GroupNorm", ["2x6x5x3", *"66"], THREE_OUTPUTS, **NCX, groups=3),
    make_op("RMSNorm", [X, "4"], epsilon=0.1),
    make_op("SoftMax", [X]),
    make_op("SoftMax", [X], ["f32", "f32"], axis=-1, mode="inf_as_zero"),
    make_op("SoftMaxBackward", [X, X]),
    make_op("LogSoftmax", [X]),
    make_op("LogSoftmaxBackward", [X, X], axis=2),
    *(make_op(f"Reduce{name}", [X], axes=[1, -1], keep_dims=name < "Me") for name in REDUCTIONS),
    make_op("Quantize", [X], ["u8"], scales=[0.3], zps=[101]),
    make_op("Quantize", [X], ["s8"], scales=[0.3, 0.7], zps=[0, 0], qtype="per_channel", axis=0),
    make_op("Quantize", [X], ["f8_e4m3"], scales=[0.3]),
    make_op("Dequantize", [f"u8 {X}"], scales=[0.3], zps=[101]),
    make_op("Dequantize", [f"f8_e5m2 {X}"], scales=[0.3]),
    make_op("DynamicQuantize", [X, "1", "s32 1"], ["s8"]),
    make_op("DynamicDequantize", [f"s8 {X}", "7"], qtype="per_channel"),
    make_op(
        "DynamicDequantize", ["u4 64x8", "2x8", "u4 2x8"], qtype="per_group", group_shape=[32, 1]
    ),
    make_op("TypeCast", [X], ["bf16"]),
    make_op("Dropout", [X, "s64 -", "s64 -", "f32 -"], ["f32", "u8"]),
    make_op("Concat", [X, "2x3x6x4", X], axis=-3),
    make_op("StaticReshape", [X], shape=[0, -1, 3], special_zero=1),
    make_op("StaticTranspose", [X], order=[2, -1, 0, 1]),
    make_op("Reorder", [X]),
    make_op("GenIndex", [X], ["s32"], axis=2),
]


def get_kind_name(op_record):
    return op_record["kind"]
