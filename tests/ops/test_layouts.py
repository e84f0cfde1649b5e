"""Blocked layouts, data formats, and conversions of weights, against NumPy and PyTorch."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops, viz
from jaxref.tensors import TensorSpec, write_raw

torch = pytest.importorskip("torch")
F = torch.nn.functional

CONVERTERS = pytest.mark.parametrize(
    "convert_layout", [jaxref.convert_layout, ops.convert_layout], ids=["jaxref", "ops"]
)


def draw_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def block_channels(x, block_size):
    """Return NCHW data in the layout nChw{block_size}c, element by element."""
    n, c, h, w = x.shape
    blocked = np.zeros((n, -(-c // block_size), h, w, block_size), x.dtype)
    for channel in range(c):
        blocked[:, channel // block_size, :, :, channel % block_size] = x[:, channel]
    return blocked


@CONVERTERS
def test_blocked_layouts_convert_eagerly_under_jit_and_under_trace(rng, convert_layout):
    x = draw_normal(rng, 2, 11, 3, 2)
    source = block_channels(x, 8)
    source[:, 1, :, :, 3:] = np.nan

    def reblock(x):
        return convert_layout(x, "nChw8c", "nCx4c", extents={"C": 11})

    traced = jaxref.trace(reblock, source).run(source)["output"]
    for actual in (reblock(source), jax.jit(reblock)(source), traced):
        np.testing.assert_array_equal(actual, block_channels(x, 4), strict=True)
    assert convert_layout(source, "nChw8c", "NHWC").shape == (2, 3, 2, 16)


@CONVERTERS
def test_blocking_and_unblocking_are_adjoint(rng, convert_layout):
    x, dy = draw_normal(rng, 2, 11, 3, 2), draw_normal(rng, 2, 16, 3, 2)
    blocked_dy = block_channels(dy, 8)

    def block(x):
        return convert_layout(x, "NCHW", "nChw8c")

    def unblock(x):
        return convert_layout(x, "nChw8c", "NCHW", extents={"C": 11})

    for function, primal, cotangent, expected in [
        (block, x, blocked_dy, dy[:, :11]),
        (unblock, blocked_dy, x, block_channels(x, 8)),
    ]:
        np.testing.assert_array_equal(jax.vjp(function, primal)[1](cotangent)[0], expected)
        [actual] = jaxref.trace(function, primal).vjp().run([primal, cotangent]).values()
        np.testing.assert_array_equal(actual, expected)


@CONVERTERS
@pytest.mark.parametrize(
    ("source", "target", "extents", "message"),
    [
        ("nChw16c", "NCHW", None, r"shape \[1, 2, 3, 3, 16\] in layout nChw16c"),
        ("nChw8c", "NCHW", {"C": 8}, r"NCHW \[1, 8, 3, 3\] has shape \[1, 1, 3, 3, 8\]"),
        ("nChw8c", "NCHW", {"C": 17}, r"has shape \[1, 3, 3, 3, 8\]"),
        ("nChw8c", "NCHW", {"O": 9}, "must map letters of NCHW"),
        ("nChw8c", "NCHW", (1, 9, 3, 3), "must map letters of NCHW"),
        ("nCw8c", "NCW", None, "nCw8c has 4 axes"),
        ("nchw8c", "NCHW", None, "a block for each capital letter"),
        ("NCDHW", "NCX8x", None, "a block for each capital letter"),
        ("NCDHW", "nCdhw0c", None, "not a format tag"),
        ("nChw8c", "OIhw8i8o", None, "different axes"),
    ],
)
def test_inconsistent_blocked_layout_is_rejected(convert_layout, source, target, extents, message):
    with pytest.raises(JaxrefError, match=message):
        convert_layout(np.zeros((1, 2, 3, 3, 8), "f4"), source, target, extents=extents)


@pytest.mark.parametrize("data_format", ["NCX", "NXC", "CWNH"])
def test_resize_and_fft2_take_spatial_axes_from_data_format(rng, data_format):
    x = draw_normal(rng, 2, 3, 10, 6)
    stored = jaxref.convert_layout(x, "NCX", data_format)
    resized = ops.resize(
        stored, sizes=(4, 9), antialias=True, exclude_outside=True, data_format=data_format
    )
    for actual, expected in [
        (resized, F.interpolate(torch.tensor(x), (4, 9), mode="bilinear", antialias=True)),
        (ops.fft2(stored, data_format=data_format), np.fft.rfft2(x).real),
    ]:
        actual = jaxref.convert_layout(np.asarray(actual), data_format, "NCX")
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.resize(x, sizes=(2,), axes=(1,), data_format="NXC"), "only one of"),
        (lambda x: ops.resize(x, sizes=(2, 2), data_format="NXC"), "each of the axes"),
        (lambda x: ops.fft2(x, data_format="NXC"), "1 spatial axes"),
        (lambda x: ops.group_norm(x, groups=2, data_format="CHW"), "CHW has no axis N"),
        (
            lambda x: ops.convert_dense_weights(x[0], shape=(1, 2, 2), source="NCX", target="NXC"),
            "4 elements, but the weights have 3 inputs",
        ),
        (
            lambda x: ops.fold_batch_norm(x, None, None, None, x[:, 0, 0], x[:, 0, 0]),
            r"mean has shape \[4\], for 3 output channels",
        ),
        (lambda x: ops.fold_batch_norm(x.astype("int8"), *[x[0, 0]] * 5), "int8"),
    ],
)
def test_arguments_that_contradict_the_layout_are_rejected(function, message):
    with pytest.raises(JaxrefError, match=message):
        function(np.zeros((4, 3, 3), "f4"))


def test_dense_weights_convert_across_a_flatten_and_back(rng):
    x, layer = torch.tensor(draw_normal(rng, 2, 3, 4, 5)), torch.nn.Linear(60, 7)
    w = ops.convert_dense_weights(
        layer.weight, shape=x.shape, source="NCX", target="NXC", weights_format="OI"
    )
    actual = ops.fully_connected(x.movedim(1, -1).flatten(1), w, layer.bias, weights_format="OI")
    np.testing.assert_allclose(actual, layer(x.flatten(1)).detach(), atol=1e-5)
    restored = ops.convert_dense_weights(w.T, shape=(2, 4, 5, 3), source="NXC", target="NCX")
    np.testing.assert_array_equal(restored.T, layer.weight.detach())


@pytest.mark.parametrize(
    ("make_layer", "shape", "attributes"),
    [
        (lambda: torch.nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), {"weights_format": "OIX"}),
        (lambda: torch.nn.Linear(6, 6, bias=False), (2, 6), {"weights_format": "OI"}),
        (
            lambda: torch.nn.ConvTranspose1d(4, 6, 3, groups=2),
            (2, 4, 5),
            {"weights_format": "IOX", "transposed_groups": 2},
        ),
    ],
)
def test_folded_layer_equals_the_layer_and_its_batch_norm(rng, make_layer, shape, attributes):
    x, layer = torch.tensor(draw_normal(rng, *shape)), make_layer()
    gamma, beta, mean, root = torch.tensor(draw_normal(rng, 4, 6))
    expected = F.batch_norm(layer(x), mean, root**2, gamma, beta, eps=0.1)
    folded = ops.fold_batch_norm(
        layer.weight, layer.bias, gamma, beta, mean, root**2, epsilon=0.1, **attributes
    )
    layer.weight, layer.bias = (torch.nn.Parameter(torch.tensor(np.asarray(p))) for p in folded)
    np.testing.assert_allclose(layer(x).detach(), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strided_torch_tensor_that_requires_grad_works_as_an_array(tmp_path, dtype):
    values = np.arange(12, dtype="f4").reshape(3, 4)
    x = torch.tensor(values.T.copy(), dtype=getattr(torch, dtype), requires_grad=True).T
    for actual, expected in [
        (jaxref.convert_layout(x, "NC", "nC2c"), values.reshape(3, 2, 2)),
        (ops.convert_layout(x, "NC", "CN"), values.T),
        (ops.concatenate([x, x]), np.concatenate([values, values])),
        (ops.fully_connected(x, x, weights_format="OI"), values @ values.T),
    ]:
        np.testing.assert_array_equal(actual, expected.astype(dtype), strict=True)
    assert jaxref.compare(x, values.astype(dtype)).passed
    write_raw(tmp_path / "x.bin", TensorSpec("x", (3, 4), dtype), {"x": x})
    assert (tmp_path / "x.bin").read_bytes() == values.astype(dtype).tobytes()
    assert viz.curves(x[0], {"y": x[1]}).axes[0].lines[0].get_ydata().tolist() == [4, 5, 6, 7]
    assert "11" in [text.get_text() for text in viz.tensor(x).axes[0].texts]
    assert not viz.pair(x + 1, x, bound=x + 1).detail.failing.any()
    for draw_gradient in (viz.sensitivity, viz.receptive_field):
        texts = [text.get_text() for text in draw_gradient(ops.negate, x, (0, 0)).axes[0].texts]
        assert texts.count("0") == 11
