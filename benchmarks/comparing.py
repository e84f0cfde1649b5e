"""The speedup of ``compare`` over ``assert_allclose``, and its peak memory on two 2 GB files."""

import tempfile
from pathlib import Path

import numpy as np

import jaxref
from benchmarks.measuring import JAXREF, measure_peak_megabytes, measure_seconds, print_table

generator, rows = np.random.default_rng(0), []
for dtype, size in (("f4", 10**3), ("f4", 10**6), ("f2", 10**8), ("f8", 10**8), ("f4", 10**8)):
    expected = generator.standard_normal(size, np.float32).astype(dtype)
    actual = expected * (1 + 1e-6 * generator.standard_normal(size, np.float32)).astype(dtype)
    jaxref_seconds, numpy_seconds = (
        measure_seconds(lambda f=f, pair=(actual, expected): f(*pair, rtol=1e-3, atol=1e-5), 2)
        for f in (jaxref.compare, np.testing.assert_allclose)
    )
    rows.append([f"{size:,} {expected.dtype}", numpy_seconds / jaxref_seconds])
print_table(["Elements", "Faster than `assert_allclose`"], rows, add_mean=False)

with tempfile.TemporaryDirectory() as directory:
    files = [Path(directory, name) for name in ("actual.bin", "expected.bin")]
    for file, values in zip(files, (actual, expected), strict=True):
        np.tile(values, 5).tofile(file)
    options = ["--dtype", "f32", "--shape", str(5 * size), "--rtol", "1e-3"]
    print(
        f"\nTwo 2 GB files: {measure_peak_megabytes([*JAXREF, 'compare', *files, *options]):.0f} MB"
    )
