import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.tensors import TensorSpec


def run_seeded(function, *specs):
    """Return a traced function's seeded inputs, and its result on them."""
    model = jaxref.trace(function, *(TensorSpec("", shape, dtype) for dtype, *shape in specs))
    inputs = model.seeded_inputs()
    return list(inputs.values()), model.run(inputs)["output"].astype(float)


ROWS = ("f32", 64, 64)


def test_a_seed_fixes_the_values_and_samples_add_an_axis():
    model = jaxref.trace(lambda x: ops.relu(x), np.zeros(5, "f"))
    first, repeated, other = (model.seeded_inputs(seed, 3)["x"] for seed in (1, 1, 2))
    assert first.shape == (3, 5) and (first == repeated).all() and (first != other).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ops.log(ops.transpose(a) * b + b),
        lambda a, b: ops.rsqrt(ops.reduce_mean(a @ b, axis=1)),
        lambda a, b: a / (a + b),
        lambda a, b: ops.power(a, b),
        lambda a, b: ops.exp(a @ b @ b),
        lambda a, b: ops.normalize(a, variance=b, epsilon=0),
        lambda a, b: ops.reduce_product(ops.concatenate([a, b])),
    ],
)
def test_operands_stay_in_their_domain(function):
    _, result = run_seeded(function, ROWS, ROWS)
    assert (np.abs(result) < 1e4).all() and np.median(np.abs(result)) > 1e-4


def test_a_square_under_a_root_keeps_both_signs():
    [x], _ = run_seeded(lambda x: ops.sqrt(ops.reduce_mean(x * x)), ROWS)
    assert 0.4 < np.mean(x < 0) < 0.6


def test_indices_cover_the_axis_and_scattered_ones_differ():
    (_, indices), _ = run_seeded(lambda x, i: ops.gather(x, i, axis=1), ("f32", 2, 5), ("i32", 99))
    assert set(indices.tolist()) == {0, 1, 2, 3, 4}
    specs = ("f32", 9), ("i32", 9), ("f32", 9)
    (_, indices, _), _ = run_seeded(lambda x, i, new: ops.scatter_elements(x, i, new), *specs)
    assert sorted(indices) == list(range(9))


def test_integers_take_their_whole_range_unless_something_narrows_it():
    (x, count, divisor), _ = run_seeded(
        lambda x, count, divisor: ops.shift_right(x, count) / divisor, *[("i8", 4000)] * 3
    )
    assert (x.min(), x.max(), count.min(), count.max()) == (-128, 127, 0, 7)
    assert divisor.all()


@pytest.mark.parametrize("scale", [1.0, 0.004, 50.0])
def test_a_quantized_layer_neither_saturates_nor_vanishes(scale):
    def run_layer(x, w):
        real = ops.dequantize(x, 0.5, 100) @ ops.dequantize(w, 0.02)
        return ops.quantize(real, scale, dtype="int8")

    _, quantized = run_seeded(run_layer, ("u8", 64, 512), ("i8", 512, 64))
    assert np.mean(np.abs(quantized) >= 127) < 0.01 and quantized.std() > 10


def test_scales_that_are_inputs_are_positive_and_fill_the_quantized_range():
    (_, scale), quantized = run_seeded(
        lambda x, s: ops.quantize(x, s, dtype="i8", axis=1), ROWS, ("f32", 64)
    )
    assert (scale > 0).all() and np.mean(np.abs(quantized) >= 127) < 0.01 and quantized.std() > 20


def test_a_deep_f16_chain_does_not_overflow():
    _, result = run_seeded(
        lambda x, w: x @ w @ w @ w @ w @ w @ w, ("f16", 4, 256), ("f16", 256, 256)
    )
    assert np.isfinite(result).all() and result.std() > 0.1


def test_a_softmax_is_neither_flat_nor_one_hot():
    _, probabilities = run_seeded(
        lambda q, k: ops.softmax(q @ k), ("f32", 64, 512), ("f32", 512, 64)
    )
    assert 0.04 < probabilities.max(1).mean() < 0.4
