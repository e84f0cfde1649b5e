"""The conforming and faulty cases of the verdict benchmark. PyTorch computes every result."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from jaxref import ops

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
DISTRIBUTIONS = ("normal", "positive", "wide", "constant", "sorted")
LENGTHS = (1, 10, 100, 1000, 10_000, 100_000)


@dataclass(frozen=True)
class Case:
    """One check: ``reference`` is the jaxref function, and ``conforming`` its PyTorch equivalent.

    ``device`` is a faulty implementation, which is checked instead of ``conforming`` if it is set.
    """

    group: str
    name: str
    reference: Callable
    conforming: Callable
    shapes: tuple
    dtype: str = "f32"
    data: str = "normal"
    device: Callable | None = None
    scales: tuple = field(default=(1, 1, 1))
    seed: int = 0

    def generate_inputs(self):
        generator = np.random.default_rng(self.seed)
        return [
            torch.from_numpy(generate_values(generator, shape, self.data) * scale).to(
                TYPES[self.dtype]
            )
            for shape, scale in zip(self.shapes, self.scales, strict=False)
        ]


def generate_values(generator, shape, data):
    """Return values of magnitude about 1. The operators reduce over the last axis."""
    values = generator.standard_normal(shape)
    if data == "positive":
        return np.abs(values)
    if data == "wide":
        return values * 10 ** generator.uniform(-3, 1, shape)
    if data == "constant":
        return np.full(shape, generator.uniform(0.1, 1))
    return np.sort(values, -1) if data == "sorted" else values


def compute_attention(q, k, v):
    scores = ops.matmul(q, k, transpose_b=True) * (1 / math.sqrt(q.shape[-1]))
    return ops.matmul(ops.softmax(scores), v)


def get_operators(length):
    """Return (reference, peer, shapes, scales) by name, for sums of about ``length`` terms."""
    rows, weight_scale = (8 if length > 1000 else 32), 1 / math.sqrt(length)
    channels, kernel = (max(length // 9, 1), 3) if length > 1 else (1, 1)
    size = 4 if length > 1000 else 8
    norm = ((rows, length), (length,), (length,))
    return {
        "matmul": (
            lambda a, b: ops.matmul(a, b, transpose_b=True),
            lambda a, b: a @ b.T,
            ((rows, length), (16, length)),
            (1, weight_scale),
        ),
        "conv": (
            lambda x, w, b: ops.conv(x, w, b, padding="SAME", weights_format="OXI"),
            lambda x, w, b: F.conv2d(
                x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), b, padding="same"
            ).permute(0, 2, 3, 1),
            ((1, size, size, channels), (8, kernel, kernel, channels), (8,)),
            (1, weight_scale, 1),
        ),
        "layer norm": (
            lambda x, gamma, beta: ops.layer_norm(x, gamma, beta),
            lambda x, gamma, beta: F.layer_norm(x, x.shape[-1:], gamma, beta),
            norm,
            (1, 1, 1),
        ),
        "RMS norm": (
            lambda x, gamma: ops.rms_norm(x, gamma),
            lambda x, gamma: F.rms_norm(x, x.shape[-1:], gamma, eps=1e-5),
            norm[:2],
            (1, 1),
        ),
        "group norm": (
            lambda x, gamma, beta: ops.group_norm(x, gamma, beta, groups=4, data_format="NCX"),
            lambda x, gamma, beta: F.group_norm(x, 4, gamma, beta),
            ((2, 4, length), (4,), (4,)),
            (1, 1, 1),
        ),
        "attention": (
            compute_attention,
            lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None])[0],
            ((1, rows, 16), (1, length, 16), (1, length, 16)),
            (1, 1, 1),
        ),
    }


def generate_conforming_cases():
    for length, dtype in itertools.product(LENGTHS, TYPES):
        for name, (reference, peer, shapes, scales) in get_operators(length).items():
            for seed, data in enumerate(DISTRIBUTIONS):
                label = f"{name}, {length} terms"
                yield Case(
                    f"PyTorch {name}",
                    label,
                    reference,
                    peer,
                    shapes,
                    dtype,
                    data,
                    None,
                    scales,
                    seed,
                )


def round_fraction(x, bits):
    """Round float32 values to ``bits`` fraction bits."""
    dropped_bits = 23 - bits
    return ((x.view(torch.int32) + (1 << dropped_bits - 1)) >> dropped_bits << dropped_bits).view(
        torch.float32
    )


def truncate_to_dtype(x, dtype):
    """Round float32 values to ``dtype``, toward zero."""
    nearest = x.to(dtype)
    return torch.where(
        nearest.float().abs() > x.abs(),
        torch.nextafter(nearest, torch.zeros_like(nearest)),
        nearest,
    )


def perturb_one_element(y):
    y = y.contiguous().clone()
    y.view(-1)[y.numel() // 3] += 1e-3 * y.square().mean().sqrt()
    return y


def zero_last_term(x):
    x = x.clone()
    x[..., -1] = 0
    return x


def generate_generic_faults(name, peer, dtype):
    """Yield the faults that apply to any operator of ``get_operators``."""
    is_contraction = name in ("matmul", "conv", "attention")
    if dtype == "f32":
        yield "one element off by 0.1% of the RMS", lambda *xs: perturb_one_element(peer(*xs))
        for label, bits in (("TF32", 10), ("bf16", 7)) if is_contraction else ():
            yield (
                f"operands rounded to {label}",
                lambda a, b, *rest, bits=bits: peer(
                    round_fraction(a, bits), round_fraction(b, bits), *rest
                ),
            )
    else:
        yield (
            "16-bit result truncated",
            lambda *xs: truncate_to_dtype(peer(*(x.float() for x in xs)), TYPES[dtype]),
        )
    if name in ("matmul", "conv"):
        yield "one term of the sum dropped", lambda a, *rest: peer(zero_last_term(a), *rest)


def compute_layer_norm(x, gamma, beta, compute_deviation):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred / compute_deviation(centred.square().mean(-1, keepdim=True)) * gamma + beta).to(
        x.dtype
    )


def generate_operator_faults(size):
    """Yield (fault, reference, conforming peer, faulty peer, shapes, scales)."""
    image, ncx = (1, 4, size, size), {"data_format": "NCX"}
    norm = get_operators(size * 8)["layer norm"]
    for scale in (1, 0.01):
        yield (
            "epsilon lost",
            *norm[:2],
            lambda *xs: compute_layer_norm(*xs, torch.sqrt),
            norm[2],
            (scale, 1, 1),
        )
        yield (
            "epsilon outside the root",
            *norm[:2],
            lambda *xs: compute_layer_norm(*xs, lambda v: v.sqrt() + 1e-5),
            norm[2],
            (scale, 1, 1),
        )
    yield (
        "GELU by tanh",
        lambda x: ops.gelu(x),
        F.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
        (image,),
        (2,),
    )
    yield (
        "average over the wrong count",
        lambda x: ops.avg_pool(x, kernel=3, strides=1, padding=1, **ncx),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        (image,),
        (1,),
    )
    yield (
        "max pool padded with 0",
        lambda x: ops.max_pool(x, kernel=2, strides=1, padding=1, **ncx),
        lambda x: F.max_pool2d(x, 2, 1, 1),
        lambda x: F.max_pool2d(F.pad(x, [1] * 4), 2, 1),
        (image,),
        (1,),
    )
    conv = (
        lambda x, w: ops.conv(x, w, padding="SAME_UPPER", weights_format="OIX", **ncx),
        lambda x, w: F.conv2d(F.pad(x, [0, 1, 0, 1]), w),
    )
    shapes_and_scales = (image, (4, 4, 2, 2)), (1, 1)
    yield (
        "SAME padding swapped",
        *conv,
        lambda x, w: F.conv2d(F.pad(x, [1, 0, 1, 0]), w),
        *shapes_and_scales,
    )
    yield (
        "NXC read as NCX",
        *conv,
        lambda x, w: conv[1](x.permute(0, 2, 3, 1).reshape(x.shape), w),
        *shapes_and_scales,
    )
    yield (
        "groups interleaved",
        lambda x, w: ops.conv_transpose(x, w, groups=2, weights_format="IOX", **ncx),
        lambda x, w: F.conv_transpose2d(x, w, groups=2),
        lambda x, w: F.channel_shuffle(F.conv_transpose2d(x, w, groups=2), 2),
        *shapes_and_scales,
    )
    yield (
        "resize coordinates",
        lambda x: ops.resize(x, sizes=(2 * size, 2 * size), axes=(2, 3)),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        (image,),
        (1,),
    )


def flush_subnormals(x):
    return torch.where(x.abs() < torch.finfo(x.dtype).tiny, 0, x)


def generate_faulty_cases():
    for length, dtype in itertools.product((10, 100, 1000, 10_000), TYPES):
        for name, (reference, peer, shapes, scales) in get_operators(length).items():
            for (fault, device), data in itertools.product(
                generate_generic_faults(name, peer, dtype), DISTRIBUTIONS[:3]
            ):
                label = f"{name}, {length} terms"
                yield Case(
                    fault, label, reference, peer, shapes, dtype, data, device, scales, seed=7
                )
    for size, dtype in itertools.product((6, 12, 40), TYPES):
        for fault, reference, peer, device, shapes, scales in generate_operator_faults(size):
            for seed in (0, 1):
                yield Case(
                    fault,
                    f"size {size}",
                    reference,
                    peer,
                    shapes,
                    dtype,
                    "normal",
                    device,
                    scales,
                    seed,
                )
        operand_scale = math.sqrt(torch.finfo(TYPES[dtype]).tiny)
        yield Case(
            "subnormals flushed",
            f"size {size}",
            lambda a, b: ops.multiply(a, b),
            torch.mul,
            ((size, size),) * 2,
            dtype,
            device=lambda a, b: flush_subnormals(a * b),
            scales=(operand_scale, operand_scale),
        )
