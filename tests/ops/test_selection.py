"""``top_k`` has everything that its record declares, with no code elsewhere."""

import itertools

import jax
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.runtime.tiling import TilingRequest, plan_tiling


def trace_top_k(x, before=lambda x: x, **attributes):
    def function(x):
        return dict(zip(("values", "indices"), ops.top_k(before(x), **attributes), strict=True))

    return jaxref.trace(function, x)


def check_one(model, x, **actual):
    return jaxref.check(model, x, actual, outputs=list(actual))


@pytest.mark.parametrize(("largest", "is_sorted"), [(True, True), (False, True), (True, False)])
def test_exactly_the_valid_index_tuples_pass(largest, is_sorted):
    x = np.float32([3, 1, 3, 2, 2, 1])
    model = trace_top_k(x, k=3, largest=largest, sorted=is_sorted)
    expected = sorted(x, reverse=largest)[:3]
    indices = np.int32(list(itertools.product(range(-1, 7), repeat=3)))
    values = x[indices % 6]
    is_valid = [
        len(set(row) & set(range(6))) == 3
        and (list(chosen) if is_sorted else sorted(chosen, reverse=largest)) == expected
        for row, chosen in zip(indices, values, strict=True)
    ]
    inputs = np.broadcast_to(x, (len(indices), 6))
    report = jaxref.check(model, inputs, {"values": values, "indices": indices}, budget=0)
    assert report.tensors["indices"].failing_samples == tuple(np.flatnonzero(~np.array(is_valid)))
    valid = {"values": values[is_valid], "indices": indices[is_valid]}
    assert jaxref.check(model, inputs[is_valid], valid).passed


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_pytorch_passes_after_inexact_arithmetic(peer, rng, dtype, is_sorted):
    torch, x = peer("torch"), rng.standard_normal((300, 40)).astype(dtype)
    model = trace_top_k(x, ops.tanh, k=9, axis=0, sorted=is_sorted, index_dtype="int64")
    values, indices = (y.numpy() for y in torch.tensor(x).tanh().topk(9, 0, sorted=is_sorted))
    assert jaxref.check(model, x, {"values": values, "indices": indices}).passed
    assert check_one(model, x, values=values).passed
    # The values no longer belong to the indices.
    report = jaxref.check(model, x, {"values": values[::-1], "indices": indices}, budget=0)
    assert [fault.tensor for fault in report.faults] == ["values"]
    values[4, 7] = 0.5
    assert check_one(model, x, values=values).verdict == "fail"


def test_integers_that_float64_rounds_together_are_no_tie():
    x = np.int64([2**60, 2**60 + 1])
    model = trace_top_k(x, k=1)
    assert check_one(model, x, indices=np.int32([1])).passed
    assert check_one(model, x, indices=np.int32([0])).verdict == "fail"


def test_a_hidden_tie_leaves_later_results_uncertain():
    x, table = np.float32([1, 5, 5]), np.float32([10, 20, 30])
    model = jaxref.trace(lambda x: ops.gather(table, ops.top_k(x, k=1)[1]), x)
    assert jaxref.check(model, x, table[2:]).verdict == "inconclusive"
    assert jaxref.check(model, np.float32([1, 5, 4]), table[2:], budget=0).verdict == "fail"


def test_a_large_call_is_tiled(rng):
    x = rng.permuted(np.tile(np.arange(64, dtype=np.float32), (8192, 1)), axis=1)
    model = trace_top_k(x, k=2)
    assert plan_tiling(model.graph, TilingRequest(["values", "indices"], True)).count > 1
    indices = np.argsort(-x)[:, :2].astype(np.int32)
    indices[8000, 1] = indices[8000, 0]
    actual = {"values": np.tile(np.float32([63, 62]), (8192, 1)), "indices": indices}
    report = jaxref.check(model, x, actual, budget=0)
    assert [each.index for each in report.tensors["indices"].worst] == [(8000, 1)]


def test_seeded_inputs_suit_the_readers_of_the_values():
    model = jaxref.trace(lambda x: ops.log(ops.top_k(x, k=9)[0]), np.zeros(10, np.float32))
    assert (model.seeded_inputs()["x"] > 0).all()


def test_an_element_is_explained_and_has_a_gradient():
    x = np.float32([[4, 9, 1, 7]])
    model = trace_top_k(x, k=2)
    report = check_one(model, x, values=np.float32([[9, 4]]))
    assert "number 2 from the largest is at index 3" in str(report.explain("values", (0, 1)))
    gradient = model.vjp().run([x, np.float32([[10, 20]])])["grad_x"]
    np.testing.assert_array_equal(gradient, [[0, 10, 0, 20]])
    np.testing.assert_array_equal(jax.grad(lambda x: model.function(x)[0].sum())(x), [[0, 1, 0, 1]])
    np.testing.assert_array_equal(model.function(x)[1], [[1, 3]])


def test_a_fault_before_it_is_diagnosed(rng):
    x = rng.standard_normal((16, 32), np.float32)
    model = trace_top_k(x, ops.gelu, k=4)
    values = -np.sort(-np.asarray(ops.gelu(x, form="tanh")))[:, :4]
    [fault] = check_one(model, x, values=values).faults
    assert fault.node.name == "gelu_1"
    assert "tanh" in fault.summary
