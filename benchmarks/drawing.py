"""CPU time to plot one mismatch among 10**7 elements, from two arrays to a PNG."""

import time

import numpy as np

from jaxref import viz
from jaxref.viz.canvas import render_png

CASES = [((10**7,), None), ((2500, 4000), None), ((1, 250, 250, 160), "NXC"), ((10**6, 2, 5), None)]

for shape, layout in CASES:
    expected = np.random.default_rng(0).standard_normal(shape, "float32")
    actual = expected.copy()
    actual.flat[7_654_321] += 0.01
    start = time.process_time()
    render_png(viz.deviation(viz.pair(actual, expected, 1e-5, layout=layout)))
    print(f"{list(shape)!s:22} {time.process_time() - start:.2f} s")
