"""Errors that are not independent roundings: conforming ones pass, and faulty ones fail."""

import ml_dtypes
import numpy as np

import jaxref
from jaxref import ops

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16


def get_verdict(model, inputs, actual):
    return jaxref.check(model, inputs, actual, budget=0).verdict


def compute_softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attend(q, k, v):
    return ops.softmax(ops.matmul(q * 0.125, k, transpose_b=True)) @ v


def test_a_sequential_sum_that_lost_its_accuracy_widens_no_other_bound():
    x = np.full(1 << 20, 0.1, F32)
    model, exact = jaxref.trace(lambda x: ops.reduce_sum(x), x), x.sum(dtype=float)
    sequential = np.cumsum(x, dtype=F32)[-1]
    assert sequential > 1.009 * exact
    assert get_verdict(model, x, sequential) == "pass"
    assert get_verdict(model, x, F32(1.008 * exact)) == "fail"


def test_a_small_gain_or_a_narrow_accumulator_fails_in_16_bit_attention(rng):
    q, k, v = (rng.standard_normal((rows, 64), F32).astype(BF16) for rows in (64, 512, 512))
    model = jaxref.trace(attend, q, k, v)
    p = compute_softmax(q.astype(F32) @ k.astype(F32).T / 8).astype(BF16).astype(F32)
    y, narrow = p @ v.astype(F32), np.zeros((64, 64), BF16)
    for block in np.split(np.arange(512), 64):
        narrow = (narrow + p[:, block] @ v[block].astype(F32)).astype(BF16)
    assert get_verdict(model, [q, k, v], y.astype(BF16)) == "pass"
    assert get_verdict(model, [q, k, v], model.run([q, k, v])) == "pass"
    assert get_verdict(model, [q, k, v], narrow) == "fail"
    report = jaxref.check(model, [q, k, v], (y * 0.996).astype(BF16), budget=0)
    assert "its gain is off by -0.004" in report.tensors["output"].reason


def test_terms_that_share_the_error_of_a_broadcast_mean_do_not_fail(rng):
    def sum_deviations(x, offset):
        return ops.reduce_sum(x - ops.reduce_mean(x, axis=-1, keepdims=True), axis=-1) + offset

    x, offset = (rng.standard_normal((64, 256)) + 1).astype(BF16), np.full(64, 16, BF16)
    model, mean = jaxref.trace(sum_deviations, x, offset), x.astype(F32).mean(-1, keepdims=True)
    sums = (x - mean.astype(BF16)).astype(F32).sum(-1)
    assert get_verdict(model, [x, offset], (sums + 16).astype(BF16)) == "pass"
    assert get_verdict(model, [x, offset], (sums + 19).astype(BF16)) == "fail"


def test_a_fused_kernel_may_read_an_output_before_its_rounding(rng):
    def add_and_normalize(x, residual):
        return (total := x + residual), ops.rms_norm(total)

    inputs = list(rng.standard_normal((2, 32, 256)).astype(BF16))
    model, total = jaxref.trace(add_and_normalize, *inputs), np.sum(inputs, 0, dtype=float)
    norm = total / np.sqrt(np.mean(total**2, -1, keepdims=True) + 1e-5)
    assert get_verdict(model, inputs, [total.astype(BF16), norm.astype(BF16)]) == "pass"
    assert get_verdict(model, inputs, [total.astype(BF16), (norm * 1.01).astype(BF16)]) == "fail"


def test_a_norm_gradient_may_start_from_16_bit_statistics(rng):
    x, dy = inputs = list(rng.standard_normal((2, 32, 256)).astype(BF16))
    model = jaxref.trace(lambda x: ops.layer_norm(x), x).vjp()
    x, dy = x.astype(F32), dy.astype(F32)
    statistics = x.mean(1, keepdims=True), (x.var(1, keepdims=True) + 1e-5) ** -0.5
    mean, r = (values.astype(BF16).astype(F32) for values in statistics)
    h = (x - mean) * r
    dx = r * (dy - dy.mean(1, keepdims=True) - h * (dy * h).mean(1, keepdims=True))
    assert get_verdict(model, inputs, dx.astype(BF16)) == "pass"
    assert get_verdict(model, inputs, (dx * 1.01).astype(BF16)) == "fail"


def test_a_float16_kernel_may_scale_an_intermediate_into_the_subnormal_range(rng):
    def multiply_twice(a, b, c):
        return ops.matmul(ops.matmul(a, b), c) * 0.125

    a, b, c = inputs = list(
        (rng.standard_normal((3, 64, 64)) * [[[1e-3]], [[1e-3]], [[9]]]).astype(F16)
    )
    model = jaxref.trace(multiply_twice, *inputs)
    stored = (a.astype(F32) @ b.astype(F32) / 8).astype(F16).astype(F32)
    assert get_verdict(model, inputs, (stored @ c.astype(F32)).astype(F16)) == "pass"
    assert get_verdict(model, inputs, (1.1 * stored @ c.astype(F32)).astype(F16)) == "fail"
