"""The code that runs when JAX's backend is a GPU, here made to run on the CPU."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.ops.core.settings import uses_accelerator
from jaxref.runtime import devices, policy, tiling


@pytest.fixture
def enable_accelerator(monkeypatch):
    """Return a function after which JAX arrays count as GPU tensors."""

    def enable():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(devices, "is_device_tensor", lambda x: isinstance(x, jax.Array))
        uses_accelerator.cache_clear()
        jax.clear_caches()

    yield enable
    monkeypatch.undo()
    uses_accelerator.cache_clear()
    jax.clear_caches()


def apply_layer(x, w):
    y = ops.conv(x, w, padding="SAME")
    return {"y": y, "z": ops.softmax(y), "q": ops.quantize(y, 0.3, dtype="int8")}


@pytest.mark.slow
def test_verdicts_and_statistics_equal_those_of_the_host(rng, enable_accelerator):
    shapes = [(3, 1, 6, 6, 8), (3, 3, 8, 16)]
    x, w = (rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes)
    model = jaxref.trace(apply_layer, x[0], w)
    cases = [model.run([x, w]) for _ in range(4)]
    cases[1]["y"][1] = np.nextafter(cases[1]["y"][1], ml_dtypes.bfloat16(np.inf))
    cases[2]["y"][1, 0, 2, 3, 4] += 5
    cases[3]["y"][1, 0, 2, 3, 4] = np.nan
    on_host = [jaxref.check(model, [x, w], actual, budget=0) for actual in cases]
    enable_accelerator()
    model = jaxref.trace(apply_layer, x[0], w)
    for actual, expected, failing in zip(cases, on_host, [(), (1,), (1,), (1,)], strict=True):
        report = jaxref.check(model, *jax.tree.map(jnp.asarray, ([x, w], actual)), budget=0)
        assert report.failing_samples == expected.failing_samples == failing
        for name, tensor in expected.tensors.items():
            result = report.tensors[name]
            assert (result.verdict, result.mismatches) == (tensor.verdict, tensor.mismatches)
            assert [mismatch.index for mismatch in result.worst] == [
                mismatch.index for mismatch in tensor.worst
            ]
            np.testing.assert_allclose(
                result.bound_used_by_sample, tensor.bound_used_by_sample, rtol=1e-6
            )


def test_the_overlap_of_the_last_tile_is_counted_once(rng, enable_accelerator, monkeypatch):
    enable_accelerator()
    monkeypatch.setattr(policy, "_TILE_ELEMENTS", 96)
    monkeypatch.setattr(policy, "get_size_factor", lambda: 1)
    x = np.abs(rng.standard_normal((79, 2), np.float32))
    sizes = []
    monkeypatch.setattr(
        "jaxref.verify.checker.get_inconclusive_reason", lambda x, *_: sizes.extend(x["size"])
    )
    assert jaxref.check(jaxref.trace(lambda x: x * x, x), jnp.asarray(x), jnp.asarray(x * x)).passed
    assert set(sizes) == {x.size}


def test_a_bias_inside_every_bound_fails_on_the_device(rng, enable_accelerator):
    a, b = rng.standard_normal((2, 64, 64), np.float32)
    detail = jaxref.check(jaxref.trace(lambda a, b: a @ b, a, b), [a, b], a @ b).detail()
    enable_accelerator()
    biased = jnp.asarray((detail.expected + detail.bound / 5).astype(np.float32))
    report = jaxref.check(jaxref.trace(lambda a, b: a @ b, a, b), [a, b], biased, budget=0)
    assert (report.verdict, report.tensors["output"].mismatches) == ("fail", 0)


@pytest.mark.parametrize("layout", ["one sample", "batch", "tiles"])
def test_a_passing_check_copies_no_tensor_to_the_host(rng, enable_accelerator, monkeypatch, layout):
    x = rng.standard_normal((3, 64, 32), np.float32)
    w = rng.standard_normal((32, 8), np.float32)
    model = jaxref.trace(lambda x, w: ops.relu(x @ w), x[0], w)
    x = x[0] if layout == "one sample" else x
    enable_accelerator()
    if layout == "tiles":
        monkeypatch.setattr(policy, "_TILE_ELEMENTS", 1024)
        monkeypatch.setattr(policy, "get_size_factor", lambda: 1)
        assert tiling.plan_tiling(model.graph, tiling.TilingRequest(["output"], True)).count > 1
    monkeypatch.setattr(devices.DeviceArray, "__getitem__", None)
    monkeypatch.setattr("jaxref.verify.checker.compute_statistics", None)
    inputs, actual = [jnp.asarray(x), jnp.asarray(w)], jnp.asarray(np.maximum(x @ w, 0))
    assert jaxref.check(model, inputs, actual).passed
    np.testing.assert_allclose(model.run(inputs)["output"], actual, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float8_e4m3fn", "int64", "bool"])
def test_a_pytorch_tensor_arrives_by_dlpack_as_a_private_copy(peer, monkeypatch, dtype):
    torch = peer("torch")
    monkeypatch.setattr(devices, "is_device_tensor", lambda x: True)
    tensor = torch.arange(13)[1:].reshape(3, 4).to(getattr(torch, dtype)).T
    expected, array = tensor.double().tolist(), devices.keep_on_device(tensor)
    tensor.zero_()
    assert (array.dtype.name, array.astype(np.float64).tolist()) == (dtype, expected)


def test_a_failure_on_the_device_is_diagnosed_and_explained(enable_accelerator):
    enable_accelerator()
    model = jaxref.load(jaxref.example("digits_int8.tosa"))
    images = jnp.asarray(np.load(jaxref.example("digits_int8.input.npy")))
    dump = {k: jnp.asarray(x) for k, x in np.load(jaxref.example("digits_int8.faulty.npz")).items()}
    report = jaxref.check(model, images, dump)
    assert [(x.node.name, x.cause) for x in report.faults] == [("conv2", "pad_with_zero")]
    assert "pad_with_zero" in repr(report.explain())


def test_division_and_roots_through_float64_are_correctly_rounded(rng, enable_accelerator):
    enable_accelerator()
    a, b = np.abs(rng.standard_normal((2, 5000), np.float32))
    for transform in (lambda f: f, jax.jit, jax.vmap):
        np.testing.assert_array_equal(transform(ops.divide)(a, b), a / b)
        np.testing.assert_array_equal(transform(ops.sqrt)(a), np.sqrt(a))
    gradient = jax.grad(lambda a: ops.sqrt(ops.divide(a, b)).sum())(a)
    np.testing.assert_allclose(gradient, 0.5 / np.sqrt(a * b), rtol=1e-5)


@pytest.mark.parametrize(("before", "after"), [(None, "false"), ("true", "true")])
def test_preallocation_is_off_from_first_use_unless_the_user_chose(before, after):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    show = f"print(os.environ.get({name!r}))"
    code = f"import os; from jaxref import ops; {show}; ops.relu([1.0]); {show}"
    environment = {key: x for key, x in {**os.environ, name: before}.items() if x is not None}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [str(before), after]
