"""Record the outputs of conforming and faulty devices on pretrained models.

    python -m benchmarks.deployed.record [MODEL...]

This builds each case that has no manifest.json yet. It needs torch, transformers, onnx,
onnxruntime, openvino, scikit-image and matplotlib, and does not import jaxref.
"""

import argparse
import functools
import itertools
import json
import zlib

import numpy as np
import onnx
import torch

# devices disables telemetry, so it must precede any other import of onnxruntime.
from benchmarks.deployed import devices, faults, models
from benchmarks.onnx_models import CACHE_DIRECTORY

FAULT_INPUT_COUNT = 2
TARGET_RATIOS = (4.3, 4.3, 10, 10)
MAX_STRENGTH = 8.0


def compute_distances(outputs, references):
    """Return the relative RMS distance for each index of axis 0."""
    pairs = zip(outputs.astype(np.float64), references.astype(np.float64), strict=True)
    return np.array([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])


def run_conforming_devices(path, module, samples):
    """Return the outputs by device, and the reason for each omitted device."""
    runners = {
        "onnxruntime": lambda: devices.run_onnxruntime(path, samples),
        "onnxruntime_unoptimized": lambda: devices.run_onnxruntime(path, samples, optimize=False),
        "openvino": lambda: devices.run_openvino(path, samples),
    }
    outputs, omitted = {}, {}
    if module is None:
        omitted["pytorch"] = "The PyTorch module is not quantized."
    else:
        runners["pytorch"] = lambda: devices.run_pytorch(module, samples)
    for name, run_device in runners.items():
        try:
            output = run_device()
        except Exception as error:  # The runtimes' exceptions have no narrower common base class.
            omitted[name] = f"{type(error).__name__}: {error}"
            continue
        if np.isfinite(output).all():
            outputs[name] = output
        else:
            omitted[name] = "The output is not finite."
    return outputs, omitted


def compute_conforming_distances(path, outputs, samples, is_quantized):
    runs = list(outputs.values())
    for seed in range(4 if is_quantized else 0):
        model = faults.perturb_activations(onnx.load(path), seed)
        runs.append(devices.run_onnxruntime(model.SerializeToString(), samples, optimize=False))
    distances = np.max([compute_distances(*pair) for pair in itertools.combinations(runs, 2)], 0)
    # Whether a rounding tie flips on a given input is random, so all inputs share the maximum.
    return np.full_like(distances, distances.max()) if is_quantized else distances


def run_fault(path, samples, references, kind, depth, strength=None):
    """Return the faulty outputs and their manifest entry."""
    model = onnx.load(path)
    layer = faults.inject_fault(model, kind, depth, strength)
    outputs = devices.run_onnxruntime(model.SerializeToString(), samples)
    distances = compute_distances(outputs, references).tolist()
    return outputs, {"kind": kind, "layer": layer, "strength": strength, "distance": distances}


def tune_fault(run_with_strength, target_distances):
    """Return the run, of at most 7, whose distances are nearest to target_distances."""
    strength, lower, upper, runs = min(4 * target_distances.mean(), MAX_STRENGTH), 0, np.inf, []
    for _ in range(7):
        outputs, entry = run_with_strength(float(strength))
        ratio = max(np.mean(entry["distance"] / target_distances), 0.01)
        runs.append((abs(np.log(ratio)), outputs, entry))
        if 0.85 < ratio < 1.2 or (ratio < 1 and strength == MAX_STRENGTH):
            break
        lower, upper = (strength, upper) if ratio < 1 else (lower, strength)
        # Assume a linear response until the target is bracketed, then bisect geometrically.
        is_bracketed = lower > 0 and upper < np.inf
        strength = min(strength / ratio, MAX_STRENGTH)
        if is_bracketed and len(runs) > 2:
            strength = np.sqrt(lower * upper)
    return min(runs, key=lambda run: run[0])[1:]


def record_faults(path, samples, references, conforming_distances, is_quantized):
    """Save six faults, one in each sixth of the layers, and yield their manifest entries."""
    generator = np.random.default_rng(zlib.crc32(path.parent.name.encode()))
    specific_kind = "wrong_zero_point" if is_quantized else "activation_approximation"
    natural_kinds = generator.permutation([*faults.NATURAL_FAULTS, specific_kind])[:2]
    kinds = [*generator.permutation(faults.TUNED_FAULTS).tolist(), *natural_kinds.tolist()]
    depths = (generator.permutation(6) + generator.uniform(0.2, 0.8, 6)) / 6
    for index, (kind, depth, ratio) in enumerate(
        itertools.zip_longest(kinds, depths, TARGET_RATIOS)
    ):
        run = functools.partial(run_fault, path, samples, references, kind, depth)
        outputs, entry = tune_fault(run, ratio * conforming_distances) if ratio else run()
        np.save(path.with_name(file_name := f"fault_{index}.npy"), outputs)
        yield {"file": file_name, **entry, "target_ratio": ratio}


def record_case(name, precision, directory):
    module, inputs, output_name = models.MODELS[name]()
    module.eval()
    if precision == "f16":
        module, inputs = models.convert_to_float16(module, inputs)
    samples, is_quantized = models.split_inputs(inputs), precision in ("qdq", "dynamic")
    path = models.export_model(name, precision, module, samples, output_name)
    outputs, omitted = run_conforming_devices(path, None if is_quantized else module, samples)
    references = outputs["onnxruntime"]
    np.savez(directory / "inputs.npz", **inputs)
    for device, output in outputs.items():
        np.save(directory / f"{device}.npy", output.astype(references.dtype))
    distances = compute_conforming_distances(path, outputs, samples, is_quantized)
    fault_arguments = [each[:FAULT_INPUT_COUNT] for each in (samples, references, distances)]
    manifest = {
        "output": output_name,
        "devices": list(outputs),
        "omitted": omitted,
        "conforming_distance": distances.tolist(),
        "faults": list(record_faults(path, *fault_arguments, is_quantized)),
    }
    (partial_path := directory / "manifest.partial").write_text(json.dumps(manifest, indent=2))
    partial_path.replace(directory / "manifest.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(models.MODELS))
    names = parser.parse_args().models or list(models.MODELS)
    if unknown_names := set(names) - set(models.MODELS):
        parser.error(f"unknown models {sorted(unknown_names)}; expected {list(models.MODELS)}")
    torch.set_num_threads(1)
    for name, precision in itertools.product(names, models.PRECISIONS):
        directory = CACHE_DIRECTORY / "deployed" / f"{name}_{precision}"
        if not (directory / "manifest.json").exists():
            directory.mkdir(parents=True, exist_ok=True)
            record_case(name, precision, directory)
            print(f"Recorded {directory.name}", flush=True)


if __name__ == "__main__":
    main()
