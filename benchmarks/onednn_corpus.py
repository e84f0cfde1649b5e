"""Run benchdnn's graphs, check the oneDNN library on them, and test fault detection.

    python -m benchmarks.onednn_corpus CORPUS/onednn [--stage STAGE] [--largest ELEMENTS]

A directory selects every graph in it, and a file the cases of a batch file. The stage `run` only
runs them. `check` checks the library's outputs, without a tolerance. `faults` also checks its
outputs for inputs rounded to a narrower type, and with one element perturbed. If the library
rejects a case or crashes, it runs the graph widened to f32, and the result is rounded.
"""

import argparse
import re
import resource
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

import jaxref
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onednn import OnednnFile, list_cases
from jaxref.targets import TargetCrashError, onednn
from jaxref.tensors import is_float, limits

NARROW_FLOATS = ("bf16", "f16")


def reduce_precision(x):
    """Round f32 to bf16's fraction and 16-bit floats to fp8's. Clear the LSB of integers."""
    if x.dtype == bool or x.dtype.itemsize > 4:
        return x
    if not is_float(x.dtype):
        return (x.astype(np.int32) & ~1).astype(x.dtype)
    bits = {4: 7, 2: 3, 1: ml_dtypes.finfo(x.dtype).nmant - 1}[x.dtype.itemsize]
    fraction, exponent = np.frexp(x.astype(np.float32))
    return np.ldexp(np.rint(fraction * 2 ** (bits + 1)), exponent - bits - 1).astype(x.dtype)


