"""Run onnx's own node tests, and print which pass and which are rejected.

    python -m benchmarks.onnx_node_tests [--only REGEX] [--verbose]

A case passes within its own tolerance. One listed in KNOWN_DISCREPANCIES is counted separately.
The exit status is 1 if a case fails or crashes.
"""

import argparse
import functools
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import jaxref
from jaxref.errors import JaxrefError
from jaxref.runtime.program import get_worker_count
from jaxref.tensors import is_float

KNOWN_DISCREPANCIES = {
    "logsoftmax_small_log_probability.*expanded": "the expanded graph rounds 1 + x to 1, and"
    " onnx's own evaluator fails it too",
    "attention_4d_causal_fp16": "the expected values carry float16 roundings from inside Softmax",
    "attention_.*qk_matmul_(bias|softcap)": "onnx 1.21 adds the mask before the soft cap, and"
    " numbers the stages in that order; onnx 1.24 does not",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "onnx 1.24 divides"
    " an overhanging window by the whole kernel; onnx 1.21 and onnxruntime do not",
    "resize_downsample_scales_(linear|cubic)_align_corners": "onnx 1.21 takes the result's extent"
    " as a fraction; onnx 1.24 does not",
    "qlinearmatmul_.D_int8": "onnx 1.21 wraps a result that must saturate; onnx 1.24 does not",
    "maxunpool_export_with_output_shape": "onnx 1.21 counts indices in the default shape; onnx"
    " 1.24 does not",
}


def get_known_discrepancy(name):
    return next(
        (reason for pattern, reason in KNOWN_DISCREPANCIES.items() if re.search(pattern, name)),
        None,
    )


@functools.cache
def collect_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def load_case(case):
    """Return a case's model, its inputs and its expected outputs."""
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(case.model, path := Path(directory) / f"{case.name}.onnx")
        model = jaxref.load(path)
    [(inputs, outputs)], graph = case.data_sets, case.model.graph
    return model, *(
        {info.name: as_array(x) for info, x in zip(infos, values, strict=True)}
        for infos, values in ((graph.input, inputs), (graph.output, outputs))
    )


def describe_difference(actual, expected, case):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
    if is_float(expected.dtype):
        # onnx's runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        actual, expected = actual.astype(float), expected.astype(float)
        is_close = np.isclose(actual, expected, rtol, case.atol, equal_nan=True)
    else:
        is_close = actual == expected
    return "" if is_close.all() else f"{actual[~is_close][:4]} for {expected[~is_close][:4]}"


def run_case(name):
    """Return "passed", "rejected" or "failed", and the details."""
    case = collect_cases()[name]
    try:
        model, inputs, expected = load_case(case)
        results = model.run(inputs)
    except JaxrefError as error:
        return "rejected", str(error).rpartition(".onnx: ")[2]
    differences = [
        describe_difference(results[key], values, case) for key, values in expected.items()
    ]
    return "failed" if any(differences) else "passed", "; ".join(filter(None, differences))


def run_case_catching_crash(name):
    try:
        return run_case(name)
    except Exception as error:
        return "crashed", repr(error)[:300]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    names = [name for name in collect_cases() if re.search(arguments.only, name)]
    counts, rejections = Counter(), defaultdict(list)
    with ProcessPoolExecutor(get_worker_count(), multiprocessing.get_context("spawn")) as pool:
        results = pool.map(run_case_catching_crash, names, chunksize=32)
        for name, (kind, details) in zip(names, results, strict=True):
            if kind == "failed" and get_known_discrepancy(name):
                kind, details = "discrepancy", get_known_discrepancy(name)
            counts[kind] += 1
            if kind == "rejected":
                rejections[re.sub(r"^((op \S+ \(\w+\)|tensor '.*'): )+", "", details)].append(name)
            elif kind != "passed":
                print(f"{kind}: {name}: {details}", flush=True)
    for reason, rejected in sorted(rejections.items(), key=lambda item: -len(item[1])):
        print(f"{len(rejected):4} {reason}", *rejected[: 3 * arguments.verbose])
    print(f"onnx {onnx.__version__}: {len(names)} cases, {dict(counts)}")
    return int(bool(counts["failed"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
