"""Measuring the errors of a case's kernels against its operator's rule."""

import functools
import importlib
import importlib.util
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np

import jaxref
from benchmarks.error_model_cases import COMMON_SHAPES, LOOSE_RULES, MAX_LOOSENESS, PROPAGATED
from jaxref import ops
from jaxref.ops.core.record import OPERATORS
from jaxref.ops.core.settings import isolate_settings
from jaxref.ops.error_bounds.model import Allowances
from jaxref.verify.bounds import BoundedReference, propagate_bounds
from jaxref.verify.error_statistics import compare_elements, compute_statistics
from jaxref.verify.statistics import find_outliers

RECORD_PATH = Path(__file__).parent.parent / "tests/ops/error_bounds/recorded_ratios.json"


class RecordMismatchError(AssertionError):
    """A measurement differs from the one in ``RECORD_PATH``."""


class Measurement(NamedTuple):
    rms_score: float
    """The worst kernel's RMS of error over standard deviation, or 0 if all are exact."""
    max_ratio: float
    """The largest error over its bound."""
    is_exact: bool
    """Whether the rule allows no error."""
    passes: bool
    """Whether every kernel, and PyTorch, passes the bounds and the statistical tests."""


def is_too_loose(measurement, column):
    # The float64 reference is rounded too, for which the rules have a margin of 4.
    limit = MAX_LOOSENESS * (4 if column == "float64" else 1)
    return not measurement.is_exact and max(measurement[:2]) * limit < 1


def find_loose_reason(case, column):
    """Return the entry of ``LOOSE_RULES`` that covers a case in one column, or None."""
    for reason, (pattern, columns) in LOOSE_RULES.items():
        if column in columns and re.fullmatch(pattern, case.name):
            return reason
    return None


def trace_graph(function, inputs, **allowances):
    specs = (jaxref.TensorSpec("", x.shape, x.dtype) for x in inputs)
    return replace(jaxref.trace(function, *specs).graph, allow=Allowances(**allowances))


def has_common_shapes(graph):
    return all(spec.shape in COMMON_SHAPES for spec in graph.tensors.values())


@isolate_settings()
def compute_bounds(graph, inputs):
    """Return the ``BoundedReference`` of the only output, as NumPy arrays."""

    def propagate(*inputs):
        values = dict(zip(graph.inputs, inputs, strict=True))
        [reference] = propagate_bounds(graph, values, graph.outputs, graph.outputs).values()
        return reference

    # Eager calls share their compiled primitives, but a new shape costs 2 seconds of compiling.
    if not has_common_shapes(graph):
        propagate = jax.jit(propagate, compiler_options={"xla_backend_optimization_level": 0})
    reference = propagate(*map(jax.numpy.asarray, inputs))
    return BoundedReference(*(x if x is None else np.asarray(x) for x in reference))


def is_accepted(actual, reference):
    """Return whether ``actual`` passes the bounds and the statistical tests, without a replay."""
    fields = {
        name: np.broadcast_to(x, actual.shape)[None]
        for name, x in reference._asdict().items()
        if x is not None and name != "independent_error_count"
    }
    statistics = compute_statistics(actual[None], reference._replace(**fields), None, 0).per_sample
    return not (statistics["mismatches"].any() or find_outliers(statistics).any())


def get_first(results):
    return results[0] if isinstance(results, tuple) else results


def call_operator(case, *inputs):
    arguments = dict(zip(case.operands, inputs[case.is_gradient :], strict=True))
    if "tensors" in arguments:
        arguments["tensors"] = [arguments["tensors"]] * 4
    if not case.is_gradient:
        module = importlib.import_module(OPERATORS[case.operator].function.__module__)
        return get_first(getattr(module, case.operator)(**arguments, **case.attributes))
    wrt = next(iter(arguments))
    dy = (inputs[0], None) if case.operator == "top_k" else inputs[0]
    return get_first(ops.vjp(case.operator, wrt, dy, **arguments, **case.attributes))


