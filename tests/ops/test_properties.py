"""Every operator, type and attribute: all ways of computing agree with each other and an oracle.

By default each operator runs one of its seeded calls. ``JAXREF_PROPERTY_SEED=N`` runs all of
them, drawn from seed N: each type, and each value of each boolean or enumerated attribute.
"""

import inspect
import itertools
import os
import zlib
from typing import Literal, get_args, get_origin

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops
from jaxref.ops.core.record import OPERATORS

pytest.importorskip("torch")
from .operator_cases import (
    ALL,
    BITS,
    CASES,
    F64,
    FLOATS,
    Sampler,
    get_width,
    round_to_type,
)

FULL_SEED = os.environ.get("JAXREF_PROPERTY_SEED")
# Composites are registered only by being exported.
FUNCTIONS = {name: getattr(ops, name) for name in ops.__all__}
FUNCTIONS |= {name: getattr(inspect.getmodule(x.function), name) for name, x in OPERATORS.items()}
FUNCTIONS = {name: x for name, x in FUNCTIONS.items() if hasattr(x, "__wrapped__")}
# These take any type, but have a meaning to compare only for the types of their cases.
UNRESTRICTED = {"contract_in_pairs", "drop", "log_softmax_backward", "pullback", "softmax_backward"}
UNRESTRICTED |= {"normalize_backward", "sums_fit", "vjp", "while_loop"}


def list_choices(name):
    """Return each ``(parameter, value)`` to draw. A value of None means any value."""
    choices = set()
    for key, parameter in inspect.signature(FUNCTIONS[name]).parameters.items():
        annotation = parameter.annotation
        values = get_args(annotation) if get_origin(annotation) is Literal else [None]
        # mma is the same code as the other operators with `hardware`.
        if parameter.kind is not parameter.VAR_KEYWORD and (key != "hardware" or name == "mma"):
            choices |= {(key, value) for value in ((False, True) if annotation is bool else values)}
    return choices


def draw_call(name, dtype, index):
    seed = [int(FULL_SEED or 0), zlib.crc32(f"{name} {dtype}".encode()), index]
    sampler = Sampler(np.random.default_rng(seed), dtype)
    return sampler, CASES[name].draw(sampler)


def plan_calls(name):
    """Return ``(dtype, index)`` of calls that cover the types and choices, and any uncovered."""
    dtypes, missing, calls = list(CASES[name].dtypes), list_choices(name), []
    np.random.default_rng(zlib.crc32(name.encode())).shuffle(dtypes)
    for index, dtype in zip(range(400), itertools.cycle(dtypes)):
        if index >= len(dtypes) and not missing:
            break
        arguments = draw_call(name, dtype, index)[1]
        drawn = {(key, x) for key, x in arguments.items() if isinstance(x, str | bool)}
        drawn |= {(key, None) for key in arguments}
        if index < len(dtypes) or drawn & missing:
            calls.append((dtype, index))
        missing -= drawn
    return calls, missing


def list_calls():
    for name in sorted(CASES):
        calls = plan_calls(name)[0]
        for dtype, index in calls if FULL_SEED else calls[:1]:
            yield pytest.param(name, dtype, index, id=f"{name}-{dtype}-{index}")


