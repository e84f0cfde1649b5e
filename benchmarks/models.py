"""Speed on the MLPerf Tiny models, as ratios to peers in the same run.

``python -m benchmarks.models [batch] [exact] [process] [memory] [bounds] [diagnosis]``
"""

import compileall
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxref
from benchmarks.measuring import (
    JAXREF,
    measure_peak_megabytes,
    measure_process_seconds,
    measure_seconds,
    print_table,
)
from benchmarks.peers import (
    FLOAT_MODELS,
    INT8_MODELS,
    create_litert_runner,
    create_tosa_runner,
    generate_perturbed_inputs,
    get_corpus_path,
)

MODELS = (*INT8_MODELS, *FLOAT_MODELS)
PEER_LOOP = "import sys; from benchmarks import peers; peers.check_with_tosa(*sys.argv[1:])"


def measure_batch():
    """Measure the time per sample in a batch of 2,000. LiteRT may use as many threads as jaxref."""
    rows = []
    for name in MODELS:
        model, inputs = jaxref.load(get_corpus_path(name)), generate_perturbed_inputs(name, 2000)
        jaxref_seconds = measure_seconds(
            lambda model=model, inputs=inputs: model.run(inputs)
        ) / len(inputs)
        peers = [[create_tosa_runner(name)], [create_litert_runner(name, "reference")]]
        peers.append(
            [
                create_litert_runner(name, "default", num_threads=count)
                for count in (1, os.cpu_count())
            ]
        )
        peer_seconds = [
            min(measure_seconds(lambda run=run, xs=inputs[:50]: list(map(run, xs))) for run in peer)
            / 50
            for peer in peers
        ]
        rows.append(
            [
                name,
                f"{jaxref_seconds * 1e6:.1f} µs",
                *(item / jaxref_seconds for item in peer_seconds),
            ]
        )
    print_table(
        ["Model", "jaxref, a sample", "TOSA reference model", "LiteRT reference", "XNNPACK"], rows
    )


def count_mismatches():
    """Count the samples on which an int8 model differs from Arm's reference model."""
    rows = []
    for name in INT8_MODELS:
        inputs, run_peer = generate_perturbed_inputs(name, 1000), create_tosa_runner(name)
        [outputs] = jaxref.load(get_corpus_path(name)).run(inputs).values()
        mismatch_count = sum((y != run_peer(x)).any() for x, y in zip(inputs, outputs, strict=True))
        rows.append([name, str(len(np.unique(outputs, axis=0))), str(mismatch_count)])
    print_table(["Model", "Distinct outputs of 1,000", "Samples that differ"], rows, add_mean=False)


def measure_processes():
    """Time whole processes. The peer is timed on 0 and 300 samples, and extrapolated to 10,000."""
    # An installed package is byte-compiled, as JAX is here.
    compileall.compile_dir(Path(jaxref.__file__).parent, quiet=1)
    rows = []
    baseline_command = [
        sys.executable,
        "-c",
        "import jax.numpy as j; (j.ones(2) + j.ones(2)).block_until_ready()",
    ]
    for name in MODELS:
        with tempfile.TemporaryDirectory() as directory:
            x, y, single_input, cache = (
                Path(directory, item) for item in ("x.npy", "y.npy", "one.npy", "cache")
            )
            inputs = generate_perturbed_inputs(name, 10_000)
            np.save(x, inputs)
            np.save(single_input, inputs[0])
            np.save(y, *jaxref.load(get_corpus_path(name)).run(inputs).values())
            startup_seconds, loop_seconds = (
                measure_process_seconds([sys.executable, "-c", PEER_LOOP, name, x, y, n])
                for n in (0, 300)
            )
            check = [*JAXREF, "check", get_corpus_path(name), "--input", x, "--actual", y]
            checks = [measure_process_seconds(check, Path(directory, "checks")) for _ in range(2)]
            run = [
                *JAXREF,
                "run",
                get_corpus_path(name),
                "--input",
                single_input,
                "--out",
                Path(directory, "out"),
            ]
            first, *later = (measure_process_seconds(run, cache) for _ in range(4))
            baseline_seconds = min(measure_process_seconds(baseline_command) for _ in range(3))
        rows.append(
            [
                name,
                f"{checks[0]:.1f} s",
                *(
                    (startup_seconds + (loop_seconds - startup_seconds) * 10_000 / 300) / check
                    for check in checks
                ),
                first / baseline_seconds,
                min(later) / baseline_seconds,
            ]
        )
    header = [
        "Model",
        "`check` of 10,000",
        "Faster than the peer's loop",
        "Second `check`",
        "First `run`, over bare JAX",
        "Second `run`",
    ]
    print_table(header, rows)


