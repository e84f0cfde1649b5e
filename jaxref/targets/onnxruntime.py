"""ONNX Runtime's CPU provider, with its default optimizations.

It gets the user's model and weights as they were loaded. The only change is that each requested
tensor becomes an output, so that no fusion can remove it.
"""

import functools
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

import numpy as np

from jaxref.errors import UnsupportedError
from jaxref.formats.base import ModelFile
from jaxref.graph import Graph
from jaxref.targets import Target
from jaxref.targets.process import TargetProcess


@functools.cache
def _get_process() -> TargetProcess:
    # onnxruntime's official builds send telemetry by default.
    return TargetProcess("jaxref.targets.onnxruntime_session", {"ORT_DISABLE_TELEMETRY": "1"})


def run(
    file: ModelFile,
    graph: Graph,
    samples: Sequence[Mapping[str, np.ndarray]],
    output_names: Sequence[str],
) -> list[dict[str, np.ndarray]]:
    """Return the outputs and the tensors in ``output_names`` for each sample."""
    # These modules import onnx, which is optional.
    from jaxref.formats.onnx.model import OnnxFile
    from jaxref.targets.onnxruntime_outputs import add_outputs

    assert isinstance(file, OnnxFile)
    if find_spec("onnxruntime") is None:
        raise UnsupportedError("the onnxruntime target needs its package: pip install onnxruntime")
    names = list(dict.fromkeys([*graph.outputs, *output_names]))
    model = add_outputs(file, names)
    arrays = {"model": np.frombuffer(model.SerializeToString(), np.uint8)}
    for name, data in file.external_data.items():
        arrays[f"weights {name}"] = np.frombuffer(data, np.uint8)
    for index, sample in enumerate(samples):
        arrays |= {f"{index} {name}": sample[name] for name in graph.inputs}
    request = {"sample_count": len(samples), "input_names": graph.inputs, "output_names": names}
    results = _get_process().call(request, arrays)
    return [{name: results[f"{index} {name}"] for name in names} for index in range(len(samples))]


TARGET = Target("onnxruntime", format="onnx", run=run)
