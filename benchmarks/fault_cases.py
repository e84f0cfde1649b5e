"""Devices with one known fault each, written in plain NumPy and PyTorch.

Each case takes a random generator and a size, and returns the jaxref reference function, its
inputs, and the faulty device's output.
"""

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import tensor_core_model
from jaxref import ops

CASES = []
NCX = {"data_format": "NCX"}
OIX = {"weights_format": "OIX", **NCX}


def register_case(cause):
    return lambda function: CASES.append((cause, function)) or function


def generate_normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def generate_integers(rng, *shape, dtype=np.int8):
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(info.min, info.max, shape, endpoint=True).astype(dtype)


def run_torch(function, *arrays, **settings):
    """Run a PyTorch function. Integers are converted to float64, in which their sums are exact."""
    is_integer = arrays[0].dtype.kind in "iu"
    result = function(
        *(torch.tensor(x.astype(np.float64) if is_integer else x) for x in arrays), **settings
    )
    return result.numpy().astype(np.int32 if is_integer else np.float32)


def saturate_int8(values):
    return np.clip(values, -128, 127).astype(np.int8)


def round_half_away(values):
    return np.sign(values) * np.floor(np.abs(values) + 0.5)


def make_quantize_case(rng, n, round_values, zero_point=0):
    x = (rng.integers(-100, 100, (n, n)) / 8).astype(np.float32)
    return (
        lambda x: ops.quantize(x, 0.5, zero_point, dtype="int8"),
        [x],
        saturate_int8(round_values(x / 0.5)),
    )


register_case("ties_away")(lambda rng, n: make_quantize_case(rng, n, round_half_away))
register_case("ties_up")(lambda rng, n: make_quantize_case(rng, n, lambda v: np.floor(v + 0.5)))
register_case("truncation")(lambda rng, n: make_quantize_case(rng, n, np.trunc))
register_case("round_down")(lambda rng, n: make_quantize_case(rng, n, np.floor))
register_case("zero_point_side")(
    lambda rng, n: make_quantize_case(rng, n, lambda v: np.round(v + 3), zero_point=3)
)


@register_case("gradient_mask_side")
def mask_gradient_as_pytorch(rng, n):
    x, dy = generate_normal(rng, n, 4 * n) * 4, generate_normal(rng, n, 4 * n)
    leaf = torch.tensor(x, requires_grad=True)
    torch.fake_quantize_per_tensor_affine(leaf, 1.0, 0, -8, 7).backward(torch.tensor(dy))
    arguments = {"scale": 1.0, "dtype": "f32", "codes": "int4"}
    return lambda x, dy: ops.vjp("quantize", "x", dy, x=x, **arguments), [x, dy], leaf.grad.numpy()


def rescale_like_gemmlowp(x, multiplier, shift):
    high = (x.astype(np.int64) * multiplier + (1 << 30)) >> 31
    return round_half_away(high / 2 ** (shift - 31))


def make_rescale_case(rng, n, declared_rounding, device, multiplier=1583594044):
    x = rng.integers(-500, 500, (n, n, 4)).astype(np.int32)
    reference = lambda x: ops.rescale(x, multiplier, 33, dtype="int8", rounding=declared_rounding)
    return reference, [x], saturate_int8(device(x.astype(np.int64), multiplier))


register_case("double_rounding")(
    lambda rng, n: make_rescale_case(rng, n, "single", lambda x, m: rescale_like_gemmlowp(x, m, 33))
)
register_case("single_rounding")(
    lambda rng, n: make_rescale_case(rng, n, "double", lambda x, m: (x * m + 2**32) >> 33)
)
register_case("ties_even")(
    lambda rng, n: make_rescale_case(rng, n, "single", lambda x, m: np.round(x / 8), 2**30)
)
register_case("early_saturation")(
    lambda rng, n: make_rescale_case(
        rng, n, "single", lambda x, m: (np.clip(x, -128, 127) * m + 2**32) >> 33
    )
)


@register_case("float_rescale")
def rescale_in_float32(rng, n):
    # The scale is just below 0.5: float32 rounds it up to 0.5, which makes every odd x a tie.
    x, multiplier = rng.integers(-200, 200, (n, n)).astype(np.int32), 2**31 - 3
    device = np.round(x.astype(np.float32) * np.float32(multiplier / 2**32))
    return lambda x: ops.rescale(x, multiplier, 32, dtype="int8"), [x], saturate_int8(device)


