"""Conforming implementations pass, and faulty ones fail, with no tolerance given."""

import functools

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops

F32, BF16 = np.float32, ml_dtypes.bfloat16


def get_verdict(function, inputs, actual, **options):
    model = trace_cached(function, *((x.shape, x.dtype) for x in inputs))
    return jaxref.check(model, inputs, actual, budget=0, **options).verdict


@functools.cache
def trace_cached(function, *specs):
    return jaxref.trace(function, *(jaxref.TensorSpec("", *spec) for spec in specs))


def multiply_transposed(a, b):
    return ops.matmul(a, b, transpose_b=True)


def sum_sequentially(terms):
    return np.cumsum(terms, -1, terms.dtype)[..., -1]


ORDERS = {
    "sequential": lambda terms: sum_sequentially(terms.astype(F32)),
    "pairwise": lambda terms: terms.astype(F32).sum(-1),
    "blocked": lambda terms: sum_sequentially(
        sum_sequentially(terms.astype(F32).reshape(4, 5, -1, 64))
    ),
    "16 lanes": lambda terms: sum_sequentially(
        sum_sequentially(terms.astype(F32).reshape(4, 5, -1, 16).mT)
    ),
    "FMA": lambda terms: functools.reduce(
        lambda s, t: (s + t).astype(F32), terms.transpose(2, 0, 1), 0
    ),
}


@pytest.mark.parametrize("data", ["normal", "positive", "constant", "sorted"])
@pytest.mark.parametrize("order", ORDERS)
def test_every_usual_order_of_summation_passes(rng, order, data):
    a, b = (rng.standard_normal((rows, 32_000), F32) for rows in (4, 5))
    a, b = {
        "normal": (a, b),
        "positive": (abs(a), abs(b)),
        "constant": (np.full_like(a, 0.1), np.full_like(b, 0.7)),
        "sorted": (np.sort(a), abs(b)),
    }[data]
    sums = ORDERS[order](a[:, None].astype(np.float64) * b)
    assert get_verdict(multiply_transposed, [a, b], sums) == "pass"
    assert get_verdict(multiply_transposed, [a, b], sums + F32(0.02) * abs(sums).max()) == "fail"


def test_a_narrow_accumulator_and_tf32_pass_only_when_allowed(rng):
    a, b = rng.standard_normal((2, 16, 200), F32)
    float16_sums = sum_sequentially((a[:, None] * b).astype(np.float16)).astype(F32)
    short_a, short_b = ((x.view(np.uint32) >> 13 << 13).view(F32) for x in (a, b))
    for actual, allowance in ((float16_sums, "f16-accumulator"), (short_a @ short_b.T, "tf32")):
        assert get_verdict(multiply_transposed, [a, b], actual) == "fail"
        assert get_verdict(multiply_transposed, [a, b], actual, allow=[allowance]) == "pass"


