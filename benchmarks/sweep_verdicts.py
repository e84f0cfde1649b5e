"""Sweeps of PyTorch's own CPU kernels, which must pass: ``python -m benchmarks.sweep_verdicts``."""

import sys
import time

import torch
import torch.nn.functional as F

import jaxref
from benchmarks.measuring import print_table
from jaxref import ops

EXTENTS = [1, 2, 7, 33, 64, 257]
# The reference, the kernel if it is another function, and the signature.
SWEEPS = {
    "matmul": (lambda a, b: a @ b, None, "m k, k n"),
    "softmax": (lambda x: F.softmax(x, -1), None, "m n"),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), None, "m n, n, n"),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), None, "m n, n"),
    "swiglu": (lambda a, b: F.silu(a) * b, None, "m n, m n"),
    "attention": (
        lambda q, k, v: ops.attention(q, k, v, causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "1 2 m 32, 1 2 n 32, 1 2 n 32",
    ),
}


def main():
    torch.set_num_threads(1)
    rows, results = [], []
    for name in sys.argv[1:] or SWEEPS:
        reference, kernel, signature = SWEEPS[name]
        extents = {x: EXTENTS for x in "mkn" if x in signature}
        for dtype in ("float32", "bfloat16", "float16"):
            start = time.process_time()
            options = {"extents": extents, "strided": True, "budget": 0, "timeout": 600}
            result = jaxref.sweep_shapes(
                reference, kernel or reference, signature, dtype=dtype, framework="torch", **options
            )
            results.append(result)
            summary = result.report.splitlines()[0].partition("', ")[2]
            rows.append(
                [name, dtype, result.verdict, summary, f"{time.process_time() - start:.0f}"]
            )
    print_table(["Kernel", "Type", "Verdict", "Cases", "CPU seconds"], rows, add_mean=False)
    print(*(result for result in results if not result.passed), sep="\n\n")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
