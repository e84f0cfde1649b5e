"""At a kink a backward model accepts every subgradient, and nothing else."""

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref import ops

# Each has the function, its kink, the slopes on the left and right of it, and a smooth point
# with its slope.
KINKS = {
    "relu": (ops.relu, 0, (0, 1), (2, 1)),
    "absolute": (ops.absolute, 0, (-1, 1), (2, 1)),
    "leaky_relu": (lambda x: ops.leaky_relu(x, 0.25), 0, (0.25, 1), (2, 1)),
    "clamp": (lambda x: ops.clamp(x, 0.0, 6.0), 6, (0, 1), (2, 1)),
    "maximum": (lambda x: ops.maximum(x, 0.5), 0.5, (0, 1), (2, 1)),
    "hard_sigmoid": (lambda x: ops.hard_sigmoid(x, alpha=0.2), 2.5, (0, 0.2), (2, 0.2)),
    "hard_swish": (ops.hard_swish, -3, (-0.5, 0), (4, 1)),
    "fake_quantize": (lambda x: ops.fake_quantize(x, 0.5, dtype="int4"), 3.5, (0, 1), (2, 1)),
}


def list_failures(function, x, dy, gradients):
    backward = jaxref.trace(lambda x: function(x), x).vjp()
    inputs = [np.broadcast_to(each, (len(gradients), *each.shape)) for each in (x, dy)]
    return jaxref.check(backward, inputs, np.asarray(gradients, x.dtype), budget=0).failing_samples


@pytest.mark.parametrize("name", KINKS)
def test_only_slopes_between_the_one_sided_ones_pass_at_a_kink(rng, name):
    function, kink, (low, high), (smooth, slope) = KINKS[name]
    x, dy = np.float32([kink, smooth] * 100), rng.standard_normal(200, np.float32)
    slopes = [(each, slope) for each in (low, high, (low + high) / 2, low - 0.01, high + 0.01)]
    slopes.append((low, slope - 0.01))
    assert list_failures(function, x, dy, np.tile(slopes, 100) * dy) == (3, 4, 5)


@pytest.mark.parametrize(
    "function",
    [lambda x: ops.max_pool(x, kernel=3), lambda x: ops.reduce_max(x, axis=1, keepdims=True)],
)
def test_tied_maxima_may_share_the_gradient_but_not_change_its_sum(rng, function):
    x, dy = np.tile(np.float32([[5], [1], [5]]), 9)[None], rng.standard_normal((1, 1, 9), "f")
    valid = [(1, 0, 0), (0, 0, 1), (0.5, 0, 0.5)]
    invalid = [(1, 0, 1), (0, 0, 0), (1.5, 0, -0.5), (0, 1, 0)]
    gradients = np.array(valid + invalid)[:, None, :, None] * dy
    assert list_failures(function, x, dy, gradients) == (3, 4, 5, 6)


def test_overlapping_windows_may_each_choose_another_maximum():
    x, dy = np.zeros((1, 3, 1), "f"), np.float32([[[1], [2]]])
    gradients = np.reshape([(1, 2, 0), (0, 1, 2), (0.5, 1.5, 1), (1, 3, 2)], (4, 1, 3, 1))
    assert list_failures(lambda x: ops.max_pool(x, kernel=2, strides=1), x, dy, gradients) == (3,)


def compute_pool_gradient(x, dy, convention):
    """Return the gradient of a 3x3 max pool of stride 2, in NCX, by a loop over the windows."""
    gradient = np.zeros(x.shape)
    for batch, channel, row, column in np.ndindex(dy.shape):
        window = batch, channel, slice(2 * row, 2 * row + 3), slice(2 * column, 2 * column + 3)
        ties = [tuple(each) for each in np.argwhere(x[window] == x[window].max())]
        shares = {
            "first": {ties[0]: 1},
            "last": {ties[-1]: 1},
            "column_major": {min(ties, key=lambda index: index[::-1]): 1},
            "even": dict.fromkeys(ties, 1 / len(ties)),
            "all": dict.fromkeys(ties, 1),
        }[convention]
        for index, share in shares.items():
            gradient[window][index] += share * float(dy[batch, channel, row, column])
    return gradient


def test_errors_that_cancel_across_overlapping_windows_fail(rng):
    dtype = ml_dtypes.bfloat16
    x = (rng.random((2, 2, 9, 9)) < 0.6).astype(dtype)
    x[:, 0] = 1
    dy = rng.standard_normal((2, 2, 4, 2))
    dy = np.concatenate([dy, -dy], -1).astype(dtype)
    first, *valid, to_all = (
        compute_pool_gradient(x, dy, convention)
        for convention in ("first", "last", "column_major", "even", "all")
    )
    # Each of these has the correct total, which is 0, in channel 0 of each image.
    wrong = to_all, first / 2, first * np.reshape([0, 2], (2, 1, 1, 1))
    invalid = [np.concatenate([each[:, :1], first[:, 1:]], 1) for each in wrong]

    def pool(x):
        return ops.max_pool(x, kernel=3, strides=2, data_format="NCX")

    assert list_failures(pool, x, dy, [first, *valid, *invalid]) == (4, 5, 6)


def test_the_tolerance_of_many_ties_follows_their_shares(rng):
    x = np.clip(rng.standard_normal((8, 1024)) * 6, 0, 6).astype(ml_dtypes.bfloat16)
    dy, ties = rng.standard_normal((8, 1)).astype(x.dtype), x == 6
    backward = jaxref.trace(lambda x: ops.reduce_max(x, axis=1, keepdims=True), x).vjp()
    first, even = ties & (ties.cumsum(1) == 1), ties / ties.sum(1, keepdims=True)
    verdicts = [
        jaxref.check(backward, [x, dy], (shares * np.float64(dy)).astype(x.dtype), budget=0).verdict
        for shares in (first, even, first / 2, even * 0.95)
    ]
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_a_kink_whose_gradient_is_not_given_keeps_the_default_bound(rng):
    x, dy = np.maximum(rng.standard_normal(400, np.float32), 0), rng.standard_normal(400, "f")
    backward = jaxref.trace(lambda x: x + ops.relu(x), x).vjp()
    gradients = [np.float32(1 + np.where(x == 0, slope, 1)) * dy for slope in (0, -1)]
    verdicts = [jaxref.check(backward, [x, dy], each, budget=0).verdict for each in gradients]
    assert verdicts == ["pass", "fail"]


def test_tied_operands_may_not_both_or_neither_receive_the_gradient(rng):
    x, dy = rng.standard_normal((2, 100), np.float32)
    backward = jaxref.trace(lambda a, b: ops.maximum(a, b), x, x).vjp()
    verdicts = [
        jaxref.check(backward, [x, x, dy], [share * dy for share in shares], budget=0).verdict
        for shares in [(1, 0), (0.5, 0.5), (1, 1), (0, 0)]
    ]
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_pytorchs_subgradients_pass_conclusively(peer, rng):
    torch = peer("torch")
    x, dy = rng.uniform(-1, 7, (2, 4000)).astype(np.float32)
    x[:2000] = 6
    leaf = torch.tensor(x, requires_grad=True)
    leaf.clamp(0, 6).backward(torch.tensor(dy))
    model = jaxref.trace(lambda x: ops.clamp(x, 0.0, 6.0), x)
    assert jaxref.check(model.vjp(), [x, dy], leaf.grad).verdict == "pass"
