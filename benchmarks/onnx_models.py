"""The real models that the ONNX benchmarks share. They are built once, in a cache directory.

This needs the peers, and huggingface_hub to download the weights.
"""

import json
import logging
import os
import re
import shutil
import warnings
from pathlib import Path

import matplotlib.cbook
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from PIL import Image

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "jaxref" / "onnx"
LIGHT_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A kernel that is fast and wrong is worth less than one that is slow and right.",
    "The ferry leaves at six, so we should be at the harbour well before the shops close.",
    "Small errors add up like a random walk, unless something makes them agree in sign.",
    "Peel the apples, cut them in half, and let them cook in red wine for twenty minutes.",
]


def tokenize_sentences(length=32):
    """Return the sentences as padded tokens. Each word is a single token."""
    tokenizer = json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())
    samples = []
    for sentence in SENTENCES:
        words = ["[CLS]", *re.findall(r"\w+|\S", sentence.lower()), "[SEP]"]
        tokens = [tokenizer["model"]["vocab"][word] for word in words]
        ids = np.array([tokens + [0] * (length - len(tokens))])
        samples.append(
            {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
        )
    return samples


def load_images():
    """Return four crops of matplotlib's sample photograph, normalised as for ImageNet."""
    image = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    boxes = [(0, 40, 512, 552), (0, 0, 400, 400), (112, 200, 512, 600), (130, 80, 400, 350)]
    pixels = np.stack([image.crop(box).resize((224, 224)) for box in boxes]) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return [{"image": each.transpose(2, 0, 1)[None].astype(np.float32, "C")} for each in pixels]


def build_resnet18():
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    layers = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "act1": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, 1),
    }
    for index, width in enumerate((64, 128, 256, 512), 1):
        blocks = Block(max(width // 2, 64), width), Block(width, width)
        layers[f"layer{index}"] = nn.Sequential(*blocks)
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return network.eval()


def export_resnet18(path):
    import torch

    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(build_resnet18(), torch.zeros(1, 3, 224, 224), path, dynamo=False, **names)


def quantize_model(source, path, samples, **options):
    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(source, path, Reader(), quantization.QuantFormat.QDQ, **options)


def make_downloader(name):
    return lambda path: shutil.copyfile(hf_hub_download(MINILM, f"onnx/{name}.onnx"), path)


def get_cached_model(name, write_model):
    path = CACHE_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        logging.disable(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write_model(partial := path.with_suffix(".partial.onnx"))
        partial.replace(path)
    return path


def load_real_models():
    """Return the path and some real samples of each pretrained model, by name."""
    text, images = tokenize_sentences(), load_images()
    minilm = get_cached_model("minilm", make_downloader("model"))
    resnet = get_cached_model("resnet18", export_resnet18)
    products = {"op_types_to_quantize": ["MatMul"]}
    return {
        "minilm": (minilm, text),
        "minilm_qdq": (
            get_cached_model(
                "minilm_qdq", lambda path: quantize_model(minilm, path, text, **products)
            ),
            text,
        ),
        "minilm_dynamic": (
            get_cached_model("minilm_dynamic", make_downloader("model_quantized")),
            text,
        ),
        "resnet18": (resnet, images),
        "resnet18_qdq": (
            get_cached_model(
                "resnet18_qdq", lambda path: quantize_model(resnet, path, images, per_channel=True)
            ),
            images,
        ),
    }


def load_light_models():
    """Return the nine networks bundled with onnx. All their weights have one constant value."""
    generator, models = np.random.default_rng(0), {}
    for path in sorted(LIGHT_MODEL_DIRECTORY.glob("light_*.onnx")):
        graph = onnx.load(path).graph
        [name] = {each.name for each in graph.input} - {each.name for each in graph.initializer}
        images = generator.random((4, 1, 3, 224, 224), np.float32)
        models[path.stem] = path, [{name: image} for image in images]
    return models
