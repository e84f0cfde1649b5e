"""``make_check_function`` passes only what ``check`` passes, under any JAX transformation."""

from contextlib import ExitStack

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import jaxref
from jaxref import ops

BF16 = ml_dtypes.bfloat16


def multiply(a, b):
    return ops.matmul(a, b)


@pytest.fixture(scope="module")
def matmul():
    """Return a model, its check function, and four samples, of which sample 2 has two faults."""
    a, b = np.random.default_rng(1).standard_normal((2, 4, 16, 16), np.float32)
    model, actual = jaxref.trace(multiply, a[0], b[0]), a @ b
    actual[2, 3, 4:6] += np.float32(1e-4)
    return model, jaxref.make_check_function(model), [a, b], actual


def assert_finds_the_faults(result):
    assert np.ravel(result.passed).tolist() == [True, True, False, True]
    assert np.ravel(result.mismatch_count).tolist() == [0, 0, 2, 0]


def compare_with_check(model, inputs, actual, **options):
    """Assert that the results agree with ``check`` on each sample, and return ``passed``."""
    result = jax.vmap(jaxref.make_check_function(model, **options))(inputs, actual)
    for index, (passed, ratio, count) in enumerate(zip(*map(np.asarray, result), strict=True)):
        sample = jax.tree.map(lambda x, index=index: x[index], (inputs, actual))
        report = jaxref.check(model, *sample, budget=0, **options)
        tensors = report.tensors.values()
        assert report.passed or not passed, f"sample {index}: {report}"
        if not any(x.replayed_samples or x.rule == "simulated devices" for x in tensors):
            assert passed == report.passed, f"sample {index}: {report}"
            assert count == sum(x.mismatches for x in tensors)
            with np.errstate(over="ignore"):
                expected_ratio = np.float32(max(x.bound_used for x in tensors))
            np.testing.assert_allclose(ratio, expected_ratio, rtol=1e-5, atol=1e-6)
    return np.asarray(result.passed).tolist()


def round_toward_zero(values, dtype):
    nearest = values.astype(dtype)
    return np.where(abs(nearest) > abs(values), np.nextafter(nearest, dtype(0)), nearest)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_float_matmul_passes_only_where_check_does(dtype, rng):
    a, b = rng.standard_normal((2, 48, 16, 16)).astype(dtype)
    a[1::2] = (a[1::2].astype(np.float64) * 2.0**-128).astype(dtype)
    a[2, 0, 0], a[4, 1, 1], a[6] = np.nan, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        exact = a.astype(np.float64) @ b.astype(np.float64)
    actual = exact.astype(dtype)
    actual[7], actual[8, 0, 0], actual[9, 0, 0] = 0, np.nan, np.inf
    actual[10] = round_toward_zero(exact[10], dtype)
    # Noise and bias, from well inside the bounds to well outside them.
    scales = np.geomspace(1e-9, 20 * float(ml_dtypes.finfo(dtype).eps), 18)[:, None, None]
    actual[12:30] = exact[12:30] * (1 + scales * rng.standard_normal(exact[12:30].shape))
    actual[30:] = exact[30:] * (1 + scales)
    passed = compare_with_check(jaxref.trace(multiply, a[0], b[0]), [a, b], actual)
    assert passed[:10] == [True] * 6 + [False] * 4
    assert passed[10] == (dtype != BF16)
    assert (passed[12], passed[28], passed[30], passed[46]) == (True, False, True, False)


def test_bias_and_excess_variance_inside_the_bounds_do_not_pass(matmul, rng):
    model, check_sample, (a, b), actual = matmul
    detail = jaxref.check(model, [a[0], b[0]], actual[0]).detail()
    for signs in (1, np.sign(detail.expected), rng.choice([-1, 1], (16, 16))):
        shifted = (detail.expected + signs * detail.bound / 3).astype(np.float32)
        result = check_sample([a[0], b[0]], shifted)
        assert (result.passed, result.mismatch_count) == (False, 0)
        assert 0.3 < result.error_to_bound_ratio < 0.5


