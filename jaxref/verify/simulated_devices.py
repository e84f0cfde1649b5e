"""Seeded simulations of conforming devices: every node errs as much as its own rule expects.

Errors then propagate through the graph as they really do, with their correlations. A device that
fuses operators, or keeps float32 between 16-bit ones, omits some of these errors.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.graph import Graph, Node
from jaxref.graph.interpreter import get_reference_arguments, interpret_graph
from jaxref.ops.core.guards import get_bits
from jaxref.ops.core.rounding import F32, F64, as_working, get_spacing, round_to
from jaxref.ops.core.tensor_cores import simulates_hardware
from jaxref.ops.error_bounds.model import ErrorBound, get_rounding_error
from jaxref.passes.packing import list_computed_weights
from jaxref.passes.patterns import find_folded_weights, get_subnormal_spacing
from jaxref.runtime.node_compiler import NodeCompiler
from jaxref.tensors import bit_width, get_element_type, is_float
from jaxref.verify.bounds import Operands, estimate_node, get_bound_key, get_initial_error

# An integer kernel rounds its fixed-point product before the last shift, of 7 bits or more. That
# moves a value by up to 2**-8 LSB, and a 16-bit multiplier does too. A dither twice as wide flips
# any such value in a quarter of the devices.
_MIN_DITHER = 2.0**-7
# A small tensor gets a wider dither, which flips this many of its values on average. One flip
# spreads through all later layers, so a device without any would tell nothing of the spread.
_EXPECTED_FLIP_COUNT, _MAX_DITHER = 2, 2.0**-3


class NoiseModel(NamedTuple):
    """The error of a node's result ``y``, before it is rounded to its type."""

    absolute_variance: Any
    relative_variance: Any
    """The factor of ``y**2`` in the variance."""
    gain: Any
    """The largest systematic relative error."""


class DeviceSimulator:
    """Computes the tensors ``names`` of one sample, as the reference and as simulated devices.

    With ``keeps_weights``, dequantized or transposed weights are computed once for all devices.
    """

    def __init__(
        self,
        graph: Graph,
        values: Mapping[str, Any],
        names: Sequence[str],
        compiler: NodeCompiler,
        keeps_weights: bool,
    ) -> None:
        self._graph, self._values, self._names = graph, values, names
        self._call = partial(compiler.call, sample_count=graph.max_chunk_length or 1)
        self._models: dict[Node, list[NoiseModel | None]] = {}
        self._choices: dict[Node, Array] = {}
        self._folded_weights = find_folded_weights(graph)
        self._weights: dict[str, Any] = {}
        self._weight_names = set(list_computed_weights(graph) if keeps_weights else ())

    def compute_reference(self) -> dict[str, Any]:
        """Return the float64 reference, and fit the noise of each node for ``run_devices``."""
        graph = self._graph

        def fit_node(node: Node, reads: Mapping[str, Any]) -> list[Any]:
            function, operands = partial(_fit_noise, graph, node), [reads[x] for x in node.reads]
            key = "fit", get_bound_key(graph, node)
            results, self._models[node], choice = self._call(
                function, graph, node, operands, key=key
            )
            if choice is not None:
                self._choices[node] = choice
            return [(result, None) for result in results]

        def load_value(name: str, value: Any) -> Any:
            return value, get_initial_error(graph, name, value)

        pairs = interpret_graph(graph, self._values, fit_node, self._names, load_value)
        return {name: value for name, (value, _) in pairs.items()}

    def has_open_choice(self, names: Sequence[str]) -> Any:
        """Tell whether ``names`` depend on a choice that no noise varies, as among equal values."""
        nodes = self._graph.list_required_nodes(names, self._values)
        choices = [self._choices[node] for node in nodes if node in self._choices]
        return jnp.stack(choices).any() if choices else False

    def run_devices(self, indices: np.ndarray) -> dict[str, Any]:
        """Return the tensors in at least float32, with a leading axis for the devices."""
        graph, folded = self._graph, self._folded_weights
        computed = graph.varying - self._values.keys()

        def run_node(node: Node, reads: Mapping[str, Any]) -> list[Any]:
            # Inputs and weights reach a quantizer exactly, and in no integer kernel.
            is_dithered = bool(node.operator.get_input_step) and node.inputs.get("x") in computed
            folded_index = node.reads.index(folded[node]) if node in folded else None
            simulate = partial(_simulate_node, graph, node, is_dithered, folded_index)
            is_varying = node.outputs[0] in graph.varying
            axes = [0 if name in computed else None for name in node.reads]

            def simulate_devices(operands: Any, models: Any, seed: Any, indices: Any) -> list[Any]:
                if is_varying:
                    return jax.vmap(simulate, (axes, None, None, 0))(
                        operands, models, seed, indices
                    )
                return simulate(operands, models, seed, jnp.uint32(0))

            seed = np.uint32(zlib.crc32(node.outputs[0].encode(errors="replace")))
            arguments = [reads[x] for x in node.reads], self._models[node], seed, indices
            key = is_dithered, folded_index, is_varying, axes
            results = self._call(simulate_devices, graph, node, *arguments, key=key)
            named = zip(node.outputs, results, strict=True)
            self._weights |= {name: x for name, x in named if name in self._weight_names}
            return results

        tensors = interpret_graph(graph, {**self._weights, **self._values}, run_node, self._names)
        return {
            name: x if name in graph.varying else jnp.stack([x] * len(indices))
            for name, x in tensors.items()
        }


