"""The verdict benchmark: ``python -m benchmarks.verdicts``.

Conforming results must pass and injected faults must fail, with no tolerance given. The baseline is
``torch.testing.assert_close`` with its defaults, against PyTorch's own result in float64.
"""

import argparse
import itertools
import sys
from collections import Counter, defaultdict

import torch

import jaxref
from benchmarks.peers import (
    FLOAT_MODELS,
    create_litert_runner,
    create_tosa_runner,
    generate_perturbed_inputs,
    get_corpus_path,
)
from benchmarks.verdict_cases import generate_conforming_cases, generate_faulty_cases


def is_close(actual, float64_reference):
    try:
        torch.testing.assert_close(actual, float64_reference.to(actual.dtype), equal_nan=True)
    except AssertionError:
        return False
    return True


class CaseChecker:
    """Checks cases, and caches the last traced model, which consecutive cases often share."""

    key = model = None

    def __call__(self, case):
        """Return jaxref's report and assert_close's verdict; None if a fault changes nothing."""
        inputs = case.generate_inputs()
        actual = (case.device or case.conforming)(*inputs)
        if case.device and torch.equal(actual, case.conforming(*inputs)):
            return None
        if self.key != (case.reference, case.dtype):
            self.key, self.model = (
                (case.reference, case.dtype),
                jaxref.trace(case.reference, *inputs),
            )
        report = jaxref.check(self.model, inputs, actual, budget=0)
        return report, is_close(actual, case.conforming(*(x.double() for x in inputs)))


def check_models():
    for name in FLOAT_MODELS:
        model, inputs = jaxref.load(get_corpus_path(name)), generate_perturbed_inputs(name, 20)
        [float64_reference] = model.run(inputs, precise=True).values()
        peers = {
            "TOSA reference model": create_tosa_runner(name),
            "LiteRT, reference kernels": create_litert_runner(name, "reference"),
            "LiteRT, XNNPACK": create_litert_runner(name, "default"),
        }
        for peer, run in peers.items():
            for index, (x, expected) in enumerate(zip(inputs, float64_reference, strict=True)):
                actual = run(x)
                report = jaxref.check(model, x, actual, budget=0)
                yield (
                    peer,
                    f"{name} {index}",
                    report,
                    is_close(torch.tensor(actual), torch.tensor(expected)),
                )


def check_cases(cases):
    checker = CaseChecker()
    for case in cases:
        if (result := checker(case)) is not None:
            yield case.group, f"{case.name}, {case.dtype}, {case.data}", *result


def print_table(title, results, expected):
    rows = defaultdict(Counter)
    for group, label, report, close in results:
        for key in (group, "**All**"):
            rows[key].update(["cases", report.verdict, "close" if close else "not close"])
        if report.verdict != expected:
            [tensor] = report.tensors.values()
            print(
                f"{report.verdict}: {group}: {label}: {tensor.bound_used:.2g}",
                tensor.reason or "",
                file=sys.stderr,
            )
    rows["**All**"] = rows.pop("**All**")
    incorrect_verdict, column_name = (
        ("fail", "False alarms") if expected == "pass" else ("pass", "Missed")
    )
    print(f"\n| {title} | Cases | {column_name} | Inconclusive | {column_name} by `assert_close` |")
    print("|---|--:|--:|--:|--:|")
    for group, counts in rows.items():
        peer_error_count = counts["not close" if expected == "pass" else "close"]
        print(
            f"| {group}",
            counts["cases"],
            counts[incorrect_verdict],
            counts["inconclusive"],
            f"{peer_error_count} |",
            sep=" | ",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["conforming", "faults"])
    only = parser.parse_args().only
    if only != "faults":
        print_table(
            "Conforming implementation",
            itertools.chain(check_models(), check_cases(generate_conforming_cases())),
            "pass",
        )
    if only != "conforming":
        print_table("Seeded fault", check_cases(generate_faulty_cases()), "fail")


if __name__ == "__main__":
    main()
