"""Time ``jaxref suite`` against Arm's runner with its reference model, on the same random tests.

python -m benchmarks.tosa_speed DIRECTORY [--tests 1000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.tosa_suite import list_tests, run_arm_runner
from jaxref.runtime.program import get_worker_count


def measure_seconds(job: Callable[[], object]) -> np.ndarray:
    """Return the wall-clock seconds of ``job``, and the CPU seconds of its child processes."""
    start = np.array(os.times())
    job()
    _, _, user, system, clock = np.array(os.times()) - start
    return np.array([clock, user + system])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tests", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tests, jobs = (
        list_tests(arguments.directory, arguments.tests, arguments.seed),
        get_worker_count(),
    )
    command = [sys.executable, "-m", "jaxref", "suite", *map(str, tests)]
    jaxref_result = measure_seconds(lambda: subprocess.run(command, check=True))
    with tempfile.TemporaryDirectory() as temporary_directory:
        module, results = (
            "tosa_tools.runner.tosa_refmodel_sut_run",
            Path(temporary_directory) / "arm.xml",
        )
        arm_result = measure_seconds(lambda: run_arm_runner(tests, module, results, jobs))
    print(f"{len(tests):,} tests on {jobs} cores\n| | Seconds | CPU seconds |\n|---|--:|--:|")
    for name, row in (
        ("Arm's runner", arm_result),
        ("jaxref suite", jaxref_result),
        ("ratio", arm_result / jaxref_result),
    ):
        print(f"| {name} | {row[0]:.1f} | {row[1]:.1f} |")


if __name__ == "__main__":
    main()
