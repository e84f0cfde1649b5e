"""``sweep_shapes`` on correct kernels, and on each way in which wrong ones pass a benchmark."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops


def multiply_matrices(a, b):
    return ops.matmul(a, b)


def apply_relu(x):
    return ops.relu(x)


def sweep_relu(kernel, **options):
    options = {"extents": {"n": [8, 9]}, "budget": 0, **options}
    return jaxref.sweep_shapes(apply_relu, kernel, "2 n", **options)


def test_a_correct_kernel_passes_every_case_and_reports_progress():
    updates = []
    result = sweep_relu(
        lambda x: np.maximum(x, 0), strided=True, progress=lambda *counts: updates.append(counts)
    )
    result.assert_passed()
    assert (result.minimal_failing_shape, result.failure, updates) == (None, None, [(1, 2), (2, 2)])
    assert "2 shapes; cases: 18 passed, 0 failed, 0 inconclusive" in result.report


def test_a_dropped_partial_tile_is_shrunk_and_described():
    def drop_partial_tile(a, b):
        stop = len(b) // 4 * 4 or len(b)
        return a[:, :stop] @ b[:stop]

    extents = {"m": [1, 3], "k": [3, 4, 5, 6, 8, 12], "n": 2}
    result = jaxref.sweep_shapes(
        multiply_matrices, drop_partial_tile, "m k, k n", extents=extents, budget=0
    )
    assert result.minimal_failing_shape == {"m": 1, "k": 5, "n": 2}
    assert result.conditions == ["k is at least 5", "k is no multiple of 4"]
    with pytest.raises(AssertionError, match="m=1, k=5, n=2"):
        result.assert_passed()


def raise_on_odd_length(x):
    return np.maximum(x.reshape(2, -1, 2), 0).reshape(x.shape)


def create_caching_kernel(get_key):
    cache = {}
    return lambda x: cache.setdefault(get_key(x), np.maximum(x, 0))


def create_racing_kernel():
    calls = itertools.count(1)
    return lambda x: np.maximum(x, 0) + np.float32(next(calls) % 6 == 0)


def create_expiring_kernel():
    calls = itertools.count()
    return lambda x: np.maximum(x, 0) if next(calls) < 4 else np.empty_like(x) * np.nan


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (raise_on_odd_length, "exception"),
        (lambda x: np.maximum(x, 0, out=x), "mutated_input"),
        (lambda x: x.fill(0) or np.zeros_like(x), "mutated_input"),
        (lambda x: x.fill(np.nan) or x.copy(), "mutated_input"),
        (create_caching_kernel(np.shape), "stale_output"),
        (create_caching_kernel(lambda x: (x.ctypes.data, x.shape)), "stale_output"),
        (create_racing_kernel(), "varying_result"),
        (create_expiring_kernel(), "state_between_calls"),
        (lambda x: np.maximum(x, 0)[None], "invalid_output"),
        (lambda x: None, "invalid_output"),
        (lambda x: np.maximum(x, 0).astype(np.float16), "invalid_output"),
        (lambda x: x.copy(), "wrong_result"),
        (lambda x: np.full_like(x, np.nan), "wrong_result"),
    ],
)
def test_each_kind_of_wrong_kernel_fails(kernel, kind):
    with np.errstate(invalid="ignore"):
        result = sweep_relu(kernel)
    assert (result.passed, result.failure.kind) == (False, kind)


def test_zeros_fail_although_they_are_within_a_usual_tolerance():
    result = jaxref.sweep_shapes(
        lambda x: ops.softmax(x), np.zeros_like, "n", extents={"n": 20_000}, budget=0
    )
    assert result.failure.check_report.tensors["output"].max_error < 1e-2
    assert "returns only zeros" in result.report


def test_a_maximum_that_starts_from_zero_fails_on_negative_values():
    result = jaxref.sweep_shapes(
        lambda x: ops.reduce_max(x), lambda x: x.max(initial=0), "64", budget=0
    )
    assert result.failure.case.distribution == "negative"


def test_results_that_vary_within_the_bounds_pass(rng):
    def sum_in_random_order(x):
        return np.cumsum(rng.permutation(x))[-1]

    assert jaxref.sweep_shapes(lambda x: ops.reduce_sum(x), sum_in_random_order, "64").passed


def test_ignored_strides_fail_only_on_strided_views():
    def assume_unit_stride(x):
        strides = x.strides[0], x.itemsize
        return np.maximum(np.lib.stride_tricks.as_strided(x, strides=strides), 0)

    assert sweep_relu(assume_unit_stride, extents={"n": 8}).passed
    result = sweep_relu(assume_unit_stride, extents={"n": 8}, strided=True)
    assert result.failure.case.layout == "transposed"


def test_inconclusive_cases_are_no_pass():
    result = jaxref.sweep_shapes(
        lambda x: ops.sqrt(x), lambda x: np.full_like(x, np.nan), "4", distributions=["negative"]
    )
    assert (result.verdict, bool(result)) == ("inconclusive", False)
    assert "0 passed, 0 failed, 1 inconclusive" in result.report


def test_shapes_that_the_reference_rejects_are_skipped():
    def sweep_pairs(extents):
        reference = lambda x: ops.reshape(x, shape=(-1, 2))
        return jaxref.sweep_shapes(reference, lambda x: x.reshape(-1, 2), "n", extents=extents)

    assert "Skipped 1 shape" in sweep_pairs({"n": [2, 3]}).report
    assert sweep_pairs({"n": [1, 2, 3]}).verdict == "inconclusive"
    with pytest.raises(JaxrefError, match="reshape"):
        sweep_pairs({"n": 3})


def test_the_seed_determines_the_inputs_and_the_timeout_ends_the_search():
    def record_inputs(seed):
        inputs = []
        result = sweep_relu(
            lambda x: inputs.append(x.tolist()) or x * (x > 0), seed=seed, timeout=1e-9
        )
        assert "after 1 of 2 shapes" in result.report
        return inputs

    assert record_inputs(1) == record_inputs(1) != record_inputs(2)


def test_integer_inputs_are_valid_indices():
    reference, options = lambda x, i: ops.gather(x, i), {"dtype": ["float16", "int32"]}
    assert jaxref.sweep_shapes(reference, lambda x, i: x[i], "5 3, 9", **options).passed


def test_a_kernel_gets_torch_or_jax_arrays(peer):
    torch, jax = peer("torch"), peer("jax")
    options = {"extents": {"n": 8}, "framework": "torch", "dtype": torch.bfloat16}
    assert sweep_relu(torch.relu, strided=True, **options).passed
    assert sweep_relu(torch.relu_, **options).failure.kind == "mutated_input"
    assert sweep_relu(lambda x: x.at[:].max(0), extents={"n": 8}, framework="jax").passed
    donating = jax.jit(jax.nn.relu, donate_argnums=0)
    assert sweep_relu(donating, extents={"n": 8}, framework="jax").failure.kind == "mutated_input"


def test_the_reference_may_be_of_another_framework_than_the_kernel(peer):
    torch, jnp = peer("torch"), peer("jax.numpy")
    assert jaxref.sweep_shapes(lambda x: torch.abs(x).T, lambda x: np.abs(x).T, "2 3").passed
    assert jaxref.sweep_shapes(lambda x: jnp.abs(x), torch.abs, "2 3", framework="torch").passed


def test_the_reproducer_fails_in_a_new_process_for_a_fault_that_needs_earlier_shapes(tmp_path):
    lengths = []

    def reuse_first_length(x):
        lengths.append(x.shape[1])
        return np.maximum(x, 0) * (np.arange(x.shape[1]) < min(lengths))

    reference, options = lambda x: ops.relu(x), {"extents": {"n": [4, 9]}, "budget": 0}
    result = jaxref.sweep_shapes(reference, reuse_first_length, "2 n", **options)
    path = tmp_path / "test_reproducer.py"
    path.write_text(result.reproducer + "test_kernel()\n")
    process = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert "AssertionError: FAIL: sweep of '2 n'" in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extents": {"k": 3}}, r"keys are among \['n'\]"),
        ({"extents": {"n": (1, 9)}}, "an ascending range"),
        ({"extents": {"n": 0}}, "must be positive"),
        ({"multiples": {"n": 16}}, "include a multiple of 16"),
        ({"dtype": ["float32"] * 2}, "one type for each input"),
        ({"distributions": ["cauchy"]}, "must be among normal"),
        ({"framework": "jax", "strided": True}, "must be False for JAX"),
        ({"repeats": 0}, "a positive integer"),
        ({"allow": ["tf16"]}, "cannot allow 'tf16'"),
        ({"sead": 1}, "no option 'sead'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(JaxrefError, match=message):
        sweep_relu(np.abs, **options)
