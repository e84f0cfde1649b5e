"""The cost of a case in ``sweep_shapes``: ``python -m benchmarks.sweep_speed``.

The peer computes the reference in float64 PyTorch and calls ``assert_close``, on the inputs and
results of the same sweep. Times are CPU times, without the kernel's.
"""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import torch
import torch.nn.functional as F

import jaxref
from benchmarks.measuring import print_table
from jaxref import ops
from jaxref.api.sweep import cases
from jaxref.runtime import program

EXTENTS = [1, 7, 16, 33, 64, 97, 129]
SWEEPS = {
    "matmul": (lambda a, b: a @ b, torch.matmul, "m k, k n"),
    "softmax": (lambda x: jax.nn.softmax(x), lambda x: x.softmax(-1), "m n"),
    "attention": (
        lambda q, k, v: ops.attention(q, k, v, causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "1 2 m 32, 1 2 n 32, 1 2 n 32",
    ),
}
STAGES = {
    "trace": (cases, "trace"),
    "lower": (program, "lower_function"),
    "compile": (jax.stages.Lowered, "compile"),
}


@contextmanager
def measure_stage(seconds, name):
    start = time.process_time()
    yield
    seconds[name] += time.process_time() - start


def measure_sweep(reference, function, signature, extents):
    """Return the number of shapes and of cases, and the seconds of each stage and of the peer."""
    seconds, calls = Counter(), []

    def run_kernel(*inputs):
        with measure_stage(seconds, "kernel"):
            calls.append(([x.clone() for x in inputs], function(*inputs)))
            return calls[-1][1].numpy()

    def run_numpy_kernel(*inputs):
        return run_kernel(*map(torch.from_numpy, inputs))

    extents = {name: extents for name in "mkn" if name in signature}
    with ExitStack() as stack:
        for name, (owner, attribute) in STAGES.items():
            timed = measure_stage(seconds, name)(getattr(owner, attribute))
            stack.enter_context(mock.patch.object(owner, attribute, timed))
        with measure_stage(seconds, "sweep"):
            result = jaxref.sweep_shapes(
                reference, run_numpy_kernel, signature, extents=extents, repeats=1, timeout=600
            )
    result.assert_passed()
    with measure_stage(seconds, "peer"):
        for inputs, actual in calls:
            expected = function(*(x.double() for x in inputs))
            torch.testing.assert_close(actual.double(), expected, rtol=1, atol=1)
    return len(result.outcomes), len(calls), seconds


def main():
    torch.set_num_threads(1)
    rows = []
    for name, sweep in SWEEPS.items():
        measure_sweep(*sweep, extents=3)
        shape_count, case_count, seconds = measure_sweep(*sweep, EXTENTS)
        total = seconds["sweep"] - seconds["kernel"]
        stages = [seconds[stage] for stage in STAGES]
        by_shape = [f"{x / shape_count * 1e3:.0f}" for x in (*stages, total - sum(stages))]
        by_case = [f"{x / case_count * 1e3:.2f}" for x in (total, seconds["peer"])]
        rows.append([name, str(shape_count), *by_shape, *by_case, total / seconds["peer"]])
    header = ["Sweep", "Shapes", *(f"{x}, ms a shape" for x in (*STAGES, "the rest"))]
    print_table([*header, "ms a case", "Peer", "Ratio"], rows, add_mean=False)


if __name__ == "__main__":
    main()