def test_winograd_passes_only_when_allowed(rng):
    # Lavin and Gray's F(4x4, 3x3).
    bt = F32(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ]
    )
    g = F32([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
    at = F32([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
    x, w = rng.standard_normal((200, 4, 6, 6), F32), rng.standard_normal((8, 4, 3, 3), F32)
    y = at @ ((bt @ x @ bt.T)[:, None] * (g @ w @ g.T)).sum(2) @ at.T

    def conv(x, w):
        return ops.conv(x, w, data_format="NCX", weights_format="OIX")

    assert get_verdict(conv, [x, w], y) == "fail"
    assert get_verdict(conv, [x, w], y, allow=["winograd"]) == "pass"
    assert get_verdict(conv, [x, w], y * F32(1.001), allow=["winograd"]) == "fail"


def test_fusing_and_multiplying_by_a_reciprocal_pass(rng):
    def chain(a, b, c):
        return (a * b + c) / c

    a, b, c = inputs = list(rng.uniform(1, 2, (3, 5000)).astype(BF16))
    wide_a, wide_b, wide_c = (x.astype(F32) for x in inputs)
    for conforming in (
        (a * b + c) / c,
        (a * b + c) * (BF16(1) / c),
        (wide_a * wide_b + wide_c) / wide_c,
    ):
        assert get_verdict(chain, inputs, conforming.astype(BF16)) == "pass"


def test_a_bias_inside_every_bound_is_detected(rng):
    a, b = rng.standard_normal((2, 100, 300), F32)
    model = jaxref.trace(multiply_transposed, a, b)
    detail = jaxref.check(model, [a, b], a @ b.T).detail()
    biased = (detail.expected + 0.2 * detail.bound * np.sign(detail.expected)).astype(F32)
    [tensor] = jaxref.check(model, [a, b], biased, budget=0).tensors.values()
    assert (tensor.verdict, tensor.mismatches) == ("fail", 0)
    assert "are biased away from zero" in tensor.reason
    noisy = (detail.expected + 0.5 * detail.bound * rng.choice([-1, 1], detail.bound.shape)).astype(
        F32
    )
    assert "too large as a whole" in str(jaxref.check(model, [a, b], noisy, budget=0))


def test_a_fused_kernel_that_truncates_is_detected_inside_the_bounds(rng):
    def attention(scores, v):
        return ops.softmax(scores) @ v

    scores, v = rng.standard_normal((2, 24, 24), F32).astype(BF16)
    weights = np.exp(scores.astype(F32))
    wide = weights / weights.sum(1, keepdims=True) @ v.astype(F32)
    assert get_verdict(attention, [scores, v], wide.astype(BF16)) == "pass"
    assert (
        get_verdict(
            attention, [scores, v], (wide.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
        )
        == "fail"
    )


def test_a_quantized_value_may_be_off_by_one_only_at_a_near_tie():
    def quantized(x):
        return ops.quantize(x, 0.3, dtype="int8")

    x = (np.arange(40) * 0.3).astype(F32)
    x[1], quantized_values = 0.45, np.arange(40, dtype=np.int8)
    for index, step, expected in (
        (1, 0, "pass"),
        (1, 1, "pass"),
        (1, 2, "fail"),
        (1, -1, "fail"),
        (2, 1, "fail"),
    ):
        assert (
            get_verdict(quantized, [x], quantized_values + (np.arange(40) == index) * np.int8(step))
            == expected
        )


def test_argmax_and_comparisons_may_differ_only_at_a_near_tie():
    def decisions(x):
        y = ops.exp(x)
        return ops.argmax(y), ops.greater(y, 1.0)

    x = np.tile(F32([-1, 1, 2]), (30, 1))
    x[0] = [-1, 1e-9, 2e-9]
    indices, above = np.full(30, 2, np.int32), x > 0
    for row, expected in ((0, "pass"), (1, "fail")):
        assert get_verdict(decisions, [x], [indices - (np.arange(30) == row), above]) == expected
        flipped = above.copy()
        flipped[row, 1] = False
        assert get_verdict(decisions, [x], [indices, flipped]) == expected


@pytest.mark.parametrize(
    ("index", "value"),
    [(0, 1.0), (0, np.inf), (1, -np.inf), (1, 65504), (2, 65504), (3, np.nan), (3, np.inf)],
)
def test_nan_infinity_and_overflow_must_match(index, value):
    def square(x):
        return x * x

    x, y = np.float16([np.nan, np.inf, 300, 2]), np.float16([np.nan, np.inf, np.inf, 4])
    assert get_verdict(square, [x], y) == "pass"
    y[index] = value
    assert get_verdict(square, [x], y) == "fail"
    assert get_verdict(square, [x], y, atol=100) == "fail"


def test_a_masked_softmax_passes():
    def masked(x, mask):
        return ops.softmax(x + mask)

    x, mask = F32([[0.1, 0.1, 0.3, 0.2]]), F32([0, 0, -np.inf, np.finfo(F32).min])
    assert get_verdict(masked, [x, mask], F32([[0.5, 0.5, 0, 0]])) == "pass"
    assert get_verdict(masked, [x, mask], F32([[0.5, 0.5, 1e-9, 0]])) == "fail"


def test_a_row_with_a_finite_mask_on_every_element_is_uniform():
    def masked(x, mask):
        return ops.softmax(x * 0.3 + mask)

    x, mask = F32([[0.1, 0.2, 0.3, 0.7]]), np.full(4, np.finfo(F32).min)
    assert get_verdict(masked, [x, mask], np.full((1, 4), 0.25, F32)) == "pass"
    assert get_verdict(masked, [x, mask], F32([[0.25, 0.25, 0.26, 0.24]])) == "fail"


@pytest.mark.parametrize(("combine", "other"), [(ops.multiply, np.inf), (ops.divide, 0.0)])
def test_a_rounded_value_scaled_to_infinity_must_keep_its_sign(combine, other):
    def scaled(x, other):
        return combine(x * 0.3, other)

    inputs = [F32([0.1, -0.7]), F32([other, other])]
    assert get_verdict(scaled, inputs, F32([np.inf, -np.inf])) == "pass"
    assert get_verdict(scaled, inputs, F32([np.inf, np.inf])) == "fail"


def test_an_infinite_operand_leaves_the_verdict_conclusive():
    def chain(x, y):
        return (x * 0.3 + y) / y * (y * 0.7)

    x, y = F32([np.inf, -np.inf, np.nan]), F32([3, 3, 3])
    assert get_verdict(chain, [x, y], x) == "pass"
    assert get_verdict(chain, [x, y], np.abs(x)) == "fail"


def test_a_bound_comparable_to_the_values_is_inconclusive(rng):
    def cancelling(x, big):
        return x + big - big

    x, big = rng.standard_normal(50).astype(BF16), np.full(50, 1000, BF16)
    model = jaxref.trace(cancelling, x, big)
    assert jaxref.check(model, [x, big], x).passed
    report = jaxref.check(model, [x, big], x + big - big)
    assert (report.verdict, report.passed, report.result.settled_by) == (
        "inconclusive",
        False,
        ("add_1",),
    )


def test_a_deep_quantized_chain_passes_and_its_intermediates_locate_a_fault(rng):
    weights = (rng.standard_normal((10, 512, 512)) / 16).astype(F32)

    def network(x):
        for w in weights:
            x = ops.dequantize(ops.quantize(ops.relu(ops.matmul(x, w)), 0.03, dtype="uint8"), 0.03)
        return x

    def run_device(x, truncating=None):
        tensors = {}
        for layer, w in enumerate(weights, 1):
            scaled = np.maximum(x @ w, 0) * F32(1 / 0.03)
            quantized_values = np.clip(
                np.trunc(scaled) if layer == truncating else np.round(scaled), 0, 255
            )
            tensors[f"quantize_{layer}"], x = (
                quantized_values.astype(np.uint8),
                quantized_values * F32(0.03),
            )
        return tensors | {"output": x}

    x = rng.standard_normal((16, 512), F32)
    model, conforming = jaxref.trace(network, x), run_device(x)
    jaxref.assert_conforms(model, x, conforming["output"])
    assert jaxref.check(model, x, conforming).passed
    report = jaxref.check(model, x, run_device(x, truncating=7))
    assert [(f.node.name, f.cause) for f in report.faults] == [("quantize_7", "truncation")]


def test_a_replay_widens_the_reported_bounds_of_its_own_sample_only(rng):
    w = np.full((4096, 8), 0.1, "float32")
    x = np.stack([np.full((4, 4096), 0.7, "float32"), rng.standard_normal((4, 4096), "float32")])
    model, y = (
        jaxref.trace(lambda x: ops.matmul(x, w), x[0]),
        (x[..., None] * w).cumsum(2)[:, :, -1],
    )
    report = jaxref.assert_conforms(model, x, y)
    assert report.tensors["output"].replayed_samples == {0}
    assert not report.detail(sample=0).failing.any()
    detail = report.detail(sample=1)
    y[1, 0, 0] = detail.expected[0, 0] + 3 * detail.bound[0, 0]
    report = jaxref.check(model, x, y, budget=1)
    assert [(x.sample, x.index) for x in report.tensors["output"].worst] == [(1, (0, 0))]


def test_flushing_nearly_every_result_passes_when_allowed(rng):
    a, b = rng.uniform(1e-3, 7e-3, (2, 200_000)).astype(np.float16)
    a[:4000], b[:4000] = 1, rng.uniform(1, 2, 4000)
    flushed = np.where(a * b < np.finfo(np.float16).tiny, 0, a * b)
    assert get_verdict(ops.multiply, [a, b], flushed, allow=["flush-subnormals"]) == "pass"
