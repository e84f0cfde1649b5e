"""Verdicts from outputs alone: ``python -m benchmarks.deployed [MODEL_PRECISION...]``.

``python -m benchmarks.deployed.record`` first builds the models and records the devices' outputs.
"""

import json
import multiprocessing
import resource
import sys
import time
import zlib
from collections import Counter
from unittest import mock

import numpy as np

import jaxref
from benchmarks.onnx_models import CACHE_DIRECTORY
from jaxref.verify.simulator import Simulator

DIRECTORY = CACHE_DIRECTORY / "deployed"
# The defaults of torch.testing.assert_close, as rtol and atol.
TOLERANCES = {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5)}
JUDGES = ("jaxref", "assert_close", "cosine")


def cache_simulations():
    """Reuse the simulation of each input. It is seeded, and reads no float output of a device."""
    simulate, cached = Simulator.simulate_samples, {}

    def simulate_once(self, batch, samples, device_count):
        inputs = (batch.get_sample(x).select_arrays(self.executor.graph.inputs) for x in samples)
        checksums = [zlib.crc32(x.tobytes()) for each in inputs for x in each.arrays.values()]
        if (key := (*checksums, self.names, device_count)) not in cached:
            cached[key] = simulate(self, batch, samples, device_count)
        return cached[key]

    return mock.patch.object(Simulator, "simulate_samples", simulate_once)


def generate_results(directory, manifest):
    """Yield the kind, label, input index and output of each result. The first one conforms."""
    for device in manifest["devices"]:
        for index, output in enumerate(np.load(directory / f"{device}.npy")):
            yield "conforming", device, index, output
    outputs = np.load(directory / f"{manifest['devices'][0]}.npy")
    for index in range(2):
        yield "gross", "zeros", index, np.zeros_like(outputs[index])
        yield "gross", "another input", index, outputs[index + 1]
    for fault in manifest["faults"]:
        for index, output in enumerate(np.load(directory / fault["file"])):
            ratio = fault["distance"][index] / manifest["conforming_distance"][index]
            if ratio >= 3:
                yield "fault", f"{fault['kind']}, {ratio:.1f}x", index, output


def judge_by_peers(actual, expected):
    """Tell whether ``assert_close``, and a cosine of 0.99, accept a result."""
    a, b = actual.astype(np.float64).ravel(), expected.ravel()
    cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1)
    return np.allclose(a, b, *TOLERANCES[actual.dtype.name]), cosine >= 0.99


def check_model(name):
    """Return the counts of results and of incorrect verdicts, and the table's other cells."""
    directory, counts, thresholds = DIRECTORY / name, Counter(), []
    manifest = json.loads((directory / "manifest.json").read_text())
    inputs, output = dict(np.load(directory / "inputs.npz")), manifest["output"]
    start, durations = time.perf_counter(), []
    model = jaxref.load(directory / "model.onnx")

    def check_result(index, actual):
        sample = {key: x[index] for key, x in inputs.items()}
        return jaxref.check(model, sample, {output: actual}, outputs=[output], budget=0)

    results = list(generate_results(directory, manifest))
    for _, _, index, actual in [
        results[0],
        results[1],
        next(x for x in results if x[0] == "gross"),
    ]:
        check_result(index, actual)
        durations.append(time.perf_counter() - start - sum(durations))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with cache_simulations():
        for kind, label, index, actual in results:
            report = check_result(index, actual)
            tensor, expected = report.tensors[output], report.detail(output).expected
            verdicts = report.passed, *judge_by_peers(actual, expected)
            if report.verdict == "inconclusive" or report.passed != (kind == "conforming"):
                figures = tensor.relative_rms_error, tensor.detection_threshold, tensor.bound_used
                print(name, label, index, report.verdict, *figures, tensor.reason, file=sys.stderr)
            counts.update([kind, *["inconclusive"] * (report.verdict == "inconclusive")])
            for judge, passed in zip(JUDGES, verdicts, strict=True):
                is_decided = judge != "jaxref" or report.verdict != "inconclusive"
                counts[kind, judge] += is_decided and passed != (kind == "conforming")
            if kind == "conforming" and tensor.detection_threshold:
                thresholds.append((tensor.relative_rms_error, tensor.detection_threshold))
        for device in manifest["devices"]:
            report = check_result(slice(None), np.load(directory / f"{device}.npy"))
            counts.update(["batch", *["failed batch"] * (not report.passed)])
            if not report.passed:
                print(name, device, "as a batch:", report.tensors[output].reason, file=sys.stderr)
    errors, limits = np.array(thresholds or [(np.nan, np.nan)]).T
    cells = [f"{np.median(limits):.1e}", f"{(errors / limits).max():.2f}"]
    return counts, [
        *cells,
        f"{durations[0]:.0f}, {durations[1]:.1f} s",
        f"{peak_bytes / 1e9:.1f} GB",
    ]


def format_row(name, counts, cells):
    columns = [
        f"{counts[kind]}: " + ", ".join(str(counts[kind, judge]) for judge in JUDGES)
        for kind in ("conforming", "gross", "fault")
    ]
    return "| " + " | ".join([name, *columns, str(counts["inconclusive"]), *cells]) + " |"


def main(names):
    names = names or sorted(path.parent.name for path in DIRECTORY.glob("*/manifest.json"))
    print(f"Each count is followed by the incorrect verdicts of {', '.join(JUDGES)}.\n")
    print(
        "| Model | Conforming | Zeros, or another input's | One-layer faults | Inconclusive"
        " | Threshold | Largest error / threshold | First, later check | Peak |\n|---"
        + "|--:" * 8
        + "|"
    )
    total = Counter()
    # A process for each model measures its own peak of memory.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (counts, cells) in zip(names, pool.imap(check_model, names), strict=True):
            print(format_row(name, counts, cells), flush=True)
            total.update(counts)
    print(format_row("**All**", total, [""] * 4))
    print(f"\n{total['failed batch']} of {total['batch']} conforming batches do not pass.")


if __name__ == "__main__":
    from benchmarks.deployed.__main__ import main

    main(sys.argv[1:])
