"""Seeded inputs for a oneDNN graph, whose backward kinds read the results of a forward pass."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxref import ops
from jaxref.formats.onednn.dump import Dump, Op
from jaxref.formats.onednn.kinds import KINDS
from jaxref.graph import Graph, seeding
from jaxref.graph.input_constraints import infer_input_constraints
from jaxref.graph.interpreter import evaluate_graph
from jaxref.ops.core.input_constraints import POSITIVE, ValueConstraint
from jaxref.ops.core.settings import isolate_settings

DerivedInput = tuple[int, int, Callable[[np.ndarray], Any]]
"""The id of an input, the id of its source tensor, and the function that derives it."""

_WEIGHT_PREPROCESSING_KINDS = (
    "Dequantize",
    "DynamicDequantize",
    "TypeCast",
    "StaticTranspose",
    "StaticReshape",
)

_FORWARD_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ClampBackward": lambda x, op: ops.clamp(x, op["min"], op["max"]),
    "EluBackward": lambda x, op: ops.elu(x, alpha=op["alpha"]),
    "ReLUBackward": lambda x, op: ops.relu(x),
    "SigmoidBackward": lambda x, op: ops.sigmoid(x),
    "TanhBackward": lambda x, op: ops.tanh(x),
    "SoftMaxBackward": lambda x, op: ops.softmax(x, axis=op["axis"]),
    "LogSoftmaxBackward": lambda x, op: ops.log_softmax(x, axis=op["axis"]),
}


def generate_seeded_inputs(
    graph: Graph, dump: Dump, seed: int, samples: int | None
) -> dict[str, np.ndarray]:
    """Return random inputs, with statistics and forward results that are consistent with them."""
    constraints = infer_input_constraints(graph)
    for op in dump.ops:
        constraints |= {
            str(id): constraint
            for id, constraint in _list_input_constraints(dump, op)
            if id in dump.inputs
        }
    inputs = seeding.generate_inputs(graph, seed, samples, constraints)
    for name, is_halved in (each for op in dump.ops for each in _find_int8_weights(dump, op)):
        inputs[name] = _restrict_weights_for_non_vnni(inputs[name], is_halved)
    derived_inputs = {each[0]: each for op in dump.ops for each in _list_derived_inputs(dump, op)}
    for id, source, derive in derived_inputs.values():
        if str(id) in inputs:
            for index in range(samples or 0) or [...]:
                sample = {name: values[index] for name, values in inputs.items()}
                derived = np.asarray(
                    derive(_evaluate_tensor(graph, sample, str(source)).astype(np.float32))
                )
                inputs[str(id)][index] = derived.reshape(graph.tensors[str(id)].shape)
    return inputs


def _list_input_constraints(dump: Dump, op: Op) -> Iterator[tuple[int, ValueConstraint]]:
    if op.kind == "SqrtBackward":
        yield op.inputs[0], POSITIVE
    elif op.kind == "BatchNormForwardTraining":
        yield op.inputs[2], POSITIVE
    elif op.kind in ("Add", "Subtract"):
        positions, length = (dump.tensors[id] for id in op.inputs)
        # The two sequence lengths of a causal mask. A large difference would mask every score.
        if length.dtype == "s32" and length.shape in ((), (1,)):
            extent = max((1, *(positions.shape or ())[-1:]))
            yield op.inputs[1], ValueConstraint(span=(extent, extent))


def _find_int8_weights(dump: Dump, op: Op) -> Iterator[tuple[str, bool]]:
    """Yield the input with a layer's s8 weights, and whether the library may halve them."""

    def find_quantized_source(id: int) -> int:
        while (producer := dump.producers.get(id)) and producer.kind in _WEIGHT_PREPROCESSING_KINDS:
            id = producer.inputs[0]
        return id

    if op.kind in ("Convolution", "ConvTranspose", "MatMul"):
        data, weights = map(find_quantized_source, op.inputs[:2])
        types = dump.tensors[data].dtype, dump.tensors[weights].dtype
        if types in (("u8", "s8"), ("s8", "s8")) and weights in dump.inputs:
            yield str(weights), types[0] == "s8" and op.kind != "MatMul"


def _restrict_weights_for_non_vnni(weights: np.ndarray, is_halved: bool) -> np.ndarray:
    """Without VNNI, pairs of products are summed in saturating int16, so use 7-bit weights.

    For signed data the library's convolutions halve the weights, which is exact for even ones.
    """
    if is_halved:
        # Round odd weights away from zero, so that small weights do not all become 0.
        return (weights + weights % 2 * np.where(weights == 127, -1, np.sign(weights))).astype(
            np.int8
        )
    return weights if np.abs(weights.astype(np.int16)).max(initial=0) <= 64 else weights >> 1


def _list_derived_inputs(dump: Dump, op: Op) -> Iterator[DerivedInput]:
    attributes = KINDS[op.kind].resolve_attributes(op.attributes)
    rank = len(dump.tensors[op.inputs[0]].shape or ())
    if op.kind in _FORWARD_FUNCTIONS and attributes.get("use_dst", True):
        result = op.inputs["axis" in attributes]
        yield result, result, partial(_FORWARD_FUNCTIONS[op.kind], op=attributes)
    elif op.kind in ("BatchNormTrainingBackward", "LayerNormBackward"):
        if "data_format" in attributes:
            channel = 1 if attributes["data_format"] == "NCX" else rank - 1
            axes = tuple(axis for axis in range(rank) if axis != channel)
        else:
            axes = tuple(range(attributes["begin_norm_axis"] % rank, rank))
        yield op.inputs[2], op.inputs[0], lambda x: x.mean(axes, np.float64)
        yield op.inputs[3], op.inputs[0], lambda x: x.var(axes, np.float64)
    elif op.kind == "Select" and _is_causal_mask(dump, op):
        yield op.inputs[2], op.inputs[2], lambda fill: np.full_like(fill, -np.inf)
    elif _recomputes_softmax(dump, op):
        yield op.inputs[1], op.inputs[0], _compute_log_sum_exp


def _is_causal_mask(dump: Dump, op: Op) -> bool:
    """Return whether ``op`` replaces softmax scores by a scalar, under a computed condition."""
    consumers = dump.consumers.get(op.outputs[0], ())
    softmax = [each.kind == "SoftMax" or _recomputes_softmax(dump, each) for each in consumers]
    is_scalar_fill = dump.tensors[op.inputs[2]].shape in ((), (1,))
    return softmax == [True] and is_scalar_fill and op.inputs[0] in dump.producers


def _recomputes_softmax(dump: Dump, op: Op) -> bool:
    """Return whether ``op`` recomputes attention probabilities as ``exp(scores - stats)``."""
    if op.kind != "Subtract":
        return False
    scores, stats = (dump.tensors[id].shape or () for id in op.inputs)
    consumers = [consumer.kind for consumer in dump.consumers.get(op.outputs[0], ())]
    return consumers == ["Exp"] and stats == (*scores[:-1], 1) and stats != scores


def _compute_log_sum_exp(x: np.ndarray) -> np.ndarray:
    maximum = x.max(-1, keepdims=True, initial=-np.inf)
    x -= maximum
    return maximum + np.log(np.exp(x, out=x).sum(-1, keepdims=True))


def _evaluate_tensor(graph: Graph, inputs: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    with isolate_settings():
        compute = jax.jit(lambda input_values: evaluate_graph(graph, input_values, [name])[name])
        return np.asarray(inputs[name] if name in inputs else compute(dict(inputs)))
