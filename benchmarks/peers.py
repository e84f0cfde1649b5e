"""The MLPerf Tiny models, and the other implementations that run them one sample at a time."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np

CORPUS = Path(os.environ.get("JAXREF_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
INT8_MODELS = ("ad_int8", "kws_int8", "resnet8_int8", "vww_int8")
FLOAT_MODELS = ("resnet8_f32", "vww_f32")


def get_corpus_path(name, suffix=".tosa"):
    return CORPUS / "mlperf-tiny" / f"{name}{suffix}"


def generate_perturbed_inputs(name, count):
    """Return ``count`` distinct inputs: the model's samples blended with 0% to 100% noise."""
    samples, generator = np.load(get_corpus_path(name, ".input.npy")), np.random.default_rng(0)
    repeated = samples[np.arange(count) % len(samples)].astype(np.float32)
    noise_level = np.linspace(0, 1, count, dtype=np.float32).reshape(-1, *[1] * (repeated.ndim - 1))
    noise = generator.random(repeated.shape, np.float32) * np.ptp(repeated) + repeated.min()
    return (repeated + noise_level * (noise - repeated)).astype(samples.dtype)


@contextmanager
def suppress_stdout():
    """Redirect file descriptor 1 to the null device, to suppress a native library's output."""
    saved_descriptor = os.dup(1)
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def create_tosa_runner(name):
    """Return a function that runs one sample on Arm's TOSA reference model."""
    from tosa_tools.tosa_reference_model import run

    graph, example_output = (
        get_corpus_path(name).read_bytes(),
        np.load(get_corpus_path(name, ".output.npy"))[0],
    )

    def run_sample(x):
        with suppress_stdout():
            [output], _ = run(graph, [x])
        return np.frombuffer(output, example_output.dtype).reshape(example_output.shape).copy()

    return run_sample


def check_with_tosa(name, inputs_path, actual_path, sample_count):
    """Compare the first ``sample_count`` outputs with those of the TOSA reference model."""
    run, inputs, actual = create_tosa_runner(name), np.load(inputs_path, "r"), np.load(actual_path)
    for x, y in zip(inputs[: int(sample_count)], actual, strict=False):
        np.testing.assert_allclose(run(np.array(x)), y, rtol=1e-3, atol=1e-6)


def create_interpreter(name, kernels, **options):
    """Return LiteRT with its "reference" kernels or its "default" ones, which are XNNPACK's."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = {"reference": OpResolverType.BUILTIN_REF, "default": OpResolverType.AUTO}[kernels]
    interpreter = Interpreter(
        str(get_corpus_path(name, ".tflite")), experimental_op_resolver_type=resolver, **options
    )
    interpreter.allocate_tensors()
    return interpreter


def create_litert_runner(name, kernels, **options):
    """Return a function that runs one sample on LiteRT."""
    runner = create_interpreter(name, kernels, **options)
    [source], [result] = runner.get_input_details(), runner.get_output_details()

    def run_sample(x):
        runner.set_tensor(source["index"], x)
        runner.invoke()
        return runner.get_tensor(result["index"])

    return run_sample


def run_litert_layers(name, inputs):
    """Return the result of each of the model's operators under LiteRT's default kernels."""
    import flatbuffers
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_litert.schema_py_generated import ModelT

    model = ModelT.InitFromPackedBuf(get_corpus_path(name, ".tflite").read_bytes())
    [graph], builder = model.subgraphs, flatbuffers.Builder()
    graph.outputs = [int(operator.outputs[0]) for operator in graph.operators]
    builder.Finish(model.Pack(builder), b"TFL3")
    runner, samples = Interpreter(model_content=bytes(builder.Output())), []
    runner.allocate_tensors()
    for x in inputs:
        runner.set_tensor(int(graph.inputs[0]), x)
        runner.invoke()
        samples.append([runner.get_tensor(index) for index in graph.outputs])
    return [np.stack(layer) for layer in zip(*samples, strict=True)]