@register_case("ties_away")
def round_ties_away_in_pool_only(rng, n):
    def model(x, w):
        mean = ops.avg_pool(x, kernel=2, rounding="half_even", **NCX)
        return ops.rescale(ops.conv(mean, w, **OIX), 1583594044, 39, dtype="int8")

    x, w = generate_integers(rng, 1, 4, 2 * n, 2 * n), generate_integers(rng, 8, 4, 1, 1)
    mean = round_half_away(x.reshape(1, 4, n, 2, n, 2).mean((3, 5))).astype(np.int8)
    return (
        model,
        [x, w],
        saturate_int8((run_torch(F.conv2d, mean, w).astype(np.int64) * 1583594044 + 2**38) >> 39),
    )


@register_case("zero_point_side")
def pool_without_removing_zero_point(rng, n):
    x = generate_integers(rng, 1, 4, 2 * n, 2 * n)
    device = round_half_away(x.reshape(1, 4, n, 2, n, 2).mean((3, 5)))
    return (
        lambda x: ops.avg_pool(x, -60, kernel=2, rounding="half_away", **NCX),
        [x],
        saturate_int8(device),
    )


def truncate_to_bfloat16(x):
    return (x.view(np.uint32) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)


@register_case("float_truncation")
def truncate_cast_result(rng, n):
    x = generate_normal(rng, n, n)
    return lambda x: ops.cast(x, dtype="bf16"), [x], truncate_to_bfloat16(x)


@register_case("float_truncation")
def truncate_matmul_result(rng, n):
    a, b = (generate_normal(rng, n, n).astype(ml_dtypes.bfloat16) for _ in range(2))
    return (
        lambda a, b: ops.matmul(a, b),
        [a, b],
        truncate_to_bfloat16(a.astype(np.float32) @ b.astype(np.float32)),
    )


def multiply_with_pair_saturation(a, b):
    products = a.astype(np.int32)[:, :, None] * b
    return np.clip(products[:, ::2] + products[:, 1::2], -(2**15), 2**15 - 1).sum(1, np.int32)


@register_case("pair_saturation")
def saturate_matmul_pairs(rng, n):
    a, b = generate_integers(rng, n, 4 * n, dtype=np.uint8), generate_integers(rng, 4 * n, n)
    return lambda a, b: ops.matmul(a, b), [a, b], multiply_with_pair_saturation(a, b)


@register_case("pair_saturation")
def saturate_fused_matmul_pairs(rng, n):
    a, b = generate_integers(rng, n, 4 * n, dtype=np.uint8), generate_integers(rng, 4 * n, n)
    sums = multiply_with_pair_saturation(a, b) - 7 * b.sum(0, np.int32)
    model = lambda a, b: ops.matmul(ops.dequantize(a, 0.03, 7), ops.dequantize(b, 0.011))
    return model, [a, b], sums.astype(np.float32) * np.float32(0.03 * 0.011)


@register_case("early_saturation")
def saturate_before_quantize(rng, n):
    x = generate_normal(rng, n, n) * 200
    return (
        lambda x: ops.quantize(x, 4.0, dtype="int8"),
        [x],
        saturate_int8(np.round(np.clip(x, -128, 127) / 4)),
    )


def make_integer_conv_case(rng, n, device):
    x, w = generate_integers(rng, 1, 3, n, n), generate_integers(rng, 4, 3, 3, 3)
    return (
        lambda x, w: ops.conv(x, w, None, -20, padding=1, **OIX),
        [x, w],
        device(x.astype(np.int32), w),
    )


_PADDING = [(0, 0), (0, 0), (1, 1), (1, 1)]
register_case("pad_with_zero")(
    lambda rng, n: make_integer_conv_case(
        rng, n, lambda x, w: run_torch(F.conv2d, np.pad(x, _PADDING) + 20, w)
    )
)
register_case("zero_point_wraps")(
    lambda rng, n: make_integer_conv_case(
        rng, n, lambda x, w: run_torch(F.conv2d, (x + 20).astype(np.int8), w, padding=1)
    )
)
register_case("zero_point_ignored")(
    lambda rng, n: make_integer_conv_case(rng, n, lambda x, w: run_torch(F.conv2d, x, w, padding=1))
)


def make_float_conv_case(rng, n, device):
    x, w = generate_normal(rng, 1, 3, n, n), generate_normal(rng, 5, 3, 2, 2)
    return (
        lambda x, w: ops.conv(x, w, padding="SAME", **OIX),
        [x, w],
        np.ascontiguousarray(device(x, w)),
    )


