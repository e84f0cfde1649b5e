"""Time one sample of each real model against onnx.reference.ReferenceEvaluator, in one run.

    python -m benchmarks.onnx_speed [NAME...]

Loading and compiling are timed separately. benchmarks/onnx_checks.py checks the results.
"""

import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import jaxref
from benchmarks.onnx_models import load_light_models, load_real_models
from jaxref.runtime.runner import Runner


def measure_min_time(function, sample, seconds=0.5):
    """Return the minimum time of repeated runs that total at least ``seconds``."""
    times = []
    while sum(times) < seconds:
        times.append(timeit.timeit(lambda: function(sample), number=1))
    return min(times)


def measure_speedup(name, path, sample):
    start = time.perf_counter()
    model = jaxref.load(path)
    model.run(sample)
    first_run_seconds = time.perf_counter() - start
    jaxref_seconds = measure_min_time(model.run, sample)
    proto = onnx.load(path)
    # The evaluator has no QuantizeLinear or DequantizeLinear before opset 19.
    if name.endswith(("qdq", "dynamic")):
        proto = onnx.version_converter.convert_version(proto, 19)
    evaluator = ReferenceEvaluator(proto)
    evaluator_seconds = measure_min_time(lambda sample: evaluator.run(None, sample), sample)
    print(
        f"{name:20}{first_run_seconds:10.1f}{jaxref_seconds * 1e3:12.1f}"
        f"{evaluator_seconds * 1e3:14.0f}{evaluator_seconds / jaxref_seconds:8.1f}x",
        flush=True,
    )
    return evaluator_seconds / jaxref_seconds


def measure_compile_time(width):
    """Return the time that XLA takes to compile four dense layers of this width."""
    steps = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(4))
    text = f"g (float[1, {width}] x0) => (float[1, {width}] x4) {{ {steps} }}"
    proto = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)
    for n, w in enumerate(np.random.default_rng(0).random((4, width, width), np.float32)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(w, f"w{n}"))
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(proto, path := Path(directory) / "dense.onnx")
        graph = jaxref.load(path).graph
    runner = Runner(graph, graph.outputs)
    return timeit.timeit(runner.compile, timer=time.process_time, number=1)


def main():
    print(f"onnx {onnx.__version__}")
    print(f"{'':20}{'first (s)':>10}{'jaxref (ms)':>12}{'evaluator (ms)':>14}{'ratio':>9}")
    models = load_real_models() | load_light_models()
    ratios = [
        measure_speedup(name, models[name][0], models[name][1][0])
        for name in sys.argv[1:] or models
    ]
    print(f"geometric mean {statistics.geometric_mean(ratios):.1f}x, minimum {min(ratios):.1f}x")
    for width in (256, 1024, 4096):
        print(
            f"{width**2 >> 16} MiB of weights compile in"
            f" {measure_compile_time(width):.2f} CPU seconds"
        )


if __name__ == "__main__":
    main()
