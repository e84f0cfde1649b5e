"""Speed relative to the oneDNN library, on the cases that it supports on this machine.

``python -m benchmarks.onednn_speed run [REGEX]`` times a compiled run of each of benchdnn's graphs.
``python -m benchmarks.onednn_speed suite`` times ``jaxref suite test_graph_ci --target onednn``.
"""

import re
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import jax

import jaxref
from benchmarks.measuring import JAXREF, measure_process_seconds, measure_seconds
from benchmarks.peers import CORPUS
from jaxref.errors import JaxrefError
from jaxref.formats.onednn import list_cases
from jaxref.targets import onednn
from jaxref.targets.process import TargetProcess

CORPUS_DIRECTORY = CORPUS / "onednn"
TIMER = TargetProcess(
    "benchmarks.onednn_timer",
    {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "LD_LIBRARY_PATH": str(Path(onednn.find_library()).parent),
    },
)


def time_on_library(paths, pattern=""):
    """Yield each case that the library runs, with its model, its inputs and three timings."""
    for case in (
        case for path in paths for case in list_cases(path) if re.search(pattern, case.name)
    ):
        model = jaxref.load(case.path, **case.options)
        inputs = model.seeded_inputs()
        try:
            with mock.patch.object(onednn, "_child", lambda *_: TIMER):
                [result] = onednn.run(model.file, model.graph, [inputs], [])
        except JaxrefError:
            continue
        yield case, model, inputs, result["seconds"]


def benchmark_runs(pattern=""):
    rows = []
    for case, model, inputs, library_seconds in time_on_library(
        sorted(CORPUS_DIRECTORY.rglob("*.json")), pattern
    ):
        jaxref_seconds = measure_seconds(lambda model=model, inputs=inputs: model.run(inputs), 2)
        rows.append((jaxref_seconds / library_seconds.min(), library_seconds.min()))
        name = case.path.relative_to(CORPUS_DIRECTORY)
        print(
            f"{rows[-1][0]:7.1f}x {jaxref_seconds * 1e3:9.2f} ms"
            f" {library_seconds.min() * 1e3:9.3f} ms  {name}",
            flush=True,
        )
        jax.clear_caches()
    for label, min_seconds in (("all", 0), ("that take the library over 1 ms", 1e-3)):
        ratios = [ratio for ratio, library_seconds in rows if library_seconds > min_seconds] or [1]
        print(
            f"{len(ratios)} graphs, {label}: {geometric_mean(ratios):.1f}x the library's time,"
            f" median {median(ratios):.1f}x, maximum {max(ratios):.0f}x,"
            f" {sum(x > 20 for x in ratios)} above 20x"
        )


def benchmark_suite():
    batch = CORPUS_DIRECTORY / "test_graph_ci"
    timings = [library_seconds[0] for *_, library_seconds in time_on_library([batch])]
    print(f"The library executes {len(timings)} cases in {sum(timings):.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        for label in ("first", "second"):
            jaxref_seconds = measure_process_seconds(
                [*JAXREF, "suite", batch, "--target", "onednn"], cache
            )
            print(
                f"The {label} suite takes {jaxref_seconds:.0f} s,"
                f" {jaxref_seconds / sum(timings):.0f}x as long"
            )


if __name__ == "__main__":
    {"run": benchmark_runs, "suite": benchmark_suite}[sys.argv[1]](*sys.argv[2:])
