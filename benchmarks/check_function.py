"""Time small matmuls checked in one compiled loop, against a loop over float64 NumPy.

    python benchmarks/check_function.py [--samples N] [--peer-samples N] [--sizes N ...]

Both sides generate inputs, multiply them in float32 and check the product. The NumPy loop runs on
fewer samples, and its time is scaled.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from measuring import print_table

import jaxref
from jaxref import ops

# A chunk of this many elements keeps its float64 temporaries in cache.
CHUNK_ELEMENTS = 1 << 15


def measure_call(function):
    """Return a function's result, and its wall time and CPU time in seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    result = jax.block_until_ready(function())
    return result, np.array([time.perf_counter(), time.process_time()]) - start


def run_numpy_loop(size, sample_count):
    """Check each product against float64 NumPy, with a fixed tolerance."""
    rng = np.random.default_rng(0)
    for a, b in 2 * rng.random((sample_count, 2, size, size), np.float32) - 1:
        expected = a.astype(np.float64) @ b.astype(np.float64)
        np.testing.assert_allclose(a @ b, expected, rtol=1e-5, atol=1e-5)


def compile_loop(size, sample_count, with_check):
    """Return a program that counts the rejected samples, and how many samples it runs."""
    example = np.zeros((size, size), np.float32)
    model = jaxref.trace(lambda a, b: ops.matmul(a, b), example, example)
    check_batch = jax.vmap(jaxref.make_check_function(model))
    chunk_length = max(CHUNK_ELEMENTS // size**2, 1)
    keys = jax.random.split(jax.random.key(0), -(-sample_count // chunk_length))

    def count_rejected(key):
        a, b = jax.random.uniform(key, (2, chunk_length, size, size), minval=-1)
        passed = check_batch([a, b], a @ b).passed if with_check else jnp.isfinite(a @ b)
        return (~passed).sum()

    program = jax.jit(lambda: jax.lax.map(count_rejected, keys).sum())
    return program.lower().compile(), len(keys) * chunk_length


def measure_size(size, sample_count, peer_sample_count):
    """Return a row of the table."""
    (program, count), compile_times = measure_call(lambda: compile_loop(size, sample_count, True))
    rejected_count, run_times = measure_call(program)
    unchecked_program, unchecked_count = compile_loop(size, sample_count // 8, False)
    unchecked_times = measure_call(unchecked_program)[1] / unchecked_count
    run_numpy_loop(size, 10)
    peer_times = (
        measure_call(lambda: run_numpy_loop(size, peer_sample_count))[1] / peer_sample_count
    )
    speedups = peer_times * count / run_times
    return [
        f"{size}x{size}x{size}",
        f"{int(rejected_count)} of {count:,}",
        "{:.1f} ({:.1f})".format(*compile_times),
        *(
            "{:.2f} ({:.2f})".format(*times * 1e6)
            for times in (run_times / count, unchecked_times, peer_times)
        ),
        "{:.0f}x ({:.0f}x)".format(*speedups),
        f"{peer_times[0] * count / (run_times[0] + compile_times[0]):.0f}x",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--peer-samples", type=int, default=5000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 8, 16])
    options = parser.parse_args()
    print(f"Wall time, and CPU time in parentheses. NumPy ran {options.peer_samples} samples.")
    print_table(
        [
            "Matmul",
            "Rejected",
            "Compile, s",
            "jaxref, us a sample",
            "of which inputs and kernel",
            "NumPy, us a sample",
            "Speedup",
            "with compile",
        ],
        [measure_size(x, options.samples, options.peer_samples) for x in options.sizes],
        add_mean=False,
    )
