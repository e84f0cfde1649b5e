import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxref import ops

IMAGE = (1, 5, 4, 2)
SHAPED = {
    "conv": (
        lambda x, w, b: ops.conv(x, w, b, strides=2, padding="SAME", dilations=(1, 2)),
        IMAGE,
        (3, 2, 2, 3),
        3,
    ),
    "depthwise conv": (lambda x, w: ops.conv(x, w, groups=2, padding=1), IMAGE, (3, 3, 1, 4)),
    "conv_transpose": (
        lambda x, w: ops.conv_transpose(x, w, strides=2, groups=2),
        IMAGE,
        (2, 3, 3, 2),
    ),
    "sparse conv_transpose": (
        lambda x, w: ops.conv_transpose(x, w, strides=4),
        IMAGE,
        (2, 3, 3, 2),
    ),
    "max_pool": (lambda x: ops.max_pool(x, kernel=2, strides=1, padding=1, dilations=2), IMAGE),
    "avg_pool": (lambda x: ops.avg_pool(x, kernel=3, strides=2, padding="SAME"), IMAGE),
    "matmul": (ops.matmul, (2, 3, 4), (4, 2), 2),
    "fully_connected": (ops.fully_connected, (3, 4), (4, 2), 2),
    "batch_norm": (ops.batch_norm, IMAGE, 2, 2),
    "inference batch_norm": (ops.batch_norm, IMAGE, 2, 2, 2, 2),
    "layer_norm": (ops.layer_norm, (3, 4), 4, 4),
    "group_norm": (lambda *xs: ops.group_norm(*xs, groups=2), (2, 3, 4), 4, 4),
    "rms_norm": (ops.rms_norm, (3, 4), 4),
    "resize": (lambda x: ops.resize(x, sizes=(7, 3), method="cubic"), IMAGE),
    "dequantize": (lambda s: ops.dequantize(np.int8([3, -4]), s, 1, axis=0), 2),
    "clamp": (lambda x: ops.clamp(x, 0.4, 0.6), 9),
    "select": (lambda a, b: ops.select(np.array([True, False]), a, b), 2, 2),
    "acosh": (lambda x: ops.acosh(x + 1), 3),
    "cast": (lambda x: ops.cast(x, dtype="f64"), 3),
    "movement": (
        lambda x: ops.gather(
            ops.pad(ops.concatenate([ops.transpose(x), ops.reverse(x)]), padding=[(1, 0), (0, 1)]),
            np.array([1, 1, 5]),
        ),
        (3, 3),
    ),
}
UNARY = """absolute acos asin asinh atan atanh cos cosh elu erf exp expm1 gelu
hard_sigmoid hard_swish
log log1p log_softmax mish negate reciprocal reduce_max reduce_mean reduce_min reduce_product
reduce_sum relu rsqrt sigmoid silu sin sinh softmax softplus sqrt tan tanh""".split()
BINARY = "add subtract multiply divide maximum minimum power leaky_relu remainder".split()
CASES = (
    SHAPED
    | {n: (getattr(ops, n), (2, 3)) for n in UNARY}
    | {n: (getattr(ops, n), (2, 3), 3) for n in BINARY}
)
SIGNED = {"absolute", "elu", "gelu", "hard_swish", "leaky_relu", "mish", "relu", "silu", "softplus"}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(rng, name):
    function, *shapes = CASES[name]
    arguments = [
        rng.uniform(-2, 2, s) if name in SIGNED else rng.uniform(0.1, 0.9, s) for s in shapes
    ]
    with jax.enable_x64(True):
        check_grads(function, list(map(jnp.asarray, arguments)), order=1, eps=1e-6)


def test_quantization_passes_the_gradient_straight_through():
    def round_trip(x):
        quantized = ops.quantize(x, 0.5, 3, dtype="f32", codes="int8")
        return (ops.dequantize(quantized, 0.5, 3) * np.float32([2, 3, 4])).sum()

    value, gradient = jax.value_and_grad(round_trip)(np.float32([0.3, -1.1, 99]))
    assert (value, gradient.tolist()) == (2 * 0.5 - 3 * 1 + 4 * 62, [2, 3, 0])


@pytest.mark.parametrize("size", [2, 12])
def test_the_first_of_equal_maxima_receives_the_gradient(size):
    x = np.zeros((1, size, size, 1), np.float32)
    x[0, 0, -1], x[0, 1, 0] = 1, 1
    gradient = jax.grad(lambda x: ops.max_pool(x).sum())(x)
    assert np.argwhere(gradient).tolist() == [[0, 0, size - 1, 0]]
