import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from jaxref.tensors import TensorSpec, convert_layout, read_raw, write_raw

# The logical axes, the name that jaxref reads, and the tag that dnnl_types.h gives that name.
TAGS = [
    ("NCHW", "nhwc", "acdb"),
    ("NCHW", "chwn", "bcda"),
    ("NCHW", "nChw8c", "aBcd8b"),
    ("NCHW", "nChw16c", "aBcd16b"),
    ("NCHW", "NChw16n16c", "ABcd16a16b"),
    ("NCDHW", "nCdhw16c", "aBcde16b"),
    ("NCW", "aBx16b", "aBc16b"),
    ("OIHW", "hwio", "cdba"),
    ("OIHW", "Ohwi16o", "Acdb16a"),
    ("OIHW", "OIhw16i16o", "ABcd16b16a"),
    ("OIHW", "OIhw4i16o4i", "ABcd4b16a4b"),
    ("OIHW", "OIhw8i16o2i", "ABcd8b16a2b"),
    ("GOIHW", "gOIhw8i8o", "aBCde8c8b"),
]
STRIDED = [
    ((3, 5), (8, 1)),
    ((3, 5), (1, 4)),
    ((2, 3, 4, 5), (100, 1, 22, 4)),
    ((1, 3, 4), (1000, 6, 1)),
    ((2,) * 8, (1, 2, 5, 10, 20, 41, 82, 170)),
]


def test_raw_files_and_converted_layouts_match_buffers_reordered_by_onednn(tmp_path, rng, needs):
    library = os.environ.get("JAXREF_DNNL")
    needs(library, "libdnnl (JAXREF_DNNL)")
    cases = []
    for dtype in ("f32", "bf16", "s8", "u8", "e4m3"):
        for axes, name, tag in TAGS:
            shape = (18, 21, 3, 2, 5)[: len(axes)]
            cases.append((TensorSpec("x", shape, dtype, axes, tag=name), dtype, tag))
        cases += [(TensorSpec("x", shape, dtype, strides=x), dtype, x) for shape, x in STRIDED]
    cases += [
        (TensorSpec("x", (6, 10), x, tag=tag), x, tag) for x in ("s4", "u4") for tag in ("ab", "ba")
    ]
    values = [rng.integers(0 if x[0] == "u" else -8, 8, spec.shape) for spec, x, _ in cases]
    for index, tensor in enumerate(values):
        tensor.astype("f4").tofile(tmp_path / f"{index}.dense")
    (tmp_path / "cases.json").write_text(json.dumps([(x.shape, *rest) for x, *rest in cases]))
    script = Path(__file__).with_name("dnnl_buffers.py")
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, library, tmp_path], check=True, env=environment)
    for index, ((spec, *_), expected) in enumerate(zip(cases, values, strict=True)):
        onednn_path = tmp_path / f"{index}.bin"
        assert read_raw(onednn_path, spec)["x"].astype("f4").tolist() == expected.tolist(), spec
        write_raw(tmp_path / "jaxref.bin", spec, {"x": expected})
        assert (tmp_path / "jaxref.bin").read_bytes() == onednn_path.read_bytes(), spec
        if spec.layout is not None and spec.tag != "aBx16b":
            stored = convert_layout(expected.astype(spec.dtype), spec.layout, spec.tag)
            assert stored.tobytes() == onednn_path.read_bytes(), spec
            extents = dict(zip(spec.layout, spec.shape, strict=True))
            restored = convert_layout(stored, spec.tag, spec.layout, extents=extents)
            np.testing.assert_array_equal(restored.astype("f4"), expected)
