"""Several devices, several processes, the cache of compiled programs, and the limit on memory."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxref
from jaxref import example, ops
from jaxref.runtime import devices

MODEL = example("digits_f32.tosa")


def start_process(arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_process(process):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, out, errors


@pytest.fixture(scope="module")
def check_job(tmp_path_factory):
    """The arguments of a check that spans several chunks, and its report from one device."""
    directory = tmp_path_factory.mktemp("check_job")
    x, y = (
        np.concatenate([np.load(example(f"digits_f32.{x}.npy"))] * 20) for x in ("input", "output")
    )
    y[[3, 300, 1279], 0, 4] += 1
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", y)
    report = jaxref.check(jaxref.load(MODEL), x, y, budget=0)
    assert report.failing_samples == (3, 300, 1279)
    return [
        "check",
        MODEL,
        "--input",
        directory / "x.npy",
        "--actual",
        directory / "y.npy",
        "--budget",
        0,
    ], report.to_json()


@pytest.fixture
def coordinator_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_four_devices_give_the_report_of_one(check_job, tmp_path):
    process = start_process(
        ["-m", "jaxref", *check_job[0], "--json", tmp_path / "r.json"], JAX_NUM_CPU_DEVICES="4"
    )
    assert wait_for_process(process)[0] == 1
    assert json.loads((tmp_path / "r.json").read_text()) == check_job[1]


@pytest.mark.slow
def test_two_processes_give_the_report_of_one(check_job, coordinator_address, tmp_path):
    cluster = ["-m", "jaxref", "--coordinator", coordinator_address, "--processes", 2, "--process"]
    processes = [
        start_process([*cluster, index, *check_job[0], "--json", tmp_path / f"{index}.json"])
        for index in (0, 1)
    ]
    assert [wait_for_process(process)[0] for process in processes] == [1, 1]
    for index in (0, 1):
        assert json.loads((tmp_path / f"{index}.json").read_text()) == check_job[1]


def test_the_tiles_of_large_samples_give_one_report_on_devices_and_processes(
    coordinator_address, tmp_path
):
    script = tmp_path / "job.py"
    script.write_text(
        "import json, sys, numpy as np, jaxref, jaxref.runtime.cluster as cluster\n"
        "if sys.argv[2:]:\n"
        "    cluster.join_cluster(sys.argv[2], 2, int(sys.argv[3]))\n"
        "x = np.random.default_rng(0).standard_normal((3, 7, 300, 300), np.float32)\n"
        "y = x * x\n"
        "y[2, 6, 299, 1] += 1\n"
        "report = jaxref.check(jaxref.trace(lambda x: x * x, x[0]), x, y, budget=0)\n"
        "[mismatch] = report.tensors['output'].worst\n"
        "assert (mismatch.sample, mismatch.index) == (2, (6, 299, 1))\n"
        "json.dump(report.to_json(), open(sys.argv[1], 'w'))\n"
    )
    reports = [tmp_path / f"{index}.json" for index in range(3)]
    processes = [
        start_process([script, reports[index], coordinator_address, index]) for index in (0, 1)
    ]
    processes.append(start_process([script, reports[2]], JAX_NUM_CPU_DEVICES="4"))
    assert [wait_for_process(process)[0] for process in processes] == [0, 0, 0]
    assert len({report.read_text() for report in reports}) == 1


@pytest.mark.slow
def test_a_crashed_process_is_an_error(check_job, coordinator_address):
    crashing_script = (
        "import os, numpy, jaxref.runtime.cluster as c, jaxref.runtime.program as p, jaxref.cli\n"
        "p.gather_results = lambda x: (c.gather_results(x), os._exit(9))\n"
        "jaxref.cli.main()"
    )
    cluster = ["--coordinator", coordinator_address, "--processes", 2, "--process"]
    remaining, crashing = (
        start_process(["-m", "jaxref", *cluster, 0, *check_job[0]]),
        start_process(["-c", crashing_script, *cluster, 1, *check_job[0]]),
    )
    assert wait_for_process(crashing)[0] == 9
    status, out, errors = wait_for_process(remaining)
    assert status == 2
    assert "PASS" not in out
    assert "another process was lost" in errors


def test_a_corrupt_cache_is_harmless(tmp_path):
    cache = tmp_path / "cache"
    run = [
        "-m",
        "jaxref",
        "run",
        example("digits_int8.tosa"),
        "--input",
        example("digits_int8.input.npy"),
        "--out",
        tmp_path,
    ]
    for _ in range(2):
        status, _, errors = wait_for_process(start_process(run, JAXREF_CACHE=str(cache)))
        assert (status, errors) == (0, "")
        np.testing.assert_array_equal(
            np.load(tmp_path / "logits.npy"), np.load(example("digits_int8.output.npy"))
        )
        programs, traces = list(cache.glob("*-cache")), list(cache.glob("traces/*"))
        assert programs
        assert traces
        for entry in programs + traces:
            entry.write_bytes(entry.read_bytes()[:100])


def test_a_job_too_large_for_memory_is_rejected_before_it_runs(monkeypatch):
    for name in ("get_host_memory", "get_device_memory"):
        monkeypatch.setattr(devices, name, lambda: 1 << 20)
    x = np.ones((1000, 1), np.float32)
    with pytest.raises(jaxref.UnsupportedError, match="GiB of memory"):
        jaxref.trace(lambda a, b: a @ b, x, x.T).run([x, x.T])


def test_a_chain_longer_than_xla_can_fuse_runs_and_is_checked():
    def apply_chain(x):
        x = ops.quantize(x * 2, 0.5, dtype="int32")
        for _ in range(2500):
            x = ops.add(x, 1)
        return x

    x = np.arange(64, dtype=np.float32)
    model, expected = jaxref.trace(apply_chain, x), (4 * x + 2500).astype(np.int32)
    np.testing.assert_array_equal(model.run(x)["output"], expected)
    assert jaxref.check(model, x, expected).passed
