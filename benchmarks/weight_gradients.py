"""ResNet-18's weight gradients against PyTorch's: ``python -m benchmarks.weight_gradients``.

The network is exported without folding its batch norms, so that each weight keeps its name. The
reference is PyTorch in float64.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import torch

import jaxref
from benchmarks.onnx_models import build_resnet18, load_images

MAX_RELATIVE_ERROR = 1e-4


def main():
    network, image = build_resnet18(), load_images()[0]["image"][..., ::2, ::2].copy()
    dy = np.random.default_rng(0).standard_normal((1, 1000), np.float32)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory) / "resnet18.onnx"
        torch.onnx.export(
            network, torch.tensor(image), path, dynamo=False, do_constant_folding=False
        )
        model = jaxref.load(path)
        network.double()(torch.tensor(image).double()).backward(torch.tensor(dy).double())
        expected = {name: x.grad.numpy() for name, x in network.named_parameters()}
        parameters = {name: x for name, x in model.parameters.items() if name in expected}
        compute_gradients = jax.grad(lambda weights, x: (model.apply(weights, x) * dy).sum())
        backward = model.vjp(list(expected)).run([image, dy])
        results = {
            "jax.grad of apply": jax.jit(compute_gradients)(parameters, image),
            "vjp": {name: backward[f"grad_{name}"] for name in expected},
        }
    errors = {
        label: max(np.linalg.norm(actual[n] - x) / np.linalg.norm(x) for n, x in expected.items())
        for label, actual in results.items()
    }
    for label, error in errors.items():
        print(f"{label}: the largest relative error of {len(expected)} gradients is {error:.1e}")
    return int(max(errors.values()) > MAX_RELATIVE_ERROR)


if __name__ == "__main__":
    sys.exit(main())
