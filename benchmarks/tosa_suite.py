"""Helpers of the TOSA benchmarks: generating Arm's suite or a sample, and running Arm's tools."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from jaxref.formats.tosa.operators import KINDS

PROGRAMS = Path(sys.executable).parent
EXTENSIONS = "bf16 controlflow doubleround dynamic fft fp8e4m3 fp8e5m2 inexactround int16 int4"
TYPES = "bool int4 int8 int16 int32 int48 fp32 fp16 bf16 fp8e4m3 fp8e5m2"
# Arm's generator has no tests for these.
UNTESTED = {"CONST_SHAPE", "VARIABLE", "VARIABLE_READ", "VARIABLE_WRITE"}
OPERATORS = sorted(set(KINDS) - UNTESTED)


def run_arm_tool(program: str, *arguments: object) -> None:
    """Run one of tosa-tools' commands, which call each other by name."""
    environment = {**os.environ, "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    command = [str(argument) for argument in (PROGRAMS / program, *arguments)]
    completed = subprocess.run(command, env=environment, capture_output=True, text=True)
    if completed.returncode:
        sys.exit(f"{program} failed:\n{completed.stdout[-2000:]}{completed.stderr[-2000:]}")


def generate_suite(directory: Path, seed: int | None, jobs: int) -> None:
    """Generate the official 1.0.2 suite, with all extensions."""
    directory = directory.absolute()
    run_arm_tool(
        "tosa_verif_conformance_generator",
        *("--tosa-version", "1.0.2", "--profile", "all", "--extension", "all", "-j", jobs),
        *("--output-type", "binary", "--output-directory", directory),
        *("--build-directory", directory.with_name(f"{directory.name}-build")),
        *(() if seed is None else ("--seed", seed)),
    )


def generate_sample(directory: Path, seed: int) -> None:
    """Generate small tests for each operator and type, and for each ERROR_IF rule."""
    names = [name.lower() for name in OPERATORS]
    choice = {"permutes": ["type"], "maximum": 1}
    directory.mkdir(parents=True)
    config = directory / "selection.cfg"
    config.write_text(json.dumps({name: {"selection": {"default": choice}} for name in names}))
    for kind, pattern, shapes in (
        ("positive", "|".join(names), ("--target-rank", 3, 4, 5)),
        ("positive", "r?fft2d", ("--target-shape", "2,32,32")),
        ("negative", "|".join(names), ()),
    ):
        run_arm_tool(
            "tosa_verif_build_tests",
            *("-o", directory, "--seed", seed, "--test-type", kind, "--tosa-version", "1.0.2"),
            *("--filter", f"({pattern})$", "--test-selection-config", config, *shapes),
            *("--profile", "all", "--extension", *(f"tosa-ext-{x}" for x in EXTENSIONS.split())),
            *("--target-dtype", *TYPES.split()),
            *("--tensor-dim-range", "4,9", "--max-resize-output-dim", 40),
        )
    # Only TOSA 1.1 gathers and scatters booleans. The official suite omits these tests too.
    for test in (*directory.glob("gather/*_b_*"), *directory.glob("scatter/*_b_*")):
        shutil.rmtree(test)


def list_tests(directory: Path, count: int | None = None, seed: int = 0) -> list[Path]:
    """Return the directories of all tests, or of a random sample of ``count``."""
    tests = sorted(path.parent for path in directory.absolute().rglob("desc.json"))
    if not tests:
        sys.exit(f"{directory} contains no test; benchmarks/tosa_conformance.py generates them")
    return sorted(random.Random(seed).sample(tests, min(count or len(tests), len(tests))))


def run_arm_runner(tests: list[Path], module: str, results: Path, jobs: int = 1) -> None:
    """Run and check ``tests`` with Arm's runner, which writes the xunit file ``results``."""
    listing = results.with_suffix(".txt")
    listing.write_text("".join(f"{test}\n" for test in tests))
    run_arm_tool(
        "tosa_verif_run_tests", "-T", listing, "-s", module, "-j", jobs, "--xunit-file", results
    )