def _fit_noise(
    graph: Graph, node: Node, operands: Operands
) -> tuple[list[Any], list[NoiseModel | None], Array | None]:
    """Return a node's reference results, their noise, and whether an integer one is uncertain."""
    outcomes = estimate_node(graph, node, True, operands, None)
    models = [
        _fit_result(node, value, error, dtype) if error and value.size and is_float(dtype) else None
        for (value, error, _), name in zip(outcomes, node.outputs, strict=True)
        for dtype in [graph.tensors[name].dtype]
    ]
    choices = [
        (error.bound > 0).any()
        for value, error, _ in outcomes
        if error and not is_float(value.dtype) and node.operator.get_input_step is None
    ]
    return [x[0] for x in outcomes], models, jnp.stack(choices).any() if choices else None


def _fit_result(node: Node, value: Array, error: ErrorBound, dtype: np.dtype) -> NoiseModel:
    variance = error.variance - get_rounding_error(value, dtype, None).variance
    is_finite = jnp.isfinite(value)
    # An explicit rounding, such as a quantizer's, has its ties simulated by the dither.
    variance = jnp.where(is_finite & (variance > 0) & (error.step is None), variance, 0)
    value = jnp.where(is_finite, value, 0)
    power = jnp.maximum(jnp.mean(value * value), np.finfo(F64).tiny)
    absolute = jnp.zeros(())
    if node.operator.category in ("contraction", "reduction"):
        # Terms cancel in a sum, so its error is not relative. The mean of the bit patterns is about
        # the geometric mean, which a few very large results do not move.
        mean_bits = get_bits(variance).astype(F64).sum() / jnp.maximum((variance > 0).sum(), 1)
        absolute = lax.bitcast_convert_type(mean_bits.astype(np.int64), F64)
    gain = 0.0 if error.drift is None else jnp.mean(error.drift * value) / power
    # An error that exceeds the values, as where all of them cancel, is not relative to them.
    remainder = jnp.maximum(variance.mean() - absolute, 0)
    absolute += jnp.maximum(remainder - power, 0)
    return NoiseModel(absolute, jnp.minimum(remainder / power, 1), gain)


