"""Pretrained models, their inputs, and their export to ONNX in four precisions."""

import copy
from importlib.resources import files
from types import MethodType

import numpy as np
import torch
import transformers
from onnxruntime import quantization
from PIL import Image, ImageOps
from torch import nn

from benchmarks.onnx_models import build_resnet18, get_cached_model, quantize_model

PRECISIONS = ("f32", "f16", "qdq", "dynamic")
PHOTOGRAPHS = "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png"
SENTENCES = [
    "The night train to Vienna was two hours late, so we bought coffee and waited on the platform.",
    "Heat the oil in a heavy pan, add the onions, and stir until they are soft and golden brown.",
    "After a year of falling prices, the central bank said on Tuesday that it would cut its rate "
    "again, although several members of the board had argued in public for a longer pause.",
    "She opened the letter, read it twice, and put it back in the drawer without saying a word.",
    "Most of the light from a distant galaxy left its stars long before the Earth had formed.",
    "If the build fails on your machine, delete the cache, update the compiler, and try once more.",
]


class SingleOutputModel(nn.Module):
    """Call a transformers model with positional inputs, and return its first output."""

    def __init__(self, name, model_class, input_names, *, submodule="", **call_options):
        super().__init__()
        model = model_class.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
        self.model = model.get_submodule(submodule)
        self.input_names, self.call_options = input_names, call_options

    def forward(self, *inputs):
        named_inputs = dict(zip(self.input_names, inputs, strict=True))
        return self.model(**named_inputs, **self.call_options)[0]


def fold_batch_norms(module):
    """Fold each BatchNorm2d into the preceding Conv2d, so that all devices get the same weights."""
    for parent in list(module.modules()):
        children = list(parent.named_children())
        convolutions = [each for each in children if isinstance(each[1], nn.Conv2d)]
        norms = [each for each in children if isinstance(each[1], nn.BatchNorm2d)]
        for (name, convolution), (norm_name, norm) in zip(convolutions, norms, strict=False):
            setattr(parent, name, nn.utils.fuse_conv_bn_eval(convolution, norm))
            setattr(parent, norm_name, nn.Identity())
    return module


def load_photographs():
    """Return the central squares of the photographs at 224x224, normalised as for ImageNet."""
    images = [Image.open(files("skimage.data") / name) for name in PHOTOGRAPHS.split()]
    pixels = np.stack([ImageOps.fit(image.convert("RGB"), (224, 224)) for image in images]) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": pixels.transpose(0, 3, 1, 2)[:, None].astype(np.float32, "C")}


def tokenize_sentences(name, length, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(SENTENCES, max_length=length, truncation=True, **options)
    return {key: np.array(value, np.int64)[:, None] for key, value in tokens.items()}


def synthesize_audio(seed, sample_rate=16000):
    """Return 30 s of harmonic tones with a varying pitch, modulated at a syllable rate."""
    generator, time = np.random.default_rng(seed), np.arange(30 * sample_rate) / sample_rate
    pitch = np.interp(time, np.linspace(0, 30, 90), generator.uniform(90, 260, 90))
    phase = 2 * np.pi * np.cumsum(pitch) / sample_rate
    audio = sum(generator.random() / order * np.sin(order * phase) for order in range(1, 25))
    envelope = np.maximum(np.sin(2 * np.pi * generator.uniform(2, 5) * time), 0)
    return 0.2 * audio * envelope + generator.normal(0, 0.003, time.size)


def load_resnet18():
    return fold_batch_norms(build_resnet18()), load_photographs(), "logits"


def load_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = tokenize_sentences(name, 32, padding="max_length")
    return SingleOutputModel(name, transformers.BertModel, [*inputs]), inputs, "last_hidden_state"


def load_dinov2():
    module = SingleOutputModel("facebook/dinov2-small", transformers.Dinov2Model, ["pixel_values"])
    # The input size is fixed, so the position embeddings are interpolated once, before the export.
    embeddings = module.model.embeddings
    positions = embeddings.interpolate_pos_encoding(torch.zeros(1, 257, 384), 224, 224)
    embeddings.position_embeddings = nn.Parameter(positions.detach().contiguous())
    embeddings.interpolate_pos_encoding = MethodType(
        lambda self, *_: self.position_embeddings, embeddings
    )
    return module, load_photographs(), "last_hidden_state"


def load_resnet50():
    model_class = transformers.ResNetForImageClassification
    module = SingleOutputModel("microsoft/resnet-50", model_class, ["pixel_values"])
    return fold_batch_norms(module), load_photographs(), "logits"


def load_whisper():
    name = "openai/whisper-tiny"
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor([synthesize_audio(seed) for seed in range(4)], sampling_rate=16000)
    inputs = {"input_features": np.array(features["input_features"], np.float32)[:, None]}
    module = SingleOutputModel(name, transformers.WhisperModel, [*inputs], submodule="encoder")
    return module, inputs, "last_hidden_state"


def load_distilgpt2():
    name = "distilbert/distilgpt2"
    inputs = tokenize_sentences(name, 16)
    module = SingleOutputModel(name, transformers.GPT2LMHeadModel, [*inputs], use_cache=False)
    return module, inputs, "logits"


# Each loader returns the float32 module, its inputs stacked along axis 0, and its output's name.
DEVELOPMENT_MODELS = {"resnet18": load_resnet18, "minilm": load_minilm, "dinov2": load_dinov2}
HELD_OUT_MODELS = {
    "resnet50": load_resnet50,
    "whisper": load_whisper,
    "distilgpt2": load_distilgpt2,
}
MODELS = DEVELOPMENT_MODELS | HELD_OUT_MODELS


def split_inputs(inputs):
    """Return one feed dictionary for each index of the stacked inputs' axis 0."""
    return [dict(zip(inputs, arrays, strict=True)) for arrays in zip(*inputs.values(), strict=True)]


def convert_to_float16(module, inputs):
    convert_array = lambda array: array.astype(np.float16) if array.dtype == np.float32 else array
    return copy.deepcopy(module).half(), {key: convert_array(each) for key, each in inputs.items()}


def export_model(name, precision, module, samples, output_name):
    """Return the path of the ONNX file. For precision f16, module and samples must be float16."""

    def write_float_model(path):
        arguments = tuple(torch.from_numpy(array) for array in samples[0].values())
        names = {"input_names": [*samples[0]], "output_names": [output_name]}
        torch.onnx.export(module, arguments, path, dynamo=False, opset_version=17, **names)

    def write_quantized_model(path):
        source = export_model(name, "f32", module, samples, output_name)
        if precision == "dynamic":
            # With int8 weights and no VNNI, the unoptimized MatMulInteger kernel saturates.
            quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
        elif name.startswith("resnet"):
            quantize_model(source, path, samples, per_channel=True)
        else:
            quantize_model(source, path, samples, op_types_to_quantize=["MatMul", "Gemm", "Conv"])

    write_model = write_float_model if precision in ("f32", "f16") else write_quantized_model
    return get_cached_model(f"deployed/{name}_{precision}/model", write_model)
