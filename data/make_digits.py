"""Remake the digits models and their samples: ``python data/make_digits.py``.

It needs scikit-learn and tosa-tools. Every stored output comes from Arm's reference model.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tosa_tools.tosa_reference_model as reference_model
from sklearn.datasets import load_digits

from jaxref import ops

FOLDER = Path(__file__).parent
TOOLS = Path(reference_model.__file__).parent.parent / "bin"
SAMPLES = 64
# name, the name of its activation, OHWI weight shape, padding
LAYERS = (
    ("conv1", "act1", (8, 3, 3, 1), 1),
    ("conv2", "act2", (16, 3, 3, 8), 1),
    ("dense", "scores", (10, 4, 4, 16), 0),
)
TYPES = {"float32": "FP32", "int8": "INT8", "int32": "INT32"}


def forward(weights, x):
    """Return each layer's activation."""
    activations = {}
    for name, result, _, padding in LAYERS:
        x = ops.max_pool(x, kernel=2) if name == "dense" else x
        x = ops.conv(x, *weights[name], padding=padding, weights_format="OXI")
        x = activations[result] = x if name == "dense" else ops.relu(x)
    return activations


def train(images, labels):
    generator = np.random.default_rng(0)
    weights = {
        name: (
            generator.standard_normal(shape, np.float32)
            * np.float32(2 / np.prod(shape[1:])) ** 0.5,
            np.zeros(shape[0], np.float32),
        )
        for name, _, shape, _ in LAYERS
    }

    def loss(weights, x, y):
        scores = ops.log_softmax(forward(weights, x)["scores"].reshape(-1, 10))
        return -jnp.take_along_axis(scores, y[:, None], 1).mean()

    @jax.jit
    def step(weights, velocity, x, y):
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, jax.grad(loss)(weights, x, y))
        return jax.tree.map(lambda w, v: w - 0.03 * v, weights, velocity), velocity

    velocity = jax.tree.map(np.zeros_like, weights)
    for picked in generator.integers(len(images), size=(1000, 64)):
        weights, velocity = step(weights, velocity, images[picked], labels[picked])
    return jax.tree.map(np.asarray, weights)


class Writer:
    """Collects a TOSA graph in its JSON form, which flatc turns into a flatbuffer."""

    def __init__(self, dtype):
        self.operators, self.tensors, self.shapes, self.computed = [], [], [], {}
        self.tensor("image", (1, 8, 8, 1), dtype)

    def tensor(self, name, shape, dtype, **more):
        self.tensors.append({"name": name, "shape": list(shape), "type": TYPES[dtype], **more})

    def emit(self, op, inputs, name, **attribute):
        kind = op.title().replace("_", "").replace("2D", "2d") + "Attribute"
        self.operators.append(
            {
                "op": op,
                "attribute_type": kind,
                "attribute": attribute,
                "inputs": inputs,
                "outputs": [name],
            }
        )
        return name

    def constant(self, name, values, dtype):
        values = np.atleast_1d(np.asarray(values, dtype))
        self.tensor(name, values.shape, dtype, data=list(values.tobytes()))
        return self.emit("CONST", [], name)

    def shape(self, name, extents):
        data = list(np.array(extents, np.int64).tobytes())
        self.shapes.append({"name": name, "rank": len(extents), "data": data})
        return self.emit("CONST_SHAPE", [], name)

    def operator(self, op, inputs, name, shape, dtype, **attribute):
        self.tensor(name, shape, dtype)
        self.computed[name] = shape, dtype
        return self.emit(op, inputs, name, **attribute)

    def serialize(self, outputs):
        block = {"name": "main", "inputs": ["image"], "outputs": outputs}
        block |= {"operators": self.operators, "tensors": self.tensors, "shapes": self.shapes}
        version = {"_major": 1, "_minor": 0, "_patch": 0, "_draft": False}
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "graph.json")
            regions = [{"name": "main", "blocks": [block]}]
            source.write_text(json.dumps({"version": version, "regions": regions}))
            command = [TOOLS / "flatc", "--binary", "-o", scratch, TOOLS / "tosa.fbs", source]
            subprocess.run(command, check=True)
            return source.with_suffix(".tosa").read_bytes()

    def run(self, images, names):
        """Return Arm's reference model's values of the named tensors."""
        graph = self.serialize(names)
        results = zip(*(reference_model.run(graph, [image])[0] for image in images), strict=True)
        return {
            name: np.stack([np.frombuffer(x, dtype).reshape(shape) for x in samples])
            for name, samples in zip(names, results, strict=True)
            for shape, dtype in [self.computed[name]]
        }


def quantization(values):
    """Return the int8 scale and zero point that cover these values."""
    low, high = min(float(values.min()), 0.0), float(values.max())
    scale = (high - low) / 255
    return scale, round(-128 - low / scale)


