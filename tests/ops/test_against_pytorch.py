"""Float operators against PyTorch in float64, on both sides of 4096 elements."""

import jax
import numpy as np
import pytest

from jaxref import ops

NCX = {"data_format": "NCX"}
# The jaxref function, PyTorch's as a function of torch.nn.functional, and further operand shapes.
CASES = {
    "max_pool": (
        lambda x: ops.max_pool(
            x,
            kernel=(3, 2),
            strides=2,
            padding=1,
            dilations=(1, 2),
            overhang="keep_if_inside",
            **NCX,
        ),
        lambda F, x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True),
    ),
    "wide max_pool": (
        lambda x: ops.max_pool(x, kernel=9, strides=1, padding=4, **NCX),
        lambda F, x: F.max_pool2d(x, 9, 1, 4),
    ),
    "avg_pool": (
        lambda x: ops.avg_pool(x, kernel=3, strides=2, padding=1, overhang="keep_if_inside", **NCX),
        lambda F, x: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
    ),
    "avg_pool with padding": (
        lambda x: ops.avg_pool(
            x, kernel=3, strides=2, padding=1, overhang="keep_if_inside", divisor="padded", **NCX
        ),
        lambda F, x: F.avg_pool2d(x, 3, 2, 1, True),
    ),
    "global pool": (lambda x: ops.avg_pool(x, **NCX), lambda F, x: F.adaptive_avg_pool2d(x, 1)),
    "batch_norm": (
        lambda x, g, b: ops.batch_norm(x, g, b, **NCX),
        lambda F, x, g, b: F.batch_norm(x, None, None, g, b, training=True),
        4,
        4,
    ),
    "inference batch_norm": (
        lambda x, m, v: ops.batch_norm(x, mean=m, variance=v * v, **NCX),
        lambda F, x, m, v: F.batch_norm(x, m, v * v),
        4,
        4,
    ),
    "layer_norm": (
        lambda x, g, b: ops.layer_norm(x, g, b),
        lambda F, x, g, b: F.layer_norm(x, [6], g, b),
        6,
        6,
    ),
    "group_norm": (
        lambda x, g, b: ops.group_norm(x, g, b, groups=2, **NCX),
        lambda F, x, g, b: F.group_norm(x, 2, g, b),
        4,
        4,
    ),
    "channels-last group_norm": (
        lambda x, g: ops.group_norm(x, g, groups=3),
        lambda F, x, g: F.group_norm(x.permute(0, 3, 1, 2), 3, g).permute(0, 2, 3, 1),
        6,
    ),
    "rms_norm": (ops.rms_norm, lambda F, x, g: F.rms_norm(x, [6], g, 1e-5), 6),
    "softmax": (lambda x: ops.softmax(x, axis=2), lambda F, x: F.softmax(x, 2)),
    "log_softmax": (ops.log_softmax, lambda F, x: F.log_softmax(x, -1)),
    "fully_connected": (
        lambda x, w, b: ops.fully_connected(x, w, b, weights_format="OI"),
        lambda F, x, w, b: F.linear(x, w, b),
        (3, 6),
        3,
    ),
    "resize": (
        lambda x: ops.resize(x, sizes=(9, 13), axes=(2, 3)),
        lambda F, x: F.interpolate(x, (9, 13), mode="bilinear"),
    ),
    "tanh gelu": (lambda x: ops.gelu(x, form="tanh"), lambda F, x: F.gelu(x, approximate="tanh")),
    "hard_swish": (ops.hard_swish, lambda F, x: F.hardswish(x)),
    "hard_sigmoid": (ops.hard_sigmoid, lambda F, x: F.hardsigmoid(x)),
    "reduce_mean": (lambda x: ops.reduce_mean(x, axis=(0, 2)), lambda F, x: x.mean((0, 2))),
    "reduce_min": (lambda x: ops.reduce_min(x, axis=2), lambda F, x: x.amin(2)),
    "reduce_product": (lambda x: ops.reduce_product(x, axis=-1), lambda F, x: x.prod(-1)),
} | {
    name: (getattr(ops, name), lambda F, x, name=name: getattr(F, name)(x))
    for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "sigmoid", "tanh")
}


@pytest.mark.parametrize("rows", [4, 200])
@pytest.mark.parametrize("name", CASES)
def test_values_agree_under_jit_and_vmap(peer, rng, name, rows):
    torch, (jaxref_function, torch_function, *shapes) = peer("torch"), CASES[name]
    x, *rest = (
        2 * rng.standard_normal(shape, np.float32) for shape in ((2, 2, 4, rows, 6), *shapes)
    )
    batch = jax.jit(jax.vmap(lambda x: jaxref_function(x, *rest)))(x)
    expected = torch_function(
        torch.nn.functional, *(torch.tensor(each).double() for each in (x[1], *rest))
    )
    np.testing.assert_allclose(batch[1], expected, rtol=1e-5, atol=5e-6)
