"""Real GPU kernels, each beside its reference in ``jaxref.ops``.

A case is named ``FAMILY/TYPE/SIZE/DATA``. Its inputs are seeded by that name, so a recording holds
only the outputs.
"""

import functools
import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import jaxref
from jaxref import ops
from jaxref.tensors import as_dtype

FLOATS = ("f32", "f16", "bf16")
CONV_LAYOUT = {"data_format": "NCX", "weights_format": "OIX", "padding": 1}


@dataclass(frozen=True)
class Case:
    family: str
    dtype: str
    size: int
    data: str
    reference: Callable
    kernel: Callable
    shapes: tuple
    weight_scale: float = 1.0
    """The factor of the second input."""

    @property
    def name(self):
        return f"{self.family}/{self.dtype}/{self.size}/{self.data}"

    @property
    def uses_tf32(self):
        return "tf32" in self.family

    @property
    def is_backward(self):
        """Whether the last input is the gradient of the output."""
        return "backward" in self.family

    def generate_inputs(self):
        rng = np.random.default_rng(list(self.name.encode()))
        sample_values = {
            "normal": rng.standard_normal,
            "uniform": rng.random,
            "heavy_tail": lambda shape: np.clip(rng.standard_t(3, shape), -100, 100),
        }[self.data]
        values = [sample_values(shape).astype(np.float32) for shape in self.shapes]
        values[1:2] = [x * np.float32(self.weight_scale) for x in values[1:2]]
        return [x.astype(as_dtype(self.dtype)) for x in values]

    def run_kernel(self, tensors):
        """Return the kernel's outputs for PyTorch tensors."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.uses_tf32
        if not self.is_backward:
            return [self.kernel(*tensors)]
        leaves = [x.clone().requires_grad_() for x in tensors[:-1]]
        return list(torch.autograd.grad(self.kernel(*leaves), leaves, tensors[-1]))

    def trace_model(self):
        return _trace_model(self.reference, self.shapes, self.dtype, self.is_backward)


@functools.lru_cache(maxsize=4)
def _trace_model(reference, shapes, dtype, is_backward):
    examples = [np.zeros(shape, as_dtype(dtype)) for shape in shapes[: len(shapes) - is_backward]]
    model = jaxref.trace(lambda *operands: reference(*operands), *examples)
    return model.vjp() if is_backward else model


def to_torch(array, device):
    return torch.from_numpy(array.astype(np.float32)).to(device, getattr(torch, array.dtype.name))


def compute_checksum(arrays):
    return functools.reduce(lambda value, x: zlib.crc32(x.tobytes(), value), arrays, 0)


def call_triton(name, *tensors, **options):
    from benchmarks.gpu import triton_kernels

    return getattr(triton_kernels, name)(*tensors, **options)


def multiply_fp8(a, b, use_fast_accum):
    scale = torch.tensor(1.0, device=a.device)
    return torch._scaled_mm(
        a, b.t(), scale, scale, out_dtype=torch.float32, use_fast_accum=use_fast_accum
    )


def generate_matmuls():
    same_type = partial(ops.matmul, transpose_b=True)
    to_float32 = partial(ops.matmul, transpose_b=True, dtype="f32")
    triton = partial(call_triton, "run_matmul")
    families = [
        ("cublas", FLOATS, same_type, F.linear),
        ("cublas_tf32", ["f32"], same_type, F.linear),
        ("triton_tf32", ["f32"], same_type, triton),
        (
            "cublas_to_f32",
            FLOATS[1:],
            to_float32,
            lambda a, b: torch.mm(a, b.t(), out_dtype=torch.float32),
        ),
        ("triton_to_f32", FLOATS[1:], to_float32, triton),
        ("cublas_fp8", ["e4m3"], to_float32, partial(multiply_fp8, use_fast_accum=False)),
        ("triton_fp8", ["e4m3", "e5m2"], to_float32, partial(triton, promotion_interval=64)),
        ("cublas_unpromoted", ["e4m3"], to_float32, partial(multiply_fp8, use_fast_accum=True)),
        ("triton_unpromoted", ["e4m3"], to_float32, triton),
    ]
    for family, dtypes, reference, kernel in families:
        for dtype, k, data in itertools.product(
            dtypes, (64, 1024, 16384), ("normal", "uniform", "heavy_tail")
        ):
            yield Case(family, dtype, k, data, reference, kernel, ((32, k), (48, k)), 0.25)


def generate_convolutions():
    dense, run_conv2d = partial(ops.conv, **CONV_LAYOUT), partial(F.conv2d, padding=1)
    grouped = partial(ops.conv, groups=24, **CONV_LAYOUT)

    def convolve_channels_last(x, w, bias):
        return run_conv2d(x.to(memory_format=torch.channels_last), w, bias)

    def get_shapes(channels, outputs=16, groups=1):
        return (2, channels, 12, 12), (outputs, channels // groups, 3, 3), (outputs,)

    families = [
        *(("cudnn_nchw", dense, run_conv2d, get_shapes(channels)) for channels in (24, 256)),
        *(("cudnn_nhwc", dense, convolve_channels_last, get_shapes(c)) for c in (24, 256)),
        ("cudnn_backward", dense, run_conv2d, (*get_shapes(24), (2, 16, 12, 12))),
        ("depthwise", grouped, partial(run_conv2d, groups=24), get_shapes(24, 24, 24)),
    ]
    modes = [*(("", dtype) for dtype in FLOATS), ("_tf32", "f32")]
    for (family, *functions, shapes), (suffix, dtype), data in itertools.product(
        families, modes, ("normal", "uniform")
    ):
        channels = shapes[0][1]
        yield Case(family + suffix, dtype, channels, data, *functions, shapes, channels**-0.5)


def run_attention(backend, is_causal, q, k, v):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def generate_attentions():
    short, long = (1, 2, 80, 64), (1, 1, 4096, 64)
    causal = partial(ops.attention, causal=True)
    modes = [
        ("causal", causal, (short,) * 3),
        ("long", ops.attention, ((1, 1, 24, 64), long, long)),
        ("backward", causal, (short,) * 4),
    ]
    backends = [
        ("flash", SDPBackend.FLASH_ATTENTION, FLOATS[1:]),
        ("efficient", SDPBackend.EFFICIENT_ATTENTION, FLOATS),
        ("cudnn", SDPBackend.CUDNN_ATTENTION, FLOATS[1:]),
    ]
    for (mode, reference, shapes), (label, backend, dtypes) in itertools.product(modes, backends):
        kernel = partial(run_attention, backend, reference is causal)
        for dtype, data in itertools.product(dtypes, ("normal", "uniform")):
            family = f"{label}_attention_{mode}"
            yield Case(family, dtype, shapes[1][2], data, reference, kernel, shapes)


def generate_row_operators(length=1000):
    x, row, image = (6, length), (length,), (2, 8, 13, 11)
    families = [
        ("layer_norm", ops.layer_norm, lambda x, *p: F.layer_norm(x, row, *p), (x, row, row)),
        ("rms_norm", ops.rms_norm, lambda x, gamma: F.rms_norm(x, row, gamma, 1e-5), (x, row)),
        ("softmax", ops.softmax, lambda x: x.softmax(-1), (x,)),
    ]
    families += [(f"{name}_backward", *pair, (*shapes, x)) for name, *pair, shapes in families]
    families += [
        ("log_softmax", ops.log_softmax, lambda x: x.log_softmax(-1), (x,)),
        ("triton_softmax", ops.softmax, partial(call_triton, "run_softmax"), (x,)),
        ("gelu", ops.gelu, F.gelu, (x,)),
        ("silu", ops.silu, F.silu, (x,)),
        ("mean", partial(ops.reduce_mean, axis=1), lambda x: x.mean(1), ((64, length),)),
        ("cumsum", ops.cumulative_sum, lambda x: x.cumsum(-1), (x,)),
        (
            "group_norm",
            partial(ops.group_norm, groups=4, data_format="NCX"),
            lambda x, *p: F.group_norm(x, 4, *p),
            (image, (8,), (8,)),
        ),
        (
            "avg_pool",
            partial(ops.avg_pool, kernel=3, strides=2, data_format="NCX"),
            partial(F.avg_pool2d, kernel_size=3, stride=2),
            (image,),
        ),
    ]
    for (family, *functions, shapes), dtype, data in itertools.product(
        families, FLOATS, ("uniform", "heavy_tail")
    ):
        yield Case(family, dtype, shapes[0][-1], data, *functions, shapes)


@functools.cache
def get_cases():
    """Return every case by name."""
    generators = (
        generate_matmuls,
        generate_convolutions,
        generate_attentions,
        generate_row_operators,
    )
    return {case.name: case for generate in generators for case in generate()}
