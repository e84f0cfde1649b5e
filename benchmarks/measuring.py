"""Timing calls and processes, and printing the results."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean

JAXREF = [sys.executable, "-m", "jaxref"]


def measure_seconds(function, repeats=3):
    """Return the minimum time of ``repeats`` calls, in seconds, after one warm-up call."""
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_process_seconds(command, cache=None):
    """Return the wall time of a process. ``cache`` is its compilation cache; None disables it."""
    start = time.perf_counter()
    environment = {**os.environ, "JAXREF_CACHE": str(cache or "")}
    status = subprocess.run(
        list(map(str, command)), capture_output=True, env=environment
    ).returncode
    assert status in (0, 1), command
    return time.perf_counter() - start


def print_table(header, rows, add_mean=True):
    """Print a Markdown table. Floats are ratios, and ``add_mean`` adds their geometric means."""
    if add_mean:
        columns = list(zip(*rows, strict=True))[1:]
        rows = [
            *rows,
            [
                "Geometric mean",
                *(geometric_mean(c) if isinstance(c[0], float) else "" for c in columns),
            ],
        ]
    print("\n| " + " | ".join(header) + " |\n|---" + "|--:" * (len(header) - 1) + "|")
    for row in rows:
        cells = (f"{x:.{0 if x >= 10 else 1}f}x" if isinstance(x, float) else x for x in row)
        print("| " + " | ".join(cells) + " |", flush=True)


def measure_peak_megabytes(command):
    """Return a process's peak memory, excluding mapped files, sampled from /proc."""
    child = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env={**os.environ, "JAXREF_CACHE": ""}
    )
    peak = 0
    while child.poll() is None:
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.01)
    assert child.returncode == 0
    return peak / 1024
