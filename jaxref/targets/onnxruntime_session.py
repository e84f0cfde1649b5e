"""The child process's side of the onnxruntime target."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.tensors import bit_width


def execute(request: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run the model on each sample. Tensors are keyed by their sample's index and their name."""
    session, output_names = _create_session(arrays), request["output_names"]
    results: dict[str, np.ndarray] = {}
    for index in range(request["sample_count"]):
        inputs = {name: arrays[f"{index} {name}"] for name in request["input_names"]}
        # An OrtValue does not own its memory, so the buffers must outlive the run.
        buffers = {name: _pack_elements(values) for name, values in inputs.items()}
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                buffers[name], helper.np_dtype_to_tensor_dtype(inputs[name].dtype)
            )
            for name in inputs
        }
        try:
            outputs = session.run_with_ort_values(output_names, values)
        except Exception as error:
            raise JaxrefError(
                f"onnxruntime failed on sample {index}: {_format_error(error)}"
            ) from None
        for name, output in zip(output_names, outputs, strict=True):
            results[f"{index} {name}"] = _to_array(output)
    return results


def _create_session(arrays: Mapping[str, np.ndarray]) -> onnxruntime.InferenceSession:
    """Load the model, with its external weights in memory, since their files may have changed."""
    model = onnx.ModelProto.FromString(arrays["model"].tobytes())
    files = {}
    for index, tensor in enumerate(model.graph.initializer):
        if (data := arrays.get(f"weights {tensor.name}")) is not None:
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value=str(index))
            files[str(index)] = data
    options = onnxruntime.SessionOptions()
    if files:
        options.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), [data.size for data in files.values()]
        )
    # Its errors have no common base class of their own.
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except Exception as error:
        raise UnsupportedError(
            f"onnxruntime cannot load the model: {_format_error(error)}"
        ) from None


def _pack_elements(values: np.ndarray) -> np.ndarray:
    """Return unsigned integers of the same shape whose memory starts with ONNX's encoding."""
    if bit_width(values.dtype) != 4:
        return values.view(f"u{values.itemsize}")
    buffer = np.zeros(values.shape, np.uint8)
    data = numpy_helper.from_array(values).raw_data
    buffer.reshape(-1)[: len(data)] = np.frombuffer(data, np.uint8)
    return buffer


def _to_array(value: onnxruntime.OrtValue) -> np.ndarray:
    """Copy a tensor of any element type; ``OrtValue.numpy`` takes only NumPy's own."""
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(
        onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    )


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())