def test_an_int8_layer_with_an_intermediate_passes_only_where_check_does(rng):
    weights = rng.integers(-128, 128, (16, 8), np.int8)

    def apply_layer(x):
        sums = ops.matmul(x, weights)
        return {
            "sums": sums,
            "y": ops.quantize(ops.cast(sums, dtype="float32"), 512.0, dtype="int8"),
        }

    x = rng.integers(-128, 128, (4, 8, 16), np.int8)
    sums = x.astype(np.int32) @ weights
    sums[1, 0, 0] += 1
    y = np.clip(np.rint(sums / 512), -128, 127).astype(np.int8)
    y[2, 0, 0] ^= 1
    y[3] = np.clip(sums[3] // 512, -128, 127)
    passed = compare_with_check(jaxref.trace(apply_layer, x[0]), {"x": x}, {"sums": sums, "y": y})
    assert passed == [True, False, False, False]


def test_a_bound_too_wide_for_a_verdict_does_not_pass(rng):
    x = rng.standard_normal((2, 64), np.float32)
    offset = np.float32([[1], [1e8]])
    model = jaxref.trace(lambda x, offset: (x + offset) - offset, x[0], offset[0])
    assert compare_with_check(model, [x, offset], (x + offset) - offset) == [True, False]


def test_an_allowance_widens_the_bounds(matmul):
    model, _, (a, b), _ = matmul
    actual = a.astype(BF16).astype(np.float32) @ b.astype(BF16).astype(np.float32)
    assert not jaxref.make_check_function(model)([a[0], b[0]], actual[0]).passed
    assert jaxref.make_check_function(model, allow="bf16-operands")([a[0], b[0]], actual[0]).passed


def test_each_transformation_finds_the_faults(matmul):
    model, check_sample, inputs, actual = matmul
    result = jax.jit(jax.vmap(jax.jit(check_sample)))(inputs, actual)
    assert_finds_the_faults(result)
    expected = jaxref.check(model, [x[0] for x in inputs], actual[0]).tensors["output"].bound_used
    np.testing.assert_allclose(result.error_to_bound_ratio[0], expected, rtol=1e-5)
    assert_finds_the_faults(jax.lax.map(lambda x: check_sample(*x), (inputs, actual)))
    assert "callback" not in jax.jit(jax.vmap(check_sample)).lower(inputs, actual).as_text()


def test_a_kernel_in_the_same_program_is_checked_after_its_rounding(rng):
    a, b = rng.standard_normal((2, 256)).astype(BF16)
    check_sample = jaxref.make_check_function(jaxref.trace(lambda a, b: a * b, a, b))
    result = jax.jit(lambda a, b: check_sample([a, b], a * b))(a, b)
    # Some product is off by nearly half a ULP, unless XLA keeps it in float32.
    assert result.passed
    assert result.error_to_bound_ratio > 0.9


def test_results_vary_over_the_mesh_under_shard_map(matmul):
    _, check_sample, inputs, actual = matmul
    mesh = jax.make_mesh((1,), ("samples",))
    arguments = jax.device_put((inputs, actual), jax.NamedSharding(mesh, P("samples")))

    def check_sharded(out_specs):
        options = {"mesh": mesh, "in_specs": P("samples"), "out_specs": out_specs}
        return jax.jit(jax.shard_map(jax.vmap(check_sample), **options))(*arguments)

    assert_finds_the_faults(check_sharded(P("samples")))
    assert_finds_the_faults(jax.vmap(check_sample)(*arguments))
    # Otherwise the first device's verdicts would silently stand for all.
    with pytest.raises(ValueError, match="out_specs"):
        check_sharded(P())


def test_the_host_settings_do_not_change_the_result(matmul):
    _, check_sample, inputs, actual = matmul
    with ExitStack() as stack:
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        stack.enter_context(jax.default_matmul_precision("BF16_BF16_F32"))
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.debug_nans(True))
        assert_finds_the_faults(jax.jit(jax.vmap(check_sample))(inputs, actual))


def test_a_pallas_kernel_is_generated_run_and_checked_in_one_loop(matmul):
    def multiply_blocks(a, b, result):
        # The fault: one block rounds its operand to float16.
        rounded = a[...].astype(jnp.float16).astype(jnp.float32)
        result[...] = jnp.where(pallas.program_id(0) == 2, rounded, a[...]) @ b[...]

    block, shape = pallas.BlockSpec((None, 16, 16), lambda i: (i, 0, 0)), (4, 16, 16)
    kernel = pallas.pallas_call(
        multiply_blocks,
        jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=4,
        in_specs=[block, block],
        out_specs=block,
        interpret=True,
    )

    def check_chunk(key):
        a, b = jax.random.uniform(key, (2, *shape), minval=-1)
        return jax.vmap(matmul[1])([a, b], kernel(a, b)).passed

    passed = jax.lax.map(check_chunk, jax.random.split(jax.random.key(0, impl="rbg"), 20))
    assert np.sum(passed, 0).tolist() == [20, 20, 0, 20]