def _simulate_node(
    graph: Graph,
    node: Node,
    is_dithered: bool,
    folded_index: int | None,
    operands: Sequence[Any],
    models: Sequence[NoiseModel | None],
    seed: Array,
    device_index: Array,
) -> list[Any]:
    """Compute a node in its working type, with the errors of one device."""
    seed += device_index * np.uint32(0x9E3779B1)
    dtypes = [graph.tensors[name].dtype for name in (*node.outputs, *node.reads)]
    is_wide = F64 in dtypes or node.operator.category == "other"
    working = F64 if is_wide or simulates_hardware(node.attributes) else F32
    operands = [as_working(x, working) if is_float(x.dtype) else x for x in operands]
    if folded_index is not None:
        weights, dtype = operands[folded_index], graph.tensors[node.reads[folded_index]].dtype
        noise = _draw_noise(weights, ~seed) * (device_index > 0)
        operands[folded_index] += noise * get_spacing(weights, dtype)
    arguments = get_reference_arguments(graph, node, dict(zip(node.reads, operands, strict=True)))
    arguments |= {
        name: working
        for name, x in arguments.items()
        if isinstance(x, np.dtype) and x == F64 and x != node.attributes[name]
    }
    if is_dithered and node.operator.get_input_step:
        x = arguments["x"]
        radius = np.clip(2 * _EXPECTED_FLIP_COUNT / max(x.size, 1), _MIN_DITHER, _MAX_DITHER)
        dither = 2 * radius * _draw_noise(x, seed) * node.operator.get_input_step(arguments)
        arguments["x"] = x + dither.astype(x.dtype)
    results = map(jnp.asarray, jax.tree.leaves(node.operator.apply(arguments)))
    draw_noise = partial(_draw_noise, seed=seed)
    return [
        _add_errors(graph, node, as_working(y, working), model, dtype, draw_noise, device_index)
        if model is not None
        else y
        for y, model, dtype in zip(results, models, dtypes, strict=False)
    ]


def _add_errors(
    graph: Graph,
    node: Node,
    y: Array,
    model: NoiseModel,
    dtype: np.dtype,
    draw_noise: Callable[..., Array],
    device_index: Array,
) -> Array:
    absolute, relative = (jnp.sqrt(12 * x).astype(y.dtype) for x in model[:2])
    # The square of a float32 value may overflow or underflow. This is within 12% of the root.
    parts = absolute, relative * jnp.abs(y)
    error = (jnp.maximum(*parts) + jnp.minimum(*parts) / 2) * draw_noise(y)
    error += (model.gain * (device_index % 2)).astype(y.dtype) * y
    noisy = y + error
    if node.operator.category != "contraction":
        # A variance must stay positive, for the square root that follows it.
        noisy = jnp.where(y == 0, noisy, jnp.copysign(noisy, y))
    if bit_width(dtype) < 32:
        # Device 0 rounds. The others draw independent errors of that size, since devices that
        # differ only in float32's last bits would all round alike.
        rounded = round_to(noisy, dtype).astype(y.dtype)
        spacing = jnp.maximum(get_spacing(noisy, dtype), get_subnormal_spacing(graph, dtype))
        is_drawn = (device_index > 0) & (rounded != noisy)
        is_drawn &= jnp.abs(noisy) <= get_element_type(dtype).max_value
        noisy = jnp.where(is_drawn, noisy + spacing * draw_noise(-y), rounded)
    return jnp.where(jnp.isfinite(y) & ((y != 0) | (model.relative_variance == 1)), noisy, y)


def _draw_noise(x: Array, seed: Array) -> Array:
    """Return noise that is uniform on -0.5..0.5, as a hash of each value.

    So equal values get equal errors, as on a real device: in a flat image, or in repeated samples.
    """
    bits = get_bits(x)
    state = (bits ^ (bits >> 32) if x.dtype == F64 else bits).astype(np.uint32)
    state ^= seed * np.uint32(0x85EBCA6B)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        state = (state ^ (state >> 16)) * np.uint32(multiplier)
    return lax.bitcast_convert_type(state, np.int32).astype(x.dtype) * 2.0**-32
