"""Quantization-aware training: ranges, parameter layouts, and gradients as PyTorch has them."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref import ops

SCALES, ZERO_POINTS = np.float32([0.25, 0.5, 0.125]), np.float32([0.6, -1.2, 0.0])


def test_learned_parameters_have_pytorchs_values_and_gradients(peer, rng):
    torch = peer("torch")
    x, dy = rng.standard_normal((2, 3, 40), np.float32)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, SCALES, ZERO_POINTS)]
    expected = torch._fake_quantize_learnable_per_channel_affine(*leaves, 0, -4, 3)
    gradients = [each.numpy() for each in torch.autograd.grad(expected, leaves, torch.tensor(dy))]

    def fake_quantize(x, scale, zero_point):
        options = {"quantized_range": (-4, 3), "gradient_mask": "after_rounding"}
        return ops.fake_quantize(x, scale, zero_point, dtype="int8", axis=0, **options)

    y, pull_back = jax.vjp(jax.jit(fake_quantize), x, SCALES, ZERO_POINTS)
    np.testing.assert_array_equal(y, expected.detach())
    for actual, gradient in zip(pull_back(dy), gradients, strict=True):
        np.testing.assert_allclose(actual, gradient, atol=1e-4)
    backward = jaxref.trace(fake_quantize, x, SCALES, ZERO_POINTS).vjp()
    jaxref.assert_conforms(backward, [x, SCALES, ZERO_POINTS, dy], gradients)
    gradients[1] *= np.float32(1.01)
    report = jaxref.check(backward, [x, SCALES, ZERO_POINTS, dy], gradients, budget=0)
    assert [fault.tensor for fault in report.faults] == ["grad_scale"]


@pytest.mark.parametrize(
    ("layout", "shape", "repeats"),
    [({}, (), (2, 5)), ({"axis": 0}, (2, 1), (1, 5)), ({"axis": 1, "group": 3}, (2, 2), (1, 3))],
)
def test_scale_gradient_is_summed_over_the_elements_that_share_it(rng, layout, shape, repeats):
    x, dy = rng.standard_normal((2, 2, 5), np.float32)
    scale = rng.uniform(0.1, 0.2, shape).astype(np.float32)
    owners = np.kron(np.arange(scale.size).reshape(shape or (1, 1)), np.ones(repeats, int))[:, :5]
    scaled = x / scale.ravel()[owners]
    slopes = np.where(np.abs(scaled) <= 7, np.round(scaled) - scaled, np.sign(scaled) * 7)
    model = jaxref.trace(
        lambda x, s: ops.fake_quantize(x, s, dtype="int4", quantized_range=(-7, 7), **layout),
        x,
        scale,
    )
    expected = np.bincount(owners.ravel(), (dy * slopes).ravel()).reshape(shape)
    np.testing.assert_allclose(model.vjp(["s"]).run([x, scale, dy])["grad_s"], expected, atol=1e-4)


@pytest.mark.parametrize("bounds", [(-200, 5), (3, 3), (1, 2, 3)])
def test_invalid_quantized_range_is_rejected(bounds):
    with pytest.raises(jaxref.JaxrefError, match="quantized_range"):
        ops.quantize(SCALES, 1.0, dtype="int8", quantized_range=bounds)


def test_multiplier_and_shift_encodes_arrays_and_tiny_scales():
    scales = np.array([0.75, 1 - 2.0**-40, 0.001, 2e-10, 1e-30])
    multiplier, shift = ops.multiplier_and_shift(scales)
    np.testing.assert_allclose(multiplier / 2.0**shift, scales, rtol=2**-31, atol=2**-63)
    x = np.full(5, 2**40)
    actual = ops.rescale(x, multiplier, shift, dtype="int64")
    np.testing.assert_allclose(actual, x * scales, rtol=2**-31, atol=0.5)
