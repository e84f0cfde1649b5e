"""Check onnxruntime on real models without a tolerance, then with a fault injected in one layer.

python -m benchmarks.onnx_checks [NAME...]    the pretrained models, or those named
python -m benchmarks.onnx_checks light        onnx's nine networks, against their stored outputs
"""

import sys
import time

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

import jaxref
from benchmarks.onnx_models import load_light_models, load_real_models
from jaxref.formats.onnx.protos import read_pb


def inject_weight_fault(proto):
    """Return a model whose middle layer has lower-precision weights, and the op that reads them.

    Float weights are rounded to bfloat16. Quantized weights have their LSB cleared.
    """
    faulty = onnx.ModelProto()
    faulty.CopyFrom(proto)
    weights = {each.name: each for each in faulty.graph.initializer if len(each.dims) > 1}
    layers = [node for node in faulty.graph.node if weights.keys() & set(node.input[:2])]
    node = layers[len(layers) // 2]
    [tensor] = (weights[name] for name in node.input[:2] if name in weights)
    values = numpy_helper.to_array(tensor)
    if values.dtype == np.float32:
        values = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    else:
        values = values >> 1 << 1
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return faulty, node.name or node.output[0]


def check_model(name, path, sample):
    start, model = time.perf_counter(), jaxref.load(path)
    report = jaxref.check(model, sample, target="onnxruntime")
    error_to_bound_ratio = max(each.bound_used for each in report.tensors.values())
    print(
        f"{name}: {report.verdict} on {len(report.tensors)} tensors, error / bound"
        f" {error_to_bound_ratio:.2f}, {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    if not report.passed:
        print(report)
    # The graph keeps the original weights. Only the model passed to the target changes.
    model.file.proto, layer = inject_weight_fault(model.file.proto)
    faulty = jaxref.check(model, sample, target="onnxruntime", budget=0)
    faulty_operators = [fault.node and fault.node.name for fault in faulty.result.faults]
    print(
        f"    fault in {layer}: {faulty.verdict}, at {faulty_operators},"
        f" {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    return report.passed and faulty_operators == [layer]


def run_light_model(name, path, sample):
    """onnx's runner uses a linear ramp as input, and allows a relative error of 1e-3."""
    [(key, image)] = sample.items()
    ramp = (np.arange(image.size).reshape(image.shape) / image.size).astype(np.float32)
    [actual] = jaxref.load(path).run({key: ramp}).values()
    expected = read_pb(path.with_name(f"{name}_output_0.pb"))[1]
    error = np.abs(actual / expected - 1).max()
    print(f"{name}: {error:.1e} from its stored output", flush=True)
    return error < 1e-3


def main(names):
    if names == ["light"]:
        results = [
            run_light_model(name, path, x[0]) for name, (path, x) in load_light_models().items()
        ]
    else:
        models = load_real_models()
        results = [
            check_model(name, models[name][0], models[name][1][0]) for name in names or models
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