def perturb_element(model, y):
    """Perturb one element: a float by 1% of the tensor's RMS, or by 25% in a graph with narrow
    types; an integer by 3."""
    y = y.copy()
    flat, index = y.reshape(-1), y.size // 3
    if y.dtype == bool:
        flat[index] ^= True
    elif is_float(y.dtype):
        narrow = model.graph.allow.operand_bits or any(
            model.graph.tensors[name].dtype.itemsize < 4 for name in model.graph.computed
        )
        size = np.sqrt(np.mean(np.square(flat[:: y.size // 10**5 + 1].astype(float)))) or 1
        relative_error = 1 if y.dtype.itemsize == 1 else 0.25 if narrow else 0.01
        flat[index] = float(flat[index]) + relative_error * max(size, abs(float(flat[index])))
    else:
        flat[index] = int(flat[index]) + (3 if flat[index] < limits(y.dtype)[1] - 3 else -3)
    return y


def run_on_library(file, inputs, output_names):
    return onednn.run(file, file.graph, [inputs], output_names)[0]


def run_widened_graph(file, inputs, output_names):
    """Run the graph with its 16-bit floats widened, and round the outputs."""
    return _run_widened(file, file.dump, inputs, output_names)


def run_widened_ops(file, inputs, output_names):
    """Run each operator separately in f32, so that every intermediate is rounded to its type."""
    values = dict(inputs)
    for op in (op for op in file.dump.ops if op.outputs):
        tensors = {id: file.dump.tensors[id] for id in (*op.inputs, *op.outputs)}
        # An unfused binary operator aborts on a scalar operand, but accepts shape (1,).
        vector = {"shape": (1,), "strides": (1,), "property": "undef"}
        tensors |= {id: replace(tensors[id], **vector) for id in op.inputs if not tensors[id].shape}
        single_op_dump = replace(file.dump, ops=(op,), tensors=tensors)
        operands = {str(id): values[str(id)].reshape(tensors[id].shape) for id in op.inputs}
        values |= _run_widened(file, single_op_dump, operands, list(map(str, op.outputs)))
    return {name: values[name] for name in output_names}


def _run_widened(file, dump, inputs, output_names):
    widened_tensors = {
        id: replace(t, dtype="f32") for id, t in dump.tensors.items() if t.dtype in NARROW_FLOATS
    }
    ops = tuple(replace(op, kind="Reorder") if op.kind == "TypeCast" else op for op in dump.ops)
    widened_file = OnednnFile(replace(dump.replace_tensors(widened_tensors), ops=ops), file.path)
    widened = {name: x.astype(widened_file.graph.tensors[name].dtype) for name, x in inputs.items()}
    results = run_on_library(widened_file, widened, output_names)
    return {name: y.astype(file.graph.tensors[name].dtype) for name, y in results.items()}


def run_case(model):
    outputs = model.run(model.seeded_inputs()).values()
    return ["jaxref", "ran" if all(np.isfinite(y).all() for y in outputs) else "not finite"], ""


def check_case(model, inject):
    """Return [device, baseline, narrowed and perturbed verdicts], and any failure report."""
    # As under `check --target`, the library gets the parsed attributes, so they are exact.
    ops = tuple(replace(op, six_digit_attributes=frozenset()) for op in model.file.dump.ops)
    model = jaxref.Model(OnednnFile(replace(model.file.dump, ops=ops), model.file.path))
    inputs, output_names = model.seeded_inputs(), model.graph.outputs
    check_outputs = partial(jaxref.check, model, inputs, budget=0)
    for device in (run_on_library, run_widened_graph, run_widened_ops):
        try:
            actual = device(model.file, inputs, output_names)
            break
        except (UnsupportedError, TargetCrashError) as error:
            if device is run_widened_ops:
                raise
            if isinstance(error, TargetCrashError):
                print(f"    Below, {device.__name__}: {error}"[:140])
    report = check_outputs(actual)
    # As `check --target` does, request the intermediates that make it conclusive, then all.
    for intermediates in (report.result.settled_by, model.graph.computed):
        if report.verdict == "inconclusive" and intermediates:
            device = device if device is run_on_library else run_widened_ops
            output_names = list(dict.fromkeys([*model.graph.outputs, *intermediates]))
            report = check_outputs(actual := device(model.file, inputs, output_names))
    results = ["library" if device is run_on_library else "widened", report.verdict]
    if not report.passed or not inject:
        return results, "" if report.passed else str(report)
    reduced_outputs = device(
        model.file, {name: reduce_precision(x) for name, x in inputs.items()}, output_names
    )
    is_unchanged = all(reduced_outputs[name].tobytes() == y.tobytes() for name, y in actual.items())
    results.append("no effect" if is_unchanged else check_outputs(reduced_outputs).verdict)
    name = model.graph.outputs[0]
    return [
        *results,
        check_outputs(actual | {name: perturb_element(model, actual[name])}).verdict,
    ], ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--smallest", type=float, default=0)
    parser.add_argument("--largest", type=float, default=1e5, help="elements in the largest tensor")
    parser.add_argument("--filter", default="")
    parser.add_argument("--stage", choices=("run", "check", "faults"), default="faults")
    options = parser.parse_args()
    paths = sorted(options.path.rglob("*.json")) if options.path.is_dir() else [options.path]
    stage = (
        run_case
        if options.stage == "run"
        else partial(check_case, inject=options.stage == "faults")
    )
    counts = Counter()
    for case in (
        case for path in paths for case in list_cases(path) if re.search(options.filter, case.name)
    ):
        model, start = jaxref.load(case.path, **case.options), time.perf_counter()
        size = max(spec.size for spec in model.graph.tensors.values())
        if not options.smallest < size <= options.largest:
            continue
        try:
            results, detail = stage(model)
        except JaxrefError as error:
            results = ["neither", "skipped" if isinstance(error, UnsupportedError) else "error"]
            detail = str(error)
        stages = zip(("baseline", "narrowed", "perturbed"), results[1:], strict=False)
        counts.update((results[0], *each) for each in stages)
        seconds, name = time.perf_counter() - start, case.name.replace(f"{options.path}/", "")
        print(f"{', '.join(results):34} {seconds:5.1f} s  {name}", flush=True)
        if detail:
            print("    " + detail.replace("\n", "\n    "))
        jax.clear_caches()
    for (device, scenario, verdict), count in sorted(counts.items()):
        print(f"{device:8} {scenario:10} {verdict:13} {count}")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 976_563:.1f} GB")


if __name__ == "__main__":
    main()
