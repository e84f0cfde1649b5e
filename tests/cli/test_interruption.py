import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "data" / "digits_f32.tosa"
JAXREF = [sys.executable, "-m", "jaxref"]


@pytest.fixture
def earlier_result(tmp_path):
    """The result of an earlier run, in the directory that the next one writes to."""
    (tmp_path / "logits.npy").write_text("earlier")
    return tmp_path / "logits.npy"


@pytest.mark.parametrize("signal_count", [1, 50])
def test_ctrl_c_leaves_the_directory_unchanged(signal_count, earlier_result, tmp_path):
    command = [*JAXREF, "run", MODEL, "--samples", "200000", "--out", tmp_path, "--force"]
    # A shell starts background jobs with SIGINT ignored, and a child would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    signal.signal(signal.SIGINT, handler)
    while child.poll() is None and not any(tmp_path.glob(".jaxref-*/logits.npy")):
        time.sleep(0.01)
    for _ in range(signal_count):
        child.send_signal(signal.SIGINT)
        time.sleep(0.002)
    assert (child.communicate()[0], child.returncode) == (b"", 130)
    assert list(tmp_path.iterdir()) == [earlier_result]
    assert earlier_result.read_text() == "earlier"


def test_a_second_ctrl_c_does_not_wait_for_a_running_thread(tmp_path):
    script = """
import os, signal, time
from concurrent.futures import ThreadPoolExecutor
from jaxref.cli import main
from jaxref.runtime.runner import Runner

def compute_chunk():
    for _ in range(2):
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(600)

def fill(*_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compute_chunk).result()

signal.signal(signal.SIGINT, signal.default_int_handler)
Runner.write_results = fill
main()
"""
    command = [sys.executable, "-c", script, "run", MODEL, "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (130, b"", b"")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("module", ["typer", "jaxref.errors", "jaxref.cli.check", "jax"])
def test_ctrl_c_during_an_import_exits_quietly(module):
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
from jaxref.cli import main
main()
"""
    process = subprocess.run([sys.executable, "-c", script, "info", MODEL], capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (130, b"", b"")


# As .npy, the output takes 288 bytes and the inputs take 1,152, which is less than C's buffer.
@pytest.mark.parametrize(("max_file_bytes", "flags"), [(200, []), (600, []), (600, ["--raw"])])
def test_a_full_disk_leaves_the_directory_unchanged(
    max_file_bytes, flags, earlier_result, tmp_path, jaxref_command
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        result = jaxref_command("run", MODEL, "--samples", 4, *flags, "--force", "--out", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == (2, "", f"jaxref: cannot write to {tmp_path}: File too large\n")
    assert list(tmp_path.iterdir()) == [earlier_result]
    assert earlier_result.read_text() == "earlier"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_on_a_full_disk_does_not_exit_with_a_verdict():
    with Path("/dev/full").open("w") as full:
        assert subprocess.run([*JAXREF, "--version"], stdout=full, stderr=full).returncode not in (
            0,
            1,
        )
