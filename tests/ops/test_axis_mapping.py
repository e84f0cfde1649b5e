"""Every ``SplitAxis`` that an operator declares holds for its function.

By default each operator is tested on one call. ``JAXREF_PROPERTY_SEED=N`` draws more, from seed N.
"""

import math

import jax
import numpy as np
import pytest

from jaxref import ops
from jaxref.ops.core.axis_mapping import CallSpec, map_no_axes
from jaxref.ops.core.record import OPERATORS
from jaxref.ops.core.settings import isolate_settings
from tests.ops.operator_cases import CASES
from tests.ops.test_properties import FULL_SEED, draw_call

MERGE_FUNCTIONS = {"sum": np.sum, "mean": np.sum, "max": np.max, "min": np.min}


def compile_calls(operator, calls):
    """Run several calls as one program, without optimization, and return the results of each."""
    arrays = [
        {name: x for name in operator.operands if not isinstance(x := call[name], int | float)}
        for call in calls
    ]

    def apply_all(arrays):
        return [jax.tree.leaves(operator.apply(a | b)) for a, b in zip(calls, arrays, strict=True)]

    with isolate_settings():
        options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
        return jax.tree.map(np.asarray, jax.jit(apply_all, compiler_options=options)(arrays))


def slice_call(call, split):
    """Return the calls on two unequal slices of an axis, each with its fraction of the axis."""
    extents = [call.shapes[name][axis] for name, axis in split.operand_axes.items()]
    extents += [] if split.result_axis is None else [call.result_shape[split.result_axis]]
    unit_count, parts = math.gcd(*extents), []
    for start, stop in [(0, 1), (1, unit_count)] if unit_count > 1 else []:
        arguments = dict(call.arguments)
        for name, axis in split.operand_axes.items():
            unit = call.shapes[name][axis] // unit_count
            index = (*[slice(None)] * axis, slice(start * unit, stop * unit))
            arguments[name] = jax.tree.map(lambda x, index=index: x[index], arguments[name])
        if split.shape_attribute:
            shape = list(call.result_shape)
            shape[split.result_axis] = extents[-1] // unit_count * (stop - start)
            arguments[split.shape_attribute] = tuple(shape)
        if split.offset_operand:
            arguments[split.offset_operand] += start * extents[-1] // unit_count
        parts.append((arguments, (stop - start) / unit_count))
    return parts


def assert_splits_hold(operator, arguments):
    """Compare each split of a call with the whole call, and return the number of splits."""
    arguments = operator.bind((), arguments)
    with isolate_settings():
        first = jax.tree.leaves(jax.eval_shape(lambda: operator.apply(arguments)))[0]
    call = CallSpec(arguments, first.shape)
    splits = [(x, parts) for x in operator.axis_mapping(call) if (parts := slice_call(call, x))]
    if operator.is_elementwise and not FULL_SEED:
        splits = splits[-1:]
    calls = [arguments, *(part for _, parts in splits for part, _ in parts)]
    expected, *results = compile_calls(operator, calls)
    for index, (split, parts) in enumerate(splits):
        for whole, *pieces in zip(expected, *results[2 * index : 2 * index + 2], strict=True):
            if split.result_axis is not None:
                merged = np.concatenate(pieces, split.result_axis)
            else:
                if split.merge == "mean":
                    pieces = [x * fraction for x, (_, fraction) in zip(pieces, parts, strict=True)]
                merged = MERGE_FUNCTIONS[split.merge](pieces, 0).astype(whole.dtype)
            assert merged.shape == whole.shape, split
            if whole.dtype.kind in "iub":
                np.testing.assert_array_equal(merged, whole, str(split))
            else:
                merged, whole = merged.astype(np.float64), whole.astype(np.float64)
                np.testing.assert_allclose(merged, whole, 1e-4, 1e-4, err_msg=str(split))
    return len(splits)


@pytest.mark.parametrize(
    "name", [name for name, x in OPERATORS.items() if x.axis_mapping is not map_no_axes]
)
def test_slices_give_a_slice_or_a_partial_result(name):
    dtypes = list(CASES[name].dtypes)
    dtype = next((np.dtype(x) for x in ("float32", "int8") if np.dtype(x) in dtypes), dtypes[-1])
    call_count = 12 if FULL_SEED else 1
    split_counts = []
    for index in range(40):
        split_counts.append(assert_splits_hold(OPERATORS[name], draw_call(name, dtype, index)[1]))
        if np.count_nonzero(split_counts) == call_count:
            break
    assert any(split_counts)


@pytest.mark.parametrize(
    ("of", "wrt", "shapes", "settings"),
    [
        ("matmul", "a", {"a": (2, 3, 4), "b": (5, 4)}, {"transpose_b": True}),
        ("matmul", "b", {"a": (2, 3, 4), "b": (1, 4, 5)}, {}),
        ("conv", "w", {"x": (3, 4, 4, 2), "w": (2, 2, 2, 3)}, {}),
        ("reduce_sum", "x", {"x": (3, 4)}, {"axis": 0}),
        ("reduce_max", "x", {"x": (3, 4)}, {"axis": 1}),
    ],
)
def test_the_mapping_of_a_gradient_is_the_transposed_one(rng, of, wrt, shapes, settings):
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    forward = OPERATORS[of].bind((), tensors | settings)
    dy = rng.standard_normal(getattr(ops, of)(**forward).shape, np.float32)
    arguments = dict(zip(("dy", "first", "second"), (dy, *tensors.values()), strict=False))
    arguments |= {"of": of, "wrt": wrt, "operands": list(tensors), "dtype": "float32"}
    arguments["settings"] = [pair for pair in forward.items() if pair[0] not in tensors]
    assert assert_splits_hold(OPERATORS["pullback"], arguments)