def test_64_bit_tensors_need_x64_and_float64_subnormals_do_not_pass():
    x = np.array([[1.5, 2.0], [1.5, 1e-310], [1.5, 0.0]])
    check_batch = jax.vmap(jaxref.make_check_function(jaxref.trace(lambda x: x * x, x[0])))
    with pytest.raises(jaxref.JaxrefError, match=r"input 'x'.*jax.enable_x64"):
        check_batch(x.astype(np.float32), x.astype(np.float32))
    with jax.enable_x64(True):
        actual = np.array([[2.25, 4.0], [2.25, 0.0], [2.25, 1e-310]])
        assert check_batch(x, actual).passed.tolist() == [True, False, False]


def test_an_onnx_model_binds_its_extents_and_reports_a_broken_requirement(tmp_path, rng):
    table = rng.standard_normal((300, 4), np.float32)
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        "lookup (int32[N] index) => (float[N, 4] y) { y = Gather(table, index) }"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(graph, tmp_path / "lookup.onnx")
    model, index = jaxref.load(tmp_path / "lookup.onnx"), np.int32([[0, 7, 299], [0, 7, 300]])
    result = jax.vmap(jaxref.make_check_function(model))(index, table[index.clip(0, 299)])
    assert result.passed.tolist() == [True, False]


def test_a_bias_that_no_short_row_shows_does_not_pass(tmp_path, rng):
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        "layer (float[N, 16] x, float[16, 2] w) => (float[N, 2] y) { y = MatMul(x, w) }"
    )
    onnx.save(graph, tmp_path / "layer.onnx")
    model = jaxref.load(tmp_path / "layer.onnx")
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(256, 16), (16, 2)])
    bound = jaxref.check(model, [x[None], w], (x @ w)[None]).detail("y").bound
    biased = (x.astype(float) @ w + 0.3 * bound).astype(np.float32)
    report = jaxref.check(model, [x, w], biased, budget=0)
    assert (report.verdict, report.tensors["y"].mismatches) == ("fail", 0)
    check_sample = jax.jit(jaxref.make_check_function(model))
    assert [check_sample([x, w], y).passed for y in (x @ w, biased)] == [True, False]


def test_each_row_of_a_symbolic_batch_axis_is_tested_for_bias(tmp_path, rng):
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        "layer (float[N, 64] x, float[64, 256] w) => (float[N, 256] y) { y = MatMul(x, w) }"
    )
    onnx.save(graph, tmp_path / "layer.onnx")
    model = jaxref.load(tmp_path / "layer.onnx")
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(32, 64), (64, 256)])
    actual = np.stack([x @ w] * 2)
    # Averaged over all rows, this bias would pass.
    actual[1, 5] += np.float32(3e-6)
    report = jaxref.check(model, [x, w], actual[1], budget=0)
    assert (report.failing_samples, report.tensors["y"].mismatches) == ((5,), 0)
    check_sample = jax.vmap(jaxref.make_check_function(model), (None, 0))
    assert jax.jit(check_sample)([x, w], actual).passed.tolist() == [True, False]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x: x, "use jax.vmap for a batch"),
        (lambda x: x[0, :8], r"actual 'output': .*\[8, 16\]"),
        (lambda x: x[0].astype(BF16), "actual 'output': .*bfloat16"),
        (lambda x: {"y": x[0]}, "has no tensor 'y'"),
        (lambda x: {}, "are missing"),
    ],
)
@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_an_invalid_actual_tensor_raises(matmul, transform, convert, message):
    _, check_sample, (a, b), actual = matmul
    with pytest.raises(jaxref.JaxrefError, match=message):
        transform(check_sample)([a[0], b[0]], convert(actual))


def test_invalid_options_raise_before_the_first_sample(matmul):
    with pytest.raises(jaxref.JaxrefError, match="cannot allow 'fp16'"):
        jaxref.make_check_function(matmul[0], allow=["fp16"])
    with pytest.raises(jaxref.JaxrefError, match="must come from"):
        jaxref.make_check_function("model.onnx")
