"""A graph whose reduced axis is tiled, and merged, gives what it gives whole."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.formats.base import ModelFile
from jaxref.ops.error_bounds.model import ErrorBound
from jaxref.runtime import devices, executor, policy
from jaxref.runtime.batch import Batch
from jaxref.verify.actual_tensors import add_actual_tensors
from jaxref.verify.estimator import Estimator
from jaxref.verify.replay_check import ReplayCheck

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def use_tile_loops(monkeypatch):
    """Return a function that enables small tiles, and returns a list of the loops then planned."""

    def enable_loops(tile_elements=24):
        loops, plan_tile_loop = [], executor.plan_tile_loop

        def record_loop(*args, **kwargs):
            loops.append(plan_tile_loop(*args, **kwargs))
            return loops[-1]

        monkeypatch.setattr(executor, "plan_tile_loop", record_loop)
        monkeypatch.setattr(policy, "_TILE_ELEMENTS", tile_elements)
        monkeypatch.setattr(policy, "MIN_LOOP_TILE_COUNT", 2)
        monkeypatch.setattr(policy, "get_size_factor", lambda: 1)
        return loops

    return enable_loops


def reduce_in_four_ways(x):
    y = x * x - x
    extent = ops.reduce_max(y, axis=0) - ops.reduce_min(y, axis=0)
    return {"y": y * 3.0, "scaled": ops.reduce_mean(y) / extent, "total": ops.reduce_sum(y, axis=0)}


def trace_attention_gradients(q, k, v, _dy):
    model = jaxref.trace(lambda q, k, v: ops.attention(q, k, v, window=(9, 0)), q, k, v)
    return model.vjp(["q", "k"])


def trace_function(function):
    return lambda *inputs: jaxref.trace(function, *inputs)


# Each function from inputs to a model, the shapes of those inputs, and their type.
MODELS = {
    "reductions": (trace_function(reduce_in_four_ways), [(67, 2)], np.float32),
    "nested mean": (trace_function(lambda x: ops.reduce_mean(x * x)), [(3, 67)], np.float32),
    "product": (trace_function(lambda a, b: (a * a) @ b), [(2, 101), (101, 2)], BF16),
    "attention gradients": (
        trace_attention_gradients,
        [(2, 29, 2), (1, 29, 2), (1, 29, 2), (2, 29, 2)],
        np.float32,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_merged_tiles_give_the_reference_bounds_and_verdict_of_the_whole(
    rng, use_tile_loops, monkeypatch, name
):
    monkeypatch.setattr(ReplayCheck, "_is_cheap", lambda *_: False)
    create_model, shapes, dtype = MODELS[name]
    inputs = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    graph = create_model(*inputs).graph
    actual = {key: np.zeros(graph.tensors[key].shape, dtype) for key in graph.outputs}
    batch = add_actual_tensors(graph, Batch(dict(zip(graph.inputs, inputs, strict=True))), actual)
    whole = Estimator(graph, graph.outputs, graph.outputs).estimate_sample(batch, 0, graph.outputs)
    actual = {key: np.array(whole[key].value[0], dtype) for key in graph.outputs}
    faulty = graph.outputs[-1]
    index = tuple(extent // 2 for extent in actual[faulty].shape)
    actual[faulty][index] = np.inf
    loops = use_tile_loops(12 * 29 * 2 if name == "attention gradients" else 48)
    report = jaxref.check(create_model(*inputs), inputs, actual, budget=0)
    assert loops[0].last_graph is not None
    assert [mismatch.index for mismatch in report.tensors[faulty].worst] == [index]
    for key in actual:
        assert report.tensors[key].verdict == ("fail" if key == faulty else "pass")
        tiled, untiled = report.detail(key), whole[key]
        np.testing.assert_allclose(tiled.expected, untiled.value[0], rtol=1e-12, atol=1e-14)
        # A drift is part of the bound on one side only.
        if untiled.drift is not None:
            is_opposed = (tiled.actual - untiled.value[0]) * untiled.drift[0] < 0
            untiled = untiled._replace(bound=untiled.bound - is_opposed * abs(untiled.drift))
        np.testing.assert_allclose(tiled.bound, untiled.bound[0], rtol=1e-9, atol=1e-14)


def test_a_sequential_sum_that_drifts_passes_by_a_replay_of_the_whole_axis(use_tile_loops):
    loops = use_tile_loops(1024)
    x = np.full(20011, 0.1, np.float32)
    model = jaxref.trace(ops.reduce_sum, x)
    result = jaxref.check(model, x, np.cumsum(x)[-1]).tensors["output"]
    assert (result.verdict, result.replayed_samples) == ("pass", {0})
    assert [loop is not None for loop in loops] == [True, False]


def test_a_weight_gradient_is_replayed_in_tiles(rng, use_tile_loops):
    x, w, dy = (rng.standard_normal(shape, np.float32) for shape in ((67, 2), (2, 2), (67, 2)))
    graph = jaxref.trace(lambda x, w, dy: ops.vjp("matmul", "b", dy, a=x * x, b=w), x, w, dy).graph
    batch = Batch({"x": x, "w": w, "dy": dy})
    whole = ReplayCheck(graph, ())._run_replays(batch, "output")
    loops = use_tile_loops(48)
    np.testing.assert_allclose(ReplayCheck(graph, ())._run_replays(batch, "output"), whole, 1e-6)
    assert loops[0].last_graph is not None


def test_integer_sums_wrap_as_a_whole_sum_does(rng, use_tile_loops):
    loops = use_tile_loops()
    x = rng.integers(-128, 128, (3, 211), np.int8)

    def reduce(x):
        y = x + x
        return {
            "narrow": ops.reduce_sum(y, accumulator="int8"),
            "product": ops.matmul(y, x, None, 3, -5, transpose_b=True),
            "lowest": ops.reduce_min(y, axis=1),
        }

    results = jaxref.trace(reduce, x).run(x)
    assert loops[0].last_graph is not None
    y = x + x
    assert results["narrow"] == y.sum(dtype=np.int8)
    np.testing.assert_array_equal(results["product"], (y.astype(int) - 3) @ (x.astype(int) + 5).T)
    np.testing.assert_array_equal(results["lowest"], y.min(1))


def test_a_16_bit_sum_is_rounded_once_in_each_independent_tile(rng, use_tile_loops):
    loops = use_tile_loops()
    # These sums are exact in float32, and no tile's sum is exact in bfloat16.
    x = rng.integers(-255, 256, (16, 211)).astype(BF16)
    total = jaxref.trace(lambda x: ops.reduce_sum(-x, axis=1), x).run(x)["output"]
    assert loops[0] is not None
    np.testing.assert_array_equal(total, (-x.astype(np.float32).sum(1)).astype(BF16))


def test_a_subnormal_in_one_tile_is_not_flushed(use_tile_loops):
    loops = use_tile_loops()
    x = np.zeros(211, np.float32)
    x[100] = 2.0**-70
    model = jaxref.trace(lambda x: ops.reduce_sum(x * x) * 2.0**60 * 2.0**60 + 2.0**-20, x)
    assert model.run(x)["output"] == 2.0**-19
    assert loops[0] is not None


@pytest.mark.parametrize("nan", ["propagate", "ignore"])
def test_a_maximum_keeps_its_nan_mode(use_tile_loops, nan):
    use_tile_loops()
    x = np.arange(211, dtype=np.float32)
    x[:100] = np.nan
    largest = jaxref.trace(lambda x: ops.reduce_max(-x, nan=nan), x).run(x)["output"]
    np.testing.assert_array_equal(largest, -100 if nan == "ignore" else np.nan)


def test_an_axis_that_continues_after_its_reduction_is_not_merged(rng, use_tile_loops):
    loops = use_tile_loops()
    x = rng.standard_normal(211, np.float32)
    centered = jaxref.trace(lambda x: -x - ops.reduce_mean(-x), x).run(x)["output"]
    np.testing.assert_allclose(centered, x.mean() - x, atol=1e-6)
    assert loops == [None]


def test_an_error_rule_that_merges_nothing_reads_whole_operands(rng, use_tile_loops):
    loops = use_tile_loops()
    x = rng.standard_normal(211, np.float32)
    graph = jaxref.trace(lambda x: ops.reduce_sum(x), x).graph
    [node] = graph.nodes
    operator = replace(
        node.operator, error=lambda call: ErrorBound.within(abs(call["x"]).sum() / 1e4)
    )
    model = jaxref.Model(ModelFile(replace(graph, nodes=(replace(node, operator=operator),))))
    bound = jaxref.check(model, x, x.sum()).detail("output").bound
    assert bound == pytest.approx(np.abs(x).sum() / 1e4)
    assert loops[0] is not None


def test_a_reduction_that_fits_in_memory_only_in_tiles_is_checked(rng, use_tile_loops, monkeypatch):
    for name in ("get_host_memory", "get_device_memory"):
        monkeypatch.setattr(devices, name, lambda: 4 << 20)
    use_tile_loops(1 << 14)
    a, b = rng.standard_normal((2, 1021, 4), np.float32)
    actual = (a @ b.T).T @ a
    model = jaxref.trace(
        lambda a, b: ops.matmul(ops.matmul(a, b, transpose_b=True), a, transpose_a=True), a, b
    )
    monkeypatch.setattr(executor, "plan_tiling", lambda graph, _: executor.Tiling(graph))
    assert jaxref.check(model, [a, b], actual).passed
