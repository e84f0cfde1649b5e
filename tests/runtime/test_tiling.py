"""A sample that runs in tiles gives what it gives whole."""

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.formats.base import ModelFile
from jaxref.graph import axis_analysis
from jaxref.graph.builder import GraphBuilder
from jaxref.ops.core.axis_mapping import SplitAxis
from jaxref.runtime import devices, policy, tiling
from jaxref.tensors import TensorSpec

SCALES = np.float32([0.02, 0.03, 0.05, 0.07, 0.02, 0.04])
WEIGHTS = np.linspace(-1, 1, 36, dtype=np.float32).reshape(3, 3, 2, 2)


def attention(q, k, v, mask):
    scores = ops.matmul(q, k, transpose_b=True) / 3.0 + mask
    return ops.transpose(ops.softmax(scores) @ v, order=(0, 2, 1, 3))


def pool_gradient(x, dy):
    return ops.vjp("max_pool", "x", dy, x=x, kernel=2, strides=2, data_format="NCX")


def causal_softmax(x):
    rows, columns = (ops.positions(x, axis=axis) for axis in (1, 2))
    return ops.softmax(ops.select(ops.greater_equal(rows, columns), x, -np.inf))


# Each function, the shapes of its inputs, and the axes of the first along which it may be split.
GRAPHS = {
    "attention": (attention, [(2, 3, 6, 4), (2, 1, 6, 4), (2, 1, 6, 4), (2, 1, 1, 6)], [0, 1, 2]),
    "broadcast": (lambda a, b: ops.gelu(a * b) + b, [(4, 6, 6), (6, 1)], [0, 1, 2]),
    "both sides of a product": (lambda x: x @ ops.transpose(x, order=(0, 2, 1)), [(6, 6, 6)], [0]),
    "own transpose": (lambda x: x + ops.transpose(x), [(12, 12)], []),
    "transposed operand": (
        lambda a, b, c: ops.matmul(a, b, c, transpose_a=True),
        [(4, 48), (4, 4), (48, 1)],
        [1],
    ),
    "reshape": (lambda x: ops.softmax(ops.reshape(x, shape=(6, -1, 4))), [(12, 16)], [0]),
    "reductions": (
        lambda x: ops.reduce_max(x - ops.reduce_mean(x, axis=1, keepdims=True), axis=1),
        [(6, 4, 8)],
        [0, 2],
    ),
    "argmax": (lambda x: ops.argmax(ops.exp(x), axis=0), [(4, 48)], [1]),
    "layer norm": (lambda x, gamma: ops.layer_norm(x, gamma), [(6, 8, 4), (4,)], [0, 1]),
    "batch statistics": (lambda x: ops.batch_norm(x), [(4, 6, 8)], [2]),
    "concatenation": (lambda a, b: ops.concatenate([a, b], axis=1), [(6, 3, 8), (6, 2, 8)], [0, 2]),
    "per channel": (
        lambda x: ops.fake_quantize(ops.tanh(x), SCALES, dtype="int8", axis=1),
        [(4, 6, 6)],
        [0, 2],
    ),
    "conv": (lambda x: ops.avg_pool(ops.conv(x, WEIGHTS), kernel=2), [(6, 5, 5, 2)], [0]),
    "pool gradient": (pool_gradient, [(2, 6, 4, 4), (2, 6, 2, 2)], [0, 1]),
    "positions": (causal_softmax, [(2, 13, 4)], [0, 1]),
    "prime extent": (lambda a, b: ops.top_k(ops.tanh(a * b), k=2)[0], [(23, 5), (5,)], [0]),
    "prime extent, reshaped": (
        lambda x: ops.reshape(ops.exp(x), shape=(13, 3, 2)),
        [(39, 2)],
        [0, 1],
    ),
    "running sum": (lambda x: ops.cumulative_sum(x, axis=0), [(12, 12)], []),
}


@pytest.fixture
def use_small_tiles(monkeypatch):
    """Return a function after which samples of a hundred elements are split into tiles."""

    def enable_tiling():
        monkeypatch.setattr(policy, "_TILE_ELEMENTS", 24)
        monkeypatch.setattr(policy, "get_size_factor", lambda: 1)

    return enable_tiling


def count_tiles(model):
    return tiling.plan_tiling(model.graph, tiling.TilingRequest(model.graph.outputs, True)).count


def create_example(rng, name, *leading):
    function, shapes, _ = GRAPHS[name]
    model = jaxref.trace(function, *(np.zeros(shape, np.float32) for shape in shapes))
    return model, [rng.standard_normal((*leading, *shape), np.float32) for shape in shapes]


