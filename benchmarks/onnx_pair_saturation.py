"""Check onnxruntime's MatMulInteger on full-range u8 x s8, here and on a processor without VNNI.

    python -m benchmarks.onnx_pair_saturation [--record FILE.npz]

The second processor is a Haswell, as qemu-x86_64 (Debian's qemu-user) emulates it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import jaxref

MODEL_TEXT = """<ir_version: 8, opset_import: ["" : 13]>
product (uint8[8, 32] a, int8[32, 16] b) => (int32[8, 16] y) { y = MatMulInteger(a, b) }"""
RUN_SCRIPT = """import numpy, onnxruntime
[y] = onnxruntime.InferenceSession("model.onnx").run(None, dict(numpy.load("inputs.npz")))
numpy.save("y.npy", y)"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, help="save the inputs and the Haswell's result")
    record, generator = parser.parse_args().record, np.random.default_rng(0)
    inputs = {
        "a": generator.integers(0, 256, (8, 32), np.uint8),
        "b": generator.integers(-128, 128, (32, 16), np.int8),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        onnx.save(onnx.parser.parse_model(MODEL_TEXT), directory / "model.onnx")
        np.savez(directory / "inputs.npz", **inputs)
        model = jaxref.load(directory / "model.onnx")
        print("This processor:", jaxref.check(model, inputs, target="onnxruntime"), sep="\n")
        command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_SCRIPT]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        y = np.load(directory / "y.npy")
    print("\nHaswell:", jaxref.check(model, inputs, y), sep="\n")
    if record:
        np.savez(record, y=y, **inputs)


if __name__ == "__main__":
    main()
