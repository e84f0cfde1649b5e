import os
import signal
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxref.targets import TargetCrashError
from jaxref.targets.process import TargetProcess

NAN = np.nan


@pytest.fixture(scope="module")
def child():
    directories = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    child = TargetProcess("fake_target", {"PYTHONPATH": os.pathsep.join(directories)})
    yield child
    child.close()


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """The directory for temporary files."""
    (directory := tmp_path / "temporary_directory").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.mark.parametrize("length", [3, 5_000_000], ids=["read", "mapped"])
def test_arrays_round_trip_writable_and_leave_no_files(child, temporary_directory, length):
    sent = {
        "odd": np.array([True, False, True]),
        "long": np.arange(length, dtype="i4"),
        "scalar": np.array(2.5),
        "empty": np.zeros((2, 0), "f4"),
        "transposed": np.arange(6, dtype="i2").reshape(2, 3).T,
        "stepped": np.arange(6, dtype="f4")[::2],
        "big-endian": np.array([1, 2], ">f4"),
        "bf16": np.array([0.5, -3], ml_dtypes.bfloat16),
        "int4": np.array([-8, 7, -1], ml_dtypes.int4),
    }
    received = child.call("echo", sent)
    assert list(temporary_directory.iterdir()) == []
    for name, values in sent.items():
        assert (received[name].dtype.name, received[name].shape) == (
            values.dtype.name,
            values.shape,
        )
        assert np.array_equal(received[name], values)
        assert received[name].flags.writeable


@pytest.mark.parametrize(
    ("strides", "memory", "copied"),
    [
        ([2, 1], [1, 2, 3, 4], False),
        ([1, 2], [1, 3, 2, 4], True),
        ([3, 1], [1, 2, NAN, 3, 4], True),
    ],
)
def test_a_dense_input_is_not_copied_and_padding_is_nan(child, strides, memory, copied):
    arrays = {"before": np.zeros(3, "u1"), "x": np.float32([[1, 2], [3, 4]]), "after": np.zeros(9)}
    result = child.call(
        {"shape": [2, 2], "strides": strides, "element_count": len(memory) + 16}, arrays
    )
    np.testing.assert_array_equal(result["memory"], memory + [NAN] * 16)
    assert (result["address"] % 64, result["copied"]) == (0, copied)


def test_an_output_is_nan_until_it_is_written(child):
    result = child.call({"shape": [2, 2], "strides": [2, 1], "element_count": 20}, {})
    np.testing.assert_array_equal(result["memory"], [NAN] * 20)


@pytest.mark.parametrize("reads", [True, False], ids=["in the call", "before it reads"])
def test_a_hung_child_is_killed_and_restarted_by_the_next_call(
    child, temporary_directory, monkeypatch, reads
):
    pid = int(child.call("pid", {})["pid"])
    if not reads:
        os.kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setenv("JAXREF_TARGET_TIMEOUT", "0.2")
        with pytest.raises(TargetCrashError, match=r"did not finish in 0\.2 s"):
            child.call("hang" if reads else "more than a pipe holds" * 100_000, {})
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert list(temporary_directory.iterdir()) == []
    assert child.call("pid", {})["pid"] != pid