def measure_memory():
    """Measure the peak memory of a check, excluding mapped files, sampled from /proc."""
    rows = []
    for name in ("ad_int8", "kws_int8", "resnet8_int8"):
        peaks, model = [], jaxref.load(get_corpus_path(name))
        for count in (1000, 100_000):
            with tempfile.TemporaryDirectory() as directory:
                x, y = Path(directory, "x.npy"), Path(directory, "y.npy")
                inputs = generate_perturbed_inputs(name, 1000)
                for path, values in ((x, inputs), (y, *model.run(inputs).values())):
                    np.save(path, np.concatenate([values] * (count // 1000)))
                command = [*JAXREF, "check", get_corpus_path(name), "--input", x, "--actual", y]
                peaks.append(measure_peak_megabytes(command))
        rows.append([name, *(f"{peak:.0f} MB" for peak in peaks), peaks[1] / peaks[0]])
    print_table(["Model", "1,000 samples", "100,000 samples", "Ratio"], rows, add_mean=False)


def measure_bounds():
    """Measure the time of a check with derived bounds, relative to a float64 run."""
    generator = np.random.default_rng(0)
    jobs = {
        name: (jaxref.load(get_corpus_path(name)), generate_perturbed_inputs(name, 200))
        for name in FLOAT_MODELS
    }
    traced = {
        "matmul 1024³": (lambda a, b: a @ b, (1024, 1024), (1024, 1024)),
        "conv 3x3, 64 channels": (
            lambda x, w: jaxref.ops.conv(x, w),
            (8, 56, 56, 64),
            (3, 3, 64, 64),
        ),
        "attention": (
            lambda q, k, v: jaxref.ops.softmax(q @ k * 0.125) @ v,
            (8, 512, 64),
            (8, 64, 512),
            (8, 512, 64),
        ),
        "layer norm": (lambda x: jaxref.ops.layer_norm(x), (4096, 1024)),
        "GELU": (lambda x: jaxref.ops.gelu(x), (4096, 1024)),
    }
    for name, (function, *shapes) in traced.items():
        inputs = [generator.standard_normal(shape, np.float32) for shape in shapes]
        jobs[name] = jaxref.trace(function, *inputs), inputs
    rows = []
    for name, (model, inputs) in jobs.items():
        actual = model.run(inputs)
        precise = measure_seconds(lambda m=model, x=inputs: m.run(x, precise=True))
        rows.append(
            [
                name,
                measure_seconds(lambda m=model, x=inputs, y=actual: jaxref.assert_conforms(m, x, y))
                / precise,
            ]
        )
    print_table(["Graph", "Check over precise run"], rows)


def measure_diagnosis():
    """Time a failing check with diagnosis, relative to a passing check.

    Both read intermediate tensors, and start with an empty cache.
    """
    rows = []
    for name in MODELS:
        model, inputs = jaxref.load(get_corpus_path(name)), generate_perturbed_inputs(name, 8)
        kind, variant = (
            ("RESCALE", "truncation") if name in INT8_MODELS else ("CONV2D", "narrow_operands")
        )
        node = [source.name for source in model.graph.sources if source.kind == kind][1]
        with tempfile.TemporaryDirectory() as directory:
            x, dump, report = (Path(directory, item) for item in ("x.npy", "dump", "report.json"))
            np.save(x, inputs)
            times = []
            for device in (model, model.with_profile(jaxref.Profile(nodes={node: variant}))):
                device.run_to_folder(dump, inputs, intermediates=True)
                times.append(
                    measure_process_seconds(
                        [
                            *JAXREF,
                            "check",
                            get_corpus_path(name),
                            "--input",
                            x,
                            "--actual",
                            dump,
                            "--json",
                            report,
                        ]
                    )
                )
            [fault] = json.loads(report.read_text())["faults"]
        assert (fault["node"], fault["cause"]) == (node, variant)
        rows.append([name, f"{times[0]:.1f} s", times[1] / times[0]])
    print_table(["Model", "Check", "With diagnosis"], rows)


if __name__ == "__main__":
    parts = {
        "batch": measure_batch,
        "exact": count_mismatches,
        "process": measure_processes,
        "memory": measure_memory,
        "bounds": measure_bounds,
        "diagnosis": measure_diagnosis,
    }
    for part_name in sys.argv[1:] or parts:
        parts[part_name]()
