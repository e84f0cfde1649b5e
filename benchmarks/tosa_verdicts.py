"""Compare jaxref's verdict with tosa_verify's, on conforming outputs and around each limit.

python -m benchmarks.tosa_verdicts DIRECTORY [--tests 1]    tests per operator, mode and type
"""

import argparse
import bisect
import json
import math
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import jaxref
from benchmarks.tosa_suite import list_tests
from jaxref.targets.tosa import find_tools_directory
from jaxref.tensors import is_float

Passes = Callable[[np.ndarray], bool]
MAX_ELEMENTS = 5000


def offset_element(y: np.ndarray, index: int, steps: int) -> np.ndarray:
    """Move one element by ``steps`` representable values, saturating at the limits of its type."""
    moved = y.copy()
    bits, max_value = moved.reshape(-1).view(f"i{y.itemsize}"), 2 ** (8 * y.itemsize - 1) - 1

    def to_ordered_integer(code: int) -> int:
        return code ^ max_value if is_float(y.dtype) and code < 0 else code

    bits[index] = to_ordered_integer(
        min(max(to_ordered_integer(int(bits[index])) + steps, -max_value - 1), max_value)
    )
    return moved


def find_limit(
    perturb: Callable[[int], np.ndarray], max_amount: int, passes: Passes
) -> list[np.ndarray]:
    """Return the largest perturbation that jaxref accepts, and the smallest that it rejects."""
    first = bisect.bisect(range(max_amount), False, key=lambda amount: not passes(perturb(amount)))
    return [perturb(first - 1), perturb(first)] if 0 < first < max_amount else []


def generate_candidates(
    report: jaxref.Report, name: str, y: np.ndarray, passes: Passes, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield outputs on both sides of the rule's limits."""
    yield y
    index = int(rng.integers(y.size))
    if y.dtype == bool or y.dtype.name == "int4":
        changed = y.astype(np.int8)
        changed.flat[index] = not changed.flat[index]
        yield changed.astype(y.dtype)
        return
    for sign in (1, -1):
        max_amount = 1 << min(8 * y.itemsize - 1, 24 if is_float(y.dtype) else 3)
        yield from find_limit(
            lambda n, sign=sign: offset_element(y, index, sign * n), max_amount, passes
        )
    for special in (0.0, np.nan, np.inf) if is_float(y.dtype) else ():
        changed = y.copy()
        changed.flat[index] = np.float32(special)
        yield changed
    if report.tensors[name].rule.endswith("DOT_PRODUCT"):
        # Errors of one sign reach the bias limit first, and of mixed signs the variance limit.
        detail = report.detail(name, 0)
        for signs in (1, rng.choice([-1, 1], y.shape)):
            step = signs * np.nan_to_num(detail.bound, posinf=0) * rng.random(y.shape) / 1024
            yield from find_limit(
                lambda n, step=step: np.asarray(detail.expected + n * step).astype(y.dtype),
                1024,
                passes,
            )


def compare_verdicts(
    test: Path, directory: Path, rng: np.random.Generator
) -> Iterator[tuple[bool, bool]]:
    """Yield jaxref's and tosa_verify's verdicts on each candidate for a test's last output."""
    descriptor, tools = json.loads((test / "desc.json").read_text()), find_tools_directory()
    name, file = descriptor["ofm_name"][-1], descriptor["ofm_file"][-1]
    descriptor_flags = ["--test_desc", test / "desc.json"]
    precise = [*descriptor_flags, "--output_dir", directory, "--precise_mode", "1"]
    subprocess.run([tools / "tosa_reference_model", *precise], check=True, capture_output=True)
    verify = [tools / "tosa_verify", *descriptor_flags, "--ofm_name", name]
    verify += ["--imp_result_file", directory / "actual.npy", "--ref_result_file", directory / file]
    if descriptor["test_requirements"].get("bounds_file_required"):
        verify += ["--bnd_result_file", directory / f"bounds_{file}"]
    model = jaxref.load(test)
    inputs, y = model.file.read_stored_inputs(), model.run()[name]

    def check(actual: np.ndarray) -> jaxref.Report:
        return jaxref.check(model, inputs, {name: actual}, outputs=[name], budget=0)

    for actual in generate_candidates(check(y), name, y, lambda output: check(output).passed, rng):
        model.file.write_tensor(directory / "actual.npy", actual)
        status = subprocess.run(verify, capture_output=True).returncode
        if status not in (0, 2):
            sys.exit(f"tosa_verify crashed on {test}")
        yield check(actual).passed, status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tests", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, test_counts = np.random.default_rng(arguments.seed), Counter[tuple[str, ...]]()
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for test in rng.permutation(np.array(list_tests(arguments.directory), object)):
        descriptor = json.loads((test / "desc.json").read_text())
        if descriptor["expected_failure"]:
            continue
        rule = descriptor["meta"]["compliance"]["tensors"][descriptor["ofm_name"][-1]]
        mode, operator = rule["mode"], descriptor["test_details"]["operator"]
        # EXACT is the same rule for every operator.
        kind = (mode, rule["data_type"], "" if mode == "EXACT" else operator)
        if (
            math.prod(rule["shape"]) > MAX_ELEMENTS
            or "8192" in test.name
            or test_counts[kind] >= arguments.tests
        ):
            continue
        test_counts[kind] += 1
        rows[mode]["tests"] += 1
        with tempfile.TemporaryDirectory() as temporary_directory, np.errstate(all="ignore"):
            for jaxref_result, arm_result in compare_verdicts(test, Path(temporary_directory), rng):
                rows[mode].update(
                    {
                        "pass" if arm_result else "fail": 1,
                        "differ": int(jaxref_result != arm_result),
                    }
                )
                if jaxref_result != arm_result:
                    print(
                        f"DIFFERS {test.name}: jaxref {jaxref_result}, tosa_verify {arm_result}",
                        flush=True,
                    )
    print("| Mode | Tests | tosa_verify passes | tosa_verify fails | jaxref differs |")
    print("|---|--:|--:|--:|--:|")
    for mode, row in sorted(rows.items()):
        print(f"| {mode} | {row['tests']} | {row['pass']} | {row['fail']} | {row['differ']} |")
    return int(any(row["differ"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
