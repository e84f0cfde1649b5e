"""Trace other people's PyTorch code, and check PyTorch's own CPU results against it.

python -m benchmarks.pytorch_coverage nn --count 450 --seed 1    # needs expecttest
python -m benchmarks.pytorch_coverage transformers
python -m benchmarks.pytorch_coverage compile                    # needs a C++ compiler
"""

import argparse
import copy
import time
import warnings
from collections import Counter

import torch
import torch.nn.functional as F

import jaxref
from benchmarks.pytorch_cases import (
    DTYPES,
    generate_pytorch_cases,
    generate_transformers_cases,
)

SLOW_SECONDS = 5
OUTCOMES = ("pass", "imprecise", "fail", "inconclusive", "error")
"""An imprecise case fails, but passes if PyTorch computes it in float32 and rounds once."""


def find_exclusion(case, actual):
    """Return why a case has no result to compare, or None."""
    if not any(x.numel() for x in actual):
        return "empty"
    pairs = zip(actual, case.run(seed=1), strict=True)
    return None if all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs) else "random"


def check_case(case, actual):
    """Return the outcome, and its cause unless it is a pass."""
    try:
        model = jaxref.trace(case.function, *case.inputs)
        report = jaxref.check(model, case.inputs, actual, budget=0)
    except jaxref.JaxrefError as error:
        return "error", " ".join(str(error).split())
    causes = (
        x.reason or f"{x.mismatches} of {x.elements} elements, {x.bound_used:.3g} times the bound"
        for x in report.tensors.values()
        if x.verdict != "pass"
    )
    if report.verdict == "fail" and passes_when_rounded_once(model, case, actual):
        return "imprecise", "; ".join(causes)
    return report.verdict, "; ".join(causes)


def passes_when_rounded_once(model, case, actual):
    """Tell whether PyTorch's float32 result on the same values passes, in the result's type."""
    widened = copy.deepcopy(case)
    widened.inputs = [x.float() if x.is_floating_point() else x for x in widened.inputs]
    if isinstance(module := widened.function.keywords["function"], torch.nn.Module):
        module.float()
    rounded = [x.to(y.dtype) for x, y in zip(widened.run(), actual, strict=True)]
    return jaxref.check(model, case.inputs, rounded, budget=0).passed


def measure_cases(cases, count):
    """Check up to ``count`` cases, and print those that do not pass and the totals."""
    outcomes, exclusions = Counter(), Counter()
    for dtype, create_case in cases:
        try:
            case = create_case()
            actual = case.run()
        except (RuntimeError, NotImplementedError):
            exclusions["rejected by PyTorch"] += 1
            continue
        if exclusion := find_exclusion(case, actual):
            exclusions[exclusion] += 1
            continue
        start = time.process_time()
        outcome, cause = check_case(case, actual)
        if (seconds := time.process_time() - start) > SLOW_SECONDS:
            print(f"slow {case.name} {dtype}: {seconds:.0f} CPU-seconds", flush=True)
        outcomes[dtype, outcome] += 1
        if outcome != "pass":
            print(f"{outcome} {case.name} {dtype}: {cause}\n    {case.description}", flush=True)
        if outcomes.total() == count:
            break
    for dtype in DTYPES:
        print(dtype, {outcome: outcomes[dtype, outcome] for outcome in OUTCOMES})
    pass_count = sum(outcomes[dtype, "pass"] for dtype in DTYPES)
    print(f"{pass_count} of {outcomes.total()} pass; not counted: {dict(exclusions)}")


def compute_gated_block(x, weight, gate, up):
    h = F.rms_norm(x, x.shape[-1:], weight, 1e-6)
    return (F.silu(F.linear(h, gate)) * F.linear(h, up)).softmax(-1)


def check_compiled_function():
    """Check the output of ``torch.compile`` against the eager function as the reference."""
    torch.manual_seed(0)
    tensors = torch.randn(33, 64), torch.randn(64), *torch.randn(2, 48, 64) / 8
    for dtype in DTYPES:
        inputs = [x.to(dtype) for x in tensors]
        actual = torch.compile(compute_gated_block, fullgraph=True, dynamic=False)(*inputs)
        print(dtype, jaxref.check(compute_gated_block, inputs, actual).verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", choices=["nn", "transformers", "compile"])
    parser.add_argument("--count", type=int, default=450)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--filter", default="", help="a regular expression for 'NAME DTYPE' in nn")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.source == "compile":
        check_compiled_function()
    elif options.source == "transformers":
        measure_cases(generate_transformers_cases(), options.count)
    else:
        measure_cases(generate_pytorch_cases(options.seed, options.filter), options.count)


if __name__ == "__main__":
    main()
