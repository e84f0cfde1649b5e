"""The conforming devices. Each runs on one thread, and stacks its outputs along a new axis 0."""

import os
import sys

import numpy as np
import torch

# Both packages send telemetry unless it is disabled before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import onnxruntime  # noqa: E402
import openvino  # noqa: E402


def run_onnxruntime(model, samples, *, optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Without VNNI, the default u8s8 kernels saturate sums of two products to int16.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return np.stack([session.run(None, sample)[0] for sample in samples])


def run_openvino(path, samples):
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "EXECUTION_MODE_HINT": "ACCURACY",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": 1,
        # The low-precision transformations select u8s8 kernels, which saturate without VNNI.
        "LP_TRANSFORMS_MODE": "NO",
    }
    compiled_model = openvino.Core().compile_model(path, "CPU", options)
    return np.stack([compiled_model(sample)[0] for sample in samples])


@torch.no_grad()
def run_pytorch(module, samples):
    return np.stack([module(*map(torch.from_numpy, each.values())).numpy() for each in samples])
