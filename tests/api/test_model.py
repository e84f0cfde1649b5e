import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxref
from benchmarks import peers
from jaxref import JaxrefError, TensorSpec, example, ops
from jaxref.api.files.raw_output import run_to_raw
from jaxref.runtime.policy import get_chunk_length


@pytest.mark.parametrize("name", peers.INT8_MODELS)
def test_int8_corpus_models_are_bit_exact_with_arms_model(corpus, peer, name):
    peer("tosa_tools")
    inputs, run_reference_model = (
        peers.generate_perturbed_inputs(name, 1000),
        peers.create_tosa_runner(name),
    )
    [actual] = jaxref.load(peers.get_corpus_path(name)).run(inputs).values()
    np.testing.assert_array_equal(actual[::5], [run_reference_model(x) for x in inputs[::5]])


@pytest.mark.parametrize("name", peers.FLOAT_MODELS)
def test_float_corpus_models_agree_to_rounding(corpus, name):
    inputs, expected = (
        np.load(peers.get_corpus_path(name, f".{x}.npy")) for x in ("input", "output")
    )
    [actual] = jaxref.load(peers.get_corpus_path(name)).run(inputs).values()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-7)


def test_intermediates_are_those_of_arms_model():
    model, expected = (
        jaxref.load(example("digits_int8.tosa")),
        np.load(example("digits_int8.tensors.npz")),
    )
    images = np.load(example("digits_int8.input.npy"))
    np.testing.assert_equal(model.run(images, intermediates=True), dict(expected))
    assert list(model.run(images[0], intermediates=["pool"])) == ["pool", "logits"]


def test_any_length_of_batch_runs_on_one_compiled_program(rng):
    model = jaxref.trace(lambda x, y: ops.add(x, y), *np.zeros((2, 20_000), "int32"))
    chunk, compile_events, progress_counts = get_chunk_length(model.graph), [], []
    x, y = rng.integers(-99, 99, (3 * chunk + 1, 20_000), "int32"), np.arange(20_000, dtype="int32")
    model.run([x[:1], y])

    def record_event(event, _seconds, **_):
        compile_events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        for length in (2, chunk, len(x)):
            sums = model.run(
                [x[:length], y], progress=lambda count, _: progress_counts.append(count)
            )
            np.testing.assert_array_equal(sums["output"], x[:length] + y)
        assert not compile_events
        model.run([x[0], y])
        assert compile_events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert progress_counts[-4:] == [chunk, 2 * chunk, 3 * chunk, len(x)]


def test_the_precise_run_rounds_nothing_and_keeps_subnormals():
    x = np.array([1 / 3, 1e-39], ml_dtypes.bfloat16)
    model = jaxref.trace(lambda x: ops.cast(ops.multiply(x, x), dtype="f16"), x)
    np.testing.assert_array_equal(model.run(x, precise=True)["output"], x.astype(np.float64) ** 2)
    assert not jax.config.jax_enable_x64


def test_the_function_runs_under_the_users_transformations():
    model, images = (
        jaxref.load(example("digits_int8.tosa")),
        np.load(example("digits_int8.input.npy")),
    )
    logits = jax.jit(jax.vmap(model.function))(images)
    np.testing.assert_array_equal(logits, np.load(example("digits_int8.output.npy")))


def test_the_functions_gradient_passes_from_dequantize_to_quantize():
    def apply_network(x):
        quantized = ops.quantize(x, 0.5, dtype="int8")
        return ops.reduce_sum(ops.dequantize(ops.reverse(quantized), 0.5) * np.float32([1, 2, 3]))

    x = np.float32([0.3, 99, -4])
    assert jax.grad(jaxref.trace(apply_network, x).function)(x).tolist() == [3, 0, 1]


def test_tensors_are_named_after_parameters_and_operators():
    def apply_layer(x, w):
        return {"y": ops.relu(ops.group_norm(ops.matmul(x, w), groups=2))}

    model = jaxref.trace(apply_layer, TensorSpec("", (3, 4), "bf16"), jnp.zeros((4, 4), "bfloat16"))
    assert model.graph.inputs == ("x", "w")
    assert model.graph.computed == ("matmul_1", "group_norm_1", "y")


@pytest.mark.parametrize(
    ("function", "quoted"),
    [
        (lambda x: np.tanh(x), r"np\.tanh"),
        (lambda x: x if x else -x, r"test_model.py:\d+: .*truth value"),
        (lambda x: 3, "does not depend on the arguments"),
    ],
)
def test_tracing_rejects_other_calls_by_name(function, quoted):
    with pytest.raises(JaxrefError, match=quoted):
        jaxref.trace(function, np.zeros(2, "float32"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": np.zeros((2, 3), "f4")}, "input 'b' .* is missing"),
        ({"a": np.zeros((2, 3), "f4"), "c": np.zeros(3, "f4")}, "no input 'c'; it has 'a', 'b'"),
        ([np.zeros((3, 2), "f4"), np.zeros(3, "f4")], r"input 'a': has shape \[3, 2\].* layout"),
        ([np.full((2, 3), 0.1), np.zeros(3, "f4")], "input 'a': has type float64.*astype"),
        ([np.zeros((5, 2, 3), "f4"), np.zeros((4, 3), "f4")], "'b': has 4 samples, but 'a' has 5"),
        ([np.zeros((0, 2, 3), "f4"), np.zeros(3, "f4")], "no samples"),
    ],
)
def test_mismatched_inputs_are_rejected(inputs, message):
    model = jaxref.trace(lambda a, b: a + b, np.zeros((2, 3), "f4"), np.zeros(3, "f4"))
    with pytest.raises(JaxrefError, match=message):
        model.run(inputs)


def test_a_run_is_not_mixed_with_an_earlier_one(tmp_path):
    x = np.ones(3, "float32")
    model = jaxref.trace(lambda x: -(x * x), x)
    model.run_to_folder(tmp_path, x, intermediates=True)
    with pytest.raises(jaxref.JaxrefError, match="earlier run"):
        model.run_to_folder(tmp_path, 2 * x)
    assert np.load(tmp_path / "output.npy").tolist() == [-1, -1, -1]


@pytest.mark.parametrize("write", [jaxref.Model.run_to_folder, run_to_raw])
@pytest.mark.parametrize("name", ["n" * 252, "/" * 100], ids=["long", "long once encoded"])
def test_a_name_too_long_for_a_file_is_quoted(tmp_path, write, name):
    x = np.float32([-1, 2])
    with pytest.raises(jaxref.JaxrefError, match=f"tensor '{name}': its file name would take"):
        write(jaxref.trace(lambda x: {name: ops.relu(x)}, x), tmp_path, x)
    assert list(tmp_path.iterdir()) == []


def test_the_longest_file_name_is_written(tmp_path):
    x, name = np.float32([-1, 2]), "n" * 251
    jaxref.trace(lambda x: {name: ops.relu(x)}, x).run_to_folder(tmp_path, x)
    assert np.load(tmp_path / f"{name}.npy").tolist() == [0, 2]


def test_the_function_takes_a_sharded_input_and_rejects_a_symbolic_one(rng):
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(4, 6, 6, 1), (3, 3, 1, 2)])
    model = jaxref.trace(lambda x: ops.conv(x, w), x)
    expected = jax.lax.conv_general_dilated(
        x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    with jax.set_mesh(jax.make_mesh((1,), ("batch",))):
        actual = jax.jit(model.function)(jax.device_put(x, jax.sharding.PartitionSpec("batch")))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 6, 1"), "float32")
    with pytest.raises(jaxref.JaxrefError, match="needs constant extents"):
        jax.export.export(jax.jit(model.function))(spec)
