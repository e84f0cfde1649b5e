"""Run TOSA's conformance suite with jaxref as the system under test, checked by Arm's tools.

python -m benchmarks.tosa_conformance --sample    small tests of every operator, from --seed
python -m benchmarks.tosa_conformance DIRECTORY   the full suite, generated if DIRECTORY is missing
"""

import argparse
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.tosa_suite import (
    OPERATORS,
    generate_sample,
    generate_suite,
    list_tests,
    run_arm_runner,
)
from jaxref.runtime.program import get_worker_count

MODULE = "jaxref.tosa_sut"


def print_results(tests: list[Path], results: Iterable[Path]) -> bool:
    """Print the table by operator, from the xunit files, since Arm's runner always exits 0."""
    passed = {
        Path(case.attrib["name"])
        for file in results
        for case in ElementTree.parse(file).iter("testcase")
        if case.get("classname") == MODULE and not len(case)
    }
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for test in tests:
        descriptor = json.loads((test / "desc.json").read_text())
        kind = "negative" if descriptor["expected_failure"] else "positive"
        for name in (descriptor["test_details"]["operator"], "all"):
            rows[name].update({kind: 1, "passed": int(test in passed)})
        if test not in passed:
            print(f"NOT PASSED {test}")
    print("| Operator | Positive | Negative | Passed |\n|---|--:|--:|--:|")
    for name, row in sorted(rows.items()):
        print(f"| {name} | {row['positive']:,} | {row['negative']:,} | {row['passed']:,} |")
    if untested := [name for name in OPERATORS if not rows[name]["positive"]]:
        print(f"No test of {', '.join(untested)}")
    return passed >= set(tests) and not untested


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("directory", nargs="?", type=Path)
    source.add_argument("--sample", action="store_true")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--jobs", type=int, default=get_worker_count())
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory) / "sample"
        if arguments.sample:
            generate_sample(directory, arguments.seed or 1)
        elif not directory.exists():
            generate_suite(directory, arguments.seed, arguments.jobs)
        # The runner's own -j uses threads, which the GIL would serialize.
        tests = list_tests(directory)
        count = max(arguments.jobs, len(tests) // 1000)
        files = [Path(temporary_directory) / f"{index}.xml" for index in range(count)]
        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(
                pool.map(lambda i: run_arm_runner(tests[i::count], MODULE, files[i]), range(count))
            )
        return 0 if print_results(tests, files) else 1


if __name__ == "__main__":
    sys.exit(main())