def convolve_same_padding(x, w, padding=(0, 1)):
    return run_torch(F.conv2d, np.pad(x, [(0, 0), (0, 0), padding, padding]), w.copy())


def reinterpret_channels_last(x):
    return x.transpose(0, 2, 3, 1).reshape(x.shape)


def round_to_tf32(x):
    return ((x.view(np.uint32) + 0xFFF + (x.view(np.uint32) >> 13 & 1)) >> 13 << 13).view(
        np.float32
    )


register_case("padding_swapped")(
    lambda rng, n: make_float_conv_case(rng, n, lambda x, w: convolve_same_padding(x, w, (1, 0)))
)
register_case("input_layout")(
    lambda rng, n: make_float_conv_case(
        rng, n, lambda x, w: convolve_same_padding(reinterpret_channels_last(x), w)
    )
)
register_case("input_layout")(
    lambda rng, n: make_float_conv_case(
        rng, n, lambda x, w: convolve_same_padding(x.reshape(1, n, n, 3).transpose(0, 3, 1, 2), w)
    )
)
register_case("output_layout")(
    lambda rng, n: make_float_conv_case(
        rng, n, lambda x, w: reinterpret_channels_last(convolve_same_padding(x, w))
    )
)
register_case("weights_layout")(
    lambda rng, n: make_float_conv_case(
        rng, n, lambda x, w: convolve_same_padding(x, w.reshape(2, 2, 3, 5).transpose(3, 2, 0, 1))
    )
)
register_case("kernel_flipped")(
    lambda rng, n: make_float_conv_case(
        rng, n, lambda x, w: convolve_same_padding(x, w[..., ::-1, ::-1])
    )
)
register_case("narrow_operands")(
    lambda rng, n: make_float_conv_case(
        rng, n, lambda x, w: convolve_same_padding(round_to_tf32(x), round_to_tf32(w))
    )
)


@register_case("tensor_core")
def accumulate_fp8_without_promotion(rng, n):
    a, b = (rng.random(s).astype(ml_dtypes.float8_e4m3fn) for s in [(n, 2048), (2048, 5)])
    actual = tensor_core_model.multiply_matrices(a, b, "h100")
    return lambda a, b: ops.matmul(a, b, dtype="f32"), [a, b], actual


@register_case("weights_transposed")
def read_matrix_as_column_major(rng, n):
    a, b = generate_normal(rng, 3, n), generate_normal(rng, n, 5)
    return lambda a, b: ops.matmul(a, b), [a, b], a @ b.reshape(5, n).T


@register_case("average_divisor")
def count_padding_in_average(rng, n):
    x = generate_normal(rng, 1, 2, n, n)
    reference = lambda x: ops.avg_pool(x, kernel=3, strides=1, padding=1, **NCX)
    return reference, [x], run_torch(F.avg_pool2d, x, kernel_size=3, stride=1, padding=1)


@register_case("max_pool_pads_zero")
def pad_max_pool_with_zero(rng, n):
    x = generate_normal(rng, 1, 2, n, n) - 1
    reference = lambda x: ops.max_pool(x, kernel=3, strides=1, padding=1, **NCX)
    return reference, [x], run_torch(F.max_pool2d, np.pad(x, _PADDING), kernel_size=3, stride=1)


@register_case("groups_interleaved")
def interleave_conv_transpose_groups(rng, n):
    x, w = generate_normal(rng, 1, 4, n, n), generate_normal(rng, 4, 3, 2, 2)
    y = run_torch(F.conv_transpose2d, x, w, groups=2, stride=2)
    reference = lambda x, w: ops.conv_transpose(
        x, w, strides=2, groups=2, weights_format="IOX", **NCX
    )
    return reference, [x, w], y[:, [0, 3, 1, 4, 2, 5]]


def make_dequantize_case(rng, n, device):
    q, scale = generate_integers(rng, n, n), rng.uniform(0.1, 1, n).astype(np.float32)
    return lambda q: ops.dequantize(q, scale, axis=0), [q], device(q, scale)


register_case("scale_axis")(lambda rng, n: make_dequantize_case(rng, n, lambda q, scale: q * scale))
register_case("first_scale_only")(
    lambda rng, n: make_dequantize_case(rng, n, lambda q, scale: q * scale[0])
)


