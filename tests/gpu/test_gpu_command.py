"""The parts of ``python -m benchmarks.gpu`` that need no GPU."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    "name", ["cublas/f16/64/uniform", "cudnn_backward/f32/24/normal", "rms_norm/bf16/1000/uniform"]
)
def test_a_case_passes_live_and_from_its_recording_until_that_is_altered(peer, name):
    peer("torch")
    from benchmarks.gpu.verdicts import check_recording, list_recorded_cases, run_and_check

    outcomes, recording = run_and_check([name], "h100", "cpu")
    assert list_recorded_cases(recording) == [name]
    assert outcomes == check_recording([name], "h100", recording) == {name: "pass"}
    recording[f"{name}:0"] *= np.float32(1.05)
    assert check_recording([name], "h100", recording) == {name: "fail"}
