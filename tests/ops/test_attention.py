"""``ops.attention`` against PyTorch's scaled_dot_product_attention."""

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops


@pytest.fixture
def torch(peer):
    return peer("torch")


@pytest.fixture
def operands(rng):
    """Two sequences, 6 heads on 2 key heads, 5 queries and 7 keys."""
    shapes = (2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def run_pytorch(torch, q, k, v, mask=None, **options):
    tensors = [x if x is None else torch.as_tensor(x) for x in (q, k, v, mask)]
    return torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)


BOOLEAN_MASK = np.random.default_rng(0).random((2, 1, 5, 7)) < 0.6
BOOLEAN_MASK[0, 0, 2] = False
FLOAT_MASK = np.where(BOOLEAN_MASK[0, 0], np.arange(7, dtype="f4") / 3, np.float32(-np.inf))
LENGTHS = np.array([6, 3])
UNPADDED = np.arange(7) < LENGTHS[:, None, None, None]


def make_band(upper, lower=-99):
    return np.tri(5, 7, upper, bool) & ~np.tri(5, 7, lower - 1, bool)


CASES = {
    "plain": ({}, {}),
    "scale": ({"scale": -0.7}, {"scale": -0.7}),
    "causal": ({"causal": True}, {"is_causal": True}),
    "bottom_right": ({"causal": True, "alignment": "bottom_right"}, {"mask": make_band(2)}),
    "window": ({"window": (1, 2)}, {"mask": make_band(2, -1)}),
    "causal_window": ({"causal": True, "window": (2, 2**40)}, {"mask": make_band(0, -2)}),
    "boolean_mask": ({"mask": BOOLEAN_MASK}, {"mask": BOOLEAN_MASK}),
    "float_mask": ({"mask": FLOAT_MASK}, {"mask": FLOAT_MASK}),
    "lengths": ({"key_lengths": LENGTHS}, {"mask": UNPADDED}),
    "causal_lengths": (
        {"key_lengths": LENGTHS, "causal": True, "alignment": "bottom_right"},
        {"mask": np.stack([make_band(1), make_band(-2)])[:, None]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(torch, operands, rng, name):
    options, pytorch_options = CASES[name]
    leaves = [torch.tensor(x, requires_grad=True) for x in operands]
    expected = run_pytorch(torch, *leaves, **pytorch_options)
    dy = rng.standard_normal(expected.shape, np.float32)
    expected.backward(torch.from_numpy(dy))

    @jax.jit
    def differentiate(*operands):
        y, pullback = jax.vjp(lambda q, k, v: ops.attention(q, k, v, **options), *operands)
        return y, pullback(dy)

    y, gradients = differentiate(*operands)
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(gradient, leaf.grad, atol=2e-5)


def test_softcap_applies_before_the_mask(rng):
    q, k, v = rng.standard_normal((3, 4, 4)) * 3
    weights = np.exp(1.5 * np.tanh(q @ k.T / 2 / 1.5)) * np.tri(4)
    expected = weights / weights.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(ops.attention(q, k, v, softcap=1.5, causal=True), expected, 1e-12)


def test_nan_in_padded_keys_and_values_is_ignored(torch, operands):
    q, k, v = operands
    expected = run_pytorch(torch, q, k, v, UNPADDED)
    k[1, :, 3:] = v[1, :, 3:] = np.nan
    np.testing.assert_allclose(ops.attention(q, k, v, None, [6, 3]), expected, atol=1e-5)


def test_a_traced_model_seeds_and_validates_key_lengths(operands):
    model = jaxref.trace(lambda q, k, v, n: ops.attention(q, k, v, None, n), *operands, LENGTHS)
    assert np.unique(model.seeded_inputs(samples=40)["n"]).tolist() == list(range(8))
    for length in (-1, 8, 2**32 + 1):
        with pytest.raises(JaxrefError, match=r"a key length .* 0\.\.7"):
            model.run([*operands, np.array([length, 1])])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_check_passes_pytorch_and_fails_the_other_alignment(torch, operands, dtype):
    inputs = [x.astype(getattr(ml_dtypes, dtype, dtype)) for x in operands]
    tensors = [torch.from_numpy(x.astype("f4")).to(getattr(torch, dtype)) for x in inputs]
    model = jaxref.trace(lambda q, k, v: ops.attention(q, k, v, causal=True), *inputs)
    assert [source.kind for source in model.graph.sources] == ["attention"]
    assert jaxref.check(model, inputs, run_pytorch(torch, *tensors, is_causal=True)).passed
    shifted = run_pytorch(torch, *tensors, make_band(2))
    assert jaxref.check(model, inputs, shifted, budget=0).verdict == "fail"


def test_log_sum_exp_passes_pytorch_flash_attention_and_fails_base_two(torch, rng):
    inputs = [torch.tensor(x).bfloat16() for x in rng.standard_normal((3, 1, 2, 33, 16))]
    flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, log_sum_exp = flash_attention(*inputs, is_causal=True)
    reference = lambda q, k, v: ops.attention(q, k, v, causal=True, return_log_sum_exp=True)
    model = jaxref.trace(reference, *inputs)
    assert jaxref.check(model, inputs, [output, log_sum_exp], budget=0).passed
    report = jaxref.check(model, inputs, [output, log_sum_exp / np.log(2)], budget=0)
    assert [fault.tensor for fault in report.faults] == ["output_1"]


def test_backward_model_passes_pytorch_with_a_fully_masked_row(torch, operands, rng):
    leaves = [torch.tensor(x, requires_grad=True) for x in operands]
    dy = rng.standard_normal((2, 6, 5, 3), np.float32)
    run_pytorch(torch, *leaves, BOOLEAN_MASK).backward(torch.from_numpy(dy))
    model = jaxref.trace(lambda q, k, v: ops.attention(q, k, v, BOOLEAN_MASK), *operands).vjp()
    assert jaxref.check(model, [*operands, dy], [leaf.grad for leaf in leaves], budget=0).passed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.ones((2, 5, 5, 8), "f4")}, "2 key heads do not divide 5 heads"),
        ({"q": np.ones((2, 6, 5, 4), "f4")}, "k needs the features of q"),
        ({"q": np.ones((6, 5, 8), "f4")}, "need one rank"),
        ({"q": np.ones((2, 6, 5, 8), "f2")}, "got float16, float32, float32"),
        ({"mask": np.ones((5, 6), bool)}, r"mask \[5, 6\] does not broadcast"),
        ({"mask": np.ones((5, 7), "i4")}, "boolean or float"),
        ({"key_lengths": np.array([8, 1])}, "a key length is 8, outside 0..7"),
        ({"key_lengths": np.array([1])}, r"integers of shape \[2\]"),
        ({"softcap": 0}, "softcap=0 positive"),
        ({"window": (-1, 0)}, "each None or an integer"),
        ({"window": 3}, "is not a sequence"),
        ({"causal": "bottom_right"}, "must be True or False"),
        ({"alignment": "right"}, "is not one of"),
    ],
)
def test_invalid_arguments_are_rejected(operands, changes, message):
    with pytest.raises(JaxrefError, match=f"attention: .*{message}"):
        ops.attention(**dict(zip("qkv", operands, strict=True)) | changes)
