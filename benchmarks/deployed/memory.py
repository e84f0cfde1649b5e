"""Time and peak memory of ``jaxref check``: ``python -m benchmarks.deployed.memory NAME...``.

Each check is a process with an empty cache. A failing one includes the default diagnosis.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.onnx_models import CACHE_DIRECTORY


def run_command(*arguments):
    """Return the first word of the output, the seconds until then and in all, and the peak."""
    command = [sys.executable, "-m", "jaxref", *map(str, arguments)]
    start, environment = time.perf_counter(), {**os.environ, "JAXREF_CACHE": ""}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    verdict, verdict_seconds = process.stdout.readline().split(":")[0], time.perf_counter() - start
    process.stdout.read()
    peak_bytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    return verdict, verdict_seconds, time.perf_counter() - start, peak_bytes


def measure_model(name, temporary):
    directory = CACHE_DIRECTORY / "deployed" / name
    manifest = json.loads((directory / "manifest.json").read_text())
    inputs, output = temporary / "inputs.npz", manifest["output"]
    np.savez(inputs, **{key: x[0] for key, x in np.load(directory / "inputs.npz").items()})
    model = [directory / "model.onnx", "--input", inputs]
    run_command("run", *model, "--all-tensors", "--out", temporary / "all")
    path = next((temporary / "all").glob(f"{output}.npy"))
    conforming, cells = np.load(path), []
    for source in (path, temporary / "all"):
        for values in (conforming, np.roll(conforming, 1)):
            np.save(path, values)
            verdict, first, total, peak = run_command("check", *model, "--actual", source)
            cells.append(f"{verdict.lower()} in {first:.0f} s, {total:.0f} s, {peak / 1e9:.2f} GB")
    weights = directory.with_name(name.partition("_")[0] + "_f32") / "model.onnx"
    limit = f"{1 + 4 * weights.stat().st_size / 1e9:.2f} GB"
    print("|", " | ".join([name, limit, *cells]), "|", flush=True)


if __name__ == "__main__":
    print("| Model | Limit | Outputs | Wrong outputs | All tensors | With a wrong output |")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            measure_model(name, Path(temporary))
