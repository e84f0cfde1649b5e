"""Checks of jaxref itself on a GPU. Each raises ``AssertionError`` or returns what it measured."""

import itertools
from unittest import mock

import jax
import numpy as np
import torch

import jaxref
from benchmarks.gpu.cases import call_triton, to_torch
from jaxref import ops
from jaxref.ops.core.tensor_cores import find_tensor_cores
from jaxref.runtime.devices import DeviceArray
from jaxref.tensors import as_dtype, get_element_type

MMA_TYPES = [
    ("f32", "f32", "f32"),
    ("f16", "f16", "f32"),
    ("f16", "f16", "f16"),
    ("bf16", "bf16", "f32"),
    ("e4m3", "e4m3", "f32"),
    ("e5m2", "e5m2", "f32"),
    ("e4m3", "e5m2", "f32"),
]
MMA_DATA = ("normal", "wide", "subnormal", "overflow", "non_finite")


def generate_mma_operands(dtypes, data):
    """Return ``a``, the transpose of ``b``, and ``c``."""
    rng, operands = np.random.default_rng(list(f"{dtypes}{data}".encode())), []
    for dtype, shape in zip(map(as_dtype, dtypes), [(16, 128), (16, 128), (16, 16)], strict=True):
        info, x = get_element_type(dtype), rng.standard_normal(shape)
        # A factor gets the root of the magnitude that its products are to have.
        power = 1 if len(operands) == 2 else 0.5
        if data == "wide":
            x *= 2.0 ** rng.integers(-8, 5, shape) * (rng.random(shape) > 0.2)
        elif data == "subnormal":
            x *= info.smallest_normal ** (power if info.min_exponent == -126 else 1) / 8
        elif data == "overflow":
            x *= info.max_value**power / 4
        x = np.clip(x, -info.max_value, info.max_value)
        if data == "non_finite":
            x[rng.random(shape) < 0.1] = 0
            x[rng.random(shape) < 0.003] = np.inf
        operands.append(x.astype(np.float32).astype(dtype))
    return operands


def count_mma_differences(hardware, dtypes, data, recorded):
    a, b, c = generate_mma_operands(dtypes, data)
    simulated = np.asarray(ops.mma(a, b.T, c, hardware=hardware), np.float32)
    both_nan = np.isnan(simulated) & np.isnan(recorded)
    return int(((simulated.view(np.int32) != recorded.view(np.int32)) & ~both_nan).sum())


def check_mma(hardware, recording):
    """``ops.mma`` equals this GPU's tensor cores bit for bit."""
    differences = {}
    for dtypes, data in itertools.product(MMA_TYPES, MMA_DATA):
        if hardware in find_tensor_cores(*map(as_dtype, dtypes[:2])):
            tensors = [to_torch(x, "cuda") for x in generate_mma_operands(dtypes, data)]
            name = f"mma/{'/'.join(dtypes)}/{data}"
            recording[name] = call_triton("run_matmul", *tensors).float().cpu().numpy()
            differences[name] = count_mma_differences(hardware, dtypes, data, recording[name])
    assert not any(differences.values()), {name: x for name, x in differences.items() if x}
    return f"{len(differences)} products of 16x128x16"


def check_rounding(_hardware, _recording):
    """Division, roots and quantizing equal NumPy's, eagerly and under the caller's ``jit``."""
    a, b = np.abs(np.random.default_rng(0).standard_normal((2, 1 << 20), np.float32))
    ties = (np.arange(-128, 127, dtype=np.float32) + 0.5) * np.float32(7)
    pairs = [
        (ops.divide, (a, b), a / b),
        (ops.sqrt, (a,), np.sqrt(a)),
        (ops.reciprocal, (a,), 1 / a),
        (lambda x: ops.quantize(x, 7.0, dtype="int8"), (ties,), np.round(ties / 7)),
    ]
    for function, operands, expected in pairs:
        for form in (function, jax.jit(function), jax.vmap(function)):
            np.testing.assert_array_equal(form(*operands), expected)
    return f"{a.size:,} values each"


def check_integer_model(_hardware, _recording):
    """An int8 network equals the TOSA reference model, and its fault gets the CPU's cause."""
    model = jaxref.load(jaxref.example("digits_int8.tosa"))
    images = np.load(jaxref.example("digits_int8.input.npy"))
    expected = np.load(jaxref.example("digits_int8.output.npy"))
    np.testing.assert_array_equal(model.run(images)["logits"], expected)
    images, expected = (torch.from_numpy(x).cuda() for x in (images, expected))
    assert jaxref.check(model, images, expected).passed
    [fault] = jaxref.check(model, images, np.load(jaxref.example("digits_int8.faulty.npz"))).faults
    assert (fault.node.name, fault.cause) == ("conv2", "pad_with_zero"), fault
    return f"{len(images)} samples"


def check_no_tf32(_hardware, _recording):
    """``run`` does not use TF32, even where the host program asks for it."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(s, np.float32) for s in [(4, 32, 32, 64), (3, 3, 64, 64)])
    model = jaxref.trace(lambda x, w: ops.conv(x, w) @ ops.reshape(w, shape=(64, -1)), x, w)
    with jax.default_matmul_precision("tensorfloat32"):
        actual = model.run([x, w])["output"]
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows, w, optimize=True) @ w.reshape(64, -1)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < 2e-6, error
    return f"relative error {error:.1e}; TF32's is 4e-4"


def check_tf32_is_named(_hardware, _recording):
    """TF32 results of cuBLAS and Triton fail by default, with the setting to change."""
    generator = torch.Generator("cuda").manual_seed(0)
    a, b = torch.randn(2, 64, 1024, device="cuda", generator=generator)
    model = jaxref.trace(lambda a, b: ops.matmul(a, b, transpose_b=True), a, b)
    torch.backends.cuda.matmul.allow_tf32 = True
    reports = [jaxref.check(model, [a, b], y) for y in (a @ b.T, call_triton("run_matmul", a, b))]
    assert all(not report.passed and "allow_tf32" in str(report) for report in reports), reports
    return ", ".join(f"{x.faults[0].cause}:{x.faults[0].form}" for x in reports)


def check_memory(_hardware, _recording):
    """A passing check copies no tensor to the host, and JAX reserves only what it uses."""
    x = torch.randn(40, 256, 256, device="cuda", dtype=torch.bfloat16)
    model = jaxref.trace(lambda x: ops.relu(x @ x), x[0])
    with mock.patch.object(DeviceArray, "__getitem__", side_effect=AssertionError("host copy")):
        assert jaxref.check(model, x[0], (x[0] @ x[0]).relu()).passed
        assert jaxref.check(model, x, (x @ x).relu()).passed
    reserved = jax.local_devices()[0].memory_stats()["pool_bytes"]
    assert reserved < 2 << 30, reserved
    return f"{reserved >> 20} MiB reserved"


CHECKS = [
    check_memory,
    check_mma,
    check_rounding,
    check_integer_model,
    check_no_tf32,
    check_tf32_is_named,
]
