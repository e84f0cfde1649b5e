"""A warm ``check`` of CUDA tensors, beside float64 PyTorch and ``assert_close`` on that GPU."""

import time

import torch
import torch.nn.functional as F

import jaxref
from jaxref import ops

WORKLOADS = {
    "matmul 4096³": (ops.matmul, torch.matmul, [(4096, 4096), (4096, 4096)]),
    "conv 3x3, 32x128x56x56": (
        lambda x, w: ops.conv(x, w, padding=1, data_format="NCX", weights_format="OIX"),
        lambda x, w: F.conv2d(x, w, padding=1),
        [(32, 128, 56, 56), (128, 128, 3, 3)],
    ),
    "layer norm 8192x4096": (
        ops.layer_norm,
        lambda x, gamma, beta: F.layer_norm(x, x.shape[-1:], gamma, beta),
        [(8192, 4096), (4096,), (4096,)],
    ),
    "attention 2x16x1024x64": (
        lambda q, k, v: ops.softmax(ops.matmul(q, k, transpose_b=True) * 0.125) @ v,
        F.scaled_dot_product_attention,
        [(2, 16, 1024, 64)] * 3,
    ),
}


def measure_seconds(function, repeat_count):
    """Return the shortest time of ``repeat_count`` calls."""
    durations = []
    for _ in range(repeat_count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_workload(reference, kernel, shapes, dtype):
    """Return the verdict, and the seconds of the first check, a warm one, and the peer."""
    inputs = [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]
    actual = kernel(*inputs)
    reports = []

    def run_peer():
        expected = kernel(*(x.double() for x in inputs)).to(dtype)
        # A failure would add the time of composing its message.
        torch.testing.assert_close(actual, expected, rtol=1, atol=1)

    def run_check():
        reports[:] = [jaxref.check(model, inputs, actual, budget=0)]

    model = jaxref.trace(lambda *operands: reference(*operands), *inputs)
    cold, warm = measure_seconds(run_check, 1), measure_seconds(run_check, 10)
    return reports[0].verdict, cold, warm, measure_seconds(run_peer, 10)


def print_speed_table():
    """Return whether every workload passed."""
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print("\n| Workload | Type | Verdict | First check | Warm check | Peer | Ratio |")
    print("|---|---|---|--:|--:|--:|--:|")
    verdicts = []
    for name, workload in WORKLOADS.items():
        for dtype in ("float32", "float16"):
            verdict, cold, warm, peer = measure_workload(*workload, getattr(torch, dtype))
            times = f"{cold:.1f} s | {warm * 1e3:.1f} ms | {peer * 1e3:.1f} ms"
            print(f"| {name} | {dtype} | {verdict} | {times} | {warm / peer:.1f}x |", flush=True)
            verdicts.append(verdict)
    return set(verdicts) == {"pass"}
