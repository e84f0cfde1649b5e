"""Seeded random nodes of every operator, run by onnxruntime and checked by jaxref.

``JAXREF_ONNX_ROUNDS=50`` runs 50 times as many cases. Where onnxruntime deviates from the ONNX
specification (see docs/onnx.md), the generators or ``get_runtime_deviation`` exclude the case.
"""

import os
import zlib
from collections import Counter

import numpy as np
import pytest

import jaxref
from jaxref.errors import UnsupportedError
from jaxref.formats.onnx.operators import TABLE
from jaxref.targets import onnxruntime

from .models import save_model
from .random_nodes import GENERATORS, SCHEMAS, NodeSampler

ROUND_COUNT = int(os.environ.get("JAXREF_ONNX_ROUNDS", "1"))
MAX_ATTEMPTS = 200
# Operators that share a generator share its cases.
KIND_COUNTS = Counter(GENERATORS.values())
CASES = [
    (kind, seed)
    for kind, generate in sorted(GENERATORS.items())
    for seed in range(ROUND_COUNT * max(3 // KIND_COUNTS[generate], 1))
]


def get_runtime_deviation(node, attributes, inputs):
    """Return how onnxruntime 1.32 deviates from the specification on this node, if it does."""
    dtypes = {dtype.name for dtype in node.dtypes.values()}
    if node.kind in ("Attention", "Gelu", "HardSwish") and "float64" in dtypes:
        return "the constants of the formula are rounded to float32"
    if node.kind == "ReduceLogSumExp" and dtypes & {"int32", "int64"}:
        return "each exponential is truncated to an integer"
    mode = attributes.get("qk_matmul_output_mode")
    if mode is not None and mode.i == 2:
        return "a masked score is the lowest finite number, not -inf"
    if "is_causal" in attributes and "x4" in inputs and inputs["x0"].shape[-2] == 1:
        return "a single query after a cache attends all the new keys"
    if node.kind == "Clip" and node.opset < 12 and "float16" in dtypes:
        return "an omitted limit is that of float32"
    return None


def draw_runnable_case(kind, seed, directory):
    """Return a model that jaxref and onnxruntime both support, its inputs and the outputs."""
    rng = np.random.default_rng([seed, zlib.crc32(kind.encode())])
    for _ in range(MAX_ATTEMPTS):
        node = NodeSampler(rng, kind)
        proto, inputs = node.build_model()
        attributes = {each.name: each for each in proto.graph.node[0].attribute}
        if get_runtime_deviation(node, attributes, inputs):
            continue
        try:
            model = jaxref.load(save_model(proto, directory))
            [actual] = onnxruntime.run(model.file, model.bind(inputs)[0], [inputs], [])
        except UnsupportedError:
            continue
        return model, inputs, actual
    pytest.fail(f"none of {MAX_ATTEMPTS} nodes is supported by both jaxref and onnxruntime")


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_random_node_agrees_with_onnxruntime(tmp_path, peer, kind, seed):
    peer("onnxruntime")
    if all(schema.name != kind for schema in SCHEMAS):
        pytest.skip("this release of onnx lacks the operator")
    model, inputs, actual = draw_runnable_case(kind, seed, tmp_path)
    report = jaxref.check(model, inputs, actual, budget=0)
    assert report.verdict != "fail", f"{report}\n{model.file.proto.graph.node}\n{inputs}"
    # A nearest neighbour at a tie may be either one. Other results must then be close.
    if not report.passed and kind not in ("Resize", "Upsample"):
        for name, values in model.run(inputs).items():
            np.testing.assert_allclose(values.astype(float), actual[name].astype(float), 0.02, 0.02)


def test_every_operator_up_to_opset_26_has_a_generator():
    """Later operators are covered by onnx's node tests alone."""
    kinds = {schema.name for schema in SCHEMAS if schema.since_version <= 26}
    assert kinds & set(TABLE) <= set(GENERATORS) <= set(TABLE)
