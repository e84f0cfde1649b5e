"""Weights that exceed the executor's budget are on the device only while their nodes run."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.formats.base import ModelFile
from jaxref.graph import GraphBuilder
from jaxref.runtime import policy
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.tensors import TensorSpec

LAYER_COUNT, WIDTH = 48, 128


@pytest.fixture
def no_weight_budget(monkeypatch):
    monkeypatch.setattr(policy, "_WEIGHT_MEMORY_FRACTION", 0)


@pytest.fixture
def live_bytes(monkeypatch):
    """The bytes that each compiled node finds on the device, with its own operands and results."""
    samples, call = [], NodeCompiler.call
    initial = {id(x): x for x in jax.live_arrays()}

    def call_and_measure(self, function, graph, node, *arguments, **options):
        on_device = jax.tree.map(lambda x: jax.device_put(x) if is_mapped(x) else x, arguments)
        results = call(self, function, graph, node, *on_device, **options)
        samples.append(sum(x.nbytes for x in jax.live_arrays() if id(x) not in initial))
        return results

    monkeypatch.setattr(NodeCompiler, "call", call_and_measure)
    return samples


def is_mapped(x):
    return isinstance(x, np.ndarray) and not x.flags.writeable


def map_weights(path, values):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("batch_shape", [(), (3,)])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_mapped_weights_are_loaded_one_node_at_a_time(
    rng, tmp_path, monkeypatch, live_bytes, dtype, batch_shape
):
    # Each layer permutes and negates its input, so every order of summation gives the same result.
    matrices = [-rng.permutation(np.eye(WIDTH, dtype=dtype)) for _ in range(LAYER_COUNT)]
    weights = map_weights(tmp_path / "weights.npy", np.stack(matrices))
    builder = GraphBuilder()
    y = builder.add_input(TensorSpec("x", (1, WIDTH), "float32"))
    factors = [builder.add_constant(w) for w in weights]
    for w in factors if dtype == "float32" else [ops.dequantize(w, 1.0) for w in factors]:
        y = ops.matmul(y, w, transpose_b=True)
    graph = builder.finish([builder.name(y, "y")], name="layers", format="jaxref")
    model = jaxref.Model(ModelFile(graph))
    x = expected = rng.standard_normal((*batch_shape, 1, WIDTH), np.float32)
    for matrix in matrices:
        expected = expected @ matrix.T
    monkeypatch.setattr(policy, "get_device_memory", lambda: weights.nbytes)
    monkeypatch.setattr(policy, "_MAX_CHUNK_LENGTH", 2)
    for precise in (False, True):
        actual = model.run(x, precise=precise)["y"]
        assert actual.dtype == (np.float64 if precise else np.float32)
        np.testing.assert_array_equal(actual, expected)
    run_peak = max(live_bytes)
    live_bytes.clear()
    assert jaxref.check(model, x, expected).passed
    # One layer's weights are live in float64, before and after packing. In a check, dequantized
    # weights have four more arrays for their errors.
    layer_bytes = 8 * WIDTH * WIDTH
    assert layer_bytes < run_peak < 2.2 * layer_bytes
    assert layer_bytes < max(live_bytes) < (2.2 if dtype == "float32" else 10.2) * layer_bytes


def test_results_and_bounds_equal_those_of_resident_weights(rng, monkeypatch):
    x = rng.standard_normal((1, 6, 6, 16), np.float32)
    w = rng.standard_normal((16, 16, 3, 3), np.float32)
    resident = jaxref.trace(lambda x: ops.relu(ops.conv(x, w, weights_format="OIX")), x)
    actual = resident.run(x)["output"].copy()
    faulty = actual.copy()
    faulty[0, 1, 2, 3] += 0.01
    expected = jaxref.check(resident, x, faulty, budget=0)
    monkeypatch.setattr(policy, "_WEIGHT_MEMORY_FRACTION", 0)
    model = jaxref.Model(resident.file)
    np.testing.assert_array_equal(model.run(x)["output"], actual)
    report = jaxref.check(model, x, faulty, budget=0)
    assert [mismatch.index for mismatch in report.tensors["output"].worst] == [(0, 1, 2, 3)]
    assert report.tensors["output"].replayed_samples == expected.tensors["output"].replayed_samples
    np.testing.assert_allclose(report.detail().bound, expected.detail().bound, rtol=1e-9)


@pytest.mark.usefixtures("no_weight_budget")
def test_subnormal_products_are_kept():
    x, w = np.full(8, 2.0**-70, np.float32), np.full(8, 2.0**-65, np.float32)
    model = jaxref.trace(lambda x: x * w * np.float32([2.0**100]), x)
    np.testing.assert_array_equal(model.run(x)["output"], np.full(8, 2.0**-35))
    model = jaxref.trace(lambda x: x * w.astype(np.float64) ** 15, x.astype(np.float64))
    with pytest.raises(jaxref.UnsupportedError, match="subnormal"):
        model.run(x.astype(np.float64))