@register_case("scales_tiled")
def tile_group_scales(rng, n):
    q, scale = generate_integers(rng, n, 8), rng.uniform(0.1, 1, (n, 4)).astype(np.float32)
    return lambda q: ops.dequantize(q, scale, axis=1, group=2), [q], q * np.tile(scale, 2)


@register_case("nibbles_swapped")
def swap_weight_nibbles(rng, n):
    q = generate_integers(rng, n, 8, dtype=ml_dtypes.int4)
    swapped = q.astype(np.float32).reshape(-1, 2)[:, ::-1].reshape(q.shape)
    return lambda q: ops.dequantize(q, 0.25), [q], swapped / 4


def make_resize_case(rng, n, method, **settings):
    x, size = generate_normal(rng, 1, 2, n, n), (2 * n + 1, 2 * n + 1)
    reference = lambda x: ops.resize(x, sizes=size, axes=(2, 3), method=method)
    return reference, [x], run_torch(F.interpolate, x, size=size, **settings)


register_case("resize_coordinates")(
    lambda rng, n: make_resize_case(rng, n, "linear", mode="bilinear", align_corners=True)
)
register_case("nearest_neighbour")(
    lambda rng, n: make_resize_case(rng, n, "nearest", mode="nearest")
)


def make_layer_norm_case(rng, n, compute_deviation):
    x = generate_normal(rng, n, 4 * n) * np.float32(0.1)
    return (
        lambda x: ops.layer_norm(x),
        [x],
        (x - x.mean(1, keepdims=True)) / compute_deviation(x)[:, None],
    )


register_case("epsilon_lost")(lambda rng, n: make_layer_norm_case(rng, n, lambda x: x.std(1)))
register_case("other_epsilon")(
    lambda rng, n: make_layer_norm_case(rng, n, lambda x: np.sqrt(x.var(1) + 1e-6))
)
register_case("epsilon_outside_root")(
    lambda rng, n: make_layer_norm_case(rng, n, lambda x: x.std(1) + 1e-5)
)
register_case("unbiased_variance")(
    lambda rng, n: make_layer_norm_case(rng, n, lambda x: np.sqrt(x.var(1, ddof=1) + 1e-5))
)


def make_gelu_case(rng, n, form, approximate):
    x = generate_normal(rng, n, n) * 2
    return lambda x: ops.gelu(x, form=form), [x], run_torch(F.gelu, x, approximate=approximate)


register_case("gelu_by_tanh")(lambda rng, n: make_gelu_case(rng, n, "erf", "tanh"))
register_case("gelu_by_erf")(lambda rng, n: make_gelu_case(rng, n, "tanh", "none"))


@register_case("subnormals_flushed")
def flush_subnormal_products(rng, n):
    a, b = (
        generate_normal(rng, n, n) * np.float32(1e-19),
        generate_normal(rng, n, n) * np.float32(1e-19),
    )
    return lambda a, b: ops.multiply(a, b), [a, b], np.where(np.abs(a * b) < 2.0**-126, 0, a * b)


def make_attention_case(rng, n, diagonal):
    q, k, v = (generate_normal(rng, 2, length, 8) for length in (n, n + 3, n + 3))
    mask = torch.ones(n, n + 3, dtype=torch.bool).tril(diagonal)
    actual = run_torch(F.scaled_dot_product_attention, q, k, v, attn_mask=mask)
    return lambda q, k, v: ops.attention(q, k, v, causal=True), [q, k, v], actual


register_case("mask_off_by_one")(lambda rng, n: make_attention_case(rng, n, 1))
register_case("mask_alignment")(lambda rng, n: make_attention_case(rng, n, 3))


@register_case("log_sum_exp_base_two")
def store_base_two_log_sum_exp(rng, n):
    x = generate_normal(rng, n, n)
    return lambda x: ops.log_sum_exp(x), [x], np.log2(np.exp(x).sum(1))


def make_rope_case(rng, n, pairing, direction):
    """The device multiplies neighbouring features as complex numbers."""
    x = generate_normal(rng, 2, n, 8)
    angles = direction * np.arange(n)[:, None] / 10000 ** (np.arange(4) / 4)
    actual = (x.view(np.complex64) * np.exp(1j * angles).astype(np.complex64)).view(np.float32)
    return lambda x: ops.rope(x, pairing=pairing), [x], actual


register_case("rope_pairing")(lambda rng, n: make_rope_case(rng, n, "half", 1))
register_case("rope_direction")(lambda rng, n: make_rope_case(rng, n, "interleaved", -1))
