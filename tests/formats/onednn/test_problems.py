import itertools
import re
from pathlib import Path

import pytest

from jaxref.formats.onednn.problems import list_problems
from jaxref.targets.onednn import find_library

from .dumps import CATALOGUE, CONV, NCX, THREE_OUTPUTS, X, load_dump, make_op

UNPADDED = {"strides": [2, 2], "pads_begin": [0, 0], "pads_end": [0, 0]}


@pytest.mark.parametrize(
    ("op_record", "expected"),
    [
        (
            make_op("Convolution", ["2x28x28x32", "2x2x32x128"], **UNPADDED, dilations=[1, 1]),
            "--conv --dir=FWD_I --dt=f32:f32:f32 --stag=axb --wtag=cdba --dtag=axb"
            " mb2ic32ih28oc128oh14kh2sh2ph0",
        ),
        (
            make_op(
                "ConvTransposeBackwardData",
                ["2x6x12x7", "4x3x3x2"],
                **CONV,
                **NCX,
                weights_format="IOX",
            ),
            "--deconv --dir=BWD_D --dt=f32:f32:f32 --stag=abx --wtag=acbde --dtag=abx"
            " g2mb2ic4ih7iw6oc6oh12ow7kh3kw2sh2sw1ph1pw0dh0dw1",
        ),
        (
            make_op("AvgPool", ["1x3x9x9"], **UNPADDED, **NCX, kernel=[3, 3], exclude_pad=1),
            "--pool --dir=FWD_I --dt=f32:f32 --tag=abx --alg=avg_np mb1ic3ih9oh4kh3sh2ph0",
        ),
        (
            make_op("MatMul", ["bf16 2x5x9", "bf16 6x9", "bf16 6"], transpose_b=1),
            "--matmul --dt=bf16:bf16:f32 --stag=abx --wtag=axb --dtag=abx --bia-dt=bf16"
            " --bia_mask=4 2x5x9:1x9x6",
        ),
        (
            make_op("ClampBackward", ["3x4", "3x4"], min=0, max=6),
            "--eltwise --dir=BWD_D --dt=f32 --tag=abx --alg=clip_v2_dst --alpha=0 --beta=6 3x4",
        ),
        (
            make_op("BiasAdd", [X, "4"]),
            "--binary --sdt=f32:f32 --ddt=f32 --stag=axb:abx --dtag=axb --alg=ADD 2x4x7x6:1x4x1x1",
        ),
        (
            make_op("Select", ["boolean 1x4", "3x4", "1"]),
            "--binary --sdt=f32:f32 --ddt=f32 --stag=abx:abx --dtag=abx --alg=SELECT 3x4:1x1",
        ),
        (
            make_op("Convolution", [X, "3x2x2x6"], **CONV),
            "--conv --dir=FWD_I --dt=f32:f32:f32 --stag=axb --wtag=decab --dtag=axb"
            " g2mb2ic4ih7iw6oc6oh4ow5kh3kw2sh2sw1ph1pw0dh0dw1",
        ),
        (
            make_op("ConvTranspose", [X, "3x2x3x4"], **CONV),
            "--deconv --allow-enum-tags-only=0 --dir=FWD_I --dt=f32:f32:f32 --stag=axb --wtag=debac"
            " --dtag=axb g2mb2ic4ih7iw6oc6oh12ow7kh3kw2sh2sw1ph1pw0dh0dw1",
        ),
        (
            make_op(
                "BatchNormTrainingBackward", ["8x4", "8x4", *"444"], THREE_OUTPUTS, epsilon=0.5
            ),
            "--bnorm --dir=BWD_DW --dt=f32 --tag=abx --flags=CH mb8ic4eps0.5",
        ),
        (
            make_op("ReduceL2", [X], axes=[-1]),
            "--reduction --sdt=f32 --ddt=f32 --stag=abx --dtag=abx --alg=norm_lp_sum --p=2"
            " 2x7x6x4:2x7x6x1",
        ),
        (
            make_op("Quantize", ["3x4"], ["u8"], scales=[0.5], zps=[3]),
            "--reorder --sdt=f32 --ddt=u8 --stag=abx --dtag=abx --attr-scales=dst:common:0.5"
            " --attr-zero-points=dst:common:3 3x4",
        ),
    ],
)
def test_an_operator_becomes_a_driver_command(tmp_path, op_record, expected):
    assert (
        list_problems(load_dump(tmp_path, op_record).file.dump)[0].command == f"benchdnn {expected}"
    )


def test_exactly_the_tags_outside_the_library_s_enum_are_allowed_explicitly(tmp_path, needs):
    header = Path(find_library() or "").parent.parent / "include/oneapi/dnnl/dnnl_types.h"
    needs(header.is_file(), "oneDNN's headers")
    enum_tags = set(re.findall(r"^\s*dnnl_([a-l]+)\b", header.read_text(), re.MULTILINE))
    for tag in map("".join, itertools.permutations("abcd")):
        model = load_dump(tmp_path, make_op("ReLU", ["2x3x4x5"]), in_shapes=f"0:*{tag}")
        first_option = list_problems(model.file.dump)[0].command.split()[2]
        assert (first_option == "--allow-enum-tags-only=0") == (tag not in enum_tags), tag


def test_only_kinds_without_a_driver_have_no_command(tmp_path):
    actual = [list_problems(load_dump(tmp_path, op_record).file.dump)[0] for op_record in CATALOGUE]
    kinds_without_driver = {each.op.kind for each in actual if each.command is None and each.reason}
    assert kinds_without_driver == {
        "SquaredDifference",
        "StaticReshape",
        "StaticTranspose",
        "GenIndex",
    }