@pytest.mark.parametrize("name", GRAPHS)
def test_only_axes_that_no_operator_reduces_are_split(rng, name):
    model, [x, *_] = create_example(rng, name)
    graph, first = model.graph, model.inputs[0].name
    assert [
        n for n in range(x.ndim) if axis_analysis.find_partition(graph, graph.nodes, first, n)
    ] == GRAPHS[name][2]


@pytest.mark.parametrize("name", [name for name in GRAPHS if GRAPHS[name][2]])
def test_tiles_give_the_values_and_bounds_of_the_whole(rng, use_small_tiles, name):
    whole, inputs = create_example(rng, name, 2)
    inputs[1:] = [x[0] for x in inputs[1:]]
    actual = whole.run(inputs)["output"]
    expected = jaxref.check(whole, inputs, actual)
    use_small_tiles()
    model, _ = create_example(rng, name)
    assert count_tiles(model) > 1
    report = jaxref.check(model, inputs, actual)
    assert report.passed
    assert report.tensors["output"].bound_used == pytest.approx(
        expected.tensors["output"].bound_used, rel=1e-4
    )
    tiled, untiled = report.detail("output", 1), expected.detail("output", 1)
    np.testing.assert_allclose(tiled.bound, untiled.bound, rtol=1e-6)
    np.testing.assert_allclose(tiled.expected, untiled.expected, atol=1e-12)
    reference = model.run(inputs, precise=True)["output"]
    np.testing.assert_allclose(reference[1], untiled.expected, atol=1e-12)


def test_a_mismatch_is_reported_at_its_index_in_its_sample(rng, use_small_tiles):
    use_small_tiles()
    model, inputs = create_example(rng, "attention", 3)
    actual = model.run(inputs)["output"]
    # The first is close enough to be replayed.
    actual[1, 1, 4, 2, 3] += 1e-4
    actual[2, 0, 5, 1, 0] += 1e-4
    result = jaxref.check(model, inputs, actual, budget=0).tensors["output"]
    assert (result.mismatches, result.failing_samples) == (2, (1, 2))
    assert {(x.sample, x.index) for x in result.worst} == {(1, (1, 4, 2, 3)), (2, (0, 5, 1, 0))}


@pytest.mark.parametrize("chunk_elements", [1, 1 << 19])
def test_an_overlapping_tile_counts_each_element_once(
    rng, use_small_tiles, monkeypatch, chunk_elements
):
    use_small_tiles()
    monkeypatch.setattr(policy, "_CHUNK_ELEMENTS", chunk_elements)
    x = rng.integers(-50, 50, (2, 79, 2), np.int8)
    model = jaxref.trace(lambda x: x + x, x[0])
    plan = tiling.plan_tiling(model.graph, tiling.TilingRequest(["output"], True))
    assert plan.splits[-1].overlap == 5
    np.testing.assert_array_equal(model.run(x)["output"], x + x)
    assert jaxref.check(model, x, x + x + 1, budget=0).tensors["output"].mismatches == x.size
    actual = x + x
    # The last two tiles hold rows 60 to 71 and 67 to 78.
    faults = {(0, (67, 0)), (0, (78, 1)), (1, (71, 1)), (1, (72, 0))}
    for sample, index in faults:
        actual[sample][index] += 1
    result = jaxref.check(model, x, actual, budget=0).tensors["output"]
    assert (result.mismatches, {(x.sample, x.index) for x in result.worst}) == (4, faults)


def test_an_offset_adds_to_the_start_across_nested_splits(use_small_tiles):
    use_small_tiles()
    x = np.zeros((3, 79, 2), np.int32)
    model = jaxref.trace(lambda x: x + ops.positions(x, 7, axis=1), x)
    assert count_tiles(model) > 3
    np.testing.assert_array_equal(model.run(x)["output"], x + np.arange(7, 86)[:, None])


def test_a_bias_too_small_to_show_in_one_tile_is_found(rng, use_small_tiles):
    use_small_tiles()
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((1024, 64), (64, 4)))
    model = jaxref.trace(lambda a, b: a @ b, a, b)
    conforming = jaxref.check(model, [a, b], a @ b)
    assert conforming.passed
    biased = a.astype(np.float64) @ b + conforming.detail("output").bound / 7
    result = jaxref.check(model, [a, b], biased.astype(np.float32), budget=0).tensors["output"]
    assert (result.verdict, result.mismatches) == ("fail", 0)
    assert "are biased upwards" in result.reason


