"""Test jaxref on an NVIDIA GPU: ``python -m benchmarks.gpu``. It needs PyTorch and Triton.

It checks real kernels on the GPU and again on the CPU, checks jaxref's own arithmetic on the GPU,
and times large checks. The kernels' outputs are saved, and ``--recording`` checks them with no GPU.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks.gpu.cases import get_cases
from benchmarks.gpu.runtime_checks import CHECKS
from benchmarks.gpu.speed import print_speed_table
from benchmarks.gpu.verdicts import (
    check_recording,
    list_recorded_cases,
    run_and_check,
    select_platform,
)
from jaxref.ops.core.settings import uses_accelerator

HARDWARE_BY_CAPABILITY = {
    (7, 0): "v100",
    (8, 0): "a100",
    (8, 6): "a100",
    (8, 9): "ada",
    (9, 0): "h100",
    (10, 0): "b200",
}
ACCEPTED_OUTCOMES = ("pass", "named", "inconclusive")


def group_by_model(names):
    """Cases of one model share its compiled programs, so they go to one process."""
    groups = defaultdict(list)
    for name in names:
        case = get_cases()[name]
        groups[case.reference, case.shapes, case.dtype].append(name)
    return list(groups.values())


def create_pool(platform, worker_count):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(worker_count, context, select_platform, (platform,))


def check_on_cpu(recording, hardware, worker_count):
    with create_pool("cpu", worker_count) as pool:
        jobs = [
            pool.submit(check_recording, names, hardware, select_arrays(recording, names))
            for names in group_by_model(list_recorded_cases(recording))
        ]
        return {name: outcome for job in jobs for name, outcome in job.result().items()}


def select_arrays(recording, names):
    return {key: recording[key] for key in recording if key.partition(":")[0] in names}


def print_outcomes(outcomes):
    """Return whether there is no false alarm."""
    families = defaultdict(Counter)
    for name, outcome in outcomes.items():
        for key in (name.partition("/")[0], "**All**"):
            families[key].update(["cases", outcome if outcome in ACCEPTED_OUTCOMES else "other"])
    families["**All**"] = families.pop("**All**")
    print("\n| Kernels | Cases | Pass | Named as unpromoted fp8 | Inconclusive | Other |")
    print("|---|--:|--:|--:|--:|--:|")
    for family, counts in families.items():
        cells = " | ".join(str(counts[key]) for key in ("cases", *ACCEPTED_OUTCOMES, "other"))
        print(f"| {family} | {cells} |")
    for name, outcome in outcomes.items():
        if outcome not in ("pass", "named"):
            print(f"{name}: {outcome}")
    return not families["**All**"]["other"]


def run_runtime_checks(hardware):
    """Return whether all passed, and the tensor cores' results."""
    recording, passed = {}, True
    for check in CHECKS:
        try:
            print(f"pass: {check.__doc__} ({check(hardware, recording)})", flush=True)
        except Exception as error:
            print(f"FAIL: {check.__doc__} {error!r}", flush=True)
            passed = False
    return passed, recording


def run_on_gpu(output_path, worker_count):
    if not (torch.cuda.is_available() and uses_accelerator()):
        sys.exit("both PyTorch and JAX must see a CUDA GPU; without one, pass --recording FILE")
    device_name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if (hardware := HARDWARE_BY_CAPABILITY.get(capability)) is None:
        sys.exit(f"jaxref has no model of {device_name}, of compute capability {capability}")
    print(f"{device_name}, as {hardware}; PyTorch {torch.__version__}", flush=True)
    outcomes = {}
    with create_pool("cuda", worker_count) as pool:
        jobs = [
            pool.submit(run_and_check, names, hardware) for names in group_by_model(get_cases())
        ]
        passed, recording = run_runtime_checks(hardware)
        for job in jobs:
            outcomes |= job.result()[0]
            recording |= job.result()[1]
    np.savez_compressed(output_path, hardware=hardware, **recording)
    passed &= print_outcomes({name: outcomes[name] for name in get_cases()})
    on_cpu = check_on_cpu(recording, hardware, worker_count)
    different = [name for name in on_cpu if on_cpu[name] != outcomes[name]]
    print(f"The CPU's verdict differs in {len(different)} of {len(on_cpu)} cases: {different}")
    return print_speed_table() and passed and not different


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="gpu-recording.npz", help="where to save the outputs")
    parser.add_argument("--recording", help="check these saved outputs, on the CPU")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 14))
    arguments, start = parser.parse_args(), time.monotonic()
    if arguments.recording:
        recording = dict(np.load(arguments.recording))
        hardware = str(recording["hardware"])
        passed = print_outcomes(check_on_cpu(recording, hardware, arguments.workers))
    else:
        passed = run_on_gpu(arguments.out, arguments.workers)
    print(f"\n{'Passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