def bind_call(name, arguments):
    """Return the call as a function of its arrays, and those arrays."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]

    def call_operator(*tensors):
        remaining = iter(tensors)
        named = structure.unflatten(
            next(remaining) if isinstance(x, np.ndarray) else x for x in leaves
        )
        positional = [named.pop(key) for key in ("of", "wrt", "dy") if name == "vjp"]
        result = FUNCTIONS[name](*positional, **named)
        return result[0] if isinstance(result, tuple) else result

    return call_operator, arrays


def widen_array(x):
    if not isinstance(x, np.ndarray):
        return x
    return x.astype(
        F64 if x.dtype in FLOATS else np.int8 if x.dtype.name.endswith("int4") else x.dtype
    )


def compute_expected(name, dtype, arguments):
    case = CASES[name]
    result_type, widened = case.result_type(dtype, arguments), jax.tree.map(widen_array, arguments)
    for key in case.rounds_scalars:
        if dtype in FLOATS and not isinstance(arguments[key], np.ndarray):
            widened[key] = float(round_to_type(arguments[key], dtype))
    parameters = inspect.signature(case.oracle).parameters
    widened |= {"width": get_width(dtype)} if "width" in parameters else {}
    widened |= {"source_type": dtype} if "source_type" in parameters else {}
    with np.errstate(all="ignore"):
        expected = np.asarray(case.oracle(**widened))
        if result_type in FLOATS:
            return round_to_type(expected.astype(F64), result_type)
    if result_type == np.bool_:
        return expected.astype(bool)
    wrapped = [int(value) % 2**64 for value in expected.ravel().tolist()]
    return np.array(wrapped, np.uint64).astype(result_type).reshape(expected.shape)


def assert_matches(actual, expected, source_type, is_exact, label):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if is_exact or expected.dtype in BITS:
        np.testing.assert_array_equal(widen_array(actual), widen_array(expected), label)
        return
    # One ULP of the result, beside the cancellation error of the type that sums are kept in.
    info, values = ml_dtypes.finfo(expected.dtype), widen_array(expected)
    working = 1e-13 if source_type == expected.dtype == F64 else 3e-6
    scale = (
        np.quantile(np.abs(values[np.isfinite(values)]), 0.75) if np.isfinite(values).any() else 0
    )
    absolute = working * max(scale, 1) + float(info.smallest_subnormal)
    np.testing.assert_allclose(
        widen_array(actual), values, float(info.eps) + working, absolute, err_msg=label
    )


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_operator_has_a_case_that_draws_every_parameter_and_choice(name):
    assert name in CASES, f"add a case for {name} to tests/ops/operator_cases.py"
    assert not plan_calls(name)[1]


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNRESTRICTED))
def test_other_types_are_rejected_by_name(name):
    for dtype in (dtype for dtype in ALL if dtype not in CASES[name].dtypes):
        call_operator, arrays = bind_call(name, draw_call(name, dtype, 0)[1])
        with pytest.raises(JaxrefError, match=name):
            jaxref.trace(call_operator, *arrays)
            pytest.fail(f"{name} accepts {dtype}, which its case does not list")


@pytest.mark.parametrize(("name", "dtype", "index"), list(list_calls()))
def test_eager_traced_and_jit_results_match_the_oracle_and_pass_the_check(name, dtype, index):
    sampler, arguments = draw_call(name, dtype, index)
    expected = compute_expected(name, dtype, arguments)
    call_operator, arrays = bind_call(name, arguments)
    model = jaxref.trace(call_operator, *arrays)
    results = {"eager": call_operator(*arrays), "run": model.run(arrays)["output"]}
    # The caller's own jit flushes subnormals, and has 64 bits only where the call needs them.
    if not sampler.has_subnormals:
        dtypes = [expected.dtype, *(x.dtype for x in arrays), arguments.get("accumulator") or dtype]
        dtypes.append(np.dtype(arguments.get("index_dtype", "int32")))
        is_wide = any(each.itemsize == 8 or each == np.uint32 for each in dtypes)
        with jax.enable_x64(is_wide or name in ("dropout_mask", "sums_fit")):
            results["jit"] = jax.jit(call_operator)(*arrays)
    for label, actual in results.items():
        assert_matches(actual, expected, dtype, CASES[name].exact, label)
    report = jaxref.check(model, arrays, results["run"], budget=0)
    # The bounds of a few roundings to fp8 can exceed the values.
    is_coarse = dtype in FLOATS and dtype.itemsize == 1 and not CASES[name].exact
    is_all_nan = expected.dtype in FLOATS and np.isnan(widen_array(expected)).all()
    assert report.verdict in ("pass", "inconclusive")[: 1 + (is_coarse or is_all_nan)], report