def test_an_error_that_all_tiles_share_is_no_bias(rng, use_small_tiles):
    use_small_tiles()
    x = 1 + rng.random((256, 24), np.float32) / 8
    terms = 1 + rng.random(32, np.float32)
    model = jaxref.trace(lambda x, terms: x * ops.reduce_sum(terms), x, terms)
    # Adding in another order may well be three ULP off.
    factor = np.float32(terms.sum(dtype=np.float64)) + 3 * np.spacing(terms.sum())
    report = jaxref.check(model, [x, terms], x * factor)
    assert count_tiles(model) > 10
    assert (report.verdict, report.tensors["output"].replayed_samples) == ("pass", frozenset())


ZEROS = np.int8([0, 10, 20, 30])


@pytest.mark.parametrize(
    ("function", "shift"),
    [
        (lambda x: ops.rescale(x, 1 << 30, 30, ZEROS[:, None, None, None], dtype="int8"), -ZEROS),
        (lambda x: ops.avg_pool(x, 0, ZEROS[:, None, None, None], kernel=1), ZEROS),
    ],
)
def test_each_tile_gets_its_own_zero_point(rng, use_small_tiles, function, shift):
    use_small_tiles()
    x = rng.integers(-50, 50, (4, 4, 4, 2), np.int8)
    model = jaxref.trace(function, x)
    assert jaxref.check(model, x, x + shift[:, None, None, None]).passed
    assert jaxref.check(model, x, x, budget=0).verdict == "fail"


def test_a_partition_that_changes_a_result_shape_is_rejected(rng, use_small_tiles, monkeypatch):
    use_small_tiles()
    monkeypatch.setattr(axis_analysis, "list_split_axes", lambda *_: [SplitAxis({"a": 0}, 0)])
    a, b = rng.standard_normal((2, 8, 24), np.float32)
    np.testing.assert_array_equal(jaxref.trace(ops.add, a, b).run([a, b])["output"], a + b)


def test_the_gradient_of_a_broadcast_is_not_split(use_small_tiles):
    use_small_tiles()
    x, dy = np.ones((64, 1), np.float32), np.ones((64, 4), np.float32)
    model = jaxref.trace(lambda x, dy: ops.vjp("broadcast_to", "x", dy, x=x, shape=(64, 4)), x, dy)
    assert jaxref.check(model, [x, dy], 4 * x).passed


def test_flat_tiles_of_a_quantized_ramp_still_give_a_verdict(use_small_tiles):
    x = np.repeat(np.linspace(-0.9, 0.9, 16), 24).reshape(16, 24).astype(ml_dtypes.bfloat16)
    for prepare in (lambda: None, use_small_tiles):
        prepare()
        model = jaxref.trace(lambda x: ops.quantize(ops.tanh(x), 1 / 128, dtype="int8"), x)
        assert jaxref.check(model, x, model.run(x)).passed


def test_an_unpredictable_tile_is_reported_by_its_sample(use_small_tiles):
    use_small_tiles()
    builder = GraphBuilder()
    x = builder.add_input(TensorSpec("x", (8, 24), np.dtype("int32")))
    with builder.source("halve", "DIV"):
        builder.require(ops.greater_equal(x, 0), "x is not negative")
        y = builder.name(ops.divide(x, 2), "y")
    model = jaxref.Model(ModelFile(builder.finish([y], name="halving", format="python")))
    values = np.full((3, 8, 24), 6, np.int32)
    values[2, 5, 1] = -1
    with pytest.raises(jaxref.UnpredictableError, match="for sample 2"):
        model.run(values)
    report = jaxref.check(model, values, np.full_like(values, 3))
    assert report.verdict == "inconclusive"
    assert "for sample 2" in str(report)


def test_integer_results_are_streamed_to_their_indices_in_a_file(rng, use_small_tiles, tmp_path):
    use_small_tiles()
    x = rng.integers(-50, 50, (3, 6, 4, 10), np.int8)
    model = jaxref.trace(lambda x: ops.transpose(x + x, order=(2, 0, 1)), x[0])
    model.run_to_folder(tmp_path, x)
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), (x + x).transpose(0, 3, 1, 2))


def test_a_check_that_fits_in_memory_only_in_tiles_is_done(rng, monkeypatch):
    for name in ("get_host_memory", "get_device_memory"):
        monkeypatch.setattr(devices, name, lambda: 32 << 20)
    x = rng.standard_normal((2048, 1024), np.float32)
    assert jaxref.check(jaxref.trace(lambda x: x * x, x), x, x * x).passed
    with pytest.raises(jaxref.UnsupportedError, match="GiB of memory"):
        jaxref.check(jaxref.trace(lambda x: ops.reverse(x * x), x), x, x * x)
