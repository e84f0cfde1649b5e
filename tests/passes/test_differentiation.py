import numpy as np
import pytest

import jaxref
from jaxref import ops

NCX = {"data_format": "NCX"}


def convolutional(x, w, bias, gamma):
    y = ops.conv(x, w, bias, strides=2, padding=1, weights_format="OIX", **NCX)
    y = ops.gelu(ops.group_norm(y, gamma, groups=2, **NCX))
    return ops.concatenate(
        [ops.max_pool(y, kernel=2, **NCX), ops.avg_pool(y, kernel=2, **NCX)], axis=1
    )


def torch_convolutional(torch, x, w, bias, gamma):
    F = torch.nn.functional
    y = F.gelu(F.group_norm(F.conv2d(x, w, bias, 2, 1), 2, gamma))
    return torch.cat([F.max_pool2d(y, 2), F.avg_pool2d(y, 2)], 1)


def attention(q, k, v, gamma):
    return ops.softmax(ops.matmul(q, k, transpose_b=True) * 0.25) @ ops.tanh(v * gamma)


def torch_attention(torch, q, k, v, gamma):
    return (q @ k.mT * 0.25).softmax(-1) @ (v * gamma).tanh()


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (convolutional, torch_convolutional, [(2, 3, 8, 8), (4, 3, 3, 3), 4, 4]),
        (attention, torch_attention, [(2, 5, 8), (2, 7, 8), (2, 7, 6), 6]),
    ],
)
def test_pytorchs_gradients_pass_and_a_wrong_one_fails(peer, rng, ours, theirs, shapes):
    torch = peer("torch")
    inputs = [
        torch.tensor(rng.standard_normal(shape, np.float32), requires_grad=True) for shape in shapes
    ]
    y = theirs(torch, *inputs)
    dy = torch.tensor(rng.standard_normal(y.shape, np.float32))
    gradients = list(torch.autograd.grad(y, inputs, dy))
    backward = jaxref.trace(ours, *inputs).vjp()
    jaxref.assert_conforms(backward, [*inputs, dy], gradients)
    gradients[1] = gradients[1] * 1.01
    report = jaxref.check(backward, [*inputs, dy], gradients, budget=0)
    assert [fault.tensor for fault in report.faults] == [backward.outputs[1].name]


def test_a_max_pool_gradient_may_go_elsewhere_only_at_a_near_tie():
    def pooled(x):
        return ops.max_pool(ops.tanh(x), kernel=2)

    x = np.arange(200, dtype=np.float32).reshape(1, 200, 1) / 200
    x[0, 1] = x[0, 0] + 1e-9
    backward, dy = jaxref.trace(pooled, x).vjp(), np.ones((1, 100, 1), np.float32)
    right = np.where(np.arange(200).reshape(x.shape) % 2, 1 - np.tanh(x) ** 2, 0)

    def swapped(at):
        other = right.copy()
        other[0, [at, at + 1]] = other[0, [at + 1, at]]
        return jaxref.check(backward, [x, dy], other, budget=0).verdict

    assert (swapped(0), swapped(2)) == ("pass", "fail")


def test_pad_fill_has_the_sum_of_the_border_gradients():
    x, fill = np.ones(2, np.float32), np.float32(3)
    model = jaxref.trace(lambda x, fill: ops.pad(x, fill, padding=[(1, 2)]), x, fill)
    backward, dy = model.vjp(["fill"]), np.float32([1, 1e9, 1e9, 2, 4])
    assert backward.run([x, fill, dy])["grad_fill"] == 7
    assert jaxref.check(backward, [x, fill, dy], np.float32(7)).passed
    assert jaxref.check(backward, [x, fill, dy], np.float32(0), budget=0).verdict == "fail"


def test_given_statistics_of_batch_norm_have_gradients(rng):
    x, dy = rng.standard_normal((2, 5, 3), np.float32)
    gamma, mean, variance = rng.uniform(0.5, 2, (3, 3)).astype(np.float32)

    def normalize(mean, variance, x):
        return ops.batch_norm(x, gamma, None, mean, variance, epsilon=0.25)

    backward = jaxref.trace(normalize, mean, variance, x).vjp(["mean", "variance"])
    gradients = backward.run([mean, variance, x, dy])
    expected_mean = -(dy * gamma).sum(0) / np.sqrt(variance + 0.25)
    expected_variance = -(dy * gamma * (x - mean)).sum(0) / (2 * (variance + 0.25) ** 1.5)
    np.testing.assert_allclose(gradients["grad_mean"], expected_mean, atol=1e-5)
    np.testing.assert_allclose(gradients["grad_variance"], expected_variance, atol=1e-5)


def test_an_operator_with_no_backward_form_is_named():
    model = jaxref.trace(lambda x: ops.reduce_product(x), np.ones(3, np.float32))
    with pytest.raises(jaxref.JaxrefError, match="no backward operator for x of reduce_product"):
        model.vjp()