def generate_inputs(case, dtype):
    # RandomState's stream is the same in every version of NumPy.
    generator = np.random.RandomState(0)
    inputs = [generate(generator).astype(dtype) for generate in case.operands.values()]
    if not case.is_gradient:
        return inputs
    forward = trace_graph(
        functools.partial(call_operator, replace(case, is_gradient=False)), inputs
    )
    result = forward.tensors[forward.outputs[0]]
    return [generator.normal(size=result.shape).astype(result.dtype), *inputs]


def run_torch(case, inputs):
    """Return PyTorch's result in the inputs' own type, as float64."""
    import torch

    tensors = [torch.tensor(x.astype(np.float64)).to(getattr(torch, x.dtype.name)) for x in inputs]
    function = getattr(torch.nn.functional, case.torch_function, None)
    operands = [x.requires_grad_() for x in tensors[case.is_gradient :]]
    result = (function or getattr(torch, case.torch_function))(*operands)
    if case.is_gradient:
        [result] = torch.autograd.grad(result, operands[0], tensors[0])
    return result.detach().double().numpy()


@functools.cache
def run_kernels(case, column):
    """Return the graph, its inputs, the exact result, and the kernels' and PyTorch's results."""
    inputs = generate_inputs(case, "float32" if column == PROPAGATED else column)

    def compute(*tensors):
        if column == PROPAGATED:
            tensors = [ops.cast(ops.cast(x, dtype="bfloat16"), dtype=x.dtype) for x in tensors]
        return call_operator(case, *tensors)

    graph, operands = trace_graph(compute, inputs, **case.allow), inputs
    if column == PROPAGATED:
        operands = [x.astype(ml_dtypes.bfloat16).astype(x.dtype) for x in inputs]
    working = np.float64 if column == "float64" else np.float32
    with np.errstate(all="ignore"):
        exact = case.kernels[0](*(x.astype(np.float64).astype(np.longdouble) for x in inputs))
        results = [kernel(*(x.astype(working) for x in operands)) for kernel in case.kernels]
        results += [kernel(*operands) for kernel in case.narrow_kernels]
    has_torch = case.torch_function and importlib.util.find_spec("torch")
    # Most of PyTorch's 16-bit gradients are chains of operators, each of which rounds to 16 bits.
    if case.is_gradient and inputs[0].itemsize == 2 and not case.narrow_kernels:
        has_torch = False
    torch_results = [run_torch(case, operands)] if has_torch else []
    dtype = graph.tensors[graph.outputs[0]].dtype
    results, torch_results = ([x.astype(dtype) for x in xs] for xs in (results, torch_results))
    exact = exact if exact.dtype == np.longdouble else exact.astype(np.float64)
    return graph, inputs, exact, results, torch_results


def measure_case(case, column):
    """Compare the kernels' errors with the rule. PyTorch's vary by CPU, and must only pass."""
    graph, inputs, exact, results, torch_results = run_kernels(case, column)
    reference = compute_bounds(graph, inputs)
    passes = all(is_accepted(x, reference) for x in (*results, *torch_results))
    if reference.bound is None or not reference.variance.any():
        return Measurement(0, 0, True, passes and all((x == exact).all() for x in results))
    is_inexact, rms_scores, ratios = np.broadcast_to(reference.variance > 0, exact.shape), [], []
    deviation = np.sqrt(np.broadcast_to(reference.variance, exact.shape)[is_inexact])
    for actual in results:
        error = np.abs(actual.astype(np.float64) - exact).astype(np.float64)[is_inexact]
        bound = np.broadcast_to(compare_elements(actual, reference, None).bound, exact.shape)
        # The variance leaves out the drift, which only the bound covers.
        is_drifting = reference.drift is not None
        drift = np.abs(reference.drift)[is_inexact] if is_drifting else 0
        rms_scores.append(np.sqrt(np.mean(np.square(error / (deviation + drift)))))
        ratios.append(np.divide(error, bound[is_inexact], out=0 * error, where=error > 0).max())
    return Measurement(float(max(rms_scores)), float(max(ratios)), False, passes)
