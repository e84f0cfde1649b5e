"""Full-range u8 x s8 on a processor without VNNI, where oneDNN adds pairs of products in int16.

``onednn_avx2.npz`` has the inputs and outputs of oneDNN 3.13.4 with ``ONEDNN_MAX_CPU_ISA=AVX2``.
"""

from pathlib import Path

import numpy as np
import pytest

import jaxref

from ..formats.onednn.dumps import load_dump, make_op, make_window_attributes

LAYERS = {
    "MatMul": ("8x64", "64x16", {}),
    "Convolution": ("1x5x5x16", "3x3x16x8", make_window_attributes(dilations=[1, 1])),
}


def load_layer(directory, kind):
    data, weights, attributes = LAYERS[kind]
    return load_dump(
        directory,
        make_op("Dequantize", [f"0=u8 {data}"], ["1=f32"], scales=[0.1], zps=[0]),
        make_op("Dequantize", [f"2=s8 {weights}"], ["3=f32"], scales=[0.02], zps=[0], id=1),
        make_op(kind, ["1=f32", "3=f32"], ["4=f32"], **attributes, id=2),
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_recorded_saturation_is_detected_and_diagnosed(tmp_path, kind):
    with np.load(Path(__file__).with_name("onednn_avx2.npz")) as recorded:
        x, w, y = (recorded[f"{kind}_{name}"] for name in "024")
    report = jaxref.check(load_layer(tmp_path, kind), [x, w], y)
    assert [(fault.node.name, fault.cause) for fault in report.faults] == [("2", "pair_saturation")]