def build(weights, ranges=None, pads_with_zero=None):
    """Return the float graph or, given each tensor's quantization, the int8 one."""
    dtype, wide = ("float32", "float32") if ranges is None else ("int8", "int32")
    graph, x = Writer(dtype), "image"
    scale, zero = (1.0, 0) if ranges is None else ranges["image"]
    for name, result, (channels, *_), padding in LAYERS:
        w, bias = weights[name]
        shape = (1, 1, 1, channels) if name == "dense" else (1, 8, 8, channels)
        if name == "dense":
            window = {"kernel": [2, 2], "stride": [2, 2], "pad": [0] * 4, "nan_mode": "PROPAGATE"}
            x = graph.operator("MAX_POOL2D", [x], "pool", (1, 4, 4, 16), dtype, **window)
        if name == pads_with_zero:
            border = graph.shape("border", [0, 0, 1, 1, 1, 1, 0, 0])
            inputs = [x, border, graph.constant("fill", 0, dtype)]
            x, padding = graph.operator("PAD", inputs, "padded", (1, 10, 10, w.shape[-1]), dtype), 0
        if ranges is not None:
            steps = np.abs(w).max((1, 2, 3)) / 127
            w, bias = np.round(w / steps[:, None, None, None]), np.round(bias / (scale * steps))
        operands = {"w": (w, dtype), "bias": (bias, wide), "zp": (zero, dtype), "w_zp": (0, dtype)}
        inputs = [x, *(graph.constant(f"{name}_{key}", *pair) for key, pair in operands.items())]
        window = {"pad": [padding] * 4, "stride": [1, 1], "dilation": [1, 1]}
        x = graph.operator("CONV2D", inputs, name, shape, wide, acc_type=TYPES[wide], **window)
        if ranges is not None:
            factors = scale * steps / ranges[result][0]
            multiplier, shift = zip(*map(ops.multiplier_and_shift, factors.tolist()), strict=True)
            scale, zero = ranges[result]
            operands = {"multiplier": (multiplier, wide), "shift": (shift, dtype)}
            operands |= {"x_zp": (0, wide), "zp": (zero, dtype)}
            inputs = [
                x,
                *(graph.constant(f"{result}_{key}", *pair) for key, pair in operands.items()),
            ]
            flags = {"scale32": True, "rounding_mode": "SINGLE_ROUND", "per_channel": True}
            x = graph.operator("RESCALE", inputs, result, shape, dtype, **flags)
        elif name != "dense":
            low, high = (
                list(np.float32(limit).tobytes()) for limit in (0, np.finfo(np.float32).max)
            )
            limits = {"min_val": low, "max_val": high, "nan_mode": "PROPAGATE"}
            x = graph.operator("CLAMP", [x], result, shape, dtype, **limits)
    graph.operator("RESHAPE", [x, graph.shape("logits_shape", [1, 10])], "logits", (1, 10), dtype)
    return graph


def main():
    digits = load_digits()
    images = (digits.images / 16).astype(np.float32)[..., None]
    order = np.random.default_rng(1).permutation(len(images))
    held_out, training = order[:300], order[300:]
    weights = train(images[training], digits.target[training])
    seen = {"image": images[training], **forward(weights, images[training])}
    ranges = {name: quantization(np.asarray(values)) for name, values in seen.items()}
    real = images[held_out, None]
    codes = np.asarray(ops.quantize(real, *ranges["image"], dtype="int8"))
    np.save(FOLDER / "digits.labels.npy", digits.target[held_out[:SAMPLES]].astype(np.int8))
    for name, graph, inputs in (
        ("digits_f32", build(weights), real),
        ("digits_int8", build(weights, ranges), codes),
    ):
        (FOLDER / f"{name}.tosa").write_bytes(graph.serialize(["logits"]))
        logits = graph.run(inputs, ["logits"])["logits"]
        np.save(FOLDER / f"{name}.input.npy", inputs[:SAMPLES])
        np.save(FOLDER / f"{name}.output.npy", logits[:SAMPLES])
        tensors = graph.run(inputs[:SAMPLES], list(graph.computed))
        np.savez_compressed(FOLDER / f"{name}.tensors.npz", **tensors)
        accuracy = (logits.argmax(-1).ravel() == digits.target[held_out]).mean()
        print(f"{name}: {accuracy:.1%} of {len(held_out)} held-out digits are right")
    faulty = build(weights, ranges, pads_with_zero="conv2").run(codes[:SAMPLES], list(tensors))
    np.savez_compressed(FOLDER / "digits_int8.faulty.npz", **faulty)


if __name__ == "__main__":
    main()
